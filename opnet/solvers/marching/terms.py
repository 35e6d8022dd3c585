"""Expression trees in NumPy: the known terms on grids, and the rest compiled once."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from opnet.fields import Points
from opnet.problem.expression import FUNCTIONS, Call, Leaf, Node, Reading, evaluate, leaves, name_of
from opnet.problem.inputs import Functions, Sample

EPSILON = float(np.finfo(float).eps)

Array = NDArray[Any]
Compiled = Callable[[Sequence[Any]], Any]

Grid = Sequence[Array]
"""Positions on each coordinate, (1, n). One coordinate may instead have each case's own, (cases, n)."""


def _through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda *arguments: function(*(torch.tensor(a, dtype=torch.float64) for a in arguments)).numpy()


def _power(base: Any, exponent: Any) -> Any:
    # NumPy is quick only at squares.
    if isinstance(exponent, float) and exponent in (3, 4, 5):
        return base * _power(base, exponent - 1)
    return base**exponent


#: The language's functions. A call through PyTorch costs ten times more, so the usual ones have their own.
NUMPY: dict[str, Callable[..., Any]] = {
    **{name: _through_torch(function) for name, function in FUNCTIONS.items()},
    **{
        name: getattr(np, name)
        for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "sinh", "cosh")
    },
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "step": lambda x: (x >= 0) * 1.0,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": _power,
}


def is_known(node: Node, outputs: Collection[str]) -> bool:
    return not any(name_of(leaf) in outputs for leaf in leaves(node))


def compiled(node: Node, outputs: Collection[str], arguments: list[Node]) -> Compiled:
    """A tree as a function of the values of `arguments`, to which it adds its readings and known terms."""
    if isinstance(node, float):
        return lambda values: node
    if not isinstance(node, Call) or is_known(node, outputs):
        if node not in arguments:
            arguments.append(node)
        return operator.itemgetter(arguments.index(node))
    function = NUMPY[node.function]
    first, *others = (compiled(argument, outputs, arguments) for argument in node.arguments)
    if not others:
        return lambda values: function(first(values))
    (second,) = others
    return lambda values: function(first(values), second(values))


def along(positions: Array, axis: int, dimensions: int) -> Array:
    """One coordinate of a grid, shaped to broadcast against (cases, *grid)."""
    return positions.reshape(len(positions), *(-1 if other == axis else 1 for other in range(dimensions)))


def _input_on(functions: Functions, orders: tuple[int, ...], grid: Grid) -> Array:
    own = [axis for axis in functions.input.axes if len(grid[axis]) > 1]
    if not own:
        return functions.at(Points(tuple(torch.tensor(x[0]) for x in grid), grid=True), orders).numpy()
    if len(functions.input.axes) == 1:
        values = functions.at(Points((torch.tensor(grid[own[0]]),) * len(grid), grid=False), orders)
        return along(values.numpy(), own[0], len(grid))
    rows = [[x[case % len(x), None] for x in grid] for case in range(functions.count)]
    return np.concatenate(
        [_input_on(functions.take(torch.tensor([i])), orders, g) for i, g in enumerate(rows)]
    )


class Known:
    """Terms without an output in them, for a batch of cases."""

    def __init__(self, sample: Sample, coordinates: Sequence[str]) -> None:
        self.sample, self.coordinates = sample, list(coordinates)
        self.scalars = {
            name: along(functions.at_sensors().numpy()[:, None], 0, len(coordinates))
            for name, functions in sample.functions.items()
            if not functions.input.axes
        }

    def axes(self, node: Node) -> set[int]:
        """The coordinates along which a term varies."""
        found: set[int] = set()
        for leaf in leaves(node):
            if isinstance(leaf, Reading):
                over = self.sample.functions[leaf.field.name].input.axes
                found.update(axis for axis in over if leaf.pins[axis] is None)
            elif leaf.name in self.coordinates:
                found.add(self.coordinates.index(leaf.name))
        return found

    def on(self, node: Node, grid: Grid) -> Array:
        """Values that broadcast against (cases, *grid)."""
        values = evaluate(node, _Leaves(self, grid), NUMPY)
        return np.full((1,) * (1 + len(grid)), values) if isinstance(values, float) else values


class _Leaves(dict[Leaf, Array]):
    def __init__(self, known: Known, grid: Grid) -> None:
        self.known, self.grid = known, grid

    def __missing__(self, leaf: Leaf) -> Array:
        known, grid = self.known, self.grid
        if isinstance(leaf, Reading):
            held = [x if pin is None else np.array([[pin]]) for x, pin in zip(grid, leaf.pins, strict=True)]
            self[leaf] = _input_on(known.sample.functions[leaf.field.name], leaf.field.orders, held)
        elif leaf.name in known.scalars:
            self[leaf] = known.scalars[leaf.name]
        else:
            axis = known.coordinates.index(leaf.name)
            self[leaf] = along(grid[axis], axis, len(grid))
        return self[leaf]
