"""The first dozen problems in physical units. Each function is named like its file in examples/."""

from types import SimpleNamespace

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.linalg import eigh
from scipy.special import ndtr

from benchmarks.solutions.methods import (
    Line,
    along_axes,
    boundary_value,
    initial_value,
    march,
    march_periodic,
    refined,
    tabulated,
)


def layered_wall(inputs, grid, constants):
    c, x, t = SimpleNamespace(**constants), grid["x"], grid["t"]
    line, air = Line([0, c.d, c.L], 20), tabulated(inputs["air"], t[-1])
    stiffness = line.stiffness(np.where(line.gauss < c.d, c.k1, c.k2))
    capacity = line.load(np.where(line.gauss < c.d, c.C1, c.C2))

    def rate(time, excess):
        gain = -excess @ stiffness
        gain[:, 0] -= c.h1 * excess[:, 0]
        gain[:, -1] += c.h2 * (air(time) - c.room - excess[:, -1])
        return gain / capacity

    excess = march(rate, np.zeros((len(air(0)), len(line.nodes))), t, 1)
    conductivity = np.where(x <= c.d, c.k1, c.k2)[:, None]
    return {"T": c.room + line.basis(x) @ excess, "q": -conductivity * line.basis(x, 1) @ excess}


def tapered_cantilever(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    x = np.linspace(0, c.L, refined(1000))
    twice = CubicSpline(x, inputs["load"](x), axis=1).antiderivative(2)
    moment = twice(x) - twice([c.L]) + (twice([c.L], 1) + inputs["force"][:, None]) * (c.L - x)
    curvature = moment / (c.E * c.I * (1 - c.taper * x / c.L) ** 3)
    return {
        "w": CubicSpline(x, curvature, axis=1).antiderivative(2)(grid["x"]),
        "M": CubicSpline(x, moment, axis=1)(grid["x"]),
    }


def rlc_circuit(inputs, grid, constants):
    c, source = SimpleNamespace(**constants), tabulated(inputs["source"], grid["t"][-1])

    def rate(t, v, i):
        return i / c.C, (source(t) - c.R * i - v) / c.L

    return initial_value(rate, {"v": inputs["charged"], "i": 0}, grid["t"], [1, 0.01])


def piston_pipe(inputs, grid, constants):
    """The pulse and its echoes, which change sign at the open end."""
    c, x, t = SimpleNamespace(**constants), grid["x"][:, None], grid["t"]

    def after(distance):
        sent = t - distance / c.c
        return inputs["speed"](sent.clip(0)).reshape(-1, *sent.shape) * (sent > 0)

    trips = range(int(c.c * t[-1] / (2 * c.L)) + 1)
    echoes = sum((-1) ** n * (after(2 * n * c.L + x) - after(2 * (n + 1) * c.L - x)) for n in trips)
    return {"p": c.rho * c.c * echoes}


def call_option(inputs, grid, constants):
    """The formula for an unbounded price, from which the file's far end differs by under 1e-4 dollars."""
    c, s, t = SimpleNamespace(**constants), grid["s"][:, None], grid["t"]
    spread, discounted = inputs["sigma"][:, None, None] * np.sqrt(t), c.strike * np.exp(-c.r * t)
    upper = np.log(s / discounted) / spread + spread / 2
    return {"V": s * ndtr(upper) - discounted * ndtr(upper - spread)}


def heat_spreader(inputs, grid, constants):
    c = SimpleNamespace(**constants)
    x, y = Line([0, c.L], 24), Line([0, c.W], 24)
    (x_rates, x_shapes), (y_rates, y_shapes) = x.modes(), y.modes()
    power = along_axes(inputs["power"](x.nodes, y.nodes), x_shapes.T * x.load(), y_shapes.T * y.load())
    loss = (c.kappa * c.thickness * np.add.outer(x_rates, y_rates) + c.h)[..., None]
    rise = -power[..., None] / loss * np.expm1(-loss * grid["t"] / (c.rho * c.cp * c.thickness))
    tables = x.basis(grid["x"]) @ x_shapes, y.basis(grid["y"]) @ y_shapes, np.eye(len(grid["t"]))
    return {"T": c.air + along_axes(rise, *tables)}


def batch_reactor(inputs, grid, constants):
    c, jacket = SimpleNamespace(**constants), tabulated(inputs["jacket"], grid["t"][-1])

    def rate(t, a, b, temperature):
        made = c.k1 * np.exp(-c.E1 / (c.R * temperature)) * a
        lost = c.k2 * np.exp(-c.E2 / (c.R * temperature)) * b
        return -made, made - lost, (c.heat * made + c.cooling * (jacket(t) - temperature)) / (c.rho * c.cp)

    return initial_value(rate, {"A": inputs["charge"], "B": 0, "T": 320}, grid["t"], [100, 100, 1])


def hare_and_lynx(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(_, hares, lynx):
        return hares * (c.birth - c.hunting * lynx), lynx * (c.feeding * hares - c.death)

    return initial_value(rate, {"H": inputs["hares"], "P": inputs["lynx"]}, grid["t"], [1e4, 1e4])


def lakeshore_invasion(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def rate(n, _, curvature):
        return c.D * curvature + c.r * n * (1 - n / c.K)

    return {"n": march_periodic(rate, inputs["survey"], c.L, grid["x"], grid["t"])}


def radiator_fin(inputs, grid, constants):
    c = SimpleNamespace(**constants)

    def slopes(temperature, flow):
        conductance = c.thickness * c.k0 * (1 + c.beta * (temperature - 293))
        return -flow / conductance, -2 * c.emissivity * c.sigma * (temperature**4 - c.sink**4)

    solution = boundary_value(slopes, lambda root, tip: (root[0] - c.base, tip[1]), [c.base, 0], c.L)
    return {"T": solution(grid["x"])[:1]}


def diode_clipper(inputs, grid, constants):
    c, tone = SimpleNamespace(**constants), tabulated(inputs["tone"], grid["t"][-1])

    def rate(t, v):
        return [((tone(t) - v) / c.R - 2 * c.Is * np.sinh(v / c.Vt)) / c.C]

    return initial_value(rate, {"v": np.zeros_like(tone(0))}, grid["t"], [1])


def unconfined_aquifer(inputs, grid, constants):
    """The potential K (h**2 - river**2) / 2 obeys Poisson's equation, and is zero at the river."""
    c = SimpleNamespace(**constants)
    x, y = Line([0, 0.9 * c.L, c.L], 24), Line([0, c.W / 2, c.W], 24)
    water = along_axes(inputs["rain"](x.gauss, y.gauss), x.value.T * x.weights, y.value.T * y.weights)
    gravel = np.cos(np.pi * y.gauss / c.W) ** 2 * (y.gauss < c.W / 2)
    water[:, -1] += np.outer(inputs["seepage"], y.load(gravel))
    (x_rates, x_shapes), (y_rates, y_shapes) = eigh(x.stiffness()[1:, 1:], np.diag(x.load()[1:])), y.modes()
    modal = along_axes(water[:, 1:], x_shapes.T, y_shapes.T) / np.add.outer(x_rates, y_rates)
    potential = along_axes(modal, x.basis(grid["x"])[:, 1:] @ x_shapes, y.basis(grid["y"]) @ y_shapes)
    return {"h": np.sqrt(inputs["river"][:, None, None] ** 2 + 2 * potential / c.K)}
