"""A few cases solved on one mesh, and what that cost."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from opnet.fields import Fields
from opnet.numerics.chebyshev import Partition
from opnet.numerics.linear import inverse
from opnet.problem.equations import Equation
from opnet.problem.inputs import Sample
from opnet.solvers.collocation.discretisation import Discretisation
from opnet.solvers.collocation.levenberg_marquardt import Iterate

# Work is counted in floating-point operations, never read off the clock, so every machine gets one answer.
ITERATING_BUDGET, ITERATION_OVERHEAD = 5e10, 3e7
#: A solve from a near start takes up to the first of these; one that takes the second has stalled.
FEWEST_ITERATIONS, MOST_ITERATIONS = 40, 150


def _iteration_work(size: int, cases: int) -> float:
    return ITERATION_OVERHEAD + 4 * size**2 * (cases + 16)


def iteration_limit(size: int, cases: int) -> int:
    return int(min(MOST_ITERATIONS, max(FEWEST_ITERATIONS, ITERATING_BUDGET / _iteration_work(size, cases))))


@dataclass(frozen=True, eq=False)
class Trial:
    system: Discretisation
    sample: Sample
    solution: Iterate

    @classmethod
    def of(
        cls, system: Discretisation, sample: Sample, start: Fields, tolerance: float, limit: int | None = None
    ) -> Trial:
        """Iterate from `start` until the iteration's own error is well below `tolerance`."""
        space, rows = system.space, system.rows(start, sample)
        limit = iteration_limit(space.size, len(sample)) if limit is None else limit
        return cls(system, sample, system.solve(rows, sample, space.project(start), tolerance / 10, limit))

    def on(self, meshes: list[Partition], tolerance: float) -> Trial:
        """The same cases on other meshes."""
        return Trial.of(self.system.on(meshes), self.sample, self.fields, tolerance)

    @property
    def meshes(self) -> list[Partition]:
        return self.system.meshes

    @property
    def size(self) -> int:
        return self.system.space.size

    @cached_property
    def fields(self) -> Fields:
        return self.system.space.fields(self.solution.coefficients)

    @cached_property
    def inverse(self) -> Callable[[Tensor], Tensor]:
        """That of these cases' mean normal matrix, kept for other cases."""
        return inverse(self.solution.state.normal_matrix())

    @property
    def work(self) -> float:
        return self.size**3 + self.solution.iterations * _iteration_work(self.size, len(self.sample))

    @property
    def stationary(self) -> bool:
        return bool(self.solution.stationary.all())

    @property
    def finite(self) -> bool:
        return math.isfinite(self.misfit)

    @property
    def misfits(self) -> dict[Equation, float]:
        """The mean square of each equation's scaled residual."""
        equations = [row.equation for row in self.solution.state.rows]
        return dict(zip(equations, self.solution.misfits.mean(0).tolist(), strict=True))

    @property
    def misfit(self) -> float:
        """The root mean square of the scaled residuals."""
        return math.sqrt(sum(self.misfits.values()))

    @property
    def direct(self) -> bool:
        """Whether one factorisation solves all cases, so that more of them cost next to nothing."""
        return self.system.linear and self.solution.iterations <= 8

    def distances(self, other: Fields) -> Tensor:
        return self.system.distances(self.fields, other)
