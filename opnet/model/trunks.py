"""The trunks. Each differentiates its own functions of the points, never the (case, point) pairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from opnet.fields import Orders, Points, contract
from opnet.model.branches import layers
from opnet.model.operator import Trunk
from opnet.model.part import Part
from opnet.model.waves import Features
from opnet.numerics import jets


def tables(features: Sequence[Features], points: Points, orders: Orders) -> list[Tensor]:
    return [axis.at(x, order) for axis, x, order in zip(features, points.coords, orders, strict=True)]


class Series(Trunk):
    """The coefficients are those of every product of the axes' features. It has nothing to learn."""

    def __init__(self, features: Sequence[Features]) -> None:
        super().__init__()
        self.axes, self.features = nn.ModuleList(features), list(features)
        self.shape = [axis.size for axis in features]
        self.size = reduce(int.__mul__, self.shape)

    def expand(self, coefficients: Tensor) -> Tensor:
        return coefficients.unflatten(1, self.shape)

    def bind(self, coefficients: Tensor) -> Callable[[Points, Sequence[Orders]], list[Tensor]]:
        core = self.expand(coefficients)
        return lambda points, wanted: [
            contract(core, tables(self.features, points, o), points.grid) for o in wanted
        ]

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        return self.bind(coefficients)(points, orders)


class Spectral(Series):
    """Each of the p basis functions is a learned sum of products of the axes' features."""

    linear_in_weights = True

    def __init__(self, features: Sequence[Features], p: int) -> None:
        super().__init__(features)
        self.weight = nn.Parameter(torch.randn(p, *self.shape) * 0.01 / (p * self.size) ** 0.5)
        self.size = p

    def expand(self, coefficients: Tensor) -> Tensor:
        return super().expand(coefficients @ self.weight.flatten(1))


def _feature_jet(features: Sequence[Features], coords: Sequence[Tensor], index: Sequence[Orders]) -> Tensor:
    """The stacked jet of all axes' features, side by side. Each is constant along the other axes."""
    columns = []
    for axis, (own, x) in enumerate(zip(features, coords, strict=True)):
        zero = torch.zeros_like(own.at(x, 0))
        columns.append(torch.stack([own.at(x, o[axis]) if o[axis] == sum(o) else zero for o in index]))
    return torch.cat(columns, dim=-1)


def _picked(
    jet: Tensor, bias: Tensor | float, index: Sequence[Orders], wanted: Sequence[Orders]
) -> list[Tensor]:
    """The wanted derivatives of a jet, with the bias added to the value."""
    parts = dict(zip(index, jet.unbind(), strict=True))
    return [parts[orders] if any(orders) else parts[orders] + bias for orders in wanted]


class BasisNetwork(Part):
    """p functions of the features: a tanh network, a linear path, or their sum."""

    def __init__(self, features: Sequence[Features], p: int, width: int, depth: int, direct: bool) -> None:
        super().__init__()
        self.axes, self.features = nn.ModuleList(features), list(features)
        size = sum(axis.size for axis in features)
        self.layers = layers(size, *[width] * depth, p) if depth else layers()
        self.direct = nn.Parameter(torch.randn(size, p) * 0.5 / size**0.5) if direct or not depth else None

    def forward(
        self, coords: Sequence[Tensor], wanted: Sequence[Orders], coefficients: Tensor | None = None
    ) -> list[Tensor]:
        """The functions' derivatives or, with `coefficients`, each case's sum of them.

        The sum passes through the last layer on the cases' side, where there are far fewer rows.
        """
        index = jets.closure(wanted) if self.layers else list(wanted)
        features = _feature_jet(self.features, coords, index)
        paths: list[tuple[Tensor, Tensor]] = [] if self.direct is None else [(features, self.direct)]
        if self.layers:
            *hidden, last = self.layers
            paths.append((jets.through(hidden, features, index), last.weight.T))
        if coefficients is None:
            products = [jet @ matrix for jet, matrix in paths]
        else:
            products = [_inner_jet(coefficients @ matrix.T, jet) for jet, matrix in paths]
        bias: Tensor | float = 0.0
        if self.layers:
            bias = last.bias if coefficients is None else coefficients @ last.bias[:, None]
        return _picked(reduce(torch.add, products), bias, index, wanted)


def _inner(coefficients: Tensor, basis: Tensor) -> Tensor:
    """(cases, p) with (1 or cases, count, p)."""
    return contract(coefficients, [basis], grid=False)


def _inner_jet(coefficients: Tensor, jet: Tensor) -> Tensor:
    """The same for a stack of bases, in one product."""
    return (
        _inner(coefficients, jet.transpose(0, 1).flatten(1, 2)).unflatten(1, (len(jet), -1)).transpose(0, 1)
    )


class Dense(Trunk):
    """The classic trunk: one network on all coordinates."""

    def __init__(self, features: Sequence[Features], p: int, width: int, depth: int, direct: bool) -> None:
        super().__init__()
        self.size, self.basis = p, BasisNetwork(features, p, width, depth, direct)

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        answers = self.basis(points.scattered().coords, orders, coefficients)
        return [answer.unflatten(1, points.shape) for answer in answers]


class Separable(Trunk):
    """Each basis function is a product of one function per axis, so a grid costs only the sum of its axes."""

    def __init__(self, features: Sequence[Features], p: int, width: int, depth: int, direct: bool) -> None:
        super().__init__()
        self.size = p
        self.factors = nn.ModuleList(BasisNetwork([axis], p, width, depth, direct) for axis in features)

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        by_axis = []
        for factor, x, wanted in zip(self.factors, points.coords, zip(*orders, strict=True), strict=True):
            distinct = sorted(set(wanted))
            functions = factor([x], [(order,) for order in distinct])
            by_axis.append([functions[distinct.index(order)] for order in wanted])
        answers = []
        for factors in zip(*by_axis, strict=True):
            if points.grid:
                values = coefficients
                for factor in factors[:0:-1]:
                    values = values[..., None, :] * factor
                answers.append((values @ factors[0].T).permute(0, *range(len(factors), 0, -1)))
            else:
                answers.append(_inner(coefficients, reduce(torch.mul, factors)))
        return answers


class Fused(Trunk):
    """One network on the encoded input and the point together. It pays for every (case, point) pair."""

    fixed_basis = False

    def __init__(self, features: Sequence[Features], size: int, width: int, depth: int) -> None:
        super().__init__()
        self.size, self.axes, self.features = size, nn.ModuleList(features), list(features)
        self.reads_input = nn.Linear(size, width, bias=False)
        self.layers = layers(sum(axis.size for axis in features), *[width] * depth, 1)

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        index = jets.closure(orders)
        features = _feature_jet(self.features, points.scattered().coords, index)
        first, *hidden, last = self.layers
        jet = jets.tanh(
            features @ first.weight.T, first.bias + self.reads_input(coefficients)[:, None], index
        )
        answers = (jets.through(hidden, jet, index) @ last.weight.T)[..., 0]
        return _picked(answers.unflatten(2, points.shape), last.bias, index, orders)


class Modulated(Trunk):
    """A tanh network whose first and last layers come from the branch, so its fronts move with the input."""

    fixed_basis = False
    #: How far the branch moves the first and the last layer from their shared weights, to begin with.
    FIRST_REACH, LAST_REACH = 0.1, 0.03

    def __init__(self, features: Sequence[Features], width: int, depth: int) -> None:
        super().__init__()
        self.axes, self.features = nn.ModuleList(features), list(features)
        inputs = sum(axis.size for axis in features)
        self.first = nn.Parameter(torch.randn(inputs + 1, width) / inputs**0.5)
        self.last = nn.Parameter(torch.randn(width) * 0.3 / width**0.5)
        self.layers = layers(*[width] * depth)
        self.parts = [self.first.numel(), width, 1]
        self.size = sum(self.parts)

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        index = jets.closure(orders)
        change, last, level = coefficients.split(self.parts, dim=1)
        first = self.first + self.FIRST_REACH * change.unflatten(1, self.first.shape)
        features = _feature_jet(self.features, points.scattered().coords, index)
        hidden = jets.through(self.layers, jets.tanh(features @ first[:, :-1], first[:, -1:], index), index)
        answers = (hidden * (self.last + self.LAST_REACH * last)[:, None]).sum(-1)
        found = _picked(answers, self.LAST_REACH * level, index, orders)
        return [answer.unflatten(1, points.shape) for answer in found]
