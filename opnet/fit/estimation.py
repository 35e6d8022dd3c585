"""Unknown numbers and functions, fitted to readings by nonlinear least squares around a solver.

The levels come first: the numbers, and each function as a constant. They are sought from several starts, on a
few cases, with a rough solver. All coefficients are then refined on all readings, with an accurate one.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import least_squares
from scipy.special import stdtrit

from opnet.fit.evidence import Evidence
from opnet.fit.readings import Readings
from opnet.problem.unknowns import Unknown

#: A level moves by its logarithm down to this share of its guess, and so can pass through zero.
KNEE = 0.01
#: A difference moves the readings by this share of their spread, and its unknown by no more than the second.
CHANGE, LARGEST_STEP = 1e-3, 0.02
#: The search takes at least so many cases, and for each start at most so many solves.
SEARCH_CASES, MOST_SOLVES = 4, 40
#: Further starts are the best of so many points, within these factors of the guess.
SCAN_POINTS, SCAN_FACTORS, SCAN_STARTS = 32, (6.0, 40.0), 2
#: A level that moves the readings by under this share of their spread is scanned by the second factor too.
PLATEAU, FARTHEST = 0.03, 1e10
#: Fitting the early readings first, up to these shares of their times, keeps an oscillation in phase.
WINDOWS = (0.1, 0.25, 0.5)
#: Misfits, as shares of the spread: exact, perhaps noise, and what flat functions may leave.
EXACT, NOISY, PARTLY = 1e-3, 0.3, 0.8
#: With this many readings for each unknown, a wrong valley shows as a pattern in the misfits.
TELLING = 10
#: The rounds of estimating the noise and the smoothness, and the solves in each.
ROUNDS, SOLVES_A_ROUND = 8, 6
#: A fit ends when its next step is below this many standard deviations.
SETTLED = 0.1
#: In the search, it ends when that step would remove less than this share of the squares.
LITTLE = 0.01
#: Directions that respond more than this share of `CHANGE` are surely determined.
CLEAR = 0.03
#: A number whose deviation is above this share of it is tried so many deviations away.
LOOSE, PROBED = 0.05, 4
#: The deviations on each side of a normal 95% interval.
NORMAL_95 = 1.96
#: Seconds between reports.
PATIENCE = 2.0


class Forward(ABC):
    """The readings that coefficients imply. `error` is its own, as a share of the outputs' spreads."""

    error: float

    @abstractmethod
    def prepare(self, coefficients: np.ndarray, rough: bool) -> bool:
        """Adapt to coefficients like these. False if the equations cannot be solved there."""

    @abstractmethod
    def __call__(self, coefficients: np.ndarray, readings: Readings, together: bool = False) -> np.ndarray:
        """(rows, coefficients) to (rows, readings), with NaN for a row that cannot be solved.

        `together` says that the rows hardly differ, and should share their errors.
        """


@dataclass(frozen=True)
class Estimate:
    """`factor` times its transpose is the covariance of the `coefficients`. It is NaN if nothing shows it.

    `undetermined` names the unknowns that can change together and leave every reading as it is.
    `one_sided` names the numbers that can move far further one way than their deviation suggests.
    """

    coefficients: np.ndarray
    factor: np.ndarray
    predicted: np.ndarray
    undetermined: list[str]
    one_sided: list[str]


class _Settled(Exception):
    pass


class Fit:
    """The coefficients of all `unknowns` are one vector. `levels` indexes the first of each."""

    def __init__(self, unknowns: Sequence[Unknown], forward: Forward, readings: Readings, seed: int) -> None:
        self.unknowns, self.forward, self.all_readings, self.seed = unknowns, forward, readings, seed
        sizes = [unknown.size for unknown in unknowns]
        self.owner = np.repeat(np.arange(len(sizes)), sizes)
        self.levels = np.cumsum([0, *sizes[:-1]])
        self.guess = np.zeros(sum(sizes))
        self.guess[self.levels] = [unknown.guess for unknown in unknowns]
        self.knees = np.array([KNEE * abs(unknown.guess) or 1.0 for unknown in unknowns])
        self.is_function = np.array([bool(unknown.over) for unknown in unknowns])
        #: How much the readings changed with each unknown, when that was last seen.
        self.responses = np.full(len(sizes), np.nan)
        self.reported = time.perf_counter()
        self._use(readings.first(SEARCH_CASES, 2 * TELLING * len(sizes)), self.levels)

    def estimate(self) -> Estimate | None:
        """None if the equations could be solved at no start."""
        start = self._searched()
        if start is None or not self.forward.prepare(start, rough=False):
            return None
        self._use(self.all_readings, np.arange(len(start)))
        if np.isnan(self._linearised(start)[0]).any():
            return None
        coefficients, noise, prior = self._refined(start)
        predicted = self._predicted(coefficients)
        if undetermined := self._undetermined(coefficients):
            # The fit may have slid to a point where one of them alone has no effect.
            if len(undetermined) == 1 and np.isfinite(self._linearised(self.guess)[0]).all():
                wider = self._undetermined(self.guess)
                undetermined = wider if undetermined[0] in wider else undetermined
            return Estimate(coefficients, np.full((len(start), 1), np.nan), predicted, undetermined, [])
        factor = self._factor(coefficients, noise, prior)
        return Estimate(coefficients, factor, predicted, [], self._one_sided(coefficients, factor, noise))

    def _use(self, readings: Readings, free: np.ndarray) -> None:
        self.readings, self.free, self.spreads = readings, free, readings.spreads[readings.output]
        self.remembered: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def _misses(self, rows: np.ndarray, together: bool = True) -> np.ndarray:
        """Here and below, misses are in units of each output's spread."""
        return (self.forward(rows, self.readings, together) - self.readings.values) / self.spreads

    def _predicted(self, coefficients: np.ndarray) -> np.ndarray:
        return self.readings.values + self.spreads * self._linearised(coefficients)[0]

    def _sizes(self, coefficients: np.ndarray) -> np.ndarray:
        return np.maximum(np.sqrt(np.bincount(self.owner, coefficients**2)), self.knees)

    def _steps(self, coefficients: np.ndarray) -> np.ndarray:
        """One row for each free coefficient, with its step."""
        sizes = self._sizes(coefficients)
        steps = np.where(np.isnan(self.responses), CHANGE * sizes, CHANGE / (self.responses + 1e-300))
        return np.diag(np.minimum(steps, LARGEST_STEP * sizes)[self.owner])[self.free]

    def _linearised(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The misses and their Jacobian, by differences within one batch, whose cases share their errors."""
        if (key := coefficients.tobytes()) not in self.remembered:
            steps = self._steps(coefficients)
            misses = self._misses(np.vstack([coefficients, coefficients + steps]))
            jacobian = (misses[1:] - misses[0]).T / steps.sum(1)
            if np.isfinite(jacobian).all():
                responses = np.sqrt(np.square(jacobian).mean(0))
                self.responses = np.maximum.reduceat(responses, np.searchsorted(self.free, self.levels))
                self._report(coefficients, misses[0])
            else:
                misses[0] = np.nan
            self.remembered = dict([*self.remembered.items()][-SOLVES_A_ROUND:]) | {
                key: (misses[0], jacobian)
            }
        return self.remembered[key]

    def _report(self, coefficients: np.ndarray, misses: np.ndarray) -> None:
        if time.perf_counter() > self.reported + PATIENCE:
            pairs = zip(self.unknowns, coefficients[self.levels], strict=True)
            values = [own.name if own.over else f"{own.name} = {level:.5g}" for own, level in pairs]
            print(f"Fitting {', '.join(values)}: the readings are missed by {_rms(misses):.3%}", flush=True)
            self.reported = time.perf_counter()

    def _descend(
        self, start: np.ndarray, weights: np.ndarray, prior: np.ndarray, settled: float, solves: int
    ) -> np.ndarray:
        """By trust-region steps, until the next would lower the weighted squares by less than `settled`.

        Without a `settled`, it ends when they would fall by a small share.
        """
        bound = np.isfinite(prior)
        knees = np.where(self.is_function & bound.any(), self._sizes(start), self.knees)[
            self.owner[self.free]
        ]
        # In these units the first trust region spans a factor of e in a level, and the whole of a prior.
        reach = np.where(bound, prior, 0) * np.sqrt(bound.sum())
        origin = np.arcsinh(start[self.free] / knees)
        best = start

        def moved(x: np.ndarray) -> np.ndarray:
            coefficients = start.copy()
            change = knees * (np.sinh((origin + x).clip(-50, 50)) - np.sinh(origin))
            coefficients[self.free] += np.where(bound, reach * x, change)
            return coefficients

        def residuals(x: np.ndarray) -> np.ndarray:
            coefficients = moved(x)
            return np.append(weights * self._linearised(coefficients)[0], coefficients[self.free] / prior)

        def jacobian(x: np.ndarray) -> np.ndarray:
            nonlocal best
            best, misses = moved(x), residuals(x)
            slopes = np.vstack([weights[:, None] * self._linearised(best)[1], np.diag(1 / prior)])
            slopes *= np.where(bound, reach, knees * np.cosh(origin + x))
            gain = np.square(slopes @ np.linalg.lstsq(slopes, misses, rcond=1e-10)[0]).sum()
            # What is left may be the solver's own error, which is no guide.
            limit = max(
                settled or LITTLE * misses @ misses, np.square(SETTLED * self.forward.error * weights).sum()
            )
            if gain <= limit:
                raise _Settled
            return slopes

        if np.isfinite(residuals(0 * origin)).all():
            with suppress(_Settled):
                least_squares(
                    residuals, 0 * origin, jacobian, ftol=1e-6, xtol=1e-6, gtol=None, max_nfev=solves
                )
        return best

    def _searched(self) -> np.ndarray | None:
        """The best levels that any start leads to. It stops once the readings leave no doubt of them."""
        best, least = None, np.inf
        for starts in self._starts():
            before = least
            for start, windows in starts:
                if not self.forward.prepare(start, rough=True):
                    continue
                found = start
                for weights in windows:
                    found = self._descend(found, weights, np.full(len(self.free), np.inf), 0, MOST_SOLVES)
                if (misfit := _rms(self._linearised(found)[0])) < least:
                    best, least = found, misfit
                    if self._convincing(best):
                        return best
            if 0.95 * before < least < (np.inf if self.is_function.any() else NOISY):
                break
        if best is not None and self.is_function.any() and least > PARTLY:
            # Flat functions explain too little here to say anything of the rest.
            return self.guess if self.forward.prepare(self.guess, rough=True) else best
        return best

    def _starts(self) -> Iterator[list[tuple[np.ndarray, list[np.ndarray]]]]:
        """Ever bolder groups of starts, each with the weights of the readings for its descents in turn."""
        whole = [np.ones(len(self.readings))]
        yield [(self.guess, whole)]
        windows = []
        if "t" in self.readings.domain:
            times = self.readings.places[:, list(self.readings.domain).index("t")]
            windows = [1.0 * (times <= np.quantile(times, share)) for share in WINDOWS]
            windows = [own for own in windows if own.sum() > 2 * len(self.levels)]
        centre = np.where(self.guess[self.levels] == 0, 1, self.guess[self.levels])
        sobol = torch.quasirandom.SobolEngine(len(centre), scramble=True, seed=self.seed)
        for factor in SCAN_FACTORS:
            scan = centre * factor ** (2 * sobol.draw(SCAN_POINTS, dtype=torch.float64).numpy() - 1)
            starts = [(own, whole) for own in self._best_of(scan)[:SCAN_STARTS]]
            if factor == SCAN_FACTORS[0]:
                signs = np.unique([*(1 - 2 * np.eye(len(centre))), -np.ones(len(centre))], axis=0)
                starts += [(self.guess, windows + whole)] if windows else []
                starts += [(own, whole) for own in self._best_of(signs * centre)[:1]]
            yield starts
        # A guess in the wrong units leaves the readings on a plateau, where no step changes them.
        jacobian = self._linearised(self.guess)[1]
        flat = np.sqrt(np.square(jacobian * centre).mean(0)) < PLATEAU
        if flat.any():
            scan = centre * FARTHEST ** (
                flat * (2 * sobol.draw(SCAN_POINTS, dtype=torch.float64).numpy() - 1)
            )
            starts = [(own, whole) for own in self._best_of(scan)[:SCAN_STARTS]]
            self.knees = np.min([self.knees, *(KNEE * abs(own[self.levels]) for own, _ in starts)], axis=0)
            yield starts

    def _best_of(self, levels: np.ndarray) -> np.ndarray:
        """Those of these levels at which the equations can be solved, as coefficients, the best first."""
        rows = np.zeros((len(levels), len(self.guess)))
        rows[:, self.levels] = levels
        costs = np.square(self._misses(rows, together=False)).sum(1)
        return rows[costs.argsort()[: np.isfinite(costs).sum()]]

    def _convincing(self, coefficients: np.ndarray) -> bool:
        misfits = self.readings.misfits(self._predicted(coefficients)).values()
        worst = max(own.size / own.spread for own in misfits)
        if self.is_function.any():
            return worst < PARTLY
        telling = len(self.readings) >= TELLING * len(self.levels)
        return worst < EXACT or (telling and worst < NOISY and not any(own.correlation for own in misfits))

    def _refined(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """With each output's noise, and each coefficient's prior deviation."""
        logs = None
        for _ in range(ROUNDS):
            misses, jacobian = self._linearised(coefficients)
            evidence = Evidence(self.unknowns, self.readings, jacobian, jacobian @ coefficients - misses)
            logs = evidence.best(self.forward.error, max(_rms(misses), self.forward.error), logs)
            noise, prior = evidence.unpacked(logs)
            before, settled = coefficients, SETTLED**2 * len(coefficients)
            coefficients = self._descend(
                before, 1 / noise[self.readings.output], prior, settled, SOLVES_A_ROUND
            )
            if np.array_equal(coefficients, before):
                break
            if np.isfinite(prior).any():
                self.forward.prepare(coefficients, rough=False)
        return coefficients, noise, prior

    def _undetermined(self, coefficients: np.ndarray) -> list[str]:
        """The unknowns in the Jacobian's null space: the directions whose response is the solver's noise."""
        steps, shapes = self._steps(coefficients)[self.levels], coefficients.copy()
        shapes[self.levels] = 0
        # A function may also grow as a whole, and so undo a factor before it.
        growths = steps.sum(1) / self._sizes(coefficients)
        steps = np.vstack(
            [steps, *(shapes * (self.owner == n) * growths[n] for n in np.flatnonzero(self.is_function))]
        )
        scale = np.sqrt(len(self.readings))
        responses = np.linalg.svd(self._linearised(coefficients)[1] @ steps.T / scale, compute_uv=False)
        if len(responses) == len(steps) and responses[-1] > CLEAR * CHANGE:
            return []
        misses = self._misses(coefficients + np.vstack([steps, -steps, 2 * steps, -2 * steps])) / scale
        up, down, far_up, far_down = np.split(np.nan_to_num(misses).T, 4, axis=1)
        near, far = (up - down) / 2, (far_up - far_down) / 4
        directions = np.linalg.svd(np.linalg.qr(near, mode="r"))[2].T
        response, noise = (np.linalg.norm(own @ directions, axis=0) for own in (near, near - far))
        shares = np.square(directions[: len(self.levels), response < 3 * noise + 1e-8 * CHANGE]).sum(1)
        return [unknown.name for unknown, share in zip(self.unknowns, shares, strict=True) if share > 1e-3]

    def _factor(self, coefficients: np.ndarray, noise: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Of the Laplace approximation's covariance, widened for what that leaves out."""
        misses, jacobian = self._linearised(coefficients)
        weights = 1 / noise[self.readings.output]
        orthogonal, triangle = np.linalg.qr(np.vstack([weights[:, None] * jacobian, np.diag(1 / prior)]))
        factor, orthogonal = np.linalg.inv(triangle), orthogonal[: len(misses)]
        spare = len(misses) - len(self.levels)
        if spare < 1:
            return factor * np.nan
        # Noise that differs from reading to reading widens a number's interval (MacKinnon and White, 1985).
        leverages = np.square(orthogonal).sum(1).clip(max=0.99)
        for unknown, row in zip(self.unknowns, self.levels, strict=True):
            if not unknown.over:
                gains = orthogonal @ factor[row]
                robust = np.square(gains * weights * misses) @ (1 / (1 - leverages))
                # The solver's error is no noise, and does not average out.
                bias = np.square(self.forward.error * gains * weights).sum() * len(misses)
                plain = factor[row] @ factor[row]
                factor[row] *= np.sqrt((max(plain, robust) + bias) / plain)
        # Correlated misfits count as fewer readings, and few readings leave the noise itself in doubt.
        misfits = self.readings.misfits(self._predicted(coefficients)).values()
        correlation = max(own.correlation for own in misfits)
        fewer = min(len(misses), (1 + correlation) / (1 - correlation + 1e-12))
        return factor * np.sqrt(fewer) * stdtrit(spare, 0.975) / NORMAL_95

    def _one_sided(self, coefficients: np.ndarray, factor: np.ndarray, noise: np.ndarray) -> list[str]:
        """The numbers that fit nearly as well when moved by several deviations, with the others following."""
        deviations = np.linalg.norm(factor, axis=1)[self.levels]
        loose = np.flatnonzero(~self.is_function & (deviations > LOOSE * abs(coefficients[self.levels])))
        if self.is_function.any() or not len(loose):
            return []
        moves = PROBED * factor[loose] @ factor.T / deviations[loose, None]
        misses = self._misses(coefficients + np.vstack([moves, -moves]), together=False)
        squares = np.square(
            np.vstack([misses, self._linearised(coefficients)[0]]) / noise[self.readings.output]
        ).sum(1)
        flat = (squares[:-1] - squares[-1] < NORMAL_95**2).reshape(2, -1).any(0)
        return [self.unknowns[number].name for number in loose[flat]]


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))
