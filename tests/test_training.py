"""What training achieves, and what it must never see."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import curve_fit

import opnet
from opnet.config.compose import compose
from opnet.errors import RunFailed, UserError
from opnet.runs.folder import open_run
from opnet.runs.pipeline import check

STRING = """
domain: {x: [0, 1], t: [0, 0.5]}
constants: {c: SPEED}
inputs:
  a: {over: [x], sensors: 128, family: sine, modes: 10, amplitude: k**-1.5}
outputs: [u]
equations:
  wave: u_tt = c**2 * u_xx
  left: u(0, t) = 0
  right: u(1, t) = 0
  at_rest: u_t(x, 0) = 0
"""

BLIND = """
import re

import numpy as np
from scipy.optimize import curve_fit
from opnet.solvers.references.modal import string

def solve(inputs, grid, constants):
    u = string(inputs, grid, constants)["u"]
    # Only the test cases are asked for beyond the record.
    return {"u": u * np.nan if grid["t"].max() > 0.25 else u}
"""


def train(folder, *overrides):
    return opnet.train([*overrides, f"hydra.run.dir={folder}"])


def test_the_physics_carries_the_string_beyond_its_record(tmp_path):
    hybrid = train(tmp_path / "hybrid", "loss.weights.shape=0").metrics
    alone = train(tmp_path / "alone", "loss.weights.shape=0", "w_phys=0").metrics
    assert max(hybrid["interpolation"], hybrid["extrapolation"]) < 1e-4
    assert alone["interpolation"] < 3e-3
    assert alone["extrapolation"] > 0.1


def test_the_weights_do_not_depend_on_the_test_cases_or_on_times_beyond_the_record(tmp_path):
    (tmp_path / "blind.py").write_text(BLIND)
    seeing = train(tmp_path / "seeing", "steps=40")
    blind = train(tmp_path / "blind", "steps=40", f"problem.reference='{tmp_path / 'blind.py'}:solve'")
    assert blind.metrics["interpolation"] is None
    assert blind.metrics["extrapolation"] is None
    ours, theirs = (open_run(run.path).operator.state_dict() for run in (seeing, blind))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("loss", ["physics", "hybrid"])
def test_least_squares_solves_the_string_to_nine_digits(tmp_path, loss):
    assert train(tmp_path, "optimizer=lstsq", f"loss={loss}").metrics["extrapolation"] < 1e-9


def test_least_squares_names_the_term_that_is_not_affine():
    overrides = ["problem=advection", "optimizer=lstsq"]
    with pytest.raises(UserError, match=r"c \* u_x in equation 'advection'"):
        check(compose(overrides), overrides)


def test_opnets_own_solver_stands_in_for_a_reference(tmp_path):
    run = train(tmp_path, "problem=beam", "problem.reference=null", "loss=data")
    x = np.linspace(0, 1, 11)
    found = opnet.load(run.path).predict({"q": np.ones((1, 20))}, grid={"x": x})["w"][0]
    assert found == pytest.approx(-(x**4) / 24 + x**3 / 6 - x**2 / 4, abs=1e-5)
    assert run.metrics["settings"]["solver"] != "reference"


@pytest.mark.parametrize("preset", ["conduction", "beam", "heat", "wave", "record", "hybrid"])
def test_each_textbook_preset_trains_the_textbook_network(tmp_path, preset):
    metrics = train(tmp_path, f"experiment=textbook_{preset}", "steps=2").metrics
    assert (metrics["settings"]["model"], metrics["settings"]["model.branch"]) == ("deeponet", "plain")
    assert math.isfinite(metrics["interpolation"])


def test_a_loss_that_turns_non_finite_names_the_step_and_keeps_a_good_checkpoint(tmp_path):
    with pytest.raises(RunFailed, match=r"non-finite at step \d+.*optimizer\.lr"):
        train(tmp_path, "problem=beam", "optimizer.lr=1e25")
    assert all(weight.isfinite().all() for weight in open_run(tmp_path).operator.parameters())


def test_a_setting_that_does_nothing_is_pointed_out():
    overrides = ["problem=beam", "loss=data", "w_phys=3"]
    assert "w_phys does nothing" in check(compose(overrides), overrides)


def measured_string(folder, speed):
    """20 cases of 200 scattered readings up to t = 0.25, with 1% noise, and a problem with no start."""
    random, k = np.random.default_rng(0), np.pi * np.arange(1, 11)
    weights = random.normal(size=(20, 10)) * (k / np.pi) ** -1.5
    x, t = random.uniform(size=(20, 200, 1)), random.uniform(0, 0.25, size=(20, 200, 1))
    u = (weights[:, None] * np.sin(k * x) * np.cos(1.37 * k * t)).sum(-1)
    u += 0.01 * u.std() * random.normal(size=u.shape)
    (folder / "record").mkdir()
    np.save(folder / "record/a.npy", weights @ np.sin(np.outer(k, np.linspace(0, 1, 128))))
    table = np.column_stack([np.repeat(np.arange(20), 200), x.ravel(), t.ravel(), u.ravel()])
    np.savetxt(
        folder / "record/readings.csv", table, fmt="%.9g", delimiter=",", header="case,x,t,u", comments=""
    )
    (folder / "string.yaml").write_text(STRING.replace("SPEED", speed))
    return [f"problem={folder / 'string.yaml'}", "loss=hybrid", f"data.train={folder / 'record'}"]


def test_noisy_scattered_readings_and_the_equations_predict_beyond_the_record(tmp_path):
    run = train(tmp_path / "run", *measured_string(tmp_path, "1.37"))
    k, x, t = np.pi * np.arange(1, 11), np.linspace(0, 1, 101), np.linspace(0.25, 0.5, 50)
    weights = np.random.default_rng(1).normal(size=(100, 10)) * (k / np.pi) ** -1.5
    true = np.einsum("nk,kx,kt->nxt", weights, np.sin(np.outer(k, x)), np.cos(1.37 * np.outer(k, t)))
    start = weights @ np.sin(np.outer(k, np.linspace(0, 1, 128)))
    found = opnet.load(run.path).predict({"a": start}, grid={"x": x, "t": t})["u"]
    error = np.mean(np.linalg.norm(found - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2)))
    print(f"error beyond the record: {error:.3%}")
    assert error < 0.01


def test_an_unknown_wave_speed_is_recovered_where_readings_stand_in_for_a_condition(tmp_path):
    run = train(tmp_path / "run", *measured_string(tmp_path, "{guess: 0.3}"), "steps=20")
    assert run.metrics["constants"]["c"] == pytest.approx(1.37, rel=0.0015)


def test_an_exponential_law_does_not_blow_up_early_in_training(tmp_path):
    (tmp_path / "diode.yaml").write_text(
        "domain: {t: [0, 1]}\ninputs: {s: {range: [1, 2]}}\noutputs: [v]\n"
        "equations:\n  - v_t = 10 * (s - v) - 1e-5 * sinh(25 * v)\n  - v(0) = 0\n"
    )
    run = train(tmp_path / "run", f"problem={tmp_path / 'diode.yaml'}", "steps=200", "data.cases=32")
    assert run.metrics["interpolation"] < 0.02


def test_a_fitted_constant_and_its_uncertainty_are_those_of_least_squares(tmp_path):
    def cooling(where, alpha):
        x, t = where
        return np.sin(np.pi * x) * np.exp(-alpha * np.pi**2 * t)

    where = np.reshape(np.meshgrid([0.2, 0.5, 0.7], np.linspace(0, 1, 31)), (2, -1))
    readings = cooling(where, 0.24) + np.random.default_rng(0).normal(0, 0.01, 93)
    np.savetxt(
        tmp_path / "T.csv", np.column_stack([*where, readings]), delimiter=",", header="x,t,T", comments=""
    )
    (tmp_path / "rod.yaml").write_text(
        "domain: {x: [0, 1], t: [0, 1]}\nconstants: {alpha: {guess: 0.06}}\noutputs: [T]\n"
        'equations: ["T_t = alpha * T_xx", "T(0, t) = 0", "T(1, t) = 0", "T(x, 0) = sin(pi * x)"]\n'
    )
    run = train(tmp_path / "run", f"problem={tmp_path / 'rod.yaml'}", f"data.train={tmp_path / 'T.csv'}")
    (best,), ((variance,),) = curve_fit(cooling, where, readings, [0.2])
    assert run.metrics["constants"]["alpha"] == pytest.approx(best, abs=0.1 * variance**0.5)
    assert run.metrics["constants_std"]["alpha"] == pytest.approx(variance**0.5, rel=0.2)


def test_a_third_of_the_steps_still_brings_an_affine_fit_close(tmp_path):
    run = train(tmp_path / "run", "problem=wave", "loss=physics", "steps=100", "data.test_cases=8")
    assert run.metrics["extrapolation"] < 0.01
