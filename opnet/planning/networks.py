"""The plan for a network, put together from the separate choices."""

from __future__ import annotations

from dataclasses import asdict, replace

import torch

from opnet.data.cases import Observations
from opnet.fit import lstsq
from opnet.fit.plan import DataFit, Plan
from opnet.model.operator import Operator
from opnet.planning import effort, recipes
from opnet.planning.architecture import Design, design
from opnet.planning.brief import Brief, write_brief
from opnet.planning.knowledge import Knowledge
from opnet.planning.physics import with_equations
from opnet.planning.situation import Situation
from opnet.solvers.collocation.discretisation import MOST_UNKNOWNS


def plan_network(situation: Situation, describe_only: bool) -> tuple[Plan, Operator]:
    """The operator is untrained, unless the plan is one least-squares solve."""
    choices, known, train = situation.choices, situation.known, situation.cases.train
    brief = write_brief(situation)
    made = design(choices, brief)
    dtype = recipes.choose_dtype(choices, brief.signature, brief.sizing.scales, brief.inputs, brief.exact)
    plan = Plan(
        data=_data_fit(situation, train, brief, made) if train and situation.weights.data else None,
        equations=None,
        recipe=None,
        physics=situation.weights.physics,
        affine=not brief.nonlinear and brief.model not in ("fused", "stacked", "modulated"),
        record_end=situation.cases.record_end,
        meshes=[asdict(mesh) for mesh in brief.sizing.meshes],
    )
    if known:
        plan = with_equations(plan, situation, known, brief, made)
    if known and brief.exact:
        why = "the problem is affine, and above second order in several coordinates"
        choices.pick("optimizer.name", "lstsq", why)
        if not describe_only:
            _fit_exactly(made.operator.double(), plan, situation, known)
        return plan, made.operator.to(dtype)
    operator = made.operator.to(dtype)
    if made.polynomial and effort.products(operator) <= MOST_UNKNOWNS:
        plan = replace(plan, ridge=effort.ridge(bool(brief.sizing.solver), bool(brief.nonlinear)))
    defaults, heavy = effort.schedule(plan, operator, brief.model, train)
    if plan.ridge and plan.affine and (steps := choices.peek("steps")):
        # The bottom of the bowl is no nearer in a shorter run, so its steps must be longer.
        defaults["lr"] *= min(6, max(1, defaults["steps"] / steps))
    if plan.ridge and choices.peek("optimizer.name") == "adam":
        defaults["optimizer"] = "adam"  # whitening has done most of SOAP's work, so its schedule suits both
    return replace(plan, recipe=recipes.recipe(choices, operator, defaults, heavy)), operator


def _data_fit(situation: Situation, train: Observations, brief: Brief, made: Design) -> DataFit:
    scaled = situation.choices.given("loss.scaled") is not False
    return recipes.data_fit(
        situation.weights.data,
        {name: brief.sizing.scales.spreads[name] if scaled else 1.0 for name in train.values},
        train,
        layout="per_case" if brief.alignment else made.layout,
        most_cases=effort.cases_a_step(train.points.count) if brief.nonlinear else None,
    )


def _fit_exactly(operator: Operator, plan: Plan, situation: Situation, known: Knowledge) -> None:
    train, generator, recorded = situation.cases.train, situation.generator, None
    if train and plan.data:
        # Generated inputs are known between their sensors too.
        recorded = (
            generator.train_sample if generator else known.problem.through(train.to(torch.float64).inputs)
        )
    lstsq.fit(operator, plan, known.problem, train, recorded)
