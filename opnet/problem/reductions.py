"""Working out a problem's quantities: integrals and extremes on a mesh, on a box, or in a shape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from opnet.fields import Points
from opnet.geometry.domain import Place
from opnet.geometry.solids import even
from opnet.numerics.chebyshev import Partition
from opnet.problem.answers import Answers
from opnet.problem.expression import Leaf, Node, call, leaves, normal_axis
from opnet.problem.on_elements import integrals, largest, sides_of
from opnet.problem.quantities import Quantity
from opnet.problem.structure import kinks

#: On a box: the fewest Gauss points on an axis, by the number that range, and the fewest for each term.
GAUSS_POINTS, DENSITY = {1: 256, 2: 96, 3: 28}, 1.5
#: A peak is closed in on so many times, with so many points an axis.
ZOOMS, ZOOM_POINTS = 5, 9
#: Without a mesh, a shape is sampled at so many evenly spread points, which leave an error of about 1e-3.
SHAPE_POINTS = 2**15


def measure(answers: Answers, times: Sequence[float] | None = None) -> dict[str, Tensor]:
    """Each quantity as (cases, times), or as (cases,) in a problem without time."""
    quantities = answers.problem.quantities
    if times is None:
        return {name: _measure(own, answers, math.nan) for name, own in quantities.items()}
    return {
        name: torch.stack([_measure(own, answers, time) for time in times], dim=1)
        for name, own in quantities.items()
    }


def _measure(quantity: Quantity, answers: Answers, time: float) -> Tensor:
    kind, node, places = quantity
    domain = answers.problem.domain
    if kind == "point":
        anywhere = (
            answers.like.new_tensor([time if name == "t" else low]) for name, (low, _) in domain.items()
        )
        return answers.at(node, Points(tuple(anywhere), grid=True)).flatten()
    if kind == "min":
        return -_measure(Quantity("max", call("*", -1.0, node), places), answers, time)
    places = [
        place._replace(
            extent=[time if name == "t" else span for name, span in zip(domain, place.extent, strict=True)]
        )
        for place in places
    ]
    if kind == "max":
        return torch.stack([_largest(node, place, answers) for place in places]).amax(0)
    parts = [part for place in places for part in _integrals(node, place, answers)]
    total, size = (reduce(torch.add, column) for column in zip(*parts, strict=True))
    return total if kind == "integral" else total / size


def _integrals(node: Node, place: Place, answers: Answers) -> Iterator[tuple[Tensor, Tensor]]:
    """For each piece of the place, the integral, and the piece's size."""
    if sides := sides_of(place, answers):
        yield from integrals(node, place, sides, answers)
        return
    if _is_box(place, answers):
        axes, factors = zip(*_gauss_axes(node, place, answers), strict=True)
        points = Points(axes, grid=True)
        weights = reduce(torch.mul, (points.along(axis, own) for axis, own in enumerate(factors)))
        values = answers.at(node, points, _face_normal(node, place, answers))
    else:
        values, weights = _sampled(node, place, answers)
    weights = weights.to(values)
    yield (values * weights).where(weights > 0, 0).flatten(1).sum(1), weights.flatten(1).sum(1)


def _largest(node: Node, place: Place, answers: Answers) -> Tensor:
    if sides := sides_of(place, answers):
        return largest(node, place, sides, answers)
    if not _is_box(place, answers):
        values, weights = _sampled(node, place, answers)
        return values.where(weights.to(values) > 0, -math.inf).amax(1)
    normal, like = _face_normal(node, place, answers), answers.like
    axes = [
        torch.cat([x.new_tensor(span[:1]), x, x.new_tensor(span[1:])]) if isinstance(span, tuple) else x
        for (x, _), span in zip(_gauss_axes(node, place, answers), place.extent, strict=True)
    ]
    values = answers.at(node, Points(tuple(axes), grid=True), normal)
    best, lines = values.flatten(1).amax(1), [x.to(like).expand(len(like), -1) for x in axes]
    for _ in range(ZOOMS):
        peak = torch.unravel_index(values.flatten(1).argmax(1), values.shape[1:])
        lines = [_around(x, index) for x, index in zip(lines, peak, strict=True)]
        shape = [x.shape[1] for x in lines]
        indices = torch.unravel_index(torch.arange(math.prod(shape)), shape)
        points = Points(tuple(x[:, index] for x, index in zip(lines, indices, strict=True)), grid=False)
        values = answers.at(node, points, normal).unflatten(1, shape)
        best = best.maximum(values.flatten(1).amax(1))
    return best


def _around(lines: Tensor, peak: Tensor) -> Tensor:
    """For each case's positions, finer ones between the two neighbours of its peak."""
    if lines.shape[1] == 1:
        return lines
    low, high = (lines.gather(1, (peak[:, None] + side).clamp(0, lines.shape[1] - 1)) for side in (-1, 1))
    return low.lerp(high, torch.linspace(0, 1, ZOOM_POINTS).to(lines))


def _is_box(place: Place, answers: Answers) -> bool:
    shape = answers.problem.shape
    return not (place.boundary or place.part or (shape and not shape.is_box))


def _gauss_axes(node: Node, place: Place, answers: Answers) -> Iterator[tuple[Tensor, Tensor]]:
    """Each axis's points and weights, on pieces that end wherever the solution or the expression may kink."""
    ranging = sum(isinstance(span, tuple) for span in place.extent)
    for axis, (name, span) in enumerate(zip(answers.problem.domain, place.extent, strict=True)):
        if not isinstance(span, tuple):
            yield torch.tensor([span], dtype=torch.float64), torch.ones(1, dtype=torch.float64)
            continue
        partition = answers.partitions[axis] if answers.partitions else Partition(list(span), [1])
        density = max(DENSITY, GAUSS_POINTS[ranging] / sum(partition.terms))
        cuts = sorted({*span, *kinks([node], name, *span)})
        pieces = [(partition.nodes(ends, density), ends[1] - ends[0]) for ends in pairwise(cuts)]
        yield torch.cat([own[0] for own, _ in pieces]), torch.cat([own[1] * width for own, width in pieces])


def _face_normal(node: Node, place: Place, answers: Answers) -> dict[Leaf, Tensor]:
    ends = list(answers.problem.domain.values())
    return {
        leaf: answers.like.new_tensor(
            (place.extent[axis] == ends[axis][1]) - (place.extent[axis] == ends[axis][0])
        )
        for leaf in leaves(node)
        if (axis := normal_axis(leaf)) is not None
    }


def _sampled(node: Node, place: Place, answers: Answers) -> tuple[Tensor, Tensor]:
    """Values and weights for quasi-Monte Carlo integration (Niederreiter, 1992)."""
    assert answers.problem.shape
    solids = answers.problem.shape.at(answers.sample.sensors)
    space, on_boundary = solids.axes, place.on_boundary(solids.axes)
    unit = even(SHAPE_POINTS, len(space) - on_boundary)
    x, normals, weights = (solids.boundary if on_boundary else solids.interior)(place, unit)
    if not on_boundary:
        ends = [span for span in place.extent if isinstance(span, tuple)]
        weights = weights * math.prod(high - low for low, high in ends) / SHAPE_POINTS
    # A point that has no weight may be outside its case's shape, so it makes way for one that has.
    used, cases = weights.any(0).nonzero()[:, 0], torch.arange(len(weights))[:, None]
    chosen = used.where(weights[:, used] > 0, weights.argmax(1, keepdim=True))
    x, normals = (own.expand(len(weights), -1, -1)[cases, chosen] for own in (x, normals))
    coords = (
        x[..., space.index(axis)] if axis in space else x.new_full(x.shape[:2], span)  # type: ignore[arg-type]
        for axis, span in enumerate(place.extent)
    )
    known = {
        leaf: normals[..., space.index(axis)].to(answers.like)
        for leaf in leaves(node)
        if on_boundary and (axis := normal_axis(leaf)) is not None
    }
    return answers.at(node, Points(tuple(coords), grid=False), known), weights[:, used]
