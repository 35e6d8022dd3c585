"""A model that learns one window of time and repeats it, for long evolutions and for later times."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import torch

from opnet.architectures.pod import Pod
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import RunFailed, UserError
from opnet.fields import Points, midpoints
from opnet.fit.plan import Plan
from opnet.fit.stepper import Trajectories, changed, fit_stepper, later_limit, until
from opnet.fit.stepper_forcing import NODES, Dynamics, read_dynamics
from opnet.model.stepper import SteppedOperator
from opnet.numerics.chebyshev import Partition
from opnet.numerics.resolution import values_on
from opnet.planning.facts import Facts, find_solver
from opnet.planning.model import Candidate, Contest, Model, any_fit_will_do
from opnet.planning.physics import with_residual
from opnet.planning.recording import RECORD_SETTINGS
from opnet.planning.supply import BATCH, Supply, noisy
from opnet.planning.testing import VALIDATION_CASES
from opnet.problem.inputs import Sample
from opnet.problem.problem import read_problem
from opnet.problem.source import Source, seeded
from opnet.report.metrics import errors, largest_error
from opnet.report.wording import percent
from opnet.solvers.noise import Denoised

#: The solved cases, and what they may cost in floating-point operations.
FEWEST_CASES, MOST_CASES, BUDGET = 24, 256, 2e10
#: The error to aim for, and the share of a `tolerance` that leaves room for unlucky test cases.
GOAL, MARGIN = 1e-5, 0.3
#: One window's errors add up over the rollout, so it is fitted to this share of the goal.
WINDOW_SHARE = 0.03
#: The first windows span this phase of the solution, in radians.
PHASE, FEWEST_WINDOWS, MOST_WINDOWS = 1.0, 8, 4096
#: Windows are halved while that leaves this share of the error. A rollout that misses by more than FAILED
#: says nothing, so the error of one window is watched in its place, and the windows are quartered.
GAIN, FAILED = 0.5, 0.3
#: Two fits that are this many times worse than an earlier model's will not be followed by a winner.
HOPELESS = 1e3
#: Noise in the states is this share of the last fit's error in a step, taken between the goal and this limit.
NOISE_SHARE, ROUGH = 0.1, 1e-3
#: A tolerance allows this many times the cases.
EFFORT = 3
#: The error past the domain is measured up to these multiples of its span, on so many cases and times.
HORIZONS, LATER_CASES, LATER_TIMES = (1, 1.25, 1.5, 2), 16, 64
#: On stored data, `auto` leaves the stepper out if any of these is set, since they shape another model.
OTHERS_SETTINGS = ("p", "features", "constraint", "model")


class Stepper(Model):
    name, rank, floor, takes_one_run = "stepper", 30, GOAL, True

    def __init__(self, choices: Choices, facts: Facts) -> None:
        super().__init__(choices, facts)
        if (loss := choices.peek("loss.name")) not in (None, "data"):
            raise UserError(f"model=stepper learns from solved cases, so it cannot train with loss={loss}.")
        if not facts.stored:
            self.dynamics = _checked(choices, facts)
        if not (facts.stored or facts.solver):
            raise UserError(f"model=stepper learns from solved cases, and there are none: {facts.unsolved}.")
        if _reads_a_record(choices, facts):
            _check_record(choices, facts)
        choices.pick("loss.name", "data", "model=stepper learns from solved cases")
        self.tolerance = choices.peek("tolerance")
        self.goal = MARGIN * self.tolerance if self.tolerance else GOAL
        self.effort = EFFORT if self.tolerance else 1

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
        if (
            "t" not in facts.signature.domain
            or not Pod.suits(choices, facts)
            or choices.changed(OTHERS_SETTINGS)
        ):
            return None
        try:
            _check_record(choices, facts)
        except UserError:
            return None
        return (
            "one step of these trajectories may be simpler than the whole of them"
            if facts.loss != "hybrid"
            else None
        )

    def describe(self, supply: Supply | None) -> None:
        if _reads_a_record(self.choices, self.facts):
            self.choices.pick(
                "model.branch", "linear, polynomial, network, fourier", "whole validation cases choose"
            )
            self.choices.read |= {"dtype", "steps", "optimizer", "model.branch_width", "model.branch_depth"}
            self.choices.read |= set(RECORD_SETTINGS)

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        if not _reads_a_record(self.choices, self.facts):
            return self._from_solver(contest)
        from opnet.planning.steps import Steps

        train, checks = self._record(contest)
        with _blaming_the_record():
            steps = Steps(self.choices, self.facts, train, checks)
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

    def _from_solver(self, contest: Contest) -> Iterator[Candidate]:
        assert contest.supply
        solve = Denoised(contest.supply.solver, contest.supply.solve, self.facts.record_end)
        cases, train = self._solved(contest.supply, solve)
        contest.validation = contest.validation and solve.observed(contest.validation)
        checks = [own for own in (contest.validation, train) if own]
        operator, error = self._best_fit(cases, checks, contest.best)
        if not error < 1:
            cause = f"with {operator.windows} windows its rollouts blow up or stray, and more did not help"
            if self.choices.peek("model.name"):
                raise RunFailed(f"model=stepper cannot follow this problem: {cause}. Use model=auto.")
            print(f"model=stepper was passed over: {cause}.", flush=True)
            return
        self.choices.note("windows", operator.windows, "the best on whole validation cases")
        operator, plan = until(operator, cases.problem.domain["t"][1]), Plan(self.facts.record_end)
        if error < contest.best:
            breaks = [operator.start + operator.width * number for number in range(operator.windows)]
            in_time = Partition([*breaks, operator.horizon], [NODES] * operator.windows)
            finite = changed(operator, branch=changed(operator.branch, reach=math.inf)).double()
            plan = with_residual(plan, self.facts, finite, cases.with_time(cases.space, in_time))
            operator, notes = self._extended(operator, error, checks[0].points)
            plan = replace(plan, notes=notes)
        operator.to(getattr(torch, self.choices.pick("dtype", "float64", "errors add up over the windows")))
        whole_family = not self.facts.recording.cases  # type: ignore[union-attr]
        curve = [(len(cases), error)]
        yield Candidate(self.name, operator, plan, train, whole_family=whole_family, curve=curve)

    def _solved(self, supply: Supply, solve: Denoised) -> tuple[Trajectories, Observations]:
        """The training cases, and the same on a plain grid for the run's record."""
        recording, problem = self.facts.recording, supply.problem
        assert recording
        self.choices.read |= {"data.cases", "data.train_at"}
        sample = recording.cases
        if not isinstance(sample, Sample):
            affordable = min(MOST_CASES, max(FEWEST_CASES, int(BUDGET / supply.solver.cost)))
            count = sample or self.effort * affordable
            corners = [problem.corners(seeded(supply.seed, "stepper"), count // 4)] if count >= 8 else []
            sample = Sample.join([*corners, supply.draw("train", count - sum(map(len, corners)))])
        solutions, values = [], []
        for batch in torch.arange(len(sample)).split(BATCH):
            solution = solve(sample.take(batch))
            values.append(values_on(solution.fields, problem.outputs, recording.points))
            # A reference marks a case that it cannot solve with NaN alone.
            solutions.append(replace(solution, converged=values[-1].flatten(2).sum((0, 2)).isfinite()))
        solved = torch.cat([solution.converged for solution in solutions])
        if not solved.any():
            raise UserError(
                "Not one training case could be solved. Use loss=physics, or check the reference."
            )
        self.choices.note("data.cases", int(solved.sum()), "as set, or as many as the solver affords")
        inputs = {name: own[solved] for name, own in sample.sensors.items()}
        outputs = dict(zip(problem.outputs, torch.cat(values, dim=1)[:, solved], strict=True))
        end = problem.domain["t"][1] if recording.end is None else recording.end
        cases = Trajectories(problem, self.dynamics, inputs, solutions, end).resolved(self.goal)
        return cases, Observations(inputs, recording.points, outputs)

    def _best_fit(
        self, cases: Trajectories, checks: list[Observations], to_beat: float
    ) -> tuple[SteppedOperator, float]:
        """Shorter windows are nearer to linear, but there are more of them to take and to err in.

        No fit sees a whole rollout, so the training cases check it too: they show a rare blow-up.
        """
        phase = cases.pace() * (cases.end - cases.start)
        windows = min(MOST_WINDOWS, max(FEWEST_WINDOWS, math.ceil(phase / PHASE)))
        # A field's weak modes always need noise. Other states get it once good steps make a bad rollout.
        in_space = bool(cases.space) and not self.dynamics.linear
        best, least, earlier, noise = None, math.inf, math.inf, NOISE_SHARE * self.goal if in_space else 0.0
        while windows <= MOST_WINDOWS:
            operator, step_error = fit_stepper(cases, windows, WINDOW_SHARE * self.goal, noise)
            error = max(self._error(operator, own) for own in checks)
            gained = error < GAIN * least or (least > FAILED and step_error < GAIN * earlier)
            hopeless = best is not None and min(error, least, 1.0) > HOPELESS * to_beat
            if best is None or error < least:
                best, least = operator, error
            if least <= self.goal or hopeless or not gained:
                break
            windows *= 4 if error > FAILED and step_error > ROUGH else 2
            unstable = in_space or (error > FAILED and step_error <= ROUGH)
            earlier, noise = (
                step_error,
                NOISE_SHARE * min(max(step_error, self.goal), ROUGH) if unstable else 0.0,
            )
        assert best
        return best, least

    def _error(self, operator: SteppedOperator, cases: Observations) -> float:
        return largest_error(errors(operator, self.facts.signature, cases, None)["outputs"])[1] or 0.0

    def _extended(
        self, operator: SteppedOperator, error: float, grid: Points
    ) -> tuple[SteppedOperator, list[str]]:
        """The operator with its horizon as far past the domain as solved cases bear it out, and a note."""
        signature, time = self.facts.signature, self.dynamics.time
        limit = later_limit(error, self.tolerance)
        known = not any("t" in sensors for sensors in signature.sensors.values())
        if not (known and error <= limit and self.facts.record_end is None):
            return operator, []
        start, end = signature.domain["t"]
        ends = [start + multiple * (end - start) for multiple in HORIZONS]
        stretches = [midpoints(span, LATER_TIMES) for span in pairwise(ends)]
        points = Points((*grid.coords[:time], torch.cat(stretches), *grid.coords[time + 1 :]), grid=True)
        later, notes = self._later_cases(ends[-1], points), []
        if later is None:
            return operator, [f"Times after {end:g} are refused, as no error could be measured there."]
        for number, (horizon, times) in enumerate(zip(ends[1:], stretches, strict=True)):
            own = Points((*grid.coords[:time], times, *grid.coords[time + 1 :]), grid=True)
            values = {name: v.split(LATER_TIMES, 1 + time)[number] for name, v in later.values.items()}
            longer = until(operator, horizon)
            found = errors(longer, signature, Observations(later.inputs, own, values), None)
            missed = largest_error(found["outputs"], ["interpolation"])[1] or 0.0
            # An offset would hide an error, so it is also measured against each output's variation.
            varied = [own["rms_error"] / operator.scales[name] for name, own in found["physical"].items()]
            if not (missed := max(missed, *varied)) <= limit:
                break
            operator = longer
            notes = [
                f"It also answers past the domain, up to t = {horizon:g}. From t = {ends[number]:g} to there "
                f"its error is {percent(missed)} on {len(later)} unseen case(s)."
            ]
        return operator, notes

    def _later_cases(self, end: float, points: Points) -> Observations | None:
        """Fresh cases of the same problem up to a later end, unless any of them cannot be solved."""
        file = self.choices.config["problem"]
        domain = {**file["domain"], "t": [self.facts.signature.domain["t"][0], end]}
        try:
            longer = read_problem({**file, "domain": domain}, self.facts.calibration.get("fitted"))
            solver = find_solver(self.choices.fork(), Source(longer, {}))[0]
            if solver is None:
                return None
            supply = Supply(solver)
            sample = supply.draw("later", LATER_CASES)
            cases = supply.observe(sample, points)[1]
        except UserError:
            return None
        return cases if cases and len(cases) == len(sample) else None


def _checked(choices: Choices, facts: Facts) -> Dynamics:
    """The problem's dynamics, unless it or the settings ask for something that a stepper cannot do."""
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


def _check_record(choices: Choices, facts: Facts) -> None:
    from opnet.planning.steps import STEPS, frames_of  # few runs need it

    if choices.peek("model.branch") not in (None, *STEPS):
        raise UserError(f"model=stepper has these steps for model.branch: {', '.join(STEPS)}.")
    if choices.peek("optimizer.name") == "lstsq":
        raise UserError("model=stepper has no use for optimizer=lstsq. Use model.branch=linear.")
    if facts.stored and facts.stored.train:
        with _blaming_the_record():
            frames_of(facts, facts.stored.train)


@contextmanager
def _blaming_the_record() -> Iterator[None]:
    try:
        yield
    except UserError as cause:
        raise UserError(f"model=stepper cannot learn from this record: {cause}.") from cause
