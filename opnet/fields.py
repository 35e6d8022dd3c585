"""The seam between equations and whatever answers them: named fields at a set of points."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Orders = tuple[int, ...]
"""How often each coordinate is differentiated: (2, 1) on (x, t) is u_xxt."""

MAX_ORDER = 4


class Field(NamedTuple):
    """An output or an input, or a derivative of one."""

    name: str
    orders: Orders


@dataclass(frozen=True, eq=False)
class Points:
    """Where values are asked for, in physical units: one tensor per coordinate, in the domain's order.

    On a grid each tensor is one axis, (n,). Otherwise each is (1, count) for points that all cases
    share, or (cases, count) for points of each case's own. A grid of no axes is a single value a case.
    Models remember work by the identity of these tensors, so never change one in place.
    """

    coords: tuple[Tensor, ...]
    grid: bool
    #: For stored points in a mesh file: the arguments of `CellMesh` that describe its cells.
    cells: dict[str, Any] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one case's values."""
        return tuple(axis.shape[-1] for axis in self.coords) if self.grid else (self.coords[0].shape[1],)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def shared(self) -> bool:
        return self.grid or self.coords[0].shape[0] == 1

    def along(self, axis: int, values: Tensor | None = None) -> Tensor:
        """A coordinate, or `values` laid out like it, shaped to broadcast against (cases, *shape)."""
        values = self.coords[axis] if values is None else values
        if not self.grid:
            return values
        return values.view(1, *(-1 if other == axis else 1 for other in range(len(self.coords))))

    def scattered(self) -> Points:
        """The same points as a list, with the last axis of a grid varying fastest."""
        if not self.grid or not self.coords:
            return self
        mesh = torch.meshgrid(*self.coords, indexing="ij")
        return Points(tuple(coordinate.reshape(1, -1) for coordinate in mesh), grid=False)

    def take(self, cases: Tensor | slice) -> Points:
        return self if self.shared else Points(tuple(c[cases] for c in self.coords), grid=False)

    def to(self, *where: Any) -> Points:
        return Points(tuple(c.to(*where) for c in self.coords), self.grid, self.cells)


def shrunk(shape: Sequence[int], most: int) -> list[int]:
    """A shape of at most so many points, got by halving the longest axis again and again."""
    counts = [max(count, 1) for count in shape]
    while (excess := math.prod(counts) / most) > 1:
        longest = counts.index(max(counts))
        counts[longest] = int(counts[longest] / min(2, excess))
    return counts


def midpoints(ends: Sequence[float], count: int) -> Tensor:
    low, high = ends
    return low + (high - low) * (torch.arange(count, dtype=torch.float64) + 0.5) / count


Fields = Callable[[Points, Sequence[Field]], Mapping[Field, Tensor]]
"""A batch of cases that can be asked for fields. Each answer broadcasts against (cases, *points.shape)."""


def contract(coefficients: Tensor, tables: Sequence[Tensor], grid: bool) -> Tensor:
    """Sum a tensor-product series, given (cases, m1, m2, ...) and each axis's functions at the points.

    A table is (n, m) on a grid, or (cases, n, m) if each case has that axis moved. Otherwise it is
    (1 or cases, count, m).
    """
    values = coefficients
    if grid:
        for table in tables:
            # Each product moves the finished axis to the back, so the axes end up in order.
            cases, size, *others = values.shape
            if others:
                values = values.reshape(cases, size, -1).mT @ table.mT
            else:
                values = values @ table.T if table.dim() == 2 else values[:, None] @ table.mT
            values = values.view(-1, *others, table.shape[-2])
        return values
    if len(tables) == 1 and tables[0].shape[0] == 1:
        return values @ tables[0][0].T
    values = tables[0] @ values[..., None].flatten(2)
    for table in tables[1:]:
        values = (values.unflatten(-1, (table.shape[-1], -1)) * table[..., None]).sum(-2)
    return values[..., 0]
