"""Each input family has the statistics that define it, and exact derivatives."""

import math

import pytest
import torch

from opnet.config.choices import Choices
from opnet.config.compose import compose
from opnet.errors import UserError
from opnet.fields import Points
from opnet.planning.recording import listed_cases
from opnet.problem.problem import read_problem
from opnet.problem.recognition import recognised
from opnet.problem.source import Source, seeded

DRAWS = 20_000
SINE = {"over": ["x"], "sensors": 9, "family": "sine", "modes": 3, "amplitude": "2 / k"}
PROCESS = {"over": ["x"], "sensors": 9, "family": "gaussian_process", "length": 0.7, "std": 3}
BUMP = {"over": ["x"], "formula": "h * exp(-((x - m) / 0.5)**2)", "draw": {"h": [0.5, 1], "m": [1.5, 2.5]}}
SHEET = {**SINE, "over": ["x", "y"], "sensors": [5, 4], "modes": [3, 2]}


def problem_with(entry):
    domain = {"x": [1, 3], "y": [-2, 2]}
    return read_problem({"domain": domain, "inputs": {"a": entry}, "outputs": ["u"], "equations": ["u = a"]})


def drawn(entry, count=DRAWS):
    return problem_with(entry).draw(count, seeded(0, "test")).functions["a"]


def even(low, high, count):
    return torch.linspace(low, high, count, dtype=torch.float64)


def assert_gaussian(values, covariance, mean=0.0):
    values, largest = values.flatten(1), float(covariance.max())
    assert (values.mean(0) - mean).abs().max() < 0.03 * largest**0.5
    assert (values.T.cov() - covariance).abs().max() < 0.04 * largest
    widest = values[:, covariance.diagonal().argmax()]
    assert float(((widest - widest.mean()) ** 4).mean() / widest.var() ** 2) == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    ("family", "turn", "waves"),
    [("sine", 1, [torch.sin]), ("cosine", 1, [torch.cos]), ("fourier", 2, [torch.cos, torch.sin])],
)
def test_a_modal_family_has_the_covariance_of_its_modes(family, turn, waves):
    s = even(0, 1, 9)
    modes = torch.stack([2 / k * wave(turn * k * math.pi * s) for k in (1, 2, 3) for wave in waves])
    assert_gaussian(drawn({**SINE, "family": family, "mean": 5}).at_sensors(), modes.T @ modes, 5)


def test_over_two_coordinates_k_is_the_length_of_the_pair():
    s, r = math.pi * even(0, 1, 5)[:, None], math.pi * even(0, 1, 4)
    pairs = [(m, n) for m in (1, 2, 3) for n in (1, 2)]
    modes = torch.stack([2 / math.hypot(m, n) * (m * s).sin() * (n * r).sin() for m, n in pairs]).flatten(1)
    assert_gaussian(drawn(SHEET).at_sensors(), modes.T @ modes)


@pytest.mark.parametrize("length", [0.05, 0.7, 30])
def test_a_gaussian_process_has_its_kernel_in_the_coordinates_units(length):
    x = even(1, 3, 41)
    kernel = 9 * torch.exp(-((x[:, None] - x) ** 2) / (2 * length**2))
    functions = drawn({**PROCESS, "length": length, "sensors": 41})
    assert_gaussian(functions.at_sensors(), kernel)
    terms = functions.input.bases[0](x, 0) * functions.input.spread
    assert torch.allclose(terms @ terms.T, kernel, atol=1e-8)


def test_a_gaussian_process_over_two_coordinates_is_isotropic():
    places = torch.cartesian_prod(even(1, 3, 4), even(-2, 2, 4))
    kernel = 9 * torch.exp(-(torch.cdist(places, places) ** 2) / (2 * 1.5**2))
    assert_gaussian(drawn({**PROCESS, "over": ["x", "y"], "sensors": 4, "length": 1.5}).at_sensors(), kernel)


def test_a_range_is_a_uniform_scalar():
    values = drawn({"range": [2, 6]}).at_sensors()
    assert values.shape == (DRAWS,) and 2 <= values.min() <= values.max() <= 6
    assert torch.allclose(values.sort().values, even(2, 6, DRAWS), atol=0.05)


def test_a_formula_draws_each_name_uniformly_and_independently():
    entry = {"over": ["x"], "sensors": 2, "formula": "h + m * (x - 1)", "draw": {"h": [0, 1], "m": [4, 5]}}
    left, right = drawn(entry).at_sensors().T
    numbers = torch.stack([left, (right - left) / 2 - 4])
    assert torch.allclose(numbers.sort().values, even(0, 1, DRAWS), atol=0.015)
    assert abs(numbers.corrcoef()[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("exp(v)", torch.exp),
        ("v - min(v) + 1", lambda v: v - v.amin(1, keepdim=True) + 1),
        ("max(v, 0) / max(v)", lambda v: v.clamp(min=0) / v.amax(1, keepdim=True)),
    ],
)
def test_a_transform_maps_each_drawn_function_after_its_mean(transform, expected):
    plain = drawn({**SINE, "mean": "x"}, 8).at_sensors()
    assert torch.allclose(plain, drawn(SINE, 8).at_sensors() + even(1, 3, 9))
    assert torch.allclose(
        drawn({**SINE, "mean": "x", "transform": transform}, 8).at_sensors(), expected(plain)
    )


@pytest.mark.parametrize(
    ("over", "sensors", "expected"),
    [
        (["x"], 3, {"x": [1, 2, 3]}),
        (["y"], [-2, "1/2", 1], {"y": [-2, 0.5, 1]}),
        (["y"], {"y": [0, 1]}, {"y": [0, 1]}),
        (["x", "y"], 2, {"x": [1, 3], "y": [-2, 2]}),
        (["x", "y"], [2, 3], {"x": [1, 3], "y": [-2, 0, 2]}),
        (["x", "y"], {"y": 3, "x": 2}, {"x": [1, 3], "y": [-2, 0, 2]}),
    ],
)
def test_sensors_are_counts_or_positions(over, sensors, expected):
    functions = drawn({"over": over, "sensors": sensors, "formula": over[-1]}, 2)
    assert functions.input.sensors == expected
    assert functions.at_sensors().shape == (2, *map(len, expected.values()))
    assert functions.at_sensors().reshape(-1, len(expected[over[-1]]))[-1].tolist() == expected[over[-1]]


@pytest.mark.parametrize(
    "entry",
    [SINE, {**SINE, "family": "fourier", "transform": "tanh(v - min(v))"}, PROCESS, BUMP, SHEET],
    ids=["sine", "transformed", "process", "formula", "sheet"],
)
def test_derivatives_are_autograds(entry):
    functions, generator = drawn(entry, 3), seeded(0, "points")
    x, y = (1 + torch.rand(3, 5, dtype=torch.float64, generator=generator).requires_grad_() for _ in "xy")
    points, orders = Points((x, y), grid=False), [0, 0]
    expected = functions.at(points, (0, 0))
    for axis in (0, len(entry["over"]) - 1) * 2:
        orders[axis] += 1
        (expected,) = torch.autograd.grad(expected.sum(), points.coords[axis], create_graph=True)
        assert torch.allclose(functions.at(points, tuple(orders)), expected)


@pytest.mark.parametrize("entry", [SINE, {**SINE, "over": ["y"]}, BUMP, SHEET])
def test_a_grid_and_its_list_of_points_give_the_same_values(entry):
    functions, grid = drawn(entry, 3), Points((even(1, 3, 4), even(-1, 1, 5)), grid=True)
    listed = functions.at(grid.scattered(), (0, 0))
    assert torch.allclose(functions.at(grid, (0, 0)).expand(3, 4, 5).flatten(1), listed)


def test_sensors_alone_give_the_recorded_cases_interpolated():
    problem = problem_with({"over": ["x"], "sensors": 33})
    recorded = {"a": torch.stack([torch.sin(k * even(1, 3, 33)) for k in (1, 2)])}
    assert not problem.drawable
    sample = Source(problem, recorded).draw(2, seeded(0, "test"))
    assert torch.cdist(sample.sensors["a"], recorded["a"]).amin(0).max() < 1e-12
    x = even(1, 3, 50)
    slopes = problem.through(recorded).functions["a"].at(Points((x, x[:1]), grid=True), (1, 0))
    assert torch.allclose(slopes[1, :, 0], 2 * torch.cos(2 * x), atol=1e-4)


def test_draws_follow_from_the_seed_and_its_purpose():
    problem = problem_with(SINE)
    first, again, *others = (
        problem.draw(4, seeded(*key)).sensors["a"] for key in [(0, "a"), (0, "a"), (1, "a"), (0, "b")]
    )
    assert torch.equal(first, again) and not any(torch.allclose(first, other) for other in others)


def test_values_given_at_the_sensors_come_back_exactly():
    values = torch.randn(2, 300, dtype=torch.float64, generator=seeded(0, "test"))
    sample = problem_with({"over": "x", "sensors": 300}).through({"a": values})
    assert torch.equal(sample.sensors["a"], values)


def test_an_empty_list_of_cases_is_refused():
    settings = ["problem=conduction", "+data.test_at={a:[]}"]
    with pytest.raises(UserError, match="at least one"):
        listed_cases(Choices(compose(settings, None)), problem_with({"range": [0, 1]}), "data.test_at")


WAVE = {"over": ["x"], "formula": "p * cos(3 * x) + q * sin(5 * x)", "draw": {"p": [-1, 1], "q": [0, 2]}}


@pytest.mark.parametrize("entry", [SINE, BUMP, WAVE], ids=["series", "bump", "waves"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_member_is_known_between_few_sensors_and_a_stranger_is_a_spline(entry, dtype):
    problem, between = problem_with({**entry, "sensors": 7}), Points((even(1, 3, 50), even(0, 0, 1)), True)
    drawn = problem.draw(40, seeded(0, "test"))
    splines = problem.through({"a": drawn.sensors["a"].to(dtype).double()})
    true, spline, found = (
        own.functions["a"].at(between, (0, 0)) for own in (drawn, splines, recognised(problem, splines))
    )
    assert (spline - true).abs().max() > 1e-3
    assert (found - true).abs().max() < 1e4 * torch.finfo(dtype).eps
    strangers = problem.through({"a": drawn.sensors["a"] + 1e-4 * (torch.arange(7) == 3)})
    assert recognised(problem, strangers).functions["a"] is strangers.functions["a"]
