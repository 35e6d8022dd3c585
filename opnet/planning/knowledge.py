"""What can be found out about a problem before training. Each finding is made only if something asks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opnet.problem import structure
from opnet.problem.problem import Problem
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation.survey import Survey
from opnet.solvers.reference import Reference

#: The share of the outputs' spread to which the collocation solver aims to resolve them.
TOLERANCE = 3e-6


@dataclass(eq=False)
class Knowledge:
    """`stored` holds the inputs of the user's own training cases, if there are any."""

    problem: Problem
    file: Mapping[str, Any]
    seed: int
    stored: Mapping[str, Tensor] = field(default_factory=dict)

    @cached_property
    def source(self) -> Source:
        return Source(
            self.problem, {n: self.stored[n] for n, item in self.problem.inputs.items() if not item.drawable}
        )

    @cached_property
    def reference(self) -> Reference | None:
        return Reference.named_in(self.file, self.problem)

    @cached_property
    def solver(self) -> Survey:
        return Survey(self.source, self.seed, TOLERANCE)

    @cached_property
    def nonlinear_term(self) -> str | None:
        """What keeps the operator from being affine, if anything does."""
        return structure.nonlinear_term(self.problem.equations, [*self.problem.outputs, *self.problem.inputs])

    @cached_property
    def family(self) -> dict[str, Tensor]:
        """Enough draws at the sensors to show the whole family, within bounded memory."""
        sensors = sum(item.stations(torch.zeros(())).count for item in self.problem.inputs.values())
        count = min(20_000, max(500, 10_000_000 // max(1, sensors)))
        return self.source.draw(count, seeded(self.seed, "family")).sensors
