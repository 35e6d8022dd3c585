"""The weak residual of an operator's answers, preconditioned so that it has the units of the outputs."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch
from scipy.optimize import NoConvergence, anderson

from opnet.numerics.simplices import ElementValues, lagrange
from opnet.problem.inputs import Sample
from opnet.solvers.elements.discretisation import Case
from opnet.solvers.elements.factors import Factors
from opnet.solvers.elements.family import NEWTON_LIMITS, Family
from opnet.solvers.elements.starts import tour
from opnet.solvers.solver import Solution

#: The steps that are taken with each preconditioner in turn. From rest, the first ones soon go stale.
STEPS = (3, 6, 25, 25)
#: A correction ends with a step of this share of the mesh's error.
CORRECTED = 0.1
#: Anderson's (1965) mixing remembers so many steps, within so many values.
MEMORY, MOST_VALUES = 25, 2**25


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
        cases = list(self.equations.cases(sample))
        states = [self.newton.step(*pair) for pair in zip(cases, self._states(answers), strict=True)]
        found = self._on_mesh(cases, states)
        assert found.mesh
        for case in found.converged.nonzero()[:, 0].tolist():
            old, new = (
                np.stack([own[case].numpy() for own in mesh.values.values()])
                for mesh in (answers, found.mesh)
            )
            sizes = self.family.scales.of_outputs(np.sqrt(new**2 @ self.shares))
            found.error[case] = (np.sqrt((new - old) ** 2 @ self.shares) / sizes).max()
        return found

    def corrected(self, sample: Sample, answers: ElementValues) -> Solution:
        """The solutions next to these answers. Like cases follow each other, and share a Jacobian."""
        cases, starts = list(self.equations.cases(sample)), self._states(answers)
        tolerance = max(CORRECTED * self.family.error, NEWTON_LIMITS[0])
        order = tour(self.family.starts.keys_of(sample))
        states = {i: self.newton.polished(cases[i], starts[i], tolerance) for i in order}
        return self._on_mesh(cases, [states[i] for i in range(len(cases))])

    def balanced(
        self, sample: Sample, terms: np.ndarray, start: ElementValues | None, tolerance: float
    ) -> Solution:
        """The answers `terms @ weights` whose residuals no change of the weights can lower.

        `terms` is (cases, fewer), with orthonormal columns. This is a stochastic Galerkin method, and one
        Jacobian preconditions all cases (Powell and Elman, 2009), so that none is solved by itself.
        """
        cases = list(self.equations.cases(sample))
        weights = terms.T @ np.array(self._states(start) if start else [case.guess for case in cases])
        keys = self.family.starts.keys_of(sample)
        central = int(np.square(keys - keys.mean(0)).sum(1).argmin())
        for steps in STEPS[-2:] if start or self.equations.linear else STEPS:
            self.equations.load(cases[central])
            self.newton.inverse = None  # a new factorisation spoils the last
            if not (inverse := self.equations.factorised(terms[central] @ weights)):
                return self._on_mesh(cases, [None] * len(cases))
            weights, left = self._descended(cases, terms, weights, inverse, steps, tolerance)
            if left <= tolerance:
                break
        return self._on_mesh(cases, list(terms @ weights))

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

        def improved(weights: np.ndarray) -> np.ndarray:
            states = terms @ weights
            for case, state in zip(cases, states, strict=True):
                equations.load(case)
                state[equations.fixed] = case.fixed
                state -= inverse(equations.residuals(state))
            return terms.T @ states

        first = improved(weights)
        sizes = np.array([np.linalg.norm(first[:, block]) for block in equations.blocks])
        scales = self.family.scales.of_unknowns(sizes).repeat([b.stop - b.start for b in equations.blocks])
        best, least = weights, np.inf

        def step(scaled: np.ndarray) -> np.ndarray:
            nonlocal best, least
            change = (improved(scaled * scales) if least < np.inf else first) / scales - scaled
            if (size := float(np.linalg.norm(change))) < least:
                best, least = (scaled + change) * scales, size
            return change

        memory = int(np.clip(MOST_VALUES / weights.size, 2, MEMORY))
        stop = {"maxiter": steps, "f_tol": tolerance, "tol_norm": np.linalg.norm}
        with suppress(NoConvergence, ValueError), np.errstate(all="ignore"):
            anderson(step, weights / scales, alpha=1, w0=1e-5, M=memory, line_search=None, **stop)
        return best, least

    def _states(self, answers: ElementValues) -> list[np.ndarray]:
        simplices, equations = answers.simplices, self.equations
        values = torch.stack(list(answers.values.values()), -1)
        tables = {
            own: lagrange(torch.from_numpy(own.barycentric), simplices.degree) for own in equations.bases
        }

        def state(nodal: torch.Tensor) -> np.ndarray:
            local = nodal[simplices.elements]
            return equations.interpolated(lambda own: own.gather((tables[own] @ local).flatten(0, 1).numpy()))

        return list(map(state, values))

    def _on_mesh(self, cases: list[Case], states: list[np.ndarray | None]) -> Solution:
        answers, missing = self.family.answers, np.full(self.equations.size, np.nan)
        filled = [missing if own is None else own for own in states]
        mesh = answers.on_mesh(self.equations, zip(cases, filled, strict=True))
        converged = torch.stack([own.isfinite().all(1) for own in mesh.values.values()]).all(0)
        errors = torch.full((len(cases),), self.family.error, dtype=torch.float64).where(converged, torch.inf)
        return Solution(answers.fields(mesh), converged, errors, answers.axes, mesh)
