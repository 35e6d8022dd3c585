"""Where a source or a coefficient may be too narrow for any grid to see, read from its formula.

A narrow bump, front or kink lies where the argument of a nonlinear function crosses zero or turns. That
argument is itself broad, as `x - c` is in `exp(-((x - c) / w)**2)`, so a coarse grid finds the place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opnet.fields import Points
from opnet.problem import expression
from opnet.problem.expression import Call, Node, Reading, Symbol, call, evaluate, leaves, name_of, walk
from opnet.problem.inputs import Functions, Sample
from opnet.problem.problem import Problem

#: The first grid, and the bisections that bring one of its cells down to rounding.
CELLS, BISECTIONS = 2048, 43
#: Functions that are not smooth where their argument, or the difference of their two, changes sign.
SWITCHES = ("step", "abs", "min", "max")


def landmarks(problem: Problem, sample: Sample, axis: int) -> tuple[Tensor, Tensor]:
    """Such places along an axis, (cases, count), and which of the columns are kinks.

    A case with fewer than others is padded with the low end.
    """
    searches, count = list(_searches(problem, sample, axis)), len(sample)
    if all(name_of(leaf) in problem.domain for _, node, _ in searches for leaf in leaves(node)):
        sample = sample.take(torch.arange(1))  # All cases have the same ones.
    low, high = list(problem.domain.values())[axis]
    even = torch.linspace(low, high, CELLS + 1, dtype=torch.float64)[None]
    found, kinks = even.new_full((len(sample), 1), low), [False]
    for name, node, kink in searches:
        batch = sample.functions[name] if name else None
        new = _crossings(partial(_side, problem, sample, batch, node), even, found)
        found, kinks = torch.cat([found, new], dim=1), kinks + [kink] * new.shape[1]
    return found.expand(count, -1), torch.tensor(kinks)


def _searches(problem: Problem, sample: Sample, axis: int) -> Iterator[tuple[str | None, Node, bool]]:
    """Each expression whose zeros count, with the input that it is part of, and whether they are kinks."""
    coordinate = Symbol(list(problem.domain)[axis])
    formulas: list[tuple[str | None, Node]] = [(None, e.residual) for e in problem.equations]
    formulas += [(name, batch.input.expression) for name, batch in sample.functions.items()]
    for name, formula in formulas:
        for argument, switch in dict.fromkeys(_arguments(formula)):
            if _axes(problem, argument, sample.functions[name] if name else None) != {axis}:
                continue
            # A function that is drawn is no narrower than its family, but a switch can cut it anywhere.
            drawn = any(isinstance(leaf, Reading) for leaf in leaves(argument))
            if not drawn and leaves(slope := expression.partial(argument, coordinate)):
                yield name, slope, False
            if switch or not drawn:
                yield name, argument, switch


def _arguments(formula: Node) -> Iterator[tuple[Node, bool]]:
    """The arguments of nonlinear functions, each after those inside it, and whether it switches."""
    for node in reversed(list(walk(formula))):
        if not isinstance(node, Call) or node.function in ("+", "-", "*"):
            continue
        if node.function in ("min", "max"):
            yield call("-", *node.arguments), True
        else:
            arguments = node.arguments[1:] if node.function == "/" else node.arguments
            yield from ((argument, node.function in SWITCHES) for argument in arguments)


def _axes(problem: Problem, node: Node, batch: Functions | None) -> set[int]:
    """Those along which a part of an equation, or of this input, varies; none if it is not known."""
    axes: set[int] = set()
    for leaf in leaves(node):
        name = name_of(leaf)
        if not batch and name in problem.outputs:
            return set()
        if isinstance(leaf, Reading):
            own = batch.input if batch else problem.inputs[name]
            axes.update(axis for axis in own.axes if leaf.pins[axis] is None)
        elif name in problem.domain:
            axes.add(list(problem.domain).index(name))
    return axes


def _side(problem: Problem, sample: Sample, batch: Functions | None, node: Node, x: Tensor) -> Tensor:
    points, coordinates = Points((x,) * len(problem.domain), grid=False), list(problem.domain)
    if batch:
        values = replace(batch, input=replace(batch.input, expression=node)).at(
            points, (0,) * len(coordinates)
        )
    else:
        values = evaluate(node, {leaf: sample.read(leaf, points, coordinates) for leaf in leaves(node)})
    return torch.as_tensor(values >= 0).expand(len(sample), x.shape[1])


def _crossings(side: Callable[[Tensor], Tensor], even: Tensor, inner: Tensor) -> Tensor:
    """Two crossings in one cell of the even grid have a landmark of some inner argument between them."""
    grid, order = torch.cat([even.expand(len(inner), -1), inner], dim=1).sort()
    sides = torch.cat([side(even), side(inner)], dim=1).gather(1, order)
    crossed = sides[:, 1:] != sides[:, :-1]
    real, cells = crossed.byte().topk(int(crossed.sum(1).max()), dim=1)
    left, right, left_side = grid.gather(1, cells), grid.gather(1, cells + 1), sides.gather(1, cells)
    for _ in range(BISECTIONS if cells.numel() else 0):
        middle = (left + right) / 2
        stays = side(middle) == left_side
        left, right = middle.where(stays, left), right.where(stays, middle)
    return right.where(real.bool(), even[:, :1])
