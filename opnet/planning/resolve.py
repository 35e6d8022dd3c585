"""From a configuration to an experiment that is ready to train, or to a refusal."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Cases, Signature
from opnet.errors import UserError
from opnet.fit.plan import Plan
from opnet.model.operator import Operator
from opnet.planning import recipes
from opnet.planning.generated import Generator
from opnet.planning.knowledge import Knowledge
from opnet.planning.losses import choose_loss, choose_weights
from opnet.planning.networks import plan_network
from opnet.planning.pod import plan_pod, wants_pod
from opnet.planning.situation import Situation
from opnet.planning.sizing import refuse_contradiction
from opnet.planning.suitability import wants_lstsq
from opnet.problem.problem import read_problem


@dataclass(frozen=True)
class Experiment:
    """`operator` is None when only a description was asked of a POD model, which fitting chooses.

    `rival` describes a finished operator that the trained one has to beat on the validation cases.
    `seconds` is what it took to get the operator, which counts as training. Making test cases does not.
    """

    situation: Situation
    plan: Plan
    operator: Operator | None
    baseline: dict[str, Any] | None
    seconds: float

    @property
    def covered(self) -> tuple[Mapping[str, Tensor], bool]:
        """The inputs that training covers, and whether they are draws of the whole family."""
        return self.situation.covered(self.plan.physics)


def resolve(config: Mapping[str, Any], typed: Sequence[str], describe_only: bool = False) -> Experiment:
    began, choices = time.perf_counter(), Choices(config, typed)
    device = recipes.find_device(choices.given("device"))
    choices.note("device", str(device), "as set" if choices.peek("device") else "the best here")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(choices.pick("seed", 0, ""))
        situation = _situation(choices)
        if wants_pod(situation):
            plan, operator, baseline = plan_pod(situation, describe_only)
        else:
            (plan, operator), baseline = plan_network(situation, describe_only), None
    seconds = time.perf_counter() - began
    notes, generator = [*plan.notes, *situation.cases.guesses], situation.generator
    if generator and describe_only:
        choices.read |= {"data.test_cases", "data.test_at"}
    elif generator:
        test, remarks = generator.test()
        situation.cases = replace(situation.cases, test=test)
        notes += remarks
        plan = replace(plan, solver_seconds=generator.seconds_a_case)
    elif situation.cases.test is None:
        notes.append("There are too few cases to hold any out, so no error can be measured. Give data.test.")
    notes += [f"The setting {key} does nothing in this run." for key in choices.idle()]
    decisions = {topic: [value, why] for topic, (value, why) in choices.decisions.items()}
    return Experiment(situation, replace(plan, decisions=decisions, notes=notes), operator, baseline, seconds)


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
