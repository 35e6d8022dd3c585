"""Each equation's quadrature rule, from its region, and its residual there."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Field, Fields, Points
from opnet.geometry.resolution import AxisRule, Grid, Resolution, Scatter, gauss_axes, stratified_axes
from opnet.numerics.chebyshev import Partition
from opnet.problem.equations import Equation
from opnet.problem.expression import FUNCTIONS, Leaf, Pins, Reading, evaluate, normal_axis, part_of
from opnet.problem.inputs import Sample
from opnet.problem.shape import Shape

Inputs = Mapping[str, Tensor] | None
"""The cases' inputs, which a shape that varies needs."""


@dataclass(frozen=True, eq=False)
class Quadrature:
    """One equation's points, for each way in which it pins them, and each axis's weights for a mean.

    `marks` has the values there of the normals, of `inside`, and of anything recorded.
    """

    points: dict[Pins, Points]
    weights: list[Tensor]
    marks: dict[Leaf, Tensor] = field(default_factory=dict)

    @cached_property
    def free(self) -> Points:
        return next(points for pins, points in self.points.items() if set(pins) <= {None})

    @cached_property
    def weight(self) -> Tensor:
        """Each point's share, shaped to broadcast against (cases, *shape)."""
        return reduce(torch.mul, (self.free.along(axis, w) for axis, w in enumerate(self.weights)))

    @cached_property
    def root(self) -> Tensor:
        return self.weight.sqrt()

    def mean(self, values: Tensor) -> Tensor:
        """The weighted mean of each case's values."""
        return (values * self.weight).flatten(1).sum(1)


class Residual:
    """An equation at its quadrature rule, for some outputs. Training passes `FORGIVING` as `functions`."""

    def __init__(
        self,
        equation: Equation,
        rule: Quadrature,
        outputs: Fields,
        sample: Sample,
        functions: Mapping[str, Callable[..., Any]] = FUNCTIONS,
    ) -> None:
        self.equation, self.rule, self.functions = equation, rule, functions
        self.values = equation.values(rule.points, outputs, sample, rule.marks)

    def weighted(self, tamed: bool = False) -> Tensor:
        """(cases, *shape): each case's squares sum to its mean square residual.

        `tamed` takes the residual's asinh, which is the same where it is small and grows slowly where not.
        """
        residual = evaluate(self.equation.residual, self.values, self.functions)
        return (residual.asinh() if tamed else residual) * self.rule.root

    def slopes(self) -> dict[Reading, Tensor | float]:
        """The unweighted residual's derivative with respect to each reading of an output."""
        slopes = self.equation.slopes
        return {reading: evaluate(slope, self.values, self.functions) for reading, slope in slopes.items()}


def _rule(equation: Equation, resolution: Resolution, inputs: Inputs = None) -> Quadrature:
    """The region's points, and the same moved to each place at which the equation reads a field."""
    if equation.jumps:
        raise UserError(
            f"Equation '{equation.name}' differentiates across a jump in a material, where a residual at "
            "points does not hold the flux continuous. Use loss=data, or make the flux an output."
        )
    free, weights, normals = equation.region.quadrature(resolution, inputs)
    points: dict[Pins, Points] = {(None,) * len(free.coords): free}
    for leaf in equation.leaves:
        if isinstance(leaf, Reading) and leaf.pins not in points:
            pairs = zip(free.coords, leaf.pins, strict=True)
            coords = tuple(
                x if pin is None else resolution.constant(pin) if free.grid else torch.full_like(x, pin)
                for x, pin in pairs
            )
            points[leaf.pins] = Points(coords, free.grid)
    marks: dict[Leaf, Tensor] = {}
    for leaf in equation.leaves:
        if isinstance(leaf, Reading) and isinstance(equation.domain, Shape) and (part := part_of(leaf)):
            marks[leaf] = equation.domain.contains(points[leaf.pins], inputs, part).to(weights[0])
        elif (axis := normal_axis(leaf)) is not None:
            if normals is None or not isinstance(equation.domain, Shape):
                raise UserError(f"Equation '{equation.name}' takes a normal where there is no boundary.")
            marks[leaf] = torch.as_tensor(normals[axis])
    return Quadrature(points, weights, marks)


def grid_rules(
    equations: Sequence[Equation], on_axis: AxisRule, like: Tensor, inputs: Inputs = None
) -> list[Quadrature]:
    grid = Grid(on_axis, like)
    return [_rule(equation, grid, inputs) for equation in equations]


def gauss_rules(
    equations: Sequence[Equation],
    meshes: Sequence[Partition],
    like: Tensor,
    density: float = 1.0,
    inputs: Inputs = None,
) -> list[Quadrature]:
    return grid_rules(equations, gauss_axes(meshes, like, density), like, inputs)


def jittered_rules(
    equations: Sequence[Equation],
    meshes: Sequence[Partition],
    count: int,
    generator: torch.Generator,
    like: Tensor,
) -> list[Quadrature]:
    """A fresh grid, with one random point in each of `count` cells an axis."""
    return grid_rules(equations, stratified_axes(meshes, count, generator, like), like)


def scattered_rule(
    equation: Equation,
    meshes: Sequence[Partition],
    shape: tuple[int, int],
    generator: torch.Generator,
    like: Tensor,
    inputs: Inputs = None,
) -> Quadrature:
    """Fresh random points, of shape (1 or cases, count). An equation at a single point needs only that."""
    return _rule(equation, Scatter(meshes, shape if equation.spans else (1, 1), generator, like), inputs)


def asked_at_once(fields: Fields, equations: Sequence[Equation], rules: Sequence[Quadrature]) -> Fields:
    """The same fields at scattered rules, from one pass through the trunk in place of one for each."""
    places = list(
        dict.fromkeys(
            rule.points[r.pins] for e, rule in zip(equations, rules, strict=True) for r in e.readings
        )
    )
    rows, counts = max(len(points.coords[0]) for points in places), [points.count for points in places]
    by_axis = zip(*(points.coords for points in places), strict=True)
    joined = Points(tuple(torch.cat([x.expand(rows, -1) for x in axis], dim=1) for axis in by_axis), False)
    wanted = list(dict.fromkeys(reading.field for equation in equations for reading in equation.readings))
    parts = {key: values.split(counts, dim=1) for key, values in fields(joined, wanted).items()}

    def answered(points: Points, asked: Sequence[Field]) -> dict[Field, Tensor]:
        return {key: parts[key][places.index(points)] for key in asked}

    return answered
