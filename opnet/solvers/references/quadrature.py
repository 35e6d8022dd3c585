"""Integrals of input functions, by Gauss-Legendre rules on panels."""

import numpy as np
from numpy.polynomial.legendre import leggauss

from opnet.solvers.references import Function


def gauss_rule(breaks: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights, `order` of each between every two neighbouring breaks."""
    nodes, weights = leggauss(order)
    half = np.diff(breaks)[:, None] / 2
    return (breaks[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


def running_integral(function: Function, x: np.ndarray, length: float) -> np.ndarray:
    """The integral from 0 to each x in [0, length], on the last axis of the function's values."""
    order = 5
    breaks = np.union1d(x, np.linspace(0, length, 257))
    nodes, weights = gauss_rule(breaks, order)
    values = function(nodes) * weights
    panels = values.reshape(*values.shape[:-1], -1, order).sum(axis=-1)
    return np.insert(panels.cumsum(axis=-1), 0, 0, axis=-1)[..., np.searchsorted(breaks, x)]
