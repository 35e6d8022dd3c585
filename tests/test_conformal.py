"""From data alone, unseen cases keep the bound on their error; and few cases are cross-validated."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from serving_runs import train

import opnet
from opnet.data import split
from opnet.errors import UserError

X = np.linspace(0, 1, 24)


def swings(count, seed, fastest=9):
    frequency, damping = np.random.default_rng(seed).uniform([3, 0.05], [fastest, 0.5], (count, 2)).T
    u = np.exp(-np.outer(damping * frequency, X)) * np.cos(np.outer(frequency, X))
    return {"frequency": frequency, "damping": damping}, u


def integrals(count, seed, modes=range(1, 7)):
    modes = np.array(modes)
    f = np.random.default_rng(seed).normal(size=(count, len(modes))) / modes @ np.sin(np.outer(3 * modes, X))
    return {"f": f}, np.cumsum(np.exp(f / 2), axis=1)


def trained(folder, cases, *overrides):
    inputs, u = cases
    folder.mkdir(exist_ok=True)
    np.savez(folder / "cases.npz", **inputs, u=u, x=X)
    roles = [f"data.inputs=[{','.join(inputs)}]", "data.outputs=[u]", "data.coords=[x]"]
    run = train(folder / "run", "problem=dataset", f"data.train={folder}/cases.npz", *roles, *overrides)
    return opnet.load(run.path), run.metrics


def errors_and_bounds(op, cases):
    inputs, u = cases
    missed = op.predict(inputs, allow_outside=True)["u"] - u
    return np.linalg.norm(missed, axis=1) / np.linalg.norm(u, axis=1), op.error(inputs)


@pytest.mark.parametrize(
    ("family", "count", "overrides", "outside"),
    [
        (swings, 80, [], {"fastest": 14}),
        (integrals, 100, [], {"modes": range(8, 12)}),
        (integrals, 600, ["model.branch=network", "steps=100"], {"modes": range(8, 12)}),
    ],
)
def test_unseen_cases_keep_the_bound_and_harder_ones_get_more(tmp_path, family, count, overrides, outside):
    op, _ = trained(tmp_path, family(count, 0), *overrides)
    errors, bounds = errors_and_bounds(op, family(1000, 1))
    assert np.mean(errors <= bounds) >= 0.9 > np.mean(errors <= bounds / 10)
    assert spearmanr(errors, bounds).statistic > 0.4
    assert np.median(errors_and_bounds(op, family(100, 2, **outside))[1]) > 10 * np.median(bounds)


def test_few_cases_are_cross_validated_and_give_no_bound(tmp_path):
    op, metrics = trained(tmp_path, swings(14, 0))
    assert any("Cross-validation in 4 folds" in note for note in metrics["notes"])
    assert metrics["validation"] == min(metrics["candidates"].values())
    with pytest.raises(UserError, match=r"too few cases to calibrate.* has 12 such cases"):
        errors_and_bounds(op, swings(3, 1))


def test_a_run_from_before_the_calibration_says_so(tmp_path):
    op, _ = trained(tmp_path, swings(8, 0), "model.branch=linear")
    del op.run.history["calibration"]
    with pytest.raises(UserError, match="earlier version"):
        errors_and_bounds(op, swings(3, 1))


def test_folds_keep_copies_together_and_hold_out_whole_levels():
    groups = np.arange(40) // 2
    parts = split.folds(groups, 4, {})
    assert sorted(np.concatenate(parts)) == list(range(40))
    assert all(len(part) == 2 * len(set(groups[part])) == 8 for part in parts)
    levels = np.arange(20) % 5
    held = sorted(tuple(set(levels[groups[part]])) for part in split.folds(groups, 4, {"a": levels}))
    assert held == [(1,), (2,), (3,)]
