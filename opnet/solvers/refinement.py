"""Where a polynomial solution is too coarse, read from its last coefficients, and the mesh that mends it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.model.polynomials import Mesh
from opnet.solvers.collocation import Space

FEWEST_TERMS, MOST_TERMS, FRESH_TERMS = 5, 64, 10
# A layer at an end is cut off at this share of its piece.
GRADING = 0.15


@dataclass(frozen=True)
class Piece:
    """`spectrum` is the size of each degree's part of the solution, as a share of the outputs' scales.

    `roughness` is the size of the upper degrees' sum, at points from the piece's low end to its high end.
    """

    low: float
    high: float
    spectrum: Tensor
    roughness: Tensor

    @property
    def tail(self) -> float:
        return float(self.spectrum[-2:].norm())

    def trimmed(self, tolerance: float) -> int:
        left_out = self.spectrum.square().flip(0).cumsum(0).flip(0).sqrt()
        return min(len(self.spectrum), max(FEWEST_TERMS, int((left_out > tolerance / 3).sum()) + 2))

    def refined(self, tolerance: float, thinnest: float) -> list[tuple[float, int]]:
        """The pieces to take its place, as (high end, terms): more terms if it is smooth, else a cut."""
        terms, width = len(self.spectrum), self.high - self.low
        stride = max(2, terms // 4)
        decay = math.log(float(self.spectrum[-2 - stride : -stride].norm()) / self.tail + 1e-300) / stride
        wanted = math.log(self.tail / tolerance) / max(decay, 1e-3)
        peaked = self.roughness > 3 * self.roughness.median()
        start, end = bool(peaked[0]), bool(peaked[-1])
        if wanted > 0.75 * terms and (start or end) and terms >= FRESH_TERMS and GRADING * width > thinnest:
            cuts = [self.low + GRADING * width] * start + [self.high - GRADING * width] * end
            return [(edge, FRESH_TERMS) for edge in (*cuts, self.high)]
        more = terms + min(math.ceil(wanted) + 1, terms // 2)
        if more > MOST_TERMS:
            return [(self.low + width / 2, more * 5 // 8), (self.high, more * 5 // 8)]
        return [(self.high, more)]


def inspect(space: Space, coefficients: Tensor) -> list[list[Piece]]:
    """Every piece of every axis."""
    scaled = (coefficients * space.mass.sqrt() / len(coefficients) ** 0.5).split(space.sizes, dim=1)
    axes = []
    for axis, mesh in enumerate(space.meshes):
        covariance = torch.zeros(())
        for bases, part in zip(space.bases.values(), scaled, strict=True):
            rows = part.unflatten(1, [basis.size for basis in bases]).movedim(1 + axis, 0).flatten(1)
            x, weights = space.nodes.free.coords[axis], space.nodes.weights[axis]
            local = bases[axis].coefficients / (weights @ bases[axis].at(x, 0).square()).sqrt()
            covariance = covariance + local @ (rows @ rows.T) @ local.mT
        pieces = []
        for (low, high), terms, block in zip(mesh.pieces, mesh.terms, covariance, strict=True):
            block = block[:terms, :terms] * (high - low) / (mesh.breaks[-1] - mesh.breaks[0])
            upper = torch.arange(terms // 2, terms)
            values = torch.cos(torch.linspace(math.pi, 0, 2 * terms, dtype=torch.float64)[:, None] * upper)
            roughness = (values @ block[terms // 2 :, terms // 2 :] * values).sum(1).abs().sqrt()
            pieces.append(Piece(low, high, block.diagonal().abs().sqrt(), roughness))
        axes.append(pieces)
    return axes


def refine(axes: list[list[Piece]], tolerance: float, share: float) -> list[Mesh]:
    """Refine the pieces whose tail is above `share` of the worst, and trim those with terms to spare."""
    worst = max(piece.tail for pieces in axes for piece in pieces)
    meshes = []
    for pieces in axes:
        parts: list[tuple[float, int]] = []
        for piece in pieces:
            if piece.tail > max(tolerance, share * worst):
                parts += piece.refined(tolerance, thinnest=1e-6 * (pieces[-1].high - pieces[0].low))
            else:
                parts.append((piece.high, piece.trimmed(tolerance)))
        meshes.append(Mesh([pieces[0].low, *(high for high, _ in parts)], [terms for _, terms in parts]))
    return meshes


def rescaled(meshes: list[Mesh], factor: float) -> list[Mesh]:
    """The same pieces with more or fewer terms; every piece changes by one at least."""
    change = math.ceil if factor > 1 else math.floor
    return [Mesh(mesh.breaks, [max(3, change(terms * factor)) for terms in mesh.terms]) for mesh in meshes]
