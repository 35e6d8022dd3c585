"""Eight problems on shapes. Each function is named like its file in examples/shapes/.

It takes the coordinates of some points as arrays, and one case's inputs and the constants as numbers.
"""

from functools import cache
from itertools import pairwise

import numpy as np
from scipy.optimize import brentq
from scipy.special import jn_zeros, jv, jvp, yv, yvp


def eccentric_cable(x, y, radius, offset):
    """A Möbius map makes the two circles concentric."""
    left, right = offset - radius, offset + radius
    half = (1 + left * right) / (left + right)
    centre = half - np.sqrt(half**2 - 1)

    def level(z):
        return np.log(np.abs((z - centre) / (1 - centre * z)))

    return {"V": level(x + 1j * y) / level(right)}


def drilled_plate(x, y, a, poisson, E, load):
    """By the complex potentials of Kolosov and Muskhelishvili."""
    z, kappa = x + 1j * y, (3 - poisson) / (1 + poisson)
    phi, slope, bend = load / 4 * np.array([z + 2 * a**2 / z, 1 - 2 * a**2 / z**2, 4 * a**2 / z**3])
    psi, psi_slope = -load / 2 * np.array([z + a**2 / z - a**4 / z**3, 1 - a**2 / z**2 + 3 * a**4 / z**4])
    shift = (kappa * phi - z * slope.conj() - psi.conj()) * (1 + poisson) / E
    mean, shear = 2 * slope.real, z.conj() * bend + psi_slope
    stresses = {"sxx": mean - shear.real, "syy": mean + shear.real, "sxy": shear.imag}
    return {"u": shift.real, "v": shift.imag, **stresses}


def buried_sphere(x, y, z, contrast, a):
    r = np.maximum(np.sqrt(x**2 + y**2 + z**2), a)
    return {"T": x * (1 - (contrast - 1) / (contrast + 2) * (a / r) ** 3)}


def pressure_vessel(x, y, z, pressure, poisson, E):
    """Lamé's solution."""
    a, b, r = 0.2, 0.3, np.sqrt(x**2 + y**2 + z**2)
    strain = pressure * a**3 / (E * (b**3 - a**3)) * (1 - 2 * poisson + (1 + poisson) * b**3 / (2 * r**3))
    return {"u": strain * x, "v": strain * y, "w": strain * z}


def heated_shaft(x, y, t, biot, tilt):
    """The steady state, less a series of Bessel functions that decays."""
    r, angle = np.hypot(x, y), np.arctan2(y, x)
    T = (1 - r**2) / 4 + 1 / (2 * biot) + tilt * x * ((3 + biot) / (1 + biot) - r**2) / 8
    for order, strength in ((0, 1.0), (1, tilt * np.cos(angle))):
        ends = [1e-6, *jn_zeros(order, 200)]
        for low, high in pairwise(ends):
            root = brentq(lambda s, n=order: s * jvp(n, s) + biot * jv(n, s), low, high, xtol=1e-14)
            norm = (jv(order, root) ** 2 - jv(order - 1, root) * jv(order + 1, root)) / 2
            share = jv(order + 1, root) / root / norm / root**2
            T = T - strength * share * jv(order, root * r) * np.exp(-(root**2) * t)
    return {"T": T}


def wall_corner(x, y, draught, wind, k):
    return {"T": _wall(draught, wind, k)(x + 1j * y)}


@cache
def _wall(draught, wind, k):
    """Least squares on the boundary, by a rational function whose poles crowd each corner.

    That is the lightning method of Gopal and Trefethen (2019).
    """
    corners = np.array([0, 0.9, 0.9 + 0.3j, 0.3 + 0.3j, 0.3 + 0.7j, 0.7j])
    sides = [(wind, -10), (0, 0), (draught, 20), (draught, 20), (0, 0), (wind, -10)]
    edges = np.roll(corners, -1) - corners
    normals = -1j * edges / abs(edges)
    outward = (normals + np.roll(normals, 1)) / np.sqrt(2)
    depths = 0.5 * np.exp(-3.5 * (np.sqrt(48) - np.sqrt(np.arange(1, 49))))
    poles, sizes = (corners[:, None] + outward[:, None] * depths).ravel(), np.tile(depths, len(corners))
    degrees, centre, radius = np.arange(24), 0.4 + 0.3j, 0.6

    def terms(z):
        """Harmonic functions, as the real parts of these, and the slopes of these."""
        near, far = sizes / (z[:, None] - poles), (z[:, None] - centre) / radius
        values = np.hstack([near, far**degrees])
        slopes = np.hstack([-(near**2) / sizes, degrees * far ** np.maximum(degrees - 1, 0) / radius])
        return np.hstack([values, 1j * values]), np.hstack([slopes, 1j * slopes])

    half = np.concatenate([np.geomspace(1e-10, 0.05, 120), np.linspace(0.05, 0.5, 40)[1:]])
    along, weights = np.concatenate([half, 1 - half]), np.sqrt(np.tile(half, 2))
    rows, wanted = [], []
    for start, edge, normal, (film, air) in zip(corners, edges, normals, sides, strict=True):
        values, slopes = terms(start + along * edge)
        rows.append(weights[:, None] * (k * slopes * normal + film * values).real)
        wanted.append(weights * film * air)
    matrix = np.vstack(rows)
    norms = np.linalg.norm(matrix, axis=0).clip(1e-300)
    coefficients = np.linalg.lstsq(matrix / norms, np.concatenate(wanted), rcond=1e-13)[0] / norms
    return lambda z: terms(z)[0].real @ coefficients


def rotating_filter(x, y, nu, spin, a, suction):
    """The swirl is `A * (r**power - 1 / r)`, and the pressure balances it and the inflow."""
    r, power = np.hypot(x, y), 1 - suction / nu
    A = spin * a / (a**power - 1 / a)
    velocity = (x + 1j * y) / r * (-suction / r + 1j * A * (r**power - 1 / r))
    swirl = (r ** (2 * power) - 1) / (2 * power) - 2 * (r ** (power - 1) - 1) / (power - 1)
    p = A**2 * swirl + (A**2 + suction**2) * (1 - r**-2) / 2
    return {"u": velocity.real, "v": velocity.imag, "p": p}


def harbour_pile(x, y, k):
    """Bessel functions of both kinds, for each harmonic of the plane wave."""
    r, angle, wave = np.hypot(x, y), np.arctan2(y, x), 0
    for n in range(25):
        leaving = [
            k * slope(n, 2 * k) + (0.25 - 1j * k) * own(n, 2 * k) for own, slope in ((jv, jvp), (yv, yvp))
        ]
        incoming = (2 if n else 1) * 1j**n * jvp(n, k / 2)
        first, second = np.linalg.solve([[jvp(n, k / 2), yvp(n, k / 2)], leaving], [-incoming, 0])
        wave = wave + (first * jv(n, k * r) + second * yv(n, k * r)) * np.cos(n * angle)
    return {"re": wave.real, "im": wave.imag}
