"""hp-refinement by the decay of each piece's coefficients (Mavriplis, 1994)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.numerics.chebyshev import Partition
from opnet.problem.problem import Problem
from opnet.solvers.collocation.discretisation import unknowns
from opnet.solvers.collocation.levenberg_marquardt import Iterate
from opnet.solvers.collocation.space import Linearised, Space

# Terms on a piece: enough for a fourth derivative; in a layer; beside one; and before it is cut in two.
FEWEST_TERMS, THIN_TERMS, FRESH_TERMS, MOST_TERMS = 5, 8, 10, 64
# Pieces thinner than this share of an axis are resolved less and less finely: few questions fall in them.
THIN = 0.01
# An end has a layer if the NEAR share of its piece holds a CROWDED share of the piece's residual.
NEAR, CROWDED = 0.06, 0.35
# The layer is then cut off at this share of the piece.
GRADING = 0.15


@dataclass(frozen=True)
class Piece:
    """`spectrum` is the size of each degree's part of the solution, as a share of the outputs' scales.

    `share` is the piece's part of the squared residual, and `at_ends` how much of that lies next to each end.
    """

    low: float
    high: float
    spectrum: Tensor
    share: float
    at_ends: tuple[float, float]

    @property
    def tail(self) -> float:
        return float(self.spectrum[-2:].norm())

    @property
    def singular(self) -> bool:
        """Much of the whole residual lies at one of its ends, which its tail need not show."""
        return self.share * max(self.at_ends) > CROWDED

    def trimmed(self, tolerance: float) -> int:
        """The terms that it needs, with two more to show its tail."""
        left_out = self.spectrum.square().flip(0).cumsum(0).flip(0).sqrt()
        return min(len(self.spectrum), max(FEWEST_TERMS, int((left_out > tolerance / 3).sum()) + 2))

    def missing_terms(self, tolerance: float) -> float:
        """How many more terms bring its tail to the tolerance, if the spectrum goes on falling as it does."""
        stride = max(2, len(self.spectrum) // 4)
        earlier = float(self.spectrum[-2 - stride : -stride].norm())
        decay = math.log(earlier / self.tail + 1e-300) / stride
        return math.log(self.tail / tolerance) / max(decay, 1e-3)

    def refined(self, tolerance: float, thinnest: float) -> list[tuple[float, int]]:
        """The pieces to take its place, as (high end, terms): more terms if it is smooth, else a cut."""
        terms, missing = len(self.spectrum), self.missing_terms(tolerance)
        layer = GRADING * (self.high - self.low)
        at_low, at_high = (share > CROWDED and share > max(self.at_ends) / 2 for share in self.at_ends)
        rough = missing > terms / 2 or terms >= 24 or self.singular
        if rough and (at_low or at_high) and terms >= THIN_TERMS and layer > thinnest:
            rest = max(min(terms, FRESH_TERMS), 2 * terms // 3)
            parts = [(self.high - layer, rest), (self.high, THIN_TERMS)] if at_high else [(self.high, rest)]
            return [(self.low + layer, THIN_TERMS), *parts] if at_low else parts
        more = terms + min(max(0, math.ceil(missing)) + 1, terms // 2)
        if more > MOST_TERMS:
            return [(self.low + (self.high - self.low) / 2, more * 5 // 8), (self.high, more * 5 // 8)]
        return [(self.high, more)]


def _residual_shares(
    state: Linearised, axis: int, low: float, high: float
) -> tuple[float, tuple[float, float]]:
    """A smooth piece spreads its residual evenly, and so has little of it this near to an end."""
    sums = torch.zeros(4, dtype=torch.float64)
    for row, residual in zip(state.rows, state.residuals, strict=True):
        if axis in row.equation.spans:
            squares = residual.square().movedim(1 + axis, 0).flatten(1).sum(1)
            unit = (row.rule.free.coords[axis] - low) / (high - low)
            parts = ((0, NEAR), (1 - NEAR, 1), (0, 1), (-math.inf, math.inf))
            sums += torch.stack([(unit > a) & (unit < b) for a, b in parts]).double() @ squares
    start, end, own, whole = (sums + 1e-300).tolist()
    return own / whole, (start / own, end / own)


def _energies(space: Space, coefficients: Tensor, axis: int) -> Tensor:
    """(pieces, degrees): the mean square of each Chebyshev coefficient along an axis, over all outputs."""
    x, weights = space.nodes.free.coords[axis], space.nodes.weights[axis]
    energies = []
    for name, part in space.split(coefficients * space.mass.sqrt()).items():
        basis = space.bases[name][axis]
        to_chebyshev = basis.coefficients / (weights @ basis.at(x, 0).square()).sqrt()
        energies.append((to_chebyshev @ part.movedim(1 + axis, 0).flatten(1)).square().sum(2))
    return torch.stack(energies).sum(0) / len(coefficients)


def inspect(space: Space, solution: Iterate) -> list[list[Piece]]:
    """Every piece of every axis."""
    axes = []
    for axis, mesh in enumerate(space.meshes):
        energies, pieces = _energies(space, solution.coefficients, axis), []
        for (low, high), terms, energy in zip(mesh.pieces, mesh.terms, energies, strict=True):
            width = (high - low) / (mesh.breaks[-1] - mesh.breaks[0])
            spectrum = (energy[:terms] * width).sqrt() * min(1.0, width / THIN)
            pieces.append(Piece(low, high, spectrum, *_residual_shares(solution.state, axis, low, high)))
        axes.append(pieces)
    return axes


def refine(axes: list[list[Piece]], tolerance: float) -> list[Partition]:
    """Refine the worst pieces, whose error spills into all others, and trim those with terms to spare."""
    worst = max(piece.tail for pieces in axes for piece in pieces)
    meshes = []
    for pieces in axes:
        parts: list[tuple[float, int]] = []
        for piece in pieces:
            if piece.tail > max(tolerance, 0.02 * worst) or (piece.singular and piece.tail > tolerance / 10):
                parts += piece.refined(tolerance, thinnest=1e-6 * (pieces[-1].high - pieces[0].low))
            else:
                parts.append((piece.high, piece.trimmed(tolerance)))
        meshes.append(Partition([pieces[0].low, *(high for high, _ in parts)], [terms for _, terms in parts]))
    return meshes


def coarsened(problem: Problem, meshes: list[Partition], most: float, factor: float) -> list[Partition]:
    """The meshes, rescaled by `factor` until they have at most this many unknowns, if they can."""
    while unknowns(problem, meshes) > most and meshes != rescaled(meshes, factor):
        meshes = rescaled(meshes, factor)
    return meshes


def rescaled(meshes: list[Partition], factor: float) -> list[Partition]:
    """The same pieces with more or fewer terms; every piece changes by one at least."""
    change = math.ceil if factor > 1 else math.floor
    return [
        Partition(mesh.breaks, [max(3, change(terms * factor)) for terms in mesh.terms]) for mesh in meshes
    ]
