"""From a configuration to an experiment that is ready to train, or to a refusal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Cases, Signature
from opnet.errors import UserError
from opnet.model.operator import Operator
from opnet.model.part import describe
from opnet.planning import recipes
from opnet.planning.generated import Generator
from opnet.planning.knowledge import Knowledge
from opnet.planning.losses import choose_loss, choose_weights
from opnet.planning.networks import plan_network
from opnet.planning.situation import Situation
from opnet.planning.sizing import refuse_contradiction
from opnet.planning.suitability import wants_lstsq
from opnet.problem.problem import read_problem
from opnet.results.wording import percent
from opnet.training.plan import Plan


@dataclass(frozen=True)
class Experiment:
    """`operator` is None when only a description was asked of a POD model, which fitting chooses.

    `rival` describes a finished operator that the trained one has to beat on the validation cases.
    """

    situation: Situation
    plan: Plan
    operator: Operator | None
    rival: dict[str, Any] | None = None

    @property
    def covered(self) -> tuple[Mapping[str, Tensor], bool]:
        """The inputs that training covers, and whether they are draws of the whole family."""
        return self.situation.covered(self.plan.physics)


def resolve(config: Mapping[str, Any], typed: Sequence[str], describe_only: bool = False) -> Experiment:
    choices = Choices(config, typed)
    choices.note(
        "device",
        str(recipes.find_device(choices.given("device"))),
        "as set" if choices.peek("device") else "the best here",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(choices.pick("seed", 0, ""))
        situation = _situation(choices)
        if _wants_pod(situation):
            experiment = _plan_pod(situation, describe_only)
        else:
            experiment = Experiment(situation, *plan_network(situation, describe_only))
    notes, seconds = list(experiment.plan.notes), None
    notes += situation.cases.guesses
    if generator := situation.generator:
        if describe_only:
            choices.read |= {"data.test_cases", "data.test_at"}
        else:
            test, remarks = generator.test()
            situation.cases, notes, seconds = (
                replace(situation.cases, test=test),
                notes + remarks,
                generator.seconds_a_case,
            )
    elif situation.cases.test is None:
        notes.append("There are too few cases to hold any out, so no error can be measured. Give data.test.")
    notes += [f"The setting {key} does nothing in this run." for key in choices.idle()]
    decisions = {topic: [value, why] for topic, (value, why) in choices.decisions.items()}
    return replace(
        experiment, plan=replace(experiment.plan, decisions=decisions, notes=notes, solver_seconds=seconds)
    )


def read_stored(choices: Choices, signature: Signature | None) -> tuple[Signature, Cases]:
    from opnet.data import stored  # its readers are slow to import

    return stored.load(choices, signature)


def _situation(choices: Choices) -> Situation:
    file, generator, known = choices.config["problem"], None, None
    problem = None if set(file) == {"name"} and file["name"] == "dataset" else read_problem(file)
    if problem is None or choices.peek("data.train") is not None:
        signature, cases = read_stored(choices, problem.signature if problem else None)
        if problem and cases.train:
            known = Knowledge(problem, file, choices.given("data.seed"), cases.train.inputs)
    else:
        for name in (name for name, item in problem.inputs.items() if not item.drawable):
            raise UserError(
                f"Input '{name}' has no family or formula, so its cases must come from data.train=FILE."
            )
        known = Knowledge(problem, file, choices.given("data.seed"))
        generator = Generator(known, choices)
        signature, cases = problem.signature, Cases(record_end=generator.record_end)
    exact = wants_lstsq(choices, known)
    loss = choose_loss(choices, problem, generator, exact)
    weights = choose_weights(choices, loss, problem)
    if generator and not generator.known.reference:
        refuse_contradiction(generator.known.solver)
    if generator and loss != "physics":
        train, validation = generator.record()
        cases = replace(cases, train=train, validation=validation)
    return Situation(choices, signature, cases, weights, exact, known, generator)


def _wants_pod(situation: Situation) -> bool:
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


def _plan_pod(situation: Situation, describe_only: bool) -> Experiment:
    from opnet.regression import selection  # only runs on stored data need it

    choices, cases, signature = situation.choices, situation.cases, situation.signature
    choices.pick("model.name", "pod", "classical fits on the data's own modes are the ones to beat")
    if cases.train is None:
        raise UserError("model=pod needs training cases.")
    plan = Plan(None, None, None, physics=False, affine=False, record_end=cases.record_end)
    if describe_only:
        selection.describe(signature, cases.train, choices)
        choices.read |= {"dtype", "steps", "optimizer", "model.branch_width", "model.branch_depth"}
        return Experiment(situation, plan, None)
    start = selection.select(signature, cases.train, cases.validation, choices)
    choices.pick("dtype", str(start.operator.like.dtype).removeprefix("torch."), "what this branch needs")
    errors = ", ".join(f"{name} {percent(error)}" for name, error in start.candidates.items())
    plan = replace(plan, notes=[f"Validation errors of the closed-form candidates: {errors}."] * bool(errors))
    if start.recipe is None:
        if situation.exact:
            choices.given("optimizer.name")
        return Experiment(situation, replace(plan, validation=min(start.candidates.values())), start.operator)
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
    recipe = recipes.recipe(choices, start.operator, start.recipe, heavy=True)
    rival = None
    if finished := start.refitted or start.rival:
        name = min(start.candidates, key=start.candidates.__getitem__)
        rival = {
            "name": name,
            "error": start.candidates[name],
            "operator": describe(finished),
            "dtype": finished.like.dtype,
        }
    return Experiment(situation, replace(plan, data=data, recipe=recipe), start.operator, rival)
