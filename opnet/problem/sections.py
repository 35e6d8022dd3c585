"""The sections of a problem file that declare names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from opnet.errors import UserError
from opnet.problem.entries import blaming, listed, mapping
from opnet.problem.expression import Node, Symbol
from opnet.problem.parser import Scope

KEYS = [
    "domain",
    "constants",
    "inputs",
    "parts",
    "shape",
    "outputs",
    "define",
    "equations",
    "quantities",
    "guess",
    "reference",
    "record",
    "loss",
    "name",
    "folder",
]
MAX_CHAIN = 20
MAX_DEFINITIONS = MAX_QUANTITIES = 100


def read_sections(file: Mapping[str, Any]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """The parts of the file that declare names, and the outputs."""
    sections = {}
    for key in ("domain", "constants", "inputs", "parts", "define", "quantities"):
        with blaming(f"'{key}'"):
            sections[key] = mapping(file.get(key))
    with blaming("the problem file"):
        outputs = listed(mapping(file, KEYS, ["domain", "outputs", "equations"])["outputs"])
        if not outputs:
            raise UserError("'outputs' is empty.")
        declared = [name for key in ("domain", "constants", "inputs", "define") for name in sections[key]]
        for names in ([*declared, *outputs], list(sections["parts"]), list(sections["quantities"])):
            _check_names(names)
        for key, most in (("define", MAX_DEFINITIONS), ("quantities", MAX_QUANTITIES)):
            if len(sections[key]) > most:
                raise UserError(f"'{key}' has {len(sections[key])} entries; the limit is {most}.")
    coordinates = list(sections["domain"])
    if not 1 <= len(coordinates) <= 4 or not all(len(name) == 1 and name.isalpha() for name in coordinates):
        raise UserError(f"The domain needs one to four coordinates of one letter each, not {coordinates}.")
    return sections, outputs


def _check_names(names: list[Any]) -> None:
    for name in names:
        if ":" in str(name):
            raise UserError(f"YAML needs a space after the colon in '{name}'.")
        if not (isinstance(name, str) and name.isidentifier()):
            raise UserError(
                f"{name!r} is not a name. A name is a letter and then letters, digits or _. "
                "Outputs are listed as [u, v], and decimals are written with a point."
            )
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(
                f"'{name}' is declared twice among the coordinates, constants, inputs and outputs, "
                "or under 'define'."
            )


class Constants(Mapping[str, Node]):
    """Constants by name, each read when it is first needed, so that they may come in any order.

    One with a guess is unknown, and stands for itself.
    """

    def __init__(self, entries: dict[str, Any], withheld: Mapping[str, str]) -> None:
        self.entries, self.scope = entries, Scope(self, withheld=withheld)
        self.waiting = 0
        self.nodes: dict[str, Node | None] = {}
        self.guesses: dict[str, float] = {}

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            entry, self.nodes[name] = self.entries[name], None
            if self.waiting == MAX_CHAIN:
                raise UserError(
                    f"More than {MAX_CHAIN} constants wait on later ones. Define '{name}' earlier."
                )
            self.waiting += 1
            with blaming(f"constant '{name}'"):
                if isinstance(entry, dict):
                    self.guesses[name] = self.scope.number(mapping(entry, ["guess"], ["guess"])["guess"])
                self.nodes[name] = Symbol(name) if name in self.guesses else self.scope.parse(entry)
            self.waiting -= 1
        if (node := self.nodes[name]) is None:
            raise UserError(f"'{name}' is defined in terms of itself.")
        return node

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def with_definitions(scope: Scope, entries: Mapping[str, Any]) -> Scope:
    later = dict.fromkeys(entries, "is not yet defined here. A definition may use only earlier ones")
    for name, text in entries.items():
        with blaming(f"definition '{name}'"):
            written = replace(scope, withheld=later).as_written(text)
            scope.expanded(written)
        scope = replace(scope, definitions={**scope.definitions, name: written})
        del later[name]
    return scope
