"""From the POD of solved cases to an operator that solves the equations in it (Quarteroni et al., 2016)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from opnet.fields import Points
from opnet.fit.projected.branch import EquationAtPoints, InputAtPoints, ProjectedBranch, TestedEquation
from opnet.fit.regression.encoding import encode, over_decades
from opnet.fit.regression.ridge import Targets, fit_linear
from opnet.fit.regression.snapshots import Basis
from opnet.fit.regression.solved import Snapshots
from opnet.model.branches import Identity
from opnet.model.operator import Operator
from opnet.model.pod import PodTrunk
from opnet.model.waves import Spline
from opnet.numerics.chebyshev import Partition
from opnet.numerics.pca import leading_modes
from opnet.numerics.subsample import subsample
from opnet.problem.equations import Equation
from opnet.problem.expression import Leaf, Reading, name_of, to_plain
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.quadrature import Quadrature, grid_rules

#: An equation's points for each mode, and at least. More did not help in two coordinates.
POINTS_A_MODE, FEWEST_POINTS = 4, 640
#: A mode, and a test function or a residual, is rounding if it is this much weaker than the strongest.
WEAKEST_MODE, ROUNDING = 1e-13, 1e-9
#: Oversampled tests are so many times the modes. This share of their mean variance is added to each.
OVERSAMPLING, SHRINKAGE = 1.5, 0.1
#: An equation of a system has at most so many tests for each mode.
MOST_TESTS_A_MODE = 2
#: The solved cases that weigh the equations, and those whose Jacobians give a condition its tests.
WEIGHING_CASES, JACOBIAN_CASES = 256, 8
#: A Jacobian is a sum of at most so many fixed matrices, if they leave out no more than this share of any
#: case's terms. An inexact one only slows the steps. Patterns that are too weak to matter are dropped.
MOST_PATTERNS, MOST_LEFT_OUT, WEAKEST_PATTERN = 48, 1e-2, 1e-6
#: Every case takes the steps that this share of them need.
SERVED = 0.9
#: A schedule has up to so many new Jacobians, from the guess on or once cheap steps have improved on that,
#: and then up to so many steps with the last one.
MOST_JACOBIANS, FIRST_JACOBIAN, MOST_STALE_STEPS = 5, (0, 2), 5
#: An answer whose last step is so many times the tolerance is no answer.
UNCONVERGED = 100


class _Cases(NamedTuple):
    inputs: Mapping[str, Tensor]
    coefficients: Tensor
    sizes: Tensor


class _Tests(NamedTuple):
    """An equation's tests, (tests, points), and the solved cases' slopes, (cases, readings, points)."""

    equation: EquationAtPoints
    tests: Tensor
    slopes: Tensor
    mean_jacobian: Tensor


def project(
    problem: Problem,
    snapshots: Snapshots,
    inputs: Mapping[str, Tensor],
    size: int,
    tolerance: float,
    oversampled: bool = False,
) -> Operator:
    """On at most `size` modes of the `snapshots`, which are the cases that have these `inputs`.

    Its steps stop at `tolerance`. If `oversampled`, more modes test the equations, which steadies waves.
    """
    whole, partitions = snapshots.basis(snapshots.tolerance), snapshots.resolution.partitions
    basis = _joint(whole, size)
    wider = _joint(whole, int(OVERSAMPLING * size)) if oversampled else None
    coefficients, sizes = basis.coefficients[0], basis.sizes[0]
    some = subsample(len(sizes), WEIGHING_CASES)
    cases = _Cases({name: values[some] for name, values in inputs.items()}, coefficients[some], sizes[some])
    rules = _rules(problem.equations, partitions, max(FEWEST_POINTS, POINTS_A_MODE * coefficients.shape[1]))
    found = [_tests(problem, *own, basis, wider, cases) for own in zip(problem.equations, rules, strict=True)]
    # The weights differ by many decades. In this turned basis they only scale the normal matrix's diagonal.
    jacobian = torch.cat([own.mean_jacobian for own in found])
    turn = torch.linalg.svd(jacobian).Vh.T
    trunks = {name: PodTrunk(trunk.nodes, trunk.modes @ turn) for name, trunk in basis.trunks.items()}
    encoding = encode(inputs, problem.signature, over_decades(inputs, problem.signature))
    guess = fit_linear(encoding, Targets([coefficients @ turn], [sizes], torch.finfo(sizes.dtype).eps))
    tested, typical = [_tested(own, turn) for own in found], torch.linalg.pinv(jacobian @ turn)
    schedule = [True, False]  # for linear equations: a solve, and a step of iterative refinement
    branch = ProjectedBranch(tested, encoding.encoder(), guess, typical, schedule, tolerance, MOST_JACOBIANS)
    return Operator(Identity(), branch, trunks, basis.offsets, basis.scales).double()


def scheduled(operator: Operator, inputs: Mapping[str, Tensor], tolerance: float) -> Operator:
    """With the fewest Jacobians, and then the fewest steps, that bring most of these cases to `tolerance`."""
    plain = branch_of(operator)
    start, converged = plain.start(inputs), plain(inputs)
    for count, first in itertools.product(range(MOST_JACOBIANS + 1), FIRST_JACOBIAN):
        schedule = [False] * first + [True] * count + [False] * MOST_STALE_STEPS
        ends, moves = plain.steps(inputs, start, schedule)
        # With an old Jacobian the steps end elsewhere, if there are more tests than modes.
        near = (ends - converged).norm(dim=1) <= tolerance * converged.norm(dim=1)
        served = ((moves <= tolerance) & near[:, None]).double().mean(0) >= SERVED
        if served.any():
            schedule = schedule[: int(served.nonzero()[0]) + 1]
            break
    else:
        schedule = [True] * MOST_JACOBIANS
    branch = plain.replaced(schedule=schedule, tolerance=tolerance)
    branch = branch.replaced(exported=branch.solve(inputs)[2], limit=UNCONVERGED * tolerance)
    return operator.replaced(branch=branch).double()


def branch_of(operator: Operator) -> ProjectedBranch:
    assert isinstance(operator.branch, ProjectedBranch)
    return operator.branch


def hardest(operator: Operator, inputs: Mapping[str, Tensor], count: int) -> Tensor:
    """The cases whose answers leave the largest residuals, for a greedy basis (Veroy et al., 2003)."""
    coefficients, shares = operator.branch(inputs), []
    for tested in branch_of(operator).equations:
        residual = tested.equation(tested.equation.read(tested.equation.known(inputs), coefficients))
        relative = (residual.norm(dim=1) / coefficients.norm(dim=1)).nan_to_num(math.inf)
        shares.append(relative / relative.median().clamp(min=1e-300))
    return torch.stack(shares).sum(0).nan_to_num(0, math.inf).topk(count).indices


def _joint(basis: Basis, size: int) -> Basis:
    """The first modes of all outputs together, so that their trunks share one set of coefficients.

    Each output counts in units of its median case, and each case in units of its own size.
    """
    units = [sizes.median() for sizes in basis.sizes]
    rows = torch.cat([own / unit for own, unit in zip(basis.coefficients, units, strict=True)], dim=1)
    sizes = torch.stack([own / unit for own, unit in zip(basis.sizes, units, strict=True)]).norm(dim=0)
    vectors = leading_modes(rows / sizes[:, None], 0.0, 1.0, WEAKEST_MODE).vectors[:, :size]
    parts = vectors.split([trunk.size for trunk in basis.trunks.values()])
    trunks = {
        name: PodTrunk(trunk.nodes, trunk.modes @ part * unit)
        for (name, trunk), part, unit in zip(basis.trunks.items(), parts, units, strict=True)
    }
    return replace(basis, trunks=trunks, coefficients=[rows @ vectors], sizes=[sizes])


def _rules(equations: Sequence[Equation], partitions: Sequence[Partition], most: int) -> list[Quadrature]:
    """Gauss points. Fewer than the modes have terms will do, since a solution has no residual anywhere."""
    density = min(1.0, (most / math.prod(sum(own.terms) for own in partitions)) ** (1 / len(partitions)))
    return grid_rules(equations, lambda axis, span: partitions[axis].nodes(span, density)[:2], DOUBLE)


def _tests(
    problem: Problem, equation: Equation, rule: Quadrature, basis: Basis, wider: Basis | None, cases: _Cases
) -> _Tests:
    """Inside the domain the outputs' own modes, as in Galerkin's method. Conditions are met by least squares.

    Each equation is divided by the residual that the solved cases leave in this basis. That needs no units,
    and is the weighting of least variance (Aitken, 1935).
    """
    at_points = _at_points(problem, equation, rule, basis)
    values = at_points.read(at_points.known(cases.inputs), cases.coefficients)
    slopes, root = at_points.slopes(values), rule.root.expand(1, *rule.free.shape).flatten()
    if equation.kind == "residual":
        orders, trunks = (0,) * len(problem.domain), (wider or basis).trunks.values()
        functions = torch.cat([_modes(trunk, rule.free, orders, rule).T for trunk in trunks])
    else:
        functions = torch.einsum("ckm,kmp->cpm", slopes[:JACOBIAN_CASES], at_points.tables).flatten(0, 1)
    most = MOST_TESTS_A_MODE * cases.coefficients.shape[1]
    tests = leading_modes(normalize(functions * root), 0.0, 1.0, ROUNDING).vectors[:, :most].T * root
    left = at_points(values) / cases.sizes[:, None]
    if wider and equation.kind == "residual":
        variances, axes = torch.linalg.eigh((left @ tests.T).T @ (left @ tests.T))
        tests = (axes / (variances + SHRINKAGE * variances.mean()).clamp(min=1e-100).sqrt()).T @ tests
    jacobian = at_points.jacobian(tests, slopes.mean(0, keepdim=True))[0]
    unit = float((left @ tests.T).square().mean().sqrt() + ROUNDING * jacobian.square().mean().sqrt()) or 1.0
    return _Tests(at_points, tests / unit, slopes, jacobian / unit)


def _tested(found: _Tests, turn: Tensor) -> TestedEquation:
    """In the turned basis, and with an affine decomposition if the slopes have a short one."""
    tables, slopes = found.equation.tables @ turn, found.slopes
    equation = found.equation.replaced(tables=tables)
    weights = tables.norm(dim=(1, 2)).clamp(min=1e-30).repeat_interleave(slopes.shape[2])
    rows = normalize(slopes.flatten(1) * weights, eps=1e-300)
    # Half of the cases find the patterns, and all of them check.
    patterns, shares = leading_modes(rows[::2], 0.0, 1.0, 0.0, MOST_PATTERNS)
    patterns = patterns[:, shares.norm(dim=0) >= WEAKEST_PATTERN * shares[:, 0].norm()]
    if (rows - rows @ patterns @ patterns.T).norm(dim=1).max() > MOST_LEFT_OUT:
        return TestedEquation(equation, found.tests)
    matrices = equation.jacobian(found.tests, (patterns.T / weights).unflatten(1, slopes.shape[1:]))
    return TestedEquation(equation, found.tests, patterns * weights[:, None], matrices.contiguous())


def _at_points(problem: Problem, equation: Equation, rule: Quadrature, basis: Basis) -> EquationAtPoints:
    tables, offsets = [], []
    for (name, orders), pins in equation.readings:
        tables.append(basis.scales[name] * _modes(basis.trunks[name], rule.points[pins], orders, rule))
        offsets.append(0.0 if any(orders) else basis.offsets[name])
    sources = [_source(problem, leaf, rule) for leaf in equation.leaves]
    return EquationAtPoints(
        to_plain(equation.residual), sources, torch.stack(tables), DOUBLE.new_tensor(offsets)
    )


def _modes(trunk: PodTrunk, points: Points, orders: tuple[int, ...], rule: Quadrature) -> Tensor:
    """(points of the rule, size). Along an axis that `points` pins, they repeat."""
    table = trunk.nodes.interpolate(trunk.modes, points, orders)
    return table.reshape(*points.shape, -1).expand(*rule.free.shape, -1).reshape(rule.free.count, -1)


def _source(problem: Problem, leaf: Leaf, rule: Quadrature) -> InputAtPoints | Tensor | None:
    name, free = name_of(leaf), rule.free
    if name in problem.outputs:
        return None
    if name in problem.domain:
        return free.scattered().coords[list(problem.domain).index(name)][0].clone()
    if not isinstance(leaf, Reading):
        return InputAtPoints(name, [])
    sensors, tables = problem.inputs[name].sensors, []
    by_axis = zip(problem.domain, rule.points[leaf.pins].coords, leaf.field.orders, free.shape, strict=True)
    for coordinate, x, order, count in by_axis:
        table = Spline(sensors[coordinate])(x, order) if coordinate in sensors else x.new_ones(1, 1)
        tables.append(table.expand(count, -1).clone())
    return InputAtPoints(name, tables)
