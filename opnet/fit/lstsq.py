"""optimizer=lstsq: an affine operator from one factorisation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fit.fitter import Fitter, Progress
from opnet.fit.plan import Plan
from opnet.fit.preconditioner import data_rows, equation_rows, space_of
from opnet.model.operator import Operator
from opnet.problem.inputs import Sample
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation.levenberg_marquardt import solve
from opnet.solvers.collocation.space import Rows


@dataclass(frozen=True, eq=False)
class LeastSquares(Fitter):
    """`sample` has generated training inputs, which are known between their sensors too."""

    plan: Plan
    problem: Problem
    train: Observations | None
    sample: Sample | None
    dtype: torch.dtype

    def fit(self, operator: Operator, state: Mapping[str, Any]) -> Iterator[Progress]:
        sample, device = self.sample, operator.like.device
        if sample is None and self.train:
            sample = self.problem.through(self.train.to(torch.float64).inputs)
        _solve_weights(operator.to("cpu", torch.float64), self.plan, self.problem, self.train, sample)
        operator.to(device, self.dtype)
        return iter(())


@torch.no_grad()
def _solve_weights(
    operator: Operator, plan: Plan, problem: Problem, train: Observations | None, train_sample: Sample | None
) -> None:
    """Set the trunks of a fresh float64 spectral operator, whose affine branch passes its code on.

    Every case has the same matrix, so all are solved at once. Their coefficients are affine in the encoded
    inputs, and regressing on those gives the operator.
    """
    space, physics = space_of(operator, plan), plan.equations
    rows = equation_rows(plan, problem, space)

    def solved(sample: Sample, rows: list[Rows]) -> tuple[Tensor, Tensor]:
        code = torch.nn.functional.pad(operator.encoder(sample.sensors), (1, 0), value=1)
        return code, solve(
            space, rows, sample, code.new_zeros(len(code), space.size), 0.0, 1e-14, limit=16
        ).coefficients

    rank = len(operator.linear_weights[0])
    weights = DOUBLE.new_zeros(rank, space.size)
    code = weights[:0, :rank]
    if plan.data and train and train_sample is not None:
        code, coefficients = solved(train_sample, rows + data_rows(plan, train))
    spanned = len(code) and torch.linalg.matrix_rank(code) == rank
    if physics and not spanned:
        # The equations alone answer for the inputs that the record does not span.
        recorded = {name: train.inputs[name] for name in physics.recorded if train}
        draws = Source(problem, recorded).draw(2 * rank + 16, seeded(0, "lstsq"))  # type: ignore[arg-type]
        weights = torch.linalg.lstsq(*solved(draws, rows), driver="gelsd").solution
    if len(code):
        weights += torch.linalg.lstsq(code, coefficients - code @ weights, driver="gelsd").solution
    for weight, own in zip(operator.linear_weights, weights.split(space.sizes, dim=1), strict=True):
        weight.copy_(own.reshape(weight.shape))
