"""Where steps begin and end, so that none crosses a kink or passes over a pulse."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from opnet.solvers.marching.survey import Detail
from opnet.solvers.marching.terms import EPSILON, Array

#: The first step and the shortest, as shares of the span.
FIRST_STEP, SHORTEST_STEP = 1e-4, 1e-20
#: A step is stretched by up to this much to reach a stop, so that no sliver is left.
STRETCH = 1.05


class Step(NamedTuple):
    """Each is (clocks,), but `times`: those of the stages, (clocks, stages), as the problem counts them."""

    length: Array
    end: Array
    ends_at_kink: Array
    is_shortest: Array
    times: Array


class Clock:
    """One clock for all the cases, or one for each. Time counts from the start, to keep its digits.

    `fresh` marks a clock at the start or at a kink, where algebraic outputs and boundary values may jump.
    """

    def __init__(self, interval: list[float], detail: Detail, clocks: int) -> None:
        self.origin, self.span = interval[0], interval[1] - interval[0]
        self.now, self.fresh = np.zeros(clocks), np.ones(clocks, dtype=bool)
        #: When each clock was last fresh, and the length of step that it would like next.
        self.since = np.zeros(clocks)
        self.wanted = np.full(clocks, FIRST_STEP * self.span)
        self.breaks = detail.breaks - self.origin
        # The last stage is at the step's end, so a step that stops in a pulse sees it.
        pulses = np.hstack([detail.centres - detail.widths, detail.centres + detail.widths])
        self.kinks, self.pulses = (
            (times.reshape(1, -1) if clocks == 1 else times) - self.origin for times in (detail.kinks, pulses)
        )

    def next_step(self, nodes: Array) -> Step:
        now, shortest = self.now[:, None], SHORTEST_STEP * self.span + 50 * EPSILON * self.now
        # A step that enters a piece of the survey is no longer than that piece.
        room = np.where(
            self.breaks[1:] > now, np.maximum(self.breaks[:-1] - now, np.diff(self.breaks)), self.span
        )
        length = np.maximum(np.minimum(self.wanted, room.min(1)), shortest)
        after = now + self._margin(now)
        kink = np.where(self.kinks > after, self.kinks, np.inf).min(1, initial=self.span)
        stop = np.minimum(kink, np.where(self.pulses > after, self.pulses, np.inf).min(1, initial=np.inf))
        arrives = (STRETCH * length >= stop - self.now) & (self.now < self.span)
        length = np.where(arrives, stop - self.now, length)
        # Known terms are read just inside a piece, never on the kinks at its ends.
        times = np.minimum(
            np.maximum(now + length[:, None] * nodes, after),
            (kink - self._margin(kink + self.span * (kink < self.span)))[:, None],
        )
        end = np.where(arrives, stop, self.now + length)
        return Step(length, end, arrives & (stop == kink), length <= 2 * shortest, self.origin + times)

    def _margin(self, times: Array) -> Array:
        return 2 * EPSILON * (abs(self.origin) + times)

    def advance(self, step: Step, accepted: Array, growth: Array) -> None:
        # A step that a stop cut short says nothing against the length that was wanted.
        self.wanted = np.maximum(step.length * growth, self.wanted * (accepted & (growth >= 1)))
        self.now = np.where(accepted, step.end, self.now)
        self.fresh = np.where(accepted, step.ends_at_kink, self.fresh)
        self.since = np.where(self.fresh, self.now, self.since)
