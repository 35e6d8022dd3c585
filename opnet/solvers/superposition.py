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


def superposed(
    solve: Callable[[Sample], Solution], problem: Problem, sample: Sample, tolerance: float
) -> Solution:
    """Solve only the cases whose sums give all the inputs to this `tolerance`, if they are under half.

    Column pivoting picks them, which keeps the weights small (Cheng, Gimbutas, Martinsson and Rokhlin, 2005).
    """
    import scipy.linalg  # slow to import

    columns = [own.reshape(len(own), -1) for own in sample.sensors.values()]
    scaled = [(own - own.mean(0)) / (own.var(0, correction=0).sum().sqrt() or 1.0) for own in columns]
    # The constant makes each case's weights add up to one.
    inputs = torch.cat([torch.ones(len(sample), 1), *scaled], dim=1).numpy().T
    triangle, order = scipy.linalg.qr(inputs, mode="r", pivoting=True)
    rank = int((abs(triangle.diagonal()) > tolerance).sum())
    if 2 * rank > len(sample):
        return solve(sample)
    few = solve(sample.take(torch.from_numpy(order[:rank]).long()))
    weights = torch.from_numpy(
        scipy.linalg.solve_triangular(triangle[:rank, :rank], triangle[:rank, order.argsort()]).T.copy()
    )

    def summed(values: Tensor) -> Tensor:
        return torch.tensordot(weights, values, 1)

    def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
        return {field: summed(own) for field, own in few.fields(points, wanted).items()}

    mesh = few.mesh and replace(few.mesh, values={name: summed(v) for name, v in few.mesh.values.items()})
    # A sum whose terms cancel keeps their errors, which are then a larger share of it.
    outputs = [Field(name, (0,) * len(problem.domain)) for name in problem.outputs]
    error = few.error.max().clamp(min=tolerance).expand(len(sample))
    for values in few.fields(few.rule(problem.domain, POINTS)[0], outputs).values():
        values = values.flatten(1).nan_to_num()
        misses = (weights * few.error * values.norm(dim=1)).norm(dim=1)
        error = error.fmax(misses / summed(values).norm(dim=1))
    return Solution(fields, few.converged.all() & error.isfinite(), error, few.nodes, mesh)
