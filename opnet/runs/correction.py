"""An operator's answers, held against the equations: each one's own error, and answers within a tolerance.

Both come from solving each case, only as accurately as the question needs. An ordinary case is solved
quickly, with the operator's answer as its start and as its check. If the two differ by more than the run's
test cases did, or the input is unusual, the case is solved from nothing, with all of the solver's checks.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.fields import Field
from opnet.planning.facts import find_solver, solver_tolerance
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source, seeded
from opnet.report.metrics import answer, even_grid
from opnet.runs.folder import StoredRun, read_metrics
from opnet.runs.quantities import answers_of
from opnet.runs.solved import Batch, as_expressions, solved_in_batches
from opnet.runs.status import answers_whole_domain
from opnet.solvers.noise import flat_outputs
from opnet.solvers.solver import Solution, Solver, Unsolved
from opnet.solvers.superposition import superposed
from opnet.trust import require_settings

#: The solver's aim for a first look at unusual inputs, and the factor from each aim to the next.
LOOSEST, TIGHTER = 1e-2, 100
#: The first aim is this far below the run's mean error for an estimate, and below a correction's tolerance.
ESTIMATE_MARGIN, CORRECTION_MARGIN = 4, 10
#: The aims that a correction tries. None is below rounding.
CORRECTION_TRIES, TIGHTEST = 3, 1e-13
#: A distance measures the operator once the solver's error, which errs on the high side, is this share of it.
RESOLVED = 0.75
#: The error of a quick solve is inferred from other cases, so it must be this far below a tolerance.
QUICK_MARGIN = 3
#: A case is a surprise at this many times the error of the worst test case.
SURPRISE = 3
#: Points at which two answers are compared: on a line or in a plane, and on a mesh or in more coordinates.
FEW_POINTS, MANY_POINTS = 2**10, 2**12
#: An output is zero below this share of its size on so many draws, and is then measured against that size.
ZERO, DRAWS = 1e-9, 16


class Corrector:
    """Keeps the solvers that it sets up. Its methods raise `Unsolved` if none takes the problem.

    `trust` lets it fall back on a solver or a reference that is not opnet's own.
    """

    def __init__(self, run: StoredRun, problem: Problem, trust: bool = False) -> None:
        self.run, self.problem, self.trust = run, problem, trust
        self.usual_aim = solver_tolerance(run.config["tolerance"])
        self.spans, answered = dict(problem.domain), ["interpolation", "extrapolation"]
        if not answers_whole_domain(run):
            end = getattr(run.operator, "horizon", None) or run.plan["record_end"]
            self.spans["t"], answered = [self.spans["t"][0], end], answered[:1]
        spread = read_metrics(run.path).get("spread") or {}
        tested = [spread[span] for span in answered if spread.get(span)]
        self.mean_error = min((own["mean"] for own in tested), default=LOOSEST)
        self.worst_error = max((own["worst"] for own in tested), default=0.0)
        self._source: Source | None = None
        self._solvers: dict[float, tuple[Solver | None, str]] = {}

    def errors(self, inputs: Mapping[str, Tensor], ordinary: Tensor) -> Tensor:
        """Each case's relative error in its worst output; infinite for a case that cannot be solved."""
        sample = self._sample(inputs)
        errors = torch.full((len(sample),), torch.inf, dtype=torch.float64)

        def note(batch: Batch, distances: Tensor, waiting: Tensor) -> None:
            own, last = batch.solution.error, batch.solver.tolerance <= self.usual_aim
            errors[batch.cases[batch.kept]] = distances.maximum(own)[batch.kept]
            waiting[batch.cases[batch.kept & ((own <= RESOLVED * distances) | last)]] = False

        aims, waiting = self._aims(self.mean_error / ESTIMATE_MARGIN, self.usual_aim), ordinary.clone()
        for batch, distances in self._quickly(sample, waiting, aims):
            note(batch, distances, waiting)
        # Those whose quick solve was too coarse go on from there. All others start with a rough look.
        for cases, own in (
            (waiting & errors.isfinite(), aims),
            (errors.isinf(), self._aims(LOOSEST, aims[-1])),
        ):
            for batch in self._in_full(sample, cases, own):
                note(batch, self._distances(batch), cases)
        return errors

    def corrected(self, inputs: Mapping[str, Tensor], ordinary: Tensor, tolerance: float) -> Iterator[Batch]:
        """Batches that keep the cases which are within the tolerance."""
        sample, first = self._sample(inputs), tolerance / CORRECTION_MARGIN
        aims = self._aims(first, max(TIGHTEST, min(first, LOOSEST) / TIGHTER ** (CORRECTION_TRIES - 1)))
        waiting = torch.ones(len(sample), dtype=torch.bool)

        def within(batch: Batch, limit: float) -> Batch:
            kept = batch.kept & (batch.solution.error <= limit)
            waiting[batch.cases[kept]] = False
            return batch._replace(kept=kept)

        for batch, _ in self._quickly(sample, ordinary, aims):
            yield within(batch, tolerance / QUICK_MARGIN)
        for batch in self._in_full(sample, waiting, aims):
            yield within(batch, tolerance)

    @staticmethod
    def _aims(first: float, last: float) -> list[float]:
        aims = [min(first, LOOSEST)]
        while aims[-1] > 2 * last:
            aims.append(aims[-1] / TIGHTER)
        return [*aims[:-1], last]

    def _sample(self, inputs: Mapping[str, Tensor]) -> Sample:
        inputs = {name: own.detach().to("cpu", torch.float64) for name, own in inputs.items()}
        if self._source is None:
            # The first question's cases stand in for the family of an input that has none.
            unknown = {name: inputs[name] for name, item in self.problem.inputs.items() if not item.drawable}
            self._source = Source(self.problem, unknown)
        return self.problem.through(inputs)

    def _quickly(
        self, sample: Sample, cases: Tensor, aims: Sequence[float]
    ) -> Iterator[tuple[Batch, Tensor]]:
        """With the distances from the operator's answers. A surprising one is not kept."""
        if not cases.any():
            return
        solver = next(self._ever_finer(aims))

        def correct(some: Sample) -> Solution:
            return solver.correct(some, answers_of(self.run, some.sensors).fields)

        def by_sums(some: Sample) -> Solution:
            return superposed(correct, some, solver.tolerance / 10)

        affine = self.run.plan["affine"] and self.problem.inputs
        for batch in solved_in_batches(solver, sample, cases, by_sums if affine else correct):
            distances = self._distances(batch)
            expected = distances <= SURPRISE * batch.solution.error.clamp(min=self.worst_error)
            yield batch._replace(kept=batch.kept & expected), distances

    def _in_full(self, sample: Sample, waiting: Tensor, aims: Sequence[float]) -> Iterator[Batch]:
        """Ever more finely, while the caller leaves any case `waiting`."""
        solvers = self._ever_finer(aims)
        while waiting.any() and (solver := next(solvers, None)):
            yield from solved_in_batches(solver, sample, waiting, solver.solve)

    def _ever_finer(self, aims: Sequence[float]) -> Iterator[Solver]:
        last, cause = None, ""
        for aim in aims:
            if last and last.tolerance <= aim:
                continue
            solver, cause = self._solver(aim)
            if solver:
                yield (last := solver)
        if not last:
            raise Unsolved(cause)

    def _solver(self, aim: float) -> tuple[Solver | None, str]:
        usual, _ = self._solvers.get(self.usual_aim, (None, ""))
        if usual and usual.takes_shapes and aim >= self.usual_aim:
            return usual, ""
        if aim not in self._solvers:
            assert self._source
            try:
                found = own_solver(self.run.config, self._source, aim, self.trust)
            except UserError as error:
                found = None, str(error)
            self._solvers[aim] = found
            if found[0]:
                self._solvers[found[0].tolerance] = found
        return self._solvers[aim]

    @torch.no_grad()
    def _distances(self, batch: Batch) -> Tensor:
        """Of the operator's answers from the solver's, relative to those, in each case's worst output."""
        solver, _, sample, solution, kept = batch
        if not kept.any():
            return solution.error
        few = len(self.spans) < 3 and not solution.mesh
        points, weights = solution.rule(self.spans, FEW_POINTS if few else MANY_POINTS)
        outputs = {name: Field(name, (0,) * len(self.spans)) for name in self.problem.outputs}
        solved = batch.at(as_expressions(outputs), points)
        found = answer(self.run.operator, sample.sensors, points, outputs)
        flat = flat_outputs(self.problem, sample.sensors, solved, solver.error) if len(outputs) > 1 else {}
        distances = []
        for name, true in solved.items():
            shares = (weights * true.isfinite()).flatten(1)
            miss = (found[name] - true).nan_to_num(torch.inf).where(true.isfinite(), 0)
            miss, size = (
                ((own.flatten(1).square() * shares).sum(1) / shares.sum(1)).sqrt()
                for own in (miss, true.nan_to_num())
            )
            if name in flat and not flat[name].level:
                size = torch.full_like(size, max(flat[name].size, self._usual_sizes[name]))
            distances.append(
                miss / size.where(size > ZERO * self._usual_sizes[name], self._usual_sizes[name])
            )
        return torch.stack(distances).amax(0).nan_to_num(torch.inf, torch.inf)

    @cached_property
    def _usual_sizes(self) -> dict[str, float]:
        assert self._source
        sample, grid = self._source.draw(DRAWS, seeded(0, "sizes")), even_grid(self.run.signature, 7)
        found = answer(self.run.operator, sample.sensors, grid)
        return {
            name: float(own.abs().nanmedian()) or float(own.abs().nanmean()) or 1.0
            for name, own in found.items()
        }


def own_solver(config: Mapping, source: Source, aim: float | None, trust: bool) -> tuple[Solver | None, str]:
    """One of opnet's solvers, which measure their own error, or failing that the one that `config` names."""
    named = config["solver"]
    own = {
        "name": "auto" if named["_target_"] or named["name"] == "reference" else named["name"],
        "_target_": None,
    }
    plain = replace(source, problem=replace(source.problem, reference=None))
    solver, cause = find_solver(Choices({**config, "solver": own}), plain, aim)
    if solver or not (named["_target_"] or source.problem.reference):
        return solver, cause
    require_settings(config, trust)
    return find_solver(Choices(config), source)
