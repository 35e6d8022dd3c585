"""The one place where candidates are compared: on the validation cases, the cheapest first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opnet.data.cases import Observations, Signature
from opnet.errors import RunFailed, UserError
from opnet.model.operator import Operator
from opnet.planning.model import Candidate, Contest, Model
from opnet.report.metrics import errors, largest_error
from opnet.report.wording import percent

#: A tolerance is pursued down to this share of it, since test cases differ from validation cases.
MARGIN = 0.6
#: A later candidate must be better by more than rounding, or the simpler one stays.
BETTER = 0.999


@dataclass(frozen=True)
class Selection:
    """The best candidate that needed no gradient steps, and one that is still to be trained, to beat it."""

    finished: Candidate | None
    untrained: Candidate | None


def select(models: Sequence[Model], contest: Contest, tolerance: float | None) -> Selection:
    """Gradient steps cost the most, so the first candidate that needs them is the last of all."""
    best, to_beat = None, math.inf
    for model in models:
        if contest.best <= (model.floor if tolerance is None else MARGIN * tolerance):
            continue
        for candidate in _candidates(model, contest, optional=best is not None):
            if model.choices.peek("loss.name") == "physics" and not candidate.plan.physics:
                raise UserError(f"model={model.name} learns from solved cases, and loss=physics uses none.")
            decisions = {topic: list(decision) for topic, decision in model.choices.decisions.items()}
            candidate.plan = replace(candidate.plan, decisions=decisions)
            if candidate.plan.recipe:
                return Selection(_refitted(best), candidate)
            if candidate.fitter:
                list(candidate.fitter.fit(candidate.operator, {}))
            error = math.inf
            if contest.validation:
                generated = not model.facts.stored
                error = validation_error(
                    candidate.operator, model.facts.signature, contest.validation, generated
                )
                contest.errors[candidate.name] = min(error, contest.errors.get(candidate.name, math.inf))
                print(f"{candidate.name}: validation error {percent(error)}", flush=True)
            if best is None or error < BETTER * to_beat:
                best, to_beat = candidate, error
    return Selection(_refitted(best), None)


def validation_error(operator: Operator, signature: Signature, cases: Observations, generated: bool) -> float:
    """For generated cases, the figure that a verdict judges.

    Stored data may be on any offset, and one of its outputs may be noise that no model can tell. So there it
    is the centered error, averaged over the outputs.
    """
    found = errors(operator, signature, cases, None)
    return (largest_error(found["outputs"])[1] if generated else found["centered"]) or 0.0


def _candidates(model: Model, contest: Contest, optional: bool) -> Iterator[Candidate]:
    """A model that `auto` tries after another may turn out not to suit, which must not end the run."""
    try:
        yield from model.candidates(contest)
    except (UserError, RunFailed) as cause:
        if not optional:
            raise
        print(f"model={model.name} was passed over: {cause}", flush=True)


def _refitted(best: Candidate | None) -> Candidate | None:
    if best and best.refit:
        return replace(best, operator=best.refit() or best.operator)
    return best
