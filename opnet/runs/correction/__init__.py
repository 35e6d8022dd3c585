"""An operator's answers, held against the equations: each one's own error, and answers within a tolerance.

Both come from solving each case, only as accurately as the question needs. An ordinary case is solved
quickly, with the operator's answer as its start and as its check. If the two differ by more than the run's
test cases did, or the input is unusual, the case is solved from nothing, with all of the solver's checks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.model.chunks import count_cases
from opnet.planning.facts import solver_tolerance
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.runs.correction.distances import Distances, Ruler
from opnet.runs.correction.ladder import LEAST_STEP, MOST_STEP, STALLED, TIGHTEST, Ladder
from opnet.runs.folder import CASES, StoredRun, open_cases, read_metrics
from opnet.runs.residuals import case_residuals, problem_of
from opnet.runs.solved import Batch, solved_in_batches
from opnet.runs.status import answers_whole_domain, last_answered
from opnet.solvers.solver import FIRST_LOOK, Solution, Solver, Unsolved
from opnet.solvers.superposition import Superposition

#: The only aim for a problem that no solver takes at its usual one. It accepts ten times this error.
ROUGH = 3e-3
#: A distance measures the operator once the solver's error, which errs on the high side, is this share of it.
RESOLVED = 0.75
#: An estimate need only be right to a factor of two, so it counts on less than a quick solve's worst error.
OPTIMISM = 8.0
#: The first solver is this much better than an average case needs.
MARGIN = 1.25
#: A correction gives up once the solver's aim is this far below the tolerance.
DEEPEST = 1e4
#: A case is a surprise at this many times the error of the worst test case.
SURPRISE = 3
#: Unusual inputs are solved so many at a time, to find those that are answered well.
SCREENED = 32
#: An unusual input's answer must be within 5%, less a tenth for the points at which its distance is taken,
#: even if the solver's error is so many times its estimate.
WRONG, DOUBT = 0.045, 2


class Goal(NamedTuple):
    """From the distances, `allowed` gives the solver's error that will do. `finest` is the last aim.

    A quick solve is believed where its distance is `harmless`. It gives the worst error that a case may have,
    which is divided by `optimism`. A case that a rough solver fails on is tried again only if `patient`.
    """

    allowed: Callable[[Tensor], Tensor]
    finest: float
    harmless: float = 0.0
    optimism: float = 1.0
    patient: bool = True


class Estimates(NamedTuple):
    """Each case's error in its worst output, plain and centered, and the solver's. Infinite if unsolved."""

    plain: Tensor
    centered: Tensor
    solver: Tensor


def is_unsolved(run: StoredRun) -> bool:
    """Whether its cases were to be generated, and no solver was accurate enough for that."""
    has_cases = run.config["data"]["train"] or run.history.get("solver")
    return not has_cases and bool(run.history.get("untested"))


def _stalled_at(solver: Solver) -> float:
    """A case with a larger error than this is beyond the solver."""
    return max(STALLED * solver.tolerance, LEAST_STEP * solver.error)


@lru_cache(maxsize=4)
def corrector_of(run: StoredRun) -> Corrector:
    if not (problem := problem_of(run)):
        raise Unsolved("this run has no equations")
    return Corrector(run, problem)


class Corrector:
    """Keeps the solvers that it sets up. Its methods raise `Unsolved` if none takes the problem."""

    def __init__(self, run: StoredRun, problem: Problem) -> None:
        self.run, self.problem = run, problem
        self.finest_aim = ROUGH if is_unsolved(run) else solver_tolerance(run.config["tolerance"])
        self.spans, figures = dict(problem.domain), ["centered", "interpolation", "estimated"]
        if not answers_whole_domain(run):
            self.spans["t"], figures = [self.spans["t"][0], last_answered(run)], figures[1:]
        spread = read_metrics(run.path).get("spread") or {}
        tested = next(filter(None, map(spread.get, figures)), {"mean": FIRST_LOOK, "worst": 0.0})
        self.mean_error, self.worst_error = tested["mean"], tested["worst"]
        self._first_asked: Mapping[str, Tensor] = {}
        self._quick_solver = cache(self._new_quick_solver)

    def estimates(self, inputs: Mapping[str, Tensor], ordinary: Tensor) -> Estimates:
        goal = Goal(lambda distances: RESOLVED * distances, self.finest_aim, optimism=OPTIMISM)
        return self._estimates(self._sample(inputs), ordinary, goal)

    def errors_against(self, inputs: Mapping[str, Tensor], limit: float, covered: bool) -> Tensor:
        """Centered, and only as exact as it takes to say which are within the limit.

        Where the solver's own error leaves room for a wrong answer, a case has the most that it could be.
        """
        sample, ceiling = self._sample(inputs), max(limit, WRONG)

        def allowed(distances: Tensor) -> Tensor:
            room = ((ceiling - distances) / (1 + DOUBT)).clamp(min=ceiling / 20)
            return (RESOLVED * distances).clamp(min=limit).minimum(room.where(distances < limit, torch.inf))

        goal = Goal(allowed, self.finest_aim, limit / 2, OPTIMISM, patient=covered)
        found = self._estimates(sample, torch.full((len(sample),), covered), goal)
        most = found.centered + DOUBT * found.solver
        return found.centered.where(most <= ceiling, most)

    def _estimates(self, sample: Sample, ordinary: Tensor, goal: Goal) -> Estimates:
        found = Estimates(*torch.full((3, len(sample)), torch.inf, dtype=torch.float64))

        def note(attempts: Iterator[tuple[Batch, Distances]]) -> None:
            for batch, distances in attempts:
                centered = distances.centered.maximum(
                    batch.solver.error_shares[:, None] * batch.solution.error
                )
                columns = (centered * distances.shares).amax(0), centered.amax(0), batch.solution.error
                for table, column in zip(found, columns, strict=True):
                    table[batch.cases[batch.kept]] = column[batch.kept]

        need = float(goal.allowed(torch.tensor(self.mean_error, dtype=torch.float64))) / MARGIN
        note(self._ever_finer(sample, ordinary, need, goal, quickly=True))
        note(self._ever_finer(sample, found.solver.isinf(), 1.0, goal, quickly=False))
        return found

    def errors_if_small(self, inputs: Mapping[str, Tensor], limit: float) -> Tensor:
        """Centered, for inputs that are mostly far past the limit. NaN for those not worth solving.

        They are taken in rising order of their residuals, until a whole batch misses the limit.
        """
        order = torch.arange(count_cases(inputs))
        if len(order) > SCREENED and (residuals := case_residuals(self.run, inputs)) is not None:
            order = residuals.argsort()
        errors = torch.full((len(order),), torch.nan, dtype=torch.float64)
        for cases in order.split(SCREENED):
            some = {name: own[cases] for name, own in inputs.items()}
            errors[cases] = self.errors_against(some, limit, covered=False)
            if not (errors[cases] <= limit).any():
                break
        return errors

    def corrected(self, inputs: Mapping[str, Tensor], ordinary: Tensor, tolerance: float) -> Iterator[Batch]:
        """Batches that keep the cases which are within the tolerance."""
        sample, finest = self._sample(inputs), max(TIGHTEST, min(tolerance / DEEPEST, self.finest_aim))
        waiting = torch.ones(len(sample), dtype=torch.bool)
        goal = Goal(partial(torch.full_like, fill_value=tolerance), finest, tolerance)
        # A loose tolerance is no reason for answers that are much worse than the operator's own.
        need = min(tolerance / MARGIN, max(2 * self.mean_error, self.finest_aim))
        for cases, first, quickly in ((ordinary, need, True), (waiting, tolerance / MARGIN, False)):
            for batch, _ in self._ever_finer(sample, cases, first, goal, quickly):
                kept = batch.kept & (batch.solution.error <= tolerance)
                waiting[batch.cases[kept]] = False
                yield batch._replace(kept=kept)

    def _sample(self, inputs: Mapping[str, Tensor]) -> Sample:
        inputs = {name: own.detach().to("cpu", torch.float64) for name, own in inputs.items()}
        self._first_asked = self._first_asked or inputs
        return self.problem.through(inputs)

    @cached_property
    def _source(self) -> Source:
        """For inputs without a family: the run's own cases, or the first question's if those are gone."""
        names, known = [name for name, item in self.problem.inputs.items() if not item.drawable], None
        if names and (self.run.path / CASES).exists():
            cases = open_cases(self.run.path)
            known = cases.train or cases.validation
        inputs = known.inputs if known else self._first_asked
        return Source(self.problem, {name: inputs[name] for name in names})

    @cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self.run.config, self._source, self.finest_aim, self.run.trusted)

    @cached_property
    def _ruler(self) -> Ruler:
        return Ruler(self.run, self._source, self.spans)

    def _ever_finer(
        self, sample: Sample, cases: Tensor, need: float, goal: Goal, quickly: bool
    ) -> Iterator[tuple[Batch, Distances]]:
        """Solutions and their distances from the operator's, until each case has one that meets the goal.

        The first solver's error is `need`. A quick solve that fails or surprises is not kept or repeated.
        """
        waiting, last, unchecked = cases.clone(), None, quickly and goal.optimism == 1
        while waiting.any() and (solver := self._ladder.finer(need, last, goal.finest, unchecked)):
            if last and not (quickly or goal.patient):
                waiting = self._promising(solver, sample, waiting, goal.harmless)
            excess = torch.zeros(len(sample), dtype=torch.float64)
            solve = partial(self._quick_solve, solver, goal.optimism) if quickly else solver.solve
            for batch in solved_in_batches(solver, sample, waiting, solve):
                distances, own = self._ruler.distances(batch, thorough=not quickly), batch.solution.error
                largest = distances.centered.amax(0)
                excess[batch.cases] = (own / goal.allowed(largest)).where(batch.kept, torch.inf)
                if quickly:
                    expected = (SURPRISE * own.clamp(min=self.worst_error)).clamp(min=goal.harmless)
                    kept = batch.kept & (largest <= expected)
                    excess[batch.cases[~kept]], batch = 0, batch._replace(kept=kept)
                elif solver.tolerance <= ROUGH or not goal.patient:
                    excess[batch.cases[own > _stalled_at(solver)]] = 0
                yield batch, distances
            waiting = excess > 1
            need = solver.error / float((LEAST_STEP * excess.max()).clamp(LEAST_STEP, MOST_STEP))
            last, unchecked = solver, False

    @torch.no_grad()
    def _promising(self, solver: Solver, sample: Sample, cases: Tensor, harmless: float) -> Tensor:
        """Less those that the family's resolution falls far short of, and so the operator's too.

        Refining the solver for one of them, such as a jump in a wave, would take its whole budget.
        """
        promising = cases.clone()
        for batch in solved_in_batches(solver, sample, cases, partial(self._correct, solver)):
            promising[batch.cases] = batch.solution.error <= max(_stalled_at(solver), STALLED * harmless)
        return promising

    def _correct(self, solver: Solver, sample: Sample) -> Solution:
        on_cpu = self.run.operator.like.is_cpu
        return solver.correct(sample, self._ruler.answers(sample) if on_cpu else None)

    def _new_quick_solver(self, solver: Solver) -> Callable[[Sample], Solution]:
        correct = partial(self._correct, solver)
        if not (self.run.plan["affine"] and self.problem.inputs):
            return correct
        return Superposition(correct, self.problem, max(solver.error, solver.tolerance / 100) / 10)

    @torch.no_grad()
    def _quick_solve(self, solver: Solver, optimism: float, sample: Sample) -> Solution:
        found = self._quick_solver(solver)(sample)
        if found.mesh:  # Finite elements give each case its likely error, not its worst.
            return found
        return replace(found, error=(found.error / optimism).maximum(found.error.clamp(max=solver.error)))
