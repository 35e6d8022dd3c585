"""The independent solutions of examples/shapes/, as the truth for an operator's answers on a grid."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from opnet.fields import Points
from opnet.numerics.subsample import subsample
from opnet.problem.problem import Problem

#: A case is solved at no more points than this, since some of the solutions are long series.
MOST_POINTS = 2000


def solved_on_shape(
    solution: Callable,
    problem: Problem,
    inputs: Mapping[str, Tensor],
    grid: Points,
    found: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Like the answers that were `found`, which are NaN outside each case's shape. So is a point left out."""
    truth = {name: torch.full_like(own, torch.nan) for name, own in found.items()}
    for case, inside in enumerate(found[problem.outputs[0]].isfinite()):
        indices = inside.nonzero()
        indices = indices[subsample(len(indices), MOST_POINTS)].unbind(1)
        points = {name: x[i].numpy() for name, x, i in zip(problem.domain, grid.coords, indices, strict=True)}
        numbers = {name: float(own[case]) for name, own in inputs.items()}
        for name, values in solution(**points, **numbers, **problem.constants).items():
            truth[name][case][indices] = torch.from_numpy(values)
    return truth
