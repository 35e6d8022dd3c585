"""Least-squares collocation: polynomials for the outputs, and the equations' residuals at fixed points."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fields import Field, Fields, Points, contract
from opnet.model.branches import Identity
from opnet.model.operator import Operator
from opnet.model.polynomials import Piecewise
from opnet.model.trunks import Series, tables
from opnet.numerics.chebyshev import Partition
from opnet.problem.equations import Equation
from opnet.problem.expression import Leaf, Node, Reading, Symbol, call, unpinned
from opnet.problem.inputs import Sample
from opnet.problem.quadrature import Quadrature, Residual
from opnet.solvers.collocation.jacobian import Term, normal_matrix


class Space:
    """Polynomials for each output, with all coefficients of a case in one row."""

    def __init__(
        self,
        meshes: Sequence[Partition],
        bases: Mapping[str, Sequence[Piecewise]],
        offsets: Mapping[str, float],
        scales: Mapping[str, float],
    ) -> None:
        self.meshes, self.bases, self.offsets, self.scales = meshes, bases, offsets, scales
        self.series = {name: Series(axes) for name, axes in bases.items()}
        self.sizes = [series.size for series in self.series.values()]
        self.size = sum(self.sizes)
        self.operator = Operator(Identity(), Identity(), self.series, offsets, scales)
        positions, weights, _ = zip(*(mesh.nodes() for mesh in meshes), strict=True)
        self.nodes = Quadrature({(None,) * len(meshes): Points(positions, grid=True)}, list(weights))
        self.values = {name: Field(name, (0,) * len(meshes)) for name in bases}

    def fields(self, coefficients: Tensor) -> Fields:
        return self.operator(coefficients)

    def outputs(self, coefficients: Tensor, points: Points) -> dict[str, Tensor]:
        found = self.fields(coefficients)(points, list(self.values.values()))
        return {name: found[value] for name, value in self.values.items()}

    def split(self, coefficients: Tensor) -> dict[str, Tensor]:
        """Each output's coefficients, (cases, terms on each axis...)."""
        parts = zip(self.series.items(), coefficients.split(self.sizes, dim=1), strict=True)
        return {name: series.expand(part) for (name, series), part in parts}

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

    def relative(self, change: Tensor, coefficients: Tensor) -> Tensor:
        """Each case's change in its worst output, over that one's scale, or over its size if larger."""
        moved, sizes = (
            torch.stack([part.sum(1) for part in (own.square() * self.mass).split(self.sizes, dim=1)])
            for own in (change, coefficients)
        )
        return (moved / sizes.clamp(min=1)).amax(0).sqrt()

    def project(self, fields: Fields) -> Tensor:
        """The coefficients nearest to some outputs."""
        found, parts = fields(self.nodes.free, list(self.values.values())), []
        for name, value in self.values.items():
            scaled = (found[value].double() - self.offsets[name]) / self.scales[name]
            fits = [
                torch.linalg.solve(weighted @ table, weighted)
                for table, weighted in self._weighted_tables(name)
            ]
            parts.append(contract(scaled.expand(-1, *self.nodes.free.shape), fits, grid=True).flatten(1))
        return torch.cat(parts, dim=1)


@dataclass(frozen=True, eq=False)
class Rows:
    """An equation at its quadrature rule. It counts `gain` times."""

    equation: Equation
    rule: Quadrature
    gain: float

    @cached_property
    def root(self) -> Tensor:
        return self.gain * self.rule.root


def observed_rows(observed: Observations, gains: Mapping[str, float]) -> list[Rows]:
    """Observations as equations: each output equals its recorded value, wherever there is one."""
    points = observed.points
    axes, seen, recorded = len(points.coords), Symbol("(seen)"), Symbol("(recorded)")
    shapes = [(size,) for size in points.shape] if points.grid else [(1, points.count)]
    weights = [torch.full(shape, 1 / shape[-1], dtype=torch.float64) for shape in shapes]
    rows = []
    for name, values in observed.values.items():
        residual: Node = call("-", unpinned(Field(name, (0,) * axes)), recorded)
        marks: dict[Leaf, Tensor] = {recorded: values.nan_to_num().double()}
        if not values.isfinite().all():
            residual, marks[seen] = call("*", seen, residual), values.isfinite().double()
        equation = Equation("data", "data", residual, {}, [""] * axes, [name])
        rows.append(Rows(equation, Quadrature({(None,) * axes: points}, weights, marks), gains[name]))
    return rows


class Linearised:
    """The rows' residuals at some coefficients, and J, their response to a change of those."""

    def __init__(self, space: Space, rows: Sequence[Rows], sample: Sample, coefficients: Tensor) -> None:
        self.space, self.rows = space, rows
        fields = space.fields(coefficients)
        self.evaluated = [Residual(row.equation, row.rule, fields, sample) for row in rows]
        self.residuals = [own.weighted() * row.gain for row, own in zip(rows, self.evaluated, strict=True)]
        #: (cases, rows): the weighted mean square of each residual.
        self.misfits = torch.stack(
            [residual.square().flatten(1).sum(1) for residual in self.residuals], dim=1
        )
        self.cost = self.misfits.sum(1).nan_to_num(math.inf, math.inf)

    @cached_property
    def terms(self) -> list[list[Term]]:
        """J, as a term for each reading of an output in each row."""
        return [
            [self._term(row, reading, slope) for reading, slope in own.slopes().items()]
            for row, own in zip(self.rows, self.evaluated, strict=True)
        ]

    def _term(self, row: Rows, reading: Reading, slope: Tensor | float) -> Term:
        (name, orders), points = reading.field, row.rule.points[reading.pins]
        factor = self.cost.new_full((1,) * row.root.dim(), row.gain * self.space.scales[name])
        functions = tables(self.space.bases[name], points, orders)
        return Term(name, (factor * slope).nan_to_num(0, 0, 0), functions, points)

    def jvp(self, change: Tensor) -> list[Tensor]:
        """J times a change: what it adds to each row's residuals."""
        parts = self.space.split(change)
        return [
            reduce(torch.add, (term.jvp(parts[term.output]) for term in terms)) * row.rule.root
            for row, terms in zip(self.rows, self.terms, strict=True)
        ]

    def vjp(self, residuals: Sequence[Tensor]) -> Tensor:
        """The transpose of J times some residuals."""
        total = self.cost.new_zeros(len(self.cost), self.space.size)
        parts = self.space.split(total)
        for row, terms, residual in zip(self.rows, self.terms, residuals, strict=True):
            weighted = (residual * row.rule.root).nan_to_num(0, 0, 0)
            for term in terms:
                parts[term.output] += term.vjp(weighted)
        return total

    def normal_product(self, change: Tensor) -> Tensor:
        """Each case's own J'J times a change."""
        return self.vjp(self.jvp(change))

    def normal_matrix(self) -> Tensor:
        """J'J, averaged over the cases."""
        shapes = {name: series.shape for name, series in self.space.series.items()}
        return normal_matrix([row.rule for row in self.rows], self.terms, shapes)
