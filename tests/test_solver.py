"""The collocation solver: its algebra, its meshes, and what it must not call solved."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from opnet.data.cases import Observations
from opnet.fields import Points, midpoints
from opnet.numerics.chebyshev import Partition
from opnet.numerics.resolution import values_on
from opnet.problem.answers import Answers
from opnet.problem.problem import read_problem
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation import Collocation
from opnet.solvers.collocation.cases import solve_cases
from opnet.solvers.collocation.discretisation import Discretisation, first_guess, first_meshes
from opnet.solvers.collocation.space import Linearised, observed_rows
from opnet.solvers.collocation.survey import Survey, survey
from opnet.solvers.collocation.trial import Trial
from opnet.solvers.solver import Unsolved


def problem_of(coordinates, equations, outputs="u", **more):
    return read_problem(
        {
            "domain": {name: [0, 1] for name in coordinates},
            "inputs": {"a": {"range": [1, 2]}},
            "outputs": list(outputs),
            "equations": equations.split("; "),
            **more,
        }
    )


def random(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def error(values, truth):
    return float((values - truth).norm() / truth.norm())


@pytest.mark.parametrize("rows_of_points", [1, 2], ids=["shared points", "points of each case"])
def test_the_jacobian_its_transpose_and_the_normal_matrix_equal_autograd(rows_of_points):
    equations = "u_t = a * v * u_xx + u(0, t); v_x = sin(x * t) * u**2; u(x, 0) = a; v(1, t) = u_x(0.5, t)"
    problem = problem_of("xt", equations, "uv")
    sample, meshes = problem.draw(2, seeded(0, "cases")), first_meshes(problem, 5)
    guess, scales = first_guess(problem, meshes, sample)
    system = Discretisation(problem, meshes, scales)
    points = Points(tuple(random(2, rows_of_points, 7)), grid=False)
    measured = Observations(sample.sensors, points, {"v": random(2, 7)})
    rows = system.rows(guess, sample) + observed_rows(measured, {"v": 3.0})
    coefficients, change = random(2, 2, system.space.size)

    def joined(residuals):
        return torch.cat([residual.flatten(1) for residual in residuals], dim=1)

    def residuals(at):
        return joined(Linearised(system.space, rows, sample, at).residuals)

    # Cases do not act on each other, so the sum over the cases that are varied leaves each one's own matrix.
    jacobians = torch.autograd.functional.jacobian(residuals, coefficients, vectorize=True).sum(2)
    state = Linearised(system.space, rows, sample, coefficients)
    assert_close(joined(state.jvp(change)), (jacobians @ change[..., None])[..., 0])
    assert_close(state.vjp(state.residuals), (joined(state.residuals)[:, None] @ jacobians)[:, 0])
    assert_close(state.normal_matrix(), (jacobians.mT @ jacobians).mean(0))


def test_a_polynomial_solution_is_not_refined_at_any_tolerance():
    solver = Survey(Source(problem_of("xyt", "u_t = a * x * y; u(x, y, 0) = 0"), {}), 0, 1e-10)
    assert solver.converged
    assert solver.meshes == solver.first_meshes


def solved(coordinates, equations, a, **more):
    """The collocation solver's u for these inputs, on a grid; the grid; and the solution."""
    problem = problem_of(coordinates, equations, **more)
    solution = Collocation(Source(problem, {}), 0, 1e-7).solve(problem.through({"a": a}))
    points = Points((torch.linspace(0, 1, 41, dtype=torch.float64),) * len(coordinates), grid=True)
    return values_on(solution.fields, ["u"], points)[0], points, solution


def test_the_error_falls_with_the_degree_as_a_power_of_the_width():
    problem = problem_of("x", "u_xx = -9 * a * sin(3 * x); u(0) = 0; u(1) = a * sin(3)")
    sample, x = problem.draw(1, seeded(0, "cases")), torch.linspace(0, 1, 500, dtype=torch.float64)

    def error_on(pieces, terms):
        meshes = [Partition(np.linspace(0, 1, pieces + 1).tolist(), [terms] * pieces)]
        guess, scales = first_guess(problem, meshes, sample)
        trial = Trial.of(Discretisation(problem, meshes, scales), sample, guess, 1e-12)
        u = values_on(trial.fields, ["u"], Points((x,), grid=True))[0]
        return error(u, sample.sensors["a"] * torch.sin(3 * x))

    for terms in (6, 7):
        assert np.log2(error_on(4, terms) / error_on(8, terms)) == pytest.approx(terms, abs=0.3)


def test_cases_are_truer_than_the_surveys_mesh_and_know_their_error():
    a = torch.linspace(1, 2, 20, dtype=torch.float64)
    equations = "u_t = -20 * u**2; u(0) = a"
    u, points, solution = solved("t", equations, a)
    truth = a[:, None] / (1 + 20 * a[:, None] * points.coords[0])
    found = survey(Source(problem := problem_of("t", equations), {}), 0)
    own = found.trial.system.space.outputs(solve_cases(found, problem.through({"a": a})), points)["u"]
    assert error(u, truth) < error(own, truth) / 5 < 1e-5
    assert error(u, truth) < 3 * solution.error.max() < 1e-6


def test_a_spring_keeps_its_amplitude_for_fifty_periods():
    u, points, _ = solved("t", "u_tt = -300**2 * u; u(0) = a; u_t(0) = 0", torch.ones(1, dtype=torch.float64))
    assert error(u, torch.cos(300 * points.coords[0])) < 1e-8


WALLS = "u(0, y) = 0; u(1, y) = 0; u(x, 0) = 0; u(x, 1) = 0"
BUCKLED = f"u_xx + u_yy + (20 + 5 * a) * sin(u) = -0.02; {WALLS}"
BLIND_SPOTS = {
    "too narrow": ("xy", f"-u_xx - u_yy = 1 + 1e5 * exp(-((x - a / 3)**2 + (y - 0.4)**2) / 1e-6); {WALLS}"),
    "with the equations' weights": ("t", "u_t = 18 * (u - sin(t)) + cos(t); u(0) = 1e-8 * a"),
    "rounding errors swamp it": ("t", "u_t = 25 * (u - sin(t)) + cos(t); u(0) = 1e-11 * a"),
    "unstable": ("xy", BUCKLED),
}


@pytest.mark.parametrize("cause", BLIND_SPOTS)
def test_what_two_resolutions_get_wrong_alike_is_unsolved(cause):
    with pytest.raises(Unsolved, match=cause):
        Collocation(Source(problem_of(*BLIND_SPOTS[cause]), {}), 0, 1e-7)


def test_a_guess_picks_the_side_to_which_a_sheet_buckles():
    a = torch.tensor([1.0, 2.0], dtype=torch.float64)
    for side in (1, -1):
        u, _, _ = solved("xy", BUCKLED, a, guess={"u": f"{2 * side} * sin(pi * x) * sin(pi * y)"})
        assert 1 < side * u[0, 20, 20] < side * u[1, 20, 20] < np.pi


def test_a_case_past_the_fold_is_not_converged():
    # On the unit square, Bratu's problem has solutions up to 6.808.
    a = torch.tensor([2.0, 2.25, 2.3], dtype=torch.float64)
    u, _, solution = solved("xy", f"u_xx + u_yy + 3 * a * exp(u) = 0; {WALLS}", a)
    assert solution.converged.tolist() == [True, True, False]
    assert float(u[0, 20, 20]) == pytest.approx(0.7971, abs=1e-4)
    assert u[2].isnan().all()


def test_thinning_keeps_values_with_their_points():
    x = torch.linspace(0, 1, 101)[None]
    few = Observations({}, Points((x,), grid=False), {"u": x**2}).at_fewer_points(5)
    assert few.points.count == 5 and few.points.coords[0][0, [0, -1]].tolist() == [0, 1]
    assert_close(few.values["u"], few.points.coords[0] ** 2)


@pytest.mark.parametrize(
    "equation",
    [
        "u_xx + u_yy = a * q",
        "(1 + a * x) * (u_xx + u_yy - a * q) = 0",
        "u_xx + u_yy - a * q = u**2 - (a * w)**2",
    ],
    ids=["one matrix", "linear", "nonlinear"],
)
def test_a_correction_takes_a_near_answer_to_the_solution(equation):
    define = {"w": "x * (1 - x) * sin(pi * y)", "q": "w_xx + w_yy"}
    near = {"u": "a * x * (1 - x) * sin(pi * y) + 1e-3 * cos(5 * x * y)"}
    problem = problem_of("xy", f"{equation}; {WALLS}", define=define)
    sample, x = problem.draw(5, seeded(1, "cases")), torch.linspace(0, 1, 30, dtype=torch.float64)
    start = Answers(problem, sample, problem_of("xy", "u = a", guess=near).guessed(sample), torch.zeros(5))
    solution = Collocation(Source(problem, {}), 0, 1e-7).correct(sample, start)
    u = values_on(solution.fields, ["u"], Points((x, x), grid=True))[0]
    truth = sample.sensors["a"][:, None, None] * torch.outer(x * (1 - x), torch.sin(np.pi * x))
    assert error(u, truth) < 1e-7
    assert solution.error.max() < 1e-6


def test_an_input_too_rough_for_the_mesh_has_an_error_to_match():
    family = {"a": {"over": ["x"], "sensors": 65, "family": "sine", "modes": 2}}
    problem = problem_of("xy", f"u_xx + u_yy = 0; {WALLS}".replace("1) = 0", "1) = a(x)"), inputs=family)
    x, waves = torch.linspace(0, 1, 65, dtype=torch.float64), np.pi * torch.arange(1.0, 17).double()
    weights = torch.stack([100 * waves**-3, waves**-1])
    solution = Collocation(Source(problem, {}), 0, 1e-2).solve(
        problem.through({"a": weights @ torch.outer(waves, x).sin()})
    )
    at = midpoints([0, 1], 200)
    rises = torch.outer(waves, at).sinh() / waves.sinh()[:, None]
    truths = torch.einsum("ck,kx,ky->cxy", weights, torch.outer(waves, at).sin(), rises)
    found = values_on(solution.fields, ["u"], Points((at, at), grid=True))[0]
    for u, truth, claimed in zip(found, truths, solution.error, strict=True):
        assert 1e-5 < float((u - truth).std() / max(truth.std(), 0.3)) / 3 < claimed < 10 * error(u, truth)


def test_the_solvers_error_is_the_true_one_where_a_kink_moves_across_the_mesh():
    problem = problem_of("x", "u_x = sign(x - a / 3); u(0) = a / 3")
    solver, x = Collocation(Source(problem, {}), 0, 3e-3), midpoints([0, 1], 2000)
    sample = problem.draw(20, seeded(1, "cases"))
    solution, truth = solver.solve(sample), (x - sample.sensors["a"][:, None] / 3).abs()
    misses = values_on(solution.fields, ["u"], Points((x,), grid=True))[0] - truth
    true = misses.square().mean(1).sqrt().mean() / truth.std()
    assert solution.converged.all()
    assert true / 2 < solver.error < solution.error.mean() < 4 * true
