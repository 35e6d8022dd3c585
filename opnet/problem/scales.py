"""How large the outputs and the equations are, so that units do not matter."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opnet.fields import Field, Fields, Points
from opnet.numerics.chebyshev import Partition
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.expression import call, leaves, total
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.quadrature import Quadrature, Residual

TermSizes = Sequence[Sequence[float]]
"""For each reading of an output in an equation: the size of that field, and of the residual's slope in it."""

#: Where all of an equation's coefficients vanish, its local size is still this share of its typical one.
SMALLEST_SHARE = 1e-3


@dataclass(frozen=True)
class Scales:
    """Each output's mean and spread, and the factor by which a derivative along each axis grows it."""

    means: dict[str, float]
    spreads: dict[str, float]
    rates: dict[str, list[float]]

    def size(self, field: Field) -> float:
        return self.spreads[field.name] * math.prod(map(pow, self.rates[field.name], field.orders))

    def flat(self, problem: Problem) -> Scales:
        """The same for outputs that change just once across the domain."""
        return replace(self, rates=dict.fromkeys(self.spreads, slowest_rates(problem)))

    def of_terms(self, equation: Equation, rule: Quadrature, outputs: Fields, sample: Sample) -> TermSizes:
        """The sizes of an equation's terms, with slopes that depend on the outputs taken at `outputs`."""
        sizes = []
        for reading, slope in Residual(equation, rule, outputs, sample).slopes().items():
            squares = (torch.ones_like(rule.weight) * slope**2).nan_to_num(0, 0, 0)
            sizes.append((self.size(reading.field), float(rule.mean(squares).mean().sqrt())))
        return sizes


def measured(problem: Problem, fields: Fields, partitions: Sequence[Partition]) -> Scales:
    """The scales of some solutions, which these partitions resolve."""
    positions, plain, by_width = zip(*(axis.nodes() for axis in partitions), strict=True)
    points = Points(positions, grid=True)
    # Derivatives are weighted as residuals are, so that a thin layer does not set the scale of the rest.
    of_values, of_slopes = (
        Quadrature({(None,) * len(positions): points}, list(w)) for w in (plain, by_width)
    )

    def read(name: str, axis: int, order: int) -> torch.Tensor:
        field = Field(name, along(axis, order, problem.domain))
        return fields(points, [field])[field]

    scales = Scales({}, {}, {})
    for name in problem.outputs:
        values = read(name, 0, 0)
        scales.means[name] = mean = float(of_values.mean(values).mean())
        scales.spreads[name] = spread = usable_spread(
            float(of_values.mean((values - mean) ** 2).mean().sqrt()), mean
        )
        scales.rates[name] = []
        for axis, slowest in enumerate(slowest_rates(problem)):
            order = max(1, structure.order(problem.equations, name, axis))
            size = float(of_slopes.mean(read(name, axis, order) ** 2).mean().sqrt())
            scales.rates[name].append(max(slowest, (size / spread) ** (1 / order)))
    return scales


def typical_size(terms: TermSizes) -> float:
    return math.hypot(*(field * slope for field, slope in terms)) or 1.0


def balanced(equation: Equation, terms: TermSizes) -> Equation:
    """The equation divided by the size of its terms, so that its residual is a relative one.

    Coefficients that are known are taken point by point, and case by case. An insulating layer then counts
    as much as a conducting one.
    """
    size = typical_size(terms)
    fixed, varying = SMALLEST_SHARE**2, []
    for slope, (field, typical) in zip(equation.slopes.values(), terms, strict=True):
        if isinstance(slope, float) or any(leaf in equation.readings for leaf in leaves(slope)):
            fixed += (field * typical / size) ** 2
        else:
            varying.append(call("**", call("*", field / size, slope), 2.0))
    local = call("sqrt", total([fixed, *varying])) if varying else 1.0
    return replace(equation, residual=call("/", equation.residual, call("*", size, local)))


def slowest_rates(problem: Problem) -> list[float]:
    return [1 / (high - low) for low, high in problem.domain.values()]


def usable_spread(spread: float, mean: float) -> float:
    """An output that does not vary is scaled by its size, and one that is zero by one."""
    return spread if spread > 1e-9 * abs(mean) else abs(mean) or 1.0


def along(axis: int, order: int, coordinates: Sequence[str] | Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(order if other == axis else 0 for other in range(len(coordinates)))
