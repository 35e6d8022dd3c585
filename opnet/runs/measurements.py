"""What a run says of the user's measurements: the fitted unknowns, and whether the equations explain them."""

from __future__ import annotations

from typing import Any

import torch

from opnet.data.cases import Cases
from opnet.fields import Points
from opnet.fit.inverse.readings import MOST_CASES, Readings, unexplained
from opnet.problem.problem import Problem
from opnet.problem.unknowns import Unknown
from opnet.report.metrics import answer
from opnet.runs.folder import StoredRun
from opnet.runs.residuals import problem_of

#: The points an axis at which a function is reported, by the number of its axes.
SHOWN_POINTS = {1: 101, 2: 41, 3: 9}


def check_measurements(run: StoredRun, cases: Cases) -> list[str]:
    """Sentences for the verdict. Where no solver has judged the measurements, the operator does."""
    if "misfits" in run.history:
        return run.history.get("remarks", [])
    if not (
        problem_of(run) and run.plan["physics"] and run.plan["data"] and run.plan["noise"] and cases.train
    ):
        return []
    train = cases.train.take(slice(MOST_CASES))
    readings, found = Readings(train, run.signature.domain), answer(run.operator, train.inputs, train.points)
    table = torch.stack([found[name].flatten(1) for name in readings.names], dim=1)
    return unexplained(readings.misfits(table.double().numpy()[readings.seen]), 0.0, run.plan["noise"])


def fitted_figures(run: StoredRun) -> dict[str, Any]:
    """The unknowns' part of metrics.json."""
    problem = problem_of(run)
    unknowns = problem.fitted if problem else {}
    numbers = {name: own for name, own in unknowns.items() if not own.over}
    return {
        "constants": {name: own.coefficients[0] for name, own in numbers.items()},
        "constants_std": {
            name: abs(own.factor[0][0]) if own.factor else None for name, own in numbers.items()
        },
        "functions": {
            name: _tabulated(own, problem) for name, own in unknowns.items() if problem and own.over
        },
        "misfits": run.history.get("misfits", {}),
        "test_misfits": run.history.get("test_misfits", {}),
    }


def _tabulated(unknown: Unknown, problem: Problem) -> dict[str, Any]:
    """On an even grid, with NaN outside a shape that is the same in every case."""
    count, shape = SHOWN_POINTS[len(unknown.over)], problem.shape
    axes = {
        name: torch.linspace(low, high, count if name in unknown.over else 1, dtype=torch.float64)
        for name, (low, high) in problem.domain.items()
    }
    points = Points(tuple(axes.values()), grid=True)
    tables = {"value": unknown.values(points), "std": unknown.std(points)}
    if shape and not (shape.file or shape.inputs) and set(problem.domain) - {"t"} <= set(unknown.over):
        tables = {key: own.where(shape.contains(points, {}), torch.nan) for key, own in tables.items()}
    return {
        "grid": {name: axes[name].tolist() for name in unknown.over},
        **{key: own.reshape([count] * len(unknown.over)).tolist() for key, own in tables.items()},
    }
