"""The readings' noise and the unknown functions' smoothness, as the readings support them.

Each function has a Matérn prior. Its amplitude, smoothness and lengths, and each output's noise, maximise the
evidence of the linearised fit (MacKay, 1992). With numbers alone that is restricted maximum likelihood.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import minimize

from opnet.fit.inverse.readings import Readings
from opnet.problem.unknowns import MARGIN, Unknown

#: An output with fewer readings cannot show its own noise, and takes that of the output with the most.
FEWEST_FOR_NOISE = 10
#: A function's lengths as shares of its intervals: the usual one, the search's starts, and its limits.
USUAL_LENGTH, FIRST_LENGTHS, LENGTH_LIMITS = 0.3, (0.1, 0.5), (0.01, 2.0)
#: The limits of its smoothness, from a slope with kinks to nearly the Gaussian kernel's.
ROUGHEST, SMOOTHEST = 1.5, 10.0
#: Its amplitude may differ this many times from the one that moves the readings by their own spread.
AMPLITUDE_RATIO = 1e4


def _deviations(unknown: Unknown, logs: np.ndarray) -> np.ndarray:
    """Each cosine's, from the logarithms of the amplitude, the smoothness and the lengths."""
    amplitude, smoothness, *lengths = np.exp(logs)
    modes = np.indices(unknown.shape).reshape(len(lengths), -1).T
    squares = np.square(modes * lengths * math.pi / (1 + 2 * MARGIN)).sum(1)
    density = (1 + squares / (2 * smoothness)) ** -(smoothness + len(lengths) / 2) * 2.0 ** (modes > 0).sum(1)
    return amplitude * np.sqrt(density / density[1:].sum())


class Evidence:
    """For `unknowns` whose coefficients are the columns of `jacobian`, which is to give `target`.

    Both are in units of each output's spread.
    """

    def __init__(
        self, unknowns: Sequence[Unknown], readings: Readings, jacobian: np.ndarray, target: np.ndarray
    ) -> None:
        self.unknowns, self.counts = unknowns, np.bincount(readings.output, minlength=len(readings.names))
        self.starts = np.cumsum([0, *(unknown.size for unknown in unknowns)])
        #: What each unknown must change by to move the readings by their spread.
        self.units = 1 / (np.sqrt(np.square(jacobian).mean(0)) + 1e-100)
        table = np.column_stack([jacobian, target])
        self.factors = [np.linalg.qr(table[readings.output == n], mode="r") for n in range(len(self.counts))]
        sources = np.where(self.counts < FEWEST_FOR_NOISE, self.counts.argmax(), np.arange(len(self.counts)))
        self.noise_of = np.unique(sources, return_inverse=True)[1]

    def _functions(self, logs: np.ndarray) -> Iterator[tuple[Unknown, int, np.ndarray]]:
        """Each with its first column and its own logarithms, which follow those of the noise."""
        used = self.noise_of.max() + 1
        for unknown, start in zip(self.unknowns, self.starts, strict=False):
            if unknown.over:
                yield unknown, start, logs[used : used + 2 + len(unknown.over)]
                used += 2 + len(unknown.over)

    def unpacked(self, logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each output's noise, and each coefficient's prior deviation, which is infinite for a level."""
        prior = np.full(self.starts[-1], np.inf)
        for unknown, start, own in self._functions(logs):
            prior[start + 1 : start + unknown.size] = _deviations(unknown, own)[1:]
        return np.exp(logs[self.noise_of]), prior

    def cost(self, logs: np.ndarray) -> float:
        """The negative logarithm of the evidence, but for a constant, and with weak priors of its own.

        Those keep an amplitude from collapsing to zero, and its band with it (Chung et al., 2013).
        """
        (noise, prior), penalty = self.unpacked(logs), 0.0
        for _, _, (amplitude, _, *lengths) in self._functions(logs):
            penalty += np.square(np.array(lengths) - math.log(USUAL_LENGTH)).sum() / 2 - amplitude
        bound = np.isfinite(prior)
        rows = np.vstack([factor / own for factor, own in zip(self.factors, noise, strict=True)])
        rows[:, :-1] *= np.where(bound, prior, self.units)
        # A trace of a prior on the levels keeps the determinant finite where they are not determined.
        priors = np.diag(np.append(np.where(bound, 1, 1e-8), 0))
        diagonal = np.abs(np.diag(np.linalg.qr(np.vstack([rows, priors]), mode="r")))
        return penalty + self.counts @ np.log(noise) + np.log(diagonal[:-1]).sum() + diagonal[-1] ** 2 / 2

    def best(
        self, floor: float, noise: float, last: np.ndarray | None, smoothest: float = SMOOTHEST
    ) -> np.ndarray:
        """The logarithms that maximise it, from the `last` ones, or else from a first idea of the `noise`.

        No noise is taken to be less than `floor`.
        """
        limits, starts = [], []
        for _ in range(self.noise_of.max() + 1):
            limits.append((floor, 10.0))
            starts.append([noise] * len(FIRST_LENGTHS))
        for unknown, start in zip(self.unknowns, self.starts, strict=False):
            if unknown.over:
                unit = self.units[start : start + unknown.size].min()
                limits += [(unit / AMPLITUDE_RATIO, unit * AMPLITUDE_RATIO), (ROUGHEST, smoothest)]
                limits += [LENGTH_LIMITS] * len(unknown.over)
                starts += [[unit / 3] * len(FIRST_LENGTHS), [2.5] * len(FIRST_LENGTHS)]
                starts += [list(FIRST_LENGTHS)] * len(unknown.over)
        bounds = np.log(limits)
        tries = np.unique(np.log(starts).T, axis=0) if last is None else [last]
        options = {"eps": 1e-5, "ftol": 1e-7, "maxiter": 60}
        found = [minimize(self.cost, own.clip(*bounds.T), bounds=bounds, options=options) for own in tries]
        return min(found, key=lambda result: result.fun).x
