"""A classical solver for any problem file, which finds its own resolution and checks itself."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Fields, Points
from opnet.model.polynomials import Mesh
from opnet.problem.inputs import Sample
from opnet.problem.scales import Scales
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation import Linearised, Solution, weakest_response
from opnet.solvers.discretisation import Discretisation, first_guess, first_meshes, unknowns
from opnet.solvers.refinement import inspect, refine, rescaled

FIRST_TERMS = {1: 16, 2: 12, 3: 8, 4: 5}
MOST_UNKNOWNS, MOST_ON_AN_AXIS = 5000, 320
# Work is counted in floating-point operations, never read off the clock, so every machine gets one answer.
EXPLORING_BUDGET, ITERATION_OVERHEAD = 1.5e11, 3e7
#: Two resolutions must agree to this share of the outputs' spread for the solver to serve as a reference.
AGREEMENT = 1e-3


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
        self._explore(meshes)

    def _solve(
        self, meshes: list[Mesh], scales: Scales, start: Fields, sample: Sample
    ) -> tuple[Discretisation, Solution]:
        system = Discretisation(self.problem, meshes, scales)
        begin, size = system.space.project(start), system.space.size
        iteration = ITERATION_OVERHEAD + 4 * size**2 * (len(sample) + 16)
        limit = int(min(1500, max(40, EXPLORING_BUDGET / 3 / iteration)))
        solution = system.solve(system.rows(start, sample), sample, begin, self.tolerance / 10, limit)
        self.work += size**3 + solution.iterations * iteration
        return system, solution

    def _explore(self, meshes: list[Mesh]) -> None:
        fields, scales = first_guess(self.problem, meshes, self.sample)
        for _ in range(30):
            self.system, self.solution = self._solve(meshes, scales, fields, self.sample)
            space, coefficients = self.system.space, self.solution.coefficients
            if not self.solution.misfits.isfinite().all():
                raise UserError(self._not_finite())
            fields, used, scales = space.fields(coefficients), scales, self.system.measure(coefficients)
            self.scales = scales
            if self.work > EXPLORING_BUDGET:
                break
            if any(abs(math.log(scales.spreads[name] / used.spreads[name])) > 1.5 for name in used.spreads):
                continue  # the equations were weighted by wrong scales
            pieces = inspect(space, coefficients)
            if self.too_large or all(piece.tail <= self.tolerance for axis in pieces for piece in axis):
                break
            options = (refine(pieces, self.tolerance, share) for share in (0.03, 0.3, 0.99))
            if not (finer := next(filter(self._affordable, options), None)):
                break
            meshes = finer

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
        """Each case's distance from its solution on fewer terms, as a share of the spread; and that solution."""
        space = self.system.space
        system, coarse = self._solve(
            rescaled(self.meshes, factor), self.system.scales, space.fields(coefficients), sample
        )
        difference = space.project(system.space.fields(coarse.coefficients)) - coefficients
        distances = [part.sum(1) for part in (difference.square() * space.mass).split(space.sizes, dim=1)]
        return torch.stack(distances).amax(0).sqrt().nan_to_num(math.inf), coarse

    @cached_property
    def uncertainty(self) -> float:
        """How far two resolutions are apart on its own draws."""
        if self.too_large or self.solution.settled.double().mean() < 0.75:
            return math.inf
        return float(
            self._coarser(0.85, self.sample, self.solution.coefficients)[0][self.solution.settled].mean()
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
        # Unit rates, or the smooth modes of a high-order equation would look free beside the rough ones.
        scales, case = self.scales.flat(self.problem), self.sample.take(torch.zeros(1, dtype=torch.long))
        fields, responses = self.system.space.fields(self.solution.coefficients[:1]), []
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
            if responses[0] > 1e-6:
                return None
        # A merely weak mode, as in a stiff system, keeps its response when the mesh changes.
        if responses[0] > 1e-11 and responses[0] > responses[1] / 10:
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
        rows = self.system.rows(self.fields, self.sample)
        known, solved = self._describe(self.sample)[settled], self.solution.coefficients[settled]
        answers = solved.new_full((len(sample), space.size), math.nan)
        worst = 1e3 * max(float(self.solution.misfits[settled].sum(1).max()), self.tolerance**2)
        waiting, wanted = torch.arange(len(sample)), self._describe(sample)
        # Each case starts from the nearest solved one, so small batches go first, and failures get a second try.
        for attempt in range(2):
            sizes = [64] if len(waiting) > 128 and not attempt else []
            for batch in waiting.tensor_split([*sizes, *range(320, len(waiting), 256)]):
                start = solved[torch.cdist(wanted[batch], known).argmin(1)]
                found = self.system.solve(
                    rows, sample.take(batch), start, max(self.tolerance, self.uncertainty / 30)
                )
                good = found.settled & (found.misfits.sum(1) < worst)
                answers[batch[good]] = found.coefficients[good]
                known, solved = (
                    torch.cat([known, wanted[batch[good]]]),
                    torch.cat([solved, found.coefficients[good]]),
                )
            waiting = answers[:, 0].isnan().nonzero()[:, 0]
            if not len(waiting):
                break
        found_fields = space.fields(answers)(points, list(space.values.values()))
        return {name: found_fields[value] for name, value in space.values.items()}

    def _describe(self, sample: Sample) -> Tensor:
        """The cases as vectors, with each input at a like size."""
        parts = [torch.zeros(len(sample), 1, dtype=torch.float64)]
        for name, values in sample.sensors.items():
            size = self.sample.sensors[name].var(0).sum().sqrt()
            parts.append(values.reshape(len(values), -1) / (size or 1.0))
        return torch.cat(parts, dim=1)
