"""Fixed functions of one coordinate, with their derivatives: the interface, sines, and splines."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from opnet.model.part import Part

SINE, COSINE = 0.0, math.pi / 2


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

    def __init__(self, positions: Sequence[float]) -> None:
        super().__init__()
        from scipy.interpolate import BSpline, make_interp_spline  # slow to import, and few runs need it

        self.size, self.degree = len(positions), min(5, len(positions) - 1)
        spline = make_interp_spline(positions, np.eye(self.size), k=self.degree)
        edges, each = np.unique(spline.t), np.arange(self.degree + 1)
        # Only `degree + 1` neighbouring B-splines reach a piece, so a sum over every so many isolates one.
        combs = BSpline(spline.t, np.arange(self.size)[:, None] % len(each) == each, self.degree)
        widths, first = np.diff(edges), np.arange(len(edges) - 1)[:, None]
        taylor = [combs(edges[:-1], nu=n) * widths[:, None] ** n for n in each]
        self.keep("edges", torch.from_numpy(edges))
        self.keep("taylor", torch.from_numpy(np.stack(taylor)))
        self.keep("reaching", torch.from_numpy(first + (each - first) % len(each)))
        self.keep("weights", torch.from_numpy(spline.c))

    edges: Tensor
    taylor: Tensor
    reaching: Tensor
    weights: Tensor

    def forward(self, x: Tensor, order: int) -> Tensor:
        edges, flat = self.edges.to(x), x.flatten()
        piece = torch.bucketize(flat, edges[1:-1], right=True)
        width = edges.diff()[piece, None]
        local, taylor = (flat[:, None] - edges[piece, None]) / width, self.taylor.to(x)[:, piece]
        values = torch.zeros_like(taylor[0])
        for power in range(self.degree, order - 1, -1):
            values = values * local / (power - order + 1) + taylor[power]
        summed = torch.nn.functional.embedding_bag(
            self.reaching[piece], self.weights.to(x), per_sample_weights=values / width**order, mode="sum"
        )
        return summed.view(*x.shape, self.size)
