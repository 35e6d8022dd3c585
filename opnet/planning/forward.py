"""The readings that values of the unknowns imply: by a solver, or with readings in place of a condition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Field, Fields, Points
from opnet.fit.inverse.misses import Forward
from opnet.fit.inverse.readings import Readings
from opnet.numerics.chebyshev import Partition
from opnet.numerics.curved import fields_of, holds
from opnet.planning.facts import try_solver
from opnet.problem.inputs import Sample
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.scales import Scales
from opnet.problem.source import Source
from opnet.solvers.collocation.discretisation import MOST_UNKNOWNS, Discretisation
from opnet.solvers.collocation.refinement import coarsened
from opnet.solvers.collocation.space import observed_rows
from opnet.solvers.solver import Solver, anywhere

#: The cases that are solved at a time.
BATCH = 128
#: The error that a search aims for, and the least that is believed of any solver.
ROUGH, LEAST_ERROR = 1e-4, 1e-7
#: A solver is set up on cases that differ by this share, as those of a Jacobian do.
JITTER = 1e-3
#: A reading may lie this share of a shape's size outside it, since its position was rounded.
ROUNDING = 2e-3
#: Unknowns of these signs are given up after so many solvers have failed on them.
ATTEMPTS = 2
#: Readings that stand in for a condition weigh this little, so that they cannot bend the equations.
DATA_GAIN = 0.03
#: What such a solution is trusted to.
ASSIMILATION_ERROR = 1e-5


def solved_fields(solver: Solver, sample: Sample, cases: Observations, checked: bool = True) -> Fields:
    """At any points. A mesh also answers just outside itself, where a reading on a curved wall may fall."""
    solution = solver.solve(sample) if checked else solver.correct(sample, None)
    if not solution.mesh:
        return anywhere(solution.fields)
    domain, points = solver.problem.domain, cases.points.scattered()
    outside = torch.stack([own.flatten(1).isfinite() for own in cases.values.values()]).any(0)
    spans = [high - low for name, (low, high) in domain.items() if name != "t"]
    for moved, sign in [(None, 0), *product(set(domain) - {"t"}, (-1, 1))]:
        coords = (
            x + sign * ROUNDING * max(spans) * (name == moved)
            for name, x in zip(domain, points.coords, strict=True)
        )
        outside = outside & ~holds(
            solution.mesh.simplices, solution.mesh.positions, Points(tuple(coords), False)
        )
        if not outside[solution.converged].any():
            return fields_of(solution.mesh)
    case, point = (outside & solution.converged[:, None]).nonzero()[0]
    place = (f"{name} = {x[case % len(x), point]:g}" for name, x in zip(domain, points.coords, strict=True))
    raise UserError(
        f"The reading at {', '.join(place)} lies outside the shape. Check its units, or remove it."
    )


def read_off(fields: Fields, cases: Observations) -> Tensor:
    """(cases, outputs, points): the fields wherever these cases have room for a reading."""
    wanted = [Field(name, (0,) * len(cases.points.coords)) for name in cases.values]
    found, shape = fields(cases.points, wanted), (len(cases), *cases.points.shape)
    return torch.stack([found[field].expand(shape).flatten(1) for field in wanted], dim=1)


@dataclass(frozen=True, eq=False)
class _Near(Source):
    """The measured cases, with the unknowns as further inputs, at about these `coefficients`."""

    original: Problem
    coefficients: Tensor

    @staticmethod
    def of(problem: Problem, cases: Observations, coefficients: np.ndarray) -> _Near:
        parts = torch.tensor(coefficients).split([own.size for own in problem.unknowns.values()])
        pairs = zip(problem.unknowns.values(), parts, strict=True)
        inputs = problem.inputs | {own.name: own.as_input(float(part[0])) for own, part in pairs}
        # Solvers try the corners of the ranges unless something is recorded.
        recorded = cases.inputs or {"": torch.zeros(1)}
        posed = replace(problem, inputs=inputs, unknowns={}, reference=None)
        return _Near(posed, recorded, problem, torch.cat(parts))

    def draw(self, count: int, generator: torch.Generator, like: Tensor = DOUBLE) -> Sample:
        cases = Source(self.original, self.recorded).draw(count, generator)
        return self.with_unknowns(
            cases, self.coefficients * (1 + JITTER * torch.arange(count)[:, None] / count)
        )

    def with_unknowns(self, cases: Sample, rows: Tensor) -> Sample:
        unknowns = self.original.unknowns.values()
        parts = zip(unknowns, rows.split([own.size for own in unknowns], dim=1), strict=True)
        added = {own.name: own.cases(self.problem.inputs[own.name], part) for own, part in parts}
        return Sample({**cases.functions, **added})


def _predicted(
    fields: Callable[[Tensor, Observations], Fields], coefficients: np.ndarray, readings: Readings
) -> np.ndarray:
    """`fields` solves each case with its own row of coefficients."""
    rows, parts = torch.tensor(coefficients), []
    # Without inputs, repeated measurements are still cases, each with points of its own.
    for chosen in torch.arange(len(readings.cases)).split(max(1, BATCH // len(rows))):
        cases = readings.cases.take(chosen.repeat_interleave(len(rows)))
        table = read_off(fields(rows.repeat(len(chosen), 1), cases), cases)
        table = table.unflatten(0, (len(chosen), len(rows))).movedim(1, 0).numpy()
        parts.append(table[:, readings.seen[chosen.numpy()]])
    return np.concatenate(parts, axis=1)


class Solved(Forward):
    """By the problem's solver.

    A change of sign can make a problem ill-posed, and only a new solver checks that. So each pattern of signs
    has its own.
    """

    def __init__(self, choices: Choices, problem: Problem, cases: Observations) -> None:
        self.problem, self.cases = problem, cases
        self.choices, self.error = choices, LEAST_ERROR
        self.solvers: dict[bytes, Solver] = {}
        self.failures: Counter[bytes] = Counter()
        self.aim: float | None = ROUGH
        self.same_kind = choices

    def prepare(self, coefficients: np.ndarray, rough: bool) -> bool:
        if rough and self._signs(coefficients) in self.solvers:
            return True
        own, self.aim = self.choices.fork(), ROUGH if rough else None
        if not (solver := self._new_solver(own, coefficients)):
            return False
        self.solvers = (self.solvers if rough else {}) | {self._signs(coefficients): solver}
        self.error = max(LEAST_ERROR, solver.error, ROUGH / 10 if rough else 0)
        if not own.peek("solver._target_"):
            setting = own.config["solver"] | {"name": own.decisions["solver"][0]}
            self.same_kind = Choices({**own.config, "solver": setting})
        return True

    def _new_solver(self, choices: Choices, coefficients: np.ndarray) -> Solver | None:
        solver, cause = try_solver(choices, _Near.of(self.problem, self.cases, coefficients), self.aim)
        self.cause = self.cause or cause
        return solver

    def _signs(self, coefficients: np.ndarray) -> bytes:
        """Which unknowns are negative anywhere."""
        near = _Near.of(self.problem, self.cases, coefficients)
        values = near.with_unknowns(Sample({}), near.coefficients[None]).sensors.values()
        return bytes(bool(own.min() < 0) for own in values)

    def __call__(self, coefficients: np.ndarray, readings: Readings, together: bool = False) -> np.ndarray:
        signs = [self._signs(row) for row in (coefficients[:1] if together else coefficients)]
        found = np.full((len(coefficients), len(readings)), np.nan)
        # A scan only ranks its rows, and checking a wild one may take the solver's whole budget.
        checked = together or self.aim != ROUGH
        for key in dict.fromkeys(signs):
            chosen = np.flatnonzero(np.resize([own == key for own in signs], len(coefficients)))
            for row in coefficients[chosen]:
                if key in self.solvers or self.failures[key] == ATTEMPTS:
                    break
                if solver := self._new_solver(self.same_kind, row):
                    self.solvers[key] = solver
                else:
                    self.failures[key] += 1
            if key in self.solvers:
                fields = partial(self._fields, self.solvers[key], checked)
                found[chosen] = _predicted(fields, coefficients[chosen], readings)
        return found

    def _fields(self, solver: Solver, checked: bool, rows: Tensor, cases: Observations) -> Fields:
        near = solver.source
        assert isinstance(near, _Near)
        sample = near.with_unknowns(self.problem.through(cases.inputs), rows)
        return solved_fields(solver, sample, cases, checked)


class Assimilated(Forward):
    """Where the equations have many solutions: the one that is nearest to the readings, by collocation.

    That is variable projection (Golub and Pereyra, 1973), with the missing conditions projected out.
    """

    error = ASSIMILATION_ERROR

    def __init__(
        self, problem: Problem, cases: Observations, meshes: list[Partition], scales: Scales
    ) -> None:
        self.problem, self.cases = problem, cases
        self.meshes, self.scales = coarsened(problem, meshes, MOST_UNKNOWNS / 3, 0.9), scales

    def prepare(self, coefficients: np.ndarray, rough: bool) -> bool:
        self.near = _Near.of(self.problem, self.cases, coefficients)
        return True

    def __call__(self, coefficients: np.ndarray, readings: Readings, together: bool = False) -> np.ndarray:
        # Cases that are solved together share a preconditioner, so they must be alike.
        return np.concatenate([_predicted(self._fields, row[None], readings) for row in coefficients])

    def _fields(self, rows: Tensor, cases: Observations) -> Fields:
        system = Discretisation(self.near.problem, self.meshes, self.scales)
        sample = self.near.with_unknowns(self.problem.through(cases.inputs), rows)
        data = observed_rows(cases, {name: DATA_GAIN / own for name, own in self.scales.spreads.items()})
        start = torch.zeros(len(sample), system.space.size, dtype=torch.float64)
        equations = system.rows(system.space.fields(start), sample)
        found = system.solve([*equations, *data], sample, start, ASSIMILATION_ERROR / 100, limit=120)
        return system.space.fields(found.coefficients)
