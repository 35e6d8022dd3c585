"""The sizes of a state's unknowns, from its coefficients alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np

from opnet.solvers.elements.discretisation import Discretisation
from opnet.solvers.elements.lagrange import Lagrange

#: An output is judged by its variation, unless that is below this share of its size.
FLAT = 1e-3


class Norm:
    """Root mean squares, roughly: the `weights` are the basis functions' own, as if they were orthogonal.

    `scales` turns the unknowns' sizes into those against which they are measured.
    """

    def __init__(self, equations: Discretisation, scales: Callable[[np.ndarray], np.ndarray]) -> None:
        self.equations, self.scales = equations, scales
        self.weights = self._weights(lambda u, v: u * v)
        #: Which coefficients are those of an edge's function of highest degree.
        self.highest = equations.joined({basis: _highest(basis) for basis in set(equations.bases)})

    def level(self, state: np.ndarray) -> np.ndarray:
        """The uniform state at each unknown's mean."""
        level = np.zeros_like(state)
        for own in self.equations.uniform:
            level[own] = np.average(state[own], weights=self.weights[own] ** 2)
        return level

    def sizes(self, states: np.ndarray) -> np.ndarray:
        """Each unknown's largest over these states."""
        weighted = states * self.weights
        return np.array([np.linalg.norm(weighted[:, own], axis=1).max() for own in self.equations.blocks])

    def variation(self, states: np.ndarray, level: np.ndarray) -> np.ndarray:
        """Each unknown's scale, about this level."""
        return self.scales(np.maximum(self.sizes(states - level), FLAT * self.sizes(states)))

    @cached_property
    def slope_weights(self) -> np.ndarray:
        """The same as `weights` for slopes, times the shape's length."""
        return self._weights(lambda u, v: ngsolve.grad(u) * ngsolve.grad(v))

    def _weights(self, product: Callable[[Any, Any], Any]) -> np.ndarray:
        equations, squares = self.equations, {}
        if equations.motion:
            equations.motion.move(None)
        for basis in set(equations.bases):
            form = ngsolve.BilinearForm(product(*basis.space.TnT()) * ngsolve.dx, diagonal=True).Assemble()
            squares[basis] = np.array(form.mat.AsVector())
        return np.sqrt(equations.joined(squares) / equations.mesh.volumes.sum())


def _highest(basis: Lagrange) -> np.ndarray:
    """Which functions are an edge's last. In an element, the edges' functions follow the vertices'."""
    corners, each = basis.lattice.shape[1], basis.space.globalorder - 1
    last = corners - 1 + each * np.arange(1, math.comb(corners, 2) + 1)
    return np.isin(np.arange(basis.space.ndof), basis.numbers[:, last])
