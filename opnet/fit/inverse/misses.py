"""How far values of the unknowns miss the readings, and trust-region descent on that."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from scipy.optimize import least_squares

from opnet.fit.inverse.readings import Readings
from opnet.problem.unknowns import Unknown

#: A level moves by its logarithm down to this share of its guess, and so can pass through zero.
KNEE = 0.01
#: A difference moves the readings by this share of their spread, and its unknown by no more than the second.
CHANGE, LARGEST_STEP = 1e-3, 0.02
#: A step is not worth taking if it is below this share of a standard deviation, or of the solver's error.
SETTLED = 0.1
#: A rough descent ends when its next step would remove less than this share of the squares.
LITTLE = 0.01
#: The linearisations that are kept, and the seconds between reports.
REMEMBERED, PATIENCE = 6, 2.0


class Forward(ABC):
    """The readings that coefficients imply. `error` is its own, as a share of the outputs' spreads."""

    error: float
    #: The first reason that the equations could not be solved.
    cause = ""

    @abstractmethod
    def prepare(self, coefficients: np.ndarray, rough: bool) -> bool:
        """Adapt to coefficients like these. False if the equations cannot be solved there."""

    @abstractmethod
    def __call__(self, coefficients: np.ndarray, readings: Readings, together: bool = False) -> np.ndarray:
        """(rows, coefficients) to (rows, readings), with NaN for a row that cannot be solved.

        `together` says that the rows hardly differ, and should share their errors.
        """


class _Settled(Exception):
    pass


def rms(values: np.ndarray) -> np.ndarray:
    """Over the readings, which run along the first axis."""
    return np.sqrt(np.square(values).mean(0))


def guessed(unknowns: Sequence[Unknown]) -> np.ndarray:
    return np.concatenate([unknown.guess * np.eye(unknown.size)[0] for unknown in unknowns])


class Misses:
    """In units of each output's spread. The coefficients of all `unknowns` are one vector.

    `levels` indexes the first of each: a number, or a function's constant term. `owner` has each
    coefficient's unknown. Only the `free` coefficients move.
    """

    def __init__(self, unknowns: Sequence[Unknown], forward: Forward, readings: Readings) -> None:
        self.unknowns, self.forward, self.guess = unknowns, forward, guessed(unknowns)
        counts = [unknown.size for unknown in unknowns]
        self.owner, self.levels = np.repeat(np.arange(len(counts)), counts), np.cumsum([0, *counts[:-1]])
        self.knees = np.array([KNEE * abs(unknown.guess) or 1.0 for unknown in unknowns])
        self.is_function = np.array([bool(unknown.over) for unknown in unknowns])
        #: How much the readings changed with each unknown, when that was last seen.
        self.responses = np.full(len(counts), np.nan)
        self.reported = time.perf_counter()
        self.use(readings, self.levels)

    def use(self, readings: Readings, free: np.ndarray) -> None:
        self.readings, self.free, self.spreads = readings, free, readings.spreads[readings.output]
        self.remembered: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, rows: np.ndarray, together: bool = True) -> np.ndarray:
        return (self.forward(rows, self.readings, together) - self.readings.values) / self.spreads

    def predicted(self, coefficients: np.ndarray) -> np.ndarray:
        return self.readings.values + self.spreads * self.linearised(coefficients)[0]

    def sizes(self, coefficients: np.ndarray) -> np.ndarray:
        return np.maximum(np.sqrt(np.bincount(self.owner, coefficients**2)), self.knees)

    def steps(self, coefficients: np.ndarray) -> np.ndarray:
        """One row for each free coefficient, with its step."""
        sizes = self.sizes(coefficients)
        steps = np.where(np.isnan(self.responses), CHANGE * sizes, CHANGE / (self.responses + 1e-300))
        return np.diag(np.minimum(steps, LARGEST_STEP * sizes)[self.owner])[self.free]

    def linearised(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The misses and their Jacobian, by differences within one batch. NaN if any of that fails."""
        if (key := coefficients.tobytes()) not in self.remembered:
            steps = self.steps(coefficients)
            misses = self(np.vstack([coefficients, coefficients + steps]))
            jacobian = (misses[1:] - misses[0]).T / steps.sum(1)
            if np.isfinite(jacobian).all():
                self.responses = np.maximum.reduceat(rms(jacobian), np.searchsorted(self.free, self.levels))
                self._report(coefficients, misses[0])
            else:
                misses[0] = np.nan
            self.remembered = dict([*self.remembered.items()][-REMEMBERED:])
            self.remembered[key] = misses[0], jacobian
        return self.remembered[key]

    def _report(self, coefficients: np.ndarray, misses: np.ndarray) -> None:
        if time.perf_counter() > self.reported + PATIENCE:
            pairs = zip(self.unknowns, coefficients[self.levels], strict=True)
            values = [own.name if own.over else f"{own.name} = {level:.5g}" for own, level in pairs]
            print(f"Fitting {', '.join(values)}: the readings are missed by {rms(misses):.3%}", flush=True)
            self.reported = time.perf_counter()

    def descend(
        self, start: np.ndarray, weights: np.ndarray, solves: int, prior: np.ndarray | None = None
    ) -> np.ndarray:
        """By SciPy's trust-region method, with at most so many solves.

        With the free coefficients' `prior` deviations, `weights` are the inverse noise. Without, it is rough.
        """
        deviations = np.full(len(self.free), np.inf) if prior is None else prior
        bound = np.isfinite(deviations)
        knees = np.where(self.is_function & bound.any(), self.sizes(start), self.knees)[self.owner[self.free]]
        # In these units the first trust region spans a factor of e in a level, and the whole of a prior.
        reach = np.where(bound, deviations, 0) * np.sqrt(bound.sum())
        origin, best = np.arcsinh(start[self.free] / knees), start
        solver_error = np.square(SETTLED * self.forward.error * weights).sum()

        def moved(x: np.ndarray) -> np.ndarray:
            coefficients = start.copy()
            change = knees * (np.sinh((origin + x).clip(-50, 50)) - np.sinh(origin))
            coefficients[self.free] += np.where(bound, reach * x, change)
            return coefficients

        def residuals(x: np.ndarray) -> np.ndarray:
            coefficients = moved(x)
            return np.append(weights * self.linearised(coefficients)[0], coefficients[self.free] / deviations)

        def jacobian(x: np.ndarray) -> np.ndarray:
            nonlocal best
            best, misses = moved(x), residuals(x)
            slopes = np.vstack([weights[:, None] * self.linearised(best)[1], np.diag(1 / deviations)])
            slopes *= np.where(bound, reach, knees * np.cosh(origin + x))
            # SciPy's own tests would spend solves on steps that only chase the noise.
            gain = np.square(slopes @ np.linalg.lstsq(slopes, misses, rcond=1e-10)[0]).sum()
            if gain <= max(solver_error, LITTLE * misses @ misses if prior is None else SETTLED**2 * len(x)):
                raise _Settled
            return slopes

        here = np.zeros(len(origin))
        if np.isfinite(residuals(here)).all():
            with suppress(_Settled):
                least_squares(residuals, here, jacobian, ftol=1e-6, xtol=1e-6, gtol=None, max_nfev=solves)
        return best
