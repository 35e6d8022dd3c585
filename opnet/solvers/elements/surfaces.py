"""The planes, spheres and cylinders on which a solid's faces lie, and how a mesh's nodes follow them.

Each node is first carried along with its primitive. Corners then go to where their surfaces now meet, and
that correction is spread along the creases and from there over the faces, as a harmonic function.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.linalg import spsolve

from opnet.problem.expression import Leaf
from opnet.solvers.elements.lagrange import Lagrange
from opnet.solvers.elements.mesh import Mesh, measures
from opnet.solvers.elements.solids import CLOSE, Geometry

#: Gauss-Newton steps onto the surfaces.
STEPS = 12
#: Surfaces that meet at a smaller angle than this are tangent.
TANGENT = 1e-4
#: A closed crease or face has no end to hold it, and is tied to its primitive this weakly.
TIE = 1e-9


class Surface(NamedTuple):
    """Points `origin + frame @ local` where `local[axes]` has norm `size`, or on one axis that value."""

    origin: np.ndarray
    frame: np.ndarray
    axes: list[int]
    size: float

    def local(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin) @ np.linalg.inv(self.frame).T

    def level(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The signed distance of each point, and its gradient."""
        local, rows = self.local(points)[:, self.axes], np.linalg.inv(self.frame)[self.axes]
        height = local[:, 0] if len(self.axes) == 1 else np.linalg.norm(local, axis=1)
        slopes = (np.ones_like(local) if len(self.axes) == 1 else local) @ rows
        lengths = np.linalg.norm(slopes, axis=1).clip(CLOSE)
        return (height - self.size) * (1 if len(self.axes) == 1 else height) / lengths, slopes / lengths[
            :, None
        ]

    def holds(self, points: np.ndarray) -> bool:
        """Whether they are all on it, and about within its primitive."""
        near = (np.abs(self.local(points)) < 1 + CLOSE / np.linalg.norm(self.frame, axis=0)).all()
        return bool(near and np.abs(self.level(points)[0]).max() < CLOSE)


def surfaces(geometry: Geometry, scalars: Mapping[Leaf, float]) -> list[Surface]:
    found = []
    for primitive in geometry.primitives:
        points, radii = geometry.numbers(primitive, scalars)
        centre, half = points.mean(0), (points[-1] - points[0]) / 2
        if primitive.kind == "ball":
            found.append(Surface(centre, radii[0] * np.eye(3), [0, 1, 2], 1.0))
        elif primitive.kind == "block":
            found += [Surface(centre, np.diag(half), [axis], end) for axis in range(3) for end in (-1.0, 1.0)]
        else:
            # The frame turns smoothly with the axis, from where that is at rest.
            at_rest = np.ptp(geometry.numbers(primitive, geometry.scalars)[0], axis=0)
            across = np.cross(half, np.eye(3)[at_rest.argmin()])
            radial = [radii[0] * own / np.linalg.norm(own) for own in (across, np.cross(half, across))]
            frame = np.column_stack([*radial, half])
            found += [Surface(centre, frame, axes, end) for axes, end in (([0, 1], 1), ([2], -1), ([2], 1))]
    return found


class Faces:
    """The mesh's `nodes` that lie on its boundary or between its materials."""

    def __init__(self, mesh: Mesh, basis: Lagrange) -> None:
        self.mesh, self.basis, self.rest = mesh, basis, surfaces(mesh.geometry, mesh.geometry.scalars)
        self.triangles, self.nodes = mesh.corners(mesh.seams), basis.on_facets(mesh.seams)
        #: Which surfaces each node is on, and the most curved of each triangle's, which carries it.
        self.on = np.zeros((len(basis.positions), len(self.rest)), dtype=bool)
        self.carriers = np.zeros(len(self.triangles), dtype=int)
        for piece in np.unique(mesh.seam_pieces):
            own = mesh.seam_pieces == piece
            vertices, nodes = mesh.points[self.triangles[own].ravel()], basis.on_facets(mesh.seams[own])
            held = [i for i, surface in enumerate(self.rest) if surface.holds(vertices)]
            # A flat piece may have all its vertices on a round surface too.
            misses = np.array([np.abs(self.rest[i].level(basis.positions[nodes])[0]).max() for i in held])
            held = [i for i, miss in zip(held, misses, strict=True) if miss < 2 * misses.min() + CLOSE]
            self.on[nodes[:, None], held], self.carriers[own] = True, held[0]
        self.vertex_nodes = np.zeros(len(mesh.points), dtype=int)
        self.vertex_nodes[mesh.vertices] = basis.nodes[:, :4]

        on_edges = np.unique(basis.nodes[:, np.count_nonzero(basis.lattice, axis=1) <= 2])
        self.edge_nodes, lower = np.intersect1d(on_edges, self.nodes), basis.determined_by(on_edges)
        self.from_edges = (
            basis.evaluation(basis.barycentric, basis.first)[:, lower] @ basis.coefficients[lower]
        )

        sides: dict[tuple[int, ...], dict[int, int]] = {}
        for triangle, piece, carrier in zip(self.triangles, mesh.seam_pieces, self.carriers, strict=True):
            for side in combinations(sorted(triangle), 2):
                sides.setdefault(side, {})[piece] = carrier
        creases = {side: own.values() for side, own in sides.items() if len(own) > 1}
        self.creases = np.array(list(creases), dtype=int).reshape(-1, 2)
        self.crease_carriers = np.array(
            [max(own, key=self._roundness) for own in creases.values()], dtype=int
        )
        self.corners = ~np.isin(np.bincount(self.creases.ravel(), minlength=len(mesh.points)), (0, 2))
        self.pinned = [np.abs(mesh.points - point).max(1).argmin() for point in mesh.geometry.points]
        self.corners[self.pinned] = True

    def _roundness(self, surface: int) -> tuple[int, float]:
        """Among planes, that of the smallest primitive counts as the roundest."""
        return len(self.rest[surface].axes), -abs(float(np.linalg.det(self.rest[surface].frame)))

    def displacements(self, stages: Sequence[Mapping[Leaf, float]]) -> Iterator[np.ndarray]:
        """At all the basis's nodes, after each stage. They are NaN where surfaces that met no longer do."""
        positions, before = self.basis.positions, self.rest
        for scalars in stages:
            after = surfaces(self.mesh.geometry, scalars)
            positions, before = positions + self._moves(positions, before, after), after
            yield positions - self.basis.positions

    def _moves(self, positions: np.ndarray, before: list[Surface], after: list[Surface]) -> np.ndarray:
        mesh, basis, points = self.mesh, self.basis, positions[self.vertex_nodes]
        maps = np.array([b.frame @ np.linalg.inv(a.frame) for a, b in zip(before, after, strict=True)])
        old, new = (np.array([own.origin for own in each]) for each in (before, after))

        def carried(places: np.ndarray, carriers: np.ndarray) -> np.ndarray:
            """The moves of (simplices, places, 3), each with its own surface."""
            return (places - old[carriers, None]) @ maps[carriers].mT + new[carriers, None] - places

        def projected(nodes: np.ndarray, moves: np.ndarray) -> np.ndarray:
            return self._projected(nodes, positions[nodes] + moves, after) - positions[nodes]

        shifts, settled = np.zeros_like(points), self.corners.copy()
        shifts[self.creases], shifts[self.pinned] = carried(points[self.creases], self.crease_carriers), 0
        shifts[settled] = projected(self.vertex_nodes[settled], shifts[settled])
        for simplices, carriers in ((self.creases, self.crease_carriers), (self.triangles, self.carriers)):
            if len(free := np.setdiff1d(simplices, np.flatnonzero(settled))):
                spread = _harmonic(points, simplices, carried(points[simplices], carriers), shifts, free)
                shifts[free], settled[free] = projected(self.vertex_nodes[free], spread), True

        moves = np.zeros_like(positions)
        for surface in sorted(set(self.carriers), key=self._roundness):
            elements, opposite = mesh.seams[self.carriers == surface].T
            carriers, vertices = np.full(len(elements), surface), mesh.vertices[elements]
            corrections = basis.barycentric @ (shifts[vertices] - carried(points[vertices], carriers))
            nodes, on_face = basis.nodes[elements], basis.lattice.T[opposite] == 0
            moves[nodes[on_face]] = (carried(positions[nodes], carriers) + corrections)[on_face]
        # An edge that bends takes the middle of its faces along, as the edge's own basis functions do.
        bends, edges = np.zeros_like(moves), self.edge_nodes
        bends[edges] = projected(edges, moves[edges]) - moves[edges]
        moves[self.nodes] = projected(self.nodes, (moves + self.from_edges @ bends)[self.nodes])
        return moves

    def _projected(self, nodes: np.ndarray, places: np.ndarray, onto: list[Surface]) -> np.ndarray:
        """The nearest places at which these nodes are as close to their surfaces as they are at rest."""
        if not np.isfinite(places).all():
            return places
        on = self.on[nodes]
        wanted = np.stack([own.level(self.basis.positions[nodes])[0] for own in self.rest], 1)
        for _ in range(STEPS):
            levels, slopes = (
                np.stack(each, 1) for each in zip(*(s.level(places) for s in onto), strict=True)
            )
            misses = on * (levels - wanted)
            if not np.abs(misses).max(initial=0) > CLOSE**2:
                break
            normals = on[..., None] * slopes
            damped = normals.mT @ normals + TANGENT**2 * np.eye(3)
            places = places - np.linalg.solve(damped, normals.mT @ misses[..., None])[..., 0]
        return np.where(np.abs(misses).max(1, keepdims=True) < CLOSE, places, np.nan)


def _harmonic(
    points: np.ndarray, simplices: np.ndarray, guesses: np.ndarray, shifts: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The `free` vertices' shifts whose slopes are nearest to the `guesses`'. Small simplices are stiff."""
    corners, size = points[simplices], simplices.shape[1]
    slopes = np.linalg.pinv(corners[:, 1:] - corners[:, :1]).mT
    slopes = np.concatenate([-slopes.sum(1, keepdims=True), slopes], 1)
    local = slopes @ slopes.mT * measures(corners)[:, None, None] ** (size == 2)
    local += TIE * local.max() * np.eye(size)
    rows, columns = np.repeat(simplices, size, 1), np.tile(simplices, size)
    matrix = coo_array((local.ravel(), (rows.ravel(), columns.ravel())), (len(points),) * 2).tocsr()
    loads, held = np.zeros_like(points), shifts.copy()
    np.add.at(loads, simplices, local @ guesses)
    held[free] = 0
    return spsolve(matrix[free][:, free], (loads - matrix @ held)[free]).reshape(-1, 3)
