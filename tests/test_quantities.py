"""Definitions, expressions and quantities on a box, against T = a sin(pi x) exp(-k pi**2 t)."""

import numpy as np
import pytest
import torch
from serving_runs import cli, train

import opnet
from opnet.errors import UserError
from opnet.runs.refusals import Outside

ROD = """
domain: {x: [0, 1], t: [0, 0.5]}
constants: {a: 2}
inputs:
  k: {range: [0.1, 0.3]}
outputs: [T]
define: {flux: -k * T_x}
equations:
  - T_t + diff(flux, x) = 0
  - T(x, 0) = a * sin(pi * x)
  - T(0, t) = 0
  - T(1, t) = 0
quantities:
  heat: {integral: T}
  left_part: {integral: T * step(1/3 - x)}
  loss: {integral: -k * T_n, boundary: domain}
  peak: {max: T - x}
  lowest: {min: flux}
  cooling: T(0.5, 0) - T(0.5, t)
"""
K, X, TIMES = np.array([[0.12], [0.27]]), np.linspace(0, 1, 7), np.array([0.1, 0.5])
AMPLITUDE = 2 * np.exp(-K * np.pi**2 * TIMES)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rod")
    (folder / "rod.yaml").write_text(ROD)
    return train(folder / "run", f"problem={folder / 'rod.yaml'}", "data.test_cases=4")


def test_a_field_may_be_a_definition_or_any_expression(run):
    fields = ["flux", "T - T(0.5, t) + a * x"]
    found = opnet.load(run.path).predict({"k": K[:, 0]}, grid={"t": TIMES, "x": X}, fields=fields)
    assert found["flux"] == pytest.approx(-(K * AMPLITUDE)[..., None] * np.pi * np.cos(np.pi * X), abs=1e-5)
    assert found[fields[1]] == pytest.approx(AMPLITUDE[..., None] * (np.sin(np.pi * X) - 1) + 2 * X, abs=1e-5)


def test_each_kind_of_quantity_has_its_exact_value(run):
    crest = np.arccos(1 / (np.pi * AMPLITUDE)) / np.pi
    expected = {
        "heat": 2 * AMPLITUDE / np.pi,
        "left_part": AMPLITUDE / (2 * np.pi),
        "loss": 2 * np.pi * K * AMPLITUDE,
        "peak": AMPLITUDE * np.sin(np.pi * crest) - crest,
        "lowest": -np.pi * K * AMPLITUDE,
        "cooling": 2 - AMPLITUDE,
    }
    op = opnet.load(run.path)
    found, at_the_end = op.quantities({"k": K[:, 0]}, t=TIMES), op.quantities({"k": K[:, 0]})
    for name, value in expected.items():
        assert found[name] == pytest.approx(value, abs=1e-5), name
        assert at_the_end[name] == pytest.approx(value[:, -1], abs=1e-5), name
        assert run.metrics["quantities"][name] < 1e-4, name


def test_a_quantity_has_gradients_in_the_inputs(run):
    k = torch.tensor(K[:, 0], requires_grad=True)
    opnet.load(run.path).quantities({"k": k}, t=0.1)["loss"].sum().backward()
    assert k.grad.numpy() == pytest.approx(
        2 * np.pi * AMPLITUDE[:, 0] * (1 - 0.1 * np.pi**2 * K[:, 0]), rel=1e-3
    )


def test_questions_outside_training_are_refused(run):
    op = opnet.load(run.path)
    with pytest.raises(Outside, match="1 of 1 cases"):
        op.quantities({"k": 0.35})
    with pytest.raises(Outside, match=r"t = 0.6"):
        op.quantities({"k": 0.2}, t=[0.6])
    with pytest.raises(Outside, match=r"t = 0.6"):
        op.predict({"k": 0.2}, grid={"x": X, "t": [0.6]}, fields=["flux"])
    with pytest.raises(UserError, match=r"no field 'flix'.*flux"):
        op.predict({"k": 0.2}, fields=["flix"])
    assert op.quantities({"k": 0.31}, allow_outside=True)["heat"] == pytest.approx(0.2758, rel=1e-2)


def test_predict_writes_a_table_of_quantities(run, tmp_path):
    np.savez(tmp_path / "k.npz", k=K[:, 0])
    grid = ["--grid", "x=0:1:3", "--grid", "t=0.1,0.5"]
    assert cli("predict", run.path, tmp_path / "k.npz", "-o", tmp_path / "T.csv", *grid).exit_code == 0
    table = np.genfromtxt(tmp_path / "T.quantities.csv", delimiter=",", names=True)
    assert table["t"].tolist() == [0.1, 0.5, 0.1, 0.5]
    assert table["heat"] == pytest.approx(2 * AMPLITUDE.ravel() / np.pi, abs=1e-5)


def test_stored_data_has_expressions_and_keeps_its_obstacle_empty(tmp_path):
    x, a = np.linspace(0, 1, 21), np.random.default_rng(0).uniform(1, 2, 30)
    u = a[:, None, None] * (x[:, None] + x)
    u[:, 8:12, 5:9] = np.nan
    np.savez(tmp_path / "data.npz", a=a, x=x, y=x, u=u)
    settings = [
        "problem=dataset",
        f"data.train={tmp_path / 'data.npz'}",
        "data.inputs=[a]",
        "data.outputs=[u]",
    ]
    found = opnet.load(train(tmp_path / "run", *settings).path).predict(
        {"a": a[:1]}, fields=["u", "2 * u + y"]
    )
    assert found["u"] == pytest.approx(u[:1], abs=1e-5, nan_ok=True)
    assert found["2 * u + y"] == pytest.approx(2 * u[:1] + x, abs=1e-5, nan_ok=True)
