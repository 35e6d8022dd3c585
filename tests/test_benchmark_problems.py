"""The benchmark's independent solutions solve the equations in their problem files."""

import math

import numpy as np
import pytest
import torch

from benchmarks import hard, measure, problems, shedding
from opnet.config import problem_file
from opnet.fields import Points, contract
from opnet.numerics.chebyshev import Partition
from opnet.problem.expression import evaluate
from opnet.problem.problem import read_problem
from opnet.problem.quadrature import Residual, scattered_rule
from opnet.solvers.reference import call_reference

# Fractions of each axis: both ends, and places in every layer and in every part that `where` marks.
PLACES = np.array([0, 0.11, 0.36, 0.61, 0.93, 1])
WIDTH = 7


def stencils(step):
    """Positions on [0, 1], and for each order the finite differences that give it at the places."""
    behind = np.select([PLACES == 0, PLACES == 1], [0, WIDTH - 1], WIDTH // 2)
    offsets = np.arange(WIDTH) - behind[:, None]
    weights = np.linalg.inv(offsets[..., None] ** np.arange(WIDTH))
    tables = [
        torch.block_diag(*torch.tensor(weights[:, order])) * math.factorial(order) / step**order
        for order in range(5)
    ]
    return torch.tensor(PLACES[:, None] + step * offsets).ravel(), tables


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("file", problems.SOLUTIONS, ids=lambda file: file.stem)
def test_a_solution_satisfies_every_equation_of_its_file(file):
    problem = problems.read(file)
    sample = problem.draw(2, torch.Generator().manual_seed(0))
    # Hundreds of periods need a shorter step.
    unit, tables = stencils(1e-4 if list(problem.domain) == ["t"] else 0.002)
    lows, highs = torch.tensor(list(problem.domain.values()), dtype=torch.float64).T
    lengths = highs - lows
    truth = call_reference(
        problems.SOLUTIONS[file],
        problem,
        sample,
        Points(tuple(lows[:, None] + lengths[:, None] * unit), True),
    )
    places = lows[:, None] + lengths[:, None] * torch.tensor(PLACES)

    def everywhere(field):
        slopes = [tables[order] / length**order for order, length in zip(field.orders, lengths, strict=True)]
        return contract(truth[field.name], slopes, grid=True)

    def outputs(points, fields):
        nearest = [(x[:, None] - axis).abs().argmin(1) for x, axis in zip(points.coords, places, strict=True)]
        index = (slice(None), *torch.meshgrid(*nearest, indexing="ij"))
        return {field: everywhere(field)[index] for field in fields}

    def points_of(equation, pins):
        coords = []
        for axis, (pin, x) in enumerate(zip(pins, places, strict=True)):
            if pin is None and axis in equation.spans:
                low, high = equation.spans[axis]
                coords.append(x[(x > low) & (x < high)])
            else:
                coords.append(x[:1] if pin is None else x.new_tensor([pin]))
        return Points(tuple(coords), grid=True)

    for equation in problem.equations:
        pins = {(None,) * len(places), *(leaf.pins for leaf in equation.leaves if hasattr(leaf, "pins"))}
        site = {held: points_of(equation, held) for held in pins}
        values = equation.values(site, outputs, sample, {})
        # The largest effect that the variation of one of its fields has on the equation.
        size = max(
            torch.as_tensor(evaluate(slope, values)).abs().max()
            * everywhere(reading.field).nan_to_num().std()
            for reading, slope in equation.slopes.items()
        )
        assert evaluate(equation.residual, values).abs().max() < 1e-3 * size, equation.name


def test_the_centered_error_is_not_flattered_by_an_offset():
    swing = np.array([[1.0, -1.0], [2.0, -2.0]])
    assert measure.case_errors(293 + 1.1 * swing, 293 + swing, 293) == pytest.approx([0.1, 0.1])


def test_every_example_says_what_it_is_and_has_a_solution():
    assert {*problems.SOLUTIONS, shedding.PROBLEM} == set(problems.EXAMPLES.glob("*.yaml"))
    assert all(file.read_text().startswith("# ") for file in problems.SOLUTIONS)


@pytest.mark.parametrize(
    ("worst", "reported", "speedup", "missed"),
    [
        (False, 5e-5, 100, []),
        (True, 5e-5, 100, ["error"]),
        (False, 1e-5, 99, ["report", "time"]),
        (False, 2e-4, 100, ["report"]),
        (False, None, 100, ["report"]),
    ],
)
def test_a_hard_problem_is_held_to_its_error_its_report_and_its_time(worst, reported, speedup, missed):
    errors = np.array([[1e-5, 1.5e-4], [1e-5, 3e-5]])
    assert hard.misses(hard.Target(1e-4, 100, worst), errors, reported, speedup) == missed


def by_differences(function, coords, orders, step):
    """A derivative of a function of arrays, by central differences."""
    if not any(orders):
        return function(coords)
    axis = int(np.flatnonzero(orders)[0])
    lower, shift = np.array(orders) - np.eye(len(orders), dtype=int)[axis], step * np.eye(len(orders))[axis]
    ahead, behind = (
        by_differences(function, coords + sign * shift[:, None], lower, step) for sign in (1, -1)
    )
    return (ahead - behind) / (2 * step)


ON_SHAPES = problems.SETS["shapes"].solutions


@pytest.mark.parametrize("file", ON_SHAPES, ids=lambda file: file.stem)
def test_a_solution_on_a_shape_satisfies_every_equation_of_its_file(file, monkeypatch):
    monkeypatch.setattr("opnet.problem.shape.POOL", 64)
    written = problem_file.read_problem(file)
    if file.stem == "buried_sphere":
        written["define"]["k"] = "1"  # no residual at points sees the jump
    if file.stem == "wall_corner":
        # Points are drawn only in shapes that are made of parts.
        parts = {
            "indoors": "rectangle(0.3, 0.3, 1, 1)",
            "outdoors": "rectangle(-1, -1, 0, 1) + rectangle(-1, -1, 1, 0)",
        }
        written |= {"domain": {"x": [0, 0.9], "y": [0, 0.7]}, "parts": parts, "shape": "domain - indoors"}
    problem, generator = read_problem(written), torch.Generator().manual_seed(0)
    sample, like = problem.draw(1, generator), torch.zeros((), dtype=torch.float64)
    numbers = {name: float(own) for name, own in sample.sensors.items()} | problem.constants
    box = [Partition(ends, [1]) for ends in problem.domain.values()]

    def outputs(points, fields):
        coords, found = np.concatenate(torch.broadcast_tensors(*points.coords)), {}
        for field in fields:

            def output(at, name=field.name):
                return ON_SHAPES[file](**dict(zip(problem.domain, at, strict=True)), **numbers)[name]

            found[field] = torch.from_numpy(by_differences(output, coords, field.orders, 1e-4))[None]
        return found

    everywhere = scattered_rule(problem.equations[0], box, (1, 8), generator, like, sample.sensors).free
    for equation in problem.equations:
        rule = scattered_rule(equation, box, (1, 8), generator, like, sample.sensors)
        values = Residual(equation, rule, outputs, sample).values
        usual = outputs(everywhere, [reading.field for reading in equation.slopes])
        size = max(
            torch.as_tensor(evaluate(slope, values)).abs().max() * usual[reading.field].abs().max()
            for reading, slope in equation.slopes.items()
        )
        assert evaluate(equation.residual, values).abs().max() < 1e-4 * size, equation.name
