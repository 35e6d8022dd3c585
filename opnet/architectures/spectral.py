"""Each basis function is a learned sum of products of the axes' features, and the loss is preconditioned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from opnet.architectures.network import Network
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fit.plan import Plan
from opnet.model import branches, trunks
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.model.waves import Features
from opnet.planning import axes, encoders, recipes
from opnet.planning.facts import Facts
from opnet.planning.needs import Needs
from opnet.planning.recipes import Schedule
from opnet.solvers.collocation.discretisation import MOST_UNKNOWNS

MOST_WEIGHTS = 50_000_000
#: An affine branch moves at this share of the trunk's rate, so that it drops no weak component too early.
BRANCH_PACE = 2**-6
#: How far the preconditioner may stretch a flat direction: little where data helps to fix the answer, since
#: it hardly sees some directions, and further where the equations fix it alone.
CAUTIOUS_RIDGE, NONLINEAR_RIDGE, AFFINE_RIDGE = 1e-5, 1e-9, 1e-14
#: What dispatching one step costs, and what a nonlinear fit may spend, in floating-point operations.
STEP_OVERHEAD, BUDGET, FEWEST_STEPS = 3.5e8, 7e11, 900
#: An affine fit that is given fewer steps takes longer ones, up to this factor.
MOST_STRETCH = 6


class Spectral(Network):
    name, rank, layout, shares_coefficients, takes_lstsq = "spectral", 92, "gauss", True, True

    @classmethod
    def preferred(cls, choices: Choices, facts: Facts, needs: Needs) -> str | None:
        if needs.exact:
            return "least squares solves for it"
        if choices.peek("features.name") not in (None, *axes.POLYNOMIAL_MAPS) or choices.peek("model.depth"):
            return None
        if needs.alignment:
            return "aligned inputs suit a fixed basis"
        return "a few products of features resolve the solution" if needs.products <= MOST_UNKNOWNS else None

    def adapted(self, needs: Needs) -> Needs:
        if not needs.alignment or self.choices.peek("features.name") not in (None, "chebyshev"):
            return super().adapted(needs)
        axis = list(self.facts.signature.domain)[needs.alignment.axis]
        self.choices.note("alignment", f"along {axis}", "the problem looks the same from every point of it")
        return needs

    def is_spectral(self) -> bool:
        return self.feature_name in axes.POLYNOMIAL_MAPS

    def encoder(self) -> branches.Encoder:
        return encoders.principal(self.facts, self.needs, white=not self.needs.nonlinear)

    def default_features(self) -> tuple[str, str]:
        return axes.polynomial_features(self.needs)

    def depth(self, default: int = 0) -> int:
        return 0

    def p(self, components: int) -> int:
        if self.needs.exact:
            return components + 1
        if not self.needs.nonlinear:
            return self.choices.pick(
                "p", components + 1, "an affine operator needs one more than its inputs' components"
            )
        if not self.facts.signature.sensors:
            return self.choices.pick("p", 1, "there is one case")
        return super().p(components)

    def trunk(self, features: Sequence[Features], components: int, depth: int, scaled: bool) -> Trunk:
        p = self.p(components)
        if (count := p * math.prod(axis.size for axis in features)) > MOST_WEIGHTS:
            raise UserError(
                f"model=spectral would have {count:,} weights; the limit is {MOST_WEIGHTS:,}. "
                "Use model=separable."
            )
        return trunks.Spectral(features, p)

    def branch(self, inputs: int, outputs: int, pace: float = BRANCH_PACE) -> Part:
        return super().branch(inputs, outputs, pace)

    def with_recipe(self, plan: Plan, operator: Operator, train: Observations | None) -> Plan:
        if self.is_spectral() and _products(operator) <= MOST_UNKNOWNS:
            ridge = NONLINEAR_RIDGE if self.needs.nonlinear else AFFINE_RIDGE
            plan = replace(plan, ridge=ridge if self.needs.survey else CAUTIOUS_RIDGE)
        return super().with_recipe(plan, operator, train)

    def schedule(self, plan: Plan, operator: Operator, train: Observations | None) -> Schedule:
        if not plan.ridge:
            return recipes.network_schedule(operator, heavy=True)
        arithmetic = _arithmetic(plan, operator)
        heavy = arithmetic > recipes.HEAVY
        if not plan.affine:
            # Learning from the equations alone takes longer, and fronts take longer still.
            budget = BUDGET * (1 if plan.data else 4 if self.needs.alignment else 2)
            budget /= 1.5 if operator.like.dtype == torch.float64 else 1
            steps = 100 * round(max(budget / (STEP_OVERHEAD + arithmetic), FEWEST_STEPS) / 100)
            found = Schedule(steps, 1e-2, 9, heavy, {"betas": [0.9, 0.95]})
        elif plan.physics and plan.ridge == CAUTIOUS_RIDGE:
            # The record fixes part of the answer, and its few cases cover the family unevenly.
            found = Schedule(600, 4e-2, 10, heavy, {"betas": [0.7, 0.9], "eps": 2e-4})
        else:
            # The loss is a round bowl. A large eps makes the last steps plain descent, to its bottom.
            found = Schedule(300, 4e-2, 9, heavy, {"betas": [0.7, 0.9], "eps": 2e-3})
        if plan.affine and (steps := self.choices.peek("steps")):
            found = replace(found, lr=found.lr * min(MOST_STRETCH, max(1, found.steps / steps)))
        # The preconditioner has done most of SOAP's work, so the same schedule suits Adam.
        return replace(found, optimizer="adam") if self.choices.peek("optimizer.name") == "adam" else found


def _products(operator: Operator) -> int:
    return sum(weight[0].numel() for weight in operator.linear_weights)


def _arithmetic(plan: Plan, operator: Operator) -> float:
    """A rough count for one step."""
    weights, cases = operator.linear_weights, plan.equations.cases if plan.equations else 0
    points = math.prod(sum(axis.terms) for axis in plan.resolution)
    return 4 * len(weights[0]) * _products(operator) ** 2 + 2000 * cases * points * len(weights)
