"""Coordinates for a spectral trunk's weights in which the loss is round.

A differential operator makes the loss steep in some directions and nearly flat in others, which is why
physics-informed training is slow. For a spectral trunk that shape is known: it is the normal matrix of the
collocation problem. The optimizer works in the coordinates that turn this matrix into the identity.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fit.plan import Plan
from opnet.model.aligned import Aligned
from opnet.model.operator import Operator
from opnet.model.part import build, describe
from opnet.numerics.linear import cholesky
from opnet.problem.inputs import Sample
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.quadrature import gauss_rules
from opnet.problem.source import Source, seeded
from opnet.problem.structure import nonlinear_term
from opnet.problem.symmetry import aligned
from opnet.solvers.collocation.space import Linearised, Rows, Space, observed_rows

ANCHOR_CASES, MOST_SCATTERED = 16, 4096
WARM_UP, FULL_PACE_SIZE = 60, 900
BAND = 256
#: Outputs are scaled to unit size. Where a few large cases set that, the median case has far less to go, and
#: an affine fit's few steps would end short of the answer.
LEAST_AFFINE_SIZE = 2.0


def space_of(operator: Operator, plan: Plan) -> Space:
    """The polynomials of a spectral operator, as fresh float64 copies on the CPU."""
    bases = {name: build(describe(trunk.features)) for name, trunk in operator.trunk_of.items()}
    return Space(plan.resolution, bases, operator.offsets, operator.scales)


def equation_rows(plan: Plan, problem: Problem | None, space: Space) -> list[Rows]:
    """The loss's equations, each with its weight."""
    terms = plan.terms(problem) if problem else []
    rules = gauss_rules([equation for equation, _ in terms], space.meshes, DOUBLE)
    return [Rows(e, rule, weight**0.5) for (e, weight), rule in zip(terms, rules, strict=True)]


def data_rows(plan: Plan, cases: Observations) -> list[Rows]:
    if plan.data is None:
        return []
    gains = {
        name: (plan.data.weight / len(cases.values)) ** 0.5 / scale
        for name, scale in plan.data.scales.items()
    }
    return observed_rows(cases.to("cpu").to(DOUBLE), gains)


class Preconditioner:
    """The optimizer moves `step`, and `apply` carries that move over to the trunks' weights.

    Nonlinear equations are linearised at `anchor`, the operator's own answers to a few draws, which is
    renewed a few times as those improve.
    """

    def __init__(
        self, operator: Operator, plan: Plan, problem: Problem | None, train: Observations | None
    ) -> None:
        self.operator, self.ridge = operator, plan.ridge or 0.0
        self.least_size = LEAST_AFFINE_SIZE if plan.affine and plan.equations else 0.0
        self.weights = operator.linear_weights
        self.space = space_of(operator, plan)
        self.step = operator.like.new_zeros(len(self.weights[0]), self.space.size)
        self.sample = Sample({})
        if problem and plan.equations:
            recorded = {name: train.inputs[name].cpu() for name in plan.equations.recorded if train}
            self.sample = Source(problem, recorded).draw(ANCHOR_CASES, seeded(0, "whitening"))
        if isinstance(operator, Aligned):
            self.sample = aligned(self.sample, copy.deepcopy(operator.alignment).cpu().double())
        self.rows = equation_rows(plan, problem, self.space)
        self.cases = ANCHOR_CASES if self.sample.functions or not plan.equations else 1
        if train:
            some = train.take(torch.arange(self.cases) % len(train))
            most_points = MOST_SCATTERED // (1 if some.points.shared else self.cases)
            self.rows += data_rows(plan, some.at_fewer_points(most_points))
        self.linear = not nonlinear_term([row.equation for row in self.rows], list(operator.trunk_of))
        self.anchor: Tensor | None = None

    @torch.no_grad()
    def renew(self, anchor: Tensor | None = None) -> None:
        if anchor is None and self.linear:
            anchor = DOUBLE.new_zeros(self.cases, self.space.size)
        elif anchor is None:
            inputs = {name: values.to(self.step) for name, values in self.sample.sensors.items()}
            coefficients = Operator.coefficients(self.operator, inputs)
            anchor = next(iter(coefficients.values())) @ torch.cat(
                [w.flatten(1) for w in self.weights], dim=1
            )
        self.anchor = anchor = anchor.cpu().double()
        matrix = Linearised(self.space, self.rows, self.sample, anchor).normal_matrix()
        # The loss of the zero function tells how far the weights have to go.
        cost = Linearised(self.space, self.rows, self.sample, 0 * anchor).cost
        size = max(self.least_size, float(cost.median().nan_to_num(1, 1))) or 1.0
        matrix.diagonal().add_(self.ridge * size)
        inverse = torch.linalg.solve_triangular(
            cholesky(matrix), torch.eye(len(matrix), dtype=matrix.dtype), upper=False
        )
        self.size = size
        # Entries that have decayed to denormal numbers would slow every product down.
        inverse = torch.nn.functional.hardshrink(inverse * size**0.5, 1e-12)
        # The matrix is triangular, so bands of its rows can leave the zeros out: nearly half of the work.
        ends = range(BAND, len(inverse) + BAND, BAND)
        self.bands = [inverse[end - BAND : end, :end].to(self.step).contiguous() for end in ends]

    def gradient(self, gradients: Sequence[Tensor]) -> Tensor:
        joined = torch.cat([gradient.flatten(1) for gradient in gradients], dim=1) / self.size
        return torch.cat([joined[:, : band.shape[1]] @ band.T for band in self.bands], dim=1)

    @torch.no_grad()
    def apply(self, step: int) -> None:
        if not self.linear:
            # Every weight moves at once, and the linearisation holds only for a small move of their sum.
            self.step *= min(1.0, (step + 1) / WARM_UP) * min(1.0, (FULL_PACE_SIZE / self.space.size) ** 0.5)
        moves = torch.zeros_like(self.step)
        for part, band in zip(self.step.split(BAND, dim=1), self.bands, strict=True):
            moves[:, : band.shape[1]].addmm_(part, band)
        for weight, move in zip(self.weights, moves.split(self.space.sizes, dim=1), strict=True):
            weight += move.reshape(weight.shape)
        self.step.zero_()
