"""The classic DeepONet (Lu et al., 2021): one trunk network on all coordinates."""

from __future__ import annotations

from collections.abc import Sequence

from opnet.architectures.network import Network
from opnet.model import trunks
from opnet.model.operator import Trunk
from opnet.model.waves import Features


class DeepONet(Network):
    name = "deeponet"

    def trunk(self, features: Sequence[Features], components: int, depth: int, scaled: bool) -> Trunk:
        return trunks.Dense(features, self.p(components), self.width(), depth, direct=scaled)
