"""Quantities: the numbers that a problem file asks for, such as a drag or a hottest temperature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opnet.errors import UserError
from opnet.geometry.domain import REST, Place, spatial_axes
from opnet.problem.entries import mapping
from opnet.problem.expression import Leaf, Node, Reading, Symbol, leaves, normal_axis
from opnet.problem.parser import Scope
from opnet.problem.places import on_box, read_place

REDUCTIONS = ["integral", "mean", "max", "min"]


class Quantity(NamedTuple):
    """`kind` is one of `REDUCTIONS`, taken over space in all the `places` together, or else "point".

    A point quantity has no places: each reading in its expression is pinned on every axis of space.
    """

    kind: str
    expression: Node
    places: list[Place]


def read_quantity(entry: Any, scope: Scope, taken: tuple[Place, ...], is_box: bool) -> Quantity:
    """`taken` is the boundary that the equations name."""
    space = spatial_axes(scope.domain)
    if not isinstance(entry, dict):
        expression = scope.parse(entry)
        if any(_ranges(leaf, scope, space) for leaf in leaves(expression)):
            raise UserError(
                f"It varies in space. Read it at a point, or write {{KIND: {entry}}} "
                f"with one of {', '.join(REDUCTIONS)}."
            )
        return Quantity("point", expression, [])
    kinds = [key for key in mapping(entry, [*REDUCTIONS, "boundary", "region"]) if key in REDUCTIONS]
    if len(kinds) != 1:
        raise UserError(f"It needs exactly one of {', '.join(REDUCTIONS)}.")
    if not space:
        raise UserError(f"'{kinds[0]}' is taken over space, and the domain has no coordinate but time.")
    expression, (boundary, part) = scope.parse(entry[kinds[0]]), read_place(entry, scope)
    extent: list[Any] = [(low, high) for low, high in scope.domain.values()]
    readings = [leaf for leaf in leaves(expression) if isinstance(leaf, Reading)]
    outputs = [leaf for leaf in readings if leaf.field.name in scope.outputs] or readings
    held = [a for a in space if outputs and all(leaf.pins[a] is not None for leaf in outputs)]
    for axis in held:
        extent[axis] = outputs[0].pins[axis]
    if held and boundary:
        raise UserError("Its expression names a face, so it cannot have a 'boundary' too.")
    if held:
        expression = scope.held(expression, tuple(x if a in held else None for a, x in enumerate(extent)))
    if not boundary and len(held) != 1 and any(normal_axis(leaf) is not None for leaf in readings):
        raise UserError("A normal exists only on a boundary. Add 'boundary: NAME'.")
    place = Place(tuple(extent), boundary, part, taken if REST in boundary else ())
    places = on_box(place, scope.domain) if is_box else [place]
    if not places:
        raise UserError("The equations name all of the boundary, so 'rest' is empty.")
    return Quantity(kinds[0], expression, places)


def _ranges(leaf: Leaf, scope: Scope, axes: Sequence[int]) -> bool:
    """Whether the leaf varies along one of these axes."""
    if isinstance(leaf, Symbol):
        return any(leaf.name == list(scope.domain)[axis] for axis in axes)
    return any(leaf.pins[axis] is None and axis in scope.axes(leaf) for axis in axes)
