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
        most = modes or MOST_MODES[len(axes)]
        self.waves = [AxisWaves(*pair, most) for pair in zip(axes, periods, strict=True)]
        self.transform = Transform(self.waves, axes)
        even, odd = _filter_basis(self.waves)
        self.keep("even", even.float())
        self.keep("odd", odd.float())
        self.keep("turn", torch.tensor([[0.0, -1.0], [1.0, 0.0]]))  # times i
        self.lift = nn.Linear(inputs + self.transform.places.shape[-1], width)
        self.layers = nn.ModuleList(Layer(even.shape[1] + odd.shape[1], width) for _ in range(depth))
        self.read = nn.Linear(width, outputs)
        for weights in self.read.parameters():
            nn.init.zeros_(weights)

    def forward(self, values: Tensor, axes: Sequence[Tensor] | None = None) -> Tensor:
        """`axes` is for values on another grid over the same box."""
        transform = self.transform if axes is None else Transform(self.waves, axes).to(values)
        cases, _, *grid = values.shape
        hidden = values.flatten(2).permute(2, 0, 1)
        hidden = self.lift(torch.cat([hidden, transform.places.expand(-1, cases, -1)], dim=2))
        for layer in self.layers:
            filtered = transform.inverse(self._filtered(transform(hidden), layer.filters))
            hidden = layer(hidden, filtered.view_as(hidden))
        return self.read(hidden).permute(1, 2, 0).unflatten(2, grid)

    def _filtered(self, spectrum: Tensor, filters: Tensor) -> Tensor:
        """Multiply (modes, 2, cases * channels) by each mode's complex matrix."""
        modes, width = len(self.even), filters.shape[-1]
        real, imaginary = filters.flatten(1).split([self.even.shape[1], self.odd.shape[1]])
        turned = _apply(self.turn, spectrum, modes)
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


class AxisWaves:
    """The waves along one axis, which its training grid fixes."""

    def __init__(self, positions: Tensor, period: float | None, most: int) -> None:
        self.low, self.length = float(positions[0]), float(positions[-1] - positions[0])
        self.walled = period is None
        count = len(positions)
        if period is None:
            count = math.ceil((1 + PADDING) * count)
            period = count * self.length / (len(positions) - 1)
        self.period, self.highest = period, min(most, count // 2)
        #: On the training grid the two highest waves may be one and the same, and then share its amplitude.
        self.last_share = 0.5 if 2 * self.highest == count else 1.0

    def numbers(self, signed: bool) -> Tensor:
        return torch.arange(-self.highest if signed else 0, self.highest + 1, dtype=torch.float64)

    def weights(self, positions: Tensor) -> Tensor:
        """The share of the period that each point stands for."""
        gaps = positions.diff()
        around = (self.period - gaps.sum()).view(1)
        first, last = (gaps[:1], gaps[-1:]) if self.walled else (around, around)
        return (torch.cat([first, gaps]) + torch.cat([gaps, last])) / (2 * self.period)


class Transform(nn.Module):
    """The discrete Fourier transform on one grid, for the wavenumbers that `waves` keep."""

    places: Tensor

    def __init__(self, waves: Sequence[AxisWaves], axes: Sequence[Tensor]) -> None:
        super().__init__()
        self.count = len(axes)
        axes = [positions.detach().cpu().double() for positions in axes]
        for index, (own, positions) in enumerate(zip(waves, axes, strict=True)):
            # Real values need only the wavenumbers of one sign along the first axis.
            numbers = own.numbers(signed=index > 0)
            phases = 2 * math.pi / own.period * numbers[:, None] * (positions - own.low)
            cos, sin = phases.cos(), phases.sin()
            parts = [torch.stack([cos, -sin], dim=1), torch.stack([sin, cos], dim=1)][: 2 if index else 1]
            shares = torch.where(numbers.abs() == own.highest, own.last_share, 1.0)
            if not index:
                shares = shares * torch.where(numbers > 0, 2, 1)
            analysis = torch.cat([part * own.weights(positions) for part in parts], dim=2)
            synthesis = torch.cat(parts, dim=2) * shares[:, None, None]
            self.register_buffer(f"analysis{index}", analysis.flatten(0, 1).float(), persistent=False)
            self.register_buffer(f"synthesis{index}", synthesis.flatten(0, 1).T.float(), persistent=False)
        self.modes = math.prod(len(own.numbers(signed=index > 0)) for index, own in enumerate(waves))
        spans = [2 * (x - own.low) / own.length - 1 for own, x in zip(waves, axes, strict=True)]
        places = torch.stack(torch.meshgrid(*spans, indexing="ij"), dim=-1).view(-1, 1, self.count)
        self.register_buffer("places", places[..., [own.walled for own in waves]].float(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """(points, cases, channels) to (modes, 2, cases * channels): the real and imaginary parts."""
        modes = 1
        for index in range(self.count):
            matrix = getattr(self, f"analysis{index}")
            values = _apply(matrix, values, modes)
            modes *= len(matrix) // 2
        return values.view(modes, 2, -1)

    def inverse(self, spectrum: Tensor) -> Tensor:
        modes = self.modes
        for index in reversed(range(self.count)):
            matrix = getattr(self, f"synthesis{index}")
            modes //= matrix.shape[1] // 2
            spectrum = _apply(matrix, spectrum, modes)
        return spectrum


def _apply(matrix: Tensor, values: Tensor, blocks: int) -> Tensor:
    """Multiply each of so many consecutive blocks of `values` by the matrix."""
    if blocks == 1:
        return matrix @ values.reshape(matrix.shape[1], -1)
    return torch.bmm(matrix.expand(blocks, -1, -1), values.reshape(blocks, matrix.shape[1], -1))


def _filter_basis(waves: Sequence[AxisWaves]) -> tuple[Tensor, Tensor]:
    """The functions that make up a filter's real part, which is even in the wavenumber, and its odd part.

    Each is (modes, functions): a bump in the logarithm of the wavenumber's size, times a product of up to
    two of its direction's components. Sums of these come close to gradients, Laplacians and their inverses.
    """
    numbers = [own.numbers(signed=index > 0) for index, own in enumerate(waves)]
    vectors = torch.stack(torch.meshgrid(*numbers, indexing="ij"), dim=-1).view(-1, len(waves))
    sizes = vectors.norm(dim=1, keepdim=True)
    directions = (vectors / sizes.clamp(min=1)).split(1, dim=1)
    place = (RADIAL_FUNCTIONS - 1) * sizes.log1p() / sizes.max().log1p()
    bumps = (-(place - torch.arange(RADIAL_FUNCTIONS)).square()).softmax(1)
    products = [a * b for a, b in itertools.combinations_with_replacement(directions, 2)]
    even = [bumps, *(bumps * product for product in products[1:])]
    return torch.cat(even, dim=1), torch.cat([bumps * direction for direction in directions], dim=1)
