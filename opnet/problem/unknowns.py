"""Unknown numbers and functions: as inputs while they are fitted, and as expressions once they are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.fields import Points
from opnet.model.waves import COSINE, Waves
from opnet.problem.expression import Node, Symbol, call, total
from opnet.problem.inputs import Functions, Input, plain_series
from opnet.problem.ranges import Range

#: A function's cosines on each axis, by the number of its axes.
MODES = {1: 40, 2: 12, 3: 5}
#: They reach this share of the interval beyond each end, so that they force no slope at the ends themselves.
MARGIN = 0.25
#: The field of an unknown's standard deviation is its name with this ending.
STD = ".std"

Fitted = Mapping[str, Mapping[str, Any]]
"""By name: an unknown's `coefficients`, and a `factor` F of their covariance F F', as lists."""


@dataclass(frozen=True, eq=False)
class Unknown:
    """A cosine series in the coordinates that it is `over` (Solin and Särkkä, 2020). A number has none.

    The first coefficient is the series' constant term. `coefficients` and `factor` come with the fit.
    """

    name: str
    guess: float
    domain: Mapping[str, list[float]]
    over: Sequence[str] = ()
    coefficients: Sequence[float] = ()
    factor: Sequence[Sequence[float]] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(MODES[len(self.over)] for _ in self.over)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def bases(self) -> list[Waves]:
        bases = []
        for name, count in zip(self.over, self.shape, strict=True):
            low, high = self.domain[name]
            frequencies = torch.arange(count, dtype=torch.float64) * math.pi / (1 + 2 * MARGIN) / (high - low)
            bases.append(Waves(low - MARGIN * (high - low), frequencies, [COSINE]))
        return bases

    def as_input(self, level: float) -> Input:
        """A number's range is the narrowest about `level`: a solver only has to work near there."""
        coordinates = list(self.domain)
        if not self.over:
            span = Range(level, math.nextafter(level, math.inf))
            return Input(coordinates, {}, Symbol(self.name), {self.name: span})
        sensors = {
            name: np.linspace(self.domain[name][0], self.domain[name][1], 2 * count).tolist()
            for name, count in zip(self.over, self.shape, strict=True)
        }
        spread = torch.zeros(self.shape, dtype=torch.float64)
        return Input(coordinates, sensors, plain_series(len(coordinates)), bases=self.bases, spread=spread)

    def cases(self, item: Input, coefficients: Tensor) -> Functions:
        """The input `item` with these coefficients, (cases, size)."""
        like, count = coefficients.new_zeros(()), len(coefficients)
        if not self.over:
            return Functions(item, count, like, {Symbol(self.name): coefficients[:, 0]}, None)
        return Functions(item, count, like, {}, coefficients.reshape(count, *self.shape))

    def expression(self, coefficients: Sequence[float], axis: int = 0) -> Node:
        """Summed an axis at a time, which keeps the tree small and cheap on a grid."""
        if axis == len(self.over):
            return float(coefficients[0])
        basis, stride = self.bases[axis], len(coefficients) // self.shape[axis]
        position = call("-", Symbol(self.over[axis]), basis.origin)
        terms = []
        for mode, frequency in enumerate(basis.frequencies.tolist()):
            factor = self.expression(coefficients[mode * stride : (mode + 1) * stride], axis + 1)
            terms.append(call("*", factor, call("cos", call("*", frequency, position))))
        return total(terms)

    def values(self, points: Points) -> Tensor:
        return next(self._series([self.coefficients], points))

    def std(self, points: Points) -> Tensor:
        """The standard deviation of the fitted values."""
        columns = self._series(list(zip(*self.factor, strict=True)), points.to("cpu", torch.float64))
        return reduce(torch.hypot, columns).abs().to(points.coords[0])

    def _series(self, rows: Sequence[Sequence[float]], points: Points) -> Iterator[Tensor]:
        item, plain = self.as_input(self.guess), (0,) * len(self.domain)
        for row in torch.tensor(rows, dtype=torch.float64):
            yield self.cases(item, row[None]).at(points, plain)
