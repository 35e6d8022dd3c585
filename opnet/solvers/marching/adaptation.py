"""Marching a batch of cases ever more finely, until a second discretisation confirms the result."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from opnet.solvers.marching.elements import Elements
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.mesh import POINTS, Mesh
from opnet.solvers.marching.posedness import check_posedness, ill_posed
from opnet.solvers.marching.radau import GROWTH, March, Radau
from opnet.solvers.marching.separable import Separable, pairing
from opnet.solvers.marching.space import outer
from opnet.solvers.marching.survey import survey
from opnet.solvers.marching.system import System
from opnet.solvers.marching.terms import EPSILON, Array, Known

#: Stages of the method that answers: without space, where the interpreter's work dominates, and in it.
STAGES, STAGES_IN_SPACE = 12, 8
#: Steps and spaces bound the last terms that they keep. Those in time fall off faster, and may be larger.
STEP_SLACK = 3.0
#: The aim of the first trials on a space that is still to be found.
ROUGH = 3e-4
#: No aim is tighter than this: rounding is next.
TIGHTEST = 1e-13
#: While a space is far too coarse all its pieces ring. Only those within this share of the worst are cut.
WORST_SHARE = 0.01
#: The steps on a refined space aim at this share of the error that the last one had.
AHEAD = 0.05
#: For a case that stops early, the space is refined for this share of the time that it lasted.
LASTED = 0.9
#: Times at which two solutions are compared.
TIMES = 64
#: A case counts as converged up to this error, where the budget allows no better.
ACCEPTED = 2e-3
#: Past this error a case may cost more than is usual, by the root of the excess. One that would be lost, or
#: nearly so, may cost so many times more.
FAIR, AMPLE = 1e-5, 50.0
#: The most operations in one march of a batch, and in one factorisation.
MARCH_LIMIT, FACTOR_LIMIT = 2e10, 1e9
#: The most unknowns in a case, whose every step is kept in memory.
MOST_UNKNOWNS = 60_000
#: Refinement is given up after this many operations if no case has reached the end.
FRUITLESS = 5e9


def within_reach(space: Elements) -> bool:
    return space.factor_work < FACTOR_LIMIT and space.size < MOST_UNKNOWNS


@dataclass(frozen=True, eq=False)
class Resolution:
    """`aim` bounds the last terms of the series. `peaks` are the outputs' sizes, as far as they are known."""

    space: Elements
    aim: float
    peaks: Array


@dataclass(frozen=True)
class Budget:
    """The `usual` operations for one march of one case, when cases come in batches of `batch`."""

    usual: float
    batch: int

    def cost(self, march: March) -> float:
        return march.work + march.overhead / self.batch

    def allows(self, cost: float, error: float) -> bool:
        return cost <= self.usual * (AMPLE if error > ACCEPTED / 2 else max(1, math.sqrt(error / FAIR)))


@dataclass(frozen=True, eq=False)
class Result:
    """`errors` is infinite for a case that either march did not finish."""

    resolution: Resolution
    march: March
    errors: Array

    @property
    def error(self) -> float:
        """The worst among the cases that finished."""
        return float(self.errors[np.isfinite(self.errors)].max(initial=0))


class Batch:
    """Cases that are marched together."""

    def __init__(
        self, evolution: Evolution, known: Known, budget: Budget, probing: bool, like: March | None = None
    ) -> None:
        """While `probing`, each march is checked for being well posed.

        Cases that are `like` those of an earlier march keep its space, and start with its steps.
        """
        self.probing, self.like = probing, like
        #: The work so far: of the whole batch, and as the budget counts one case.
        self.spent = self.spent_a_case = 0.0
        self.evolution, self.known, self.budget = evolution, known, budget
        self.details = survey(evolution, known, in_space=like is None)
        self.stages = STAGES_IN_SPACE if evolution.axes else STAGES
        # Offsets by the golden ratio, so that no oscillation has a node at all of them.
        shares = (np.arange(TIMES) + 0.618034 * np.arange(1, TIMES + 1) % 1) / TIMES
        self.times = shares * np.ptp(evolution.intervals[evolution.time])

    def resolving(self, space: Elements) -> Elements:
        """At least as fine, so that no detail of these cases' known terms falls between the points."""
        meshes = zip(space.meshes, self.evolution.axes, strict=True)
        return type(space)(self.evolution, [mesh.resolving(self.details[axis]) for mesh, axis in meshes])

    def first_space(self) -> Elements:
        evolution = self.evolution
        ends = [np.array(evolution.intervals[axis]) for axis in evolution.axes]
        space = self.resolving(Elements(evolution, [Mesh(each, POINTS[len(ends)], each) for each in ends]))
        if len(ends) > 1 and space.size < MOST_UNKNOWNS and pairing(evolution):
            separable = Separable(evolution, space.meshes)
            if separable.fits(System(separable, self.known).first_slopes()):
                return separable
        return space

    def march(self, resolution: Resolution, stages: int, trial: bool = False) -> March:
        system, detail = System(resolution.space, self.known), self.details[self.evolution.time]
        radau = Radau(system, detail, stages, STEP_SLACK * resolution.aim, resolution.peaks)
        if self.like and self.evolution.axes:
            radau.clock.wanted[:] = _first_full_step(self.like)
        # A batch in space may always take what its cases could one by one.
        march = radau.march(
            max(MARCH_LIMIT, 2 * AMPLE * self.budget.usual * system.cases * bool(self.evolution.axes)), trial
        )
        self.spent += march.overhead + system.cases * march.work
        self.spent_a_case += self.budget.cost(march)
        return march

    def checked(self, resolution: Resolution, march: March) -> Result:
        """The distance from a march with other points in space and time, relative to each output's spread."""
        space, errors = resolution.space, np.full(len(march.lasted), np.inf)
        if not march.finished.any():
            return Result(resolution, march, errors)
        check = Resolution(space.coarser(), 3 * resolution.aim, resolution.peaks)
        other = self.march(check, self.stages - 2)
        rules = [mesh.quadrature() for mesh in space.meshes]
        grid, weights = [x for x, _ in rules], outer([w for _, w in rules])
        states, others = march.trajectory.states(self.times), other.trajectory.states(self.times)
        squares, plain = [], [0] * len(grid)
        for output in range(len(self.evolution.orders)):
            misses = space.values(states, output, grid, plain) - check.space.values(
                others, output, grid, plain
            )
            squares.append((np.square(misses).reshape(*states.shape[:2], -1) @ weights).mean(0))
        distances = (np.sqrt(squares).T / spreads_of(march, states, np.full((TIMES, 1), 1 / TIMES))).max(1)
        both = march.finished & other.finished & np.isfinite(distances)
        if self.evolution.may_turn_ill_posed:
            both &= ~ill_posed(System(space, self.known), march)
        return Result(resolution, march, np.where(both, distances, errors))

    def converged(self, resolution: Resolution, goal: float) -> Result:
        """Refine until the check is within `goal`, the budget is spent, or refining no longer helps."""
        aim = resolution.aim
        best = self._resolved(replace(resolution, aim=max(ROUGH, aim) if self.evolution.axes else aim), aim)
        while best.error > goal and best.resolution.aim <= aim:
            aim = max(aim * float(np.clip(0.3 * goal / best.error, 1e-6, 0.3)), TIGHTEST)
            cost = self.budget.cost(best.march) * (best.resolution.aim / aim) ** (1 / self.stages)
            cost += self.spent_a_case
            if aim > 0.3 * best.resolution.aim * (1 + 1e-9) or not self.budget.allows(cost, best.error):
                break
            finer = self._resolved(replace(best.resolution, aim=aim), aim)
            if np.isfinite(finer.errors).sum() < np.isfinite(best.errors).sum():
                break
            # Chaos shows no gain until the error is small, so only a small error counts as stalled.
            stalled = 0.5 * best.error < finer.error and best.error < FAIR
            best = finer if finer.error < best.error or not stalled else best
            if stalled:
                break
        return best

    def _resolved(self, present: Resolution, aim: float) -> Result:
        """Refine the space until its tails meet `aim`, with steps only as accurate as the space is so far."""
        trial = present.aim > aim
        while True:
            march, result = self.march(present, self.stages, trial), None
            if self.probing and self.evolution.axes and march.lasted.any():
                check_posedness(System(present.space, self.known), march)
            if march.finished.any():
                present = replace(present, peaks=march.peaks[march.finished].min(0))
            tails = self._tails(present.space, march)
            worst = max((float(each.max()) for each in tails), default=0)
            error = math.sqrt(sum(np.square(each).sum() for each in tails))
            finer = _refined(present.space, [each / max(aim, WORST_SHARE * worst) for each in tails])
            hopeful = not march.exhausted.all() and (march.finished.any() or self.spent < FRUITLESS)
            if hopeful and finer.size > present.space.size and within_reach(finer):
                next_aim = min(present.aim, AHEAD * error) if AHEAD * error > 10 * aim else aim
                cost = self._cost(march) * finer.iteration_work / present.space.iteration_work
                cost *= (present.aim / next_aim) ** (1 / self.stages)
                if cost > self.budget.usual and self.budget.allows(cost, error) and march.finished.all():
                    # Tails may overstate the error, so measure it before spending more than is usual.
                    result = self.checked(present, march)
                    error = min(error, result.errors.max())
                    if error <= 3 * aim:
                        return result
                if self.budget.allows(cost, error):
                    present, trial = Resolution(finer, next_aim, present.peaks), next_aim > aim
                    continue
            needed = aim if worst <= aim else min(max(aim, error), present.aim)
            if present.aim <= (aim if worst <= aim else 5 * needed) and (march.finished.all() or not trial):
                # Where the space falls short, steps far more accurate than it would be wasted.
                reached = present.aim if worst <= aim else max(present.aim, min(AHEAD * error, ROUGH))
                return replace(
                    result or self.checked(present, march), resolution=replace(present, aim=reached)
                )
            present, trial = replace(present, aim=needed), False

    def _cost(self, march: March) -> float:
        """Of one case. The steps into a blow-up are no guide to a march without one."""
        times = march.trajectory.steps.times
        return self.budget.cost(march) * (
            1 if march.finished.any() else float(np.mean(times < LASTED * times[-1]))
        )

    def _tails(self, space: Elements, march: March) -> list[Array]:
        """For each piece of each axis, the worst relative tail: at the start, or in the mean over time."""
        if not self.evolution.axes or not march.lasted.any():
            return []
        steps = march.trajectory.steps.times
        times = steps[np.unique(np.linspace(0, len(steps) - 1, 2 * TIMES).astype(int))]
        ends = np.where(march.lasted < march.lasted.max(), LASTED, 1) * march.lasted
        if not march.finished.any() and steps[-1] - steps[-2] < 1e-6 * steps[-1]:
            ends = LASTED * march.lasted
        valid = times[1:, None] <= ends * np.ptp(self.evolution.intervals[self.evolution.time]) * (1 + 1e-9)
        shares = np.diff(times)[:, None] * valid
        shares /= shares.sum(0) + 1e-300
        states = np.where(valid[..., None], march.trajectory.states(times[1:]), 0)
        spreads, start = spreads_of(march, states, shares), march.trajectory.start
        # A start that is small and then grows must be resolved for its own size.
        sizes = 10 * space.norms(start - space.levels(start)) + 1e-5 * space.norms(start) + 1e-150
        found = []
        for later, first in zip(space.tails(states.reshape(-1, space.size)), space.tails(start), strict=True):
            later = np.einsum(
                "tc,tcop->cop", shares, np.square(later).reshape(*shares.shape, *later.shape[1:])
            )
            tails = np.fmax(np.sqrt(later) / spreads[..., None], first / sizes[..., None])
            found.append(np.nan_to_num(tails).max((0, 1)).clip(max=1))
        return found


def _first_full_step(march: March) -> float:
    """The first step that its error kept short. Those before it only grow from a cautious start."""
    steps = np.diff(march.trajectory.steps.times)
    growing = np.append(steps[1:] > 0.99 * GROWTH * steps[:-1], False)
    return float(steps[growing.argmin()])


def _refined(space: Elements, excess: list[Array]) -> Elements:
    """Given how many times too large each layer's tail is."""
    meshes = [mesh.refined(each, len(excess)) for mesh, each in zip(space.meshes, excess, strict=False)]
    return type(space)(space.evolution, meshes) if meshes else space


def spreads_of(march: March, states: Array, shares: Array) -> Array:
    """Each output's deviation from its mean, (cases, outputs), given states and their shares of the time.

    An output that is constant but for rounding is measured by its size, or by the rounding if it is zero.
    """
    space = march.trajectory.space
    level = space.levels((shares[..., None] * states).sum(0))
    spreads = np.sqrt((shares[..., None] * np.square(space.norms(states - level))).sum(0))
    rounding = march.noise + EPSILON * march.peaks + 1e-150
    constant = (spreads < 100 * rounding) & march.finished[:, None]
    return np.where(constant, np.maximum(1e9 * rounding, march.peaks), spreads)
