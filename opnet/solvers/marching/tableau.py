"""The coefficients of the Radau IIA methods (Hairer and Wanner, 1996, IV.5)."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from opnet.solvers.marching.terms import Array


class Tableau(NamedTuple):
    """`slopes` is the inverse of Butcher's matrix, with one of each conjugate pair of its eigenvalues.

    `series` takes the stages' increments to Legendre coefficients, and `own_series` does so without the
    value at the step's start. `to_start` extrapolates values at the stages to the start.
    """

    nodes: Array
    slopes: Array
    eigenvalues: Array
    to_eigenbasis: Array
    from_eigenbasis: Array
    series: Array
    own_series: Array
    to_start: Array


@cache
def tableau(stages: int) -> Tableau:
    """For an even number of stages, so that no eigenvalue is real. The order is 2 * stages - 1."""
    unit = legendre.legroots([0] * (stages - 1) + [-1, 1])
    unit[-1] = 1
    series = np.linalg.inv(legendre.legvander(np.append(-1, unit), stages))[:, 1:]
    slopes = 2 * legendre.legvander(unit, stages - 1) @ legendre.legder(series)
    values, vectors = np.linalg.eig(slopes)
    upper = values.imag > 0
    own = np.vstack([np.linalg.inv(legendre.legvander(unit, stages - 1)), np.zeros(stages)])
    inverse = np.linalg.inv(vectors)
    eigen = values[upper], inverse[upper], 2 * vectors[:, upper]
    return Tableau((unit + 1) / 2, slopes, *eigen, series, own, legendre.legvander(-1, stages) @ own)


def mixed(matrix: Array, stages: Array) -> Array:
    """A matrix applied along the first axis."""
    return (matrix @ stages.reshape(len(stages), -1)).reshape(-1, *stages.shape[1:])
