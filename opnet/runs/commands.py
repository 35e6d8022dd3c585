"""The work of `opnet predict` and `opnet evaluate`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opnet.data import queries, stored
from opnet.data.cases import Cases
from opnet.errors import UserError
from opnet.fields import Points
from opnet.files import check_output, refuse_foreign
from opnet.memory import require_memory
from opnet.report.metrics import errors, spread_of
from opnet.report.summary import physical_errors
from opnet.report.wording import aligned, counted, percent
from opnet.runs import paraview
from opnet.runs.folder import open_cases
from opnet.runs.predictions import QUANTITIES_SUFFIX, RESIDUALS_SUFFIX, WRITERS, Predictions
from opnet.runs.questions import as_points, read_coordinates, read_inputs
from opnet.runs.refusals import SHOWN, Outside, cases_outside
from opnet.runs.residuals import case_residuals, problem_of, sample_residuals, unseen
from opnet.runs.surrogate import grid_order, load

COLUMNS = {"mean": "mean", "median": "median", "p95": "95th percentile", "worst": "worst"}
#: A position on an axis is copied a few times on its way to the operator.
BYTES_A_POSITION = 48


def predict(
    run: Path,
    inputs: Path | None,
    output: Path,
    grid: Sequence[str] | None,
    points: Path | None,
    fields: Sequence[str] | None,
    allow_outside: bool,
    trust: bool,
) -> None:
    check_output(output, [*WRITERS, paraview.SUFFIX])
    if (on_mesh := output.suffix.lower() == paraview.SUFFIX) and (grid or points):
        raise UserError("A .vtu file has the mesh's own nodes, so leave out --grid and --points.")
    axes = _parse_grid(grid) if grid else None
    operator = load(run, trust)
    signature = operator.run.signature
    if signature.sensors and not inputs:
        raise UserError(f"Name a file with the inputs ({', '.join(signature.sensors)}) after {run}.")
    problem = problem_of(operator.run)
    if output.suffix.lower() == ".csv" and problem:
        refuse_foreign(output.with_suffix(RESIDUALS_SUFFIX))
        if problem.quantities:
            refuse_foreign(output.with_suffix(QUANTITIES_SUFFIX))
    given, labels = (
        queries.read_inputs(inputs, signature, allow_outside) if inputs and signature.sensors else ({}, None)
    )
    values = read_inputs(given, signature, allow_outside)
    if on_mesh:
        paraview.write_vtu(operator, values, fields, allow_outside, output)
        return
    listed = queries.read_points(points, signature) if points else None
    arrays = {name: own.numpy() for name, own in values.items()}
    try:
        answers = operator.predict(arrays, axes, listed, fields, allow_outside)
    except Outside as refusal:
        if labels is None or not refusal.cases:
            raise
        named = ", ".join(f"{case} is '{labels[case]}'" for case in refusal.cases[:SHOWN])
        raise Outside(
            f"{refusal.reason}\nCases are counted from 0 as they come: {named}.", refusal.cases
        ) from None
    asked, names = operator.run.layout, list(signature.domain)
    if axes or listed:
        asked = as_points(read_coordinates(axes or listed or {}, signature, bool(axes)), bool(axes))
    if asked.grid:
        order = grid_order(signature, axes)
        asked, names = Points(tuple(asked.coords[names.index(name)] for name in order), grid=True), order
    residuals = case_residuals(operator.run, values)
    quantities = {}
    if problem and problem.quantities:
        quantities = operator.quantities(arrays, _times(asked, names), allow_outside)
    found = Predictions(
        names, asked, answers, None if residuals is None else residuals.numpy(), labels, quantities
    )
    written = WRITERS[output.suffix.lower()](found, output)
    extent = f"{counted(len(found), 'case')} at {counted(asked.count, 'point')}"
    print(f"Wrote {', '.join([*answers, *quantities])} for {extent} to {written}.")
    if residuals is not None:
        worst, index = residuals.max(0)
        case = int(index) if labels is None else labels[int(index)]
        print(f"Relative residual: median {residuals.median():.2e}, worst {worst:.2e} (case {case}).")


def _times(asked: Points, names: list[str]) -> np.ndarray | None:
    """For the quantities: a grid's times, or the latest of a list of points."""
    if "t" not in names:
        return None
    times = asked.coords[names.index("t")]
    return (times if asked.grid else times.max()).numpy()


def evaluate(run: Path, data: Path | None = None, trust: bool = False) -> None:
    opened = load(run, trust).run
    if data:
        cases = Cases(test=stored.read_cases(data, opened.signature, opened.config["data"]))
    else:
        cases = open_cases(opened.path)
    found: dict[str, Any] = {"spread": {}}
    if cases.test:
        solver_error = 0.0 if data else opened.history.get("solver_error", 0.0)
        found = errors(opened.operator, opened.signature, cases.test, opened.plan["record_end"], solver_error)
        residuals = case_residuals(opened, cases.test.inputs)
        print(f"Relative errors of {counted(len(cases.test), 'case')} from {data or 'the test set'}:")
    elif (problem := problem_of(opened)) and opened.plan["term_sizes"]:
        residuals = sample_residuals(opened, problem, unseen(opened, problem, cases, "residual"))
        print("This run has no solved cases, so only residuals are known. For errors, add --data PATH.")
    else:
        raise UserError(f"{run} has neither test cases nor equations. Give it solved cases with --data PATH.")
    table = [[name, *(percent(row[key]) for key in COLUMNS)] for name, row in found["spread"].items() if row]
    if residuals is not None and (spread := spread_of(residuals[None])):
        table.append(["residual", *(f"{spread[key]:.2e}" for key in COLUMNS)])
    print("\n".join(aligned([["", *COLUMNS.values()], *table])))
    if cases.test:
        print("", *aligned(physical_errors(found)), sep="\n")
    if cases.test and (outside := int(cases_outside(opened, cases.test.inputs).sum())):
        print(f"{outside:,} of these cases lie outside what was trained on; `opnet predict` refuses them.")


def _parse_grid(specs: Sequence[str]) -> dict[str, np.ndarray]:
    axes = {}
    for spec in specs:
        name, _, text = (part.strip() for part in spec.partition("="))
        if name in axes:
            raise UserError(f"--grid gives {name} twice.")
        try:
            if ":" in text:
                start, stop, count = text.split(":")
                require_memory(BYTES_A_POSITION * int(count), f"--grid {spec}", "Ask for fewer points.")
                axes[name] = np.linspace(float(start), float(stop), int(count))
            else:
                axes[name] = np.array([float(value) for value in text.split(",")])
        except UserError:
            raise
        except (OverflowError, ValueError) as error:
            raise UserError(
                f"Cannot read --grid {spec}. Write x=0:1:101 (start:stop:count), or list values: t=0.3,0.4."
            ) from error
    return axes
