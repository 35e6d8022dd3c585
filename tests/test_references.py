"""The reference solutions: each solves its equations, by checks that do not share its method."""

import pkgutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.special import erf, erfc

from opnet.errors import UserError
from opnet.solvers.references import cavity, integrals, modal, reaction, transport

PROBLEM_FILES = (Path(__file__).parents[1] / "conf" / "problem").glob("*.yaml")
PROBLEMS = [yaml.safe_load(path.read_text()) for path in sorted(PROBLEM_FILES)]
X = np.linspace(0, 1, 21)
GRID = {"x": X, "t": np.linspace(0, 1, 11)}
STEP = 1e-3
STENCIL = STEP * np.arange(-2, 3)
SLOPE = np.array([1, -8, 0, 8, -1]) / (12 * STEP)
CURVATURE = np.array([-1, 16, -30, 16, -1]) / (12 * STEP**2)


def cases(*formulas):
    """An input function with one case for each formula."""
    return lambda *axes: np.stack([formula(*np.meshgrid(*axes, indexing="ij")) for formula in formulas])


def sine(k, x):
    return np.sin(k * np.pi * x)


def error(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


def local(patch):
    """Value, two slopes and two curvatures in the middle of values on a 5x5 stencil."""
    first, second = patch[:, :, 2], patch[:, 2, :]
    return patch[:, 2, 2], first @ SLOPE, second @ SLOPE, first @ CURVATURE, second @ CURVATURE


@pytest.mark.parametrize("problem", [p for p in PROBLEMS if "reference" in p], ids=lambda p: p["name"])
def test_a_built_in_answers_on_any_grid_and_heeds_every_constant(problem):
    solve = pkgutil.resolve_name(problem["reference"])
    shapes = cases(lambda x, y=0.5: 1 + sine(2, x) * sine(1, y) / 2, lambda x, y=0.5: 1 + sine(4, x) * y / 3)
    inputs = {
        name: shapes if "over" in kind else np.array([1, 2]) for name, kind in problem["inputs"].items()
    }
    grid = {name: np.array([0.8, 0, 0.45, 0.1, 0.45])[axis:] for axis, name in enumerate(problem["domain"])}
    constants = problem.get("constants", {})
    answer = solve(inputs, grid, constants)
    assert list(answer) == problem["outputs"]
    backwards = solve(inputs, {name: axis[::-1] for name, axis in grid.items()}, constants)
    for name, values in answer.items():
        assert values.shape == (2, *map(len, grid.values()))
        assert np.isfinite(values).all()
        assert_allclose(np.flip(backwards[name])[::-1], values, atol=1e-9)
    for constant, value in constants.items():
        changed = solve(inputs, grid, constants | {constant: 1.37 * value})
        assert max(error(changed[name], answer[name]) for name in answer) > 1e-4, constant


def test_conduction_is_a_straight_line_to_the_hot_end():
    answer = integrals.conduction({"T_bc": np.array([60, 10])}, {"x": np.array([0, 1, 2])}, {"L": 2})
    assert_allclose(answer["T"], [[0, 30, 60], [0, 5, 10]])


def test_the_antiderivative_is_exact_for_fast_waves_and_narrow_bumps():
    f = cases(lambda x: np.cos(90 * x), lambda x: np.exp(-(((x - 0.4) / 0.02) ** 2)))
    truth = [np.sin(90 * X) / 90, 0.01 * np.sqrt(np.pi) * (1 + erf((X - 0.4) / 0.02))]
    assert_allclose(integrals.antiderivative({"f": f}, GRID, {})["u"], truth, atol=1e-14)


@pytest.mark.parametrize(("modulus", "inertia", "length"), [(1, 1, 1), (7, 0.3, 2)])
def test_the_cantilever_matches_the_tables_for_even_and_rising_loads(modulus, inertia, length):
    x = length * X
    even = x**4 / 24 - length * x**3 / 6 + length**2 * x**2 / 4
    rising = x**5 / 120 - length**2 * x**3 / 12 + length**3 * x**2 / 6
    inputs, constants = {"q": cases(np.ones_like, lambda x: x)}, {"E": modulus, "I": inertia, "L": length}
    w = integrals.cantilever(inputs, {"x": x}, constants)["w"]
    assert_allclose(-modulus * inertia * w, [even, rising], atol=1e-13)


@pytest.mark.parametrize("mode", [3, 25, 64, 150])
def test_heat_damps_each_mode_at_its_own_rate(mode):
    x, t = 2 * X**2, 0.5 * X**6
    truth = sum(np.outer(sine(k, x / 2), np.exp(-0.7 * (k * np.pi / 2) ** 2 * t)) for k in (1, mode))
    a = cases(lambda x: sine(1, x / 2) + sine(mode, x / 2))
    u = modal.heat({"a": a}, {"x": x, "t": t}, {"L": 2, "kappa": 0.7})["u"]
    assert_allclose(u[0], truth, atol=1e-12)


def test_heat_from_a_uniform_start_has_the_error_function_at_each_end():
    t = np.array([0, 1e-4, 2e-3])
    u = modal.heat({"a": cases(np.ones_like)}, {"x": X, "t": t}, {"L": 1, "kappa": 1})["u"][0]
    depth = 2 * np.sqrt(t[1:])
    assert_allclose(u[:, 0], 1)
    assert_allclose(u[:, 1:], erf(X[:, None] / depth) - erfc((1 - X[:, None]) / depth), atol=1e-12)


def test_the_string_is_its_standing_waves_at_any_speed_and_length():
    x, t = 2 * X, np.linspace(0, 7, 30)
    truth = sum(np.outer(sine(k, x / 2), np.cos(1.37 * k * np.pi * t / 2)) for k in (1, 10))
    a = cases(lambda x: sine(1, x / 2) + sine(10, x / 2))
    assert_allclose(modal.string({"a": a}, {"x": x, "t": t}, {"L": 2, "c": 1.37})["u"][0], truth, atol=1e-12)


def test_the_string_is_upside_down_and_reversed_after_half_a_period():
    a = cases(lambda x: np.minimum(x / 0.3, (1 - x) / 0.7))
    u = modal.string({"a": a}, {"x": X, "t": np.ones(1)}, {"L": 1, "c": 1})["u"]
    assert_allclose(u[:, :, 0], -a(1 - X), atol=1e-14)


@pytest.mark.parametrize(("m", "n"), [(1, 2), (10, 3), (2, 30)])
def test_a_mode_of_the_square_keeps_its_shape_on_the_plate_and_the_membrane(m, n):
    grid = {"x": X**2, "y": X[1:] ** 3, "t": np.array([0, 0.13, 0.5])}
    mode, k = cases(lambda x, y: sine(m, x) * sine(n, y)), np.pi * np.hypot(m, n)
    shape = mode(grid["x"], grid["y"])
    assert error(modal.plate({"q": mode}, grid, {"D": 0.01})["w"], shape / (0.01 * k**4)) < 1e-9
    u = modal.membrane({"a": mode}, grid, {"c": 1.37})["u"]
    assert error(u, shape[..., None] * np.cos(1.37 * k * grid["t"])) < 1e-12


def test_an_evenly_loaded_plate_sags_by_the_tabled_amount():
    middle = {"x": np.array([0.5]), "y": np.array([0.5])}
    w = modal.plate({"q": cases(lambda x, y: np.ones_like(x))}, middle, {"D": 1})["w"]
    assert w.item() == pytest.approx(0.00406235, abs=5e-9)


def test_advection_converges_at_second_order_to_a_closed_form_with_its_kink():
    x, t = np.meshgrid(np.linspace(0, 1, 101), np.linspace(0, 1, 101), indexing="ij")
    late = t - np.log(1 + 3 * x) / 3
    truth = np.where(late > 0, sine(0.5, late), sine(1, (np.exp(-3 * late) - 1) / 3))
    arguments = {"c": cases(lambda x: 1 + 3 * x)}, {"x": x[:, 0], "t": t[0]}, {}
    coarse, fine = (error(transport.advection(*arguments, nodes=n)["u"][0], truth) for n in (32, 128))
    assert np.log2(coarse / fine) / 2 == pytest.approx(2, abs=0.15)
    assert error(transport.advection(*arguments)["u"][0], truth) < 1e-6


STARTS = cases(
    lambda x: 0.8 * sine(2, x) + 0.1 * np.cos(6 * np.pi * x), lambda x: 0.7 + 0.5 * sine(2, x - 0.2)
)


@pytest.mark.parametrize("nu", [0.01, 0.003, 0.5])
def test_burgers_agrees_with_fourier_time_stepping(nu):
    count = 512 if nu < 0.01 else 256 if nu < 0.1 else 32
    x, t, k = (
        np.arange(count) / count,
        np.array([0, 1e-9, 1e-4, 0.3, 0.6]),
        2j * np.pi * np.arange(count // 2 + 1),
    )

    def rate(_, u):
        u = u.reshape(2, count)
        return np.fft.irfft(nu * k**2 * np.fft.rfft(u) - k * np.fft.rfft(u**2 / 2)).ravel()

    stepped = solve_ivp(rate, (0, t[-1]), STARTS(x).ravel(), "DOP853", t, rtol=1e-9, atol=1e-10).y
    u = transport.burgers({"a": STARTS}, {"x": x[::4], "t": t}, {"nu": nu})["u"]
    assert error(u, stepped.reshape(2, count, -1)[:, ::4]) < 1e-6


def test_burgers_converges_faster_than_any_power():
    grid = {"x": X, "t": np.array([1.0])}
    rough, better, best = (
        transport.burgers({"a": STARTS}, grid, {"nu": 0.01}, n)["u"] for n in (16, 64, 512)
    )
    assert error(better, best) < 1e-12 < 1e-6 < error(rough, best)


SOURCES = cases(lambda x: 1 + np.sin(9 * x), lambda x: np.cos(14 * x) - x)


@pytest.mark.parametrize(("diffusivity", "rate"), [(0.01, 0.01), (0.001, 0.6), (2, -3)])
def test_diffusion_reaction_meets_its_equation_and_its_conditions(diffusivity, rate):
    def solve(grid):
        return reaction.diffusion_reaction({"f": SOURCES}, grid, {"D": diffusivity, "rate": rate})["u"]

    for x, t in [(0.03, 0.2), (0.6, 0.9)]:
        u, _, u_t, u_xx, _ = local(solve({"x": x + STENCIL, "t": t + STENCIL}))
        assert_allclose(u_t - diffusivity * u_xx - rate * u**2, SOURCES(np.array([x]))[:, 0], atol=1e-5)
    u = solve(GRID)
    assert_allclose(u[:, [0, -1]], 0, atol=1e-11)
    assert_allclose(u[:, :, 0], 0, atol=1e-11)


def test_diffusion_reaction_is_of_fourth_order_in_time():
    arguments = {"f": SOURCES}, {"x": X, "t": np.ones(1)}, {"D": 0.01, "rate": 0.5}
    coarse, fine, best = (reaction.integrate(*arguments, degree=32, step=1 / n) for n in (32, 64, 512))
    assert np.log2(error(coarse, best) / error(fine, best)) == pytest.approx(4, abs=0.3)


def test_diffusion_reaction_resolves_the_early_layers_at_the_ends():
    grid = {"x": np.linspace(0, 0.1, 21), "t": np.array([0.005, 0.05])}
    z = grid["x"][:, None] / (2 * np.sqrt(0.01 * grid["t"]))
    truth = grid["t"] * (1 - (1 + 2 * z**2) * erfc(z) + 2 * z * np.exp(-(z**2)) / np.sqrt(np.pi))
    u = reaction.diffusion_reaction({"f": cases(np.ones_like)}, grid, {"D": 0.01, "rate": 0})["u"]
    assert error(u[0], truth) < 2e-7


LIDS = cases(np.zeros_like, lambda x: 2 * np.sin(13 * x + 1))


@pytest.mark.parametrize(("x", "y"), [(0.4, 0.3), (0.1, 0.9)])
def test_stokes_balances_momentum_and_keeps_volume(x, y):
    answer = cavity.stokes({"g": LIDS}, {"x": x + STENCIL, "y": y + STENCIL}, {"mu": 0.03})
    (_, u_x, _, u_xx, u_yy), (_, _, v_y, v_xx, v_yy), (_, p_x, p_y, _, _) = map(local, answer.values())
    assert_allclose([0.03 * (u_xx + u_yy), 0.03 * (v_xx + v_yy)], [p_x, p_y], atol=1e-5)
    assert_allclose(u_x, -v_y, atol=1e-6)


def test_stokes_meets_the_walls_between_the_fitted_points_and_pins_the_pressure():
    s = np.linspace(0, 1, 101)
    u, v, p = cavity.stokes({"g": LIDS}, {"x": s, "y": s}, {"mu": 0.01}).values()
    assert_allclose(u[:, :, -1], (1 + LIDS(s) / 10) * s * (1 - s), atol=3e-6)
    assert_allclose([u[:, :, 0], u[:, 0], u[:, -1], v[:, :, 0], v[:, :, -1], v[:, 0], v[:, -1]], 0, atol=3e-6)
    assert_allclose(p[:, 50, 0], 0, atol=1e-9)
    assert np.abs(p[:, [0, -1], -1]).max() < 2 * np.abs(p[:, [1, -2], -2]).max()


def test_stokes_converges_as_its_basis_grows():
    coarse, fine = (cavity.fit(LIDS, size)[2] for size in (16, 32))
    assert fine < coarse / 4


@pytest.mark.parametrize(
    ("solve", "inputs", "constants", "cause"),
    [
        (transport.advection, {"c": cases(lambda x: x - 0.5)}, {}, "must stay positive"),
        (transport.burgers, {"a": STARTS}, {"nu": 0}, "must be positive"),
        (transport.burgers, {"a": STARTS}, {"nu": 1e-5}, "viscosity nu above"),
        (reaction.diffusion_reaction, {"f": SOURCES}, {"D": 0.01, "rate": 50}, "blows up"),
        (cavity.stokes, {"g": cases(lambda x: 5.0 * (x > 0.4))}, {"mu": 1}, "misses the lid"),
    ],
)
def test_a_solver_out_of_its_depth_says_so_and_gives_no_answer(solve, inputs, constants, cause):
    with pytest.raises(UserError, match=cause):
        solve(inputs, GRID | {"y": X}, constants)
