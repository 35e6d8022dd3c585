"""J, the response of residuals to polynomial coefficients, kept as one small table for each axis.

J itself has a row for every point of a grid, and is never formed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from opnet.fields import Points, contract
from opnet.problem.quadrature import Quadrature

Factors = tuple[Tensor, Tensor]
"""A part of J'J as `left.T @ right`. `right` has the pairs of the last axis's functions, `left` the rest."""


@dataclass(frozen=True, eq=False)
class Term:
    """An output, or a derivative of it, in a residual: `slope` times a series of `tables` at `points`.

    The slope leaves out the points' weights, so that a constant one stays a single number.
    """

    output: str
    slope: Tensor
    tables: list[Tensor]
    points: Points

    def jvp(self, coefficients: Tensor) -> Tensor:
        return self.slope * contract(coefficients, self.tables, self.points.grid)

    def vjp(self, residuals: Tensor) -> Tensor:
        """The transpose of `jvp`."""
        values = (self.slope * residuals).sum_to_size(len(residuals), *self.points.shape)
        if self.points.grid:
            return contract(values, [table.T for table in self.tables], grid=True)
        others = reduce(_pairs, self.tables[1:], values[..., None])
        return (self.tables[0].mT @ others).view(len(values), *(table.shape[-1] for table in self.tables))


def normal_matrix(
    rules: Sequence[Quadrature], rows: Sequence[Sequence[Term]], shapes: Mapping[str, list[int]]
) -> Tensor:
    """J'J, averaged over the cases. `shapes` has each output's number of functions on each axis."""
    blocks: dict[tuple[str, str], list[Factors]] = defaultdict(list)
    for rule, terms in zip(rules, rows, strict=True):
        factors = _grid_factors if rule.free.grid else _scattered_factors
        for first, second in product(terms, repeat=2):
            slopes = first.slope * second.slope
            blocks[first.output, second.output].append(factors(slopes, rule, first.tables, second.tables))
    sizes, names = [math.prod(shape) for shape in shapes.values()], list(shapes)
    matrix = torch.zeros(sum(sizes), sum(sizes), dtype=torch.float64)
    for (a, b), parts in blocks.items():
        block = matrix.split(sizes)[names.index(a)].split(sizes, dim=1)[names.index(b)]
        _assemble(block.view(*shapes[a], *shapes[b]), parts)
    return matrix


def _pairs(first: Tensor, second: Tensor) -> Tensor:
    """At each point, the product of every function in one table with every function in the other."""
    return (first[..., :, None] * second[..., None, :]).flatten(-2)


def _grid_factors(slopes: Tensor, rule: Quadrature, first: list[Tensor], second: list[Tensor]) -> Factors:
    """The sum over a grid's points is taken one axis at a time."""
    slopes, weights = slopes.mean(0, keepdim=True), rule.weights
    if len(first) == 1:
        # With no other axis, the slopes can join this one's weights, and nothing needs a row for each point.
        weights, slopes = [weights[0] * slopes[0]], slopes.new_ones(1, 1)
    pairs = []
    for a, b, weight, length in zip(first, second, weights, slopes.shape[1:], strict=True):
        a, b = a * weight[:, None], b.expand(len(weight), -1)
        pairs.append(_pairs(a, b) if length > 1 else (a.T @ b).view(1, -1))
    left = contract(slopes, [table.T for table in pairs[:-1]], grid=True)
    return left.reshape(len(pairs[-1]), -1), pairs[-1]


def _scattered_factors(
    slopes: Tensor, rule: Quadrature, first: list[Tensor], second: list[Tensor]
) -> Factors:
    weight = slopes * rule.weight
    if rule.free.shared:
        weight = weight.mean(0, keepdim=True)
    else:
        weight = weight.expand_as(rule.free.coords[0]) / len(first[0])
    pairs = [_pairs(a, b).flatten(0, 1) for a, b in zip(first, second, strict=True)]
    return reduce(_pairs, pairs[:-1], weight.reshape(-1, 1)), pairs[-1]


def _assemble(block: Tensor, parts: list[Factors]) -> None:
    """Fill a block of shape (rows on each axis..., columns on each axis...) with the sum of the parts."""
    lefts, rights = zip(*parts, strict=True)
    axes = block.dim() // 2
    in_pairs = block.permute([dim for axis in range(axes) for dim in (axis, axes + axis)])
    in_pairs.copy_((torch.cat(lefts).T @ torch.cat(rights)).view(in_pairs.shape))
