"""The encoder and the branch of an operator whose coefficients are its outputs' values on a grid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opnet.fields import contract
from opnet.model.branches import as_learned
from opnet.model.part import Part
from opnet.model.trunks import Series

#: An answer is worked out for so many grid points of cases at a time, which stay in the processor's cache.
POINTS_AT_ONCE = 2**14


class GridSeries(Series):
    """A series with too many terms for its basis to be kept, or to be worked out at many points at once."""

    fixed_basis = False


class Carried(Part):
    """Carries (cases, *sensors) to (cases, channels, *grid), by a table (points, sensors) for each grid axis.

    `order` puts the axes that are channels first. Along an axis that the input lacks, it has one sensor.
    """

    def __init__(self, order: Sequence[int], tables: Sequence[Tensor]) -> None:
        super().__init__()
        self.order = [0, *order]
        self.grid, self.sensors = ([table.shape[side] for table in tables] for side in (0, 1))
        for axis, table in enumerate(tables):
            self.keep(f"table{axis}", table)

    def forward(self, values: Tensor) -> Tensor:
        channels = math.prod(values.shape[1:]) // math.prod(self.sensors)
        functions = values.permute(self.order).reshape(-1).view(-1, *self.sensors)
        return contract(functions, list(self.buffers()), grid=True).view(-1, channels, *self.grid)


class GridEncoder(Part):
    """All inputs on one grid, each channel less its `mean` and over its `spread`; then the `fixed` ones."""

    mean: Tensor
    spread: Tensor
    fixed: Tensor

    def __init__(
        self,
        carried: Mapping[str, Carried],
        logarithmic: Sequence[str],
        mean: Tensor,
        spread: Tensor,
        fixed: Tensor,
    ) -> None:
        super().__init__()
        self.names, self.carried = list(carried), torch.nn.ModuleList(carried.values())
        self.logarithmic, self.size = logarithmic, len(mean) + len(fixed)
        for name, tensor in {"mean": mean, "spread": spread, "fixed": fixed}.items():
            self.keep(name, tensor)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        marks = {name: torch.ones_like(inputs[name], dtype=torch.bool) for name in self.logarithmic}
        read = as_learned(inputs, (), marks)
        values = torch.cat([own(read[name]) for name, own in zip(self.names, self.carried, strict=True)], 1)
        fixed = self.fixed.expand(values.shape[0], *self.fixed.shape)
        return torch.cat([(values - self.mean) / self.spread, fixed], dim=1)


class GridBranch(Part):
    """Gives each output's coefficients in turn, from a network that has a channel for each off the grid.

    `shapes` has each output's coefficients by coordinate, and `axes` the coordinates that the grid spans.

    Each row of `views` reorders the grid's points by a mirror image or a rotation under which the cases look
    alike. In training, half of a batch is seen that way. The network's last input says so, so that it can
    tell them from real cases if the symmetry is only apparent (Jun et al., 2020).
    """

    views: Tensor

    def __init__(
        self, network: Part, shapes: Sequence[Sequence[int]], axes: Sequence[int], views: Tensor
    ) -> None:
        super().__init__()
        self.network, self.shapes, self.axes = network, shapes, axes
        self.keep("views", views)

    def forward(self, channels: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            found = self._as_it_is(channels)
        elif self.training and torch.is_grad_enabled():
            found = self._in_views(channels) if len(self.views) else self._as_it_is(channels)
        else:
            most = max(1, POINTS_AT_ONCE // self.views.shape[1]) if channels.is_cpu else len(channels)
            found = torch.cat([self._as_it_is(some) for some in channels.split(most)])
        off_grid = [[n for axis, n in enumerate(shape) if axis not in self.axes] for shape in self.shapes]
        coefficients = []
        for own, sizes in zip(found.split([math.prod(own) for own in off_grid], 1), off_grid, strict=True):
            spread_out = own.reshape(-1, *sizes, *found.shape[2:])
            last = list(range(-len(self.axes), 0))
            coefficients.append(spread_out.movedim(last, [1 + axis for axis in self.axes]).flatten(1))
        return torch.cat(coefficients, dim=1)

    def _as_it_is(self, channels: Tensor) -> Tensor:
        return self.network(torch.cat([channels, torch.zeros_like(channels[:, :1])], dim=1))

    def _in_views(self, channels: Tensor) -> Tensor:
        cases = torch.arange(len(channels), device=channels.device)
        viewed = (cases % 2).view(-1, 1, 1)
        as_it_is = torch.arange(self.views.shape[1], device=channels.device)
        order = torch.where(viewed > 0, self.views[cases // 2 % len(self.views), None], as_it_is)
        values = channels.flatten(2)
        values = torch.cat([values.take_along_dim(order, 2), viewed.to(values).expand_as(order)], dim=1)
        found = self.network(values.unflatten(2, channels.shape[2:]))
        restored = torch.empty_like(found.flatten(2)).scatter(
            2, order.expand(-1, found.shape[1], -1), found.flatten(2)
        )
        return restored.view_as(found)
