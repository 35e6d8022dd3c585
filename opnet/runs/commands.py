"""The work of `opnet predict` and `opnet evaluate`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opnet.data import stored
from opnet.data.cases import Cases
from opnet.errors import UserError
from opnet.files import check_output
from opnet.report.metrics import errors, spread_of
from opnet.report.summary import physical_errors
from opnet.report.wording import aligned, counted, percent
from opnet.runs.evaluation import unseen
from opnet.runs.folder import open_cases
from opnet.runs.predictions import WRITERS, Predictions
from opnet.runs.questions import as_points, read_coordinates, read_inputs
from opnet.runs.refusals import cases_outside
from opnet.runs.residuals import case_residuals, problem_of, sample_residuals
from opnet.runs.surrogate import load

COLUMNS = {"mean": "mean", "median": "median", "p95": "95th percentile", "worst": "worst"}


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
    check_output(output, WRITERS)
    axes = _parse_grid(grid) if grid else None
    operator = load(run, trust)
    signature = operator.run.signature
    if signature.sensors and not inputs:
        raise UserError(f"Name a file with the inputs ({', '.join(signature.sensors)}) after {run}.")
    given, stations = stored.read_inputs(inputs, signature) if inputs and signature.sensors else ({}, {})
    values = read_inputs({**given, **stations}, signature, allow_outside)
    listed = stored.read_points(points, signature) if points else None
    arrays = {name: own.numpy() for name, own in values.items()}
    answers = operator.predict(arrays, axes, listed, fields, allow_outside)
    asked, names = operator.run.layout, list(axes or signature.domain)
    if axes:
        asked = as_points(list(axes.values()), grid=True)
    elif listed:
        asked = as_points(read_coordinates(listed, signature, grid=False), grid=False)
    residuals = case_residuals(operator.run, values)
    found = Predictions(names, asked, answers, None if residuals is None else residuals.numpy())
    written = WRITERS[output.suffix.lower()](found, output)
    extent = f"{counted(len(found), 'case')} at {counted(asked.count, 'point')}"
    print(f"Wrote {', '.join(answers)} for {extent} to {written}.")
    if residuals is not None:
        worst, case = residuals.max(0)
        print(f"Relative residual: median {residuals.median():.2e}, worst {worst:.2e} (case {case}).")


def evaluate(run: Path, data: Path | None = None, trust: bool = False) -> None:
    opened = load(run, trust).run
    if data:
        cases = Cases(test=stored.read_cases(data, opened.signature, opened.config["data"]))
    else:
        cases = open_cases(opened.path)
    found: dict[str, Any] = {"spread": {}}
    if cases.test:
        found = errors(opened.operator, opened.signature, cases.test, opened.plan["record_end"])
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
                axes[name] = np.linspace(float(start), float(stop), int(count))
            else:
                axes[name] = np.array([float(value) for value in text.split(",")])
        except (MemoryError, ValueError) as error:
            raise UserError(
                f"Cannot read --grid {spec}. Write x=0:1:101 (start:stop:count), or list values: t=0.3,0.4."
            ) from error
    return axes
