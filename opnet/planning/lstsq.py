"""When a network's weights are found by one least-squares solve, and when they cannot be."""

from __future__ import annotations

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.planning.axes import POLYNOMIAL_MAPS
from opnet.planning.facts import Facts
from opnet.planning.needs import Needs, survey_of
from opnet.planning.recipes import SINGLE_FLOOR
from opnet.solvers.collocation.discretisation import MOST_UNKNOWNS


def wants_lstsq(choices: Choices, facts: Facts, model_can: bool) -> bool:
    """If it was asked for and cannot be, this says why."""
    problem, features = facts.problem, choices.peek("features.name")
    clash = None if features in (None, *POLYNOMIAL_MAPS) else f"features={features}"
    clash = clash if model_can else f"model={choices.peek('model.name')}"
    term = facts.nonlinear
    if choices.peek("optimizer.name") == "lstsq":
        if clash:
            raise UserError(
                f"optimizer=lstsq solves for a spectral trunk on polynomial features, so it cannot go "
                f"with {clash}."
            )
        if problem is None:
            raise UserError(
                "On stored data alone, optimizer=lstsq fits model=pod. Leave model and features at auto."
            )
        if term:
            raise UserError(
                "optimizer=lstsq needs a problem that is affine in its inputs and outputs, but this one "
                f"has {term}. Use optimizer=soap."
            )
        return True
    if not problem or clash or term or facts.stored or choices.changed(["optimizer", "model.branch"]):
        return False
    order = max(sum(r.field.orders) for equation in problem.equations for r in equation.readings)
    stalls = (order > 2 and len(problem.domain) > 1) or (choices.peek("tolerance") or 1.0) < SINGLE_FLOOR
    return stalls and survey_of(choices, facts, exact=True).converged


def refuse_inexact(needs: Needs, train: Observations | None) -> None:
    size = needs.products
    if size > MOST_UNKNOWNS or (needs.survey and not needs.survey.converged):
        need = f"{size:,}" if size > MOST_UNKNOWNS else f"more than the {size:,} that were tried"
        raise UserError(
            f"optimizer=lstsq solves for up to {MOST_UNKNOWNS:,} basis functions, and this problem needs "
            f"{need}. Use optimizer=soap."
        )
    if train and needs.weights.data:
        same_gaps = all((values.isnan() == values[:1].isnan()).all() for values in train.values.values())
        if not (train.points.shared and same_gaps):
            raise UserError(
                "optimizer=lstsq needs every case to have values at the same points. Use optimizer=soap."
            )
