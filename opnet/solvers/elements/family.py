"""One mesh for all of a problem's cases, refined as far as their number allows, and the cases on it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from opnet.numerics.curved import fields_of
from opnet.numerics.simplices import ElementValues
from opnet.problem.expression import Leaf, Symbol
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source, seeded
from opnet.problem.structure import nonlinear_term, read_by_slopes
from opnet.solvers.elements.answers import Answers, Nodal
from opnet.solvers.elements.coefficients import probe, resolving
from opnet.solvers.elements.conditions import Conditions
from opnet.solvers.elements.discretisation import Case, Discretisation
from opnet.solvers.elements.divergence import System
from opnet.solvers.elements.files import first_mesh
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.motion import stages_for
from opnet.solvers.elements.newton import Newton
from opnet.solvers.elements.norm import Norm
from opnet.solvers.elements.quantities import graded_for_quantities, quantity_errors
from opnet.solvers.elements.refinement import Trial
from opnet.solvers.elements.scales import Scales
from opnet.solvers.elements.solids import Geometry
from opnet.solvers.elements.starts import Starts, tour
from opnet.solvers.solver import Solution, Unsolved


class Effort(NamedTuple):
    """The aim is `slack` times the tolerance. The unknowns are rationed once the error is `enough`.

    No mesh is refined past `largest` unknowns, and none is used whose error is not `accepted`.
    """

    degree: int
    slack: float
    enough: float
    largest: float = 1.5e5
    accepted: float = 1e-2


#: Where one factorisation serves all cases, where each takes one, and where each takes Newton's method.
ONCE, LINEAR, NONLINEAR = Effort(6, 20, 2e-5), Effort(5, 100, 2e-4), Effort(5, 1000, 3e-4)
#: In three dimensions a factorisation costs far more.
SOLID = Effort(5, 100, 5e-3, largest=6e4)
#: By dimension, the unknowns that a first mesh may have. The degree is lowered for that, down to this one.
FIRST_UNKNOWNS, LOWEST_DEGREE = {2: 1e5, 3: 1e4}, 3
#: The operations for all cases on a solid, of which so many only check the mesh or test the surrogate.
SOLID_BUDGET, CHECKING_CASES = 1e11, 70
#: A mesh may have so many unknowns for all the cases that a surrogate is likely to need, within these limits.
UNKNOWNS_IN_ALL, FEWEST_UNKNOWNS, MOST_UNKNOWNS = 1e6, 5e3, 5e4
#: Those cases: so many times the square of the number of ranges, or so many for a random function.
CASES_A_RANGE, CASES_A_FUNCTION = 12, 400
#: No mesh is used that has more unknowns than this.
LIMIT = 400_000
#: On fewer elements than this, the conditions may leave nothing to solve for.
FEWEST_ELEMENTS = 8
#: The worst corner of the ranges may have this many times the error that is aimed for.
WORST = 20
#: The first mesh is tried on corners of the ranges, each later one on the worst cases, and all on draws.
CORNERS, KEPT, DRAWS = 8, 2, 2
#: The error at the point that fixes a pressure's level shifts all of it, so it is refined so many times.
LEVEL_PASSES = 4
#: Cases are shared among this many sets of equations, each with a thread, if each gets so many. It does not
#: follow the number of cores, so that the results do not.
LANES, FEWEST_A_LANE = 2, 3
#: The rounds of refinement, and those after which half of the cases must be solved.
MOST_ROUNDS, BLIND_ROUNDS = 16, 2
#: Newton's tolerance as a share of the mesh's error, and its limits.
NEWTON_SHARE, NEWTON_LIMITS = 0.01, (1e-9, 1e-6)
#: A case is credited with no less than the draws' error over the first of these. Its terms of highest degree
#: count as at least the second share of that error, since smaller ones are not what causes it.
BELOW_DRAWS, LEAST_TAIL = 3.0, 0.1


def _factorised_once(problem: Problem) -> bool:
    if problem.shape and problem.shape.inputs:
        return False
    return not (problem.inputs and read_by_slopes(problem.equations) & {*problem.inputs, *problem.outputs})


def likely_cases(problem: Problem) -> int:
    random = any(item.bases or not item.drawable for item in problem.inputs.values())
    return CASES_A_FUNCTION if random else CASES_A_RANGE * max(1, len(problem.ranges)) ** 2


class Family:
    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        self.source, self.problem, self.tolerance = source, source.problem, tolerance
        self.generator, self.starts = seeded(seed, "solver"), Starts(source, seed)
        sample = source.draw(DRAWS, self.generator)
        if self.problem.ranges and not source.recorded:
            sample = Sample.join([sample, self.problem.corners(self.generator, CORNERS)])

        from_file = self.problem.shape and self.problem.shape.file
        mesh = first_mesh(self.problem) if from_file else Mesh.of(Geometry(self.problem, self._middle()))
        while len(mesh) < FEWEST_ELEMENTS:
            mesh = mesh.refined(np.ones(len(mesh), dtype=bool))
        system = System(self.problem, partial(probe, mesh=mesh, case=sample.take(torch.tensor([0]))))
        self.conditions, self.scales = Conditions(system, mesh), Scales(system, mesh.geometry.length)
        for position, fixed in self.conditions.points:
            for _ in range(LEVEL_PASSES if fixed.name in system.multipliers else 0):
                mesh = mesh.refined(mesh.touching(position))
        mesh = graded_for_quantities(mesh)
        self.effort = self._affordable(self._effort(), mesh)
        corners = self.problem.corners(self.generator) if mesh.geometry.scalars else None
        self.stages = stages_for(mesh, self.effort.degree, corners) if corners else 1
        trial = self._refined(resolving(mesh, sample, self.effort.degree), sample)

        drawn = trial.errors[:DRAWS]
        self.error = float(
            (drawn if np.isfinite(drawn).all() else trial.errors[np.isfinite(trial.errors)]).mean()
        )
        if self.error > self.effort.accepted:
            raise Unsolved(
                f"finite elements leave an error of {self.error:.1%} with {trial.equations.size:,} unknowns"
            )
        self.equations, self.quantity_errors = trial.equations, quantity_errors(trial)
        self.cost = trial.equations.work / len(trial.errors)
        self._calibrate(trial)
        self._adopt(trial)

    def _effort(self) -> Effort:
        problem = self.problem
        if len(problem.domain) == 3:
            return SOLID
        if nonlinear_term(problem.equations, problem.outputs):
            return NONLINEAR if problem.inputs else LINEAR
        return ONCE if _factorised_once(problem) else LINEAR

    def _affordable(self, effort: Effort, mesh: Mesh) -> Effort:
        """With the highest degree, up to its own, at which the mesh has few enough unknowns."""
        # An element's own share of the nodes. In a solid, those on the boundary add a quarter.
        share = (
            len(mesh) * len(self.conditions.system.balances) * (1.25 / 6 if mesh.dimensions == 3 else 1 / 2)
        )
        degree = int((FIRST_UNKNOWNS[mesh.dimensions] / share) ** (1 / mesh.dimensions))
        return effort._replace(degree=min(effort.degree, max(degree, LOWEST_DEGREE)))

    def _most_unknowns(self, trial: Trial, error: float) -> float:
        """Those that a mesh may have, where this one leaves such an error."""
        if error > self.effort.enough:
            return self.effort.largest
        if _factorised_once(self.problem):
            return MOST_UNKNOWNS
        cases, most = likely_cases(self.problem), MOST_UNKNOWNS
        if trial.mesh.dimensions == 3:
            # There the work of a factorisation grows as the square of the unknowns.
            work = (cases + CHECKING_CASES) * trial.equations.work / len(trial.errors)
            most = min(most, trial.equations.size * (SOLID_BUDGET / work) ** 0.5)
        return min(max(UNKNOWNS_IN_ALL / cases, FEWEST_UNKNOWNS), most)

    def _trial(self, mesh: Mesh, last: Trial | None) -> Trial:
        trial = Trial(self.conditions, mesh, self.effort.degree, self.scales, self.stages)
        if last and self.starts.states:
            self.starts.states = last.carried(self.starts.states, trial.equations)
        return trial

    def _adopt(self, trial: Trial) -> None:
        self.lanes, self.answers = [trial.newton], Answers(trial.equations)
        self.newton_tolerance = float(np.clip(NEWTON_SHARE * self.error, *NEWTON_LIMITS))

    def _middle(self) -> dict[Leaf, float]:
        """The inputs on which the shape depends, each at the middle of its range."""
        names = self.problem.shape.inputs if self.problem.shape else []
        half = torch.full((1, len(self.problem.ranges)), 0.5, dtype=torch.float64)
        return {Symbol(name): float(self.problem.at(half, self.generator).sensors[name]) for name in names}

    def _refined(self, mesh: Mesh, sample: Sample) -> Trial:
        effort = self.effort
        goal = min(effort.slack * self.tolerance, effort.accepted / 2)
        trial, causes = self._trial(mesh, None), []
        for rounds in range(1, MOST_ROUNDS + 1):
            if trial.equations.size > LIMIT:
                raise Unsolved(f"its mesh has {trial.equations.size:,} unknowns; the limit is {LIMIT:,}")
            trial.run(sample, self.starts)
            solved = np.isfinite(trial.errors)
            causes.append(trial.cause)
            if solved.mean() < 0.5 and (
                rounds > BLIND_ROUNDS or (trial.cause and trial.cause in causes[:-1])
            ):
                failed = f"{(~solved).sum()} of {len(solved)} cases"
                raise Unsolved(f"finite elements found no solution for {failed}{trial.cause}")
            strict = trial.strict[solved].clip(np.finfo(float).eps)
            error = (
                max(np.exp(np.log(strict).mean()), strict.max() / WORST) if solved.mean() >= 0.5 else np.inf
            )
            growth = self._most_unknowns(trial, error) / trial.equations.size
            if error <= goal or growth < 1.2 or rounds == MOST_ROUNDS:
                break
            if self.problem.inputs:
                worst = torch.from_numpy(np.argsort(-np.where(solved, trial.strict, 0))[:KEPT])
                sample = Sample.join([self.source.draw(DRAWS, self.generator), sample.take(worst)])
            rationed = trial.equations.size * 2 > self._most_unknowns(trial, 0.0)
            mesh = trial.refined(2 * error / (max(goal, effort.enough) if rationed else goal), growth)
            finer = self._trial(mesh, trial)
            finer.sound = trial.sound
            trial = finer
        if not solved.any():
            raise Unsolved(f"finite elements found no solution{trial.cause}")
        return trial

    def _calibrate(self, trial: Trial) -> None:
        """Find the cases' usual level, and how their errors go with their terms of highest degree."""
        self.norm, states = Norm(trial.equations, self.scales.of_unknowns), trial.states()
        self.level = self.norm.level(np.concatenate(list(states.values())).mean(0))
        levels = np.mean([own.means for own in trial.differences.values()], axis=0)
        errors = np.array([trial.differences[i].errors(levels) for i in states])
        tails = np.array([self._tail(own) for own in states.values()])
        usual = np.median(errors / tails[:, None], axis=0).clip(np.finfo(float).tiny)
        self.error_a_tail, self.error_shares = float(usual.max()), torch.from_numpy(usual / usual.max())
        self.usual_error = self.error_a_tail * float(np.median(tails))

    def _tail(self, states: np.ndarray) -> float:
        """The share of the next degree's terms, if they fall off as those up to the highest did."""
        highest = self.norm.highest * np.sqrt(np.square(states).mean(0, keepdims=True))
        share = (self.norm.sizes(highest) / self.norm.variation(states, self.level)).max()
        return float(share + LEAST_TAIL * self.error + np.finfo(float).eps) ** (1 + 1 / self.equations.degree)

    def error_of(self, states: np.ndarray) -> float:
        """A case's own error, against its variation about the usual level."""
        return max(self.error_a_tail * self._tail(states), self.error / BELOW_DRAWS)

    def read(self, equations: Discretisation, case: Case, state: np.ndarray | None) -> Nodal | None:
        if state is None:
            return None
        found = self.answers.read(equations, case, state, self.error_of(state[None]))
        return found if np.isfinite(found.values).all() else None

    def solution(self, cases: Sequence[Nodal | None]) -> Solution:
        mesh, axes = self._joined(cases)
        errors = torch.tensor([own.error if own else np.inf for own in cases], dtype=torch.float64)
        return Solution(fields_of(mesh, bounded=True), errors.isfinite(), errors, axes, mesh)

    def _joined(self, cases: Sequence[Nodal | None]) -> tuple[ElementValues, list[torch.Tensor]]:
        """The cases together, and where on each axis they change fast."""
        return self.answers.on_mesh(cases), self.answers.axes

    def twin(self) -> Discretisation:
        """The same equations again, for another thread."""
        return Discretisation(self.conditions, self.equations.mesh, self.equations.degree, self.stages)

    def solve(self, sample: Sample) -> Solution:
        found: list[Nodal | None] = [None] * len(sample)
        keys = self.starts.keys_of(sample)
        order = np.arange(len(sample)) if self.equations.linear else np.array(tour(keys))
        count = LANES if len(sample) >= LANES * FEWEST_A_LANE else 1
        while len(self.lanes) < count:
            self.lanes.append(Newton(self.twin(), self.scales.of_unknowns))

        def run(newton: Newton, chosen: np.ndarray) -> Starts:
            own, starts = newton.equations, copy.copy(self.starts)
            for i, case in zip(chosen, own.cases(sample.take(torch.from_numpy(chosen))), strict=True):
                state = newton.solve(case, starts.near(keys[i]), self.newton_tolerance)
                found[i] = self.read(own, case, state)
                if state is not None and not own.linear:
                    starts.add(keys[i], state)
            return starts

        with ThreadPoolExecutor(min(count, torch.get_num_threads())) as pool:
            self.starts.join(list(pool.map(run, self.lanes, np.array_split(order, count))))
        return self.solution(found)
