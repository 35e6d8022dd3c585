"""Taylor-mode derivatives: carry every wanted derivative forward through a network, side by side.

A jet is a stack of tensors, one for each derivative in an index set: the value first, and each derivative
after all those below it. A linear layer acts on the whole jet with one matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from opnet.fields import Orders

#: `a * (1 - b**2)` in one pass.
_times_slope = torch.ops.aten.tanh_backward.default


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


def _sum_of_products(
    terms: Sequence[tuple[int, Orders, Orders]], f: Mapping[Orders, Tensor], g: Mapping[Orders, Tensor]
) -> Tensor:
    (_, first, second), *rest = terms
    total = f[first] * g[second]
    for count, first, second in rest:
        total = torch.addcmul(total, f[first], g[second], value=count)
    return total


def leibniz(f: Mapping[Orders, Tensor], g: Mapping[Orders, Tensor], orders: Orders) -> Tensor:
    """One derivative of the product of f and g, from theirs."""
    return _sum_of_products(_splits(orders), f, g)


@cache
def _chain_rule(orders: Orders) -> list[tuple[int, Orders, Orders]]:
    """Where dF = f dg, this derivative of F is a sum of `count * f[first] * g[second]`."""
    axis = next(axis for axis, order in enumerate(orders) if order)

    def moved(orders: Orders, by: int) -> Orders:
        return (*orders[:axis], orders[axis] + by, *orders[axis + 1 :])

    return [(count, first, moved(second, 1)) for count, first, second in _splits(moved(orders, -1))]


def _half_square(h: Mapping[Orders, Tensor], orders: Orders) -> Tensor:
    """A derivative of h**2 / 2."""
    return _sum_of_products(_chain_rule(orders), h, h)


class _Tanh(torch.autograd.Function):
    """The jet of h = tanh(v), from dh = w dv with w = 1 - h**2. Its own adjoint saves autograd's copies."""

    @staticmethod
    def forward(jet: Tensor, shift: Tensor, index: Sequence[Orders]) -> Tensor:
        value = torch.tanh(jet[0] + shift)
        answer = _times_slope(jet, value)  # each derivative's first term
        answer[0] = value
        h, v = dict(zip(index, answer, strict=True)), dict(zip(index, jet, strict=True))
        half_square = cache(partial(_half_square, h))
        for orders in index[1:]:
            for count, first, second in _chain_rule(orders)[1:]:
                h[orders].addcmul_(half_square(first), v[second], value=-2 * count)
        return answer

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], answer: Tensor) -> None:
        context.index = inputs[2]
        context.save_for_backward(answer)

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor, Tensor, None]:
        """A change of v changes h by w times it, so this is Leibniz's rule, transposed."""
        index, (answer,) = context.index, context.saved_tensors
        half_square = cache(partial(_half_square, dict(zip(index, answer, strict=True))))
        pulled = _times_slope(pull, answer[0])
        for place, orders in enumerate(index):
            for count, first, second in _splits(orders)[1:]:
                pulled[index.index(second)].addcmul_(half_square(first), pull[place], value=-2 * count)
        return pulled, pulled[0], None


def tanh(jet: Tensor, shift: Tensor, index: Sequence[Orders]) -> Tensor:
    """The jet of tanh(v + shift), for a shift that does not depend on the point."""
    return _Tanh.apply(jet, shift, index) if len(index) > 1 else torch.tanh(jet + shift)


def through(layers: Iterable[nn.Linear], jet: Tensor, index: Sequence[Orders]) -> Tensor:
    """Apply each linear layer, and tanh after it."""
    for layer in layers:
        jet = tanh(jet @ layer.weight.T, layer.bias, index)
    return jet
