"""What `auto` picks, and that the result is right against solutions that opnet had no part in."""

import numpy as np
import pytest
import yaml
from serving_runs import selected, train

import opnet
from opnet.config.choices import Choices
from opnet.config.compose import compose
from opnet.planning.facts import analyse
from opnet.planning.model import choose

# Fisher's equation has a front that travels unchanged (Ablowitz and Zeppetella, 1979).
FISHER = """
domain: {x: [-4, 4], t: [0, 1]}
constants: {c: 5 / sqrt(6)}
inputs: {a: {range: [-1, 1]}}
outputs: [u]
equations:
  - u_t = u_xx + u * (1 - u)
  - u(x, 0) = (1 + exp((x - a) / sqrt(6)))**-2
  - u(-4, t) = (1 + exp((-4 - a - c * t) / sqrt(6)))**-2
  - u(4, t) = (1 + exp((4 - a - c * t) / sqrt(6)))**-2
"""


def written(folder, equations, inputs=None, domain=None):
    problem = {"domain": domain or {"t": [0, 1]}, "inputs": inputs, "outputs": ["u"], "equations": equations}
    (folder / "problem.yaml").write_text(yaml.safe_dump(problem, sort_keys=False))
    return f"problem={folder / 'problem.yaml'}"


def tried(*overrides):
    choices = Choices(compose(overrides), overrides)
    facts = analyse(choices)
    return facts.solver.name, [model.name for model in choose(choices, facts)]


@pytest.mark.parametrize(
    ("overrides", "picked"),
    [
        ("problem=wave", ("spectral", "hybrid", "soap", "chebyshev", "affine")),
        ("problem=wave loss=data", ("spectral", "data", "soap", "kernel", "affine")),
        ("problem=beam features=fourier", ("separable", "hybrid", "soap", "fourier", "affine")),
        ("problem=plate", ("spectral", "physics", "lstsq", "chebyshev", "affine")),
    ],
)
def test_the_choices_for_a_built_in(overrides, picked):
    decisions = selected(*overrides.split())[1].plan.decisions
    assert (
        tuple(decisions[key][0] for key in ("model", "loss", "optimizer", "features", "model.branch"))
        == picked
    )


def test_closed_form_fits_come_first_unless_a_setting_asks_for_a_network(tmp_path):
    problem = written(tmp_path, ["u_t = -a * u", "u(0) = 1"], {"a": {"range": [1, 2]}})
    solver, models = tried(problem)
    assert (solver, models[0], models[-1]) == ("marching", "pod", "network")
    for setting in ("loss=physics", "loss=hybrid", "steps=10", "p=4", "data.cases=20", "optimizer=adam"):
        assert tried(problem, setting)[1] == ["network"]


def test_a_steady_problem_goes_to_the_solver_for_its_coordinates(tmp_path):
    rod = ["u_xx = 1", "u(0) = 0", "u(1) = 0"]
    assert tried(written(tmp_path, rod, domain={"x": [0, 1]}))[0] == "boundary_value"


def test_auto_takes_no_optimizer_that_it_would_then_refuse(tmp_path):
    ends = ["u(0, t) = 0", "u(1, t) = 0", "u_xx(0, t) = 0", "u_xx(1, t) = 0"]
    pluck = {"a": {"over": ["x"], "family": "sine", "modes": 10}}
    equations = ["u_tt + u_xxxx = 0", *ends, "u(x, 0) = a(x)", "u_t(x, 0) = 0"]
    problem = written(tmp_path, equations, pluck, {"x": [0, 1], "t": [0, 1]})
    assert selected(problem, "loss=physics")[1].plan.recipe is not None


@pytest.mark.parametrize(("settings", "within"), [([], 1e-5), (["loss=physics", "steps=500"], 2e-3)])
def test_a_nonlinear_front_is_learned_and_its_error_is_reported_truly(settings, within, tmp_path):
    (tmp_path / "fisher.yaml").write_text(FISHER)
    run = train(tmp_path / "run", f"problem={tmp_path / 'fisher.yaml'}", "data.test_cases=16", *settings)
    a, x, t = np.linspace(-0.95, 0.95, 20), np.linspace(-4, 4, 41), np.linspace(0, 1, 21)
    true = (1 + np.exp((x[:, None] - a[:, None, None] - 5 / 6**0.5 * t) / 6**0.5)) ** -2
    found = opnet.load(run.path).predict({"a": a}, grid={"x": x, "t": t})["u"]
    error = np.mean(np.linalg.norm(found - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2)))
    assert run.metrics["status"] == "finished" and error < within
    assert error < 3 * run.metrics["interpolation"] < 9 * max(error, 1e-6)


def test_the_worst_case_includes_the_ends_of_a_range_and_a_thin_layer(tmp_path):
    layer = ["u_x = u_xx / Pe + 1", "u(0) = 0", "u(1) = 0"]
    run = train(tmp_path / "run", written(tmp_path, layer, {"Pe": {"range": [1, 1000]}}, {"x": [0, 1]}))
    pe, x = np.array([[1.0], [1000.0]]), 1 - np.geomspace(1e-5, 1, 200)
    true = x - (np.exp(pe * (x - 1)) - np.exp(-pe)) / (1 - np.exp(-pe))
    found = opnet.load(run.path).predict({"Pe": pe[:, 0]}, grid={"x": x})["u"]
    worst = (np.linalg.norm(found - true, axis=1) / np.linalg.norm(true, axis=1)).max()
    assert worst < 1e-4 and worst < 3 * run.metrics["spread"]["interpolation"]["worst"]
