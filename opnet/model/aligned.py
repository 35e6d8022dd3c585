"""An operator that commutes with shifts along a periodic axis.

Each input is moved until its first Fourier mode has zero phase, and the answer is moved back. A front
then always forms in about the same place, which a fixed basis can resolve.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opnet.fields import Fields, Points
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.model.waves import COSINE, SINE, Waves


class Phase(Part):
    """Fourier series of an input from its `count` even sensors, whose last repeats the first."""

    def __init__(self, ends: Sequence[float], count: int) -> None:
        super().__init__()
        low, high = ends
        self.step = 2 * math.pi / (high - low)
        self.waves = Waves(low, self.step * torch.arange(count // 2, dtype=torch.float64), [COSINE, SINE])
        table = self.waves(torch.linspace(low, high, count, dtype=torch.float64), 0)
        self.keep("synthesis", table.T.contiguous())
        self.keep("analysis", torch.linalg.pinv(table, rtol=1e-8).T)

    synthesis: Tensor
    analysis: Tensor

    def shift(self, values: Tensor) -> Tensor:
        """(cases, 1): where the first mode falls through zero."""
        cosines, sines = (values @ self.analysis).chunk(2, dim=1)
        # The tiny term gives a zero input a phase, and a gradient.
        return torch.atan2(cosines[:, 1:2], 1e-15 - sines[:, 1:2]) / self.step

    def series(self, values: Tensor, shift: Tensor) -> Tensor:
        """The coefficients of the function `x -> input(x + shift)`."""
        cosines, sines = (values @ self.analysis).chunk(2, dim=1)
        angles = shift * self.waves.frequencies[: cosines.shape[1]]
        cos, sin = torch.cos(angles), torch.sin(angles)
        return torch.cat([cosines * cos + sines * sin, sines * cos - cosines * sin], dim=1)


class Alignment(Part):
    """Moves the inputs in `phases` together, by the phase of the first."""

    def __init__(self, axis: int, phases: Mapping[str, Phase]) -> None:
        super().__init__()
        self.axis, self.phases, self.parts = axis, dict(phases), torch.nn.ModuleList(phases.values())

    def shift(self, inputs: Mapping[str, Tensor]) -> Tensor:
        name, phase = next(iter(self.phases.items()))
        return phase.shift(inputs[name])

    def series(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        shift = self.shift(inputs)
        return {name: phase.series(inputs[name], shift) for name, phase in self.phases.items()}

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        moved = {name: series @ self.phases[name].synthesis for name, series in self.series(inputs).items()}
        return {**inputs, **moved}


class Aligned(Operator):
    def __init__(
        self,
        encoder: Part,
        branch: Part,
        trunks: Mapping[str, Trunk],
        offsets: Mapping[str, float],
        scales: Mapping[str, float],
        alignment: Alignment,
    ) -> None:
        super().__init__(encoder, branch, trunks, offsets, scales)
        self.alignment = alignment
        for trunk in trunks.values():
            trunk.fixed_basis = False

    def unmoved(self, aligned_inputs: Mapping[str, Tensor]) -> Fields:
        """For inputs that are aligned already. All cases then share their points, which is far cheaper."""
        return self.fields(super().coefficients(aligned_inputs))

    def forward(self, inputs: Mapping[str, Tensor]) -> Fields:
        fields, shift = self.unmoved(self.alignment(inputs)), self.alignment.shift(inputs)

        def moved(points: Points) -> Points:
            coords = (x - shift if axis == self.alignment.axis else x for axis, x in enumerate(points.coords))
            return Points(tuple(coords), points.grid)

        return lambda points, wanted: fields(moved(points), wanted)
