"""An operator that takes one window of time after another: a learned flow map (Qin, Wu and Xiu, 2019)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opnet.fields import Field, Fields, Orders, Points
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.model.pod import PodTrunk

#: A grid is summed a few times at a time, so that no product holds more values than this.
BLOCK = 2**21
#: Asked past its horizon, an operator takes at most this many windows.
MOST_WINDOWS = 2**14


class Rollout(Part):
    """Repeats `step`, which maps a state and a window's features to the next state and the window's modes.

    A state farther than `reach` from the mean is unlike any that the step learned from, as when a rollout
    blows up. From there on the answer is NaN.
    """

    def __init__(self, step: Part, reach: float) -> None:
        super().__init__()
        self.step, self.reach = step, reach

    def arguments_of_step(self, state: Tensor, features: Tensor) -> Tensor:
        return torch.cat([state, features], dim=1)

    def forward(self, state: Tensor, features: Tensor) -> Tensor:
        """(cases, state) and (windows, cases, features) to (cases, windows * modes)."""
        size = state.shape[1]

        def advance(now: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
            found = self.step(self.arguments_of_step(now, own))
            return found[:, :size].clone(memory_format=torch.contiguous_format), found

        if torch.compiler.is_exporting():
            from torch._higher_order_ops import scan  # one loop in the file, and not a copy for each window

            found = scan(advance, state, features)[1]
        else:
            steps = []
            for own in features:
                state, step = advance(state, own)
                steps.append(step)
            found = torch.stack(steps)
        strayed = ~(found[..., :size].square().sum(2, keepdim=True) <= self.reach**2)
        modes = torch.where(strayed.long().cumsum(0) > 0, math.nan, found[..., size:])
        return modes.transpose(0, 1).flatten(1)


class Continuation(Rollout):
    """For one run without inputs: each recorded state replaces the rollout's, so a forecast starts last.

    The first windows' modes are the `opening`, (windows, modes), which the step did not learn from. `states`
    has a row for each later window of the record, with NaN where a time is missing.
    """

    opening: Tensor
    states: Tensor

    def __init__(self, step: Part, reach: float, opening: Tensor, states: Tensor) -> None:
        super().__init__(step, reach)
        self.keep("opening", opening)
        self.keep("states", states)

    def arguments_of_step(self, state: Tensor, features: Tensor) -> Tensor:
        return state.where(features.isnan(), features)

    def forward(self, state: Tensor, features: Tensor) -> Tensor:
        windows = max(1, len(features) - len(self.opening))
        states = pad(self.states, (0, 0, 0, windows), value=math.nan)[:windows, None]
        return torch.cat([self.opening.view(1, -1), super().forward(state, states)], dim=1)


class WindowTrunk(Trunk):
    """The basis `window`, which spans 0 to `width` on axis `time`, repeated from `start` on.

    `size` counts so many `windows`, but it takes the coefficients of as many as a rollout gives.
    """

    ends: Tensor

    def __init__(self, window: PodTrunk, time: int, start: float, width: float, windows: int) -> None:
        super().__init__()
        self.window, self.time, self.start, self.width = window, time, start, width
        self.size = windows * window.size
        self.keep("ends", torch.tensor([start, width], dtype=torch.float64))

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        modes = coefficients.unflatten(1, (-1, self.window.size))
        coords = list(points.coords) if points.grid else [own.reshape(1, -1) for own in points.coords]
        start, width = self.ends
        elapsed = coords[self.time] - start
        number = ((elapsed / width).ceil() - 1).clamp(0, modes.shape[1] - 1).detach()
        coords[self.time] = elapsed - number * width
        local, number = Points(tuple(coords), points.grid), number.long()
        bases = [self.window.nodes.interpolate(self.window.modes, local, order) for order in orders]
        if points.grid:
            return [self._on_grid(modes, number, basis.view(*points.shape, -1)) for basis in bases]
        if points.shared:
            return [(modes.index_select(1, number[0]) * basis).sum(2) for basis in bases]
        own = modes.take_along_dim(number.view(len(modes), -1, 1), dim=1)
        return [(own * basis.view_as(own)).sum(2) for basis in bases]

    def _on_grid(self, modes: Tensor, number: Tensor, basis: Tensor) -> Tensor:
        basis, most = basis.movedim(self.time, 0), max(1, BLOCK // modes[:, 0].numel())
        blocks = [
            torch.einsum("ctm,t...m->ct...", modes[:, numbers], part)
            for numbers, part in zip(number.split(most), basis.split(most), strict=True)
        ]
        return torch.cat(blocks, dim=1).movedim(1, 1 + self.time)


class SteppedOperator(Operator):
    """`encoder` gives the first state and each window's features. `horizon` is the last time to answer."""

    def __init__(
        self,
        encoder: Part,
        branch: Rollout,
        trunks: Mapping[str, Any],
        offsets: Mapping[str, float],
        scales: Mapping[str, float],
        horizon: float,
    ) -> None:
        super().__init__(encoder, branch, trunks, offsets, scales)
        self.horizon = horizon
        first = next(iter(trunks.values()))
        self.time, self.start, self.width = first.time, first.start, first.width
        self.windows = self.windows_until(horizon)

    def windows_until(self, time: float) -> int:
        return min(math.ceil(round((time - self.start) / self.width, 6)), MOST_WINDOWS)

    def coefficients(self, inputs: Mapping[str, Tensor], windows: int | None = None) -> dict[str, Tensor]:
        return dict.fromkeys(self.trunk_of, self.branch(*self.encoder(inputs, windows or self.windows)))

    def forward(self, inputs: Mapping[str, Tensor]) -> Fields:
        """The rollout goes only as far as the latest time that is asked for."""
        if torch.compiler.is_exporting():
            return super().forward(inputs)
        rolled = cache(lambda windows: self.fields(self.coefficients(inputs, windows)))
        taken = 1

        def fields(points: Points, wanted: Sequence[Field]) -> Mapping[Field, Tensor]:
            nonlocal taken
            times = points.coords[self.time].detach()
            needed = self.windows_until(float(times.max()) if times.numel() else self.start)
            if needed > taken:
                # A long question comes in pieces, and doubling keeps their rollouts from adding up.
                taken = max(needed, min(2 * taken, self.windows))
            return rolled(taken)(points, wanted)

        return fields
