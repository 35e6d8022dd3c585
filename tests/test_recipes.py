"""The scripts in the manual's recipes run as they stand, and agree with independent answers."""

import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import eigvalsh_tridiagonal
from scipy.optimize import curve_fit
from test_docs import FILES

from opnet.report.figures.worker import FigureWorker


@pytest.fixture
def follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def follow(problem, script):
        for name in (problem, script):
            Path(name).write_text(FILES[name])
        with mock.patch.object(FigureWorker, "paint"):
            return runpy.run_path(script)

    return follow


def test_calibrating_gives_the_least_squares_of_the_closed_form(follow):
    def cooling(t, tau, room):
        return room + (90 - room) * np.exp(-t / tau)

    found = follow("drink.yaml", "calibrate.py")
    best = curve_fit(cooling, *np.loadtxt("drink.csv", delimiter=",", skiprows=1).T, [20, 20])[0]
    assert list(found["run"].metrics["constants"].values()) == pytest.approx(best, rel=1e-3)
    assert found["forecast"].item() == pytest.approx(cooling(60, *best), rel=1e-3)


def test_sobol_indices_are_those_of_the_closed_form(follow):
    def tip(draws):
        k, h, base = draws
        return 293 + (base - 293) / np.cosh(0.1 * np.sqrt(2 * h / (0.003 * k)))

    found = follow("pin.yaml", "sobol.py")
    exact = stats.sobol_indices(func=tip, n=4096, dists=list(found["laws"].values()), rng=0)
    assert found["indices"].total_order == pytest.approx(exact.total_order, abs=1e-3)


def test_eigenvalues_are_those_of_finite_differences(follow):
    x, step = np.linspace(0, 1, 2001)[1:-1], 1 / 2000
    beside = np.full(len(x) - 1, -1 / step**2)
    lowest = [
        eigvalsh_tridiagonal(2 / step**2 + tilt * x, beside, select="i", select_range=(0, 0))[0]
        for tilt in (0, 10, 20)
    ]
    assert follow("well.yaml", "eigenvalue.py")["energies"] == pytest.approx(lowest, rel=1e-5)
