"""Moving one mesh onto each case's shape.

The nodes on its sides stay on them. The interior follows by a harmonic extension in which small elements are
stiff (Stein, Tezduyar and Benney, 2003).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ngsolve
import numpy as np

from opnet.errors import UserError
from opnet.problem.expression import Leaf, name_of
from opnet.problem.inputs import Sample
from opnet.solvers.elements.curves import Edges
from opnet.solvers.elements.factors import as_csr
from opnet.solvers.elements.lagrange import Lagrange, mapped
from opnet.solvers.elements.mesh import Mesh, measures
from opnet.solvers.elements.solids import Geometry
from opnet.solvers.elements.surfaces import Faces
from opnet.solvers.solver import Unsolved

#: An element that is squeezed to this share of its area anywhere is spoilt.
SQUEEZED = 0.01
#: The stages in which a mesh may be moved, each with the share of their area that elements must keep.
STAGES = {1: 0.15, 3: 0.05, 10: SQUEEZED}
#: A curved side may pinch a tetrahedron's edge at rest. Below this share of its mean, that is allowed for.
PINCHED = 0.4
#: An element's stiffness is its area to minus this power.
STIFFENING = 0.5
#: A moved mesh has each part's area or volume to this share.
FILLED = {2: 1e-4, 3: 5e-3}


class Motion:
    """A displacement is (dimensions, coefficients) in the mesh's own basis, made in so many `stages`."""

    def __init__(self, mesh: Mesh, curved: Any, basis: Lagrange, stages: int) -> None:
        self.mesh, self.curved, self.basis, self.degree = mesh, curved, basis, basis.space.globalorder
        self.sides = Edges(mesh, basis) if mesh.dimensions == 2 else Faces(mesh, basis)
        pinned = [np.abs(basis.positions - point).max(1).argmin() for point in mesh.geometry.points]
        self.held = basis.determined_by(np.append(np.array(pinned, int), self.sides.nodes))

        u, v = basis.space.TnT()
        self.stiffness = ngsolve.GridFunction(ngsolve.H1(curved, order=1))
        self.form = ngsolve.BilinearForm(self.stiffness * ngsolve.grad(u) * ngsolve.grad(v) * ngsolve.dx)
        self.stages = stages
        #: The last displacement that was found usable. A march loads the same one at every time.
        self.checked: np.ndarray | None = None
        self.field = ngsolve.GridFunction(ngsolve.VectorH1(curved, order=self.degree))
        self.points = mapped(curved, basis.barycentric)
        self.evaluation = basis.evaluation(basis.barycentric, basis.first)
        self.determinant = ngsolve.Det(ngsolve.specialcf.JacobianMatrix(mesh.dimensions))
        unmoved = self.determinant(self.points).reshape(len(mesh), -1)
        self.means = unmoved.mean(1, keepdims=True)
        self.unmoved = unmoved / self.means
        curved.SetDeformation(self.field)
        self.first_extension = self._extension(np.zeros((len(self.held), mesh.dimensions)))

    def _extension(self, moved: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """From a further move of the held coefficients to that of the others, on the mesh so `moved`."""
        mesh = self.mesh
        self.field.vec.FV().NumPy()[:] = moved.T.ravel()
        areas = measures((mesh.points + moved[: len(mesh.points)])[mesh.vertices])
        self.stiffness.vec.FV().NumPy()[:] = np.bincount(
            mesh.vertices.ravel(), np.repeat(areas**-STIFFENING, mesh.dimensions + 1)
        ) / np.bincount(mesh.vertices.ravel())
        matrix, free = as_csr(self.form.Assemble()), ~self.held
        load, answer = self.form.mat.CreateColVector(), self.form.mat.CreateColVector()
        # In a solid, vertices move as if elements were straight: the harmonic function's slope is infinite at
        # a re-entrant edge, and would fold the coarse elements there.
        vertices = np.arange(len(free)) < len(mesh.points)
        groups = [vertices, ~vertices] if mesh.dimensions == 3 else [np.ones_like(free)]
        inverses = [
            self.form.mat.Inverse(ngsolve.BitArray((own & free).tolist()), "sparsecholesky") for own in groups
        ]
        pull = matrix[:, self.held]

        def extended(change: np.ndarray) -> np.ndarray:
            found = np.zeros(len(free))
            for group, inverse in zip(groups, inverses, strict=True):
                load.FV().NumPy()[:] = -(pull @ (change * group[self.held]))
                inverse.Mult(load, answer)
                found += answer.FV().NumPy()
            return found[free]

        return lambda changes: np.stack([extended(own) for own in changes.T], 1)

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
                    [areas[mesh.inside(name)].sum() for name in geometry.parts],
                    wanted,
                    FILLED[mesh.dimensions],
                    0,
                )
            if not same:
                raise UserError(
                    f"The shape's topology{geometry.case} is not what it is{middle.case}: parts meet or come "
                    "apart. Narrow those ranges, or train one run for each topology."
                )
        return True

    def _displacement(self, scalars: Mapping[Leaf, float]) -> np.ndarray:
        geometry, moved = self.mesh.geometry, np.zeros((len(self.held), self.mesh.dimensions))
        stages = [
            {leaf: start + share * (scalars[leaf] - start) for leaf, start in geometry.scalars.items()}
            for share in (stage / self.stages for stage in range(1, self.stages + 1))
        ]
        for stage, nodal in enumerate(self.sides.displacements(stages), start=1):
            change = (self.basis.coefficients @ nodal - moved)[self.held]
            if not np.isfinite(change).all():
                return np.full_like(moved.T, np.nan)
            extension = self._extension(moved) if stage > 1 else self.first_extension
            moved[~self.held] += extension(change)
            moved[self.held] += change
        return moved.T

    def move(self, displacement: np.ndarray | None, least: float = SQUEEZED) -> bool:
        """Whether every element keeps a usable shape. None puts the mesh back."""
        present = self.field.vec.FV().NumPy()
        if self.checked is not None and displacement is self.checked:
            present[:] = self.checked.ravel()
            return True
        present[:] = 0 if displacement is None else displacement.ravel()
        sizes = self.determinant(self.points).reshape(self.unmoved.shape) / self.means
        usable = bool((sizes > least * self.unmoved - (PINCHED - self.unmoved).clip(0)).all())
        self.checked = displacement if usable else None
        return usable

    def at_nodes(self, displacement: np.ndarray) -> np.ndarray:
        return self.evaluation @ displacement.T


def stages_for(mesh: Mesh, degree: int, corners: Sample) -> int:
    """The fewest stages that take the mesh to the corners of the ranges."""
    curved = mesh.curved(degree)
    motion = Motion(mesh, curved, Lagrange(curved, mesh.vertices, degree), 1)
    for stages, least in STAGES.items():
        motion.stages = stages
        if motion.follows(corners, least):
            return stages
    names = " and ".join(name_of(leaf) for leaf in mesh.geometry.scalars)
    raise Unsolved(
        "one mesh cannot be stretched to all of its shapes, as where their topology changes or parts nearly "
        f"meet; narrow the range of {names}"
    )
