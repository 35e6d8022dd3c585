"""How large the outputs and the equations are, so that units do not matter."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opnet.fields import Field, Fields
from opnet.problem.equations import Equation
from opnet.problem.expression import evaluate
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.sites import Site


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

    def of_equation(
        self, equation: Equation, site: Site, outputs: Fields, sample: Sample, constants: Mapping[str, Any]
    ) -> float:
        """The size of the equation's terms: each field's size times the residual's slope in it."""
        values, total = equation.values(site.points, outputs, sample, constants), 0.0
        for reading, slope in equation.slopes.items():
            squares = (torch.ones_like(site.weight) * evaluate(slope, values) ** 2).nan_to_num(0, 0, 0)
            total += float(site.mean(squares).mean()) * self.size(reading.field) ** 2
        return math.sqrt(total) or 1.0


def slowest_rates(problem: Problem) -> list[float]:
    return [1 / (high - low) for low, high in problem.domain.values()]


def usable_spread(spread: float, mean: float) -> float:
    """An output that does not vary is scaled by its size, and one that is zero by one."""
    return spread if spread > 1e-9 * abs(mean) else abs(mean) or 1.0


def along(axis: int, order: int, coordinates: Sequence[str] | Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(order * (other == axis) for other in range(len(coordinates)))
