"""Inputs: drawn at random, and read at their sensors or anywhere else."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from opnet.fields import Field, Orders, Points, contract
from opnet.model.waves import Features, Spline
from opnet.problem.expression import (
    Leaf,
    Node,
    Pins,
    Reading,
    Symbol,
    derivative,
    evaluate,
    leaves,
    partial,
    unpinned,
)
from opnet.problem.ranges import Range

# These are not valid names, so they cannot meet one of the user's.
SERIES, LOWEST, HIGHEST = "(series)", Symbol("(lowest)"), Symbol("(highest)")


class Placed(NamedTuple):
    """An input's fixed tensors in one dtype and on one device, so that no step has to copy them there."""

    stations: Points
    bases: list[Features]
    spread: Tensor | None


@dataclass(frozen=True, eq=False)
class Input:
    """An input is `expression`: a formula in the coordinates, numbers drawn from `ranges`, and a series.

    The series has `bases` on its axes, and normal coefficients of size `spread`. `untransformed` is the
    function to which a transform's `min(v)` and `max(v)` refer.
    """

    coordinates: list[str]
    sensors: dict[str, list[float]]
    expression: Node
    ranges: dict[str, Range] = field(default_factory=dict)
    bases: Sequence[Features] = ()
    spread: Tensor | None = None
    untransformed: Node | None = None
    drawable: bool = True
    _derivatives: dict[Orders, tuple[Node, list[Leaf]]] = field(default_factory=dict, init=False)
    _recast: dict[tuple[Features, ...], Input] = field(default_factory=dict, init=False)
    _placed: dict[Any, Placed] = field(default_factory=dict, init=False)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(map(self.coordinates.index, self.sensors))

    def derivative(self, orders: Orders) -> tuple[Node, list[Leaf]]:
        if orders not in self._derivatives:
            node = derivative(self.expression, orders, self.coordinates, {SERIES: self.axes})
            self._derivatives[orders] = node, leaves(node)
        return self._derivatives[orders]

    def placed(self, like: Tensor) -> Placed:
        if (key := (like.dtype, like.device)) not in self._placed:
            axes = (like.new_tensor(self.sensors.get(name, [0.0])) for name in self.coordinates)
            bases = [copy.deepcopy(basis).to(like) for basis in self.bases]
            spread = None if self.spread is None else self.spread.to(like)
            self._placed[key] = Placed(Points(tuple(axes), grid=True), bases, spread)
        return self._placed[key]

    def stations(self, like: Tensor) -> Points:
        return self.placed(like).stations

    def draw(self, count: int, generator: torch.Generator, like: Tensor) -> Functions:
        numbers = {Symbol(name): span.draw(count, generator, like) for name, span in self.ranges.items()}
        return self.given(numbers, count, generator, like)

    def given(
        self, numbers: Mapping[Symbol, Tensor], count: int, generator: torch.Generator, like: Tensor
    ) -> Functions:
        """The inputs that have these values of the numbers in `ranges`. A series is drawn."""
        numbers, series = dict(numbers), None
        if (spread := self.placed(like).spread) is not None:
            series = like.new_empty(count, *spread.shape).normal_(generator=generator) * spread
        if self._before_transform:
            raw = Functions(self._before_transform, count, like, numbers, series)
            numbers[LOWEST], numbers[HIGHEST] = raw.at_sensors().flatten(1).aminmax(dim=1)
        return Functions(self, count, like, numbers, series)

    @cached_property
    def _before_transform(self) -> Input | None:
        return None if self.untransformed is None else replace(self, expression=self.untransformed)

    @cached_property
    def slopes(self) -> list[Input]:
        """The derivatives with respect to each of the numbers in `ranges`."""
        return [replace(self, expression=partial(self.expression, Symbol(name))) for name in self.ranges]

    def on(self, bases: tuple[Features, ...]) -> Input:
        """The same input as a plain series of other functions."""
        if bases not in self._recast:
            self._recast[bases] = Input(
                self.coordinates, self.sensors, plain_series(len(self.coordinates)), bases=bases
            )
        return self._recast[bases]

    @cached_property
    def _splines(self) -> tuple[Features, ...]:
        return tuple(Spline(positions) for positions in self.sensors.values())

    def through(self, values: Tensor) -> Functions:
        """The inputs that have these values at the sensors, and are splines between them."""
        if not self.sensors:
            return Functions(self, len(values), values, {Symbol(name): values for name in self.ranges}, None)
        return Functions(self.on(self._splines), len(values), values, {}, values)


@dataclass(frozen=True, eq=False)
class Functions:
    """A batch of values of one input."""

    input: Input
    count: int
    like: Tensor
    numbers: dict[Symbol, Tensor]
    series: Tensor | None

    def at(self, points: Points, orders: Orders) -> Tensor:
        node, needed = self.input.derivative(orders)
        values = evaluate(node, {leaf: self._leaf(leaf, points) for leaf in needed})
        return values if needed else self.like.new_full((1,) * (1 + len(points.shape)), values)

    def _leaf(self, leaf: Leaf, points: Points) -> Tensor:
        axes = self.input.axes
        if isinstance(leaf, Symbol):
            if leaf in self.numbers:
                return self.numbers[leaf].reshape(-1, *(1 for _ in points.shape))
            return points.along(self.input.coordinates.index(leaf.name))
        orders, bases = leaf.field.orders, self.input.placed(self.like).bases
        tables = [basis.at(points.coords[a], orders[a]) for a, basis in zip(axes, bases, strict=True)]
        values = contract(cast(Tensor, self.series), tables, points.grid)
        shape = (size if axis in axes else 1 for axis, size in enumerate(points.shape))
        return values.reshape(self.count, *shape) if points.grid else values

    def at_sensors(self) -> Tensor:
        if self.series is not None and all(isinstance(basis, Spline) for basis in self.input.bases):
            return self.series  # the splines' coefficients are the values at the sensors
        points = self.input.stations(self.like)
        values = self.at(points, (0,) * len(points.coords)).expand(self.count, *points.shape)
        return values.reshape(self.count, *map(len, self.input.sensors.values()))

    @staticmethod
    def join(batches: Sequence[Functions]) -> Functions:
        first = batches[0]
        if any(batch.input is not first.input for batch in batches):
            raise ValueError("Drawn functions cannot be joined to splines through sensors.")
        numbers = {
            symbol: torch.cat([batch.numbers[symbol] for batch in batches]) for symbol in first.numbers
        }
        series = [batch.series for batch in batches if batch.series is not None]
        count = sum(batch.count for batch in batches)
        return Functions(first.input, count, first.like, numbers, torch.cat(series) if series else None)

    def take(self, cases: Tensor) -> Functions:
        numbers = {symbol: values[cases] for symbol, values in self.numbers.items()}
        return Functions(
            self.input, len(cases), self.like, numbers, None if self.series is None else self.series[cases]
        )

    def to(self, like: Tensor) -> Functions:
        numbers = {symbol: values.to(like) for symbol, values in self.numbers.items()}
        return Functions(
            self.input, self.count, like, numbers, None if self.series is None else self.series.to(like)
        )


@dataclass(frozen=True, eq=False)
class Sample:
    """A batch of cases, as values of every input."""

    functions: Mapping[str, Functions]

    def __len__(self) -> int:
        return next((batch.count for batch in self.functions.values()), 1)

    @cached_property
    def sensors(self) -> dict[str, Tensor]:
        return {name: batch.at_sensors() for name, batch in self.functions.items()}

    def read(self, leaf: Leaf, points: Points, coordinates: Sequence[str]) -> Tensor:
        """A coordinate, an input or a derivative of one, at the points."""
        if isinstance(leaf, Reading):
            return self.functions[leaf.field.name].at(held(points, leaf.pins), leaf.field.orders)
        if leaf.name in self.functions:
            return self.functions[leaf.name].at(points, (0,) * len(coordinates))
        return points.along(coordinates.index(leaf.name))

    @staticmethod
    def join(samples: Sequence[Sample]) -> Sample:
        """The cases of all of them, in order."""
        names = samples[0].functions
        return Sample(
            {name: Functions.join([sample.functions[name] for sample in samples]) for name in names}
        )

    def take(self, cases: Tensor) -> Sample:
        return Sample({name: batch.take(cases) for name, batch in self.functions.items()})

    def to(self, like: Tensor) -> Sample:
        return Sample({name: batch.to(like) for name, batch in self.functions.items()})


def held(points: Points, pins: Pins) -> Points:
    """With these coordinates fixed, and as few points as broadcast against the others."""
    if all(pin is None for pin in pins):
        return points
    single, coords = points.grid or None not in pins, list(points.coords)
    for axis, pin in enumerate(pins):
        if pin is not None:
            coords[axis] = coords[axis].new_full(
                (1,) * coords[axis].ndim if single else coords[axis].shape, pin
            )
    return Points(tuple(coords), points.grid)


def plain_series(dimensions: int) -> Reading:
    return unpinned(Field(SERIES, (0,) * dimensions))
