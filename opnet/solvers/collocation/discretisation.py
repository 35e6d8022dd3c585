"""A problem on a mesh: its polynomial space, its weighted equations, and a first guess."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Field, Fields, Points, midpoints
from opnet.geometry.box import rounding
from opnet.model.polynomials import polynomials
from opnet.numerics.chebyshev import Partition
from opnet.problem import structure
from opnet.problem.equations import Equation, vanishing
from opnet.problem.expression import unpinned
from opnet.problem.inputs import Sample
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.quadrature import Residual, gauss_rules
from opnet.problem.scales import Scales, along, balanced, measured, slowest_rates
from opnet.solvers.collocation.levenberg_marquardt import Iterate, solve
from opnet.solvers.collocation.space import Linearised, Rows, Space

# Conditions count more than the equations inside, whose residual is a derivative and so runs large.
CONDITION_GAIN = 10.0
#: Tilted weights fall by e to this power along each axis, and conditions count this many times more.
TILT, TILTED_GAIN = 3.0, 10.0
#: The normal matrix is dense: at this many unknowns it takes 200 MB, and seconds to factorise.
MOST_PIECES, MOST_UNKNOWNS = 40, 5000
#: Gauss points for each term. A few more than terms keep the residual small between them.
DENSITY = 1.15
#: Of Levenberg-Marquardt steps on nonlinear equations.
FIRST_DAMPING = 1e-5
#: Polynomials start to converge on a wave at half a term a radian.
TERMS_A_RADIAN = 0.7
#: For each number of coordinates, the points an axis at which solutions are compared.
MIDPOINTS = {1: 101, 2: 101, 3: 24, 4: 10}
#: A solve cannot tell an output from zero below this share of the scale that it was given.
ROUNDING = 1e-11


def first_meshes(problem: Problem, terms: int) -> list[Partition]:
    """Each axis, cut wherever a coefficient or an input has a kink, or an equation starts or stops."""
    expressions = [equation.residual for equation in problem.equations]
    expressions += [item.expression for item in problem.inputs.values()]
    meshes = []
    for axis, (name, (low, high)) in enumerate(problem.domain.items()):
        ends = {end for equation in problem.equations for end in equation.spans.get(axis, ())}
        breaks = [low]
        for cut in sorted(structure.kinks(expressions, name, low, high) | ends):
            if min(cut - breaks[-1], high - cut) > rounding(low, high):
                breaks.append(cut)
        if len(breaks) > MOST_PIECES:
            raise UserError(f"The problem cuts {name} into {len(breaks)} pieces; the limit is {MOST_PIECES}.")
        meshes.append(Partition([*breaks, high], [max(5, round(terms / len(breaks) ** 0.5))] * len(breaks)))
    return meshes


def with_waves(problem: Problem, meshes: list[Partition], fields: Fields, sample: Sample) -> list[Partition]:
    """The meshes, with terms enough for the waves of each u_xx + k**2 * u. Least squares would damp them."""
    waves = [0.0] * len(meshes)
    inside = [equation for equation in problem.equations if not equation.pinned]
    for equation, rule in zip(inside, gauss_rules(inside, meshes, DOUBLE), strict=True):
        slopes = Residual(equation, rule, fields, sample).slopes()
        for name, axis in product(problem.outputs, range(len(waves))):
            value, bend = (unpinned(Field(name, along(axis, n, problem.domain))) for n in (0, 2))
            if value in slopes and bend in slopes:
                squares = (torch.ones_like(rule.weight) * slopes[value] / slopes[bend]).nan_to_num(0, 0, 0)
                waves[axis] = max(waves[axis], float(rule.mean(squares.clamp(min=0).sqrt()).median()))
    longer = []
    for mesh, wave in zip(meshes, waves, strict=True):
        needed = [int(TERMS_A_RADIAN * wave * (high - low)) for low, high in mesh.pieces]
        longer.append(Partition(mesh.breaks, list(map(max, mesh.terms, needed))))
    return longer


def starting_axis(problem: Problem) -> int | None:
    """The axis of time, if the problem runs forward from its start: early times do not need late ones."""
    if "t" not in problem.domain:
        return None
    axis, start = list(problem.domain).index("t"), problem.domain["t"][0]
    pins = {reading.pins[axis] for equation in problem.equations for reading in equation.readings}
    return axis if pins == {None, start} else None


def unknowns(problem: Problem, meshes: Iterable[Partition]) -> int:
    return len(problem.outputs) * math.prod(sum(mesh.terms) for mesh in meshes)


def periodic_axes(equations: Iterable[Equation], problem: Problem) -> set[tuple[str, int]]:
    faces = (structure.wrapped_face(equation, problem.domain) for equation in equations)
    return {(face.output, face.axis) for face in faces if face and not face.order}


@dataclass(frozen=True, eq=False)
class Discretisation:
    problem: Problem
    meshes: list[Partition]
    scales: Scales
    tilted: bool = False

    @cached_property
    def linear(self) -> bool:
        return not structure.nonlinear_term(self.problem.equations, self.problem.outputs)

    @cached_property
    def one_matrix(self) -> bool:
        """Whether all cases have the same Jacobian, since no slope depends on an input or an output."""
        return structure.read_by_slopes(self.problem.equations) <= set(self.problem.domain)

    @cached_property
    def space(self) -> Space:
        equations, scales = self.problem.equations, self.scales
        periodic = periodic_axes(equations, self.problem)
        bases = {
            name: [
                polynomials(mesh, structure.order(equations, name, axis), rate, (name, axis) in periodic)
                for axis, (mesh, rate) in enumerate(zip(self.meshes, scales.rates[name], strict=True))
            ]
            for name in self.problem.outputs
        }
        return Space(self.meshes, bases, scales.means, scales.spreads)

    def _built_in(self, equation: Equation) -> bool:
        """Whether periodic polynomials meet this equation whatever their coefficients."""
        face = structure.wrapped_face(equation, self.problem.domain)
        if face is None or not self.space.bases[face.output][face.axis].periodic:
            return False
        return face.order < structure.order(self.problem.equations, face.output, face.axis)

    def on(self, meshes: list[Partition]) -> Discretisation:
        return replace(self, meshes=meshes)

    def rows(self, outputs: Fields, sample: Sample, equations: Sequence[Equation] = ()) -> list[Rows]:
        """The equations, each divided by its size at these outputs."""
        equations = equations or self.problem.equations
        rules, rows = gauss_rules(equations, self.meshes, DOUBLE, DENSITY), []
        for equation, rule in zip(equations, rules, strict=True):
            if self._built_in(equation):
                continue
            gain = 1.0 if equation.kind == "residual" else CONDITION_GAIN
            terms = self.scales.of_terms(equation, rule, outputs, sample)
            if self.tilted:
                falling = [w * torch.linspace(0, -TILT, len(w)).exp() for w in rule.weights]
                rule, gain = replace(rule, weights=falling), gain * (TILTED_GAIN if equation.pinned else 1)
            rows.append(Rows(balanced(equation, terms), rule, gain))
        return rows

    def solve(
        self,
        rows: Sequence[Rows],
        sample: Sample,
        start: Tensor,
        tolerance: float,
        limit: int = 400,
        precondition: Callable[[Tensor], Tensor] | None = None,
    ) -> Iterate:
        damping = 0.0 if self.linear else FIRST_DAMPING
        return solve(self.space, rows, sample, start, damping, tolerance, limit, precondition)

    def measure(self, coefficients: Tensor) -> Scales:
        """The scales of these solutions. An output that is only rounding keeps the scale that it had."""
        scales = measured(self.problem, self.space.fields(coefficients), self.meshes)
        for name, spread in self.scales.spreads.items():
            if scales.spreads[name] < ROUNDING * spread:
                scales.spreads[name], scales.rates[name] = spread, slowest_rates(self.problem)
        return scales

    def distances(self, first: Fields, second: Fields) -> Tensor:
        """How far apart each case's two solutions are, as a share of the outputs' spreads."""
        domain, wanted = self.problem.domain, list(self.space.values.values())
        points = Points(tuple(midpoints(ends, MIDPOINTS[len(domain)]) for ends in domain.values()), grid=True)
        ours, theirs, spreads = first(points, wanted), second(points, wanted), self.scales.spreads
        squares = [((ours[f] - theirs[f]) / spreads[f.name]).square().flatten(1).mean(1) for f in wanted]
        return torch.stack(squares).amax(0).sqrt().nan_to_num(math.inf)


def first_guess(problem: Problem, meshes: list[Partition], sample: Sample) -> tuple[Fields, Scales]:
    """The problem's guess, or else the flattest outputs that take their given starting and boundary values.

    Zero is no place to start: an equation may divide by a temperature, or take the root of a level.
    """
    ones = dict.fromkeys(problem.outputs, 1.0)
    unit = Scales(dict.fromkeys(ones, 0.0), ones, dict.fromkeys(ones, slowest_rates(problem)))
    flat = Discretisation(replace(problem, equations=_flat_equations(problem)), meshes, unit)
    zero = torch.zeros(len(sample), flat.space.size, dtype=torch.float64)
    guess = flat.solve(flat.rows(flat.space.fields(zero), sample), sample, zero, 1e-6, limit=6).coefficients
    if problem.guess:
        given = flat.space.split(flat.space.project(problem.guessed(sample)))
        for name in problem.guess:
            flat.space.split(guess)[name].copy_(given[name])

    posed = Discretisation(problem, meshes, flat.measure(guess).flat(problem))
    start = posed.space.project(flat.space.fields(guess))
    state = Linearised(posed.space, posed.rows(posed.space.fields(start), sample), sample, start)
    inert = any(not any(term.slope.any() for term in terms) for terms in state.terms)
    if inert or not state.cost.isfinite().all():
        # Some output with no given value is singular at zero, or has no slope there.
        means = {name: mean or 1.0 for name, mean in posed.scales.means.items()}
        posed = replace(posed, scales=replace(posed.scales, means=means))
    return posed.space.fields(start), posed.scales


def _flat_equations(problem: Problem) -> list[Equation]:
    """The conditions that give an output's value, and a slope of zero along every axis."""
    equations = [
        equation
        for equation in problem.equations
        if equation.pinned and len(equation.readings) == 1 and not any(equation.readings[0].field.orders)
        if not structure.nonlinear_term([equation], problem.outputs)
    ]
    for name, axis in product(problem.outputs, range(len(problem.domain))):
        equations.append(vanishing("flat", Field(name, along(axis, 1, problem.domain)), problem.domain))
    return equations
