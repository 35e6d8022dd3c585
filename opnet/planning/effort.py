"""How long to train, and in what batches. Effort is counted in operations, never read off the clock."""

from __future__ import annotations

import math
from typing import Any

import torch

from opnet.data.cases import Observations
from opnet.fit.plan import Plan
from opnet.fit.preconditioner import spectral_weights
from opnet.model.aligned import Aligned
from opnet.model.operator import Operator

#: What dispatching one step costs, and what a run may spend, in floating-point operations.
STEP_OVERHEAD, BUDGET = 3.5e8, 7e11
#: Past this much arithmetic a step, more threads help.
HEAVY = 1e8
#: Where data helps to fix the answer, a direction that it hardly sees must not be stretched far.
CAUTIOUS_RIDGE = 1e-5


def ridge(determined: bool, nonlinear: bool) -> float:
    """How far whitening may stretch a flat direction. `determined` says that the equations fix the answer."""
    if not determined:
        return CAUTIOUS_RIDGE
    return 1e-9 if nonlinear else 1e-14


def cases_a_step(points: int) -> int:
    """A network branch gains much from large batches, which are cheap where a case has few points."""
    return min(256, max(32, 2 ** round(math.log2(2**16 / points))))


def products(operator: Operator) -> int:
    """How many products of features the spectral trunks have."""
    return sum(weight[0].numel() for weight in spectral_weights(operator))


def _arithmetic(plan: Plan, operator: Operator) -> float:
    """A rough count for one step of a spectral model."""
    weights, cases = spectral_weights(operator), plan.equations.cases if plan.equations else 0
    points = math.prod(sum(mesh.terms) for mesh in plan.resolution)
    return 4 * len(weights[0]) * products(operator) ** 2 + 2000 * cases * points * len(weights)


def _network_arithmetic(plan: Plan, operator: Operator, train: Observations | None) -> float:
    """The same for a trunk network, whose weights each act on every point of every derivative."""
    rows = 0
    if plan.data and train:
        rows += (plan.data.points or train.points.count) * (1 if train.points.shared else len(train))
    if plan.equations:
        rows += 6 * plan.equations.points  # a few derivatives, and the faces' points too
    return 6 * rows * sum(weight.numel() for weight in operator.trunks.parameters())


def schedule(
    plan: Plan, operator: Operator, model: str, train: Observations | None
) -> tuple[dict[str, Any], bool]:
    """The defaults of a gradient fit, and whether its steps are large enough for several threads."""

    def soap(betas: list[float], lr: float, steps: float, halvings: int, **more: float) -> dict[str, Any]:
        return {
            "optimizer": "soap",
            "options": {"betas": betas, **more},
            "lr": lr,
            "steps": 100 * round(steps / 100),
            "halvings": halvings,
        }

    if model == "modulated":
        return soap([0.92, 0.97], 8e-3, 9000, 9), True
    if not plan.ridge:
        deep = any(isinstance(layer, torch.nn.Linear) for layer in operator.modules())
        heavy = model in ("spectral", "fused") or (
            model != "separable" and _network_arithmetic(plan, operator, train) > HEAVY
        )
        return soap([0.95, 0.95], 7e-3 if deep else 4e-2, 2000, 8), heavy
    arithmetic = _arithmetic(plan, operator)
    if plan.affine and plan.physics and plan.ridge == CAUTIOUS_RIDGE:
        # The record fixes part of the answer, and its few cases cover the family unevenly.
        return soap([0.7, 0.9], 4e-2, 600, 10, eps=2e-4), arithmetic > HEAVY
    if plan.affine:
        # The loss is a round bowl. A large eps makes the last steps plain descent, which reaches its bottom.
        return soap([0.7, 0.9], 4e-2, 300, 9, eps=2e-3), arithmetic > HEAVY
    # Learning from the equations alone takes longer, and fronts take longer still.
    budget = BUDGET * (1 if plan.data else 4 if isinstance(operator, Aligned) else 2)
    budget /= 1.5 if operator.like.dtype == torch.float64 else 1
    steps = max(budget / (STEP_OVERHEAD + arithmetic), 900)
    return soap([0.9, 0.95], 1e-2, steps, 9), arithmetic > HEAVY
