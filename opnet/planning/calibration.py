"""Measurements with a problem file: its unknowns are fitted to them, and its equations judged by them.

The operator then learns the calibrated equations. Where a solver can solve those, it does so as if there had
been no data, which is far more accurate than a network that is trained on both.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.data.split import until
from opnet.errors import UserError
from opnet.fit.inverse.misses import Forward, guessed
from opnet.fit.inverse.readings import Misfit, Readings, unexplained
from opnet.fit.regression.resampling import joined
from opnet.planning.facts import Facts, nonlinear_part, try_solver
from opnet.planning.fitted import fit_unknowns, sizes_of
from opnet.planning.forward import BATCH, Assimilated, Solved, read_off, solved_fields
from opnet.planning.needs import from_record
from opnet.planning.record import Record
from opnet.planning.recording import read_recording
from opnet.problem.problem import Problem, read_problem
from opnet.problem.source import Source
from opnet.problem.unknowns import Fitted
from opnet.solvers import counting
from opnet.solvers.solver import Solver

MOST_NUMBERS, MOST_COEFFICIENTS = 40, 400
ROLE_OF_READINGS = (
    "All the measurements fit or check the equations, and the operator learns from solved cases."
)


def calibrate(choices: Choices, facts: Facts, fit: bool) -> Facts:
    """The facts of the fitted problem. Without `fit`, each unknown is taken to be its guess."""
    problem, stored = facts.problem, facts.stored
    assert problem and stored
    _refuse_too_many(problem)
    if not fit:
        facts, told = _at_guesses(choices, facts), [*stored.notes, ROLE_OF_READINGS]
        generated = _generated(choices, facts)
        return replace(generated, calibration={"read": told, "notes": stored.guesses}) if generated else facts

    readings = Readings(_all_cases(choices, facts), problem.domain)
    report: dict[str, Any] = {}
    if problem.unknowns:
        forward: Forward = Solved(choices, problem, readings.cases)
        guess = guessed([*problem.unknowns.values()])
        if _lacks_conditions(problem) and not forward.prepare(guess, rough=True):
            readings = Readings(_merged(stored.train, stored.validation), problem.domain)
            forward = _assimilation(_at_guesses(choices, facts), problem, readings)
        elif not choices.peek("data.test"):
            # No reading is held out of the fit, so solved cases are the operator's test.
            train = stored.train if choices.peek("data.cases") else _merged(stored.train, _held_out(facts))
            facts = replace(facts, stored=replace(stored, train=train, test=None))
        fitted, report = fit_unknowns(problem, forward, readings, choices.given("seed") or 0)
        facts = _with_values(choices, facts, fitted)

    if not (generated := _generated(choices, facts)):
        return replace(facts, calibration=report)
    assert generated.solver
    if not report:
        misfits = _misfits(generated.solver, readings)
        report = {"misfits": sizes_of(misfits), "remarks": unexplained(misfits, generated.solver.error, {})}
        report["notes"] = [ROLE_OF_READINGS]
    if choices.peek("data.test") and stored.test:
        report["test_misfits"] = sizes_of(_misfits(generated.solver, Readings(stored.test, problem.domain)))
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


def _with_values(choices: Choices, facts: Facts, fitted: Fitted) -> Facts:
    assert facts.source
    problem = read_problem(choices.config["problem"], fitted)
    source = Source(problem, facts.source.recorded)
    return replace(facts, problem=problem, source=source, nonlinear=nonlinear_part(problem))


def _at_guesses(choices: Choices, facts: Facts) -> Facts:
    assert facts.problem
    guesses = {
        name: {"coefficients": [own.guess or 1.0] + [0.0] * (own.size - 1)}
        for name, own in facts.problem.unknowns.items()
    }
    return _with_values(choices, facts, guesses)


def _lacks_conditions(problem: Problem) -> bool:
    """Whether counting suggests that readings must stand in for a condition or an equation, on a box."""
    inside = sum(not equation.pinned for equation in problem.equations)
    return not problem.needs_mesh and bool(counting.short_axes(problem) or inside < len(problem.outputs))


def _assimilation(at_guesses: Facts, problem: Problem, readings: Readings) -> Assimilated:
    records = {name: Record(readings.cases, name, problem.domain) for name in readings.names}
    return Assimilated(problem, readings.cases, *from_record(at_guesses, True, records))


def _generated(choices: Choices, facts: Facts) -> Facts | None:
    """The run that solves its own cases, unless a loss is asked for or the equations do not suffice.

    On a shape, only a network that is asked for by name trains on the measurements: the mesh does far better.
    """
    assert facts.problem and facts.source
    on_data = facts.loss and (choices.peek("model.name") or not facts.problem.needs_mesh)
    if on_data or not facts.problem.drawable:
        return None
    solver = try_solver(choices, facts.source)[0]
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
