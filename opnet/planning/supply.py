"""Solved cases, made on request. Every solve of a run passes through here, and none is dropped in silence."""

from __future__ import annotations

import hashlib
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.fit.regression.solved import Snapshots, cut_at_kinks
from opnet.model.part import Part
from opnet.numerics.curved import fields_of
from opnet.numerics.resolution import MOST_NODES
from opnet.problem.answers import Answers
from opnet.problem.inputs import Sample
from opnet.problem.reductions import measure
from opnet.problem.source import seeded
from opnet.solvers.noise import flat_outputs
from opnet.solvers.solver import Solution, Solver

#: Cases solved at a time. Fewer would waste a batched solver, and more would hide its progress.
BATCH = 256
MOST_VALUES = 500_000_000
#: Whether an output is constant is judged on the first cases, up to this many values.
SCREENED_VALUES = 2**21
#: Solves that take this many seconds are reported, and kept for a run that is resumed.
SLOW = 2.0
#: Solved cases on a box are differentiated and integrated as series of this error.
SERIES_ERROR = 1e-9


class Supply:
    """`kept`, like a dict, takes this run's slow batches, and holds those of an earlier attempt at it."""

    def __init__(self, solver: Solver, kept: Any = None) -> None:
        self.solver, self.problem, self.seed = solver, solver.problem, solver.seed
        self.kept = {} if kept is None else kept
        #: The inputs of every batch, and which of its cases converged.
        self.attempts: list[tuple[dict[str, Tensor], Tensor]] = []
        #: The time of one test case, and the solver's mean estimate of their error.
        self.seconds_a_case: float | None = None
        self.error = 0.0
        #: The test cases' quantities, at these times.
        self.quantities: dict[str, Tensor] = {}
        self.quantity_times: list[float] | None = None
        self._unreported = 0.0
        self._only: Solution | None = None

    def draw(self, purpose: str, count: int) -> Sample:
        """Each purpose has its own draws, so that asking for more of one changes no other."""
        return self.solver.source.draw(count, seeded(self.seed, purpose))

    @cached_property
    def nodes(self) -> list[Tensor]:
        """Where on each axis the most extreme cases change fast."""
        corners = self.problem.corners(seeded(self.seed, "nodes"), most=4)
        return (self.solver.solve if self.problem.inputs else self.solve)(corners).nodes

    def solve(self, sample: Sample) -> Solution:
        began = time.perf_counter()
        solution = self._only or self.solver.solve(sample)
        if not self.problem.inputs:
            self._only = solution
        self.attempts.append((sample.sensors, solution.converged))
        self._unreported += time.perf_counter() - began
        if self._unreported > SLOW:
            self._unreported = 0.0
            count = sum(len(converged) for _, converged in self.attempts)
            print(f"{count:,} case(s) solved by {self.solver.title}", flush=True)
        return solution

    def observe(
        self, sample: Sample, points: Points, tests: bool = False
    ) -> tuple[Sample, Observations | None]:
        """Those of the cases that can be solved, and their outputs, which are NaN outside a case's shape.

        `tests` are timed, and their quantities are kept.
        """
        if (size := len(sample) * points.count * len(self.problem.outputs)) > MOST_VALUES:
            raise UserError(f"These cases would hold {size:,} values; the limit is {MOST_VALUES:,}.")
        batches = [
            self._batch(sample.take(cases), points, tests) for cases in torch.arange(len(sample)).split(BATCH)
        ]
        solved = torch.cat([batch["solved"] for batch in batches]).nonzero()[:, 0]
        if not len(solved):
            return sample, None
        if tests:
            measured = [batch["quantities"] for batch in batches if batch["quantities"]]
            self.quantities = {
                name: torch.cat([own[name] for own in measured]) for name in self.problem.quantities
            }
            self.seconds_a_case = sum(batch["seconds"] for batch in batches) / len(sample)
            self.error = float(torch.cat([batch["error"] for batch in batches]).mean())
        sample = sample.take(solved)
        values = {
            name: torch.cat([batch["values"][name] for batch in batches]) for name in self.problem.outputs
        }
        first = {name: own[: 1 + SCREENED_VALUES // points.count] for name, own in values.items()}
        flat = flat_outputs(self.problem, sample.sensors, first, self.solver.error)
        values |= {name: own.levelled(values[name]) for name, own in flat.items()}
        sizes = {name: own.size for name, own in flat.items()}
        return sample, Observations(dict(sample.sensors), points, values, sizes)

    def _batch(self, sample: Sample, points: Points, tests: bool) -> dict[str, Any]:
        asked = (*sample.sensors.values(), *points.coords)
        parts = [f"{self.solver.title} {tests}".encode(), *(tensor.numpy().tobytes() for tensor in asked)]
        key = hashlib.sha256(b"".join(parts)).hexdigest()
        if batch := self.kept.get(key):
            self.attempts.append((sample.sensors, batch["solved"]))
            return batch
        began = time.perf_counter()
        solution = self.solve(sample)
        values = self._values(solution, sample, points)
        # A reference marks a case that it cannot solve with NaN alone.
        solved = torch.stack([own.flatten(1).isfinite().any(1) for own in values.values()]).all(0)
        solved &= solution.converged
        self.attempts[-1] = (sample.sensors, solved)
        batch = {
            "values": {name: own[solved] for name, own in values.items()},
            "solved": solved,
            "quantities": {},
            "error": solution.error[solved],
            "seconds": time.perf_counter() - began,
        }
        if tests and self.problem.quantities and solved.any():
            batch["quantities"] = measure(self.answers(solution, sample, solved), self.quantity_times)
        if batch["seconds"] > SLOW:
            self.kept[key] = batch
        return batch

    def _values(self, solution: Solution, sample: Sample, points: Points) -> dict[str, Tensor]:
        shape = self.problem.shape
        wanted = [Field(name, (0,) * len(points.coords)) for name in self.problem.outputs]
        fields = fields_of(solution.mesh) if shape and shape.inputs and solution.mesh else solution.fields
        values = {
            key.name: own.expand(len(sample), *points.shape) for key, own in fields(points, wanted).items()
        }
        if not shape or shape.file:
            return values
        inside = shape.contains(points, sample.sensors)
        return {name: own.where(inside, torch.nan) for name, own in values.items()}

    def answers(self, solution: Solution, sample: Sample, solved: Tensor) -> Answers:
        """The solved cases with their derivatives, at any points: on their mesh, or else as series."""
        sample = sample.take(solved.nonzero()[:, 0])
        like = torch.zeros(len(sample), dtype=torch.float64)
        if mesh := solution.mesh:
            positions = mesh.positions[solved if len(mesh.positions) > 1 else slice(1)]
            values = {name: own[solved] for name, own in mesh.values.items()}
            mesh = replace(mesh, positions=positions, values=values)
            return Answers(self.problem, sample, fields_of(mesh), like, mesh=mesh)
        start = cut_at_kinks(self.problem, self.problem.domain)
        snapshots = Snapshots(
            self.problem.outputs, start, max(self.solver.error, SERIES_ERROR), MOST_NODES // 4
        )
        snapshots.add(replace(solution, converged=solved))
        basis = snapshots.basis()
        operator = basis.operator(Part(), Part()).double()
        fields = operator.fields(dict(zip(basis.trunks, basis.coefficients, strict=True)))
        return Answers(self.problem, sample, fields, like, partitions=snapshots.resolution.partitions)

    def inputs(self, converged: bool) -> dict[str, Tensor]:
        """The inputs of all the cases so far that converged, or of all that did not."""
        chosen = torch.cat([own for _, own in self.attempts]) == converged
        names = self.problem.inputs if chosen.any() else []
        return {name: torch.cat([sensors[name] for sensors, _ in self.attempts])[chosen] for name in names}


def noisy(cases: Observations | None, noise: float, generator: torch.Generator) -> Observations | None:
    """With Gaussian noise of this share of each output's standard deviation."""
    if not (cases and noise):
        return cases
    values = {}
    for name, clean in cases.values.items():
        size = noise * clean[clean.isfinite()].std()
        values[name] = clean + size * torch.randn(clean.shape, dtype=clean.dtype, generator=generator)
    return replace(cases, values=values)
