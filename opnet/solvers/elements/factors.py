"""The inverse of an assembled Jacobian, and what its factors show about the problem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ngsolve
import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import splu

#: A diagonal pivot is kept unless it is this much smaller than another, since swapping rows causes fill.
PIVOT = 1e-5
#: A solve that loses this share of a vector has a singular matrix.
LOST = 1e-4
#: A matrix is symmetric if it differs from its transpose by less than this share of each row.
ROUNDING = 1e-9
#: Factors that may serve again are kept up to so many entries in all.
MOST_ENTRIES = 2e7


def as_csr(form: Any) -> csr_array:
    """A view of an assembled form's matrix."""
    return csr_array(tuple(map(np.asarray, form.mat.CSR())), shape=(form.space.ndof,) * 2)


def lost(scaled: csr_array, solve: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Where a solve with this matrix, whose rows are of one size, does not recover a random vector."""
    sizes = 1 / abs(scaled).max(axis=0).toarray().ravel()
    wanted = sizes * np.random.default_rng(0).normal(size=len(sizes))
    return ~(np.abs(solve(scaled @ wanted) - wanted) / sizes < LOST)


class Factors:
    """It serves until the form is next assembled, and raises `RuntimeError` if that is plainly singular.

    Each element's own coefficients are eliminated first (static condensation), which leaves the `coupled`.
    A symmetric matrix is factorised by Cholesky's method if `cholesky`, and any other by SuperLU.
    """

    def __init__(self, form: Any, coupled: np.ndarray, cholesky: bool) -> None:
        self.form, self.coupled, size = form, coupled, form.space.ndof
        matrix = as_csr(form)[coupled][:, coupled]
        self.largest = abs(matrix).max(axis=1).toarray().ravel()
        if not (np.isfinite(self.largest).all() and self.largest.all()):
            raise RuntimeError("The Jacobian has a row that is empty or not finite.")
        self.matrix, probe = matrix, np.random.default_rng(0).normal(size=len(coupled))
        self.right, self.answer, self.term = (ngsolve.BaseVector(size) for _ in range(3))
        self.lu: Any = None
        if cholesky and (abs(matrix @ probe - probe @ matrix) < ROUNDING * self.largest).all():
            chosen = ngsolve.BitArray(np.isin(np.arange(size), coupled).tolist())
            self.cholesky = form.mat.Inverse(chosen, inverse="sparsecholesky")
            self.entries = 2 * self.cholesky.nze
            self.work = self.entries**2 / len(coupled)
        else:
            ordering = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
            self.lu = splu(self.scaled.tocsc(), diag_pivot_thresh=PIVOT, **ordering)
            self.entries = self.lu.nnz
            self.work = 2.0 * self.entries**2 / len(coupled)

    @property
    def scaled(self) -> csr_array:
        return diags_array(1 / self.largest) @ self.matrix

    def _condensed(self, vector: np.ndarray) -> np.ndarray:
        if self.lu:
            return self.lu.solve(vector / self.largest)
        self.term.FV().NumPy()[self.coupled] = vector
        self.cholesky.Mult(self.term, self.answer)
        return self.answer.FV().NumPy()[self.coupled]

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        form, right, answer, term = self.form, self.right, self.answer, self.term
        right.FV().NumPy()[:] = vector
        form.harmonic_extension_trans.Mult(right, term)
        solved = self._condensed((vector + term.FV().NumPy())[self.coupled])
        answer[:] = 0
        answer.FV().NumPy()[self.coupled] = solved
        term.data = answer + form.harmonic_extension * answer + form.inner_solve * right
        return term.FV().NumPy().copy()

    def undetermined(self) -> np.ndarray:
        """The coefficients that the matrix leaves free."""
        return self.coupled[lost(self.scaled, lambda right: self._condensed(self.largest * right))]

    def growing(self) -> int:
        """The positive pivots. For a symmetric matrix, so many modes grow (Sylvester's law of inertia)."""
        if (self.lu.perm_r != self.lu.perm_c).any():
            return 0
        return int(np.count_nonzero(self.lu.U.diagonal() > 0))
