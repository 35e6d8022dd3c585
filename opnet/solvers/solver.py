"""What every classical solver offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from opnet.fields import Fields
from opnet.numerics.simplices import ElementValues
from opnet.problem.inputs import Sample
from opnet.problem.source import Source


class Unsolved(Exception):
    """A solver cannot be trusted with a problem, and another may try. The message is the cause."""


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

    #: How to call it in a sentence.
    title: str
    #: The estimated relative error on the few draws.
    error: float
    #: About how many floating-point operations one more case takes.
    cost: float

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        self.source, self.problem, self.seed, self.tolerance = source, source.problem, seed, tolerance

    @abstractmethod
    def solve(self, sample: Sample) -> Solution:
        """Up to a few hundred cases. One that fails is marked as that, and stops no other."""
