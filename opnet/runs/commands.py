"""The work of `opnet predict`, `opnet solve` and `opnet evaluate`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opnet.data import queries, stored
from opnet.data.cases import Cases, Signature
from opnet.data.times import with_unix_times
from opnet.errors import UserError
from opnet.fields import Points
from opnet.files import check_output, refuse_foreign, write_output
from opnet.memory import require_memory
from opnet.report.metrics import errors, spread_of
from opnet.report.summary import physical_errors
from opnet.report.wording import aligned, counted, duration, percent
from opnet.runs import classical, paraview
from opnet.runs.folder import open_cases
from opnet.runs.other_grids import laid_out_like
from opnet.runs.predictions import BESIDE, WRITERS, Predictions
from opnet.runs.questions import (
    as_points,
    grid_order,
    quantity_times,
    read_coordinates,
    read_inputs,
    read_tolerance,
)
from opnet.runs.refusals import SHOWN, Outside, cases_outside
from opnet.runs.residuals import case_residuals, problem_of, sample_residuals, unseen
from opnet.runs.surrogate import Surrogate, load

COLUMNS = {"mean": "mean", "median": "median", "p95": "95th percentile", "worst": "worst"}
#: A position on an axis is copied a few times on its way to the operator.
BYTES_A_POSITION = 48
#: Seconds of solving that are announced.
LONG_WAIT = 10

Arrays = dict[str, np.ndarray]


def predict(
    run: Path,
    inputs: Path | None,
    output: Path,
    grid: Sequence[str] | None,
    points: Path | None,
    fields: Sequence[str] | None,
    allow_outside: bool,
    trust: bool,
    tolerance: float | None = None,
    with_errors: bool = True,
) -> None:
    check_output(output, [*WRITERS, paraview.SUFFIX])
    axes, on_mesh = _parse_grid(grid) if grid else None, output.suffix.lower() == paraview.SUFFIX
    if on_mesh and (set(axes or ()) - {"t"} or points or tolerance is not None):
        raise UserError(
            "A .vtu file has the operator's own answer at the mesh's own nodes, so leave out --points, "
            "--tolerance and any --grid but that of t."
        )
    operator = load(run, trust)
    signature, problem = operator.run.signature, problem_of(operator.run)
    _check_tables(output, residuals=problem, errors=with_errors, quantities=problem and problem.quantities)
    values, labels = _read_inputs(inputs, signature, allow_outside, tolerance, f"after {run}")
    if on_mesh:
        paraview.write_vtu(
            operator,
            read_inputs(values, signature, allow_outside),
            (axes or {}).get("t"),
            fields,
            allow_outside,
            output,
        )
        return
    listed = queries.read_points(points, signature) if points else None
    operator = Surrogate(laid_out_like(operator.run, values))
    try:
        if tolerance is None:
            found = _predicted(operator, values, axes, listed, fields, allow_outside)
        else:
            solved = operator.corrected(
                values, tolerance, axes, listed, fields, allow_outside, quantities=True
            )
            found = solved.predictions(*_asked(operator, axes, listed))
    except Outside as refusal:
        if labels is None or not refusal.cases:
            raise
        named = ", ".join(f"{case} is '{labels[case]}'" for case in refusal.cases[:SHOWN])
        reason = f"{refusal.reason}\nCases are counted from 0 as they come: {named}."
        raise Outside(reason, refusal.cases, refusal.remedy) from None
    unknown = None
    if with_errors and found.errors is None:
        if (wait := len(found) * (operator.run.history.get("solver_seconds") or 0)) > LONG_WAIT:
            print(
                f"Each answer's error may take {duration(wait)} in all; --no-error skips that.",
                file=sys.stderr,
            )
        try:
            found = replace(found, errors=operator.error(values))
        except UserError as error:
            unknown = error
    _write(replace(found, labels=labels), output)
    if unknown:
        print(unknown)


def _predicted(
    operator: Surrogate,
    inputs: Arrays,
    axes: Arrays | None,
    listed: Arrays | None,
    fields: Sequence[str] | None,
    allow_outside: bool,
) -> Predictions:
    answers = operator.predict(inputs, axes, listed, fields, allow_outside)
    (names, asked), problem, quantities = _asked(operator, axes, listed), problem_of(operator.run), {}
    residuals = case_residuals(operator.run, read_inputs(inputs, operator.run.signature, allow_outside))
    if problem and problem.quantities:
        quantities = operator.quantities(inputs, quantity_times(asked, names), allow_outside)
    return Predictions(
        names, asked, answers, None if residuals is None else residuals.numpy(), quantities=quantities
    )


def _asked(operator: Surrogate, axes: Arrays | None, listed: Arrays | None) -> tuple[list[str], Points]:
    """The coordinates and the points, with a grid's axes in the order of the answers'."""
    signature, asked = operator.run.signature, operator.run.layout
    names = list(signature.domain)
    if axes or listed:
        asked = as_points(read_coordinates(axes or listed or {}, signature, bool(axes)), bool(axes))
    if not asked.grid:
        return names, asked
    order = grid_order(signature, axes)
    return order, Points(tuple(asked.coords[names.index(name)] for name in order), grid=True)


def solve(
    words: Sequence[str],
    output: Path,
    grid: Sequence[str] | None,
    points: Path | None,
    fields: Sequence[str] | None,
) -> None:
    """Of the `words`, one that is no setting names the inputs."""
    files = [word for word in words if ("=" not in word and not word.startswith("~")) or Path(word).exists()]
    if len(files) > 1:
        raise UserError(
            f"Name one file of inputs, not {' and '.join(files)}. A problem is given as problem=FILE."
        )
    check_output(output, WRITERS)
    refuse_foreign(figure := output.with_suffix(".png"))
    axes = _parse_grid(grid) if grid else None
    config, problem = classical.read_settings([word for word in words if word not in files])
    _check_tables(output, errors=True, quantities=problem.quantities)
    values, labels = _read_inputs(
        Path(files[0]) if files else None, problem.signature, False, config["tolerance"], "among the settings"
    )
    listed = queries.read_points(points, problem.signature) if points else None
    found = classical.solve(config, problem, values, axes, listed, fields)
    print(f"Solved by {found.first.solver.title}.")
    _write(replace(found.answers, labels=labels), output)
    write_output(figure, found.figure())
    print(f"Drew it in {figure}.")


def _check_tables(output: Path, **written: Any) -> None:
    for name, suffix in BESIDE.items():
        if output.suffix.lower() == ".csv" and written.get(name):
            refuse_foreign(output.with_suffix(suffix))


def _read_inputs(
    path: Path | None, signature: Signature, allow_outside: bool, tolerance: float | None, where: str
) -> tuple[Arrays, np.ndarray | None]:
    if not signature.sensors:
        return {}, None
    if not path:
        raise UserError(f"Name a file with the inputs ({', '.join(signature.sensors)}) {where}.")
    return queries.read_inputs(path, signature, allow_outside, tolerance and read_tolerance(tolerance))


def _write(found: Predictions, output: Path) -> None:
    written = WRITERS[output.suffix.lower()](found, output)
    extent = f"{counted(len(found), 'case')} at {counted(found.points.count, 'point')}"
    print(f"Wrote {', '.join([*found.fields, *found.quantities])} for {extent} to {written}.")
    for name, column in (("residual", found.residuals), ("error", found.errors)):
        if column is not None:
            worst = int(column.argmax())
            case = worst if found.labels is None else found.labels[worst]
            print(
                f"Relative {name}: median {np.median(column):.2e}, worst {column[worst]:.2e} (case {case})."
            )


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
        print(f"{outside:,} of these cases lie outside what was trained on; `opnet predict` may refuse them.")


def _parse_grid(specs: Sequence[str]) -> dict[str, np.ndarray]:
    axes = {}
    for spec in specs:
        name, _, text = (part.strip() for part in spec.partition("="))
        if name in axes:
            raise UserError(f"--grid gives {name} twice.")
        try:
            text = with_unix_times(text)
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
