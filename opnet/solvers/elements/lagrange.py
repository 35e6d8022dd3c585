"""From values at Lagrange nodes to the coefficients of NGSolve's hierarchical basis."""

from __future__ import annotations

from typing import Any

import ngsolve
import numpy as np
import torch
from scipy.sparse import csr_array

from opnet.numerics.simplices import lagrange, lattice

#: An entry of one of an element's matrices that is smaller than this is a zero.
ROUNDING = 1e-9


def numbered(vertices: np.ndarray, weights: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """(elements, places): one number for each place, shared by the elements of one label that meet there.

    A place is given by integer `weights` on an element's vertices, and is recognised by a 64-bit hash.
    """
    keys = np.random.default_rng(0).integers(2**63, size=vertices.max() + 1, dtype=np.uint64)
    hashes = keys[vertices] @ weights.T.astype(np.uint64)
    if labels is not None:
        hashes += labels[:, None].astype(np.uint64)
    _, first, inverse = np.unique(hashes.ravel(), return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse].reshape(hashes.shape)


def mapped(mesh: Any, barycentric: np.ndarray) -> np.ndarray:
    """The same points in every element, in the form at which NGSolve evaluates."""
    rule = ngsolve.IntegrationRule([tuple(row[:-1]) for row in barycentric], [1.0] * len(barycentric))
    return mesh.MapToAllElements(rule, ngsolve.VOL)


def _rows(entries: np.ndarray, columns: np.ndarray, width: int) -> csr_array:
    """A matrix from each row's entries and their columns."""
    kept = np.abs(entries) > ROUNDING
    return csr_array((entries[kept], columns[kept], np.append(0, kept.sum(1).cumsum())), (len(kept), width))


class Lagrange:
    """A continuous space and its nodes. `coefficients` is the matrix that takes the values at the nodes."""

    def __init__(self, mesh: Any, vertices: np.ndarray, degree: int) -> None:
        self.space = ngsolve.H1(mesh, order=degree)
        self.lattice = lattice(mesh.dim, degree).numpy()
        self.barycentric = self.lattice / degree
        self.nodes = numbered(vertices, self.lattice)
        #: For each node, one of its places among all the elements' nodes.
        self.first = np.unique(self.nodes, return_index=True)[1]
        self.positions = self.gather(
            ngsolve.CF((ngsolve.x, ngsolve.y, ngsolve.z)[: mesh.dim])(mapped(mesh, self.barycentric))
        )

        # An element's basis depends only on the order of its vertices' numbers.
        _, examples, kinds = np.unique(vertices.argsort(1), axis=0, return_index=True, return_inverse=True)
        self.examples, self.kinds = examples.tolist(), kinds
        inverses = np.linalg.inv(self._vandermonde(self.barycentric))
        numbers = [self.space.GetDofNrs(ngsolve.ElementId(element)) for element in range(len(vertices))]
        self.numbers = np.array(numbers)
        element, local = np.divmod(np.unique(self.numbers, return_index=True)[1], len(self.lattice))
        self.coefficients = _rows(inverses[kinds[element], local], self.nodes[element], len(self.first))

    def _vandermonde(self, barycentric: np.ndarray) -> np.ndarray:
        """(kinds of element, places, functions)."""
        kinds = (self.space.GetFE(ngsolve.ElementId(element)) for element in self.examples)
        return np.array([[np.array(own.CalcShape(*row[:-1])) for row in barycentric] for own in kinds])

    def evaluation(self, barycentric: np.ndarray, chosen: np.ndarray) -> csr_array:
        """The matrix from coefficients to values at some of these places, numbered through all elements."""
        element, place = np.divmod(chosen, len(barycentric))
        entries = self._vandermonde(barycentric)[self.kinds[element], place]
        return _rows(entries, self.numbers[element], self.space.ndof)

    def interpolation(self, elements: np.ndarray, degree: int) -> csr_array:
        """The matrix to coefficients from values at the nodes of this degree, which `elements` numbers."""
        element, place = np.divmod(self.first, len(self.lattice))
        table = lagrange(torch.from_numpy(self.barycentric), degree).numpy()
        return self.coefficients @ _rows(table[place], elements[element], elements.max() + 1)

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Values at the nodes, from a row for each node of each element in turn."""
        return values[self.first]

    def integrals(self) -> np.ndarray:
        return np.array(ngsolve.LinearForm(self.space.TestFunction() * ngsolve.dx).Assemble().vec)

    def on_facets(self, facets: np.ndarray) -> np.ndarray:
        element, opposite = facets.T
        return np.unique(self.nodes[element][self.lattice.T[opposite] == 0])

    def determined_by(self, nodes: np.ndarray) -> np.ndarray:
        """Which coefficients depend on the values at these nodes alone."""
        others = np.ones(len(self.first))
        others[nodes] = 0
        return abs(self.coefficients) @ others == 0
