"""Least-squares collocation: the polynomial coefficients that best meet the equations, case by case.

It is Gauss-Newton with damping, in float64. All cases share one Cholesky factor, of their mean normal
matrix, as the preconditioner of conjugate gradients. Where the equations are linear with fixed
coefficients, that factor is exact and solves every case at once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fields import Field, Fields, Points, contract
from opnet.model.branches import Identity
from opnet.model.operator import Operator
from opnet.model.polynomials import Mesh, Piecewise
from opnet.model.trunks import Series, tables
from opnet.problem.equations import Equation
from opnet.problem.expression import Reading, Symbol, call, evaluate
from opnet.problem.inputs import Sample
from opnet.problem.sites import Site
from opnet.solvers.algebra import conjugate_gradients, inverse


class Space:
    """Polynomials for each output, with all coefficients of a case in one row."""

    def __init__(
        self,
        meshes: Sequence[Mesh],
        bases: Mapping[str, Sequence[Piecewise]],
        offsets: Mapping[str, float],
        scales: Mapping[str, float],
    ) -> None:
        self.meshes, self.bases, self.offsets, self.scales = meshes, bases, offsets, scales
        self.series = {name: Series(axes) for name, axes in bases.items()}
        self.sizes = [series.size for series in self.series.values()]
        self.size = sum(self.sizes)
        self.operator = Operator(Identity(), Identity(), self.series, offsets, scales)
        self.change = Operator(Identity(), Identity(), self.series, dict.fromkeys(bases, 0.0), scales)
        nodes = [mesh.nodes() for mesh in meshes]
        self.nodes = Site(
            {(None,) * len(nodes): Points(tuple(n[0] for n in nodes), True)}, [n[1] for n in nodes]
        )
        self.values = {name: Field(name, (0,) * len(meshes)) for name in bases}

    def fields(self, coefficients: Tensor) -> Fields:
        return self.operator(coefficients)

    def _weighted_tables(self, name: str) -> list[tuple[Tensor, Tensor]]:
        plain = tables(self.bases[name], self.nodes.free, self.values[name].orders)
        return [(table, table.T * weights) for table, weights in zip(plain, self.nodes.weights, strict=True)]

    @cached_property
    def mass(self) -> Tensor:
        """The mean square of each basis function."""
        squares = (
            [(weighted * table.T).sum(1) for table, weighted in self._weighted_tables(n)] for n in self.bases
        )
        return torch.cat([reduce(torch.kron, by_axis) for by_axis in squares])

    def project(self, fields: Fields) -> Tensor:
        """The coefficients nearest to some outputs."""
        found, parts = fields(self.nodes.free, list(self.values.values())), []
        for name, value in self.values.items():
            scaled = (found[value] - self.offsets[name]) / self.scales[name]
            fits = [
                torch.linalg.solve(weighted @ table, weighted)
                for table, weighted in self._weighted_tables(name)
            ]
            parts.append(contract(scaled.expand(-1, *self.nodes.free.shape), fits, grid=True).flatten(1))
        return torch.cat(parts, dim=1)


@dataclass(frozen=True, eq=False)
class Rows:
    """An equation at its site. Its residual counts `gain` times; `known` has values for its symbols."""

    equation: Equation
    site: Site
    gain: float
    known: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def root(self) -> Tensor:
        return self.gain * self.site.root


def observed_rows(observed: Observations, gains: Mapping[str, float]) -> list[Rows]:
    """Observations as equations: each output equals its recorded value, wherever there is one."""
    points = observed.points
    free, coordinates = (None,) * len(points.coords), [""] * len(points.coords)
    shapes = [(size,) for size in points.shape] if points.grid else [(1, points.count)]
    site = Site({free: points}, [torch.full(shape, 1 / shape[-1], dtype=torch.float64) for shape in shapes])
    rows = []
    for name, values in observed.values.items():
        output = Reading(Field(name, (0,) * len(free)), free)
        residual = call("*", Symbol("(seen)"), call("-", output, Symbol("(recorded)")))
        seen = values.isfinite().double()
        known = {"(seen)": seen if seen.min() == 0 else 1.0, "(recorded)": values.nan_to_num()}
        rows.append(
            Rows(Equation("data", "data", residual, {}, coordinates, [name]), site, gains[name], known)
        )
    return rows


class Linearised:
    """The rows' residuals at some coefficients, and how they respond to a change."""

    def __init__(self, space: Space, rows: Sequence[Rows], sample: Sample, coefficients: Tensor) -> None:
        self.space, self.rows = space, rows
        fields = space.fields(coefficients)
        self.values = [row.equation.values(row.site.points, fields, sample, row.known) for row in rows]
        self.residuals = [
            evaluate(r.equation.residual, v) * r.root for r, v in zip(rows, self.values, strict=True)
        ]
        #: (cases, rows): the weighted mean square of each residual.
        self.misfits = torch.stack(
            [residual.square().flatten(1).sum(1) for residual in self.residuals], dim=1
        )
        self.cost = self.misfits.sum(1).nan_to_num(math.inf, math.inf)

    @cached_property
    def slopes(self) -> list[dict[Reading, Tensor]]:
        """Each residual's slopes, without the points' weights, so that constant ones stay small."""
        one = self.cost.new_ones((1,) * self.residuals[0].dim())
        return [
            {
                reading: (one.view((1,) * row.root.dim()) * evaluate(slope, values)).nan_to_num(0, 0, 0)
                for reading, slope in row.equation.slopes.items()
            }
            for row, values in zip(self.rows, self.values, strict=True)
        ]

    def respond(self, change: Tensor) -> list[Tensor]:
        fields, responses = self.space.change(change), []
        for row, slopes in zip(self.rows, self.slopes, strict=True):
            terms = (
                slope * fields(row.site.points[r.pins], [r.field])[r.field] for r, slope in slopes.items()
            )
            responses.append(reduce(torch.add, terms) * row.root)
        return responses

    def pull_back(self, change: Tensor, residuals: Sequence[Tensor] | None = None) -> Tensor:
        """J'r for the given residuals, or else J'J times the change."""
        with torch.enable_grad():
            change = change.detach().requires_grad_()
            responses = self.respond(change)
            pulled = (
                [r.detach().nan_to_num(0, 0, 0) for r in residuals]
                if residuals
                else [r.detach() for r in responses]
            )
            return torch.autograd.grad(responses, change, pulled)[0]

    def normal_matrix(self) -> Tensor:
        """J'J, averaged over the cases."""
        space = self.space
        names = list(space.bases)
        products: dict[tuple[str, str], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for row, slopes in zip(self.rows, self.slopes, strict=True):
            ordered = sorted(slopes, key=lambda reading: names.index(reading.field.name))
            for pair in combinations_with_replacement(ordered, 2):
                a, b = (reading.field.name for reading in pair)
                # Half of each diagonal term, since the transpose is added below.
                gain = row.gain**2 * space.scales[a] * space.scales[b] / (2 if pair[0] == pair[1] else 1)
                sides = [
                    tables(space.bases[r.field.name], row.site.points[r.pins], r.field.orders) for r in pair
                ]
                factors = _grid_factors if row.site.free.grid else _scattered_factors
                products[a, b].append(factors(gain * slopes[pair[0]] * slopes[pair[1]], row.site, *sides))
        matrix = self.cost.new_zeros(space.size, space.size)
        blocks = dict(zip(names, matrix.split(space.sizes), strict=True))
        for (a, b), parts in products.items():
            block = blocks[a].split(space.sizes, dim=1)[names.index(b)]
            _assemble(block, parts, space.series[a].shape, space.series[b].shape)
        return matrix + matrix.T


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    return (first[:, :, None] * second[:, None, :]).flatten(1)


def _grid_factors(
    weight: Tensor, site: Site, first: list[Tensor], second: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """One term of J'J as `left.T @ right`, summed one axis at a time, which is far cheaper than forming J."""
    weight = weight.mean(0, keepdim=True)
    if len(first) == 1:
        # With no other axis, the weight can join this one's shares, and nothing needs a row for each point.
        site, weight = Site(site.points, [site.weights[0] * weight[0]]), weight.new_ones(1, 1)
    pairs = []
    for a, b, shares, varies in zip(first, second, site.weights, weight.shape[1:], strict=True):
        a, b = a * shares[:, None], b.expand(len(shares), -1)
        pairs.append(_pairs(a, b) if varies > 1 else (a.T @ b).view(1, -1))
    left = contract(weight, [table.T for table in pairs[:-1]], grid=True)
    return left.reshape(len(pairs[-1]), -1), pairs[-1]


def _scattered_factors(
    weight: Tensor, site: Site, first: list[Tensor], second: list[Tensor]
) -> tuple[Tensor, Tensor]:
    weight = weight * site.weight
    weight = (
        weight.mean(0, keepdim=True)
        if site.free.shared
        else weight.expand_as(site.free.coords[0]) / len(first[0])
    )
    pairs = [_pairs(a.flatten(0, 1), b.flatten(0, 1)) for a, b in zip(first, second, strict=True)]
    return reduce(_pairs, pairs[:-1], weight.reshape(-1, 1)), pairs[-1]


def _assemble(block: Tensor, parts: list[tuple[Tensor, Tensor]], rows: list[int], columns: list[int]) -> None:
    lefts, rights = zip(*parts, strict=True)
    interleaved = (torch.cat(lefts).T @ torch.cat(rights)).view(
        [n for pair in zip(rows, columns, strict=True) for n in pair]
    )
    count = 2 * len(rows)
    block.copy_(interleaved.permute(*range(0, count, 2), *range(1, count, 2)).reshape(block.shape))


@dataclass(frozen=True)
class Solution:
    """`settled` says which cases' iterations came to rest."""

    coefficients: Tensor
    state: Linearised
    settled: Tensor
    iterations: int

    @property
    def misfits(self) -> Tensor:
        return self.state.misfits


def solve(
    space: Space,
    rows: Sequence[Rows],
    sample: Sample,
    start: Tensor,
    damping: float,
    tolerance: float,
    limit: int = 400,
) -> Solution:
    """Iterate from `start` until no step moves an output by `tolerance` of its scale.

    `damping` is zero for linear equations. `limit` bounds the inner iterations, all counted together.
    """
    coefficients, state = start, Linearised(space, rows, sample, start)
    dampings = start.new_full((len(start), 1), damping)
    settled = torch.zeros(len(start), dtype=torch.bool)
    spent, since_factor, precondition = 0, 0, None
    while spent < limit and not settled.all():
        # A fresh factor is worth its cost once the old one has caused as much work as it.
        if precondition is None or (damping and since_factor > 8 + space.size / (10 + len(start))):
            matrix = state.normal_matrix()
            matrix.diagonal().add_(dampings.median() * space.mass)
            precondition, since_factor = inverse(matrix), 0
        gradient = state.pull_back(coefficients, state.residuals) * ~settled[:, None]
        step, count = conjugate_gradients(
            lambda change, s=state, d=dampings: s.pull_back(change) + d * space.mass * change,  # type: ignore[misc]
            precondition,
            -gradient,
        )
        spent, since_factor = spent + count + 1, since_factor + count
        trial = Linearised(space, rows, sample, coefficients + step)
        expected, gained = -(gradient * step).sum(1), state.cost - trial.cost
        moved = (step.square() @ space.mass).sqrt()
        # Heavy damping also makes steps small, so only a lightly damped one shows that the answer is near.
        undamped = dampings[:, 0] * moved**2 <= 0.5 * expected
        settled |= undamped & ((moved < tolerance) | (expected < 1e-7 * state.cost)) & state.cost.isfinite()
        better = (gained >= 0) | (damping == 0)
        coefficients = torch.where(better[:, None], coefficients + step, coefficients)
        state = trial if better.all() else Linearised(space, rows, sample, coefficients)
        raised = (8 * dampings).maximum((0.3 * expected / moved**2).nan_to_num(0)[:, None] * (damping > 0))
        eased = torch.where((gained > 0.5 * expected)[:, None], dampings / 8, dampings)
        dampings = torch.where((better | settled)[:, None], eased, raised)
    return Solution(coefficients, state, settled, spent)


def weakest_response(state: Linearised) -> tuple[float, Tensor]:
    """The least cost of a change of unit size, and that change. Near zero, the equations leave it free."""
    mass, solved = state.space.mass, inverse(state.normal_matrix())
    change = torch.randn(1, len(mass), dtype=mass.dtype, generator=torch.Generator().manual_seed(0))
    for _ in range(5):
        change = solved(change * mass)
        change = change / (change.square() @ mass).sqrt()
    return sum(float(response.square().sum()) for response in state.respond(change)), change
