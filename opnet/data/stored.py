"""Users' own files as cases to train on, or to evaluate a trained operator on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opnet.config.choices import Choices
from opnet.data import copies, files, split
from opnet.data.cases import Cases, Observations, Signature
from opnet.data.conform import conform, extent, require_inside, signature_of, with_layout
from opnet.data.layouts import read_arrays
from opnet.data.meshes import cells_of
from opnet.data.naming import FileCases, Naming, name_arrays
from opnet.data.positions import tolerance
from opnet.data.rows import in_rows, read_rows
from opnet.data.starts import add_starts
from opnet.data.unused_columns import refuse_forgotten_column, refuse_unlabelled_runs
from opnet.errors import UserError
from opnet.fields import Points

FEWEST_TO_TRAIN = 3
MOST_HELD_OUT = 500
#: One run of so many times is split in time. This share is the record, and this of the record validates.
FEWEST_IN_ONE_RUN, RECORDED, VALIDATING = 12, 2 / 3, 1 / 4


def load(choices: Choices, signature: Signature | None) -> tuple[Signature, Cases]:
    """Read data.train and data.test. A problem file passes its signature; otherwise the data implies one."""
    settings = {
        key: choices.given(f"data.{key}") for key in ("train", "test", "inputs", "outputs", "coords", "axes")
    }
    if settings["train"] is None:
        raise UserError("Name the file or folder to train on, as in data.train=runs.npz.")
    path, alone = Path(settings["train"]), signature is None
    naming = name_arrays(files.read(path), settings, signature, training=True)
    naming, reading = _read(naming)
    refuse_unlabelled_runs(naming, reading)
    if not all(map(str.isidentifier, naming.coords)):
        reading.guesses.append(f"Ask for {', '.join(naming.coords)} as {', '.join(reading.coords)}.")
    signature = with_layout(signature or signature_of(reading, naming), reading, naming)
    times = reading.coords.get("t", np.zeros(1))
    slack = tolerance(times, float(np.ptp(times)))
    cases = _observations(reading, naming, signature, bounded=not alone)
    refuse_forgotten_column(naming)
    notes, test = [f"Read {path}: {_summary(cases, signature)}.", *reading.notes], None
    guesses = reading.guesses
    if settings["test"] is not None:
        naming = name_arrays(files.read(settings["test"]), settings, signature, False, naming.arrays)
        naming, reading = _read(naming)
        test = _observations(reading, naming, signature, bounded=not alone)
        notes += [f"Read {settings['test']}: {_summary(test, signature)}.", *reading.notes]
        guesses += [guess for guess in reading.guesses if guess not in guesses]
        cases = _unseen(cases, test, guesses)

    if alone and test is None and choices.peek("model.name") == "stepper":
        signature, cases = _joined_in_time(signature, cases)
    if alone and len(cases) == 1 and test is None and len(np.unique(times)) >= FEWEST_IN_ONE_RUN:
        return _one_run(cases, signature, choices.given("data.record_end"), slack, notes, guesses)
    groups = copies.distinct_cases(cases)
    count = int(groups.max()) + 1
    sizes, levels = _sizes(count, test is None, alone, path), split.few_levels(cases, groups)
    parts, training, remarks = split.draw(count, sizes, levels, choices.given("data.seed"))
    parts[training[_wanted(len(training), alone, choices, path) :]] = split.UNUSED
    held_out, validation, train = split.partition(cases, parts[groups])
    train, validation, end = _record(train, validation, signature, choices, path, slack)
    test = test or held_out
    counts = [len(part) if part else 0 for part in (train, validation, test)]
    notes.append("Cases: {:,} for training, {:,} for validation, {:,} for testing.".format(*counts))
    if len(groups) > count:
        notes.append("Some cases have the same inputs, or nearly; those stay on one side of the split.")
    return signature, Cases(train, validation, test, end, notes, guesses + remarks)


def _joined_in_time(signature: Signature, cases: Observations) -> tuple[Signature, Observations]:
    """A log has a row for each time, which reads as a case. To a stepper it is one run, with forcings."""
    points = cases.points
    if (
        list(signature.domain) != ["t"]
        or points.shared
        or points.count > 1
        or any(signature.sensors.values())
    ):
        return signature, cases
    times, order = points.coords[0].flatten().sort()
    if not (times.diff() > 0).all():
        return signature, cases
    inputs, values = (
        {name: own[order].view(1, -1) for name, own in part.items()} for part in (cases.inputs, cases.values)
    )
    sensors = {name: {"t": times.tolist()} for name in inputs}
    signature = replace(signature, sensors=sensors, axes=["t"], shape=[len(times)])
    return signature, Observations(inputs, Points((times,), grid=True), values)


def _one_run(
    run: Observations,
    signature: Signature,
    end: float | None,
    slack: float,
    notes: list[str],
    guesses: list[str],
) -> tuple[Signature, Cases]:
    """Nothing shows what an input does that stays the same all through, so only forcings remain inputs."""
    sensors = {name: own for name, own in signature.sensors.items() if "t" in own}
    run = Observations({name: run.inputs[name] for name in sensors}, run.points, run.values)
    axis = list(signature.domain).index("t")
    times = split.recorded_times(run, axis).unique().tolist()
    count = round(RECORDED * len(times)) if end is None else sum(time <= end + slack for time in times)
    if not (fewest := round(RECORDED * FEWEST_IN_ONE_RUN)) <= count < len(times):
        raise UserError(
            f"The data is one run, and its record would have {count} of its {len(times)} times. Set "
            f"data.record_end to leave {fewest} or more to learn from, and some to test."
        )
    end, learned = times[count - 1], times[count - 1 - round(VALIDATING * count)]
    train, test = split.until(run, axis, end), split.after(run, axis, end)
    guesses = [
        *guesses,
        f"The data is one run. It is learned up to t = {end:g} (data.record_end), and tested after that.",
    ]
    cases = Cases(train, split.after(train, axis, learned), test, end, notes, guesses, one_run=True)
    return replace(signature, sensors=sensors), cases


def read_cases(path: Path, signature: Signature, data_settings: Mapping[str, Any]) -> Observations:
    """All cases of a file that is laid out like a run's training data."""
    naming = name_arrays(files.read(path), data_settings, signature, training=False)
    naming, reading = _read(naming)
    return _observations(reading, naming, signature, bounded=False)


def _read(naming: Naming) -> tuple[Naming, FileCases]:
    reading = read_rows(naming) if in_rows(naming) else read_arrays(naming)
    reading.guesses += naming.arrays.guesses
    return add_starts(naming, reading) if naming.starts else naming, reading


def _observations(reading: FileCases, naming: Naming, signature: Signature, bounded: bool) -> Observations:
    conform(reading, naming, signature)
    if bounded:
        require_inside(reading, naming, signature)
    for name, values in list(reading.values.items()):
        if np.isnan(np.fmax.reduce(values, None)):
            if not bounded or len(reading.values) == 1:
                raise UserError(
                    f"The output '{name}' in {naming.arrays.path} has no values: all are missing."
                )
            del reading.values[name]
    cases = reading.observations(cells_of(reading, naming))
    kept = _with_values(cases)
    if len(kept) < len(cases):
        reading.notes.append(f"{len(cases) - len(kept)} case(s) without any output value are left out.")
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


def _unseen(cases: Observations, test: Observations, notes: list[str]) -> Observations:
    """The cases that data.test does not repeat. It may ask about all of them at other points."""
    repeated = copies.repeated_in(cases, test)
    if not repeated.any():
        return cases
    if not repeated.all():
        notes.append(
            f"{repeated.sum():,} case(s) of data.train are in data.test too, or nearly, and are left out."
        )
        return cases.take(torch.from_numpy(~repeated))
    # Without inputs, other values at the same points are a repeated experiment, and so a fair test.
    if not cases.inputs and not _same_values(cases, test):
        return cases
    if all(map(np.array_equal, map(np.unique, cases.points.coords), map(np.unique, test.points.coords))):
        raise UserError(
            "data.test repeats every case of data.train, so its error would say nothing about new cases. "
            "Give other cases, or leave data.test out to have some held out."
        )
    if cases.inputs:
        notes.append(
            "data.test has the training inputs at other points: its error is not that of new inputs."
        )
    return cases


def _same_values(cases: Observations, test: Observations) -> bool:
    shared = set(cases.values) & set(test.values)
    return all(
        np.isin(test.values[name].nan_to_num(), cases.values[name].nan_to_num()).all() for name in shared
    )


def _sizes(count: int, needs_test: bool, alone: bool, path: Path) -> list[int]:
    """How many cases go to test and to validation. With equations, a few all go to training."""
    fewest = FEWEST_TO_TRAIN if alone else 1
    if alone and count < fewest + 1 + needs_test:
        raise UserError(
            f"Too few cases: {path} has {count} with clearly different inputs, and at least "
            f"{fewest + 1 + needs_test} are needed, to train, to validate and to test."
        )
    least = int(alone or count >= 5)
    test = min(max(least, count * 3 // 20), MOST_HELD_OUT) if needs_test else 0
    # Closed-form fits win their validation cases back, so a small set can spare more of them.
    share = max((count - test) // 10, min((count - test) // 5, 20) if alone else 0)
    return [test, min(max(least, share), MOST_HELD_OUT)]


def _wanted(most: int, alone: bool, choices: Choices, path: Path) -> int:
    fewest, wanted = FEWEST_TO_TRAIN if alone else 1, choices.given("data.cases")
    if wanted is not None and not (isinstance(wanted, int) and fewest <= wanted <= most):
        raise UserError(
            f"data.cases is {wanted}; expected a count from {fewest} to {most}, which is what {path} has "
            "left for training after validation and test."
        )
    return wanted or most


def _record(
    train: Any,
    validation: Observations | None,
    signature: Signature,
    choices: Choices,
    path: Path,
    slack: float,
) -> tuple[Observations, Observations | None, float | None]:
    """Stop both at data.record_end, and find the last recorded time."""
    end = choices.given("data.record_end")
    if "t" not in signature.domain:
        if end is not None:
            raise UserError(
                f"data.record_end needs a coordinate t, and {path} has ({', '.join(signature.domain)}). "
                "Call one t, as in 'data.coords={x:x,t:time}' or data.axes=[case,t,x]."
            )
        return train, validation, None
    axis = list(signature.domain).index("t")
    times = np.sort(
        np.concatenate([split.recorded_times(part, axis) for part in (train, validation) if part])
    )
    if end is not None:
        # Single precision may have rounded the last recorded time to just past the end.
        times = times[times <= end + slack]
        if not times.size:
            raise UserError(f"data.record_end is {end:.10g}, before anything that {path} has recorded.")
    last = float(times[-1])
    train = _with_values(split.until(train, axis, last))
    if validation:
        validation = _with_values(split.until(validation, axis, last)) or None
    if not train:
        raise UserError(f"No training case in {path} has a value up to data.record_end, {end:.10g}.")
    if end is not None and last < end <= last + np.diff(times).max(initial=0):
        return train, validation, end  # The readings go on right up to it.
    limit = min(signature.domain["t"][1], np.inf if end is None else end)
    return train, validation, max(last, min(extent(times, train.points.grid)[1], limit))


def _with_values(cases: Observations) -> Observations:
    filled = split.observed(cases)[0]
    return cases if filled.all() else cases.take(filled)
