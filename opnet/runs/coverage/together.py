"""Inputs judged together, by their nearest neighbours among cases of a known kind."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.model.chunks import batches
from opnet.numerics.subsample import subsample
from opnet.runs.coverage.functions import Ellipsoid
from opnet.runs.coverage.parameters import MARGIN, Parameter

#: These bound the cost of judging a case.
MOST_NEIGHBOURS, MOST_COMPONENTS = 1024, 8
#: Fewer cases than this for each feature do not show how the features are correlated.
CASES_A_FEATURE = 4
#: In standard deviations, the least width of the cases in any direction, so that rounded inputs pass.
LEAST_WIDTH = 0.05
#: A new case may be this much farther from its nearest neighbour than any training case is from its own.
SLACK = 1.8
#: The share of the widest gap in each feature that the reach spans: half, and a little.
GAP_SLACK = 0.625

Marginal = Parameter | Ellipsoid


def features(marginals: Sequence[Marginal], components: int, inputs: Mapping[str, Tensor]) -> Tensor:
    """Each parameter, and each function's leading components, on a scale on which they vary by about one."""
    columns = [
        own.share(inputs)[:, None] * math.sqrt(12)
        if isinstance(own, Parameter)
        else own.scores(inputs)[:, :components].double()
        for own in marginals
    ]
    return torch.cat(columns, dim=1)


def squared_distances(some: Tensor, others: Tensor) -> Tensor:
    """(some, others), by a product of matrices, which exports and is quick."""
    return (
        torch.addmm(others.square().sum(1), some, others.T, alpha=-2)
        .add_(some.square().sum(1)[:, None])
        .clamp_(min=0)
    )


def _features_of_many(marginals: Sequence[Marginal], components: int, inputs: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([features(marginals, components, part) for part in batches(inputs)])


def _varying(marginals: Sequence[Marginal], inputs: Mapping[str, Tensor]) -> list[Marginal]:
    return [own for own in marginals if _features_of_many([own], 1, inputs).diff(dim=0).abs().sum() > 1e-3]


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """Combinations within `reach` of a training case, by Mahalanobis distance.

    The metric follows inputs that move in proportion, and the nearest neighbour follows any other relation
    (Knorr and Ng, 1998).
    """

    marginals: list[Marginal]
    components: int
    whitening: Tensor
    cases: Tensor
    reach: float

    @classmethod
    def fit(cls, marginals: Sequence[Marginal], inputs: Mapping[str, Tensor]) -> Neighbourhood | None:
        """None unless two inputs or parameters vary."""
        marginals = _varying(marginals, inputs)
        if len(marginals) < 2:
            return None
        count = len(inputs[marginals[0].name])
        components = max(1, min(MOST_COMPONENTS, count // (2 * CASES_A_FEATURE * len(marginals))))
        cases = _features_of_many(marginals, components, inputs).unique(dim=0)
        cases = cases[subsample(len(cases), MOST_NEIGHBOURS)]
        spread = cases.std(0).clamp(min=LEAST_WIDTH)
        cases, whitening = cases / spread, torch.diag(1 / spread)
        # Gaps in one feature, as between its levels, and its margins are for its own check to judge.
        gaps = cases.sort(0).values.diff(dim=0).amax(0).maximum(2 * MARGIN * math.sqrt(12) / spread)
        if len(cases) > CASES_A_FEATURE * (cases.shape[1] + 1):
            variances, axes = torch.linalg.eigh(cases.T.cov())
            turn = axes / (variances + LEAST_WIDTH**2).sqrt()
            cases, whitening = cases @ turn, whitening @ turn
        apart = squared_distances(cases, cases).sqrt()
        # A near copy says nothing of how far apart new cases fall.
        loneliest = apart.masked_fill(apart < gaps.min() / 4, math.inf).amin(1).nan_to_num(posinf=0).max()
        reach = math.hypot((SLACK + 5 / len(cases)) * loneliest, GAP_SLACK * gaps.norm())
        return cls(marginals, components, whitening.contiguous(), cases.contiguous(), reach)

    def _distance(self, inputs: Mapping[str, Tensor]) -> Tensor:
        asked = features(self.marginals, self.components, inputs) @ self.whitening
        return squared_distances(asked, self.cases).amin(1).sqrt()

    def covers(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self._distance(inputs) <= self.reach

    def explain(self, case: Mapping[str, Tensor]) -> str:
        names = " and ".join(dict.fromkeys(own.name for own in self.marginals))
        return (
            f"no training case has such a combination of {names}: the nearest is "
            f"{self._distance(case).item():.3g} standard deviations away (limit {self.reach:.3g})"
        )


@dataclass(frozen=True, eq=False)
class Solvable:
    """Inputs that lie safely among the cases that the solver could solve.

    Each unsolved case rules out a ball that reaches to its solved neighbours, whose squared radius is in
    `reaches`. Outside those, a case must be clearly nearer to a solved one than to any unsolved one.
    """

    marginals: list[Marginal]
    solved: Tensor
    unsolved: Tensor
    reaches: Tensor

    @classmethod
    def fit(
        cls, marginals: Sequence[Marginal], solved: Mapping[str, Tensor], unsolved: Mapping[str, Tensor]
    ) -> Solvable | None:
        """None unless there are cases of both kinds."""
        if not (solved and unsolved and all(map(len, [*solved.values(), *unsolved.values()]))):
            return None
        marginals = _varying(marginals, {name: torch.cat([solved[name], unsolved[name]]) for name in solved})
        if not marginals:
            return None
        good, bad = (features(marginals, MOST_COMPONENTS, inputs) for inputs in (solved, unsolved))
        good, bad = (own[subsample(len(own), MOST_NEIGHBOURS)] for own in (good, bad))
        # It takes a solved case for each dimension to fence an unsolved one off; beyond three, balls overlap.
        fence = min(len(good), good.shape[1], 3)
        reaches = squared_distances(bad, good).topk(fence, largest=False).values[:, -1]
        return cls(marginals, good, bad, 0.999 * reaches)

    def covers(self, inputs: Mapping[str, Tensor]) -> Tensor:
        asked = features(self.marginals, MOST_COMPONENTS, inputs)
        to_solved, to_unsolved = (
            squared_distances(asked, self.solved),
            squared_distances(asked, self.unsolved),
        )
        # The ball that is free of unsolved cases must have twice the volume of that free of solved ones.
        clearly = 2 ** (2 / self.solved.shape[1])
        return ((to_unsolved - self.reaches).amin(1) >= 0) & (
            to_unsolved.amin(1) >= clearly * to_solved.amin(1)
        )

    def explain(self, case: Mapping[str, Tensor]) -> str:
        values = [
            f"{own.label} = {own.value(case).item():.6g}"
            for own in self.marginals
            if isinstance(own, Parameter)
        ]
        return (
            f"{', '.join(values) or 'it'} is like cases that the solver could not solve, "
            "so the equations may have no solution there"
        )
