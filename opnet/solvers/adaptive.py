"""A classical solver for any problem file, which finds its own resolution and checks itself."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Fields, Points, midpoints
from opnet.model.polynomials import Mesh
from opnet.problem import structure
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.scales import Scales
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation import Linearised, Solution, weakest_response
from opnet.solvers.discretisation import Discretisation, first_guess, first_meshes, unknowns
from opnet.solvers.refinement import inspect, refine, rescaled

FIRST_TERMS = {1: 16, 2: 12, 3: 7, 4: 5}
MOST_UNKNOWNS, CHEAP_UNKNOWNS, MOST_ON_AN_AXIS = 5000, 700, 320
# Work is counted in floating-point operations, never read off the clock, so every machine gets one answer.
EXPLORING_BUDGET, ITERATION_OVERHEAD = 1.5e11, 3e7
#: Two resolutions must agree to this share of the outputs' spread for the solver to serve as a reference.
AGREEMENT = 2e-3
MARCHING_TOLERANCE = 1e-3
MIDPOINTS = {1: 101, 2: 101, 3: 24, 4: 10}


def _evolves(problem: Problem) -> bool:
    """Whether it is nonlinear and runs forward from its start, so that early times do not need late ones."""
    if "t" not in problem.domain or not structure.nonlinear_term(problem.equations, problem.outputs):
        return False
    axis, start = list(problem.domain).index("t"), problem.domain["t"][0]
    pins = {reading.pins[axis] for equation in problem.equations for reading in equation.readings}
    return pins == {None, start}


class Solver:
    """Solves a few draws on ever finer meshes, until they are resolved or its budget is spent.

    That gives scales and a resolution even where it does not converge.
    """

    def __init__(self, source: Source, seed: int, tolerance: float) -> None:
        self.problem, self.tolerance = source.problem, tolerance
        self.sample = source.draw(16, seeded(seed, "solver"))
        meshes = first_meshes(self.problem, FIRST_TERMS[len(self.problem.domain)])
        self.too_large = unknowns(self.problem, meshes) > MOST_UNKNOWNS
        if self.too_large:
            meshes = [Mesh(ends, [4]) for ends in self.problem.domain.values()]
            if (least := unknowns(self.problem, meshes)) > MOST_UNKNOWNS:
                raise UserError(f"The problem has too many outputs: even its scales take {least} unknowns.")
        self.work = 0.0
        guess, self.scales = first_guess(self.problem, meshes, self.sample)
        self.start = guess, self.scales
        self.marching = _evolves(self.problem) and not self.too_large
        if self.marching and len(meshes) > 1:
            self._explore(meshes, guess, rounds=1)
            self.marching = not self.solution.settled.all()
        if self.marching:
            meshes, guess = self._march(meshes), self.fields
        self._explore(meshes, guess)
        if not self.solution.misfits.isfinite().all():
            raise UserError(self._not_finite())
        #: How far two resolutions are apart on its own draws, as a share of the outputs' spread.
        self.uncertainty = self._compare()
        # A sensitive solution can be far off although its last coefficients are small.
        while 30 * tolerance < self.uncertainty < math.inf and self.work < EXPLORING_BUDGET / 2:
            before, finer = self.uncertainty, rescaled(self.meshes, 1.2)
            if not self._affordable(finer) or unknowns(self.problem, finer) > CHEAP_UNKNOWNS:
                break
            self._explore(finer, self.fields, rounds=1)
            self.uncertainty = self._compare()
            if self.uncertainty > before / 2:
                break

    def _solve(
        self, meshes: list[Mesh], scales: Scales, start: Fields, sample: Sample, tolerance: float = 0.0
    ) -> tuple[Discretisation, Solution]:
        system = Discretisation(self.problem, meshes, scales)
        begin, size = system.space.project(start), system.space.size
        iteration = ITERATION_OVERHEAD + 4 * size**2 * (len(sample) + 16)
        limit = int(min(150, max(40, EXPLORING_BUDGET / 3 / iteration)))
        solution = system.solve(
            system.rows(start, sample), sample, begin, max(tolerance, self.tolerance) / 10, limit
        )
        self.work += size**3 + solution.iterations * iteration
        return system, solution

    def _explore(self, meshes: list[Mesh], start: Fields, rounds: int = 30, loosest: float = 0.0) -> None:
        """Solve and refine in turn. It leaves the last `system`, its `solution`, and their `scales`."""
        for _ in range(rounds):
            used = self.scales
            self.system, self.solution = self._solve(meshes, used, start, self.sample, loosest)
            if not self.solution.misfits.isfinite().all():
                return
            start, self.scales = self.fields, self.system.measure(self.solution.coefficients)
            if self.work > EXPLORING_BUDGET:
                return
            if any(
                abs(math.log(self.scales.spreads[name] / spread)) > 1.5
                for name, spread in used.spreads.items()
            ):
                continue  # the equations were weighted by wrong scales
            # A solution that needs many terms is a rough one, and its last digits are not worth their cost.
            tolerance = max(
                loosest, self.tolerance * min(30, max(1, (self.system.space.size / CHEAP_UNKNOWNS) ** 3))
            )
            pieces = inspect(self.system.space, self.solution)
            if self.too_large or all(piece.tail <= tolerance for axis in pieces for piece in axis):
                if self.solution.settled.all():
                    return
                continue
            # Where the mesh would grow too large, a looser tolerance moves terms to where they matter most.
            options = (refine(pieces, tolerance * 2**k) for k in range(36))
            if (finer := next(filter(self._affordable, options), meshes)) == meshes:
                return
            meshes = finer

    def _march(self, meshes: list[Mesh]) -> list[Mesh]:
        """Lengthen the span of time step by step, since a nonlinear evolution stalls from a poor guess."""
        axis = list(self.problem.domain).index("t")
        whole, (start, self.scales) = meshes[axis], self.start
        even = torch.linspace(
            whole.breaks[0], whole.breaks[-1], 9 if len(meshes) == 1 else 4, dtype=torch.float64
        )
        gap = (whole.breaks[-1] - whole.breaks[0]) / 50
        ends = sorted(
            [
                *whole.breaks[1:],
                *(t for t in even.tolist() if all(abs(t - cut) > gap for cut in whole.breaks)),
            ]
        )
        reached = Mesh(whole.breaks[:1], [])
        for end in ends:
            meshes = [
                *meshes[:axis],
                Mesh([*reached.breaks, end], [*reached.terms, 12 if len(meshes) == 1 else 7]),
                *meshes[axis + 1 :],
            ]
            self._explore(meshes, start, rounds=6, loosest=MARCHING_TOLERANCE)
            meshes, start = self.meshes, self.fields
            reached = meshes[axis]
        return meshes

    def _marched(self, sample: Sample) -> Tensor:
        """Starting coefficients for more cases, by the same steps on the final mesh."""
        axis = list(self.problem.domain).index("t")
        whole, (start, _) = (
            self.meshes[axis],
            first_guess(self.problem, first_meshes(self.problem, 8), sample),
        )
        for count in range(1, len(whole.terms) + 1):
            meshes = [
                *self.meshes[:axis],
                Mesh(whole.breaks[: count + 1], whole.terms[:count]),
                *self.meshes[axis + 1 :],
            ]
            system, solution = self._solve(meshes, self.system.scales, start, sample, MARCHING_TOLERANCE)
            start = system.space.fields(solution.coefficients)
        return solution.coefficients

    def _affordable(self, meshes: list[Mesh]) -> bool:
        longest = max(sum(mesh.terms) for mesh in meshes)
        return longest <= MOST_ON_AN_AXIS and unknowns(self.problem, meshes) <= MOST_UNKNOWNS

    def _not_finite(self) -> str:
        equation = self.problem.equations[int((~self.solution.misfits.isfinite()).any(0).int().argmax())]
        return (
            f"Equation '{equation.name}' ({equation.text}) is not finite everywhere in the domain. "
            "Look for a division by zero, or a logarithm, root or power of a negative number."
        )

    @property
    def meshes(self) -> list[Mesh]:
        return self.system.meshes

    @property
    def fields(self) -> Fields:
        return self.system.space.fields(self.solution.coefficients)

    def _coarser(self, factor: float, sample: Sample, coefficients: Tensor) -> tuple[Tensor, Solution]:
        """Each case's distance from its solution on fewer terms, over the spread; and that solution."""
        space = self.system.space
        system, coarse = self._solve(
            rescaled(self.meshes, factor), self.system.scales, space.fields(coefficients), sample
        )
        count = MIDPOINTS[len(self.meshes)]
        points = Points(tuple(midpoints(ends, count) for ends in self.problem.domain.values()), grid=True)
        wanted = list(space.values.values())
        ours, theirs = (
            space.fields(coefficients)(points, wanted),
            system.space.fields(coarse.coefficients)(points, wanted),
        )
        distances = [
            (ours[f] - theirs[f]).square().flatten(1).mean(1).sqrt() / self.scales.spreads[f.name]
            for f in wanted
        ]
        return torch.stack(distances).amax(0).nan_to_num(math.inf), coarse

    def _compare(self) -> float:
        if self.too_large or self.solution.settled.double().mean() < 0.75:
            return math.inf
        return float(
            self._coarser(0.9, self.sample, self.solution.coefficients)[0][self.solution.settled].mean()
        )

    @property
    def converged(self) -> bool:
        return self.uncertainty <= AGREEMENT

    @cached_property
    def contradiction(self) -> str | None:
        """Names the equations that stay unmet although the solution no longer changes with the resolution."""
        misfits = self.solution.misfits.mean(0)
        misfit = float(misfits.sum().sqrt())
        if misfit < 2e-3 or self.too_large or not self.solution.settled.all():
            return None
        distance, coarse = self._coarser(0.6, self.sample, self.solution.coefficients)
        if float(coarse.misfits.mean(0).sum().sqrt()) > 1.05 * misfit or distance.mean() > 0.1 * misfit:
            return None
        pairs = zip(self.problem.equations, misfits, strict=True)
        return ", ".join(f"'{equation.name}'" for equation, own in pairs if own > 1e-5 * misfits.sum())

    @cached_property
    def freedom(self) -> str | None:
        """Names an output that can change without changing any residual, if there is one."""
        if self.too_large:
            return None
        case = self.sample.take(torch.zeros(1, dtype=torch.long))
        fields, scales = self.system.space.fields(self.solution.coefficients[:1]), self.scales
        if not self.converged or self.solution.misfits.mean(0).sum().sqrt() > 1e-3:
            fields, scales = first_guess(self.problem, first_meshes(self.problem, 8), case)
        # Unit rates, or the smooth modes of a high-order equation would look free beside the rough ones.
        scales, responses = scales.flat(self.problem), []
        fine = first_meshes(self.problem, {1: 40, 2: 22, 3: 10, 4: 6}[len(self.meshes)])
        while unknowns(self.problem, fine) > MOST_UNKNOWNS / 2 and fine != rescaled(fine, 0.85):
            fine = rescaled(fine, 0.85)
        for meshes in (fine, rescaled(fine, 0.7)):
            system = Discretisation(self.problem, meshes, scales)
            space = system.space
            response, change = weakest_response(
                Linearised(space, system.rows(fields, case), case, space.project(fields))
            )
            responses.append(response)
            if not responses[0] <= 1e-6:
                return None
        # A merely weak mode, as in a stiff system, keeps its response when the mesh changes.
        if responses[0] > (1e-16 if len(fine) == 1 else 1e-11) and responses[0] > responses[1] / 10:
            return None
        shares = [float(part.sum()) for part in (change.square() * space.mass).split(space.sizes, dim=1)]
        return self.problem.outputs[shares.index(max(shares))]

    def affordable_cases(self, budget: float) -> int:
        """About how many more cases fit into this much work."""
        size = self.system.space.size
        iterations = 4 if self.solution.iterations <= 8 and self.system.linear else 150
        return int(budget / (iterations * (4 * size**2 + 3000 * size)))

    def solve(self, sample: Sample, points: Points) -> dict[str, Tensor]:
        """The outputs for more cases. One that does not settle, or is not resolved, is NaN throughout."""
        space, settled = self.system.space, self.solution.settled
        known, solved = self._describe(self.sample)[settled], self.solution.coefficients[settled]
        answers, wanted = solved.new_full((len(sample), space.size), math.nan), self._describe(sample)
        # Like cases share a batch, and so a preconditioner. Each starts from the nearest case solved so far.
        order = torch.cdist(wanted, known).argmin(1).argsort(stable=True)
        for cases in order[:: 8 if len(order) > 256 else 1], order, order:
            retry = self.marching and len(known) > settled.sum() + 0.7 * len(sample)
            for batch in cases[answers[cases, 0].isnan()].split(256):
                if len(batch):
                    own = sample.take(batch)
                    start = (
                        self._marched(own) if retry else solved[torch.cdist(wanted[batch], known).argmin(1)]
                    )
                    answers[batch] = self._settle(own, start)
                    good = batch[answers[batch, 0].isfinite()]
                    known, solved = torch.cat([known, wanted[good]]), torch.cat([solved, answers[good]])
        found = space.fields(answers)(points, list(space.values.values()))
        return {name: found[value] for name, value in space.values.items()}

    def _settle(self, sample: Sample, start: Tensor) -> Tensor:
        """Iterate in short spells, so that the slowest cases do not hold up the rest."""
        rows, tolerance = (
            self.system.rows(self.fields, self.sample),
            max(self.tolerance, self.uncertainty / 10),
        )
        worst = 1e3 * max(float(self.solution.misfits[self.solution.settled].sum(1).max()), self.tolerance**2)
        answers, waiting = torch.full_like(start, math.nan), torch.arange(len(start))
        for limit in (40, 60, 100, 200):
            found = self.system.solve(rows, sample.take(waiting), start, tolerance, limit)
            good = found.settled & (found.misfits.sum(1) < worst)
            answers[waiting[good]] = found.coefficients[good]
            waiting, start = waiting[~found.settled], found.coefficients[~found.settled]
            if not len(waiting):
                break
        return answers

    def _describe(self, sample: Sample) -> Tensor:
        """The cases as vectors, with each input at a like size."""
        parts = [torch.zeros(len(sample), 1, dtype=torch.float64)]
        for name, values in sample.sensors.items():
            size = self.sample.sensors[name].var(0).sum().sqrt()
            parts.append(values.reshape(len(values), -1) / (size or 1.0))
        return torch.cat(parts, dim=1)
