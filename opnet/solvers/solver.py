"""What every classical solver offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from opnet.fields import Field, Fields, Points, shrunk
from opnet.numerics.simplices import ElementValues
from opnet.numerics.subsample import subsample
from opnet.problem.answers import Answers
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source

#: Scattered points are read from the grid through them once that has no more points than this.
MOST_ON_A_GRID = 2**13
#: This tolerance asks for a first look: a solver need not refine a case, and may keep any that it can check.
FIRST_LOOK = 1e-2


class Unsolved(Exception):
    """A solver cannot be trusted with a problem, and another may try. The message is the cause."""


class OtherKind(Unsolved):
    """A solver is not meant for such a problem, which says nothing of why the others fail on it."""


@dataclass(frozen=True, eq=False)
class Solution:
    """A batch of solved cases, in float64 on the CPU.

    `fields` gives the outputs on any grid, and NaN for a case that has not `converged`. `error` is each
    case's estimated relative error, in its worst output. `nodes` has sorted positions on each axis, which
    crowd wherever these cases change fast. Finite elements also give the cases on their `mesh`.
    """

    fields: Fields
    converged: Tensor
    error: Tensor
    nodes: list[Tensor]
    mesh: ElementValues | None = None

    def rule(self, spans: Mapping[str, Sequence[float]], most: int) -> tuple[Points, Tensor]:
        """A midpoint rule of about `most` points, and its weights. Half of its cuts follow the nodes."""
        counts = shrunk([max(len(own), most) for own in self.nodes], most)
        axes, weights = [], torch.ones((), dtype=torch.float64)
        for (low, high), nodes, count in zip(spans.values(), self.nodes, counts, strict=True):
            nodes = nodes[(nodes > low) & (nodes < high)]
            nodes = nodes[subsample(len(nodes), count // 2)]
            even = torch.linspace(low, high, count + 1 - len(nodes), dtype=torch.float64)
            cuts = torch.cat([even, nodes]).unique()
            axes.append((cuts[1:] + cuts[:-1]) / 2)
            weights = weights[..., None] * cuts.diff() / (high - low)
        return Points(tuple(axes), grid=True), weights


class Solver(ABC):
    """A classical method, set up for one problem's family of cases.

    `tolerance` is the relative error to aim for. The constructor raises `Unsolved` if the method does not
    suit the problem or fails on a few draws, and `UserError` if it finds the problem ill-posed.
    """

    #: The value of the setting `solver` that picks it.
    name: ClassVar[str]
    #: `solver=auto` takes the first that can solve the problem, in rising order of this.
    rank: ClassVar[int]
    #: Whether it solves on shapes, and not only on boxes.
    takes_shapes: ClassVar[bool] = False
    #: A case that `correct` leaves unchecked may have this many times the error of the few draws.
    beyond_draws: ClassVar[float] = 1.0

    #: How to call it in a sentence.
    title: str
    #: The estimated relative error on the few draws.
    error: float
    #: Each output's usual error as a share of the worst one's, if that is known.
    error_shares: Tensor = torch.ones(1)
    #: The estimated relative error of any of the problem's quantities that has its own.
    quantity_errors: Mapping[str, float] = {}
    #: About how many floating-point operations one more case takes.
    cost: float

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        self.source, self.problem, self.seed, self.tolerance = source, source.problem, seed, tolerance

    @classmethod
    def rank_for(cls, problem: Problem) -> int:
        return cls.rank

    @abstractmethod
    def solve(self, sample: Sample) -> Solution:
        """Up to a few hundred cases. One that fails is marked as that, and stops no other."""

    def correct(self, sample: Sample, start: Answers | None) -> Solution:
        """The same, as quickly as it can, for cases of the family that an operator has answered nearly right.

        It may leave out its checks, and infer each error from the draws on which it was set up. `start` has
        the operator's answers.
        """
        return self.solve(sample)


def anywhere(fields: Fields) -> Fields:
    """Fields that are read on grids, at scattered points too."""

    def read(points: Points, wanted: Sequence[Field]) -> Mapping[Field, Tensor]:
        if points.grid:
            return fields(points, wanted)
        axes, places = zip(*(x.unique(return_inverse=True) for x in points.coords), strict=True)
        grid = Points(axes, grid=True)
        if grid.count > MOST_ON_A_GRID and points.count > 1:
            halves = zip(*(x.tensor_split(2, dim=1) for x in points.coords), strict=True)
            first, second = (read(Points(half, grid=False), wanted) for half in halves)
            return {field: torch.cat([first[field], second[field]], dim=1) for field in wanted}
        found = fields(grid, wanted)
        return {field: own[(torch.arange(len(own))[:, None], *places)] for field, own in found.items()}

    return read
