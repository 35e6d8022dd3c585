"""The POD of solved cases, kept up to date as they come, on a grid that is refined to resolve them all."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opnet.fit.regression.snapshots import Basis
from opnet.model.operator import Trunk
from opnet.model.series import series_trunk
from opnet.numerics.chebyshev import Partition
from opnet.numerics.pca import leading_modes
from opnet.numerics.resolution import Resolution, case_sizes, resolve, unsplit, values_on
from opnet.problem.problem import Problem
from opnet.problem.structure import kinks
from opnet.solvers.solver import Solution


def cut_at_kinks(problem: Problem, spans: Mapping[str, Sequence[float]]) -> list[Partition]:
    """For each of these coordinates, the coarsest partition with a break wherever the equations switch."""
    residuals = [equation.residual for equation in problem.equations]
    return [unsplit(ends, kinks(residuals, name, *ends)) for name, ends in spans.items()]


class Snapshots:
    """Each output of each case, to about `tolerance` of that case's size. Only the modes are kept."""

    def __init__(
        self, outputs: Sequence[str], start: list[Partition], tolerance: float, most_nodes: int
    ) -> None:
        self.outputs, self.tolerance, self.most_nodes = list(outputs), tolerance, most_nodes
        self.resolution = Resolution(start, 0.0)
        self.tables = {name: Table(self.resolution.points.shape) for name in outputs}

    def add(self, solution: Solution) -> Tensor:
        """Take in the cases that were solved, and say which those are."""
        if not solution.converged.any():
            return solution.converged
        before = self.resolution
        found = resolve(
            solution.fields, self.outputs, before.partitions, solution.nodes, self.tolerance, self.most_nodes
        )
        self.resolution = Resolution(found.partitions, max(found.error, before.error))
        points = found.points
        values = values_on(solution.fields, self.outputs, points)
        solved = solution.converged & values.flatten(2).sum((0, 2)).isfinite()
        for table, own in zip(self.tables.values(), values, strict=True):
            if found.partitions != before.partitions:
                trunk = series_trunk(before.partitions, table.functions)
                table.regrid(trunk.basis(points, (0,) * len(points.coords)), points.shape)
            if solved.any():
                table.add(own[solved], max(self.tolerance, found.error))
        return solved

    def basis(self, error: float = 0.0, most: int | None = None) -> Basis:
        """With the fewest modes that leave out no more than `error` of any case, or the best `most`."""
        basis = Basis({}, {}, {}, [], [])
        for name, table in self.tables.items():
            # The level to which the small cases shrink, so that their coefficients are small too.
            offset = float(table.means @ torch.softmax(-2 * table.sizes.log(), dim=0))
            scale = float(table.sizes.square().mean().sqrt())
            strengths = table.functions.flatten(1).square().mean(1).sqrt().clamp(min=1e-300)
            relative = table.weights * strengths
            left_out = relative.flip(1).square().cumsum(1).sqrt().amax(0)
            count = int((left_out > error).sum())
            modes = (table.functions.flatten(1) / strengths[:, None]).view_as(table.functions)[:count]
            # The first mode is the constant.
            modes = torch.cat([torch.ones_like(table.functions[:1]), modes])
            columns = [table.means[:, None] - offset, relative[:, :count] * table.sizes[:, None]]
            coefficients = torch.cat(columns, dim=1) / scale
            if most and most < len(modes):
                # So few modes have none to spare for the constant, which is mixed into them.
                mixing = leading_modes(coefficients / table.sizes[:, None], 0.0, 1.0, 0.0, most).vectors
                modes, coefficients = torch.tensordot(mixing.T, modes, 1), coefficients @ mixing
            basis.trunks[name] = self._trunk(modes)
            basis.offsets[name], basis.scales[name] = offset, scale
            basis.coefficients.append(coefficients)
            basis.sizes.append(table.sizes / scale)
        return basis

    def _trunk(self, modes: Tensor) -> Trunk:
        return series_trunk(self.resolution.partitions, modes)


class Table:
    """One output's cases, as `means + sizes * (weights @ functions)`: an incremental SVD (Brand, 2002)."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.means = self.spreads = self.sizes = torch.zeros(0, dtype=torch.float64)
        self.weights, self.functions = self.means.new_zeros(0, 1), self.means.new_zeros(1, *shape)

    def regrid(self, functions: Tensor, shape: Sequence[int]) -> None:
        """Take the same `functions`, (nodes, modes), on another grid, where they must again have no mean."""
        levels = functions.mean(0)
        self.means = self.means + self.sizes * (self.weights @ levels)
        self.functions = (functions - levels).T.reshape(-1, *shape)

    def add(self, values: Tensor, tolerance: float) -> None:
        rows, known = values.flatten(1), len(self.functions)
        spreads, means = torch.std_mean(rows, 1, correction=0)
        self.spreads, self.means = torch.cat([self.spreads, spreads]), torch.cat([self.means, means])
        sizes = case_sizes(self.spreads, self.means)[-len(rows) :]
        self.sizes = torch.cat([self.sizes, sizes])
        rows = torch.cat([self.functions.flatten(1), (rows - means[:, None]) / sizes[:, None]])
        # The strongest mode may hold all the cases, and the weakest only one.
        vectors, coefficients = leading_modes(rows, 0.0, 1.0, tolerance / math.sqrt(len(self.sizes)))
        strengths = coefficients.norm(dim=0).clamp(min=1e-300)
        mixing = coefficients / strengths
        self.weights = torch.cat([self.weights @ mixing[:known], mixing[known:]])
        self.functions = (vectors * strengths).T.reshape(-1, *values.shape[1:])
