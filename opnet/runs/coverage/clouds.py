"""The region that a mesh or a cloud of points fills, as a union of balls around its nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.model.cells import locate
from opnet.numerics.subsample import subsample
from opnet.runs.coverage.factors import FEWEST_POOLED, Factor, factorise, pooled
from opnet.runs.coverage.together import squared_distances

#: A node's spacing is the distance to the farthest of so many neighbours.
NEIGHBOURS = 8
#: A ball's radius in spacings: enough for the cells of a mesh, and for the voids that random points leave.
MESH_RADIUS, RANDOM_RADIUS = 0.75, 1.3
#: Among random points, one in ten has a neighbour this much nearer than is usual. In a mesh none has.
RANDOM_CROWDING = 0.6
#: Neighbours lie on a line or a plane if their least variance is this share of their largest.
FLAT = 0.05
#: The longest half of a stretched cell, as a share of the box. Without a limit a surface would fill space.
MOST_STRETCH = 0.05
#: Random points fill their box if all but this share of some probes are in their balls.
PROBES, EMPTY_SHARE = 4096, 1e-3
#: A point within this share of the way to the next node is at a node, as far as printed digits tell.
ON_NODE = 0.005
MOST_NODES = 2**17
#: A curved boundary bulges out of a straight cell by up to this share of its size.
BULGE = 0.05


@dataclass(frozen=True, eq=False)
class Cloud:
    """Balls in the coordinates numbered by `axes`, scaled as `(coordinate - low) / span`.

    Each centre has one more coordinate, which makes all radii equal to `radius`. So one search for the
    nearest centre tells whether any ball holds a point (Aurenhammer, 1987).
    """

    axes: list[int]
    low: Tensor
    span: Tensor
    centres: Tensor
    radius: float

    @classmethod
    def of(cls, axes: list[int], box: Tensor, nodes: Tensor, radii: Tensor) -> Cloud:
        """`nodes` and `radii` are scaled already."""
        radius = float(radii.max())
        lift = (radius**2 - radii.square()).clamp(min=0).sqrt()
        return cls(axes, box[axes, 0], box[axes].diff()[:, 0], torch.cat([nodes, lift[:, None]], 1), radius)

    @cached_property
    def _tree(self) -> Any:
        return _tree_of(self.centres)

    def holds(self, scaled: Tensor) -> Tensor:
        lifted = torch.cat([scaled, torch.zeros_like(scaled[:, :1])], dim=1)
        if torch.compiler.is_exporting():
            return squared_distances(lifted, self.centres).amin(1) <= self.radius**2
        return torch.from_numpy(self._tree.query(lifted.numpy())[0] <= self.radius)

    def covers(self, places: Tensor) -> Tensor:
        """For points as (count, len(axes))."""
        return self.holds((places - self.low) / self.span)


@dataclass(frozen=True, eq=False)
class Cells:
    """The triangles or tetrahedra of a mesh file, which say exactly where its holes are."""

    axes: list[int]
    positions: Tensor
    simplices: Tensor

    def covers(self, places: Tensor) -> Tensor:
        cell = locate(self.simplices, self.positions, places)
        return (cell.sites.barycentric + cell.step_to(places[None, :, None]))[0].amin((1, 2)) > -BULGE


def region(cases: Observations, box: Tensor) -> list[Any]:
    """Clouds that a point must all lie in. `box` is (coordinates, 2), and cases that fill it need none."""
    if cases.points.shared:
        groups = [[factor] for factor in factorise(cases)[0] if not _fills_axis(factor, box)]
    else:
        # A mesh that moves with the input is a cloud in each case, but a tangle if the cases are pooled.
        firsts = subsample(len(cases), max(2, MOST_NODES // 4 // max(cases.points.count, FEWEST_POOLED)))
        ends = [own for c in cases.points.coords for own in (c.amin(1).argmin(), c.amax(1).argmax())]
        groups = [
            [pooled(cases, first) for first in torch.cat([firsts, torch.stack(ends)]).unique().tolist()]
        ]
    clouds: list[Cloud | Cells] = []
    if cells := cases.points.cells:
        clouds.append(Cells(cells["axes"], cells["positions"], cells["simplices"]))
        if not cases.has_gaps:
            groups = [factors for factors in groups if not set(factors[0].axes) <= set(cells["axes"])]
    for factors in groups:
        axes = factors[0].axes
        nodes = [_scaled(own, box)[subsample(len(own.nodes), MOST_NODES)] for own in factors]
        if not (nodes := [own for own in nodes if len(own) > 1]):
            continue
        radii, _, random = zip(*map(balls, nodes), strict=True)
        cloud = Cloud.of(axes, box, torch.cat(nodes), torch.cat(radii))
        probes = torch.quasirandom.SobolEngine(len(axes)).draw(PROBES, dtype=torch.float64)
        if not random[0] or cloud.holds(probes).double().mean() < 1 - EMPTY_SHARE:
            clouds.append(cloud)
    return clouds


def except_beside(factor: Factor, box: Tensor, rough: Tensor) -> Cloud:
    """The factor's region, but only the nodes themselves near those that are flagged as `rough`."""
    nodes = _scaled(factor, box)
    radii, neighbours, _ = balls(nodes)
    on_node = (ON_NODE * (nodes[neighbours[:, 1]] - nodes).norm(dim=1)).clamp(min=1e-6)
    return Cloud.of(factor.axes, box, nodes, torch.where(rough[neighbours].any(1), on_node, radii))


def _scaled(factor: Factor, box: Tensor) -> Tensor:
    return (factor.nodes - box[factor.axes, 0]) / box[factor.axes].diff()[:, 0]


def _fills_axis(factor: Factor, box: Tensor) -> bool:
    """Whether nodes along one axis leave no gap that their balls would not close."""
    if len(factor.axes) > 1 or len(factor.nodes) < 2:
        return len(factor.nodes) < 2
    nodes = _scaled(factor, box)[:, 0]
    widest = max(float(nodes.diff().max()), float(nodes[0]), 1 - float(nodes[-1]))
    return widest <= MESH_RADIUS * min(NEIGHBOURS, len(nodes) - 1) * float(nodes.diff().quantile(0.5))


def _tree_of(nodes: Tensor) -> Any:
    from scipy.spatial import KDTree

    return KDTree(nodes.numpy())


def balls(nodes: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Each node's radius and neighbours, itself first, and whether the nodes look drawn at random."""
    tree = _tree_of(nodes)
    distances, neighbours = tree.query(nodes.numpy(), range(1, min(NEIGHBOURS + 1, len(nodes)) + 1))
    nearest, spacing = distances[:, 1], distances[:, -1]
    crowded, usual = np.quantile(nearest / spacing, [0.1, 0.5])
    random = bool(crowded < (RANDOM_CROWDING if nodes.shape[1] < 3 else RANDOM_CROWDING**0.6) * usual)
    radii = torch.from_numpy((RANDOM_RADIUS if random else MESH_RADIUS) * spacing)
    if nodes.shape[1] > 1:
        radii = _across_stretched_cells(nodes, nodes[neighbours], radii, tree)
    return radii, torch.from_numpy(neighbours), random


def _across_stretched_cells(nodes: Tensor, around: Tensor, radii: Tensor, tree: Any) -> Tensor:
    """Radii that reach the next row of nodes, where all of a node's neighbours are in its own row.

    A stretched cell leaves an empty ball on both sides of its node, and a hole on one side only. The smaller
    is the node's negative pole (Amenta and Bern, 1999).
    """
    offsets = around - around.mean(1, keepdim=True)
    variances, directions = torch.linalg.eigh(offsets.mT @ offsets)
    flat = variances[:, 0] < FLAT * variances[:, -1]
    # Rows at a few stations, as of profiles, may be any distance apart.
    pole = max(MOST_STRETCH, float(nodes.sort(0).values.diff(dim=0).max()) / 2)
    while (open_ := (flat & (radii < 2 * pole)).nonzero()[:, 0]).numel():
        sides: Sequence[Tensor] = [nodes[open_] + sign * pole * directions[open_, :, 0] for sign in (1, -1)]
        free = np.minimum(*(tree.query(side.numpy(), distance_upper_bound=pole)[0] for side in sides))
        radii[open_[torch.from_numpy(free > 0.9 * pole)]] = 2 * pole
        pole /= math.sqrt(2)
    return radii
