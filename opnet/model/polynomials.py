"""Piecewise Chebyshev polynomials: the basis of the collocation solver, and the default features."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from opnet.fields import MAX_ORDER
from opnet.model.waves import Features
from opnet.numerics.chebyshev import Partition, differentiation_matrix, interpolation_matrix


class Piecewise(Features):
    """Functions given by Chebyshev coefficients, (pieces, terms, size). They are constant past the ends.

    `vanishing` counts, for each end, the derivatives that are zero there. They then come out as exact
    zeros, not as rounding error.
    """

    def __init__(
        self,
        breaks: list[float],
        coefficients: Tensor,
        periodic: bool = False,
        vanishing: Sequence[int] = (0, 0),
    ) -> None:
        super().__init__()
        self.ends, self.periodic, self.vanishing = (breaks[0], breaks[-1]), periodic, vanishing
        self.coefficients = coefficients
        pieces, terms, self.size = coefficients.shape
        edges = torch.tensor(breaks, dtype=torch.float64)
        halves = edges.diff() / 2
        tables = [coefficients]
        for _ in range(MAX_ORDER):
            tables.append(differentiation_matrix(terms) @ tables[-1] / halves[:, None, None])
        self.keep("tables", torch.stack(tables).flatten(1, 2))
        self.keep("edges", edges)
        self.keep("halves", halves)
        self.keep("degrees", torch.arange(terms, dtype=torch.float64))
        self.keep("numbers", torch.arange(pieces))

    tables: Tensor
    edges: Tensor
    halves: Tensor
    degrees: Tensor
    numbers: Tensor

    def forward(self, x: Tensor, order: int) -> Tensor:
        low, high = self.ends
        if self.periodic:
            x = x - (high - low) * torch.floor((x - low) / (high - low))
        x, edges = x[..., None], self.edges.to(x)
        local = (x - edges[:-1]) / self.halves.to(x) - 1
        if several := len(self.numbers) > 1:
            own = ((x >= edges[1:-1]).sum(-1, keepdim=True) == self.numbers).to(x.dtype)
            local = (local * own).sum(-1, keepdim=True)
        # Not a clamp, which would let the arc cosine's infinite slope through at the ends.
        local = torch.where(local.abs() >= 1, local.sign(), local)
        values = torch.cos(torch.acos(local) * self.degrees.to(x))
        if several:
            values = (own[..., None] * values[..., None, :]).flatten(-2)
        for end, count in zip((edges[0], edges[-1]), self.vanishing, strict=True):
            if order < count:
                values = values * (x != end)
        return values @ self.tables[order].to(x)


def through(functions: Callable[[Tensor], Tensor], mesh: Partition) -> Piecewise:
    """The polynomials that interpolate `functions`, which map (n,) to (n, size)."""
    points, fit = interpolation_matrix(max(mesh.terms))
    pieces = [fit @ functions(low + (high - low) * (points + 1) / 2) for low, high in mesh.pieces]
    return Piecewise(mesh.breaks, torch.stack(pieces))


def polynomials(
    mesh: Partition, order: int, rate: float, periodic: bool = False, vanishing: Sequence[int] = (0, 0)
) -> Piecewise:
    """All polynomials on the mesh that are smooth enough for an equation of this order.

    They are continuous below that order, across the ends too if periodic, and meet `vanishing`. They are
    rotated so that both they and their derivatives of that order are orthogonal, and scaled so that
    neither the value nor `derivative / rate**order` exceeds one. That keeps every fit well conditioned.
    """
    most, length = max(mesh.terms), mesh.breaks[-1] - mesh.breaks[0]
    points, fit = interpolation_matrix(most)
    orthonormal = fit @ torch.from_numpy(
        legendre.legvander(points.numpy(), most - 1) * np.sqrt(2 * np.arange(most) + 1)
    )
    blocks = [
        orthonormal[:, :terms] * (length / (b - a)) ** 0.5
        for (a, b), terms in zip(mesh.pieces, mesh.terms, strict=True)
    ]
    loose = Piecewise(mesh.breaks, torch.block_diag(*blocks).unflatten(0, (len(blocks), most)))

    tables = loose.tables.unflatten(1, (len(blocks), most))
    left, right = (tables * (-1) ** loose.degrees[:, None]).sum(2), tables.sum(2)
    rows = [
        left[: vanishing[0], 0],
        right[: vanishing[1], -1],
        (left[:order, 1:] - right[:order, :-1]).flatten(0, 1),
    ]
    if periodic:
        matched = max(order, 2 if len(blocks) == 1 else 1)
        rows.append(left[:matched, 0] - right[:matched, -1])
    conditions = torch.nn.functional.normalize(torch.cat(rows), dim=1, eps=1e-300)
    _, strengths, directions = torch.linalg.svd(conditions)
    allowed = directions[int((strengths > 1e-10).sum()) :].T

    x, _, weights = mesh.nodes()
    steepness = loose(x, order) @ allowed * weights.sqrt()[:, None] / rate**order
    _, sizes, rotation = torch.linalg.svd(steepness, full_matrices=False)
    mixing = allowed @ rotation.T / (1 + sizes**2 * (order > 0)).sqrt()
    return Piecewise(mesh.breaks, loose.coefficients @ mixing.flip(1), periodic, list(vanishing))
