"""Linear solves on elements by static condensation (Wilson, 1974), for many matrices at once."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from opnet.solvers.marching.terms import Array

#: Up to this many unknowns between elements, times the root of the cases that share a matrix, a dense
#: inverse is quicker than a sparse factorisation.
DENSE = 60

Joints = Sequence[Sequence[tuple[Array, Array]]]
"""Groups of rows that read the elements' traces. A group is a sum of terms: places, and their factors."""


def inverses(matrices: Array) -> Array:
    """For matrices with an equation in each column. A singular one gives NaN, and stops no other."""
    if matrices.shape[-1] == 1:
        return 1 / matrices
    # Equations come in any units, which would mislead the choice of pivots.
    scales = 1 / np.abs(matrices).max(-2, keepdims=True)
    scaled = (matrices * scales).swapaxes(-1, -2)
    try:
        found = np.linalg.inv(scaled)
    except np.linalg.LinAlgError:
        found = np.full_like(scaled, np.nan)
        for index in np.ndindex(scaled.shape[:-2]):
            with suppress(np.linalg.LinAlgError):
                found[index] = np.linalg.inv(scaled[index])
    return np.ascontiguousarray((found * scales).swapaxes(-1, -2))


class Condensed:
    """Solves each element by itself, and then the much smaller system that joins the elements.

    `blocks` is (shifts, groups, elements, unknowns, equations), where the cases form one group or each its
    own. An element's first `inner` equations are real. The others close its problem with values that the
    joints then decide. `table` takes an element's unknowns to its traces.
    """

    def __init__(self, blocks: Array, inner: int, table: Array, joints: Joints) -> None:
        inverse = inverses(blocks)
        self.particular, self.homogeneous = inverse[..., :inner, :], inverse[..., inner:, :]
        self.table, lead = table.astype(complex), blocks.shape[:2]
        elements, free = self.homogeneous.shape[2:4]
        self.count = elements * free
        if not self.count:
            return
        width = max(map(len, joints))
        self.places = np.zeros((width, self.count), dtype=int)
        self.factors = np.zeros((*lead, 1, width, self.count), dtype=complex)
        first = 0
        for terms in joints:
            rows = slice(first, first := first + len(terms[0][0]))
            for number, (places, factors) in enumerate(terms):
                self.places[number, rows], self.factors[:, :, 0, number, rows] = places, factors
        traces = (self.homogeneous @ self.table).swapaxes(-1, -2).reshape(*lead, -1, free)
        entries = traces[:, :, self.places] * self.factors[:, :, 0, ..., None]
        columns = self.places[..., None] // table.shape[1] * free + np.arange(free)
        row = np.arange(self.count)[:, None]
        self.dense = self.count <= (DENSE if lead[1] > 1 else 3 * DENSE) or elements <= 4
        if self.dense:
            matrix = np.zeros((*lead, self.count, self.count), dtype=complex)
            for number in range(width):
                matrix[:, :, columns[number], row] += entries[:, :, number]
            self.inverse = inverses(matrix)
        else:
            self._factor_sparse(entries, np.broadcast_to(row, columns.shape), columns)

    def _factor_sparse(self, entries: Array, rows: Array, columns: Array) -> None:
        from scipy.sparse import csc_array
        from scipy.sparse.linalg import splu

        self.scales = 1 / np.abs(entries).max((2, 4))
        entries = entries * self.scales[:, :, None, :, None]
        self.factorisations = {}
        for index in np.ndindex(entries.shape[:2]):
            matrix = csc_array((entries[index].ravel(), (rows.ravel(), columns.ravel())), (self.count,) * 2)
            matrix.eliminate_zeros()
            with suppress(RuntimeError):
                self.factorisations[index] = splu(matrix)

    def solve(self, residuals: Array) -> Array:
        shifts, groups, elements, inner, block = self.particular.shape
        grouped = residuals.reshape(shifts, groups, -1, residuals.shape[-1])
        lead = grouped.shape[:3]
        states = np.empty((*lead, elements, block), dtype=complex)
        inside = grouped[..., : elements * inner].reshape(*lead, elements, inner)
        np.matmul(inside.swapaxes(2, 3), self.particular, out=states.swapaxes(2, 3))
        if self.count:
            traces = (states.reshape(-1, block) @ self.table).reshape(*lead, -1)
            left = grouped[..., elements * inner :] - (traces[..., self.places] * self.factors).sum(-2)
            closing = self._join(left).reshape(*lead, elements, -1)
            states += (closing.swapaxes(2, 3) @ self.homogeneous).swapaxes(2, 3)
        return states.reshape(residuals.shape)

    def _join(self, residuals: Array) -> Array:
        if self.dense:
            return residuals @ self.inverse
        found = np.full_like(residuals, np.nan)
        for index, factorisation in self.factorisations.items():
            found[index] = factorisation.solve((residuals[index] * self.scales[index]).T).T
        return found
