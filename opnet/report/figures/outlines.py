"""A mesh's boundary as it is drawn: the outline of a plane shape, and the surface of a solid."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from opnet.numerics.simplices import Simplices, lagrange, lattice, subdivision
from opnet.report.figures.scene import Surface

#: Each facet is cut into at most so many parts along a side, and all of them into about so many points.
MOST_CUTS, MOST_POINTS = 8, 12_000
#: Where a solid is seen from, and the way from which it is lit, as right, up and towards the viewer.
VIEWPOINTS = {"from above": (0.55, -0.7, 0.45), "from below": (-0.55, 0.7, -0.45)}
LIGHT = (-0.3, 0.55, 0.78)


class Boundary(NamedTuple):
    """`points` is (facets, points of one, dimensions), and `normals` point out of the shape.

    In a plane each facet's points run with the shape on their left. On a solid `triangles` join them.
    """

    points: np.ndarray
    normals: np.ndarray
    triangles: np.ndarray


def boundary(simplices: Simplices, positions: torch.Tensor) -> Boundary:
    """`positions` is (nodes, dimensions)."""
    dimensions, (element, opposite) = positions.shape[1], simplices.facets.cpu().T
    cuts = int(np.clip((MOST_POINTS / len(element)) ** (1 / (dimensions - 1)), 1, MOST_CUTS))
    places = lattice(dimensions - 1, cuts).numpy() / cuts
    if dimensions == 2:
        places = places[places[:, 1].argsort()]
    sides = torch.from_numpy(np.stack([np.insert(places, side, 0, axis=1) for side in range(dimensions + 1)]))
    nodes = positions.detach().cpu().double()[simplices.elements.cpu()[element]]
    points = (lagrange(sides, simplices.degree)[opposite] @ nodes).numpy()
    outward = points.mean(1) - nodes[torch.arange(len(nodes)), opposite].numpy()
    if dimensions == 2:
        normals = (points[:, -1] - points[:, 0])[:, ::-1] * [1, -1]
    else:
        normals = np.cross(points[:, 1] - points[:, 0], points[:, 2] - points[:, 0])
    inward = (normals * outward).sum(1) < 0
    normals *= np.where(inward, -1, 1)[:, None] / np.linalg.norm(normals, axis=1, keepdims=True)
    if dimensions == 2:
        points[inward] = points[inward, ::-1]
    return Boundary(points, normals, subdivision(dimensions - 1, cuts))


def surfaces(whole: Boundary, values: np.ndarray) -> dict[str, Surface]:
    """What each viewpoint shows of `values`, (facets, points of one), with the far triangles first."""
    views = {}
    for title, viewpoint in VIEWPOINTS.items():
        towards = np.array(viewpoint) / np.linalg.norm(viewpoint)
        right = np.cross([0, 0, 1], towards) / np.hypot(*towards[:2])
        frame = np.stack([right, np.cross(towards, right), towards], axis=1)
        # A curved facet that just faces away may still show a rim.
        seen = whole.normals @ towards > -0.3
        points, each = (whole.points[seen] @ frame).reshape(-1, 3), whole.points.shape[1]
        triangles = (each * np.arange(seen.sum())[:, None, None] + whole.triangles).reshape(-1, 3)
        light = 0.72 + 0.28 * (whole.normals[seen] @ frame @ LIGHT).clip(0)
        order = points[triangles, 2].mean(1).argsort()
        views[title] = Surface(
            points[:, :2], triangles[order], values[seen].ravel(), light.repeat(each), frame[:, :2]
        )
    return views
