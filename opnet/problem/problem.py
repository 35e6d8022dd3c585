"""A problem, read from its file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Signature
from opnet.errors import UserError
from opnet.fields import Field, Fields, Points
from opnet.geometry.box import Box
from opnet.geometry.domain import Place
from opnet.problem.declarations import read_input, read_unknown_function
from opnet.problem.entries import blaming, mapping
from opnet.problem.equations import Equation, named_boundary, on_faces, read_equations
from opnet.problem.expression import (
    Node,
    Reading,
    Symbol,
    derivative,
    evaluate,
    leaves,
    name_of,
    normal_axis,
    part_of,
    substitute,
)
from opnet.problem.inputs import Input, Sample
from opnet.problem.parser import Scope
from opnet.problem.parts import check_place, check_points, check_shape, read_shape
from opnet.problem.quantities import Quantity, read_quantity
from opnet.problem.ranges import Range, unit_corners
from opnet.problem.sections import Constants, read_sections, with_definitions
from opnet.problem.shape import Shape
from opnet.problem.structure import with_periodic_slopes
from opnet.problem.unknowns import Fitted, Unknown

#: Room for every corner and end of four ranges, and for every corner of five.
MOST_CORNERS = 32
DOUBLE = torch.zeros((), dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Problem:
    """`constants` holds the known ones, and `unknowns` those that are still to be fitted.

    Once they are `fitted`, their values stand in the equations, and the numbers are among the `constants`.

    `guess` has, for some outputs, the expression from which a nonlinear solve starts. `reference` names
    the user's own solver, whose file is looked for in `folder`. `shape` is None for a box without parts.
    `scope` reads any further expression in the problem's names.
    """

    domain: dict[str, list[float]]
    constants: dict[str, float]
    unknowns: dict[str, Unknown]
    inputs: dict[str, Input]
    outputs: list[str]
    equations: list[Equation]
    guess: dict[str, Node] = field(default_factory=dict)
    reference: str | None = None
    folder: Path = Path()
    shape: Shape | None = None
    quantities: dict[str, Quantity] = field(default_factory=dict)
    scope: Scope = field(default_factory=lambda: Scope({}))
    fitted: dict[str, Unknown] = field(default_factory=dict)

    @property
    def needs_mesh(self) -> str | None:
        """Why a method for plain boxes would solve some other problem, if it would."""
        if self.shape and not self.shape.is_box:
            return "it is posed on a shape"
        for equation in self.equations:
            if _names_parts(equation):
                return f"equation '{equation.name}' refers to a part"
            if equation.jumps:
                return f"equation '{equation.name}' differentiates across a step"
        return None

    @property
    def signature(self) -> Signature:
        return Signature(
            self.domain, {name: item.sensors for name, item in self.inputs.items()}, self.outputs
        )

    @property
    def drawable(self) -> bool:
        return all(item.drawable for item in self.inputs.values())

    @property
    def idle_inputs(self) -> list[str]:
        """Those that nothing in the file reads."""
        nodes = [*(e.residual for e in self.equations), *(q.expression for q in self.quantities.values())]
        used = {name_of(leaf) for node in [*nodes, *self.guess.values()] for leaf in leaves(node)}
        return [
            name for name in self.inputs if name not in {*used, *(self.shape.inputs if self.shape else ())}
        ]

    def draw(self, count: int, generator: torch.Generator, like: Tensor = DOUBLE) -> Sample:
        return Sample({name: item.draw(count, generator, like) for name, item in self.inputs.items()})

    @property
    def ranges(self) -> dict[tuple[str, str], Range]:
        """Every scalar input and every number that a formula draws, by its input's name and its own."""
        return {(name, key): span for name, item in self.inputs.items() for key, span in item.ranges.items()}

    def at(self, unit: Tensor, generator: torch.Generator) -> Sample:
        """The cases at these places, (cases, len(ranges)) in [0, 1], of the ranges. Series are drawn."""
        columns = dict(zip(self.ranges, unit.unbind(1), strict=True))
        like, functions = unit.new_zeros(()), {}
        for name, item in self.inputs.items():
            numbers = {Symbol(key): span.at(columns[name, key]) for key, span in item.ranges.items()}
            functions[name] = item.given(numbers, len(unit), generator, like)
        return Sample(functions)

    def corners(self, generator: torch.Generator, most: int = MOST_CORNERS) -> Sample:
        """The cases at the corners and ends of the ranges. Without any range, it is one ordinary case."""
        return self.at(unit_corners(len(self.ranges), most), generator)

    def guessed(self, sample: Sample) -> Fields:
        """The guess for these cases, with its derivatives. An output without one is zero."""
        coordinates = list(self.domain)
        axes_of = {name: item.axes for name, item in self.inputs.items()}

        def at(points: Points, wanted: Field) -> Tensor:
            guess = self.guess.get(wanted.name, 0.0)
            node = derivative(guess, wanted.orders, coordinates, axes_of, across_steps=True)
            values = {leaf: sample.read(leaf, points, coordinates) for leaf in leaves(node)}
            return points.coords[0].new_zeros(len(sample), *points.shape) + evaluate(node, values)

        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            return {key: at(points, key) for key in wanted}

        return fields

    def through(self, values: Mapping[str, Tensor]) -> Sample:
        """The cases that have these values at the sensors."""
        return Sample({name: item.through(values[name]) for name, item in self.inputs.items()})


def _names_parts(equation: Equation) -> bool:
    """Whether it depends on parts. A normal that is left over lies on a plane inside the box."""
    marks = [leaf for leaf in equation.leaves if part_of(leaf) or normal_axis(leaf) is not None]
    return bool(equation.boundary or equation.part or marks)


def read_problem(file: Mapping[str, Any], fitted: Fitted | None = None) -> Problem:
    """`fitted` has the values of all of its unknowns, or of none."""
    sections, outputs = read_sections(file)
    entries = sections["constants"]
    functions = [name for name, entry in entries.items() if isinstance(entry, dict) and "over" in entry]
    varying = dict.fromkeys(
        [*sections["domain"], *sections["inputs"], *outputs, *functions],
        "varies, and only constants can be used here. Write such an expression out in the equations",
    )
    numbers = {name: entry for name, entry in entries.items() if name not in functions}
    constants = Constants(numbers, varying)
    values = dict(constants)
    domain = {}
    for name, ends in sections["domain"].items():
        with blaming(f"the domain of {name}"):
            domain[name] = Scope(values, withheld=varying).interval(ends)
    unknowns = {name: Unknown(name, guess, domain) for name, guess in constants.guesses.items()}
    for name in functions:
        with blaming(f"constant '{name}'"):
            unknowns[name] = read_unknown_function(
                name, entries[name], Scope(values, domain, withheld=varying)
            )
    written = {name: unknowns[name].expression(own["coefficients"]) for name, own in (fitted or {}).items()}
    settled = {Symbol(name): node for name, node in written.items()}
    values = {name: substitute(node, settled) for name, node in values.items()}
    known = {name: value for name, value in values.items() if isinstance(value, float)}
    withheld = varying | dict.fromkeys(values, "is to be fitted, so an input cannot depend on it")
    inputs = {}
    for name, entry in sections["inputs"].items():
        with blaming(f"input '{name}'"):
            inputs[name] = read_input(name, entry, Scope(known, domain, withheld=withheld))
    scalars = {name: Symbol(name) for name, item in inputs.items() if not item.axes}
    axes_of = {name: item.axes for name, item in inputs.items() if item.axes}
    unsolved = dict.fromkeys(outputs, "is an output; a guess has only coordinates, constants and inputs")
    guess_scope = Scope({**values, **scalars}, domain, axes_of, withheld=unsolved)
    guess = _read_guess(file.get("guess"), guess_scope, outputs, constants.guesses)
    axes_of = axes_of | dict.fromkeys(outputs, tuple(range(len(domain))))
    axes_of |= {name: tuple(map(list(domain).index, unknowns[name].over)) for name in functions}
    fixed = dict.fromkeys(withheld, "cannot be used here: a shape has only known constants and scalar inputs")
    shape = read_shape(file, sections["parts"], domain, Scope({**known, **scalars}, withheld=fixed))
    parts = list(shape.parts) if shape else []
    scope = Scope({**values, **scalars}, domain, axes_of, outputs=outputs, parts=parts, fitted=written)
    scope = with_definitions(scope, sections["define"])
    is_box = shape is None or shape.is_box
    equations = read_equations(file["equations"], scope, shape or Box(domain))
    quantities, taken = {}, named_boundary(equations)
    for name, entry in sections["quantities"].items():
        with blaming(f"quantity '{name}'"):
            quantities[name] = read_quantity(entry, scope, taken, is_box)
    if is_box:
        equations = _in_box(equations, scope)
    problem = Problem(
        domain,
        known,
        {} if fitted else unknowns,
        inputs,
        outputs,
        with_periodic_slopes(equations, domain),
        guess,
        None if functions else file.get("reference"),
        Path(str(file.get("folder") or ".")),
        shape,
        quantities,
        scope,
        {name: replace(unknowns[name], **own) for name, own in (fitted or {}).items()},
    )
    _check_use(problem)
    if shape and not shape.file:
        _check_places(problem, shape)
    return problem


def _in_box(equations: list[Equation], scope: Scope) -> list[Equation]:
    plain = []
    for equation in equations:
        with blaming(f"equation '{equation.name}' ({equation.text[:100]})"):
            plain += on_faces(equation, scope)
    return [
        e if isinstance(e.domain, Box) or _names_parts(e) else replace(e, domain=Box(scope.domain))
        for e in plain
    ]


def _read_guess(
    entry: Any, scope: Scope, outputs: list[str], unknowns: Mapping[str, float]
) -> dict[str, Node]:
    """In a guess, a constant that is to be fitted stands for its own first guess."""
    numbers = {Symbol(name): value for name, value in unknowns.items()}
    with blaming("'guess'"):
        return {
            name: substitute(scope.parse(text), numbers) for name, text in mapping(entry, outputs).items()
        }


def _check_places(problem: Problem, shape: Shape) -> None:
    """A shape that varies is checked at the corners and ends of its inputs' ranges."""
    unit = unit_corners(len(shape.inputs), MOST_CORNERS).unbind(1)
    spans = [span for name in shape.inputs for span in problem.inputs[name].ranges.values()]
    solids = shape.at({name: span.at(u) for name, span, u in zip(shape.inputs, spans, unit, strict=True)})
    check_shape(solids)
    entries = [
        (f"equation '{e.name}'", e.residual, [e.place]) for e in problem.equations if e.domain is shape
    ]
    entries += [(f"quantity '{name}'", q.expression, q.places) for name, q in problem.quantities.items()]
    checked: set[Place] = set()
    for entry, expression, places in entries:
        with blaming(entry):
            check_points(solids, expression, problem.scope)
            for place in places:
                if place not in checked and (place.boundary or place.part or not shape.is_box):
                    check_place(solids, place)
                checked.add(place)


def _check_use(problem: Problem) -> None:
    used = set()
    for equation in problem.equations:
        for leaf in equation.leaves:
            used.add(name := name_of(leaf))
            if isinstance(leaf, Reading) and name in problem.inputs:
                with blaming(f"equation '{equation.name}', which differentiates input '{name}'"):
                    problem.inputs[name].derivative(leaf.field.orders)
    for kind, names in (("Output", problem.outputs), ("The unknown constant", problem.unknowns)):
        for name in names:
            if name not in used:
                raise UserError(f"{kind} '{name}' is in no equation. Use it in one, or remove it.")
    for name, item in problem.inputs.items():
        generator = torch.Generator().manual_seed(0)
        if item.drawable and not item.draw(64, generator, DOUBLE).at_sensors().isfinite().all():
            raise UserError(f"Input '{name}' is not finite for some draws. Check its formula and transform.")
