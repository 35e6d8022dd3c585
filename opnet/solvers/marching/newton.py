"""The simplified Newton iteration for the stages of one step (Hairer and Wanner, 1996, IV.8)."""

from __future__ import annotations

import math

import numpy as np

from opnet.problem.expression import Reading
from opnet.solvers.marching.clock import Step
from opnet.solvers.marching.elements import Slopes, Solve
from opnet.solvers.marching.gauge import Gauge
from opnet.solvers.marching.system import System
from opnet.solvers.marching.tableau import Tableau, mixed
from opnet.solvers.marching.terms import Array

#: The iteration's errors add up over the steps, so they are held this far below the tolerance.
SHARE = 1e-3
#: An iteration that rounding or a kink holds within this many times its tolerance has converged.
STAGNANT = 30.0
#: Further iterations in a step that must also find the algebraic outputs: an ODE's, and in space.
FIRST_ITERATIONS = (250, 25)
#: For this many of them, an iterate outside the range of a function is drawn back.
BACKTRACKS = 30
#: About how far an iteration has to reduce its first error.
REDUCTION = 1e-6
#: Contraction faster than this is never worth a new factorisation.
SLOW = 0.1
#: Each case gets its own Jacobian once a common one has held this many steps back.
PATIENCE = 12
#: The interpreter's cost of one iteration, in operations.
OVERHEAD = 1.5e5


class Newton:
    """Cases in space share one Jacobian (`pooled`) for as long as that is the cheaper way.

    `work` counts one case's operations, and `overhead` those that the batch shares.
    """

    def __init__(self, system: System, method: Tableau, gauge: Gauge, tolerance: float) -> None:
        self.system, self.method, self.gauge, self.tolerance = system, method, gauge, tolerance
        self.space, self.in_space = system.space, bool(system.evolution.axes)
        self.pooled = self.in_space and self.space.pools and system.cases > 1
        self.held, self.iterations = 0, self.space.iterations
        self.solve: Solve | None = None
        self.factored, self.renewed = np.ones(1), False
        self.work = self.overhead = 0.0

    @property
    def slowest(self) -> float:
        """The slowest contraction that converges in time."""
        return REDUCTION ** (1 / self.iterations)

    @property
    def slow(self) -> float:
        """Contraction slower than this renews the Jacobian. A model of it is expected to be slower."""
        return max(SLOW, self.slowest - 0.3)

    def rates(self, start: list[Array], increments: Array, length: Array) -> list[Array]:
        """The stages and their derivatives in time."""
        rates = [start[0] + increments]
        for order in range(len(start)):
            increments = rates[-1] - start[order] if order else increments
            if len(length) == 1:
                rates.append(mixed(self.method.slopes / length, increments))
            else:
                rates.append(mixed(self.method.slopes, increments) / length[:, None])
        return rates

    def iterate(
        self, start: list[Array], increments: Array, step: Step, running: Array, fresh: bool, listen: bool
    ) -> tuple[Array, Array]:
        """Correct `increments` in place. Returns which cases converged, and each one's rate of contraction.

        After the start or a kink, algebraic outputs may be far off however short the step, so there the
        Jacobian is renewed whenever the iteration is slow. `listen` measures the effect of rounding anew.
        """
        system, gauge, half = self.system, self.gauge, len(increments) // 2
        if not self.in_space or abs(step.length / self.factored - 1).max() > 1e-6:
            self.solve = None
        self.renewed, terms = self.solve is None, system.terms(step.times)
        solved, lost, rate = ~running, np.zeros_like(running), np.zeros(len(running))
        previous = np.full(len(running), np.inf)
        change = np.zeros_like(increments)
        for iteration in range(self.iterations + FIRST_ITERATIONS[self.in_space]):
            rates = self.rates(start, increments, step.length)
            arguments = system.arguments(terms, rates)
            residual = system.residual(arguments, rates[0])
            if fresh and 0 < iteration < BACKTRACKS and not np.isfinite(residual[:, ~(solved | lost)]).all():
                # The iteration has left a function's range: go half of the way back.
                change *= 0.5 * ~np.isfinite(residual.sum((0, 2)))[:, None]
                increments += change
                self.solve = None
                continue
            if self.solve is None:
                self._factor(system.slopes(arguments, half), step.length, running)
            if listen and iteration == 1:
                self._listen(step.times, rates, residual)
            change = self._correction(residual)
            increments -= change
            if iteration < 3 or fresh:
                gauge.observe(start[0] + increments[half - 1 :: half])
                allowed = gauge.allowed(SHARE * self.tolerance)
            size = (self.space.norms(change[1::2]).max(0) / allowed).max(1) + 1e-30
            ratio, previous = size / previous, size
            lost |= ~solved & ~np.isfinite(size)
            if iteration:
                # Once rounding is reached, the ratio says nothing about the contraction.
                rate = np.where(solved | lost | (size < STAGNANT), rate, np.maximum(ratio, 0.5 * rate))
                close = size * (3 * ratio).clip(0.01, 1) <= 1
                solved |= ~lost & (close | ((ratio > 0.7) & (size < STAGNANT)))
            if fresh and (ratio[~(solved | lost)] > self.slow).any():
                self.solve = None
            elif not fresh and iteration > 2:
                lost |= ~solved & (size * ratio ** max(self.iterations - 1 - iteration, 0) > STAGNANT)
            if (solved | lost).all() or (self.in_space and lost.any() and not step.is_shortest.any()):
                break
        return solved, rate

    def review(self, failed: bool, rate: float) -> None:
        """After a step in space, drop a factorisation that has served its time."""
        if self.renewed and (failed or rate > 0.7 * self.slowest):
            self.held += 1
            self.pooled &= self.held < PATIENCE
        if failed or rate > self.slow:
            self.solve = None

    def _listen(self, times: Array, rates: list[Array], residual: Array) -> None:
        change = self._correction(self.system.rounded_otherwise(times, rates) - residual)
        self.gauge.noise = np.nan_to_num(self.space.norms(change).max(0), posinf=0)

    def _correction(self, residual: Array) -> Array:
        assert self.solve is not None
        self.overhead += OVERHEAD
        self.work += len(residual) * self.space.iteration_work
        return mixed(self.method.from_eigenbasis, self.solve(mixed(self.method.to_eigenbasis, residual))).real

    def _factor(self, slopes: Slopes, length: Array, running: Array) -> None:
        work = len(self.method.eigenvalues) * self.space.factor_work
        if self.pooled:
            slopes = self._pooled(slopes, running, work)
        self.solve = self.space.factor(slopes, self.method.eigenvalues[:, None] / length)
        self.factored = length
        self.overhead += 2 * OVERHEAD + (work if self.pooled else 0)
        self.work += 0 if self.pooled else work

    def _pooled(self, slopes: Slopes, running: Array, work: float) -> Slopes:
        """The middle of the cases' slopes, unless the iterations that this adds cost more than their own.

        However short the step, the shortest waves contract by the spread of the highest derivatives' slopes.
        """
        middles: list[dict[Reading, Array]] = []
        spread, evolution = 1e-9, self.system.evolution
        for row, each in enumerate(slopes):
            middles.append({})
            for reading, slope in each.items():
                slope = slope[running] if len(slope) > 1 else slope
                low, high = slope.min(0, keepdims=True), slope.max(0, keepdims=True)
                middles[-1][reading] = (low + high) / 2
                if row < len(evolution.interior) and evolution.is_stiff(reading):
                    spread = max(spread, float(((high - low) / (abs(high) + abs(low) + 1e-300)).max()))
        added = math.log(REDUCTION) / math.log(min(spread, 0.999))
        self.pooled = 2 * added * len(self.method.nodes) * self.space.iteration_work < work or spread < SLOW
        self.iterations = max(self.space.iterations, round(2 * added) if self.pooled else 0)
        return middles if self.pooled else slopes
