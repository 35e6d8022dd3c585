"""Where an operator breaks the equations far more than it usually does. That takes no solve."""

from __future__ import annotations

import torch
from torch import Tensor

from opnet.fields import shrunk
from opnet.model.operator import Operator
from opnet.numerics.chebyshev import Partition
from opnet.problem.expression import FORGIVING
from opnet.problem.inputs import Sample
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.quadrature import Residual, gauss_rules
from opnet.solvers.noise import size_of_terms

#: So many fresh draws are screened, each at about so many points, and no more than so many on one axis.
DRAWS, POINTS, MOST_ON_AXIS = 2048, 256, 48
#: A residual stands out at this many times the one that this share of the draws stay below.
FAR, USUAL = 30, 0.9
#: One below this share of its equation's terms is harmless: a derivative has lost some digits of any fit.
HARMLESS = 1e-4
MOST_SUSPECTS = 16


@torch.no_grad()
def suspects(problem: Problem, operator: Operator, sample: Sample) -> Tensor:
    """The numbers of the cases whose residual stands out, the worst first."""
    counts = shrunk([MOST_ON_AXIS] * len(problem.domain), POINTS)
    box = [
        Partition(list(ends), [count]) for ends, count in zip(problem.domain.values(), counts, strict=True)
    ]
    fields, excess = operator(sample.sensors), torch.zeros(len(sample), dtype=torch.float64)
    for equation, rule in zip(problem.equations, gauss_rules(problem.equations, box, DOUBLE), strict=True):
        residual = Residual(equation, rule, fields, sample, FORGIVING)
        terms = size_of_terms(equation.residual, residual.values) * rule.root
        shares = (residual.weighted().flatten(1).norm(dim=1) / terms.flatten(1).norm(dim=1)).nan_to_num(0, 0)
        excess = excess.maximum(shares / (FAR * shares.quantile(USUAL)).clamp(min=HARMLESS))
    worst = excess.argsort(descending=True)[:MOST_SUSPECTS]
    return worst[excess[worst] > 1]
