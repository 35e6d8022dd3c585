"""Moving one mesh onto each case's shape, in two dimensions.

Corners go to where their curves now cross, and the nodes between them slide along their curves. The interior
follows by a harmonic extension in which small elements are stiff (Stein, Tezduyar and Benney, 2003).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ngsolve
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.linalg import splu

from opnet.errors import UserError
from opnet.problem.expression import Leaf, name_of
from opnet.problem.inputs import Sample
from opnet.solvers.elements.curves import Curve, curves
from opnet.solvers.elements.lagrange import Lagrange, mapped
from opnet.solvers.elements.mesh import Mesh, measures
from opnet.solvers.elements.solids import CLOSE, Geometry
from opnet.solvers.solver import Unsolved

#: Gauss-Newton steps towards a crossing, and the distance at which it counts as found.
STEPS, FOUND = 40, 1e-12
#: An element that is squeezed to this share of its area anywhere is spoilt.
SQUEEZED = 0.01
#: The stages in which a mesh may be moved, each with the share of their area that elements must keep.
STAGES = {1: 0.15, 3: 0.05, 10: SQUEEZED}
#: An element's stiffness is its area to minus this power.
STIFFENING = 0.5
#: A moved mesh has each part's area to this share.
FILLED = 1e-4


class Edge(NamedTuple):
    """A piece of a curve: its nodes, and the vertices at its ends, each with their parameters."""

    curve: int
    nodes: np.ndarray
    parameters: np.ndarray
    ends: np.ndarray
    end_parameters: np.ndarray


class Motion:
    """A displacement is (2, coefficients), in the mesh's own basis. It is made in so many `stages`."""

    def __init__(self, mesh: Mesh, curved: Any, basis: Lagrange, stages: int) -> None:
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

        u, v = basis.space.TnT()
        self.stiffness = ngsolve.GridFunction(ngsolve.H1(curved, order=1))
        self.form = ngsolve.BilinearForm(self.stiffness * ngsolve.grad(u) * ngsolve.grad(v) * ngsolve.dx)
        self.stages = stages
        #: The last displacement that was found usable. A march loads the same one at every time.
        self.checked: np.ndarray | None = None
        self.field = ngsolve.GridFunction(ngsolve.VectorH1(curved, order=self.degree))
        self.points = mapped(curved, basis.barycentric)
        self.determinant = ngsolve.Det(ngsolve.specialcf.JacobianMatrix(2))
        self.unmoved = self.determinant(self.points)
        curved.SetDeformation(self.field)
        self.first_extension = self._extension(np.zeros((len(self.held), 2)))

    def _extension(self, moved: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From a further move of the held coefficients to that of the others, on the mesh so `moved`."""
        mesh = self.mesh
        self.field.vec.FV().NumPy()[:] = moved.T.ravel()
        areas = measures((mesh.points + moved[: len(mesh.points)])[mesh.vertices])
        self.stiffness.vec.FV().NumPy()[:] = np.bincount(
            mesh.vertices.ravel(), np.repeat(areas**-STIFFENING, 3)
        ) / np.bincount(mesh.vertices.ravel())
        rows = csr_array(tuple(map(np.array, self.form.Assemble().mat.CSR())), shape=(len(moved),) * 2)[
            ~self.held
        ]
        pull, factors = (
            rows[:, self.held],
            splu(
                rows[:, ~self.held].tocsc(),
                "MMD_AT_PLUS_A",
                diag_pivot_thresh=0,
                options={"SymmetricMode": True},
            ),
        )
        return lambda change: factors.solve(-(pull @ change))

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
        return np.stack([self._displacement(own) for own in self._scalars(sample)])

    def follows(self, sample: Sample, least: float) -> bool:
        """Whether the mesh can be moved to these cases. It must then fill each one's own geometry."""
        mesh, middle = self.mesh, self.mesh.geometry
        for scalars in {tuple(own.values()): own for own in self._scalars(sample)}.values():
            geometry, displacement = Geometry(middle.problem, scalars), self._displacement(scalars)
            same = np.isfinite(displacement).all() and len(geometry.pieces.wires) == len(middle.pieces.wires)
            if same and not self.move(displacement, least):
                return False
            if same:
                areas = ngsolve.Integrate(1, self.curved, order=2 * self.degree, element_wise=True).NumPy()
                wanted = [geometry.size(geometry.whole * part) for part in geometry.parts.values()]
                same = np.allclose(
                    [areas[mesh.inside(name)].sum() for name in geometry.parts], wanted, FILLED, 0
                )
            if not same:
                raise UserError(
                    f"The shape's topology{geometry.case} is not what it is{middle.case}: parts meet or come "
                    "apart. Narrow those ranges, or train one run for each topology."
                )
        return True

    def _displacement(self, scalars: Mapping[Leaf, float]) -> np.ndarray:
        geometry, moved = self.mesh.geometry, np.zeros((len(self.held), 2))
        for stage in range(1, self.stages + 1):
            share = stage / self.stages
            between = {
                leaf: start + share * (scalars[leaf] - start) for leaf, start in geometry.scalars.items()
            }
            change = self._on_curves(curves(geometry, between))[self.held] - moved[self.held]
            if not np.isfinite(change).all():
                return np.full_like(moved.T, np.nan)
            extension = self._extension(moved) if stage > 1 else self.first_extension
            moved[~self.held] += extension(change)
            moved[self.held] += change
        return moved.T

    def _on_curves(self, moved: list[Curve]) -> np.ndarray:
        """The coefficients of a displacement that is right on every curve."""
        corners = {vertex: self._crossing(vertex, moved) for vertex in self.crossings}
        nodal = np.zeros_like(self.basis.positions)
        for edge in self.edges:
            curve, t = moved[edge.curve], edge.parameters
            if len(edge.ends):
                slides = curve.parameter(np.array([corners[end] for end in edge.ends])) - edge.end_parameters
                slides = (slides + np.pi) % (2 * np.pi) - np.pi if curve.round else slides
                t = t + np.interp(t, edge.end_parameters, slides)
            nodal[edge.nodes] = curve.at(t) - self.curves[edge.curve].at(edge.parameters)
        return self.basis.coefficients @ nodal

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

    def move(self, displacement: np.ndarray | None, least: float = SQUEEZED) -> bool:
        """Whether every element keeps a usable shape. None puts the mesh back."""
        present = self.field.vec.FV().NumPy()
        if self.checked is not None and displacement is self.checked:
            present[:] = self.checked.ravel()
            return True
        present[:] = 0 if displacement is None else displacement.ravel()
        usable = bool((self.determinant(self.points) / self.unmoved > least).all())
        self.checked = displacement if usable else None
        return usable

    def at_nodes(self, displacement: np.ndarray) -> np.ndarray:
        self.field.vec.FV().NumPy()[:] = displacement.ravel()
        return self.basis.gather(self.field(self.points))


def stages_for(mesh: Mesh, degree: int, corners: Sample) -> int:
    """The fewest stages that take the mesh to the corners of the ranges."""
    curved = mesh.curved(degree)
    motion = Motion(mesh, curved, Lagrange(curved, mesh.vertices, degree), 1)
    for stages, least in STAGES.items():
        motion.stages = stages
        if motion.follows(corners, least):
            return stages
    names = " and ".join(name_of(leaf) for leaf in mesh.geometry.scalars)
    raise Unsolved(f"one mesh cannot be stretched to all of its shapes; narrow the range of {names}")
