"""The side-by-side benchmark gives its rivals opnet's own problems, and times them fairly."""

import math

import pytest
import torch

from benchmarks.peers import contests, seconds_to, with_opnet, with_textbook
from opnet.config.compose import compose
from opnet.problem.expression import evaluate
from opnet.problem.problem import read_problem


@pytest.mark.parametrize("name", ["string", "diffusion_reaction", "burgers"])
def test_a_rivals_residual_is_a_multiple_of_the_problems(name):
    contest, generator = contests.CONTESTS[name], torch.Generator().manual_seed(0)
    problem = read_problem(compose(contest.overrides.split())["problem"])
    equation = problem.equations[0]
    values = {leaf: torch.randn(9, generator=generator, dtype=torch.float64) for leaf in equation.leaves}
    u = {reading.field.orders: values[reading] for reading in equation.readings}
    source = next((own for leaf, own in values.items() if leaf not in equation.readings), None)
    ratio = contest.residual(lambda *orders: u[orders], source) / evaluate(equation.residual, values)
    torch.testing.assert_close(ratio, ratio[:1].expand(9))
    assert problem.domain["t"] == [0, contest.end]


@pytest.mark.parametrize("rival", [with_opnet, with_textbook])
def test_a_rival_gets_better_on_the_shared_test_cases(rival):
    contest = contests.CONTESTS["string_data"]
    material = with_opnet.material_of(contest)
    race = contests.Race(material.test, steps=20, most_seconds=math.inf)
    rival.train(contest, material, race)
    assert race.curve[-1][2] < 0.9 * race.curve[0][2]


def test_an_error_counts_as_reached_only_once_the_curve_stays_below_it():
    curve = [(1, 1.0, 0.9), (2, 2.0, 0.1), (3, 3.0, 0.6), (4, 4.0, 0.2), (5, 5.0, 0.05)]
    assert [seconds_to(curve, error) for error in (1, 0.5, 0.1, 0.01)] == [1.0, 4.0, 5.0, math.inf]
