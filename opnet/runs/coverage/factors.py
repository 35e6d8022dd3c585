"""The points of stored cases as a product of factors: a grid's axes, or a mesh and its times."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.data.split import observed
from opnet.fields import Points

#: So many readings show the shape of a region. Cases with fewer of their own are pooled.
FEWEST_POOLED = 256


class Factor(NamedTuple):
    """Distinct `nodes`, (count, len(axes)), in the coordinates numbered by `axes`. On one axis they rise."""

    axes: list[int]
    nodes: Tensor
    #: The cells of a mesh file, by these nodes' numbers.
    simplices: Tensor | None = None


def factorise(cases: Observations) -> tuple[list[Factor], Tensor]:
    """The shared points that have any value. Also, with an axis for each factor, their flat indices."""
    points, seen = cases.points, observed(cases)[1].flatten()
    if points.grid and seen.all():
        axes, orders = zip(*(axis.double().sort() for axis in points.coords), strict=True)
        if all((axis.diff() > 0).all() for axis in axes):
            index = torch.arange(points.count).view(points.shape)[torch.meshgrid(*orders, indexing="ij")]
            return [Factor([number], axis[:, None]) for number, axis in enumerate(axes)], index
    places = torch.cat(points.scattered().coords).T[seen].double()
    ranks = [column.unique(return_inverse=True)[1] for column in places.T]
    distinct, every = int(_numbered(ranks).max()) + 1, range(len(ranks))
    free = [
        axis
        for axis in every
        if (ranks[axis].max() + 1) * (_numbered([0 * ranks[0], *ranks[:axis], *ranks[axis + 1 :]]).max() + 1)
        == distinct
    ]
    groups = [[axis] for axis in free] + [[axis for axis in every if axis not in free]]
    factors, numbers = [], []
    for own in filter(None, groups):
        numbers.append(_numbered([ranks[axis] for axis in own]))
        nodes = places.new_empty(int(numbers[-1].max()) + 1, len(own))
        nodes[numbers[-1]] = places[:, own]
        factors.append(Factor(own, nodes, _simplices(points, own, nodes)))
    index = torch.empty([len(factor.nodes) for factor in factors], dtype=torch.long)
    index[tuple(numbers)] = seen.nonzero()[:, 0]
    return factors, index


def _simplices(points: Points, axes: list[int], nodes: Tensor) -> Tensor | None:
    if not points.cells or points.cells["axes"] != axes:
        return None
    distinct, numbers = points.cells["positions"].unique(dim=0, return_inverse=True)
    return numbers[points.cells["simplices"]] if torch.equal(distinct, nodes) else None


def _numbered(ranks: list[Tensor]) -> Tensor:
    """Number the distinct combinations of some ranks, from 0."""
    numbers = ranks[0]
    for rank in ranks[1:]:
        numbers = (numbers * (rank.max() + 1) + rank).unique(return_inverse=True)[1]
    return numbers


def pooled(cases: Observations, first: int) -> Factor:
    """The distinct points of one case that has its own, and of the next ones too if it has few."""
    some = cases.take((first + torch.arange(math.ceil(FEWEST_POOLED / cases.points.count))) % len(cases))
    places = torch.stack(some.points.coords, dim=-1)[observed(some)[1]]
    return Factor(list(range(places.shape[1])), places.double().unique(dim=0))


def product(factors: list[Factor]) -> tuple[Points, list[int]]:
    """Every combination of the factors' nodes, with the last factor fastest, and the number in each."""
    shape = [len(factor.nodes) for factor in factors]
    if [factor.axes for factor in factors] == [[axis] for axis in range(len(factors))]:
        return Points(tuple(factor.nodes[:, 0] for factor in factors), grid=True), shape
    numbers = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    coords = {
        axis: factor.nodes[own.flatten(), column][None]
        for factor, own in zip(factors, numbers, strict=True)
        for column, axis in enumerate(factor.axes)
    }
    return Points(tuple(coords[axis] for axis in sorted(coords)), grid=False), shape
