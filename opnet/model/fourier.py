"""The Fourier neural operator (Li et al., 2021), with filters that are smooth in the wavenumber.

Values are held as (*grid, cases, channels), and a transform is a real matrix for each axis. Every step is
then one matrix product with no copy, the grid may be uneven, and the network exports.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from opnet.model.part import Part

#: By the number of axes: the highest wavenumber kept along each.
MOST_MODES = {1: 64, 2: 16, 3: 8}
#: A filter is a sum of so many functions of the wavenumber's size, times functions of its direction.
RADIAL_FUNCTIONS = 8
#: A walled axis is continued by zeros for this share of its length, so that its ends are not neighbours.
PADDING = 0.25


class FourierNetwork(Part):
    """Maps (cases, inputs, *grid) to (cases, outputs, *grid), both of size one or so. It starts at zero.

    `axes` has the rising positions along each of one to three axes. An axis with a period holds no point
    twice, and the network commutes with shifts along it. One whose period is None ends in walls.
    """

    even: Tensor
    odd: Tensor
    turn: Tensor
    places: Tensor

    def __init__(
        self,
        axes: Sequence[Tensor],
        periods: Sequence[float | None],
        inputs: int,
        outputs: int,
        width: int = 16,
        depth: int = 4,
        modes: int | None = None,
    ) -> None:
        super().__init__()
        self.transform = Transform(axes, periods, modes or MOST_MODES[len(axes)])
        even, odd = _filter_basis(self.transform.numbers)
        spans = [2 * (x - x[0]) / (x[-1] - x[0]) - 1 for x in axes]
        places = torch.stack(torch.meshgrid(*spans, indexing="ij"), dim=-1).view(-1, 1, len(axes))
        self.keep("places", places[..., [period is None for period in periods]].float())
        self.keep("even", even.float())
        self.keep("odd", odd.float())
        self.keep("turn", torch.tensor([[-1.0], [1.0]]))
        self.lift = nn.Linear(inputs + self.places.shape[-1], width)
        self.layers = nn.ModuleList(Layer(even.shape[1] + odd.shape[1], width) for _ in range(depth))
        self.read = nn.Linear(width, outputs)
        for weights in self.read.parameters():
            nn.init.zeros_(weights)

    def forward(self, values: Tensor) -> Tensor:
        cases, _, *grid = values.shape
        hidden = values.flatten(2).permute(2, 0, 1)
        hidden = self.lift(torch.cat([hidden, self.places.expand(-1, cases, -1)], dim=2))
        for layer in self.layers:
            filtered = self.transform.inverse(self._filtered(self.transform(hidden), layer.filters))
            hidden = layer(hidden, filtered.view_as(hidden))
        return self.read(hidden).permute(1, 2, 0).unflatten(2, grid)

    def _filtered(self, spectrum: Tensor, filters: Tensor) -> Tensor:
        """Multiply (modes, 2, cases * channels) by each mode's complex matrix."""
        modes, width = len(self.even), filters.shape[-1]
        real, imaginary = filters.flatten(1).split([self.even.shape[1], self.odd.shape[1]])
        turned = spectrum.flip(1) * self.turn  # times i
        return torch.baddbmm(
            spectrum.view(modes, -1, width) @ (self.even @ real).view(modes, width, width),
            turned.view(modes, -1, width),
            (self.odd @ imaginary).view(modes, width, width),
        ).view(-1)  # torch.export cannot merge just some axes where the number of cases is free


class Layer(nn.Module):
    """A residual step through a gated unit (Shazeer, 2020), since most nonlinear terms are products."""

    def __init__(self, functions: int, width: int) -> None:
        super().__init__()
        self.filters = nn.Parameter(0.5 * torch.randn(functions, width, width) / width**0.5)
        self.local, self.gate, self.mix = (nn.Linear(width, width) for _ in range(3))

    def forward(self, hidden: Tensor, filtered: Tensor) -> Tensor:
        joined = filtered + self.local(hidden)
        return hidden + self.mix(functional.silu(joined) * self.gate(joined))


class Transform(nn.Module):
    """The discrete Fourier transform on a grid, up to the wavenumber `most`. `numbers` lists each axis's."""

    def __init__(self, axes: Sequence[Tensor], periods: Sequence[float | None], most: int) -> None:
        super().__init__()
        self.numbers: list[Tensor] = []
        for index, (positions, period) in enumerate(zip(axes, periods, strict=True)):
            phases, weights, count = _on_circle(positions.double(), period)
            highest = min(most, count // 2)
            # Real values need only the wavenumbers of one sign along the first axis.
            numbers = torch.arange(-highest if index else 0, highest + 1, dtype=torch.float64)
            cos, sin = (numbers[:, None] * phases).cos(), (numbers[:, None] * phases).sin()
            parts = [torch.stack([cos, -sin], dim=1), torch.stack([sin, cos], dim=1)][: 2 if index else 1]
            # The two highest waves may be the same on the grid, and then share an amplitude.
            shares = torch.where(2 * numbers.abs() == count, 0.5, 1.0)
            if not index:
                shares[1:] *= 2
            analysis = torch.cat([part * weights for part in parts], dim=2)
            synthesis = torch.cat(parts, dim=2) * shares[:, None, None]
            self.register_buffer(f"analysis{index}", analysis.flatten(0, 1).float(), persistent=False)
            self.register_buffer(f"synthesis{index}", synthesis.flatten(0, 1).T.float(), persistent=False)
            self.numbers.append(numbers)

    def forward(self, values: Tensor) -> Tensor:
        """(points, cases, channels) to (modes, 2, cases * channels): the real and imaginary parts."""
        modes = 1
        for index in range(len(self.numbers)):
            matrix = getattr(self, f"analysis{index}")
            values = _apply(matrix, values, modes)
            modes *= len(matrix) // 2
        return values.view(modes, 2, -1)

    def inverse(self, spectrum: Tensor) -> Tensor:
        modes = math.prod(map(len, self.numbers))
        for index in reversed(range(len(self.numbers))):
            matrix = getattr(self, f"synthesis{index}")
            modes //= matrix.shape[1] // 2
            spectrum = _apply(matrix, spectrum, modes)
        return spectrum


def _on_circle(positions: Tensor, period: float | None) -> tuple[Tensor, Tensor, int]:
    """Each position's phase, the share of the circle that it stands for, and how many would fill that."""
    gaps, count = positions.diff(), len(positions)
    if period is None:
        count = math.ceil((1 + PADDING) * count)
        period, before, after = count * float(gaps.mean()), gaps[:1], gaps[-1:]
    else:
        before = after = (period - gaps.sum()).view(1)
    shares = (torch.cat([before, gaps]) + torch.cat([gaps, after])) / (2 * period)
    return 2 * math.pi * (positions - positions[0]) / period, shares, count


def _apply(matrix: Tensor, values: Tensor, blocks: int) -> Tensor:
    """Multiply each of so many consecutive blocks of `values` by the matrix."""
    if blocks == 1:
        return matrix @ values.reshape(matrix.shape[1], -1)
    return torch.bmm(matrix.expand(blocks, -1, -1), values.reshape(blocks, matrix.shape[1], -1))


def _filter_basis(numbers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The functions that make up a filter's real part, which is even in the wavenumber, and its odd part.

    Each is (modes, functions): a bump in the logarithm of the wavenumber's size, times a product of up to
    two of its direction's components. Sums of these come close to gradients, Laplacians and their inverses.
    """
    vectors = torch.stack(torch.meshgrid(*numbers, indexing="ij"), dim=-1).view(-1, len(numbers))
    sizes = vectors.norm(dim=1, keepdim=True)
    directions = (vectors / sizes.clamp(min=1)).split(1, dim=1)
    place = (RADIAL_FUNCTIONS - 1) * sizes.log1p() / sizes.max().log1p()
    bumps = (-(place - torch.arange(RADIAL_FUNCTIONS)).square()).softmax(1)
    products = [a * b for a, b in itertools.combinations_with_replacement(directions, 2)]
    even = [bumps, *(bumps * product for product in products[1:])]
    return torch.cat(even, dim=1), torch.cat([bumps * direction for direction in directions], dim=1)
