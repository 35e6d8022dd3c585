"""A model that learns one window of time and repeats it, for long evolutions and for later times."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from opnet.architectures.stepper.solved import GOAL, Windows
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points
from opnet.fit.stepper.forcing import Dynamics, read_dynamics
from opnet.fit.stepper.frames import Frames, frames_of
from opnet.planning.facts import Facts
from opnet.planning.model import Candidate, Contest, Model, any_fit_will_do, stored_cases_suffice
from opnet.planning.recording import RECORD_SETTINGS
from opnet.planning.supply import Supply, noisy
from opnet.planning.testing import VALIDATION_CASES
from opnet.problem.source import seeded

STEPS = ("linear", "polynomial", "network", "fourier")
#: On stored data, `auto` leaves the stepper out if any of these is set, since they shape another model.
OTHERS_SETTINGS = ("p", "features", "constraint", "model")


class Stepper(Model):
    name, rank, floor, takes_one_run = "stepper", 30, GOAL, True

    def __init__(self, choices: Choices, facts: Facts) -> None:
        super().__init__(choices, facts)
        if (loss := choices.peek("loss.name")) not in (None, "data"):
            raise UserError(f"model=stepper learns from solved cases, so it cannot train with loss={loss}.")
        if not facts.stored:
            self.dynamics = _checked(facts)
        if not (facts.stored or facts.solver):
            raise UserError(f"model=stepper learns from solved cases, and there are none: {facts.unsolved}.")
        self.reads_a_record = _reads_a_record(choices, facts)
        self.frames = _checked_record(choices, facts) if self.reads_a_record else None
        choices.pick("loss.name", "data", "model=stepper learns from solved cases")

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        problem = facts.problem
        if facts.stored:
            return cls._suits_stored(choices, facts)
        if not (problem and problem.inputs and facts.nonlinear and any_fit_will_do(choices, facts)):
            return None
        if problem.needs_mesh or not (dynamics := read_dynamics(problem)):
            return None
        # A polynomial has room for the few modes that a forcing stirs, and not for those of a random field.
        if any(set(item.sensors) - {"t"} for item in problem.inputs.values()):
            return None
        if not dynamics.forcing and len(problem.domain) > 1:
            return None
        return "one window of this evolution is simpler than the whole of it"

    @staticmethod
    def _suits_stored(choices: Choices, facts: Facts) -> str | None:
        if facts.stored and facts.stored.one_run:
            return "no other model can learn from one run"
        if "t" not in facts.signature.domain or facts.loss == "hybrid" or choices.changed(OTHERS_SETTINGS):
            return None
        if not stored_cases_suffice(choices, facts):
            return None
        try:
            _checked_record(choices, facts)
        except UserError:
            return None
        return "one step of these trajectories may be simpler than the whole of them"

    def describe(self, supply: Supply | None) -> None:
        if self.reads_a_record:
            self.choices.pick("model.branch", ", ".join(STEPS), "whole validation cases choose")
            self.choices.read |= {"dtype", "steps", "optimizer", "model.branch_width", "model.branch_depth"}
            self.choices.read |= set(RECORD_SETTINGS)

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        if not self.reads_a_record:
            return Windows(self.choices, self.facts, self.dynamics).candidates(contest)
        from opnet.architectures.stepper.recorded import Steps  # few runs need it

        train, checks = self._record(contest)
        with _blaming_the_record():
            frames = self.frames or frames_of(self.facts.signature, train)
            steps = Steps(self.choices, self.facts, frames, checks)
        return steps.candidates(contest)

    def _record(self, contest: Contest) -> tuple[Observations, Observations | None]:
        """The training and validation cases. Generated ones get their start too, if the record lacks it."""
        recording, supply = self.facts.recording, contest.supply
        if not (recording and supply):
            return self.record(supply)[1], contest.validation
        axes, time = list(recording.points.coords), self.dynamics.time
        axes[time] = torch.cat([axes[time].new_tensor(supply.problem.domain["t"][:1]), axes[time]]).unique()
        points = Points(tuple(axes), grid=True)
        self.facts = replace(self.facts, recording=replace(recording, points=points, fixed=True))
        checks = supply.observe(supply.draw("validation", VALIDATION_CASES), points)[1]
        contest.validation = noisy(checks, recording.noise, seeded(supply.seed, "validation noise"))
        return self.record(supply)[1], contest.validation


def _checked(facts: Facts) -> Dynamics:
    """The problem's dynamics, unless it asks for something that a stepper cannot do."""
    assert facts.problem
    if cause := facts.problem.needs_mesh:
        raise UserError(f"model=stepper works on a plain box, and not on this problem: {cause}.")
    if not (dynamics := read_dynamics(facts.problem)):
        raise UserError(
            "model=stepper needs an evolution: a derivative in t, and conditions in time at its start alone."
        )
    return dynamics


def _reads_a_record(choices: Choices, facts: Facts) -> bool:
    """Whether the cases are given at fixed times, or with noise. Other solved cases can be read anywhere."""
    own = choices.config["problem"].get("record") or {}
    shaped = choices.changed(["data.points", "data.times", "data.noise"])
    return bool(facts.stored or shaped or {"points", "times"} & set(own))


def _checked_record(choices: Choices, facts: Facts) -> Frames | None:
    """The frames of the stored cases, if there are any."""
    if choices.peek("model.branch") not in (None, *STEPS):
        raise UserError(f"model=stepper has these steps for model.branch: {', '.join(STEPS)}.")
    if choices.peek("optimizer.name") == "lstsq":
        raise UserError("model=stepper has no use for optimizer=lstsq. Use model.branch=linear.")
    if not (facts.stored and facts.stored.train):
        return None
    with _blaming_the_record():
        return frames_of(facts.signature, facts.stored.train)


@contextmanager
def _blaming_the_record() -> Iterator[None]:
    try:
        yield
    except UserError as cause:
        raise UserError(f"model=stepper cannot learn from this record: {cause}.") from cause
