"""Least-squares collocation as a solver: a survey finds the mesh, and cases are finished on a finer one.

A spectral trunk has the survey's mesh and so shares its error, which cases on that mesh would hide.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.numerics.chebyshev import Partition
from opnet.numerics.linear import conjugate_gradients
from opnet.problem.answers import Answers
from opnet.problem.inputs import Sample
from opnet.problem.source import Source
from opnet.solvers import counting
from opnet.solvers.collocation import checks
from opnet.solvers.collocation.cases import BATCH, iterate, solve_cases
from opnet.solvers.collocation.discretisation import unknowns
from opnet.solvers.collocation.posedness import undetermined_error
from opnet.solvers.collocation.refinement import inspect, rescaled
from opnet.solvers.collocation.space import Linearised
from opnet.solvers.collocation.survey import (
    AGREEMENT,
    MOST_ON_AN_AXIS,
    refuse_contradiction,
    refuse_undetermined,
    survey,
)
from opnet.solvers.collocation.trial import Trial
from opnet.solvers.solver import Solution, Solver, Unsolved

#: The finer mesh has twice the survey's unknowns, or more while those are cheap, up to a limit.
CHEAP_FINER_SIZE, LARGEST_FINER_SIZE = 3000, 6000
#: The first of these that fits is taken. Small steps are worth their cost only where there is no other.
LARGE_STEPS, SMALL_STEPS = (1.5, 1.4, 1.3), (1.2, 1.1, 1.01)
#: A case has no solution if the finer mesh leaves this share of a misfit so many times the least one seen.
STAYS, LARGE_MISFIT = 0.95, 100.0
#: What a case takes on each mesh, where one factorisation solves all and where it does not.
DIRECT_ITERATIONS, ITERATIONS = 2, 15
#: The draws' error may be this many times a loose tolerance, and one case's this many times the draws'.
SLACK = 10.0
#: A correction takes so many steps at most.
CORRECTIONS = 4
#: Misfits and errors below this are rounding.
ROUNDING = 1e-9


class Collocation(Solver):
    name, rank, title = "collocation", 30, "the collocation solver"

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        if free := counting.short_output(self.problem):
            raise undetermined_error(self.problem, free)
        found = self.survey = survey(source, seed)
        accepted = max(AGREEMENT, SLACK * tolerance)
        refuse_contradiction(found)
        refuse_undetermined(found)
        if found.too_large:
            raise Unsolved(f"the problem is too large for {self.title}")
        if not found.uncertainty <= accepted:
            apart = f" (two resolutions differ by {found.uncertainty:.2%})"
            raise Unsolved(f"{self.title} did not converge{apart if found.uncertainty < math.inf else ''}")
        if found.loose:
            raise Unsolved(f"{found.loose} is so sensitive that rounding errors swamp it in {self.title}")
        if name := checks.missed_feature(found.trial):
            raise Unsolved(f"equation '{name}' has a feature too narrow for {self.title}")

        trial = self.trial = self._finest()
        solved = found.trial.solution.stationary
        if checks.stable(trial, trial.solution.state).double().mean() < 0.75:
            raise Unsolved(f"{self.title} found only an unstable solution; a guess picks the one to take")
        self.error = float(trial.distances(checks.reweighted(trial, tolerance).fields)[solved].mean())
        if not self.error <= accepted:
            raise Unsolved(
                f"the answer of {self.title} moves by {self.error:.2%} with the equations' weights"
            )
        start = trial.system.space.project(found.trial.fields)
        _, left = self._extrapolated(trial.sample, start, trial.solution.coefficients, trial.solution.state)
        self.error = max(self.error, float(left[solved].mean()))
        self.case_limit = max(AGREEMENT, SLACK * self.error, SLACK**2 * tolerance)
        sizes = (found.trial.size, trial.size)
        self.cost = (DIRECT_ITERATIONS if trial.direct else ITERATIONS) * sum(
            4 * size**2 + 3000 * size for size in sizes
        )

    def _finest(self) -> Trial:
        """Lengthen all axes; then, while one factorisation does it, again those with the largest tails."""
        trial = own = self.survey.trial
        most = min(LARGEST_FINER_SIZE, max(2 * own.size, CHEAP_FINER_SIZE if own.direct else 0))
        most = min(most, 2 * len(self.problem.outputs) * MOST_ON_AN_AXIS ** len(own.meshes))
        rough = [True] * len(own.meshes)
        for _ in range(4 if own.direct else 2 if len(rough) == 1 else 1):
            steps = LARGE_STEPS + SMALL_STEPS if trial is own else LARGE_STEPS
            options = (_lengthened(trial.meshes, rough, factor) for factor in steps)
            meshes = next((option for option in options if unknowns(self.problem, option) <= most), None)
            if meshes is None or not (finer := trial.on(meshes, self.tolerance)).finite:
                break
            trial = finer
            axes = inspect(trial.system.space, trial.solution)
            tails = [max(piece.tail for piece in pieces) for pieces in axes]
            if max(tails) < self.tolerance / 100:
                break
            rough = [tail >= max(tails) / 30 for tail in tails]
        return trial

    def solve(self, sample: Sample) -> Solution:
        space, rough = self.trial.system.space, solve_cases(self.survey, sample)
        coefficients = rough.new_full((len(sample), space.size), math.nan)
        errors = torch.full_like(rough[:, 0], math.inf)
        for batch in filter(len, rough[:, 0].isfinite().nonzero()[:, 0].split(BATCH)):
            coefficients[batch], errors[batch] = self._finished(sample.take(batch), rough[batch])
        return self._solution(coefficients, errors)

    def correct(self, sample: Sample, start: Answers | None) -> Solution:
        """Gauss-Newton steps from the operator's answers, with the draws' factorisation.

        A case has the draws' error, unless it is left with a larger misfit than any of them.
        """
        if start is None:
            return self.solve(sample)
        trial, space, rows = self.trial, self.trial.system.space, self.trial.solution.state.rows
        coefficients = space.project(start.fields).nan_to_num(0, 0, 0)
        left, misfits = coefficients.new_zeros(2, len(sample))
        waiting = torch.arange(len(sample))
        for _ in range(CORRECTIONS):
            some, own = sample.take(waiting), coefficients[waiting]
            own += self._step(Linearised(space, rows, some, own))
            # A simplified step shows how far the solution still is (Deuflhard, 2004).
            state = Linearised(space, rows, some, own)
            rest = -trial.inverse(state.vjp(state.residuals))
            coefficients[waiting] = own + rest
            left[waiting], misfits[waiting] = space.relative(rest, own), state.cost.sqrt()
            if not len(waiting := waiting[left[waiting] > max(self.tolerance, self.error)]):
                break
        usual = trial.solution.state.cost.max().sqrt().clamp(min=ROUNDING)
        errors = left.maximum(self.error * (misfits / usual).clamp(min=1))
        return self._solution(coefficients, errors)

    def _step(self, state: Linearised) -> Tensor:
        descent, inverse = -state.vjp(state.residuals), self.trial.inverse
        if self.trial.system.one_matrix:
            return inverse(descent)
        return conjugate_gradients(state.normal_product, inverse, descent)[0]

    def _solution(self, coefficients: Tensor, errors: Tensor) -> Solution:
        space, converged = self.trial.system.space, errors <= self.case_limit
        fields = space.fields(coefficients.where(converged[:, None], math.nan))
        return Solution(fields, converged, errors, list(space.nodes.free.coords))

    def _finished(self, sample: Sample, rough: Tensor) -> tuple[Tensor, Tensor]:
        """The cases on the finer mesh, and their errors."""
        trial, space = self.trial, self.trial.system.space
        start = space.project(self.survey.trial.system.space.fields(rough))
        finer = iterate(trial, sample, start, max(self.tolerance, self.error / 10))
        state = Linearised(space, trial.solution.state.rows, sample, finer.nan_to_num())
        stays, errors = self._extrapolated(sample, start, finer, state)
        least = max(ROUNDING, float(trial.solution.state.cost.min().sqrt()))
        unmet = stays & (state.cost.sqrt() > LARGE_MISFIT * least)
        solved = errors.isfinite() & ~unmet & checks.stable(trial, state)
        return finer, errors.clamp(min=self.error).where(solved, math.inf)

    def _extrapolated(
        self, sample: Sample, start: Tensor, finer: Tensor, state: Linearised
    ) -> tuple[Tensor, Tensor]:
        """Whether each case's misfit has stayed on the way from `start` to `finer`, and its error there.

        Further refinements would each move it less, by about the ratio by which its misfit has fallen.
        The error is the sum of that series (Aitken, 1926).
        """
        before = Linearised(state.space, state.rows, sample, start)
        ratio = (state.cost / before.cost).sqrt().nan_to_num(0).clamp(max=STAYS)
        return ratio == STAYS, state.space.relative(finer - start, finer) * ratio / (1 - ratio)


def _lengthened(meshes: list[Partition], chosen: list[bool], factor: float) -> list[Partition]:
    longer = rescaled(meshes, factor)
    return [longer[axis] if chosen[axis] else mesh for axis, mesh in enumerate(meshes)]
