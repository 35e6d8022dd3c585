"""Integrals and peaks of an expression over finite elements, or over their sides on a boundary."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor

from opnet.fields import Points
from opnet.geometry.domain import Place, spatial_axes
from opnet.numerics.chebyshev import gauss
from opnet.numerics.curved import Sites, Stencil, at_times
from opnet.numerics.simplices import lattice
from opnet.problem.answers import Answers
from opnet.problem.expression import (
    Leaf,
    Node,
    Reading,
    leaves,
    name_of,
    normal_axis,
    part_of,
    substitute,
)
from opnet.problem.problem import Problem
from opnet.problem.substitution import Substitution

Sides = dict[int | None, Tensor]
"""Elements, by the vertex opposite the side that is meant. None stands for the whole element."""

#: A side lies on a line if it is within this share of the box. A mesh that moves is itself a prediction.
ON_A_LINE = 1e-5
#: So many points, over all cases, are worked on at a time.
POINTS_AT_ONCE = 2**17
#: A peak is closed in on so many times, in the elements whose nodes are highest.
ZOOMS, PEAK_ELEMENTS = 10, 8
#: Where the elements that meet at a peak differ by this share of the range, no refinement will settle it.
UNSETTLED = 0.05


def sides_of(place: Place, answers: Answers) -> Sides:
    """Empty without a mesh, and for a line that crosses its elements."""
    if answers.mesh is None:
        return {}
    mesh, space = answers.mesh.simplices, spatial_axes(answers.problem.domain)
    dimensions, bounds = len(space), list(answers.problem.domain.values())
    elements = mesh.regions[place.part] if place.part else torch.arange(len(mesh.elements))
    if not place.on_boundary(space):
        return {None: elements}
    rows = (
        torch.cat([mesh.boundaries[name] for name in place.boundary]).unique()
        if place.boundary
        else slice(None)
    )
    element, opposite = mesh.facets[rows].T
    chosen, off_side = torch.isin(element, elements), lattice(dimensions, mesh.degree).T[opposite] > 0
    for axis, (span, ends) in enumerate((place.extent[own], bounds[own]) for own in space):
        if not isinstance(span, tuple):
            x = answers.mesh.positions[0, :, axis][mesh.elements[element]].cpu()
            chosen &= (((x - span).abs() <= ON_A_LINE * (ends[1] - ends[0])) | off_side).all(1)
    sides = {vertex: element[chosen & (opposite == vertex)] for vertex in range(dimensions + 1)}
    return {vertex: own for vertex, own in sides.items() if len(own)}


def _gauss_rule(dimensions: int, count: int) -> tuple[Tensor, Tensor]:
    """Barycentric points and weights on the unit simplex, from a cube that is collapsed (Duffy, 1982)."""
    if not dimensions:
        return torch.ones(1, 1, dtype=torch.float64), torch.ones(1, dtype=torch.float64)
    base, base_weights = _gauss_rule(dimensions - 1, count)
    x, weights = (torch.from_numpy(own)[:, None] / 2 for own in gauss(count))
    points = torch.cat([(0.5 - x[..., None]) * base, (0.5 + x[..., None]).expand(-1, len(base), 1)], -1)
    return points.flatten(0, 1), (weights * (0.5 - x) ** (dimensions - 1) * base_weights).flatten()


def _on_side(barycentric: Tensor, side: int | None) -> Tensor:
    if side is None:
        return barycentric
    return torch.cat([barycentric[:, :side], 0 * barycentric[:, :1], barycentric[:, side:]], 1)


def _values(
    node: Node, place: Place, side: int | None, sites: Sites, answers: Answers
) -> tuple[Tensor, Stencil]:
    """(cases, elements, points in each)."""
    mesh = answers.mesh
    assert mesh
    stencil = Stencil(mesh.simplices, mesh.positions, Sites(*(own.to(answers.like.device) for own in sites)))
    known: dict[Leaf, Tensor] = {}
    coords, time = list(stencil.positions.flatten(1, 2).unbind(-1)), mesh.simplices.time
    if time is not None:
        coords.insert(time, torch.full_like(coords[0], cast(float, place.extent[time])))
    for leaf in leaves(node):
        if not (isinstance(leaf, Reading) and _is_read_at(leaf, place)):
            continue
        if name_of(leaf) in mesh.values:
            nodal = mesh.values[name_of(leaf)]
            if mesh.time and time is not None:
                now = at_times(nodal, mesh.time.breaks, coords[time][0, :1], leaf.field.orders[time])
                nodal = now[:, 0] @ mesh.time.modes[name_of(leaf)]
            known[leaf] = stencil.of(nodal, leaf.field.orders)
        elif part := part_of(leaf):
            inside = torch.isin(sites.elements.cpu(), mesh.simplices.regions[part]).to(answers.like)
            known[leaf] = inside[..., None].expand(-1, -1, sites.barycentric.shape[2])
        elif side is not None and (axis := normal_axis(leaf)) is not None:
            inwards, along = stencil.gradient(side), spatial_axes(answers.problem.domain).index(axis)
            known[leaf] = -inwards[..., along] / inwards.norm(dim=-1)
    points = Points(tuple(coords), grid=False)
    values = answers.at(node, points, {leaf: own.flatten(1) for leaf, own in known.items()})
    return values.unflatten(1, stencil.positions.shape[1:3]), stencil


def _in_batches(elements: Tensor, barycentric: Tensor, answers: Answers) -> Iterator[Sites]:
    size = max(1, POINTS_AT_ONCE // (len(barycentric) * len(answers.like)))
    return (Sites(some[None], barycentric[None, None]) for some in elements.split(size))


def integrals(node: Node, place: Place, sides: Sides, answers: Answers) -> Iterator[tuple[Tensor, Tensor]]:
    """For some of the sides at a time, the integral and their size."""
    assert answers.mesh
    for side, elements in sides.items():
        points, weights = _gauss_rule(
            answers.mesh.positions.shape[-1] - (side is not None), answers.mesh.simplices.degree + 2
        )
        for sites in _in_batches(elements, _on_side(points, side), answers):
            values, stencil = _values(node, place, side, sites, answers)
            sizes = stencil.determinant.abs() * weights.to(values)
            if side is not None:
                sizes = sizes * stencil.gradient(side).norm(dim=-1)
            yield (values * sizes).sum((1, 2)), sizes.sum((1, 2))


def largest(node: Node, place: Place, sides: Sides, answers: Answers) -> Tensor:
    """Infinite where it grows with every refinement, as a stress does at a sharp corner."""
    assert answers.mesh
    mesh, peaks, at_nodes, numbers = answers.mesh.simplices, [], [], []
    in_slopes = _in_slopes(node, place, answers.problem)
    every_node = lattice(answers.mesh.positions.shape[-1], mesh.degree).double() / mesh.degree
    for side, elements in sides.items():
        used = slice(None) if side is None else every_node[:, side] == 0
        nodes = every_node[used]
        with torch.no_grad():
            batches = list(_in_batches(elements, nodes, answers))
            tables = [
                torch.cat([_values(own, place, side, sites, answers)[0] for sites in batches], 1).cpu()
                for own in dict.fromkeys([node, in_slopes])
            ]
        values = tables[0]
        at_nodes.append(tables[-1].flatten(1))
        numbers.append(mesh.elements.cpu()[elements][:, used].flatten())
        highest = values.amax(2).topk(min(PEAK_ELEMENTS, len(elements))).indices
        centres = nodes[values.argmax(2).gather(1, highest)]
        for zoom in range(1, ZOOMS + 1):
            around = (centres[:, :, None] + (nodes - nodes.mean(0)) * 2 / 2**zoom).clamp(min=0)
            around = torch.cat([centres[:, :, None], around / around.sum(-1, keepdim=True)], 2)
            found = _values(node, place, side, Sites(elements[highest], around), answers)[0]
            centres = around.take_along_dim(found.argmax(2).cpu()[..., None, None], 2)[:, :, 0]
        peaks.append(found.amax((1, 2)))
    peak = torch.stack(peaks).amax(0)
    if not any(isinstance(leaf, Reading) and any(leaf.field.orders) for leaf in leaves(in_slopes)):
        return peak
    return peak.masked_fill(_unsettled(torch.cat(at_nodes, 1), torch.cat(numbers)).to(peak.device), math.inf)


def _in_slopes(node: Node, place: Place, problem: Problem) -> Node:
    """With the formula for each output that an equation gives, such as a stress.

    The output's own values were averaged where elements meet, which hides how much they differ there.
    """
    formulas, replacements = _formulas(problem), {}
    for leaf in leaves(node):
        if isinstance(leaf, Reading) and name_of(leaf) in formulas and not any(leaf.field.orders):
            replacements[leaf] = formulas[name_of(leaf)] if _is_read_at(leaf, place) else leaf
    return substitute(node, replacements)


@lru_cache(maxsize=4)
def _formulas(problem: Problem) -> dict[str, Node]:
    return Substitution(problem, lambda slope: slope != 0.0).explicit


def _is_read_at(reading: Reading, place: Place) -> bool:
    return all(pin in (None, span) for pin, span in zip(reading.pins, place.extent, strict=True))


def _unsettled(values: Tensor, numbers: Tensor) -> Tensor:
    """Slopes that converge agree where elements meet (Zienkiewicz and Zhu, 1987). Singular ones do not."""
    (top, where), bottom = values.max(1), values.amin(1)
    lowest_there = values.where(numbers == numbers[where, None], math.inf).amin(1)
    return top - lowest_there > UNSETTLED * (top - bottom).maximum(top.abs())
