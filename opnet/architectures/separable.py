"""Each basis function is a product of one function an axis (Cho et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence

from opnet.architectures.network import Network
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.fit.plan import Plan
from opnet.model import trunks
from opnet.model.operator import Operator, Trunk
from opnet.model.waves import Features
from opnet.planning import axes, recipes
from opnet.planning.facts import Facts
from opnet.planning.needs import Needs
from opnet.planning.recipes import Schedule
from opnet.solvers.collocation.discretisation import MOST_UNKNOWNS


class Separable(Network):
    name, rank, layout = "separable", 93, "jittered"

    @classmethod
    def preferred(cls, choices: Choices, facts: Facts, needs: Needs) -> str | None:
        if needs.products > MOST_UNKNOWNS:
            return "the solution needs too many products of features for a spectral trunk"
        return "these settings ask for hidden layers"

    def default_features(self) -> tuple[str, str]:
        return axes.polynomial_features(self.needs)

    def depth(self, default: int = 3) -> int:
        if self.feature_name in axes.POLYNOMIAL_MAPS:
            return self.choices.pick("model.depth", 0, "the features resolve the solution")
        return self.choices.pick("model.depth", default, "the model's default")

    def trunk(self, features: Sequence[Features], components: int, depth: int, scaled: bool) -> Trunk:
        return trunks.Separable(features, self.p(components), self.width() if depth else 0, depth, scaled)

    def schedule(self, plan: Plan, operator: Operator, train: Observations | None) -> Schedule:
        return recipes.network_schedule(operator, heavy=False)
