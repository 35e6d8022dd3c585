"""Outputs that vary only by the solver's error, such as a conserved total. A fit must not chase that."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.numerics.resolution import values_on
from opnet.problem.equations import Equation
from opnet.problem.expression import Call, Leaf, Node, Reading, evaluate, name_of
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.scales import slowest_rates
from opnet.problem.source import seeded
from opnet.solvers.solver import Solution, Solver

#: Noise reaches this many times the solver's estimate of its error. That comes from a few cases, or may be a
#: coarse mesh's, so it is kept between these shares.
MARGIN, LEAST_NOISE, MOST_NOISE = 100, 1e-9, 1e-5
#: The share of a level, or of an equation's terms, that many steps of rounding may add up to.
ROUNDING = 1e-13
#: The equations are weighed at so many solved values, and a solution is read at so many points a case.
DRAWS, POINTS = 64, 4096


class Flat(NamedTuple):
    """An output that stays within `noise` of `level`. Its errors are to be measured against `size`."""

    level: float
    noise: float
    size: float

    def levelled(self, values: Tensor) -> Tensor:
        return values.masked_fill((values - self.level).abs() <= self.noise, self.level)


def flat_outputs(
    problem: Problem, inputs: Mapping[str, Tensor], values: Mapping[str, Tensor], error: float
) -> dict[str, Flat]:
    """Among `values`, (cases, ...) with NaN for gaps, that were solved to this relative `error`.

    The other outputs' errors reach one through its equations, to first order. The equations that begin
    with it count, so an output that is small by its own law is not taken for noise.
    """
    known = {name: _finite(own).double().cpu() for name, own in {**inputs, **values}.items()}
    if not all(name in known and len(known[name]) for name in problem.outputs):
        return {}
    spreads = {name: float(known[name].std(correction=0)) for name in problem.outputs}
    equations = [equation for equation in problem.equations if equation.kind == "residual"]
    found, share = {}, min(max(MARGIN * error, LEAST_NOISE), MOST_NOISE)
    for name in problem.outputs:
        reading = [own for own in equations if name in map(name_of, own.readings)]
        defining = [own for own in reading if name_of(own.readings[0]) == name] or reading
        others, terms = min((_reach(problem, own, name, known, spreads) for own in defining), default=(0, 0))
        low, high = map(float, known[name].aminmax())
        noise = share * others + ROUNDING * (terms + max(-low, high))
        if high - low > 2 * noise:
            continue
        level = float(known[name].median())
        if float((known[name] - level).abs().max()) <= noise:
            level = level if abs(level) > noise else 0.0
            found[name] = Flat(level, noise, abs(level) or terms or 1.0)
            # It hands its noise on to the outputs that are defined by it, as a drift is by an energy.
            spreads[name] = others
    return found


def _finite(values: Tensor) -> Tensor:
    return values.flatten() if values.sum().isfinite() else values[values.isfinite()]


def _reach(
    problem: Problem, equation: Equation, output: str, known: Mapping[str, Tensor], spreads: dict[str, float]
) -> tuple[float, float]:
    """In this output's units: the variation of the equation's other outputs, and the size of its terms."""
    shares = torch.rand(DRAWS, dtype=torch.float64, generator=seeded(0, "noise"))

    def rate(reading: Reading) -> float:
        return math.prod(map(pow, slowest_rates(problem), reading.field.orders))

    def typical(leaf: Leaf) -> Tensor:
        name = name_of(leaf)
        if isinstance(leaf, Reading) and name in spreads and any(leaf.field.orders):
            return torch.full_like(shares, spreads[name] * rate(leaf))
        if name in known:
            return known[name][(shares * len(known[name])).long()]
        low, high = problem.domain.get(name, (1.0, 1.0))
        return low + (high - low) * shares

    at = {leaf: typical(leaf) for leaf in equation.leaves}
    slopes = {reading.field.name: torch.zeros_like(shares) for reading in equation.readings}
    for reading, slope in equation.slopes.items():
        slopes[reading.field.name] += abs(evaluate(slope, at)) * rate(reading)
    own = slopes.pop(output)
    sizes = sum(slope * spreads[name] for name, slope in slopes.items()), size_of_terms(equation.residual, at)
    others, terms = (float((size / own).nan_to_num(0, 0).median()) for size in sizes)
    return others, terms


def size_of_terms(node: Node, values: Mapping[Leaf, Tensor]) -> Tensor | float:
    """What an expression would come to if none of its terms cancelled."""
    if isinstance(node, Call) and node.function in ("+", "-", "*"):
        sizes = [size_of_terms(argument, values) for argument in node.arguments]
        return math.prod(sizes) if node.function == "*" else sum(sizes)
    return abs(evaluate(node, values))


class Denoised:
    """Solves as `solve` does, but an output that is flat in the first cases, up to `end`, has no noise."""

    def __init__(self, solver: Solver, solve: Callable[[Sample], Solution], end: float | None = None) -> None:
        self.solver, self.solve, self.end = solver, solve, math.inf if end is None else end
        self.flat: dict[str, Flat] | None = None

    def __call__(self, sample: Sample) -> Solution:
        solution, problem = self.solve(sample), self.solver.problem
        if self.flat is None and solution.converged.any():
            values = solution.mesh.values if solution.mesh else self._values(solution)
            self.flat = flat_outputs(problem, sample.sensors, values, self.solver.error)
        if not self.flat:
            return solution

        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            found = solution.fields(points, wanted).items()
            return {key: own if any(key.orders) else self._levelled(key.name, own) for key, own in found}

        if mesh := solution.mesh:
            mesh = replace(mesh, values={name: self._levelled(name, v) for name, v in mesh.values.items()})
        return replace(solution, fields=fields, mesh=mesh)

    def _values(self, solution: Solution) -> dict[str, Tensor]:
        outputs, spans = self.solver.problem.outputs, dict(self.solver.problem.domain)
        if "t" in spans:
            spans["t"] = [spans["t"][0], min(spans["t"][1], self.end)]
        points, _ = solution.rule(spans, POINTS)
        return dict(zip(outputs, values_on(solution.fields, outputs, points), strict=True))

    def _levelled(self, name: str, values: Tensor) -> Tensor:
        flat = (self.flat or {}).get(name)
        return flat.levelled(values) if flat else values
