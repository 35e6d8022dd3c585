"""A POD trunk and a closed-form branch from solved cases, which are added until the fit is good enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opnet.fit.regression.design import first_design, next_design
from opnet.fit.regression.encoding import Encoding, encode
from opnet.fit.regression.polynomial import Cell, branch_of, fit_cells
from opnet.fit.regression.ridge import RidgePath, Targets, fit_kernel, fit_linear
from opnet.fit.regression.snapshots import Basis
from opnet.fit.regression.solved import Snapshots
from opnet.model.branches import Encoder
from opnet.model.operator import Operator
from opnet.model.part import Part
from opnet.model.regressors import LinearBranch
from opnet.numerics.resolution import MOST_NODES, unsplit
from opnet.problem.inputs import Sample
from opnet.problem.ranges import Range, unit_corners
from opnet.problem.source import seeded
from opnet.problem.structure import kinks
from opnet.solvers.solver import Solution, Solver

#: The mean leave-one-out error to aim for. An affine operator's last digits take no more cases.
GOAL, AFFINE_GOAL = 1e-6, 1e-8
#: A user's tolerance is aimed below by this factor, with up to so many times the effort.
SAFETY, MORE_EFFORT = 3, 10
#: The trunk is this much finer than the goal, and than the solver's estimate of its error, which is cautious.
FINER = 10
#: What the solver may spend, in floating-point operations; and limits on the rounds and on the cases.
BUDGET, MOST_ROUNDS, FEWEST_CASES, MOST_CASES = 1.5e11, 16, 16, 3000
#: Cases are solved and decomposed so many at a time, and in no more values than this.
BATCH, BATCH_VALUES = 256, 2**24
#: A range is answered this far beyond each end, so it is learned there too.
MARGIN = 0.02
#: A fit this near to the solver's own error stops once a round no longer halves it.
NOISE = 30
#: Random functions give no better designs, so their cases double only while that divides the error so much.
WORTHWHILE = 2.5
#: So many draws show an affine operator's inputs, and it takes so many cases more than their components.
FAMILY_DRAWS, SPARE_CASES = 2000, 8
EPS = torch.finfo(torch.float64).eps


@dataclass(frozen=True)
class Round:
    """A fit to `cases` solved cases, with the name of its branch and its estimated mean `error`."""

    branch: str
    operator: Operator
    cases: int
    error: float


class Adaptive:
    """`solve` is the solver's own, or a wrapper of it that keeps account. `modes` limits each trunk."""

    def __init__(
        self,
        solver: Solver,
        solve: Callable[[Sample], Solution],
        affine: bool,
        tolerance: float | None = None,
        modes: int | None = None,
    ) -> None:
        self.solver, self.problem, self.solve, self.affine = solver, solver.problem, solve, affine
        self.goal = tolerance / SAFETY if tolerance else AFFINE_GOAL if affine else GOAL
        effort = MORE_EFFORT if tolerance else 1
        self.most_cases = int(min(max(effort * BUDGET / solver.cost, effort * FEWEST_CASES), MOST_CASES))
        self.generator, self.modes = seeded(solver.seed, "design"), modes
        self.samples: list[Sample] = []
        self.attempted = 0
        residuals = [equation.residual for equation in self.problem.equations]
        start = [unsplit(ends, kinks(residuals, name, *ends)) for name, ends in self.problem.domain.items()]
        most_nodes = MOST_NODES // 4 if self.problem.inputs else MOST_NODES
        self.snapshots = Snapshots(
            self.problem.outputs, start, max(self.goal, solver.error) / FINER, most_nodes
        )

    def rounds(self) -> Iterator[Round]:
        """Ever better fits, as a rule. There are none if too few cases can be solved or afforded."""
        if not self.problem.inputs:
            return self._one_case()
        if self.affine:
            return self._linear()
        if any(item.spread is not None for item in self.problem.inputs.values()):
            return self._over_draws()
        return self._over_ranges()

    def _add(self, sample: Sample) -> Tensor:
        """Solve these cases, and say which were solved."""
        solved, rest = [], torch.arange(len(sample))
        while len(rest):
            values = self.snapshots.resolution.points.count * len(self.problem.outputs)
            size = min(BATCH, max(1, BATCH_VALUES // values)) if self.samples else BATCH // 4
            batch, rest = sample.take(rest[:size]), rest[size:]
            solved.append(self.snapshots.add(self.solve(batch)))
            if solved[-1].any():
                self.samples.append(batch.take(solved[-1].nonzero()[:, 0]))
        self.attempted += len(sample)
        return torch.cat(solved)

    def _inputs(self) -> dict[str, Tensor]:
        return {name: torch.cat([own.sensors[name] for own in self.samples]) for name in self.problem.inputs}

    def _basis(self) -> tuple[Basis, Targets]:
        basis = self.snapshots.basis(self.snapshots.tolerance, self.modes)
        return basis, Targets(basis.coefficients, basis.sizes, EPS)

    def _round(self, name: str, encoder: Part, branch: Part, basis: Basis, error: float) -> Round:
        operator = Operator(encoder, branch, basis.trunks, basis.offsets, basis.scales).double()
        return Round(name, operator, len(basis.sizes[0]), max(error, self.snapshots.resolution.error))

    def _finished(self, errors: list[float]) -> bool:
        noise = max(self.solver.error, self.snapshots.resolution.error)
        stalled = len(errors) > 1 and errors[-2] / 2 < errors[-1] <= NOISE * noise
        return errors[-1] <= max(self.goal, noise) or stalled or self.attempted >= self.most_cases

    def _one_case(self) -> Iterator[Round]:
        if self._add(Sample({})).all():
            basis, _ = self._basis()
            bias = torch.cat(basis.coefficients, dim=1)
            yield self._round("constant", Encoder({}, {}), LinearBranch(0 * bias, bias[0]), basis, 0.0)

    def _linear(self) -> Iterator[Round]:
        family = self.problem.draw(FAMILY_DRAWS, self.generator).sensors
        encoding = encode(family, self.problem.signature, cut=max(FINER * self.goal, self.solver.error))
        count, errors = encoding.features.shape[1] * 9 // 8 + SPARE_CASES, []
        while count <= self.most_cases:
            if not self._add(self.problem.draw(count - self.attempted, self.generator)).all():
                return
            basis, targets = self._basis()
            own = replace(encoding, features=encoding.encoder()(self._inputs()))
            branch, error = fit_linear(own, targets), RidgePath(own.features @ own.features.T, targets).error
            errors.append(error)
            yield self._round("linear", encoding.encoder(), branch, basis, error)
            if (
                error <= GOAL
                or self._finished(errors)
                or (len(errors) > 1 and errors[-2] < WORTHWHILE * error)
            ):
                return
            count *= 2

    def _over_draws(self) -> Iterator[Round]:
        errors: list[float] = []
        count = min(BATCH // 2, self.most_cases)
        while 2 * self._add(self.problem.draw(count, self.generator)).sum() > count:
            basis, targets = self._basis()
            encoding = self._encoding()
            cells = fit_cells(encoding.features, targets, self.goal)
            errors.append(_mean_error(cells))
            yield self._round("polynomial", encoding.encoder(), branch_of(cells), basis, errors[-1])
            if self._finished(errors) or (len(errors) > 1 and errors[-2] < WORTHWHILE * errors[-1]):
                yield self._kernel()
                return
            count = min(self.attempted, self.most_cases - self.attempted)

    def _over_ranges(self) -> Iterator[Round]:
        """The cases follow a polynomial in the ranges' numbers, also where a formula hides those."""
        ranges = list(self.problem.ranges.values())
        low, high = torch.tensor([_learned_span(span) for span in ranges], dtype=torch.float64).T
        fewest = min(max(self.most_cases // 32, 4), BATCH // 4)
        count = min(max(fewest, 3 * len(ranges) ** 2 + 6), self.most_cases // 2)
        corners = unit_corners(len(ranges), min(2 ** len(ranges), count // 2))
        added = first_design(low, high, corners, count, self.generator)
        places = unsolved = added[:0]
        errors: list[float] = []
        scalars = not any(item.sensors for item in self.problem.inputs.values())
        confirming = False
        for _ in range(MOST_ROUNDS):
            solved = self._add(self.problem.at(added, self.generator))
            places, unsolved = torch.cat([places, added[solved]]), torch.cat([unsolved, added[~solved]])
            if len(places) < 3:
                return
            basis, targets = self._basis()
            cells = fit_cells(places, targets, self.goal)
            errors.append(_mean_error(cells))
            if scalars:
                yield self._round("polynomial", self._to_unit_box(), branch_of(cells), basis, errors[-1])
            # Cases must crowd the ends of fresh cells too, or a kink could hide in the gap between two.
            if self._finished(errors) and (
                len(cells) == 1 or confirming or self.attempted >= self.most_cases
            ):
                break
            confirming = self._finished(errors)
            room = self.most_cases - self.attempted
            added = next_design(cells, places, unsolved, self.goal, fewest, room, self.generator)
        if not scalars or errors[-1] > FINER * max(self.goal, self.solver.error):
            yield self._kernel()

    def _to_unit_box(self) -> Encoder:
        means, axes, marks = {}, {}, {}
        for (name, _), span in self.problem.ranges.items():
            ends = torch.tensor(span[:2], dtype=torch.float64)
            if span.log:
                ends, marks[name] = ends.log(), torch.tensor(True)
            means[name], axes[name] = ends[:1], 1 / ends.diff()[None]
        return Encoder(means, axes, (), marks)

    def _encoding(self) -> Encoding:
        scalars = {name: span for (name, _), span in self.problem.ranges.items()}
        inputs = self.problem.inputs
        marks = {
            name: torch.tensor(True)
            for name, span in scalars.items()
            if span.log and not inputs[name].sensors
        }
        return encode(self._inputs(), self.problem.signature, marks)

    def _kernel(self) -> Round:
        (basis, targets), encoding = self._basis(), self._encoding()
        return self._round("kernel", encoding.encoder(), fit_kernel(encoding, targets), basis, math.nan)


def _mean_error(cells: list[Cell]) -> float:
    return float(torch.cat([cell.errors for cell in cells]).mean())


def _learned_span(span: Range) -> list[float]:
    """The unit interval with its margins. An end keeps its sign, which the equations may need."""
    beyond = span.at(torch.tensor([-MARGIN, 1 + MARGIN], dtype=torch.float64)).tolist()
    return [-MARGIN if beyond[0] * span.low > 0 else 0.0, 1 + MARGIN if beyond[1] * span.high > 0 else 1.0]
