"""Regions of a box, and the quadrature rules and residuals of the equations on them."""

import math
import re

import pytest
import torch

from opnet.errors import UserError
from opnet.geometry.box import Box
from opnet.geometry.domain import Place
from opnet.geometry.resolution import Grid, Scatter, gauss_axes, stratified_axes
from opnet.numerics.chebyshev import Partition
from opnet.problem.problem import DOUBLE, read_problem
from opnet.problem.quadrature import Residual, gauss_rules, scattered_rule
from opnet.problem.source import seeded
from opnet.problem.structure import kinks
from opnet.problem.symmetry import find_alignment

BOX = Box({"x": [1.0, 3.0], "y": [0.0, 0.5]})
PARTITIONS = [Partition(ends, [6]) for ends in BOX.bounds.values()]
EPOCH = 1.7e9


def gauss():
    return Grid(gauss_axes(PARTITIONS, DOUBLE, 1), DOUBLE)


def mean(nodes, function):
    points = nodes.points
    weight = math.prod(points.along(axis, weights) for axis, weights in enumerate(nodes.weights))
    return float((weight * function(points.along(0), points.along(1))).sum())


def problem_with(*equations, **more):
    return read_problem({"domain": BOX.bounds, "outputs": ["u"], "equations": list(equations)} | more)


@pytest.mark.parametrize(
    ("resolution", "tolerance"),
    [
        (gauss, 1e-14),
        (lambda: Grid(stratified_axes(PARTITIONS, 200, seeded(0, "test"), DOUBLE), DOUBLE), 1e-3),
        (lambda: Scatter(PARTITIONS, (1, 40_000), seeded(0, "test"), DOUBLE), 1e-2),
    ],
)
@pytest.mark.parametrize(("extent", "expected"), [(None, 13 / 12), ([3.0, (0.1, 0.3)], 1.8)])
def test_every_resolution_gives_a_regions_mean_from_points_in_it(resolution, tolerance, extent, expected):
    region = BOX.region(extent and Place(extent))
    nodes = region.quadrature(resolution())
    assert mean(nodes, lambda x, y: x**2 * y) == pytest.approx(expected, rel=tolerance)
    for x, span in zip(nodes.points.coords, region.extent, strict=True):
        low, high = span if isinstance(span, tuple) else (span, span)
        assert low <= x.min() and x.max() <= high


def test_normals_satisfy_the_divergence_theorem():
    def flux(extent):
        nodes = BOX.region(Place(extent)).quadrature(gauss())
        nx, ny = nodes.normals
        return mean(nodes, lambda x, y: x**3 * y * nx + x * (1 + y) ** 2 * ny)

    out = sum(0.5 * flux([x, (0, 0.5)]) for x in (1.0, 3.0)) + sum(2 * flux([(1, 3), y]) for y in (0.0, 0.5))
    inside = mean(BOX.region().quadrature(gauss()), lambda x, y: 3 * x**2 * y + 2 * x * (1 + y))
    assert out == pytest.approx(inside, rel=1e-14)


@pytest.mark.parametrize(
    ("equation", "normals"),
    [
        ("u(1, y) = 0", (-1, 0)),
        ("u_y(x, 0.5) = x", (0, 1)),
        ("u(3, y) = u(1, y)", (1, 0)),
        ("u_xx = y", None),
        ("u(2, y) = 0", None),
        ("u(1, 0) = 0", None),
    ],
)
def test_an_equations_region_has_a_normal_on_a_face_only(equation, normals):
    assert problem_with(equation).equations[0].region.quadrature(gauss()).normals == normals


def test_random_points_keep_their_weights_in_tiny_units_and_single_precision():
    bounds = {name: [0, 3e-9] for name in "xyz"}
    problem = problem_with("u = 0", domain=bounds)
    partitions = [Partition([0, 1e-9, 3e-9], [4, 4])] * 3
    rule = scattered_rule(problem.equations[0], partitions, (1, 50), seeded(0, "test"), torch.zeros(()))
    assert float(rule.weight.sum()) == pytest.approx(1)


def test_a_residual_has_the_mean_square_and_slopes_of_its_equation():
    problem = problem_with({"eq": "u * u_x = x", "where": {"x": [1, 2]}}, guess={"u": "2 * x"})
    sample, (rule,) = problem.draw(1, seeded(0, "test")), gauss_rules(problem.equations, PARTITIONS, DOUBLE)
    residual = Residual(problem.equations[0], rule, problem.guessed(sample), sample)
    assert float(residual.weighted().square().sum()) == pytest.approx(9 * 7 / 3, rel=1e-14)
    torch.testing.assert_close(residual.weighted(tamed=True), (3 * rule.free.along(0)).asinh() * rule.root)
    assert [float(rule.mean(slope)) for slope in residual.slopes().values()] == pytest.approx([2, 3])


def test_a_position_far_from_zero_may_miss_an_end_by_rounding_but_by_no_more():
    domain = {"t": [EPOCH, "1.7e9 + 0.6"]}
    problem = problem_with("u(1.7e9 + 0.2 + 0.2 + 0.2) = 0", domain=domain)
    assert EPOCH + 0.2 + 0.2 + 0.2 != EPOCH + 0.6
    assert problem.equations[0].readings[0].pins == (EPOCH + 0.6,)
    with pytest.raises(UserError, match=r"1700000000.61 is outside the domain, \[1700000000, 1700000000.6\]"):
        problem_with("u(1.7e9 + 0.61) = 0", domain=domain)


@pytest.mark.parametrize(("start", "unit"), [(0, 1), (EPOCH, 1e4), (0, 1e-12)])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sign(s - 0.3)", [0.3]),
        ("sign(s**2 - 0.5) + step(s) + step(-s) + abs(s - 1)", [0.5**0.5]),
        ("step(1e-5 - abs(s - 0.3))", [0.29999, 0.3, 0.30001]),
        ("step(s**2 - 0.6 * s + 0.09 - 1e-10)", [0.29999, 0.30001]),
        ("step(exp(-((s - 0.3) / 1e-6)**2) - exp(-1))", [0.299999, 0.300001]),
        ("max(sin(9 * s), cos(9e-5))", [n * math.pi / 18 + gap for n in (1, 5) for gap in (-1e-5, 1e-5)]),
        ("step((s - 0.3) * (s - 0.30001) * (s - 0.30002))", [0.3, 0.30001, 0.30002]),
        ("step(-(s - 0.3)**2 - 1e-12)", []),
    ],
)
def test_close_kinks_are_all_found_at_any_offset_and_in_any_unit(text, expected, start, unit):
    text = re.sub(r"\bs\b", f"((t - {start}) / {unit})", text)
    (equation,) = problem_with(f"u = {text}", domain={"t": [start, start + unit]}).equations
    found = sorted(kinks([equation.residual], "t", start, start + unit))
    assert [(t - start) / unit for t in found] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize(("family", "symmetric"), [("fourier", True), ("sine", False)])
def test_whether_inputs_can_be_shifted_does_not_depend_on_their_offset(family, symmetric, offset):
    inputs = {"a": {"over": "x", "family": family, "modes": 3, "mean": offset}}
    problem = problem_with("u_y = u_xx", "u(1, y) = u(3, y)", "u(x, 0) = a", inputs=inputs)
    assert (find_alignment(problem, problem.draw(4, seeded(0, "test"))) is not None) == symmetric
