"""How far an operator's answers are from a solver's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fields import Field, Points, midpoints
from opnet.numerics.curved import side_by_side
from opnet.problem.answers import Answers
from opnet.problem.inputs import Sample
from opnet.problem.source import Source, seeded
from opnet.report.metrics import answer
from opnet.runs.folder import StoredRun
from opnet.runs.quantities import answers_of, answers_on_mesh
from opnet.runs.solved import Batch, as_expressions
from opnet.solvers.noise import flat_outputs

#: Points at which two answers are compared, by the number of coordinates. On a shape that varies, finding
#: them in each case's mesh would soon cost more than solving it.
POINTS, MOVING_POINTS = {1: 1024, 2: 1024, 3: 4096, 4: 4096}, {2: 400, 3: 2048}
#: On a line, twice the solver's own nodes will do, but no fewer than this.
FEWEST_POINTS = 128
#: The error of an unusual input may lie in a spike or a thin layer, which takes so many times the points.
THOROUGH = 4
#: An output is zero below this share of its spread on so many draws, and is then measured against that.
ZERO, DRAWS = 1e-9, 16


class Distances(NamedTuple):
    """Each is (outputs, cases).

    The `centered` ones leave out an output's mean level, as the solver's own error does, and so do not depend
    on its units. Times their `shares`, they are relative to the whole output.
    """

    centered: Tensor
    shares: Tensor


class Ruler:
    """Measures over the `spans` of the coordinates that the run answers."""

    def __init__(self, run: StoredRun, source: Source, spans: Mapping[str, Sequence[float]]) -> None:
        self.run, self.source, self.problem, self.spans = run, source, source.problem, spans
        self.outputs = {name: Field(name, (0,) * len(spans)) for name in self.problem.outputs}
        # A solver starts from the answers that are then measured, and the branch may cost as much as it does.
        self.answers = lru_cache(maxsize=1)(self._answers)

    def _answers(self, sample: Sample) -> Answers:
        return answers_on_mesh(self.run, sample.sensors)

    @torch.no_grad()
    def distances(self, batch: Batch, thorough: bool) -> Distances:
        if not batch.kept.any():
            return Distances(batch.solution.error[None], torch.ones(1, len(batch.kept)))
        weights, solved, found = self._side_by_side(batch, thorough)
        flat = flat_outputs(self.problem, batch.sample.sensors, solved, batch.solver.error)
        rows = []
        for name, true in solved.items():
            level, usual = self._usual[name]
            values = torch.stack([found[name] - true, true, true - level]).square_()
            counted = weights.expand_as(true)
            if self.problem.shape:
                values, counted = values.where(true.isfinite(), 0), counted * true.isfinite()
            miss, size, spread = (values.mul_(counted).flatten(2).sum(2) / counted.flatten(1).sum(1)).sqrt()
            # Rounding differs from one way of asking to the next, so this one's may be luckily small.
            miss = miss.clamp(min=torch.finfo(self.run.operator.like.dtype).eps * usual)
            if name in flat:
                size = spread = torch.full_like(size, flat[name].size)
            size, spread = (own.where(own > ZERO * usual, usual) for own in (size, spread))
            spread = spread.minimum(size)
            centered, share = (miss / spread).nan_to_num(torch.inf, torch.inf), (spread / size).nan_to_num(1)
            rows.append(torch.stack([centered, share]))
        return Distances(*torch.stack(rows, dim=1))

    def _side_by_side(
        self, batch: Batch, thorough: bool
    ) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """The weights of some points, and the solver's and the operator's outputs there."""
        answers, solution = self.answers(batch.sample), batch.solution
        mesh = answers.mesh if answers.like.is_cpu else None
        if solution.mesh and mesh and (paired := side_by_side(solution.mesh, mesh)):
            return paired
        count = POINTS[len(self.spans)]
        if self.problem.shape and self.problem.shape.inputs:
            count = MOVING_POINTS[len(self.spans)]
        elif thorough:
            count *= THOROUGH
        elif len(self.spans) == 1:
            count = min(count, max(FEWEST_POINTS, 2 * len(solution.nodes[0])))
        points, weights = solution.rule(self.spans, count)
        found = answers.fields(points, list(self.outputs.values()))
        solved = batch.at(as_expressions(self.outputs), points)
        return weights, solved, {field.name: own.cpu() for field, own in found.items()}

    @cached_property
    def _usual(self) -> dict[str, tuple[float, float]]:
        """Each output's mean over a few draws, and its mean deviation from that."""
        sample = self.source.draw(DRAWS, seeded(0, "sizes"))
        grid = Points(tuple(midpoints(ends, 7) for ends in self.spans.values()), grid=True)
        inside = torch.ones(1, *grid.shape, dtype=torch.bool)
        if self.problem.shape and (held := answers_of(self.run, sample.sensors).contains(grid).cpu()).any():
            inside = held
        figures = {}
        for name, values in answer(self.run.operator, sample.sensors, grid).items():
            own = values.double()[inside.expand_as(values)]
            figures[name] = float(own.nanmean()), float((own - own.nanmean()).abs().nanmean())
        return figures
