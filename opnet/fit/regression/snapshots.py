"""From observed cases, in any layout, to POD trunks and each case's coefficients on them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.data.split import observed
from opnet.fields import Points
from opnet.fit.regression.encoding import Encoding
from opnet.fit.regression.kernel import fit_kernel
from opnet.fit.regression.resampling import common_points, places_of, resample
from opnet.fit.regression.ridge import Targets
from opnet.model.cells import CellMesh
from opnet.model.nodes import Lattice, Mesh, Nodes, local_fit
from opnet.model.operator import Operator
from opnet.model.part import Part
from opnet.model.pod import MovingTrunk, PodTrunk
from opnet.numerics.gaps import fill_gaps
from opnet.numerics.pca import Table, blocks, leading_modes, moments
from opnet.numerics.resolution import case_sizes

#: Modes weaker than this part of the strongest are the rounding of single precision.
CUT = 2e-7
#: Stored cases may be noisy, so none counts as smaller than this share of the usual.
SMALLEST_CASE = 0.05


@dataclass(frozen=True)
class Basis:
    """`coefficients` are (cases, modes) blocks in the order in which the trunks read them.

    `sizes` has, for each block, the size of each case in the same units.
    """

    trunks: dict[str, Any]
    offsets: dict[str, float]
    scales: dict[str, float]
    coefficients: list[Tensor]
    sizes: list[Tensor]

    def operator(self, encoder: Part, branch: Part) -> Operator:
        return Operator(encoder, branch, self.trunks, self.offsets, self.scales).double()


def fixed_basis(cases: Observations, encoding: Encoding, modes: int | None) -> Basis:
    """Modes on nodes that all cases share: the data's own points, or else common ones to resample on."""
    basis, points = Basis({}, {}, {}, [], []), cases.points
    common = points if points.shared else common_points(points)
    nodes, order = _nodes(common)
    for name, values in cases.values.items():
        present, seen = observed(Observations({}, points, {name: values}))
        own = slice(None) if present.all() else present
        table: Table = (values := values[own])
        if not points.shared:
            table = resample(points.take(own), values, common, encoding.features[own])
        elif values.amax().isnan():
            table = fill_gaps(values)
        vectors = _decompose(basis, name, table, modes)
        if points.shared and not seen.all():
            _extend(vectors, seen.flatten(), places_of(points))
        if not present.all():
            _predict_absent(basis, present, encoding)
        basis.trunks[name] = PodTrunk(nodes, vectors if order is None else vectors[order])
    return basis


def moving_basis(cases: Observations, modes: int | None) -> Basis:
    """Modes by node number, for the values and for the nodes' places."""
    basis, places = Basis({}, {}, {}, [], []), places_of(cases.points)
    rest = places.mean(0)
    span = _span(rest).repeat(len(rest))
    motions = leading_modes(places, rest.flatten(), span, CUT)
    for name, values in cases.values.items():
        vectors = _decompose(basis, name, values, modes)
        basis.trunks[name] = MovingTrunk(vectors, rest, motions.vectors * span[:, None], _units(rest))
        basis.coefficients.append(motions.coefficients)
        basis.sizes.append(torch.full_like(basis.sizes[-1], len(rest) ** 0.5))
    return basis


def deforms(cases: Observations) -> bool:
    """Whether the cases' own points look like one mesh that moves: neighbours stay neighbours."""
    if cases.points.shared or cases.points.count < 8 or cases.has_gaps:
        return False
    places = places_of(cases.points.take(slice(16)))
    places = places / _span(places[0])
    some = torch.arange(0, places.shape[1], 1 + places.shape[1] // 200)
    neighbour = torch.cdist(places[0, some], places[0]).topk(2, largest=False).indices[:, 1]
    apart = (places[:, some] - places[:, neighbour]).norm(dim=2).mean(1)
    return bool((apart <= 3 * apart[0]).all())


def _decompose(basis: Basis, name: str, table: Table, count: int | None) -> Tensor:
    """Add an output's scaling and coefficients to `basis`, and return its modes, each of mean square one."""
    mean, variance = moments(table)
    offset = float(mean.mean())
    scale = float((variance + (mean - offset).square()).mean().sqrt()) or 1.0
    root = math.sqrt(len(mean))
    vectors, coefficients = leading_modes(table, offset, scale * root, CUT, count)
    own = [torch.stack(torch.std_mean(rows, 1, correction=0)) for rows in blocks(table, offset, scale)]
    spreads, means = torch.cat(own, dim=1)
    basis.offsets[name], basis.scales[name] = offset, scale
    basis.coefficients.append(coefficients)
    basis.sizes.append(case_sizes(spreads, means, SMALLEST_CASE))
    return vectors.mul_(root)


def _predict_absent(basis: Basis, present: Tensor, encoding: Encoding) -> None:
    """Cases that lack the last output get what the others predict, and so do not pull on its fit."""
    known, sizes = basis.coefficients[-1], basis.sizes[-1]
    basis.coefficients[-1] = known[:1].repeat(len(present), 1)
    basis.sizes[-1] = sizes.mean().repeat(len(present))
    if len(known) > 1:
        targets = Targets([known], [sizes], torch.finfo(known.dtype).eps)
        basis.coefficients[-1] = fit_kernel(encoding.take(present), targets)(encoding.features)
    basis.coefficients[-1][present], basis.sizes[-1][present] = known, sizes


def _span(places: Tensor) -> Tensor:
    span = places.amax(0) - places.amin(0)
    return torch.where(span > 0, span, 1)


def _nodes(points: Points) -> tuple[Nodes, Tensor | None]:
    """What interpolates between shared points, and the point that each of its nodes is, if not in order."""
    if not points.coords:
        return Lattice([]), None
    places = places_of(points)[0]
    axes, number = [], torch.zeros(len(places), dtype=torch.long)
    for column in places.T:
        positions, index = column.unique(return_inverse=True)
        axes.append(positions)
        number = number * len(positions) + index
    if math.prod(map(len, axes)) != len(places) or len(number.unique()) != len(places):
        return CellMesh.of(points) or (Mesh(places, _units(places)), None)
    return Lattice(axes), None if (number.diff() > 0).all() else number.argsort()


def _units(places: Tensor) -> Tensor:
    """The usual gap between nodes along each coordinate. A mesh may repeat at a few levels, as of time."""
    levels = [len(column.unique()) for column in places.T]
    layered = [
        axis
        for axis, count in enumerate(levels)
        if 2 * count <= len(places)
        and places[:, axis].unique(return_counts=True)[1].min() * 2 * count > len(places)
    ]
    free = max(1, len(levels) - len(layered))
    across = max(1.0, len(places) / math.prod(levels[axis] for axis in layered)) ** (1 / free)
    gaps = [max(1, count - 1) if axis in layered else across for axis, count in enumerate(levels)]
    return _span(places) / places.new_tensor(gaps)


def _extend(vectors: Tensor, seen: Tensor, places: Tensor) -> None:
    """At points that no case has, as inside an obstacle, the modes follow their neighbours."""
    stencil = local_fit(places[:, seen], places[:, ~seen], _units(places[0]), (0,) * places.shape[2])
    vectors[~seen] = stencil.of_rows(vectors[seen])
