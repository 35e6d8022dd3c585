"""The second dozen problems in physical units. Each function is named like its file in examples/."""

from types import SimpleNamespace

import numpy as np
from scipy.linalg import eigh, expm

from benchmarks.solutions.methods import (
    Line,
    along_axes,
    boundary_value,
    harmonics,
    initial_value,
    march,
    march_periodic,
    tabulated,
)


def coated_blade(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    x, y = Line([0, c.L], 32), Line([0, c.d, c.H], 14)
    layers = np.where(y.gauss < c.d, c.k1, c.k2)
    across = y.stiffness(layers)
    across[[0, -1], [0, -1]] += c.h1, c.h2
    heat = np.zeros((len(inputs["coolant"]), len(x.nodes), len(y.nodes)))
    heat[..., 0] = c.h1 * np.outer(inputs["coolant"], x.load())
    heat[..., -1] = c.h2 * x.load(inputs["gas"](x.gauss))
    (x_rates, x_shapes), (y_rates, y_shapes) = x.modes(), eigh(across, np.diag(y.load(layers)))
    modal = along_axes(heat, x_shapes.T, y_shapes.T) / np.add.outer(x_rates, y_rates)
    temperature, slope = (
        along_axes(modal, x.basis(grid["x"]) @ x_shapes, y.basis(grid["y"], order) @ y_shapes)
        for order in (0, 1)
    )
    return {"T": temperature, "q": -np.where(grid["y"] <= c.d, c.k1, c.k2) * slope}


def footbridge(inputs, grid, constants):
    """Each sine mode is a damped oscillator, here in units of its static deflection."""
    c = SimpleNamespace(**constants)
    gust, (waves,) = harmonics(inputs["gust"], np.sin, c.L)
    # Modes that no gust has would only slow the march.
    loaded = np.abs(gust).max(0) > 1e-10 * np.abs(gust).max()
    gust, waves = gust[:, loaded], waves[loaded]
    stiffness = c.E * c.I * waves**4

    def rate(t, sway, speed):
        return speed, (stiffness * (1 - np.exp(-((t / c.rise) ** 2)) - sway) - c.damping * speed) / c.mass

    sway = initial_value(rate, {"sway": np.zeros_like(waves), "speed": 0}, grid["t"], [1, 10])["sway"]
    return {"w": np.sin(np.outer(grid["x"], waves)) @ ((gust / stiffness)[..., None] * sway)}


def drug_infusion(inputs, grid, constants):
    """An infusion that never ends, less the same one begun when the pump stops."""
    c, t = SimpleNamespace(**constants), grid["t"]
    flows = np.tile(c.exchange * np.array([[-1.0, 1], [1, -1]]), (len(inputs["rate"]), 1, 1, 1))
    flows[:, 0, 0, 0] -= inputs["clearance"]
    since_start, since_stop = (
        expm(flows / [[c.V1], [c.V2]] * elapsed[:, None, None]).sum(-1)
        for elapsed in (t, (t - c.stop).clip(0))
    )
    levels = (inputs["rate"] / inputs["clearance"])[:, None, None] * (since_stop - since_start)
    return {"blood": levels[..., 0], "tissue": levels[..., 1]}


def lined_duct(inputs, grid, constants):
    """Each cosine across the duct travels or decays along it, and the absorber reflects a part."""
    c, x = SimpleNamespace(**constants), grid["x"][:, None]
    panel, (waves,) = harmonics(inputs["panel"], np.cos, c.W)
    decay, absorbed = np.sqrt(waves**2 - c.kappa**2 + 0j), 1j * c.kappa / c.impedance
    reflected = (decay - absorbed) / (decay + absorbed)
    sent = 1j * c.omega * c.rho * panel / (decay * (1 - reflected * np.exp(-2 * decay * c.L)))
    along = np.exp(-decay * x) + reflected * np.exp(-decay * (2 * c.L - x))
    pressure = (sent[:, None] * along) @ np.cos(np.outer(waves, grid["y"]))
    return {"a": pressure.real, "b": pressure.imag}


def coaxial_cable(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    line, edge = Line([0, c.length], 44), tabulated(inputs["edge"], grid["t"][-1])
    count, slope, capacity = len(line.nodes), line.basis(line.nodes, 1), line.load(c.C)

    def rate(t, state):
        volts, amps = state[:, :count], state[:, count:]
        gain = line.inflow(amps @ line.value.T)
        gain[:, 0] += (edge(t) - volts[:, 0]) / c.driver
        gain[:, -1] -= volts[:, -1] / c.load
        return np.hstack([gain / capacity, -(volts @ slope.T + c.R * amps) / c.L])

    states = march(rate, np.zeros((len(edge(0)), 2 * count)), grid["t"], np.repeat([1, 0.02], count))
    table = line.basis(grid["x"])
    return {"V": table @ states[:, :count], "I": table @ states[:, count:]}


def granite_block(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    top, (x_waves, y_waves) = harmonics(lambda x, y: inputs["top"](x, y) - c.room, np.sin, c.L, c.W)
    decay = np.hypot.outer(x_waves, y_waves)[..., None]
    modal = top[..., None] * np.cosh(decay * grid["z"]) / np.cosh(decay * c.H)
    tables = np.sin(np.outer(grid["x"], x_waves)), np.sin(np.outer(grid["y"], y_waves))
    return {"T": c.room + along_axes(modal, *tables, np.eye(len(grid["z"])))}


def bond_curve(inputs, grid, constants):
    kappa, theta, sigma = (inputs[name][:, None] for name in ("kappa", "theta", "sigma"))
    t, gamma = grid["t"], np.sqrt(kappa**2 + 2 * sigma**2)
    divisor = (gamma + kappa) * np.expm1(gamma * t) + 2 * gamma
    return {
        "A": 2 * kappa * theta / sigma**2 * (np.log(2 * gamma / divisor) + (gamma + kappa) * t / 2),
        "B": 2 * np.expm1(gamma * t) / divisor,
    }


def leaf_spring(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def bent(weight, moment):
        def slopes(angle, x, y, bending):
            return bending / (c.E * c.I), np.cos(angle), np.sin(angle), -weight * np.cos(angle)

        return boundary_value(slopes, lambda root, tip: (*root[:3], tip[3] - moment), [0.5, 0, 0, 0], c.L)

    cases = zip(inputs["weight"], inputs["moment"], strict=True)
    angle, x, y, _ = np.stack([bent(*case)(grid["s"]) for case in cases], axis=1)
    return {"angle": angle, "X": x, "Y": y}


def tubular_reactor(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    line, feed = Line([0, c.L], 32), tabulated(inputs["feed"], grid["t"][-1])
    volume = line.load()

    def rate(t, level):
        gain = line.inflow(level @ (c.U * line.value - c.D * line.slope).T)
        gain[:, 0] += c.U * feed(t) * (1 - np.exp(-((t / c.valve) ** 2)))
        gain[:, -1] -= c.U * level[:, -1]
        return gain / volume - c.rate * level**2

    return {"c": line.basis(grid["x"]) @ march(rate, np.zeros((len(feed(0)), len(volume))), grid["t"], 1000)}


def furnace_slab(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    line, furnace = Line([0, c.L], 20), tabulated(inputs["furnace"], grid["t"][-1])
    mass = line.load(c.rho)

    def rate(t, rise):
        gain = line.inflow(-(c.k0 - c.k1 * rise @ line.value.T) * (rise @ line.slope.T))
        hot, face = furnace(t), c.cold + rise[:, -1]
        gain[:, -1] += inputs["emissivity"] * c.sigma * (hot**4 - face**4) + c.h * (hot - face)
        return gain / (mass * (c.cp + c.cp1 * rise))

    rise = march(rate, np.zeros((len(furnace(0)), len(mass))), grid["t"], 100)
    return {"T": c.cold + line.basis(grid["x"]) @ rise}


def spring_bloom(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(t, nutrient, algae, grazers):
        light = 0.6 - 0.4 * np.cos(2 * np.pi * (t + 50) / 365)
        eaten = c.grazing * algae / (c.sated + algae) * grazers
        more_algae = c.uptake * light * nutrient / (c.half + nutrient) * algae - eaten - c.loss * algae
        more_grazers = c.kept * eaten - c.death * grazers
        return -more_algae - more_grazers, more_algae, more_grazers

    return initial_value(rate, {"N": 8, "P": 0.3, "Z": 0.5}, grid["t"], [1, 1, 1])


def ultrasound_beam(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(p, slope, curvature):
        return (c.beta / c.rho * p * slope + c.delta / 2 * curvature) / c.c**3

    return {"p": march_periodic(rate, inputs["source"], c.period, grid["s"], grid["x"]).swapaxes(1, 2)}
