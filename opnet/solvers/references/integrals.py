"""Problems in one coordinate, whose solutions are integrals of their inputs."""

import numpy as np

from opnet.solvers.references import Constants, Grid, Inputs, Solution
from opnet.solvers.references.quadrature import running_integral


def conduction(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    return {"T": np.outer(inputs["T_bc"], grid["x"] / constants["L"])}


def antiderivative(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    return {"u": running_integral(inputs["f"], grid["x"], max(1, grid["x"].max()))}


def cantilever(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    """A unit load at s bends the beam by s**2 (3x - s) / 6 beyond s, and by x**2 (3s - x) / 6 before it."""
    x, length = grid["x"], constants["L"]
    powers = np.arange(4)[:, None, None]
    moments = running_integral(lambda s: inputs["q"](s) * s**powers, np.append(x, length), length)
    before = moments[..., :-1]
    beyond = moments[..., -1:] - before
    bending = 3 * x * before[2] - before[3] + x**2 * (3 * beyond[1] - x * beyond[0])
    return {"w": -bending / (6 * constants["E"] * constants["I"])}
