"""Taylor-mode derivatives: carry every wanted derivative forward through a network, side by side.

A jet is a list of tensors, one for each derivative in an index set: the value first, and each derivative
after all those below it. A linear layer acts on the whole jet with one matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import cast

import torch
from torch import Tensor, nn

from opnet.fields import Orders


def below(orders: Orders) -> list[Orders]:
    return list(product(*(range(order + 1) for order in orders)))


def closure(wanted: Sequence[Orders]) -> list[Orders]:
    """The wanted derivatives with all that they are built from, in a jet's order."""
    return sorted({lower for orders in wanted for lower in below(orders)})


@cache
def _splits(orders: Orders) -> list[tuple[int, Orders, Orders]]:
    return [
        (
            math.prod(map(math.comb, orders, first)),
            first,
            tuple(n - k for n, k in zip(orders, first, strict=True)),
        )
        for first in below(orders)
    ]


def leibniz(f: Mapping[Orders, Tensor], g: Mapping[Orders, Tensor], orders: Orders) -> Tensor:
    """One derivative of the product of f and g, from theirs."""
    (_, first, second), *rest = _splits(orders)
    total = f[first] * g[second]
    for count, first, second in rest:
        total = torch.addcmul(total, f[first], g[second], value=count)
    return total


def tanh(jet: Sequence[Tensor], index: Sequence[Orders]) -> Tensor:
    """The stacked jet of h = tanh(v). It follows from dh = w dv with w = 1 - h**2, by Leibniz's rule."""
    v = dict(zip(index, jet, strict=True))
    h = {index[0]: torch.tanh(jet[0])}
    w: dict[Orders, Tensor] = {}
    for orders in index[1:]:
        axis = next(axis for axis, order in enumerate(orders) if order)
        rest = (*orders[:axis], orders[axis] - 1, *orders[axis + 1 :])
        dv = {}
        for lower in below(rest):
            dv[lower] = v[(*lower[:axis], lower[axis] + 1, *lower[axis + 1 :])]
            if lower not in w:
                w[lower] = -leibniz(h, h, lower) if any(lower) else 1 - h[lower] * h[lower]
        h[orders] = leibniz(w, dv, rest)
    return torch.stack(list(h.values()))


def linear(layer: nn.Module, jet: Tensor) -> list[Tensor]:
    """A linear layer's answer to a stacked jet. The bias moves only the value."""
    layer = cast(nn.Linear, layer)
    value, *derivatives = (jet @ layer.weight.T).unbind()
    return [value + layer.bias, *derivatives]


def through(layers: Iterable[nn.Module], jet: list[Tensor], index: Sequence[Orders]) -> list[Tensor]:
    """Apply tanh and then a layer, for each layer."""
    for layer in layers:
        jet = linear(layer, tanh(jet, index))
    return jet
