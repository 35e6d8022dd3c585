"""Runs that earlier versions wrote still open, give the same answers, and train on."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from serving_runs import cli

import opnet
from opnet.runs.folder import read_metrics

TESTS = Path(__file__).parent


def assert_usable(folder):
    op, expected = opnet.load(folder), np.load(folder / "expected.npz")
    inputs, points = ({name: expected[name] for name in names} for names in (op.sensors, op.domain))
    assert op.predict(inputs).keys() == set(op.outputs)
    for name, values in op.predict(inputs, points=points, allow_outside=True).items():
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-4 * abs(expected[name]).max())
    assert cli("evaluate", folder).exit_code == 0
    assert cli("resume", folder, f"steps={read_metrics(folder)['steps'] + 1}").exit_code == 0


@pytest.mark.parametrize("stored", sorted(TESTS.glob("stored_runs/*/")), ids=lambda path: path.name)
def test_a_stored_run_still_works(stored, tmp_path):
    assert_usable(shutil.copytree(stored, tmp_path / "run"))


def test_a_run_stored_today_works_and_names_no_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "scripts")
    importlib.import_module("store_test_run").store(tmp_path / "run", ["problem=conduction"])
    for path in (tmp_path.parents[2], TESTS.parent):
        assert not any(f"{path}/".encode() in file.read_bytes() for file in (tmp_path / "run").iterdir())
    assert_usable(tmp_path / "run")
