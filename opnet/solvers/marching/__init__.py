"""The method of lines with error control, for problems that evolve from their initial conditions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.problem.answers import Answers
from opnet.problem.inputs import Sample
from opnet.problem.source import Source, seeded
from opnet.solvers.marching.adaptation import (
    ACCEPTED,
    Batch,
    Budget,
    Resolution,
    Result,
    spreads_of,
    within_reach,
)
from opnet.solvers.marching.evolution import Evolution, read_evolution
from opnet.solvers.marching.radau import March
from opnet.solvers.marching.terms import Array, Known
from opnet.solvers.solver import FIRST_LOOK, Solution, Solver, Unsolved

#: The resolution is found on this many draws and as many corners of the ranges; half that in a plane or box.
DRAWS = 4
#: Cases marched together: enough to share the interpreter's work, and in space few enough to stay in cache.
BATCH, BATCH_IN_SPACE = 256, 32
#: A correction marches more of them while they have so few unknowns, and judges them at so many times.
UNKNOWNS_AT_ONCE, TAIL_TIMES = 2**13, 8
#: At a front that is barely resolved, the error is up to this many times the last terms.
BEYOND_TAIL = 4.0
#: Where kinks or narrow sources lie elsewhere in each case, every case adds elements to its batch.
BATCH_OF_OWN_MESH = 4
#: Operations for one march of a case: of a family, and of a problem that is one case.
FAMILY_BUDGET, SINGLE_BUDGET = 5e7, 1.5e9
#: The last terms of a series may be this many times the tolerance, since what follows them is less.
TAIL_SLACK = 3.0
#: The check is the coarser of two marches, so a distance of this many times the tolerance meets it.
CHECK_SLACK = 10.0
#: Work is counted in passes over an array's entry. With the check's, each is worth this many of BLAS's flops.
FLOPS = 20.0
#: The flops of surveying a case and reading its inputs.
SURVEY_COST = 3e7
#: The most positions on an axis that a solution names.
MOST_NODES = 4096

Part = tuple[Array, Result]
"""Some of a sample's cases by number, and their result."""


class Marching(Solver):
    name = "marching"
    rank = 10
    title = "the method of lines"
    beyond_draws = 5.0

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        self.evolution = read_evolution(self.problem)
        self.accepted = 1.0 if tolerance >= FIRST_LOOK else max(ACCEPTED, CHECK_SLACK * tolerance)
        generator = seeded(seed, "marching")
        count = DRAWS if len(self.evolution.axes) < 2 else DRAWS // 2
        sample = source.draw(count, generator)
        if self.problem.ranges and not source.recorded:
            sample = Sample.join([sample, self.problem.corners(generator, count)])
        self.budget = Budget(SINGLE_BUDGET, 1)
        if self.problem.inputs:
            self.budget = Budget(FAMILY_BUDGET, BATCH_IN_SPACE if self.evolution.axes else BATCH)
        with np.errstate(all="ignore"):
            batch = self._batch(sample, probing=True)
            self.own_meshes = any(batch.details[axis].moves for axis in self.evolution.axes)
            if self.own_meshes:
                self.budget = Budget(BATCH_IN_SPACE / BATCH_OF_OWN_MESH * FAMILY_BUDGET, BATCH_OF_OWN_MESH)
                batch = self._batch(sample.take(torch.arange(len(sample))[:BATCH_OF_OWN_MESH]), probing=True)
            self.probe = self._from_scratch(batch)
            self._judge(self.probe)
        self.error = float(self.probe.errors[self.probe.errors <= self.accepted].max())
        self.cost = SURVEY_COST + FLOPS * (3 if self.own_meshes else 1) * self.budget.cost(self.probe.march)

    def _batch(self, sample: Sample, probing: bool = False) -> Batch:
        return Batch(self.evolution, Known(sample, list(self.problem.domain)), self.budget, probing)

    def _from_scratch(self, batch: Batch) -> Result:
        space = batch.first_space()
        if not within_reach(space):
            raise Unsolved(f"the known terms alone take {space.size:,} unknowns, which is past the budget")
        first = Resolution(space, TAIL_SLACK * self.tolerance, np.zeros(len(self.problem.outputs)))
        return batch.converged(first, CHECK_SLACK * self.tolerance)

    def _judge(self, result: Result) -> None:
        good, march = result.errors <= self.accepted, result.march
        if 2 * good.sum() >= len(good):
            return
        origin, end = self.evolution.intervals[self.evolution.time]
        stop = f"t = {origin + (end - origin) * march.lasted.min():.6g}"
        if march.exhausted.any():
            raise Unsolved(f"at {stop} the steps are too short to reach the end within the budget")
        if not march.finished.all():
            raise Unsolved(f"at {stop} the solution blows up, or becomes too steep for the budget")
        raise Unsolved(
            f"two discretisations still differ by {min(np.median(result.errors), 1):.1%}, so the solution is "
            "too rough or too sensitive for the budget"
        )

    def solve(self, sample: Sample) -> Solution:
        parts: list[Part] = [(np.zeros(1, dtype=int), self.probe)]
        if self.problem.inputs:
            groups = np.array_split(np.arange(len(sample)), -(-len(sample) // self.budget.batch))
            with np.errstate(all="ignore"):
                parts = [part for cases in groups for part in self._solved(sample, cases)]
        return self._solution(parts, len(sample), self.accepted)

    def correct(self, sample: Sample, start: Answers | None) -> Solution:
        """One march in the probe's space. A case's error is the probe's, or what its last terms show."""
        if self.own_meshes or not self.problem.inputs:
            return self.solve(sample)
        resolution, least, parts = self.probe.resolution, self.beyond_draws * self.error, []
        size = max(self.budget.batch, UNKNOWNS_AT_ONCE // resolution.space.size)
        with np.errstate(all="ignore"):
            for cases in np.array_split(np.arange(len(sample)), -(-len(sample) // size)):
                known = Known(sample.take(torch.from_numpy(cases)), list(self.problem.domain))
                batch = Batch(self.evolution, known, self.budget, probing=False, like=self.probe.march)
                march = batch.march(resolution, batch.stages)
                errors = np.where(march.finished, np.fmax(BEYOND_TAIL * _tails(march), least), np.inf)
                parts.append((cases, Result(resolution, march, errors)))
        return self._solution(parts, len(sample), accepted=1.0)

    def _solution(self, parts: Sequence[Part], count: int, accepted: float) -> Solution:
        errors, owners = np.full(count, np.inf), np.zeros(count, dtype=int)
        for number, (cases, result) in enumerate(parts):
            better = result.errors < errors[cases]
            errors[cases[better]], owners[cases[better]] = result.errors[better], number
        converged = errors <= accepted
        fields = partial(_fields, self.evolution, parts, np.where(converged, owners, -1))
        return Solution(
            fields, torch.from_numpy(converged), torch.from_numpy(errors), _nodes(self.evolution, parts)
        )

    def _solved(self, sample: Sample, cases: Array) -> list[Part]:
        """At the probe's resolution, and again more finely for the cases that need it."""
        batch = self._batch(sample.take(torch.from_numpy(cases)))
        if self.own_meshes:
            with suppress(Unsolved):
                return [(cases, self._from_scratch(batch))]
            return []
        resolution, goal = self.probe.resolution, max(CHECK_SLACK * self.tolerance, self.error)
        resolution = replace(resolution, space=batch.resolving(resolution.space))
        result = batch.checked(resolution, batch.march(resolution, batch.stages))
        poor = (result.errors > min(3 * goal, self.accepted)) & ~result.march.exhausted
        if not poor.any() or self.tolerance >= FIRST_LOOK:
            return [(cases, result)]
        batch = self._batch(sample.take(torch.from_numpy(cases[poor])))
        again = batch.converged(replace(resolution, aim=resolution.aim / 10), goal)
        return [(cases, result), (cases[poor], again)]


def _tails(march: March) -> Array:
    """Each case's last terms in space, as a share of its spread in its worst output."""
    space, end = march.trajectory.space, march.trajectory.steps.times[-1]
    if not space.meshes:
        return np.zeros(len(march.lasted))
    states = march.trajectory.states(end * (np.arange(TAIL_TIMES) + 0.5) / TAIL_TIMES)
    squares = sum(np.square(each).sum(-1) for each in space.tails(states.reshape(-1, space.size)))
    tails = np.sqrt(np.reshape(squares, (TAIL_TIMES, *march.peaks.shape)).mean(0))
    return (tails / spreads_of(march, states, np.full((TAIL_TIMES, 1), 1 / TAIL_TIMES))).max(1)


def _fields(
    evolution: Evolution, parts: Sequence[Part], owners: Array, points: Points, wanted: Sequence[Field]
) -> Mapping[Field, Tensor]:
    """`owners` has the part that answers for each case, or -1 for none."""
    if not points.grid:
        raise ValueError("Marched cases are read on grids.")
    coordinates = [axis.detach().to("cpu", torch.float64).numpy() for axis in points.coords]
    times = coordinates.pop(evolution.time) - evolution.intervals[evolution.time][0]
    found = {field: np.full((len(owners), *points.shape), np.nan) for field in wanted}
    for number, (cases, result) in enumerate(parts):
        trajectory, own = result.march.trajectory, owners[cases] == number
        for rate in {field.orders[evolution.time] for field in wanted} if own.any() else ():
            states = trajectory.states(times, rate)
            states = states if own.all() else states[:, own]
            for field in wanted:
                if field.orders[evolution.time] == rate:
                    output, orders = (
                        evolution.problem.outputs.index(field.name),
                        [field.orders[a] for a in evolution.axes],
                    )
                    found[field][cases[own]] = trajectory.on(states, output, coordinates, orders)
    return {field: torch.from_numpy(values) for field, values in found.items()}


def _nodes(evolution: Evolution, parts: Sequence[Part]) -> list[Tensor]:
    """The finest space's points, and a few on each step of the case that took the most."""
    trajectories = [result.march.trajectory for _, result in parts]
    nodes = list(max((trajectory.space for trajectory in trajectories), key=lambda space: space.size).points)
    steps = max((trajectory.steps.times for trajectory in trajectories), key=len)
    times = np.interp(
        np.linspace(0, len(steps) - 1, min(4 * len(steps) - 3, MOST_NODES)), range(len(steps)), steps
    )
    nodes.insert(evolution.time, np.unique(evolution.intervals[evolution.time][0] + times))
    return [torch.tensor(axis) for axis in nodes]
