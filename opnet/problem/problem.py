"""A problem, read from its file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Signature
from opnet.errors import UserError
from opnet.problem.entries import blaming, listed, mapping
from opnet.problem.equations import Equation, read_equations
from opnet.problem.expression import Node, Reading, Symbol
from opnet.problem.inputs import Input, Sample, read_input
from opnet.problem.parser import Scope
from opnet.problem.structure import with_periodic_slopes

KEYS = [
    "domain",
    "constants",
    "inputs",
    "outputs",
    "equations",
    "reference",
    "record",
    "loss",
    "name",
    "folder",
]
DOUBLE = torch.zeros((), dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Problem:
    """`constants` holds the known ones, and `unknowns` the first guess of each that is to be fitted."""

    domain: dict[str, list[float]]
    constants: dict[str, float]
    unknowns: dict[str, float]
    inputs: dict[str, Input]
    outputs: list[str]
    equations: list[Equation]

    @property
    def signature(self) -> Signature:
        return Signature(
            self.domain, {name: item.sensors for name, item in self.inputs.items()}, self.outputs
        )

    @property
    def drawable(self) -> bool:
        return all(item.drawable for item in self.inputs.values())

    def draw(self, count: int, generator: torch.Generator, like: Tensor = DOUBLE) -> Sample:
        return Sample({name: item.draw(count, generator, like) for name, item in self.inputs.items()})

    def through(self, values: Mapping[str, Tensor]) -> Sample:
        """The cases that have these values at the sensors."""
        return Sample({name: item.through(values[name]) for name, item in self.inputs.items()})


class _Constants(Mapping[str, Node]):
    """Constants by name, each read when it is first needed, so that they may come in any order."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries
        self.nodes: dict[str, Node | None] = {}
        self.guesses: dict[str, float] = {}

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            entry, self.nodes[name] = self.entries[name], None
            with blaming(f"constant '{name}'"):
                if isinstance(entry, dict):
                    self.guesses[name] = Scope(self).number(mapping(entry, ["guess"], ["guess"])["guess"])
                self.nodes[name] = Symbol(name) if name in self.guesses else Scope(self).parse(entry)
        if (node := self.nodes[name]) is None:
            raise UserError(f"'{name}' is defined in terms of itself.")
        return node

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def read_problem(file: Mapping[str, Any]) -> Problem:
    with blaming("the problem file"):
        mapping(file, KEYS, ["domain", "outputs", "equations"])
        sections = {key: mapping(file.get(key)) for key in ("domain", "constants", "inputs")}
        outputs = listed(file["outputs"])
        _check_names([*sections["domain"], *sections["constants"], *sections["inputs"], *outputs])
    constants = _Constants(sections["constants"])
    values = dict(constants)
    if not 1 <= len(sections["domain"]) <= 4 or any(len(name) > 1 for name in sections["domain"]):
        raise UserError(
            f"The domain needs one to four coordinates of one letter each, not {list(file['domain'])}."
        )
    domain = {}
    for name, ends in sections["domain"].items():
        with blaming(f"the domain of {name}"):
            domain[name] = Scope(values).interval(ends)
    known = {name: value for name, value in values.items() if isinstance(value, float)}
    inputs = {}
    for name, entry in sections["inputs"].items():
        with blaming(f"input '{name}'"):
            inputs[name] = read_input(name, entry, Scope(known, domain))
    scalars = {name: Symbol(name) for name, item in inputs.items() if not item.axes}
    axes_of = {name: item.axes for name, item in inputs.items() if item.axes}
    axes_of.update(dict.fromkeys(outputs, tuple(range(len(domain)))))
    equations = read_equations(file["equations"], Scope({**values, **scalars}, domain, axes_of), outputs)
    problem = Problem(
        domain, known, constants.guesses, inputs, outputs, with_periodic_slopes(equations, domain)
    )
    _check_use(problem)
    return problem


def _check_names(names: list[Any]) -> None:
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise UserError(
                f"{name!r} is not a name. Use letters, digits and _, and quote one that YAML reads "
                "as something else, such as 'on' or 'NO'."
            )
        if names.count(name) > 1:
            raise UserError(
                f"'{name}' is declared twice among the coordinates, constants, inputs and outputs."
            )


def _check_use(problem: Problem) -> None:
    used = set()
    for equation in problem.equations:
        for leaf in equation.leaves:
            used.add(name := leaf.field.name if isinstance(leaf, Reading) else leaf.name)
            if isinstance(leaf, Reading) and name in problem.inputs:
                with blaming(f"equation '{equation.name}', which differentiates input '{name}'"):
                    problem.inputs[name].derivative(leaf.field.orders)
    for kind, names in (("Output", problem.outputs), ("The unknown constant", problem.unknowns)):
        for name in names:
            if name not in used:
                raise UserError(f"{kind} '{name}' is in no equation. Use it in one, or remove it.")
    for name, item in problem.inputs.items():
        if (
            item.drawable
            and not item.draw(64, torch.Generator().manual_seed(0), DOUBLE).at_sensors().isfinite().all()
        ):
            raise UserError(f"Input '{name}' is not finite for some draws. Check its formula and transform.")
