"""Many cases, on a mesh that a trial has shown to be fine enough."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.numerics.chebyshev import Partition
from opnet.problem.inputs import Sample
from opnet.solvers.collocation.discretisation import first_guess, replaced
from opnet.solvers.collocation.survey import MARCHING_TOLERANCE, Survey
from opnet.solvers.collocation.trial import Trial

BATCH = 256


def affordable_cases(trial: Trial, budget: float) -> int:
    """About how many more cases fit into this much work."""
    iterations = 4 if trial.direct else 150
    return int(budget / (iterations * (4 * trial.size**2 + 3000 * trial.size)))


def solve_cases(solver: Survey, sample: Sample) -> Tensor:
    """Each case's coefficients. One that does not settle, or is not resolved, is NaN throughout.

    Each starts from the nearest case solved so far, and one that fails gets another turn.
    """
    trial, stationary = solver.trial, solver.trial.solution.stationary
    known, solved = _vectors(trial.sample, trial.sample)[stationary], trial.solution.coefficients[stationary]
    wanted, answers = _vectors(sample, trial.sample), solved.new_full((len(sample), trial.size), math.nan)
    # Like cases share a batch, and so a preconditioner.
    order = torch.cdist(wanted, known).argmin(1).argsort(stable=True)
    # Of many cases, an eighth go first, to give the rest a near start. The last few failures are marched.
    scouts = order[::8] if len(order) > BATCH else order
    for turn in (scouts, order, order):
        marching = solver.marching and answers[:, 0].isfinite().sum() > 0.7 * len(sample)
        for batch in filter(len, turn[answers[turn, 0].isnan()].split(BATCH)):
            own, nearest = sample.take(batch), torch.cdist(wanted[batch], known).argmin(1)
            start = _marched(solver, own) if marching else solved[nearest]
            answers[batch] = _settle(trial, own, start, max(solver.tolerance, solver.uncertainty / 10))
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


def _marched(solver: Survey, sample: Sample) -> Tensor:
    """Starting coefficients for hard cases, from a span of time that grows by one piece after another."""
    problem, trial = solver.problem, solver.trial
    axis = list(problem.domain).index("t")
    start, _ = first_guess(problem, solver.first_meshes, sample)
    whole = trial.meshes[axis]
    for count in range(1, len(whole.terms) + 1):
        meshes = replaced(trial.meshes, axis, Partition(whole.breaks[: count + 1], whole.terms[:count]))
        step = Trial.of(trial.system.on(meshes), sample, start, MARCHING_TOLERANCE)
        start = step.fields
    return step.solution.coefficients


def _settle(trial: Trial, sample: Sample, start: Tensor, tolerance: float) -> Tensor:
    """Iterate in short spells, so that the slowest cases do not hold up the rest."""
    rows = trial.system.rows(trial.fields, trial.sample)
    usual = float(trial.solution.misfits[trial.solution.stationary].sum(1).max())
    worst = 1e3 * max(usual, tolerance**2)
    answers, waiting = torch.full_like(start, math.nan), torch.arange(len(start))
    for limit in (40, 60, 100, 200):
        found = trial.system.solve(rows, sample.take(waiting), start, tolerance, limit)
        good = found.stationary & (found.misfits.sum(1) < worst)
        answers[waiting[good]] = found.coefficients[good]
        waiting, start = waiting[~found.stationary], found.coefficients[~found.stationary]
        if not len(waiting):
            break
    return answers
