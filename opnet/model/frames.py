"""A stepper that is learned from records: its steps give frames, which are the outputs at even times."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opnet.fields import Orders, Points
from opnet.model.nodes import CubicAxis, Nodes, Stencil, can_look_at
from opnet.model.operator import Trunk
from opnet.model.stepper import BLOCK, SteppedOperator

#: Frames are joined by quintics, and so are the nodes of a grid.
SLOTS = 6
#: A trunk with more coefficients than this is asked about few cases at a time.
LARGE = 2**18
#: Listed points at so few times are answered at all of those, since a matrix product beats picking rows.
FEW_TIMES = 32


class FrameTrunk(Trunk):
    """Interpolates frames of `stride` numbers, `each` of them a window, from `start` on.

    This output's numbers begin at `first`. They are the coefficients of `modes`, (nodes, count), or without
    modes the values at the `count` nodes. `size` counts so many `windows`, but it takes any number.
    """

    modes: Tensor | None
    ends: Tensor

    def __init__(
        self,
        nodes: Nodes,
        modes: Tensor | None,
        first: int,
        count: int,
        stride: int,
        time: int,
        start: float,
        width: float,
        each: int = 1,
        windows: int = 1,
    ) -> None:
        super().__init__()
        self.nodes, self.columns, self.stride = nodes, slice(first, first + count), stride
        self.time, self.start, self.width, self.size = time, start, width, windows * each * stride
        self.fixed_basis = self.size <= LARGE
        self.axis = CubicAxis(torch.arange(min(SLOTS, windows * each), dtype=torch.float64), SLOTS)
        self.keep("modes", modes)
        self.keep("ends", torch.tensor([start, width / each], dtype=torch.float64))

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        frames = coefficients.unflatten(1, (-1, self.stride))[..., self.columns]
        times, found = points.coords[self.time], []
        space = [own for axis, own in enumerate(points.coords) if axis != self.time]
        few = None if points.grid or not space else _few_distinct(times)
        for order in orders:
            in_time = self._in_time(few[0] if few else times, frames.shape[1], order[self.time])
            in_space = order[: self.time] + order[self.time + 1 :]
            if points.grid:
                values = self._at_all_times(in_time.of_rows(frames, 1), Points(tuple(space), True), in_space)
                found.append(values.movedim(1, 1 + self.time))
            elif few:
                values = self._at_all_times(in_time.of_rows(frames, 1), Points(tuple(space), False), in_space)
                found.append(values.take_along_dim(few[1][None], dim=1)[:, 0])
            else:
                found.append(self._at_points(frames, in_time, space, in_space))
        return found

    def _in_time(self, times: Tensor, frames: int, order: int) -> Stencil:
        start, gap = self.ends
        place, slots = (times - start) / gap, self.axis.slots
        first = (place.detach().floor() - (slots - 1) // 2).clamp(0, frames - slots)
        near = self.axis(place - first, order)
        return Stencil(near.nodes + first.long()[..., None], near.weights / gap**order)

    def _at_all_times(self, frames: Tensor, space: Points, orders: Orders) -> Tensor:
        rows = frames.flatten(0, 1)
        if self.modes is None:
            values = self.nodes.interpolate(rows.T, space, orders).T
        else:
            values = rows @ self.nodes.interpolate(self.modes, space, orders).T
        return values.reshape(*frames.shape[:2], *space.shape)

    def _at_points(self, frames: Tensor, in_time: Stencil, space: list[Tensor], orders: Orders) -> Tensor:
        shared = in_time.nodes.shape[0] == 1
        if not space:
            nodes, weights = in_time.nodes[..., :1] * 0, torch.ones_like(in_time.weights[..., :1])
        else:
            nodes, weights = self.nodes.stencil(space, orders)
        if self.modes is None:
            both = in_time.nodes[..., None] * frames.shape[2] + nodes[..., None, :]
            joint = Stencil(
                both.flatten(-2), (in_time.weights[..., None] * weights[..., None, :]).flatten(-2)
            )
            return joint.of_rows(frames.flatten(1), 1) if shared else joint.of_cases(frames.flatten(1))
        basis = Stencil(nodes, weights).of_rows(self.modes)
        if not shared:
            cases = torch.arange(len(frames), device=frames.device)[:, None, None]
            rows = Stencil(in_time.nodes + frames.shape[1] * cases, in_time.weights)
            return (rows.of_rows(frames.flatten(0, 1)) * basis).sum(1).view(len(frames), -1)
        if torch.compiler.is_exporting():
            return (in_time.of_rows(frames, 1) * basis).sum(2)
        most = max(1, BLOCK // 8 // frames[:, 0].numel())
        pieces = zip(*(own.split(most) for own in (in_time.nodes[0], in_time.weights[0], basis)), strict=True)
        return torch.cat([(Stencil(*near).of_rows(frames, 1) * own).sum(2) for *near, own in pieces], dim=1)


def _few_distinct(times: Tensor) -> tuple[Tensor, Tensor] | None:
    """The distinct times of shared points and each point's among them, if they are few, as on a mesh."""
    if not can_look_at(times) or len(times) > 1:
        return None
    distinct, numbers = times.unique(return_inverse=True)
    return (distinct, numbers) if len(distinct) <= FEW_TIMES else None


class FrameOperator(SteppedOperator):
    @property
    def gap(self) -> float:
        """Between the recorded times."""
        return self.width

    def windows_until(self, time: float) -> int:
        """A window begins with its frame, and an interpolant reads a few frames ahead, up to the horizon."""
        needed, answered = (super(FrameOperator, self).windows_until(own) + 1 for own in (time, self.horizon))
        return max(needed, min(needed + SLOTS, answered))
