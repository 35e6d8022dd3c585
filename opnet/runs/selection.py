"""The one place where candidates are compared: on the validation cases, the cheapest first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

from opnet.data.cases import Observations, Signature
from opnet.data.copies import count_distinct
from opnet.data.split import thinned
from opnet.errors import RunFailed, UserError
from opnet.fit.loop import GradientDescent
from opnet.model.operator import Operator
from opnet.planning.devices import device_for_steps
from opnet.planning.model import Candidate, Contest, Model
from opnet.report.metrics import centered_error, worst_error
from opnet.report.wording import percent
from opnet.runs.cross_validation import FEW, Folds

#: A tolerance is pursued down to this share of it, since test cases differ from validation cases.
MARGIN = 0.6
#: Within this factor of the solver's error, it is the cases that limit a fit.
NEAR_SOLVER = 3
#: A later candidate must be better by more than rounding, or the simpler one stays.
BETTER = 0.999
#: Of several candidates that need gradient steps, the best after this share of its schedule is trained.
TRIAL = 0.1
#: A candidate may be this many times worse than another by chance. Tied ones share a floor of noise.
BY_CHANCE, BY_CHANCE_ON_FEW, TIED = 3, 30, 1.05


@dataclass(frozen=True)
class Selection:
    """The best candidate that needed no gradient steps, and one that is still to be trained, to beat it."""

    finished: Candidate | None
    untrained: Candidate | None


def select(models: Sequence[Model], contest: Contest, tolerance: float | None) -> Selection:
    """Gradient steps cost the most, so the candidates that need them wait until all others are known."""
    best, to_beat = None, math.inf
    finished: list[Candidate] = []
    waiting: list[tuple[Model, Candidate]] = []
    for model in models:
        if contest.best <= _good_enough(model, tolerance):
            continue
        for candidate in _candidates(model, contest, optional=bool(best or waiting)):
            if model.choices.peek("loss.name") == "physics" and not candidate.plan.physics:
                raise UserError(f"model={model.name} learns from solved cases, and loss=physics uses none.")
            decisions = {topic: list(decision) for topic, decision in model.choices.decisions.items()}
            candidate.plan = replace(candidate.plan, decisions=decisions)
            if candidate.plan.recipe:
                waiting.append((model, candidate))
                continue
            if candidate.fitter:
                list(candidate.fitter.fit(candidate.operator, {}))
            error = _error(model, candidate.operator, contest)
            if contest.validation:
                contest.errors[candidate.name] = min(error, contest.errors.get(candidate.name, math.inf))
                print(f"{candidate.name}: validation error {percent(error)}", flush=True)
            if best is None or error < BETTER * to_beat:
                best, to_beat = candidate, error
            if candidate.refit:
                finished.append(candidate)
    waiting = [(model, candidate) for model, candidate in waiting if contest.best >= candidate.floor]
    doubtful = best and any(candidate.gain < math.inf for _, candidate in waiting)
    if (len(waiting) > 1 or doubtful) and contest.validation:
        trials = [(_trial_error(*entry, contest), entry) for entry in waiting]
        trials.sort(key=lambda trial: trial[0])
        waiting = [entry for error, entry in trials if not error > entry[1].gain * contest.best]
    facts = models[0].facts
    if best and best.refit and best.train and facts.stored and facts.stored.one_run:
        best = replace(best, operator=best.refit(best.train) or best.operator)
    elif best:
        # A network that is still to be trained can only be compared on the validation cases.
        best = _cross_validated(best, finished, facts.signature, contest, judge=not waiting)
    return Selection(best, waiting[0][1] if waiting else None)


def _good_enough(model: Model, tolerance: float | None) -> float:
    """The validation error that makes this model needless. Near the solver's own, no model gains much."""
    solver = model.facts.solver
    return max(
        model.floor if tolerance is None else MARGIN * tolerance,
        NEAR_SOLVER * solver.error if solver else 0.0,
    )


def _error(model: Model, operator: Operator, contest: Contest) -> float:
    if not contest.validation:
        return math.inf
    return validation_error(operator, model.facts.signature, contest.validation, not model.facts.stored)


def _trial_error(model: Model, candidate: Candidate, contest: Contest) -> float:
    """The validation error of a copy after the same stages of training, each a fraction as long."""
    recipe, choices = candidate.plan.recipe, model.choices
    assert recipe
    recipe = recipe.shortened(TRIAL)
    plan, steps = replace(candidate.plan, recipe=recipe), recipe.steps
    operator = deepcopy(candidate.operator)
    operator.to(device_for_steps(choices.given("device"), operator.like.dtype)[0])
    fitter = GradientDescent(plan, model.facts.problem, candidate.train, choices.config["seed"], trust=True)
    try:
        list(fitter.fit(operator, {"steps": steps}))
    except RunFailed:
        return math.inf
    error = _error(model, operator.cpu(), contest)
    print(f"{candidate.name}: validation error {percent(error)} after a trial of {steps} steps", flush=True)
    return error


def validation_error(operator: Operator, signature: Signature, cases: Observations, generated: bool) -> float:
    """For generated cases, the figure that a verdict judges.

    Stored data may be on any offset, and one of its outputs may be noise that no model can tell. So there it
    is the centered error, averaged over the outputs.
    """
    if generated:
        return worst_error(operator, signature, cases)
    return centered_error(operator, signature, thinned(cases))


def _candidates(model: Model, contest: Contest, optional: bool) -> Iterator[Candidate]:
    """A model that `auto` tries after another may turn out not to suit, which must not end the run."""
    try:
        yield from model.candidates(contest)
    except (UserError, RunFailed) as cause:
        if not optional:
            raise
        print(f"model={model.name} was passed over: {cause}", flush=True)


def _cross_validated(
    best: Candidate, finished: Sequence[Candidate], signature: Signature, contest: Contest, judge: bool
) -> Candidate:
    """The winner, with its errors on each fold, and fitted to the validation cases too.

    If they may `judge`, the folds pick the winner among the candidates that chance may have put behind.
    """
    if not (best.refit and best.train and contest.validation):
        return best
    folds, few = Folds.of(best.train, contest.validation), count_distinct(contest.validation) < FEW
    reach = (BY_CHANCE_ON_FEW if few else BY_CHANCE) * contest.best
    near = [own for own in finished if contest.errors[own.name] <= reach]
    judge = judge and (few or any(contest.errors[own.name] > TIED * contest.best for own in near))
    contenders, to_beat = (near if judge else []) or [best], math.inf
    for candidate, answers in zip(contenders, folds.answers(contenders), strict=True):
        if answers is None:
            continue
        error = folds.error(answers, signature)
        if judge:
            contest.errors[candidate.name] = error
            print(f"{candidate.name}: cross-validation error {percent(error)}", flush=True)
        if error < BETTER * to_beat:
            best, to_beat = replace(candidate, folds=folds.by_part(answers, signature)), error
    if judge and best.folds:
        note = f"Cross-validation in {len(best.folds)} folds gives a centered error of {percent(to_beat)}."
        best.plan = replace(best.plan, notes=[*best.plan.notes, note])
    assert best.refit
    return replace(best, operator=best.refit(folds.cases) or best.operator)
