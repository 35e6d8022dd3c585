"""The size against which each output's error is measured, even where the output itself is zero."""

from __future__ import annotations

import numpy as np

from opnet.problem.expression import Node, partial
from opnet.solvers.elements.divergence import System

#: An output counts as zero below this share of the size at which it would matter in its equations.
NEGLIGIBLE = 1e-5
#: The same, for an output that is mostly discretisation error.
NOISE = 1e-2


class Scales:
    """`ratios[j, i]` is the size of output j whose terms would match those of a unit of output i.

    Cross-flow in a straight channel, or shear in plain tension, is thus small beside the flow or the stretch.
    """

    def __init__(self, system: System, length: float) -> None:
        self.system, self.length = system, length
        self.outputs = outputs = system.problem.outputs
        self.ratios = np.zeros((len(outputs), len(outputs)))
        #: How much each multiplier's equation changes with a unit of each output.
        self.constraints: dict[str, np.ndarray] = {}
        for name, formula in system.explicit.items():
            self.ratios[outputs.index(name)] = self._slopes([formula])
        for name, (fluxes, source) in system.balances.items():
            if name in system.multipliers:
                slopes = self.constraints[name] = self._slopes([source])
                weights = {other: slopes[outputs.index(other)] for other in system.primary}
            else:
                slopes = self._slopes(list(fluxes))
                weights = {name: slopes[outputs.index(name)]}
                for other in system.multipliers:
                    pushes = [partial(flux, system.reading(other)) for flux in fluxes]
                    pushes += [partial(source, system.reading(other, axis)) for axis in system.axes]
                    weights[other] = self._largest(pushes)
            for other, weight in weights.items():
                row = outputs.index(other)
                self.ratios[row] = np.maximum(self.ratios[row], slopes / weight if weight else 0)
        np.fill_diagonal(self.ratios, 0)

    def _largest(self, nodes: list[Node]) -> float:
        return max(float(np.abs(np.nan_to_num(self.system.probe(node))).mean()) for node in nodes)

    def _slopes(self, nodes: list[Node]) -> np.ndarray:
        """How much the expressions change with each output, through its derivatives."""
        reading, axes = self.system.reading, self.system.axes
        slopes = [[partial(node, reading(name, a)) for node in nodes for a in axes] for name in self.outputs]
        return np.array([self._largest(own) for own in slopes]) / self.length

    def of_outputs(self, sizes: np.ndarray, errors: np.ndarray | float = 0.0) -> np.ndarray:
        natural = (self.ratios * sizes).max(1)
        zero = sizes <= np.where(errors > sizes / 2, NOISE, NEGLIGIBLE) * natural
        return np.where(zero, natural, sizes).clip(np.finfo(float).tiny ** 0.25)

    def of_unknowns(self, sizes: np.ndarray) -> np.ndarray:
        columns = [self.outputs.index(name) for name in self.system.balances]
        padded = np.zeros(len(self.outputs))
        padded[columns] = sizes
        return self.of_outputs(padded)[columns]
