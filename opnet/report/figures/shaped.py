"""One case on its true shape: finer than the test points, with its outline, its surface or its flow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from opnet.fields import Points
from opnet.model.operator import Operator
from opnet.numerics.curved import holds
from opnet.problem.expression import name_of
from opnet.problem.problem import Problem
from opnet.report.figures import outlines
from opnet.report.figures.scene import PlotData, Solid, View
from opnet.report.figures.sections import FRAMES
from opnet.report.metrics import answer

#: The points of a plane that is filled, and of one on which streamlines are traced.
PLANE_POINTS, FLOW_POINTS = 20_000, 10_000


def velocities(problem: Problem) -> list[str]:
    """A flow's components along the axes: the outputs of the one equation that sums their slopes.

    Several such equations balance stresses.
    """
    axes, found = [axis for axis, name in enumerate(problem.domain) if name != "t"], []
    for equation in problem.equations:
        slopes = [own for own in equation.readings if any(own.field.orders)]
        slopes.sort(key=lambda own: own.field.orders, reverse=True)
        along = [own.field.orders.index(1) for own in slopes if sum(own.field.orders) == 1]
        names = [name_of(own) for own in slopes]
        if equation.kind == "residual" and along == axes and len(set(names)) == len(names) == len(axes) > 1:
            found.append(names)
    return found[0] if len(found) == 1 else []


class Portrait:
    """`inputs` are those of one case. Where nothing else is asked for, time is at its end."""

    def __init__(self, operator: Operator, problem: Problem, inputs: Mapping[str, Tensor]) -> None:
        self.operator, self.problem, self.inputs = operator, problem, inputs
        self.space = [name for name in problem.domain if name != "t"]
        self.mesh = getattr(operator, "mesh", None)
        self.boundary = None
        if self.mesh is not None:
            coefficients = operator.coefficients(
                {name: own.to(operator.like) for name, own in inputs.items()}
            )
            self.positions = self.mesh.positions(next(iter(coefficients.values())))
            self.boundary = outlines.boundary(self.mesh.simplices, self.positions[0])

    def plane(
        self, outputs: Sequence[str], fixed: Mapping[str, np.ndarray] = {}, count: int = PLANE_POINTS
    ) -> dict[str, PlotData]:
        """The outputs on an even grid over the two coordinates of space that are not `fixed`."""
        axes = self._axes(fixed, count)
        points = Points(tuple(map(torch.from_numpy, axes.values())), grid=True)
        inside, answers = self._inside(axes), answer(self.operator, self.inputs, points, list(outputs))
        coords = {name: axis for name, axis in axes.items() if len(axis) > 1}
        outline = self.boundary.points if self.boundary and len(self.space) == 2 else None
        return {
            name: PlotData(coords, np.where(inside, own[0].cpu().double(), np.nan).squeeze(), True, outline)
            for name, own in answers.items()
        }

    def sharpened(self, views: dict[str, View]) -> dict[str, View]:
        """On a plane shape: each prediction on a fine grid, and all panels cut to the outline."""
        first = next(iter(views.values())).prediction
        if len(self.space) != 2 or not (self.problem.shape and first.grid):
            return views
        if self.problem.shape.file and not self.mesh:
            return views
        fine = self.plane(list(views), {"t": first.stops("t", FRAMES)} if "t" in first.coords else {})

        def cut_out(view: View) -> View:
            outline = fine[view.output].outline
            truth, error = (own and replace(own, outline=outline) for own in (view.truth, view.error))
            return replace(view, prediction=fine[view.output], truth=truth, error=error)

        return {name: cut_out(view) for name, view in views.items()}

    def flow(self) -> list[PlotData]:
        if len(self.space) != 2 or not (names := velocities(self.problem)):
            return []
        found = self.plane(names, count=FLOW_POINTS)
        across, up = (found[name] for name in names)
        return [replace(across, values=np.hypot(across.values, up.values)), across, up]

    def solids(self, outputs: Sequence[str]) -> list[Solid]:
        """Each output on the surface, and on the middle plane that shows the most of it."""
        if not self.boundary or len(self.space) != 3:
            return []
        domain, facets = self.problem.domain, self.boundary.points
        columns = dict(zip(self.space, torch.from_numpy(facets).view(1, -1, 3).unbind(-1), strict=True))
        if "t" in domain:
            columns["t"] = torch.full_like(columns[self.space[0]], domain["t"][1])
        points = Points(tuple(columns[name] for name in domain), grid=False)
        answers = answer(self.operator, self.inputs, points, list(outputs))
        values = {name: own.numpy().reshape(facets.shape[:2]) for name, own in answers.items()}

        def interest(name: str) -> float:
            """The length of the boundary in that plane, times the range of the first output along it."""
            along = facets[..., self.space.index(name)] - np.mean(domain[name])
            cut = (along.min(1) < 0) & (along.max(1) >= 0)
            length = np.linalg.norm(np.ptp(facets[cut], axis=1), axis=1).sum()
            return length and length * np.ptp(values[outputs[0]][cut])

        across = max(self.space, key=interest)
        middle = np.mean(domain[across], keepdims=True)
        sections, place = self.plane(outputs, {across: middle}), f"section at {across} = {middle[0]:.3g}"
        return [
            Solid(name, outlines.surfaces(self.boundary, own), place, sections[name], self.space)
            for name, own in values.items()
        ]

    def _axes(self, fixed: Mapping[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
        domain = self.problem.domain
        lengths = {name: np.ptp(domain[name]) for name in self.space if name not in fixed}
        spacing = (np.prod(list(lengths.values())) / count) ** 0.5
        counts = {name: int(np.clip(length / spacing, 32, count / 32)) for name, length in lengths.items()}
        axes = {name: np.linspace(domain[name][0], domain[name][1], own) for name, own in counts.items()}
        last = {name: np.array([high], dtype=float) for name, (_, high) in domain.items()}
        return last | dict(fixed) | axes

    def _inside(self, axes: Mapping[str, np.ndarray]) -> np.ndarray:
        shape = self.problem.shape
        once = {name: torch.from_numpy(axis[:1] if name == "t" else axis) for name, axis in axes.items()}
        if not shape:
            return np.array(True)
        if not shape.file:
            return shape.contains(Points(tuple(once.values()), grid=True), self.inputs)[0].numpy()
        assert self.mesh
        inside = holds(
            self.mesh.simplices, self.positions, Points(tuple(once[name] for name in self.space), True)
        )
        return inside.cpu().numpy().reshape([len(axis) for axis in once.values()])
