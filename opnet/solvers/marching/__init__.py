"""The method of lines with error control, for problems that evolve from their initial conditions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.problem.inputs import Sample
from opnet.problem.source import Source, seeded
from opnet.solvers.marching.adaptation import CHECK_SLACK, Batch, Budget, Resolution, Result
from opnet.solvers.marching.elements import Elements
from opnet.solvers.marching.evolution import Evolution, read_evolution
from opnet.solvers.marching.mesh import Mesh
from opnet.solvers.marching.posedness import check_posedness
from opnet.solvers.marching.space import Space
from opnet.solvers.marching.system import System
from opnet.solvers.marching.terms import Array, Known
from opnet.solvers.solver import Solution, Solver, Unsolved

#: Draws on which the resolution is found.
DRAWS = 6
#: Gauss points on an element at first, by the number of coordinates in space.
POINTS = {1: 12, 2: 8, 3: 6}
#: Cases marched together: enough to share the interpreter's work, and in space few enough to stay in cache.
BATCH, BATCH_IN_SPACE = 256, 32
#: Operations for one march of a case: of a family, and of a problem that is one case.
FAMILY_BUDGET, SINGLE_BUDGET = 4e7, 1.5e9
#: This many times the budget is spent to bring the error down to FAIR.
AMPLE, FAIR = 10.0, 1e-5
#: A case counts as converged up to this error, where the budget allows no better.
ACCEPTED = 1e-3
#: The most positions on an axis that a solution names.
MOST_NODES = 4096

Part = tuple[Array, Result]
"""Some of a sample's cases by number, and their result."""


class Marching(Solver):
    name = "marching"
    rank = 10
    title = "the method of lines"

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        self.evolution = read_evolution(self.problem)
        usual = FAMILY_BUDGET if self.problem.inputs else SINGLE_BUDGET
        size = 1 if not self.problem.inputs else BATCH_IN_SPACE if self.evolution.axes else BATCH
        self.budget = Budget(usual, AMPLE * usual, max(FAIR, tolerance), size)
        with np.errstate(all="ignore"):
            self.probe = self._probed(source.draw(DRAWS, seeded(seed, "marching")))
        self.error = float(self.probe.errors[self.probe.errors <= ACCEPTED].max())
        self.cost = 2 * self.budget.cost(self.probe.march)

    def _probed(self, sample: Sample) -> Result:
        known, space = Known(sample, list(self.problem.domain)), _first_space(self.evolution)
        batch = Batch(known, space, self.budget)
        peaks = np.zeros(len(self.problem.outputs))
        first = Resolution(space.resolving(batch.details), 3 * self.tolerance, peaks)
        result = batch.converged(first, CHECK_SLACK * self.tolerance)
        good = result.errors <= ACCEPTED
        if result.march.exhausted:
            raise Unsolved("marching to the end takes more steps than the budget allows")
        if 2 * result.march.finished.sum() < len(good):
            raise Unsolved("the solution blows up, or the equations stop having one, before the end")
        if 2 * good.sum() < len(good):
            raise Unsolved(
                f"two discretisations still differ by {np.median(result.errors):.1e}, so the solution is "
                "too rough or too sensitive for the budget"
            )
        if self.evolution.axes:
            check_posedness(System(result.resolution.space, known), result.march.trajectory, good)
        return result

    def solve(self, sample: Sample) -> Solution:
        parts: list[Part] = [(np.zeros(1, dtype=int), self.probe)]
        if self.problem.inputs:
            groups = np.array_split(np.arange(len(sample)), -(-len(sample) // self.budget.batch))
            with np.errstate(all="ignore"):
                parts = [part for cases in groups for part in self._solved(sample, cases)]
        errors, owners = np.full(len(sample), np.inf), np.zeros(len(sample), dtype=int)
        for number, (cases, result) in enumerate(parts):
            better = result.errors < errors[cases]
            errors[cases[better]], owners[cases[better]] = result.errors[better], number
        converged = errors <= ACCEPTED
        fields = partial(_fields, self.evolution, parts, np.where(converged, owners, -1))
        return Solution(
            fields, torch.from_numpy(converged), torch.from_numpy(errors), _nodes(self.evolution, parts)
        )

    def _solved(self, sample: Sample, cases: Array) -> list[Part]:
        """At the probe's resolution, and again more finely for the cases that need it."""
        resolution, goal = self.probe.resolution, max(CHECK_SLACK * self.tolerance, self.error)

        def batch_of(chosen: Array) -> Batch:
            known = Known(sample.take(torch.from_numpy(chosen)), list(self.problem.domain))
            return Batch(known, resolution.space, self.budget)

        batch = batch_of(cases)
        resolution = replace(resolution, space=resolution.space.resolving(batch.details))
        result = batch.checked(resolution, batch.march(resolution))
        poor = result.errors > 3 * goal
        if not poor.any():
            return [(cases, result)]
        again = batch_of(cases[poor]).converged(replace(resolution, aim=resolution.aim / 10), goal)
        return [(cases, result), (cases[poor], again)]


def _first_space(evolution: Evolution) -> Space:
    ends = [np.array(evolution.intervals[axis]) for axis in evolution.axes]
    return Elements(evolution, [Mesh(each, POINTS[len(ends)], each) for each in ends])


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
    steps = max((track.times for trajectory in trajectories for track in trajectory.tracks), key=len)
    times = np.interp(
        np.linspace(0, len(steps) - 1, min(4 * len(steps) - 3, MOST_NODES)), range(len(steps)), steps
    )
    nodes.insert(evolution.time, np.unique(evolution.intervals[evolution.time][0] + times))
    return [torch.tensor(axis) for axis in nodes]
