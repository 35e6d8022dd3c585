"""How well the readings fix the fitted coefficients. `weights` are the inverse of each reading's noise."""

from __future__ import annotations

import numpy as np
from scipy.special import stdtrit

from opnet.fit.inverse.misses import CHANGE, Misses

#: A direction that responds by the first share of `CHANGE` is surely determined. The second is rounding.
CLEAR, ROUNDING = 0.03, 1e-8
#: One is free if its response is under this many times its error, and so is an unknown with this share in it.
ERRORS, INVOLVED = 3, 1e-3
#: A number whose deviation is above this share of it is tried so many deviations away.
LOOSE, PROBED = 0.05, 4
#: A search of pure noise finds dips in the squares. One is real if so many deviations away they rise so far.
FAR_PROBED, REAL_DEPTH = 30, 50.0
#: The deviations on each side of a normal 95% interval.
NORMAL_95 = 1.96


def undetermined(misses: Misses, coefficients: np.ndarray) -> list[str]:
    """The unknowns in the Jacobian's null space: the directions whose response is the solver's noise."""
    steps, shapes = misses.steps(coefficients)[misses.levels], coefficients.copy()
    shapes[misses.levels] = 0
    # A function may also grow as a whole, and so undo a factor before it.
    rates = steps.sum(1) / misses.sizes(coefficients)
    growths = [shapes * (misses.owner == n) * rates[n] for n in np.flatnonzero(misses.is_function)]
    steps, scale = np.vstack([steps, *growths]), np.sqrt(len(misses.readings))
    responses = np.linalg.svd(misses.linearised(coefficients)[1] @ steps.T / scale, compute_uv=False)
    if len(responses) == len(steps) and responses[-1] > CLEAR * CHANGE:
        return []
    moved = misses(coefficients + np.vstack([steps, -steps, 2 * steps, -2 * steps])) / scale
    up, down, far_up, far_down = np.split(np.nan_to_num(moved).T, 4, axis=1)
    near, far = (up - down) / 2, (far_up - far_down) / 4
    directions = np.linalg.svd(np.linalg.qr(near, mode="r"))[2].T
    response, error = (np.linalg.norm(own @ directions, axis=0) for own in (near, near - far))
    free = directions[: len(misses.levels), response < ERRORS * error + ROUNDING * CHANGE]
    shares = zip(misses.unknowns, np.square(free).sum(1), strict=True)
    return [unknown.name for unknown, share in shares if share > INVOLVED]


def covariance_factor(
    misses: Misses, coefficients: np.ndarray, weights: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """By the Laplace approximation, widened for what that leaves out. NaN without readings to spare."""
    left, jacobian = misses.linearised(coefficients)
    orthogonal, triangle = np.linalg.qr(np.vstack([weights[:, None] * jacobian, np.diag(1 / prior)]))
    factor = np.linalg.inv(triangle)
    # The coefficients may have been fitted with another prior, and so lie off this one's posterior mean.
    offset = factor @ (orthogonal.T @ np.append(weights * left, coefficients / prior))
    orthogonal = orthogonal[: len(left)]
    if (spare := len(left) - len(misses.levels)) < 1:
        return factor * np.nan
    # Noise that differs from reading to reading widens a number's interval (MacKinnon and White, 1985).
    leverages = np.square(orthogonal).sum(1).clip(max=0.99)
    for row in misses.levels[~misses.is_function]:
        gains, plain = weights * (orthogonal @ factor[row]), factor[row] @ factor[row]
        robust = np.square(gains * left) @ (1 / (1 - leverages))
        # The solver's error is no noise, and does not average out.
        bias = np.square(misses.forward.error * gains).sum() * len(left)
        factor[row] *= np.sqrt((max(plain, robust) + bias) / plain)
    # Correlated misfits count as fewer readings, and few readings leave the noise itself in doubt.
    correlation = max(
        own.correlation for own in misses.readings.misfits(misses.predicted(coefficients)).values()
    )
    fewer = min(len(left), (1 + correlation) / (1 - correlation + 1e-12))
    return np.column_stack([factor * np.sqrt(fewer) * stdtrit(spare, 0.975) / NORMAL_95, offset])


def one_sided(misses: Misses, coefficients: np.ndarray, weights: np.ndarray, factor: np.ndarray) -> list[str]:
    """The numbers that fit nearly as well when moved by several deviations, with the others following."""
    deviations = np.linalg.norm(factor, axis=1)
    loose = np.flatnonzero(deviations > LOOSE * abs(coefficients))
    if misses.is_function.any() or not len(loose):
        return []
    moves = PROBED * factor[loose] @ factor.T / deviations[loose, None]
    level = _rises(misses, coefficients, weights, moves) < NORMAL_95**2
    return [misses.unknowns[number].name for number in loose[level.any(0)]]


def by_chance(misses: Misses, coefficients: np.ndarray, weights: np.ndarray, factor: np.ndarray) -> list[str]:
    """The numbers in a narrow dip, such as noise makes, with nearly as good a fit far to each side."""
    moves = FAR_PROBED * np.diag(np.linalg.norm(factor, axis=1))
    if misses.is_function.any() or not np.isfinite(moves).all():
        return []
    level = _rises(misses, coefficients, weights, moves) < REAL_DEPTH
    return [misses.unknowns[number].name for number in np.flatnonzero(level.all(0)).tolist()]


def _rises(misses: Misses, coefficients: np.ndarray, weights: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """(2, moves): what each adds to the weighted squares, taken forwards and backwards."""
    moved = np.square(weights * misses(coefficients + np.vstack([moves, -moves]), together=False)).sum(1)
    return (moved - np.square(weights * misses.linearised(coefficients)[0]).sum()).reshape(2, -1)
