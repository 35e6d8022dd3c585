"""The region of a mesh that moves with the input, which differs from case to case."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from opnet.model.operator import Operator
from opnet.model.pod import MovingTrunk
from opnet.runs.coverage.clouds import balls


@dataclass(frozen=True, eq=False)
class MovingMesh:
    """Balls around the predicted nodes. Each radius is `stretch` times the way to the farthest neighbour."""

    operator: Operator
    output: str
    span: Tensor
    neighbours: Tensor
    stretch: Tensor

    @classmethod
    def of(cls, operator: Operator, output: str) -> MovingMesh | None:
        trunk = getattr(operator, "trunk_of", {}).get(output)
        if not isinstance(trunk, MovingTrunk):
            return None
        rest = trunk.rest.cpu().double()
        span = rest.amax(0) - rest.amin(0)
        radii, neighbours, _ = balls(rest / span)
        stretch = radii / _spacing((rest / span)[None], neighbours)[0]
        return cls(
            operator, output, span.to(trunk.rest), neighbours.to(trunk.rest.device), stretch.to(trunk.rest)
        )

    def covers(self, inputs: Mapping[str, Tensor], places: Tensor) -> Tensor:
        """(cases, count) flags, for `places` as (1 or cases, count, coordinates)."""
        trunk = self.operator.trunk_of[self.output]
        assert isinstance(trunk, MovingTrunk)
        motion = self.operator.coefficients(inputs)[self.output][:, trunk.modes.shape[1] :] @ trunk.motions.T
        centre = trunk.rest.mean(0)
        nodes = (trunk.rest - centre + motion.unflatten(1, trunk.rest.shape)) / self.span
        places = (places - centre) / self.span
        power = nodes.square().sum(2) - (self.stretch * _spacing(nodes, self.neighbours)).square()
        return (power[:, None] - 2 * places @ nodes.mT).amin(2) + places.square().sum(2) <= 0


def _spacing(nodes: Tensor, neighbours: Tensor) -> Tensor:
    return (nodes[:, neighbours] - nodes[:, :, None]).square().sum(3).amax(2).sqrt()
