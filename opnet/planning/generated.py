"""Cases made by a reference solution or by the collocation solver."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points
from opnet.planning import stations
from opnet.planning.knowledge import Knowledge
from opnet.problem.entries import blaming, listed, mapping, whole
from opnet.problem.inputs import Sample
from opnet.problem.parser import Scope
from opnet.problem.source import seeded
from opnet.solvers.collocation.cases import affordable_cases, solve_cases
from opnet.solvers.collocation.finer import solve_finer

NO_ERROR = "No error can be measured, only residuals"
RECORD_POINTS = {1: 64, 2: 64, 3: 24, 4: 10}
MOST_VALUES = 500_000_000
# In floating-point operations.
TRAINING_BUDGET, TEST_BUDGET = 1.2e11, 4e10


@dataclass(eq=False)
class Generator:
    """Makes a problem's cases. They depend on the `data` settings alone, never on the model or the loss."""

    known: Knowledge
    choices: Choices
    #: What a test case took the reference or the solver.
    seconds_a_case: float | None = None

    @cached_property
    def own(self) -> dict[str, Any]:
        """The record that the problem file asks for."""
        with blaming("'record'"):
            return mapping(self.known.file.get("record"), ["cases", "points", "times", "end"])

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.known.problem.constants, self.known.problem.domain)

    @property
    def solvable(self) -> bool:
        return bool(self.known.reference) or (
            self.known.solver.converged and not self.known.solver.undetermined
        )

    @cached_property
    def record_end(self) -> float | None:
        end, times = self.choices.given("data.record_end"), self.choices.peek("data.times")
        if "t" not in self.known.problem.domain:
            if end is not None or times is not None:
                raise UserError(
                    "data.record_end and data.times need a coordinate t, and this problem has none."
                )
            return None
        times = self.own.get("times") if times is None else times
        if end is None and not (isinstance(times, list) and times):
            end = self.own.get("end")
        with blaming("the record's end"):
            return stations.record_end(self.scope, end, times)

    @property
    def on_mesh(self) -> bool:
        """With no wishes for its points, the record lies on the points of the solver's own mesh."""
        wishes = [self.choices.peek(f"data.{key}") for key in ("points", "times")]
        wishes += [self.own.get("points"), self.own.get("times"), self.record_end]
        return all(wish is None for wish in wishes) and self.known.solver.converged

    @cached_property
    def record_points(self) -> Points:
        if self.on_mesh:
            return Points(tuple(mesh.nodes()[0] for mesh in self.known.solver.meshes), grid=True)
        domain, axes = self.known.problem.domain, []
        for name in domain:
            key = "times" if name == "t" else "points"
            default = self.own.get(key, RECORD_POINTS[len(domain)])
            with blaming(f"data.{key}"):
                entry = self.choices.pick(f"data.{key}", default, "the problem's record")
                axes.append(stations.record_positions(self.scope, name, entry, self.record_end))
        return Points(tuple(axes), grid=True)

    @cached_property
    def default_cases(self) -> int:
        known = self.known
        if "cases" in self.own:
            return self.own["cases"]
        # An affine operator is fixed by as many cases as its inputs have dimensions.
        wanted = 1024 if known.nonlinear_term else 256
        wanted = min(wanted, max(32, 2**21 // self.record_points.count))
        if known.reference:
            return min(wanted, 256)
        return max(16, min(wanted, affordable_cases(known.solver.trial, TRAINING_BUDGET)))

    def _drawn(self, purpose: str, count: int) -> Sample:
        return self.known.problem.draw(count, seeded(self.known.seed, purpose))

    def _listed(self, key: str) -> Sample | None:
        """The cases that a setting lists, as values of each scalar input."""
        problem = self.known.problem
        if (entry := self.choices.given(key)) is None:
            return None
        with blaming(key):
            scalars = [name for name, item in problem.inputs.items() if not item.axes]
            entry = mapping(entry, scalars, problem.inputs)
            values = [list(map(self.scope.number, listed(own))) for own in entry.values()]
            if len({len(own) for own in values}) != 1:
                raise UserError("Each input needs the same number of values.")
        return problem.through(dict(zip(entry, torch.tensor(values, dtype=torch.float64), strict=True)))

    def _refuse_too_many(self, sample: Sample, points: Points) -> None:
        if (values := len(sample) * points.count * len(self.known.problem.outputs)) > MOST_VALUES:
            raise UserError(f"These cases would hold {values:,} values; the limit is {MOST_VALUES:,}.")

    def _recorded(self, sample: Sample) -> Observations:
        known, points = self.known, self.record_points
        if not self.solvable:
            raise UserError(
                f"There are no solved cases to train on: {self.why_unsolved}. "
                "Use loss=physics, give data.train, or name a solver of your own as the problem's reference."
            )
        self._refuse_too_many(sample, points)
        if known.reference:
            values = known.reference.solve(sample, points)
        else:
            values = known.solver.trial.system.space.outputs(solve_cases(known.solver, sample), points)
        return Observations(dict(sample.sensors), points, values)

    @property
    def why_unsolved(self) -> str:
        solver = self.known.solver
        if solver.too_large:
            return "the problem is too large for the collocation solver"
        if solver.runaway:
            return f"{solver.undetermined} grows too steeply for the collocation solver"
        if solver.undetermined:
            return f"the equations do not determine {solver.undetermined}"
        if math.isfinite(solver.uncertainty):
            apart = f"two resolutions differ by {solver.uncertainty:.2%}"
            return f"the collocation solver did not converge ({apart})"
        return "the collocation solver did not converge"

    @cached_property
    def train_sample(self) -> Sample:
        if (sample := self._listed("data.train_at")) is not None:
            return sample
        if not self.known.problem.inputs:
            return self._drawn("train", 1)
        count = self.choices.pick(
            "data.cases", self.default_cases, "the problem's record, or what the solver affords"
        )
        with blaming("data.cases"):
            return self._drawn("train", whole(self.scope.number(count), "The count", 1, 10**6))

    def record(self) -> tuple[Observations, Observations]:
        """The training and the validation cases."""
        train = self._recorded(self.train_sample)
        if any(values.isnan().all() for values in train.values.values()):
            raise UserError(
                "Not one training case could be solved. Use loss=physics, or check the reference."
            )
        validation = self._recorded(self._drawn("validation", 16))
        if not (noise := self.choices.given("data.noise")):
            return train, validation
        generator = seeded(self.known.seed, "noise")
        sizes = {name: noise * values[values.isfinite()].std() for name, values in train.values.items()}
        return _noisy(train, sizes, generator), _noisy(validation, sizes, generator)

    def test(self) -> tuple[Observations | None, list[str]]:
        """The test cases, and what the user should know about them."""
        if not self.solvable:
            return None, [f"{NO_ERROR}: {self.why_unsolved}."]
        known = self.known
        usual = (
            100 if known.reference else min(100, max(16, affordable_cases(known.solver.trial, TEST_BUDGET)))
        )
        count, sample = self.choices.given("data.test_cases") or usual, self._listed("data.test_at")
        if sample is None:
            sample = self._drawn("test", count)
        points = stations.testing_points(self.scope, self.record_end)
        self._refuse_too_many(sample, points)
        if not known.reference:
            return self._collocated_test(sample, points)
        began = time.perf_counter()
        values = known.reference.solve(sample, points)
        self.seconds_a_case = (time.perf_counter() - began) / len(sample)
        return Observations(dict(sample.sensors), points, values), []

    def _collocated_test(self, sample: Sample, points: Points) -> tuple[Observations | None, list[str]]:
        solver, began = self.known.solver, time.perf_counter()
        coefficients = solve_cases(solver, sample)
        # The finer mesh is not timed: the operator competes with a solver as coarse as itself.
        self.seconds_a_case = (time.perf_counter() - began) / len(sample)
        lost = int(coefficients[:, 0].isnan().sum())
        if lost > len(sample) / 10:
            return None, [
                f"{NO_ERROR}: the collocation solver did not converge on {lost} of {len(sample)} cases."
            ]
        values, apart = solve_finer(solver, sample, coefficients, points)
        notes = [
            f"Errors are against the collocation solver on {len(sample) - lost} case(s); two resolutions of "
            f"it differ by {apart:.1e}, and an error below that says only that the two agree."
        ]
        if lost:
            notes.append(f"It did not converge on {lost} more, which the errors leave out.")
        return Observations(dict(sample.sensors), points, values), notes


def _noisy(cases: Observations, sizes: Mapping[str, Tensor], generator: torch.Generator) -> Observations:
    values = {
        name: clean + sizes[name] * torch.randn(clean.shape, dtype=clean.dtype, generator=generator)
        for name, clean in cases.values.items()
    }
    return replace(cases, values=values)
