"""Expression trees: building, evaluating and differentiating them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import MAX_ORDER, Field, Orders

MAX_NODES = 10_000
MAX_DEPTH = 150

Pins = tuple[float | None, ...]
"""For each coordinate, the value at which it is held, or None where it ranges."""


class Symbol(NamedTuple):
    """A coordinate, a scalar input, an unknown constant or a drawn number."""

    name: str


class Reading(NamedTuple):
    """A field, read where the coordinates range or are pinned: u_x(0, t)."""

    field: Field
    pins: Pins


class Call(NamedTuple):
    """One of `FUNCTIONS` on its arguments. In an equation as written, it may also be `diff`."""

    function: str
    arguments: tuple[Node, ...]
    size: int
    depth: int


Leaf = Symbol | Reading
Node = float | Leaf | Call


def name_of(leaf: Leaf) -> str:
    return leaf.name if isinstance(leaf, Symbol) else leaf.field.name


def unpinned(field: Field) -> Reading:
    return Reading(field, (None,) * len(field.orders))


# Parts and normals are read like fields. Their names are not valid ones, so they cannot meet the user's.
def inside(part: str, dimensions: int) -> Reading:
    return unpinned(Field(f"inside {part}", (0,) * dimensions))


def normal(axis: int, dimensions: int) -> Reading:
    return unpinned(Field(f"normal {axis}", (0,) * dimensions))


def part_of(leaf: Leaf) -> str | None:
    """The part, if the leaf is `inside(part)`."""
    kind, _, part = name_of(leaf).partition(" ")
    return part if part and kind == "inside" else None


def normal_axis(leaf: Leaf) -> int | None:
    """The axis, if the leaf is a component of the outward normal."""
    kind, _, axis = name_of(leaf).partition(" ")
    return int(axis) if axis and kind == "normal" else None


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    """The same function of two tensors, where one of them may be a plain number."""

    def apply(a: Any, b: Any) -> Tensor:
        a = a if isinstance(a, Tensor) else torch.full_like(b, a)
        return function(a, b if isinstance(b, Tensor) else torch.full_like(a, b))

    return apply


UNARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("sin", "cos", "tan", "exp", "log", "sqrt")},
    **{name: getattr(torch, name) for name in ("tanh", "sinh", "cosh", "abs")},
    **{name: getattr(torch, name) for name in ("asin", "acos", "atan", "erf")},
    # 1 / cosh(x) overflows in its gradient, far out on a soliton's tail.
    "sech": lambda x: 2 * torch.exp(-torch.logaddexp(x, -x)),
    "step": lambda x: (x >= 0).to(x.dtype),
}
BINARY = {"atan2": _of_two(torch.atan2)}
EXTREMES = {"min": _of_two(torch.minimum), "max": _of_two(torch.maximum)}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": pow,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {**UNARY, **BINARY, **EXTREMES, **ARITHMETIC}


def _positive(x: Tensor) -> Tensor:
    return x.masked_fill(x <= 0, torch.finfo(x.dtype).tiny ** 0.5)


def _within_one(x: Tensor) -> Tensor:
    limit = 1 - torch.finfo(x.dtype).eps
    return x.clamp(-limit, limit)


#: For training: an operator that is still learning may stray out of a function's range.
FORGIVING: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "sqrt": lambda x: _positive(x).sqrt(),
    "exp": lambda x: x.clamp(max=60).exp(),
    "sinh": lambda x: x.clamp(-60, 60).sinh(),
    "cosh": lambda x: x.clamp(-60, 60).cosh(),
    "log": lambda x: _positive(x).log(),
    "asin": lambda x: _within_one(x).asin(),
    "acos": lambda x: _within_one(x).acos(),
    "**": lambda x, power: (_positive(x) if isinstance(power, float) and power % 1 else x) ** power,
}


def call(function: str, *arguments: Node) -> Node:
    """Apply a function, working out at once whatever is only numbers, and dropping zeros and ones."""
    if all(isinstance(argument, float) for argument in arguments):
        value = FUNCTIONS[function](*(torch.tensor(number, dtype=torch.float64) for number in arguments))
        if not value.isfinite():
            numbers = " and ".join(f"{number:g}" for number in arguments)
            raise UserError(f"'{function}' of {numbers} is not a finite number.")
        return float(value)
    match function, *arguments:
        case ("+", 0.0, _) | ("*", 1.0, _):
            return arguments[1]
        case ("+" | "-", _, 0.0) | ("*" | "/" | "**", _, 1.0):
            return arguments[0]
        case ("/", _, 0.0):
            raise UserError("It divides by zero.")
        case ("*" | "/", 0.0, _) | ("*", _, 0.0):
            return 0.0
        case ("**", _, 0.0):
            return 1.0
    size = 1 + sum(getattr(argument, "size", 1) for argument in arguments)
    depth = 1 + max(getattr(argument, "depth", 0) for argument in arguments)
    if size > MAX_NODES or depth > MAX_DEPTH:
        raise UserError(f"It expands to more than {MAX_NODES} operations, or {MAX_DEPTH} inside one another.")
    return Call(function, arguments, size, depth)


def total(nodes: Iterable[Node]) -> Node:
    return reduce(lambda a, b: call("+", a, b), nodes, cast(Node, 0.0))


def evaluate(
    node: Node, values: Mapping[Leaf, Any], functions: Mapping[str, Callable[..., Any]] = FUNCTIONS
) -> Any:
    if isinstance(node, Call):
        return functions[node.function](
            *[evaluate(argument, values, functions) for argument in node.arguments]
        )
    return node if isinstance(node, float) else values[node]


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Call):
        for argument in node.arguments:
            yield from walk(argument)


def leaves(node: Node) -> list[Leaf]:
    return list(dict.fromkeys(part for part in walk(node) if isinstance(part, Leaf)))


def substitute(node: Node, replacements: Mapping[Any, Node]) -> Node:
    if isinstance(node, Call):
        return call(node.function, *[substitute(argument, replacements) for argument in node.arguments])
    return node if isinstance(node, float) else replacements.get(node, node)


def to_plain(node: Node) -> list[Any]:
    """An expanded tree as numbers, texts and lists, in prefix order."""
    items: list[Any] = []
    for part in walk(node):
        if isinstance(part, Reading):
            items.append([part.field.name, list(part.field.orders), list(part.pins)])
        elif isinstance(part, Symbol):
            items.append([part.name])
        else:
            items.append(part.function if isinstance(part, Call) else part)
    return items


def from_plain(items: Sequence[Any]) -> Node:
    """The inverse of `to_plain`. Whatever the items are, the tree has only `FUNCTIONS` and a bounded size."""
    stack: list[Node] = []
    for item in reversed(items):
        match item:
            case float():
                stack.append(item)
            case [str(name)]:
                stack.append(Symbol(name))
            case [str(name), [*orders], [*pins]] if all(order in range(MAX_ORDER + 1) for order in orders):
                stack.append(Reading(Field(name, tuple(orders)), tuple(pins)))
            case str() if item in FUNCTIONS and len(stack) >= (count := 1 if item in UNARY else 2):
                stack.append(call(item, *[stack.pop() for _ in range(count)]))
            case _:
                raise UserError("A stored expression is damaged.")
    if len(stack) != 1:
        raise UserError("A stored expression is damaged.")
    return stack[0]


def _square(node: Node) -> Node:
    return call("**", node, 2.0)


def _slope(node: Call, index: int) -> Node:
    """The derivative of a call with respect to one of its arguments."""
    a, b = node.arguments[0], node.arguments[-1]
    rules: dict[str, Callable[[], Node]] = {
        "+": lambda: 1.0,
        "-": lambda: -1.0 if index else 1.0,
        "*": lambda: a if index else b,
        "/": lambda: call("/", call("*", -1.0, node) if index else 1.0, b),
        "**": lambda: (
            call("*", node, call("log", a)) if index else call("*", b, call("**", a, call("-", b, 1.0)))
        ),
        "sin": lambda: call("cos", a),
        "cos": lambda: call("*", -1.0, call("sin", a)),
        "tan": lambda: call("+", 1.0, _square(node)),
        "exp": lambda: node,
        "log": lambda: call("/", 1.0, a),
        "sqrt": lambda: call("/", 0.5, node),
        "tanh": lambda: call("-", 1.0, _square(node)),
        "sinh": lambda: call("cosh", a),
        "cosh": lambda: call("sinh", a),
        "sech": lambda: call("*", call("*", -1.0, node), call("tanh", a)),
        "asin": lambda: call("/", 1.0, call("sqrt", call("-", 1.0, _square(a)))),
        "acos": lambda: call("/", -1.0, call("sqrt", call("-", 1.0, _square(a)))),
        "atan": lambda: call("/", 1.0, call("+", 1.0, _square(a))),
        "atan2": lambda: call("/", call("*", -1.0, a) if index else b, call("+", _square(a), _square(b))),
        "erf": lambda: call("*", 2 / math.sqrt(math.pi), call("exp", call("*", -1.0, _square(a)))),
        "abs": lambda: call("-", call("*", 2.0, call("step", a)), 1.0),
        "step": lambda: 0.0,
        "max": lambda: (
            call("-", 1.0, call("step", call("-", a, b))) if index else call("step", call("-", a, b))
        ),
        "min": lambda: (
            call("step", call("-", a, b)) if index else call("-", 1.0, call("step", call("-", a, b)))
        ),
    }
    return rules[node.function]()


def _chain(node: Node, of_leaf: Callable[[Leaf], Node], across_steps: bool) -> Node:
    if not isinstance(node, Call):
        return 0.0 if isinstance(node, float) else of_leaf(node)
    terms = []
    for index, argument in enumerate(node.arguments):
        if (inner := _chain(argument, of_leaf, across_steps)) == 0.0:
            continue
        if node.function == "step" and not across_steps:
            raise UserError(
                "A step cannot be differentiated here, nor can a sign. For a layered material write "
                "diff(k * T_x, x) with the step in k, or make the flux q = -k * T_x an output."
            )
        terms.append(call("*", _slope(node, index), inner))
    return total(terms)


def partial(node: Node, leaf: Leaf) -> Node:
    """The derivative with respect to one leaf, with all others held."""
    return _chain(node, lambda other: float(other == leaf), across_steps=True)


def differentiate(
    node: Node, axis: int, coordinate: str, axes_of: Mapping[str, tuple[int, ...]], across_steps: bool = False
) -> Node:
    """The derivative along a coordinate. `axes_of` gives the axes on which each named field depends.

    A step is refused, unless `across_steps` asks for the derivative on each side of it.
    """

    def of_leaf(leaf: Leaf) -> Node:
        if isinstance(leaf, Symbol):
            return float(leaf.name == coordinate)
        name, orders = leaf.field
        if leaf.pins[axis] is not None or axis not in axes_of.get(name, ()):
            return 0.0
        if sum(orders) == MAX_ORDER:
            raise UserError(f"It needs a derivative of {name} above order {MAX_ORDER}.")
        return Reading(Field(name, tuple(n + 1 if i == axis else n for i, n in enumerate(orders))), leaf.pins)

    return _chain(node, of_leaf, across_steps)


def derivative(
    node: Node,
    orders: Orders,
    coordinates: Iterable[str],
    axes_of: Mapping[str, tuple[int, ...]],
    across_steps: bool = False,
) -> Node:
    """The same, so many times along each coordinate."""
    for axis, (coordinate, order) in enumerate(zip(coordinates, orders, strict=True)):
        for _ in range(order):
            node = differentiate(node, axis, coordinate, axes_of, across_steps)
    return node
