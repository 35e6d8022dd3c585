"""Which stored cases, and which of their times, are held out from training."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from opnet.config.choices import Choices
from opnet.data import copies, split
from opnet.data.cases import Cases, Observations, Signature
from opnet.data.conform import extent
from opnet.errors import UserError
from opnet.fields import Points

FEWEST_TO_TRAIN = 3
MOST_HELD_OUT = 500
#: One run of so many times is split in time. This share is the record, and this of the record validates.
FEWEST_IN_ONE_RUN, RECORDED, VALIDATING = 12, 2 / 3, 1 / 4


def by_case(cases: Observations, test: Observations | None, choices: Choices, alone: bool) -> Cases:
    """Whole cases for each part. `test` is that of data.test, and data is `alone` without equations."""
    guesses: list[str] = []
    if test:
        cases = _unseen(cases, test, guesses)
    groups, path = copies.distinct_cases(cases), choices.peek("data.train")
    count = int(groups.max()) + 1
    sizes, levels = _sizes(count, test is None, alone, path), split.few_levels(cases, groups)
    parts, training, remarks = split.draw(count, sizes, levels, choices.given("data.seed"))
    parts[training[_wanted(len(training), alone, choices, path) :]] = split.UNUSED
    held_out, validation, train = split.partition(cases, parts[groups])
    notes = []
    if len(groups) > count:
        notes.append("Some cases have the same inputs, or nearly; those stay on one side of the split.")
    if held_out and len(held_out) >= 2 * (distinct := (parts == split.TEST).sum()):
        remarks.append(
            f"The {len(held_out):,} test cases are duplicates or near-duplicates of only {distinct:,}."
        )
    repeated = count > FEWEST_TO_TRAIN and bool(np.median(np.bincount(groups)) > 1)
    return Cases(
        train, validation, test or held_out, notes=notes, guesses=guesses + remarks, repeated=repeated
    )


def _unseen(cases: Observations, test: Observations, guesses: list[str]) -> Observations:
    """The cases that data.test does not repeat. It may ask about all of them at other points."""
    repeated = copies.repeated_in(cases, test)
    if not repeated.any():
        return cases
    if not repeated.all():
        guesses.append(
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
        guesses.append(
            "data.test has the training inputs at other points: its error is not that of new inputs."
        )
    return cases


def _same_values(cases: Observations, test: Observations) -> bool:
    shared = set(cases.values) & set(test.values)
    return all(
        np.isin(test.values[name].nan_to_num(), cases.values[name].nan_to_num()).all() for name in shared
    )


def _sizes(count: int, needs_test: bool, alone: bool, path: str) -> list[int]:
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


def _wanted(most: int, alone: bool, choices: Choices, path: str) -> int:
    fewest, wanted = FEWEST_TO_TRAIN if alone else 1, choices.given("data.cases")
    if wanted is not None and not (isinstance(wanted, int) and fewest <= wanted <= most):
        raise UserError(
            f"data.cases is {wanted}; expected a count from {fewest} to {most}, which is what {path} has "
            "left for training after validation and test."
        )
    return wanted or most


def to_record_end(cases: Cases, signature: Signature, choices: Choices, slack: float) -> Cases:
    """With training and validation stopped at data.record_end, give or take `slack`, and the record's end."""
    end, path = choices.given("data.record_end"), choices.peek("data.train")
    if "t" not in signature.domain:
        if end is not None:
            raise UserError(
                f"data.record_end needs a coordinate t, and {path} has ({', '.join(signature.domain)}). "
                "Call one t, as in 'data.coords={x:x,t:time}' or data.axes=[case,t,x]."
            )
        return cases
    axis, parts = list(signature.domain).index("t"), [cases.train, cases.validation]
    times = np.sort(np.concatenate([split.recorded_times(part, axis) for part in parts if part]))
    if end is not None:
        times = times[times <= end + slack]
        if not times.size:
            raise UserError(f"data.record_end is {end:.10g}, before anything that {path} has recorded.")
    last = float(times[-1])
    train, validation = (part and split.with_values(split.until(part, axis, last)) for part in parts)
    if not train:
        raise UserError(f"No training case in {path} has a value up to data.record_end, {end:.10g}.")
    reaches_end = end is not None and last < end <= last + np.diff(times).max(initial=0)
    if not reaches_end:
        limit = min(signature.domain["t"][1], np.inf if end is None else end)
        end = max(last, min(extent(times, train.points.grid)[1], limit))
    return replace(cases, train=train, validation=validation or None, record_end=end)


def joined_in_time(signature: Signature, cases: Observations) -> tuple[Signature, Observations]:
    """A log has a row for each time, which reads as a case. To a stepper it is one run, with forcings."""
    points = cases.points
    has_one_time_each = list(signature.domain) == ["t"] and not points.shared and points.count == 1
    if not has_one_time_each or any(signature.sensors.values()):
        return signature, cases
    times, order = points.coords[0].flatten().sort()
    if not (times.diff() > 0).all():
        return signature, cases
    inputs = {name: own[order].view(1, -1) for name, own in cases.inputs.items()}
    values = {name: own[order].view(1, -1) for name, own in cases.values.items()}
    sensors = {name: {"t": times.tolist()} for name in inputs}
    signature = replace(signature, sensors=sensors, axes=["t"], shape=[len(times)])
    return signature, Observations(inputs, Points((times,), grid=True), values)


def by_time(
    run: Observations, signature: Signature, end: float | None, slack: float
) -> tuple[Signature, Cases]:
    """One run. Nothing shows what an input does that stays the same all through, so only forcings remain."""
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
    guess = f"The data is one run. It is learned up to t = {end:g} (data.record_end), and tested after that."
    cases = Cases(train, split.after(train, axis, learned), test, end, guesses=[guess], one_run=True)
    return replace(signature, sensors=sensors), cases
