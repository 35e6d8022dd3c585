"""The lines and ellipses on which a plane shape's edges lie, and how a mesh's nodes follow them.

Corners go to where their curves now cross, and the nodes between them slide along their curves.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opnet.problem.expression import Leaf
from opnet.solvers.elements.lagrange import Lagrange
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.solids import CLOSE, Geometry, outline

#: Gauss-Newton steps towards a crossing, and the distance at which it counts as found.
STEPS, FOUND = 40, 1e-12


class Curve(NamedTuple):
    """The line `origin + t * span`, or if it is `round` the ellipse `origin + span * (cos t, sin t)`."""

    origin: np.ndarray
    span: np.ndarray
    round: bool

    def at(self, t: np.ndarray) -> np.ndarray:
        return self.origin + self.span * (
            np.stack([np.cos(t), np.sin(t)], -1) if self.round else t[..., None]
        )

    def parameter(self, points: np.ndarray) -> np.ndarray:
        if self.round:
            x, y = ((points - self.origin) / self.span).T
            return np.arctan2(y, x)
        return (points - self.origin) @ self.span / (self.span @ self.span)

    def level(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """About the signed distance of a point, and its gradient."""
        offset = point - self.origin
        if not self.round:
            across = np.array([-self.span[1], self.span[0]]) / np.linalg.norm(self.span)
            return offset @ across, across
        slope = 2 * offset / self.span**2
        return (np.sum((offset / self.span) ** 2) - 1) / np.linalg.norm(slope), slope / np.linalg.norm(slope)

    def passes(self, points: np.ndarray) -> bool:
        t = self.parameter(points)
        return bool(np.abs(self.at(t if self.round else t.clip(0, 1)) - points).max() < CLOSE)


def curves(geometry: Geometry, scalars: Mapping[Leaf, float]) -> list[Curve]:
    """The sides of all primitives, and a cross through each point at which an equation holds."""
    found = [Curve(point, CLOSE * span, False) for point in geometry.points for span in np.eye(2)]
    for primitive in geometry.primitives:
        points, radii = geometry.numbers(primitive, scalars)
        if len(radii):
            found.append(Curve(points[0], radii * np.ones(2), True))
        else:
            corners = outline(primitive.kind, points)
            found += [
                Curve(a, b - a, False)
                for a, b in zip(corners, np.roll(corners, -1, 0), strict=True)
                if (a != b).any()
            ]
    return found


class Edge(NamedTuple):
    """A piece of a curve: its nodes, and the vertices at its ends, each with their parameters."""

    curve: int
    nodes: np.ndarray
    parameters: np.ndarray
    ends: np.ndarray
    end_parameters: np.ndarray


class Edges:
    """The mesh's `nodes` that lie on its boundary or between its materials."""

    def __init__(self, mesh: Mesh, basis: Lagrange) -> None:
        self.mesh, self.basis, self.nodes = mesh, basis, basis.on_facets(mesh.seams)
        self.curves = curves(mesh.geometry, mesh.geometry.scalars)
        self.edges = [
            self._edge(mesh.seams[mesh.seam_pieces == piece]) for piece in np.unique(mesh.seam_pieces)
        ]
        self.crossings = {
            int(end): [i for i, curve in enumerate(self.curves) if curve.passes(mesh.points[end])]
            for edge in self.edges
            for end in edge.ends
        }

    def _edge(self, facets: np.ndarray) -> Edge:
        vertices, counts = np.unique(self.mesh.corners(facets), return_counts=True)
        nodes = self.basis.on_facets(facets)
        points = self.basis.positions[nodes]
        near = [i for i, curve in enumerate(self.curves) if curve.passes(self.mesh.points[vertices])]
        index = min(
            near, key=lambda i: np.abs(self.curves[i].at(self.curves[i].parameter(points)) - points).max()
        )
        curve, ends = self.curves[index], vertices[counts == 1]
        t, end_t = curve.parameter(points), curve.parameter(self.mesh.points[ends])
        if curve.round:
            # Cut the circle in the middle of the arc's gap, so that the angle is continuous along it.
            angles = np.sort(t)
            gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
            cut = angles[gaps.argmax()] + gaps.max() / 2
            t, end_t = (cut + (own - cut) % (2 * np.pi) for own in (t, end_t))
        return Edge(index, nodes, t, ends[end_t.argsort()], np.sort(end_t))

    def displacements(self, stages: Sequence[Mapping[Leaf, float]]) -> Iterator[np.ndarray]:
        """At all the basis's nodes, after each stage. They are NaN where curves that crossed no longer do."""
        return (self._onto(curves(self.mesh.geometry, scalars)) for scalars in stages)

    def _onto(self, moved: list[Curve]) -> np.ndarray:
        corners = {vertex: self._crossing(vertex, moved) for vertex in self.crossings}
        nodal = np.zeros_like(self.basis.positions)
        for edge in self.edges:
            curve, t = moved[edge.curve], edge.parameters
            if len(edge.ends):
                slides = curve.parameter(np.array([corners[end] for end in edge.ends])) - edge.end_parameters
                slides = (slides + np.pi) % (2 * np.pi) - np.pi if curve.round else slides
                t = t + np.interp(t, edge.end_parameters, slides)
            nodal[edge.nodes] = curve.at(t) - self.curves[edge.curve].at(edge.parameters)
        return nodal

    def _crossing(self, vertex: int, moved: list[Curve]) -> np.ndarray:
        """From where one of its curves carries it. That is exact where curves touch and do not cross."""
        own = [moved[i] for i in self.crossings[vertex]]
        carried = [
            moved[i].at(self.curves[i].parameter(self.mesh.points[vertex])) for i in self.crossings[vertex]
        ]
        point = min(carried, key=lambda start: sum(abs(curve.level(start)[0]) for curve in own))
        for _ in range(STEPS):
            levels, slopes = zip(*(curve.level(point) for curve in own), strict=True)
            if np.abs(levels).max() < FOUND:
                return point
            point = point - np.linalg.lstsq(slopes, levels, rcond=CLOSE)[0]
        return point if np.abs(levels).max() < CLOSE else np.full(2, np.nan)
