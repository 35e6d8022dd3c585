"""How finely, and how, a region is covered with points: by a grid, or at random."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.numerics.chebyshev import Partition

Span = tuple[float, float]
AxisRule = Callable[[int, Span], tuple[Tensor, Tensor]]
"""Gives an axis's points and weights on a span."""


class Grid:
    """A product of rules on the axes. Regions get the same tensors for an axis, and so share work on it."""

    def __init__(self, on_axis: AxisRule, like: Tensor) -> None:
        self.on_axis = cache(on_axis)
        self.constant = cache(lambda value: like.new_full((1,), value))


class Scatter(NamedTuple):
    """Monte Carlo points, of shape (1 or cases, count), spread evenly over the partitions' pieces."""

    partitions: Sequence[Partition]
    shape: tuple[int, int]
    generator: torch.Generator
    like: Tensor

    def constant(self, value: float) -> Tensor:
        return self.like.new_full(self.shape, value)


Resolution = Grid | Scatter


def gauss_axes(partitions: Sequence[Partition], like: Tensor, density: float) -> AxisRule:
    """Gauss-Legendre points on each piece, `density` times as many as it has terms."""

    def on_axis(axis: int, span: Span) -> tuple[Tensor, Tensor]:
        points, _, weights = partitions[axis].nodes(span, density)
        return points.to(like), weights.to(like)

    return on_axis


def stratified_axes(
    partitions: Sequence[Partition], count: int, generator: torch.Generator, like: Tensor
) -> AxisRule:
    """One random point in each of `count` cells."""

    def on_axis(axis: int, span: Span) -> tuple[Tensor, Tensor]:
        jitter = like.new_empty(count).uniform_(generator=generator)
        unit = (jitter + torch.arange(count, device=like.device)) / count
        points, weights = onto_pieces(unit, partitions[axis], span)
        return points, weights / weights.sum()

    return on_axis


def onto_pieces(unit: Tensor, partition: Partition, span: Span) -> tuple[Tensor, Tensor]:
    """Points from [0, 1) put evenly on the pieces, with the same weighting as the pieces' Gauss points."""
    edges = [span[0], *(edge for edge in partition.breaks if span[0] < edge < span[1]), span[1]]
    if len(edges) == 2:
        return span[0] + (span[1] - span[0]) * unit, torch.ones_like(unit)
    pieces = _pieces(tuple(edges), unit.dtype, unit.device)
    shift, slope, weight = pieces[(unit * len(pieces)).long().clamp(max=len(pieces) - 1)].unbind(-1)
    return torch.addcmul(shift, slope, unit).clamp(*span), weight


@lru_cache
def _pieces(edges: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each piece's map from [0, 1) and its weight. They are kept, as a copy to a GPU makes the host wait."""
    length, rows = edges[-1] - edges[0], []
    for number, (low, high) in enumerate(pairwise(edges)):
        width = high - low
        rows.append((low - number * width, (len(edges) - 1) * width, (width / length) ** 2))
    return torch.tensor(rows, dtype=dtype, device=device)
