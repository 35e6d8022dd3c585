"""Text to expression trees, by the names that an expression may use."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from opnet.errors import UserError, suggest
from opnet.fields import MAX_ORDER, Field
from opnet.geometry.box import rounding
from opnet.geometry.domain import Bounds, spatial_axes
from opnet.problem.calculus import Calculus
from opnet.problem.expression import (
    BINARY,
    EXTREMES,
    UNARY,
    Node,
    Pins,
    Reading,
    Symbol,
    call,
    derivative,
    inside,
    leaves,
    name_of,
    normal,
    substitute,
    total,
    unpinned,
)
from opnet.problem.syntax import GRAMMAR, MAX_CHARACTERS, NUMBER, Syntax

OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
# Derivatives as books write them: dT/dt, d2T/dx2, d^2T/dx^2 and x''.
QUOTIENT = re.compile(
    r"(?<!\w)[d\u2202](?:\^|\*\*)?(?P<order>[2-4]?) ?(?P<name>\w+) ?/ ?[d\u2202](?P<along>\w)"
)
PRIMED = re.compile(r"\b(?P<name>\w+)(?P<primes>'+)")
#: Functions that are written with others, so that nothing but the parser needs to know them.
DERIVED: dict[str, Callable[[Node], Node]] = {
    "ln": lambda x: call("log", x),
    "sign": lambda x: call("-", call("step", x), call("step", call("*", -1.0, x))),
}
ARGUMENT_COUNTS = {**dict.fromkeys([*UNARY, *DERIVED], 1), **dict.fromkeys(BINARY, 2)}
FUNCTION_NAMES = [*ARGUMENT_COUNTS, *EXTREMES, "diff"]


def read_field(word: str, names: Collection[str], coordinates: Sequence[str]) -> Field | None:
    """The field that `u`, `u_xt` or `u_time` stands for, if it is one of `names` or a derivative of one."""
    if word in names:
        return Field(word, (0,) * len(coordinates))
    for name in sorted(names, key=len, reverse=True):
        if word.startswith(f"{name}_") and (axes := _split(word[len(name) + 1 :], coordinates)):
            if len(axes) > MAX_ORDER:
                raise UserError(f"'{word}' is a derivative of order {len(axes)}; the limit is {MAX_ORDER}.")
            return Field(name, tuple(map(axes.count, coordinates)))
    return None


def _split(subscript: str, coordinates: Sequence[str]) -> list[str] | None:
    """The coordinates that spell the subscript, where one's name may be the start of another's."""
    spelled: dict[int, list[str]] = {0: []}
    for start in range(len(subscript)):
        for name in coordinates:
            if start in spelled and subscript.startswith(name, start):
                spelled.setdefault(start + len(name), [*spelled[start], name])
    return spelled.get(len(subscript))


@dataclass(frozen=True)
class Scope(Calculus):
    """The names that an expression may use.

    `values` maps plain names to what they stand for, and `axes_of` maps functions to their axes.
    `extremes` maps ("min" or "max", a node) to what that extreme over the whole domain stands for.
    `withheld` maps names that the problem has, but that cannot be used here, to the reason.
    Where there are `outputs`, an expression may also use normals, `parts` and `definitions` as written.
    `fitted` maps functions to the expressions that are written in their place.
    """

    values: Mapping[str, Node]
    domain: Bounds = field(default_factory=dict)
    axes_of: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    extremes: Mapping[tuple[str, Node], Node] = field(default_factory=dict)
    withheld: Mapping[str, str] = field(default_factory=dict)
    outputs: Collection[str] = ()
    parts: Collection[str] = ()
    definitions: Mapping[str, Node] = field(default_factory=dict)
    fitted: Mapping[str, Node] = field(default_factory=dict)

    def parse(self, text: Any) -> Node:
        return self.expanded(self.as_written(text))

    def as_written(self, text: Any) -> Node:
        """The tree in which `diff(a, x)` is still a call, with the arguments `a` and `Symbol("x")`."""
        if isinstance(text, bool) or not isinstance(text, str | int | float):
            raise UserError(f"Expected a number or an expression, found {text!r}.")
        reader = Reader(self, str(text))
        reader.refuse_other_notation()
        tree = reader.tree(reader.read)
        read = [leaf for leaf in leaves(tree) if isinstance(leaf, Reading) and name_of(leaf) in self.fitted]
        return substitute(tree, {leaf: self._written_out(leaf) for leaf in read}) if read else tree

    def _written_out(self, reading: Reading) -> Node:
        node = derivative(self.fitted[reading.field.name], reading.field.orders, self.domain, {})
        return self.held(node, reading.pins)

    def number(self, text: Any) -> float:
        node = self.parse(text)
        if not isinstance(node, float):
            raise UserError(f"'{text}' must be a fixed number, but it depends on {name_of(leaves(node)[0])}.")
        return node

    def interval(self, ends: Any) -> list[float]:
        if not isinstance(ends, list) or len(ends) != 2:
            raise UserError(f"Expected [low, high], found {ends!r}.")
        low, high = map(self.number, ends)
        if not low < high:
            raise UserError(f"The low end, {low:.15g}, must be below the high end, {high:.15g}.")
        return [low, high]

    def inside(self, coordinate: str, value: float) -> float:
        """The position, moved onto an end of the domain that it misses only by rounding."""
        low, high = self.domain[coordinate]
        for end in (low, high):
            if abs(value - end) <= rounding(low, high):
                return end
        if not low < value < high:
            raise UserError(f"{coordinate} = {value:.15g} is outside the domain, [{low:.15g}, {high:.15g}].")
        return value


class Reader(Syntax):
    def __init__(self, scope: Scope, text: str) -> None:
        super().__init__(text)
        self.scope = scope

    def refuse_other_notation(self) -> None:
        scope, meant = self.scope, {}
        for found in QUOTIENT.finditer(self.text[:MAX_CHARACTERS]):
            declared = found[0].partition("/")[0].strip() in {*scope.values, *scope.axes_of}
            if found["name"] in scope.axes_of and found["along"] in scope.domain and not declared:
                meant[found["name"]] = found["along"] * int(found["order"] or 1)
        for found in PRIMED.finditer(self.text[:MAX_CHARACTERS]):
            if axes := scope.axes_of.get(found["name"]):
                meant[found["name"]] = list(scope.domain)[axes[0]] * len(found["primes"])
        if meant:
            name, letters = next(iter(meant.items()))
            raise UserError(f"A derivative is written with a subscript, as in {name}_{letters}.")

    def read(self, syntax: ast.expr) -> Node:
        match syntax:
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return call(OPERATORS[type(op)], self.read(left), self.read(right))
            case ast.UnaryOp(op, operand):
                return call("*", -1.0 if isinstance(op, ast.USub) else 1.0, self.read(operand))
            case ast.Name(word):
                return self.name(self.word(word))
            case ast.Call(ast.Name(word), arguments, []):
                if self.word(word) == "inside" and self.is_free("inside"):
                    return self.inside(arguments)
                return self.apply(self.word(word), [self.read(a) for a in arguments])
        raise UserError(f"It is not arithmetic. {GRAMMAR}")

    def is_free(self, word: str) -> bool:
        """Whether a word keeps its built-in meaning here: names that the problem declares come first."""
        scope = self.scope
        return bool(scope.outputs) and word not in {*scope.values, *scope.axes_of, *scope.definitions}

    def inside(self, arguments: list[ast.expr]) -> Node:
        match arguments:
            case [ast.Name(placeholder)]:
                if (part := self.word(placeholder)) not in self.scope.parts:
                    raise UserError(f"Unknown part '{part}'. {suggest(part, self.scope.parts)}")
                return inside(part, len(self.scope.domain))
        raise UserError("'inside' takes the name of one part. Name the part under 'parts' first.")

    def derived(self, word: str) -> Node | None:
        """A definition or a derivative of one, a normal, or a derivative along the normal."""
        scope, coordinates = self.scope, list(self.scope.domain)
        if found := read_field(word, scope.definitions, coordinates):
            node = scope.definitions[found.name]
            for letter, order in zip(coordinates, found.orders, strict=True):
                for _ in range(order):
                    node = call("diff", node, Symbol(letter))
            return node
        space = spatial_axes(coordinates) if scope.outputs else ()
        normals = {coordinates[axis]: normal(axis, len(coordinates)) for axis in space}
        if word[0] == "n" and word[1:] in normals:
            return normals[word[1:]]
        stem = word.removesuffix("_n")
        functions = [*scope.axes_of, *scope.definitions]
        if not normals or stem == word or not read_field(stem, functions, coordinates):
            return None
        node = self.name(stem)
        return total(call("*", scope.expanded(call("diff", node, Symbol(x))), n) for x, n in normals.items())

    def name(self, word: str) -> Node:
        scope = self.scope
        if re.fullmatch(NUMBER, word):
            return call("*", float(word), 1.0)
        if word in scope.values:
            return scope.values[word]
        if word in scope.domain:
            return Symbol(word)
        if word in scope.definitions:
            return scope.definitions[word]
        if found := self.field(word):
            return unpinned(found)
        if word in scope.withheld:
            raise UserError(f"'{word}' {scope.withheld[word]}.")
        if (derived := self.derived(word)) is not None:
            return derived
        if word in scope.parts:
            raise UserError(f"'{word}' is a part. For 1 in it and 0 elsewhere, write inside({word}).")
        if word in ("pi", "π"):
            return math.pi
        if word in FUNCTION_NAMES:
            raise UserError(f"'{word}' is a function: write {word}(...).")
        derivatives = [f"{n}_{c * k}" for n in scope.axes_of for c in scope.domain for k in (1, 2)]
        known = [*scope.values, *scope.domain, *scope.axes_of, *scope.definitions, *derivatives]
        raise UserError(f"Unknown name '{word}'. {suggest(word, [*known, 'pi', *FUNCTION_NAMES])}")

    def field(self, word: str) -> Field | None:
        found = read_field(word, self.scope.axes_of, list(self.scope.domain))
        if found is None:
            return None
        for axis, letter in enumerate(self.scope.domain):
            if found.orders[axis] and axis not in self.scope.axes_of[found.name]:
                raise UserError(
                    f"'{word}' differentiates {found.name} along {letter}, on which it does not depend."
                )
        return found

    def apply(self, word: str, arguments: list[Node]) -> Node:
        scope = self.scope
        if word not in scope.values and word not in scope.domain and not self.field(word):
            if word not in scope.withheld and (derived := self.derived(word)) is not None:
                every = tuple(range(len(scope.domain)))
                return scope.held(scope.expanded(derived), self.pins(word, every, arguments))
            if count := ARGUMENT_COUNTS.get(word):
                if len(arguments) != count:
                    noun = "argument" if count == 1 else "arguments"
                    raise UserError(f"'{word}' takes {count} {noun}, not {len(arguments)}.")
                return DERIVED[word](*arguments) if word in DERIVED else call(word, *arguments)
            if word in EXTREMES:
                if len(arguments) == 1 and (word, arguments[0]) in scope.extremes:
                    return scope.extremes[word, arguments[0]]
                if len(arguments) < 2:
                    raise UserError(f"'{word}' takes 2 or more arguments, not {len(arguments)}.")
                return reduce(lambda a, b: call(word, a, b), arguments)
            if word == "diff":
                return self.diff(arguments)
        function = self.name(word)
        if not isinstance(function, Reading):
            raise UserError(f"'{word}' is not a function, so it takes no arguments. For a product, write *.")
        return Reading(function.field, self.pins(word, scope.axes(function), arguments))

    def diff(self, arguments: list[Node]) -> Node:
        coordinates = [Symbol(name) for name in self.scope.domain]
        if len(arguments) != 2 or arguments[1] not in coordinates:
            raise UserError("'diff' takes 2 arguments, an expression and a coordinate: diff(k * T_x, x).")
        return call("diff", *arguments)

    def pins(self, word: str, axes: tuple[int, ...], arguments: list[Node]) -> Pins:
        coordinates = list(self.scope.domain)
        form = f"{word}({', '.join(coordinates[axis] for axis in axes)})"
        if len(arguments) != len(axes):
            times = f" To multiply, write {word} * (...)." if len(arguments) == 1 else ""
            raise UserError(
                f"'{word}' takes {len(axes)} argument(s), as in {form}, not {len(arguments)}.{times}"
            )
        pins: list[float | None] = [None] * len(coordinates)
        for axis, argument in zip(axes, map(self.scope.expanded, arguments), strict=True):
            if isinstance(argument, float):
                pins[axis] = self.scope.inside(coordinates[axis], argument)
            elif argument != Symbol(coordinates[axis]):
                raise UserError(f"Each argument of {form} must be that coordinate itself or a fixed number.")
        return tuple(pins)
