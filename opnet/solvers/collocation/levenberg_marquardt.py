"""The coefficients that best meet the collocation rows, case by case (Levenberg, 1944; Marquardt, 1963).

All cases share one Cholesky factor, of their mean normal matrix, as the preconditioner of conjugate
gradients. Where the equations are linear with fixed coefficients, that factor is exact and solves every
case at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from opnet.numerics.linear import conjugate_gradients, inverse
from opnet.problem.inputs import Sample
from opnet.solvers.collocation.space import Linearised, Rows, Space

#: A step that promises to remove less than this share of the squared residual is at its minimum.
FLAT = 1e-7
#: The factor by which damping falls after a good step, and at least rises after a bad one.
DAMPING_STEP = 8


@dataclass(frozen=True)
class Iterate:
    """`stationary` says which cases are at a minimum of their residuals, which need not be zero."""

    coefficients: Tensor
    state: Linearised
    stationary: Tensor
    iterations: int

    @property
    def misfits(self) -> Tensor:
        return self.state.misfits


def solve(
    space: Space,
    rows: Sequence[Rows],
    sample: Sample,
    start: Tensor,
    damping: float,
    tolerance: float,
    limit: int = 400,
    precondition: Callable[[Tensor], Tensor] | None = None,
) -> Iterate:
    """Iterate from `start` until no step moves an output by `tolerance` of its scale.

    `damping` is zero for linear equations. `limit` bounds the inner iterations, all counted together.
    `precondition` takes the place of the first factorisation.
    """
    coefficients, state = start, Linearised(space, rows, sample, start)
    dampings = start.new_full((len(start),), damping)
    stationary = torch.zeros(len(start), dtype=torch.bool)
    spent = since_factor = 0
    while spent < limit and not stationary.all():
        # A fresh factor is worth its cost once the old one has caused as much work as it.
        if precondition is None or (damping and since_factor > 8 + space.size / (10 + len(start))):
            matrix = state.normal_matrix()
            matrix.diagonal().add_(dampings.median() * space.mass)
            precondition, since_factor = inverse(matrix), 0
        gradient = state.vjp(state.residuals) * ~stationary[:, None]
        step, count = conjugate_gradients(partial(_damped_product, state, dampings), precondition, -gradient)
        spent, since_factor = spent + count + 1, since_factor + count

        stepped = Linearised(space, rows, sample, coefficients + step)
        expected, gained = -(gradient * step).sum(1), state.cost - stepped.cost
        moved = (step.square() @ space.mass).sqrt()
        # Heavy damping also makes steps small, so only a lightly damped one shows that the answer is near.
        undamped = dampings * moved**2 <= 0.5 * expected
        small = (moved < tolerance) | (expected < FLAT * state.cost)
        stationary |= undamped & small & state.cost.isfinite()

        better = (gained >= 0) | (damping == 0)
        coefficients = torch.where(better[:, None], coefficients + step, coefficients)
        state = stepped if better.all() else Linearised(space, rows, sample, coefficients)
        eased = torch.where(gained > 0.5 * expected, dampings / DAMPING_STEP, dampings)
        raised = (DAMPING_STEP * dampings).maximum((0.3 * expected / moved**2).nan_to_num(0))
        dampings = torch.where(better | stationary, eased, raised)
    return Iterate(coefficients, state, stationary, spent)


def _damped_product(state: Linearised, dampings: Tensor, change: Tensor) -> Tensor:
    return state.normal_product(change) + dampings[:, None] * state.space.mass * change
