"""A problem read as an initial-value problem, or refused as none."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opnet.problem.equations import Equation
from opnet.problem.expression import Node, Reading, Symbol, call, leaves, name_of
from opnet.problem.problem import Problem
from opnet.problem.structure import order
from opnet.solvers.solver import OtherKind, Unsolved


@dataclass(frozen=True, eq=False)
class Evolution:
    """Equations that `where` cuts into spans are joined here, so each holds on its whole range.

    `time` and `axes` are positions among the coordinates. `orders` has each output's highest derivative
    along each coordinate.
    """

    problem: Problem
    time: int
    axes: list[int]
    orders: dict[str, list[int]]
    interior: list[Equation]
    conditions: list[Equation]
    starts: list[Equation]

    @property
    def intervals(self) -> list[list[float]]:
        return list(self.problem.domain.values())

    @property
    def time_order(self) -> int:
        return max(orders[self.time] for orders in self.orders.values())

    @cached_property
    def may_turn_ill_posed(self) -> bool:
        """Whether an input multiplies a highest derivative, so that a few draws cannot speak for all."""
        slopes = [slope for e in self.interior for own, slope in e.slopes.items() if self.is_stiff(own)]
        read = {name_of(leaf) for slope in slopes for leaf in leaves(slope)}
        return bool(self.axes and read & set(self.problem.inputs))

    def is_stiff(self, reading: Reading) -> bool:
        """Whether it rules the shortest waves or steps: a highest derivative, but no mere slope."""
        name, orders = reading.field
        highest = self.orders[name]
        in_space = any(1 < orders[axis] == highest[axis] for axis in self.axes)
        return in_space or orders[self.time] == highest[self.time]


def read_evolution(problem: Problem) -> Evolution:
    coordinates = list(problem.domain)
    if "t" not in coordinates:
        raise OtherKind("the problem has no time, t")
    time = coordinates.index("t")
    axes = [axis for axis in range(len(coordinates)) if axis != time]
    places: dict[tuple[int, frozenset[float | None]] | None, list[Equation]] = {None: []}
    for equation in problem.equations:
        _check_pins(equation, time, problem)
        place = None
        for axis in equation.pinned:
            place = axis, frozenset(reading.pins[axis] for reading in equation.readings)
        places.setdefault(place, []).append(equation)
    interior = _joined(places.pop(None), problem)
    pinned = [equation for group in places.values() for equation in _joined(group, problem)]
    conditions = [equation for equation in pinned if equation.pinned != [time]]
    evolution = Evolution(
        problem,
        time,
        axes,
        {name: [order(interior, name, axis) for axis in range(len(coordinates))] for name in problem.outputs},
        interior,
        conditions,
        [equation for equation in pinned if equation.pinned == [time]],
    )
    _check_counts(evolution)
    if len(axes) > 1:
        _check_corners(evolution)
    return evolution


def _check_pins(equation: Equation, time: int, problem: Problem) -> None:
    intervals = list(problem.domain.values())
    held = [{axis for axis, pin in enumerate(r.pins) if pin is not None} for r in equation.readings]
    if equation.pinned == [time]:
        usual = all(
            reading.pins[time] == intervals[time][0]
            and sum(reading.field.orders) == reading.field.orders[time]
            for reading in equation.readings
        )
        usual = usual and all(axes == {time} for axes in held)
    elif equation.pinned:
        axis = equation.pinned[0]
        usual = all(axes == {axis} for axes in held)
        usual = usual and any(reading.pins[axis] in intervals[axis] for reading in equation.readings)
    else:
        # On a line, an equation may also read the outputs at fixed places, as a thermostat does.
        usual = all(not axes or (len(intervals) == 2 and time not in axes) for axes in held)
    if not usual or any(axis in equation.spans for axis in equation.pinned):
        raise Unsolved(f"equation '{equation.name}' is neither an initial value nor a boundary condition")


def _joined(equations: Sequence[Equation], problem: Problem) -> list[Equation]:
    """Sum the equations whose spans tile the domain into one, each times the indicator of its span."""
    intervals = list(problem.domain.values())

    def shared_part(*group: Equation) -> float:
        shares = []
        for axis, (low, high) in enumerate(intervals):
            lows, highs = zip(*(equation.spans.get(axis, (low, high)) for equation in group), strict=True)
            shares.append(max(min(highs) - max(lows), 0) / (high - low))
        return math.prod(shares)

    tilings: list[list[Equation]] = []
    for equation in equations:
        room = (tiles for tiles in tilings if not any(shared_part(equation, tile) for tile in tiles))
        if (tiles := next(room, None)) is None:
            tilings.append([equation])
        else:
            tiles.append(equation)
    joined = []
    for tiles in tilings:
        if not math.isclose(sum(map(shared_part, tiles)), 1):
            raise Unsolved(f"equation '{tiles[0].name}' holds on part of its range, and none on the rest")
        total: Node = 0.0
        for tile in tiles:
            total = call("+", total, call("*", _indicator(tile, intervals), tile.residual))
        whole = {axis: (intervals[axis][0], intervals[axis][1]) for axis in tiles[0].spans}
        joined.append(replace(tiles[0], residual=total, spans=whole))
    return joined


def _indicator(equation: Equation, intervals: Sequence[list[float]]) -> Node:
    product: Node = 1.0
    for axis, (low, high) in equation.spans.items():
        coordinate = Symbol(equation.coordinates[axis])
        if low > intervals[axis][0]:
            product = call("*", product, call("step", call("-", coordinate, low)))
        if high < intervals[axis][1]:
            product = call("*", product, call("-", 1.0, call("step", call("-", coordinate, high))))
    return product


def _check_counts(evolution: Evolution) -> None:
    """Along each coordinate the equations must give every output's highest derivative (index one).

    Only then is the number of conditions that they need the sum of those orders.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import structural_rank

    orders, time = evolution.orders, evolution.time
    if len(evolution.interior) != len(orders):
        raise Unsolved(f"there are {len(evolution.interior)} equations for {len(orders)} outputs")
    if not evolution.time_order:
        raise Unsolved("no equation has a derivative in t")
    for axis, coordinate in enumerate(evolution.problem.domain):
        highest = [
            [
                any(r.field.name == name and r.field.orders[axis] == orders[name][axis] for r in e.readings)
                for name in orders
            ]
            for e in evolution.interior
        ]
        if structural_rank(csr_array(np.array(highest, dtype=float))) < len(orders):
            raise Unsolved(f"the equations do not give each output's highest derivative in {coordinate}")
        needed = sum(each[axis] for each in orders.values())
        given = sum(equation.pinned == [axis] for equation in evolution.conditions + evolution.starts)
        if given != needed:
            raise Unsolved(f"the equations need {needed} conditions in {coordinate}, and have {given}")
    for equation in evolution.conditions + evolution.starts:
        most = -1 if equation.pinned == [time] else 0
        if any(r.field.orders[time] - orders[r.field.name][time] > most for r in equation.readings):
            raise Unsolved(f"equation '{equation.name}' sets a derivative in t that the equations give")


def _check_corners(evolution: Evolution) -> None:
    """Refuse what collocation on elements gets wrong where the faces of a box meet."""
    for name, orders in evolution.orders.items():
        if max(orders[axis] for axis in evolution.axes) > 2:
            raise Unsolved(f"{name} has derivatives above the second in several coordinates in space")
        held = [e.pinned[0] for e in evolution.conditions if {r.field.name for r in e.readings} == {name}]
        # The fluxes then have a checkerboard mode that no equation sees.
        if sum(held.count(axis) > orders[axis] for axis in evolution.axes) > 1:
            raise Unsolved(
                f"{name} is fixed on opposite faces in two coordinates, with its flux as an output"
            )
