"""What can be read off the equations' trees: orders, periodicity, fixed faces, kinks and linearity."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fields import Field
from opnet.geometry.box import rounding
from opnet.geometry.domain import Bounds
from opnet.problem.equations import Equation
from opnet.problem.expression import (
    Call,
    Leaf,
    Node,
    Reading,
    Symbol,
    call,
    evaluate,
    leaves,
    name_of,
    partial,
    substitute,
    walk,
)

#: The search for kinks starts from this many points, to which it adds where an expression turns.
KINK_GRID = 2049
#: Each round cuts a bracket into this many parts. Six rounds bring a cell of that grid down to rounding.
SECTIONS, ROUNDS = 256, 6


class Face(NamedTuple):
    """A derivative of an output across one end (0 or 1) of an axis. Order 0 is the value itself."""

    output: str
    axis: int
    end: int
    order: int


def spell(leaf: Leaf, coordinates: Sequence[str]) -> str:
    if isinstance(leaf, Symbol):
        return leaf.name
    letters = "".join(name * order for name, order in zip(coordinates, leaf.field.orders, strict=True))
    return f"{leaf.field.name}_{letters}".removesuffix("_")


def order(equations: Iterable[Equation], output: str, axis: int) -> int:
    """The highest derivative of an output along an axis, away from that axis's ends."""
    readings = (r for equation in equations for r in equation.readings if r.field.name == output)
    return max((r.field.orders[axis] for r in readings if r.pins[axis] is None), default=0)


def nonlinear_term(equations: Iterable[Equation], names: Collection[str]) -> str | None:
    """Describes the first term that keeps the equations from being affine in `names` jointly, if any."""
    for equation in equations:
        for node in walk(equation.residual):
            if not isinstance(node, Call) or node.function in ("+", "-"):
                continue
            found = [[leaf for leaf in leaves(a) if name_of(leaf) in names] for a in node.arguments]
            scaled = (node.function == "*" and not all(found)) or (node.function == "/" and not found[1])
            if any(found) and not scaled:
                return f"{_sketch(node, found, equation.coordinates)} in equation '{equation.name}'"
    return None


def read_by_slopes(equations: Iterable[Equation]) -> set[str]:
    """The names on which the Jacobian depends."""
    slopes = (slope for equation in equations for slope in equation.slopes.values())
    return {name_of(leaf) for slope in slopes for leaf in leaves(slope)}


def _sketch(node: Call, found: Sequence[list[Leaf]], coordinates: Sequence[str]) -> str:
    """A call in short, with each argument shown as the first of the leaves `found` in it."""
    shown = []
    for argument, inside in zip(node.arguments, found, strict=True):
        other = f"{argument:g}" if isinstance(argument, float) else "..."
        shown.append(spell(inside[0], coordinates) if inside else other)
    if node.function.isalpha():
        return f"{node.function}({', '.join(shown)})"
    return f" {node.function} ".join(shown)


def _linear_form(equation: Equation, domain: Bounds) -> tuple[dict[Face, float], float] | None:
    """The equation as `sum(factor * face) + constant = 0`, if it is that and holds on whole faces."""
    intervals = list(domain.values())
    if equation.part or len(equation.pinned) != 1 or len(equation.leaves) != len(equation.readings):
        return None
    axis, factors = equation.pinned[0], {}
    if nonlinear_term([equation], equation.outputs):
        return None
    if any(list(span) != intervals[other] for other, span in equation.spans.items()):
        return None
    for reading, slope in equation.slopes.items():
        (name, orders), pins = reading
        on_face = pins[axis] in intervals[axis] and pins.count(None) == len(pins) - 1
        if not (on_face and isinstance(slope, float) and slope and sum(orders) == orders[axis]):
            return None
        factors[Face(name, axis, int(pins[axis] == intervals[axis][1]), orders[axis])] = slope
    constant = substitute(equation.residual, dict.fromkeys(equation.readings, 0.0))
    return (factors, constant) if isinstance(constant, float) else None


def fixed_face(equation: Equation, domain: Bounds) -> tuple[Face, float] | None:
    """The face and its value, if the equation holds one at a fixed number."""
    factors, constant = _linear_form(equation, domain) or ({}, 0.0)
    if len(factors) != 1:
        return None
    ((face, factor),) = factors.items()
    return face, 0.0 - constant / factor


def wrapped_face(equation: Equation, domain: Bounds) -> Face | None:
    """The low face, if the equation makes it equal to the high one."""
    factors, constant = _linear_form(equation, domain) or ({}, 0.0)
    if len(factors) != 2 or constant or sum(factors.values()):
        return None
    low, high = sorted(factors)
    return low if low._replace(end=1) == high else None


def with_periodic_slopes(equations: list[Equation], domain: Bounds) -> list[Equation]:
    """Equal values at two ends mean periodicity, so add the matching derivatives that are not stated."""
    stated = {face: equation for equation in equations if (face := wrapped_face(equation, domain))}
    added = []
    for face, equation in stated.items():
        if face.order:
            continue
        for slope in range(1, order(equations, face.output, face.axis)):
            if face._replace(order=slope) not in stated:
                orders = tuple(slope if axis == face.axis else 0 for axis in range(len(domain)))
                field = Field(face.output, orders)
                residual = substitute(
                    equation.residual, {r: Reading(field, r.pins) for r in equation.readings}
                )
                added.append(replace(equation, residual=residual, written=residual))
    return equations + added


def kinks(expressions: Iterable[Node], coordinate: str, low: float, high: float) -> set[float]:
    """Where, between the ends, a step, sign, abs, min or max of this coordinate alone changes sides."""
    symbol, switches = Symbol(coordinate), set()
    for node in (node for expression in expressions for node in walk(expression)):
        if isinstance(node, Call) and node.function in ("step", "abs", "min", "max"):
            switches.add(call("-", *node.arguments) if len(node.arguments) == 2 else node.arguments[0])
    found = []
    for switch in switches:
        if leaves(switch) != [symbol]:
            continue
        # Two crossings within one cell have a turning point between them. That of a narrow bump, whose
        # slope is zero to rounding on the grid, is where some part of the expression crosses zero.
        grid = torch.linspace(low, high, KINK_GRID, dtype=torch.float64)
        for part in dict.fromkeys([*reversed(list(walk(switch))[1:]), partial(switch, symbol)]):
            if isinstance(part, Call):
                grid = torch.cat([grid, _crossings(part, symbol, grid)]).unique()
        found += _crossings(switch, symbol, grid).tolist()
    distinct, slack = [low], rounding(low, high)
    for position in sorted(found):
        if min(position - distinct[-1], high - position) > slack:
            distinct.append(position)
    return set(distinct[1:])


def _crossings(node: Node, symbol: Symbol, grid: Tensor) -> Tensor:
    """A zero in each cell of the grid over which the expression changes sign, by repeated subdivision."""
    side = evaluate(node, {symbol: grid}) >= 0
    crossed = side[1:] != side[:-1]
    left, right, left_side = grid[:-1][crossed, None], grid[1:][crossed, None], side[:-1][crossed, None]
    shares = torch.linspace(0, 1, SECTIONS + 1, dtype=grid.dtype)
    for _ in range(ROUNDS):
        cuts = left.lerp(right, shares)
        changed = (evaluate(node, {symbol: cuts[:, 1:]}) >= 0) != left_side
        first = changed.byte().argmax(dim=1, keepdim=True)
        left, right = cuts.gather(1, first), cuts.gather(1, first + 1)
    return torch.where(left_side, left, right).flatten()


def speeds(equations: Iterable[Equation], names: Collection[str]) -> dict[str, str]:
    """Those of `names` that set the speed at which an output is carried along, each with its term."""
    found = {}
    for equation in equations:
        if equation.kind != "residual" or len(equation.coordinates) < 2:
            continue
        if any(sum(reading.field.orders) > 1 for reading in equation.readings):
            continue
        moving = [reading for reading in equation.readings if any(reading.field.orders)]
        if len({reading.field.orders for reading in moving}) < 2:
            continue
        for reading in moving:
            for leaf in leaves(partial(equation.residual, reading)):
                if name_of(leaf) in names:
                    term = f"{spell(leaf, equation.coordinates)} * {spell(reading, equation.coordinates)}"
                    found[name_of(leaf)] = f"{term} in equation '{equation.name}'"
    return found
