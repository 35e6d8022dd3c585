"""A few draws, solved on a mesh that is found on the way: the source of meshes, scales and diagnoses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

import torch

from opnet import plugins
from opnet.errors import UserError
from opnet.fields import Field, Fields, Points
from opnet.numerics.chebyshev import Partition
from opnet.numerics.resolution import resolve
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.problem import Problem
from opnet.problem.scales import Scales, measured
from opnet.problem.source import Source, seeded
from opnet.solvers import counting
from opnet.solvers.collocation import posedness
from opnet.solvers.collocation.discretisation import (
    MOST_UNKNOWNS,
    Discretisation,
    first_guess,
    first_meshes,
    starting_axis,
    unknowns,
    with_waves,
)
from opnet.solvers.collocation.refinement import FEWEST_TERMS, inspect, refine, rescaled
from opnet.solvers.collocation.trial import Trial, iteration_limit
from opnet.solvers.solver import Solver, Unsolved

#: The share of the outputs' spread to which a survey aims to resolve them, and one that only diagnoses.
TOLERANCE, ROUGH_TOLERANCE = 3e-6, 1e-4
#: Draws enough to show a family's scales, and the terms an axis to start with, by the number of coordinates.
DRAWS, FIRST_TERMS = 16, {1: 16, 2: 12, 3: 7, 4: 5}
#: Up to the first of these a solve costs less than its overhead. Past the second, a basis takes too long.
CHEAP_UNKNOWNS, MOST_ON_AN_AXIS = 700, 320
#: Refinement stops after so many rounds, or operations: some seconds.
ROUNDS, BUDGET = 30, 1.5e11
#: Two solves must agree to this share of the outputs' spread to count as converged.
AGREEMENT = 2e-3


class Survey:
    """Solves a few draws on ever finer meshes, until they are resolved or its budget is spent.

    That gives `scales` and `meshes` even where it does not converge. `trial` is its last solve.
    """

    trial: Trial

    def __init__(
        self, source: Source, seed: int, tolerance: float, equations: Sequence[Equation] | None = None
    ) -> None:
        self.source, self.seed, self.tolerance, self.work = source, seed, tolerance, 0.0
        problem = self.problem = replace(source.problem, equations=[*(equations or source.problem.equations)])
        self.sample = source.draw(DRAWS, seeded(seed, "solver"))
        self.nonlinear = bool(structure.nonlinear_term(problem.equations, problem.outputs))
        meshes = first_meshes(problem, FIRST_TERMS[len(problem.domain)])
        self.too_large = unknowns(problem, meshes) > MOST_UNKNOWNS
        if self.too_large:
            meshes = [Partition(ends, [4]) for ends in problem.domain.values()]
            if (least := unknowns(problem, meshes)) > MOST_UNKNOWNS:
                raise UserError(f"The problem has too many outputs: even its scales take {least} unknowns.")
        self.first_meshes = self.meshes = meshes
        start, self.scales = first_guess(problem, meshes, self.sample)
        if self._affordable(wavy := with_waves(problem, meshes, start, self.sample)):
            self.meshes = wavy
        if self.nonlinear and not self.too_large:
            self._explore_nonlinear(start)
        else:
            self._explore(start)
        if not self.trial.finite:
            equation = next(e for e, misfit in self.trial.misfits.items() if not math.isfinite(misfit))
            raise UserError(
                f"Equation '{equation.name}' ({equation.text}) is not finite everywhere in the domain. "
                "Look for a division by zero, or a logarithm, root or power of a negative number."
            )
        #: How far two resolutions are apart on its own draws, as a share of the outputs' spread.
        self.uncertainty = self._compare()
        self.converged = self.uncertainty <= AGREEMENT

    @cached_property
    def other_solver(self) -> Solver | None:
        """One of another kind that passes its checks on these equations, which shows them to be sound."""
        source = replace(self.source, problem=replace(self.problem, reference=None))
        for kind in plugins.implementations("opnet.solvers", Solver):
            with suppress(Unsolved):
                if kind.name != "collocation":
                    return kind(source, self.seed, ROUGH_TOLERANCE)
        return None

    def _explore_nonlinear(self, start: Fields) -> None:
        # A mild evolution in space needs no better start than a flat one.
        if len(self.meshes) > 1 and starting_axis(self.problem) is not None:
            scales = self.scales
            self._solve(start)
            if self.trial.stationary:
                self._explore(self.trial.fields)
                return
            self.scales = scales
        if not self._follow_other_solver():
            self._explore(start)

    def _follow_other_solver(self) -> bool:
        """Start from its answers, if it has any: from a flat guess, a nonlinear solve may stall or stray."""
        problem, meshes = self.problem, self.meshes
        if self.other_solver is None or not (found := self.other_solver.solve(self.sample)).converged.any():
            return False
        solved = found.converged.nonzero()[:, 0]

        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, torch.Tensor]:
            return {field: values[solved] for field, values in found.fields(points, wanted).items()}

        most = min(MOST_UNKNOWNS // len(problem.outputs), MOST_ON_AN_AXIS ** len(meshes))
        meshes, error = resolve(fields, problem.outputs, meshes, found.nodes, AGREEMENT, most)
        self.meshes = [Partition(mesh.breaks, [max(FEWEST_TERMS, n) for n in mesh.terms]) for mesh in meshes]
        self.sample = self.sample.take(solved)
        self.scales = scales = measured(problem, fields, self.meshes)
        if error <= 2 * AGREEMENT:
            self._explore(fields)
        if error > 2 * AGREEMENT or self.trial.distances(fields).mean() > 5 * AGREEMENT:
            # Least squares cannot hold this solution, but its scales are still the right ones.
            self._solve(fields, limit=0)
            self.scales = scales
        return True

    def _solve(self, start: Fields, limit: int | None = None) -> None:
        system = Discretisation(self.problem, self.meshes, self.scales)
        self.trial = Trial.of(system, self.sample, start, self.tolerance, limit)
        self.work += self.trial.work
        if self.trial.finite:
            self.scales = system.measure(self.trial.solution.coefficients)

    def _explore(self, start: Fields) -> None:
        """Solve and refine in turn."""
        for _ in range(ROUNDS):
            self._solve(start)
            trial, start = self.trial, self.trial.fields
            if not trial.finite or self.work > BUDGET:
                return
            if _far_apart(trial.system.scales, self.scales):
                continue  # the equations were weighted by wrong scales
            # A solution that needs many terms is a rough one, and its last digits are not worth their cost.
            tolerance = self.tolerance * min(30, max(1, (trial.size / CHEAP_UNKNOWNS) ** 3))
            pieces = inspect(trial.system.space, trial.solution)
            if self.too_large or all(piece.tail <= tolerance for axis in pieces for piece in axis):
                if trial.stationary:
                    return
                continue
            # Where the mesh would grow too large, a looser tolerance moves terms to where they matter most.
            options = (refine(pieces, tolerance * 2**k) for k in range(36))
            self.meshes = next(filter(self._affordable, options), trial.meshes)
            if self.meshes == trial.meshes or self._hopeless(self.meshes):
                return
        self.meshes = self.trial.meshes

    def _affordable(self, meshes: list[Partition]) -> bool:
        longest = max(sum(mesh.terms) for mesh in meshes)
        return longest <= MOST_ON_AN_AXIS and unknowns(self.problem, meshes) <= MOST_UNKNOWNS

    def _hopeless(self, finer: list[Partition]) -> bool:
        """A linear solve that ran out of iterations would need as many on a finer mesh, which gets fewer."""
        trial, cases = self.trial, len(self.sample)
        fewer = iteration_limit(unknowns(self.problem, finer), cases) < iteration_limit(trial.size, cases) / 2
        return fewer and not (self.nonlinear or trial.stationary)

    def _compare(self) -> float:
        trial = self.trial
        if self.too_large or self.meshes != trial.meshes or trial.solution.stationary.double().mean() < 0.75:
            return math.inf
        coarser = trial.on(rescaled(self.meshes, 0.9), self.tolerance)
        return float(trial.distances(coarser.fields)[trial.solution.stationary].mean())

    def _free_output(self, problem: Problem) -> str | None:
        case = self.sample.take(torch.arange(1))
        fields, scales = self.trial.system.space.fields(self.trial.solution.coefficients[:1]), self.scales
        # Where an output is free, the iteration may have carried it too far for any mesh to show that.
        if not self.converged or self.trial.misfit > (1e-6 if counting.short_axes(problem) else 1e-3):
            fields, scales = first_guess(self.problem, self.first_meshes, case)
        return posedness.free_output(problem, scales, fields, case)

    @cached_property
    def loose(self) -> str | None:
        """An output that least squares cannot fix: it is free, or its changes are lost in rounding."""
        return None if self.too_large else self._free_output(self.problem)

    @cached_property
    def undetermined(self) -> str | None:
        """An output that can change without changing any residual, if there is one."""
        if free := counting.short_output(self.problem, coupled=self.too_large):
            return free
        if not self.loose:
            return None
        # Steep growth and chaos look like freedom, but not early on.
        early = posedness.early_part(self.problem) if self.nonlinear or len(self.meshes) == 1 else None
        return None if (early and not self._free_output(early)) or self.other_solver else self.loose

    @cached_property
    def contradiction(self) -> list[Equation]:
        """Equations that no function meets together, if there are any."""
        problem = self.problem
        if self.too_large:
            return []
        # With nothing to spare, a residual that stays may be only a local minimum, or a damped wave.
        two_point = self.nonlinear and len(problem.domain) == 1 and starting_axis(problem) is None
        if counting.overdetermined(problem) or two_point or self.undetermined:
            unmet = posedness.unmet_equations(self.trial, self.tolerance)
            if unmet and not self.other_solver:
                return unmet
        # Least squares can meet a spare condition in a layer too thin to cost much, which hides a conflict.
        if not (spare := counting.spare_conditions(problem)):
            return []
        others = [equation for equation in problem.equations if equation not in spare]
        without = Survey(self.source, self.seed, ROUGH_TOLERANCE, others)
        if not without.converged or without.undetermined:
            return []
        broken = posedness.broken_conditions(without.trial, spare, without.tolerance)
        return others + broken if broken else []


def _far_apart(first: Scales, second: Scales) -> bool:
    return any(abs(math.log(second.spreads[name] / spread)) > 1.5 for name, spread in first.spreads.items())


_remembered = lru_cache(maxsize=4)(Survey)


def survey(
    source: Source, seed: int, tolerance: float = TOLERANCE, equations: tuple[Equation, ...] | None = None
) -> Survey:
    """The survey of these equations, or of all. It is made once, for the solver and the networks alike."""
    return _remembered(source, seed, tolerance, equations or tuple(source.problem.equations))


def refuse_undetermined(survey: Survey) -> None:
    if survey.undetermined:
        raise posedness.undetermined_error(survey.problem, survey.undetermined)


def refuse_contradiction(survey: Survey) -> None:
    if survey.contradiction:
        names = ", ".join(dict.fromkeys(f"'{equation.name}'" for equation in survey.contradiction))
        raise UserError(
            "The equations contradict each other, or have no solution: no function meets "
            f"{names} together. Look for a condition too many, or a sign; "
            "note that a bare u means u everywhere."
        )
