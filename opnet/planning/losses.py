"""Which terms the loss has, and their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from opnet.config.choices import Choices
from opnet.errors import UserError, suggest
from opnet.planning.generated import Generator
from opnet.problem.problem import Problem

LOSSES = ("data", "physics", "hybrid")
WEIGHT_KEYS = {"residual": "loss.w_residual", "initial": "loss.w_ic", "boundary": "loss.w_bc"}
#: Fewer solved cases than this help a nonlinear operator less than they cost.
FEWEST_WORTH_SOLVING = 64


@dataclass(frozen=True)
class Weights:
    """The data's weight, and each equation's before `w_phys`."""

    data: float
    equations: list[float]

    @property
    def physics(self) -> bool:
        return any(self.equations)


def choose_loss(choices: Choices, problem: Problem | None, generator: Generator | None, exact: bool) -> str:
    """`generator` is None for stored data. `exact` says that the fit is one least-squares solve."""
    given = choices.peek("loss.name")
    name = choices.pick(
        "loss.name", *((given, "") if given else _best_loss(choices, problem, generator, exact))
    )
    if name != "data" and problem is None:
        raise UserError(
            f"loss={name} needs equations, and problem=dataset has none. Use loss=data, or a problem file."
        )
    if name != "data" and choices.peek("model.name") == "pod":
        raise UserError(
            f"model=pod takes its basis from data alone, so it cannot train with loss={name}. Use loss=data."
        )
    if problem and problem.unknowns and (name != "hybrid" or generator):
        raise UserError(
            f"Fitting the constant '{next(iter(problem.unknowns))}' takes both equations and measurements: "
            "use loss=hybrid with data.train=FILE."
        )
    return name


def _best_loss(
    choices: Choices, problem: Problem | None, generator: Generator | None, exact: bool
) -> tuple[str, str]:
    if problem is None or choices.peek("model.name") == "pod":
        return "data", "there are no equations" if problem is None else "model=pod learns from data"
    if generator is None or problem.unknowns:
        return "hybrid", "there are both equations and stored data"
    if (own := generator.known.file.get("loss")) is not None:
        if own not in LOSSES:
            raise UserError(
                f"The problem file asks for the unknown loss '{own}'. {suggest(str(own), LOSSES)}"
            )
        return own, "the problem's own setting"
    wishes = ("cases", "points", "times", "noise", "record_end", "train_at")
    if generator.own or any(choices.peek(f"data.{key}") is not None for key in wishes):
        return "hybrid", "there are both equations and a record"
    if not problem.inputs and generator.known.solver.marching and generator.known.solver.converged:
        return "hybrid", "on the equations alone, a long nonlinear evolution stalls"
    if exact or not problem.inputs:
        return "physics", "the equations alone fix the answer"
    if not generator.known.solver.converged or not generator.solvable:
        return "physics", generator.why_unsolved
    if generator.default_cases < FEWEST_WORTH_SOLVING and generator.known.nonlinear_term:
        return "physics", "solved cases would cost more than they help"
    return "hybrid", "solved cases are cheap, and the equations cover what lies between them"


def choose_weights(choices: Choices, loss: str, problem: Problem | None) -> Weights:
    data = 0.0 if loss == "physics" else choices.pick("loss.w_data", 1.0, "the default")
    equations = problem.equations if problem else []
    named = choices.peek("loss.weights")
    for name, weight in named.items():
        if name not in (known := [equation.name for equation in equations]):
            raise UserError(f"loss.weights.{name} names no equation. {suggest(name, known)}")
        if not 0 <= weight < math.inf:
            raise UserError(f"loss.weights.{name} must be zero or more, not {weight}.")
    if loss == "data" or choices.peek("w_phys") == 0:
        if loss != "data":
            choices.pick("w_phys", 0.0, "")
        weights = Weights(data, [0.0] * len(equations))
    else:
        choices.given("loss.weights")
        kinds = {e.kind: choices.pick(WEIGHT_KEYS[e.kind], 1.0, "the default") for e in equations}
        weights = Weights(data, [kinds[e.kind] * named.get(e.name, 1.0) for e in equations])
    if not weights.data and not weights.physics:
        raise UserError(
            f"With these weights, loss={loss} has no term left. Give the data or the equations some weight."
        )
    if problem and problem.unknowns and not (weights.data and weights.physics):
        raise UserError(
            "Fitting a constant takes both equations and measurements, so neither can have weight 0."
        )
    return weights
