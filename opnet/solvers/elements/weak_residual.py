"""The weak residual of an operator's answers, preconditioned so that it has the units of the outputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opnet.numerics.simplices import ElementValues
from opnet.problem.inputs import Sample
from opnet.solvers.elements.anderson import anderson
from opnet.solvers.elements.discretisation import Case
from opnet.solvers.elements.factors import Factors
from opnet.solvers.elements.family import Family
from opnet.solvers.solver import Solution

#: The steps that are taken with each preconditioner in turn. From rest, the first ones soon go stale.
STEPS = (3, 6, 25, 25)


class WeakResidual:
    def __init__(self, family: Family) -> None:
        self.family, self.newton, self.equations = family, family.lanes[0], family.lanes[0].equations
        elements = family.answers.simplices.elements.numpy()
        areas = np.bincount(elements.ravel(), self.equations.mesh.volumes.repeat(elements.shape[1]))
        self.shares = areas / areas.sum()

    def linearised(self, sample: Sample, answers: ElementValues) -> Solution:
        """The answers less their residuals, each preconditioned by its own Jacobian.

        `error` is the relative size of that change, in the output where it is largest.
        """
        cases, starts = list(self.equations.cases(sample)), self.family.answers.states(answers.values)
        states = [self.newton.step(*pair) for pair in zip(cases, starts, strict=True)]
        found = self._solution(cases, states)
        assert found.mesh
        for case in found.converged.nonzero()[:, 0].tolist():
            old, new = (
                np.stack([own[case].numpy() for own in mesh.values.values()])
                for mesh in (answers, found.mesh)
            )
            sizes = self.family.scales.of_outputs(np.sqrt(new**2 @ self.shares))
            found.error[case] = (np.sqrt((new - old) ** 2 @ self.shares) / sizes).max()
        return found

    def balanced(
        self, sample: Sample, terms: np.ndarray, start: ElementValues | None, tolerance: float
    ) -> Solution:
        """The answers `terms @ weights` whose residuals no change of the weights can lower.

        `terms` is (cases, fewer), with orthonormal columns. This is a stochastic Galerkin method, and one
        Jacobian preconditions all cases (Powell and Elman, 2009), so that none is solved by itself.
        """
        cases = list(self.equations.cases(sample))
        starts = self.family.answers.states(start.values) if start else np.array([own.guess for own in cases])
        weights = terms.T @ starts
        keys = self.family.starts.keys_of(sample)
        central = int(np.square(keys - keys.mean(0)).sum(1).argmin())
        for steps in STEPS[-2:] if start or self.equations.linear else STEPS:
            self.equations.load(cases[central])
            self.newton.inverse = None  # a new factorisation spoils the last
            if not (inverse := self.equations.factorised(terms[central] @ weights)):
                return self._solution(cases, [None] * len(cases))
            weights, left = self._descended(cases, terms, weights, inverse, steps, tolerance)
            if left <= tolerance:
                break
        return self._solution(cases, list(terms @ weights))

    def _descended(
        self,
        cases: list[Case],
        terms: np.ndarray,
        weights: np.ndarray,
        inverse: Factors,
        steps: int,
        tolerance: float,
    ) -> tuple[np.ndarray, float]:
        """The best weights of so many steps, and the size of their next step."""
        equations = self.equations

        def chord(flat: np.ndarray) -> np.ndarray:
            states = terms @ flat.reshape(weights.shape)
            for case, state in zip(cases, states, strict=True):
                equations.load(case)
                state[equations.fixed] = case.fixed
                state -= inverse(equations.residuals(state))
            return (terms.T @ states).ravel() - flat

        def weigh(step: np.ndarray) -> np.ndarray:
            first = weights + step.reshape(weights.shape)
            sizes = np.array([np.linalg.norm(first[:, block]) for block in equations.blocks])
            return np.tile(1 / equations.spread(self.family.scales.of_unknowns(sizes)), len(weights))

        best, sizes = anderson(chord, weights.ravel(), weigh, tolerance, steps)
        return best.reshape(weights.shape), min(sizes)

    def _solution(self, cases: list[Case], states: Sequence[np.ndarray | None]) -> Solution:
        pairs = zip(cases, states, strict=True)
        return self.family.solution([self.family.read(self.equations, *pair) for pair in pairs])
