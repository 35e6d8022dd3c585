"""Solved cases are added where they are needed, until a POD trunk and its branch hold on the whole range."""

import numpy as np
import onnxruntime
import pytest
import torch
from serving_runs import cli, train

import opnet
from opnet.fields import Points
from opnet.fit.regression.adaptive import Adaptive
from opnet.problem.problem import read_problem
from opnet.problem.source import Source
from opnet.report.metrics import answer
from opnet.solvers.solver import Solution, Solver

X = torch.linspace(0, 1, 301, dtype=torch.float64)


class Formula(Solver):
    """Its cases are `law(x, **inputs)`, and one is unsolved where that is NaN."""

    error = 1e-10

    def __init__(self, law, inputs, cost):
        file = {"domain": {"x": [0, 1]}, "inputs": inputs, "outputs": ["u"], "equations": ["u_x = 0"]}
        super().__init__(Source(read_problem(file), {}), 0, 1e-7)
        self.law, self.cost = law, cost

    def values(self, sample, x):
        return self.law(x, **{name: own.view(len(own), -1) for name, own in sample.sensors.items()})

    def solve(self, sample):
        def fields(points, wanted):
            return dict.fromkeys(wanted, self.values(sample, points.along(0)))

        return Solution(fields, self.values(sample, X).isfinite().all(1), torch.zeros(len(sample)), [X])


def searched(law, inputs, cost=1e7, affine=False, tolerance=None):
    """The search, and the relative error of its first fit in each of many solvable cases."""
    solver = Formula(law, inputs, cost)
    search = Adaptive(solver, solver.solve, affine, tolerance)
    operator = next(search.fits()).operator
    sample = solver.problem.draw(2000, torch.Generator().manual_seed(1))
    truth = solver.values(sample, X)
    missed = answer(operator, sample.sensors, Points((X,), True))["u"] - truth
    return search, (missed.norm(dim=1) / truth.norm(dim=1))[truth.isfinite().all(1)]


def resonance(x, k):
    wave = k * (1 + 0.005j) ** 0.5
    return (torch.cos(wave * (1 - x)) / torch.cos(wave)).real


FAMILIES = {
    "layer over three decades": (lambda x, a: x - torch.exp(a * (x - 1)), {"a": [1, 1000]}, 100),
    "sizes over four decades": (lambda x, a: a**2 * torch.sin(3 * x + a), {"a": [0.01, 1]}, 100),
    "resonance": (resonance, {"k": [1, 3]}, 600),
    "kink": (lambda x, a: (a - 0.37).abs() * x + x**2, {"a": [0, 1]}, 600),
    "moving front": (lambda x, a, b: torch.tanh((x - a) / b), {"a": [0.4, 0.6], "b": [0.08, 0.1]}, 300),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_of_scalars_is_learned_in_its_worst_case_too(name):
    law, ranges, most = FAMILIES[name]
    search, errors = searched(law, {key: {"range": ends} for key, ends in ranges.items()})
    assert errors.mean() < 1e-6 and errors.max() < 3e-5 and search.attempted <= most


def test_a_costly_solver_gets_few_cases_but_more_for_a_poor_fit_or_a_tolerance():
    def law(x, a):
        return 1 / (1.2 + torch.sin(5 * a * x))

    easy, _ = searched(law, {"a": {"range": [1, 1.2]}}, cost=1e10)
    frugal, rough = searched(law, {"a": {"range": [1, 2]}}, cost=1e10)
    asked, fine = searched(law, {"a": {"range": [1, 2]}}, cost=1e10, tolerance=1e-8)
    assert easy.attempted <= 16 < frugal.attempted <= 50 < asked.attempted <= 160
    assert fine.mean() < 1e-8 < rough.mean() < 1e-4


def test_unsolved_cases_are_left_out_and_not_tried_again_and_again():
    search, errors = searched(lambda x, a: torch.sin(a * x) / (a < 3) * (a < 3), {"a": {"range": [1, 4]}})
    assert errors.max() < 1e-6 and search.solved < search.attempted < 100


FUNCTION = {"f": {"over": ["x"], "sensors": 20, "family": "sine", "modes": 4, "amplitude": "1 / k"}}


def test_an_affine_operator_takes_few_more_cases_than_its_inputs_have_components():
    search, errors = searched(lambda x, f: 1 + f @ torch.sin(X[:20, None] * 30 * x), FUNCTION, affine=True)
    assert errors.max() < 1e-6 and search.attempted == 12


def test_a_nonlinear_operator_of_a_function_gets_a_kernel():
    search, errors = searched(lambda x, f: torch.exp(f @ torch.sin(X[:20, None] * 30 * x) / 30), FUNCTION)
    assert errors.mean() < 1e-5 and search.attempted <= 512


DECAY = """
domain: {x: [0, 1], t: [0, 1]}
inputs:
  k: {range: [0.002, 0.2]}
outputs: [u]
equations:
  - u_t = k * u_xx
  - u(0, t) = 0
  - u(1, t) = 0
  - u(x, 0) = sin(pi * x)
"""


def test_a_run_answers_with_derivatives_and_gradients_also_when_exported(tmp_path):
    (tmp_path / "decay.yaml").write_text(DECAY)
    run = train(tmp_path / "run", f"problem={tmp_path / 'decay.yaml'}", "data.test_cases=4")
    assert run.metrics["status"] == "finished" and run.metrics["centered"] < 1e-6
    k = torch.tensor([0.002, 0.03, 0.203], dtype=torch.float64, requires_grad=True)
    x, t = X[::30], X[::30].flip(0)
    found = opnet.load(run.path).predict({"k": k}, points={"x": x, "t": t}, fields=["u", "u_xx"])
    truth = torch.exp(-(torch.pi**2) * k[:, None] * t) * torch.sin(torch.pi * x)
    torch.testing.assert_close(found["u_xx"], -(torch.pi**2) * truth, rtol=0, atol=1e-3)
    slopes = [torch.autograd.grad(own.sum(), k)[0] for own in (found["u"], truth)]
    torch.testing.assert_close(*slopes, rtol=1e-4, atol=0)

    assert cli("export", run.path, "-o", tmp_path / "u.onnx").exit_code == 0
    given = {"k": k.detach().numpy(), "points": torch.stack([x, t], dim=1).numpy()}
    exported = onnxruntime.InferenceSession(tmp_path / "u.onnx").run(["u"], given)[0]
    np.testing.assert_allclose(exported, truth.detach(), atol=1e-6)
