"""A mesh from Netgen (Schöberl, 1997), and which of its elements and facets lie in and on each part."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import ngsolve
import numpy as np
from netgen import meshing, occ

from opnet.geometry.domain import REST, Place
from opnet.solvers.elements.lagrange import mapped, numbered
from opnet.solvers.elements.solids import CLOSE, Geometry
from opnet.solvers.solver import Unsolved

#: The first mesh has elements of this share of the shape's mean width, and this many to a radius.
FIRST_SIZE, PER_RADIUS = {2: 0.2, 3: 0.35}, {2: 2.0, 3: 1.5}
#: A solid that varies has elements that are this much smaller, since a strongly curved one soon folds.
MOVING = 1.5
#: How fast the size of elements may grow, from 0 to 1.
GRADING = 0.5
#: A curved facet of this degree is on a surface if its vertices are, and it misses by this share of its size.
FITTING_DEGREE, FIT = 4, 1e-2


class Labels(NamedTuple):
    """The cells in each part, and the pieces on its surface."""

    inner: dict[str, list[int]]
    outer: dict[str, list[int]]


class Mesh:
    """Elements are rows of `vertices`, each in one of the geometry's `cells`.

    A facet is an element and its opposite vertex. `facets` are on the boundary, each on one of its `pieces`.
    `seams` and `seam_pieces` are the same, with the edges of materials too.
    """

    def __init__(self, geometry: Geometry, netgen: Any, labels: Labels | None = None) -> None:
        self.geometry, self.netgen, self.dimensions = geometry, netgen, geometry.dimensions
        size = self.dimensions + 1
        tables = {1: netgen.Elements1D, 2: netgen.Elements2D, 3: netgen.Elements3D}
        elements, seams = tables[size - 1]().NumPy(), tables[size - 2]().NumPy()
        self.points = np.array(netgen.Coordinates())
        self.vertices, self.cells = elements["nodes"][:, :size] - 1, elements["index"].copy()
        self.volumes = measures(self.points[self.vertices])

        # Pad each seam to an element, so that it is numbered together with the elements' facets.
        padded = (seams["nodes"] - 1)[:, [0, *range(size - 1)]]
        numbers = numbered(np.concatenate([self.vertices, padded]), 1 - np.eye(size, dtype=int))
        own, sought = numbers[: len(self.vertices)].ravel(), numbers[len(self.vertices) :, 0]
        _, first, counts = np.unique(own, return_index=True, return_counts=True)
        self.seams, self.seam_pieces = np.stack(np.divmod(first[sought], size), 1), seams["index"].copy()
        outer = counts[sought] == 1
        self.facets, self.pieces = self.seams[outer], self.seam_pieces[outer]
        self.inner, self.outer = labels or self._labels()

    @staticmethod
    def of(geometry: Geometry) -> Mesh:
        dimensions = geometry.dimensions
        size = FIRST_SIZE[dimensions] * geometry.size(geometry.parts["domain"]) ** (1 / dimensions)
        fineness = MOVING if dimensions == 3 and geometry.scalars else 1
        ngsolve.SetNumThreads(1)
        try:
            netgen = occ.OCCGeometry(geometry.pieces, dim=dimensions).GenerateMesh(
                maxh=size / fineness,
                grading=GRADING,
                curvaturesafety=fineness * PER_RADIUS[dimensions],
                closeedgefac=0.5,
            )
        except meshing.NgException as error:
            raise Unsolved(f"the shape could not be meshed ({error})") from None
        return Mesh(geometry, netgen)

    def __len__(self) -> int:
        return len(self.vertices)

    def curved(self, degree: int) -> Any:
        """A copy for NGSolve, whose elements follow the shape with polynomials of this degree."""
        mesh = ngsolve.Mesh(self.netgen.Copy())
        mesh.Curve(degree)
        return mesh

    def refined(self, marked: np.ndarray) -> Mesh:
        """With the marked elements halved in size, by bisection."""
        mesh = ngsolve.Mesh(self.netgen.Copy())
        mesh.SetRefinementFlags(marked.tolist())
        mesh.Refine()
        return Mesh(self.geometry, mesh.ngmesh, Labels(self.inner, self.outer))

    def corners(self, facets: np.ndarray) -> np.ndarray:
        """Each facet's vertices."""
        others = np.arange(self.dimensions + 1) != facets[:, 1:]
        return self.vertices[facets[:, 0]][others].reshape(len(facets), self.dimensions)

    def singular_corners(self) -> np.ndarray:
        """The vertices at which a solution may be singular in two dimensions: the ends of the pieces."""
        if self.dimensions == 3:
            return np.zeros(0, dtype=int)
        pairs = np.stack([self.corners(self.seams).ravel(), self.seam_pieces.repeat(2)], 1)
        distinct, counts = np.unique(pairs, axis=0, return_counts=True)
        return np.unique(distinct[counts == 1, 0])

    def inside(self, part: str) -> np.ndarray:
        return np.isin(self.cells, self.inner[part])

    def touching(self, position: np.ndarray) -> np.ndarray:
        """Which elements have a vertex at this physical position."""
        return np.abs(self.points[self.vertices] - self.geometry.unit(position)).max(2).min(1) < CLOSE

    def pieces_at(self, place: Place) -> list[int]:
        """The pieces of the boundary that an equation's place names."""
        extent = self.geometry.in_space(place)
        spans = np.array([span if isinstance(span, tuple) else (span, span) for span in extent])
        low, high = self.geometry.unit(spans.T)
        points = self.points[self.corners(self.facets)]
        held = ((points > low - CLOSE) & (points < high + CLOSE)).all((1, 2))
        if place.part:
            held &= self.inside(place.part)[self.facets[:, 0]]
        found = set(self.pieces.tolist()) - set(self.pieces[~held].tolist())
        if not place.boundary:
            return sorted(found)
        named = {piece for name in place.boundary if name != REST for piece in self.outer[name]}
        if REST in place.boundary:
            named |= found - {piece for other in place.taken for piece in self.pieces_at(other)}
        return sorted(found & named)

    def describe(self, piece: int) -> str:
        points = self.points[self.corners(self.facets[self.pieces == piece])].reshape(-1, self.dimensions)
        low, high = self.geometry.physical(np.round([points.min(0), points.max(0)], 9))
        ranges = [
            f"{name} = {a:.4g}" if b - a < CLOSE * self.geometry.length else f"{name} from {a:.4g} to {b:.4g}"
            for name, a, b in zip(self.geometry.bounds, low, high, strict=True)
        ]
        parts = [f"'{name}'" for name, pieces in self.outer.items() if piece in pieces and name != "domain"]
        return f"the boundary{' on ' if parts else ''}{' and '.join(parts)} with {' and '.join(ranges)}"

    def _labels(self) -> Labels:
        """Every cell and piece is wholly in or out of a part, so that one point of it tells which."""
        geometry, size = self.geometry, self.dimensions + 1
        # Off centre, since a facet's middle is where a round part would touch it.
        weights = np.array([np.insert(np.sqrt(np.arange(1, size)), i, 0) for i in range(size)] + [[1] * size])
        mesh = self.curved(FITTING_DEGREE)
        position = ngsolve.CF((ngsolve.x, ngsolve.y, ngsolve.z)[: self.dimensions])
        points = position(mapped(mesh, weights / weights.sum(1, keepdims=True))).reshape(
            len(self), size + 1, -1
        )
        inner: dict[str, list[int]] = {name: [] for name in geometry.parts}
        outer: dict[str, list[int]] = {name: [] for name in geometry.parts}
        for cell in np.unique(self.cells).tolist():
            centre = points[np.argmax(self.volumes * (self.cells == cell)), -1]
            for name, part in geometry.parts.items():
                if geometry.within(part, centre):
                    inner[name].append(cell)
        areas = measures(self.points[self.corners(self.facets)])
        for piece in np.unique(self.pieces).tolist():
            facet = np.argmax(areas * (self.pieces == piece))
            reach = FIT * areas[facet] ** (1 / (self.dimensions - 1))
            for name, part in geometry.parts.items():
                on_facet, corners = points[tuple(self.facets[facet])], self.corners(self.facets[[facet]])[0]
                if geometry.from_surface(part, on_facet) < reach and all(
                    geometry.from_surface(part, corner) < CLOSE for corner in self.points[corners]
                ):
                    outer[name].append(piece)
        return Labels(inner, outer)


def measures(corners: np.ndarray) -> np.ndarray:
    """The length, area or volume of each straight simplex, (simplices, corners, dimensions)."""
    edges = corners[:, 1:] - corners[:, :1]
    return np.sqrt(np.abs(np.linalg.det(edges @ edges.swapaxes(1, 2)))) / math.factorial(edges.shape[1])
