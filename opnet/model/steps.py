"""The parts of a step that is learned from records. All take and give flat rows, (cases, numbers)."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from opnet.model.part import Part


class Step(Part):
    """`advance` maps a state and a window's features to the next state, and `read` a state to its frames.

    A state is `join` of so many consecutive frames, side by side: a delay embedding (Takens, 1981).
    """

    def __init__(self, advance: Part, read: Part, join: Part, size: int, delays: int = 1) -> None:
        super().__init__()
        self.advance, self.read, self.join, self.size, self.delays = advance, read, join, size, delays

    def forward(self, known: Tensor) -> Tensor:
        return torch.cat([self.advance(known), self.read(known)], dim=1)


class Leading(Part):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, known: Tensor) -> Tensor:
        return known[:, : self.size]


class Increment(Part):
    """Adds `change * network(known / spread)` to the state, with which `known` begins."""

    spread: Tensor
    change: Tensor

    def __init__(self, network: Part, spread: Tensor, change: Tensor) -> None:
        super().__init__()
        self.network = network
        self.keep("spread", spread)
        self.keep("change", change)

    def forward(self, known: Tensor) -> Tensor:
        return known[:, : len(self.change)] + self.change * self.network(known / self.spread)


class OnGrid(Part):
    """Lets a network of (cases, channels, *grid) take and give flat rows. It also sees the `fixed` channels.

    It reads the nodes in `taken`, and `given` has its node for each of the rows': a ring may repeat a node.
    """

    fixed: Tensor
    taken: Tensor
    given: Tensor

    def __init__(self, network: Part, grid: list[int], fixed: Tensor, taken: Tensor, given: Tensor) -> None:
        super().__init__()
        self.network, self.grid, self.repeats = network, grid, len(given) > len(taken)
        for name, own in {"fixed": fixed, "taken": taken, "given": given}.items():
            self.keep(name, own)

    def forward(self, rows: Tensor) -> Tensor:
        channels = rows.unflatten(1, (-1, len(self.given)))
        channels = torch.cat([channels, self.fixed.expand(rows.shape[0], -1, -1)], dim=1)
        channels = channels[..., self.taken] if self.repeats else channels
        found = self.network(channels.unflatten(2, self.grid)).flatten(2)
        return (found[..., self.given] if self.repeats else found).flatten(1)


class Channels(Part):
    """Inputs as fields on the nodes, side by side: (cases, channels * nodes).

    An input in `orders` lies on the nodes, and `orders[name]` picks its channels from its flattened values.
    It is standardised by its mean and spread in `scalings`. Each feature of `others` is a constant field.
    """

    def __init__(
        self,
        orders: Mapping[str, Tensor],
        scalings: Mapping[str, list[float]],
        others: Part | None,
        nodes: int,
    ) -> None:
        super().__init__()
        self.scalings, self.nodes = [(name, scalings[name]) for name in orders], nodes
        self.others = others
        self.names = [*orders, *(others.names if others else [])]  # type: ignore[misc]
        for number, order in enumerate(orders.values()):
            self.keep(f"order{number}", order)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        fields = [
            (inputs[name][..., None].flatten(1)[:, getattr(self, f"order{number}")] - mean) / spread
            for number, (name, (mean, spread)) in enumerate(self.scalings)
        ]
        if self.others:
            fields.append(self.others(inputs)[..., None].expand(-1, -1, self.nodes).flatten(1))
        return torch.cat(fields, dim=1)


class Then(Part):
    def __init__(self, first: Part, second: Part) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, values: Tensor) -> Tensor:
        return self.second(self.first(values))
