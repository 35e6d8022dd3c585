"""Piecewise Chebyshev grids on which given fields are resolved.

Pieces are split until their series decay, as in Chebfun (Pachón, Platte and Trefethen, 2010), and series are
chopped where they reach the tolerance or a plateau of noise (Aurentz and Trefethen, 2017).
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fields import Field, Fields, Points
from opnet.numerics.chebyshev import Partition, chebyshev_points, chebyshev_table, interpolation_matrix
from opnet.numerics.subsample import subsample

#: A piece of this many terms holds about five periods. Its last few say how well it has converged.
TERMS, TAIL = 32, 4
#: Terms are kept down to this share of the tolerance: they cost little, and derivatives need them.
CHOP = 0.03
#: An error that splitting does not halve is the solver's noise, if it is within this many tolerances.
NOISE = 100
#: Nothing is resolved below this share of its level.
ROUNDING = 1e-13
#: No case counts as smaller than this share of the usual one, or than the next if its level is as large.
SMALLEST_CASE, FLATTEST_CASE = 1e-10, 1e-2
#: Shares below which the cases vary only as a whole, and below which one case is flat but for rounding.
FLAT, ZERO = 1e-3, 1e-14
#: Each axis is examined along some lines of the others, as many as fit in so many values.
FEWEST_LINES, MOST_LINES, MOST_PROBED, MOST_SEEDS = 9, 64, 2**21, 4096
#: Splitting stops at these sizes, of the grid and of one axis, and at this share of the axis.
MOST_NODES, MOST_ON_AXIS, THINNEST = 2**19, 2**14, 1e-12
#: A round splits the pieces within this factor of the worst, so a grid that fills up is well spent.
WITHIN = 1e3


class Resolution(NamedTuple):
    """`error` estimates the relative L2 error that interpolation leaves in the worst case and output."""

    partitions: list[Partition]
    error: float

    @property
    def points(self) -> Points:
        return Points(tuple(partition.points() for partition in self.partitions), grid=True)


def unsplit(ends: Sequence[float], kinks: Iterable[float] = ()) -> Partition:
    """The coarsest partition of an interval that has a break at each kink inside it."""
    low, high = ends
    breaks = [low, *sorted({kink for kink in kinks if low < kink < high}), high]
    return Partition(breaks, [1] * (len(breaks) - 1))


def values_on(fields: Fields, outputs: Sequence[str], points: Points) -> Tensor:
    """(outputs, cases, *points.shape)."""
    wanted = [Field(name, (0,) * len(points.coords)) for name in outputs]
    found = fields(points, wanted)
    shape = (max(len(values) for values in found.values()), *points.shape)
    return torch.stack([found[field].expand(shape) for field in wanted])


def case_sizes(spreads: Tensor, means: Tensor, smallest: float = SMALLEST_CASE) -> Tensor:
    """What each case's error is measured against: its spread about its own mean, unless that is negligible.

    A flat case is measured against the usual spread, and where all are flat, against that of their means.
    """
    usual, between = float(spreads.square().mean().sqrt()), float(means.std(correction=0))
    if usual <= FLAT * between or not usual:
        return torch.full_like(spreads, between or 1.0)
    least = (FLATTEST_CASE * means.abs().clamp(max=usual)).clamp(min=smallest * usual)
    return torch.where(spreads > ZERO * usual, spreads.maximum(least), usual)


def resolve(
    fields: Fields,
    outputs: Sequence[str],
    start: Sequence[Partition],
    seeds: Sequence[Tensor],
    tolerance: float,
    most_nodes: int = MOST_NODES,
) -> Resolution:
    """Refine `start` until each output is resolved to `tolerance` of its own variation in each case.

    `seeds` has rising positions on each axis, which crowd where the fields change fast. The series must match
    the fields at all of them, so no narrow feature is missed. What `start` resolved stays resolved, and cases
    that are NaN are ignored.
    """
    found = Resolution(list(start), 0.0)
    everywhere = [chebyshev_points(own.breaks[0], own.breaks[-1], TERMS + 1) for own in start]
    seeds = lines = [
        torch.cat([own[subsample(len(own), MOST_SEEDS)], more]).unique()
        for own, more in zip(seeds, everywhere, strict=True)
    ]
    cases = values_on(fields, outputs, Points(tuple(own[:1] for own in seeds), grid=True)).shape[1]
    # The second sweep looks along lines through the features that the first one found.
    for _ in range(min(2, len(start))):
        axes = [
            _Axis(fields, outputs, index, _thinned(lines, index, seeds[index], cases), tolerance)
            for index in range(len(start))
        ]
        found = _refine(axes, found.partitions, most_nodes)
        if all(new.breaks == old.breaks for new, old in zip(found.partitions, start, strict=True)):
            break
        lines = list(found.points.coords)
    return found


def _thinned(lines: Sequence[Tensor], axis: int, seeds: Tensor, cases: int) -> list[Tensor]:
    """A grid of one axis's seeds and a few positions on each of the others."""
    count = min(max(MOST_PROBED // (cases * len(seeds)), FEWEST_LINES), MOST_LINES)
    each = math.ceil(count ** (1 / max(1, len(lines) - 1)))
    return [seeds if index == axis else own[subsample(len(own), each)] for index, own in enumerate(lines)]


@dataclass
class _Piece:
    """`needed` terms leave the largest relative `error`. An earlier resolution asks for the `least`."""

    low: float
    high: float
    least: int
    needed: int = TERMS
    error: float = math.inf
    settled: bool = False

    @property
    def terms(self) -> int:
        return max(self.least, self.needed)


class _Axis:
    """The fields along one axis, as (positions, lines), each in units of its case's size."""

    def __init__(
        self, fields: Fields, outputs: Sequence[str], index: int, grid: list[Tensor], tolerance: float
    ) -> None:
        self.fields, self.outputs, self.index, self.grid = fields, outputs, index, grid
        self.seeds, self.tolerance = grid[index], tolerance
        self.pieces: list[_Piece] = []
        values = self._read(self.seeds)
        spreads, means = torch.std_mean(values, (0, 3), correction=0)
        sizes = torch.stack([case_sizes(*output) for output in zip(spreads, means, strict=True)])
        self.sizes = sizes.maximum(ROUNDING / tolerance * means.abs())[..., None]
        self.at_seeds = (values / self.sizes).flatten(1)

    def _read(self, positions: Tensor) -> Tensor:
        """(positions, outputs, cases, lines)."""
        coords = (positions if index == self.index else own for index, own in enumerate(self.grid))
        values = values_on(self.fields, self.outputs, Points(tuple(coords), grid=True))
        values = values.movedim(2 + self.index, 0).nan_to_num(0, 0, 0)
        return values.reshape(*values.shape[:3], -1)

    def measure(self, pieces: list[_Piece]) -> None:
        positions = torch.cat([chebyshev_points(piece.low, piece.high, TERMS) for piece in pieces])
        values = (self._read(positions) / self.sizes).reshape(len(pieces), TERMS, -1)
        for piece, series in zip(pieces, interpolation_matrix(TERMS)[1] @ values, strict=True):
            sizes, inside = series.abs().amax(1), self._inside(piece)
            piece.error = float(sizes[-TAIL:].max())
            kept = (sizes > max(CHOP * self.tolerance, 2 * piece.error)).nonzero()
            piece.needed = min(TERMS, int(kept.max()) + 2 if len(kept) else 1)
            if piece.error <= NOISE * self.tolerance and inside.any():
                local = 2 * (self.seeds[inside] - piece.low) / (piece.high - piece.low) - 1
                missed = torch.addmm(self.at_seeds[inside], chebyshev_table(local, TERMS), series, alpha=-1)
                piece.error = max(piece.error, float(missed.abs().max()) / TAIL)
            if piece.error > NOISE * self.tolerance:
                piece.needed = TERMS
            # Between two seeds there is no layer to follow, only a singularity, which counts by its width.
            singular = inside.sum() < 2 and self.weighed(piece) <= self.tolerance
            piece.settled = bool(piece.error <= self.tolerance or singular or self._share(piece) < THINNEST)

    def _inside(self, piece: _Piece) -> Tensor:
        return (self.seeds > piece.low) & (self.seeds < piece.high)

    def _share(self, piece: _Piece) -> float:
        return (piece.high - piece.low) / (self.pieces[-1].high - self.pieces[0].low)

    def weighed(self, piece: _Piece) -> float:
        """The piece's part in the L2 error."""
        return piece.error * math.sqrt(self._share(piece))

    def split(self, parents: list[_Piece]) -> None:
        """At the median of the seeds, which grades the pieces towards a layer in few steps."""
        halves = []
        for parent in sorted(parents, key=lambda piece: piece.low):
            seeds, eighth = self.seeds[self._inside(parent)], (parent.high - parent.low) / 8
            middle = float(seeds.quantile(0.5)) if len(seeds) >= 2 * TAIL else parent.low + 4 * eighth
            middle = min(max(middle, parent.low + eighth), parent.high - eighth)
            pair = [_Piece(parent.low, middle, parent.least), _Piece(middle, parent.high, parent.least)]
            place = self.pieces.index(parent)
            self.pieces[place : place + 1] = pair
            halves.append((parent, pair))
        self.measure([half for _, pair in halves for half in pair])
        for parent, pair in halves:
            if all(parent.error / 2 < half.error <= NOISE * self.tolerance for half in pair):
                parent.settled = True
                place = self.pieces.index(pair[0])
                self.pieces[place : place + 2] = [parent]

    @property
    def partition(self) -> Partition:
        breaks = [self.pieces[0].low, *(piece.high for piece in self.pieces)]
        return Partition(breaks, [piece.terms for piece in self.pieces])


def _refine(axes: list[_Axis], start: Sequence[Partition], most_nodes: int) -> Resolution:
    for axis, partition in zip(axes, start, strict=True):
        own = zip(partition.pieces, partition.terms, strict=True)
        axis.pieces = [_Piece(low, high, terms) for (low, high), terms in own]
        axis.measure(axis.pieces)
    while chosen := _affordable(axes, most_nodes):
        for index, pieces in chosen.items():
            axes[index].split(pieces)
    error = math.hypot(*(axis.weighed(piece) for axis in axes for piece in axis.pieces))
    return Resolution([axis.partition for axis in axes], error)


def _affordable(axes: list[_Axis], most_nodes: int) -> dict[int, list[_Piece]]:
    """By axis, the worst pieces that the grid has room to split."""
    counts = [sum(axis.partition.terms) for axis in axes]
    failing = [
        (axis.weighed(piece), index, piece)
        for index, axis in enumerate(axes)
        for piece in axis.pieces
        if not piece.settled
    ]
    failing.sort(key=lambda entry: -entry[0])
    chosen: dict[int, list[_Piece]] = {}
    for error, index, piece in failing:
        counts[index] += TERMS
        if error * WITHIN < failing[0][0] or counts[index] > MOST_ON_AXIS or math.prod(counts) > most_nodes:
            break
        chosen.setdefault(index, []).append(piece)
    return chosen
