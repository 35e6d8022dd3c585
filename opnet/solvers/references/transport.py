"""Problems whose fronts move with the input, solved without a mesh that could smear them."""

from functools import cache

import numpy as np

from opnet.solvers.references import Constants, Grid, Inputs, Solution, unsolved
from opnet.solvers.references.quadrature import running_integral

# The product of two numbers above exp(-DEEPEST) does not underflow, and exp(-MARGIN) is rounding error.
DEEPEST, MARGIN = 340, 40
MOST_NODES = 2**14


def advection(inputs: Inputs, grid: Grid, constants: Constants, nodes: int = 2048) -> Solution:
    """Follow each characteristic back to the start or to the inflow. Second order in `nodes`."""

    def slowness(x: np.ndarray) -> np.ndarray:
        speed = inputs["c"](x)
        if speed.min() <= 0:
            raise unsolved(f"the speed c falls to {speed.min():.3g}, and must stay positive")
        return 1 / speed

    x, t = grid["x"], grid["t"]
    length = max(1, x.max())
    stations = np.linspace(0, length, nodes + 1)
    travel_times = running_integral(slowness, np.concatenate([stations, x]), length)
    u = np.empty((len(travel_times), len(x), len(t)))
    for case, times in enumerate(travel_times):
        head_start = times[len(stations) :, None] - t
        origin = np.interp(head_start, times[: len(stations)], stations)
        u[case] = np.sin(np.pi * np.where(head_start > 0, origin, -head_start / 2))
    return {"u": u}


def burgers(inputs: Inputs, grid: Grid, constants: Constants, nodes: int = 512) -> Solution:
    """The Cole-Hopf solution: u is an average of its start, weighted by the heat kernel and a potential.

    Every weight is positive, so nothing cancels however thin the front. The sum over even nodes converges
    faster than any power of their count. A mean velocity only carries the whole solution along.
    """
    start, x, nu = inputs["a"], grid["x"], constants["nu"]
    if nu <= 0:
        raise unsolved(f"the viscosity nu is {nu:g}, and must be positive")
    means = running_integral(start, np.ones(1), 1)[:, 0].round(12)

    @cache
    def sources(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        y = (np.arange(count) + 0.5) / count
        potential = (running_integral(start, y, 1) - np.outer(means, y)) / (2 * nu)
        potential -= potential.min(axis=1, keepdims=True)
        if potential.max() > DEEPEST - MARGIN:
            least = nu * potential.max() / (DEEPEST - MARGIN)
            raise unsolved(f"for these inputs it needs a viscosity nu above {least:.2g}")
        weights = np.exp(-potential)
        return y, weights, weights * start(y)

    u = np.empty((len(means), len(x), len(grid["t"])))
    for index, t in enumerate(grid["t"]):
        width = np.sqrt(2 * nu * t)
        if width * MOST_NODES < 1.5:  # Too early for anything to have moved.
            u[:, :, index] = start(x)
            continue
        y, weights, momenta = sources(max(nodes, 2 ** int(np.ceil(np.log2(1.5 / width)))))
        for mean in np.unique(means):
            kernel, cases = ring_kernel(x - mean * t - y[:, None], width), means == mean
            u[cases, :, index] = (momenta[cases] @ kernel) / (weights[cases] @ kernel)
    return {"u": u}


def ring_kernel(offset: np.ndarray, width: float) -> np.ndarray:
    """A Gaussian wrapped around the ring of length 1, up to a factor."""
    nearest = offset - offset.round()
    width = min(width, 2)  # Any wider one is as flat, to rounding error.
    laps = int(np.ceil(width * np.sqrt(2 * MARGIN)))
    exponents = ((nearest + lap) ** 2 / (2 * width**2) for lap in range(-laps, laps + 1))
    return np.sum([np.exp(-np.minimum(exponent, DEEPEST)) for exponent in exponents], axis=0)
