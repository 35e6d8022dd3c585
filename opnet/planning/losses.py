"""Which terms the loss has, and their weights."""

from __future__ import annotations

from dataclasses import dataclass

from opnet.config.choices import Choices
from opnet.errors import UserError, suggest
from opnet.planning.facts import Facts
from opnet.problem.problem import Problem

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


def choose_loss(choices: Choices, facts: Facts, exact: bool, affordable: int) -> str:
    """`exact` says that the fit is one least-squares solve, and `affordable` counts a default record."""
    name = choices.pick("loss.name", *_best_loss(facts, exact, affordable))
    if name != "data" and facts.problem is None:
        raise UserError(
            f"loss={name} needs equations, and problem=dataset has none. Use loss=data, or a problem file."
        )
    return name


def _best_loss(facts: Facts, exact: bool, affordable: int) -> tuple[str, str]:
    if facts.problem is None:
        return "data", "there are no equations"
    if facts.recording is None:
        return "hybrid", "there are both equations and stored data"
    if facts.loss:
        return facts.loss, "the problem's own setting"
    if facts.recording.wished:
        return "hybrid", "there are both equations and a record"
    if not facts.solver:
        return "physics", facts.unsolved
    if not facts.problem.inputs and facts.nonlinear and "t" in facts.problem.domain:
        return "hybrid", "on the equations alone, a long nonlinear evolution stalls"
    if exact or not facts.problem.inputs:
        return "physics", "the equations alone fix the answer"
    if affordable < FEWEST_WORTH_SOLVING and facts.nonlinear:
        return "physics", "solved cases would cost more than they help"
    return "hybrid", "solved cases are cheap, and the equations cover what lies between them"


def choose_weights(choices: Choices, loss: str, problem: Problem | None) -> Weights:
    data = 0.0 if loss == "physics" else choices.pick("loss.w_data", 1.0, "the default")
    equations = problem.equations if problem else []
    named = choices.peek("loss.weights")
    for name in named:
        if name not in (known := [equation.name for equation in equations]):
            raise UserError(f"loss.weights.{name} names no equation. {suggest(name, known)}")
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
    return weights
