"""Interpolants through some of a factor's nodes, with which an operator's answers are compared."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.fields import Orders
from opnet.model.cells import patches_of
from opnet.model.nodes import Stencil, local_fit
from opnet.runs.coverage.factors import Factor

#: Where a target lies between two nodes. At the middle, some errors of derivatives cancel.
BETWEEN = 0.3
#: By dimension, the rings of cells around a node that hold about so many others: enough for one in four.
RINGS, AROUND = {2: 7, 3: 3}, 128


class Interpolants:
    """From a factor's nodes to `targets`, which lie beside the nodes numbered in `some`."""

    def __init__(self, factor: Factor, some: Tensor, spans: Tensor) -> None:
        self.axes, self.nodes, self.spans = factor.axes, factor.nodes, spans[factor.axes]
        self.around = None
        if factor.simplices is not None:
            # A node across a thin wall is near, but no neighbour.
            self.around = patches_of(factor.simplices, len(self.nodes), AROUND, RINGS[len(self.axes)], some)
            neighbours = patches_of(factor.simplices, len(self.nodes), 1, 1, some)[:, 1]
        elif len(self.axes) == 1:
            neighbours = torch.where(some + 1 < len(self.nodes), some + 1, some - 1)
        else:
            neighbours = self._local_fit(self.nodes, self.nodes[some], (0,) * len(self.axes)).nodes[:, -1]
        self.targets = self.nodes[some].lerp(self.nodes[neighbours], BETWEEN)

    def stencil(self, orders: Orders, stride: int, slots: int) -> Stencil:
        """From one in `stride` of the nodes. On a line through `slots` of them, or more for a high order."""
        count, own = len(self.nodes), tuple(orders[axis] for axis in self.axes)
        if len(own) == 1:
            kept = torch.cat([torch.arange(0, count - 1, stride), torch.tensor([count - 1])])
            # Two nodes say nothing of what lies between them.
            kept = kept[:1] if count == 2 and stride > 1 else kept
            slots += 2 if own[0] > 2 else 0
            stencil = polynomial(self.nodes[kept, 0], self.targets[:, 0], own[0], slots)
        else:
            kept = torch.randperm(count, generator=torch.Generator().manual_seed(0))[: 1 + count // stride]
            stencil = self._local_fit(self.nodes[kept], self.targets, own, self._among(kept))
        return Stencil(kept[stencil.nodes], stencil.weights)

    def _among(self, kept: Tensor) -> Tensor | None:
        """Those of the `kept` nodes that are around each target, the nearest through the cells first."""
        if self.around is None:
            return None
        numbers = torch.full([len(self.nodes)], -1).index_put((kept,), torch.arange(len(kept)))[self.around]
        numbers = numbers.gather(1, (numbers < 0).byte().argsort(dim=1, stable=True))
        return torch.where(numbers < 0, numbers[:, :1].clamp(min=0), numbers)[None]

    def _local_fit(
        self, nodes: Tensor, targets: Tensor, orders: Orders, near: Tensor | None = None
    ) -> Stencil:
        stencil = local_fit(nodes[None], targets[None], self.spans, orders, near=near)
        return Stencil(stencil.nodes[0], stencil.weights[0])


def polynomial(nodes: Tensor, targets: Tensor, order: int, slots: int) -> Stencil:
    """A derivative of the polynomial through the `slots` rising nodes around each target."""
    slots = min(slots, len(nodes))
    following = torch.searchsorted(nodes.contiguous(), targets.contiguous())
    near = (following - slots // 2).clamp(0, len(nodes) - slots)[:, None] + torch.arange(slots)
    offsets = nodes[near] - targets[:, None]
    reach = offsets.abs().amax(1, keepdim=True).clamp(min=torch.finfo(nodes.dtype).tiny)
    powers = (offsets / reach)[:, None] ** torch.arange(slots)[:, None]
    wanted = (torch.arange(slots) == order).to(powers).expand(len(targets), -1)
    weights = torch.linalg.solve_ex(powers, wanted[..., None]).result[..., 0]
    return Stencil(near, weights * math.factorial(order) / reach**order)
