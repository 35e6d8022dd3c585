"""One case through time on one mesh, by Radau IIA (Hairer and Wanner, 1996) with error control.

The span between two kinks or pulses is cut by halving, so that a few factorisations serve all its steps.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import pairwise
from threading import Event
from typing import NamedTuple

import ngsolve
import numpy as np
from netgen.meshing import NgException

from opnet.problem.inputs import Sample
from opnet.solvers.elements.anderson import anderson
from opnet.solvers.elements.discretisation import Case, Discretisation
from opnet.solvers.elements.forms import mass
from opnet.solvers.elements.norm import Norm
from opnet.solvers.elements.pencil import Pencil
from opnet.solvers.landmarks import landmarks
from opnet.solvers.marching.tableau import tableau
from opnet.solvers.marching.trajectory import Track
from opnet.solvers.solver import Unsolved

STAGES = 4
#: As shares of a span: the longest step, the shortest, and one that stands for a jump.
LONGEST, SHORTEST, JUMP = 2.0**-2, 2.0**-26, 2.0**-24
#: A solution may be singular at a kink. Within this share of the span after one, the tolerance is looser,
#: and a first step that is as short as the second share is always accepted.
LAYER, FIRST = 2.0**-4, 2.0**-12
#: A staggered march cuts each span at this share.
STAGGER = 0.41
#: A step is doubled if it would still keep within this share of the tolerance.
SAFETY = 0.6
#: After Newton's method has failed, so many steps are not doubled.
PATIENCE = 12
#: No unknown counts as smaller than this share of its linearised response to what comes next.
FORESIGHT = 1e-2
#: Newton's tolerance as a share of the step's, and the iterations that a new Jacobian is worth.
NEWTON_SHARE, RENEWAL = 0.04, 30
#: The stages are guessed from so many earlier steps of the same length, if there are the second number.
REMEMBERED, FEWEST_REMEMBERED = 48, 4
#: The most steps, and the most coefficients over all of them.
MOST_STEPS, MOST_VALUES = 4000, 1.2e8
#: A march says how far it is after every so many seconds.
REPORT_EVERY = 10.0


class History(NamedTuple):
    """A case with its inputs, and its states as a polynomial on each step. `stops` are kinks and pulses."""

    case: Case
    inputs: Sample
    track: Track
    stops: np.ndarray

    def states(self, times: np.ndarray, rates: int) -> np.ndarray:
        """(times, 1 + rates, size)."""
        return np.concatenate([self.track.at(times, order) for order in range(1 + rates)], axis=1)

    def moments(self, equations: Discretisation, times: np.ndarray) -> tuple[Iterator[Case], np.ndarray]:
        """The case at each time, worked out only if it is read, and its states."""

        def cases() -> Iterator[Case]:
            yield from equations.at_times(self.case, self.inputs, times)

        return cases(), self.states(times, len(equations.initial))


class Radau:
    """`tolerance` bounds the last term of a step's polynomial, relative to each unknown's variation.

    Steps are halves, quarters and so on of a span, so two tolerances often give the same ones. A `staggered`
    march shares none with a plain one, and so can show its error.
    """

    def __init__(
        self,
        equations: Discretisation,
        scales: Callable[[np.ndarray], np.ndarray],
        tolerance: float,
        staggered: bool = False,
    ) -> None:
        self.staggered = staggered
        self.equations, self.scales, self.tolerance = equations, scales, tolerance
        self.method, self.pencil, system = tableau(STAGES), Pencil(equations), equations.system
        self.evolving = equations.spread(np.array([system.time_orders[name] > 0 for name in equations.names]))
        # A pressure follows from the flow, and is not smooth enough to judge a step by.
        self.judged = np.array(
            [name in system.primary or system.time_orders[name] > 0 for name in equations.names]
        )
        self.mass, self.norm = ngsolve.BilinearForm(mass(equations.space)), Norm(equations, scales)

    @np.errstate(all="ignore")
    def march(self, inputs: Sample, abandoned: Event) -> History:
        """Raises `Unsolved`, with the cause, if the case cannot be followed to the end."""
        equations, system = self.equations, self.equations.system
        assert system.time is not None
        self.inputs, self.case, self.abandoned = inputs, next(equations.cases(inputs)), abandoned
        if not equations.load(self.case):
            raise Unsolved("the mesh cannot be moved to its shape")
        self.times, self.series = [system.problem.domain["t"][0]], list[np.ndarray]()
        self.earlier: dict[float, list[tuple[np.ndarray, np.ndarray]]] = {}
        self.reported = time.monotonic()
        self.state = self._initial()
        self.level = self.norm.level(self.state[0])
        self.sizes = self.norm.sizes(self.state[:1] - self.level)
        if not (equations.one_matrix and self.pencil.entries):
            self._renew(self.case, self.state)
        stops, kinks = _stops(equations, inputs)
        if self.staggered:
            gaps = range(1, len(stops))
            stops = np.insert(stops, gaps, stops[:-1] + STAGGER * np.diff(stops))
            kinks = np.insert(kinks, gaps, False)
        try:
            for (start, end), kink in zip(pairwise(stops), kinks, strict=False):
                self._cross(start, end, kink)
        except (RuntimeError, NgException):
            raise Unsolved(f"the equations are singular at t = {self.times[-1]:.4g}") from None
        series, self.series, self.earlier = self.series, [], {}
        return History(self.case, inputs, Track(np.array(self.times), series), stops)

    def _initial(self) -> np.ndarray:
        """The initial values' projections, and the guess for an unknown that has none."""
        equations = self.equations
        state = np.zeros((len(equations.derivatives), equations.size))
        loads = [form.Assemble().vec for form in equations.initial]
        if any(map(ngsolve.Norm, loads)):
            inverse = self.mass.Assemble().mat.Inverse(inverse="sparsecholesky")
            state[: len(loads)] = [(inverse * load).Evaluate().FV().NumPy().copy() for load in loads]
        state[0, ~self.evolving] = self.case.guess[~self.evolving]
        return state

    def _weights(self, stages: np.ndarray) -> np.ndarray:
        """Those of the norm in which a step's error is measured."""
        sizes = np.maximum(self.sizes, self.norm.sizes(stages - self.level))
        scales = self.scales(np.maximum(sizes, 1e-7 * self.norm.sizes(stages)))
        return self.norm.weights * self.equations.spread(self.judged / scales)

    def _cross(self, start: float, end: float, kink: bool) -> None:
        span, done, held_until = end - start, 0.0, 0
        self._foresee(start, end)
        if kink and not self.judged.all():
            self._jump(start, span)
        share = LAYER if kink else min(LONGEST, 2.0 ** np.floor(np.log2(np.diff(self.times[-2:])[0] / span)))
        while done < 1:
            if self.abandoned.is_set():
                raise Unsolved
            if share < SHORTEST * max(done, LAYER):
                raise Unsolved(f"the solution cannot be followed past t = {self.times[-1]:.4g}")
            fresh, length = kink and done == 0, share * span
            stages = self._solved(self._moments(start, span, done, share), length)
            if stages is None:
                share, held_until = share / (4 if fresh else 2), len(self.times) + PATIENCE * (not fresh)
                continue
            first = np.where(
                self.evolving | (not fresh), self.state[0], self.method.to_start[0] @ stages[:, 0]
            )
            series = self.method.series @ (stages[:, 0] - first)
            series[0] += first
            allowed = self.tolerance * (max(1.0, LAYER / (done + share)) if kink else 1.0)
            error = np.linalg.norm(self._weights(stages[:, 0]) * series[-1]) / allowed
            if error > 1 and not (fresh and share <= FIRST):
                share /= 4 if fresh else 2
                continue
            done += share
            self._accept(end if done == 1 else start + span * done, length, stages, series)
            could_double = error * 2**STAGES < SAFETY and len(self.times) > held_until
            if could_double and share < LONGEST and done % (2 * share) == 0:
                share *= 2

    def _moments(self, start: float, span: float, done: float, share: float) -> list[Case]:
        """The case at a step's stages. Known terms are read just inside the span, never on a kink."""
        margin = 8 * np.spacing(abs(start) + span + np.ptp(self.equations.system.problem.domain["t"]))
        times = start + (span * (done + share * self.method.nodes)).clip(margin, span - margin)
        return self.equations.at_times(self.case, self.inputs, times)

    def _foresee(self, start: float, end: float) -> None:
        """Without this, the far tail of a pulse would be followed as closely as its peak."""
        moments = self._moments(start, end - start, 1 - LONGEST, LONGEST)
        stages = self._held(self.state[0], moments)
        response = stages + self._chord(moments, LONGEST * (end - start), stages)
        self.sizes = np.fmax(self.sizes, FORESIGHT * self.norm.sizes(response - self.level))

    def _jump(self, start: float, span: float) -> None:
        """A flow takes on new boundary values at once, by an impulse of pressure that is left out."""
        stages = self._solved(self._moments(start, span, 0.0, JUMP), JUMP * span)
        if stages is not None:
            self.state[0, self.evolving] = stages[-1, 0, self.evolving]

    def _accept(self, now: float, length: float, stages: np.ndarray, series: np.ndarray) -> None:
        if not self.equations.linear:
            earlier = self.earlier.pop(length, [])[-REMEMBERED:]
            self.earlier = dict(list(self.earlier.items())[-1:])
            self.earlier[length] = [*earlier, (self.state[0], stages[:, 0].copy())]
        self.state = stages[-1]
        self.times.append(now)
        self.series.append(series[:, None])
        self.sizes = np.maximum(self.sizes, self.norm.sizes(stages[:, 0] - self.level))
        equations = self.equations
        if len(self.series) > MOST_STEPS:
            raise Unsolved(f"it takes more than {MOST_STEPS:,} steps; shorten the time")
        if len(self.series) * series.size > MOST_VALUES:
            raise Unsolved(
                f"{len(self.series):,} steps with {equations.size:,} unknowns reach only t = {now:.4g}; "
                "shorten the time"
            )
        if time.monotonic() > self.reported + REPORT_EVERY:
            self.reported, end = time.monotonic(), equations.system.problem.domain["t"][1]
            print(f"Solving with {equations.size:,} unknowns: t = {now:.3g} of {end:g}", flush=True)

    def _renew(self, case: Case, state: np.ndarray) -> None:
        self.equations.load(case)
        self.pencil.renew(state)
        self.fewest_iterations, self.spare_iterations = np.inf, 0.0

    def _held(self, guess: np.ndarray, moments: list[Case]) -> np.ndarray:
        stages = np.zeros((STAGES, 1)) + guess
        stages[:, self.equations.fixed] = [own.fixed for own in moments]
        return stages

    def _with_rates(self, stages: np.ndarray, length: float) -> np.ndarray:
        """(stages, 1 + rates, size)."""
        rows = [stages]
        for start in self.state[:-1]:
            rows.append(self.method.slopes / length @ (rows[-1] - start))
        return np.stack(rows, axis=1)

    def _chord(self, moments: list[Case], length: float, stages: np.ndarray) -> np.ndarray:
        """Newton's step with the kept Jacobians. The stages part in the eigenbasis of the method's matrix."""
        method, residuals = self.method, np.empty_like(stages)
        for row, case, state in zip(residuals, moments, self._with_rates(stages, length), strict=True):
            self.equations.load(case)
            row[:] = self.equations.residuals(state)
        parts = map(self.pencil.solve, method.eigenvalues / length, method.to_eigenbasis @ residuals)
        return -(method.from_eigenbasis @ np.array(list(parts))).real

    def _solved(self, moments: list[Case], length: float) -> np.ndarray | None:
        """A step's stages with their rates, or None if a shorter step is needed."""
        guess = self._held(self._guess(length), moments)
        if self.equations.linear and not self.equations.levelled:
            stages = guess + self._chord(moments, length, guess)
            return self._with_rates(stages, length) if np.isfinite(stages).all() else None

        def chord(stages: np.ndarray) -> np.ndarray:
            return self._chord(moments, length, stages.reshape(guess.shape)).ravel()

        def weigh(step: np.ndarray) -> np.ndarray:
            return np.tile(self._weights(guess + step.reshape(guess.shape)), STAGES) / np.sqrt(STAGES)

        tolerance, stale = NEWTON_SHARE * self.tolerance, self.spare_iterations > RENEWAL
        for renewed in (True,) if stale else (False, True):
            if renewed:
                self._renew(moments[STAGES // 2], self._with_rates(guess, length).mean(0))
            found, sizes = anderson(chord, guess.ravel(), weigh, tolerance)
            if sizes[-1] <= tolerance:
                self.fewest_iterations = min(self.fewest_iterations, len(sizes))
                self.spare_iterations += len(sizes) - self.fewest_iterations
                return self._with_rates(found.reshape(guess.shape), length)
        return None

    def _guess(self, length: float) -> np.ndarray:
        """The mixture of earlier steps whose starts best make up this one's (Fischer, 1998)."""
        earlier = self.earlier.get(length, [])
        if len(earlier) < FEWEST_REMEMBERED:
            return self.state[0]
        starts, stages = zip(*earlier, strict=True)
        weights = self._weights(stages[-1])
        offsets = (np.array(starts) - self.state[0]) * weights
        products = offsets @ offsets.T + (NEWTON_SHARE * self.tolerance) ** 2 * np.eye(len(starts))
        mix = np.linalg.lstsq(products, np.ones(len(starts)))[0]
        return reduce(np.add, map(np.multiply, mix / mix.sum(), stages))


def _stops(equations: Discretisation, inputs: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The times at which a step must end, and which of them are kinks. The start is one."""
    problem = equations.system.problem
    start, end = problem.domain["t"]
    places, kinks = (
        own.numpy().ravel() for own in landmarks(problem, inputs, list(problem.domain).index("t"))
    )
    near = 1e-11 * (end - start)
    stops = np.unique(places[(places > start + near) & (places < end - near)])
    stops = np.array([start, *stops[np.diff(stops, prepend=start) > near], end])
    return stops, np.abs(stops[:, None] - np.append(places[kinks], start)).min(1) <= near
