"""The sizes against which errors in time are measured."""

from __future__ import annotations

import numpy as np

from opnet.solvers.marching.space import Space
from opnet.solvers.marching.terms import EPSILON, Array

#: An output is followed relative to its present size, down to this share of its start or its peak.
#: Once that has driven the steps down to nothing, the second share takes its place.
DEPTH, SHALLOW = 1e-20, 1e-5
#: The peak of an output that has always been zero. Its square must not underflow.
NOTHING = 1e-80
#: A layer that grows from a level start looks the same at every scale, so no first step is short enough
#: for it. That step is measured against this share of the output's range.
ONSET = 1e-3
#: Errors within this many times the measured effect of rounding are not held against a step.
ROUNDING = 10.0


class Gauge:
    """An output's size is its present norm, or the farthest that it has been from its starting level if
    that is less. So a small seed is followed closely, and so is a small change in kelvin.

    Arrays are (cases, outputs). `present` and `spread` are those of the step being tried.
    """

    def __init__(self, space: Space, start: Array, peaks: Array) -> None:
        """`peaks` are the outputs' sizes in an earlier march, or zero."""
        self.space, self.level = space, space.levels(start)
        self.peaks = self.present = self.last = space.norms(start)
        self.farthest = self.spread = space.norms(start - self.level)
        self.floor = DEPTH * np.where(self.peaks > 0, self.peaks, np.maximum(peaks, NOTHING))
        self.onset = ONSET * np.maximum(peaks - self.peaks, 0) if space.points else 0
        #: How far rounding moves the stages of a step, and the mean of that over the span so far.
        self.noise = self.mean_noise = np.zeros_like(self.peaks)

    def observe(self, states: Array) -> None:
        """Take in the middle and the end of a step."""
        norms = self.space.norms(states)
        self.present, self._end = np.maximum(norms.max(0), self.last), norms[-1]
        self.spread = np.maximum(self.farthest, self.space.norms(states - self.level).max(0))

    @property
    def rounding(self) -> Array:
        return self.noise + EPSILON * self.present

    def allowed(self, tolerance: float) -> Array:
        size = np.maximum(np.minimum(self.present, self.spread), self.floor)
        return tolerance * size + ROUNDING * self.rounding

    def errors(self, tails: Array, tolerance: float, fresh: bool) -> Array:
        """Each case's worst tail, over what is allowed. A `fresh` step follows the start or a kink."""
        allowed = self.allowed(tolerance)
        if fresh:
            allowed = allowed + tolerance * self.onset * (self.farthest <= ROUNDING * self.rounding)
        # A tail that is only rounding does not fall with the step, and must not keep it from growing.
        return (np.maximum(tails - 2 * self.rounding, 1e-3 * tails) / allowed).max(1)

    def relax(self, cases: Array) -> None:
        """For outputs that reach zero in a finite time, which no step can follow relative to their size."""
        self.floor = np.maximum(self.floor, SHALLOW * self.peaks * cases[:, None])

    def accept(self, cases: Array, share: Array) -> None:
        """For these cases, the step has been taken, and covered this share of the span."""
        chosen = cases[:, None]
        self.last = np.where(chosen, self._end, self.last)
        self.farthest = np.where(chosen, self.spread, self.farthest)
        self.peaks = np.maximum(self.peaks, np.where(chosen, self.present, 0))
        self.mean_noise = self.mean_noise + np.where(chosen, share[:, None] * self.noise, 0)
