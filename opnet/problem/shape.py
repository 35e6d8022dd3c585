"""A problem's shape, which may differ from case to case, and random points in its regions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Points
from opnet.geometry.box import Box
from opnet.geometry.domain import WHOLE, Bounds, Domain, Nodes, Place, Region, spatial_axes
from opnet.geometry.primitives import Surface
from opnet.geometry.resolution import Grid, Resolution, Scatter
from opnet.geometry.solids import Solid, Solids, even, primitives
from opnet.numerics.chebyshev import Partition
from opnet.problem.expression import Leaf, Symbol, evaluate, leaves, name_of

#: A fixed region's points are drawn from a pool of at least this many, which is made once.
POOL = 2**14
#: The fewest points that are tried, so that each primitive has some, and the most over all cases.
FEWEST_TRIES, MOST_TRIES = 2**8, 2**21
#: No grid fits a shape, so this many random points, always the same, stand in for one.
GRID_POINTS = 1024


@dataclass(frozen=True, eq=False)
class Shape(Domain):
    """`solid` is where the problem is posed. `parts` has the named solids, and the box as `domain`.

    A part may reach outside the shape, and may only mark a material. With a `file`, which only the finite
    elements read, each is a primitive of the kind "file" whose argument, if it has one, names a group.
    """

    bounds: Bounds
    solid: Solid
    parts: Mapping[str, Solid]
    file: Path | None = None

    @property
    def axes(self) -> tuple[int, ...]:
        return spatial_axes(self.bounds)

    @property
    def is_box(self) -> bool:
        return self.solid == self.parts[WHOLE]

    @cached_property
    def inputs(self) -> list[str]:
        """The scalar inputs on which the shape or any part depends."""
        solids = [self.solid, *self.parts.values()]
        arguments = (node for solid in solids for item in primitives(solid) for node in item.arguments)
        return list(dict.fromkeys(name_of(leaf) for node in arguments for leaf in leaves(node)))

    def region(self, place: Place) -> Region:
        if any(isinstance(place.extent[axis], tuple) for axis in self.axes):
            return ShapeRegion(self, place)
        return Box(self.bounds).region(place)

    def at(self, inputs: Mapping[str, Tensor] | None = None) -> Solids:
        """The shape and its parts for the cases that have these scalar inputs."""
        if self.file:
            raise UserError(
                "A shape from a file can be learned only on its mesh. Leave model and loss at auto."
            )
        if self.inputs and inputs is None:
            raise UserError(f"The shape varies with '{self.inputs[0]}', so its cases share no points.")
        scalars = {name: (inputs or {})[name].detach().cpu().double().flatten() for name in self.inputs}
        values: dict[Leaf, Tensor] = {Symbol(name): numbers for name, numbers in scalars.items()}
        zero = torch.zeros(max(map(len, scalars.values()), default=1), dtype=torch.float64)
        items = dict.fromkeys(
            item for solid in (self.solid, *self.parts.values()) for item in primitives(solid)
        )
        arguments = {
            item: torch.stack([zero + evaluate(node, values) for node in item.arguments], -1)[:, None]
            for item in items
        }
        return Solids(self.bounds, self.solid, self.parts, scalars, arguments)

    def contains(
        self, points: Points, inputs: Mapping[str, Tensor] | None = None, part: str | None = None
    ) -> Tensor:
        """Whether each point is in the shape or on it, and so for `part`: (1 or cases, *points.shape)."""
        return self.at(inputs).contains(points, part)


@dataclass(frozen=True, eq=False)
class ShapeRegion(Region):
    """Its points are uniform in length, area or volume, by importance resampling (Rubin, 1987)."""

    shape: Shape
    place: Place

    def quadrature(self, resolution: Resolution, inputs: Mapping[str, Tensor] | None = None) -> Nodes:
        if isinstance(resolution, Grid):
            like, axes = (
                resolution.constant(0.0),
                [Partition(ends, [1]) for ends in self.shape.bounds.values()],
            )
            resolution = Scatter(axes, (1, GRID_POINTS), torch.Generator(like.device).manual_seed(0), like)
        rows, count = resolution.shape
        if self.shape.inputs:
            found = self._candidates(
                self.shape.at(inputs), count, self._uniform(resolution, 1, 1, len(self.shape.axes))
            )
            rows = len(found.density)
        else:
            found = self._pool
        # One draw in each stratum spreads them along the boundary (Kitagawa, 1996).
        shares = (torch.arange(count) + self._uniform(resolution, rows, count)) / count
        totals = found.density.cumsum(1)
        chosen = torch.searchsorted(
            totals if len(totals) > 1 else totals[0], shares * totals[:, -1:], right=True
        )
        cases, chosen = torch.arange(len(totals))[:, None], chosen.clamp(max=totals.shape[1] - 1)
        positions, normals = (values[cases, chosen].to(resolution.like).unbind(-1) for values in found[:2])
        in_box = (
            Box(self.shape.bounds).region(self.place).quadrature(resolution._replace(shape=(rows, count)))
        )
        coords, outward = list(in_box.points.coords), list[Tensor | float]([0.0] * len(self.shape.bounds))
        for axis, x, normal in zip(self.shape.axes, positions, normals, strict=True):
            coords[axis], outward[axis] = x, normal
        weights = resolution.like.new_full((1, count), 1 / count)
        on_boundary = self.place.on_boundary(self.shape.axes)
        return Nodes(Points(tuple(coords), grid=False), [weights], tuple(outward) if on_boundary else None)

    @staticmethod
    def _uniform(scatter: Scatter, *shape: int) -> Tensor:
        return scatter.like.new_empty(shape).uniform_(generator=scatter.generator).cpu().double()

    @cached_property
    def _pool(self) -> Surface:
        found = self._candidates(self.shape.at(), POOL, torch.zeros(len(self.shape.axes)))
        return Surface(*(values[:, found.density[0] > 0] for values in found))

    def _candidates(self, solids: Solids, wanted: int, shift: Tensor) -> Surface:
        """Evenly spread points, shifted (Cranley and Patterson, 1976), of which each case has `wanted`."""
        on_boundary, tries = self.place.on_boundary(solids.axes), 4 * wanted
        axes = len(solids.axes) - on_boundary
        while True:
            unit = (even(max(tries, FEWEST_TRIES), axes) + shift[..., :axes]) % 1
            found = (solids.boundary if on_boundary else solids.interior)(self.place, unit)
            fewest, tries = int((found.density > 0).sum(1).min()), 4 * tries
            if fewest >= wanted or tries * len(found.density) > MOST_TRIES:
                break
        if not fewest:
            raise UserError("A boundary or region of the shape is too small to draw points in.")
        return found
