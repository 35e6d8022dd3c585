"""Intervals cut into pieces, with Gauss quadrature and Chebyshev series on each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from numpy.polynomial import chebyshev, legendre
from torch import Tensor

gauss = cache(legendre.leggauss)


@dataclass(frozen=True)
class Partition:
    """An interval cut at `breaks`, ends included, with `terms` polynomials on each piece."""

    breaks: list[float]
    terms: list[int]

    @property
    def pieces(self) -> list[tuple[float, float]]:
        return list(pairwise(self.breaks))

    def points(self) -> Tensor:
        """Each piece's Chebyshev points, rising: one for each term."""
        own = zip(self.pieces, self.terms, strict=True)
        return torch.cat([chebyshev_points(low, high, terms) for (low, high), terms in own])

    def nodes(
        self, span: Sequence[float] | None = None, density: float = 1.0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gauss points, their weights for a mean, and their weights for a residual; each sums to one.

        The last also counts each piece by its width. A residual in a thin piece changes the solution
        little, and would otherwise outweigh all the rest.
        """
        start, stop = span or (self.breaks[0], self.breaks[-1])
        points, weights, widths = [np.zeros(0)], [np.zeros(0)], [np.zeros(0)]
        for (low, high), terms in zip(self.pieces, self.terms, strict=True):
            low, high = max(low, start), min(high, stop)
            if high - low > 1e-9 * (stop - start):
                unit, share = gauss(int(density * terms) + 2)
                points.append(low + (high - low) * (unit + 1) / 2)
                weights.append(share * (high - low))
                widths.append(weights[-1] * (high - low))
        x, plain, by_width = (torch.from_numpy(np.concatenate(parts)) for parts in (points, weights, widths))
        return x, plain / plain.sum(), by_width / by_width.sum()


@cache
def differentiation_matrix(terms: int) -> Tensor:
    """Takes Chebyshev coefficients on [-1, 1] to those of the derivative."""
    return torch.from_numpy(chebyshev.chebder(np.eye(terms + 1))[:, :terms].copy())


@cache
def interpolation_matrix(terms: int) -> tuple[Tensor, Tensor]:
    """Chebyshev points, and the matrix that takes values there to coefficients."""
    points = chebyshev.chebpts1(terms)
    return torch.from_numpy(points), torch.from_numpy(np.linalg.inv(chebyshev.chebvander(points, terms - 1)))


def chebyshev_points(low: float, high: float, terms: int) -> Tensor:
    return low + (high - low) * (interpolation_matrix(terms)[0] + 1) / 2


def chebyshev_table(x: Tensor, terms: int) -> Tensor:
    """The first polynomials at `x`, (*x.shape, terms). Unlike cos(n acos x), it has slopes at the ends."""
    table = torch.stack([torch.ones_like(x), x], dim=-1)
    while (known := table.shape[-1]) < terms:
        # T(n + j) = 2 T(n) T(j) - T(n - j) doubles the table in a few operations.
        more = min(known - 1, terms - known)
        mirrored = table[..., known - 1 - more : known - 1].flip(-1)
        table = torch.cat([table, 2 * table[..., -1:] * table[..., 1 : more + 1] - mirrored], dim=-1)
    return table[..., :terms]


def to_series(values: Tensor, partitions: Sequence[Partition]) -> Tensor:
    """(count, *grid) values at the partitions' `points`, as Chebyshev coefficients laid out alike."""
    for axis, partition in enumerate(partitions, start=1):
        pieces = values.movedim(axis, -1).split(partition.terms, dim=-1)
        series = [piece @ interpolation_matrix(piece.shape[-1])[1].T for piece in pieces]
        values = torch.cat(series, dim=-1).movedim(-1, axis)
    return values
