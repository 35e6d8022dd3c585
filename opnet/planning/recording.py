"""Which generated cases are recorded for training, and at what points."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.fields import Points
from opnet.problem.entries import blaming, listed, mapping, whole
from opnet.problem.expression import Symbol, evaluate
from opnet.problem.inputs import Sample
from opnet.problem.parser import Scope
from opnet.problem.problem import Problem

#: The settings that shape a record.
RECORD_SETTINGS = tuple(
    f"data.{key}" for key in ("cases", "points", "times", "noise", "record_end", "train_at")
)
#: For each number of coordinates, the even points an axis of a record that says nothing else.
EVEN_POINTS = {1: 64, 2: 64, 3: 24, 4: 10}
MOST_POSITIONS = 10**6


@dataclass(frozen=True, eq=False)
class Recording:
    """What the problem's `record` and the `data` settings ask for. `wished` says that they ask for anything.

    `points` is an even grid where they name none; it is then not `fixed`, and a model may take better ones.
    `cases` is a count, some listed cases, or None.
    """

    wished: bool
    points: Points
    fixed: bool
    end: float | None
    cases: int | Sample | None
    noise: float


def read_recording(choices: Choices, problem: Problem, entry: Any) -> Recording:
    with blaming("'record'"):
        own = mapping(entry, ["cases", "points", "times", "end"])
    scope = Scope(problem.constants, problem.domain)
    wishes = {key: choices.peek(f"data.{key}") for key in ("cases", "points", "times")}
    wishes = {key: own.get(key) if wish is None else wish for key, wish in wishes.items()}
    end = _record_end(scope, choices.given("data.record_end"), wishes["times"], own.get("end"))

    axes = []
    for name in problem.domain:
        key = "times" if name == "t" else "points"
        with blaming(f"data.{key}"):
            positions = EVEN_POINTS[len(problem.domain)] if wishes[key] is None else wishes[key]
            axes.append(_positions(scope, name, positions, end))

    cases: int | Sample | None = listed_cases(choices, problem, "data.train_at")
    if cases is None and wishes["cases"] is not None:
        with blaming("data.cases"):
            cases = whole(scope.number(wishes["cases"]), "The count", 1, 10**6)
    return Recording(
        wished=bool(own) or any(choices.peek(key) is not None for key in RECORD_SETTINGS),
        points=Points(tuple(axes), grid=True),
        fixed=any(wish is not None for wish in (wishes["points"], wishes["times"], end)),
        end=end,
        cases=cases,
        noise=choices.peek("data.noise") or 0.0,
    )


def listed_cases(choices: Choices, problem: Problem, key: str) -> Sample | None:
    """The cases that a setting lists, as values of each scalar input."""
    if (entry := choices.peek(key)) is None:
        return None
    scope = Scope(problem.constants, problem.domain)
    with blaming(key):
        scalars = [name for name, item in problem.inputs.items() if not item.axes]
        entry = mapping(entry, scalars, problem.inputs)
        values = [list(map(scope.number, listed(own))) for own in entry.values()]
        if len({len(own) for own in values}) != 1 or not values[0]:
            raise UserError("Each input needs the same number of values, and at least one.")
    return problem.through(dict(zip(entry, torch.tensor(values, dtype=torch.float64), strict=True)))


def _record_end(scope: Scope, setting: Any, times: Any, own: Any) -> float | None:
    """The last recorded time: as set, the latest listed, or the file's. None is the domain's end."""
    if "t" not in scope.domain:
        if setting is not None or times is not None:
            raise UserError("data.record_end and data.times need a coordinate t, and this problem has none.")
        return None
    with blaming("the record's end"):
        end = setting
        if end is None:
            end = max(map(scope.number, times)) if isinstance(times, list) and times else own
        if end is None:
            return None
        (low, high), end = scope.domain["t"], scope.inside("t", scope.number(end))
        if end == low:
            raise UserError("It must come after the start.")
    return end if end < high else None


def _positions(scope: Scope, name: str, entry: Any, end: float | None) -> Tensor:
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
