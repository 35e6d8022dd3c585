"""Isoparametric elements (Ergatoudis et al., 1968): finding points in them, and reading values there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Field, Fields, Orders, Points
from opnet.numerics.simplices import TIME_TERMS, ElementValues, Simplices, lagrange, lattice

#: A point is looked for in so many elements: those whose straight outlines come nearest to holding it.
CANDIDATES = 6
#: Newton's steps in a curved element, and the size in barycentric coordinates of one that ends them.
MOST_STEPS, CONVERGED = 5, 1e-6
#: An element is taken to bulge, and its polynomial is extended, by no more than this share of its size.
REACH = 0.5
#: A point this far outside an element, for its size, is on its side: a polynomial only nears a true curve.
ON_A_SIDE = 1e-3
#: So many neighbouring points are compared with the elements around them at a time.
BLOCK = 256
#: In time, points are summed a few at a time, so that no product holds more values than this.
MOST_VALUES = 2**21
#: Two meshes are compared at so many points, if these are within the second share of an element.
COMPARED, SHIFT = 256, 0.1

Values = dict[str, Tensor]


class Sites(NamedTuple):
    """Points in `elements`, (1 or cases, count). `barycentric` is (1 or cases, 1 or count, each, corners)."""

    elements: Tensor
    barycentric: Tensor


@cache
def slopes(dimensions: int, degree: int) -> Tensor:
    """Each polynomial's slope along each edge from vertex 0, at each node: (edges, nodes, polynomials).

    A complex step gives them to full precision (Squire and Trapp, 1998).
    """
    vertices, step = torch.eye(dimensions + 1, dtype=torch.float64), 1e-30
    moved = lattice(dimensions, degree).double() / degree + 1j * step * (vertices[1:] - vertices[0])[:, None]
    return (lagrange(moved, degree).imag / step).contiguous()


def _inverse(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """And the determinant, by cofactors: ONNX has no inverse, and a library's is slow on 2 or 3 rows."""
    rows = matrices.unbind(-2)
    if len(rows) == 2:
        turn = matrices.new_tensor([1, -1])
        columns = [rows[1].flip(-1) * turn, -rows[0].flip(-1) * turn]
    else:
        columns = [torch.linalg.cross(rows[axis - 2], rows[axis - 1]) for axis in range(3)]
    determinant = (rows[0] * columns[0]).sum(-1)
    return torch.stack(columns, -1) / determinant[..., None, None], determinant


def _with_first(others: Tensor, total: float) -> Tensor:
    """Barycentric coordinates, or a change in them, from all but the first."""
    return torch.cat([total - others.sum(-1, keepdim=True), others], -1)


def _gathered(table: Tensor, numbers: Tensor) -> Tensor:
    """Each case's own rows of its table. Either may have one case that serves for all."""
    if numbers.shape[0] == 1:
        return table[:, numbers[0]]
    if table.shape[0] == 1:
        return table[0][numbers]
    return table[torch.arange(table.shape[0], device=table.device)[:, None, None], numbers]


class Stencil:
    """What turns values at the nodes into values at some sites, as (1 or cases, count, each)."""

    def __init__(self, simplices: Simplices, positions: Tensor, sites: Sites) -> None:
        self.sites, self.numbers, self.time = sites, simplices.elements[sites.elements], simplices.time
        self.nodes = _gathered(positions, self.numbers)
        self.polynomials = lagrange(sites.barycentric, simplices.degree)
        self.slopes = slopes(positions.shape[-1], simplices.degree).to(positions)
        self.along_edges = torch.einsum("bcqi,kij->bcqkj", self.polynomials, self.slopes)
        #: `inverse[..., a, k]` is the slope of barycentric coordinate k + 1 along axis a.
        self.inverse, self.determinant = _inverse(
            torch.einsum("bcqkn,bcna->bcqka", self.along_edges, self.nodes)
        )
        self.positions = torch.einsum("bcqn,bcna->bcqa", self.polynomials, self.nodes)

    def gradient(self, vertex: int) -> Tensor:
        """That of the vertex's barycentric coordinate, which points inwards from the opposite side."""
        return _with_first(self.inverse, 0.0)[..., vertex]

    def step_to(self, targets: Tensor) -> Tensor:
        """Newton's change in the barycentric coordinates."""
        return _with_first(((targets - self.positions)[..., None] * self.inverse).sum(-2), 0.0)

    def weights(self, orders: Orders) -> Tensor:
        """Each node's share in a derivative in space: (1 or cases, 1 or count, each, nodes of an element)."""
        in_space = [order for axis, order in enumerate(orders) if axis != self.time]
        axes = [axis for axis, order in enumerate(in_space) for _ in range(order)]
        if len(axes) > 2:
            raise UserError("On finite elements there are derivatives only up to order 2.")
        if not axes:
            return self.polynomials
        first = torch.einsum("bcqk,bcqkn->bcqn", self.inverse[..., axes[0], :], self.along_edges)
        if len(axes) == 1:
            return first
        second = torch.einsum("bcqi,kij,bcqk->bcqj", first, self.slopes, self.inverse[..., axes[1], :])
        # The element's own curvature is no part of the field's.
        return second - torch.einsum(
            "bcqa,bcqak,bcqkj->bcqj", second @ self.nodes, self.inverse, self.along_edges
        )

    def of(self, values: Tensor, orders: Orders) -> Tensor:
        """From (cases, nodes)."""
        weights, own = self.weights(orders), _gathered(values, self.numbers)
        if torch.compiler.is_exporting():  # ONNX Runtime's einsum does not broadcast
            return (weights * own[:, :, None]).sum(-1)
        return torch.einsum("bcqn,bcn->bcq", weights, own)


def _outlines(simplices: Simplices, positions: Tensor) -> Tensor:
    """The corners of the straight elements that fit the curved ones best.

    Their own vertices would not do: a sliver that has them all on a sphere lies wholly outside their hull.
    """
    dimensions, nodes = positions.shape[-1], positions[:, simplices.elements]
    centred = lattice(dimensions, simplices.degree).to(positions).T / simplices.degree - 1 / (dimensions + 1)
    return nodes.mean(2, keepdim=True) + dimensions / centred.square().sum() * centred @ nodes


def _candidates(corners: Tensor, targets: Tensor, count: int) -> Tensor:
    """For each target, the straight elements in which its least barycentric coordinate is largest."""
    inverse = _with_first(_inverse(corners[:, :, 1:] - corners[:, :, :1])[0], 0.0)
    at_origin = _with_first(-(corners[:, :, 0, :, None] * inverse[..., 1:]).sum(-2), 1.0)
    table = torch.cat([inverse, at_origin[:, :, None]], 2).permute(0, 2, 3, 1)
    targets = torch.cat([targets, torch.ones_like(targets[..., :1])], -1)

    def best(some: Tensor, part: Tensor) -> Tensor:
        depth = (some @ part.flatten(2)).unflatten(2, part.shape[2:]).amin(2)
        return (depth.topk(count) if count > 1 else depth.max(-1, keepdim=True)).indices

    if torch.compiler.is_exporting():
        return best(targets, table)
    low, high = corners[..., 0].aminmax(dim=2)
    margin = REACH * (corners.amax(2) - corners.amin(2)).amax(-1)
    order, found = targets[0, :, 0].argsort(), []
    for some in targets[:, order].split(BLOCK, 1):
        near = ((high + margin >= some[..., 0].min()) & (low - margin <= some[..., 0].max())).any(0)
        near = (near | (near.sum() < count)).nonzero()[:, 0]
        found.append(near[best(some, table[..., near])])
    return torch.cat(found, 1)[:, order.argsort()]


def _search(simplices: Simplices, positions: Tensor, targets: Tensor, count: int) -> tuple[Sites, Tensor]:
    """The best of `count` candidates, and how deep in it each target is. Outside it that is negative."""
    count = min(count, len(simplices.elements))
    corners = _outlines(simplices, positions)
    elements = _candidates(corners, targets, count)
    own, targets = _gathered(corners, elements), targets[:, :, None]
    inverse = _inverse(own[..., 1:, :] - own[..., :1, :])[0]
    straight = _with_first(((targets - own[..., 0, :])[..., None] * inverse).sum(-2), 1.0)
    targets, elements = targets.expand(-1, -1, count, -1).flatten(1, 2)[:, :, None], elements.flatten(1)
    moved, step = _newton(simplices, positions, Sites(elements, straight.flatten(1, 2)[:, :, None]), targets)
    depth = (moved.amin(-1) - step.abs().amax(-1))[..., 0].unflatten(1, (-1, count))
    # In a pinched element the steps may diverge, which does not put the target far outside.
    depth, best = depth.maximum(straight.amin(-1).clamp(max=0) - REACH).max(-1)
    best = best + count * torch.arange(best.shape[1], device=best.device)
    sites = Sites(elements.gather(1, best), _gathered(_within_reach(moved[:, :, 0]), best[..., None]))
    return sites, depth


def _newton(
    simplices: Simplices, positions: Tensor, sites: Sites, targets: Tensor, steps: int = MOST_STEPS
) -> tuple[Tensor, Tensor]:
    """The targets' barycentric coordinates in those elements, and the last step. Only some need many."""
    start = _within_reach(sites.barycentric)
    step = Stencil(simplices, positions, Sites(sites.elements, start)).step_to(targets)
    moved = start + step
    if steps == 1:
        return moved, step
    if torch.compiler.is_exporting():
        return _newton(simplices, positions, Sites(sites.elements, moved), targets, steps - 1)
    unsettled = (step.abs().amax(-1) > CONVERGED) & (sites.barycentric.amin(-1) > -REACH)
    if len(some := unsettled[..., 0].any(0).nonzero()[:, 0]):
        left = Sites(sites.elements[:, some], moved[:, some])
        moved[:, some], step[:, some] = _newton(simplices, positions, left, targets[:, some], steps - 1)
    return moved, step


def _within_reach(barycentric: Tensor) -> Tensor:
    barycentric = barycentric.clamp(min=-REACH)
    return barycentric / barycentric.sum(-1, keepdim=True)


def _stacked(simplices: Simplices, points: Points) -> Tensor:
    """Their positions in space. A grid's are listed once for all its times."""
    in_space = Points(tuple(x for axis, x in enumerate(points.coords) if axis != simplices.time), points.grid)
    return torch.stack(torch.broadcast_tensors(*in_space.scattered().coords), -1)


def locate(simplices: Simplices, positions: Tensor, points: Points) -> Stencil:
    """A point outside the mesh gets a near element's polynomial. Gradients reach the mesh's `positions`."""
    targets = _stacked(simplices, points).to(positions)
    fixed, wanted = positions.detach(), targets.detach()
    if torch.compiler.is_exporting():
        return Stencil(simplices, positions, _search(simplices, fixed, wanted, CANDIDATES)[0])
    sites, depth = _search(simplices, fixed, wanted, 1)
    # Beside a curved side, the straight outline may have pointed to the wrong element.
    doubtful = (depth < -CONVERGED) & (depth > -2 * REACH)
    for case in doubtful.any(1).nonzero()[:, 0].tolist():
        own, some = fixed[case % len(fixed), None], wanted[case % len(wanted), None, doubtful[case]]
        for whole, part in zip(sites, _search(simplices, own, some, CANDIDATES)[0], strict=True):
            whole[case, doubtful[case]] = part[0]
    stencil = Stencil(simplices, positions, sites)
    if not positions.requires_grad:
        return stencil
    step = stencil.step_to(targets[:, :, None])
    return Stencil(simplices, positions, Sites(sites.elements, sites.barycentric + step - step.detach()))


def holds(simplices: Simplices, positions: Tensor, points: Points, part: str | None = None) -> Tensor:
    """Whether each point is in the mesh or on it, and so for `part`: (1 or cases, *points.shape)."""
    return _holds(simplices, locate(simplices, positions, points), points, part)


def _holds(simplices: Simplices, stencil: Stencil, points: Points, part: str | None = None) -> Tensor:
    step = stencil.step_to(_stacked(simplices, points).to(stencil.nodes)[:, :, None])
    inside = (stencil.sites.barycentric - step.abs()).amin((2, 3)) > -ON_A_SIDE
    if part:
        inside = inside & torch.isin(stencil.sites.elements, simplices.regions[part].to(inside.device))
    if points.grid and simplices.time is not None:
        at_all_times = inside[..., None].expand(-1, -1, points.shape[simplices.time])
        return _on_grid(at_all_times, points, simplices.time)
    return inside.view(-1, *points.shape)


def side_by_side(first: ElementValues, second: ElementValues) -> tuple[Tensor, Values, Values] | None:
    """A rule's weights, and both sets' values at its points. None unless they are steady, on like meshes.

    No point is searched for. Half are spread by area and half by element, so they crowd where the mesh does.
    """
    simplices, dimensions, count = first.simplices, first.positions.shape[-1], COMPARED
    if not simplices.is_steady_like(second.simplices):
        return None
    corners = first.positions[0, simplices.elements[:, : dimensions + 1]]
    areas = _inverse(corners[:, 1:] - corners[:, :1])[1].abs()
    shares = (areas / areas.sum() + 1 / len(areas)) / 2
    elements = torch.searchsorted(shares.cumsum(0), (torch.arange(count).to(shares) + 0.5) / count)[None]
    places = torch.from_numpy(np.random.default_rng(0).dirichlet(np.ones(dimensions + 1), (1, count, 1)))
    here, there = (Stencil(simplices, own.positions, Sites(elements, places)) for own in (first, second))
    step = there.step_to(here.positions)
    if not step.abs().max() < SHIFT:
        return None
    there = Stencil(simplices, second.positions, Sites(elements, places + step))

    def read(stencil: Stencil, cases: ElementValues) -> Values:
        return {name: stencil.of(own, (0,) * dimensions)[..., 0] for name, own in cases.values.items()}

    return here.determinant[..., 0].abs() / shares[elements], read(here, first), read(there, second)


def _on_grid(values: Tensor, points: Points, time: int) -> Tensor:
    """From (cases, positions, times)."""
    shape = [count for axis, count in enumerate(points.shape) if axis != time]
    return values.unflatten(1, shape).movedim(-1, 1 + time)


def time_weights(breaks: Tensor, times: Tensor, order: int) -> tuple[Tensor, Tensor]:
    """Which of the held times make up a derivative at each of these, and with what weights."""
    piece = (times[..., None] > breaks[1:-1]).sum(-1)
    half = (breaks[piece + 1] - breaks[piece]) / 2
    local = ((times - breaks[piece]) / half - 1).clamp(-1 - CONVERGED, 1 + CONVERGED)
    points = np.polynomial.chebyshev.chebpts1(TIME_TERMS)
    series = np.polynomial.polynomial.polyder(np.linalg.inv(np.vander(points, increasing=True)), order)
    powers = torch.stack([local**power for power in range(len(series))], -1)
    rows = piece[..., None] * TIME_TERMS + torch.arange(TIME_TERMS, device=piece.device)
    return rows, powers @ times.new_tensor(series.tolist()) / half[..., None] ** order


def at_times(values: Tensor, breaks: Tensor, times: Tensor, order: int) -> Tensor:
    """(cases, held times, modes) to (cases, times, modes)."""
    rows, weights = time_weights(breaks, times.to(values), order)
    return (values[:, rows] * weights[..., None]).sum(2)


def modes_at(stencil: Stencil, modes: Tensor, orders: Orders) -> Tensor:
    """(modes, nodes) to (1 or cases, count, modes), for one site in each of the stencil's elements."""
    weights = stencil.weights(orders)[:, :, 0]
    numbers = stencil.numbers.expand_as(weights)
    if torch.compiler.is_exporting() or weights.requires_grad:
        terms = (modes.T[numbers[..., i]] * weights[..., i, None] for i in range(weights.shape[-1]))
        return reduce(torch.add, terms)
    found = torch.nn.functional.embedding_bag(
        numbers.flatten(0, 1), modes.T.contiguous(), mode="sum", per_sample_weights=weights.flatten(0, 1)
    )
    return found.unflatten(0, weights.shape[:2])


def in_time(
    values: Tensor, modes: Tensor, breaks: Tensor, stencil: Stencil, points: Points, orders: Orders
) -> Tensor:
    """One output of cases that are held as `InTime` says, at the points that the stencil was made for."""
    assert stencil.time is not None
    basis, times, order = modes_at(stencil, modes, orders), points.coords[stencil.time], orders[stencil.time]
    if points.grid:
        return _on_grid(basis @ at_times(values, breaks, times, order).mT, points, stencil.time)
    rows, weights = time_weights(breaks, times.to(values), order)

    def at(some: slice) -> Tensor:
        products = _gathered(values, rows[:, some]) * basis[:, some, None]
        return (products.sum(-1) * weights[:, some]).sum(-1)

    if torch.compiler.is_exporting():
        return at(slice(None))
    size = max(1, MOST_VALUES // (len(values) * len(modes) * TIME_TERMS))
    # Small results that were kept between the large products would fragment the heap.
    found = values.new_empty(len(values), points.count)
    for start in range(0, points.count, size):
        found[:, start : start + size] = at(slice(start, start + size))
    return found


def fields_of(cases: ElementValues, bounded: bool = False) -> Fields:
    """Outside the mesh they are NaN if `bounded`, and otherwise a near element's polynomial."""

    def read(stencil: Stencil, points: Points, field: Field) -> Tensor:
        values, orders = cases.values[field.name], field.orders
        if time := cases.time:
            return in_time(values, time.modes[field.name], time.breaks, stencil, points, orders)
        if not torch.compiler.is_exporting() and points.shared and len(cases.positions) == 1 < len(values):
            return modes_at(stencil, values, orders)[0].T.reshape(-1, *points.shape)
        return stencil.of(values, orders).reshape(-1, *points.shape)

    def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
        stencil = locate(cases.simplices, cases.positions, points)
        found = {field: read(stencil, points, field) for field in wanted}
        if not bounded:
            return found
        inside = _holds(cases.simplices, stencil, points)
        return {field: own.where(inside, torch.nan) for field, own in found.items()}

    return fields
