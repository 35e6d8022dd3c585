"""Piecewise polynomials on a mesh of each case's own, with the elements of all cases in one list.

On an element, an output of order m is given by its derivatives below m at the left end, and a Legendre
series for its m-th derivative. This basis stays well conditioned on any mesh (Bader and Ascher, 1987).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import accumulate

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Legendre, Polynomial
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from opnet.numerics.chebyshev import chebyshev_table, gauss

#: Gauss points on an element. With an even number, no real growth rate makes an element singular.
POINTS = 10
GAUSS, WEIGHTS = torch.from_numpy(gauss(POINTS)[0] + 1) / 2, torch.from_numpy(gauss(POINTS)[1]) / 2


@dataclass(frozen=True, eq=False)
class Mesh:
    """Elements of [0, 1], sorted by case and then by position. Some of the `count` cases may have none."""

    count: int
    case: Tensor
    low: Tensor
    high: Tensor
    _stretches: dict[tuple[int, int], Tensor] = field(default_factory=dict, init=False)

    @classmethod
    def between(cls, breaks: Tensor, thinnest: float) -> Mesh:
        """`breaks` is (cases, any number), with both ends among them."""
        breaks = breaks.sort().values[:, 1:]
        kept = (breaks.diff(prepend=torch.zeros_like(breaks[:, :1])) > thinnest) & (breaks < 1 - thinnest)
        kept[:, -1] = True
        case, high = kept.nonzero()[:, 0], breaks[kept]
        return cls(len(breaks), case, high.roll(1) % 1, high)

    def __len__(self) -> int:
        return len(self.case)

    @cached_property
    def width(self) -> Tensor:
        return self.high - self.low

    @cached_property
    def sizes(self) -> Tensor:
        return self.case.bincount(minlength=self.count)

    @cached_property
    def is_shared(self) -> bool:
        """Whether all cases have the same elements."""
        return (
            bool((self.sizes == self.sizes[0]).all()) and not self.low.view(self.count, -1).diff(dim=0).any()
        )

    def stretch(self, order: int, derivative: int) -> Tensor:
        """(elements, functions): what takes a derivative of the basis on [0, 1] to each element."""
        if (order, derivative) not in self._stretches:
            powers = self.width[:, None] ** (torch.arange(order + 1) - derivative)
            self._stretches[order, derivative] = powers[:, torch.arange(order + POINTS).clamp(max=order)]
        return self._stretches[order, derivative]

    def at(self, local: Tensor) -> Tensor:
        return self.low[:, None] + self.width[:, None] * local

    def take(self, elements: Tensor) -> Mesh:
        return Mesh(self.count, self.case[elements], self.low[elements], self.high[elements])

    def largest(self, values: Tensor) -> Tensor:
        """Each case's maximum over its elements, or zero if it has none."""
        index = self.case.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
        result = values.new_zeros(self.count, *values.shape[1:])
        return result.scatter_reduce(0, index, values, "amax", include_self=False)

    def integral(self, values: Tensor) -> Tensor:
        """Each case's integral, from (elements, outputs) means."""
        return values.new_zeros(self.count, values.shape[1]).index_add(
            0, self.case, values * self.width[:, None]
        )

    def locate(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For (count, n) positions: each one's element, and its place in that. Absent cases get any."""
        starts = self.sizes.cumsum(0) - self.sizes
        lows = self.low.new_full((self.count, int(self.sizes.max())), math.inf)
        lows[self.case, torch.arange(len(self)) - starts[self.case]] = self.low
        within = torch.searchsorted(lows, positions.contiguous(), right=True) - 1
        element = (starts[:, None] + within.clamp(min=0)).clamp(max=len(self) - 1)
        return element, (positions - self.low[element]) / self.width[element]


@cache
def _series(order: int, derivative: int) -> Tensor:
    """(terms, functions): the Chebyshev coefficients of a derivative of the basis on [0, 1]."""
    functions = [
        *(Polynomial.basis(power) / math.factorial(power) for power in range(order)),
        *(Legendre.basis(degree, [0, 1]).integ(order, lbnd=0) for degree in range(POINTS)),
    ]
    table = np.zeros((len(functions), len(functions)))
    for column, function in enumerate(functions):
        coefficients = function.deriv(derivative).convert(domain=[0, 1], kind=Chebyshev).coef
        table[: len(coefficients), column] = coefficients
    return torch.from_numpy(table)


@cache
def _table(order: int, derivative: int, places: tuple[float, ...]) -> Tensor:
    x = 2 * torch.tensor(places, dtype=torch.float64) - 1
    return chebyshev_table(x, order + POINTS) @ _series(order, derivative)


def table(order: int, derivative: int, local: Tensor) -> Tensor:
    """(places, functions): a derivative of the basis on [0, 1]."""
    return _table(order, derivative, tuple(local.tolist()))


@cache
def _interpolation(order: int) -> Tensor:
    """Takes values at the Gauss points to the coefficients, on [0, 1], of the polynomial through them."""
    series = torch.linalg.inv(chebyshev_table(2 * GAUSS - 1, POINTS))
    return torch.linalg.solve(_series(order, 0), pad(series, (0, 0, 0, order))).T


@cache
def columns(orders: tuple[int, ...]) -> list[Tensor]:
    """Where each output's coefficients are. The values at the left end come first, for all outputs."""
    starts = [0, *accumulate(orders)]
    return [
        torch.cat([starts[output] + torch.arange(order), starts[-1] + output * POINTS + torch.arange(POINTS)])
        for output, order in enumerate(orders)
    ]


def reading_rows(
    mesh: Mesh, orders: tuple[int, ...], output: int, derivative: int, element: Tensor, local: Tensor
) -> Tensor:
    """What takes the coefficients of each of these elements to a derivative at a place in it."""
    order = orders[output]
    functions = chebyshev_table(2 * local - 1, order + POINTS) @ _series(order, derivative)
    rows = local.new_zeros(len(element), sum(orders) + POINTS * len(orders))
    rows[:, columns(orders)[output]] = functions * mesh.stretch(order, derivative)[element]
    return rows


@dataclass(frozen=True, eq=False)
class Spline:
    """Outputs of these `orders`, as (elements, coefficients). Derivatives are along [0, 1]."""

    mesh: Mesh
    orders: tuple[int, ...]
    coefficients: Tensor

    @classmethod
    def fit(cls, mesh: Mesh, orders: tuple[int, ...], values: Callable[[int, int, Tensor], Tensor]) -> Spline:
        """`values(output, derivative, places)` gives (elements, places)."""
        to_legendre, left = torch.linalg.inv(table(0, 0, GAUSS)).T, GAUSS.new_zeros(1)
        starts = [values(output, d, left) for output, order in enumerate(orders) for d in range(order)]
        series = [values(output, order, GAUSS) @ to_legendre for output, order in enumerate(orders)]
        return cls(mesh, orders, torch.cat([*starts, *series], dim=1))

    @classmethod
    def through(cls, mesh: Mesh, orders: tuple[int, ...], values: Sequence[Tensor]) -> Spline:
        """From each output's values, (elements, Gauss points). They need not join up."""
        coefficients = values[0].new_zeros(len(mesh), sum(orders) + POINTS * len(orders))
        for order, own, where in zip(orders, values, columns(orders), strict=True):
            coefficients[:, where] = own @ _interpolation(order) / mesh.stretch(order, 0)
        return cls(mesh, orders, coefficients)

    @staticmethod
    def join(parts: Sequence[Spline]) -> Spline:
        """The cases of all of them; no two may have one in common."""
        case, low, high = (
            torch.cat([getattr(p.mesh, key) for p in parts]) for key in ("case", "low", "high")
        )
        order = case.argsort(stable=True)
        mesh = Mesh(parts[0].mesh.count, case, low, high).take(order)
        return Spline(mesh, parts[0].orders, torch.cat([part.coefficients for part in parts])[order])

    def __add__(self, other: Spline) -> Spline:
        return replace(self, coefficients=self.coefficients + other.coefficients)

    def __sub__(self, other: Spline) -> Spline:
        return replace(self, coefficients=self.coefficients - other.coefficients)

    def times(self, factors: Tensor) -> Spline:
        """Each case multiplied by a number."""
        return replace(self, coefficients=self.coefficients * factors[self.mesh.case, None])

    def only(self, cases: Tensor) -> Spline:
        kept = cases[self.mesh.case]
        return self if kept.all() else Spline(self.mesh.take(kept), self.orders, self.coefficients[kept])

    @property
    def present(self) -> Tensor:
        return self.mesh.sizes > 0

    def _stretched(self, output: int, derivative: int) -> Tensor:
        own = self.coefficients.index_select(1, columns(self.orders)[output])
        return own * self.mesh.stretch(self.orders[output], derivative)

    def inside(self, output: int, derivative: int, local: Tensor) -> Tensor:
        """(elements, places), at places that all elements share."""
        return self._stretched(output, derivative) @ table(self.orders[output], derivative, local).T

    def series(self, output: int, derivative: int) -> Tensor:
        """(terms, elements): the Chebyshev coefficients."""
        return _series(self.orders[output], derivative) @ self._stretched(output, derivative).T

    def at(self, output: int, derivative: int, x: Tensor) -> Tensor:
        """(cases, positions), or NaN for an absent case."""
        mesh, series = self.mesh, self.series(output, derivative)
        if not len(mesh):
            return x.new_full((mesh.count, x.shape[-1]), math.nan)
        if mesh.is_shared and x.dim() == 1:
            # One sparse table then serves all cases.
            size, terms = len(mesh) // mesh.count, len(series)
            element, local = replace(mesh.take(torch.arange(size)), count=1).locate(x[None])
            rows = series.view(terms, mesh.count, size).permute(2, 0, 1).reshape(-1, mesh.count)
            chosen, weights = (
                terms * element.T + torch.arange(terms),
                chebyshev_table(2 * local[0] - 1, terms),
            )
            return embedding_bag(chosen, rows, per_sample_weights=weights, mode="sum").T
        # Clenshaw's recurrence.
        element, local = mesh.locate(x.expand(mesh.count, -1))
        unit = 2 * local - 1
        later = latest = torch.zeros_like(unit)
        for coefficient in series[1:].flip(0):
            later, latest = coefficient[element] + 2 * unit * later - latest, later
        return (series[0, element] + unit * later - latest).where(self.present[:, None], math.nan)

    @cached_property
    def values(self) -> Tensor:
        """(elements, outputs, Gauss points)"""
        return torch.stack([self.inside(output, 0, GAUSS) for output in range(len(self.orders))], dim=1)

    def split(self, marked: Tensor) -> Spline:
        """The same polynomials, with the marked elements cut in half."""
        if not marked.any():
            return self
        parent = torch.arange(len(self.mesh)).repeat_interleave(1 + marked.long())
        second = parent.diff(prepend=parent.new_full((1,), -1)) == 0
        first, whole = marked[parent] & ~second, self.mesh.take(parent)
        middle = (whole.low + whole.high) / 2
        mesh = replace(whole, low=middle.where(second, whole.low), high=middle.where(first, whole.high))

        def values(output: int, derivative: int, local: Tensor) -> Tensor:
            halves = [self.inside(output, derivative, (start + local) / 2) for start in (0, 1)]
            return torch.stack(halves)[second.long(), parent]

        halved = Spline.fit(mesh, self.orders, values).coefficients
        return Spline(mesh, self.orders, halved.where(marked[parent, None], self.coefficients[parent]))
