"""Marched cases at shared times and nodes, as a few modes in space that grow in number as cases need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import idct
from torch import Tensor

from opnet.numerics.chebyshev import Partition
from opnet.numerics.curved import time_weights
from opnet.numerics.pca import leading_modes
from opnet.numerics.simplices import TIME_TERMS, ElementValues, InTime
from opnet.solvers.elements.answers import Answers
from opnet.solvers.elements.discretisation import Discretisation
from opnet.solvers.elements.radau import History

#: The most modes in space, for each output.
MOST_MODES = 1000
#: What is left below this share of a case is rounding, and no longer orthogonal to the modes.
ROUNDING = 1e-11
#: States are read so many times at once.
BATCH = 200


class Nodal(NamedTuple):
    """A case: each output as (times, nodes or modes), its nodes' positions, and what keeping it so loses."""

    values: list[Tensor]
    positions: np.ndarray
    error: float


class Recorder:
    """Time is cut at `breaks`. A case is kept to `tolerance` of its variation."""

    def __init__(self, equations: Discretisation, breaks: np.ndarray, tolerance: float) -> None:
        self.answers, self.breaks, self.tolerance = Answers(equations), breaks, tolerance
        self.outputs, self.moves = equations.system.problem.outputs, bool(equations.motion)
        self.times = Partition(breaks.tolist(), [TIME_TERMS] * (len(breaks) - 1)).points().numpy()
        first = np.unique(self.answers.nodes, return_index=True)[1]
        self.evaluations = [own.evaluation(equations.basis.barycentric, first) for own in equations.bases]
        constant = torch.full((1, len(first)), len(first) ** -0.5, dtype=torch.float64)
        #: For each output, orthonormal rows, of which the first is constant.
        self.modes = [constant for _ in self.outputs]

    def read(self, equations: Discretisation, history: History) -> Nodal:
        batches = np.split(self.times, range(BATCH, len(self.times), BATCH))
        values = torch.cat([self._at(equations, history, times) for times in batches], dim=1)
        positions, error = self.answers.positions(history.case), 0.0
        ends = history.track.times
        if not np.isin(ends, self.breaks).all():
            # The shared pieces cut across this case's own steps.
            middles, shares = (ends[1:] + ends[:-1]) / 2, torch.from_numpy(np.diff(ends) / np.ptp(ends))
            true = self._at(equations, history, middles)
            rows, weights = time_weights(torch.from_numpy(self.breaks), torch.from_numpy(middles), 0)
            found = sum(values[:, own] * share[:, None] for own, share in zip(rows.T, weights.T, strict=True))
            misses, sizes = (own.square().mean(2) @ shares for own in (found - true, true))
            error = float((misses / sizes.clamp(min=1e-16 * sizes.max())).sqrt().nan_to_num().max())
        return Nodal(list(values), positions, error)

    def _at(self, equations: Discretisation, history: History, times: np.ndarray) -> Tensor:
        """(outputs, times, nodes)."""
        if equations.system.explicit:
            values = [self.answers.averaged(equations, state) for state in history.visit(equations, times)]
            return torch.from_numpy(np.stack(values, axis=1))
        states, order = history.states(times, 0)[:, 0], map(equations.names.index, self.outputs)
        return torch.from_numpy(
            np.stack([states[:, equations.blocks[i]] @ self.evaluations[i].T for i in order])
        )

    def kept(self, case: Nodal | None) -> Nodal | None:
        """The case in the modes, to which is added whatever they leave out of it."""
        if not (case and all(own.isfinite().all() for own in case.values)):
            return None
        coefficients, error = [], case.error
        for output, values in enumerate(case.values):
            modes, size = self.modes[output], float((values - values.mean()).norm() + 1e-6 * values.norm())
            rest = values - values @ modes.T @ modes
            allowed = max(self.tolerance * size, ROUNDING * float(values.norm()))
            if rest.norm() > allowed and len(modes) < MOST_MODES:
                new = leading_modes(rest, 0.0, 1.0, allowed / float(rest.norm()) / 2).vectors
                new = torch.linalg.qr(new - modes.T @ (modes @ new)).Q[:, : MOST_MODES - len(modes)]
                modes = self.modes[output] = torch.cat([modes, new.T])
            coefficients.append(values @ modes.T)
            error = max(error, float((values - coefficients[-1] @ modes).norm()) / (size or 1.0))
        return Nodal(coefficients, case.positions, error)

    def joined(self, cases: Sequence[Nodal | None]) -> ElementValues:
        """A cosine transform of the modes makes them sum to one, as `InTime` asks."""
        values, turned, at_rest = {}, {}, self.answers.positions()
        for output, (name, modes) in enumerate(zip(self.outputs, self.modes, strict=True)):
            table = np.zeros((len(cases), len(self.times), len(modes)))
            for row, case in zip(table, cases, strict=True):
                own = case.values[output].numpy() if case else np.full_like(row, np.nan)
                row[:, : own.shape[1]] = own
            scale = (modes.shape[1] / len(modes)) ** 0.5
            values[name] = torch.from_numpy(idct(table, norm="ortho") / scale)
            turned[name] = torch.from_numpy(idct(modes.numpy(), norm="ortho", axis=0) * scale)
        positions = np.stack(
            [own.positions if own else at_rest for own in cases[: None if self.moves else 1]]
        )
        time = InTime(torch.from_numpy(self.breaks), turned)
        return ElementValues(self.answers.simplices, torch.from_numpy(positions), values, time)
