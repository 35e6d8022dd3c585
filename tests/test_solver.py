"""The collocation solver: its algebra, its meshes, and how true its test cases are."""

import numpy as np
import pytest
import torch
from opnet.planning.generated import Generator
from opnet.planning.knowledge import Knowledge
from torch.testing import assert_close

from opnet.config.choices import Choices
from opnet.config.compose import compose
from opnet.data.cases import Observations
from opnet.fields import Points
from opnet.problem.problem import read_problem
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation.cases import solve_cases
from opnet.solvers.collocation.discretisation import Discretisation, first_guess, first_meshes
from opnet.solvers.collocation.space import Linearised, observed_rows, thinned
from opnet.solvers.collocation.survey import Survey


def problem_of(coordinates, equations, outputs="u"):
    return read_problem(
        {
            "domain": {name: [0, 1] for name in coordinates},
            "inputs": {"a": {"range": [1, 2]}},
            "outputs": list(outputs),
            "equations": equations.split("; "),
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


def made_for_testing(problem, count):
    typed = [f"data.test_cases={count}"]
    known = Knowledge(problem, {}, 0)
    test, _ = Generator(known, Choices(compose(typed), typed)).test()
    return known.solver, test, test.inputs["a"].reshape(count, *(1 for _ in problem.domain))


def test_test_cases_keep_a_faint_oscillation_that_the_solvers_mesh_damps():
    problem = problem_of("t", "u_tt + 6400 * u = 6400 * a * t**4; u(0) = 0; u_t(0) = 0")
    _, test, a = made_for_testing(problem, 300)
    t = test.points.coords[0]
    truth = a * (t**4 - 12 * t**2 / 80**2 + 24 * (1 - torch.cos(80 * t)) / 80**4)
    assert error(test.values["u"], truth) < 1e-8


def test_test_cases_of_a_nonlinear_problem_are_truer_than_the_solvers_mesh():
    problem = problem_of("t", "u_t = -20 * u**2; u(0) = a")
    solver, test, a = made_for_testing(problem, 20)
    truth = a / (1 + 20 * a * test.points.coords[0])
    coefficients = solve_cases(solver, problem.through(test.inputs))
    own = solver.trial.system.space.outputs(coefficients, test.points)["u"]
    assert error(test.values["u"], truth) < error(own, truth) / 5 < 1e-5


def test_thinning_keeps_values_with_their_points():
    x = torch.linspace(0, 1, 101)[None]
    few = thinned(Observations({}, Points((x,), grid=False), {"u": x**2}), 5)
    np.testing.assert_allclose(few.points.coords[0], [[0, 0.25, 0.5, 0.75, 1]], atol=1e-6)
    assert_close(few.values["u"], few.points.coords[0] ** 2)
