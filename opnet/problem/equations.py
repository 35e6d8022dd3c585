"""An equation: where it holds, and its residual for anything that supplies fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from torch import Tensor

from opnet.errors import UserError, suggest
from opnet.fields import Field, Fields, Points
from opnet.geometry.box import Box
from opnet.geometry.domain import REST, Bounds, Domain, Place, Region, spatial_axes
from opnet.problem.entries import CUT_AT_COMMA, blaming, mapping
from opnet.problem.expression import (
    Leaf,
    Node,
    Pins,
    Reading,
    Symbol,
    call,
    leaves,
    normal_axis,
    partial,
    substitute,
    unpinned,
)
from opnet.problem.inputs import Sample
from opnet.problem.parser import Scope
from opnet.problem.places import on_box, read_place

MAX_EQUATIONS = 200
KEYS = ["eq", "where", "boundary", "region"]


@dataclass(frozen=True, eq=False)
class Equation:
    """`written` is the left side less the right, with each `diff` as a node; `residual` has them expanded.

    `spans` gives each free axis its interval. An equation that a solver makes up for itself needs neither
    `written` nor a `domain` with a boundary. `boundary`, `part` and `taken` are as in `Place`.
    If it `jumps`, it differentiates across a jump, and `residual` lacks the continuity of the flux.
    """

    name: str
    text: str
    residual: Node
    spans: dict[int, tuple[float, float]]
    coordinates: list[str]
    outputs: Sequence[str] = field(repr=False)
    domain: Domain = field(default=Box({}), repr=False)
    written: Node | None = field(default=None, repr=False)
    boundary: tuple[str, ...] = ()
    part: str | None = None
    taken: tuple[Place, ...] = field(default=(), repr=False)
    jumps: bool = False

    @cached_property
    def place(self) -> Place:
        """Where it holds. One that joins two places, as periodicity does, holds at the first of them."""
        pins = self.readings[0].pins
        extent = tuple(self.spans.get(axis, pin or 0.0) for axis, pin in enumerate(pins))
        return Place(extent, self.boundary, self.part, self.taken)

    @cached_property
    def region(self) -> Region:
        return self.domain.region(self.place)

    @cached_property
    def leaves(self) -> list[Leaf]:
        return leaves(self.residual)

    @cached_property
    def readings(self) -> list[Reading]:
        """Where and how the equation reads the outputs."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Reading) and leaf.field.name in self.outputs]

    @cached_property
    def slopes(self) -> dict[Reading, Node]:
        return {reading: partial(self.residual, reading) for reading in self.readings}

    @cached_property
    def pinned(self) -> list[int]:
        """The axes that every reading of an output holds fixed."""
        return [a for a in range(len(self.coordinates)) if all(r.pins[a] is not None for r in self.readings)]

    @property
    def kind(self) -> str:
        if any(self.coordinates[axis] == "t" for axis in self.pinned):
            return "initial"
        return "boundary" if self.pinned or self.boundary else "residual"

    @cached_property
    def _requests(self) -> dict[Pins, list[Field]]:
        requests: dict[Pins, list[Field]] = {}
        for reading in self.readings:
            requests.setdefault(reading.pins, []).append(reading.field)
        return requests

    def values(
        self, rule: Mapping[Pins, Points], outputs: Fields, sample: Sample, known: Mapping[Leaf, Tensor]
    ) -> dict[Leaf, Tensor]:
        """Every leaf at a quadrature rule's points, beside the `known` ones. They broadcast together."""
        values = dict(known)
        for pins, wanted in self._requests.items():
            values.update({Reading(key, pins): value for key, value in outputs(rule[pins], wanted).items()})
        for leaf in self.leaves:
            if leaf in values:
                continue
            if isinstance(leaf, Reading):
                values[leaf] = sample.functions[leaf.field.name].at(rule[leaf.pins], leaf.field.orders)
            else:
                values[leaf] = sample.read(leaf, rule[(None,) * len(self.coordinates)], self.coordinates)
        return values


def vanishing(name: str, field: Field, domain: Bounds) -> Equation:
    """The equation that an output, or a derivative of it, is zero throughout a box."""
    spans = {axis: (low, high) for axis, (low, high) in enumerate(domain.values())}
    return Equation(name, "", unpinned(field), spans, list(domain), [field.name])


def read_equations(entries: Any, scope: Scope, domain: Domain) -> list[Equation]:
    if isinstance(entries, str):
        entries = [entries]
    if isinstance(entries, list):
        entries = {f"equation_{number}": entry for number, entry in enumerate(entries, 1)}
    if not isinstance(entries, dict):
        raise UserError(
            f"'equations' must be a list, or lines of the form 'name: equation'; found {entries!r}."
        )
    if len(entries) > MAX_EQUATIONS:
        raise UserError(f"There are {len(entries)} equations; the limit is {MAX_EQUATIONS}.")
    equations = []
    for name, entry in entries.items():
        text = str(entry.get("eq", entry) if isinstance(entry, dict) else entry)
        with blaming(f"equation '{name}' ({text[:100]})"):
            if text.count("(") > text.count(")") and "=" not in text.rpartition("(")[2]:
                raise UserError(f"A bracket is not closed. {CUT_AT_COMMA}")
            if isinstance(entry, dict) and len(entry) == 1 and not set(KEYS) & set(entry):
                raise UserError(
                    "Write either 'name: equation' or '- equation', without both or a second colon."
                )
            if name in ("data", "total"):
                raise UserError(f"'{name}' is the name of another term of the loss. Choose a different one.")
            keys = mapping(entry, KEYS, ["eq"]) if isinstance(entry, dict) else {"eq": text}
            equations.append(_read_equation(str(name), keys, scope, domain))
    taken = named_boundary(equations)
    return [replace(e, taken=taken) if REST in e.boundary else e for e in equations]


def _read_equation(name: str, entry: Mapping[str, Any], scope: Scope, domain: Domain) -> Equation:
    if (text := str(entry["eq"])).count("=") != 1:
        raise UserError(f"An equation has exactly one '='; this has {text.count('=')}.")
    written = call("-", *map(scope.as_written, text.split("=")))
    residual = scope.expanded(written)
    if scope.definitions or scope.parts:
        written, residual = _at_its_face(written, residual, scope)
    coordinates = list(scope.domain)
    free: set[int] = set()
    for leaf in leaves(residual):
        if isinstance(leaf, Reading):
            free.update(axis for axis in scope.axes_of.get(leaf.field.name, ()) if leaf.pins[axis] is None)
        elif isinstance(leaf, Symbol) and leaf.name in coordinates:
            free.add(coordinates.index(leaf.name))
    spans = {coordinates[axis]: scope.domain[coordinates[axis]] for axis in sorted(free)}
    with blaming("'where'"):
        for coordinate, ends in mapping(entry.get("where")).items():
            if coordinate not in spans:
                raise UserError(f"'{coordinate}' does not range here. {suggest(str(coordinate), spans)}")
            spans[coordinate] = scope.interval(
                [scope.inside(coordinate, end) for end in scope.interval(ends)]
            )
    by_axis = {coordinates.index(coordinate): (low, high) for coordinate, (low, high) in spans.items()}
    boundary, part = read_place(entry, scope)
    equation = Equation(name, text, residual, by_axis, coordinates, list(scope.outputs), domain, written)
    equation = _checked(replace(equation, boundary=boundary, part=part, jumps=scope.jumps(written)))
    held = set(equation.pinned) & set(spatial_axes(coordinates))
    if held and boundary:
        raise UserError("It fixes a coordinate, so it cannot have a 'boundary' too. Narrow it with 'where'.")
    normals = [leaf for leaf in equation.leaves if normal_axis(leaf) is not None]
    if not normals or boundary:
        return equation
    if len(held) != 1:
        raise UserError("A normal exists only on a boundary. Write {eq: ..., boundary: NAME}.")
    pins = equation.readings[0].pins
    residual = substitute(residual, {leaf: scope.held(leaf, pins) for leaf in normals})
    return _checked(replace(equation, residual=residual, written=residual))


def _at_its_face(written: Node, residual: Node, scope: Scope) -> tuple[Node, Node]:
    """In `k * T_x(0, y)`, where the definition of k has an x, that x is 0 too."""
    readings = [
        leaf for leaf in leaves(residual) if isinstance(leaf, Reading) and leaf.field.name in scope.outputs
    ]
    by_axis = [{reading.pins[axis] for reading in readings} for axis in range(len(scope.domain))]
    held = scope.held(residual, tuple(pins.pop() if len(pins) == 1 else None for pins in by_axis))
    return (written, residual) if held == residual else (held, held)


def _checked(equation: Equation) -> Equation:
    # Taking the slopes now also refuses, by name, an equation whose derivatives are too large.
    if not equation.slopes:
        raise UserError(f"It says nothing about any output ({', '.join(equation.outputs)}).")
    return equation


def named_boundary(equations: Sequence[Equation]) -> tuple[Place, ...]:
    """The places on the boundary that equations name, by a part or by a fixed coordinate."""
    places = []
    for equation in equations:
        if equation.kind != "boundary":
            continue
        if names := tuple(name for name in equation.boundary if name != REST):
            places.append(Place(equation.place.extent, names))
        elif len(equation.pinned) == 1:
            (axis,), extent = equation.pinned, equation.place.extent
            for pin in dict.fromkeys(cast(float, reading.pins[axis]) for reading in equation.readings):
                places.append(Place((*extent[:axis], pin, *extent[axis + 1 :]), part=equation.part))
    return tuple(dict.fromkeys(places))


def on_faces(equation: Equation, scope: Scope) -> list[Equation]:
    """An equation on the boundary of a box, as one equation for each face, which every solver takes."""
    places = on_box(equation.place, scope.domain)
    if places == [equation.place]:
        return [equation]
    if not places:
        raise UserError("Other equations name all of the boundary, so 'rest' is empty.")
    equations = []
    for place in places:
        spans = {axis: span for axis, span in enumerate(place.extent) if isinstance(span, tuple)}
        pins = tuple(None if isinstance(span, tuple) else span for span in place.extent)
        face = ", ".join(
            f"{x} = {pin:g}" for x, pin in zip(scope.domain, pins, strict=True) if pin is not None
        )
        with blaming(f"the face {face}"):
            residual = scope.held(equation.residual, pins)
            moved = replace(equation, residual=residual, written=residual, spans=spans)
            equations.append(_checked(replace(moved, boundary=(), taken=(), jumps=False)))
    return equations
