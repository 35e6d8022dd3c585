"""Outputs that an equation gives as a formula, such as a stress, put into the other equations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from opnet.fields import Field
from opnet.geometry.domain import spatial_axes
from opnet.problem.equations import Equation
from opnet.problem.expression import (
    Call,
    Node,
    Reading,
    Symbol,
    call,
    differentiate,
    inside,
    leaves,
    partial,
    substitute,
)
from opnet.problem.problem import Problem


class Substitution:
    """`explicit` has those outputs' formulas, and the `remaining` equations of the interior hold the others.

    `axes` are those of space. An equation is divided only by an expression that is `nowhere_zero`.
    """

    def __init__(self, problem: Problem, nowhere_zero: Callable[[Node], bool]) -> None:
        self.problem, self.coordinates = problem, list(problem.domain)
        self.axes = spatial_axes(self.coordinates)
        self.time = self.coordinates.index("t") if "t" in self.coordinates else None
        self.explicit: dict[str, Node] = {}
        self.remaining: list[Equation] = []
        for equation in problem.equations:
            if equation.kind != "residual":
                continue
            if self.holds(equation) != 1.0 or not self._take_explicit(self.written(equation), nowhere_zero):
                self.remaining.append(equation)

    def reading(self, name: str, *axes: int) -> Reading:
        every = range(len(self.coordinates))
        return Reading(Field(name, tuple(map(axes.count, every))), (None,) * len(every))

    def rate(self, name: str, order: int) -> Reading:
        """An output's derivative in time."""
        return self.reading(name, *[cast(int, self.time)] * order)

    def time_order(self, reading: Reading) -> int:
        return 0 if self.time is None else reading.field.orders[self.time]

    def readings(self, node: Node) -> list[Reading]:
        """Those of its leaves that are outputs or their derivatives."""
        outputs = self.problem.outputs
        return [leaf for leaf in leaves(node) if isinstance(leaf, Reading) and leaf.field.name in outputs]

    def order(self, node: Node) -> int:
        """Its highest derivative of an output in space, or -1 if it has no output."""
        orders = (sum(leaf.field.orders) - self.time_order(leaf) for leaf in self.readings(node))
        return max(orders, default=-1)

    def written(self, equation: Equation) -> Node:
        """The equation in the unknowns alone, each read wherever the equation holds."""
        node = equation.residual if equation.written is None else equation.written
        replacements: dict[Reading, Node] = {}
        for leaf in self.readings(node):
            name, orders = leaf.field
            if name in self.explicit:
                replacements[leaf] = self.explicit[name]
                for axis in repeated(orders):
                    replacements[leaf] = call("diff", replacements[leaf], Symbol(self.coordinates[axis]))
            else:
                replacements[leaf] = self.reading(name, *repeated(orders))
        return substitute(node, replacements)

    def expanded(self, node: Node) -> Node:
        """With each `diff` worked out, on each side of any jump."""
        if not isinstance(node, Call):
            return node
        arguments = [self.expanded(argument) for argument in node.arguments]
        if node.function == "diff":
            return self.along(arguments[0], self.coordinates.index(cast(Symbol, arguments[1]).name))
        return call(node.function, *arguments)

    def along(self, node: Node, axis: int) -> Node:
        return differentiate(
            node, axis, self.coordinates[axis], self.problem.scope.axes_of, across_steps=True
        )

    def holds(self, equation: Equation) -> Node:
        """1 where an equation in the interior holds, and 0 elsewhere."""
        mask: Node = inside(equation.part, len(self.coordinates)) if equation.part else 1.0
        for axis, (low, high) in equation.spans.items():
            x = Symbol(self.coordinates[axis])
            if [low, high] != self.problem.domain[x.name]:
                within = call("*", call("step", call("-", x, low)), call("step", call("-", high, x)))
                mask = call("*", mask, within)
        return mask

    def _take_explicit(self, written: Node, nowhere_zero: Callable[[Node], bool]) -> bool:
        """Solve the equation for an output that it holds as a plain term, if it has first order at most."""
        node = self.expanded(written)
        if self.order(node) > 1:
            return False
        for name in self._without_second_derivative():
            own = self.reading(name)
            slope = partial(node, own)
            differentiated = any(leaf.field.name == name and leaf != own for leaf in self.readings(node))
            if differentiated or self.readings(slope) or not nowhere_zero(slope):
                continue
            formula = root(node, own)
            earlier = [leaf for other in self.explicit.values() for leaf in self.readings(other)]
            if any(leaf.field.name == name and leaf != own for leaf in earlier):
                continue
            self.explicit = {key: substitute(other, {own: formula}) for key, other in self.explicit.items()}
            self.explicit[name] = formula
            return True
        return False

    def _without_second_derivative(self) -> list[str]:
        readings = [leaf for equation in self.problem.equations for leaf in equation.readings]
        second = {leaf.field.name for leaf in readings if self.order(leaf) > 1}
        return [name for name in self.problem.outputs if name not in second]


def repeated(orders: Sequence[int]) -> list[int]:
    """Each axis, as often as it is differentiated along."""
    return [axis for axis, order in enumerate(orders) for _ in range(order)]


def root(node: Node, reading: Reading) -> Node:
    """The reading's value where an expression that is linear in it is zero."""
    return call("/", call("-", 0.0, substitute(node, {reading: 0.0})), partial(node, reading))
