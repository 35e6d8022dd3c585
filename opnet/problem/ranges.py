"""The range of a number that differs from case to case, and the corners of several such ranges."""

from __future__ import annotations

import math
from itertools import cycle, islice, product
from typing import NamedTuple

import torch
from torch import Tensor

#: Even draws from a range with this ratio of its ends put only 7% of the cases in its lowest half-decade.
LOGARITHMIC_RATIO = 10**1.5


class Range(NamedTuple):
    """With `log`, the number is drawn, learned and checked evenly in its logarithm."""

    low: float
    high: float
    log: bool = False

    def unit(self, values: Tensor) -> Tensor:
        """0 at the low end and 1 at the high one. On a logarithmic scale, zero and below give -inf."""
        if self.log:
            return (values / self.low).clamp(min=0).log() / math.log(self.high / self.low)
        return (values - self.low) / (self.high - self.low)

    def at(self, unit: Tensor) -> Tensor:
        """The inverse of `unit`."""
        low, high = unit.new_full((), self.low), unit.new_full((), self.high)
        inner = low * torch.exp(unit * math.log(self.high / self.low)) if self.log else low.lerp(high, unit)
        return torch.where(unit == 1, high, inner)

    def draw(self, count: int, generator: torch.Generator, like: Tensor) -> Tensor:
        if self.log:
            return self.at(like.new_empty(count).uniform_(generator=generator))
        return like.new_empty(count).uniform_(self.low, self.high, generator=generator)


def unit_corners(dimensions: int, most: int) -> Tensor:
    """The unit cube's corners and then the centres of its faces, as at most `most` rows.

    Where the corners are too many, they are a fractional factorial design (Box and Hunter, 1961). Each range
    is at both ends equally often, and any three of up to `most / 2` ranges take all of their corners.
    """
    if 2**dimensions <= most:
        corners = list(product((0.0, 1.0), repeat=dimensions))
    else:
        runs = range(2 ** max(1, int(math.log2(most))))
        odd = sorted((word for word in runs if word.bit_count() % 2), key=int.bit_count)
        words = list(islice(cycle(odd), dimensions))
        corners = [tuple(float((run & word).bit_count() % 2) for word in words) for run in runs]
    centres = [
        tuple(end if other == axis else 0.5 for other in range(dimensions))
        for axis in range(dimensions)
        for end in (0.0, 1.0)
    ]
    return torch.tensor(list(dict.fromkeys(corners + centres))[:most], dtype=torch.float64)
