"""Interpolation between the points at which data was stored, exact at those points themselves."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Orders, Points
from opnet.model.part import Part

HIGHEST_DERIVATIVE, MOST_DISTANCES = 2, 2**25


class Stencil(NamedTuple):
    """A value at each point as a weighted sum of values at a few nodes. Both are (..., points, slots)."""

    nodes: Tensor
    weights: Tensor

    def of_rows(self, table: Tensor, axis: int = 0) -> Tensor:
        """Interpolate `table` along `axis`, for one list of points."""
        shape = [-1 if other == axis else 1 for other in range(table.ndim)]
        slots = zip(self.nodes.unbind(-1), self.weights.unbind(-1), strict=True)
        terms = (
            table.index_select(axis, nodes.flatten()) * weights.reshape(shape) for nodes, weights in slots
        )
        return functools.reduce(torch.add, terms)

    def of_cases(self, values: Tensor) -> Tensor:
        """Interpolate (cases, nodes), each case at its own points."""
        return (values.gather(1, self.nodes.flatten(1)).view_as(self.weights) * self.weights).sum(-1)


class Nodes(Part):
    def stencil(self, coords: Sequence[Tensor], orders: Orders) -> Stencil:
        """For points given as one (lists, count) tensor per coordinate."""
        raise NotImplementedError

    def interpolate(self, table: Tensor, points: Points, orders: Orders) -> Tensor:
        """(nodes, columns) to (points, columns), for points that all cases share."""
        return self.stencil(points.scattered().coords, orders).of_rows(table)

    def of_cases(self, values: Tensor, coords: Sequence[Tensor], orders: Orders) -> Tensor:
        """(cases, nodes) to (cases, count), for points of each case's own."""
        return self.stencil(coords, orders).of_cases(values)


def interval_of(starts: Tensor, x: Tensor) -> Tensor:
    """The last of the rising `starts` at or below each `x`, by bisection: searchsorted does not export."""
    found, last = torch.zeros_like(x, dtype=torch.long), len(starts) - 1
    for bit in reversed(range(last.bit_length())):
        further = (found + 2**bit).clamp(max=last)
        found = torch.where(starts[further] <= x, further, found)
    return found


class CubicAxis(Part):
    """Interpolation through the nearest of some rising positions: by a cubic, or through more `slots`."""

    positions: Tensor
    spacing: Tensor
    first: Tensor
    polynomials: Tensor

    def __init__(self, positions: Tensor, slots: int = 4) -> None:
        super().__init__()
        count, at = len(positions), positions.double()
        self.slots, self.highest = min(slots, count), min(slots - 2, count - 1)
        spacing = torch.cat([at.diff(), at.diff()[-1:]]) if count > 1 else torch.ones_like(at)
        first = (torch.arange(count) - (slots - 1) // 2).clamp(0, count - self.slots)
        offsets = (at[first[:, None] + torch.arange(self.slots)] - at[:, None]) / spacing[:, None]
        self.keep("positions", positions)
        self.keep("spacing", spacing.to(positions))
        self.keep("first", first)
        self.keep(
            "polynomials", torch.linalg.inv(offsets[..., None] ** torch.arange(self.slots)).to(positions)
        )

    def forward(self, x: Tensor, order: int) -> Stencil:
        if order > self.highest:
            raise too_high(order)
        cell = interval_of(self.positions, x)
        # More than a spacing past either end, the value stays as it is there.
        offset = ((x - self.positions[cell]) / self.spacing[cell]).clamp(-1, 1)
        if not order and can_look_at(x) and not offset.any():
            return Stencil(cell[..., None], torch.ones_like(x)[..., None])
        polynomial = self.polynomials[cell]
        weights = polynomial[..., -1, :] * math.perm(self.slots - 1, order)
        for power in reversed(range(order, self.slots - 1)):
            weights = weights * offset[..., None] + polynomial[..., power, :] * math.perm(power, order)
        nodes = self.first[cell][..., None] + torch.arange(self.slots, device=x.device)
        return Stencil(nodes, weights / self.spacing[cell][..., None] ** order if order else weights)


class Lattice(Nodes):
    """A grid, whose nodes are numbered with the last axis fastest. Without axes it is a single node."""

    def __init__(self, axes: Sequence[Tensor], slots: int = 4) -> None:
        super().__init__()
        self.axes = torch.nn.ModuleList(CubicAxis(positions, slots) for positions in axes)
        self.shape = [len(positions) for positions in axes]

    def stencil(self, coords: Sequence[Tensor], orders: Orders) -> Stencil:
        whole, *others = (axis(x, order) for axis, x, order in zip(self.axes, coords, orders, strict=True))
        for own, size in zip(others, self.shape[1:], strict=True):
            nodes = whole.nodes[..., None] * size + own.nodes[..., None, :]
            whole = Stencil(
                nodes.flatten(-2), (whole.weights[..., None] * own.weights[..., None, :]).flatten(-2)
            )
        return whole

    def interpolate(self, table: Tensor, points: Points, orders: Orders) -> Tensor:
        if not points.grid:
            return super().interpolate(table, points, orders)
        values = table.reshape(*self.shape, -1)
        for index, (axis, x, order) in enumerate(zip(self.axes, points.coords, orders, strict=True)):
            if order or not can_look_at(x) or not torch.equal(x, axis.get_buffer("positions")):
                values = axis(x, order).of_rows(values, index)
        return values.reshape(-1, table.shape[1])


class NodeIndex:
    """Finds the node at each place, by bisection along a direction that no row of nodes is square to."""

    def __init__(self) -> None:
        self.sorted: dict[torch.dtype, tuple[Tensor, Tensor, Tensor]] = {}

    def find(self, nodes: Tensor, places: Tensor) -> Tensor | None:
        """For (nodes, coordinates) and (..., coordinates). None unless every place is a node."""
        if nodes.dtype not in self.sorted:
            spans = (nodes.amax(0) - nodes.amin(0)).double()
            direction = torch.arange(len(spans)).double().exp() / spans.where(spans > 0, 1)
            self.sorted[nodes.dtype] = direction, *_along(direction, nodes).sort()
        direction, keys, order = self.sorted[nodes.dtype]
        found = order[torch.searchsorted(keys, _along(direction, places)).clamp(max=len(keys) - 1)]
        return found if torch.equal(nodes[found], places) else None


def _along(direction: Tensor, places: Tensor) -> Tensor:
    """Term by term, since a matrix product may round two equal rows differently."""
    return functools.reduce(torch.add, (places.double() * direction).unbind(-1)).contiguous()


class Mesh(Nodes):
    """Nodes anywhere, (nodes, coordinates). Distances along each coordinate are counted in its `units`."""

    positions: Tensor
    units: Tensor

    def __init__(self, positions: Tensor, units: Tensor) -> None:
        super().__init__()
        self.keep("positions", positions)
        self.keep("units", units)
        self.trees: dict[torch.dtype, Any] = {}
        self.index = NodeIndex()

    def stencil(self, coords: Sequence[Tensor], orders: Orders) -> Stencil:
        points = torch.stack(list(coords), dim=-1)
        own = self.index.find(self.positions, points) if not any(orders) and can_look_at(points) else None
        if own is not None:
            return Stencil(own[..., None], torch.ones_like(points[..., :1]))
        found = local_fit(self.positions[None], points.flatten(0, 1)[None], self.units, orders, self.trees)
        return Stencil(*(part.reshape(*points.shape[:2], part.shape[-1]) for part in found))


def local_fit(
    nodes: Tensor,
    points: Tensor,
    units: Tensor,
    orders: Orders,
    trees: dict | None = None,
    near: Tensor | None = None,
) -> Stencil:
    """Interpolating moving least squares (Lancaster and Salkauskas, 1981): a quadratic around each point.

    `nodes` is (lists, nodes, coordinates) and `points` is (lists, count, coordinates). `trees` keeps the
    search tree of nodes that never change. `near` lists each point's neighbours, if distance does not tell.
    """
    if sum(orders) > HIGHEST_DERIVATIVE:
        raise too_high(sum(orders))
    axes, eps = range(nodes.shape[-1]), torch.finfo(nodes.dtype).eps
    terms = [term for degree in (1, 2) for term in itertools.combinations_with_replacement(axes, degree)]
    slots = min(2 * len(terms) + 5, nodes.shape[1])
    if near is None:
        near = _nearest(nodes.detach() / units, points.detach() / units, slots, trees)
    near = near[..., :slots]
    around = nodes.gather(1, near.flatten(1)[..., None].expand(-1, -1, len(axes)))
    offsets = (around.unflatten(1, (points.shape[1], slots)) - points[:, :, None]) / units
    squares = offsets.square().sum(-1)
    # The farthest node has no weight, so that nothing jumps when another takes its place.
    # Floors are clamps, since the ONNX optimizer drops the addition of a tiny number.
    reach = squares.amax(-1, keepdim=True).clamp(min=eps**2) * (1 if slots < nodes.shape[1] else 2)
    offsets, squares = offsets / reach.sqrt()[..., None], squares / reach
    weights = (1 - squares).square().clamp(min=eps) / squares.clamp(min=eps)
    basis = torch.stack([math.prod(offsets[..., axis] for axis in term) for term in terms], dim=-1)  # type: ignore[misc]
    shares = weights / weights.sum(-1, keepdim=True)
    mean = (shares[..., None] * basis).sum(-2)
    weighted = weights[..., None] * (basis - mean[..., None, :])
    normal = weighted.mT @ (basis - mean[..., None, :])
    # Damping grows where the nodes lie all to one side, as in a hole or off a surface.
    damping = (0.1 * mean[..., : len(axes)].square().sum(-1).square()).clamp(min=eps**0.6)
    identity = torch.eye(len(terms), dtype=nodes.dtype, device=nodes.device)
    normal = normal + damping[..., None, None] * identity
    if not any(orders):
        return Stencil(near, shares - (weighted * solve_small(normal, mean)[..., None, :]).sum(-1))
    term = tuple(axis for axis in axes for _ in range(orders[axis]))
    picked = identity[terms.index(term)].expand_as(mean)
    slope = (weighted * solve_small(normal, picked)[..., None, :]).sum(-1)
    return Stencil(near, slope * max(orders) / math.prod(units[axis] * reach.sqrt() for axis in term))


def can_look_at(values: Tensor) -> bool:
    """Whether a shortcut may depend on these values: a GPU would stall, and a graph would lose them."""
    return values.is_cpu and not values.requires_grad and not torch.compiler.is_exporting()


def _nearest(nodes: Tensor, points: Tensor, count: int, trees: dict | None) -> Tensor:
    """The `count` nodes nearest to each point: by a tree on the CPU, and else by trying all."""

    def among_all(some: Tensor) -> Tensor:
        return (some[:, :, None] - nodes[:, None]).square().sum(-1).topk(count, largest=False).indices

    if torch.compiler.is_exporting():
        return among_all(points)
    if not nodes.is_cpu:
        step = max(1, MOST_DISTANCES // nodes.numel())
        return torch.cat([among_all(some) for some in points.split(step, dim=1)], dim=1)
    from scipy.spatial import KDTree

    found = []
    for own, asked in zip(nodes.numpy(), points.numpy(), strict=True):
        known = {} if trees is None else trees
        if nodes.dtype not in known:
            known[nodes.dtype] = KDTree(own)
        found.append(torch.from_numpy(known[nodes.dtype].query(asked, range(1, count + 1))[1]))
    return torch.stack(found)


def solve_small(matrix: Tensor, right: Tensor) -> Tensor:
    """Gauss-Jordan elimination on small positive definite systems, because linalg.solve does not export."""
    rows = torch.cat([matrix, right[..., None]], dim=-1)
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    for index in range(matrix.shape[-1]):
        pivot = rows[..., index, :] / rows[..., index, index, None]
        rows = rows - (rows[..., index] - identity[index])[..., None] * pivot[..., None, :]
    return rows[..., -1]


def too_high(order: int) -> UserError:
    return UserError(
        f"This operator interpolates between stored points, which give no derivative of order {order}. "
        "For higher derivatives, train with model=separable."
    )
