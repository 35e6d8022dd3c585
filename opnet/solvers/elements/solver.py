"""Finite elements as a solver. NGSolve is imported only once a problem is found to suit them."""

from __future__ import annotations

import math
from importlib.util import find_spec

from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.solvers.solver import Solution, Solver, Unsolved

#: A domain may hold so many squares or cubes of its shortest side, since each takes elements of its own.
SLENDER = 5000


class Elements(Solver):
    name, rank, title = "elements", 40, "the finite-element solver"
    takes_shapes = True

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        _check_kind(self.problem)
        if not find_spec("ngsolve"):
            raise Unsolved("NGSolve is not installed (pip install ngsolve; it has no wheel for Linux on ARM)")
        from netgen.meshing import NgException

        from opnet.solvers.elements.family import Family

        try:
            self.family = Family(source, seed, tolerance)
        except NgException as error:
            raise Unsolved(f"NGSolve failed ({str(error).splitlines()[0]})") from error
        self.error, self.cost = self.family.error, self.family.cost
        #: The estimated relative error of each of the problem's quantities.
        self.quantity_errors = self.family.quantity_errors

    def solve(self, sample: Sample) -> Solution:
        return self.family.solve(sample)


def _check_kind(problem: Problem) -> None:
    if "t" in problem.domain:
        raise Unsolved("the finite-element solver takes only steady problems")
    if len(problem.domain) not in (2, 3):
        hint = "; in one, make the flux an output, as in q = -k * T_x" if len(problem.domain) == 1 else ""
        raise Unsolved(f"the finite-element solver takes two or three coordinates{hint}")
    sides = [high - low for low, high in problem.domain.values()]
    if math.prod(side / min(sides) for side in sides) > SLENDER:
        raise Unsolved("the domain is too thin to be meshed; rescale its coordinates")
    if len(problem.domain) == 3 and problem.shape and problem.shape.inputs:
        raise Unsolved("in three dimensions, a shape cannot depend on an input")
    for equation in problem.equations:
        if len({reading.pins for reading in equation.readings}) > 1:
            raise Unsolved(f"finite elements cannot join two places, as equation '{equation.name}' does")
        if any(sum(reading.field.orders) > 2 for reading in equation.readings):
            raise Unsolved(f"equation '{equation.name}' is above second order, the finite elements' limit")
