"""The Jacobians with respect to a state and its rates, joined and factorised for any complex shift."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any, NamedTuple

import ngsolve
import numpy as np
from scipy.sparse import csc_array, csr_array, diags_array, eye_array
from scipy.sparse.linalg import splu

from opnet.solvers.elements.discretisation import Discretisation
from opnet.solvers.elements.factors import MOST_ENTRIES, PIVOT, ROUNDING, as_csr, lost
from opnet.solvers.elements.forms import mass


class Inverse(NamedTuple):
    solve: Callable[[np.ndarray], np.ndarray]
    entries: int


class Pencil:
    """`sum(shift**k * jacobians[k])`, on the coefficients that are not fixed."""

    def __init__(self, equations: Discretisation) -> None:
        self.equations, self.inverses = equations, dict[complex, Inverse]()
        self.entries: list[np.ndarray] = []

    def renew(self, state: np.ndarray) -> None:
        equations = self.equations
        equations.take(state)
        matrices = [as_csr(form.Assemble()) for form in equations.jacobians]
        equations.work += 10.0 * equations.size * len(equations.names) * len(equations.basis.lattice) ** 2
        # A form without terms has no entries at all.
        self.pattern = max(matrices, key=lambda own: own.nnz)
        self.entries = [own.data.copy() if own.nnz else np.zeros(self.pattern.nnz) for own in matrices]
        self.inverses.clear()
        free = np.flatnonzero(~equations.fixed)
        self.symmetric = not equations.system.multipliers and all(
            abs(own - own.T).max() <= ROUNDING * abs(own).max()
            for own in (m[free][:, free] for m in matrices)
        )

    def solve(self, shift: complex, right: np.ndarray) -> np.ndarray:
        """Raises `RuntimeError` if the matrix is plainly singular."""
        inverse = self.inverses.pop(shift, None) or self._factorised(shift)
        while len(self.inverses) > 3 and sum(own.entries for own in self.inverses.values()) > MOST_ENTRIES:
            del self.inverses[next(iter(self.inverses))]
        self.inverses[shift] = inverse
        self.equations.work += 8.0 * inverse.entries
        return inverse.solve(right)

    def undetermined(self) -> np.ndarray:
        """The coefficients that the last matrix leaves free."""
        shift, free = next(reversed(self.inverses)), np.flatnonzero(~self.equations.fixed)
        matrix = self._matrix(self._entries(shift))[free][:, free]
        largest = abs(matrix).max(axis=1).toarray().ravel()

        def solve(scaled: np.ndarray) -> np.ndarray:
            right = np.zeros(self.equations.size, dtype=complex)
            right[free] = largest * scaled
            return self.solve(shift, right)[free]

        return free[lost(diags_array(1 / largest) @ matrix, solve)]

    def _entries(self, shift: complex) -> np.ndarray:
        return reduce(lambda higher, own: shift * higher + own, self.entries[::-1]).astype(complex)

    def _matrix(self, entries: np.ndarray) -> csr_array:
        return csr_array((entries, self.pattern.indices, self.pattern.indptr), self.pattern.shape)

    def _factorised(self, shift: complex) -> Inverse:
        if not np.isfinite(entries := self._entries(shift)).all():
            raise RuntimeError("The Jacobian is not finite.")
        inverse = self._cholesky(entries) if self.symmetric else self._lu(entries)
        self.equations.work += (2.0 if self.symmetric else 8.0) * inverse.entries**2 / self.equations.size
        return inverse

    @cached_property
    def _complex_form(self) -> tuple[Any, Any]:
        """A form with the Jacobians' pattern, to hold complex entries, and the coefficients that are free."""
        equations = self.equations
        spaces = [ngsolve.H1(equations.curved, order=own, complex=True) for own in equations.degrees]
        form = ngsolve.BilinearForm(mass(ngsolve.FESpace(spaces))).Assemble()
        return form, ngsolve.BitArray((~equations.fixed).tolist())

    def _cholesky(self, entries: np.ndarray) -> Inverse:
        form, free = self._complex_form
        form.mat.AsVector().FV().NumPy()[:] = entries
        factors = form.mat.Inverse(free, inverse="sparsecholesky")
        given, answer = form.mat.CreateColVector(), form.mat.CreateColVector()

        def solve(right: np.ndarray) -> np.ndarray:
            given.FV().NumPy()[:] = right
            factors.Mult(given, answer)
            return answer.FV().NumPy().copy()

        return Inverse(solve, 2 * factors.nze)

    @cached_property
    def _order(self) -> tuple[np.ndarray, csc_array]:
        """The order of elimination, and the number of each entry of the matrix in that order, from 1.

        Each element's own coefficients go first, which gives a multiplier's empty diagonal its pivots.
        """
        equations, coupled = self.equations, self.equations.coupled
        graph = self._matrix(np.ones(self.pattern.nnz))[coupled][:, coupled]
        dominant = (graph + len(coupled) * eye_array(len(coupled))).tocsc()
        least_degree = splu(dominant, "MMD_AT_PLUS_A", options={"SymmetricMode": True}).perm_c.argsort()
        order = np.append(np.setdiff1d(np.flatnonzero(~equations.fixed), coupled), coupled[least_degree])
        return order, self._matrix(np.arange(1, self.pattern.nnz + 1))[order][:, order].tocsc()

    def _lu(self, entries: np.ndarray) -> Inverse:
        order, numbers = self._order
        largest = np.maximum.reduceat(np.abs(entries), self.pattern.indptr[:-1])[order]
        scaled = entries[numbers.data - 1] / largest[numbers.indices]
        matrix = csc_array((scaled, numbers.indices, numbers.indptr), numbers.shape)
        factors = splu(matrix, "NATURAL", PIVOT, relax=1, panel_size=4, options={"SymmetricMode": True})

        def solve(right: np.ndarray) -> np.ndarray:
            answer = np.zeros_like(right)
            answer[order] = factors.solve(right[order] / largest)
            return answer

        return Inverse(solve, factors.nnz)
