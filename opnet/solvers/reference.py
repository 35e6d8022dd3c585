"""A reference solution named in a problem file: one of opnet's, or a function of the user's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.problem.inputs import Functions, Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source, seeded
from opnet.problem.structure import kinks
from opnet.solvers.solver import OtherKind, Solution, Solver
from opnet.solvers.verification import misses
from opnet.trust import load

#: A function's cost cannot be counted from outside, so it is taken to be that of a small marched case.
COST = 5e8
#: A reference may miss an equation by this share of its largest term, as a plain finite difference does.
ALLOWED_MISS = 0.02
#: The median of three cases is not swayed by one odd draw.
CHECKED_CASES = 3


def _on_grid(functions: Functions, *positions: Any) -> np.ndarray:
    """A function input at any positions, given one array for each coordinate that it is over."""
    item = functions.input
    given = dict(
        zip(item.axes, (torch.tensor(np.ravel(x), dtype=torch.float64) for x in positions), strict=True)
    )
    points = Points(
        tuple(given.get(axis, x) for axis, x in enumerate(item.stations(functions.like).coords)), True
    )
    values = functions.at(points, (0,) * len(points.coords)).expand(functions.count, *points.shape)
    return values.reshape(functions.count, *map(len, given.values())).contiguous().numpy()


def call_reference(
    function: Callable[..., Any], problem: Problem, sample: Sample, points: Points
) -> dict[str, Tensor]:
    """Every output on a grid, from a function of the form `solve(inputs, grid, constants)`."""
    inputs = {
        name: partial(_on_grid, batch) if batch.input.axes else batch.at_sensors().numpy().copy()
        for name, batch in sample.functions.items()
    }
    grid = {name: axis.numpy().copy() for name, axis in zip(problem.domain, points.coords, strict=True)}
    try:
        answer = function(inputs, grid, dict(problem.constants))
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The reference '{problem.reference}' failed with {type(error).__name__}: {error}\n"
            "It is called as solve(inputs, grid, constants). A function input is a callable, as in "
            "inputs['a'](grid['x']), and a scalar input is an array with a value for each case."
        ) from error
    shape = (len(sample), *points.shape)
    for name in problem.outputs:
        found = np.shape(answer[name]) if isinstance(answer, Mapping) and name in answer else "none"
        if found != shape:
            raise UserError(
                f"The reference '{problem.reference}' must return a dict in which '{name}' has the shape "
                f"{shape}, "
                f"that is (cases, {', '.join(grid)}); found {found}."
            )
    return {name: torch.from_numpy(np.array(answer[name], dtype=np.float64)) for name in problem.outputs}


class ReferenceSolver(Solver):
    """The function that the problem file names. It gives values on grids, and no derivatives."""

    name, rank = "reference", 0
    error, cost = 0.0, COST

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        if not self.problem.reference:
            raise OtherKind("the problem names no reference")
        self.function = load("reference", str(self.problem.reference), True, self.problem.folder)
        self.title = f"the reference {self.problem.reference}"
        if unchecked := self._check():
            self.title += f" (which could not be checked against {', '.join(unchecked)})"
        residuals = [equation.residual for equation in self.problem.equations]
        self.nodes = [
            torch.tensor(sorted({*ends, *kinks(residuals, name, *ends)}), dtype=torch.float64)
            for name, ends in self.problem.domain.items()
        ]

    def _check(self) -> list[str]:
        """Refuse a function that solves other equations. Names those that it is too rough to judge by."""
        problem, sample = self.problem, self.source.draw(CHECKED_CASES, seeded(self.seed, "reference"))
        found = misses(problem, sample, partial(call_reference, self.function, problem, sample))
        by_equation = dict(zip(problem.equations, found, strict=True))
        worst, miss = max(by_equation.items(), key=lambda pair: pair[1].least)
        if miss.least > ALLOWED_MISS:
            raise UserError(
                f"The reference '{problem.reference}' does not solve equation '{worst.name}' ({worst.text}): "
                f"it misses by at least {min(miss.least, 1):.0%} of the equation's largest term.\n"
                "If the equations were edited, update the reference, and if it is coarse, refine it. "
                "Or remove it (problem.reference=null), and opnet solves the equations itself."
            )
        unchecked = (
            f"'{equation.name}'" for equation, own in by_equation.items() if own.doubt > ALLOWED_MISS
        )
        return list(dict.fromkeys(unchecked))

    def solve(self, sample: Sample) -> Solution:
        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            if not points.grid or any(any(field.orders) for field in wanted):
                raise ValueError("A reference gives only the outputs' values, and only on a grid.")
            values = call_reference(self.function, self.problem, sample, points)
            return {field: values[field.name] for field in wanted}

        converged = torch.ones(len(sample), dtype=torch.bool)
        return Solution(fields, converged, torch.zeros(len(sample), dtype=torch.float64), self.nodes)
