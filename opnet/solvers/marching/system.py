"""The method of lines: a batch of cases in a space, as equations in time alone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opnet.fields import Field
from opnet.problem.equations import Equation
from opnet.problem.expression import Call, Node, Reading, walk
from opnet.solvers.marching.condensation import inverses
from opnet.solvers.marching.elements import Elements, Slopes
from opnet.solvers.marching.terms import EPSILON, Array, Known, compiled, is_known

#: Newton iterations for initial conditions. Explicit ones need one.
START_ITERATIONS = 40

Values = list[list[Any]]
"""For each equation, the values of its arguments."""


class Program:
    """An equation's residual and slopes, as functions of its readings and its known terms."""

    def __init__(self, equation: Equation) -> None:
        self.pinned, self.arguments = equation.pinned, list[Node](equation.readings)
        self.readings = equation.readings
        self.residual = compiled(equation.residual, equation.outputs, self.arguments)
        self.slopes = {r: compiled(s, equation.outputs, self.arguments) for r, s in equation.slopes.items()}
        self.terms = self.arguments[len(self.readings) :]
        self.linear = all(is_known(slope, equation.outputs) for slope in equation.slopes.values())


class System:
    """Arrays are (stages, cases, ...). `rates` are states followed by their derivatives in time."""

    def __init__(self, space: Elements, known: Known) -> None:
        self.space, self.known, self.cases = space, known, len(known.sample)
        self.evolution = evolution = space.evolution
        self.programs = [Program(equation) for equation in evolution.interior + evolution.conditions]
        self.readings = list(dict.fromkeys(r for program in self.programs for r in program.readings))
        start = np.array([[evolution.intervals[evolution.time][0]]])
        self.fixed = [
            [None if evolution.time in known.axes(term) else self._term(term, p, start) for term in p.terms]
            for p in self.programs
        ]

    def _grid(self, points: Sequence[Array], times: Array) -> list[Array]:
        grid = [x[None] for x in points]
        grid.insert(self.evolution.time, times)
        return grid

    def _term(self, term: Node, program: Program, times: Array) -> Array:
        space, axes = self.space, self.evolution.axes
        values = self.known.on(term, self._grid(space.points, times))
        values = values.transpose(1 + self.evolution.time, 0, *(1 + axis for axis in axes))
        if values[0, 0].size > 1:
            sizes = [1 if a in program.pinned else len(x) for a, x in zip(axes, space.points, strict=True)]
            values = np.broadcast_to(values, (*values.shape[:2], *sizes))
            values = values if program.pinned else space.by_element(values)
        return np.ascontiguousarray(values).reshape(*values.shape[:2], -1)

    def terms(self, times: Array) -> Values:
        """The known terms at these times, (cases or 1, stages)."""
        return [
            [self._term(term, p, times) if v is None else v for term, v in zip(p.terms, fixed, strict=True)]
            for p, fixed in zip(self.programs, self.fixed, strict=True)
        ]

    def arguments(self, terms: Values, rates: Sequence[Array]) -> Values:
        found = self.space.read(rates, self.readings)
        return [[found[r] for r in p.readings] + known for p, known in zip(self.programs, terms, strict=True)]

    def residual(self, arguments: Values, states: Array) -> Array:
        return self.space.rows([p.residual(a) for p, a in zip(self.programs, arguments, strict=True)], states)

    def slopes(self, arguments: Values, stage: int) -> Slopes:
        """At one stage. An infinite slope, as of a square root at zero, is left out."""
        found = []
        for program, values in zip(self.programs, arguments, strict=True):
            values = [value[stage % len(value)] for value in values]
            slopes = {reading: np.atleast_2d(slope(values)) for reading, slope in program.slopes.items()}
            found.append({reading: np.where(np.isfinite(s), s, 0) for reading, s in slopes.items()})
        return found

    def first_slopes(self) -> Slopes:
        rates = [rate[None] for rate in self.start()]
        origin = np.array([[self.evolution.intervals[self.evolution.time][0]]])
        return self.slopes(self.arguments(self.terms(origin), [*rates, np.zeros_like(rates[0])]), 0)

    def rounded_otherwise(self, times: Array, rates: Sequence[Array]) -> Array:
        """The residual when everything that enters it is changed in its last digit."""
        rates = [_jittered(rate, order) for order, rate in enumerate(rates)]
        arguments = self.arguments(self.terms(np.nextafter(times, np.inf)), rates)
        jittered = [[_jittered(value, 5 + n) for n, value in enumerate(values)] for values in arguments]
        return self.residual(jittered, rates[0])

    def start(self) -> list[Array]:
        """The states at the start and their derivatives in time, by Newton's method at each point.

        Algebraic outputs start from a guess, and the first step finds them.
        """
        evolution, time = self.evolution, self.evolution.time
        grid = self._grid(self.space.samples, np.array([[evolution.intervals[time][0]]]))
        shape = (self.cases, *(x.shape[1] for x in grid))
        programs = [Program(equation) for equation in evolution.starts]
        terms = [[self.known.on(term, grid) for term in program.terms] for program in programs]
        pins = tuple(evolution.intervals[time][0] if axis == time else None for axis in range(len(grid)))
        unknowns = [
            Reading(Field(name, tuple(rate * (axis == time) for axis in range(len(grid)))), pins)
            for name, orders in evolution.orders.items()
            for rate in range(orders[time])
        ]
        linear = all(program.linear for program in programs)
        values = np.full((*shape, len(unknowns)), 0.0 if linear else 1.0)
        for _ in range(1 if linear else START_ITERATIONS):
            residuals, matrices = np.zeros_like(values), np.zeros((*values.shape, len(unknowns)))
            for row, (program, known) in enumerate(zip(programs, terms, strict=True)):
                arguments = [values[..., unknowns.index(reading)] for reading in program.readings] + known
                residuals[..., row] = program.residual(arguments)
                for reading, slope in program.slopes.items():
                    matrices[..., unknowns.index(reading), row] = slope(arguments)
            change = (residuals[..., None, :] @ inverses(matrices))[..., 0, :]
            values -= change
        if not linear:
            values[np.abs(change) > 1e-9 * np.abs(values)] = np.nan
        rates = np.zeros(
            (evolution.time_order, self.cases, len(evolution.orders), *map(len, self.space.samples))
        )
        for column, ((name, orders), _) in enumerate(unknowns):
            rates[orders[time], :, list(evolution.orders).index(name)] = values[..., column].squeeze(1 + time)
        for output, name in enumerate(evolution.orders):
            if not evolution.orders[name][time]:
                guess = self.known.on(evolution.problem.guess.get(name, self._neutral(name)), grid)
                rates[0, :, output] = guess.squeeze(1 + time)
        return [self.space.interpolate(rate) for rate in rates]

    def _neutral(self, name: str) -> float:
        """A first value for an algebraic output: zero, unless it divides or is in a root or logarithm."""
        for equation in self.evolution.interior:
            for node in walk(equation.residual):
                if isinstance(node, Call) and node.function in ("log", "sqrt", "/", "**"):
                    argument = node.arguments[node.function == "/"]
                    whole = node.function == "**" and node.arguments[1] in (2.0, 3.0, 4.0)
                    if isinstance(argument, Reading) and argument.field.name == name and not whole:
                        return 1.0
        return 0.0


def _jittered(values: Array, seed: int) -> Array:
    return values * _jitter(len(values), values.shape[-1], seed)


@lru_cache(256)
def _jitter(stages: int, size: int, seed: int) -> Array:
    return 1 + 2 * EPSILON * np.random.default_rng(seed).choice([-1, 1], (stages, 1, size))
