"""Whether the equations explain the user's measurements, and whether those fix the unknown constants."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.data.cases import Cases, Observations
from opnet.errors import RunFailed
from opnet.problem.problem import Problem
from opnet.report.metrics import answer
from opnet.runs.folder import StoredRun
from opnet.runs.residuals import problem_of, rules_of, scaled_residuals, unseen

MOST_CASES, MOST_READINGS = 64, 400
#: A misfit below this share of an output's spread may be the operator's own, and is not held against anyone.
NEGLIGIBLE = 0.01
#: Neighbouring misfits that correlate by more than this, and by more than chance allows, are no noise.
CORRELATED, DEVIATIONS = 0.3, 4


def check_measurements(run: StoredRun, cases: Cases) -> list[str]:
    """Sentences for the verdict. A constant fitted to the wrong equations means nothing, so that fails."""
    problem, constants = problem_of(run), run.training.get("constants")
    if not (problem and run.plan["physics"] and run.plan["data"] and run.plan["noise"] and cases.train):
        return []
    remarks = _unexplained(run, cases.train.take(slice(MOST_CASES)))
    names = ", ".join(f"'{name}'" for name in constants or ())
    if constants and remarks:
        raise RunFailed(f"{remarks[0]} So no value is given for {names}. Check the equations and the guess.")
    if constants and not _determined(run, problem, cases):
        raise RunFailed(
            f"The measurements do not determine {names}: other values meet the equations as well. "
            "Fit fewer constants, or train for more steps."
        )
    return remarks


def _unexplained(run: StoredRun, train: Observations) -> list[str]:
    found, remarks = answer(run.operator, train.inputs, train.points, list(train.values)), []
    widths = torch.tensor([high - low for low, high in run.signature.domain.values()])
    places = (torch.stack(train.points.scattered().coords, dim=-1) / widths).expand(len(train), -1, -1)
    for name, values in train.values.items():
        misfits, noise = (found[name] - values).flatten(1).double(), run.plan["noise"][name]
        size, correlation = float(misfits.square().nanmean().sqrt()), _neighbours_correlation(misfits, places)
        spread = float((values - values.nanmean()).square().nanmean().sqrt())
        systematic = size * math.sqrt(correlation) if correlation else size - 2 * noise
        if not systematic <= NEGLIGIBLE * spread:
            remarks.append(
                f"The equations cannot explain the measured {name}: the fit misses it by {size:.3g}, in a "
                f"pattern that noise of about {noise:.3g} does not give."
            )
    return remarks


def _neighbours_correlation(misfits: Tensor, places: Tensor) -> float:
    """Of each misfit with its nearest neighbour's (after Durbin and Watson, 1950); 0 if it is not clear."""
    pairs = []
    for own, at in zip(misfits, places, strict=True):
        read = own.isfinite().nonzero()[:, 0]
        read = read[:: 1 + len(read) // MOST_READINGS]
        if len(read) > 1:
            nearest = torch.cdist(at[read] - at[0], at[read] - at[0]).fill_diagonal_(math.inf).argmin(1)
            pairs.append(torch.stack([own[read], own[read][nearest]]))
    if not pairs:
        return 0.0
    first, second = torch.cat(pairs, dim=1)
    correlation = float(first @ second / (first.norm() * second.norm()))
    return correlation if correlation > max(CORRELATED, DEVIATIONS / math.sqrt(len(first))) else 0.0


def _determined(run: StoredRun, problem: Problem, cases: Cases) -> bool:
    """Each constant must leave a clear mark on the residual, which no other can leave."""
    sample = unseen(run, problem, cases, "validation").take(torch.arange(4))
    constants, rules = run.training["constants"], rules_of(run, problem, sample)
    base, *moved = (
        scaled_residuals(run, problem, sample, rules, constants | changed).flatten().double()
        for changed in [{}, *({name: 1.1 * value} for name, value in constants.items())]
    )
    marks = torch.stack([own - base for own in moved])
    faintest = max(float(base.norm()) / math.sqrt(10), 1e-2 * float(marks.norm(dim=1).min()))
    return bool(torch.linalg.svdvals(marks.cpu())[-1] > faintest)
