"""The conditions on each piece of boundary, sorted into fixed values and the terms of a weak form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opnet.errors import UserError
from opnet.problem.equations import Equation
from opnet.problem.expression import (
    Node,
    Reading,
    call,
    leaves,
    normal,
    normal_axis,
    part_of,
    partial,
    total,
)
from opnet.problem.structure import spell
from opnet.problem.substitution import root
from opnet.solvers.elements.divergence import System
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.solver import Unsolved


class Fixed(NamedTuple):
    """An unknown and the value that it is given."""

    name: str
    value: Node


@dataclass(frozen=True, eq=False)
class Side:
    """The pieces of boundary that have the same conditions.

    `fixed` values are imposed at the nodes. Each of the `free` unknowns has one of the `weak` conditions.
    """

    pieces: list[int]
    fixed: list[Fixed]
    free: list[str]
    weak: list[Node]


class Conditions:
    """`points` are values fixed at single points, such as the level of a pressure.

    `initial` has the value at the start of each unknown, and of each rate that its order in time needs.
    """

    def __init__(self, system: System, mesh: Mesh) -> None:
        self.system, self.mesh = system, mesh
        self.points: list[tuple[np.ndarray, Fixed]] = []
        self.initial: dict[Reading, Node] = {}
        self._covered: dict[Reading, np.ndarray] = {}
        on_piece: dict[int, list[Equation]] = {piece: [] for piece in np.unique(mesh.pieces).tolist()}
        for equation in system.problem.equations:
            if equation.kind == "initial":
                self._add_initial(equation)
            elif len(equation.pinned) == len(system.axes):
                self._add_point(equation)
            elif equation.kind == "boundary":
                if not (pieces := mesh.pieces_at(equation.place)):
                    raise self.fault(f"equation '{equation.name}' holds on no piece of the boundary")
                for piece in pieces:
                    on_piece[piece].append(equation)
        groups: dict[tuple[Equation, ...], list[int]] = {}
        for piece, equations in on_piece.items():
            groups.setdefault(tuple(equations), []).append(piece)
        self.sides = [self._side(equations, pieces) for equations, pieces in groups.items()]
        for name, order in system.time_orders.items():
            for rate in (system.rate(name, lower) for lower in range(order)):
                if np.any(self._covered.get(rate, 0) != 1):
                    raise self.fault(
                        f"one initial value of {spell(rate, system.coordinates)} is needed everywhere"
                    )

    def fault(self, cause: str) -> Exception:
        """On a box, another solver may still make sense of it, as of a side with a singular coefficient."""
        if self.system.problem.shape is None:
            return Unsolved(cause)
        return UserError(f"{cause[0].upper()}{cause[1:]}.")

    def normal_flux(self, name: str) -> Node:
        return self._along_normal(self.system.balances[name].fluxes)

    def _along_normal(self, vector: Sequence[Node]) -> Node:
        pairs, count = zip(self.system.axes, vector, strict=True), len(self.system.coordinates)
        return total(call("*", component, normal(axis, count)) for axis, component in pairs)

    def normal_slope(self, node: Node, name: str) -> Node:
        """The derivative of an expression with respect to an unknown's derivative along the normal."""
        return self._along_normal([partial(node, self.system.reading(name, a)) for a in self.system.axes])

    def push(self, multiplier: str, name: str) -> Node:
        """The share of a multiplier in an unknown's normal flux, whether or not it is written in the flux."""
        in_flux = partial(self.normal_flux(name), self.system.reading(multiplier))
        return call("+", in_flux, self.normal_slope(self.system.balances[name].source, multiplier))

    def _node(self, equation: Equation) -> Node:
        node = self.system.expanded(self.system.written(equation))
        if self.system.order(node) > 1:
            raise Unsolved(
                f"finite elements take no second derivative in a condition, as in '{equation.name}'"
            )
        return node

    def _fixed(self, node: Node) -> Fixed | None:
        """The value, if the condition gives one unknown as a function of the position and the inputs."""
        readings = self.system.readings(node)
        if len(readings) != 1 or any(readings[0].field.orders):
            return None
        if any(part_of(leaf) or normal_axis(leaf) is not None for leaf in leaves(node)):
            return None
        value = self._root(node, readings[0])
        return None if value is None else Fixed(readings[0].field.name, value)

    def _root(self, node: Node, reading: Reading) -> Node | None:
        """The reading's value, if the expression is linear in it."""
        return None if self.system.readings(partial(node, reading)) else root(node, reading)

    def _add_initial(self, equation: Equation) -> None:
        system, node = self.system, self._node(equation)
        rate, *others = system.readings(node)
        start = system.problem.domain["t"][0]
        whole = (
            equation.pinned == [system.time] and start in equation.readings[0].pins and not equation.boundary
        )
        if others or system.order(node) or not whole or (value := self._root(node, rate)) is None:
            raise Unsolved(
                f"at one time, finite elements can only set an output or its rate at the start, unlike "
                f"'{equation.name}'"
            )
        if system.time_order(rate) >= system.time_orders[rate.field.name]:
            raise self.fault(
                f"the equations determine {spell(rate, system.coordinates)} at every time, so it takes no "
                f"initial value: remove '{equation.name}'"
            )
        mask = system.holds(equation)
        self.initial[rate] = call("+", self.initial.get(rate, 0.0), call("*", mask, value))
        self._covered[rate] = self._covered.get(rate, 0) + system.probe(mask)

    def _add_point(self, equation: Equation) -> None:
        place = np.array(self.mesh.geometry.in_space(equation.place))
        if not (fixed := self._fixed(self._node(equation))):
            raise Unsolved(f"at a point, finite elements can only fix a value, unlike '{equation.name}'")
        if not self.mesh.touching(place).any():
            raise self.fault(f"the point of equation '{equation.name}' is outside the shape")
        self.points.append((place, fixed))

    def _side(self, equations: tuple[Equation, ...], pieces: list[int]) -> Side:
        primary = self.system.primary
        nodes = list(dict.fromkeys(map(self._node, equations)))
        if len(nodes) != len(primary):
            names = ", ".join(f"'{equation.name}'" for equation in equations)
            raise self.fault(
                f"{self.mesh.describe(pieces[0])} has {len(nodes) or 'no'} condition(s)"
                f"{f' ({names})' if names else ''}, and needs {len(primary)}, for {', '.join(primary)}"
            )
        fixed, weak = [], []
        for node in nodes:
            if (value := self._fixed(node)) and value.name in primary:
                fixed.append(value)
            else:
                weak.append(node)
        free = [name for name in primary if name not in {value.name for value in fixed}]
        readings = [leaf for node in weak for leaf in self.system.readings(node)]
        read = {leaf.field.name for leaf in readings if self.system.order(leaf) or not any(leaf.field.orders)}
        if len(free) != len(weak) or (weak and not read & {*free, *self.system.multipliers}):
            raise self.fault(f"on {self.mesh.describe(pieces[0])}, no condition holds {' or '.join(free)}")
        return Side(pieces, fixed, free, weak)
