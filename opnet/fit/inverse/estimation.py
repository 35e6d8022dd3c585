"""Unknown numbers and functions, fitted to readings by nonlinear least squares around a solver.

The levels come first: the numbers, and each function as a constant. They are sought from several starts, on a
few cases, with a rough solver. All coefficients are then refined on all readings, with an accurate one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opnet.fit.inverse.evidence import Evidence
from opnet.fit.inverse.misses import Forward, Misses, rms
from opnet.fit.inverse.readings import NOISY, Readings
from opnet.fit.inverse.search import TELLING, search
from opnet.fit.inverse.uncertainty import by_chance, covariance_factor, one_sided, undetermined
from opnet.problem.unknowns import Unknown

#: The search takes at least so many cases.
SEARCH_CASES = 4
#: The rounds of estimating the noise and the smoothness, and the solves in each.
ROUNDS, SOLVES_A_ROUND = 8, 6
#: Readings cannot rule out finer detail, so the smoothness that fits best gives too narrow a band. The band
#: comes from a prior no smoother than this (Knapik, van der Vaart and van Zanten, 2011).
SMOOTHEST_BAND = 2.5


@dataclass(frozen=True)
class Estimate:
    """`factor` times its transpose is the covariance of the `coefficients`. It is NaN if nothing shows it.

    `undetermined` names the unknowns that can change together and leave every reading as it is.
    `one_sided` names the numbers that can move far further one way than their deviation suggests, and
    `by_chance` those whose values may only fit the noise.
    """

    coefficients: np.ndarray
    factor: np.ndarray
    predicted: np.ndarray
    undetermined: list[str]
    one_sided: Sequence[str] = ()
    by_chance: Sequence[str] = ()


def estimate(unknowns: Sequence[Unknown], forward: Forward, readings: Readings, seed: int) -> Estimate | None:
    """None if the equations could be solved at no start."""
    misses = Misses(unknowns, forward, readings.first(SEARCH_CASES, 2 * TELLING * len(unknowns)))
    start = search(misses, seed)
    if start is None or not forward.prepare(start, rough=False):
        return None
    misses.use(readings, np.arange(len(start)))
    if np.isnan(misses.linearised(start)[0]).any():
        return None
    coefficients, weights, prior = _refined(misses, start)
    predicted = misses.predicted(coefficients)
    if free := undetermined(misses, coefficients):
        # The fit may have slid to a point where one of them alone has no effect.
        if len(free) == 1 and np.isfinite(misses.linearised(misses.guess)[0]).all():
            wider = undetermined(misses, misses.guess)
            free = wider if free[0] in wider else free
        return Estimate(coefficients, np.full((len(start), 1), np.nan), predicted, free)
    factor = covariance_factor(misses, coefficients, weights, prior)
    fit, noisy = (misses, coefficients, weights, factor), rms(misses.linearised(coefficients)[0]) > NOISY
    return Estimate(coefficients, factor, predicted, [], one_sided(*fit), by_chance(*fit) if noisy else ())


def _refined(misses: Misses, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For their uncertainty: with the inverse of each reading's noise, and each one's prior deviation."""
    logs, readings, forward = None, misses.readings, misses.forward
    for _ in range(ROUNDS):
        left, jacobian = misses.linearised(coefficients)
        evidence = Evidence(misses.unknowns, readings, jacobian, jacobian @ coefficients - left)
        logs = evidence.best(forward.error, max(float(rms(left)), forward.error), logs)
        noise, prior = evidence.unpacked(logs)
        before, weights = coefficients, 1 / noise[readings.output]
        coefficients = misses.descend(before, weights, SOLVES_A_ROUND, prior)
        if np.array_equal(coefficients, before):
            break
        if misses.is_function.any():
            forward.prepare(coefficients, rough=False)  # The solver has seen only a flatter one.
    if misses.is_function.any():
        noise, prior = evidence.unpacked(evidence.best(forward.error, forward.error, logs, SMOOTHEST_BAND))
    return coefficients, 1 / noise[readings.output], prior
