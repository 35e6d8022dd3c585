"""A reference is refused if it solves other equations, and never for being noisy."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.interpolate import RegularGridInterpolator, interp1d
from scipy.linalg import solve_banded
from scipy.special import erf

from opnet.config import problem_file
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.problem.problem import read_problem
from opnet.problem.source import Source
from opnet.solvers import reference
from opnet.solvers.solver import Unsolved

BUILT_IN = {
    file.stem: problem_file.read_problem(file)
    for file in sorted((Path(__file__).parents[1] / "conf" / "problem").glob("*.yaml"))
    if "reference:" in file.read_text()
}


def solver_of(file):
    return reference.ReferenceSolver(Source(read_problem(file), {}), seed=0, tolerance=1e-6)


@pytest.fixture
def check(monkeypatch):
    def checked(function, domain, *equations):
        monkeypatch.setattr(reference, "load", lambda *_: function)
        file = {"domain": domain, "inputs": {"a": {"range": [1, 2]}}, "outputs": ["u"], "reference": "own"}
        return solver_of(file | {"equations": list(equations)})

    return checked


def times_a(function):
    """The reference of a problem whose solution is proportional to its input."""
    return lambda inputs, grid, _: {"u": np.multiply.outer(inputs["a"], function(*np.ix_(*grid.values())))}


ROD = {"x": [0, 1], "t": [0, 0.5]}
COOLING = ["u_t = u_xx", "u(0, t) = 0", "u(1, t) = 0", "u(x, 0) = a * sin(pi * x)"]
INSULATED = ["u_t = u_xx", "u_x(0, t) = 0", "u_x(1, t) = 0", "u(x, 0) = a * cos(pi * x)"]


def first_mode(x, t):
    return np.sin(np.pi * x) * np.exp(-(np.pi**2) * t)


def finite_differences(cells, steps):
    """Crank-Nicolson for the insulated rod, interpolated linearly."""
    x, t, ratio = np.linspace(0, 1, cells + 1), np.linspace(0, 0.5, steps + 1), cells**2 / (4 * steps)
    bands = np.outer([-ratio, 1 + 2 * ratio, -ratio], np.ones(cells + 1))
    bands[0, 1] = bands[2, -2] = -2 * ratio
    u = [np.cos(np.pi * x)]
    for _ in range(steps):
        u.append(2 * solve_banded((1, 1), bands, u[-1]) - u[-1])
    table = RegularGridInterpolator((x, t), np.transpose(u))
    return lambda x, t: table((x, t))


def cut_series(terms):
    """A rod that starts at one temperature throughout."""
    k = np.pi * np.arange(1, 2 * terms, 2)
    return lambda x, t: (4 / k * np.sin(k * x[..., None]) * np.exp(-(k**2) * t[..., None])).sum(-1)


def van_der_pol(damping, method, linear):
    def rate(_, y):
        return y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]

    def solve(inputs, grid, _):
        runs = [solve_ivp(rate, (0, 30), [a, 0], method, rtol=1e-4, dense_output=True) for a in inputs["a"]]
        curves = [interp1d(run.t, run.y) if linear else run.sol for run in runs]
        return {"u": np.array([curve(grid["t"])[0] for curve in curves])}

    return solve


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_reference_passes(name):
    assert solver_of(BUILT_IN[name]).title.startswith(f"the reference {BUILT_IN[name]['reference']}")


@pytest.mark.parametrize(
    ("name", "equation", "text"),
    [
        ("wave", "wave", "u_tt = 1.04 * u_xx"),
        ("wave", "at_rest", "u_t(x, 0) = a(x)"),
        ("heat", "heat", "u_t = 1.04 * u_xx"),
        ("heat", "start", "u(x, 0) = 1.05 * a(x)"),
        ("beam", "beam", "w_xxxx = -1.04 * q(x)"),
        ("beam", "no_shear", "w_xxx(1) = 0.1"),
        ("burgers", "burgers", "u_t + 1.1 * u * u_x = nu * u_xx"),
        ("advection", "advection", "u_t + 1.05 * c(x) * u_x = 0"),
        ("membrane", "wave", "u_tt = u_xx + 1.1 * u_yy"),
        ("stokes", "momentum_x", "1.05 * mu * (u_xx + u_yy) = p_x"),
    ],
)
def test_a_built_in_with_an_edited_equation_is_refused(name, equation, text):
    with pytest.raises(UserError, match=f"does not solve equation '{equation}'"):
        solver_of(BUILT_IN[name] | {"equations": BUILT_IN[name]["equations"] | {equation: text}})


@pytest.mark.parametrize(
    ("number", "text", "percent"),
    [
        (1, "u_t = 1.03 * u_xx", 3),
        (1, "u_t = u_xx - 2 * u", 20),
        (1, "u_t = u_xx * (1 + 0.25 * step(x - 0.7))", 19),
        (3, "u_x(1, t) = 0", 100),
        (4, "u(x, 0) = a * sin(2 * pi * x)", 100),
    ],
)
def test_a_refusal_names_the_equation_and_the_miss(number, text, percent, check):
    equations = [text if own == COOLING[number - 1] else own for own in COOLING]
    with pytest.raises(UserError, match=f"'equation_{number}' \\({re.escape(text)}\\).* {percent}% of"):
        check(times_a(first_mode), ROD, *equations)


@pytest.mark.parametrize(("length", "offset"), [(1e-6, 0), (1e4, 293)])
def test_units_and_offsets_decide_nothing(length, offset, check):
    def solve(inputs, grid, _):
        return {"u": offset + np.outer(inputs["a"], np.exp(-grid["x"] / length))}

    def checked(factor):
        decay = f"{factor * length} * u_x = {offset} - u"
        return check(solve, {"x": [0, 2 * length]}, decay, f"u(0) = {offset} + a")

    assert checked(1).title == "the reference own"
    with pytest.raises(UserError, match="equation_1"):
        checked(1.04)


@pytest.mark.parametrize(("cells", "steps"), [(10, 20), (20, 25), (50, 50), (200, 30), (30, 1000)])
def test_finite_differences_that_are_interpolated_linearly_pass(cells, steps, check):
    assert check(times_a(finite_differences(cells, steps)), ROD, *INSULATED)


def test_an_edit_shows_through_the_noise_of_finite_differences(check):
    with pytest.raises(UserError, match="equation_1"):
        check(times_a(finite_differences(200, 200)), ROD, "u_t = 1.1 * u_xx", *INSULATED[1:])


@pytest.mark.parametrize("terms", [8, 20, 100])
def test_a_cut_series_passes(terms, check):
    assert check(times_a(cut_series(terms)), ROD, *COOLING[:3], "u(x, 0) = a")
    k = np.pi * np.arange(1, 2 * terms, 2)
    sag = times_a(lambda x: (4 / k**3 * np.sin(k * x[:, None])).sum(1))
    assert check(sag, {"x": [0, 1]}, "u_xx = -a", "u(0) = 0", "u(1) = 0")


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(("damping", "method"), [(1, "RK45"), (10, "BDF"), (0.1, "LSODA")])
def test_a_loose_integrator_passes(damping, method, linear, check):
    equations = f"u_tt = {damping} * (1 - u**2) * u_t - u", "u(0) = a", "u_t(0) = 0"
    assert check(van_der_pol(damping, method, linear), {"t": [0, 30]}, *equations)


@pytest.mark.parametrize("place", [0.11, 0.5, 0.97])
def test_kinks_fronts_and_narrow_sources_pass(place, check):
    line, spike = {"x": [0, 1]}, f"a * exp(-((x - {place}) / 1e-5)**2) / sqrt(pi) / 1e-5"
    assert check(times_a(lambda x: (1 + erf((x - place) / 1e-5)) / 2), line, f"u_x = {spike}", "u(0) = 0")
    ramp, at_rest = times_a(lambda x: np.maximum(x - place, 0)), ("u(0) = 0", "u_x(0) = 0")
    assert check(ramp, line, f"u_xx = {spike}", *at_rest)
    assert check(
        times_a(lambda x: np.maximum(x - place, 0) ** 2 / 2), line, f"u_xx = a * step(x - {place})", *at_rest
    )
    carried = "u_t + u_x = 0", "u(0, t) = a", f"u(x, 0) = a * step({place} - x)"
    assert check(times_a(lambda x, t: 1.0 * (x - t <= place)), ROD, *carried)


@pytest.mark.parametrize("width", [1e-3, 1e-4, 1e-5, 1e-7])
def test_a_layer_or_a_ripple_too_fine_for_the_points_passes(width, check):
    def outflow(x, t=0):
        return x - width * np.exp((x - 1) / width) + 0 * t

    assert check(times_a(outflow), {"x": [0, 1]}, f"u_x = {width} * u_xx + a", "u_x(1) = 0")
    assert check(times_a(outflow), ROD, f"u_t + u_x = {width} * u_xx + a", "u_x(1, t) = 0")
    rippled = times_a(lambda t: t + width * np.sin(t / width))
    assert check(rippled, {"t": [0, 1]}, f"u_t = a + a * cos(t / {width})", "u_t(0) = 2 * a")
    assert check(times_a(lambda t: np.sin(t / width)), {"t": [0, 1]}, f"u_t(0) = a / {width}")


def test_a_hundred_periods_are_checked_and_many_more_are_said_not_to_be(check):
    def checked(end, stiffness):
        return check(times_a(np.cos), {"t": [0, end]}, f"u_tt = -{stiffness} * u", "u(0) = a")

    with pytest.raises(UserError, match="equation_1"):
        checked(630, 1.05)
    assert checked(630, 1).title == "the reference own"
    assert "could not be checked against 'equation_1'" in checked(1e5, 1).title


def test_a_solution_calls_the_function_once_and_keeps_its_gaps(check):
    calls = []

    def solve(inputs, grid, _):
        calls.append(grid)
        return {"u": np.outer(np.where(inputs["a"] > 2, np.nan, inputs["a"]), np.abs(grid["x"] - 0.25))}

    solver = check(solve, {"x": [0, 1]}, "u = a * abs(x - 0.25)")
    solution = solver.solve(solver.problem.through({"a": torch.tensor([2.0, 3.0], dtype=torch.float64)}))
    points, u = Points((torch.tensor([0.0, 1.0], dtype=torch.float64),), grid=True), Field("u", (0,))
    np.testing.assert_allclose(solution.fields(points, [u])[u], [[0.5, 1.5], [np.nan, np.nan]])
    np.testing.assert_allclose(solution.nodes[0], [0, 0.25, 1])
    assert len(calls) == 2


def test_without_a_reference_another_solver_may_try():
    with pytest.raises(Unsolved):
        solver_of(BUILT_IN["wave"] | {"reference": None})
