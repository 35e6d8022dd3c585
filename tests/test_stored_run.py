"""Runs that earlier versions wrote still open, give the same answers, evaluate, export and train on.

They are tiny, and many are inaccurate. Between them they hold every class that a run can hold.
"""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from serving_runs import cli

import opnet

TESTS = Path(__file__).parent
STORED = sorted(folder.name for folder in TESTS.glob("stored_runs/*/"))
#: Exporting takes seconds, so it is tried on a few that differ most.
EXPORTED = ["aligned", "separable", "envelope", "modulated", "pod_mesh", "pod_convolution"]


def copied(name, tmp_path):
    return shutil.copytree(TESTS / "stored_runs" / name, tmp_path / "run")


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def question(folder):
    """The operator, and the stored inputs, points and answers."""
    op, stored = opnet.load(folder), np.load(folder / "expected.npz")
    return op, *({name: stored[name] for name in names} for names in (op.sensors, op.domain, op.outputs))


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.nanmax(abs(expected)))


def assert_answers_as_stored(folder):
    op, inputs, points, expected = question(folder)
    found = op.predict(inputs, points=points or None, allow_outside=True)
    assert found.keys() == expected.keys()
    for name, values in found.items():
        assert_same(values, expected[name])


def resumed(folder, *settings):
    """The metrics after resuming, which may exit with 1 only for its verdict on the error."""
    result, metrics = cli("resume", folder, *settings), metrics_of(folder)
    exit_codes = {"finished": 0, "inaccurate": 1, "unverified": 1}
    assert exit_codes.get(metrics["status"]) == result.exit_code, result.output
    return metrics


def assert_usable(folder):
    assert_answers_as_stored(folder)
    result = cli("evaluate", folder)
    assert result.exit_code == 0, result.output
    before = metrics_of(folder)
    closed_form = not before["steps"] or before["settings"].get("model.branch") in ("linear", "kernel")
    steps = before["steps"] + (0 if closed_form else 1)
    after = resumed(folder) if closed_form else resumed(folder, f"steps={steps}")
    assert after["steps"] == steps
    # One more step, at the schedule's last rate, changes little.
    assert after["interpolation"] == pytest.approx(before["interpolation"], rel=0.1, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in STORED if "interrupted" not in name])
def test_a_stored_run_answers_evaluates_and_trains_on(name, tmp_path):
    assert_usable(copied(name, tmp_path))


@pytest.mark.parametrize(
    ("name", "error"), [("format1_interrupted", 0.5), ("format1_pod_rival_interrupted", 1e-4)]
)
def test_an_interrupted_run_answers_and_trains_to_its_end(name, error, tmp_path):
    """The second is a network that is 40% wrong, and must give way to the kernel fit stored with it."""
    folder = copied(name, tmp_path)
    assert_answers_as_stored(folder)
    metrics = resumed(folder)
    assert metrics["steps"] == 60
    assert metrics["interpolation"] < error


@pytest.mark.parametrize("name", EXPORTED)
def test_a_stored_run_exports_its_answers(name, tmp_path):
    folder, file = copied(f"format1_{name}", tmp_path), tmp_path / "operator.pt2"
    result = cli("export", folder, "-o", file, "--allow-outside")
    assert result.exit_code == 0, result.output
    op, inputs, points, expected = question(folder)
    given = inputs | {"points": np.column_stack(list(points.values()))}
    like = op.run.operator.like
    found = torch.export.load(file).module()(**{key: like.new_tensor(own) for key, own in given.items()})
    for output, values in expected.items():
        assert_same(found[output].detach().numpy(), values)


def test_a_run_stored_today_works_and_names_no_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "scripts")
    importlib.import_module("store_test_run").store(tmp_path / "run", ["problem=conduction"])
    for path in (tmp_path.parents[2], TESTS.parent):
        assert not any(f"{path}/".encode() in file.read_bytes() for file in (tmp_path / "run").iterdir())
    assert_usable(tmp_path / "run")
