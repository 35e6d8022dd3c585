"""The plan: everything that training needs to know, with no `auto` left, in plain values."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from opnet.numerics.chebyshev import Partition
from opnet.problem.equations import Equation
from opnet.problem.problem import Problem
from opnet.problem.scales import balanced

WARM_UP = 20


@dataclass(frozen=True)
class DataFit:
    """The data term. `cases` and `points` are how many a step, with None for all."""

    weight: float
    scales: dict[str, float]
    cases: int | None
    points: int | None
    relative: bool
    #: Whether errors are measured in the coordinates of a POD trunk's modes.
    on_modes: bool = False
    #: For a stepper: errors are measured over stretches of so many steps, `cases` of them at a time.
    stretch: int = 0


@dataclass(frozen=True)
class PhysicsFit:
    """The equations' terms: each has a weight, 0 to leave it out, and is `scaled` by its size or not.

    `layout` is gauss, jittered, shared or per_case. `recorded` names the inputs drawn from the record.
    An equation on a face has one dimension fewer to cover, and by default a quarter of the `points`.
    """

    weights: list[float]
    scaled: bool
    layout: str
    cases: int
    points: int
    recorded: list[str]
    face_points: int | None = None


@dataclass(frozen=True)
class Recipe:
    """A gradient fit. The rate is multiplied by `gamma` every `step_size` steps, from `start` to `steps`.

    A `linear` rate warms up instead, and then falls evenly to zero (Defazio et al., 2023).
    """

    optimizer: str
    options: dict[str, Any]
    lr: float
    step_size: int
    gamma: float
    steps: int
    threads: int
    start: int = 0
    linear: bool = False

    def rate(self, step: int) -> float:
        taken = min(step, self.steps - 1) - self.start
        if self.linear:
            return self.lr * min(1, (taken + 1) / WARM_UP) * (1 - taken / (self.steps - self.start))
        return self.lr * self.gamma ** (taken // self.step_size)

    def shortened(self, share: float) -> "Recipe":
        """The same stages, each a `share` as long."""
        return replace(self, steps=math.ceil(share * self.steps), step_size=math.ceil(share * self.step_size))

    def restarted(self, factor: int) -> "Recipe":
        """A warm restart (Loshchilov and Hutter, 2017): the same stages, each `factor` times as long."""
        more = factor * (self.steps - self.start)
        return replace(self, start=self.steps, steps=self.steps + more, step_size=factor * self.step_size)


@dataclass(frozen=True)
class Plan:
    """`physics` says that the equations have weight. Without a `recipe`, the fit takes no gradient steps.

    `term_sizes` has the sizes of each equation's terms, by which its residual is divided, and `meshes`
    resolve the solution. `noise` has the size of each stored output's. With a `ridge`, the loss is
    preconditioned; it bounds how far that stretches a flat direction.
    """

    record_end: float | None
    physics: bool = False
    affine: bool = False
    data: DataFit | None = None
    equations: PhysicsFit | None = None
    recipe: Recipe | None = None
    term_sizes: list[Any] = field(default_factory=list)
    meshes: list[dict[str, Any]] = field(default_factory=list)
    noise: dict[str, float] = field(default_factory=dict)
    ridge: float | None = None
    #: On a mesh: the weak residual on unseen inputs, which only the solver can evaluate.
    residual: float | None = None
    decisions: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Plan":
        parts = {"data": DataFit, "equations": PhysicsFit, "recipe": Recipe}
        return cls(**{**stored, **{key: stored[key] and kind(**stored[key]) for key, kind in parts.items()}})

    def balanced(self, problem: Problem) -> list[Equation]:
        return [balanced(*pair) for pair in zip(problem.equations, self.term_sizes, strict=True)]

    def terms(self, problem: Problem) -> list[tuple[Equation, float]]:
        """The equations in the loss, with their weights."""
        if self.equations is None:
            return []
        equations = self.balanced(problem) if self.equations.scaled else problem.equations
        return [term for term in zip(equations, self.equations.weights, strict=True) if term[1]]

    @property
    def resolution(self) -> list[Partition]:
        return [Partition(**mesh) for mesh in self.meshes]
