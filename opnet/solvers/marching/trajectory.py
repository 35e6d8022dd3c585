"""Marched cases, as a polynomial in time on each step, to be read on any grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from opnet.solvers.marching.space import Space
from opnet.solvers.marching.terms import Array

#: Series are summed at so many places at a time, to stay in the processor's cache.
VALUES_AT_ONCE = 2**13


class Track(NamedTuple):
    """Cases that took the same steps, between `times`. Each step's series is (terms, cases, size)."""

    times: Array
    series: Sequence[Array] | Array

    def at(self, times: Array, order: int) -> Array:
        """(times, cases, size)."""
        step = np.searchsorted(self.times[1:-1], times, side="right")
        start, width = self.times[step], np.diff(self.times)[step]
        terms, *shape = self.series[0].shape
        table = legendre.legvander(2 * (times - start) / width - 1, terms - 1 - order)
        if order:
            table = table @ legendre.legder(np.eye(terms), order) * (2 / width[:, None]) ** order
        states = np.empty((len(times), *shape))
        for number in np.unique(step):
            states[step == number] = np.tensordot(table[step == number], self.series[number], 1)
        return states


class Tracks(NamedTuple):
    """Cases with steps of their own, as many as `counts`. Each case's steps come first on their axis.

    `edges` is (cases, 1 + steps), and `series` is (terms, size, cases, steps).
    """

    counts: Array
    edges: Array
    series: Array

    @staticmethod
    def of(ends: Array, series: Array) -> Tracks:
        """From `ends` as (steps, cases), and `series` as (steps, terms, cases, size)."""
        taken = np.isfinite(ends.T)
        order, cases = np.argsort(~taken, kind="stable"), np.arange(len(taken))[:, None]
        edges = np.pad(ends.T[cases, order], [(0, 0), (1, 0)])
        return Tracks(taken.sum(1), edges, series.transpose(1, 3, 2, 0)[:, :, cases, order].copy())

    @property
    def times(self) -> Array:
        """Those of the case that took the most steps."""
        case = self.counts.argmax()
        return self.edges[case, : self.counts[case] + 1] if self.counts[case] else np.arange(2.0)

    def at(self, times: Array, order: int) -> Array:
        """(times, cases, size). A case that took no step is NaN."""
        series = legendre.legder(self.series, order)
        states = np.empty((series.shape[1], len(self.counts), len(times)))
        size = max(1, VALUES_AT_ONCE // states[:, 0].size)
        for first in range(0, len(self.counts), size):
            cases = slice(first, first + size)
            edges, counts = self.edges[cases], self.counts[cases]
            steps = np.array(
                [e[1:n].searchsorted(times, "right") for e, n in zip(edges, counts, strict=True)]
            )
            start, end = (np.take_along_axis(edges, steps + side, 1) for side in (0, 1))
            places = steps + np.arange(first, first + len(steps))[:, None] * series.shape[-1]
            own = series.reshape(*series.shape[:2], -1).take(places, axis=-1)
            states[:, cases] = legendre.legval(2 * (times - start) / (end - start) - 1, own, tensor=False)
            states[:, cases] *= (2 / (end - start)) ** order
        return states.T


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Cases in space share their steps, and those of an ODE do not. Times count from the start."""

    space: Space
    start: Array
    steps: Track | Tracks

    @staticmethod
    def of(space: Space, start: Array, steps: Sequence[tuple[Array, Array]]) -> Trajectory:
        """From each step's series and where it ended on each clock, which is NaN if it was rejected there."""
        if not steps:
            return Trajectory(space, start, Track(np.arange(2.0), np.full((1, 5, *start.shape), np.nan)))
        ends, series = np.stack([end for end, _ in steps]), [own for _, own in steps]
        if space.evolution.axes:
            return Trajectory(space, start, Track(np.append(0, ends), series))
        return Trajectory(space, start, Tracks.of(ends, np.stack(series)))

    def states(self, times: Array, order: int = 0) -> Array:
        """(times, cases, size)."""
        states = self.steps.at(times, order)
        if not order:
            # The first step's polynomial has taken on the boundary values, which the start may lack.
            states[times == 0] = np.where(self.space.evolving, self.start, states[times == 0])
        return states

    def on(self, states: Array, output: int, grid: Sequence[Array], orders: Sequence[int]) -> Array:
        """An output of such states on a grid in space: (cases, *grid), with time in its own place."""
        return np.moveaxis(self.space.values(states, output, grid, orders), 0, 1 + self.space.evolution.time)
