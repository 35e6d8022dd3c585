"""What every model offers, and which models a run tries."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import ClassVar

import torch

from opnet import plugins
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points
from opnet.fit.fitter import Fitter
from opnet.fit.plan import Plan
from opnet.model.operator import Operator
from opnet.planning.facts import Facts
from opnet.planning.recording import RECORD_SETTINGS
from opnet.planning.supply import Supply, noisy
from opnet.problem.inputs import Sample
from opnet.problem.source import seeded

#: The settings that only training by gradient steps, or by least squares, has a use for.
NETWORK_SETTINGS = ("p", "steps", "w_phys", "features", "constraint", "optimizer", "model", "loss")
#: A record's cases: an affine operator is fixed by as many as its inputs have dimensions.
AFFINE_CASES, NONLINEAR_CASES, FEWEST_CASES = 256, 1024, 16
#: What they may hold, in values, and cost, in floating-point operations.
RECORD_VALUES, RECORD_BUDGET = 2**21, 1.28e11


@dataclass(eq=False)
class Candidate:
    """One operator that a model puts forward, and the cases that it learns from.

    It is finished, unless a `fitter` sets its weights or its plan has a recipe of gradient steps. `refit`
    gives the same fit to other stored cases, if it can: to cross-validate it, and to add the validation cases
    if it wins. `whole_family` says that it holds for every input of the family, whatever `train` spans.
    """

    name: str
    operator: Operator
    plan: Plan
    train: Observations | None
    fitter: Fitter | None = None
    refit: Callable[[Observations], Operator | None] | None = None
    whole_family: bool = False
    #: For a fit that goes in rounds: the number of solved cases after each, and its estimated error.
    curve: Sequence[tuple[int, float]] = ()
    #: Its gradient steps are not taken if a later model's validation error is below this.
    floor: float = 0.0
    #: Nor if its error after a trial is over this many times the best.
    gain: float = math.inf
    #: Whether it answers inputs on another grid at their own resolution.
    any_grid: bool = False
    #: Once cross-validated: each fold's places among the training and validation cases, and their errors.
    folds: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()


@dataclass(eq=False)
class Contest:
    """What a model has to work with, and to beat. `errors` has each earlier candidate's validation error."""

    supply: Supply | None
    validation: Observations | None
    errors: dict[str, float]

    @property
    def best(self) -> float:
        return min(self.errors.values(), default=float("inf"))


class Model(ABC):
    """One option of the setting `model`. It reads its settings, and notes its decisions, in `choices`."""

    name: ClassVar[str]
    #: `auto` tries the models that suit in rising order of this, the cheapest first.
    rank: ClassVar[int] = 0
    #: `auto` does not try it once a candidate's validation error is below this, which it would hardly beat.
    floor: float = 0.0
    #: Once it has been tried, no later model's floor is lower than this.
    hard_to_beat: float = 0.0
    #: Whether it works from the equations on a shape, and not only on a box.
    takes_shapes: ClassVar[bool] = False
    #: Whether it can learn from a single run, and be judged on that run's later times.
    takes_one_run: ClassVar[bool] = False

    def __init__(self, choices: Choices, facts: Facts) -> None:
        """Raises `UserError` if it cannot do what the settings ask."""
        self.choices, self.facts = choices, facts

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        """Why `auto` should try it, or None. This solves nothing."""
        return None

    def describe(self, supply: Supply | None) -> None:  # noqa: B027
        """For `opnet check`: note the decisions that take no fit."""

    @abstractmethod
    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        """Each is fitted and entered in `contest.errors` before the next is asked for.

        Those that need gradient steps come last. A model that cannot beat `contest.best` stops early.
        """

    def record_size(self, points: Points) -> int:
        """How many cases a generated record has if nothing says so."""
        wanted = NONLINEAR_CASES if self.facts.nonlinear else AFFINE_CASES
        wanted = min(wanted, max(2 * FEWEST_CASES, RECORD_VALUES // points.count))
        affordable = int(RECORD_BUDGET / self.facts.solver.cost) if self.facts.solver else 0
        return max(FEWEST_CASES, min(wanted, affordable))

    def record(
        self, supply: Supply | None, points: Points | None = None, most: int | None = None
    ) -> tuple[Sample | None, Observations]:
        """The stored training cases, or else the cases of the generated record and their solutions.

        Those lie at `points`, unless the user has asked for others. With `most`, only so many are solved.
        """
        stored, recording = self.facts.stored, self.facts.recording
        if stored and stored.train:
            return None, stored.train
        if not (supply and recording):
            raise UserError(
                f"There are no solved cases to train on: {self.facts.unsolved}. "
                "Use loss=physics, give data.train, or name a solver of your own as the problem's reference."
            )
        self.choices.read |= set(RECORD_SETTINGS)
        points = recording.points if recording.fixed or points is None else points
        sample = recording.cases
        if not isinstance(sample, Sample):
            sample = supply.draw("train", sample or self.record_size(points))
        why = "the record's own" if recording.cases else "as many as help, and as the solver affords"
        self.choices.note("data.cases", len(sample), why)
        solved, train = supply.observe(sample.take(torch.arange(len(sample))[:most]), points)
        if not (train := noisy(train, recording.noise, seeded(self.facts.seed, "noise"))):
            raise UserError(
                "Not one training case could be solved. Use loss=physics, or check the reference."
            )
        return sample if most else solved, train


def any_fit_will_do(choices: Choices, facts: Facts) -> bool:
    """Whether a model may learn from whichever solved cases it likes, since nothing asks for a network."""
    if not (facts.solver and facts.recording) or facts.recording.wished or facts.loss not in (None, "data"):
        return False
    return not set(choices.changed(NETWORK_SETTINGS)) - {"loss.name"}


def stored_cases_suffice(choices: Choices, facts: Facts) -> bool:
    """Whether a model may learn from stored cases alone, since nothing asks for equations or features."""
    train = facts.stored.train if facts.stored else None
    if not (train and facts.signature.sensors) or choices.peek("features.name"):
        return False
    if len(train) < 3 or set(train.values) != set(facts.signature.outputs):
        return False
    if not facts.problem:
        return facts.loss in (None, "data")
    physics = facts.loss != "data" and choices.peek("w_phys") != 0
    return not physics and choices.peek("optimizer.name") != "lstsq"


def choose(choices: Choices, facts: Facts) -> list[Model]:
    """The models to try, in order. Each notes its decisions apart from the others'."""
    kinds = plugins.implementations("opnet.architectures", Model)
    wanted = plugins.chosen(Model, choices.given("model.name"), choices.given("model._target_"), kinds)
    on_mesh = facts.solver and facts.solver.takes_shapes
    if needs_mesh := on_mesh and facts.problem and facts.problem.needs_mesh:
        if wanted and not wanted.takes_shapes:
            raise UserError(
                f"model={wanted.name} takes only boxes, and this problem needs a mesh, since {needs_mesh}. "
                "Use model=auto."
            )
        kinds = [kind for kind in kinds if kind.takes_shapes]
    if facts.stored and facts.stored.one_run:
        if wanted and not wanted.takes_one_run:
            raise UserError(
                f"Too few cases: model={wanted.name} cannot learn from one run. Use model=stepper."
            )
        kinds = [kind for kind in kinds if kind.takes_one_run]
    reasons = {wanted: "as set"} if wanted else {kind: kind.suits(choices, facts) for kind in kinds}
    models = []
    for kind, why in reasons.items():
        if why:
            own = choices.fork()
            own.note("model", kind.name, why)
            models.append(kind(own, facts))
    for earlier, later in combinations(models, 2):
        later.floor = max(later.floor, earlier.hard_to_beat)
    return models
