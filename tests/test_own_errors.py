"""Each answer's own error, answers within a tolerance, and the solver alone, against closed forms."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from serving_runs import cli, train

import opnet
from opnet.errors import RunFailed, UserError
from opnet.runs.correction import Corrector
from opnet.runs.folder import read_metrics
from opnet.runs.refusals import Outside
from opnet.runs.residuals import problem_of
from opnet.solvers.marching import Marching

#: It blows up at t = 1 / s.
GROWTH = """
domain: {t: [0, 1]}
inputs: {s: {range: [0.1, 0.8]}}
outputs: [y]
equations: [y_t = y**2, y(0) = s]
quantities: {last: y(1)}
"""
#: Only the first three modes are in the family.
ROD = """
domain: {x: [0, 1], t: [0, 1]}
inputs: {a: {over: [x], sensors: 64, family: sine, modes: 3}}
outputs: [u]
equations: ['u_t = 0.02 * u_xx', 'u(0, t) = 0', 'u(1, t) = 0', 'u(x, 0) = a(x)']
"""
RING = """
domain: {x: [-1, 1], y: [-1, 1]}
inputs: {k: {range: [0, 1]}}
parts: {rim: 'disk(0, 0, 1)', hole: 'disk(0, 0, 0.5)'}
shape: rim - hole
outputs: [T]
equations:
  - T_xx + T_yy = 0
  - {eq: T = 0, boundary: rim}
  - {eq: T_n = 2 - k * T, boundary: hole}
"""
T, X = (np.arange(200) + 0.5) / 200, np.linspace(0, 1, 64)


def growth(s, t=T):
    return np.asarray(s)[:, None] / (1 - np.outer(s, t))


def rod(weights, x=T, t=T):
    waves = np.pi * np.arange(1, weights.shape[1] + 1)
    return np.einsum(
        "ck,kx,kt->cxt", weights, np.sin(np.outer(waves, x)), np.exp(-0.02 * np.outer(waves**2, t))
    )


def starts(weights):
    return {"a": rod(weights, X, [0])[..., 0]}


def errors(found, true):
    return np.sqrt(
        np.nansum((found - true).reshape(len(true), -1) ** 2, 1)
        / np.nansum(true.reshape(len(true), -1) ** 2, 1)
    )


def trained(folder, text, *settings):
    (folder / "p.yaml").write_text(text)
    return opnet.load(
        train(folder / "run", f"problem={folder / 'p.yaml'}", "data.test_cases=8", *settings).path
    )


@pytest.fixture(scope="module")
def rough(tmp_path_factory):
    """Two modes leave an error of about 1%."""
    return trained(tmp_path_factory.mktemp("growth"), GROWTH, "model=pod", "p=2")


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("rod"), ROD, "optimizer=lstsq")


def test_an_estimate_is_the_true_error_inside_and_outside_the_range(rough):
    s = np.array([0.1, 0.3, 0.5, 0.8, 0.9, -2.0])
    true = errors(rough.predict({"s": s}, {"t": T}, allow_outside=True)["y"], growth(s))
    assert rough.error({"s": s}) == pytest.approx(true, rel=0.1) and true.max() > 100 * true.min()
    assert rough.error({"s": torch.tensor([0.5, 2.0])}).isinf().tolist() == [False, True]


def test_many_cases_of_an_affine_problem_take_few_solves_and_have_the_solvers_accuracy(linear):
    weights = np.random.default_rng(0).normal(size=(200, 3))
    with mock.patch.object(Marching, "correct", autospec=True, side_effect=Marching.correct) as solves:
        found = linear.error(starts(weights))
    assert all(len(call.args[1]) <= 4 for call in solves.call_args_list) and solves.called
    assert (found > 0).all() and found.max() < 1e-5
    with mock.patch.object(Marching, "correct", autospec=True, side_effect=Marching.correct) as solves:
        assert linear.error(starts(weights[:1] / 2)) < 1e-5 and not solves.called
        assert linear.error(starts(np.array([[1, 0, 0, 0.005]]))) > 1e-3 and solves.called


def test_an_unusual_function_is_answered_only_if_its_answer_is_right(linear):
    weights = np.array([[1, 0, 0, 0, 0], [300, -200, 0, 0, 0], [1, 0, 0, 0, 0.5]])
    true = errors(linear.predict(starts(weights), {"x": T, "t": T}, allow_outside=True)["u"], rod(weights))
    assert true[1] < 1e-6 and linear.error(starts(weights))[2] == pytest.approx(true[2], rel=0.1)
    with pytest.raises(Outside, match=r"case 2: a has .* and its error may be \d") as refusal:
        linear.predict(starts(weights))
    assert refusal.value.cases == (2,)


def test_a_covered_function_at_the_edge_is_refused_if_its_answer_is_wrong(tmp_path):
    # The output is the input's curvature, so a faint ripple that training dropped is much of it.
    text = (
        "domain: {x: [0, 1]}\ninputs: {a: {over: [x], sensors: 64, family: sine, modes: 3}}\noutputs: [u]\n"
    )
    op = trained(
        tmp_path, text + "equations: [u - 0.001 * u_xx = a_xx, u(0) = 0, u(1) = 0]", "optimizer=lstsq"
    )
    inputs = starts(np.array([[1.0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0.015]]))
    assert op.run.coverage.covers({"a": torch.tensor(inputs["a"])}).all()
    with pytest.raises(Outside, match="case 1: it is at the edge") as refusal:
        op.predict(inputs)
    assert refusal.value.cases == (1,)


def test_noise_that_is_small_for_the_family_but_large_for_a_small_case_is_refused(tmp_path):
    text = ROD.replace("u_t = 0.02 * u_xx", "u_t = 0").replace("'u(0, t) = 0', 'u(1, t) = 0', ", "")
    op = trained(tmp_path, text, "optimizer=lstsq")
    noise = 0.03 * np.random.default_rng(0).normal(size=len(X))
    inputs = {"a": starts(np.array([[2.0, 0, 0], [0.3, 0, 0]]))["a"] + noise}
    assert op.run.coverage.covers({"a": torch.tensor(inputs["a"])}).all()
    with pytest.raises(Outside) as refusal:
        op.predict(inputs)
    assert refusal.value.cases == (1,)


def test_an_answer_is_not_passed_by_a_solver_that_is_nearly_as_wrong(linear):
    def doubtful(solver, sample, solve=Marching.solve):
        found = solve(solver, sample)
        return replace(found, error=found.error.clamp(min=0.02))

    inputs, corrector = starts(np.array([[300.0, -200, 0]])), Corrector(linear.run, problem_of(linear.run))
    with mock.patch.object(Marching, "solve", doubtful):
        assert corrector.errors_against({"a": torch.tensor(inputs["a"])}, 0.03, covered=False) > 0.05


@pytest.mark.parametrize("tolerance", [1e-4, 1e-9])
def test_a_tolerance_is_kept_inside_and_outside_the_range(rough, tolerance):
    s = np.array([0.2, 0.8, 0.95, -3.0])
    assert (errors(rough.predict({"s": s}, {"t": T}, tolerance=tolerance)["y"], growth(s)) < tolerance).all()


def test_corrected_answers_are_read_at_any_points_and_with_derivatives(linear):
    weights, grid = np.array([[1, 0, 0, 0, 0.5], [0, 1, 0, 0, 0]]), {"t": T[::50], "x": T}
    found = linear.predict(starts(weights), grid, fields=["u", "u_t - 0.02 * u_xx"], tolerance=1e-5)
    assert errors(found["u"], rod(weights, T, T[::50]).swapaxes(1, 2)).max() < 1e-5
    assert abs(found["u_t - 0.02 * u_xx"]).max() < 1e-2
    scattered = linear.predict(starts(weights), points={"x": T, "t": T[::-1]}, tolerance=1e-5)["u"]
    assert errors(scattered, rod(weights, T, T[::-1]).diagonal(0, 1, 2)).max() < 1e-5


def test_what_cannot_be_corrected_is_refused(rough):
    with pytest.raises(Outside, match=r"1 of 2 cases cannot be solved to within 0.001") as refusal:
        rough.predict({"s": [0.5, 2]}, tolerance=1e-3)
    assert refusal.value.cases == (1,)
    with pytest.raises(Outside, match=r"t = 1.1 is outside the domain"):
        rough.predict({"s": 0.5}, {"t": [1.1]}, tolerance=1e-3, allow_outside=True)
    with pytest.raises(UserError, match="no gradients"):
        rough.predict({"s": torch.tensor(0.5, requires_grad=True)}, tolerance=1e-3)
    for tolerance in (0, -1, 2, float("nan"), "fine"):
        with pytest.raises(UserError, match="between 0 and 1"):
            rough.predict({"s": 0.5}, tolerance=tolerance)


def test_quantities_take_a_tolerance_too(rough):
    s = np.array([0.5, -4.0])
    assert rough.quantities({"s": s}, tolerance=1e-6)["last"] == pytest.approx(s / (1 - s), rel=1e-5)
    assert rough.quantities({"s": s}, t=[0.2, 0.4], tolerance=1e-6)["last"].shape == (2, 2)
    with pytest.raises(UserError, match="It is a quantity"):
        rough.predict({"s": 0.5}, fields=["last"])


def test_a_quantitys_error_is_also_given_case_by_case(rough):
    s = np.linspace(0.1, 0.8, 200)
    true = np.abs(rough.quantities({"s": s})["last"] * (1 - s) / s - 1)
    spread = read_metrics(rough.run.path)["quantity_spread"]["last"]
    assert np.median(true) / 3 < spread["median"] < spread["worst"] <= 1.01 * true.max()


def test_an_input_that_makes_heat_flow_backward_is_not_vouched_for(tmp_path):
    text = ROD.replace("0.02", "k").replace("modes: 3}", "modes: 1}, k: {range: [0.01, 0.02]}")
    op = trained(tmp_path, text, "model=pod", "tolerance=0.01")
    inputs = starts(np.ones((3, 1))) | {"k": [0.03, -1e-4, 0.005]}
    assert np.isinf(op.error(inputs)).tolist() == [False, True, False]
    with pytest.raises(Outside) as refusal:
        op.predict(inputs, tolerance=1e-3)
    assert refusal.value.cases == (1,)


def test_the_command_writes_errors_and_corrects_the_quantities_too(rough, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("new.npz", s=(s := np.array([0.3, 0.7])))
    ask = ["predict", rough.run.path, "new.npz", "--grid", "t=0:1:5", "-o"]
    for more in (["plain.npz"], ["bare.npz", "--no-error"], ["fine.csv", "--tolerance", "1e-7"]):
        assert cli(*ask, *more).exit_code == 0
    assert np.load("plain.npz")["error"] == pytest.approx(rough.error({"s": s})) and "error" not in np.load(
        "bare.npz"
    )
    assert (pd.read_csv("fine.error.csv").error < 1e-7).all()
    assert pd.read_csv("fine.quantities.csv")["last"][::5].tolist() == pytest.approx(s / (1 - s), rel=1e-6)


def test_on_a_shape_errors_and_corrections_take_finite_elements(tmp_path):
    pytest.importorskip("ngsolve")
    op, k, x = trained(tmp_path, RING), np.array([0.5, 6.0]), np.linspace(-1, 1, 40)
    r, grid = np.hypot(x[:, None], x), {"x": x, "y": x}
    true = np.where((r >= 0.5) & (r <= 1), -np.log(r), np.nan) * (2 / (2 + k * np.log(2)))[:, None, None]
    inside, outside = op.error({"k": k})
    assert inside < 1e-4
    assert outside == pytest.approx(
        errors(op.predict({"k": k}, grid, allow_outside=True)["T"], true)[1], rel=0.2
    )
    found = op.predict({"k": k}, grid, tolerance=1e-4)["T"]
    assert errors(found, true).max() < 1e-4 and np.array_equal(np.isnan(found), np.isnan(true))
    with mock.patch("opnet.solvers.elements.solver.find_spec", return_value=None):
        with pytest.raises(UserError, match="NGSolve is not installed"):
            opnet.load(op.run.path).error({"k": k})
        np.savez(tmp_path / "k.npz", k=[0.5])
        result = cli("predict", op.run.path, tmp_path / "k.npz", "-o", tmp_path / "T.npz")
        assert result.exit_code == 0 and "cannot be estimated" in result.output


def test_a_run_of_the_first_format_has_errors_too():
    folder = Path(__file__).parent / "stored_runs" / "format1_string"
    op = opnet.load(folder)
    x, t = op.sensors["a"]["x"], T / 2
    a = {"a": np.sin(np.pi * x)[None]}
    true = np.outer(np.sin(np.pi * T), np.cos(np.pi * t))[None]
    found = errors(op.predict(a, {"x": T, "t": t}, allow_outside=True)["u"], true)
    assert 0.5 < op.error(a) / found.clip(1e-7) < 2


def test_a_strangers_reference_is_not_run_for_an_estimate(rough, tmp_path):
    folder = shutil.copytree(rough.run.path, tmp_path / "run")
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = (folder / "config.yaml").read_text()
    (folder / "config.yaml").write_text(
        config.replace("problem:\n", f"problem:\n  reference: {tmp_path}/theirs.py:f\n", 1)
    )
    assert np.isfinite(opnet.load(folder).error({"s": 0.5})).all()
    unsolvable = mock.patch("opnet.runs.correction.ladder.find_solver", return_value=(None, "too hard"))
    with unsolvable, pytest.raises(UserError, match="--trust"):
        opnet.load(folder).error({"s": 0.5})
    assert not (tmp_path / "ran").exists()


def test_solve_gives_the_solution_with_its_error_and_trains_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_text(GROWTH)
    s = np.array([0.5, -4.0])
    found = opnet.solve(["problem=p.yaml"], {"s": s}, grid={"t": T})
    assert (errors(found["y"], growth(s)) < found["error"] + 1e-12).all() and found["error"].max() < 1e-5
    assert found["last"][:, 0] == pytest.approx(s / (1 - s))
    with pytest.raises(RunFailed, match=r"1 case of 2 could not be solved .*: 1,"):
        opnet.solve(["problem=p.yaml"], {"s": [0.5, 2]})
    assert [path.name for path in tmp_path.iterdir()] == ["p.yaml"]


def test_solve_takes_shapes_far_outside_their_range(tmp_path):
    text = RING.replace("k: {range: [0, 1]}", "r: {range: [0.2, 0.3]}").replace("0, 0.5)", "0, r)")
    (tmp_path / "p.yaml").write_text(text.replace("T_n = 2 - k * T", "T = 1"))
    r = np.array([0.05, 0.9])
    found = opnet.solve([f"problem={tmp_path / 'p.yaml'}"], {"r": r}, points={"x": [0.95], "y": [0]})
    assert found["T"][:, 0] == pytest.approx(np.log(0.95) / np.log(r), rel=1e-3)


def test_the_solve_command_draws_a_figure_and_replaces_no_file_of_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.yaml").write_text(ROD)
    weights = np.array([[1, 0, 0, 0, 0.5]])
    np.savez("new.npz", **starts(weights))
    Path("mine.png").write_text("mine")
    ask = ["solve", "problem=p.yaml", "new.npz", "--grid", "t=0,1", "--grid", "x=0:1:64", "-o"]
    assert cli(*ask, "u.npz").exit_code == 0 and Path("u.png").read_bytes().startswith(b"\x89PNG")
    assert errors(np.load("u.npz")["u"], rod(weights, X, [0, 1]).swapaxes(1, 2)) < 1e-5
    for mistake in (
        ["mine.npz"],
        ["new.npz"],
        ["u.txt"],
        ["u.npz", "other.npz"],
        ["u.npz", "problem=dataset"],
    ):
        assert cli(*ask, *mistake).exit_code == 2
    assert "a file with the inputs (a)" in cli("solve", "problem=p.yaml", "-o", "u.npz").output
    assert Path("mine.png").read_text() == "mine" and not Path("mine.npz").exists()


def test_between_few_sensors_an_input_is_read_as_its_familys_series(tmp_path):
    (tmp_path / "p.yaml").write_text(ROD.replace("sensors: 64", "sensors: 7"))
    weights = np.array([[0.2, -0.5, 1.0]])
    a = rod(weights, np.linspace(0, 1, 7), [0])[..., 0]
    found = opnet.solve([f"problem={tmp_path / 'p.yaml'}"], {"a": a}, grid={"x": T, "t": T})
    assert errors(found["u"], rod(weights)) < 1e-6
