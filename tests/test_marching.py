"""The method of lines: its orders, exact solutions, the traps of stiff and narrow problems, and refusals."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.special import erfc

from opnet.fields import Field, Points
from opnet.problem.problem import read_problem
from opnet.problem.source import Source, seeded
from opnet.solvers.marching import Marching
from opnet.solvers.marching.elements import Elements
from opnet.solvers.marching.evolution import read_evolution
from opnet.solvers.marching.mesh import Mesh
from opnet.solvers.marching.radau import Radau
from opnet.solvers.marching.survey import survey
from opnet.solvers.marching.system import System
from opnet.solvers.marching.tableau import tableau
from opnet.solvers.marching.terms import Known
from opnet.solvers.solver import Unsolved

PI = np.pi
ROD = {"x": [0, 1], "t": [0, 1]}
COLD_ENDS = "u(0, t) = 0; u(1, t) = 0"


def problem_of(domain, equations, outputs="u", **ranges):
    inputs = {name: {"range": ends} if isinstance(ends, list) else ends for name, ends in ranges.items()}
    equations = equations.split("; ") if isinstance(equations, str) else equations
    return read_problem(
        {"domain": domain, "inputs": inputs, "outputs": list(outputs), "equations": equations}
    )


def solved(problem, tolerance=1e-7, cases=3):
    source = Source(problem, {})
    sample = source.draw(cases, seeded(1, "cases"))
    return sample, Marching(source, 0, tolerance).solve(sample)


def read(solution, name, grid, orders=None):
    field = Field(name, orders or (0,) * len(grid))
    return solution.fields(Points(tuple(map(torch.tensor, grid)), grid=True), [field])[field].numpy()


def assert_matches(problem, exact, limit=2e-7, tolerance=1e-7):
    """The first output, relative to its spread; and the solver's own estimate must not flatter it."""
    sample, solution = solved(problem, tolerance)
    count = {1: 499, 2: 61}.get(len(problem.domain), 9)
    grid = [low + (high - low) * (np.arange(count) + 0.5) / count for low, high in problem.domain.values()]
    assert solution.converged.all()
    for case, found in enumerate(read(solution, problem.outputs[0], grid)):
        inputs = {name: values[case].numpy() for name, values in sample.sensors.items()}
        true = exact(*np.meshgrid(*grid, indexing="ij"), **inputs)
        error = np.sqrt(np.mean((found - true) ** 2)) / true.std()
        assert error < limit
        assert error < 3 * solution.error[case] + limit / 5


@pytest.mark.parametrize("stages", [2, 4])
def test_radau_has_order_twice_its_stages_less_one(stages):
    slopes = tableau(stages).slopes

    def error(steps):
        growth = np.linalg.solve(slopes - 4j / steps * np.eye(stages), slopes.sum(1))[-1]
        return abs(growth**steps - np.exp(4j))

    assert np.log2(error(8) / error(16)) == pytest.approx(2 * stages - 1, abs=0.1)


def test_halving_the_elements_gains_the_order_of_their_polynomials():
    problem = problem_of(ROD, f"u_t = 0.1 * u_xx; {COLD_ENDS}; u(x, 0) = sin(pi * x)")
    evolution, x = read_evolution(problem), np.linspace(0, 1, 400)
    known = Known(problem.draw(1, seeded(0, "cases")), ["x", "t"])

    def error(elements):
        space = Elements(evolution, [Mesh(np.linspace(0, 1, elements + 1), 4, np.array([0.0, 1.0]))])
        march = Radau(System(space, known), survey(evolution, known)[1], 8, 1e-11, np.ones(1)).march(1e9)
        found = space.values(march.trajectory.states(np.ones(1)), 0, [x], [0])
        return np.linalg.norm(found - np.sin(PI * x) * np.exp(-0.1 * PI**2))

    assert np.log2(error(4) / error(8)) == pytest.approx(6, abs=0.2)


def relay(t, a):
    quarter = np.sqrt(2 * a)
    s = np.abs((t + 2 * quarter) % (4 * quarter) - 2 * quarter)
    return np.where(s < quarter, a - s**2 / 2, (2 * quarter - s) ** 2 / 2 - a)


ODES = {
    "a hundred periods": (
        problem_of({"t": [0, 1]}, "u_tt = -w**2 * u; u(0) = 1; u_t(0) = 0", w=[600, 700]),
        lambda t, w: np.cos(w * t),
    ),
    "growth from almost nothing": (
        problem_of({"t": [0, 100]}, "u_t = r * u * (1 - u); u(0) = 1e-30", r=[0.9, 1.2]),
        lambda t, r: 1 / (1 + 1e30 * np.exp(-r * t)),
    ),
    "a nanosecond pulse whose time is an input": (
        problem_of(
            {"t": [0, 1]}, "u_t = 1 - u + exp(-((t - c) / 1e-9)**2) / 1e-9 / sqrt(pi); u(0) = 0", c=[0.3, 0.6]
        ),
        lambda t, c: 1 - np.exp(-t) + (t > c) * np.exp(c - t),
    ),
    "a millikelvin, late in the epoch": (
        problem_of({"t": [1.7e9, 1.7e9 + 50]}, "u_t = (300.001 - u) / 5; u(1.7e9) = 300"),
        lambda t: 300.001 - 0.001 * np.exp(-(t - 1.7e9) / 5),
    ),
    "a force that the position switches": (
        problem_of({"t": [0, 6]}, "u_tt = 1 - 2 * step(u); u(0) = a; u_t(0) = 0", a=[1, 2]),
        relay,
    ),
    "a tank that empties": (
        problem_of({"t": [0, 3]}, "u_t = -sqrt(max(u, 0)); u(0) = a", a=[1, 2]),
        lambda t, a: np.maximum(np.sqrt(a) - t / 2, 0) ** 2,
    ),
    "an algebraic output under a logarithm": (
        problem_of({"t": [0, 5]}, "u_t = -v; log(v) = log(2 * u); u(0) = 1", "vu"),
        lambda t: 2 * np.exp(-2 * t),
    ),
    "equations on spans": (
        problem_of(
            {"t": [0, 3]},
            [
                {"eq": "u_t = 1", "where": {"t": [0, 1]}},
                {"eq": "u_t = -u", "where": {"t": [1, 3]}},
                "u(0) = 0",
            ],
        ),
        lambda t: np.where(t < 1, t, np.exp(1 - t)),
    ),
}

PDES = {
    "a start that disagrees with the wall": (
        problem_of(
            {"x": [0, 1], "t": [0, 0.01]},
            "u_t = k * u_xx; u(0, t) = 400; u_x(1, t) = 0; u(x, 0) = 300",
            k=[0.1, 1],
        ),
        lambda x, t, k: 300 + 100 * erfc(x / 2 / np.sqrt(k * t)),
    ),
    "a narrow spot": (
        problem_of(
            {"x": [-1, 1], "t": [0, 0.01]},
            "u_t = u_xx; u(-1, t) = 0; u(1, t) = 0; u(x, 0) = exp(-((x - 0.123) / 1e-5)**2)",
        ),
        lambda x, t: 1e-5 / np.sqrt(1e-10 + 4 * t) * np.exp(-((x - 0.123) ** 2) / (1e-10 + 4 * t)),
    ),
    "a soliton on a ring": (
        problem_of(
            {"x": [-25, 25], "t": [0, 2]},
            "u_t + 6 * u * u_x + u_xxx = 0; u(-25, t) = u(25, t); u(x, 0) = 0.5 / cosh(x / 2)**2",
        ),
        lambda x, t: 0.5 / np.cosh((x - t) / 2) ** 2,
    ),
    "a beam": (
        problem_of(
            ROD,
            f"u_tt + u_xxxx = 0; {COLD_ENDS}; u_xx(0, t) = 0; u_xx(1, t) = 0; "
            "u(x, 0) = sin(pi * x); u_t(x, 0) = 0",
        ),
        lambda x, t: np.sin(PI * x) * np.cos(PI**2 * t),
    ),
    "inflow": (
        problem_of(ROD, "u_t + c * u_x = 0; u(0, t) = sin(-5 * c * t); u(x, 0) = sin(5 * x)", c=[1, 2]),
        lambda x, t, c: np.sin(5 * (x - c * t)),
    ),
    "a dynamic condition, with time first": (
        problem_of(
            {"t": [0, 1], "x": [0, 1]},
            "u_t = u_xx; u(t, 0) = 0; u_t(t, 1) = -tan(1) * u_x(t, 1); u(0, x) = sin(x)",
        ),
        lambda t, x: np.exp(-t) * np.sin(x),
    ),
    "two layers, with the flux as an output": (
        problem_of(
            {"x": [0, 1.5], "t": [0, 1]},
            "q = -(1 + 3 * step(x - 0.5)) * u_x; u_t = -q_x; u(0, t) = 0; u(1.5, t) = 0; "
            "u(x, 0) = sin(2 * pi * x) * (1 - step(x - 0.5)) - sin(pi * (x - 0.5)) / 2 * step(x - 0.5)",
            "uq",
        ),
        lambda x, t: (
            np.exp(-4 * PI**2 * t) * np.where(x < 0.5, np.sin(2 * PI * x), -np.sin(PI * (x - 0.5)) / 2)
        ),
    ),
    "rates over decades": (
        problem_of(
            ROD,
            f"u_t = u_xx + k * (sin(pi * x) - u); {COLD_ENDS}; u(x, 0) = 0",
            k={"range": [0.1, 1e7], "log": True},
        ),
        lambda x, t, k: k / (k + PI**2) * (1 - np.exp(-(k + PI**2) * t)) * np.sin(PI * x),
    ),
    "a plate, periodic in one direction and cooled in the other": (
        problem_of(
            {"x": [0, 1], "y": [0, 1], "t": [0, 0.1]},
            "u_t = k * (u_xx + u_yy); u(0, y, t) = u(1, y, t); u_y(x, 0, t) = 0; "
            "u_y(x, 1, t) = -tan(1) * u(x, 1, t); u(x, y, 0) = sin(2 * pi * x + 1) * cos(y)",
            k=[0.5, 2],
        ),
        lambda x, y, t, k: np.sin(2 * PI * x + 1) * np.cos(y) * np.exp(-k * (4 * PI**2 + 1) * t),
    ),
    "Taylor-Green vortices carried by a current, in metres and seconds": (
        problem_of(
            {"x": [0, 2e5 * PI], "y": [0, 2e5 * PI], "t": [0, 1e6]},
            "q_t + (0.1 - p_y) * q_x + p_x * q_y = 1000 * (q_xx + q_yy); p_xx + p_yy - p / 1e10 = q; "
            f"q(0, y, t) = q({2e5 * PI}, y, t); q(x, 0, t) = q(x, {2e5 * PI}, t); "
            f"p(0, y, t) = p({2e5 * PI}, y, t); p(x, 0, t) = p(x, {2e5 * PI}, t); "
            "q(x, y, 0) = -3e-6 * sin(x / 1e5) * sin(y / 1e5)",
            "pq",
        ),
        lambda x, y, t: 1e4 * np.sin((x - 0.1 * t) / 1e5) * np.sin(y / 1e5) * np.exp(-2e-7 * t),
    ),
    "transport across a plate": (
        problem_of(
            {"x": [0, 1], "y": [0, 1], "t": [0, 0.5]},
            "u_t + u_x + u_y = 0; u(0, y, t) = sin(2 * y - 5 * t); u(x, 0, t) = sin(3 * x - 5 * t); "
            "u(x, y, 0) = sin(3 * x + 2 * y)",
        ),
        lambda x, y, t: np.sin(3 * x + 2 * y - 5 * t),
    ),
    "a block": (
        problem_of(
            {"x": [0, 1], "y": [0, 1], "z": [0, 1], "t": [0, 0.2]},
            "u_t = u_xx + u_yy + u_zz; u(0, y, z, t) = 0; u_x(1, y, z, t) = 0; u_y(x, 0, z, t) = 0; "
            "u(x, 1, z, t) = 0; u(x, y, 0, t) = 0; u_z(x, y, 1, t) = 0; "
            "u(x, y, z, 0) = sin(pi * x / 2) * cos(pi * y / 2) * sin(pi * z / 2)",
        ),
        lambda x, y, z, t: (
            np.sin(PI * x / 2) * np.cos(PI * y / 2) * np.sin(PI * z / 2) * np.exp(-0.75 * PI**2 * t)
        ),
    ),
}


@pytest.mark.parametrize("name", ODES | PDES)
def test_it_meets_an_exact_solution(name):
    assert_matches(*(ODES | PDES)[name], limit=5e-7)


def test_a_smaller_tolerance_gives_a_smaller_error():
    assert_matches(*PDES["inflow"], limit=1e-10, tolerance=1e-11)


@pytest.mark.parametrize("tolerance", [1e-3, 1e-4, 1e-5])
def test_no_unchecked_case_is_worse_than_it_claims(tolerance):
    equations = "u_t = a * u - u * v; v_t = u * v - b * v; u(0) = c; v(0) = 1"
    problem = problem_of({"t": [0, 20]}, equations, "uv", a=[0.5, 2], b=[0.5, 2], c=[0.2, 3])
    sample, exact = solved(problem, 1e-10, cases=200)
    quick, grid = Marching(Source(problem, {}), 0, tolerance).correct(sample, None), [np.linspace(0, 20, 400)]
    true = read(exact, "u", grid)
    errors = np.sqrt(np.mean((read(quick, "u", grid) - true) ** 2, axis=1)) / true.std()
    assert (errors <= quick.error.numpy()).all()


def test_an_outbreak_among_millions_agrees_with_scipy():
    equations = "S_t = -c * S * I / 9e6; I_t = c * S * I / 9e6 - 0.4 * I; S(0) = 9e6 - 8; I(0) = 8"

    def infected(t, c):
        def slopes(_, y):
            return [-c * y[0] * y[1] / 9e6, c * y[0] * y[1] / 9e6 - 0.4 * y[1]]

        return solve_ivp(slopes, (0, 140), [9e6 - 8, 8], "DOP853", t, rtol=1e-12, atol=1e-12).y[1]

    assert_matches(problem_of({"t": [0, 140]}, equations, "IS", c=[0.55, 0.7]), infected)


def test_a_drawn_force_and_the_spline_through_its_sensors_give_one_answer():
    force = {"over": ["t"], "sensors": 201, "family": "gaussian_process", "length": 1}
    problem = problem_of({"t": [0, 10]}, "u_tt + u_t + u**3 = f; u(0) = 0; u_t(0) = 0", f=force)
    (sample, drawn), t = solved(problem), np.linspace(0, 10, 201)
    through = Marching(Source(problem, {}), 0, 1e-7).solve(problem.through(sample.sensors))
    u, speed, acceleration = (read(drawn, "u", [t], (order,)) for order in range(3))
    assert read(through, "u", [t]) == pytest.approx(u, abs=1e-6)
    assert acceleration + speed + u**3 == pytest.approx(sample.sensors["f"].numpy(), abs=1e-3)


def test_the_start_is_the_initial_value_even_where_the_wall_disagrees():
    _, solution = solved(problem_of(ROD, f"u_t = u_xx; {COLD_ENDS}; u(x, 0) = 1"), tolerance=1e-3)
    assert read(solution, "u", [np.linspace(0, 1, 50), np.zeros(1)]) == pytest.approx(1)


def test_a_case_that_blows_up_stops_no_other():
    sample, solution = solved(problem_of({"t": [0, 1]}, "u_t = u**2; u(0) = a", a=[0.1, 1.3]), cases=24)
    a, end = sample.sensors["a"].numpy(), read(solution, "u", [np.ones(1)])[:, 0]
    assert (a > 1).any()
    assert solution.converged.tolist() == (a < 1).tolist()
    assert np.isnan(end[a > 1]).all()
    assert end[a < 1] == pytest.approx(1 / (1 / a[a < 1] - 1), rel=1e-5)


@pytest.mark.parametrize(
    ("domain", "equations", "cause"),
    [
        ({"x": [0, 1]}, "u_xx = 1; u(0) = 0; u(1) = 0", "no time"),
        ({"t": [0, 1]}, "u_tt = -u; u(0) = 1", "need 2 conditions in t, and have 1"),
        ({"t": [0, 1]}, "u_tt = -u; u(0) = 1; u(1) = 0", "neither an initial value"),
        ({"t": [0, 2]}, "u_t = u**2; u(0) = 1", "at t = 1 the solution blows up"),
        (ROD, f"u_t + u_x = 0; {COLD_ENDS}; u(x, 0) = sin(pi * x)", "need 1 conditions in x, and have 2"),
        (ROD, f"u_t = -1e-4 * u_xx; {COLD_ENDS}; u(x, 0) = sin(pi * x)", "grow the faster the shorter"),
        (ROD, f"u_tt = -u_xx; {COLD_ENDS}; u(x, 0) = sin(pi * x); u_t(x, 0) = 0", "grow the faster"),
        (ROD, "u_t + 0.1 * u_x = 0; u(1, t) = 1 - 0.1 * t; u(x, 0) = x", "not at the ends that need them"),
    ],
)
def test_it_refuses_with_the_cause(domain, equations, cause):
    with pytest.raises(Unsolved, match=cause):
        solved(problem_of(domain, equations))
