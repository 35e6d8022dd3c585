"""How far a solution that is known only by its values misses the equations.

Polynomials are fitted to the values on a few wide panels, and differentiated (Savitzky and Golay, 1964). What
a fit leaves over, from noise, kinks or fine detail, bounds the error of its derivatives, and only a miss
beyond that bound counts. The panels are never narrow: within one cell of a mesh, a right solution that is
interpolated linearly has no curvature.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from opnet.fields import Field, Points, contract
from opnet.problem.equations import Equation
from opnet.problem.expression import Pins, Reading, evaluate
from opnet.problem.inputs import Sample
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.quadrature import grid_rules

#: By the number of coordinates: the panels an axis, their points, and the numbers of terms that are fitted.
#: Few terms see through noise, and many follow waves. At least a quarter of the points are spare.
LAYOUTS = {1: (3, 192, (6, 10, 18, 48, 144)), 2: (3, 32, (7, 13, 24)), 3: (2, 20, (8, 15)), 4: (1, 14, (10,))}
#: A fit absorbs part of a kink, so the bound from its leftover is widened by this, times the order.
MARGIN = 2
#: Inside the domain, terms count as at least this share of their typical size: noise does not decay.
SMALLEST_SHARE = 0.1
#: An output that varies by less than this share of its size is constant.
CONSTANT = 1e-6
#: A fit's own rounding error, which its leftover does not show.
ROUNDING = 1e-12
#: A coarse fit gives the slope on a boundary only if it leaves this little: it would smooth a layer away.
EXACT = 1e-9
#: With less doubt than this on every panel, no other fit can add anything.
SURE = 2e-3
#: An error without bound. Unlike infinity, it can be given a weight of zero.
UNKNOWN = 1e50


class Miss(NamedTuple):
    """As shares of an equation's largest term: how far it surely misses, and what could pass unseen."""

    least: float
    doubt: float


class _Rows(NamedTuple):
    """Along one axis: from values to a fit's derivative, to a panel's mean, and the gain on any noise."""

    derivative: Tensor
    mean: Tensor
    gain: Tensor


class _Axis:
    """Gauss points on equal panels, followed by the positions at which conditions hold."""

    def __init__(self, ends: Sequence[float], panels: int, count: int, pins: Iterable[float]) -> None:
        self.low, self.panels, self.width = ends[0], panels, (ends[1] - ends[0]) / panels
        self.unit, weights = legendre.leggauss(count)
        self.weights, self.pins = weights / 2, sorted(pins)
        self.inner = torch.tensor(
            self.low + self.width * (np.arange(panels)[:, None] + (self.unit + 1) / 2)
        ).ravel()
        self.positions = torch.cat([self.inner, self.inner.new_tensor(self.pins)])
        self.fitted = cache(self._fitted)

    def rows(self, terms: int, order: int, pin: float | None) -> _Rows:
        if pin is not None and order == 0:
            row = (torch.arange(len(self.positions)) == len(self.inner) + self.pins.index(pin)).double()
            return _Rows(row[None], row[None], row.new_ones(1))
        return self.fitted(terms, order, pin)

    def _fitted(self, terms: int, order: int, pin: float | None) -> _Rows:
        if pin is None:
            panels, unit = np.eye(self.panels), self.unit
        else:
            panel = min(int((pin - self.low) / self.width), self.panels - 1)
            panels, unit = (
                np.eye(self.panels)[[panel]],
                np.array([2 * ((pin - self.low) / self.width - panel) - 1]),
            )
        orthonormal = np.diag(np.sqrt(2 * np.arange(terms) + 1))
        slopes = legendre.legder(orthonormal, order, scl=2 / self.width)
        at_points = legendre.legvander(unit, len(slopes) - 1) @ slopes
        fit = orthonormal @ legendre.legvander(self.unit, terms - 1).T * self.weights
        derivative, mean = (
            torch.tensor(np.pad(np.kron(panels, block), [(0, 0), (0, len(self.pins))]))
            for block in (at_points @ fit, np.tile(self.weights, (len(unit), 1)))
        )
        return _Rows(derivative, mean, torch.tensor(np.tile(np.linalg.norm(at_points, axis=1), len(panels))))

    def smoothing(self, terms: int) -> Tensor:
        return torch.cat([self.rows(terms, 0, pin).derivative for pin in [None, *self.pins]])

    def windows(self, span: tuple[float, float]) -> Tensor:
        """The weights of a mean on each panel. They fade towards its edges, where a fit is least sure."""
        bump = torch.tensor(self.weights * (1 - self.unit**2) ** 4)
        inside = (self.inner >= span[0]) & (self.inner <= span[1])
        windows = torch.block_diag(*[bump / bump.sum()] * self.panels) * inside
        windows = windows[windows.sum(1) >= windows.sum(1).max() / 2]
        return windows / windows.sum(1, keepdim=True)


class _Fit:
    """Every output as polynomials of so many terms an axis."""

    def __init__(self, axes: Sequence[_Axis], values: Mapping[str, Tensor], terms: int, finest: bool) -> None:
        self.axes, self.terms, self.finest = axes, terms, finest
        self.values = {name: own.nan_to_num(0, 0, 0) for name, own in values.items()}
        smoothing = [axis.smoothing(terms) for axis in axes]
        self.leftover = {}
        for name, own in self.values.items():
            squares = (own - contract(own, smoothing, grid=True)) ** 2 + (ROUNDING * own) ** 2
            # A value that is missing spoils only its own panel.
            self.leftover[name] = squares.where(values[name].isfinite(), UNKNOWN**2)
        self.at, self.typical = cache(self._at), cache(self._typical)

    def _rows(self, field: Field, pins: Pins) -> list[_Rows]:
        along = zip(self.axes, field.orders, pins, strict=True)
        return [axis.rows(self.terms, order, pin) for axis, order, pin in along]

    def _at(self, field: Field, pins: Pins) -> Tensor:
        return contract(self.values[field.name], [row.derivative for row in self._rows(field, pins)], True)

    def noise(self, reading: Reading) -> Tensor:
        """A bound on a reading's error, by the Cauchy-Schwarz inequality."""
        rows = self._rows(*reading)
        leftover = contract(self.leftover[reading.field.name], [row.mean for row in rows], grid=True).sqrt()
        if _is_pinned_slope(reading):
            # A value that stands off the fit shows a layer too thin for the points, with a slope of its own.
            values = self.values[reading.field.name]
            fitted = [
                axis.fitted(self.terms, 0, pin) for axis, pin in zip(self.axes, reading.pins, strict=True)
            ]
            output = Field(reading.field.name, (0,) * len(rows))
            step = (
                self.at(output, reading.pins)
                - contract(values, [row.derivative for row in fitted], grid=True)
            ).abs()
            followed = step <= self.terms ** len(rows) * leftover
            if not self.finest:
                followed &= leftover < EXACT * self.typical(output)
            leftover = (leftover + step).where(followed, UNKNOWN)
        margin = MARGIN * max(1, *reading.field.orders)
        return (
            margin
            * leftover
            * reduce(lambda gains, gain: gains[..., None] * gain, [row.gain for row in rows])
        )

    def level(self, field: Field) -> Tensor | float:
        """An output's mean, which is no part of its size."""
        return 0.0 if any(field.orders) else _mean_of_cases(self.values[field.name])

    def _typical(self, field: Field) -> Tensor:
        """A field's size over the whole domain, and at least that of one change across it."""
        values = self.values[field.name]
        mean = _mean_of_cases(values)
        spread = _mean_of_cases((values - mean) ** 2).sqrt().maximum(CONSTANT * mean.abs())
        lengths = (axis.width * axis.panels for axis in self.axes)
        slowest = spread / math.prod(map(pow, lengths, field.orders))
        if not any(field.orders):
            return slowest
        windows = [axis.windows((-math.inf, math.inf)) for axis in self.axes]
        squares = contract(self.at(field, (None,) * len(self.axes)) ** 2, windows, grid=True)
        return _mean_of_cases(squares).sqrt().maximum(slowest)


def _is_pinned_slope(reading: Reading) -> bool:
    return any(
        order and pin is not None for order, pin in zip(reading.field.orders, reading.pins, strict=True)
    )


def _mean_of_cases(values: Tensor) -> Tensor:
    return values.mean(tuple(range(1, values.dim())), keepdim=True)


def _judge(equation: Equation, fit: _Fit, sample: Sample) -> tuple[Tensor, Tensor]:
    """The miss and its doubt, each as (cases, panels)."""
    (rule,) = grid_rules([equation], lambda axis, _: (fit.axes[axis].inner, DOUBLE), DOUBLE)
    pins_of = {points: pins for pins, points in rule.points.items()}
    values = equation.values(
        rule.points, lambda at, fields: {key: fit.at(key, pins_of[at]) for key in fields}, sample, {}
    )
    single = DOUBLE.new_ones(1, 1)
    windows = [
        axis.windows(equation.spans[number]) if number in equation.spans else single
        for number, axis in enumerate(fit.axes)
    ]

    def mean(of: Tensor) -> Tensor:
        return contract(of.expand(len(sample), *rule.free.shape).contiguous(), windows, grid=True).flatten(1)

    def size_of(of: Tensor) -> Tensor:
        return mean(of.square()).sqrt()

    share = SMALLEST_SHARE if equation.kind == "residual" else 1
    terms, sizes, noises = [], [], []
    for reading, node in equation.slopes.items():
        slope = evaluate(node, values)
        terms.append(slope * (values[reading] - fit.level(reading.field)))
        sizes += [size_of(terms[-1]), share * size_of(slope * fit.typical(reading.field))]
        noises.append(size_of(slope * fit.noise(reading)))
    residual = evaluate(equation.residual, values).expand(len(sample), *rule.free.shape).nan_to_num(0, 0, 0)
    # A source or coefficient that is too fine for the points shows as roughness of the residual itself.
    smoothing = [
        axis.rows(fit.terms, 0, None).derivative[:, : len(axis.inner)] if number in equation.spans else single
        for number, axis in enumerate(fit.axes)
    ]
    noises.append(MARGIN * size_of(residual - contract(residual, smoothing, grid=True)))
    size, noise = torch.stack(sizes).amax(0), torch.stack(noises).sum(0)
    # A wrong coefficient or source goes along with a term or has a mean. A cut series' ripple does neither.
    along_terms = [mean(residual * term) / size_of(term).maximum(size / 3) for term in terms]
    miss = torch.stack([mean(residual), *along_terms]).abs().nan_to_num(0).amax(0)
    doubt = (noise / size).nan_to_num(math.inf)
    return (miss / size - doubt).where(doubt < 1, 0), doubt


def misses(problem: Problem, sample: Sample, solve: Callable[[Points], Mapping[str, Tensor]]) -> list[Miss]:
    """Each equation's miss on its worst panel, in the median case. `solve` is called once, on a grid."""
    panels, count, term_counts = LAYOUTS[len(problem.domain)]
    readings = [reading for equation in problem.equations for reading in equation.readings]
    axes = [
        _Axis(ends, panels, count, {pin for reading in readings if (pin := reading.pins[number]) is not None})
        for number, ends in enumerate(problem.domain.values())
    ]
    # Solvers expect their positions in order, and each once.
    grid, places = zip(*(axis.positions.unique(return_inverse=True) for axis in axes), strict=True)
    unsorted = torch.meshgrid(torch.arange(len(sample)), *places, indexing="ij")
    values = {name: own[unsorted] for name, own in solve(Points(grid, grid=True)).items()}
    fit = cache(partial(_Fit, axes, values))

    def miss(equation: Equation) -> Miss:
        judged: list[tuple[Tensor, Tensor]] = []
        for terms in reversed(term_counts):
            judged.append(_judge(equation, fit(terms, finest=not judged), sample))
            if judged[-1][1].max() < SURE:
                break
        least, doubt = (torch.cat(parts, dim=1) for parts in zip(*judged, strict=True))
        return Miss(float(least.amax(1).median()), float(doubt.amin(1).median()))

    return list(map(miss, problem.equations))
