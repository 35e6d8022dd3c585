"""Gauss collocation for boundary-value problems (Ascher, Christiansen and Russell, 1981)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.numerics.subsample import subsample
from opnet.problem.answers import Answers
from opnet.problem.inputs import Sample
from opnet.problem.source import Source, seeded
from opnet.solvers.boundary_value.continuation import rough_solutions
from opnet.solvers.boundary_value.newton import NEAR_STEPS, THINNEST, Newton, distance
from opnet.solvers.boundary_value.refinement import truncation
from opnet.solvers.boundary_value.spline import GAUSS, POINTS, Mesh, Spline
from opnet.solvers.boundary_value.system import System
from opnet.solvers.landmarks import landmarks
from opnet.solvers.solver import Solution, Solver, Unsolved

#: The cases on which the solver is tried: random draws, and corners of the ranges.
DRAWS, CORNERS = 8, 8
#: Rounding allows no finer tolerance than the first of these. An error above the second is no solution.
FINEST, ACCEPTED = 1e-9, 1e-5
#: An output that is this much smaller than in a typical case may be nothing but rounding.
NEGLIGIBLE = 1e-9
#: The first mesh has this many elements; more for a guess, whose shape matters, and one for so many sensors.
FIRST_ELEMENTS, GUESS_ELEMENTS, SENSORS_AN_ELEMENT = 4, 16, 8
#: Limits on memory, in entries of the elements' matrices: for a case, and for the cases solved together.
CASE_ENTRIES, BATCH_ENTRIES = 2e6, 5e6
#: Enough for about five hundred waves.
MOST_ELEMENTS = 4096
#: A case may take this many times the elements of the hardest of those tried, and as many steps on them.
HEADROOM, STEPS = 16, 30
#: How often the mesh is halved to bring the error down. Each time gains a factor of about a thousand.
HALVINGS = 3
#: Building an element's equations takes as long as this many operations for each of its unknowns.
ASSEMBLY = 3e4
#: The most positions that a solution names.
MOST_NODES = 2000


class BoundaryValue(Solver):
    name, rank, title = "boundary_value", 20, "the boundary-value solver"

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, max(tolerance, FINEST))
        self.system = System(self.problem)
        size = POINTS * len(self.problem.outputs)
        self.floor = torch.zeros(len(self.problem.outputs), dtype=torch.float64)
        self.most_elements = min(MOST_ELEMENTS, int(CASE_ENTRIES / size**2))
        if self.most_elements < GUESS_ELEMENTS:
            raise Unsolved(f"the problem has too many outputs for {self.title}")
        self.budget = STEPS * self.most_elements

        generator = seeded(seed, "solver")
        sample = source.draw(DRAWS, generator)
        if self.problem.ranges and not source.recorded:
            sample = Sample.join([sample, self.problem.corners(generator, CORNERS)])
        newton, spline, errors = self._solve_batch(sample)
        solved, drawn = spline.present, spline.present[:DRAWS]
        if drawn.double().mean() < 0.5:
            raise Unsolved(
                f"{self.title} found no isolated solution for {int((~drawn).sum())} of {len(drawn)} cases"
            )

        self.error = float(errors[solved].max())
        self.cost = float(newton.spent[solved].double().mean()) * (size**3 + ASSEMBLY * size)
        self.floor = NEGLIGIBLE * newton.scales(spline)[solved].median(0).values
        self.batch = max(1, int(BATCH_ENTRIES / size**2 / spline.mesh.sizes[solved].double().mean()))
        # The check has halved every element.
        cuts = spline.mesh.low[::2].unique()
        cuts = cuts[subsample(len(cuts), int(spline.mesh.sizes.max()))]
        self.usual_cuts = torch.cat([cuts, cuts.new_ones(1)])
        self.most_elements = min(self.most_elements, HEADROOM * int(spline.mesh.sizes.max()))
        self.budget = min(
            self.budget, HEADROOM * int(newton.spent[solved].max()) + STEPS * self.most_elements
        )

    def solve(self, sample: Sample) -> Solution:
        parts, errors = [], []
        for cases in torch.arange(len(sample)).split(self.batch):
            _, part, error = self._solve_batch(sample.take(cases))
            parts.append(
                replace(part, mesh=replace(part.mesh, count=len(sample), case=cases[part.mesh.case]))
            )
            errors.append(error)
        return self._solution(Spline.join(parts), torch.cat(errors))

    def correct(self, sample: Sample, start: Answers | None) -> Solution:
        """Newton steps with one Jacobian, from the operator's answers, on the draws' mesh.

        The error is the last step, or the size of the last Chebyshev terms if that is larger.
        """
        system, count = self.system, len(sample)
        if (start is None and not system.linear) or count > self.batch:
            return self.solve(sample)
        newton = self._newton(sample)
        mesh = self._mesh(self.usual_cuts, newton)
        if start is None or system.linear:
            values = [GAUSS.new_zeros(len(mesh), POINTS)] * len(system.orders)
        else:
            values = self._answered(start, mesh)
        spline = Spline.through(mesh, system.orders, values)
        jacobian = newton.linearised(spline, GAUSS.new_ones(count), None)
        for _ in range(NEAR_STEPS):
            step = jacobian.correction(spline)
            spline = spline + step
            scales = newton.scales(spline)
            left = GAUSS.new_zeros(count) if system.linear else distance(step, scales)
            if not (left > self.tolerance).any():
                break
        errors = left.maximum(truncation(spline, scales)).clamp(min=self.error).nan_to_num(math.inf, math.inf)
        return self._solution(spline.only(errors <= max(ACCEPTED, self.tolerance)), errors)

    def _answered(self, answers: Answers, mesh: Mesh) -> list[Tensor]:
        """Each output at the Gauss points of each element."""
        x = self.system.low + self.system.length * mesh.at(GAUSS)
        wanted = [Field(name, (0,)) for name in self.problem.outputs]
        positions, places = x.unique(return_inverse=True)
        found = answers.fields(Points((positions,), grid=True), wanted)
        return [found[field][mesh.case[:, None], places].double().nan_to_num(0, 0, 0) for field in wanted]

    def _solution(self, spline: Spline, errors: Tensor) -> Solution:
        system = self.system

        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            x, found = system.unit(points.coords[0]), {}
            for field in wanted:
                (derivative,), output = field.orders, self.problem.outputs.index(field.name)
                found[field] = spline.at(output, derivative, x) / system.length**derivative
            return found

        nodes = torch.cat([spline.mesh.at(GAUSS[1::3]).flatten(), GAUSS]).unique()
        nodes = system.low + system.length * nodes[subsample(len(nodes), MOST_NODES)]
        return Solution(fields, spline.present, errors, [nodes])

    def _newton(self, sample: Sample) -> Newton:
        system = self.system
        fixed = torch.cat([system.spans.flatten(), system.pins]).expand(len(sample), -1)
        breaks = torch.cat([fixed, system.unit(landmarks(self.problem, sample, 0)[0])], dim=1)
        return Newton(system, sample, self.floor, breaks, self.most_elements, self.budget)

    def _mesh(self, cuts: Tensor, newton: Newton) -> Mesh:
        """Cut at these places, and at each case's own breaks."""
        cuts = torch.cat([cuts.expand(len(newton.sample), -1), newton.breaks], dim=1)
        return Mesh.between(cuts, THINNEST * self.system.shortest)

    def _solve_batch(self, sample: Sample) -> tuple[Newton, Spline, Tensor]:
        sensors = [values[0].numel() // SENSORS_AN_ELEMENT for values in sample.sensors.values()]
        elements = max([GUESS_ELEMENTS if self.problem.guess else FIRST_ELEMENTS, *sensors])
        newton = self._newton(sample)
        mesh = self._mesh(torch.linspace(0, 1, elements + 1, dtype=torch.float64), newton)
        return newton, *self._verified(newton, rough_solutions(newton, mesh))

    def _verified(self, newton: Newton, spline: Spline) -> tuple[Spline, Tensor]:
        """The solutions that come out the same on other points, and their errors."""
        gain = torch.ones(spline.mesh.count, dtype=torch.float64)
        spline, errors = newton.solve(spline, gain, self.tolerance), torch.full_like(gain, math.inf)
        finished = []
        for _ in range(HALVINGS):
            before = spline.split(torch.ones(len(spline.mesh), dtype=torch.bool))
            spline = newton.converge(before, self.tolerance / 10)
            before = before.only(spline.present)
            moved = distance(spline - before, newton.scales(before))
            errors = moved.where(spline.present, errors)
            again = (moved > self.tolerance) & (spline.mesh.sizes <= newton.most_elements)
            finished.append(spline.only(~again))
            spline = spline.only(again)
        spline = Spline.join([*finished, spline]).only(errors <= max(ACCEPTED, self.tolerance))
        return spline, errors.where(spline.present, math.inf)
