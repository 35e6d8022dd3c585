"""Marching a batch of cases ever more finely, until a second discretisation confirms the result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from opnet.solvers.marching.radau import March, Radau
from opnet.solvers.marching.space import Space
from opnet.solvers.marching.survey import Detail, survey
from opnet.solvers.marching.system import EPSILON, System
from opnet.solvers.marching.terms import Array, Known
from opnet.solvers.marching.trajectory import Trajectory

#: Stages of the method that answers, and of the one that checks it.
STAGES, CHECK_STAGES = 8, 6
#: Steps and spaces bound the last terms that they keep. Those in time fall off faster, and may be larger.
STEP_SLACK = 3.0
#: The check is the coarser of the two, so a distance this many times the tolerance meets it.
CHECK_SLACK = 10.0
#: The tolerance of the first steps on a space that is still to be found.
ROUGH = 1e-3
#: No tighter than this: rounding is next.
TIGHTEST = 1e-13
#: While a space is far too coarse all its pieces ring. Only those within this share of the worst are cut.
WORST_SHARE = 0.01
#: Where no case reaches the end, the space is refined for this share of the time that they lasted.
LASTED = 0.9
#: Times at which two solutions are compared.
TIMES = 64


@dataclass(frozen=True, eq=False)
class Resolution:
    """`aim` bounds the last terms of the series. `peaks` are the outputs' sizes, as far as they are known."""

    space: Space
    aim: float
    peaks: Array


@dataclass(frozen=True)
class Budget:
    """Operations for one march of one case, in a batch of `batch`.

    It is `ample` until the error is `fair`, and `usual` from then on.
    """

    usual: float
    ample: float
    fair: float
    batch: int

    def cost(self, march: March) -> float:
        return march.work + march.overhead / self.batch

    def allows(self, cost: float, error: float) -> bool:
        return cost <= (self.usual if error <= self.fair else self.ample)


@dataclass(frozen=True, eq=False)
class Result:
    """`errors` is infinite for a case that either march did not finish."""

    resolution: Resolution
    march: March
    errors: Array


class Batch:
    def __init__(self, known: Known, space: Space, budget: Budget) -> None:
        self.known, self.budget, self.evolution = known, budget, space.evolution
        self.details: list[Detail] = survey(space.evolution, known)
        origin, end = self.evolution.intervals[self.evolution.time]
        # Golden-ratio offsets, so that no oscillation has a node at all of them.
        self.times = (end - origin) * (np.arange(TIMES) + 0.618034 * np.arange(1, TIMES + 1) % 1) / TIMES

    def march(self, resolution: Resolution, stages: int = STAGES) -> March:
        system = System(resolution.space, self.known)
        detail, tolerance = self.details[self.evolution.time], min(STEP_SLACK * resolution.aim, ROUGH)
        limit = 2 * self.budget.ample * max(system.cases, self.budget.batch / 4)
        return Radau(system, detail, stages, tolerance, resolution.peaks).march(limit)

    def checked(self, resolution: Resolution, march: March) -> Result:
        """The distance from a march with other points in space and time, relative to each output's spread."""
        space = resolution.space
        if not march.finished.any():
            return Result(resolution, march, np.full(len(march.finished), np.inf))
        other = self.march(replace(resolution, space=space.coarser(), aim=3 * resolution.aim), CHECK_STAGES)
        rules = space.quadrature()
        grid, weights = [x for x, _ in rules], reduce(np.kron, [w for _, w in rules], np.ones(1))
        states, others = march.trajectory.states(self.times), other.trajectory.states(self.times)
        squares = []
        for output in range(len(self.evolution.orders)):
            difference = space.values(states, output, grid, [0] * len(grid))
            difference = difference - other.trajectory.space.values(others, output, grid, [0] * len(grid))
            squares.append((np.square(difference).reshape(*states.shape[:2], -1) @ weights).mean(0))
        errors = (np.sqrt(squares).T / self._spreads(march, states)).max(1)
        return Result(
            resolution,
            march,
            np.where(march.finished & other.finished, np.nan_to_num(errors, nan=np.inf), np.inf),
        )

    def _spreads(self, march: March, states: Array) -> Array:
        """(cases, outputs). An output that is constant to rounding is measured against that."""
        space = march.trajectory.space
        level = states.mean(0) @ (space.ones.T * space.weights) @ space.ones
        spreads = np.sqrt(np.square(space.norms(states - level)).mean(0))
        rounding = march.noise + EPSILON * march.peaks + 1e-150
        constant = (spreads < 1e3 * rounding) & march.finished[:, None]
        return np.where(constant, np.maximum(1e9 * rounding, march.peaks), spreads)

    def _tails(self, march: March) -> list[Array]:
        """For each piece of each axis, the worst relative tail: at the start, or in the mean over time."""
        trajectory: Trajectory = march.trajectory
        space, times = trajectory.space, trajectory.tracks[0].times
        if not self.evolution.axes:
            return []
        cases = march.finished
        if not cases.any():
            cases, times = ~cases, LASTED * times
        kept = np.unique(np.linspace(0, len(times) - 1, 2 * TIMES).astype(int))
        states = trajectory.states(times[kept[1:]])[:, cases]
        spreads = self._spreads(march, trajectory.states(self.times * times[-1] / self.times[-1]))[cases]
        shares = np.diff(times[kept]) / times[-1]
        start = System(space, self.known).start()[0][cases]
        sizes = space.norms(start - start @ (space.ones.T * space.weights) @ space.ones)
        sizes += 1e-5 * space.norms(start) + 1e-150
        found = []
        for later, first in zip(space.tails(states.reshape(-1, space.size)), space.tails(start), strict=True):
            later = np.square(later).reshape(len(shares), -1, *later.shape[1:])
            tails = np.fmax(
                np.sqrt(np.tensordot(shares, later, 1)) / spreads[..., None], 0.1 * first / sizes[..., None]
            )
            found.append(np.nan_to_num(tails, nan=1).max((0, 1), initial=0).clip(max=1))
        return found

    def converged(self, resolution: Resolution, goal: float) -> Result:
        """Refine until the check is within `goal`, the budget is spent, or refining no longer helps."""
        aim, best = resolution.aim, None
        present = replace(resolution, aim=max(aim, ROUGH))
        while True:
            march = self.march(present)
            tails = self._tails(march)
            worst, cost = max((float(each.max()) for each in tails), default=0), self.budget.cost(march)
            if march.finished.any():
                present = replace(present, peaks=march.peaks[march.finished].min(0))
            if worst > aim and not march.exhausted:
                finer = present.space.refined([each / max(aim, WORST_SHARE * worst) for each in tails])
                cost *= finer.iteration_work / present.space.iteration_work
                next_aim = min(present.aim, max(aim, WORST_SHARE * worst))
                cost *= (present.aim / next_aim) ** (1 / STAGES)
                if (
                    finer.size > present.space.size
                    and self.budget.allows(cost, worst)
                    and finer.factor_work < 2e9
                ):
                    present = Resolution(finer, next_aim, present.peaks)
                    continue
            needed = max(aim, 0.3 * worst)
            if present.aim > 2 * needed and march.finished.any():
                present = replace(present, aim=needed)
                continue
            result = self.checked(present, march)
            error = _typical(result.errors)
            if (
                best
                and np.isfinite(best.errors).sum() >= np.isfinite(result.errors).sum()
                and _typical(best.errors) < error
            ):
                return best
            stalled = best is not None and 0.5 * _typical(best.errors) < error <= self.budget.fair
            best, tighter = (
                result,
                max(aim * float(np.clip(0.3 * goal / (error + 1e-300), 1e-3, 0.3)), TIGHTEST),
            )
            cost = self.budget.cost(march) * (aim / tighter) ** (1 / STAGES)
            if (
                error <= goal
                or stalled
                or worst > aim
                or aim <= TIGHTEST
                or not self.budget.allows(cost, error)
            ):
                return best
            aim = tighter
            present = replace(present, aim=aim)


def _typical(errors: Array) -> float:
    """The worst error among the cases that finished."""
    return float(errors[np.isfinite(errors)].max(initial=0))
