"""Radau IIA collocation in time for implicit equations of any order, many cases at a time.

It follows Hairer and Wanner (1996, IV.8), with more stages. Error control bounds the last Legendre
coefficient of each step's polynomial, so it holds between the steps too, and sees an oscillation that a
long step would damp. SciPy's integrators take one case at a time, and no algebraic equations.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from opnet.solvers.marching.space import Solve
from opnet.solvers.marching.survey import Detail
from opnet.solvers.marching.system import EPSILON, System, Values
from opnet.solvers.marching.terms import Array
from opnet.solvers.marching.trajectory import Trajectory

#: Newton's errors add up over the steps, so they are held this far below the tolerance.
NEWTON_SHARE = 1e-3
#: Iterations in a step, and in one that must also find the algebraic outputs from nothing.
ITERATIONS, FIRST_ITERATIONS = 12, 40
#: Contraction slower than this renews the Jacobian.
SLOW = 0.1
#: The first step and the shortest, as shares of the span.
FIRST_STEP, SHORTEST_STEP = 1e-5, 1e-20
#: A case that needs the shortest step this often in a row has blown up.
STALLS = 8
#: The most that a step grows, and the least growth that pays for a new factorisation in space.
GROWTH, WORTHWHILE = 6.0, 1.3
#: An output is followed relative to its present size, down to this share of its peak.
DEPTH = 1e-20
#: The peak of an output that has been zero so far. Its square must not underflow.
NOTHING = 1e-80
#: Errors within this many times the measured effect of rounding are not held against a step.
ROUNDING = 10.0
#: The interpreter's cost of one iteration, in operations.
OVERHEAD = 1.5e5


class Tableau(NamedTuple):
    """`slopes` is the inverse of Butcher's matrix, with one of each conjugate pair of its eigenvalues.

    `series` takes the stages' increments to Legendre coefficients, and `own_series` does so without the
    value at the step's start.
    """

    nodes: Array
    slopes: Array
    eigenvalues: Array
    to_eigenbasis: Array
    from_eigenbasis: Array
    series: Array
    own_series: Array


@cache
def tableau(stages: int) -> Tableau:
    """For an even number of stages, so that no eigenvalue is real. The order is 2 * stages - 1."""
    unit = legendre.legroots([0] * (stages - 1) + [-1, 1])
    unit[-1] = 1
    series = np.linalg.inv(legendre.legvander(np.append(-1, unit), stages))[:, 1:]
    slopes = 2 * legendre.legvander(unit, stages - 1) @ legendre.legder(series)
    values, vectors = np.linalg.eig(slopes)
    upper = values.imag > 0
    own = np.vstack([np.linalg.inv(legendre.legvander(unit, stages - 1)), np.zeros(stages)])
    inverse = np.linalg.inv(vectors)
    return Tableau((unit + 1) / 2, slopes, values[upper], inverse[upper], 2 * vectors[:, upper], series, own)


def _mixed(matrix: Array, stages: Array) -> Array:
    return (matrix @ stages.reshape(len(stages), -1)).reshape(-1, *stages.shape[1:])


@dataclass(frozen=True, eq=False)
class March:
    """`noise` is the effect of rounding on each output, (cases, outputs), and `peaks` its largest size.

    `work` counts one case's operations, and `overhead` those that the batch shares.
    """

    trajectory: Trajectory
    finished: Array
    exhausted: bool
    peaks: Array
    noise: Array
    work: float
    overhead: float


class Radau:
    """Each case of an ODE has its own clock. Cases in space share one, and a Jacobian while that serves.

    Times count from the start. Arrays about clocks are (cases or 1,).
    """

    def __init__(self, system: System, detail: Detail, stages: int, tolerance: float, peaks: Array) -> None:
        self.system, self.space, self.method, self.tolerance = (
            system,
            system.space,
            tableau(stages),
            tolerance,
        )
        evolution = system.evolution
        self.origin, end = evolution.intervals[evolution.time]
        self.span, self.shared = end - self.origin, bool(evolution.axes)
        self.pooled = self.shared and system.cases > 1
        self.t = np.zeros(1 if self.shared else system.cases)
        self.h, self.fresh = self.t + FIRST_STEP * self.span, self.t == 0
        self.breaks, self.kinks = detail.breaks - self.origin, self._clocked(detail.kinks)
        pulses = self._clocked(np.hstack([detail.centres - detail.widths, detail.centres + detail.widths]))
        self.pulses = np.where(pulses < self.span, pulses, np.inf)
        self.rates = system.start()
        self.alive = np.isfinite(self.rates).all((0, 2))
        self.level = (self.rates[0] @ (self.space.ones.T * self.space.weights)) @ self.space.ones
        self.peaks = self.space.norms(self.rates[0])
        self.spread = self.space.norms(self.rates[0] - self.level)
        self.floor = DEPTH * np.where(self.peaks > 0, self.peaks, np.maximum(peaks, NOTHING))
        self.noise = np.zeros_like(self.peaks)
        self.solve: Solve | None = None
        self.factored = self.h
        self.work = self.overhead = 0.0

    def _clocked(self, times: Array) -> Array:
        times = np.nan_to_num(times - self.origin, nan=np.inf)
        return times.reshape(1, -1) if self.shared else times

    def _worst(self, values: Array) -> Array:
        """From each case to each clock."""
        values = np.where(self.alive, values, 0)
        return values.max(keepdims=True) if self.shared else values

    def march(self, budget: float) -> March:
        """To the end, or until the batch has taken so many operations."""
        method, cases = self.method, self.system.cases
        stages = len(method.nodes)
        series = np.zeros((stages + 1, *self.rates[0].shape))
        last, stalls, cautious = self.h, np.zeros(cases), np.zeros(len(self.t))
        steps, loudest = [], self.noise
        while (running := self.alive & (self.t < self.span)).any():
            if self.overhead + cases * self.work > budget:
                break
            shortest = SHORTEST_STEP * self.span + 50 * EPSILON * self.t
            h, reached, at_kink, times = self._next_step(shortest)
            if self.solve is not None and (not self.shared or abs(h / self.factored - 1).max() > 1e-6):
                self.solve = None
            renewed, terms = self.solve is None, self.system.terms(times)
            increments, solved, rate = self._newton(self._predicted(series, h / last), h, terms, running)
            rates = self._rates(increments, h)
            found = (
                np.where(
                    self.fresh[:, None],
                    _mixed(method.own_series, increments),
                    _mixed(method.series, increments),
                )
                if self.fresh.any()
                else _mixed(method.series, increments)
            )
            tail = self.space.norms(np.where(self.fresh[:, None], found[-2], found[-1]))
            present, spread = self._sizes(rates[0])
            errors = (tail / self._allowed(present, spread, self.tolerance)).max(1)
            if (running & ~(solved & (errors <= 1))).any() or not len(steps) % 16:
                self._measure_noise(times, rates, present)
                loudest = np.fmax(loudest, self.noise)
                errors = (tail / self._allowed(present, spread, self.tolerance)).max(1)
            solved &= np.isfinite(errors)
            forced = h <= 2 * shortest
            stalls = np.where(forced & running, stalls + 1, 0)
            self.alive &= ~(running & forced & ~(solved & (errors <= 1)) & (~solved | (stalls > STALLS)))
            failed, error = self._worst(~solved) > 0, self._worst(np.where(solved, errors, 0))
            accepted = ~failed & ((error <= 1) | forced) & (self.t < self.span)
            growth = np.clip(0.85 * (error + 1e-30) ** (-1 / stages), 0.1, GROWTH)
            growth = np.where(
                accepted,
                np.minimum(growth, np.where(cautious > 0, 1, 0.3 / rate).clip(1)),
                growth.clip(max=0.7) ** 1.5,
            )
            if self.shared:
                growth = self._shared_growth(growth, failed[0], accepted[0], renewed, rate[0])
            else:
                growth[failed] = 0.4
            cautious = np.where(accepted, cautious - 1, 1 + failed)
            self.h = np.where(accepted & (growth >= 1), np.maximum(h * growth, self.h), h * growth)
            if accepted.any():
                moved = accepted[:, None]
                found[0] += self.rates[0]
                steps.append((np.where(accepted, reached, np.nan), found))
                self.rates = [
                    np.where(moved, new[-1], old) for new, old in zip(rates, self.rates, strict=False)
                ]
                self.peaks = np.where(moved, np.fmax(self.peaks, present), self.peaks)
                self.spread = np.where(moved, spread, self.spread)
                series, last = np.where(moved, found, series), np.where(accepted, h, last)
                self.t, self.fresh = (
                    np.where(accepted, reached, self.t),
                    np.where(accepted, at_kink, self.fresh),
                )
        trajectory = Trajectory.of(self.space, steps, cases)
        finished = self.alive & (self.t >= self.span)
        return March(trajectory, finished, bool(running.any()), self.peaks, loudest, self.work, self.overhead)

    def _shared_growth(
        self, growth: Array, failed: bool, accepted: bool, renewed: bool, rate: float
    ) -> Array:
        """Keep a factorisation while it serves. A mean Jacobian that holds the steps back is given up."""
        if failed or rate > SLOW:
            self.solve = None if failed or not renewed or not self.pooled else self.solve
        if failed and not renewed:
            return np.ones(1)
        if failed and self.pooled and self._unlike():
            self.pooled = False
            return np.ones(1)
        if failed:
            return np.full(1, 0.5)
        return np.ones(1) if accepted and 0.9 < growth[0] < WORTHWHILE else growth

    def _unlike(self) -> bool:
        self.failures = getattr(self, "failures", 0) + 1
        return self.failures > 2

    def _next_step(self, shortest: Array) -> tuple[Array, Array, Array, Array]:
        """Its length, its end, whether that is a kink, and the times of its stages."""
        t = self.t[:, None]
        # A step that enters a piece of the survey is no longer than that piece.
        room = np.where(self.breaks[1:] > t, np.maximum(self.breaks[:-1] - t, np.diff(self.breaks)), np.inf)
        h = np.maximum(np.minimum(self.h, room.min(1)), shortest)
        margin = 4 * np.spacing(abs(self.origin) + t)
        kink = np.where(self.kinks > t + margin, self.kinks, np.inf).min(1, initial=self.span)
        stop = np.minimum(
            kink, np.where(self.pulses > t + margin, self.pulses, np.inf).min(1, initial=np.inf)
        )
        arrives = 1.05 * h >= stop - self.t
        h = np.where(arrives & (self.t < self.span), stop - self.t, h)
        # Known terms are read just inside a piece, never on the kink that ends it.
        times = np.minimum(
            t + h[:, None] * self.method.nodes,
            kink[:, None] - 4 * np.spacing(abs(self.origin) + kink[:, None]),
        )
        times = self.origin + np.maximum(times, t + margin)
        return h, np.where(arrives, stop, self.t + h), arrives & (stop == kink), times

    def _predicted(self, series: Array, ratio: Array) -> Array:
        """The last step's polynomial carried on, with only as many terms as stay small that far out."""
        unit = 1 + 2 * ratio[:, None].clip(max=2 * GROWTH) * self.method.nodes
        table = legendre.legvander(unit, len(series) - 1) - 1
        table *= (table[:, -1:] * max(self.tolerance, 1e-8) < 3) & ~self.fresh[:, None, None]
        if self.shared:
            return _mixed(table[0], series)
        return np.ascontiguousarray((table @ series.swapaxes(0, 1)).swapaxes(0, 1))

    def _rates(self, increments: Array, h: Array) -> list[Array]:
        rates = [self.rates[0] + increments]
        for order in range(1, len(self.rates) + 1):
            if order > 1:
                increments = rates[-1] - self.rates[order - 1]
            if self.shared:
                rates.append(_mixed(self.method.slopes / h, increments))
            else:
                rates.append(_mixed(self.method.slopes, increments) / h[:, None])
        return rates

    def _sizes(self, states: Array) -> tuple[Array, Array]:
        """Each output's size during a step, and the farthest that it has been from its starting level."""
        states = states[len(states) // 2 - 1 :: len(states) // 2]
        present = np.maximum(self.space.norms(states).max(0), self.space.norms(self.rates[0]))
        return present, np.maximum(self.spread, self.space.norms(states - self.level).max(0))

    def _allowed(self, present: Array, spread: Array, tolerance: float) -> Array:
        size = np.maximum(np.minimum(present, spread), self.floor)
        return tolerance * size + ROUNDING * (self.noise + EPSILON * present)

    def _measure_noise(self, times: Array, rates: list[Array], present: Array) -> None:
        noise = self.space.norms(self._correction(self.system.rounding(times, rates))).max(0)
        # The last iterate of a step that diverged says nothing about rounding.
        sound = (present <= 100 * self.peaks) | (self.peaks == 0) | self.fresh[:, None]
        self.noise = np.where(np.isfinite(noise) & sound.all(1, keepdims=True), noise, self.noise)

    def _factor(self, arguments: Values, h: Array) -> None:
        slopes = self.system.slopes(arguments, len(self.method.nodes) // 2)
        if self.pooled:
            slopes = [
                {r: s[self.alive].mean(0, keepdims=True) if len(s) > 1 else s for r, s in each.items()}
                for each in slopes
            ]
        self.solve, self.factored = self.space.factor(slopes, self.method.eigenvalues[:, None] / h), h
        work = len(self.method.eigenvalues) * self.space.factor_work
        self.overhead += 2 * OVERHEAD + work * self.pooled
        self.work += work * (not self.pooled)

    def _correction(self, residual: Array) -> Array:
        assert self.solve is not None
        self.overhead += OVERHEAD
        self.work += len(residual) * self.space.iteration_work
        solved = self.solve(_mixed(self.method.to_eigenbasis, residual))
        return _mixed(self.method.from_eigenbasis, solved).real

    def _newton(
        self, increments: Array, h: Array, terms: Values, running: Array
    ) -> tuple[Array, Array, Array]:
        """The stages' increments, which cases converged, and each clock's rate of contraction.

        After the start or a kink, algebraic outputs and boundary values may be far off however short
        the step, so there the Jacobian is renewed whenever the iteration is slow.
        """
        fresh = bool((self.fresh & running).any())
        solved, lost, rate = ~running, np.zeros_like(running), np.full(len(running), 1e-3)
        previous = np.full(len(running), np.inf)
        for iteration in range(FIRST_ITERATIONS if fresh else ITERATIONS):
            rates = self._rates(increments, h)
            arguments = self.system.arguments(terms, rates)
            if self.solve is None:
                self._factor(arguments, h)
            change = self._correction(self.system.residual(arguments, rates[0]))
            increments -= change
            if iteration < 2 or fresh:
                allowed = self._allowed(
                    *self._sizes(self.rates[0] + increments), NEWTON_SHARE * self.tolerance
                )
            size = (self.space.norms(change[1::2]).max(0) / allowed).max(1)
            ratio = size / previous
            if iteration:
                rate = np.where(solved | lost, rate, np.maximum(ratio, 0.5 * rate))
            solved |= ~lost & (size * (np.clip(3 * rate, 0.01, 1) if iteration else 1) <= 1)
            lost |= ~solved & ~np.isfinite(size)
            if not fresh and iteration > 1:
                lost |= ~solved & (size * ratio ** (ITERATIONS - 1 - iteration) > 10)
            if (solved | lost).all() or (self.shared and lost.any() and h[0] > 1e-12 * self.span):
                break
            if fresh and (ratio[~solved] > SLOW).any():
                self.solve = None if iteration + 1 < FIRST_ITERATIONS else self.solve
            previous = size
        return increments, solved, self._worst(np.nan_to_num(rate, nan=1))
