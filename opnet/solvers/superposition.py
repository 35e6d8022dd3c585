"""Many cases of an affine problem, as sums of a few of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.solvers.solver import Solution

#: The size of a case is taken at so many points.
POINTS = 256
#: Kept cases serve others only with weights up to this, since those multiply their errors.
LARGEST_WEIGHT = 4.0


class Superposition:
    """Solves only the cases whose sums give all the inputs to this `tolerance`, if they are under half.

    Column pivoting picks them, which keeps the weights small (Cheng, Gimbutas, Martinsson and Rokhlin, 2005).
    They are kept for any later cases that they also give.
    """

    def __init__(self, solve: Callable[[Sample], Solution], problem: Problem, tolerance: float) -> None:
        self.solve, self.problem, self.tolerance = solve, problem, tolerance
        self.kept: tuple[Sample, Solution] | None = None

    def __call__(self, sample: Sample) -> Solution:
        import scipy.linalg  # slow to import

        if self.kept:
            inputs, rank = _columns(self.kept[0], sample), len(self.kept[0])
            weights = torch.linalg.lstsq(inputs[:, :rank], inputs[:, rank:], driver="gels").solution
            missed = (inputs[:, :rank] @ weights - inputs[:, rank:]).norm(dim=0).max()
            if missed <= self.tolerance and weights.abs().max() <= LARGEST_WEIGHT:
                return _summed(self.kept[1], weights.T, self.problem, self.tolerance)
        triangle, order = scipy.linalg.qr(_columns(sample).numpy(), mode="r", pivoting=True)
        rank = int((abs(triangle.diagonal()) > self.tolerance).sum())
        if 2 * rank > len(sample):
            return self.solve(sample)
        few = sample.take(torch.from_numpy(order[:rank]).long())
        self.kept = few, self.solve(few)
        mixing = scipy.linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank, order.argsort()])
        return _summed(self.kept[1], torch.from_numpy(mixing.T.copy()), self.problem, self.tolerance)


def _columns(*samples: Sample) -> Tensor:
    """One for each case, with the inputs at like sizes. A constant makes a case's weights add up to one."""
    rows = [
        torch.cat([own.sensors[name].reshape(len(own), -1) for own in samples]) for name in samples[0].sensors
    ]
    scaled = [(own - own.mean(0)) / (own.var(0, correction=0).sum().sqrt() or 1.0) for own in rows]
    return torch.cat([torch.ones(len(rows[0]), 1), *scaled], dim=1).T


def _summed(few: Solution, weights: Tensor, problem: Problem, tolerance: float) -> Solution:
    def summed(values: Tensor) -> Tensor:
        return torch.tensordot(weights, values, 1)

    def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
        return {field: summed(own) for field, own in few.fields(points, wanted).items()}

    mesh = few.mesh and replace(few.mesh, values={name: summed(v) for name, v in few.mesh.values.items()})
    # A sum whose terms cancel keeps their errors, which are then a larger share of it.
    outputs = [Field(name, (0,) * len(problem.domain)) for name in problem.outputs]
    error = few.error.max().clamp(min=tolerance).expand(len(weights))
    for values in few.fields(few.rule(problem.domain, POINTS)[0], outputs).values():
        values = values.flatten(1).nan_to_num()
        misses = (weights * few.error * values.norm(dim=1)).norm(dim=1)
        error = error.fmax(misses / summed(values).norm(dim=1))
    return Solution(fields, few.converged.all() & error.isfinite(), error, few.nodes, mesh)
