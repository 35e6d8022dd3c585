"""Which conditions the model meets exactly, so that they need no penalty."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from opnet.config.choices import Choices
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.problem import Problem
from opnet.problem.structure import Face
from opnet.solvers.collocation.discretisation import periodic_axes


@dataclass(frozen=True)
class Constraints:
    """`faces` are built in, with each output at its `levels` value there; `periodic` is (output, axis)."""

    faces: dict[Face, Equation] = field(default_factory=dict)
    levels: dict[str, float] = field(default_factory=dict)
    periodic: set[tuple[str, int]] = field(default_factory=set)

    def vanishing(self, output: str, axis: int) -> tuple[int, int]:
        low, high = (sum(face[:3] == (output, axis, end) for face in self.faces) for end in (0, 1))
        return low, high

    def meets(self, equation: Equation, problem: Problem, wrapped: Collection[tuple[str, int]]) -> bool:
        """`wrapped` has the (output, axis) whose features turned out periodic."""
        face = structure.wrapped_face(equation, problem.domain)
        return equation in self.faces.values() or (face is not None and (face.output, face.axis) in wrapped)


def find_constraints(choices: Choices, problem: Problem) -> Constraints:
    """An output can be held at one value, such as a wall's temperature, on any number of faces."""
    kind, weights = choices.pick("constraint.name", "auto", "the default"), choices.peek("loss.weights")
    found, equations = Constraints(), [e for e in problem.equations if weights.get(e.name) != 0]
    if kind == "soft":
        return found
    coordinates = list(problem.domain)
    if kind == "auto":
        found.periodic.update(periodic_axes(equations, problem))
    fixed = [(*both, e) for e in equations if (both := structure.fixed_face(e, problem.domain))]
    for face, value, equation in sorted(fixed, key=lambda item: (item[0].order, item[1] != 0)):
        if (face.output, face.axis) in found.periodic or face in found.faces:
            continue
        if kind == "envelope" and (face.order or value or coordinates[face.axis] == "t"):
            continue
        if face.order == 0:
            exact = found.levels.setdefault(face.output, value) == value
        else:
            exact = face.order == 1 and value == 0 and face._replace(order=0) in found.faces
        if exact:
            found.faces[face] = equation
    return found
