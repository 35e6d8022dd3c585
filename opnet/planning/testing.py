"""The unseen cases on which a generated run's error is measured. They depend on no model and no loss."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

import torch

from opnet.config.choices import Choices
from opnet.data.cases import Cases, Observations
from opnet.fields import Points, midpoints, shrunk
from opnet.planning.facts import Facts
from opnet.planning.recording import listed_cases
from opnet.planning.supply import Supply, noisy
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import seeded

TEST_SETTINGS = {"data.test_cases", "data.test_at"}
TEST_CASES, FEWEST_TEST_CASES, VALIDATION_CASES = 100, 16, 16
#: What the test cases may cost, in floating-point operations. Sparse ones, on a mesh, are slower.
TEST_BUDGET, MESH_TEST_BUDGET = 5e10, 1.5e10
#: The fewest points: on an axis in space, for each number of coordinates, and in each span of time.
POINTS, TIMES_A_SPAN = {1: 101, 2: 101, 3: 24, 4: 10}, 50
#: Where the solver needed more, so do the tests, within these limits on an axis and on all their values.
MOST_ON_AN_AXIS, MOST_VALUES = 2000, 2**20
#: Points this near to each end, as shares of the axis, show a layer that a reference gives no hint of.
NEAR_ENDS = (0.0, 1e-3, 1e-2)
#: Ordinary cases that are tested beside the ranges' corners, since a function input has no corners.
ORDINARY_EDGE_CASES = 4
#: Quantities are tested at so many times within the record.
QUANTITY_TIMES = 5
#: Finding a point in a mesh is slow, so a grid on one has at most so many, or so many over all its shapes.
MOST_ON_A_MESH, MOST_ON_MOVING_MESHES = 2**15, 2**16
#: In time, it is read at so many times, with no more values than this in all.
TIMES_ON_A_MESH, MOST_IN_TIME = 32, 2**22


def validation_cases(facts: Facts, supply: Supply | None) -> Observations | None:
    """Generated ones are like the record, where that is prescribed, or else between a model's own points."""
    if facts.stored:
        return facts.stored.validation
    if not (supply and facts.recording) or facts.loss == "physics":
        return None
    sample, recording = supply.draw("validation", VALIDATION_CASES), facts.recording
    points = recording.points if recording.fixed else _even_points(supply, None, len(sample))
    return noisy(supply.observe(sample, points)[1], recording.noise, seeded(supply.seed, "validation noise"))


def with_tests(cases: Cases, choices: Choices, supply: Supply) -> Cases:
    problem, solver = supply.problem, supply.solver
    choices.read |= TEST_SETTINGS
    sample = listed_cases(choices, problem, "data.test_at")
    if sample is None:
        budget = MESH_TEST_BUDGET if solver.takes_shapes else TEST_BUDGET
        affordable = min(TEST_CASES, max(FEWEST_TEST_CASES, int(budget / solver.cost)))
        sample = supply.draw("test", choices.peek("data.test_cases") or affordable)
    if "t" in problem.domain:
        start, end = problem.domain["t"]
        times = torch.linspace(start, cases.record_end or end, QUANTITY_TIMES + 1, dtype=torch.float64)
        supply.quantity_times = times[1:].tolist()
    solved, test = supply.observe(sample, _even_points(supply, cases.record_end, len(sample)), tests=True)
    if 2 * len(solved) < len(sample) or not test:
        return cases
    corners = problem.corners(seeded(supply.seed, "corners"), most=max(2, min(32, len(sample))))
    if problem.inputs:
        corners = Sample.join([corners, supply.draw("edges", ORDINARY_EDGE_CASES)])
    edges = supply.observe(corners, _edge_points(supply, len(corners)))[1]
    return replace(
        cases, test=test, edges=edges, quantities=supply.quantities, quantity_times=supply.quantity_times
    )


def _even_points(supply: Supply, end: float | None, cases: int) -> Points:
    """Midpoints, so that they fall between a record's points; in time, as many after `end` as before."""
    domain, axes = supply.problem.domain, []
    if supply.solver.takes_shapes:
        return _mesh_points(supply.problem, cases)
    wanted = shrunk(
        [min(2 * len(nodes), MOST_ON_AN_AXIS) for nodes in supply.nodes], MOST_VALUES // cases + 1
    )
    for (name, (low, high)), count in zip(domain.items(), wanted, strict=True):
        spans = list(pairwise([low, end, high] if name == "t" and end is not None else [low, high]))
        fewest = TIMES_A_SPAN if name == "t" else POINTS[len(domain)]
        axes.append(torch.cat([midpoints(span, max(fewest, count // len(spans))) for span in spans]))
    return Points(tuple(axes), grid=True)


def _most_on_a_mesh(problem: Problem, cases: int) -> int:
    moves = problem.shape and problem.shape.inputs
    return min(MOST_ON_A_MESH, MOST_ON_MOVING_MESHES // cases if moves else MOST_VALUES // cases + 1)


def _mesh_points(problem: Problem, cases: int) -> Points:
    """An even grid over the box, so that errors are weighted by area however the mesh is graded."""
    spans = {name: math.sqrt(high - low) for name, (low, high) in problem.domain.items() if name != "t"}
    most = _most_on_a_mesh(problem, cases)
    if "t" in problem.domain:
        most = min(most, MOST_IN_TIME // (cases * TIMES_ON_A_MESH * len(problem.outputs)))
    density = (most / math.prod(spans.values())) ** (1 / len(spans))
    # So no midpoint falls on the edge of a half, a third or a quarter of the box.
    counts = {name: 4 * max(1, int(span * density / 4)) for name, span in spans.items()}
    axes = (midpoints(ends, counts.get(name, TIMES_ON_A_MESH)) for name, ends in problem.domain.items())
    return Points(tuple(axes), grid=True)


def _edge_points(supply: Supply, cases: int) -> Points:
    """The boundaries, and points that crowd wherever the solver's do."""
    problem, nodes = supply.problem, supply.nodes
    most = _most_on_a_mesh(problem, cases) if supply.solver.takes_shapes else MOST_VALUES // cases
    counts = shrunk([min(len(own), MOST_ON_AN_AXIS) for own in nodes], most // 4 + 1)
    near, axes = torch.tensor(NEAR_ENDS, dtype=torch.float64), []
    for (low, high), own, count in zip(problem.domain.values(), nodes, counts, strict=True):
        crowded = own[torch.linspace(0, len(own) - 1, count).long()]
        even = midpoints([low, high], POINTS[len(nodes)] // 3)
        axes.append(
            torch.cat([low + near * (high - low), high - near * (high - low), even, crowded]).unique()
        )
    return Points(tuple(axes), grid=True)
