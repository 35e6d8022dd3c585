"""Interpolation in the triangles or tetrahedra of a stored mesh, which never reaches across a wall."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from opnet.fields import Orders, Points
from opnet.model.nodes import (
    HIGHEST_DERIVATIVE,
    CubicAxis,
    NodeIndex,
    Nodes,
    Stencil,
    can_look_at,
    solve_small,
    too_high,
)
from opnet.numerics import curved
from opnet.numerics.simplices import Simplices

#: By dimension, the neighbours through which a node's quadratic is fitted: about two rings of them.
PATCH = {2: 18, 3: 32}
#: Where a patch is so distorted that its weights add up to more, the correction is scaled down to this.
MOST_CORRECTION = 2.0
POINTS_AT_ONCE = 4096


def patches_of(
    simplices: Tensor, count: int, size: int, rings: int = 2, some: Tensor | None = None
) -> Tensor:
    """Each node, or `some`, and then `size` others by how many short paths lead there. It pads its row."""
    import numpy as np
    from scipy.sparse import csr_array

    cells, corners = simplices.shape
    starts = np.arange(0, cells * corners + 1, corners)
    incidence = csr_array((np.ones(cells * corners), simplices.flatten().numpy(), starts), (cells, count))
    edges, own = (incidence.T @ incidence).sign().tocsr(), np.arange(count) if some is None else some.numpy()
    paths = edges[own]
    for _ in range(rings - 1):
        paths = paths @ edges
    rows = np.arange(len(own)).repeat(np.diff(paths.indptr))
    paths.data[paths.indices == own[rows]] = np.inf
    order = np.lexsort([-paths.data, rows])
    rank = np.arange(len(rows)) - paths.indptr[rows]
    patches = own[:, None].repeat(size + 1, axis=1)
    patches[rows[rank <= size], rank[rank <= size]] = paths.indices[order][rank <= size]
    return torch.from_numpy(patches)


def locate(simplices: Tensor, positions: Tensor, places: Tensor) -> curved.Stencil:
    """For places as (count, dimensions)."""
    points = Points(tuple(places.T[:, None]), grid=False)
    return curved.locate(Simplices(1, simplices, simplices[:0], {}, {}), positions[None], points)


class CellMesh(Nodes):
    """Linear interpolation, made exact for quadratics by each corner's recovered gradient.

    That gradient, and the second derivatives, are those of a quadratic through the corner's patch of
    neighbours (Zhang and Naga, 2005). `positions` are in the coordinates numbered by `axes`. With `times`
    along the remaining one, the nodes come once for each.
    """

    positions: Tensor
    simplices: Tensor
    patches: Tensor

    def __init__(
        self, axes: list[int], positions: Tensor, simplices: Tensor, patches: Tensor, times: Tensor | None
    ) -> None:
        super().__init__()
        self.axes, self.times = axes, None if times is None else CubicAxis(times)
        for name, fixed in {"positions": positions, "simplices": simplices, "patches": patches}.items():
            self.keep(name, fixed)
        self.index = NodeIndex()
        curved.slopes(len(axes), 1)  # It is cached, so it must not first be made in a trace.

    @classmethod
    def of(cls, points: Points) -> tuple[CellMesh, Tensor] | None:
        """If the points are the nodes of their cells: with the point that each of its nodes is."""
        if not points.cells:
            return None
        places, axes, positions = torch.cat(points.coords).T, points.cells["axes"], points.cells["positions"]
        others = [column for axis, column in enumerate(places.T) if axis not in axes]
        times = others[0].unique() if others else None
        order = others[0].argsort(stable=True) if others else torch.arange(len(places))
        repeats = 1 if times is None else len(times)
        if len(others) > 1 or not torch.equal(places[order][:, axes], positions.repeat(repeats, 1)):
            return None
        return cls(**points.cells, times=times), order

    def interpolate(self, table: Tensor, points: Points, orders: Orders) -> Tensor:
        """The stencil is wide, so it is applied in one operation, and not a slot at a time."""
        nodes, weights = (part[0] for part in self.stencil(points.scattered().coords, orders))
        if torch.compiler.is_exporting():
            return (table[nodes] * weights[..., None]).sum(1)
        return torch.nn.functional.embedding_bag(
            nodes, table.contiguous(), mode="sum", per_sample_weights=weights
        )

    def stencil(self, coords: Sequence[Tensor], orders: Orders) -> Stencil:
        places = torch.stack([coords[axis].flatten() for axis in self.axes], dim=1)
        found = self._in_space(places, [k for k, axis in enumerate(self.axes) for _ in range(orders[axis])])
        if self.times is not None:
            (axis,) = set(range(len(coords))) - set(self.axes)
            when = self.times(coords[axis].flatten(), orders[axis])
            nodes = when.nodes[..., None] * len(self.positions) + found.nodes[:, None]
            found = Stencil(nodes.flatten(1), (when.weights[..., None] * found.weights[:, None]).flatten(1))
        return Stencil(*(part.reshape(*coords[0].shape, part.shape[-1]) for part in found))

    def _in_space(self, places: Tensor, along: list[int]) -> Stencil:
        """For the derivative `along` these of the mesh's own axes."""
        if len(along) > HIGHEST_DERIVATIVE:
            raise too_high(len(along))
        if torch.compiler.is_exporting():
            return self._recovered(places, along)
        if not along and can_look_at(places) and (nodes := self._at_nodes(places)) is not None:
            return Stencil(nodes[:, None], torch.ones_like(places[:, :1]))
        # Places that are near each other share the search for their cells.
        order = places[:, 0].argsort()
        parts = [self._recovered(some, along) for some in places[order].split(POINTS_AT_ONCE)]
        return Stencil(*(torch.cat(own)[order.argsort()] for own in zip(*parts, strict=True)))

    def _at_nodes(self, places: Tensor) -> Tensor | None:
        """The node at each place, if all are at one. The order tells apart the two sides of a cut."""
        count, total = len(self.positions), torch.arange(len(places))
        repeats = max(1, len(places) // count)
        for nodes in (total % count, (total // repeats) % count):
            if torch.equal(self.positions[nodes], places):
                return nodes
        return self.index.find(self.positions, places)

    def _recovered(self, places: Tensor, along: list[int]) -> Stencil:
        cell = locate(self.simplices, self.positions, places)
        shares, frame = cell.sites.barycentric[0, :, 0], cell.inverse[0]
        patches = self.patches[cell.numbers[0]]
        corners = self.positions[patches[..., 0]]
        # In the cell's own coordinates, a stretched mesh is like an even one.
        offsets = (self.positions[patches[..., 1:]] - corners[:, :, None]) @ frame
        pairs = list(itertools.combinations_with_replacement(range(len(self.axes)), 2))
        squares = torch.stack([offsets[..., k] * offsets[..., m] for k, m in pairs], dim=-1)
        basis = torch.cat([offsets, squares], dim=-1)
        weighted = basis * torch.linspace(1, 0.2, basis.shape[2], device=basis.device).to(basis)[:, None] ** 4
        normal = weighted.mT @ basis
        # A patch at a corner of the mesh may not fix every term.
        eps, sizes = torch.finfo(normal.dtype).eps, (weighted * basis).sum(2).clamp(min=1e-3)
        damping = torch.cat([sizes[..., : len(self.axes)] * eps, sizes[..., len(self.axes) :] * eps**0.5], -1)
        normal = normal + damping[..., None] * torch.eye(basis.shape[-1], device=basis.device).to(basis)
        linear, quadratic = torch.zeros_like(corners), torch.zeros_like(squares[:, :, 0])
        if not along:
            linear = ((places[:, None] - corners)[:, :, None] @ frame)[:, :, 0] / 2
        elif len(along) == 1:
            linear = linear + frame[:, :, along[0]]
        else:
            a, b = frame[:, :, along[0]], frame[:, :, along[1]]
            quadratic = quadratic + torch.stack(
                [a[..., k] * b[..., m] + a[..., m] * b[..., k] for k, m in pairs], -1
            )
        weights = (weighted * solve_small(normal, torch.cat([linear, quadratic], -1))[:, :, None]).sum(-1)
        if not along:
            weights = weights / (weights.abs().sum(-1, keepdim=True) / MOST_CORRECTION).clamp(min=1)
        weights = torch.cat([float(not along) - weights.sum(-1, keepdim=True), weights], dim=-1)
        return Stencil(patches.flatten(1), (shares[..., None] * weights).flatten(1))
