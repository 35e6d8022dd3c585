"""A dozen problems that are hard in different ways. Each function is named like its file in examples/."""

from types import SimpleNamespace

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

from benchmarks.solutions.methods import Torus, initial_value, tabulated

#: Errors add up over hundreds of periods and grow in chaos, and the solutions must be good to 1e-7.
TIGHT = 1e-12


def enzyme_assay(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(_, S, C, P):
        bound = c.binding * (c.enzyme - C) * S - c.release * C
        return -bound, bound - c.turnover * C, c.turnover * C

    return initial_value(rate, {"S": inputs["dose"], "C": 0, "P": 0}, grid["t"], [1e-6, 1e-9, 1e-6], TIGHT)


def chua_circuit(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(_, U, V, coil):
        across = (V - U) / c.R
        return (across - c.Ga * U - c.Gc * U**3) / c.C1, (coil - across) / c.C2, -V / c.L

    return initial_value(rate, {"U": inputs["charge"], "V": 0, "I": 0}, grid["t"], [0.1, 0.1, 1e-4], TIGHT)


def ion_trap(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    stiffness = 2 * c.charge * inputs["voltage"] / (c.mass * c.radius**2)

    def rate(t, y, speed):
        return speed, -c.drag * speed - stiffness * np.cos(c.drive * t) * y

    return initial_value(rate, {"y": inputs["offset"], "speed": 0}, grid["t"], [1e-4, 100], TIGHT)


def fluxon_collision(inputs, grid, constants):
    """The closed form on an endless line (Perring and Skyrme, 1962). The ends are too far away to matter."""
    c, beta = SimpleNamespace(**constants), inputs["beta"][:, None, None]
    width = c.depth * np.sqrt(1 - beta**2)
    travelled = beta * c.c * (grid["t"] - c.meet)
    return {"phase": 4 * np.arctan(np.sinh(travelled / width) / (beta * np.cosh(grid["x"][:, None] / width)))}


def giant_pulse(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(_, logarithm, atoms):
        return c.gain * atoms - 1 / c.lifetime, -c.gain * atoms * np.exp(logarithm)

    found = initial_value(rate, {"logarithm": 0, "atoms": inputs["pumped"]}, grid["t"], [1, 1e16], TIGHT)
    return {"photons": np.exp(found["logarithm"]), "atoms": found["atoms"]}


def convection_rolls(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    ring = Torus([c.L], 160)
    (k,), angle = ring.k, 2 * np.pi * ring.nodes[0] / c.L
    start = ring.spectrum(c.ripple * np.exp(4 * (np.cos(angle - 1) - 1)) * np.sin(5 * angle)[None])
    growth = (inputs["excess"][:, None] - (1 - (k / c.q) ** 2) ** 2) / c.tau

    def saturation(v):
        return -ring.spectrum(ring.values(v).real ** 3) / (c.tau * c.top**2)

    spectra = ring.march(growth, saturation, start * np.ones_like(growth), grid["t"], c.tau / 25)
    return {"w": ring.on_grid(spectra, grid["x"]).real}


def catalyst_pellet(inputs, grid, constants):
    """Shooting. With s = x sqrt(rate c(0) / D), every profile is c(0) f(s), where f'' = f**2 and f(0) = 1."""
    c, blow_up = SimpleNamespace(**constants), 2.974
    f = solve_ivp(
        lambda _, y: (y[1], y[0] ** 2),
        (0, blow_up),
        (1, 0),
        "DOP853",
        dense_output=True,
        rtol=TIGHT,
        atol=TIGHT,
    ).sol

    def profile(rate, transfer):
        def middle(end):
            return (end / c.L) ** 2 * c.D / rate

        def film(end):
            value, slope = middle(end) * f(end)
            return c.D * slope * end / c.L - transfer * (c.bulk - value)

        end = brentq(film, 0, blow_up, xtol=1e-15)
        return middle(end) * f(end * grid["x"] / c.L)[0]

    return {"c": np.array(list(map(profile, inputs["rate"], inputs["transfer"])))}


def compost_heap(inputs, grid, constants):
    """Frank-Kamenetskii's closed form. The stable state has the root below the fold, where s tanh(s) = 1."""
    c, fold = SimpleNamespace(**constants), 1.19967864

    def root(heat):
        return brentq(lambda s: 2 * (s / np.cosh(s)) ** 2 - heat * c.H**2 / (c.k * c.scale), 0, fold)

    s = np.array(list(map(root, inputs["heat"])))[:, None]
    return {"T": inputs["air"][:, None] + 2 * c.scale * np.log(np.cosh(s) / np.cosh(s * grid["x"] / c.H))}


def stirred_dye(inputs, grid, constants):
    """A Gaussian that turns with the tank. The walls are too far away to matter."""
    c, (x, y, t) = SimpleNamespace(**constants), np.ix_(grid["x"], grid["y"], grid["t"])
    centre = np.multiply.outer(inputs["place"], np.exp(1j * c.spin * t))
    variance = c.width**2 + 2 * c.D * t
    return {"c": 2 * c.width**2 / variance * np.exp(-(np.abs(x + 1j * y - centre) ** 2) / (2 * variance))}


def ocean_eddies(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    sea = Torus([c.L, c.L], 64)
    (x, y), (kx, ky) = (c.k * nodes for nodes in sea.nodes), sea.k
    shape = np.sin(x) * np.sin(y) + 0.6 * np.cos(2 * x + y) + 0.5 * np.cos(y + 1)
    to_stream = -1 / (kx**2 + ky**2 + c.radius**-2)

    def advection(v):
        # The gradient of a real field, as one complex one.
        of_q, of_psi = (sea.values((1j * kx - ky) * own) for own in (v, to_stream * v))
        return sea.spectrum((of_psi * of_q.conj()).imag)

    start = sea.spectrum(np.multiply.outer(inputs["swirl"], shape))
    spectra = list(sea.march(-c.viscosity * (kx**2 + ky**2), advection, start, grid["t"], 6e3))
    return {
        name: sea.on_grid((factor * v for v in spectra), grid["x"], grid["y"]).real
        for name, factor in (("q", 1), ("psi", to_stream))
    }


def reservoir(inputs, grid, constants):
    c, inflow = SimpleNamespace(**constants), tabulated(inputs["inflow"], grid["t"][-1], 10_000)

    def rate(t, h):
        return [(inflow(t) - c.weir * h**1.5) / (c.area * (1 + c.banks * h))]

    return initial_value(rate, {"h": np.full(len(inflow(0)), 0.8)}, grid["t"], [1], 100 * TIGHT)


def spiking_neuron(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(_, V, n):
        calcium, potassium = (1 + np.tanh((V + 1.2) / 18)) / 2, (1 + np.tanh((V - 12) / 17.4)) / 2
        leaving = c.gL * (V - c.EL) + c.gCa * calcium * (V - c.ECa) + c.gK * n * (V - c.EK)
        return (inputs["current"] - leaving) / c.C, c.opening * np.cosh((V - 12) / 34.8) * (potassium - n)

    return initial_value(
        rate, {"V": np.full_like(inputs["current"], -60), "n": 0}, grid["t"], [10, 0.1], TIGHT
    )
