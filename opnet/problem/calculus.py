"""Working out `diff`, and reading an expression on a face, given what each field depends on."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, cast

from opnet.errors import UserError
from opnet.geometry.domain import Bounds, spatial_axes
from opnet.problem.expression import (
    Call,
    Node,
    Pins,
    Reading,
    Symbol,
    call,
    differentiate,
    leaves,
    name_of,
    normal_axis,
    part_of,
    substitute,
    walk,
)


class Calculus:
    """`axes_of` maps functions to their axes, and `outputs` are those that are solved for."""

    domain: Bounds
    axes_of: Mapping[str, tuple[int, ...]]
    outputs: Collection[str]

    def expanded(self, node: Node) -> Node:
        """The same expression with each `diff` worked out by the chain rule, so that it can be evaluated."""
        if not isinstance(node, Call):
            return node
        arguments = [self.expanded(argument) for argument in node.arguments]
        if node.function != "diff":
            return call(node.function, *arguments)
        inner, letter = arguments[0], cast(Symbol, arguments[1]).name
        axis = list(self.domain).index(letter)
        if letter != "t" and any(normal_axis(leaf) is not None for leaf in leaves(inner)):
            raise UserError("A normal cannot be differentiated. Take it out of the 'diff'.")
        flux = letter != "t" and self._is_flux(inner)
        if not flux and letter != "t" and any(map(part_of, leaves(inner))):
            raise UserError("'inside' can be differentiated only within a flux, as in diff(k * T_x, x).")
        slope = differentiate(inner, axis, letter, self.axes_of, across_steps=flux)
        # People write diff(u(1, t), x) for the slope at that end. Taking it as zero would drop the term.
        held = [leaf for leaf in leaves(inner) if isinstance(leaf, Reading) and leaf.pins[axis] is not None]
        if held and slope == 0.0:
            raise UserError(
                f"'diff' along {letter} is zero here, since {letter} is held fixed inside it. For the "
                f"slope at that point, write {held[0].field.name}_{letter}(...)."
            )
        return slope

    def _is_flux(self, node: Node) -> bool:
        """Whether it involves the outputs, while the places at which it jumps do not."""
        solved = [any(name_of(leaf) in self.outputs for leaf in leaves(n)) for n in (node, *_steps(node))]
        return solved[0] and not any(solved[1:])

    def jumps(self, written: Node) -> bool:
        """Whether a `diff` is taken across a step or a part's edge, where only a weak form gives it sense."""
        for node in walk(written):
            if not isinstance(node, Call) or node.function != "diff" or node.arguments[1] == Symbol("t"):
                continue
            inner, letter = self.expanded(node.arguments[0]), cast(Symbol, node.arguments[1]).name
            axis = list(self.domain).index(letter)
            slopes = (differentiate(s, axis, letter, self.axes_of, across_steps=True) for s in _steps(inner))
            if any(map(part_of, leaves(inner))) or any(slope != 0.0 for slope in slopes):
                return True
        return False

    def axes(self, reading: Reading) -> tuple[int, ...]:
        """The axes on which a field depends. Parts and normals depend on all of space."""
        return self.axes_of.get(reading.field.name, spatial_axes(self.domain))

    def held(self, node: Node, pins: Pins) -> Node:
        """An expanded expression with these coordinates fixed. On a face of the box, normals are numbers."""
        moved: dict[Any, Node] = {
            Symbol(name): pin for name, pin in zip(self.domain, pins, strict=True) if pin is not None
        }
        for leaf in leaves(node):
            if isinstance(leaf, Reading):
                own = (pins[a] if p is None and a in self.axes(leaf) else p for a, p in enumerate(leaf.pins))
                moved[leaf] = self.on_face(Reading(leaf.field, tuple(own)))
        return substitute(node, moved)

    def on_face(self, reading: Reading) -> Node:
        """The same reading, or its value if it is a normal that is read on just one face of the box."""
        ends = list(self.domain.values())
        faces = [axis for axis in spatial_axes(self.domain) if reading.pins[axis] in ends[axis]]
        if (axis := normal_axis(reading)) is None or len(faces) != 1:
            return reading
        if axis != faces[0]:
            return 0.0
        return -1.0 if reading.pins[axis] == ends[axis][0] else 1.0


def _steps(node: Node) -> list[Node]:
    return [part.arguments[0] for part in walk(node) if isinstance(part, Call) and part.function == "step"]
