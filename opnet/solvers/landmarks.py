"""Where a source or a coefficient may be too narrow for any grid to see, read from its formula.

A narrow bump, front or kink lies where the argument of a nonlinear function crosses zero or turns. That
argument is itself broad, as `x - c` is in `exp(-((x - c) / w)**2)`, so a coarse grid finds the place.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from opnet.problem.expression import Call, Leaf, Node, Symbol, call, evaluate, leaves, partial, walk
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem

#: The first grid, and the bisections that bring one of its cells down to rounding.
CELLS, BISECTIONS = 1024, 44


def landmarks(problem: Problem, sample: Sample, axis: int) -> Tensor:
    """(cases, count): such places along an axis. A case with fewer than others is padded with the low end."""
    coordinate, (low, high) = list(problem.domain.items())[axis]
    scalars = {Symbol(name): sample.sensors[name] for name, item in problem.inputs.items() if not item.axes}
    formulas = [(equation.residual, scalars) for equation in problem.equations]
    formulas += [(batch.input.expression, batch.numbers) for batch in sample.functions.values()]

    symbol, found = Symbol(coordinate), torch.empty(len(sample), 0, dtype=torch.float64)
    even = torch.linspace(low, high, CELLS + 1, dtype=torch.float64).expand(len(sample), -1)
    for formula, numbers in formulas:
        known: dict[Leaf, Tensor] = {leaf: values.reshape(-1, 1) for leaf, values in numbers.items()}
        for argument in dict.fromkeys(_arguments(formula)):
            if set(leaves(argument)) - set(known) != {symbol}:
                continue
            for node in (partial(argument, symbol), argument):
                if symbol in leaves(node):
                    # Two crossings in one cell have a landmark of some inner argument between them.
                    grid = torch.cat([even, found], dim=1).sort().values
                    found = torch.cat([found, _crossings(node, symbol, known, grid)], dim=1)
    return found


def _arguments(formula: Node) -> Iterator[Node]:
    """The arguments of nonlinear functions, each after those inside it."""
    for node in reversed(list(walk(formula))):
        if not isinstance(node, Call) or node.function in ("+", "-", "*"):
            continue
        if node.function in ("min", "max"):
            yield call("-", *node.arguments)
        elif node.function == "/":
            yield node.arguments[1]
        else:
            yield from node.arguments


def _crossings(node: Node, symbol: Symbol, known: Mapping[Leaf, Tensor], grid: Tensor) -> Tensor:
    def side(x: Tensor) -> Tensor:
        return evaluate(node, {**known, symbol: x}) >= 0

    sides = side(grid)
    crossed = sides[:, 1:] != sides[:, :-1]
    real, cells = crossed.byte().topk(int(crossed.sum(1).max()), dim=1)
    left, right, left_side = grid.gather(1, cells), grid.gather(1, cells + 1), sides.gather(1, cells)
    for _ in range(BISECTIONS if cells.numel() else 0):
        middle = (left + right) / 2
        stays = side(middle) == left_side
        left, right = middle.where(stays, left), right.where(stays, middle)
    return right.where(real.bool(), grid[:, :1])
