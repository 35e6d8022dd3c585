"""Fixed functions of one coordinate, with their derivatives: the interface, sines, and splines."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opnet.model.part import Part
from opnet.numerics.splines import CardinalSplines

SINE, COSINE = 0.0, math.pi / 2
#: Equations may ask for an input's fourth derivative, which is then still continuous.
SPLINE_DEGREE = 5


class Features(Part):
    """`size` functions of one coordinate, in physical units."""

    size: int
    #: Every function repeats with the domain, so whatever is built on them does too.
    periodic = False

    def __init__(self) -> None:
        super().__init__()
        self.remembered = WeakIdKeyDictionary()

    def forward(self, x: Tensor, order: int) -> Tensor:
        """The derivatives of this order, (*x.shape, size), in the dtype of `x`."""
        raise NotImplementedError

    def at(self, x: Tensor, order: int) -> Tensor:
        """The same, worked out once for as long as `x` lives: training asks at the same points often."""
        # A table with a gradient would keep `x` alive, and its graph serves only one backward pass.
        if torch.compiler.is_compiling() or x.requires_grad:
            return self(x, order)
        tables = self.remembered.get(x)
        if tables is None:
            tables = self.remembered[x] = {}
        if order not in tables:
            tables[order] = self(x, order)
        return tables[order]


class Waves(Features):
    """`sin(frequency * (x - origin) + phase)` for every pair, and `slope * (x - origin) + shift` if given."""

    def __init__(
        self,
        origin: float,
        frequencies: Tensor,
        phases: Sequence[float],
        line: Sequence[float] | None = None,
        periodic: bool = False,
    ) -> None:
        super().__init__()
        self.origin, self.line, self.periodic = origin, line, periodic
        self.keep("frequencies", frequencies.repeat(len(phases)))
        self.keep("phases", frequencies.new_tensor(phases).repeat_interleave(len(frequencies)))
        self.size = len(self.phases) + (line is not None)

    frequencies: Tensor
    phases: Tensor

    def forward(self, x: Tensor, order: int) -> Tensor:
        x = x[..., None] - self.origin
        frequencies, phases = self.frequencies.to(x), self.phases.to(x) + order * COSINE
        waves = torch.sin(x * frequencies + phases) * frequencies**order
        if self.line is None:
            return waves
        slope, shift = self.line
        line = torch.full_like(x, slope * (order == 1)) if order else slope * x + shift
        return torch.cat([line, waves], dim=-1)


class Spline(Features):
    """For each position, the spline that is one there and zero at the others."""

    def __init__(self, positions: Sequence[float], degree: int = SPLINE_DEGREE) -> None:
        super().__init__()
        self.size = len(positions)
        for name, tensor in CardinalSplines.through(positions, degree)._asdict().items():
            self.keep(name, tensor)

    def forward(self, x: Tensor, order: int) -> Tensor:
        splines = CardinalSplines(*map(self.get_buffer, CardinalSplines._fields))
        return splines.table(x.flatten(), order).view(*x.shape, self.size)


class Ring(Features):
    """For each of `count` even places on a ring, the wave sum that is one there and zero at the others."""

    periodic = True
    amplitudes: Tensor

    def __init__(self, origin: float, period: float, count: int) -> None:
        super().__init__()
        numbers = torch.arange(count // 2 + 1, dtype=torch.float64)
        self.size, self.waves = count, Waves(origin, 2 * math.pi / period * numbers, [COSINE, SINE])
        at_places = self.waves(origin + period / count * torch.arange(count, dtype=torch.float64), 0)
        shares = torch.where((numbers == 0) | (2 * numbers == count), 1, 2).repeat(2)
        self.keep("amplitudes", shares[:, None] * at_places.T / count)

    def forward(self, x: Tensor, order: int) -> Tensor:
        return self.waves(x, order) @ self.amplitudes.to(x)
