"""A second-order operator along one axis of a box, diagonalised."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opnet.numerics.chebyshev import gauss
from opnet.solvers.marching.condensation import inverses
from opnet.solvers.marching.mesh import Mesh, basis
from opnet.solvers.marching.terms import Array

Condition = tuple[tuple[float, int, float], ...]
"""A sum over terms: the position, the order of the derivative, and the factor."""


class Line(NamedTuple):
    """`lifted` takes the values of the conditions and jumps to what they add to the operator.

    `tops` takes values at the points, followed by those, to each element's two added coefficients.
    """

    eigenvalues: Array
    to_modes: Array
    from_modes: Array
    lifted: Array
    tops: Array


@lru_cache(16)
def diagonalised(mesh: Mesh, profiles: bytes, conditions: tuple[Condition, ...]) -> Line:
    """For `a u_xx + b u_x / length`. `profiles` has a and b in half precision, so that like ones meet."""
    terms, elements = mesh.count + 2, len(mesh.widths)

    def rows(unit: Array, order: int) -> Array:
        return np.kron(np.diag((2 / mesh.widths) ** order), basis(unit, terms, order))

    constraints = np.zeros((2, elements * terms))
    for row, condition in enumerate(conditions):
        for position, order, factor in condition:
            element, unit = mesh.locate(np.array([position]))
            constraints[row] += factor * rows(unit, order)[element[0]]
    jumps = [rows(np.ones(1), order)[:-1] - rows(-np.ones(1), order)[1:] for order in (0, 1)]
    unit = gauss(mesh.count)[0]
    coefficients = inverses(np.vstack([rows(unit, 0), constraints, *jumps]).T).T
    diffusion, drift = np.frombuffer(profiles, np.float16).astype(float).reshape(2, -1, 1)
    operator = (diffusion * rows(unit, 2) + drift / np.ptp(mesh.breaks) * rows(unit, 1)) @ coefficients
    values, vectors = np.linalg.eig(operator[:, : len(operator)])
    tops = coefficients.reshape(elements, terms, -1)[:, mesh.count :].reshape(2 * elements, -1)
    return Line(values, np.linalg.inv(vectors), vectors, operator[:, len(operator) :], tops)


def applied(matrix: Array, values: Array, axis: int) -> Array:
    """Along an axis in space of complex values, (shifts, cases, *grid)."""
    shape = (*values.shape[: 2 + axis], len(matrix), *values.shape[3 + axis :])
    if axis == values.ndim - 3:
        return (values.reshape(-1, values.shape[-1]) @ matrix.T).reshape(shape)
    values = np.ascontiguousarray(values).reshape(-1, matrix.shape[1], math.prod(values.shape[3 + axis :]))
    return (matrix @ (values if np.iscomplexobj(matrix) else values.view(float))).view(complex).reshape(shape)
