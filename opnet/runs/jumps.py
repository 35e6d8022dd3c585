"""Where a solution jumps as a scalar input changes, which is how a change of branch shows."""

from __future__ import annotations

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.problem.problem import Problem
from opnet.problem.ranges import Range
from opnet.report.metrics import answer
from opnet.runs.folder import StoredRun

#: A range is swept in so many steps, at so many points. A jump is one step with this share of the change.
STEPS, POINTS, JUMP = 512, 64, 0.25
#: An output that changes by less than this share of its size over the whole sweep has no jump.
STEADY = 1e-2
#: A fit smears a jump over up to so many steps.
SMEARED = 8
MOST_NAMED = 3


@torch.no_grad()
def branch_remarks(run: StoredRun, problem: Problem, test: Observations) -> list[str]:
    """Each case is solved from the guess by itself, so nothing keeps two cases on the same branch."""
    first, places = test.take(slice(1)), []
    values = {name: own.flatten(1) for name, own in first.values.items()}
    case = Observations(first.inputs, first.points.scattered(), values).at_fewer_points(POINTS)
    for (name, key), span in problem.ranges.items():
        if name == key and not problem.inputs[name].sensors:
            rounded = (float(f"{value:.3g}") for value in _jumps(run, case, name, span)[:MOST_NAMED])
            places += [f"{name} = {value:g}" for value in rounded]
    if not places:
        return []
    return [f"The solution jumps near {', '.join(places)}: the guess may lead to another branch there."]


def _jumps(run: StoredRun, case: Observations, name: str, span: Range) -> Tensor:
    values = span.at(torch.linspace(0, 1, STEPS + 1, dtype=torch.float64))
    inputs = {key: own.expand(len(values), *own.shape[1:]) for key, own in case.inputs.items()}
    jumping = torch.zeros(STEPS, dtype=torch.bool)
    for output, found in answer(run.operator, inputs | {name: values}, case.points).items():
        found = found.where(case.values[output].isfinite(), 0)
        change, size = (found - found.median(0).values).norm(dim=1).max(), found.norm(dim=1).median()
        jumping |= found.diff(dim=0).norm(dim=1) > max(JUMP * change, STEADY * size)
    steps = jumping.nonzero()[:, 0]
    return values[steps[steps.diff(prepend=steps.new_full((1,), -STEPS)) > SMEARED]]
