"""One network on the input and the point together: the baseline without a DeepONet's split."""

from __future__ import annotations

from collections.abc import Sequence

from opnet.architectures.network import Network
from opnet.data.cases import Observations
from opnet.fit.plan import Plan
from opnet.model import branches, trunks
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.model.waves import Features
from opnet.planning import recipes
from opnet.planning.recipes import Schedule


class Fused(Network):
    name, layout, shares_coefficients, affine = "fused", "per_case", True, False

    def trunk(self, features: Sequence[Features], components: int, depth: int, scaled: bool) -> Trunk:
        return trunks.Fused(features, components, self.width(), depth)

    def branch(self, inputs: int, outputs: int, pace: float = 1.0) -> Part:
        return branches.Identity()

    def schedule(self, plan: Plan, operator: Operator, train: Observations | None) -> Schedule:
        return recipes.network_schedule(operator, heavy=True)
