"""The Fourier neural operator (Li et al., 2021), with filters that are smooth in the wavenumber.

Values are held as (*grid, cases, channels), and a transform is a real matrix for each axis. Every step is
then one matrix product with no copy, the grid may be uneven, and the network exports.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from opnet.model.part import Part

#: By the number of axes: the most whole waves along each.
MOST_MODES = {1: 64, 2: 16, 3: 8}


class FourierNetwork(Part):
    """Maps (cases, inputs, *grid) to (cases, outputs, *grid), both of size one or so. It starts at zero.

    `axes` has the rising positions along each of one to three axes. An axis with a period holds no point
    twice, and the network commutes with shifts along it. One whose period is None ends in walls. A filter
    has a weight for each of so many `bands` of the wavenumber's size.
    """

    real: Tensor
    imaginary: Tensor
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
        bands: int = 8,
    ) -> None:
        super().__init__()
        walled = [period is None for period in periods]
        self.transform = Transform(axes, periods, modes or MOST_MODES[len(axes)], width)
        real, imaginary = _filter_basis(self.transform.numbers, walled, bands)
        spans = [2 * (x - x[0]) / (x[-1] - x[0]) - 1 for x in axes]
        places = torch.stack(torch.meshgrid(*spans, indexing="ij"), dim=-1).view(-1, 1, len(axes))
        self.keep("places", places[..., walled].float())
        self.keep("real", real.float())
        self.keep("imaginary", imaginary.float())
        self.keep("turn", torch.tensor([[-1.0], [1.0]]))
        self.lift = nn.Linear(inputs + sum(walled), width)
        layers = nn.ModuleList(Layer(real.shape[1] + imaginary.shape[1], width) for _ in range(depth))
        self.layers = cast(Sequence[Layer], layers)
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
        """Multiply the channels by each mode's matrix, which is complex if any axis is periodic."""
        modes, width = len(self.real), filters.shape[-1]
        real, imaginary = filters.flatten(1).split([self.real.shape[1], self.imaginary.shape[1]])
        found = spectrum.view(modes, -1, width) @ (self.real @ real).view(modes, width, width)
        if len(imaginary):
            times_i = (spectrum.view(modes, 2, -1).flip(1) * self.turn).view(modes, -1, width)
            found = torch.baddbmm(found, times_i, (self.imaginary @ imaginary).view(modes, width, width))
        return found.view(-1)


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
    """From (points, cases, channels) to (modes, parts, cases, channels), flat; `numbers` lists the modes.

    There is a real and an imaginary part if any axis is periodic. Tensors stay flat between the steps,
    because torch.export cannot merge just some of their axes where the number of cases is free.
    """

    def __init__(
        self, axes: Sequence[Tensor], periods: Sequence[float | None], most: int, channels: int
    ) -> None:
        super().__init__()
        steps = []
        self.numbers: list[Tensor] = []
        parts, walls = 1, 0
        for positions, period in zip(axes, periods, strict=True):
            blocks, odd = math.prod(map(len, self.numbers)), None
            if period is None:
                numbers, analysis, synthesis = _between_walls(positions.double(), most, parts)
                # The channels take every combination of even and odd at the walls in turn.
                odd, walls = torch.arange(channels) // 2**walls % 2, walls + 1
            else:
                (numbers, analysis, synthesis), parts = _on_ring(positions.double(), period, most, parts), 2
            steps.append(AlongAxis(analysis.float(), synthesis.float(), blocks, odd))
            self.numbers.append(numbers)
        self.steps = cast(Sequence[AlongAxis], nn.ModuleList(steps))

    def forward(self, values: Tensor) -> Tensor:
        for step in self.steps:
            values = step(values.view(-1))
        return values

    def inverse(self, spectrum: Tensor) -> Tensor:
        for step in reversed(self.steps):
            spectrum = step.inverse(spectrum)
        return spectrum


class AlongAxis(nn.Module):
    """One axis's transform, for each of the `blocks` modes of the axes before it.

    Between walls the matrices have a cosine and a sine for each mode, of which `odd` picks a channel's.
    """

    analysis: Tensor
    synthesis: Tensor
    picks: Tensor | None

    def __init__(self, analysis: Tensor, synthesis: Tensor, blocks: int, odd: Tensor | None) -> None:
        super().__init__()
        self.blocks, self.rows = blocks, blocks * len(analysis) // 2
        picks = None if odd is None else torch.stack([1 - odd, odd])[:, None].float()
        for name, tensor in {"analysis": analysis, "synthesis": synthesis.T, "picks": picks}.items():
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        found = self._times(self.analysis, values)
        if self.picks is None:
            return found
        return (found.view(self.rows, 2, -1, self.picks.shape[2]) * self.picks).sum(1).view(-1)

    def inverse(self, spectrum: Tensor) -> Tensor:
        if self.picks is not None:
            spectrum = (spectrum.view(self.rows, 1, -1, self.picks.shape[2]) * self.picks).view(-1)
        return self._times(self.synthesis, spectrum)

    def _times(self, matrix: Tensor, values: Tensor) -> Tensor:
        if self.blocks == 1:
            return (matrix @ values.view(matrix.shape[1], -1)).view(-1)
        values = values.view(self.blocks, matrix.shape[1], -1)
        return torch.bmm(matrix.expand(self.blocks, -1, -1), values).view(-1)


def _on_ring(positions: Tensor, period: float, most: int, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The wavenumbers, and the Fourier transform and its inverse's transpose: (modes * 2, parts * points)."""
    highest, gaps = min(most, len(positions) // 2), positions.diff(append=positions[:1] + period)
    # Real values need only the wavenumbers of one sign.
    numbers = torch.arange(0 if parts == 1 else -highest, highest + 1, dtype=torch.float64)
    phases = 2 * math.pi / period * numbers[:, None] * (positions - positions[0])
    cos, sin = phases.cos(), phases.sin()
    waves = torch.cat([torch.stack([cos, -sin], dim=1), torch.stack([sin, cos], dim=1)][:parts], dim=2)
    # The two highest waves may be the same on the grid, and then share an amplitude.
    shares = torch.where(2 * numbers.abs() == len(positions), 0.5, 1.0)
    if parts == 1:
        shares[1:] *= 2
    weights = ((gaps + gaps.roll(1)) / (2 * period)).repeat(parts)
    return numbers, (waves * weights).flatten(0, 1), (waves * shares[:, None, None]).flatten(0, 1)


def _between_walls(positions: Tensor, most: int, parts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same for cosines and sines of half waves, which mirror a field evenly and oddly in the walls."""
    numbers = torch.arange(min(2 * most + 1, len(positions)), dtype=torch.float64)
    unit = (positions - positions[0]) / (positions[-1] - positions[0])
    phases, gaps = math.pi * numbers[:, None] * unit, functional.pad(unit.diff(), (1, 1))
    waves = torch.einsum(
        "kwn,pq->kpwqn", torch.stack([phases.cos(), phases.sin()], 1), torch.eye(parts).double()
    )
    shares = torch.where((numbers == 0) | (numbers == len(positions) - 1), 1, 2).view(-1, 1, 1, 1, 1)
    analysis, synthesis = waves * (gaps[:-1] + gaps[1:]) / 2, waves * shares
    return numbers, analysis.flatten(0, 2).flatten(1), synthesis.flatten(0, 2).flatten(1)


def _filter_basis(numbers: Sequence[Tensor], walled: Sequence[bool], bands: int) -> tuple[Tensor, Tensor]:
    """The functions that make up a filter's real part, and its imaginary part: each (modes, functions).

    Each is a bump in the logarithm of the wavenumber's size, times a product of up to two of its direction's
    components. Sums of these come close to gradients, Laplacians and their inverses.
    """
    vectors = torch.stack(torch.meshgrid(*numbers, indexing="ij"), dim=-1).view(-1, len(numbers))
    sizes = vectors.norm(dim=1, keepdim=True)
    directions, axes = vectors / sizes.clamp(min=1), range(len(numbers))
    place = (bands - 1) * sizes.log1p() / sizes.max().log1p()
    bumps = (-(place - torch.arange(bands)).square()).softmax(1)
    # The squares of the components sum to one, so the first adds nothing.
    products = [(), *((axis,) for axis in axes), *list(itertools.combinations_with_replacement(axes, 2))[1:]]
    if list(walled) == [True]:
        products = [()]
    parts: tuple[list[Tensor], list[Tensor]] = ([], [bumps[:, :0]])
    for product in products:
        is_imaginary = sum(not walled[axis] for axis in product) % 2
        parts[is_imaginary].append(bumps * directions[:, list(product)].prod(1, keepdim=True))
    return torch.cat(parts[0], dim=1), torch.cat(parts[1], dim=1)
