"""A product of intervals, with its faces and the smaller boxes in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from opnet.fields import Points
from opnet.geometry.domain import Bounds, Domain, Extent, Nodes, Place, Region
from opnet.geometry.resolution import Grid, Resolution, Scatter, onto_pieces

#: Positions that differ by this share of an axis are the same one, written with fewer digits.
ROUNDING_SHARE = 1e-9
#: Far from zero, a short sum such as `start + 0.1 + 0.5` is off by up to this many spacings of the floats.
ROUNDING_SPACINGS = 4


def rounding(low: float, high: float) -> float:
    """The distance within which two positions on this interval count as one."""
    return max(ROUNDING_SHARE * (high - low), ROUNDING_SPACINGS * math.ulp(max(abs(low), abs(high))))


@dataclass(frozen=True, eq=False)
class Box(Domain):
    bounds: Bounds

    def region(self, place: Place | None = None) -> BoxRegion:
        return BoxRegion(self, place.extent if place else [(low, high) for low, high in self.bounds.values()])


@dataclass(frozen=True, eq=False)
class BoxRegion(Region):
    box: Box
    extent: Extent

    def quadrature(self, resolution: Resolution, inputs: Mapping[str, Tensor] | None = None) -> Nodes:
        points, weights = (
            self._grid(resolution) if isinstance(resolution, Grid) else self._scatter(resolution)
        )
        return Nodes(points, weights, self._normal())

    def _grid(self, grid: Grid) -> tuple[Points, list[Tensor]]:
        axes = [
            grid.on_axis(axis, place)
            if isinstance(place, tuple)
            else (grid.constant(place), grid.constant(1.0))
            for axis, place in enumerate(self.extent)
        ]
        return Points(tuple(x for x, _ in axes), grid=True), [weights for _, weights in axes]

    def _scatter(self, scatter: Scatter) -> tuple[Points, list[Tensor]]:
        unit = scatter.like.new_empty(len(self.extent), *scatter.shape).uniform_(generator=scatter.generator)
        coords, weight = [], scatter.constant(1.0)
        for axis, place in enumerate(self.extent):
            if isinstance(place, tuple):
                x, weights = onto_pieces(unit[axis], scatter.partitions[axis], place)
                weight = weight * weights
            else:
                x = scatter.constant(place)
            coords.append(x)
        return Points(tuple(coords), grid=False), [weight / weight.sum(1, keepdim=True)]

    def _normal(self) -> tuple[float, ...] | None:
        """Only a region on just one face has a normal. The start and the end of time are faces too."""
        normal = [0.0] * len(self.extent)
        for axis, (low, high) in enumerate(self.box.bounds.values()):
            if self.extent[axis] in (low, high):
                normal[axis] = -1.0 if self.extent[axis] == low else 1.0
        return tuple(normal) if math.hypot(*normal) == 1 else None
