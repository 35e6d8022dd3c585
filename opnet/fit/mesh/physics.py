"""The equations in the loss of an operator on a mesh: with solved cases, or without any.

Their term is the weak residual of the operator's own answers, at inputs for which nothing is solved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from opnet.fit.mesh.snapshots import MeshAdaptive, MeshSnapshots
from opnet.fit.regression.adaptive import FAMILY_DRAWS, FINER, MOST_ROUNDS, WORTHWHILE, Fit
from opnet.fit.regression.encoding import encode
from opnet.fit.regression.polynomial import fit_polynomial
from opnet.fit.regression.ridge import Targets, fit_linear, linear_error
from opnet.fit.regression.snapshots import Basis
from opnet.model.operator import Operator
from opnet.numerics.chebyshev import chebyshev_table
from opnet.numerics.curved import fields_of
from opnet.numerics.simplices import ElementValues
from opnet.problem.inputs import Sample
from opnet.problem.source import seeded
from opnet.solvers.elements import Elements
from opnet.solvers.elements.weak_residual import WeakResidual
from opnet.solvers.solver import Solution

#: The unseen inputs on which a residual is measured. Each takes a factorisation, so a solid gets one.
UNSEEN = 3
#: Nonlinear equations are not linearised at an answer that is further than this from meeting them.
TRUSTED = 0.05
#: The degrees that are tried without solved cases, the inputs for each term, and the error to aim for.
DEGREES, INPUTS_A_TERM, PHYSICS_GOAL = (1, 2, 3, 5, 8, 12, 18), 1.5, 2e-5
#: The unknowns of all those inputs together, past which no higher degree is tried.
MOST_UNKNOWNS = 2e6


def on_mesh(operator: Operator, sample: Sample) -> ElementValues:
    values = operator.on_mesh(sample.sensors)
    assert values
    return values


def answered(operator: Operator, sample: Sample) -> Solution:
    """An operator's answers in the place of solved cases."""
    mesh, errors = on_mesh(operator, sample), torch.zeros(len(sample), dtype=torch.float64)
    return Solution(fields_of(mesh), errors == 0, errors, [], mesh)


def unseen_residual(solver: Elements, operator: Operator) -> float:
    plane = solver.problem.inputs and len(solver.problem.domain) == 2
    sample = solver.source.draw(UNSEEN if plane else 1, seeded(solver.seed, "residual"))
    return float(WeakResidual(solver.family).linearised(sample, on_mesh(operator, sample)).error.mean())


class MeshHybrid(MeshAdaptive):
    """Least squares on the solved cases and on the residuals, by Gauss-Newton steps from the cases' own fit.

    Preconditioned by its Jacobian, a residual changes as the answer does. So a step is one more regression,
    with a row for each residual, and it squares the error. The solved cases need only give the goal's root.
    `weight` is that of a residual beside a solved case.
    """

    def __init__(
        self,
        solver: Elements,
        solve: Callable[[Sample], Solution],
        affine: bool,
        tolerance: float | None,
        modes: int | None,
        weight: float,
    ) -> None:
        super().__init__(solver, solve, affine, tolerance, modes)
        self.residual, self.weight = WeakResidual(solver.family), weight
        #: The solved cases, once rows of residuals have joined them.
        self.cases = 0

    @property
    def solved(self) -> int:
        return self.cases or super().solved

    def fits(self) -> Iterator[Fit]:
        fit = self._from_solved_cases()
        if fit and not self.problem.inputs:  # The one solved case has no residual either.
            yield fit
        elif fit:
            for _ in range(MOST_ROUNDS):
                fit = self._stepped(fit)
                if self._converged() or self._spent() or self._gain() < WORTHWHILE:
                    break
            yield fit
            yield from self._logarithmic()

    def _from_solved_cases(self) -> Fit | None:
        goal, kernel_goal, most_cases = self.goal, self.kernel_goal, self.most_cases
        self.goal, self.kernel_goal = math.sqrt(goal) / 3, math.sqrt(kernel_goal) / 3
        self.most_cases = most_cases // 2
        fit = next(super().fits(), None)
        self.goal, self.kernel_goal, self.most_cases = goal, kernel_goal, most_cases
        self.cases = self.solved
        return fit

    def _stepped(self, fit: Fit) -> Fit:
        def linearised(sample: Sample) -> Solution:
            found = self.residual.linearised(sample, on_mesh(fit.operator, sample))
            trusted = self.residual.equations.linear | (found.error < TRUSTED)
            return replace(found, converged=found.converged & trusted)

        self.solve.solve, places = linearised, self._places()
        count = max(UNSEEN, min(len(places), self.most_cases - self.attempted))
        added = self.design.filled(places, len(places) + count)[len(places) :]
        self._add(self.problem.at(added, self.generator))
        if fit.branch == "polynomial":
            return Fit(fit.branch, self._polynomial(self._places())[0])
        if fit.branch == "kernel":
            fit, error = self._kernel()
        else:
            basis, targets = self._basis()
            encoding = encode(self._inputs(), self.problem.signature, cut=self.goal)
            error = linear_error(encoding.features, targets)
            fit = Fit(fit.branch, basis.operator(encoding.encoder(), fit_linear(encoding, targets)))
        self.history.append((sum(map(len, self.samples)), error))
        return fit

    def _places(self) -> Tensor:
        """Each row's scalars, from 0 to 1 over their ranges."""
        inputs, count = self._inputs(), sum(map(len, self.samples))
        places = self.design.low.new_full((count, len(self.problem.ranges)), 0.5)
        for column, ((name, _), span) in enumerate(self.problem.ranges.items()):
            if not self.problem.inputs[name].sensors:
                places[:, column] = span.unit(inputs[name])
        return places

    def _basis(self, left_out: float = 0.0) -> tuple[Basis, Targets]:
        basis, targets = super()._basis(left_out)
        weights = torch.full_like(targets.sizes[0], self.weight)
        weights[: self.solved] = 1
        sizes = [own / (weights / weights.mean()).sqrt() for own in targets.sizes]
        return basis, replace(targets, sizes=sizes)


class MeshPhysics(MeshAdaptive):
    """A polynomial in the inputs whose coefficients are fields on the mesh, of higher and higher degree.

    `history` has the number of inputs at which the equations were posed, and the residual on unseen ones.
    """

    def __init__(self, solver: Elements, affine: bool, tolerance: float | None, modes: int | None) -> None:
        super().__init__(solver, self._balanced, affine, tolerance, modes)
        self.elements, self.residual = solver, WeakResidual(solver.family)
        self.goal = self.goal if tolerance or affine else max(self.goal, PHYSICS_GOAL)
        self.most_unknowns = MOST_UNKNOWNS * (4 if tolerance else 1)
        self.terms = torch.ones(1, 1, dtype=torch.float64)
        self.latest: Operator | None = None

    @property
    def solved(self) -> int:
        return 0

    def _balanced(self, sample: Sample) -> Solution:
        start = on_mesh(self.latest, sample) if self.latest else None
        # A round gains a digit or two, so its steps need not go further.
        tolerance = max(self.goal, self.history[-1][1] / 100 if self.history else 0.0) / FINER
        if not (self.history or self.affine) and self.problem.inputs:
            tolerance = TRUSTED / FINER
        terms = torch.linalg.qr(self.terms).Q.numpy()
        return self.residual.balanced(sample, terms, start, max(tolerance, 1e-10))

    def fits(self) -> Iterator[Fit]:
        problem, best = self.problem, None
        if not problem.inputs:
            yield from self._one_case()
            return
        logarithmic = {name: torch.tensor(True) for name in self.wide() if not self.affine}
        family = problem.draw(FAMILY_DRAWS, self.generator).sensors
        encoding = encode(family, problem.signature, logarithmic, cut=max(self.goal, self.solver.error))
        for degree in DEGREES[: 1 if self.affine else None]:
            count = math.ceil(INPUTS_A_TERM * math.comb(encoding.features.shape[1] + degree, degree)) + 2
            if self.history and count * self.residual.equations.size > self.most_unknowns:
                break
            sample = problem.at(self.design.filled(self.design.corners(count // 2), count), self.generator)
            own = replace(encoding, features=encoding.encoder()(sample.sensors))
            self.terms = _polynomials(own.features, degree)
            self.snapshots = MeshSnapshots(problem, self.snapshots.tolerance)
            if not self.snapshots.add(self.solve(sample)).all():
                break
            basis, targets = self._basis()
            branch = (fit_linear if degree == 1 else fit_polynomial)(own, targets)
            self.latest = basis.operator(own.encoder(), branch)
            self.history.append((count, unseen_residual(self.elements, self.latest)))
            residuals = [residual for _, residual in self.history]
            if residuals[-1] == min(residuals) < math.inf:
                best = Fit("linear" if degree == 1 else "polynomial", self.latest)
            if residuals[-1] <= self.goal or min(residuals[-2:]) > min(residuals):
                break
        if best:
            yield best


def _polynomials(features: Tensor, degree: int) -> Tensor:
    """(cases, terms): the products of Chebyshev polynomials up to this total degree."""
    low, high = features.aminmax(dim=0)
    table, axes = chebyshev_table(2 * (features - low) / (high - low) - 1, degree + 1), torch.arange(len(low))
    # One more axis takes up the degrees that are left over.
    choices = torch.tensor(list(combinations_with_replacement(range(len(low) + 1), degree)))
    return table[:, axes, (choices[..., None] == axes).sum(1)].prod(-1)
