"""A reduced-basis model: the trunk is the POD of solved cases, and the branch solves the equations in it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points
from opnet.fit.plan import Plan
from opnet.fit.projected.projection import branch_of, hardest, project, scheduled
from opnet.fit.regression.adaptive import MORE_EFFORT, SAFETY
from opnet.fit.regression.solved import Snapshots, cut_at_kinks
from opnet.model.operator import Operator
from opnet.planning.facts import Facts
from opnet.planning.model import Candidate, Contest, Model, any_fit_will_do
from opnet.planning.physics import with_residual
from opnet.planning.supply import Supply
from opnet.problem.inputs import Sample
from opnet.problem.source import seeded
from opnet.report.metrics import worst_error
from opnet.solvers.noise import Denoised

#: The error to aim for.
GOAL = 1e-5
#: The modes are resolved finer than that by this factor for each derivative that the equations take, and at
#: least two, but by no more than the second factor below the solver's error.
A_DERIVATIVE, BELOW_SOLVER = 30, 10
#: Each new case is the hardest of so many draws: more where few modes make a draw cheap to try.
DRAWS_A_CASE, DRAWS_WITH_FEW_MODES = 2, 16
#: The solved cases double from the first count, up to the second and within so many operations.
FIRST_CASES, MOST_CASES, BUDGET = 32, 256, 1e12
#: The most modes, since a case costs their cube, and nodes to hold them. A tolerance doubles these and the
#: most cases.
MOST_MODES, MOST_NODES = 160, 2**14
#: Cases are solved so many at a time.
BATCH = 128
#: Validation cases can miss a narrow resonance, so this many of the hardest draws must be within this factor
#: of the goal too.
HARD_CASES, HARD_FACTOR = 8, 10
#: A round must divide the error by this much.
WORTHWHILE = 1.5
#: `auto` gives up on an error that will stay above this, since a network then does about as well.
HOPELESS = 1e-2
#: The modes shrink by this factor again and again, until the error has grown by the second.
SHRINK, HARMLESS = 0.75, 1.2
#: While cases are added, the steps stop at this share of the error so far.
STEP_SHARE = 0.03
#: So few modes cost no more than fewer would.
FEW_MODES = 32
#: The draws, and the corners, that show how many steps a case takes.
SCHEDULING_CASES = 48


class Fit(NamedTuple):
    operator: Operator
    error: float
    oversampled: bool

    @property
    def size(self) -> int:
        return len(branch_of(self.operator).typical)


class Projected(Model):
    name, rank, floor = "projected", 20, GOAL

    def __init__(self, choices: Choices, facts: Facts) -> None:
        super().__init__(choices, facts)
        _check(choices, facts)
        assert facts.solver and facts.recording
        self.problem, self.insisted = facts.solver.problem, choices.peek("model.name") == self.name
        choices.pick("loss.name", "data", "model=projected takes its basis from solved cases")
        choices.pick("dtype", "float64", "it solves normal equations")
        tolerance = choices.peek("tolerance")
        self.goal = tolerance / SAFETY if tolerance else GOAL
        effort, larger = (MORE_EFFORT, 2) if tolerance else (1, 1)
        self.most_modes = choices.pick("p", larger * MOST_MODES, "at most; the validation cases choose")
        affordable = max(FIRST_CASES, min(larger * MOST_CASES, int(effort * BUDGET / facts.solver.cost)))
        choices.read.add("data.cases")
        self.fixed_cases = facts.recording.cases if isinstance(facts.recording.cases, int) else None
        self.most_cases = self.fixed_cases or affordable
        choices.note("data.cases", self.most_cases, "as set" if self.fixed_cases else "at most, in rounds")

        spans = dict(self.problem.domain)
        if facts.record_end is not None:
            spans["t"] = [spans["t"][0], facts.record_end]
        start = cut_at_kinks(self.problem, spans)
        order = max(2, *(sum(own.field.orders) for e in self.problem.equations for own in e.readings))
        accuracy = max(self.goal / A_DERIVATIVE**order, facts.solver.error / BELOW_SOLVER)
        self.snapshots = Snapshots(self.problem.outputs, start, accuracy, larger * MOST_NODES)
        self.samples: list[Sample] = []
        self.curve: list[tuple[int, float]] = []

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        if not (facts.signature.sensors and facts.nonlinear and any_fit_will_do(choices, facts)):
            return None
        if choices.peek("dtype") == "float32" or (facts.problem and facts.problem.needs_mesh):
            return None
        return "the equations may find a case's coefficients where a regression cannot"

    @torch.no_grad()
    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        assert contest.supply
        self.solve = Denoised(contest.supply.solver, contest.supply.solve, self.facts.record_end)
        if not (contest.validation and (fit := self._rounds(contest, contest.supply, contest.validation))):
            if self.insisted:
                raise UserError("model=projected takes its basis from solved cases, and too few were solved.")
            return
        plan = Plan(self.facts.record_end)
        if self.insisted or fit.error < min(contest.best, HOPELESS):
            fit = self._scheduled(self._resized(fit, contest.validation), contest.supply)
        if fit.error < contest.best or not contest.errors:
            plan = with_residual(plan, self.facts, fit.operator, self.snapshots.resolution.partitions)
        schedule = branch_of(fit.operator).schedule
        self.choices.note("p", fit.size, "as set" if self.choices.peek("p") else "by the validation cases")
        self.choices.note("data.cases", sum(map(len, self.samples)), "as set, or while more were of use")
        self.choices.note("Gauss-Newton steps", len(schedule), f"{sum(schedule)} with a new Jacobian")
        yield Candidate(self.name, fit.operator, plan, None, whole_family=True, curve=self.curve)

    def _rounds(self, contest: Contest, supply: Supply, validation: Observations) -> Fit | None:
        """Double the solved cases for as long as that is of use."""
        count = attempted = self.fixed_cases or FIRST_CASES
        corners = self.problem.corners(seeded(supply.seed, "basis corners"), max(1, count // 4))
        self._add(Sample.join([corners, supply.draw("basis", count - len(corners))]))
        if sum(map(len, self.samples)) < max(2, count // 2):
            return None
        fit = self._fit(self.most_modes, validation)
        self.curve.append((attempted, fit.error))
        while attempted < self.most_cases:
            count = min(attempted, self.most_cases - attempted)
            each = DRAWS_WITH_FEW_MODES if fit.size < FEW_MODES else DRAWS_A_CASE
            draws = supply.draw(f"basis {attempted}", each * count)
            hard = draws.take(hardest(fit.operator, draws.sensors, count))
            if fit.error <= self.goal and self._answers_well(fit, hard, supply, validation.points):
                break
            self._add(hard)
            attempted += count
            before, fit = fit, self._fit(self.most_modes, validation)
            self.curve.append((attempted, fit.error))
            if not self._goes_on(before, fit, math.log2(self.most_cases / attempted), contest.best):
                break
        return fit

    def _answers_well(self, fit: Fit, hard: Sample, supply: Supply, points: Points) -> bool:
        _, cases = supply.observe(hard.take(torch.arange(len(hard))[:HARD_CASES]), points)
        if cases is None:
            return True
        error = worst_error(fit.operator, self.facts.signature, cases)
        return error <= HARD_FACTOR * self.goal

    def _goes_on(self, before: Fit, fit: Fit, rounds_left: float, to_beat: float) -> bool:
        if fit.error <= self.goal or (self.insisted and fit.error > HOPELESS):
            return True
        gain = before.error / fit.error
        return gain > WORTHWHILE and fit.error / gain**rounds_left < min(HOPELESS, to_beat)

    def _add(self, sample: Sample) -> None:
        """The snapshots are read only on their own partitions, and so never past the record's end."""
        ends = [own.breaks[-1] for own in self.snapshots.resolution.partitions]
        for cases in torch.arange(len(sample)).split(BATCH):
            solution = self.solve(batch := sample.take(cases))
            nodes = [own[own <= end] for own, end in zip(solution.nodes, ends, strict=True)]
            solved = self.snapshots.add(replace(solution, nodes=nodes))
            if solved.any():
                self.samples.append(batch.take(solved.nonzero()[:, 0]))

    def _fit(self, size: int, validation: Observations, oversampled: bool = False) -> Fit:
        inputs = Sample.join(self.samples).sensors
        tolerance = max(self.goal, STEP_SHARE * min([HOPELESS, *(error for _, error in self.curve)]))
        operator = project(self.problem, self.snapshots, inputs, size, tolerance, oversampled)
        return Fit(operator, worst_error(operator, self.facts.signature, validation), oversampled)

    def _resized(self, fit: Fit, validation: Observations) -> Fit:
        """With more tests if those help, and with as few modes as cost no accuracy."""
        if fit.error > self.goal:
            steadier = self._fit(fit.size, validation, oversampled=True)
            fit = steadier if HARMLESS * steadier.error < fit.error else fit
        enough = max(HARMLESS * fit.error, self.goal)
        while fit.size > FEW_MODES and not self.choices.peek("p"):
            smaller = self._fit(int(SHRINK * fit.size), validation, fit.oversampled)
            if not smaller.error < enough:
                break
            fit = smaller
        return fit

    def _scheduled(self, fit: Fit, supply: Supply) -> Fit:
        corners = self.problem.corners(seeded(supply.seed, "steps"), SCHEDULING_CASES)
        trials = Sample.join([corners, supply.draw("steps", SCHEDULING_CASES)])
        tolerance = max(self.goal, min(fit.error, HOPELESS))
        return fit._replace(operator=scheduled(fit.operator, trials.sensors, tolerance))


def _check(choices: Choices, facts: Facts) -> None:
    """Refuse what it cannot do, by name."""
    basis = "model=projected takes its basis from cases that it solves"
    if facts.stored or not facts.problem:
        raise UserError(f"{basis}, so it cannot use stored data. Leave out data.train, or use model=pod.")
    if facts.loss == "physics" or choices.peek("loss.name") == "hybrid":
        raise UserError(f"{basis}, so it cannot train with loss={facts.loss}. Use loss=data.")
    if facts.problem.needs_mesh:
        raise UserError(f"model=projected takes only plain boxes, but {facts.problem.needs_mesh}.")
    if not facts.solver:
        raise UserError(f"{basis}, and there are none: {facts.unsolved}.")
    if not facts.problem.inputs:
        raise UserError("model=projected learns how cases differ, so it needs inputs. Use model=pod.")
    for key in ("data.points", "data.times", "data.noise", "data.train_at"):
        if choices.peek(key):
            raise UserError(f"{basis}, whole and exact, so it cannot keep to {key}. Use model=pod.")
    if choices.peek("dtype") == "float32":
        raise UserError("model=projected solves normal equations, which dtype=float32 is too coarse for.")
    if facts.record_end is None:
        return
    time = list(facts.problem.domain).index("t")
    for equation in facts.problem.equations:
        pins = [reading.pins[time] for reading in equation.readings]
        begins_later = time in equation.spans and equation.spans[time][0] >= facts.record_end
        if begins_later or any(pin is not None and pin > facts.record_end for pin in pins):
            raise UserError(f"{basis} up to the record's end, and equation '{equation.name}' lies past that.")
