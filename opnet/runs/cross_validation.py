"""K-fold cross-validation (Stone, 1974) of the candidates that can be fitted again to other cases."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.data import copies, split
from opnet.data.cases import Observations, Signature
from opnet.fit.regression.resampling import joined
from opnet.planning.model import Candidate
from opnet.report.metrics import answer, case_errors, centered_error

#: Fewer validation cases than this cannot judge a candidate by themselves.
FEW = 16
#: A fold is a fifth of a small set. So many held-out cases pin a 95% bound's coverage to about 3%.
FOLDS, ENOUGH = 5, 60


@dataclass(frozen=True)
class Folds:
    """`cases` has the training and then the validation cases. The first of `parts` is the latter."""

    cases: Observations
    parts: list[Tensor]

    @classmethod
    def of(cls, train: Observations, validation: Observations) -> Folds:
        cases, groups = joined(train, validation), copies.distinct_cases(train)
        parts = [torch.arange(len(train), len(cases))]
        count, held = int(groups.max()) + 1, copies.count_distinct(validation)
        size = min(math.ceil((count + held) / FOLDS), max(held, FEW))
        for part in split.folds(groups, size, split.few_levels(train, groups)):
            if held < ENOUGH:
                parts.append(torch.from_numpy(part))
                held += len(set(groups[part]))
        return cls(cases, parts)

    def answers(self, candidates: Sequence[Candidate]) -> list[dict[str, Tensor] | None]:
        """Each one's answers to the parts, end to end, from fits without them. None if a fit fails."""
        found: list[list[dict[str, Tensor]]] = [[] for _ in candidates]
        for number, part in enumerate(self.parts):
            held = self._held(part)
            others = self.cases.take(~torch.isin(torch.arange(len(self.cases)), part))
            for candidate, answers in zip(candidates, found, strict=True):
                assert candidate.refit
                if operator := candidate.refit(others) if number else candidate.operator:
                    answers.append(answer(operator, held.inputs, held.points, list(held.values)))
        return [
            {name: torch.cat([own[name] for own in answers]) for name in self.cases.values}
            if len(answers) == len(self.parts)
            else None
            for answers in found
        ]

    def error(self, answers: dict[str, Tensor], signature: Signature) -> float:
        """On the scale of a validation error."""
        return centered_error(answers, signature, self._held(torch.cat(self.parts)))

    def by_part(self, answers: dict[str, Tensor], signature: Signature) -> list[tuple[Tensor, Tensor]]:
        """Each part's cases, and their errors."""
        found = case_errors(answers, signature, self._held(torch.cat(self.parts)))
        return list(zip(self.parts, found.split([len(part) for part in self.parts]), strict=True))

    def _held(self, part: Tensor) -> Observations:
        return split.thinned(self.cases.take(part))
