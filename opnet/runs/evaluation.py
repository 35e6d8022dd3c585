"""The figures with which a run ends."""

from __future__ import annotations

import time
from typing import Any

import torch

from opnet.data.cases import Cases, Observations
from opnet.fit.plan import Plan
from opnet.report.metrics import SPANS, answer, errors, even_grid, spread_of
from opnet.runs.correction import Corrector, is_unsolved
from opnet.runs.folder import StoredRun
from opnet.runs.jumps import branch_remarks
from opnet.runs.measurements import check_measurements, fitted_figures
from opnet.runs.quantities import quantities_of
from opnet.runs.residuals import mean_residual, problem_of, unseen
from opnet.runs.status import answered_part, answers_whole_domain, status_of
from opnet.solvers.solver import Unsolved

#: A scaled residual above this means that the equations are not met in any useful sense.
LARGE_RESIDUAL = 0.1
#: Without test cases, the error is estimated on so many inputs.
ESTIMATED_CASES = 8


def evaluate(run: StoredRun, cases: Cases) -> dict[str, Any]:
    """The content of metrics.json."""
    plan, history = Plan.read(run.plan), run.history
    remarks = check_measurements(run, cases)
    if run.config["problem"].get("guess") and cases.test and (problem := problem_of(run)):
        remarks = [*remarks, *branch_remarks(run, problem, cases.test)]
    figures: dict[str, Any] = dict.fromkeys([*SPANS, "estimated", "spread", "by_time"])
    if cases.test:
        figures |= errors(
            run.operator, run.signature, cases.test, plan.record_end, history.get("solver_error", 0.0)
        )
    elif is_unsolved(run) and (estimated := _estimated(run, cases)):
        figures["spread"], figures["estimated"] = {"estimated": estimated}, estimated["mean"]
    if cases.edges:
        _add_edges(figures, run, cases.edges)

    limits = run.coverage.figures()
    residual, notes = mean_residual(run, cases, "residual"), [*plan.notes, *limits.get("refused", [])]
    residual = plan.residual if residual is None else residual
    if plan.physics and residual is not None and not residual < LARGE_RESIDUAL:
        notes.append(
            "The residual is large: the equations are not met. Train longer, or check that they have "
            "a smooth solution."
        )
    notes += [
        f"The quantity {name} is unbounded: it grows with every refinement, as at a sharp corner."
        for name, true in cases.quantities.items()
        if true.isinf().any()
    ]
    validation, validation_residual = history["validation"], mean_residual(run, cases, "validation")
    # Without inputs there is only one answer, and so no later query to repay anything.
    timed = cases.test if history.get("solver_seconds") is not None and run.signature.sensors else None
    return {
        **status_of(run, cases, figures, remarks),
        "overrides": run.config["overrides"],
        **figures,
        **limits,
        **_quantity_errors(run, cases),
        "validation": validation_residual if validation is None else validation,
        "validation_kind": "residual" if validation is None and validation_residual is not None else "error",
        "validation_residual": validation_residual,
        "whole_domain": answers_whole_domain(run),
        "residual": residual,
        "candidates": history["candidates"],
        "route": history["route"],
        "train_seconds": run.training["seconds"],
        "steps": run.training["step"],
        "record_end": plan.record_end,
        **fitted_figures(run),
        "solver": history.get("solver"),
        "solver_error": history.get("solver_error") or None,
        "solver_seconds": history.get("solver_seconds"),
        "query_seconds": _seconds_a_case(run, timed) if timed else None,
        "problem": run.config["problem"]["name"],
        "settings": {topic: value for topic, (value, _) in plan.decisions.items() if " " not in topic},
        "notes": notes,
    }


def _estimated(run: StoredRun, cases: Cases) -> dict[str, float] | None:
    """Centered errors on unseen inputs, from solutions that are too rough to be test cases."""
    problem = problem_of(run)
    assert problem
    sample = unseen(run, problem, cases, "residual").take(torch.arange(ESTIMATED_CASES))
    try:
        found = Corrector(run, problem).estimates(sample.sensors, torch.zeros(len(sample), dtype=torch.bool))
    except Unsolved:
        return None
    return spread_of(found.centered[None]) if found.solver.isfinite().all() else None


@torch.no_grad()
def _quantity_errors(run: StoredRun, cases: Cases) -> dict[str, Any]:
    """Each one's relative L2 error over all test cases, or None where nothing gives its true value.

    The largest cases rule that figure, so `quantity_spread` measures each case against its own size.
    """
    figures: dict[str, float | None] = dict.fromkeys(run.config["problem"].get("quantities") or {})
    floors, spreads, test = run.history.get("solver_quantity_errors", {}), {}, cases.test
    found = quantities_of(run, test.inputs, cases.quantity_times) if test and cases.quantities else {}
    for name, own in found.items():
        true, own = (values.cpu().reshape(len(own), -1) for values in (cases.quantities[name], own))
        if true.isfinite().all() and true.any():
            floor = floors.get(name, run.history.get("solver_error", 0.0))
            misses, sizes = (values.where(own.isfinite(), 0).norm(dim=1) for values in (own - true, true))
            figures[name] = max(float(misses.norm() / sizes.norm()), floor)
            spreads[name] = spread_of((misses / sizes)[None, sizes > 0].clamp(min=floor))
    return {"quantities": figures, "quantity_spread": spreads}


def _add_edges(figures: dict[str, Any], run: StoredRun, edges: Observations) -> None:
    """The corners of the ranges, the boundaries and thin layers count towards each worst case."""
    found = errors(run.operator, run.signature, answered_part(run, edges), run.plan["record_end"])
    worst = {span: own["worst"] for span, own in found["spread"].items() if own and figures["spread"][span]}
    for span, error in worst.items():
        figures["spread"][span]["worst"] = max(error, figures["spread"][span]["worst"])
    for name, own in found["physical"].items():
        figures["physical"][name]["max_error"] = max(own["max_error"], figures["physical"][name]["max_error"])
    figures["edge_error"] = max((error for span, error in worst.items() if span != "centered"), default=None)


def _seconds_a_case(run: StoredRun, test: Observations) -> float:
    """Timed as the solver was: on all the test cases together. A quick call is timed again, and warm."""
    seconds: list[float] = []
    while len(seconds) < 3 and sum(seconds) < 0.02:
        began = time.perf_counter()
        answer(run.operator, test.inputs, test.points)
        seconds.append(time.perf_counter() - began)
    return min(seconds) / len(test)


def cases_to_show(run: StoredRun, cases: Cases) -> Observations:
    """For the figures. Without solved cases, they show predictions alone."""
    if shown := cases.test or cases.validation:
        return shown
    problem, points = problem_of(run), even_grid(run.signature)
    assert problem
    sample = unseen(run, problem, cases, "residual")
    inputs = {name: values.cpu() for name, values in sample.sensors.items()}
    unknown = torch.full((len(sample), *points.shape), torch.nan)
    return Observations(inputs, points, dict.fromkeys(run.signature.outputs, unknown))
