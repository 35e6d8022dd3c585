"""Solved cases, kept as starting points for Newton's method on cases near them."""

from __future__ import annotations

import numpy as np
import torch

from opnet.problem.inputs import Sample
from opnet.problem.source import Source, seeded

#: The draws that show each input's spread, the cases that are kept, and those that a start is made from.
DRAWS, KEPT, NEAREST = 64, 200, 12


class Starts:
    """A case's key has its inputs in units of their spread, so that keys are about 1 apart."""

    def __init__(self, source: Source, seed: int) -> None:
        self.logarithmic = [name for (name, _), span in source.problem.ranges.items() if span.log]
        drawn = self._inputs(source.draw(DRAWS, seeded(seed, "spread")))
        self.spreads = {name: float(values.var(0).sum().sqrt()) or 1.0 for name, values in drawn.items()}
        self.keys: list[np.ndarray] = []
        self.states: list[np.ndarray] = []

    def _inputs(self, sample: Sample) -> dict[str, torch.Tensor]:
        return {
            name: (values.log() if name in self.logarithmic and values.dim() == 1 else values).reshape(
                len(sample), -1
            )
            for name, values in sample.sensors.items()
        }

    def keys_of(self, sample: Sample) -> np.ndarray:
        columns = [values.numpy() / self.spreads[name] for name, values in self._inputs(sample).items()]
        return np.nan_to_num(np.hstack([np.zeros((len(sample), 1)), *columns])) / np.sqrt(len(columns) or 1)

    def add(self, key: np.ndarray, state: np.ndarray) -> None:
        self.keys, self.states = [*self.keys[-KEPT:], key], [*self.states[-KEPT:], state]

    def join(self, copies: list[Starts]) -> None:
        """Take in what these copies have gained."""
        old = {id(state) for state in self.states}
        for other in copies:
            for key, state in zip(other.keys, other.states, strict=True):
                if id(state) not in old:
                    self.add(key, state)

    def near(self, key: np.ndarray) -> np.ndarray | None:
        """The mean of the nearest states whose bound on the error of linear interpolation is least."""
        if not self.keys:
            return None
        offsets = np.array(self.keys) - key
        chosen = np.square(offsets).sum(1).argsort()[:NEAREST]
        products = offsets[chosen] @ offsets[chosen].T
        squares = np.diag(products)
        weights = np.linalg.solve(products + np.diag(squares**2 + 1e-12), np.ones(len(chosen)))
        return weights / weights.sum() @ np.array([self.states[i] for i in chosen])


def tour(keys: np.ndarray) -> list[int]:
    """An order in which each case is the nearest to the last, so that one Jacobian serves several."""
    order, left = [int(keys.sum(1).argmin())], np.ones(len(keys), dtype=bool)
    for _ in range(len(keys) - 1):
        left[order[-1]] = False
        order.append(int(np.where(left, np.square(keys - keys[order[-1]]).sum(1), np.inf).argmin()))
    return order
