"""A stepper on solved cases: how many it takes, how long its windows are, and how far it may answer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import RunFailed, UserError
from opnet.fields import Points, midpoints
from opnet.fit.plan import Plan
from opnet.fit.stepper.forcing import NODES, Dynamics
from opnet.fit.stepper.windows import Trajectories, fit_stepper, later_limit, until
from opnet.model.stepper import SteppedOperator
from opnet.numerics.chebyshev import Partition
from opnet.numerics.resolution import values_on
from opnet.planning.facts import Facts, find_solver
from opnet.planning.model import Candidate, Contest
from opnet.planning.physics import with_residual
from opnet.planning.supply import BATCH, Supply
from opnet.problem.inputs import Sample
from opnet.problem.problem import read_problem
from opnet.problem.source import Source, seeded
from opnet.report.metrics import errors, largest_error, worst_error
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


class Windows:
    def __init__(self, choices: Choices, facts: Facts, dynamics: Dynamics) -> None:
        assert facts.recording
        self.choices, self.facts, self.dynamics, self.recording = choices, facts, dynamics, facts.recording
        self.tolerance = choices.peek("tolerance")
        self.goal = MARGIN * self.tolerance if self.tolerance else GOAL
        self.effort = EFFORT if self.tolerance else 1

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        assert contest.supply
        solve = Denoised(contest.supply.solver, contest.supply.solve, self.facts.record_end)
        cases, train = self._solved(contest.supply, solve)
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
            finite = operator.replaced(branch=operator.branch.replaced(reach=math.inf)).double()
            plan = with_residual(plan, self.facts, finite, cases.with_time(cases.space, in_time))
            operator, notes = self._extended(operator, error, checks[0].points)
            plan = replace(plan, notes=notes)
        operator.to(getattr(torch, self.choices.pick("dtype", "float64", "errors add up over the windows")))
        whole_family, curve = not self.recording.cases, [(len(cases), error)]
        yield Candidate("stepper", operator, plan, train, whole_family=whole_family, curve=curve)

    def _solved(self, supply: Supply, solve: Denoised) -> tuple[Trajectories, Observations]:
        """The training cases, and the same on a plain grid for the run's record."""
        recording, problem = self.recording, supply.problem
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
            error = max(worst_error(operator, self.facts.signature, own) for own in checks)
            gained = error < GAIN * least or (least > FAILED and step_error < GAIN * earlier)
            hopeless = best is not None and min(error, least, 1.0) > HOPELESS * to_beat
            if best is None or error < least:
                best, least = operator, error
            if least <= self.goal or hopeless or not gained:
                break
            windows *= 4 if error > FAILED and step_error > ROUGH else 2
            unstable = in_space or (error > FAILED and step_error <= ROUGH)
            noise = NOISE_SHARE * min(max(step_error, self.goal), ROUGH) if unstable else 0.0
            earlier = step_error
        assert best
        return best, least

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
