"""A classical solver for any problem file, which finds its own resolution and checks itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import torch

from opnet.errors import UserError
from opnet.fields import Fields
from opnet.numerics.chebyshev import Partition
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.problem import Problem
from opnet.problem.scales import Scales
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation import posedness
from opnet.solvers.collocation.discretisation import (
    MOST_UNKNOWNS,
    Discretisation,
    first_guess,
    first_meshes,
    replaced,
    starting_axis,
    unknowns,
)
from opnet.solvers.collocation.refinement import inspect, refine, rescaled
from opnet.solvers.collocation.trial import Trial, iteration_limit

#: The share of the outputs' spread to which a survey aims to resolve them.
TOLERANCE = 3e-6
FIRST_TERMS = {1: 16, 2: 12, 3: 7, 4: 5}
CHEAP_UNKNOWNS, MOST_ON_AN_AXIS = 700, 320
EXPLORING_BUDGET = 1.5e11
#: Two resolutions must agree to this share of the outputs' spread for the solver to serve as a reference.
AGREEMENT = 2e-3
MARCHING_TOLERANCE, ROUGH_TOLERANCE = 1e-3, 1e-4


class Survey:
    """Solves a few draws on ever finer meshes, until they are resolved or its budget is spent.

    That gives `scales` and `meshes` even where it does not converge. `trial` is its last solve.
    It solves the problem's own equations, or else those given.
    """

    trial: Trial
    meshes: list[Partition]

    def __init__(
        self, source: Source, seed: int, tolerance: float, equations: Sequence[Equation] | None = None
    ) -> None:
        self.source, self.seed, self.tolerance = source, seed, tolerance
        problem = self.problem = replace(
            source.problem, equations=list(equations or source.problem.equations)
        )
        self.sample = source.draw(16, seeded(seed, "solver"))
        self.work = 0.0
        meshes = first_meshes(problem, FIRST_TERMS[len(problem.domain)])
        self.too_large = unknowns(problem, meshes) > MOST_UNKNOWNS
        if self.too_large:
            meshes = [Partition(ends, [4]) for ends in problem.domain.values()]
            if (least := unknowns(problem, meshes)) > MOST_UNKNOWNS:
                raise UserError(f"The problem has too many outputs: even its scales take {least} unknowns.")
        self.first_meshes = meshes
        guess, self.scales = first_guess(problem, meshes, self.sample)
        self.marching = False
        if structure.nonlinear_term(problem.equations, problem.outputs) and not self.too_large:
            meshes, guess = self._march_if_needed(meshes, guess)
        self._explore(meshes, guess)
        if not self.trial.finite:
            equation = next(e for e, misfit in self.trial.misfits.items() if not math.isfinite(misfit))
            raise UserError(
                f"Equation '{equation.name}' ({equation.text}) is not finite everywhere in the domain. "
                "Look for a division by zero, or a logarithm, root or power of a negative number."
            )
        #: How far two resolutions are apart on its own draws, as a share of the outputs' spread.
        self.uncertainty = self._compare()
        self._sharpen()

    @property
    def converged(self) -> bool:
        return self.uncertainty <= AGREEMENT

    def _solve(self, meshes: list[Partition], start: Fields, tolerance: float, brief: bool = False) -> None:
        system = Discretisation(self.problem, meshes, self.scales)
        self.trial = Trial.of(system, self.sample, start, tolerance, brief)
        self.meshes, self.work = meshes, self.work + self.trial.work
        if self.trial.finite:
            self.scales = self.trial.system.measure(self.trial.solution.coefficients)

    def _explore(
        self, meshes: list[Partition], start: Fields, rounds: int = 30, loosest: float = 0.0
    ) -> None:
        """Solve and refine in turn, to the solver's tolerance or to `loosest`."""
        brief = False
        for _ in range(rounds):
            self._solve(meshes, start, max(loosest, self.tolerance), brief)
            struggling, brief = not (brief or self.trial.stationary), False
            trial, start = self.trial, self.trial.fields
            if not trial.finite or self.work > EXPLORING_BUDGET:
                return
            if _far_apart(trial.system.scales, self.scales):
                continue  # the equations were weighted by wrong scales
            # A solution that needs many terms is a rough one, and its last digits are not worth their cost.
            tolerance = max(loosest, self.tolerance * min(30, max(1, (trial.size / CHEAP_UNKNOWNS) ** 3)))
            pieces = inspect(trial.system.space, trial.solution)
            if self.too_large or all(piece.tail <= tolerance for axis in pieces for piece in axis):
                if trial.stationary:
                    return
                continue
            # Where the mesh would grow too large, a looser tolerance moves terms to where they matter most.
            options = (refine(pieces, tolerance * 2**k) for k in range(36))
            self.meshes = meshes = next(filter(self._affordable, options), meshes)
            if meshes == trial.meshes or self._hopeless(meshes):
                return
            # Newton's method crawls on a mesh that is far too coarse, and its last steps change no tail.
            coarse = unknowns(self.problem, meshes) <= CHEAP_UNKNOWNS / 2
            brief = coarse and not (struggling or self.marching or trial.system.linear)
        self.meshes = self.trial.meshes

    def _affordable(self, meshes: list[Partition]) -> bool:
        longest = max(sum(mesh.terms) for mesh in meshes)
        return longest <= MOST_ON_AN_AXIS and unknowns(self.problem, meshes) <= MOST_UNKNOWNS

    def _hopeless(self, finer: list[Partition]) -> bool:
        """A linear solve that ran out of iterations would need as many on a finer mesh, which gets fewer."""
        trial, cases = self.trial, len(self.sample)
        fewer = iteration_limit(unknowns(self.problem, finer), cases) < iteration_limit(trial.size, cases) / 2
        return trial.system.linear and not trial.stationary and fewer

    def _march_if_needed(self, meshes: list[Partition], guess: Fields) -> tuple[list[Partition], Fields]:
        """Lengthen the span of time step by step, since a nonlinear evolution stalls from a poor guess."""
        axis, scales = starting_axis(self.problem), self.scales
        if axis is None:
            return meshes, guess
        if len(meshes) > 1:
            self._solve(meshes, guess, self.tolerance)
            if self.trial.stationary:
                return meshes, self.trial.fields
        self.marching, self.scales = True, scales
        steps, terms = (8, 12) if len(meshes) == 1 else (3, 7)
        whole = meshes[axis]
        reached = Partition(whole.breaks[:1], [])
        for end in _stops(whole, steps):
            longer = Partition([*reached.breaks, end], [*reached.terms, terms])
            self._explore(replaced(meshes, axis, longer), guess, rounds=6, loosest=MARCHING_TOLERANCE)
            meshes, guess = self.meshes, self.trial.fields
            reached = meshes[axis]
        return meshes, guess

    def _compare(self) -> float:
        trial = self.trial
        if self.too_large or self.meshes != trial.meshes or trial.solution.stationary.double().mean() < 0.75:
            return math.inf
        coarser = trial.on(rescaled(self.meshes, 0.9), self.tolerance)
        self.work += coarser.work
        return float(trial.distances(coarser.fields, self.scales)[trial.solution.stationary].mean())

    def _sharpen(self) -> None:
        """A sensitive solution can be far off although its last coefficients are small."""
        while 30 * self.tolerance < self.uncertainty < math.inf and self.work < EXPLORING_BUDGET / 2:
            before, finer = self.uncertainty, rescaled(self.meshes, 1.2)
            if not self._affordable(finer) or unknowns(self.problem, finer) > CHEAP_UNKNOWNS:
                return
            self._solve(finer, self.trial.fields, self.tolerance)
            self.uncertainty = self._compare()
            if self.uncertainty > before / 2:
                return

    @cached_property
    def undetermined(self) -> str | None:
        """An output that can change without changing any residual, if there is one."""
        return None if self.too_large else self._free_output(self.problem)

    @cached_property
    def runaway(self) -> bool:
        """Whether that freedom is only growth: early times are fixed, and rounding swamps late ones."""
        early = posedness.early_part(self.problem)
        # In space, a forgotten boundary condition would hide in a thin layer at early times.
        suspect = len(self.meshes) == 1 or self.trial.misfit > posedness.MET
        return bool(early and suspect and self.undetermined and not self._free_output(early))

    def _free_output(self, problem: Problem) -> str | None:
        case = self.sample.take(torch.zeros(1, dtype=torch.long))
        fields, scales = self.trial.system.space.fields(self.trial.solution.coefficients[:1]), self.scales
        # Where an output is free, the iteration may have carried it too far for any mesh to show that.
        trusted = 1e-6 if posedness.short_of_conditions(problem) else 1e-3
        if not self.converged or self.trial.misfit > trusted:
            fields, scales = first_guess(self.problem, self.first_meshes, case)
        return posedness.free_output(problem, scales, fields, case)

    @cached_property
    def contradiction(self) -> list[Equation]:
        """Equations that no function meets together, if there are any."""
        if self.too_large or self.runaway:
            return []
        if unmet := posedness.unmet_equations(self.trial, self.scales, self.tolerance):
            return unmet
        if not (spare := posedness.spare_conditions(self.problem)):
            return []
        others = [equation for equation in self.problem.equations if equation not in spare]
        without = Survey(self.source, self.seed, ROUGH_TOLERANCE, others)
        if not without.converged or without.undetermined:
            return []
        broken = posedness.broken_conditions(without.trial, spare, without.tolerance)
        return others + broken if broken else []


_remembered = lru_cache(maxsize=4)(Survey)


def survey(
    source: Source, seed: int, tolerance: float = TOLERANCE, equations: tuple[Equation, ...] | None = None
) -> Survey:
    """The survey of these equations, or of all. It is made once, for the solver and the networks alike."""
    return _remembered(source, seed, tolerance, equations or tuple(source.problem.equations))


def refuse_undetermined(survey: Survey) -> None:
    problem = survey.problem
    read = {reading.field.name for equation in problem.equations for reading in equation.readings}
    free = next((name for name in problem.outputs if name not in read), None) or survey.undetermined
    if free is None:
        return
    if free not in read:
        cause = f"No equation that has weight mentions {free}."
    elif survey.runaway:
        raise UserError(
            f"{free} grows so steeply in time that rounding errors swamp it: its start no longer fixes its "
            "end. Shorten the span of t, or take the growth out, as by solving for the logarithm."
        )
    elif short := posedness.short_of_conditions(problem):
        cause = f"{' '.join(short)} Look for a missing condition, or one whose weight is 0."
    else:
        cause = (
            "Each axis has conditions enough, so look for a wrong sign (as in heat that flows backward), "
            "a resonance, or conditions on slopes alone."
        )
    raise UserError(
        f"The equations do not determine {free}: many functions meet them all.\n{cause}\n"
        "Where measurements stand in for a condition, use loss=hybrid with data.train=FILE."
    )


def refuse_contradiction(survey: Survey) -> None:
    if survey.contradiction:
        names = ", ".join(dict.fromkeys(f"'{equation.name}'" for equation in survey.contradiction))
        raise UserError(
            "The equations contradict each other, or have no solution: no function meets "
            f"{names} together. Look for a condition too many, or a sign; "
            "note that a bare u means u everywhere."
        )


def _far_apart(first: Scales, second: Scales) -> bool:
    return any(abs(math.log(second.spreads[name] / spread)) > 1.5 for name, spread in first.spreads.items())


def _stops(mesh: Partition, steps: int) -> list[float]:
    """The ends of the mesh's pieces, and even steps wherever they are not close to one of those."""
    low, high = mesh.breaks[0], mesh.breaks[-1]
    even = torch.linspace(low, high, steps + 1, dtype=torch.float64).tolist()
    apart = [time for time in even if all(abs(time - cut) > (high - low) / 50 for cut in mesh.breaks)]
    return sorted([*mesh.breaks[1:], *apart])
