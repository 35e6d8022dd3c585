"""Inputs of the family are answered; others are refused, or else answered well."""

import importlib
from pathlib import Path

import pytest
import torch
import yaml
from serving_runs import train

import opnet
from opnet.problem.problem import read_problem
from opnet.runs.coverage import Coverage

ROOT = Path(__file__).parents[1]
FILES = {file.stem: yaml.safe_load(file.read_text()) for file in (ROOT / "conf" / "problem").glob("*.yaml")}


def refused(coverage, inputs):
    return torch.stack(list(coverage.excess(inputs).values())).amax(0) > 1


@pytest.mark.parametrize("name", sorted(name for name, file in FILES.items() if "equations" in file))
def test_none_of_ten_thousand_inputs_of_the_family_is_refused_clean_or_noisy(name):
    problem, generator, single = read_problem(FILES[name]), torch.Generator().manual_seed(0), torch.zeros(())
    coverage = Coverage.fit(problem.draw(20_000, generator, single).sensors, from_family=True, affine=False)
    for key, clean in problem.draw(10_000, generator, single).sensors.items():
        rows = clean.reshape(len(clean), -1)
        noise = (
            0.01 * rows.square().mean(1, keepdim=True).sqrt() * torch.randn(rows.shape, generator=generator)
        )
        assert not refused(coverage, {key: rows}).any() and not refused(coverage, {key: rows + noise}).any()
        assert refused(coverage, {key: 50 * rows[:1000]}).float().mean() > 0.99


# One load in a thousand nearly cancels on the beam, and then whatever the encoder drops counts for much.
@pytest.mark.parametrize(
    ("name", "each"), [("wave", 40), ("antiderivative", 40), ("conduction", 40), ("beam", 1500)]
)
def test_an_input_from_outside_is_refused_or_answered_within_five_percent(name, each, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    run = train(tmp_path, f"problem={name}", "loss=physics", "optimizer=lstsq", "data.test_cases=4")
    found = importlib.import_module("benchmark_serving").trust(opnet.load(run.path).run, each)
    assert found["family refused"] == found["noisy refused"] == found["wrongly"] == 0
    assert 0 < found["answered"] < found["outside"] / 2


@pytest.mark.parametrize("unit", [1e-25, 1e25])
@pytest.mark.parametrize(("cases", "sensors"), [(12, 50), (600, 400)])
def test_stored_cases_cover_others_like_them_in_any_units(cases, sensors, unit):
    generator, x = torch.Generator().manual_seed(0), torch.linspace(0, 1, sensors, dtype=torch.float64)
    weights = torch.randn(cases + 200, 4, generator=generator, dtype=torch.float64)
    inputs = unit * weights @ torch.cos(torch.pi * torch.arange(4.0)[:, None] * x)
    coverage = Coverage.fit({"f": inputs[:cases]}, from_family=False, affine=False)
    assert not refused(coverage, {"f": inputs[cases:]}).any()
    assert refused(coverage, {"f": unit * torch.stack([torch.sin(40 * x), 100 + 0 * x])}).all()


def test_an_input_that_never_varied_admits_only_its_value():
    fixed = {"f": torch.ones(5, 30), "c": torch.full((5,), 2.0)}
    coverage = Coverage.fit(fixed, from_family=False, affine=False)
    assert not refused(coverage, fixed).any()
    assert all(refused(coverage, fixed | {name: 1.2 * values}).all() for name, values in fixed.items())


def test_a_nonlinear_operator_refuses_values_below_its_familys_floor():
    problem, generator = read_problem(FILES["advection"]), torch.Generator().manual_seed(0)
    speeds = problem.draw(5000, generator).sensors["c"]
    coverage = Coverage.fit({"c": speeds}, from_family=True, affine=False)
    assert refused(coverage, {"c": speeds - 0.3}).all() and not refused(coverage, {"c": speeds}).any()
    assert "minimum of 0.7" in coverage.explain("c", speeds[0] - 0.3)


@pytest.mark.parametrize("offset", [0, 288, 101_325])
def test_an_offset_neither_hides_strange_shapes_nor_turns_noise_away(offset):
    entry = {
        "over": ["t"],
        "sensors": 48,
        "family": "gaussian_process",
        "length": 0.15,
        "std": 6,
        "mean": offset,
    }
    problem = read_problem(
        {"domain": {"t": [0, 1]}, "inputs": {"f": entry}, "outputs": ["u"], "equations": ["u = f"]}
    )
    generator, t = torch.Generator().manual_seed(0), torch.linspace(0, 1, 48)
    coverage = Coverage.fit(problem.draw(20_000, generator).sensors, from_family=True, affine=True)
    clean = problem.draw(10_000, generator).sensors["f"]
    noise = 0.01 * clean.square().mean(1, keepdim=True).sqrt() * torch.randn(clean.shape, generator=generator)
    assert not refused(coverage, {"f": torch.cat([clean, clean + noise, clean + noise / 30])}).any()
    shapes = torch.stack([10 * (t > 0.4), 10 * ((t - 0.5).abs() < 0.02), 2 * torch.sin(40 * t)])
    assert refused(coverage, {"f": clean[:3] + shapes}).all()
