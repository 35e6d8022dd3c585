"""The equations' residual shows what the solved cases have missed."""

import math

import torch
import yaml
from serving_runs import selected

from opnet.fields import Points
from opnet.fit.regression.screening import suspects
from opnet.problem.problem import read_problem
from opnet.report.metrics import answer

T = torch.linspace(0, 1, 50, dtype=torch.float64)


def growth(rate, inputs="a"):
    return {
        "domain": {"t": [0, 1]},
        "inputs": {name: {"range": [0, 1]} for name in inputs},
        "outputs": ["u"],
        "equations": [f"u_t = ({rate}) * u^2", "u(0) = 1"],
    }


def fitted(problem, folder, *overrides):
    (file := folder / "problem.yaml").write_text(yaml.dump(problem))
    return selected(f"problem={file}", *overrides)[1].operator


def test_only_the_cases_that_break_the_equations_are_suspected(tmp_path):
    operator, generator = fitted(growth("-1 - a"), tmp_path, "model=pod"), torch.Generator().manual_seed(0)
    smooth, notched = read_problem(growth("-1 - a")), read_problem(growth("-1 - a - exp(-1e6 * (a - 0.4)^2)"))
    sample = smooth.draw(2000, generator)
    assert not len(suspects(smooth, operator, sample))
    found = sample.sensors["a"][suspects(notched, operator, sample)]
    assert len(found) > 4
    assert (found - 0.4).abs().max() < 0.004


def test_a_bump_between_the_first_cases_is_found_and_learned(tmp_path):
    operator = fitted(growth("-1 - a - exp(-2e6 * (a - 0.43)^2)"), tmp_path, "model=pod")
    found = answer(operator, {"a": T.new_tensor([0.43])}, Points((T,), True))["u"]
    assert (found - 1 / (1 + 2.43 * T)).abs().max() < 1e-3


def test_a_single_mode_is_not_spent_on_the_constant(tmp_path):
    operator = fitted(growth("-1 - a"), tmp_path, "model=pod", "p=1")
    found = answer(operator, {"a": T.new_tensor([0.5])}, Points((T,), True))["u"]
    assert operator.trunks[0].size == 1
    assert (found - 1 / (1 + 1.5 * T)).abs().max() < 0.03


def test_a_small_region_that_defeats_the_polynomial_goes_to_another_model(tmp_path):
    bump = "30 * exp(-200 * ((a - 0.5)^2 + (b - 1)^2 + (c - 1)^2 + (d - 0.3)^2))"
    operator = fitted(growth("0", "abcd") | {"equations": [f"u_t = {bump} - u^2", "u(0) = 1"]}, tmp_path)
    top = {name: T.new_tensor([value]) for name, value in zip("abcd", (0.5, 1, 1, 0.3), strict=True)}
    true = 30**0.5 * torch.tanh(30**0.5 * T + math.atanh(30**-0.5))
    assert (answer(operator, top, Points((T,), True))["u"] - true).norm() < 0.02 * true.norm()
