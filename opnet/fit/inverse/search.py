"""The right valley, sought from several starts with a rough solver. Each function is still flat."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from opnet.fit.inverse.misses import KNEE, Misses, rms
from opnet.fit.inverse.readings import EXACT, NOISY, PARTLY

#: The most solves for one descent.
MOST_SOLVES = 40
#: Further starts are the best few of so many points, within the near or the far factor of the guess.
SCAN_STARTS, SCAN_POINTS, NEAR, FAR = 2, 32, 6.0, 40.0
#: A level that moves the readings by under this share of their spread is scanned by the second factor too.
PLATEAU, FARTHEST = 0.03, 1e10
#: Fitting the early readings first, up to these shares of their times, keeps an oscillation in phase.
WINDOWS = (0.1, 0.25, 0.5)
#: With this many readings for each unknown, a wrong valley shows as a pattern in the misfits.
TELLING = 10
#: Bolder starts are given up once a group leaves this share of the misfit.
NO_GAIN = 0.95

Start = tuple[np.ndarray, list[np.ndarray]]
"""Coefficients, and the readings' weights for any descents that come before the one on all of them."""


def search(misses: Misses, seed: int) -> np.ndarray | None:
    """The best that any start leads to, or None. It stops once the readings leave no doubt."""
    best, least, flat_functions = None, np.inf, misses.is_function.any()
    for starts in _starts(misses, seed):
        before = least
        for found, windows in starts:
            if not misses.forward.prepare(found, rough=True):
                continue
            for weights in [*windows, np.ones(len(misses.readings))]:
                found = misses.descend(found, weights, MOST_SOLVES)
            if (misfit := float(rms(misses.linearised(found)[0]))) < least:
                best, least = found, misfit
                if _convincing(misses, best):
                    return best
        if NO_GAIN * before < least < (np.inf if flat_functions else NOISY):
            break
    if flat_functions and least > PARTLY and misses.forward.prepare(misses.guess, rough=True):
        return misses.guess  # Flat functions explain too little here to say anything of the rest.
    return best


def _starts(misses: Misses, seed: int) -> Iterator[list[Start]]:
    """Ever bolder groups of them."""
    yield [(misses.guess, [])]
    centre = np.array([unknown.guess or 1.0 for unknown in misses.unknowns])
    sobol = torch.quasirandom.SobolEngine(len(centre), scramble=True, seed=seed)

    def scanned(factors: float | np.ndarray) -> list[Start]:
        powers = 2 * sobol.draw(SCAN_POINTS, dtype=torch.float64).numpy() - 1
        return _best_of(misses, centre * factors**powers)[:SCAN_STARTS]

    signs = np.unique([*(1 - 2 * np.eye(len(centre))), -np.ones(len(centre))], axis=0)
    early_first = [(misses.guess, windows)] if (windows := _windows(misses)) else []
    yield [*scanned(NEAR), *early_first, *_best_of(misses, signs * centre)[:1]]
    yield scanned(FAR)
    # A guess in the wrong units leaves the readings on a plateau, where no step changes them.
    if (idle := rms(misses.linearised(misses.guess)[1] * centre) < PLATEAU).any():
        starts = scanned(np.where(idle, FARTHEST, 1))
        misses.knees = np.min([misses.knees, *(KNEE * abs(own[misses.levels]) for own, _ in starts)], axis=0)
        yield starts


def _windows(misses: Misses) -> list[np.ndarray]:
    readings = misses.readings
    if "t" not in readings.domain:
        return []
    times = readings.places[:, list(readings.domain).index("t")]
    windows = [1.0 * (times <= np.quantile(times, share)) for share in WINDOWS]
    return [own for own in windows if own.sum() > 2 * len(misses.levels)]


def _best_of(misses: Misses, levels: np.ndarray) -> list[Start]:
    """Those of these levels at which the equations can be solved, the best first."""
    rows = np.zeros((len(levels), len(misses.guess)))
    rows[:, misses.levels] = levels
    costs = np.square(misses(rows, together=False)).sum(1)
    return [(row, []) for row in rows[costs.argsort()[: np.isfinite(costs).sum()]]]


def _convincing(misses: Misses, coefficients: np.ndarray) -> bool:
    misfits = misses.readings.misfits(misses.predicted(coefficients)).values()
    worst = max(own.size / own.spread for own in misfits)
    if misses.is_function.any():
        return worst < PARTLY
    telling = len(misses.readings) >= TELLING * len(misses.levels)
    return worst < EXACT or (telling and worst < NOISY and not any(own.correlation for own in misfits))
