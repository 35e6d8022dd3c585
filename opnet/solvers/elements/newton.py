"""Newton's method with a Jacobian that is kept while it serves, and continuation where that fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from opnet.solvers.elements.anderson import anderson
from opnet.solvers.elements.discretisation import Case, Discretisation
from opnet.solvers.elements.factors import Factors

#: A fresh Jacobian that leaves this share of the step means that the start was too far off.
STALLED = 0.9
#: The factorisations that one stage of continuation may take, and all stages from one start.
STAGE_FACTORISATIONS, MOST_FACTORISATIONS = 10, 80
#: The accuracy of the stages before the last, and the shortest of them.
ROUGH, SHORTEST = 1e-2, 1e-4
#: A step that stalls below this size is rounding.
ROUNDING = 1e-7
#: The share of a change in the fixed values over which the residual's slope is taken.
NUDGE = 1e-6
#: The uniform values that are tried for an unknown that no condition fixes.
LEVELS = np.geomspace(1e-4, 1e6, 31)


class Newton:
    """`scales` gives the size of each unknown, by which steps are measured, from their mean squares."""

    def __init__(self, equations: Discretisation, scales: Callable[[np.ndarray], np.ndarray]) -> None:
        self.equations, self.scales = equations, scales
        self.inverse: Factors | None = None
        self.factorisations = 0

    @np.errstate(over="ignore", invalid="ignore")
    def solve(self, case: Case, near: np.ndarray | None, tolerance: float) -> np.ndarray | None:
        """The state that solves a case, from one `near` it if there is one. None if it is not found."""
        equations = self.equations
        if equations.linear:
            return self.step(case, None)
        if not equations.load(case):
            return None
        self.factorisations = 0
        if near is not None and (state := self._continued(case, near, tolerance)) is not None:
            return state
        for start in self._starts(case):
            self.inverse, self.factorisations = equations.factorised(start), 0
            if self.inverse and (state := self._continued(case, start, tolerance)) is not None:
                return state
        return None

    def _starts(self, case: Case) -> Iterator[np.ndarray]:
        system = self.equations.system
        if system.problem.guess or not (system.degenerate or self._adrift(case.guess)):
            yield case.guess
        yield self._level(case)

    def _adrift(self, state: np.ndarray) -> bool:
        """Whether nothing holds some unknown at this state. Rounding would then decide the first step."""
        equations = self.equations
        if all(equations.fixed[block].any() for block in equations.blocks[: len(equations.system.primary)]):
            return False
        factors = equations.factorised(state)
        return factors is None or len(factors.undetermined()) > 0

    def step(self, case: Case, start: np.ndarray | None) -> np.ndarray | None:
        """One step with the exact Jacobian, which solves a linear problem."""
        equations = self.equations
        if not equations.load(case):
            return None
        state = np.zeros(equations.size) if start is None else start.copy()
        state[equations.fixed] = case.fixed
        if not (self.inverse and equations.one_matrix):
            self.inverse = equations.factorised(state)
        if not self.inverse:
            return None
        # The Jacobian leaves out how a net flow is spread, and a second step makes up for that.
        for _ in range(2 if equations.levelled else 1):
            state -= self.inverse(equations.residuals(state))
        return state if np.isfinite(state).all() else None

    def _level(self, case: Case) -> np.ndarray:
        """A uniform state, for equations that are singular at zero, as radiation is.

        Each unknown is at its largest fixed value, or else just past where its equation balances as a whole.
        """
        equations = self.equations
        given, state = np.zeros((2, equations.size))
        given[equations.fixed] = case.fixed
        for own in equations.uniform:
            state[own] = max(given[own], key=abs) or 1.0
        for own in equations.uniform:
            signs: set[float] = set()
            for level in () if equations.fixed[own].any() else (*LEVELS, 1.0):
                state[own] = level
                signs.add(np.sign(equations.residuals(state)[own].sum()))
                if {-1.0, 1.0} <= signs:
                    break
        return state

    def _continued(self, case: Case, start: np.ndarray, tolerance: float) -> np.ndarray | None:
        """Newton's homotopy, which from rest raises the loads and the fixed values together."""
        equations = self.equations
        unmet = equations.residuals(start)
        state, reached, stride = start, 0.0, 1.0
        while reached < 1:
            if stride < SHORTEST or self.factorisations > MOST_FACTORISATIONS or not np.isfinite(unmet).all():
                return None
            share = min(1.0, reached + stride)
            change = np.zeros(equations.size)
            change[equations.fixed] = (share - reached) * (case.fixed - start[equations.fixed])
            found = self._stage(state, change, (1 - share) * unmet, tolerance if share == 1 else ROUGH)
            if found is None:
                self.inverse, stride = None, (share - reached) / 4
            else:
                state, reached, stride = found, share, 2 * stride
        return state

    def _renew(self, state: np.ndarray) -> None:
        self.inverse = self.equations.factorised(state)
        self.factorisations += 1

    def _stage(
        self, state: np.ndarray, change: np.ndarray, offset: np.ndarray, tolerance: float
    ) -> np.ndarray | None:
        equations = self.equations
        if not self.inverse:
            self._renew(state)
        if self.inverse and change.any():
            # New fixed values are spread by the linearised equations, and so make no steep layer.
            before = equations.residuals(state)
            slope = (equations.residuals(state + NUDGE * change) - before) / NUDGE
            state = state + change - self.inverse(before + slope - offset)
        for renewals in range(STAGE_FACTORISATIONS):
            if not self.inverse:
                return None
            state, first, last = self._accelerated(self.inverse, state, offset, tolerance)
            stalled = renewals > 0 and not last < STALLED * first
            if last <= tolerance or (stalled and last <= ROUNDING):
                return state
            if stalled:
                return None
            self._renew(state)
        return None

    def _accelerated(
        self,
        inverse: Factors,
        state: np.ndarray,
        offset: np.ndarray,
        tolerance: float,
    ) -> tuple[np.ndarray, float, float]:
        """The best state, the first step's size and the least."""
        blocks = self.equations.blocks

        def weigh(step: np.ndarray) -> np.ndarray:
            lengths = np.array([block.stop - block.start for block in blocks])
            spread = np.array([max(np.mean(own[b] ** 2) for own in (state, step)) for b in blocks])
            return np.repeat(1 / (self.scales(np.sqrt(spread)) * np.sqrt(lengths)), lengths)

        best, sizes = anderson(
            lambda x: -inverse(self.equations.residuals(x) - offset), state, weigh, tolerance
        )
        return best, sizes[0], min(sizes)
