"""The boundary-value solver against exact solutions, over whole ranges of hard problems."""

from unittest import mock

import numpy as np
import pytest
import torch
from numpy import cos, cosh, exp, log, pi, sqrt
from scipy.optimize import brentq
from scipy.special import ellipj, ellipk, erf

from opnet.fields import Field, Points
from opnet.planning.fluxes import Mixed
from opnet.problem.answers import Answers
from opnet.problem.problem import read_problem
from opnet.problem.source import Source
from opnet.solvers.boundary_value import BoundaryValue
from opnet.solvers.boundary_value.newton import Newton
from opnet.solvers.boundary_value.spline import POINTS, Mesh, Spline
from opnet.solvers.boundary_value.system import System
from opnet.solvers.solver import Unsolved

X = np.linspace(0, 1, 201)
FOLD = 4.79871456


def problem_of(equations, a, **more):
    listed = equations.split("; ") if isinstance(equations, str) else equations
    outputs = ["u", "v"] if "v" in str(equations) else ["u"]
    inputs = {"a": {"range": [min(a), max(a)]}}
    return read_problem(
        {"domain": {"x": [0, 1]}, "inputs": inputs, "outputs": outputs, "equations": listed, **more}
    )


def solved(equations, a, x=X, order=0, **more):
    problem, u = problem_of(equations, a, **more), Field("u", (order,))
    sample = problem.through({"a": torch.tensor(a, dtype=torch.float64)})
    solution = BoundaryValue(Source(problem, {}), 0, 1e-7).solve(sample)
    return solution.fields(Points((torch.tensor(x),), grid=True), [u])[u].numpy(), solution


def worst(values, truths):
    return (np.linalg.norm(values - truths, axis=1) / np.linalg.norm(truths, axis=1)).max()


def bratu(a, upper=False):
    theta = brentq(lambda t: t - sqrt(2 * a) * cosh(t / 4), FOLD, 60 if upper else 0)
    return -2 * log(cosh((X - 0.5) * theta / 2) / cosh(theta / 4))


def elastica(a):
    m = brentq(lambda m: ellipk(m) - sqrt(a), 0, 1 - 1e-15)
    return 2 * np.arcsin(sqrt(m) * ellipj(sqrt(a) * X, m)[0])


EXACT = {
    "a boundary layer": (
        "u_x = u_xx / a + 1; u(0) = 0; u(1) = 0",
        [1, 1e3, 1e7],
        lambda a: X - (exp(a * (X - 1)) - exp(-a)) / (1 - exp(-a)),
    ),
    "an interior layer": (
        "1e-8 * u_xx + (x - a) * u_x = 0; u(0) = -1; u(1) = 1",
        [0.2001, 0.7999],
        lambda a: erf((X - a) / sqrt(2e-8)),
    ),
    "a narrow source beside a broad one": (
        "-u_xx = 2 + exp(-((x - a) / 1e-6)**2) / (1e-6 * sqrt(pi)); u(0) = 0; u(1) = 0",
        [0.2123, 0.7771],
        lambda a: X * (1 - X) + np.minimum(X * (1 - a), a * (1 - X)),
    ),
    "fifty waves": ("u_xx + a**2 * u = 0; u(0) = 1; u_x(1) = -a * sin(a)", [5, 314], lambda a: cos(a * X)),
    "a beam in tension": (
        "u_xxxx - a**2 * u_xx = a**2; u(0) = 0; u_x(0) = 0; u(1) = 0; u_x(1) = 0",
        [1, 1e4],
        lambda a: X * (1 - X) / 2 + (exp(-a * X) + exp(a * (X - 1)) - 1 - exp(-a)) / (2 * a * (1 - exp(-a))),
    ),
    "two materials": (
        "v = -(1 + 99 * step(x - a)) * u_x; v_x = 0; u(0) = 0; u(1) = 1",
        [0.21, 0.77],
        lambda a: np.minimum(X, a + (X - a) / 100) / (a + (1 - a) / 100),
    ),
    "an equation for each part": (
        [
            {"eq": "u_xx = 2 * a", "where": {"x": [0, 0.3]}},
            {"eq": "u_xx = 0", "where": {"x": [0.3, 1]}},
            "u(0) = 0",
            "u_x(1) = 0",
        ],
        [1, 2],
        lambda a: a * (np.minimum(X - 0.3, 0) ** 2 - 0.09),
    ),
    "a value from inside": (
        "u_xx = a * u(0.5) - 1; u(0) = 0; u(1) = 0",
        [1, 2],
        lambda a: 4 * X * (1 - X) / (8 + a),
    ),
    "a ring": (
        "u_xx - a * u**3 = -4 * pi**2 * cos(2 * pi * x) - a * (2 + cos(2 * pi * x))**3; u(0) = u(1)",
        [1, 5],
        lambda a: 2 + cos(2 * pi * X),
    ),
    "a conductivity that all but vanishes": (
        "diff(u * u_x, x) = -a; u(0) = 1e-3; u(1) = 1",
        [1, 2],
        lambda a: sqrt(1e-6 + (1 - 1e-6) * X + a * X * (1 - X)),
    ),
    "a small value that grows": (
        "u_x = 60 * (u - step(x - 0.9)) ; u(0) = 1e-26 * a",
        [1, 2],
        lambda a: 1e-26 * a * exp(60 * X) - np.expm1(60 * np.maximum(X - 0.9, 0)),
    ),
    "a straight column buckles": ("u_xx + a * sin(u) = 0; u(0) = 0; u_x(1) = 0", [2.6, 30], elastica),
    "so does one of first order": ("u_x = v; v_x = -a * sin(u); u(0) = 0; v(1) = 0", [3, 5], elastica),
}


@pytest.mark.parametrize("name", EXACT)
def test_hard_problems_are_solved_over_their_range(name):
    equations, a, exact = EXACT[name]
    u, solution = solved(equations, a)
    assert worst(u, [exact(value) for value in a]) < 1e-7
    assert solution.error.max() <= 1e-7


def test_the_error_at_the_points_falls_at_the_order_of_the_polynomials():
    problem = problem_of("u_x = 20 * cos(20 * x); u(0) = 0 * a", [1, 2])
    sample, x = problem.through({"a": torch.ones(1, dtype=torch.float64)}), torch.tensor(X)[None]
    newton, errors = Newton(System(problem), sample, torch.zeros(1), x, 100, 1000), []
    for elements in (6, 12):
        mesh = Mesh.between(torch.linspace(0, 1, elements + 1, dtype=torch.float64)[None], 0)
        spline = newton.converge(Spline.fit(mesh, (1,), lambda _, d, at, on=mesh: 0 * on.at(at)), 1e-12)
        errors.append(float((spline.at(0, 0, x) - torch.sin(20 * x)).norm()))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(POINTS + 1, abs=0.5)


BRATU = "u_xx + a * exp(u) = 0; u(0) = 0; u(1) = 0"


def test_cases_are_solved_up_to_the_fold_and_not_past_it():
    u, solution = solved(BRATU, [0.5, 3.5138, 3.5139, 3.58])
    assert solution.converged.tolist() == [True, True, False, False]
    assert worst(u[:2], [bratu(0.5), bratu(3.5138)]) < 1e-7
    assert np.isnan(u[2:]).all()


def test_a_guess_picks_the_unstable_solution():
    u, _ = solved(BRATU, [0.5, 3.4], guess={"u": "4 * sin(pi * x)"})
    assert worst(u, [bratu(0.5, upper=True), bratu(3.4, upper=True)]) < 1e-7


def test_a_column_bends_to_the_side_of_its_load_however_small():
    u, _ = solved("u_xx + 4 * sin(u) + a = 0; u(0) = 0; u_x(1) = 0", [-1e-8, 1e-8])
    assert worst(u, [-elastica(4), elastica(4)]) < 1e-7


def test_slopes_match_troeschs_first_integral():
    ends, a = np.array([0.0, 1.0]), np.array([1.0, 10.0])
    slopes, _ = solved("u_xx = a * sinh(a * u); u(0) = 0; u(1) = 1", a.tolist(), ends, order=1)
    np.testing.assert_allclose(slopes[:, 0], [0.8452026853, 3.583377846e-4], rtol=1e-7)
    np.testing.assert_allclose(slopes[:, 1] ** 2 - slopes[:, 0] ** 2, 4 * np.sinh(a / 2) ** 2, rtol=1e-7)


def test_a_concentration_does_not_cross_the_pole_of_its_uptake():
    u, _ = solved("u_xx = a * u / (0.01 + u); u_x(0) = 0; u(1) = 1", [3, 20])
    assert 0 < u.min() < 1e-9


@pytest.mark.parametrize(("unit", "offset", "start"), [(1e-12, 0, 0), (1e9, 0, 0), (1, 1e4, 1e6)])
def test_units_and_offsets_change_nothing(unit, offset, start):
    equations = (
        f"1e4 * u_xx / {unit} + a * exp((u - {offset}) / {unit}) = 0; "
        f"u({start}) = {offset}; u({start + 100}) = {offset}"
    )
    u, _ = solved(equations, [1, 3.5], start + 100 * X, domain={"x": [start, start + 100]})
    assert worst((u - offset) / unit, [bratu(1), bratu(3.5)]) < 1e-7


@pytest.mark.parametrize(
    "equations",
    ["u_xx = 0; u_x(0) = a; u_x(1) = a", "u_xx + pi**2 * u = a; u(0) = 0; u(1) = 0", "u_xx = a; u(0) = 0"],
)
def test_a_problem_without_an_isolated_solution_is_unsolved(equations):
    with pytest.raises(Unsolved):
        solved(equations, [1, 2])


def corrected(equations, a, near):
    problem, u = problem_of(equations, a[:2]), Field("u", (0,))
    sample = problem.through({"a": torch.tensor(a, dtype=torch.float64)})
    start = Answers(
        problem, sample, problem_of("u = a", a, guess={"u": near}).guessed(sample), torch.zeros(3)
    )
    solution = BoundaryValue(Source(problem, {}), 0, 1e-7).correct(sample, start)
    return solution.fields(Points((torch.tensor(X),), grid=True), [u])[u].numpy(), solution


def test_a_correction_takes_a_near_answer_to_the_solution():
    a = [1, 3, 2]
    u, solution = corrected(
        "u_xx + a * exp(u) = 0; u(0) = 0; u(1) = 0", a, "(a + a**3 / 16) * x * (1 - x) / 1.9"
    )
    assert worst(u, [bratu(own) for own in a]) <= solution.error.max() < 1e-7


def test_a_correction_of_a_layered_problem_needs_no_start_for_its_flux():
    problem = problem_of("diff((1 + step(x - 0.4)) * u * u_x, x) = 0; u(0) = 1; u(1) = a", [1.5, 2])
    sample, u = problem.through({"a": torch.tensor([1.6], dtype=torch.float64)}), Field("u", (0,))
    near = problem_of("u = a", [1, 2], guess={"u": "sqrt(1.001 + 1.56 * (x + min(x, 0.4)) / 1.4)"})
    solver = Mixed(BoundaryValue, Source(problem, {}), 0, 1e-7)
    with mock.patch.object(BoundaryValue, "solve", side_effect=AssertionError):
        solution = solver.correct(sample, Answers(problem, sample, near.guessed(sample), torch.zeros(1)))
    found = solution.fields(Points((torch.tensor(X),), grid=True), [u])[u].numpy()
    assert worst(found, [sqrt(1 + 1.56 * (X + np.minimum(X, 0.4)) / 1.4)]) < 1e-7


def test_a_correction_follows_each_cases_own_kink():
    a = [0.2, 0.8, 0.4321]
    u, _ = corrected("u_xx = 2 * step(x - a); u(0) = 0; u_x(0) = 0", a, "0")
    assert worst(u, [np.maximum(X - own, 0) ** 2 for own in a]) < 1e-12


def test_a_correction_leaves_a_case_that_the_draws_mesh_cannot_hold():
    _, solution = corrected("u_xx = -a**2 * u; u(0) = 0; u_x(0) = a", [1, 2, 80], "0")
    assert solution.converged.tolist() == [True, True, False]
