"""`op.predict`, `opnet predict` and `opnet evaluate`, on a string that is solved to rounding error."""

import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from serving_runs import STRING, cli, train

import opnet
from opnet.errors import UserError
from opnet.fields import Field
from opnet.model.chunks import in_chunks
from opnet.solvers.marching import Marching

X, T = np.linspace(0, 1, 128), np.array([0.1, 0.3, 0.45])
GRID = {"x": np.linspace(0, 1, 7), "t": T}
WEIGHTS, RATES = np.array([[1.0, 0.0, 0.2], [-0.5, 0.3, 0.1]]), np.pi * np.arange(1, 4)


def string(x, t):
    """(cases, len(x), len(t))"""
    return np.einsum("ck,xk,tk->cxt", WEIGHTS, np.sin(np.outer(x, RATES)), np.cos(np.outer(t, RATES)))


def shape(x):
    return string(x, [0])[..., 0]


A = shape(X)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Moved after training, since the folder is all that a run needs."""
    folder = tmp_path_factory.mktemp("string")
    return Path(shutil.move(train(folder / "made", *STRING, "optimizer=lstsq").path, folder / "moved"))


@pytest.fixture(scope="module")
def op(run):
    return opnet.load(run)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return opnet.load(
        train(tmp_path_factory.mktemp("data"), "problem=wave", "loss=data", "model=separable", "steps=2").path
    )


def test_a_grid_keeps_its_order_and_points_and_derivatives_agree(op):
    truth = string(**GRID)
    assert np.allclose(op.sensors["a"]["x"], X)
    assert np.allclose(op.predict({"a": A}, grid=GRID)["u"], truth, atol=1e-7)
    assert np.allclose(
        op.predict({"a": A}, grid={"t": T, "x": GRID["x"]})["u"], truth.swapaxes(1, 2), atol=1e-7
    )
    assert np.allclose(op.predict({"a": A}, points={"x": GRID["x"], "t": 0.3})["u"], truth[..., 1], atol=1e-7)
    own = op.predict({"a": A}, points={"x": GRID["x"][[[1], [4]]], "t": T[[[0], [2]]]})["u"]
    assert np.allclose(own[:, 0], [truth[0, 1, 0], truth[1, 4, 2]], atol=1e-7)
    found = op.predict({"a": A}, grid=GRID, fields=["u_xx", "u_tt"])
    curvature = np.einsum(
        "ck,xk,tk->cxt", -WEIGHTS * RATES**2, np.sin(np.outer(GRID["x"], RATES)), np.cos(np.outer(T, RATES))
    )
    assert np.allclose(found["u_xx"], curvature, atol=1e-5) and np.allclose(
        found["u_tt"], curvature, atol=1e-5
    )


def test_without_points_the_answer_is_laid_out_like_the_record(op):
    assert np.allclose(op.predict({"a": A})["u"], string(X, np.linspace(0, 0.25, 9)[1:]), atol=1e-7)


def test_tensors_carry_gradients_also_after_a_call_in_inference_mode(op, trained):
    grid = {"x": [0.2, 0.7], "t": [0.1]}
    for operator in (op, trained):
        a, step = torch.tensor(A, requires_grad=True), torch.tensor(A[::-1].copy())
        with torch.inference_mode():
            before, after = (operator.predict({"a": a + h * step}, grid)["u"].sum() for h in (0, 1))
        operator.predict({"a": a}, grid)["u"].sum().backward()
        assert float((a.grad * step).sum()) == pytest.approx(float(after - before), rel=1e-3)


def test_the_trunk_is_reused_only_while_the_points_stay_the_same(trained):
    calls, grid = [], {"x": np.linspace(0, 1, 9), "t": np.array([0.2])}
    with trained.run.operator.trunks[0].register_forward_hook(lambda *_: calls.append(1)):
        first = trained.predict({"a": A}, grid, fields=["u", "u_x"])
        built = len(calls)
        assert np.allclose(trained.predict({"a": A[1:]}, grid)["u"], first["u"][1:], atol=1e-6)
        assert len(calls) == built > 0
    grid["x"][:] = grid["x"][::-1].copy()
    assert np.allclose(trained.predict({"a": A}, grid)["u"], first["u"][:, ::-1], atol=1e-5)
    direct = in_chunks(
        trained.run.operator, {"a": torch.tensor(A)}, trained.run.layout, {"u_x": Field("u", (1, 0))}
    )
    assert np.allclose(trained.predict({"a": A}, fields="u_x")["u_x"], direct["u_x"].numpy(), atol=1e-4)


def test_a_large_request_is_answered_in_pieces(op):
    x, t = np.linspace(0, 1, 301), np.linspace(0, 0.5, 131)
    assert np.allclose(op.predict({"a": A}, grid={"x": x, "t": t})["u"], string(x, t), atol=1e-7)
    many = op.predict({"a": np.tile(A, (350, 1))}, points={"x": np.tile(x, 15), "t": 0.3})["u"]
    assert np.allclose(many, np.tile(string(x, [0.3])[..., 0], (350, 15)), atol=1e-7)


@pytest.mark.parametrize("stations", [np.linspace(1, 0, 41), (np.arange(3000) + 0.5) / 3000])
def test_inputs_at_other_stations_are_interpolated(op, stations):
    assert np.allclose(
        op.predict({"a": shape(stations), "x": stations}, GRID)["u"], string(**GRID), atol=1e-4
    )


@pytest.mark.parametrize(
    ("question", "told"),
    [
        ({"inputs": {"A": A}}, "Did you mean 'a'"),
        ({"inputs": {}}, "'a' is missing"),
        ({"inputs": A}, "by name"),
        ({"inputs": {"a": A[:, :100]}}, "(2, 100); expected (cases, 128)"),
        ({"inputs": {"a": A[0]}}, "single case"),
        ({"inputs": {"a": A * [[1], [np.nan]]}}, "not finite in case 1"),
        ({"inputs": {"a": [["x"] * 128]}}, "real numbers"),
        ({"inputs": {"a": A[:, :60], "x": X[:60]}}, "stations cover x = 0 to 0.46"),
        ({"inputs": {"a": A, "x": X[:60]}}, "60 stations"),
        ({"grid": {"x": X}}, "No values for 't'"),
        ({"grid": {**GRID, "y": X}}, "no coordinate 'y'"),
        ({"grid": {"x": [np.inf], "t": T}}, "finite"),
        ({"grid": GRID, "points": GRID}, "not both"),
        ({"points": GRID}, "give a grid"),
        ({"grid": {"x": np.linspace(0, 1, 10**6), "t": np.linspace(0, 0.5, 10**6)}}, "GB"),
        ({"fields": ["u_y"]}, "no field 'u_y'"),
        ({"fields": ["u_xxxxx"]}, "order 5"),
        ({"grid": {"x": [0.5, 1.25], "t": T}}, "1 of the 2 values of x: x = 1.25 is 0.25 outside"),
        ({"inputs": {"a": A + [[1], [0]] * (X > 0.5)}}, "case 0: a has"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(op, question, told):
    with pytest.raises(UserError, match=re.escape(told)):
        op.predict(**{"inputs": {"a": A}, **question})


@pytest.mark.parametrize("a", [1.0 * (X > 0.5), A[0] + 0.1], ids=["inside", "at the ends"])
def test_a_jump_is_refused_without_refining_the_solver_for_it(op, a):
    with (
        mock.patch.object(Marching, "solve", autospec=True, side_effect=Marching.solve) as solve,
        pytest.raises(UserError, match="shapes never trained on"),
    ):
        op.predict({"a": a[None]})
    assert solve.call_count == 1


@pytest.mark.parametrize("grid", [GRID, {"x": np.linspace(0, 1, 2000), "t": np.linspace(0, 0.5, 2000)}])
def test_a_case_without_a_finite_answer_is_refused(op, grid):
    def blow_up(_module, _arguments, coefficients):
        return coefficients * coefficients.new_tensor([[1], [np.nan]])

    with (
        op.run.operator.branch.register_forward_hook(blow_up),
        pytest.raises(UserError, match="no finite") as told,
    ):
        op.predict({"a": A}, grid)
    assert told.value.cases == (1,)


def test_times_beyond_a_record_need_physics_or_permission(trained):
    with pytest.raises(UserError, match=r"t = 0\.45 is 0\.2 beyond the record"):
        trained.predict({"a": A}, GRID)
    assert trained.predict({"a": 30 * A}, GRID, allow_outside=True)["u"].shape == (2, 7, 3)


def test_the_command_writes_answers_and_residuals(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("new.npz", a=shape(X[::-1]), x=X[::-1])
    pd.DataFrame({"t": [0.1, 0.3], "x": [0.5, 0.25]}).to_csv("where.csv", index=False)
    ask = ["predict", run, "new.npz"]
    for output in ("u.npz", "u.csv"):
        assert cli(*ask, "-o", output, "--grid", "t=0.1,0.3,0.45", "--grid", "x=0:1:7").exit_code == 0
    arrays, table = np.load("u.npz"), pd.read_csv("u.csv")
    assert np.allclose(arrays["u"], string(**GRID).swapaxes(1, 2), atol=1e-7) and np.allclose(arrays["t"], T)
    assert list(table) == ["case", "t", "x", "u"]
    assert np.allclose(
        table.u, [string([x], [t])[int(case)].item() for case, t, x, _ in table.values], atol=1e-7
    )
    assert (
        np.allclose(pd.read_csv("u.residual.csv").residual, arrays["residual"])
        and arrays["residual"].max() < 1e-4
    )
    grid = ["--grid", "x=0:1:7", "--grid", "t=0.1,0.3,0.45"]
    assert cli(*ask, "-o", "d.csv", *grid, "--field", "u_x", "--field", "u").exit_code == 0
    slopes = (string(GRID["x"] + 1e-5, T) - string(GRID["x"] - 1e-5, T)) / 2e-5
    assert list(pd.read_csv("d.csv")) == ["case", "x", "t", "u_x", "u"]
    assert np.allclose(pd.read_csv("d.csv").u_x, slopes.ravel(), atol=1e-6)
    assert cli(*ask, "-o", "p.npz", "--points", "where.csv").exit_code == 0
    assert np.allclose(np.load("p.npz")["u"], string([0.5, 0.25], [0.1, 0.3]).diagonal(0, 1, 2), atol=1e-7)

    np.savez("step.npz", a=np.stack([A[0], abs(X - 0.5) < 0.2]))
    refused = cli("predict", run, "step.npz", "-o", "step.csv")
    assert refused.exit_code == 2 and "case 1" in refused.output and not Path("step.csv").exists()
    assert cli("predict", run, "step.npz", "-o", "far.npz", "--allow-outside").exit_code == 0
    inside, outside = np.load("far.npz")["residual"]
    assert outside > 1000 * inside
    for mistake in (
        ["-o", "u.txt"],
        ["-o", "new.npz"],
        ["-o", "u.npz", "--field", "u_y"],
        ["-o", "no/u.npz"],
        ["-o", "u.npz", "--grid", "x=0:1"],
    ):
        assert cli(*ask, *mistake).exit_code == 2
    assert "a file with the inputs (a)" in cli("predict", run, "-o", "u.npz").output


def test_a_prediction_replaces_only_an_earlier_prediction(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("new.npz", a=A)
    Path("mine.residual.csv").write_text("mine")
    Path("link.csv").symlink_to("mine.residual.csv")
    for output in ("mine.csv", "link.csv", "new.npz"):
        refused = cli("predict", run, "new.npz", "-o", output)
        assert refused.exit_code == 2 and "will not be replaced" in refused.output
    assert Path("mine.residual.csv").read_text() == "mine" and not Path("mine.csv").exists()
    for time in (0.1, 0.3):
        assert (
            cli("predict", run, "new.npz", "-o", "u.csv", "--grid", "x=0.5", "--grid", f"t={time}").exit_code
            == 0
        )
        assert np.allclose(pd.read_csv("u.csv").u, string([0.5], [time]).ravel(), atol=1e-7)


def test_a_grid_too_large_for_memory_is_refused_before_it_is_made(run, tmp_path):
    refused = cli("predict", run, "-o", tmp_path / "u.npz", "--grid", f"x=0:1:{10**13}", "--grid", "t=0")
    assert refused.exit_code == 2 and "GB of memory" in refused.output


def test_evaluate_gives_the_spread_over_cases(run, tmp_path):
    np.savez(tmp_path / "solved.npz", a=A, u=string(X, T) / [[[1.01]], [[1.03]]], x=X, t=T)
    lines = cli("evaluate", run, "--data", tmp_path / "solved.npz").output.splitlines()
    assert lines[1].split() == ["mean", "median", "95th", "percentile", "worst"]
    assert [line.split() for line in lines[2:4]] == [
        [span, "2%", "2%", "2.9%", "3%"] for span in ("interpolation", "extrapolation")
    ]
    assert lines[4].split()[0] == "centered" and len(lines[4].split()) == 5
    assert any(line.startswith("RMS error of u") for line in lines)
    assert re.search(r"6 cases from the test set.*residual", cli("evaluate", run).output, re.DOTALL)


def test_evaluate_gives_the_residual_of_a_run_that_has_no_solved_cases(tmp_path):
    (tmp_path / "jump.yaml").write_text(
        "domain: {x: [0, 1], t: [0, 1]}\ninputs: {c: {range: [1, 2]}}\noutputs: [u]\n"
        'equations: ["u_t + c * u_x = 0", "u(x, 0) = step(x - 0.3)", "u(0, t) = 0"]\n'
    )
    run = train(tmp_path / "run", f"problem={tmp_path / 'jump.yaml'}", "steps=2")
    name, mean, *_ = cli("evaluate", run.path).output.splitlines()[-1].split()
    assert run.metrics["interpolation"] is None and "the error is estimated at" in run.metrics["verdict"]
    x = (np.arange(60) + 0.5) / 60
    true = x[:, None] - 1.5 * x > 0.3
    found = opnet.load(run.path).predict({"c": 1.5}, {"x": x, "t": x}, allow_outside=True)["u"]
    assert 0.5 < run.metrics["estimated"] * np.linalg.norm(true) / np.linalg.norm(found - true) < 2
    assert name == "residual" and float(mean) == pytest.approx(run.metrics["residual"], rel=0.01)


def test_a_problem_without_inputs_is_one_case(tmp_path):
    problem = tmp_path / "decay.yaml"
    problem.write_text("domain: {t: [0, 2]}\noutputs: [y]\nequations: [y_t = -y, y(0) = 1]\n")
    found = opnet.load(train(tmp_path / "run", f"problem={problem}", "optimizer=lstsq").path).predict({})
    assert np.allclose(found["y"], np.exp(-np.linspace(0, 2, 101))[None], atol=1e-6)
    assert cli("predict", tmp_path / "run", "-o", tmp_path / "y.csv").exit_code == 0
    assert np.allclose(pd.read_csv(tmp_path / "y.csv").y, found["y"][0])


def test_a_plain_number_serves_for_every_case(tmp_path):
    problem = tmp_path / "line.yaml"
    problem.write_text(
        "domain: {t: [0, 1]}\ninputs: {k: {range: [1, 2]}, c: {range: [1, 2]}}\n"
        "outputs: [y]\nequations: [y_t = k, y(0) = c]\n"
    )
    op, end = opnet.load(train(tmp_path / "run", f"problem={problem}", "optimizer=lstsq").path), {"t": [1]}
    assert op.predict({"k": 1.5, "c": 2}, end)["y"] == pytest.approx(np.array([[3.5]]))
    k = torch.tensor(1.5, requires_grad=True)
    y = op.predict({"k": k, "c": [1, 2]}, end)["y"]
    y.sum().backward()
    assert y[:, 0].tolist() == pytest.approx([2.5, 3.5]) and float(k.grad) == pytest.approx(2)


def test_the_manuals_design_loop_reaches_its_target(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "using.md").read_text()
    code = page.partition("## Design by gradient")[2].partition("```python")[2].partition("```")[0]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        opnet, "train", lambda overrides, real=opnet.train: real([*overrides, "optimizer=lstsq"])
    )
    names = {}
    exec(code, names)
    assert names["miss"] < 0.01
