"""What every kind of domain offers: regions, on which equations hold."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from opnet.fields import Points
from opnet.geometry.resolution import Resolution, Span

Bounds = Mapping[str, list[float]]
"""Each coordinate's [low, high]."""

Extent = Sequence[Span | float]
"""For each coordinate, the span over which it ranges, or the value at which it is held."""

#: The names of the bounding box, and of the boundary that no equation names.
WHOLE, REST = "domain", "rest"


def spatial_axes(coordinates: Iterable[str]) -> tuple[int, ...]:
    return tuple(axis for axis, name in enumerate(coordinates) if name != "t")


class Place(NamedTuple):
    """Where an equation holds or a quantity is taken: within `extent`, and within `part` if there is one.

    With `boundary`, it is the shape's boundary on the surface of any of those parts. `REST` among them
    stands for all of the boundary but the places in `taken`. An extent that holds one axis of space at
    a value is the boundary on that line or plane, and one that holds them all is a point.
    """

    extent: Extent
    boundary: tuple[str, ...] = ()
    part: str | None = None
    taken: tuple[Place, ...] = ()

    def on_boundary(self, space: Sequence[int]) -> bool:
        return bool(self.boundary) or not all(isinstance(self.extent[axis], tuple) for axis in space)


class Nodes(NamedTuple):
    """Quadrature points on a region.

    The product of the `weights` sums to one: a grid has a factor for each axis, and other points have one.
    On a boundary, `normals` has the outward unit normal's component along each coordinate.
    """

    points: Points
    weights: list[Tensor]
    normals: tuple[Tensor | float, ...] | None


class Region(ABC):
    """A part of a domain or of its boundary. `inputs` are the cases' scalars, on which a shape may depend."""

    @abstractmethod
    def quadrature(self, resolution: Resolution, inputs: Mapping[str, Tensor] | None = None) -> Nodes: ...


class Domain(ABC):
    @abstractmethod
    def region(self, place: Place) -> Region: ...
