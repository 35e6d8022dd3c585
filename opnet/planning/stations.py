"""The points at which generated cases are recorded and tested."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Points, midpoints
from opnet.problem.entries import mapping, whole
from opnet.problem.expression import Symbol, evaluate
from opnet.problem.parser import Scope
from opnet.solvers.collocation.trial import MIDPOINTS

TIMES_A_SPAN, MOST_POSITIONS = 50, 10**6


def record_end(scope: Scope, end: Any, times: Any) -> float | None:
    """The last recorded time: `end`, or else the latest of a list of times. None is the end of the domain."""
    if end is None and isinstance(times, list) and times:
        end = max(map(scope.number, times))
    if end is None:
        return None
    (low, high), end = scope.domain["t"], scope.inside("t", scope.number(end))
    if end == low:
        raise UserError("It must come after the start.")
    return end if end < high else None


def record_positions(scope: Scope, name: str, entry: Any, end: float | None) -> Tensor:
    """One coordinate's positions, from a count, a list or a formula. Times stop at `end`."""
    low, high = scope.domain[name]
    if name == "t" and end is not None:
        high = end
    if isinstance(entry, dict):
        entry = _from_formula(scope, entry)
    if isinstance(entry, list):
        positions = sorted({scope.inside(name, scope.number(position)) for position in entry})
        if not (kept := [position for position in positions if position <= high]):
            raise UserError("No position is left inside the record.")
        return torch.tensor(kept, dtype=torch.float64)
    skipped = int(name == "t")  # a count of times leaves out the start
    count = whole(scope.number(entry), "A count", 2 - skipped, MOST_POSITIONS)
    return torch.linspace(low, high, count + skipped, dtype=torch.float64)[skipped:]


def _from_formula(scope: Scope, entry: dict[str, Any]) -> list[float]:
    entry = mapping(entry, ["count", "formula"], ["count", "formula"])
    count = whole(scope.number(entry["count"]), "'count'", 2, MOST_POSITIONS)
    unit = torch.linspace(0, 1, count, dtype=torch.float64)
    formula = Scope({**scope.values, "s": Symbol("s")}).parse(entry["formula"])
    return (evaluate(formula, {Symbol("s"): unit}) + torch.zeros_like(unit)).tolist()


def testing_points(scope: Scope, end: float | None) -> Points:
    """Midpoints, so that they fall between the training points; in time, as many after `end` as before."""
    axes = []
    for name, (low, high) in scope.domain.items():
        if name == "t":
            spans = pairwise([low, high] if end is None else [low, end, high])
            axes.append(torch.cat([midpoints(span, TIMES_A_SPAN) for span in spans]))
        else:
            axes.append(midpoints([low, high], MIDPOINTS[len(scope.domain)]))
    return Points(tuple(axes), grid=True)
