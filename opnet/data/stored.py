"""Users' own files as cases to train on, or to evaluate a trained operator on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from opnet.config.choices import Choices
from opnet.data import files, holdout, split
from opnet.data.cases import Cases, Observations, Signature
from opnet.data.conform import conform, require_inside, require_near, signature_of, with_layout
from opnet.data.file_cases import FileCases
from opnet.data.layouts import read_arrays
from opnet.data.meshes import cells_of
from opnet.data.naming import Naming, name_arrays
from opnet.data.positions import tolerance
from opnet.data.rows import in_rows, read_rows
from opnet.data.starts import add_starts
from opnet.data.unused_columns import refuse_forgotten_column, refuse_unlabelled_runs
from opnet.errors import UserError


def load(choices: Choices, signature: Signature | None) -> tuple[Signature, Cases]:
    """Read data.train and data.test. A problem file passes its signature; otherwise the data implies one."""
    keys, alone = ("train", "test", "inputs", "outputs", "coords", "axes"), signature is None
    settings = {key: choices.given(f"data.{key}") for key in keys}
    if settings["train"] is None:
        raise UserError("Name the file or folder to train on, as in data.train=runs.npz.")
    naming, reading = _read(name_arrays(files.read(settings["train"]), settings, signature, training=True))
    refuse_unlabelled_runs(naming, reading)
    if not all(map(str.isidentifier, naming.coords)):
        reading.guesses.append(f"Ask for {', '.join(naming.coords)} as {', '.join(reading.coords)}.")
    signature = with_layout(signature or signature_of(reading, naming), reading, naming)
    times = reading.coords.get("t", np.zeros(1))
    every = _observations(reading, naming, signature, bounded=not alone)
    refuse_forgotten_column(naming)
    notes, guesses, test = reading.notes, reading.guesses, None
    if settings["test"] is not None:
        naming, reading = _read(
            name_arrays(files.read(settings["test"]), settings, signature, False, naming.arrays)
        )
        test = _observations(reading, naming, signature, bounded=not alone)
        notes, guesses = notes + reading.notes, guesses + reading.guesses

    # Single precision may have rounded the last recorded time to just past data.record_end.
    slack = tolerance(times, float(np.ptp(times)))
    if alone and not test and choices.peek("model.name") == "stepper":
        signature, every = holdout.joined_in_time(signature, every)
    if alone and not test and len(every) == 1 and len(np.unique(times)) >= holdout.FEWEST_IN_ONE_RUN:
        signature, cases = holdout.by_time(every, signature, choices.given("data.record_end"), slack)
    else:
        cases = holdout.to_record_end(holdout.by_case(every, test, choices, alone), signature, choices, slack)
        counts = [len(part or ()) for part in (cases.train, cases.validation, cases.test)]
        notes += [
            "Cases: {:,} for training, {:,} for validation, {:,} for testing.".format(*counts),
            *cases.notes,
        ]
    return signature, replace(cases, notes=notes, guesses=list(dict.fromkeys(guesses + cases.guesses)))


def read_cases(path: Path, signature: Signature, data_settings: Mapping[str, Any]) -> Observations:
    """All cases of a file that is laid out like a run's training data."""
    naming, reading = _read(name_arrays(files.read(path), data_settings, signature, training=False))
    return _observations(reading, naming, signature, bounded=False)


def _read(naming: Naming) -> tuple[Naming, FileCases]:
    reading = read_rows(naming) if in_rows(naming) else read_arrays(naming)
    reading.guesses += [array.guess for array in naming.used.values() if array.guess]
    if naming.starts:
        naming = add_starts(naming, reading)
    return naming, reading


def _observations(reading: FileCases, naming: Naming, signature: Signature, bounded: bool) -> Observations:
    conform(reading, naming, signature)
    if bounded:
        require_inside(reading, naming, signature)
    else:
        require_near(reading, naming, signature)
    for name, values in list(reading.values.items()):
        if np.isnan(np.fmax.reduce(values, None)):
            if not bounded or len(reading.values) == 1:
                raise UserError(
                    f"The output '{name}' in {naming.arrays.path} has no values: all are missing."
                )
            del reading.values[name]
    cases = reading.observations(cells_of(reading, naming))
    kept = split.with_values(cases)
    if len(kept) < len(cases):
        reading.notes.append(f"{len(cases) - len(kept)} case(s) without any output value are left out.")
    reading.notes.insert(0, f"Read {naming.arrays.path}: {_summary(kept, signature)}.")
    return kept


def _summary(cases: Observations, signature: Signature) -> str:
    points, names = cases.points, ", ".join(signature.domain)
    if not signature.domain:
        where = "without coordinates"
    elif points.grid:
        where = f"on a grid of {' x '.join(map(str, points.shape))} in ({names})"
    else:
        where = f"at {points.count:,} shared" if points.shared else f"each at up to {points.count:,}"
        where += f" points in ({names})"
    return f"{len(cases):,} cases {where}"
