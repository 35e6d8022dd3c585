"""Radau IIA collocation in time for implicit equations of any order, many cases at a time.

It follows Hairer and Wanner (1996, IV.8), with more stages. Error control bounds the last Legendre
coefficient of each step's polynomial, so it holds between the steps too, and sees an oscillation that a
long step would damp. SciPy's integrators take one case at a time, and no algebraic equations.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.polynomial import legendre

from opnet.solvers.marching.clock import Clock, Step
from opnet.solvers.marching.gauge import Gauge
from opnet.solvers.marching.newton import Newton
from opnet.solvers.marching.survey import Detail
from opnet.solvers.marching.system import System
from opnet.solvers.marching.tableau import mixed, tableau
from opnet.solvers.marching.terms import Array
from opnet.solvers.marching.trajectory import Trajectory

#: The next step is this share of the longest that the error allows, and at most so many times the last.
SAFETY, GROWTH = 0.85, 6.0
#: In space, a step keeps its length and its factorisation rather than change by a factor in this range.
KEPT = (0.9, 1.3)
#: The share of a corner's largest possible effect that counts as its error.
CORNER = 0.3
#: Steps under this share of the time so far mean that an output is vanishing.
VANISHING = 1e-9
#: What becomes of a step whose iteration failed.
RETREAT = 0.4
#: The shortest step is taken whatever its error up to this often in a row, to pass a jump.
JUMPS = 8
#: Before a jump, a step changes no output by this share of its peak. Before a blow-up each step does.
CALM = 1e-3
#: The effect of rounding is measured after each rejected step, and once in this many others.
LISTEN = 16
#: Progress is judged this often within the budget, and a case that would overrun it is given up.
#: The first few reviews are passed over, since steps start short.
REVIEWS, GRACE = 20, 2
#: A trial stops once the last terms in space are this share of an output, or its step this of the time.
UNRESOLVED, COLLAPSED = 0.01, 1e-4


@dataclass(frozen=True, eq=False)
class March:
    """`lasted` is the share of the span that each case reached. `exhausted` marks those given up as too slow.

    `peaks` and `noise` are each output's largest size and the effect of rounding on it, (cases, outputs).
    `work` counts one case's operations, and `overhead` those that the batch shares.
    """

    trajectory: Trajectory
    lasted: Array
    exhausted: Array
    peaks: Array
    noise: Array
    work: float
    overhead: float

    @property
    def finished(self) -> Array:
        return self.lasted == 1


class Radau:
    """Each case of an ODE has its own clock, and cases in space share one."""

    def __init__(self, system: System, detail: Detail, stages: int, tolerance: float, peaks: Array) -> None:
        evolution = system.evolution
        self.space, self.method, self.tolerance = system.space, tableau(stages), tolerance
        self.in_space, self.cases = bool(evolution.axes), system.cases
        self.clock = Clock(evolution.intervals[evolution.time], detail, 1 if self.in_space else self.cases)
        self.rates = system.start()
        self.start = self.rates[0]
        self.slopes = [np.zeros_like(rate) for rate in self.rates]
        self.gauge = Gauge(self.space, self.rates[0], peaks)
        self.newton = Newton(system, self.method, self.gauge, tolerance)
        self.running = np.isfinite(np.hstack(self.rates).sum(1))
        #: The last accepted step of each clock: its series and its length.
        self.series, self.length = np.zeros((stages + 1, *self.rates[0].shape)), self.clock.wanted
        self.time_orders = np.array([orders[evolution.time] for orders in evolution.orders.values()])
        self.jumps = np.zeros(self.cases)
        self.rejected = np.zeros_like(self.clock.fresh)
        self.steps: list[tuple[Array, Array]] = []

    def march(self, budget: float, trial: bool = False) -> March:
        """To the end, within so many operations. A `trial` stops once its space is clearly too coarse."""
        clock, newton = self.clock, self.newton
        lasted, exhausted = np.zeros(self.cases), np.zeros(self.cases, dtype=bool)
        reviews, before = 0, lasted
        # An output that starts level may be rough for as long as it is negligible.
        shaped = self.gauge.spread > 1e-9 * self.gauge.peaks
        for attempt in count():
            if not self.running.any():
                break
            self._try_step(listen=bool(self.rejected.any()) or not attempt % LISTEN)
            lasted = np.where(self.running, clock.now / clock.span, lasted)
            self.running &= lasted < 1
            if newton.overhead + self.cases * newton.work > budget * (reviews + 1) / REVIEWS:
                reviews += 1
                if reviews > GRACE:
                    exhausted |= self.running & (2 * (lasted - before) * (REVIEWS - reviews) < 1 - lasted)
                self.running, before = self.running & ~exhausted, lasted
            if trial and self.in_space and clock.now[0] > 0.01 * clock.span:
                self.running &= clock.wanted > COLLAPSED * (clock.now - clock.since)
                tails = np.concatenate(self.space.tails(self.rates[0]), axis=-1).max(-1)
                self.running &= not (shaped & (tails > UNRESOLVED * self.gauge.farthest))[self.running].any()
        trajectory = Trajectory.of(self.space, self.start, self.steps)
        return March(
            trajectory,
            lasted,
            exhausted,
            self.gauge.peaks,
            self.gauge.mean_noise,
            newton.work,
            newton.overhead,
        )

    def _worst(self, values: Array) -> Array:
        """From each case to each clock."""
        values = np.where(self.running, values, 0)
        return values.max(keepdims=True) if self.in_space else values

    def _try_step(self, listen: bool) -> None:
        clock, method = self.clock, self.method
        step = clock.next_step(method.nodes)
        increments, fresh = self._predicted(step), bool((clock.fresh & self.running).any())
        solved, contraction = self.newton.iterate(self.rates, increments, step, self.running, fresh, listen)
        rates = self.newton.rates(self.rates, increments, step.length)
        series = mixed(method.series, increments)
        if fresh:
            series = np.where(clock.fresh[:, None], mixed(method.own_series, increments), series)
            # An algebraic output jumps from its guess, and that jump is no part of its slope at the end.
            degrees = np.arange(len(series))
            slope = np.tensordot(degrees * (degrees + 1), series, 1) / step.length[:, None]
            rates[1][-1] = np.where(clock.fresh[:, None] & ~self.space.evolving, slope, rates[1][-1])
        errors = self._errors(series, rates, step.length[:, None], fresh)
        solved &= np.isfinite(errors)
        if step.is_shortest.any():
            self._give_up(step.is_shortest & ~(solved & (errors <= 1)), solved)
        else:
            self.jumps[:] = 0
        failed, error = self._worst(~solved) > 0, self._worst(np.where(solved, errors, 0))
        accepted = ~failed & ((error <= 1) | step.is_shortest) & (self._worst(self.running) > 0)
        clock.advance(step, accepted, self._growth(error, self._worst(contraction), failed, accepted))
        self.rejected = ~accepted & (self._worst(self.running) > 0)
        if self.rejected.any():
            self.gauge.relax(self.running & (step.length < VANISHING * clock.now))
        if accepted.any():
            self._accept(step, accepted, rates, series)

    def _errors(self, series: Array, rates: list[Array], length: Array, fresh: bool) -> Array:
        """Each case's error in a step, over what is allowed."""
        method, gauge, norms, first = self.method, self.gauge, self.space.norms, self.clock.fresh[:, None]

        def tail(last: Array, order: int) -> Array:
            # No stage sees a switch before the first one, but it leaves a corner at the step's start.
            corner = norms(mixed(method.to_start, rates[order + 1])[0] - self.slopes[order])
            return np.maximum(norms(last), np.where(first, 0, CORNER * method.nodes[0] * length * corner))

        errors = gauge.errors(tail(np.where(first, series[-2], series[-1]), 0), self.tolerance, fresh)
        # A jump in a force hardly shows in the position, so an ODE's velocities are held too.
        for order in range(1, 1 if self.in_space else len(self.rates)):
            allowed = (
                self.tolerance * norms(rates[order]).max(0)
                + gauge.allowed(self.tolerance) / self.clock.span**order
            )
            allowed += 10 * gauge.rounding / (method.nodes[0] * length) ** order
            misses = tail(mixed(method.series[-1:], rates[order] - self.rates[order])[0], order) / allowed
            errors = np.maximum(errors, misses[:, self.time_orders > order].max(1))
        return errors

    def _give_up(self, stuck: Array, solved: Array) -> None:
        """Of the cases that even the shortest step does not serve, keep only those that are at a jump."""
        calm = (self.space.norms(self.series[1]) <= CALM * self.gauge.peaks).all(1)
        at_jump = solved & (calm | self.clock.fresh | (self.jumps > 0)) & (self.jumps < JUMPS)
        self.running &= ~stuck | at_jump
        self.jumps = np.where(stuck, self.jumps + 1, 0)

    def _growth(self, error: Array, rate: Array, failed: Array, accepted: Array) -> Array:
        """By the error and the iteration's contraction, and none straight after a rejection."""
        growth = (SAFETY * (error + 1e-30) ** (-1 / len(self.method.nodes))).clip(0.1, GROWTH)
        most = np.where(self.rejected, 1, (0.8 * self.newton.slowest / (rate + 1e-9)).clip(min=1))
        growth = np.where(accepted, np.minimum(growth, most), np.where(failed, RETREAT, growth**2))
        if self.in_space:
            stale = failed[0] and not self.newton.renewed
            self.newton.review(failed[0], rate[0])
            if stale or (accepted[0] and KEPT[0] < growth[0] < KEPT[1]):
                return np.ones(1)
        return growth

    def _predicted(self, step: Step) -> Array:
        """The last step's polynomial carried on, with only as many terms as stay small that far out."""
        unit = 1 + 2 * (step.length / self.length)[:, None].clip(max=2 * GROWTH) * self.method.nodes
        table = legendre.legvander(unit, len(self.series) - 1) - 1
        table *= (table[:, -1:] * max(self.tolerance, 1e-8) < 3) & ~self.clock.fresh[:, None, None]
        if len(table) == 1:
            return mixed(table[0], self.series)
        return np.ascontiguousarray((table @ self.series.swapaxes(0, 1)).swapaxes(0, 1))

    def _accept(self, step: Step, accepted: Array, rates: list[Array], series: Array) -> None:
        moved = accepted & self.running
        series[0] += self.rates[0]
        self.steps.append((np.where(accepted, step.end, np.nan), series))
        self.rates = [np.where(moved[:, None], rates[order][-1], old) for order, old in enumerate(self.rates)]
        self.slopes = [
            np.where(moved[:, None], new[-1], old) for new, old in zip(rates[1:], self.slopes, strict=True)
        ]
        self.series = series if moved.all() else np.where(moved[:, None], series, self.series)
        self.length = np.where(accepted, step.length, self.length)
        self.gauge.accept(moved, step.length / self.clock.span)
