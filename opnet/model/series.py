"""A POD trunk's modes as piecewise Chebyshev series, which have derivatives of every order anywhere."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from opnet.fields import Orders, Points
from opnet.model.nodes import Nodes, Stencil, interval_of
from opnet.model.part import Part
from opnet.model.pod import PodTrunk
from opnet.numerics.chebyshev import Partition, chebyshev_table, differentiation_matrix, to_series

#: Points are summed a few at a time, so that no product holds more values than this.
BLOCK = 2**21
#: Past an end a series is constant. The slack keeps its gradient at an end that was rounded outwards.
REACH = 1 + 2**-20


class SeriesAxis(Part):
    """An interval cut at `breaks`, with `terms` Chebyshev polynomials on each piece."""

    edges: Tensor
    firsts: Tensor
    counts: Tensor
    derivative: Tensor

    def __init__(self, breaks: list[float], terms: list[int]) -> None:
        super().__init__()
        self.terms, self.starts = terms, [0, *accumulate(terms)]
        self.keep("edges", torch.tensor(breaks, dtype=torch.float64))
        self.keep("firsts", torch.tensor(self.starts[:-1]))
        self.keep("counts", torch.tensor(terms))
        self.keep("derivative", differentiation_matrix(max(terms)).clone())

    def forward(self, x: Tensor, order: int) -> tuple[Tensor, Tensor]:
        """For (count,) positions: their pieces, and the derivatives of the polynomials, (count, terms)."""
        piece = interval_of(self.edges[:-1], x)
        low = self.edges[piece]
        half = (self.edges[piece + 1] - low) / 2
        table = chebyshev_table(((x - low) / half - 1).clamp(-REACH, REACH), max(self.terms))
        for _ in range(order):
            table = table @ self.derivative / half[:, None]
        return piece, table

    def stencil(self, x: Tensor, order: int) -> Stencil:
        piece, table = self(x, order)
        degrees = torch.arange(max(self.terms), device=x.device)
        used = degrees < self.counts[piece][:, None]
        return Stencil(self.firsts[piece][:, None] + degrees * used, table * used)


class SeriesGrid(Nodes):
    """Reads a table's rows as the coefficients of a tensor-product series, with the last axis fastest."""

    def __init__(self, axes: Sequence[SeriesAxis]) -> None:
        super().__init__()
        self.axes, self.parts = list(axes), torch.nn.ModuleList(axes)
        self.shape = [axis.starts[-1] for axis in axes]

    def interpolate(self, table: Tensor, points: Points, orders: Orders) -> Tensor:
        series = table.reshape(*self.shape, -1)
        if torch.compiler.is_exporting():
            return self._without_branches(series, [x[0] for x in points.scattered().coords], orders)
        if not points.grid:
            return _sum_by_cell(series, self.axes, [x[0] for x in points.coords], orders)
        # The axes that shrink the table most go first.
        for index in sorted(range(len(orders)), key=lambda axis: points.shape[axis] / self.shape[axis]):
            own, moved = slice(index, index + 1), series.movedim(index, 0)
            summed = _sum_by_cell(moved.flatten(1), self.axes[own], points.coords[own], orders[own])
            series = summed.unflatten(1, moved.shape[1:]).movedim(0, index)
        return series.reshape(-1, table.shape[1])

    def of_cases(self, values: Tensor, coords: Sequence[Tensor], orders: Orders) -> Tensor:
        cases = torch.arange(len(values), device=values.device).repeat_interleave(coords[0].shape[1])
        series, flat = values.T.unflatten(0, self.shape), [x.flatten() for x in coords]
        return _sum_by_cell(series, self.axes, flat, orders, cases).view_as(coords[0])

    def _without_branches(self, series: Tensor, coords: Sequence[Tensor], orders: Orders) -> Tensor:
        """The same sum by steps that do not depend on the points' values, as an exported graph needs."""
        first, *others = sorted(range(len(orders)), key=lambda axis: -self.shape[axis])
        values = series.permute(first, *others, -1).flatten(1)
        values = self.axes[first].stencil(coords[first], orders[first]).of_rows(values)
        for index in others:
            rows, weights = self.axes[index].stencil(coords[index], orders[index])
            values = values.unflatten(1, (self.shape[index], -1))
            values = values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))
            values = (values * weights[..., None]).sum(1)
        return values


def series_trunk(partitions: Sequence[Partition], functions: Tensor) -> PodTrunk:
    """The trunk whose basis is `functions`, (size, *grid), given at the partitions' `points`."""
    nodes = SeriesGrid([SeriesAxis(partition.breaks, partition.terms) for partition in partitions])
    return PodTrunk(nodes, to_series(functions, partitions).reshape(len(functions), -1).T.contiguous())


def _sum_by_cell(
    series: Tensor,
    axes: Sequence[SeriesAxis],
    coords: Sequence[Tensor],
    orders: Orders,
    columns: Tensor | None = None,
) -> Tensor:
    """(*terms, columns) at listed points, as (points, columns), or each point in its one of `columns`.

    The points of one cell share their coefficients, so each cell is a product of dense matrices.
    """
    pieces, tables = zip(*(axis(x, n) for axis, x, n in zip(axes, coords, orders, strict=True)), strict=True)
    cells = pieces[0]
    for axis, piece in zip(axes[1:], pieces[1:], strict=True):
        cells = cells * len(axis.terms) + piece
    cells, order = cells.sort()
    found = series.new_empty(len(order), series.shape[-1] if columns is None else 1)
    for members in order.split(cells.unique_consecutive(return_counts=True)[1].tolist()):
        own = [int(piece[members[0]]) for piece in pieces]
        block = series[tuple(slice(*axis.starts[n : n + 2]) for axis, n in zip(axes, own, strict=True))]
        terms, block = block.shape[:-1], block.flatten(1)
        width = block.shape[1] if columns is None else math.prod(terms)
        for some in members.split(max(1, BLOCK // width)):
            first, *others = (table[some, :count] for table, count in zip(tables, terms, strict=True))
            if columns is None:
                values = first @ block
            else:
                chosen = block.reshape(-1, series.shape[-1]).T[columns[some]]
                values = (first[:, None] @ chosen.reshape(len(some), terms[0], -1))[:, 0]
            for table in others:
                values = (table[:, None] @ values.unflatten(1, (table.shape[1], -1)))[:, 0]
            found[some] = values
    return found
