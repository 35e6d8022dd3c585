"""The classic DeepONet (Lu et al., 2021): one trunk network on all coordinates."""

from __future__ import annotations

from collections.abc import Sequence

from opnet.architectures.network import Network
from opnet.config.choices import Choices
from opnet.model import trunks
from opnet.model.operator import Trunk
from opnet.model.waves import Features
from opnet.planning.facts import Facts
from opnet.planning.needs import Needs


class DeepONet(Network):
    name = "deeponet"

    @classmethod
    def preferred(cls, choices: Choices, facts: Facts, needs: Needs) -> str | None:
        return "its trunk takes points of any shape" if facts.problem and facts.problem.needs_mesh else None

    def trunk(self, features: Sequence[Features], components: int, depth: int, scaled: bool) -> Trunk:
        return trunks.Dense(features, self.p(components), self.width(), depth, direct=scaled)
