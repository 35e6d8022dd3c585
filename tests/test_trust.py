"""Inputs of the family are answered; others are refused, or else answered well."""

from pathlib import Path

import pytest
import torch
import yaml
from serving_runs import train

import opnet
from benchmarks import serving
from opnet.data.cases import Cases, Signature
from opnet.problem.problem import read_problem
from opnet.runs.coverage import Coverage

ROOT = Path(__file__).parents[1]
FILES = {file.stem: yaml.safe_load(file.read_text()) for file in (ROOT / "conf" / "problem").glob("*.yaml")}


def seeded():
    return torch.Generator().manual_seed(0)


def uniform(*shape, generator=None):
    return torch.rand(*shape, generator=generator or seeded(), dtype=torch.float64)


def problem_with(**inputs):
    equation = f"u = {' + '.join(inputs)}"
    return read_problem(
        {"domain": {"t": [0, 1]}, "inputs": inputs, "outputs": ["u"], "equations": [equation]}
    )


def of_family(problem, generator, affine=False, cases=None, draws=20_000):
    inputs = problem.draw(draws, generator).sensors
    return Coverage.fit(inputs, True, affine, problem.signature, cases, problem)


def of_stored(**inputs):
    sensors = {
        name: {f"i{axis}": list(range(size)) for axis, size in enumerate(values.shape[1:])}
        for name, values in inputs.items()
    }
    return Coverage.fit(inputs, False, False, Signature({}, sensors, ["u"]))


def answered(coverage, **inputs):
    return coverage.covers({n: torch.as_tensor(v, dtype=torch.float64) for n, v in inputs.items()}).tolist()


def with_noise(values, size, generator):
    rms = size.flatten(1).square().mean(1).sqrt().view(-1, *[1] * (values.ndim - 1))
    return values + 0.01 * rms * torch.randn(values.shape, generator=generator)


@pytest.mark.parametrize("name", sorted(name for name, file in FILES.items() if "equations" in file))
def test_none_of_ten_thousand_inputs_of_the_family_is_refused_clean_or_noisy(name):
    problem, generator = read_problem(FILES[name]), seeded()
    coverage, clean = of_family(problem, generator), problem.draw(10_000, generator, torch.zeros(())).sensors
    noisy = {key: with_noise(own, own, generator) if own.ndim > 1 else own for key, own in clean.items()}
    assert coverage.covers(clean).all() and coverage.covers(noisy).all()
    assert coverage.covers({key: 50 * own[:1000] for key, own in clean.items()}).float().mean() < 0.01


# One load in a thousand nearly cancels on the beam, and then whatever the encoder drops counts for much.
@pytest.mark.parametrize(
    ("name", "each"), [("wave", 40), ("antiderivative", 40), ("conduction", 40), ("beam", 1500)]
)
def test_an_input_from_outside_is_refused_or_answered_within_five_percent(name, each, tmp_path):
    run = train(tmp_path, f"problem={name}", "loss=physics", "optimizer=lstsq", "data.test_cases=4")
    found = serving.trust(opnet.load(run.path), each)
    assert found["family refused"] == found["noisy refused"] == found["wrongly"] == 0
    assert 0 < found["answered"] < found["outside"] / 2


@pytest.mark.parametrize("unit", [1e-25, 1e25])
@pytest.mark.parametrize(("cases", "sensors"), [(12, 50), (600, 400)])
def test_stored_cases_cover_others_like_them_in_any_units(cases, sensors, unit):
    x = torch.linspace(0, 1, sensors, dtype=torch.float64)
    weights = torch.randn(cases + 200, 4, generator=seeded(), dtype=torch.float64)
    inputs = unit * weights @ torch.cos(torch.pi * torch.arange(4.0)[:, None] * x)
    coverage = of_stored(f=inputs[:cases])
    assert all(answered(coverage, f=inputs[cases:]))
    assert not any(answered(coverage, f=unit * torch.stack([torch.sin(40 * x), 100 + 0 * x])))


def test_an_input_that_never_varied_admits_only_its_value():
    fixed = {"f": torch.ones(5, 30), "c": torch.full((5,), 0.1)}
    coverage = of_stored(**fixed)
    assert answered(coverage, f=[[1.0] * 30], c=[0.1]) == [True]
    assert not any(coverage.covers(fixed | {name: 1.01 * values}).any() for name, values in fixed.items())


def test_a_nonlinear_operator_refuses_values_below_its_familys_floor():
    problem, generator = read_problem(FILES["advection"]), seeded()
    coverage, speeds = of_family(problem, generator, draws=5000), problem.draw(1000, generator).sensors["c"]
    assert all(answered(coverage, c=speeds)) and not any(answered(coverage, c=speeds - 0.3))
    assert "minimum of 0.7" in coverage.explain({"c": speeds[:1] - 0.3})


@pytest.mark.parametrize("sensors", [25, 48])
@pytest.mark.parametrize("offset", [0, 288, 101_325])
def test_an_offset_neither_hides_strange_shapes_nor_turns_noise_away(offset, sensors):
    family = {"family": "gaussian_process", "length": 0.15, "std": 6, "mean": offset}
    problem, generator = problem_with(f={"over": ["t"], "sensors": sensors, **family}), seeded()
    coverage, clean = of_family(problem, generator, affine=True), problem.draw(10_000, generator).sensors["f"]
    assert all(answered(coverage, f=torch.cat([clean, with_noise(clean, clean - offset, generator)])))
    t = torch.linspace(0, 1, sensors)
    shapes = torch.stack([10 * (t > 0.4), 10 * ((t - 0.5).abs() < 0.02), 2 * torch.sin(40 * t)])
    assert not any(answered(coverage, f=clean[:3] + shapes))


@pytest.mark.parametrize(
    ("ends", "asked"),
    [
        ([300, 310], [299.79, 299.8, 310.2, 310.21]),
        ([-5, 5], [-5.21, -5.2, 5.2, 5.21]),
        ([1, 1000], [0.86, 0.88, 1140, 1160]),
    ],
)
def test_a_scalar_is_answered_two_percent_of_its_range_past_each_end(ends, asked):
    coverage = of_family(problem_with(k={"range": ends}), seeded(), draws=500)
    assert answered(coverage, k=asked) == [False, True, True, False]


def test_a_stored_parameter_over_decades_is_judged_by_its_logarithm():
    coverage = of_stored(k=torch.logspace(-1, 1, 200))
    assert answered(coverage, k=[-2, 0, 0.09, 0.092, 10.9, 11.1]) == [False, False, False, True, True, False]


@pytest.mark.parametrize("entries", [3, 24])
def test_each_entry_of_a_parameter_vector_has_its_own_range(entries):
    units = torch.logspace(11, -2, entries, dtype=torch.float64)
    coverage = of_stored(p=(1 + uniform(400, entries)) * units)
    for value, expected in ((0.95, False), (1.0, True), (2.0, True), (2.05, False)):
        asked = (1.5 + (value - 1.5) * torch.eye(entries)) * units
        assert answered(coverage, p=asked) == [expected] * entries
    assert coverage.explain({"p": asked[-1:]}).startswith(f"p[{entries - 1}] is 0.0205, outside")


def test_each_channel_of_a_function_has_its_own_unit():
    x = torch.linspace(0, 1, 40)[:, None]
    fields = (uniform(300, 1, 2) * torch.sin(3 * x) + 1) * torch.tensor([1e5, 1e-3])
    coverage = of_stored(f=fields[:200])
    assert all(answered(coverage, f=fields[200:]))
    assert not any(answered(coverage, f=fields[200:] + (x > 0.5) * torch.tensor([0, 3e-4])))


@pytest.mark.parametrize("law", [lambda v: 0.1 * v, lambda v: (v - 5.5) ** 2 + 10, lambda v: 20 / (v + 2)])
def test_inputs_that_moved_together_are_answered_only_together(law):
    v = 1 + 9 * uniform(100)
    coverage = of_stored(v=v, d=law(v) * (0.99 + 0.02 * v.flip(0) / 10))
    along = torch.linspace(2, 9.5, 50)
    assert all(answered(coverage, v=along, d=law(along)))
    assert answered(coverage, v=[5.5], d=[law(2.0)]) == [False]
    assert "combination of v and d" in coverage.explain(
        {"v": v.new_tensor([5.5]), "d": law(v.new_tensor([2]))}
    )


def test_a_function_and_a_scalar_that_moved_together_are_answered_only_together():
    k, shape = 1 + uniform(100), torch.sin(torch.linspace(0, 3, 40))
    coverage = of_stored(k=k, f=k[:, None] * shape)
    assert answered(coverage, k=[1.2, 1.2], f=torch.stack([1.2 * shape, 1.8 * shape])) == [True, False]


@pytest.mark.parametrize(("cases", "parameters"), [(12, 2), (30, 3), (100, 2), (100, 8), (3000, 3)])
def test_independent_parameters_are_answered_in_every_combination(cases, parameters):
    generator = seeded()
    for _ in range(5):
        stored = uniform(cases, parameters, generator=generator)
        asked = stored.amin(0).lerp(stored.amax(0), uniform(2000, parameters, generator=generator))
        assert all(answered(of_stored(p=stored), p=asked))


@pytest.mark.parametrize("parameters", [1, 2])
def test_inputs_like_those_that_the_solver_could_not_solve_are_refused(parameters):
    problem, generator = problem_with(**{name: {"range": [0, 1]} for name in "ab"[:parameters]}), seeded()
    drawn, asked = (problem.draw(count, generator).sensors for count in (200, 5000))
    tried, depth = (sum(own.values()) / parameters for own in (drawn, asked))
    solved, unsolved = (
        {name: own[kept] for name, own in drawn.items()} for kept in (tried < 0.8, tried >= 0.8)
    )
    covered = of_family(problem, generator, cases=Cases(solved=solved, unsolved=unsolved)).covers(asked)
    assert covered[depth < 0.65].all() and not covered[depth > 0.8 + 0.03 * (parameters - 1)].any()


def test_the_limits_of_a_format_1_run_lose_their_share_of_the_offset():
    stored = {"regions": {"T": {"low": 300 - 0.2 - 0.06 * 300, "high": 310 + 0.2 + 0.06 * 310}}}
    assert answered(Coverage.from_state(stored), T=[299.7, 299.8, 310.2, 310.3]) == [False, True, True, False]
