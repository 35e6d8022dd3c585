"""Steady answers on the solver's own mesh, finished by chord steps with Jacobians that are kept."""

from __future__ import annotations

import numpy as np

from opnet.numerics.simplices import ElementValues
from opnet.problem.inputs import Sample
from opnet.solvers.elements.anderson import anderson
from opnet.solvers.elements.answers import Nodal
from opnet.solvers.elements.discretisation import Case
from opnet.solvers.elements.factors import MOST_ENTRIES, Factors
from opnet.solvers.elements.family import NEWTON_LIMITS, Family
from opnet.solvers.solver import Solution

#: A correction ends with a step of this share of the mesh's error, which leaves far less than that.
CORRECTED = 0.5
#: A Jacobian serves the cases whose keys are this near its own. Beyond that it may misjudge a step's size.
REACH = 0.9
#: So many are kept. After that, the nearest has to do.
MOST_KEPT = 6


class Corrections:
    def __init__(self, family: Family) -> None:
        self.family, self.equations = family, family.equations
        # An output such as a stress is as wrong as the unknowns' slopes are.
        self.weights = family.norm.slope_weights if self.equations.system.explicit else family.norm.weights
        self.keys: list[np.ndarray] = []
        self.inverses: list[Factors] = []

    def solve(self, sample: Sample, answers: ElementValues) -> Solution:
        family = self.family
        keys, starts = family.starts.keys_of(sample), family.answers.states(answers.values)
        found: list[Nodal | None] = []
        for case, key, start in zip(self.equations.cases(sample), keys, starts, strict=True):
            found.append(family.read(self.equations, case, self._corrected(case, key, start)))
        return family.solution(found)

    @np.errstate(over="ignore", invalid="ignore")
    def _corrected(self, case: Case, key: np.ndarray, state: np.ndarray) -> np.ndarray | None:
        equations, family = self.equations, self.family
        state[equations.fixed] = case.fixed
        if not (equations.load(case) and (inverse := self._inverse(key, state))):
            return None
        weights = self.weights / equations.spread(family.norm.variation(state[None], family.level))
        tolerance = max(CORRECTED * min(family.usual_error, family.error_of(state[None])), NEWTON_LIMITS[0])
        best, sizes = anderson(
            lambda x: -inverse(equations.residuals(x)), state, lambda _: weights, tolerance
        )
        if sizes[-1] <= tolerance:
            return best
        return family.lanes[0].solve(case, best, family.newton_tolerance)

    def _inverse(self, key: np.ndarray, state: np.ndarray) -> Factors | None:
        """One that suits the case that is loaded."""
        if self.keys:
            distances = np.linalg.norm(np.array(self.keys) - key, axis=1)
            full = len(self.keys) == MOST_KEPT or sum(own.entries for own in self.inverses) > MOST_ENTRIES
            if full or distances.min() < REACH:
                return self.inverses[distances.argmin()]
        if inverse := self.equations.factorised(state, lasting=True):
            self.keys.append(key)
            self.inverses.append(inverse)
        return inverse
