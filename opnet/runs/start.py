"""From the selected candidates to a run that can be stored, with the cases that will test it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Cases, Observations
from opnet.data.split import observed
from opnet.errors import UserError
from opnet.files import fingerprint
from opnet.fit import distributed
from opnet.planning.facts import Facts, analyse, read_stored, try_solver
from opnet.planning.model import Candidate, Contest, choose
from opnet.planning.needs import MOST_EXAMPLES, share_outside
from opnet.planning.supply import Supply
from opnet.planning.testing import with_tests
from opnet.report.metrics import even_grid
from opnet.runs import folder as files
from opnet.runs.conformal import calibrate
from opnet.runs.coverage import Coverage
from opnet.runs.folder import StoredRun
from opnet.runs.residuals import problem_of
from opnet.runs.selection import Selection, select
from opnet.trust import require_settings

#: A record spans its family if it leaves out less than this share of it.
SPANNED = 0.02


def start(
    folder: Path, choices: Choices, facts: Facts, contest: Contest, selection: Selection, seconds: float
) -> tuple[StoredRun, Cases]:
    """`seconds` is what the candidates took, which counts as training. Making test cases does not."""
    first = selection.untrained or selection.finished
    assert first
    cases = replace(facts.stored or Cases(record_end=facts.record_end), validation=contest.validation)
    supply, untested = contest.supply, facts.unsolved
    if facts.stored and not cases.test:
        supply, untested = _supply_for_few_cases(choices, facts)
    history: dict[str, Any] = {"candidates": contest.errors, "fingerprint": _fingerprint(choices.config)}
    history |= facts.calibration
    if supply:
        cases = with_tests(cases, choices, supply)
        cases = replace(cases, solved=supply.inputs(converged=True), unsolved=supply.inputs(converged=False))
        history |= {
            "solver": supply.solver.title,
            "solver_error": supply.error,
            "solver_seconds": supply.seconds_a_case,
            "solver_quantity_errors": dict(supply.solver.quantity_errors),
        }
        untested = f"{supply.solver.title} could not solve most of the test cases"
    history["untested"] = untested
    holes = _holes(facts)
    if facts.problem and facts.problem.shape and facts.problem.shape.file and not distributed.rank():
        files.write_config(folder, choices.config)  # now with the domain that the file gave
    notes = [*cases.guesses, *facts.calibration.get("notes", [])]
    history["idle"] = choices.idle()
    notes += [f"The setting {key} does nothing in this run." for key in history["idle"]]
    if facts.problem and not facts.stored:
        notes += [f"The input {name} is in no equation." for name in facts.problem.idle_inputs]

    def stored(candidate: Candidate) -> StoredRun:
        plan, own = candidate.plan, replace(cases, train=candidate.train)
        error = contest.errors.get(candidate.name)
        training = {"step": 0, "steps": plan.recipe.steps if plan.recipe else 0, "seconds": seconds}
        coverage = Coverage.fit(*_covered(facts, candidate), plan.affine, facts.signature, own, facts.problem)
        if not plan.recipe:
            coverage = coverage.measured(candidate.operator, facts.signature, own, plan.physics, error)
        recorded = candidate.train and (facts.stored or not candidate.whole_family or facts.recording.fixed)  # type: ignore[union-attr]
        run = StoredRun(
            path=folder,
            config=dict(choices.config),
            signature=replace(facts.signature, any_grid=candidate.any_grid),
            operator=candidate.operator,
            coverage=coverage,
            plan=asdict(replace(plan, notes=[*plan.notes, *notes])),
            layout=candidate.train.points if candidate.train and recorded else even_grid(facts.signature),
            training=training,
            history=history
            | {
                "route": candidate.name,
                "validation": error,
                "curve": list(candidate.curve),
                "holes": {} if plan.physics else holes,
            },
        )
        if facts.stored and not plan.recipe:
            run.history["calibration"] = calibrate(run, own, candidate.folds)
        return run

    run = stored(first)
    if selection.untrained and selection.finished:
        run.training["baseline"] = files.content_of(stored(selection.finished))
    return run, replace(cases, train=first.train)


def _holes(facts: Facts) -> dict[str, Tensor]:
    """For each output that has any, the stored points at which no training case has a value."""
    train = facts.stored and facts.stored.train
    if not (train and train.points.shared and train.has_gaps):
        return {}
    unseen = {name: ~observed(replace(train, values={name: own}))[1] for name, own in train.values.items()}
    return {name: own.reshape(train.points.shape) for name, own in unseen.items() if own.any()}


def _supply_for_few_cases(choices: Choices, facts: Facts) -> tuple[Supply | None, str]:
    """Where no stored case can be spared, solutions of the equations are the test, if they fix the answer."""
    few = "there are too few cases to hold any out; give data.test"
    if facts.source is None:
        return None, few
    solver = try_solver(choices, facts.source)[0]
    return Supply(solver) if solver else None, f"the equations cannot be solved by themselves, and {few}"


def _covered(facts: Facts, candidate: Candidate) -> tuple[Mapping[str, Tensor], bool]:
    """The inputs that training covers, and whether they are draws of the whole family."""
    recorded = candidate.train.inputs if candidate.train else {}
    if not (facts.problem and facts.problem.drawable) or (facts.stored and not candidate.plan.physics):
        return recorded, False
    spanned = candidate.whole_family or all(
        share_outside(facts.family[name][:256], values[:MOST_EXAMPLES]) < SPANNED
        for name, values in recorded.items()
    )
    if not spanned:
        return recorded, False
    if not recorded:
        return facts.family, True
    return {name: torch.cat([recorded[name].double(), own]) for name, own in facts.family.items()}, True


def _fingerprint(config: Mapping[str, Any]) -> list[str]:
    return [fingerprint(Path(path)) for path in (config["data"]["train"], config["data"]["test"]) if path]


def record_again(run: StoredRun, cases: Cases, trust: bool) -> Observations | None:
    """Training cases that were too large to keep: read from their files, or generated from the same seed."""
    choices = Choices(run.config)
    if not run.config["data"]["train"]:
        require_settings(run.config, trust)
        facts = analyse(choices)
        contest = Contest(Supply(facts.solver) if facts.solver else None, cases.validation, errors={})
        again = select(choose(choices, facts)[-1:], contest, None).untrained
        return again.train if again else None

    problem = problem_of(run)
    read = read_stored(choices, problem.signature if problem else None)[1]
    if "fingerprint" in run.history:
        same = run.history["fingerprint"] == _fingerprint(run.config)
    else:
        same = _same_values(read.validation, cases.validation)  # all that the first format kept of the file
    if not same:
        raise UserError(
            f"{run.config['data']['train']} has changed since this run began. "
            "Put the earlier data back, or train a new run."
        )
    return read.train


def _same_values(first: Observations | None, second: Observations | None) -> bool:
    if not (first and second):
        return first is second
    return all(
        torch.equal(own.nan_to_num(), second.values[name].nan_to_num()) for name, own in first.values.items()
    )
