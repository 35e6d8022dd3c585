"""A POD trunk and a closed-form branch from solved cases, which are added until the fit is good enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fit.regression.design import Design, frontier
from opnet.fit.regression.encoding import encode
from opnet.fit.regression.kernel import tuned_kernel
from opnet.fit.regression.polynomial import Cell, Regression, branch_of
from opnet.fit.regression.ridge import MOST_CENTRES, Targets, fit_linear, linear_error
from opnet.fit.regression.screening import DRAWS, suspects
from opnet.fit.regression.snapshots import Basis
from opnet.fit.regression.solved import Snapshots, cut_at_kinks
from opnet.model.branches import Encoder
from opnet.model.operator import Operator
from opnet.model.regressors import LinearBranch
from opnet.numerics.resolution import MOST_NODES
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import seeded
from opnet.solvers.noise import Denoised
from opnet.solvers.solver import Solution, Solver

#: The mean leave-one-out error to aim for. An affine operator's last digits take no more cases, and a
#: kernel's take many.
GOAL, AFFINE_GOAL, KERNEL_GOAL = 1e-6, 1e-8, 3e-5
#: A user's tolerance is aimed below by this factor, with up to so many times the effort.
SAFETY, MORE_EFFORT = 3, 10
#: The trunk is this much finer than the goal, and than the solver's estimate of its error, which is cautious.
FINER = 10
#: A mode is left out while no case has more of it than the mean error over this.
NEGLIGIBLE = 100
#: What the solver may spend, in floating-point operations; and limits on the rounds and on the cases.
BUDGET, MOST_ROUNDS, FEWEST_CASES, MOST_CASES = 1e11, 20, 16, 4000
#: While the error is above this, a dear solver still gives so many cases for each range, up to a limit.
POOR, CASES_A_RANGE, FEWEST_IF_POOR = 1e-4, 48, 96
#: After so many cases a polynomial gives way to other models, unless it is on course for this error.
FAIR_TRIAL, USEFUL = 500, 1e-2
#: A kernel starts with so many cases. Until it is seen, its error falls as this power of their number.
FIRST_KERNEL_CASES, FIRST_PACE = 256, 1.5
#: What the polynomial fits of all rounds may spend.
FIT_BUDGET = 1e11
#: Cases are solved and decomposed so many at a time, and in no more values than this.
BATCH, BATCH_VALUES = 256, 2**24
#: Within this factor of the solver's own error, a round must divide the error by so much.
NOISE, WORTHWHILE = 30, 2.5
#: So many draws show an affine operator's inputs, and it takes so many cases more than their components.
FAMILY_DRAWS, SPARE_CASES = 2000, 8
EPS = torch.finfo(torch.float64).eps


class Fit(NamedTuple):
    branch: str
    operator: Operator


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
        self.solver, self.problem, self.affine = solver, solver.problem, affine
        self.solve = Denoised(solver, solve)
        self.goal = tolerance / SAFETY if tolerance else AFFINE_GOAL if affine else GOAL
        effort = MORE_EFFORT if tolerance else 1
        self.kernel_goal = self.goal if tolerance else KERNEL_GOAL
        self.most_cases = int(min(effort * max(BUDGET / solver.cost, FEWEST_CASES), MOST_CASES))
        self.generator, self.modes = seeded(solver.seed, "design"), modes
        self.design = Design(list(self.problem.ranges.values()), self.generator)
        self.samples: list[Sample] = []
        self.attempted, self.work_left = 0, effort * FIT_BUDGET
        #: After each round, the solved cases and their mean leave-one-out error.
        self.history: list[tuple[int, float]] = []
        start = cut_at_kinks(self.problem, self.problem.domain)
        most_nodes = MOST_NODES // 4 if self.problem.inputs else MOST_NODES
        self.snapshots = Snapshots(
            self.problem.outputs, start, max(self.goal, solver.error) / FINER, most_nodes
        )

    def fits(self) -> Iterator[Fit]:
        """There are none if too few cases can be solved or afforded."""
        if not self.problem.inputs:
            return self._one_case()
        if self.affine:
            return self._linear()
        if any(item.sensors for item in self.problem.inputs.values()):
            return self._over_functions()
        return self._over_scalars()

    @property
    def solved(self) -> int:
        return sum(map(len, self.samples))

    def suspects(self, operator: Operator) -> Tensor:
        """Fresh places at which it breaks the equations. No solved case may have shown what happens there."""
        if self.solver.takes_shapes or self.problem.needs_mesh:  # elements meet no equation point by point
            return self.design.low.new_zeros(0, len(self.problem.ranges))
        places = torch.rand(DRAWS, len(self.problem.ranges), generator=self.generator, dtype=torch.float64)
        return places[suspects(self.problem, operator.double(), self.problem.at(places, self.generator))]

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

    def _basis(self, left_out: float = 0.0) -> tuple[Basis, Targets]:
        basis = self.snapshots.basis(max(left_out, self.snapshots.tolerance), self.modes)
        return basis, Targets(basis.coefficients, basis.sizes, EPS)

    def _polynomial(self, places: Tensor) -> tuple[Operator, list[Cell]]:
        """On the modes that matter beside the last round's error, or on more if the error falls far."""
        error = self.history[-1][1] if self.history else 0.0
        while True:
            left_out = error / NEGLIGIBLE
            basis, targets = self._basis(left_out)
            regression = Regression(places, targets, self.goal)
            cells = regression.cells()
            self.work_left -= regression.work
            error = float(torch.cat([cell.errors for cell in cells]).mean())
            if left_out <= max(error, self.snapshots.tolerance):
                self.history.append((len(places), error))
                return basis.operator(_to_unit_box(self.problem), branch_of(cells)), cells

    def _gain(self) -> float:
        """The factor by which the last round divided the error."""
        errors = [error for _, error in self.history[-2:]]
        return errors[0] / errors[1] if len(errors) > 1 and errors[1] else math.inf

    def _converged(self) -> bool:
        error, noise = self.history[-1][1], max(self.solver.error, self.snapshots.resolution.error)
        return error <= self.goal or (error <= NOISE * noise and self._gain() < WORTHWHILE)

    def _spent(self) -> bool:
        return self._room() <= 0 or self.work_left <= 0

    def _room(self) -> int:
        """The cases that may still be solved. Any later model would spend more on a fit that is this poor."""
        poor = self.history[-1][1] > max(POOR, FINER * self.solver.error)
        fewest = min(CASES_A_RANGE * len(self.problem.ranges), FEWEST_IF_POOR) if poor else 0
        return max(self.most_cases, fewest) - self.attempted

    def _outlook(self, most: int) -> float:
        """The error to expect from `most` cases, at the pace since there were a quarter as many as now."""
        (cases, error), pace = self.history[-1], FIRST_PACE
        then, before = max((own for own in self.history if 4 * own[0] <= cases), default=self.history[0])
        if then < cases and error:
            pace = math.log(before / error, cases / then)
        return error * (cases / most) ** pace

    def _hopeless(self) -> bool:
        """One range never is, since bisection gets past whatever happens in it."""
        tried = len(self.problem.ranges) > 1 and self.solved >= FAIR_TRIAL
        return tried and self._outlook(self.most_cases) > USEFUL

    def _one_case(self) -> Iterator[Fit]:
        if self._add(Sample({})).all():
            basis, _ = self._basis()
            bias = torch.cat(basis.coefficients, dim=1)
            yield Fit("constant", basis.operator(Encoder({}, {}), LinearBranch(0 * bias, bias[0])))

    def _linear(self) -> Iterator[Fit]:
        family = self.problem.draw(FAMILY_DRAWS, self.generator).sensors
        encoding = encode(family, self.problem.signature, cut=max(FINER * self.goal, self.solver.error))
        count = encoding.features.shape[1] * 9 // 8 + SPARE_CASES
        if count > self.most_cases:
            return
        while self._add(self.problem.draw(count, self.generator)).any():
            basis, targets = self._basis()
            features = encoding.encoder()(self._inputs())
            self.history.append((len(features), linear_error(features, targets)))
            if self.history[-1][1] <= GOAL or self._converged() or self._spent() or self._gain() < WORTHWHILE:
                branch = fit_linear(replace(encoding, features=features), targets)
                yield Fit("linear", basis.operator(encoding.encoder(), branch))
                return
            count = min(self.attempted, self._room())

    def _over_functions(self) -> Iterator[Fit]:
        """A kernel on the functions' principal components, with the cases doubled in each round."""
        places, count = self.design.corners(FIRST_KERNEL_CASES // 4), min(FIRST_KERNEL_CASES, self.most_cases)
        most = min(self.most_cases, MOST_CENTRES)
        while True:
            places = self.design.filled(places[:count], count)
            self._add(self.problem.at(places[self.attempted :], self.generator))
            if 2 * self.solved < self.attempted:
                return
            fit, error = self._kernel()
            self.history.append((self.solved, error))
            hopeless = self._outlook(most) > SAFETY * self.kernel_goal
            if error <= self.kernel_goal or hopeless or self.attempted >= most:
                yield fit
                return
            count = min(2 * count, most)

    def _over_scalars(self) -> Iterator[Fit]:
        """A polynomial, with cases added in the cells where it is worst."""
        dimensions, fewest = len(self.problem.ranges), min(max(self.most_cases // 32, 4), BATCH // 4)
        count = min(max(fewest, 3 * dimensions**2 + 6), self.most_cases // 2)
        added = self.design.filled(self.design.corners(count // 2), count)
        places, unsolved, checking, screened = added[:0], added[:0], False, False
        for _ in range(MOST_ROUNDS):
            solved = self._add(self.problem.at(added, self.generator))
            places, unsolved = torch.cat([places, added[solved]]), torch.cat([unsolved, added[~solved]])
            if len(places) < 3:
                return
            operator, cells = self._polynomial(places)
            added, room = frontier(places, unsolved), self._room()
            # Cases must crowd the ends of fresh cells too, or a kink could hide in the gap between two.
            settled, checking = self._converged() and (len(cells) == 1 or checking), self._converged()
            screened = screened and self._converged()
            if settled and not (len(added) or screened or self._spent()):
                added, screened = self.suspects(operator), True
            if self._spent() or self._hopeless() or (settled and not len(added)):
                break
            if not settled:
                added = torch.cat(
                    [added, self.design.refined(cells, places, unsolved, self.goal, fewest, room)]
                )
        yield Fit("polynomial", operator)
        # A kernel makes more of a few cases, unless the answer changes sharply.
        if self.history[-1][1] > self.goal and len(cells) <= 2 and len(places) <= MOST_CENTRES // 2:
            yield self._kernel()[0]

    def _kernel(self) -> tuple[Fit, float]:
        basis, targets = self._basis(self.history[-1][1] / NEGLIGIBLE**2 if self.history else 0.0)
        scalars = [name for name, item in self.problem.inputs.items() if not item.sensors]
        marks = {name: torch.tensor(True) for name in scalars if self.problem.ranges[name, name].log}
        encoding = encode(self._inputs(), self.problem.signature, marks)
        branch, error = tuned_kernel(encoding, targets)
        return Fit("kernel", basis.operator(encoding.encoder(), branch)), error


def _to_unit_box(problem: Problem) -> Encoder:
    means, axes, marks = {}, {}, {}
    for (name, _), span in problem.ranges.items():
        ends = torch.tensor([span.low, span.high], dtype=torch.float64)
        if span.log:
            ends, marks[name] = ends.log(), torch.tensor(True)
        means[name], axes[name] = ends[:1], 1 / ends.diff()[None]
    return Encoder(means, axes, (), marks)
