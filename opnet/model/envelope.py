"""Exact zeros on faces, for any trunk."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from opnet.fields import Orders, Points
from opnet.model.operator import Trunk
from opnet.model.waves import Features
from opnet.numerics import jets


class Envelope(Features):
    """`gain * s**a * (1 - s)**b`, with s the coordinate scaled to [0, 1] and (a, b) the `powers`."""

    size = 1

    def __init__(self, ends: Sequence[float], powers: Sequence[int], gain: float) -> None:
        super().__init__()
        self.ends, self.powers, self.gain = ends, powers, gain

    def forward(self, x: Tensor, order: int) -> Tensor:
        low, high = self.ends
        factors = []
        for distance, slope, power in zip((x - low, high - x), (1, -1), self.powers, strict=True):
            derivatives: dict[Orders, Tensor] = {}
            size = 1.0
            for k in range(order + 1):
                derivatives[k,] = size * (distance / (high - low)) ** max(power - k, 0)
                size *= slope * (power - k) / (high - low)
            factors.append(derivatives)
        return self.gain * jets.leibniz(factors[0], factors[1], (order,))


class Enveloped(Trunk):
    """A trunk times one envelope per axis."""

    def __init__(self, trunk: Trunk, envelopes: Sequence[Envelope]) -> None:
        super().__init__()
        self.trunk, self.envelopes = trunk, list(envelopes)
        self.size, self.fixed_basis = trunk.size, trunk.fixed_basis

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        index = jets.closure(orders)
        raw = dict(zip(index, self.trunk(coefficients, points, index), strict=True))
        envelope = {}
        for lower in index:
            factors = zip(self.envelopes, points.coords, lower, strict=True)
            along = (points.along(axis, part.at(x, k)) for axis, (part, x, k) in enumerate(factors))
            envelope[lower] = reduce(torch.mul, along)
        return [jets.leibniz(envelope, raw, wanted) for wanted in orders]
