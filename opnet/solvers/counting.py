"""What counting equations, orders and conditions says of a problem. No unit or size plays a part."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.expression import Node, Reading, leaves, name_of
from opnet.problem.problem import Problem

#: Shares of a face are sums of rounded numbers.
SLACK = 1e-6


def _count(problem: Problem, equations: Iterable[Equation]) -> float:
    """One that `where` narrows counts by its share."""
    lengths = [high - low for low, high in problem.domain.values()]
    return sum(math.prod((b - a) / lengths[axis] for axis, (a, b) in e.spans.items()) for e in equations)


def _orders(problem: Problem, axis: int) -> dict[str, int]:
    return {name: structure.order(problem.equations, name, axis) for name in problem.outputs}


def _conditions(problem: Problem, axis: int) -> list[Equation]:
    """One that is written twice counts once."""
    return [own[0] for own in _alike(problem, axis)]


def _alike(problem: Problem, axis: int) -> list[list[Equation]]:
    groups: dict[tuple, list[Equation]] = {}
    for equation in problem.equations:
        if equation.pinned == [axis]:
            groups.setdefault((equation.residual, equation.place), []).append(equation)
    return list(groups.values())


def _surplus(problem: Problem, axis: int, conditions: Sequence[Equation], outputs: Iterable[str]) -> float:
    """How many more of the conditions read these outputs than their orders need."""
    orders = _orders(problem, axis)
    needed = {name: orders[name] for name in outputs}
    own = [e for e in conditions if any(reading.field.name in needed for reading in e.readings)]
    return _count(problem, own) - sum(needed.values())


def short_axes(problem: Problem) -> list[int]:
    """Those with fewer conditions than derivatives: cause for suspicion, but no proof."""
    axes = range(len(problem.domain))
    return [a for a in axes if _surplus(problem, a, _conditions(problem, a), problem.outputs) < -SLACK]


def shortage(problem: Problem, axis: int) -> str:
    orders = {name: order for name, order in _orders(problem, axis).items() if order}
    letter, count = list(problem.domain)[axis], _count(problem, _conditions(problem, axis))
    are, have = ("is", "has") if len(orders) == 1 else ("are together", "have")
    conditions = {"0": "no condition", "1": "1 condition"}.get(f"{count:.3g}", f"{count:.3g} conditions")
    twice = "".join(
        f" '{a.name}' and '{b.name}' are the same." for a, *rest in _alike(problem, axis) for b in rest
    )
    return (
        f"{', '.join(orders)} {are} of order {sum(orders.values())} in {letter}, "
        f"and {have} {conditions} at a fixed {letter}.{twice}"
    )


def short_output(problem: Problem, coupled: bool = False) -> str | None:
    """An output that surely lacks a condition, if there is one.

    Along an axis, a square system has as many free functions as the largest sum of orders in any pairing of
    equations with outputs (Pryce, 2001). That fails where a coefficient vanishes or is infinite, and where
    the derivatives of several outputs cancel; `coupled` accepts the second risk.
    """
    inside = [equation for equation in problem.equations if not equation.pinned]
    if len(inside) != len(problem.outputs) or any(len(e.pinned) > 1 and e.spans for e in problem.equations):
        return None
    for axis in short_axes(problem):
        orders = np.full((len(inside), len(inside)), -1e6)
        regular = True
        for row, equation in enumerate(inside):
            highest = max(reading.field.orders[axis] for reading in equation.readings)
            for reading, slope in equation.slopes.items():
                column, order = problem.outputs.index(reading.field.name), reading.field.orders[axis]
                orders[row, column] = max(orders[row, column], order)
                regular &= not _varies(problem, slope, axis, with_outputs=order == highest > 0)
        if not regular or not (coupled or ((orders > 0).sum(1) <= 1).all()):
            continue
        from scipy.optimize import linear_sum_assignment

        conditions = _conditions(problem, axis)
        if _count(problem, conditions) < orders[linear_sum_assignment(orders, maximize=True)].sum() - SLACK:
            return min(problem.outputs, key=lambda name: _surplus(problem, axis, conditions, [name]))
    return None


def _varies(problem: Problem, node: Node, axis: int, with_outputs: bool) -> bool:
    for leaf in leaves(node):
        name = name_of(leaf)
        along = isinstance(leaf, Reading) and name in problem.inputs and axis in problem.inputs[name].axes
        if along or name == list(problem.domain)[axis] or (with_outputs and name in problem.outputs):
            return True
    return False


def spare_conditions(problem: Problem) -> list[Equation]:
    """Conditions that the rest should imply, as there are enough without them."""
    spare = []
    for axis in range(len(problem.domain)):
        kept = _conditions(problem, axis)
        while kept:
            last = max(reversed(kept), key=lambda e: _dispensable(problem, axis, kept, e))
            if _surplus(problem, axis, kept, problem.outputs) < _count(problem, [last]) - SLACK:
                break
            kept.remove(last)
            spare.append(last)
    # A condition at a point or on an edge sets the level of an output that no face gives a value.
    on_faces = [e.readings[0].field for e in problem.equations if len(e.pinned) == len(e.readings) == 1]
    levelled = {field.name for field in on_faces if not any(field.orders)}
    pointed = [equation for equation in problem.equations if len(equation.pinned) > 1]
    return spare + [e for e in pointed if all(reading.field.name in levelled for reading in e.readings)]


def _dispensable(problem: Problem, axis: int, conditions: Sequence[Equation], one: Equation) -> tuple:
    """Higher for the condition that is likelier to be the one too many."""
    orders, (letter, ends) = _orders(problem, axis), list(problem.domain.items())[axis]
    place, names = one.readings[0].pins[axis], {reading.field.name for reading in one.readings}
    return (
        _surplus(problem, axis, conditions, names) > SLACK,
        any(reading.field.orders[axis] >= orders[reading.field.name] for reading in one.readings),
        place not in (ends[:1] if letter == "t" else ends),
        sum(other.readings[0].pins[axis] == place for other in conditions),
        max(reading.field.orders[axis] for reading in one.readings),
    )


def overdetermined(problem: Problem) -> bool:
    inside = _count(problem, (equation for equation in problem.equations if not equation.pinned))
    return inside > len(problem.outputs) + SLACK or bool(spare_conditions(problem))
