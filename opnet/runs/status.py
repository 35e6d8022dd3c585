"""A run's verdict: finished, inaccurate or unverified."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opnet.config.choices import Choices
from opnet.data.cases import Cases, Observations
from opnet.data.split import thinned, until
from opnet.fit.stepper.frames import read_frames
from opnet.planning.model import NETWORK_SETTINGS
from opnet.planning.record import mean_and_spread
from opnet.planning.recording import RECORD_SETTINGS
from opnet.report.metrics import answer, errors, largest_error
from opnet.report.wording import counted, percent
from opnet.runs.folder import StoredRun

#: With no settings, generated cases must be answered within this.
USEFUL = 0.05
#: And stored ones within this share of the error of their mean. Nearer to it, chance decides which is less.
BETTER_THAN_MEAN = 0.9
#: An output that its mean gives this closely hardly differs from case to case, so there is nothing to learn.
NO_VARIATION = 1e-5
#: One run's forecast need not beat its last recorded time if it misses by less than this share of its spread.
SETTLED = 1e-2
#: The test cases on which that is judged, and the other inputs over which the mean is taken.
JUDGED_CASES, MEAN_CASES = 64, 12
#: The mean is not worked out if the error is below this share of that of the answers to other inputs.
CLEARLY_BETTER = 0.01


def last_answered(run: StoredRun) -> Any:
    return getattr(run.operator, "horizon", run.plan["record_end"])


def answers_whole_domain(run: StoredRun) -> bool:
    """Data alone says nothing of times beyond its record, unless the operator steps on to a `horizon`."""
    end = last_answered(run)
    return run.plan["physics"] or end is None or end >= run.signature.domain["t"][1]


def answered_part(run: StoredRun, cases: Observations) -> Observations:
    if answers_whole_domain(run):
        return cases
    return until(cases, list(run.signature.domain).index("t"), last_answered(run))


def status_of(
    run: StoredRun, cases: Cases, figures: Mapping[str, Any], remarks: Sequence[str]
) -> dict[str, Any]:
    """`status`, `worst_output`, and the `verdict` with which the summary opens."""
    test, outputs = cases.test and answered_part(run, cases.test), figures.get("outputs", {})
    if test and test is not cases.test:
        floor = run.history.get("solver_error", 0.0)
        outputs = (
            errors(run.operator, run.signature, test, None, floor)["outputs"] if test.points.count else {}
        )
    worst, error = largest_error(outputs)

    tolerance, status = run.config["tolerance"], "inaccurate"
    found = f"the error of {worst} is {percent(error)} on {counted(len(test or ()), 'test case')}"
    if run.history.get("fitted") and run.history.get("solver"):
        found = f"given the fitted values, {found}"
    if estimated := figures.get("estimated"):
        error, found = (
            estimated,
            f"no test case could be solved, and the error is estimated at {percent(estimated)}",
        )
    if error is None or not (test or estimated):
        status = "unverified"
        found = f"no error could be measured, as {run.history.get('untested') or 'there are no test values'}"
    elif not math.isfinite(error):
        found = f"some answers for {worst} are not finite"
    elif tolerance is not None and not error <= tolerance:
        found += f", which misses the tolerance of {percent(tolerance)}"
    elif tolerance is not None or _accuracy_was_set(run):
        status = "finished"
    elif run.history.get("solver") or not run.config["data"]["train"]:
        status = "finished" if error <= USEFUL else status
        found += "" if error <= USEFUL else f", which is over {percent(USEFUL)}"
    elif test and (useless := _no_better_than_mean(run, test, cases.train or cases.validation or test)):
        worst = useless
        found = f"{worst} is predicted no better than by its mean. Check that inputs and outputs are in step"
    elif test and cases.one_run and (useless := _no_better_than_last_time(run, test, cases.validation)):
        worst = useless
        found = f"{worst} is forecast no better than by repeating the record's last time"
    else:
        status = "finished"

    sentences = [f"{status.capitalize()}: {found}.", *remarks]
    if refused := figures.get("refused_cases"):
        sentences.append(f"That leaves out {counted(refused, 'test case')} that the operator refuses.")
    if cases.unsolved:
        lost = len(next(iter(cases.unsolved.values())))
        tried = lost + len(next(iter(cases.solved.values()), ()))
        sentences.append(f"{lost} of {tried} cases could not be solved, and inputs like them are refused.")
    return {"status": status, "verdict": " ".join(sentences), "worst_output": worst}


def _accuracy_was_set(run: StoredRun) -> bool:
    """A user who shapes the fit or the record may want a poor one, as in a study of what each part gives."""
    settings = [key for key in (*NETWORK_SETTINGS, *RECORD_SETTINGS) if key != "constraint"]
    used = set(Choices(run.config).changed(settings)) - set(run.history.get("idle", ()))
    return bool(used or run.config["problem"].get("loss") or run.config["problem"].get("record"))


def _no_better_than_mean(run: StoredRun, test: Observations, others: Observations) -> str | None:
    """An output whose mean answer to other inputs is as near to the test cases as their own answers."""
    test = thinned(test.take(slice(JUDGED_CASES)))
    own = answer(run.operator, test.inputs, test.points, list(test.values))
    levels = {name: mean_and_spread(others.values.get(name, own))[0] for name, own in test.values.items()}
    means = {name: torch.zeros_like(values) for name, values in own.items()}
    for shift in range(MEAN_CASES if test.inputs else 0):
        inputs = others.take((torch.arange(len(test)) * MEAN_CASES + shift) % len(others)).inputs
        for name, values in answer(run.operator, inputs, test.points, list(own)).items():
            means[name] += values / MEAN_CASES
        if not shift and all(
            _distance(own[name], truth) < CLEARLY_BETTER * _distance(MEAN_CASES * means[name], truth)
            for name, truth in test.values.items()
        ):
            return None
    for name, truth in test.values.items():
        guesses = own[name], means[name] if test.inputs and len(others) > 1 else levels[name], levels[name]
        miss, miss_of_mean, spread = (_distance(guess, truth) for guess in guesses)
        rounding = (
            NO_VARIATION * spread + 10 * torch.finfo(own[name].dtype).eps * truth.nan_to_num().double().norm()
        )
        if not (miss <= BETTER_THAN_MEAN * min(miss_of_mean, spread) or miss <= rounding):
            return name
    return None


def _no_better_than_last_time(run: StoredRun, test: Observations, record: Observations | None) -> str | None:
    """An output of one run whose forecast does not beat persistence, unless the run has all but settled."""
    assert record
    time, own = list(run.signature.domain).index("t"), answer(run.operator, test.inputs, test.points)
    gap = getattr(run.operator, "gap", None)
    before, after = (read_frames(part, time, gap) for part in (record, test))
    for name, truth in test.values.items():
        miss, spread = _distance(own[name], truth), _distance(truth.nanmean(), truth)
        miss_of_last = _distance(before.last_values(name), after.values(name))
        if miss > max(BETTER_THAN_MEAN * miss_of_last, SETTLED * spread):
            return name
    return None


def _distance(guess: torch.Tensor | float, truth: torch.Tensor) -> torch.Tensor:
    return (guess - truth).double().square().where(truth.isfinite(), 0).sum().sqrt()
