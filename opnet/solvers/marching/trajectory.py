"""Marched cases, as a polynomial in time on each step, to be read on any grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from opnet.solvers.marching.space import Space
from opnet.solvers.marching.terms import Array


class Track(NamedTuple):
    """Cases that took the same steps, between `times`. Each step's series is (terms, cases, size)."""

    times: Array
    series: Sequence[Array] | Array

    def at(self, times: Array, order: int) -> Array:
        step = np.searchsorted(self.times[1:-1], times, side="right")
        start, width = self.times[step], np.diff(self.times)[step]
        terms, *shape = self.series[0].shape
        table = legendre.legvander(2 * (times - start) / width - 1, terms - 1 - order)
        if order:
            table = table @ legendre.legder(np.eye(terms), order) * (2 / width[:, None]) ** order
        if isinstance(self.series, np.ndarray):
            return np.einsum("tk,tkcn->tcn", table, self.series[step])
        states = np.empty((len(times), *shape))
        for number in np.unique(step):
            states[step == number] = np.tensordot(table[step == number], self.series[number], 1)
        return states


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One track for all the cases, or one for each. Times count from the start."""

    space: Space
    start: Array
    tracks: list[Track]

    @staticmethod
    def of(space: Space, start: Array, steps: Sequence[tuple[Array, Array]]) -> Trajectory:
        """From each step's series and where it ended on each clock, which is NaN if it was rejected there."""
        nothing = np.full((1, 5, *start.shape), np.nan)
        if not steps:
            return Trajectory(space, start, [Track(np.arange(2.0), nothing)])
        ends = np.stack([end for end, _ in steps])
        if space.evolution.axes:
            return Trajectory(space, start, [Track(np.append(0, ends), [series for _, series in steps])])
        series, tracks = np.stack([series for _, series in steps]), []
        for case, taken in enumerate(np.isfinite(ends).T):
            track = Track(np.append(0, ends[taken, case]), series[taken, :, case : case + 1])
            tracks.append(track if taken.any() else Track(np.arange(2.0), nothing[:, :, :1]))
        return Trajectory(space, start, tracks)

    def states(self, times: Array, order: int = 0) -> Array:
        """(times, cases, size)."""
        parts = [track.at(times, order) for track in self.tracks]
        states = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        if not order:
            # The first step's polynomial has taken on the boundary values, which the start may lack.
            states[times == 0] = np.where(self.space.evolving, self.start, states[times == 0])
        return states

    def on(self, states: Array, output: int, grid: Sequence[Array], orders: Sequence[int]) -> Array:
        """An output of such states on a grid in space: (cases, *grid), with time in its own place."""
        return np.moveaxis(self.space.values(states, output, grid, orders), 0, 1 + self.space.evolution.time)
