"""How long to train, and in what batches. Effort is counted in operations, never read off the clock."""

from __future__ import annotations

import math
from typing import Any

from opnet.model.aligned import Aligned
from opnet.model.operator import Operator
from opnet.planning.plan import Plan

#: What dispatching one step costs, and what a run may spend, in floating-point operations.
STEP_OVERHEAD, BUDGET = 3e8, 8e11
#: Past this much arithmetic a step, more threads help.
HEAVY = 1e8


def cases_a_step(points: int) -> int:
    """A network branch gains much from large batches, which are cheap where a case has few points."""
    return min(256, max(32, 2 ** round(math.log2(2**16 / points))))


def _arithmetic(plan: Plan, operator: Operator) -> float:
    """A rough count for one step of a spectral model."""
    size = sum(trunk.weight[0].numel() for trunk in operator.trunks)
    cases = plan.equations.cases if plan.equations else 0
    points = math.prod(sum(mesh.terms) for mesh in plan.resolution)
    return 4 * operator.trunks[0].size * size**2 + 2000 * cases * points * len(operator.trunks)


def schedule(plan: Plan, operator: Operator, model: str) -> tuple[dict[str, Any], bool]:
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
        return soap([0.95, 0.99], 3e-3, 8000, 8), True
    if not plan.ridge:
        return soap([0.95, 0.95], 7e-3, 2000, 8), model != "separable"
    arithmetic = _arithmetic(plan, operator)
    if plan.affine:
        # The loss is a round bowl. With a large eps the last steps are plain descent, which ends at its bottom.
        return soap([0.7, 0.9], 4e-2, 300, 9, eps=2e-3), arithmetic > HEAVY
    budget = BUDGET * (3 if isinstance(operator, Aligned) else 1)
    steps = min(
        max(budget / (STEP_OVERHEAD + arithmetic), 800),
        1500 if len(plan.resolution) == 1 and not operator.encoder.names else 6000,
    )
    return soap([0.9, 0.95], 1e-2, steps, 9), arithmetic > HEAVY
