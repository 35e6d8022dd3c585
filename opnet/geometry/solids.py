"""Constructive solid geometry (Requicha, 1980): which points a solid holds, and points in it and on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opnet.fields import Points
from opnet.geometry.domain import REST, Bounds, Extent, Place, spatial_axes
from opnet.geometry.primitives import KINDS, Surface

#: A point this near to a surface, as a share of the box's longest side, is on it. float32 rounds by less.
NEARNESS = 1e-6
#: A place is looked for among so many points, and among more only if it is not found.
SEARCHES = (2**11, 2**14, 2**17)


class Primitive(NamedTuple):
    """One of `KINDS`. Its arguments are expressions in the scalar inputs."""

    kind: str
    arguments: tuple[Any, ...]


class Combination(NamedTuple):
    """The union (+), difference (-) or intersection (&) of two solids."""

    operation: str
    left: Solid
    right: Solid


Solid = Primitive | Combination


def primitives(solid: Solid) -> Iterator[Primitive]:
    if isinstance(solid, Primitive):
        yield solid
    else:
        yield from primitives(solid.left)
        yield from primitives(solid.right)


@dataclass(frozen=True, eq=False)
class Solids:
    """A shape and its parts for some cases, whose scalar `inputs` give each primitive these `arguments`.

    Positions are (1 or cases, count, axes of space), in float64 on the CPU.
    """

    bounds: Bounds
    whole: Solid
    parts: Mapping[str, Solid]
    inputs: Mapping[str, Tensor]
    arguments: Mapping[Primitive, Tensor]

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return spatial_axes(self.bounds)

    @cached_property
    def nearness(self) -> float:
        return NEARNESS * max(high - low for name, (low, high) in self.bounds.items() if name != "t")

    def solid(self, part: str | None) -> Solid:
        return Combination("&", self.whole, self.parts[part]) if part else self.whole

    def holds(self, solid: Solid, x: Tensor) -> Tensor:
        """Whether each position is in the solid. On its surface the answer may be either."""
        if isinstance(solid, Primitive):
            return KINDS[solid.kind].holds(self.arguments[solid], x)
        left, right = self.holds(solid.left, x), self.holds(solid.right, x)
        if solid.operation == "+":
            return left | right
        return left & (right if solid.operation == "&" else ~right)

    def contains(self, points: Points, part: str | None = None) -> Tensor:
        """A point on the surface has the solid beside it. A face that has been cut away has not."""
        coords = points.scattered().coords
        x = torch.stack(torch.broadcast_tensors(*(coords[axis] for axis in self.axes)), -1)
        x, solid = x.detach().cpu().double(), self.solid(part)
        inside = self.holds(solid, x)
        doubtful = ~inside.all(0)
        for direction in _directions(x.shape[-1]) if doubtful.any() else ():
            inside[:, doubtful] |= self.holds(solid, x[:, doubtful] + 2 * self.nearness * direction)
        return inside.view(-1, *points.shape).to(coords[0].device)

    def within(self, x: Tensor, extent: Extent) -> Tensor:
        spans = [extent[axis] for axis in self.axes]
        low, high = x.new_tensor([span if isinstance(span, tuple) else (span, span) for span in spans]).T
        return ((x >= low - self.nearness) & (x <= high + self.nearness)).all(-1)

    def surface(self, solid: Solid, unit: Tensor) -> Surface:
        """Points on each primitive, with outward normals. Off the solid's own surface their density is zero.

        A point is on it if the solid lies on just one side (Tilove, 1980).
        """
        items = list(dict.fromkeys(primitives(solid)))
        pieces = []
        for item, own in zip(items, unit.tensor_split(len(items), 1), strict=True):
            x, normals, density = KINDS[item.kind].surface(
                self.arguments[item], own[:, own[0, :, 0].argsort()]
            )
            pieces.append((x, normals.expand_as(x), density.expand(x.shape[:2]) / own.shape[1]))
        owners = torch.cat([torch.full(piece[0].shape[1:2], number) for number, piece in enumerate(pieces)])
        x, normals, density = (torch.cat(parts, 1) for parts in zip(*pieces, strict=True))
        sides = self._sides(solid, x, normals)
        for number, item in enumerate(items[:-1]):
            # Where surfaces coincide, the first one counts.
            density = density * ((owners <= number) | (self._sides(item, x, normals) == 0))
        return Surface(x, normals * sides[..., None], density * sides.abs())

    def _sides(self, solid: Solid, x: Tensor, normals: Tensor) -> Tensor:
        """1 where the normal leaves the solid, -1 where it enters, and 0 off the surface."""
        step = self.nearness * normals
        return self.holds(solid, x - step).double() - self.holds(solid, x + step).double()

    def boundary(self, place: Place, unit: Tensor) -> Surface:
        return self._narrowed(self.surface(self.whole, unit), place)

    def _narrowed(self, surface: Surface, place: Place) -> Surface:
        x, normals, density = surface
        return Surface(x, normals, density * self._belongs(place, x, normals))

    def _belongs(self, place: Place, x: Tensor, normals: Tensor) -> Tensor:
        named = torch.full(x.shape[:2], not place.boundary)
        for name in place.boundary:
            if name == REST:
                taken = [
                    torch.zeros_like(named),
                    *(self._belongs(other, x, normals) for other in place.taken),
                ]
                named |= ~torch.stack(taken).any(0)
            else:
                named |= self._sides(self.parts[name], x, normals) != 0
        if place.part:
            named &= self.holds(self.parts[place.part], x - self.nearness * normals)
        for number, axis in enumerate(self.axes):
            if not isinstance(place.extent[axis], tuple):
                named &= normals[..., number].abs() > 1 - NEARNESS**2
        return named & self.within(x, place.extent)

    @cached_property
    def _even_surface(self) -> Callable[[str | None, int], Surface]:
        """So many points on the shape or on a region. They are kept, since each part is sought among them."""
        return cache(lambda part, count: self.surface(self.solid(part), even(count, len(self.axes) - 1)))

    def search(self, place: Place) -> Surface:
        """Points on a boundary, or on a region's surface: some for each case, if it has any."""
        on_boundary = place.on_boundary(self.axes)
        for count in SEARCHES:
            found = self._even_surface(None if on_boundary else place.part, count)
            found = self._narrowed(found, place) if on_boundary else found
            if found.density.any(1).all():
                break
        return found

    def interior(self, place: Place, unit: Tensor) -> Surface:
        """Points in the extent, with no normals. Outside the region their density is zero."""
        low, high = unit.new_tensor([place.extent[axis] for axis in self.axes]).T
        density = self.holds(self.solid(place.part), x := low + (high - low) * unit).double()
        return Surface(
            x.expand(len(density), -1, -1), x.new_zeros(()).expand(*density.shape, len(low)), density
        )


@cache
def even(count: int, axes: int) -> Tensor:
    """Evenly spread points of the unit cube (Sobol, 1967), of which any long run is evenly spread too."""
    return torch.quasirandom.SobolEngine(axes, scramble=True, seed=0).draw(count, dtype=torch.float64)[None]


@cache
def _directions(axes: int) -> Tensor:
    """Directions all round, none of them along a likely face, so that one points into any blunt corner."""
    return torch.nn.functional.normalize(2 * even(4**axes, axes)[0] - 1, dim=-1)
