"""An operator's answers, held against the equations: each one's own error, and answers within a tolerance.

Both come from solving each case, only as accurately as the question needs. An ordinary case is solved
quickly, with the operator's answer as its start and as its check. If the two differ by more than the run's
test cases did, or the input is unusual, the case is solved from nothing, with all of the solver's checks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.fields import Field, Points, midpoints
from opnet.model.chunks import count_cases
from opnet.numerics.curved import side_by_side
from opnet.planning.facts import find_solver, solver_tolerance
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source, seeded
from opnet.report.metrics import answer
from opnet.runs.folder import CASES, StoredRun, open_cases, read_metrics
from opnet.runs.quantities import answers_of, answers_on_mesh
from opnet.runs.residuals import case_residuals, problem_of
from opnet.runs.solved import Batch, as_expressions, solved_in_batches
from opnet.runs.status import answers_whole_domain, last_answered
from opnet.solvers.noise import flat_outputs
from opnet.solvers.solver import Solution, Solver, Unsolved
from opnet.solvers.superposition import superposed
from opnet.trust import require_settings

#: The solver's error for a first look at unusual inputs. No solver aims below rounding.
LOOSEST, TIGHTEST = 3e-2, 1e-13
#: The only aim for a problem that no solver takes at its usual one. It accepts ten times this error.
ROUGH = 3e-3
#: A distance measures the operator once the solver's error, which errs on the high side, is this share of it.
RESOLVED = 0.75
#: An estimate need only be right to a factor of two, so it counts on less than a quick solve's worst error.
OPTIMISM = 8.0
#: The first solver is this much better than an average case needs.
MARGIN = 1.25
#: From one solver to the next, the aim falls by a factor in this range. So many are set up to find one.
TIGHTER, SEARCHES = (3.0, 100.0), 3
#: A correction gives up once the solver's aim is this far below the tolerance.
DEEPEST = 1e4
#: A case that a solver leaves this far from its aim has taken all of its budget, and is not solved again.
STALLED = 30
#: A case is a surprise at this many times the error of the worst test case.
SURPRISE = 3
#: Unusual inputs are solved so many at a time, to find those that are answered well.
SCREENED = 32
#: Points at which two answers are compared, by the number of coordinates. On a shape that varies, finding
#: them in each case's mesh would soon cost more than solving it.
POINTS, MOVING_POINTS = {1: 1024, 2: 1024, 3: 4096, 4: 4096}, {2: 400, 3: 2048}
#: An output is zero below this share of its spread on so many draws, and is then measured against that.
ZERO, DRAWS = 1e-9, 16


class Goal(NamedTuple):
    """From the distances, `allowed` gives the solver's error that will do. `finest` is the last aim.

    A quick solve gives the worst error that a case may have. It is divided by `optimism`. A case that a rough
    solver fails on is tried once more only if it is `patient`.
    """

    allowed: Callable[[Tensor], Tensor]
    finest: float
    optimism: float = 1.0
    patient: bool = True


class Distances(NamedTuple):
    """Of the operator's answers from the solver's, (outputs, cases).

    The `centered` ones leave out an output's mean level, as the solver's own error does, and so do not depend
    on its units. Times their `shares`, they are relative to the whole output.
    """

    centered: Tensor
    shares: Tensor


class Estimates(NamedTuple):
    """Each case's error in its worst output, plain and centered, and the solver's. Infinite if unsolved."""

    plain: Tensor
    centered: Tensor
    solver: Tensor


def is_unsolved(run: StoredRun) -> bool:
    """Whether its cases were to be generated, and no solver was accurate enough for that."""
    has_cases = run.config["data"]["train"] or run.history.get("solver")
    return not has_cases and bool(run.history.get("untested"))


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
        tested = next(filter(None, map(spread.get, figures)), {"mean": LOOSEST, "worst": 0.0})
        self.mean_error, self.worst_error = tested["mean"], tested["worst"]
        self._source: Source | None = None
        self._solvers: dict[float, tuple[Solver | None, str]] = {}

    def estimates(
        self, inputs: Mapping[str, Tensor], ordinary: Tensor, enough: float = 0.0, patient: bool = True
    ) -> Estimates:
        """A centered error that is below `enough` is only bounded."""
        sample = self._sample(inputs)
        found = Estimates(*torch.full((3, len(sample)), torch.inf, dtype=torch.float64))
        goal = Goal(
            lambda distances: (RESOLVED * distances).clamp(min=enough), self.finest_aim, OPTIMISM, patient
        )

        def note(attempts: Iterator[tuple[Batch, Distances]]) -> None:
            for batch, distances in attempts:
                centered = distances.centered.maximum(
                    batch.solver.error_shares[:, None] * batch.solution.error
                )
                columns = (centered * distances.shares).amax(0), centered.amax(0), batch.solution.error
                for table, column in zip(found, columns, strict=True):
                    table[batch.cases[batch.kept]] = column[batch.kept]

        need = max(RESOLVED * self.mean_error, enough) / MARGIN
        note(self._ever_finer(sample, ordinary, need, goal, quickly=True))
        note(self._ever_finer(sample, found.solver.isinf(), LOOSEST, goal, quickly=False))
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
            ordinary = torch.zeros(len(cases), dtype=torch.bool)
            errors[cases] = self.estimates(some, ordinary, limit, patient=False).centered
            if not (errors[cases] <= limit).any():
                break
        return errors

    def corrected(self, inputs: Mapping[str, Tensor], ordinary: Tensor, tolerance: float) -> Iterator[Batch]:
        """Batches that keep the cases which are within the tolerance."""
        sample, finest = self._sample(inputs), max(TIGHTEST, min(tolerance / DEEPEST, self.finest_aim))
        waiting = torch.ones(len(sample), dtype=torch.bool)
        goal = Goal(partial(torch.full_like, fill_value=tolerance), finest)
        # A loose tolerance is no reason for answers that are much worse than the operator's own.
        need = min(tolerance / MARGIN, max(2 * self.mean_error, self.finest_aim))
        for cases, first, quickly in ((ordinary, need, True), (waiting, tolerance / MARGIN, False)):
            for batch, _ in self._ever_finer(sample, cases, first, goal, quickly):
                kept = batch.kept & (batch.solution.error <= tolerance)
                waiting[batch.cases[kept]] = False
                yield batch._replace(kept=kept)

    def _sample(self, inputs: Mapping[str, Tensor]) -> Sample:
        inputs = {name: own.detach().to("cpu", torch.float64) for name, own in inputs.items()}
        if self._source is None:
            self._source = Source(self.problem, self._recorded(inputs))
        return self.problem.through(inputs)

    def _recorded(self, asked: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """For inputs without a family: the run's own cases, or the first question's if those are gone."""
        names = [name for name, item in self.problem.inputs.items() if not item.drawable]
        if names and (self.run.path / CASES).exists():
            cases = open_cases(self.run.path)
            asked = known.inputs if (known := cases.train or cases.validation) else asked
        return {name: asked[name] for name in names}

    def _ever_finer(
        self, sample: Sample, cases: Tensor, need: float, goal: Goal, quickly: bool
    ) -> Iterator[tuple[Batch, Distances]]:
        """Solutions and their distances from the operator's, until each case has one that meets the goal.

        The first solver's error is `need`. A quick solve that fails or surprises is not kept or repeated.
        """
        waiting, solver = cases.clone(), None
        while waiting.any() and (solver := self._finer(need, solver, goal.finest)):
            excess = torch.zeros(len(sample), dtype=torch.float64)
            solve = partial(self._quick_solve, solver, goal.optimism) if quickly else solver.solve
            for batch in solved_in_batches(solver, sample, waiting, solve):
                distances, own = self._distances(batch), batch.solution.error
                largest = distances.centered.amax(0)
                excess[batch.cases] = (own / goal.allowed(largest)).where(batch.kept, torch.inf)
                if quickly:
                    expected = (SURPRISE * own.clamp(min=self.worst_error)).maximum(goal.allowed(0 * own))
                    kept = batch.kept & (largest <= expected)
                    excess[batch.cases[~kept]], batch = 0, batch._replace(kept=kept)
                elif solver.tolerance <= ROUGH or not goal.patient:
                    stalled = own > max(STALLED * solver.tolerance, TIGHTER[0] * solver.error)
                    excess[batch.cases[stalled]] = 0
                yield batch, distances
            waiting = excess > 1
            need = solver.error / float((TIGHTER[0] * excess.max()).clamp(*TIGHTER))

    @torch.no_grad()
    def _quick_solve(self, solver: Solver, optimism: float, sample: Sample) -> Solution:
        def correct(some: Sample) -> Solution:
            on_cpu = self.run.operator.like.is_cpu
            return solver.correct(some, answers_on_mesh(self.run, some.sensors) if on_cpu else None)

        if self.run.plan["affine"] and self.problem.inputs:
            found = superposed(correct, self.problem, sample, max(solver.error, solver.tolerance / 100) / 10)
        else:
            found = correct(sample)
        if found.mesh:  # Finite elements give each case its likely error, not its worst.
            return found
        return replace(found, error=(found.error / optimism).maximum(found.error.clamp(max=solver.error)))

    def _finer(self, need: float, last: Solver | None, finest: float) -> Solver | None:
        """A solver whose error is near `need`, or as near as may be. None if it is no better than `last`."""
        if last and last.tolerance <= finest:
            return None
        aim, best, cause = min(need, last.tolerance / TIGHTER[0] if last else LOOSEST), None, ""
        for search in range(SEARCHES):
            # Aims are rounded, so that other questions find the same solvers.
            aim = max(finest, 10 ** (math.floor(2 * math.log10(aim + TIGHTEST)) / 2))
            solver, cause = self._solver(aim)
            if solver:
                best, aim = solver, min(aim, solver.tolerance)
            if aim <= finest or (solver and solver.error <= need):
                break
            if solver:
                aim /= min(max(solver.error / need, TIGHTER[0]), TIGHTER[1])
            else:
                aim = aim / TIGHTER[1] if search < SEARCHES - 2 else min(aim / TIGHTER[1], self.finest_aim)
        if not (best or last):
            raise Unsolved(cause)
        return None if best and last and best.error >= last.error else best

    def _solver(self, aim: float) -> tuple[Solver | None, str]:
        usual, _ = self._solvers.get(self.finest_aim, (None, ""))
        if usual and usual.takes_shapes and aim >= self.finest_aim:
            return usual, ""
        if aim not in self._solvers:
            assert self._source
            try:
                found = own_solver(self.run.config, self._source, aim, self.run.trusted)
            except UserError as error:
                found = None, str(error)
            self._solvers[aim] = found
            if found[0]:
                self._solvers[found[0].tolerance] = found
        return self._solvers[aim]

    @torch.no_grad()
    def _distances(self, batch: Batch) -> Distances:
        solver, _, sample, solution, kept = batch
        if not kept.any():
            return Distances(solution.error[None], torch.ones(1, len(kept)))
        weights, solved, found = self._side_by_side(batch)
        flat = flat_outputs(self.problem, sample.sensors, solved, solver.error)
        rows = []
        for name, true in solved.items():
            (level, usual), known = self._usual[name], (weights * true.isfinite()).flatten(1)
            miss, size, spread = (
                ((own.where(true.isfinite(), 0).flatten(1).square() * known).sum(1) / known.sum(1)).sqrt()
                for own in (found[name] - true, true, true - level)
            )
            if name in flat:
                size = spread = torch.full_like(size, flat[name].size)
            size, spread = (own.where(own > ZERO * usual, usual) for own in (size, spread))
            spread = spread.minimum(size)
            rows.append(
                torch.stack([(miss / spread).nan_to_num(torch.inf, torch.inf), (spread / size).nan_to_num(1)])
            )
        return Distances(*torch.stack(rows, dim=1))

    def _side_by_side(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """The weights of some points, and the solver's and the operator's outputs there."""
        operator, inputs, mesh = self.run.operator, batch.sample.sensors, batch.solution.mesh
        own = answers_on_mesh(self.run, inputs).mesh if mesh and operator.like.is_cpu else None
        if mesh and own and (paired := side_by_side(mesh, own)):
            return paired
        moves = self.problem.shape and self.problem.shape.inputs
        points, weights = batch.solution.rule(
            self.spans, (MOVING_POINTS if moves else POINTS)[len(self.spans)]
        )
        outputs = {name: Field(name, (0,) * len(self.spans)) for name in self.problem.outputs}
        return weights, batch.at(as_expressions(outputs), points), answer(operator, inputs, points, outputs)

    @cached_property
    def _usual(self) -> dict[str, tuple[float, float]]:
        """Each output's mean over a few draws, and its mean deviation from that."""
        assert self._source
        sample = self._source.draw(DRAWS, seeded(0, "sizes"))
        grid = Points(tuple(midpoints(ends, 7) for ends in self.spans.values()), grid=True)
        inside = torch.ones(1, *grid.shape, dtype=torch.bool)
        if self.problem.shape and (held := answers_of(self.run, sample.sensors).contains(grid).cpu()).any():
            inside = held
        figures = {}
        for name, values in answer(self.run.operator, sample.sensors, grid).items():
            own = values.double()[inside.expand_as(values)]
            figures[name] = float(own.nanmean()), float((own - own.nanmean()).abs().nanmean())
        return figures


def own_solver(config: Mapping, source: Source, aim: float | None, trust: bool) -> tuple[Solver | None, str]:
    """One of opnet's solvers, which measure their own error, or failing that the one that `config` names."""
    name, target = config["solver"]["name"], config["solver"]["_target_"]
    own = {"name": "auto" if target or name == "reference" else name, "_target_": None}
    # Collocation remembers its survey of a source, so that is not copied without need.
    plain = source
    if source.problem.reference:
        plain = replace(source, problem=replace(source.problem, reference=None))
    solver, cause = find_solver(Choices({**config, "solver": own}), plain, aim)
    if solver or not (target or source.problem.reference):
        return solver, cause
    require_settings(config, trust)
    return find_solver(Choices(config), source)
