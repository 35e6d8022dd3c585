"""Stokes flow in the unit square, from two analytic functions fitted to the velocity on the walls.

For any f and h analytic in z = x + iy, the fields

    u - iv = conj(z) f' - conj(f) + h,    p = 4 mu Re f'

solve the equations exactly. So the only error is the misfit on the walls, which can be measured.
"""

import numpy as np

from opnet.solvers.references import WORST_ERROR, Constants, Function, Grid, Inputs, Solution, unsolved

# Positions are taken from the middle of the square. The first two corners are the lid's.
CORNERS = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) / 2
PRESSURE_PIN = -0.5j
CORNER_GAP = 0.002
POWERS = 24
SETTLED = 1e-5


def stokes(inputs: Inputs, grid: Grid, constants: Constants) -> Solution:
    """Enlarge the basis until the walls are met; the pressure is zero in the middle of the floor."""
    for size in (16, 32, 64):
        f, h, misfit = fit(inputs["g"], size)
        if misfit < SETTLED:
            break
    if misfit > WORST_ERROR:
        raise unsolved(f"it misses the lid's velocity by {misfit:.2%}")
    z = np.add.outer(grid["x"] - 0.5, 1j * (grid["y"] - 0.5)).ravel()
    values, slopes = basis(z, size)
    f_slope = f @ slopes.T
    velocity = z.conj() * f_slope - (f @ values.T).conj() + h @ values.T
    # The pressure grows like log(distance) toward the lid's corners, and has no value in them.
    # They are given the value just inside.
    singular = np.isin(z, CORNERS[:2])
    f_slope[:, singular] = f @ basis(z[singular] * (1 - 2 * CORNER_GAP), size)[1].T
    pressure = 4 * constants["mu"] * (f_slope - f @ basis(np.array([PRESSURE_PIN]), size)[1].T).real
    fields = {"u": velocity.real, "v": -velocity.imag, "p": pressure}
    return {name: field.reshape(-1, len(grid["x"]), len(grid["y"])) for name, field in fields.items()}


def clustered(count: int) -> np.ndarray:
    """Distances from 1 down toward 0, crowded as a rational fit to a corner's singularity needs."""
    return np.exp(-3 * (np.sqrt(count) - np.sqrt(np.arange(1, count + 1))))


def basis(z: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Powers of z, with poles outside each corner and along the lid, and their derivatives."""
    poles = np.concatenate(
        [
            np.outer(CORNERS[:2], 1 + clustered(12 + size // 2)).ravel(),
            np.outer(CORNERS[2:], 1 + clustered(4 + size // 8)).ravel(),
            np.linspace(-0.5, 0.5, 2 * size) + 1j * (0.5 + 2 / size),
        ]
    )
    fractions = 1 / (z[:, None] - poles)
    powers = np.vander(z, POWERS, increasing=True)
    power_slopes = np.roll(powers, 1, axis=1) * np.arange(POWERS)
    return np.hstack([powers, fractions]), np.hstack([power_slopes, -(fractions**2)])


def fit(bumps: Function, size: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Each case's coefficients of f and of h, and the largest misfit relative to the lid's speed."""
    near = np.geomspace(1e-7, 0.05, 2 * size + 16)
    s = np.concatenate([near, np.linspace(0.05, 0.95, 6 * size)[1:-1], 1 - near[::-1]])
    z = np.outer([1, 1j, -1, -1j], s - 0.5 + 0.5j).ravel()
    lid = (1 + bumps(s) / 10) * s * (1 - s)
    values, slopes = basis(z, size)
    turned = z.conj()[:, None] * slopes
    # conj(f) is not linear over the complex numbers, so real and imaginary parts are separate unknowns.
    velocity = np.hstack([turned - values.conj(), 1j * (turned + values.conj()), values, 1j * values])
    matrix = np.vstack([velocity.real, velocity.imag])
    scale = np.linalg.norm(matrix, axis=0)
    scale[scale == 0] = 1  # f = z is a uniform pressure, which moves nothing.
    wanted = np.pad(lid.T, [(0, len(matrix) - len(s)), (0, 0)])
    solution = np.linalg.lstsq(matrix / scale, wanted, rcond=1e-13)[0] / scale[:, None]
    misfit = np.abs(matrix @ solution - wanted).max() / np.abs(lid).max()
    f_real, f_imag, h_real, h_imag = np.split(solution.T, 4, axis=1)
    return f_real + 1j * f_imag, h_real + 1j * h_imag, misfit
