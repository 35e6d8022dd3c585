"""Cases made by a reference solution or by the collocation solver."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points, midpoints
from opnet.planning.choices import Choices
from opnet.planning.knowledge import Knowledge
from opnet.problem.entries import blaming, listed, mapping, whole
from opnet.problem.expression import Symbol, evaluate
from opnet.problem.inputs import Sample
from opnet.problem.parser import Scope
from opnet.problem.source import seeded
from opnet.solvers.adaptive import MIDPOINTS

TIMES_A_SPAN = 50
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

    @cached_property
    def solve(self) -> Callable[[Sample, Points], dict[str, Tensor]] | None:
        known = self.known
        if known.reference:
            return known.reference.solve
        return known.solver.solve if known.solver.converged and not known.solver.freedom else None

    @cached_property
    def record_end(self) -> float | None:
        end, domain = self.choices.given("data.record_end"), self.known.problem.domain
        times = self.choices.peek("data.times")
        if "t" not in domain:
            if end is not None or times is not None:
                raise UserError(
                    "data.record_end and data.times need a coordinate t, and this problem has none."
                )
            return None
        with blaming("the record's end"):
            if end is None:
                times = self.own.get("times") if times is None else times
                end = (
                    max(map(self.scope.number, times))
                    if isinstance(times, list) and times
                    else self.own.get("end")
                )
            end = domain["t"][1] if end is None else self.scope.inside("t", self.scope.number(end))
            if end == domain["t"][0]:
                raise UserError("It must come after the start.")
        return end if end < domain["t"][1] else None

    @property
    def on_mesh(self) -> bool:
        """With no wishes for its points, the record lies on the points of the solver's own mesh."""
        wishes = [self.choices.peek(f"data.{key}") for key in ("points", "times")]
        wishes += [self.own.get("points"), self.own.get("times"), self.record_end]
        return all(wish is None for wish in wishes) and self.known.solver.converged

    def _positions(self, name: str, entry: Any) -> Tensor:
        low, high = self.known.problem.domain[name]
        if isinstance(entry, dict):
            entry = mapping(entry, ["count", "formula"], ["count", "formula"])
            unit = torch.linspace(
                0, 1, whole(self.scope.number(entry["count"]), "'count'", 2, 10**6), dtype=torch.float64
            )
            formula = Scope({**self.scope.values, "s": Symbol("s")}).parse(entry["formula"])
            entry = (evaluate(formula, {Symbol("s"): unit}) + 0 * unit).tolist()
        if isinstance(entry, list):
            positions = sorted({self.scope.inside(name, self.scope.number(position)) for position in entry})
            end = self.record_end if name == "t" and self.record_end is not None else high
            if not (kept := [position for position in positions if position <= end]):
                raise UserError("No position is left inside the record.")
            return torch.tensor(kept, dtype=torch.float64)
        count = whole(self.scope.number(entry), "A count", 1 if name == "t" else 2, 10**6)
        if name == "t":
            return torch.linspace(
                low, high if self.record_end is None else self.record_end, count + 1, dtype=torch.float64
            )[1:]
        return torch.linspace(low, high, count, dtype=torch.float64)

    @cached_property
    def record_points(self) -> Points:
        if self.on_mesh:
            return Points(tuple(mesh.nodes()[0] for mesh in self.known.solver.meshes), grid=True)
        domain, axes = self.known.problem.domain, []
        for name in domain:
            key = "times" if name == "t" else "points"
            default = self.own.get(key, RECORD_POINTS[len(domain)])
            with blaming(f"data.{key}"):
                axes.append(
                    self._positions(name, self.choices.pick(f"data.{key}", default, "the problem's record"))
                )
        return Points(tuple(axes), grid=True)

    @cached_property
    def test_points(self) -> Points:
        """Midpoints, so that they fall between the training points."""
        domain, axes = self.known.problem.domain, []
        for name, (low, high) in domain.items():
            if name == "t":
                ends = [low, high] if self.record_end is None else [low, self.record_end, high]
                axes.append(
                    torch.cat([midpoints(ends[i : i + 2], TIMES_A_SPAN) for i in range(len(ends) - 1)])
                )
            else:
                axes.append(midpoints([low, high], MIDPOINTS[len(domain)]))
        return Points(tuple(axes), grid=True)

    @cached_property
    def default_cases(self) -> int:
        known = self.known
        if "cases" in self.own:
            return self.own["cases"]
        # An affine operator is fixed by as many cases as its inputs have dimensions.
        wanted = 1024 if known.nonlinear_term else 256
        wanted = min(wanted, max(32, 2**21 // self.record_points.count))
        return (
            min(wanted, 256)
            if known.reference
            else max(16, min(wanted, known.solver.affordable_cases(TRAINING_BUDGET)))
        )

    def _sample(self, purpose: str, count: int, at: Any = None) -> Sample:
        problem = self.known.problem
        if at is not None:
            with blaming(f"data.{purpose}_at"):
                scalars = [name for name, item in problem.inputs.items() if not item.axes]
                values = [
                    list(map(self.scope.number, listed(v)))
                    for v in mapping(at, scalars, problem.inputs).values()
                ]
                if len({len(own) for own in values}) != 1:
                    raise UserError("Each input needs the same number of values.")
            return problem.through(dict(zip(at, torch.tensor(values, dtype=torch.float64), strict=True)))
        return problem.draw(count, seeded(self.known.seed, purpose))

    def _solved(self, sample: Sample, points: Points) -> Observations:
        if self.solve is None:
            raise UserError(
                f"There are no solved cases to train on: {self.why_unsolved}. "
                "Use loss=physics, give data.train, or name a solver of your own as the problem's reference."
            )
        if (values := len(sample) * points.count * len(self.known.problem.outputs)) > MOST_VALUES:
            raise UserError(f"These cases would hold {values:,} values; the limit is {MOST_VALUES:,}.")
        return Observations(dict(sample.sensors), points, self.solve(sample, points))

    @property
    def why_unsolved(self) -> str:
        solver = self.known.solver
        if solver.too_large:
            return "the problem is too large for the collocation solver"
        if solver.freedom:
            return f"the equations do not determine {solver.freedom}"
        apart = (
            f" (two resolutions differ by {solver.uncertainty:.2%})"
            if math.isfinite(solver.uncertainty)
            else ""
        )
        return f"the collocation solver did not converge{apart}"

    @cached_property
    def train_sample(self) -> Sample:
        at = self.choices.given("data.train_at")
        if at is not None or not self.known.problem.inputs:
            return self._sample("train", 1, at)
        count = self.choices.pick(
            "data.cases", self.default_cases, "the problem's record, or what the solver affords"
        )
        with blaming("data.cases"):
            return self._sample("train", whole(self.scope.number(count), "The count", 1, 10**6))

    def record(self) -> tuple[Observations, Observations]:
        """The training and the validation cases."""
        train = self._solved(self.train_sample, self.record_points)
        if any(values.isnan().all() for values in train.values.values()):
            raise UserError(
                "Not one training case could be solved. Use loss=physics, or check the reference."
            )
        validation = self._solved(self._sample("validation", 16), self.record_points)
        if not (noise := self.choices.given("data.noise")):
            return train, validation
        generator = seeded(self.known.seed, "noise")
        sizes = {name: noise * values[values.isfinite()].std() for name, values in train.values.items()}

        def noisy(cases: Observations) -> Observations:
            added = {
                n: v + sizes[n] * torch.randn(v.shape, dtype=v.dtype, generator=generator)
                for n, v in cases.values.items()
            }
            return replace(cases, values=added)

        return noisy(train), noisy(validation)

    def test(self) -> tuple[Observations | None, list[str]]:
        """The test cases, and what the user should know about them."""
        if self.solve is None:
            return None, [f"No error can be measured, only residuals: {self.why_unsolved}."]
        known = self.known
        count = 100 if known.reference else min(100, max(16, known.solver.affordable_cases(TEST_BUDGET)))
        sample = self._sample(
            "test", self.choices.given("data.test_cases") or count, self.choices.given("data.test_at")
        )
        began = time.perf_counter()
        test = self._solved(sample, self.test_points)
        self.seconds_a_case = (time.perf_counter() - began) / len(test)
        if known.reference:
            return test, []
        lost = int(next(iter(test.values.values())).flatten(1)[:, 0].isnan().sum())
        if lost > len(test) / 10:
            return None, [
                "No error can be measured, only residuals: the collocation solver did not converge on "
                f"{lost} of {len(test)} cases."
            ]
        notes = [
            f"Errors are against the collocation solver on {len(test) - lost} case(s); two resolutions of "
            f"it differ by {known.solver.uncertainty:.1e}, and an error below that says only that the two "
            "agree."
        ]
        return test, notes + [f"It did not converge on {lost} more, which the errors leave out."] * bool(lost)
