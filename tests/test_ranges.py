"""Ranges, their corners, and the guess from which a nonlinear solve starts."""

import math

import pytest
import torch

from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.problem.expression import Symbol
from opnet.problem.inputs import Sample
from opnet.problem.problem import read_problem
from opnet.problem.ranges import Range
from opnet.problem.source import seeded

SERIES = {"over": "x", "family": "sine", "modes": 3}


def problem_with(inputs, **more):
    equations = ["u_x = v", "v_x = 1", "u(0) = 0", "v(0) = 0"]
    file = {"domain": {"x": [0, 1]}, "inputs": inputs, "outputs": ["u", "v"], "equations": equations}
    return read_problem(file | more)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("entry", "log"),
    [
        ({"range": [1, 30]}, False),
        ({"range": [1, 32]}, True),
        ({"range": [1e-9, 32e-9]}, True),
        ({"range": [0, 1000]}, False),
        ({"range": [1, 1000], "log": False}, False),
        ({"range": [1, 2], "log": True}, True),
    ],
)
def test_a_wide_positive_range_is_logarithmic_unless_told_otherwise(entry, log):
    formula = {"over": "x", "formula": "a * x", "draw": {"a": entry}}
    ranges = problem_with({"k": entry, "f": formula}).ranges
    assert ranges == dict.fromkeys([("k", "k"), ("f", "a")], Range(*entry["range"], log))


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"range": [0, 1], "log": True}, "must be positive"), ({"range": [1, 2], "log": 10}, "true or false")],
)
def test_a_bad_logarithmic_range_is_refused(entry, message):
    with pytest.raises(UserError, match=message):
        problem_with({"k": entry})


def test_each_decade_of_a_logarithmic_range_gets_its_share_of_draws():
    drawn = problem_with({"k": {"range": [1, 1000]}}).draw(30_000, seeded(0, "test")).sensors["k"]
    assert drawn.log10().floor().long().bincount().tolist() == pytest.approx([10_000] * 3, rel=0.03)


@pytest.mark.parametrize(("span", "middle"), [(Range(0.3, 30, True), 3), (Range(-0.1, 0.7), 0.3)])
def test_a_range_maps_to_the_unit_interval_and_back_with_exact_ends(span, middle):
    assert span.at(doubles(0, 1)).tolist() == [span.low, span.high]
    assert span.at(doubles(0.5)).item() == pytest.approx(middle, rel=1e-14)
    unit = doubles(-0.02, 0, 0.3, 1, 1.02)
    torch.testing.assert_close(span.unit(span.at(unit)), unit, atol=1e-14, rtol=0)
    assert span.unit(doubles(-5)).item() < 0


def test_corners_have_every_corner_and_end_of_scalars_and_drawn_numbers():
    formula = {"over": "x", "formula": "a * x", "draw": {"a": [2, 4]}}
    sample = problem_with({"k": {"range": [1, 100]}, "f": formula, "g": SERIES}).corners(seeded(0, "test"))
    found = torch.stack([sample.sensors["k"], sample.sensors["f"][:, -1]], dim=1)
    expected = doubles([1, 2], [1, 4], [100, 2], [100, 4], [1, 3], [100, 3], [10, 2], [10, 4])
    torch.testing.assert_close(found, expected)
    assert len(sample.sensors["g"].unique(dim=0)) == 8


def test_of_many_corners_a_balanced_few_are_taken():
    problem = problem_with({f"k{n}": {"range": [0, 1]} for n in range(16)})
    found = torch.stack(list(problem.corners(seeded(0, "test"), most=32).sensors.values()), dim=1)
    assert len(found.unique(dim=0)) == len(found) == 32
    assert found.sum(0).tolist() == [16] * 16
    assert {0, 16} <= set(found.sum(1).tolist())
    assert all(len(found[:, pair].unique(dim=0)) == 4 for pair in torch.combinations(torch.arange(16)))


def test_without_ranges_there_is_one_corner():
    assert problem_with({"g": SERIES}).corners(seeded(0, "test")).sensors["g"].shape == (1, 128)


def test_joined_samples_keep_their_cases_in_order():
    problem = problem_with({"k": {"range": [1, 2]}, "g": SERIES | {"transform": "v - min(v)"}})
    parts = [problem.draw(3, seeded(0, "test")), problem.at(doubles([0.25]), seeded(1, "test"))]
    joined = Sample.join(parts)
    assert len(joined) == 4
    assert joined.functions["k"].numbers[Symbol("k")][-1] == 1.25
    torch.testing.assert_close(joined.sensors["g"], torch.cat([part.sensors["g"] for part in parts]))


@pytest.mark.parametrize("grid", [True, False])
def test_a_guess_gives_fields_with_derivatives_and_zero_where_there_is_none(grid):
    inputs = {"k": {"range": [1, 2]}, "f": {"over": "x", "formula": "x**2"}}
    problem = problem_with(inputs, constants={"c": 3}, guess={"u": "k * sin(pi * x) + c * f + f(0.5)"})
    sample, x = problem.draw(2, seeded(0, "test")), doubles(0.1, 0.4, 0.8)
    wanted = [Field("u", (0,)), Field("u", (2,)), Field("v", (0,))]
    u, u_xx, v = problem.guessed(sample)(Points((x if grid else x[None],), grid), wanted).values()
    wave = sample.sensors["k"][:, None] * torch.sin(math.pi * x)
    torch.testing.assert_close(u, wave + 3 * x**2 + 0.25)
    torch.testing.assert_close(u_xx, 6 - math.pi**2 * wave)
    assert v.tolist() == [[0, 0, 0]] * 2


@pytest.mark.parametrize(
    ("guess", "message"),
    [({"w": 1}, "Unknown key 'w'"), ({"u": "v"}, "'v' is an output"), (1, "name: value")],
)
def test_a_bad_guess_is_refused(guess, message):
    with pytest.raises(UserError, match=f"In 'guess'.*{message}"):
        problem_with({}, guess=guess)
