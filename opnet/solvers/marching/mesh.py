"""One coordinate cut into elements, with a Legendre series on each."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import legendre

from opnet.numerics.chebyshev import gauss
from opnet.solvers.marching.survey import LEVELS, Detail
from opnet.solvers.marching.terms import Array

#: Elements shrink by this ratio towards a wall, a kink or a narrow source.
GRADING = 4.0
#: No element is narrower than this share of the interval: rounding would swamp its derivatives.
NARROWEST = 1e-9
#: Gauss points on an element, by the number of coordinates in space: at first, and at most. They are even,
#: or the sums over opposite faces would not close an element's own problem.
POINTS, MOST_POINTS = {1: 12, 2: 8, 3: 6}, {1: 20, 2: 16, 3: 8}
#: Where this share of the elements is too coarse, more points on each do more than halving.
MOST = 0.6
#: An element at a corner that is this many times rougher than its neighbour holds a layer or a singularity.
LAYER = 30.0


@cache
def _derivative(terms: int, order: int) -> Array:
    matrix = np.zeros((terms, terms))
    slopes = legendre.legder(np.diag(np.sqrt(2 * np.arange(terms) + 1)), order)
    matrix[: len(slopes)] = slopes
    return matrix


def basis(unit: Array, terms: int, order: int = 0) -> Array:
    """Derivatives of the Legendre polynomials of mean square one, at points of [-1, 1]: (points, terms)."""
    return legendre.legvander(unit, terms - 1) @ _derivative(terms, order)


@dataclass(frozen=True, eq=False)
class Mesh:
    """Elements between `breaks`, with `count` Gauss points each. `corners` are the walls and kinks."""

    breaks: Array
    count: int
    corners: Array

    @property
    def widths(self) -> Array:
        return np.diff(self.breaks)

    def placed(self, unit: Array) -> Array:
        """Points of [-1, 1], in every element."""
        return (self.breaks[:-1, None] + self.widths[:, None] * (unit + 1) / 2).ravel()

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """The element of each position, and where in [-1, 1] it lies there."""
        element = np.searchsorted(self.breaks[1:-1], positions, side="right")
        return element, 2 * (positions - self.breaks[element]) / self.widths[element] - 1

    def quadrature(self) -> tuple[Array, Array]:
        unit, weights = gauss(self.count // 2 + 1)
        return self.placed(unit), np.outer(self.widths, weights).ravel() / (2 * np.ptp(self.breaks))

    def cut(self, positions: Array) -> Mesh:
        positions = np.unique(positions[(positions > self.breaks[0]) & (positions < self.breaks[-1])])
        least = NARROWEST * np.ptp(self.breaks)
        positions = positions[np.diff(positions, prepend=-np.inf) > least]
        element, unit = self.locate(positions)
        apart = (1 - np.abs(unit)) * self.widths[element] / 2 > least
        return Mesh(np.union1d(self.breaks, positions[apart]), self.count, self.corners)

    def resolving(self, detail: Detail) -> Mesh:
        kinks = detail.kinks[np.isfinite(detail.kinks)]
        reach = detail.widths[..., None] * GRADING ** np.arange(20)
        reach[reach > np.ptp(self.breaks) * 2.0 ** (2 - LEVELS)] = np.nan
        around = detail.centres[..., None] + np.concatenate([-reach, reach], axis=-1)
        mesh = Mesh(self.breaks, self.count, np.union1d(self.corners, kinks))
        return mesh.cut(kinks).cut(detail.breaks).cut(around.ravel())

    def refined(self, excess: Array, dimensions: int) -> Mesh:
        """hp-refinement (Babuska and Guo, 1986): geometric at corners, and else by degree or by halving."""
        rough, most_points = excess > 1, MOST_POINTS[dimensions]
        if not rough.any():
            return self
        if rough.mean() > MOST and self.count < most_points:
            return Mesh(self.breaks, min(self.count + 4, most_points), self.corners)
        if rough.all() and dimensions > 1:
            # Twice the points on every axis would be too long a leap in cost.
            halved = self.cut(self.breaks[:-1] + self.widths / 2)
            return Mesh(halved.breaks, 2 * round(3 * self.count / 8), self.corners)
        cuts = [self.breaks[:-1][rough] + self.widths[rough] / 2]
        near = np.abs(self.breaks[:, None] - self.corners).min(1) <= NARROWEST * np.ptp(self.breaks)
        beside = np.pad(excess, 1, constant_values=np.inf)
        for ends, sign, inward in ((slice(None, -1), 1, beside[2:]), (slice(1, None), -1, beside[:-2])):
            layer = rough & near[ends] & (excess > LAYER * np.maximum(inward, 1))
            cuts += [self.breaks[ends][layer] + sign * self.widths[layer] / 2 / GRADING**k for k in (1, 2)]
        return self.cut(np.concatenate(cuts))
