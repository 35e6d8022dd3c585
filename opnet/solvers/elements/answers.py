"""Solved cases in the forms that the rest of opnet reads: on the mesh's nodes, and at any points."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from opnet.fields import Field, Fields, Points
from opnet.geometry.domain import REST, Place
from opnet.numerics.simplices import ElementValues, Simplices, lagrange
from opnet.numerics.subsample import subsample
from opnet.problem.equations import named_boundary
from opnet.solvers.elements.discretisation import Case, Discretisation
from opnet.solvers.elements.lagrange import numbered

#: Each axis is described by no more positions than this.
MOST_NODES = 256
#: Points are evaluated so many at a time.
BATCH = 2**15


class Answers:
    """Where elements meet, a node has the mean of their values. Only derivatives differ between them."""

    def __init__(self, equations: Discretisation) -> None:
        mesh, basis, problem = equations.mesh, equations.basis, equations.system.problem
        self.mesh, self.basis, self.curved = mesh, basis, mesh.curved(equations.degree)
        self.nodes = numbered(mesh.vertices, basis.lattice, mesh.cells).ravel()
        self.counts = np.bincount(self.nodes)
        #: For each node, the same one in the basis, where materials share their nodes.
        self.joined = basis.nodes.ravel()[np.unique(self.nodes, return_index=True)[1]]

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

    def of(self, equations: Discretisation, case: Case, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A case's values, (outputs, nodes), and its nodes' positions."""
        equations.load(case)
        return self.averaged(equations, state), self.positions(case)

    def on_mesh(self, equations: Discretisation, solved: Iterable[tuple[Case, np.ndarray]]) -> ElementValues:
        found = [self.of(equations, case, state) for case, state in solved]
        values, positions = (torch.from_numpy(np.stack(own)) for own in zip(*found, strict=True))
        outputs = dict(zip(equations.system.problem.outputs, values.unbind(1), strict=True))
        return ElementValues(self.simplices, positions[: None if equations.motion else 1], outputs)

    def averaged(self, equations: Discretisation, state: np.ndarray) -> np.ndarray:
        values = equations.values(state, equations.nodes)
        return np.stack([np.bincount(self.nodes, own) for own in values.T]) / self.counts

    def positions(self, case: Case | None = None) -> np.ndarray:
        return self.mesh.geometry.physical((case or self.basis).positions)[self.joined]

    def fields(self, solved: ElementValues) -> Fields:
        """NaN outside the shape. Derivatives take each element as straight, as it is on a box."""

        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            if self.mesh.geometry.scalars:
                raise ValueError("Cases whose shapes differ are read from their mesh.")
            positions = torch.stack(torch.broadcast_tensors(*points.scattered().coords), -1).double().numpy()
            found = {}
            for field in wanted:
                values = solved.values[field.name]
                rows = [values] if points.shared else values.split(1)
                parts = [
                    self._at(own, place, field.orders) for own, place in zip(rows, positions, strict=True)
                ]
                found[field] = torch.cat(parts).reshape(len(values), *points.shape)
            return found

        return fields

    def _at(self, values: Tensor, positions: np.ndarray, orders: Sequence[int]) -> Tensor:
        mesh, parts = self.mesh, []
        for start in range(0, len(positions), BATCH):
            places = self.curved(*mesh.geometry.unit(positions[start : start + BATCH]).T)
            elements = places["nr"].clip(0)
            reference = np.stack([places[name] for name in "xyz"[: mesh.dimensions]], 1)
            barycentric = torch.from_numpy(np.column_stack([reference, 1 - reference.sum(1)]))
            weights = self._weights(barycentric, elements, orders).detach()
            weights[places["nr"] < 0] = torch.nan
            nodes = self.simplices.elements[elements]
            parts.append(
                torch.nn.functional.embedding_bag(nodes, values.T, mode="sum", per_sample_weights=weights)
            )
        return torch.cat(parts).T

    def _weights(self, barycentric: Tensor, elements: np.ndarray, orders: Sequence[int]) -> Tensor:
        """Each node's polynomial at the points, or a derivative of it."""
        if not any(orders):
            return lagrange(barycentric, self.simplices.degree)
        corners = self.mesh.geometry.physical(self.mesh.points[self.mesh.vertices[elements]])
        axis = int(np.flatnonzero(orders)[0])
        slopes = np.linalg.inv(np.concatenate([corners, np.ones_like(corners[..., :1])], -1))[:, axis]
        lower = [order - (other == axis) for other, order in enumerate(orders)]
        lowered = partial(self._weights, elements=elements, orders=lower)
        return torch.autograd.functional.jvp(
            lowered, barycentric, torch.from_numpy(slopes), create_graph=True
        )[1]
