"""Moving one mesh onto each case's shape, in two dimensions.

Corners go to where their curves now cross, and the nodes between them slide along their curves. The interior
follows by a harmonic extension in which small elements are stiff (Stein, Tezduyar and Benney, 2003).
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import ngsolve
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import splu

from opnet.errors import UserError
from opnet.problem.expression import Leaf, name_of
from opnet.problem.inputs import Sample
from opnet.solvers.elements.lagrange import Lagrange, mapped
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.solids import CLOSE, Geometry, outline
from opnet.solvers.solver import Unsolved

#: Gauss-Newton steps towards a crossing, and the distance at which it counts as found.
STEPS, FOUND = 40, 1e-12
#: An element that is squeezed to this share of its area anywhere is spoilt.
SQUEEZED = 0.02
#: A moved mesh has each part's area to this share.
FILLED = 1e-4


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


class Motion:
    """A displacement is (2, coefficients), in the mesh's own basis."""

    def __init__(self, mesh: Mesh, curved: Any, basis: Lagrange) -> None:
        self.mesh, self.curved, self.basis, self.degree = mesh, curved, basis, basis.space.globalorder
        self.curves = curves(mesh.geometry, mesh.geometry.scalars)
        self.edges = [
            self._edge(mesh.seams[mesh.seam_pieces == piece]) for piece in np.unique(mesh.seam_pieces)
        ]
        self.crossings = {
            int(end): [i for i, curve in enumerate(self.curves) if curve.passes(mesh.points[end])]
            for edge in self.edges
            for end in edge.ends
        }
        pinned = [np.abs(basis.positions - point).max(1).argmin() for point in mesh.geometry.points]
        self.held = basis.determined_by(
            np.concatenate([np.array(pinned, int), *(e.nodes for e in self.edges)])
        )

        areas = np.bincount(mesh.vertices.ravel(), np.repeat(mesh.volumes, 3)) / np.bincount(
            mesh.vertices.ravel()
        )
        area = ngsolve.GridFunction(ngsolve.H1(curved, order=1))
        area.vec.FV().NumPy()[:] = areas
        u, v = basis.space.TnT()
        form = ngsolve.BilinearForm(
            ngsolve.grad(u) * ngsolve.grad(v) / ngsolve.sqrt(area) * ngsolve.dx
        ).Assemble()
        rows = csr_array(tuple(map(np.array, form.mat.CSR())), shape=(len(self.held),) * 2)[~self.held]
        self.pull = rows[:, self.held]
        self.factors = splu(rows[:, ~self.held].tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0)

        self.field = ngsolve.GridFunction(ngsolve.VectorH1(curved, order=self.degree))
        self.points = mapped(curved, basis.barycentric)
        self.determinant = ngsolve.Det(ngsolve.specialcf.JacobianMatrix(2))
        self.unmoved = self.determinant(self.points)
        curved.SetDeformation(self.field)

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

    def _scalars(self, sample: Sample) -> list[dict[Leaf, float]]:
        sensors = {leaf: sample.sensors[name_of(leaf)] for leaf in self.mesh.geometry.scalars}
        return [{leaf: float(values[i]) for leaf, values in sensors.items()} for i in range(len(sample))]

    def displacements(self, sample: Sample) -> np.ndarray:
        """NaN for a case in which the shape's curves do not meet as they do in the mesh."""
        return np.stack(
            [self._displacement(curves(self.mesh.geometry, own)) for own in self._scalars(sample)]
        )

    def check(self, sample: Sample) -> None:
        """Refuse unless, in each case, the moved mesh fills each part of that case's own geometry."""
        mesh, middle = self.mesh, self.mesh.geometry
        for scalars in {tuple(own.values()): own for own in self._scalars(sample)}.values():
            geometry, displacement = (
                Geometry(middle.problem, scalars),
                self._displacement(curves(middle, scalars)),
            )
            usable = self.move(displacement)
            same = np.isfinite(displacement).all() and len(geometry.pieces.wires) == len(middle.pieces.wires)
            if same and usable:
                areas = ngsolve.Integrate(1, self.curved, order=2 * self.degree, element_wise=True).NumPy()
                wanted = [geometry.size(geometry.whole * part) for part in geometry.parts.values()]
                found = [areas[mesh.inside(name)].sum() for name in geometry.parts]
                same = np.allclose(found, wanted, rtol=FILLED, atol=0)
            if not same:
                raise UserError(
                    f"The shape's topology{geometry.case} is not what it is{middle.case}: parts meet or come "
                    "apart. Narrow those ranges, or train one run for each topology."
                )
            if not usable:
                raise Unsolved(
                    f"one mesh cannot be stretched to its shape{geometry.case}; narrow those ranges"
                )

    def _displacement(self, moved: list[Curve]) -> np.ndarray:
        corners = {vertex: self._crossing(vertex, moved) for vertex in self.crossings}
        nodal = np.zeros_like(self.basis.positions)
        for edge in self.edges:
            curve, t = moved[edge.curve], edge.parameters
            if len(edge.ends):
                slides = curve.parameter(np.array([corners[end] for end in edge.ends])) - edge.end_parameters
                slides = (slides + np.pi) % (2 * np.pi) - np.pi if curve.round else slides
                t = t + np.interp(t, edge.end_parameters, slides)
            nodal[edge.nodes] = curve.at(t) - self.curves[edge.curve].at(edge.parameters)
        coefficients = self.basis.coefficients @ nodal
        coefficients[~self.held] = self.factors.solve(-(self.pull @ coefficients[self.held]))
        return coefficients.T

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

    def move(self, displacement: np.ndarray | None) -> bool:
        """Whether every element keeps a usable shape. None puts the mesh back."""
        self.field.vec.FV().NumPy()[:] = 0 if displacement is None else displacement.ravel()
        return bool((self.determinant(self.points) / self.unmoved > SQUEEZED).all())

    def at_nodes(self, displacement: np.ndarray) -> np.ndarray:
        self.field.vec.FV().NumPy()[:] = displacement.ravel()
        return self.basis.gather(self.field(self.points))
