"""The plan for model=pod: a fit in closed form, or a network that has to beat one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from opnet.errors import UserError
from opnet.fit.plan import Plan
from opnet.fit.regression.projection import can_project
from opnet.model.operator import Operator
from opnet.model.part import describe
from opnet.planning import recipes
from opnet.planning.situation import Situation
from opnet.report.wording import percent


def wants_pod(situation: Situation) -> bool:
    choices = situation.choices
    if choices.peek("model.name") is not None:
        return choices.peek("model.name") == "pod"
    stored, train = situation.generator is None, situation.cases.train
    complete = train is not None and len(train) > 2 and set(train.values) == set(situation.signature.outputs)
    networked = choices.peek("features.name") is not None or (situation.known and situation.exact)
    return (
        stored
        and complete
        and bool(situation.signature.sensors)
        and not situation.weights.physics
        and not networked
    )


def plan_pod(
    situation: Situation, describe_only: bool
) -> tuple[Plan, Operator | None, dict[str, Any] | None]:
    """The plan, the operator, and the description of its closed-form rival."""
    from opnet.fit.regression import selection  # only runs on stored data need it

    choices, cases, signature = situation.choices, situation.cases, situation.signature
    choices.pick("model.name", "pod", "classical fits on the data's own modes are the ones to beat")
    if cases.train is None:
        raise UserError("model=pod needs training cases.")
    plan = Plan(None, None, None, physics=False, affine=False, record_end=cases.record_end)
    if describe_only:
        selection.describe(signature, cases.train, choices)
        choices.read |= {"dtype", "steps", "optimizer", "model.branch_width", "model.branch_depth"}
        return plan, None, None
    start = selection.select(signature, cases.train, cases.validation, choices)
    choices.pick("dtype", str(start.operator.like.dtype).removeprefix("torch."), "what this branch needs")
    errors = ", ".join(f"{name} {percent(error)}" for name, error in start.candidates.items())
    plan = replace(plan, notes=[f"Validation errors of the closed-form candidates: {errors}."] * bool(errors))
    if start.recipe is None:
        if situation.exact:
            choices.given("optimizer.name")
        return replace(plan, validation=min(start.candidates.values())), start.operator, None
    if situation.exact:
        raise UserError("optimizer=lstsq cannot train a network branch. Use model.branch=linear or kernel.")
    data = recipes.data_fit(
        situation.weights.data,
        start.operator.scales,
        cases.train,
        "gauss",
        start.recipe["batch"],
        start.recipe["relative"],
    )
    if can_project(cases.train):
        data = replace(data, cases=start.recipe["batch"], points=None, on_modes=True)
    recipe = recipes.recipe(choices, start.operator, start.recipe, heavy=True)
    baseline = None
    if finished := start.refitted or start.baseline:
        name = min(start.candidates, key=start.candidates.__getitem__)
        baseline = {
            "name": name,
            "error": start.candidates[name],
            "operator": describe(finished),
            "dtype": finished.like.dtype,
        }
    return replace(plan, data=data, recipe=recipe), start.operator, baseline
