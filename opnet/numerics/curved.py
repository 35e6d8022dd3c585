"""Isoparametric elements (Ergatoudis et al., 1968): finding points in them, and reading values there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Field, Fields, Orders, Points
from opnet.numerics.simplices import ElementValues, Simplices, lagrange, lattice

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
    return lagrange(moved, degree).imag / step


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
        self.sites, self.numbers = sites, simplices.elements[sites.elements]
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
        """Each node's share in a derivative: (1 or cases, 1 or count, each, nodes of an element)."""
        axes = [axis for axis, order in enumerate(orders) for _ in range(order)]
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
    corners = positions[:, simplices.elements[:, : positions.shape[-1] + 1]]
    elements = _candidates(corners, targets, count)
    own, targets = _gathered(corners, elements), targets[:, :, None]
    inverse = _inverse(own[..., 1:, :] - own[..., :1, :])[0]
    moved = _with_first(((targets - own[..., 0, :])[..., None] * inverse).sum(-2), 1.0).flatten(1, 2)[
        :, :, None
    ]
    targets, elements = targets.expand(-1, -1, count, -1).flatten(1, 2)[:, :, None], elements.flatten(1)
    for _ in range(MOST_STEPS):
        before, moved = moved, _within_reach(moved)
        step = Stencil(simplices, positions, Sites(elements, moved)).step_to(targets)
        moved = moved + step
        if not torch.compiler.is_exporting() and not (step.abs() > CONVERGED)[before.amin(-1) > -REACH].any():
            break
    depth = (moved.amin(-1) - step.abs().amax(-1))[..., 0].unflatten(1, (-1, count))
    depth, best = depth.max(-1)
    best = best + count * torch.arange(best.shape[1], device=best.device)
    return Sites(elements.gather(1, best), _gathered(_within_reach(moved[:, :, 0]), best[..., None])), depth


def _within_reach(barycentric: Tensor) -> Tensor:
    barycentric = barycentric.clamp(min=-REACH)
    return barycentric / barycentric.sum(-1, keepdim=True)


def _stacked(points: Points) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*points.scattered().coords), -1)


def locate(simplices: Simplices, positions: Tensor, points: Points) -> Stencil:
    """A point outside the mesh gets a near element's polynomial. Gradients reach the mesh's `positions`."""
    targets = _stacked(points).to(positions)
    fixed, wanted = positions.detach(), targets.detach()
    if torch.compiler.is_exporting():
        sites = _search(simplices, fixed, wanted, min(CANDIDATES, len(simplices.elements)))[0]
        return Stencil(simplices, positions, sites)
    sites, depth = _search(simplices, fixed, wanted, 1)
    # Beside a curved side, the straight outline may have pointed to the wrong element.
    doubtful = (depth < -CONVERGED) & (depth > -2 * REACH)
    for case in doubtful.any(1).nonzero()[:, 0].tolist():
        own, some = fixed[case % len(fixed), None], wanted[case % len(wanted), None, doubtful[case]]
        again = _search(simplices, own, some, min(CANDIDATES, len(simplices.elements)))[0]
        for whole, part in zip(sites, again, strict=True):
            whole[case, doubtful[case]] = part[0]
    stencil = Stencil(simplices, positions, sites)
    if not positions.requires_grad:
        return stencil
    step = stencil.step_to(targets[:, :, None])
    return Stencil(simplices, positions, Sites(sites.elements, sites.barycentric + step - step.detach()))


def holds(simplices: Simplices, positions: Tensor, points: Points, part: str | None = None) -> Tensor:
    """Whether each point is in the mesh or on it, and so for `part`: (1 or cases, *points.shape)."""
    stencil = locate(simplices, positions, points)
    step = stencil.step_to(_stacked(points).to(positions)[:, :, None])
    inside = (stencil.sites.barycentric - step.abs()).amin((2, 3)) > -ON_A_SIDE
    if part:
        inside = inside & torch.isin(stencil.sites.elements, simplices.regions[part].to(inside.device))
    return inside.view(-1, *points.shape)


def fields_of(cases: ElementValues) -> Fields:
    def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
        stencil = locate(cases.simplices, cases.positions, points)
        return {
            field: stencil.of(cases.values[field.name], field.orders).reshape(-1, *points.shape)
            for field in wanted
        }

    return fields
