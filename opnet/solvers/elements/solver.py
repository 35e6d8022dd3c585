"""Finite elements as a solver. NGSolve is imported only once a problem is found to suit them."""

from __future__ import annotations

import math
from importlib.util import find_spec
from itertools import permutations

from opnet.fields import Field
from opnet.geometry.domain import spatial_axes
from opnet.problem.answers import Answers
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.problem.structure import nonlinear_term, order
from opnet.solvers.solver import OtherKind, Solution, Solver, Unsolved

#: A domain may hold so many squares or cubes of its shortest side, since each takes elements of its own.
SLENDER = 5000
BEFORE_COLLOCATION = 25


class Elements(Solver):
    name, rank, title = "elements", 40, "the finite-element solver"
    takes_shapes = True

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        _check_kind(self.problem)
        if not find_spec("ngsolve"):
            raise Unsolved("NGSolve is not installed (pip install ngsolve; it has no wheel for Linux on ARM)")
        from netgen.meshing import NgException

        from opnet.solvers.elements.corrections import Corrections
        from opnet.solvers.elements.evolution import Evolution
        from opnet.solvers.elements.family import Family

        try:
            self.family = (Evolution if "t" in self.problem.domain else Family)(source, seed, tolerance)
        except NgException as error:
            raise Unsolved(f"NGSolve failed ({str(error).splitlines()[0]})") from error
        self._corrections = Corrections(self.family)
        self.error, self.cost = self.family.error, self.family.cost
        self.error_shares, self.quantity_errors = self.family.error_shares, self.family.quantity_errors

    @classmethod
    def rank_for(cls, problem: Problem) -> int:
        return BEFORE_COLLOCATION if _beyond_polynomials(problem) else cls.rank

    def solve(self, sample: Sample) -> Solution:
        return self.family.solve(sample)

    def correct(self, sample: Sample, start: Answers | None) -> Solution:
        """Where one factorisation serves all cases, a solve is as quick as a correction."""
        family, mesh = self.family, start.mesh if start else None
        if (
            mesh
            and mesh.simplices.is_steady_like(family.answers.simplices)
            and not family.equations.one_matrix
        ):
            return self._corrections.solve(sample, mesh)
        return self.solve(sample)


def _beyond_polynomials(problem: Problem) -> bool:
    """Whether polynomials over the whole box are unlikely to converge, so that trying them wastes time."""
    equations, space = problem.equations, spatial_axes(problem.domain)
    if "t" in problem.domain:
        # Of what marching leaves, only a linear problem with a constraint may be small enough for them.
        time = list(problem.domain).index("t")
        constrained = not all(order(equations, name, time) for name in problem.outputs)
        return not constrained or bool(nonlinear_term(equations, problem.outputs))
    # A solid or a flow is singular where a held side meets a free one (Williams, 1952).
    read: dict[tuple[int, float | None], set[Field]] = {}
    for equation in (own for own in equations if len(own.pinned) == 1):
        side = equation.pinned[0], equation.readings[0].pins[equation.pinned[0]]
        read.setdefault(side, set()).update(reading.field for reading in equation.readings)
    inner = [[reading.field for reading in own.readings] for own in equations if own.kind == "residual"]
    coupled = any(
        a.name != b.name and any(a.orders[i] % 2 and b.orders[j] for i, j in permutations(space, 2))
        for fields in inner
        for a, b in permutations(fields, 2)
    )
    held = [
        side
        for side, fields in read.items()
        if len(fields) == len(space) and not any(any(f.orders) for f in fields)
    ]
    return coupled and any(a[0] != b[0] and read[a].isdisjoint(read[b]) for a in held for b in read)


def _check_kind(problem: Problem) -> None:
    space = spatial_axes(problem.domain)
    if len(space) not in (2, 3):
        hint = "; in one, make the flux an output, as in q = -k * T_x" if len(space) == 1 else ""
        raise OtherKind(f"the finite-element solver takes two or three coordinates in space{hint}")
    sides = [high - low for name, (low, high) in problem.domain.items() if name != "t"]
    if math.prod(side / min(sides) for side in sides) > SLENDER:
        raise Unsolved("the domain is too thin to be meshed; rescale its coordinates")
    for equation in problem.equations:
        if len({reading.pins for reading in equation.readings}) > 1:
            raise Unsolved(
                f"finite elements cannot join two places, as equation '{equation.name}' does, and so take no "
                "periodic conditions"
            )
        for orders in (reading.field.orders for reading in equation.readings):
            in_space = sum(orders[axis] for axis in space)
            if max(in_space, sum(orders) - in_space) > 2:
                raise Unsolved(
                    f"equation '{equation.name}' is above second order, the finite elements' limit"
                )
        if any(
            axis not in space and list(span) != problem.domain["t"] for axis, span in equation.spans.items()
        ):
            raise Unsolved(
                f"on finite elements an equation holds at all times, unlike '{equation.name}'; switch its "
                "terms with step(t - ...)"
            )
