"""Least-squares collocation as a solver: a survey finds the mesh, and cases are finished on a finer one."""

from __future__ import annotations

import math

import torch

from opnet.problem.inputs import Sample
from opnet.problem.source import Source
from opnet.solvers.collocation.cases import BATCH, solve_cases
from opnet.solvers.collocation.finer import finest
from opnet.solvers.collocation.survey import refuse_contradiction, refuse_undetermined, survey
from opnet.solvers.collocation.trial import Trial
from opnet.solvers.solver import Solution, Solver, Unsolved


class Collocation(Solver):
    name, rank, title = "collocation", 30, "the collocation solver"

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        found = self.survey = survey(source, seed)
        refuse_undetermined(found)
        refuse_contradiction(found)
        if found.too_large:
            raise Unsolved("the problem is too large for the collocation solver")
        if not found.converged:
            apart = f" (two resolutions differ by {found.uncertainty:.2%})"
            raise Unsolved(
                f"the collocation solver did not converge{apart if found.uncertainty < math.inf else ''}"
            )
        solved = found.trial.solution.stationary.nonzero()[:, 0]
        trial, moved = finest(found, found.sample.take(solved), found.trial.solution.coefficients[solved])
        self.system, self.error = (trial.system, moved) if trial else (found.trial.system, found.uncertainty)
        sizes = (found.trial.size, self.system.space.size)
        self.cost = (4 if found.trial.direct else 100) * sum(4 * size**2 + 3000 * size for size in sizes)

    def solve(self, sample: Sample) -> Solution:
        found, space = self.survey, self.system.space
        rough = solve_cases(found, sample)
        coefficients = rough.new_full((len(sample), space.size), math.nan)
        converged = rough[:, 0].isfinite()
        for batch in filter(len, converged.nonzero()[:, 0].split(BATCH)):
            start = found.trial.system.space.fields(rough[batch])
            trial = Trial.of(self.system, sample.take(batch), start, found.tolerance)
            coefficients[batch] = trial.solution.coefficients
        error = torch.full_like(rough[:, 0], self.error).where(converged, math.inf)
        return Solution(space.fields(coefficients), converged, error, [m.nodes()[0] for m in space.meshes])
