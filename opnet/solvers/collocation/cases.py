"""Many cases, on a mesh that a survey has shown to be fine enough."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.problem.inputs import Sample
from opnet.solvers.collocation.survey import Survey
from opnet.solvers.collocation.trial import Trial

BATCH = 256
#: Iterations come in spells of these lengths, so that the slowest cases do not hold up the rest.
SPELLS = (40, 60, 100, 200)


def solve_cases(survey: Survey, sample: Sample) -> Tensor:
    """Each case's coefficients, or NaN. It starts from the nearest solved so far, and has a second turn."""
    trial, stationary = survey.trial, survey.trial.solution.stationary
    known, solved = _vectors(trial.sample, trial.sample)[stationary], trial.solution.coefficients[stationary]
    wanted, answers = _vectors(sample, trial.sample), solved.new_full((len(sample), trial.size), math.nan)
    tolerance = max(survey.tolerance, survey.uncertainty / 10)
    # Like cases share a batch, and so a preconditioner.
    order = torch.cdist(wanted, known).argmin(1).argsort(stable=True)
    for _ in range(2):
        for batch in filter(len, order[answers[order, 0].isnan()].split(BATCH)):
            start = solved[torch.cdist(wanted[batch], known).argmin(1)]
            answers[batch] = iterate(trial, sample.take(batch), start, tolerance)
            good = batch[answers[batch, 0].isfinite()]
            known, solved = torch.cat([known, wanted[good]]), torch.cat([solved, answers[good]])
    return answers


def _vectors(sample: Sample, typical: Sample) -> Tensor:
    """The cases as vectors, with each input at a like size."""
    parts = [torch.zeros(len(sample), 1, dtype=torch.float64)]
    for name, values in sample.sensors.items():
        size = typical.sensors[name].var(0).sum().sqrt()
        parts.append(values.reshape(len(values), -1) / (size or 1.0))
    return torch.cat(parts, dim=1)


def iterate(trial: Trial, sample: Sample, start: Tensor, tolerance: float) -> Tensor:
    """Other cases on a trial's mesh and with its weights; NaN for those that do not come to rest."""
    rows, kept = trial.solution.state.rows, trial.inverse if trial.system.one_matrix else None
    answers, waiting = torch.full_like(start, math.nan), torch.arange(len(start))
    for limit in SPELLS:
        found = trial.system.solve(rows, sample.take(waiting), start, tolerance, limit, kept)
        answers[waiting[found.stationary]] = found.coefficients[found.stationary]
        waiting, start = waiting[~found.stationary], found.coefficients[~found.stationary]
        if not len(waiting):
            break
    return answers
