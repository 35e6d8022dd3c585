"""Inputs: how each is declared, drawn at random, and read at sensors or anywhere else."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opnet.errors import UserError, suggest
from opnet.fields import Field, Orders, Points, contract
from opnet.model.waves import Features, Spline
from opnet.problem.entries import blaming, listed, mapping, whole
from opnet.problem.expression import (
    Leaf,
    Node,
    Reading,
    Symbol,
    call,
    differentiate,
    evaluate,
    leaves,
    substitute,
)
from opnet.problem.families import FAMILIES, per_axis
from opnet.problem.parser import Scope

MAX_SENSORS = 262_144
DEFAULT_SENSORS = {1: 128, 2: 32, 3: 12, 4: 8}
# These are not valid names, so they cannot meet one of the user's.
SERIES, LOWEST, HIGHEST = "(series)", Symbol("(lowest)"), Symbol("(highest)")


@dataclass(frozen=True, eq=False)
class Input:
    """An input is `expression`: a formula in the coordinates, numbers drawn from `ranges`, and a series.

    The series has `bases` on its axes, and normal coefficients of size `spread`. `untransformed` is the
    function to which a transform's `min(v)` and `max(v)` refer.
    """

    coordinates: list[str]
    sensors: dict[str, list[float]]
    expression: Node
    ranges: dict[str, list[float]] = field(default_factory=dict)
    bases: Sequence[Features] = ()
    spread: Tensor | None = None
    untransformed: Node | None = None
    drawable: bool = True
    _derivatives: dict[Orders, tuple[Node, list[Leaf]]] = field(default_factory=dict, init=False)
    _recast: dict[tuple[Features, ...], Input] = field(default_factory=dict, init=False)
    _stations: dict[Any, Points] = field(default_factory=dict, init=False)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return tuple(map(self.coordinates.index, self.sensors))

    def derivative(self, orders: Orders) -> tuple[Node, list[Leaf]]:
        if orders not in self._derivatives:
            node = self.expression
            for axis, order in enumerate(orders):
                for _ in range(order):
                    node = differentiate(node, axis, self.coordinates[axis], {SERIES: self.axes})
            self._derivatives[orders] = node, leaves(node)
        return self._derivatives[orders]

    def stations(self, like: Tensor) -> Points:
        if (key := (like.dtype, like.device)) not in self._stations:
            axes = (like.new_tensor(self.sensors.get(name, [0.0])) for name in self.coordinates)
            self._stations[key] = Points(tuple(axes), grid=True)
        return self._stations[key]

    def draw(self, count: int, generator: torch.Generator, like: Tensor) -> Functions:
        numbers = {
            Symbol(name): like.new_empty(count).uniform_(low, high, generator=generator)
            for name, (low, high) in self.ranges.items()
        }
        series = None
        if self.spread is not None:
            series = like.new_empty(count, *self.spread.shape).normal_(generator=generator) * self.spread.to(
                like
            )
        if self.untransformed is not None:
            raw = Functions(replace(self, expression=self.untransformed), count, like, numbers, series)
            numbers[LOWEST], numbers[HIGHEST] = raw.at_sensors().flatten(1).aminmax(dim=1)
        return Functions(self, count, like, numbers, series)

    def on(self, bases: tuple[Features, ...]) -> Input:
        """The same input as a plain series of other functions."""
        if bases not in self._recast:
            self._recast[bases] = Input(
                self.coordinates, self.sensors, _series(len(self.coordinates)), bases=bases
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
        orders = leaf.field.orders
        tables = [
            basis.at(points.coords[a], orders[a]) for a, basis in zip(axes, self.input.bases, strict=True)
        ]
        values = contract(self.series, tables, points.grid)  # type: ignore[arg-type]
        shape = (size if axis in axes else 1 for axis, size in enumerate(points.shape))
        return values.reshape(self.count, *shape) if points.grid else values

    def at_sensors(self) -> Tensor:
        points = self.input.stations(self.like)
        values = self.at(points, (0,) * len(points.coords)).expand(self.count, *points.shape)
        return values.reshape(self.count, *map(len, self.input.sensors.values()))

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

    def take(self, cases: Tensor) -> Sample:
        return Sample({name: batch.take(cases) for name, batch in self.functions.items()})

    def to(self, like: Tensor) -> Sample:
        return Sample({name: batch.to(like) for name, batch in self.functions.items()})


def _series(dimensions: int) -> Reading:
    return Reading(Field(SERIES, (0,) * dimensions), (None,) * dimensions)


def read_input(name: str, entry: Any, scope: Scope) -> Input:
    """An input from its entry in a problem file. `scope` has the known constants and the domain."""
    coordinates = list(scope.domain)
    if "range" in mapping(entry):
        ends = scope.interval(mapping(entry, ["range"])["range"])
        return Input(coordinates, {}, Symbol(name), {name: ends})
    build, keys, required = None, ["range", "family", "formula"], []
    if "family" in entry:
        if str(entry["family"]) not in FAMILIES:
            raise UserError(f"Unknown family '{entry['family']}'. {suggest(str(entry['family']), FAMILIES)}")
        build, *own = FAMILIES[entry["family"]]
        keys, required = ["family", *own, "mean", "transform"], own[:1]
    elif "formula" in entry:
        keys = ["formula", "draw", "mean", "transform"]
    mapping(entry, ["over", "sensors", *keys], ["over", *required])
    sensors = _sensors(entry, scope)
    intervals = [scope.domain[coordinate] for coordinate in sensors]
    own_scope = Scope({**scope.values, **{coordinate: Symbol(coordinate) for coordinate in sensors}})
    raw: Node = _series(len(coordinates))
    bases, spread, ranges = [], None, {}  # type: ignore[var-annotated]
    if build:
        bases, spread = build(entry, intervals, Scope(scope.values))
        if not spread.isfinite().all():
            raise UserError("'amplitude' is not finite for every mode.")
    elif "formula" in entry:
        with blaming("'draw'"):
            ranges = {drawn: scope.interval(ends) for drawn, ends in mapping(entry.get("draw")).items()}
            if clash := set(ranges) & set(coordinates):
                raise UserError(f"'{clash.pop()}' is a coordinate.")
        own_scope = Scope({**own_scope.values, **{drawn: Symbol(drawn) for drawn in ranges}})
        raw = own_scope.parse(entry["formula"])
    else:
        return Input(coordinates, sensors, raw, drawable=False)
    raw = call("+", raw, own_scope.parse(entry.get("mean", 0)))
    v = Symbol("(v)")
    extremes: dict[tuple[str, Node], Node] = {("min", v): LOWEST, ("max", v): HIGHEST}
    transform = Scope({**own_scope.values, "v": v}, extremes=extremes).parse(entry.get("transform", "v"))
    untransformed = raw if {LOWEST, HIGHEST} & set(leaves(transform)) else None
    return Input(coordinates, sensors, substitute(transform, {v: raw}), ranges, bases, spread, untransformed)


def _sensors(entry: dict[str, Any], scope: Scope) -> dict[str, list[float]]:
    over = listed(entry["over"])
    if not over or over != [name for name in scope.domain if name in over]:
        raise UserError(
            f"'over' must list coordinates in the domain's order, {list(scope.domain)}; found {over}."
        )
    given = entry.get("sensors", DEFAULT_SENSORS[len(over)])
    if isinstance(given, dict):
        given = [mapping(given, over, over)[name] for name in over]
    if len(over) == 1 and len(listed(given)) > 1:
        positions = [scope.inside(over[0], scope.number(position)) for position in given]
        if positions != sorted(set(positions)):
            raise UserError("The sensors' positions must increase.")
        return {over[0]: positions}
    intervals = [scope.domain[name] for name in over]
    counts = [whole(n, "'sensors'", 2, MAX_SENSORS) for n in per_axis(given, intervals, "sensors", scope)]
    if math.prod(counts) > MAX_SENSORS:
        raise UserError(f"It has {math.prod(counts)} sensors; the limit is {MAX_SENSORS}.")
    return {
        name: torch.linspace(*scope.domain[name], count, dtype=torch.float64).tolist()  # type: ignore[call-overload]
        for name, count in zip(over, counts, strict=True)
    }
