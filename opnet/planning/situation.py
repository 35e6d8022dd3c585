"""What a run has to work with, before any model is chosen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Cases, Signature
from opnet.model.branches import principal_axes
from opnet.planning.generated import Generator
from opnet.planning.knowledge import Knowledge
from opnet.planning.losses import Weights
from opnet.planning.record import Record
from opnet.planning.sizing import weighted_solver
from opnet.solvers.collocation.survey import Survey

EXACT_TOLERANCE = 1e-10
MOST_EXAMPLES = 2000


@dataclass(eq=False)
class Situation:
    """`known` is None without equations, and `generator` is None for stored data.

    `exact` says that the fit is to be one least-squares solve.
    """

    choices: Choices
    signature: Signature
    cases: Cases
    weights: Weights
    exact: bool
    known: Knowledge | None
    generator: Generator | None

    @cached_property
    def solver(self) -> Survey | None:
        """The solver of the equations in the loss, if they fix the answer by themselves."""
        if self.known and self.exact:
            finest = weighted_solver(self.known, self.weights, EXACT_TOLERANCE)
            if finest is None or finest.converged:
                return finest
        return weighted_solver(self.known, self.weights) if self.known else None

    @cached_property
    def records(self) -> dict[str, Record]:
        train = self.cases.train if self.weights.data else None
        return {name: Record(train, name, self.signature.domain) for name in train.values} if train else {}

    @cached_property
    def examples(self) -> dict[str, Tensor]:
        """Inputs that span all that the operator will be trained on."""
        recorded = self.cases.train.inputs if self.cases.train and self.weights.data else {}
        if not (self.known and self.weights.physics):
            return {name: values[:MOST_EXAMPLES] for name, values in recorded.items()}
        examples = {name: values[:MOST_EXAMPLES] for name, values in self.known.family.items()}
        for name, values in recorded.items():
            # Measured inputs are noisy, and their noise is no part of the family.
            if not self.generator and _outside(values[:MOST_EXAMPLES], examples[name]) > 0.05:
                examples[name] = torch.cat([examples[name], values[:MOST_EXAMPLES].double()])
        return examples

    def covered(self, physics: bool) -> tuple[Mapping[str, Tensor], bool]:
        """The inputs that training covers, and whether they are draws of the whole family."""
        recorded = self.cases.train.inputs if self.cases.train else {}
        if not self.known or not self.known.problem.drawable:
            return recorded, False
        family = self.known.family
        # A record too small to span the family says nothing about the rest of it.
        spanned = (physics and self.solver) or all(
            _outside(family[n][:256], v[:MOST_EXAMPLES]) < 0.02 for n, v in recorded.items()
        )
        if not spanned or (not self.generator and not physics):
            return recorded, False
        return {
            name: torch.cat([recorded[name].double(), own]) if recorded else own
            for name, own in family.items()
        }, True


def _outside(values: Tensor, examples: Tensor) -> float:
    """The share of some inputs that no affine combination of the examples can give."""
    values, examples = (own.reshape(len(own), -1).double() for own in (values, examples[:512]))
    directions, centred = principal_axes(examples - examples.mean(0), 1e-6)[1], values - examples.mean(0)
    return float((centred - centred @ directions.T @ directions).norm() / (values.norm() + 1e-300))
