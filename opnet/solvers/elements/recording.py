"""Marched cases at shared times and nodes, as a few modes in space that grow in number as cases need."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from scipy.fft import idct

from opnet.numerics.chebyshev import Partition
from opnet.numerics.curved import at_times
from opnet.numerics.pca import leading_modes
from opnet.numerics.simplices import TIME_TERMS, ElementValues, InTime
from opnet.solvers.elements.answers import Answers, Nodal
from opnet.solvers.elements.discretisation import Discretisation
from opnet.solvers.elements.radau import History

#: The most modes in space, for each output.
MOST_MODES = 1000
#: What is left below this share of a case is rounding, and no longer orthogonal to the modes.
ROUNDING = 1e-11
#: States are read so many times at once.
BATCH = 200


class Recorder:
    """Time is cut at `breaks`. A case is kept to `tolerance` of its variation."""

    def __init__(self, equations: Discretisation, breaks: np.ndarray, tolerance: float) -> None:
        self.answers, self.breaks, self.tolerance = Answers(equations), breaks, tolerance
        self.times = Partition(breaks.tolist(), [TIME_TERMS] * (len(breaks) - 1)).points().numpy()
        nodes = len(self.answers.first)
        constant = np.full((1, nodes), nodes**-0.5)
        #: For each output, orthonormal rows, of which the first is constant.
        self.modes = [constant for _ in self.answers.outputs]

    def read(self, equations: Discretisation, history: History) -> Nodal:
        """Its error is what the shared times lose."""
        values, ends, error = self._at(equations, history, self.times), history.track.times, 0.0
        if not np.isin(ends, self.breaks).all():
            # The shared pieces cut across this case's own steps.
            middles, shares = (ends[1:] + ends[:-1]) / 2, np.diff(ends) / np.ptp(ends)
            true = self._at(equations, history, middles)
            held, breaks, times = map(torch.from_numpy, (values, self.breaks, middles))
            misses = np.square(at_times(held, breaks, times, 0).numpy() - true).mean(2) @ shares
            sizes = np.square(true).mean(2) @ shares
            error = float(np.sqrt(misses / sizes.clip(1e-16 * sizes.max() + np.finfo(float).tiny)).max())
        return Nodal(list(values), history.case.positions, error)

    def _at(self, equations: Discretisation, history: History, times: np.ndarray) -> np.ndarray:
        """(outputs, times, nodes)."""
        batches = np.split(times, range(BATCH, len(times), BATCH))
        return np.hstack(
            [self.answers.values(equations, *history.moments(equations, own)) for own in batches]
        )

    def kept(self, case: Nodal | None) -> Nodal | None:
        """The case with modes in place of nodes. Whatever the modes leave out of it is added to them."""
        if not (case and all(np.isfinite(own).all() for own in case.values)):
            return None
        coefficients, error, norm = [], case.error, np.linalg.norm
        for output, values in enumerate(case.values):
            modes, size = self.modes[output], float(norm(values - values.mean()) + 1e-6 * norm(values))
            rest = values - values @ modes.T @ modes
            allowed = max(self.tolerance * size, ROUNDING * float(norm(values)))
            if norm(rest) > allowed and len(modes) < MOST_MODES:
                left_out = allowed / float(norm(rest)) / 2
                new = leading_modes(torch.from_numpy(rest), 0.0, 1.0, left_out).vectors.numpy()
                new = np.linalg.qr(new - modes.T @ (modes @ new)).Q[:, : MOST_MODES - len(modes)]
                modes = self.modes[output] = np.vstack([modes, new.T])
            coefficients.append(values @ modes.T)
            error = max(error, float(norm(values - coefficients[-1] @ modes)) / (size or 1.0))
        return Nodal(coefficients, case.positions, error)

    def joined(self, cases: Sequence[Nodal | None]) -> ElementValues:
        """A cosine transform of the modes makes them sum to one, as `InTime` asks."""
        values, turned = {}, {}
        for output, (name, modes) in enumerate(zip(self.answers.outputs, self.modes, strict=True)):
            table = np.zeros((len(cases), len(self.times), len(modes)))
            for row, case in zip(table, cases, strict=True):
                own = case.values[output] if case else np.full_like(row, np.nan)
                row[:, : own.shape[1]] = own
            scale = (modes.shape[1] / len(modes)) ** 0.5
            values[name] = torch.from_numpy(idct(table, norm="ortho") / scale)
            turned[name] = torch.from_numpy(idct(modes, norm="ortho", axis=0) * scale)
        time = InTime(torch.from_numpy(self.breaks), turned)
        return ElementValues(self.answers.simplices, self.answers.positions(cases), values, time)
