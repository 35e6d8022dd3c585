"""Linear problems with zero ends, in which every sine mode of the input acts by itself."""

import numpy as np

from opnet.solvers.references import Constants, Function, Grid, Inputs, Solution
from opnet.solvers.references.quadrature import gauss_rule

# One panel of this many nodes integrates the product of any two of that many modes to rounding error.
PANEL_NODES, PANEL_MODES = 64, 24
NEGLIGIBLE = 1e-13


def sines(s: np.ndarray, modes: int) -> np.ndarray:
    """sin(k pi s) for k = 1..modes, as (len(s), modes)."""
    return np.sin(np.outer(s, wave_numbers(modes)))


def wave_numbers(modes: int) -> np.ndarray:
    return np.pi * np.arange(1, modes + 1)


def sine_series(function: Function, coordinates: int, length: float = 1) -> np.ndarray:
    """The coefficients on a line or a square, (cases, modes[, modes]), of as many modes as matter.

    A function that is not zero at the ends has no finite series, and is cut at 768 modes, or 96 by 96.
    """

    def on_each_axis(matrix: np.ndarray, array: np.ndarray) -> np.ndarray:
        return array @ matrix.T if coordinates == 1 else matrix @ array @ matrix.T

    for panels in (1, 4, 32) if coordinates == 1 else (1, 2, 4):
        s, weights = gauss_rule(np.linspace(0, 1, panels + 1), PANEL_NODES)
        values = function(*[length * s] * coordinates)
        basis = sines(s, panels * PANEL_MODES)
        series = on_each_axis(2 * weights * basis.T, values)
        if np.abs(on_each_axis(basis, series) - values).max() <= 100 * NEGLIGIBLE * np.abs(values).max():
            break
    sizes = np.abs(series).max(axis=0)
    modes = 1 + np.argwhere(sizes > NEGLIGIBLE * sizes.max()).max(initial=0)
    return series[:, :modes] if coordinates == 1 else series[:, :modes, :modes]


def heat(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    x, t, length = grid["x"], grid["t"], constants["L"]
    series = sine_series(inputs["a"], 1, length)
    modes = series.shape[1]
    decay = np.exp(-constants["kappa"] * np.outer((wave_numbers(modes) / length) ** 2, t))
    u = sines(x / length, modes) @ (series[:, :, None] * decay)
    # Only at the start has diffusion not yet removed the modes that a cut series lacks.
    u[:, :, t == 0] = inputs["a"](x)[:, :, None]
    return {"u": u}


def string(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    """The modes summed in closed form: half of the shape travels each way, and flips at the ends."""
    length = constants["L"]

    def half_wave(speed: float) -> np.ndarray:
        origin = (np.add.outer(grid["x"], speed * grid["t"]).ravel() + length) % (2 * length) - length
        return inputs["a"](np.abs(origin)) * (np.sign(origin) * (origin > -length) / 2)

    u = half_wave(constants["c"]) + half_wave(-constants["c"])
    return {"u": u.reshape(-1, len(grid["x"]), len(grid["t"]))}


def square_modes(function: Function, grid: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A function's series on the unit square, each mode's wave number, and the sines along x and y."""
    series = sine_series(function, 2)
    modes = series.shape[1]
    k = wave_numbers(modes)
    return series, np.hypot(k[:, None], k), sines(grid["x"], modes), sines(grid["y"], modes)


def plate(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    series, k, along_x, along_y = square_modes(inputs["q"], grid)
    return {"w": along_x @ (series / (constants["D"] * k**4)) @ along_y.T}


def membrane(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    series, k, along_x, along_y = square_modes(inputs["a"], grid)
    swing = np.cos(constants["c"] * k[:, :, None] * grid["t"])
    u = np.empty((len(series), len(along_x), len(along_y), len(grid["t"])))
    for case, shape in enumerate(series):
        u[case] = np.tensordot(along_x, along_y @ (shape[:, :, None] * swing), axes=1)
    return {"u": u}
