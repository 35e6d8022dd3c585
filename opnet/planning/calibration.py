"""Measurements with a problem file: its unknowns are fitted to them, and its equations judged by them.

The operator then learns the calibrated equations. Where a solver can solve those, it does so as if there had
been no data, which is far more accurate than a network that is trained on both.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np
import torch

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.data.split import until
from opnet.errors import RunFailed, UserError
from opnet.fit.estimation import NOISY, Estimate, Fit, Forward
from opnet.fit.readings import Misfit, Readings, unexplained
from opnet.fit.regression.resampling import joined
from opnet.planning.facts import Facts, find_solver, nonlinear_part
from opnet.planning.forward import BATCH, Assimilated, Solved, read_off, solved_fields
from opnet.planning.needs import from_record
from opnet.planning.record import Record
from opnet.planning.recording import read_recording
from opnet.problem.problem import Problem, read_problem
from opnet.problem.source import Source
from opnet.problem.unknowns import Fitted, Unknown
from opnet.solvers import counting
from opnet.solvers.solver import Solver

MOST_NUMBERS, MOST_COEFFICIENTS = 40, 400
#: A number is not determined if its deviation is this many times its value and its guess.
UNBOUNDED = 10.0
#: Two numbers are hard to tell apart past this correlation, if that leaves each in doubt by this share.
CONFOUNDED, IN_DOUBT = 0.99, 0.1
ROLE_OF_READINGS = (
    "All the measurements fit or check the equations, and the operator learns from solved cases."
)


def calibrate(choices: Choices, facts: Facts, fit: bool) -> Facts:
    """The facts of the fitted problem. Without `fit`, each unknown is taken to be its guess."""
    problem, stored = facts.problem, facts.stored
    assert problem and stored
    guesses = {name: _stored(own, [own.guess or 1.0], []) for name, own in problem.unknowns.items()}
    guessed = _with_values(choices, facts, guesses)
    _refuse_too_many(problem)
    if not fit:
        told = {"read": [*stored.notes, ROLE_OF_READINGS], "notes": stored.guesses}
        return (
            replace(generated, calibration=told) if (generated := _generated(choices, guessed)) else guessed
        )

    readings = Readings(_all_cases(choices, facts), problem.domain)
    report: dict[str, Any] = {}
    if problem.unknowns:
        forward: Forward = Solved(choices, problem, readings.cases)
        if _lacks_conditions(problem) and not forward.prepare(_guess(problem), rough=True):
            readings = Readings(_merged(stored.train, stored.validation), problem.domain)
            forward = _assimilation(guessed, problem, readings)
        elif not choices.peek("data.test"):
            # No reading is held out of the fit, so solved cases are the operator's test.
            train = stored.train if choices.peek("data.cases") else _merged(stored.train, _held_out(facts))
            facts = replace(facts, stored=replace(stored, train=train, test=None))
        fitted, report = _fitted(problem, forward, readings, choices.given("seed") or 0)
        facts = _with_values(choices, facts, fitted)

    if not (generated := _generated(choices, facts)):
        return replace(facts, calibration=report)
    assert generated.solver
    if not report:
        misfits = _misfits(generated.solver, readings)
        report = {"misfits": _sizes(misfits), "remarks": unexplained(misfits, generated.solver.error, {})}
        report["notes"] = [ROLE_OF_READINGS]
    if choices.peek("data.test") and stored.test:
        report["test_misfits"] = _sizes(_misfits(generated.solver, Readings(stored.test, problem.domain)))
    return replace(generated, calibration=report | {"notes": [*stored.guesses, *report.get("notes", [])]})


def _refuse_too_many(problem: Problem) -> None:
    count, size = len(problem.unknowns), sum(own.size for own in problem.unknowns.values())
    if count > MOST_NUMBERS or size > MOST_COEFFICIENTS:
        raise UserError(
            f"There are {count} unknowns, with {size} coefficients in all; the limits are {MOST_NUMBERS} and "
            f"{MOST_COEFFICIENTS}. Give the values of some."
        )


def _merged(*parts: Observations | None) -> Observations:
    return reduce(joined, filter(None, parts))


def _held_out(facts: Facts) -> Observations | None:
    test = facts.stored and facts.stored.test
    if test and facts.record_end is not None:
        return until(test, list(facts.signature.domain).index("t"), facts.record_end)
    return test or None


def _all_cases(choices: Choices, facts: Facts) -> Observations:
    """Those of data.train up to the record's end, unless the user has asked for fewer."""
    assert facts.stored
    apart = choices.peek("data.test") or choices.peek("data.cases")
    return _merged(facts.stored.train, facts.stored.validation, None if apart else _held_out(facts))


def _guess(problem: Problem) -> np.ndarray:
    return np.concatenate([own.guess * np.eye(own.size)[0] for own in problem.unknowns.values()])


def _stored(unknown: Unknown, coefficients: list[float], factor: list[list[float]]) -> dict[str, Any]:
    return {"coefficients": coefficients + [0.0] * (unknown.size - len(coefficients)), "factor": factor}


def _with_values(choices: Choices, facts: Facts, fitted: Fitted) -> Facts:
    assert facts.source
    problem = read_problem(choices.config["problem"], fitted)
    source = Source(problem, facts.source.recorded)
    return replace(facts, problem=problem, source=source, nonlinear=nonlinear_part(problem))


def _lacks_conditions(problem: Problem) -> bool:
    """Whether counting suggests that readings must stand in for a condition or an equation, on a box."""
    inside = sum(not equation.pinned for equation in problem.equations)
    return not problem.needs_mesh and bool(counting.short_axes(problem) or inside < len(problem.outputs))


def _assimilation(guessed: Facts, problem: Problem, readings: Readings) -> Assimilated:
    records = {name: Record(readings.cases, name, problem.domain) for name in readings.names}
    return Assimilated(problem, readings.cases, *from_record(guessed, True, records))


def _generated(choices: Choices, facts: Facts) -> Facts | None:
    """The run that solves its own cases, unless a loss is asked for or the equations do not suffice.

    On a shape, only a network that is asked for by name trains on the measurements: the mesh does far better.
    """
    assert facts.problem and facts.source
    on_data = facts.loss and (choices.peek("model.name") or not facts.problem.needs_mesh)
    if on_data or not facts.problem.drawable:
        return None
    try:
        solver = find_solver(choices, facts.source)[0]
    except UserError:
        solver = None
    if solver is None:
        return None
    # These two settings have chosen among the readings.
    data = choices.config["data"] | {"cases": None, "record_end": None}
    recording = read_recording(Choices({**choices.config, "data": data}), facts.problem, None)
    return replace(facts, stored=None, record_end=None, recording=recording, solver=solver)


def _misfits(solver: Solver, readings: Readings) -> dict[str, Misfit]:
    parts = []
    for chosen in torch.arange(len(readings.cases)).split(BATCH if solver.problem.inputs else 1):
        cases = readings.cases.take(chosen)
        parts.append(read_off(solved_fields(solver, solver.problem.through(cases.inputs), cases), cases))
    return readings.misfits(torch.cat(parts).numpy()[readings.seen])


def _sizes(misfits: Mapping[str, Misfit]) -> dict[str, float]:
    return {name: own.size for name, own in misfits.items()}


def _fitted(
    problem: Problem, forward: Forward, readings: Readings, seed: int
) -> tuple[Fitted, dict[str, Any]]:
    """The values, and what the run keeps of the fit. Values from the wrong equations mean nothing."""
    unknowns, names = list(problem.unknowns.values()), _listed(problem.unknowns)
    estimate = Fit(unknowns, forward, readings, seed).estimate()
    if estimate is None:
        cause = getattr(forward, "cause", "") or "some measured cases have no solution"
        raise UserError(f"Fitting {names} takes a solver, and there is none at or near the guesses: {cause}")
    misfits, outliers = readings.misfits(estimate.predicted), readings.outliers(estimate.predicted)
    if remarks := unexplained(misfits, forward.error, _noise_where_far(readings, misfits)):
        advice = f"So no value is given for {names}. Check the equations and the guesses."
        raise RunFailed(" ".join([remarks[0], advice, *outliers]))
    if len(estimate.undetermined) > 1:
        raise RunFailed(
            f"The measurements cannot tell {_listed(estimate.undetermined)} apart: they can change together "
            "and leave every reading as it is. Give the value of one, or fit the combination that matters."
        )

    rows = np.split(np.arange(len(estimate.coefficients)), np.cumsum([own.size for own in unknowns])[:-1])
    numbers = {own.name: int(row[0]) for own, row in zip(unknowns, rows, strict=True) if not own.over}
    deviations = np.linalg.norm(estimate.factor, axis=1)
    reach = UNBOUNDED * np.maximum(abs(estimate.coefficients), abs(_guess(problem)))
    loose = [
        name for name, row in numbers.items() if problem.unknowns[name].guess and deviations[row] > reach[row]
    ]
    if free := estimate.undetermined or loose:
        raise RunFailed(
            f"The measurements do not determine {_listed(free)}: far other values fit them as well. "
            "Give the value, or measure something that depends on it."
        )
    fitted = {
        own.name: _stored(
            own,
            estimate.coefficients[row].tolist(),
            np.transpose(np.linalg.qr(estimate.factor[row].T, mode="r")).tolist(),
        )
        for own, row in zip(unknowns, rows, strict=True)
    }
    return fitted, {
        "fitted": fitted,
        "misfits": _sizes(misfits),
        "notes": outliers + _doubts(estimate, numbers),
    }


def _noise_where_far(readings: Readings, misfits: Mapping[str, Misfit]) -> dict[str, float]:
    """Misfits without a pattern are taken for noise, unless they are large and the readings are smooth."""
    far = [name for name, own in misfits.items() if own.size > NOISY * own.spread and not own.correlation]
    records = {name: Record(readings.cases, name, readings.domain) for name in far}
    return {name: own.noise * own.spread for name, own in records.items()}


def _doubts(estimate: Estimate, numbers: Mapping[str, int]) -> list[str]:
    deviations = np.linalg.norm(estimate.factor, axis=1)
    notes = [
        f"The measurements bound '{name}' on one side only, so its standard deviation understates the doubt."
        for name in estimate.one_sided
    ]
    if np.isnan(deviations).any():
        return ["There are no more readings than unknowns, so nothing shows the fit's uncertainty."]
    doubtful = [
        pair
        for pair in numbers.items()
        if deviations[pair[1]] > IN_DOUBT * abs(estimate.coefficients[pair[1]])
    ]
    for (first, i), (second, j) in combinations(doubtful, 2):
        correlation = estimate.factor[i] @ estimate.factor[j] / (deviations[i] * deviations[j])
        if abs(correlation) > CONFOUNDED:
            notes.append(
                f"The measurements can hardly tell '{first}' and '{second}' apart: their errors correlate by "
                f"{correlation:.4f}."
            )
    return notes


def _listed(names: Iterable[str]) -> str:
    return " and ".join(", ".join(f"'{name}'" for name in names).rsplit(", ", 1))
