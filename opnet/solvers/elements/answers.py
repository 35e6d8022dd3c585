"""Solved cases in the form that the rest of opnet reads: by their values at the mesh's nodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from opnet.geometry.domain import REST, Place
from opnet.numerics.simplices import ElementValues, Simplices
from opnet.numerics.subsample import subsample
from opnet.problem.equations import named_boundary
from opnet.solvers.elements.discretisation import Case, Discretisation
from opnet.solvers.elements.lagrange import Lagrange, numbered

#: Each axis is described by no more positions than this.
MOST_NODES = 256


class Nodal(NamedTuple):
    """A solved case: each output as (times, nodes), the `positions` that its `Case` has, and its error."""

    values: Sequence[np.ndarray]
    positions: np.ndarray
    error: float


class Answers:
    """Its nodes are the basis's, except that each material has its own."""

    def __init__(self, equations: Discretisation) -> None:
        mesh, basis, problem = equations.mesh, equations.basis, equations.system.problem
        self.equations, self.outputs = equations, problem.outputs
        self.mesh, self.basis = mesh, basis
        self.nodes = numbered(mesh.vertices, basis.lattice, mesh.cells).ravel()
        _, self.first, self.counts = np.unique(self.nodes, return_index=True, return_counts=True)
        #: For each node, the same one in the basis, where materials share their nodes.
        self.joined = basis.nodes.ravel()[self.first]

        whole = [(low, high) for low, high in problem.domain.values()]
        pieces = {
            **mesh.outer,
            REST: mesh.pieces_at(Place(whole, (REST,), taken=named_boundary(problem.equations))),
        }
        self.simplices = Simplices(
            equations.degree,
            torch.from_numpy(self.nodes.reshape(len(mesh), -1)),
            torch.from_numpy(mesh.facets),
            {
                name: torch.from_numpy(np.flatnonzero(np.isin(mesh.pieces, own)))
                for name, own in pieces.items()
            },
            {name: torch.from_numpy(np.flatnonzero(mesh.inside(name))) for name in mesh.inner},
            equations.system.time,
        )
        axes = [torch.from_numpy(own).unique() for own in mesh.geometry.physical(mesh.points.round(12)).T]
        self.axes = [own[subsample(len(own), MOST_NODES)] for own in axes]

    def values(self, equations: Discretisation, cases: Iterable[Case], states: np.ndarray) -> np.ndarray:
        """(outputs, states, nodes), from (states, 1 + rates, size).

        A formula, such as a stress, is averaged where elements meet.
        """
        if not equations.system.explicit:
            return np.stack([states[:, 0, block] @ own.T for own, block in self._evaluations])
        found = equations.along(cases, states, equations.nodes).transpose(2, 0, 1)
        return np.array([[np.bincount(self.nodes, own) for own in output] for output in found]) / self.counts

    def read(self, equations: Discretisation, case: Case, state: np.ndarray, error: float = 0.0) -> Nodal:
        """A steady case."""
        return Nodal(list(self.values(equations, [case], state[None, None])), case.positions, error)

    @cached_property
    def _evaluations(self) -> list[tuple[csr_array, slice]]:
        """For each output, the matrix that gives its values, and the coefficients that it takes."""
        equations = self.equations
        matrices = {own: own.evaluation(self.basis.barycentric, self.first) for own in set(equations.bases)}
        places = map(equations.names.index, self.outputs)
        return [(matrices[equations.bases[i]], equations.blocks[i]) for i in places]

    def states(self, values: Mapping[str, Tensor]) -> np.ndarray:
        """The other way: from each output as (cases, nodes), to (cases, coefficients)."""
        pairs = zip(self.equations.names, self.equations.bases, strict=True)
        return np.hstack([values[name].numpy() @ self._interpolations[basis].T for name, basis in pairs])

    @cached_property
    def _interpolations(self) -> dict[Lagrange, csr_array]:
        elements, degree = self.simplices.elements.numpy(), self.simplices.degree
        return {basis: basis.interpolation(elements, degree) for basis in set(self.equations.bases)}

    def positions(self, cases: Sequence[Nodal | None]) -> Tensor:
        """(1 or cases, nodes, dimensions). A case that is missing has the mesh at rest."""
        moved = cases if self.equations.motion else [None]
        positions = np.stack([own.positions if own else self.basis.positions for own in moved])
        return torch.from_numpy(self.mesh.geometry.physical(positions[:, self.joined]))

    def on_mesh(self, cases: Sequence[Nodal | None]) -> ElementValues:
        """Steady cases together."""
        missing = np.full((len(self.outputs), 1, len(self.first)), np.nan)
        values = torch.from_numpy(np.concatenate([own.values if own else missing for own in cases], axis=1))
        return ElementValues(
            self.simplices, self.positions(cases), dict(zip(self.outputs, values, strict=True))
        )
