"""Where a stored grid's box really ends, which says where a grid of another resolution has its points.

A grid may end on its walls, or stop half a spacing or a whole one short of them. A ring stops a whole one
short of its period. Only the values tell which, and a finer grid taken for the wrong kind is shifted.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import Signature
from opnet.numerics.periodicity import FEWEST_POINTS, period_of
from opnet.numerics.subsample import subsample

#: A wall holds the outputs if they vary less there than this share of what they do a spacing inside.
HELD = 0.15
MOST_CASES, MOST_VALUES = 256, 2**20
#: An input on another grid has at least so many points an axis.
FEWEST_STATIONS = 4


def extents_of(coords: Mapping[str, np.ndarray], values: Sequence[np.ndarray]) -> dict[str, list[float]]:
    """The ends of each even axis in space that reaches past its points. `values` are (cases, *grid)."""
    count = max(2, min(MOST_CASES, MOST_VALUES // values[0][0].size))
    some, extents = [torch.from_numpy(own[subsample(len(own), count).numpy()]) for own in values], {}
    for axis, (name, x) in enumerate(coords.items(), start=1):
        gaps = np.diff(x.astype(float))
        if name == "t" or len(x) < FEWEST_POINTS or not np.ptp(gaps) < 1e-3 * gaps.mean():
            continue
        fields = [own.movedim(axis, -1).double() for own in some]
        spreads = [(own - own.nanmean(0)).square().flatten(0, -2).nanmean(0).sqrt() for own in fields]
        before, after = _margin(spreads), _margin([own.flip(0) for own in spreads])
        low, high = float(x[0]) - before * gaps.mean(), float(x[-1]) + after * gaps.mean()
        if period := period_of(torch.from_numpy(x), fields):
            high = low + period
        if max(x[0] - low, high - x[-1]) > gaps.mean() / 4:
            extents[name] = [float(low), float(high)]
    return extents


def _margin(spreads: Sequence[Tensor]) -> float:
    """How many spacings before its first point some output's spread over the cases falls to zero, or 0."""
    for spread in (own[:3].numpy() for own in spreads if own[:3].isfinite().all()):
        margins = np.array([0, 0.5, 1])
        there = np.abs(np.polyval(np.polyfit(range(3), spread, 2), -margins))
        if there.min() < HELD * spread[1]:
            return float(margins[there.argmin()])
    return 0.0


def even_positions(signature: Signature, axis: str, known: Sequence[float], count: int) -> np.ndarray:
    """So many even positions, which stop as many spacings short of the ends as the `known` ones do."""
    low, high = signature.extents.get(axis, signature.domain[axis])
    first, last = min(known), max(known)
    spacing = (last - first) / (len(known) - 1)
    before, after = (first - low) / spacing, (high - last) / spacing
    if count == len(known) or max(before, after) > 1.001:
        return np.linspace(first, last, count)
    spacing = (high - low) / (count - 1 + before + after)
    return np.linspace(low + before * spacing, high - after * spacing, count)


def assumed_stations(name: str, shape: Sequence[int], signature: Signature) -> dict[str, np.ndarray]:
    """For an operator that takes any grid: where an input lies whose cases have this other shape."""
    sensors = signature.sensors[name]
    if not signature.any_grid or len(shape) != len(sensors):
        return {}
    return {
        axis: even_positions(signature, axis, known, count)[:: 1 if known[0] < known[-1] else -1].copy()
        for (axis, known), count in zip(sensors.items(), shape, strict=True)
        if axis in signature.domain and count != len(known) and min(count, len(known)) >= FEWEST_STATIONS
    }
