"""Interpolating splines with not-a-knot ends (de Boor, 1978), in time and memory linear in the positions.

A cardinal spline is one at its own position and zero at the others. It dies away exponentially (Demko, 1977),
so those that lie far apart can be solved for together, as one sum.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

#: So many positions away, a quintic cardinal spline has fallen to 0.43**64, far below rounding.
REACH = 64
#: Points whose weights are made into one dense matrix.
BLOCK = 128


class CardinalSplines(NamedTuple):
    """The cardinal splines of some positions.

    Between two `edges`, the B-splines numbered in `reaching` have the Taylor coefficients `taylor`. Column k
    of `weights` holds the B-spline coefficients of the sum of cardinal splines k, k + 2 * REACH, and so on.
    """

    edges: Tensor
    taylor: Tensor
    reaching: Tensor
    weights: Tensor

    @classmethod
    def through(cls, positions: ArrayLike, degree: int) -> CardinalSplines:
        """For rising positions. The degree is lowered if they are too few."""
        from scipy.interpolate import BSpline, make_interp_spline  # slow to import, and few runs need it

        size = np.size(positions)
        degree = min(degree, size - 1)
        spline = make_interp_spline(positions, _combs(size, min(size, 2 * REACH)), k=degree)
        edges, each = np.unique(spline.t), np.arange(degree + 1)
        # Only `degree + 1` neighbouring B-splines reach a piece, so a sum over every so many isolates one.
        combs = BSpline(spline.t, _combs(size, degree + 1), degree)
        widths, first = np.diff(edges), np.arange(len(edges) - 1)[:, None]
        taylor = np.stack([combs(edges[:-1], nu=n) * widths[:, None] ** n for n in each])
        return cls(*map(torch.from_numpy, (edges, taylor, first + (each - first) % len(each), spline.c)))

    def stencil(self, x: Tensor, order: int) -> tuple[Tensor, Tensor]:
        """The numbers of the splines that reach each of `x`, and their derivatives: both (len(x), band)."""
        edges, (size, band) = self.edges.to(x), self.weights.shape
        # ONNX has no bucketize, and would take a loop over the points for embedding_bag.
        if exporting := torch.compiler.is_exporting():
            piece = (x[:, None] >= edges[:-1]).sum(1).clamp(min=1) - 1
        else:
            piece = torch.bucketize(x, edges[1:-1], right=True)
        width = edges.diff()[piece, None]
        local, taylor = (x[:, None] - edges[piece, None]) / width, self.taylor.to(x)[:, piece]
        values = torch.zeros_like(taylor[0])
        for power in range(len(taylor) - 1, order - 1, -1):
            values = values * local / (power - order + 1) + taylor[power]
        rows, weights, values = self.reaching[piece], self.weights.to(x), values / width**order
        if exporting:
            sums = (values[..., None] * weights[rows]).sum(1)
        else:
            sums = torch.nn.functional.embedding_bag(rows, weights, per_sample_weights=values, mode="sum")
        columns = torch.arange(band, device=x.device)
        if band == size:
            return columns.expand_as(sums), sums
        first = (piece[:, None] - REACH + len(taylor) // 2).clamp(0, size - band)
        return first + (columns - first) % band, sums

    def table(self, x: Tensor, order: int) -> Tensor:
        """The derivatives of every spline, (len(x), positions)."""
        numbers, values = self.stencil(x, order)
        if values.shape[1] == len(self.weights):
            return values
        return values.new_zeros(len(x), len(self.weights)).scatter(1, numbers, values)


def interpolate(values: Tensor, positions: np.ndarray, x: np.ndarray, degree: int) -> Tensor:
    """(..., positions) to (..., len(x)), for distinct positions in any order. Gradients pass through."""
    order = positions.argsort()
    # Positions that are out of reach of all of `x` have no say.
    places, each = np.sort(np.searchsorted(positions[order], x)), np.arange(len(order))
    near = order[np.searchsorted(places, each + REACH) > np.searchsorted(places, each - REACH)]
    splines, pieces = CardinalSplines.through(positions[near], degree), []
    for block in torch.tensor(x, dtype=torch.float64).split(BLOCK):
        numbers, weights = splines.stencil(block, 0)
        used, columns = numbers.unique(return_inverse=True)
        matrix = weights.new_zeros(len(block), len(used)).scatter(1, columns, weights)
        pieces.append(values[..., torch.from_numpy(near)[used]] @ matrix.to(values).T)
    return torch.cat(pieces, dim=-1)


def _combs(size: int, period: int) -> np.ndarray:
    return np.arange(size)[:, None] % period == np.arange(period)
