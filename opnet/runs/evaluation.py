"""The figures with which a run ends, and the checks that keep a wrong result from passing as a right one."""

from __future__ import annotations

import math
import time
from typing import Any

import torch

from opnet.data.cases import Cases, Observations
from opnet.errors import RunFailed
from opnet.fit.plan import Plan
from opnet.model.part import build
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source, seeded
from opnet.report.metrics import answer, errors
from opnet.report.wording import percent
from opnet.runs.folder import StoredRun, save
from opnet.runs.residuals import problem_of, rules_of, sample_residuals, scaled_residuals

UNSEEN_CASES = 32
#: A scaled residual above this means that the equations are not met in any useful sense.
LARGE_RESIDUAL = 0.1


def unseen(run: StoredRun, problem: Problem, cases: Cases, purpose: str) -> Sample:
    """Fresh draws; an input without a family comes from held-out cases."""
    held_out = (cases.test if purpose == "residual" else None) or cases.validation or cases.train
    recorded = {
        name: held_out.inputs[name] for name, item in problem.inputs.items() if not item.drawable and held_out
    }
    drawn = Source(problem, recorded).draw(UNSEEN_CASES, seeded(run.config["data"]["seed"], purpose))
    return drawn.to(run.operator.like)


def _validation_error(run: StoredRun, validation: Observations) -> float | None:
    return errors(run.operator, run.signature, validation, None)["interpolation"]


def keep_better(run: StoredRun, cases: Cases) -> None:
    """Put a closed-form rival in the trained operator's place, if the validation cases prefer it."""
    baseline = run.training.get("baseline")
    if not baseline or not cases.validation:
        return
    error = _validation_error(run, cases.validation) or 0.0
    kept = "the closed-form fit" if baseline["error"] < error else "it"
    note = f"The network's validation error is {percent(error)}, so {kept} is kept."
    run.plan["notes"] = [*(line for line in run.plan["notes"] if not line.startswith("The network's")), note]
    if baseline["error"] < error:
        run.operator = build(baseline["operator"]).to(baseline["dtype"])
        run.plan["recipe"], run.plan["validation"] = None, baseline["error"]
        run.plan["decisions"]["model.branch"] = [baseline["name"], "the best on the validation cases"]
        run.training = {key: run.training[key] for key in ("step", "steps", "seconds")}
        save(run)


def measure(run: StoredRun, cases: Cases) -> dict[str, Any]:
    plan, problem = Plan.read(run.plan), problem_of(run)
    if problem and plan.constants and cases.train:
        _require_fit_to_data(run, plan, cases.train)
        _require_constants_determined(run, problem, cases)

    def residual_on(purpose: str) -> float | None:
        if not (problem and plan.term_sizes):
            return None
        return float(sample_residuals(run, problem, unseen(run, problem, cases, purpose)).mean())

    figures = dict.fromkeys(["interpolation", "extrapolation", "centered", "spread", "by_time"])
    if cases.test:
        figures = errors(run.operator, run.signature, cases.test, plan.record_end)
    validation, kind = plan.validation, "error"
    if validation is None and cases.validation:
        validation = _validation_error(run, cases.validation)
    elif validation is None and (validation := residual_on("validation")) is not None:
        kind = "residual"
    residual, notes = residual_on("residual"), list(plan.notes)
    if plan.physics and residual is not None and not residual < LARGE_RESIDUAL:
        notes.append(
            "The residual is large: the equations are not met. Train longer, or check that they have "
            "a smooth solution."
        )
    # Without inputs there is only one answer, and so no later query to repay anything.
    timed = cases.test if plan.solver_seconds is not None and run.signature.sensors else None
    return (
        figures
        | run.coverage.figures()
        | {
            "validation": validation,
            "validation_residual": residual_on("validation"),
            "whole_domain": plan.physics
            or plan.record_end is None
            or plan.record_end >= run.signature.domain["t"][1],
            "validation_kind": kind,
            "residual": residual,
            "train_seconds": run.training["seconds"],
            "steps": run.training["step"],
            "record_end": plan.record_end,
            "constants": run.training.get("constants", {}),
            "solver_seconds": plan.solver_seconds,
            "query_seconds": _seconds_a_case(run, timed) if timed else None,
            "problem": run.config["problem"]["name"],
            "settings": {topic: value for topic, (value, _) in plan.decisions.items() if " " not in topic},
            "notes": notes,
        }
    )


def _seconds_a_case(run: StoredRun, test: Observations) -> float:
    """Timed as the solver was: once, on all the test cases together, at the test points."""
    began = time.perf_counter()
    answer(run.operator, test.inputs, test.points)
    return (time.perf_counter() - began) / len(test)


def _constants(run: StoredRun) -> str:
    return ", ".join(f"'{name}'" for name in run.training["constants"])


def _require_fit_to_data(run: StoredRun, plan: Plan, train: Observations) -> None:
    train = train.take(slice(64))
    found = answer(run.operator, train.inputs, train.points, list(train.values))
    for name, values in train.values.items():
        miss = float((found[name] - values).square().nanmean().sqrt())
        if not miss <= 2 * plan.noise[name] + 0.01 * run.operator.scales[name]:
            raise RunFailed(
                f"No value was found for {_constants(run)}: the fit misses the measured {name} by "
                f"{miss:.3g}, and their noise is about {plan.noise[name]:.3g}. Check the equations and the "
                "guess, or train for more steps."
            )


def _require_constants_determined(run: StoredRun, problem: Problem, cases: Cases) -> None:
    constants = run.training["constants"]
    sample, rules = unseen(run, problem, cases, "validation").take(torch.arange(4)), rules_of(run, problem)
    base, *moved = (
        scaled_residuals(run, problem, sample, rules, constants | changed).flatten().double()
        for changed in [{}, *({name: 1.1 * value} for name, value in constants.items())]
    )
    # Each constant must leave a mark on the residual that no other can leave, and that stands out from it.
    marks = torch.stack([own - base for own in moved])
    faintest = max(float(base.norm()) / math.sqrt(10), 1e-2 * float(marks.norm(dim=1).min()))
    if not torch.linalg.svdvals(marks.cpu())[-1] > faintest:
        raise RunFailed(
            f"The measurements do not determine {_constants(run)}: other values meet the equations as "
            "well. Fit fewer constants, or train for more steps."
        )
