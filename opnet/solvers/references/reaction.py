"""Diffusion with a quadratic reaction: Chebyshev collocation in space, exponential Runge-Kutta in time."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial.chebyshev import chebder, chebpts2, chebvander

from opnet.solvers.references import WORST_ERROR, Constants, Grid, Inputs, Solution, unsolved

SETTLED = 1e-5


def diffusion_reaction(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    """Refine until two resolutions agree; the finer of them is then far better than their difference."""
    with np.errstate(over="ignore", invalid="ignore"):
        u = integrate(inputs, grid, constants, degree=48, step=1 / 24)
        for degree in (96, 192, 384):
            coarse, u = u, integrate(inputs, grid, constants, degree, step=2 / degree)
            change = np.linalg.norm(u - coarse) / (np.linalg.norm(u) or 1)
            if change < SETTLED:
                break
    if not np.isfinite(change):
        raise unsolved("the solution blows up")
    if change > WORST_ERROR:
        raise unsolved(f"its two finest resolutions differ by {change:.2%}")
    return {"u": u}


def integrate(inputs: Inputs, grid: Grid, constants: Constants, degree: int, step: float) -> np.ndarray:
    """Spectral in `degree`, and of fourth order in `step`. The state is u in the eigenvectors of u_xx."""
    nodes = chebpts2(degree + 1)
    # Leaving out the two end nodes holds u at zero there.
    to_series = np.linalg.inv(chebvander(nodes, degree))[:, 1:-1]
    curvature = chebvander(nodes[1:-1], degree - 2) @ chebder(to_series, 2, scl=2)
    eigenvalues, vectors = (part.real for part in np.linalg.eig(curvature))
    to_values, to_state = vectors.T, np.linalg.inv(vectors).T
    to_grid = (chebvander(2 * grid["x"] - 1, degree) @ to_series @ vectors).T
    source = inputs["f"]((nodes[1:-1] + 1) / 2)

    def forcing(state: np.ndarray) -> np.ndarray:
        return (constants["rate"] * (state @ to_values) ** 2 + source) @ to_state

    u = np.empty((len(grid["t"]), len(source), len(grid["x"])))
    state, now = np.zeros_like(source), 0.0
    for index in np.argsort(grid["t"]):
        span, now = grid["t"][index] - now, grid["t"][index]
        steps = int(np.ceil(span / step))
        for _ in range(steps):
            state = exponential_step(state, constants["D"] * eigenvalues, forcing, span / steps)
        u[index] = state @ to_grid
    return np.moveaxis(u, 0, -1)


def exponential_step(
    state: np.ndarray, rates: np.ndarray, forcing: Callable[[np.ndarray], np.ndarray], step: float
) -> np.ndarray:
    """One step of ETDRK4 for state' = rates * state + forcing(state), exact in the stiff linear part."""
    # The weights cancel badly near zero, so each is taken as its mean over a circle around its argument.
    z = step * rates + np.exp(1j * np.pi * (np.arange(12)[:, None] + 0.5) / 12)
    grown = np.exp(z)
    half, first, middle, last = (
        step * weight.mean(axis=0).real
        for weight in (
            (np.exp(z / 2) - 1) / z,
            (grown * (4 - 3 * z + z**2) - 4 - z) / z**3,
            (grown * (z - 2) + 2 + z) * 2 / z**3,
            (grown * (4 - z) - 4 - 3 * z - z**2) / z**3,
        )
    )
    decay = np.exp(step * rates / 2)
    at_start = forcing(state)
    midway = decay * state + half * at_start
    at_middle = forcing(midway)
    corrected = forcing(decay * state + half * at_middle)
    at_end = forcing(decay * midway + half * (2 * corrected - at_start))
    return decay**2 * state + first * at_start + middle * (at_middle + corrected) + last * at_end
