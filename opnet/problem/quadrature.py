"""The points at which equations are checked: a Gauss grid, or fresh random points."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from itertools import pairwise

import torch
from torch import Tensor

from opnet.fields import Field, Fields, Points
from opnet.numerics.chebyshev import Partition
from opnet.problem.equations import Equation
from opnet.problem.expression import Pins, Reading

Span = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Quadrature:
    """One equation's points, for each way in which it pins them, and each axis's weights for a mean."""

    points: dict[Pins, Points]
    weights: list[Tensor]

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


def _points(
    equation: Equation, free: Sequence[Tensor], pinned: Callable[[float], Tensor], grid: bool
) -> dict[Pins, Points]:
    ways = [(None,) * len(free), *(leaf.pins for leaf in equation.leaves if isinstance(leaf, Reading))]
    return {
        pins: Points(
            tuple(x if pin is None else pinned(pin) for x, pin in zip(free, pins, strict=True)), grid
        )
        for pins in dict.fromkeys(ways)
    }


def grid_rules(
    equations: Sequence[Equation], on_axis: Callable[[int, Span], tuple[Tensor, Tensor]], like: Tensor
) -> list[Quadrature]:
    """`rule` gives an axis's points and weights on a span. Equations share axes, and so the work on them."""
    pinned = cache(lambda value: like.new_full((1,), value))
    on_axis = cache(on_axis)
    rules = []
    for equation in equations:
        axes = [
            on_axis(axis, equation.spans[axis]) if axis in equation.spans else (pinned(0.0), pinned(1.0))
            for axis in range(len(equation.coordinates))
        ]
        rules.append(
            Quadrature(_points(equation, [x for x, _ in axes], pinned, grid=True), [w for _, w in axes])
        )
    return rules


def gauss_rules(
    equations: Sequence[Equation], meshes: Sequence[Partition], like: Tensor, density: float = 1.0
) -> list[Quadrature]:
    def on_axis(axis: int, span: Span) -> tuple[Tensor, Tensor]:
        points, _, weights = meshes[axis].nodes(span, density)
        return points.to(like), weights.to(like)

    return grid_rules(equations, on_axis, like)


@lru_cache
def _pieces(edges: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each piece's map from [0, 1) and its weight. They are kept, as a copy to a GPU makes the host wait."""
    rows = [
        (low - number * (high - low), (len(edges) - 1) * (high - low), (high - low) ** 2)
        for number, (low, high) in enumerate(pairwise(edges))
    ]
    return torch.tensor(rows, dtype=dtype, device=device)


def _spread(unit: Tensor, mesh: Partition, span: Span) -> tuple[Tensor, Tensor]:
    """Points from [0, 1) put evenly on the mesh's pieces, with the same weighting as its Gauss points."""
    edges = [span[0], *(edge for edge in mesh.breaks if span[0] < edge < span[1]), span[1]]
    if len(edges) == 2:
        return span[0] + (span[1] - span[0]) * unit, torch.ones_like(unit)
    pieces = _pieces(tuple(edges), unit.dtype, unit.device)
    shift, slope, weight = pieces[(unit * len(pieces)).long().clamp(max=len(pieces) - 1)].unbind(-1)
    return torch.addcmul(shift, slope, unit).clamp(*span), weight


def jittered_rules(
    equations: Sequence[Equation],
    meshes: Sequence[Partition],
    count: int,
    generator: torch.Generator,
    like: Tensor,
) -> list[Quadrature]:
    """A fresh grid, with one random point in each of `count` cells an axis."""

    def on_axis(axis: int, span: Span) -> tuple[Tensor, Tensor]:
        jitter = like.new_empty(count).uniform_(generator=generator)
        points, weights = _spread(
            (jitter + torch.arange(count, device=like.device)) / count, meshes[axis], span
        )
        return points, weights / weights.sum()

    return grid_rules(equations, on_axis, like)


def scattered_rule(
    equation: Equation,
    meshes: Sequence[Partition],
    shape: tuple[int, int],
    generator: torch.Generator,
    like: Tensor,
) -> Quadrature:
    """Fresh random points, of shape (1 or cases, count)."""
    shape = shape if equation.spans else (1, 1)
    free, weight = (
        list(like.new_empty(len(meshes), *shape).uniform_(generator=generator)),
        like.new_ones(shape),
    )
    for axis, span in equation.spans.items():
        free[axis], weights = _spread(free[axis], meshes[axis], span)
        weight = weight * weights
    points_by_pins = _points(equation, free, lambda value: like.new_full(shape, value), grid=False)
    return Quadrature(points_by_pins, [weight / weight.sum(1, keepdim=True)])


def asked_at_once(fields: Fields, equations: Sequence[Equation], rules: Sequence[Quadrature]) -> Fields:
    """The same fields at scattered sites, from one pass through the trunk in place of one for each."""
    places = list(
        dict.fromkeys(
            rule.points[r.pins] for e, rule in zip(equations, rules, strict=True) for r in e.readings
        )
    )
    rows, counts = max(len(points.coords[0]) for points in places), [points.count for points in places]
    by_axis = zip(*(points.coords for points in places), strict=True)
    joined = Points(tuple(torch.cat([x.expand(rows, -1) for x in axis], dim=1) for axis in by_axis), False)
    wanted = list(dict.fromkeys(reading.field for equation in equations for reading in equation.readings))
    parts = {field: values.split(counts, dim=1) for field, values in fields(joined, wanted).items()}

    def answered(points: Points, asked: Sequence[Field]) -> dict[Field, Tensor]:
        return {field: parts[field][places.index(points)] for field in asked}

    return answered
