"""A problem in one coordinate as a square system, and its residuals and slopes on a mesh."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.expression import Call, Leaf, Node, Reading, call, evaluate, leaves, walk
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.solvers.boundary_value.spline import Mesh, Spline, reading_rows
from opnet.solvers.solver import Unsolved

#: Positions on [0, 1] that are closer than this are not told apart; nor are those within a few floats.
SHORTEST, FLOATS = 1e-13, 4

Slopes = dict[Reading, Tensor]
"""For each reading of an output, the residuals' derivatives: (elements, equations, places)."""


class Inertia(NamedTuple):
    """In pseudo-time, `moved` changes at the rate of the residual of `carrier`'s equation, over `factor`."""

    carrier: Reading
    moved: Reading
    factor: Node


class System:
    """Each output has one equation at every point, and as many conditions as its order."""

    def __init__(self, problem: Problem) -> None:
        if len(problem.domain) > 1:
            raise Unsolved("the boundary-value solver takes one coordinate only")
        self.problem = problem
        ((self.coordinate, (self.low, self.high)),) = problem.domain.items()
        self.length = self.high - self.low
        self.shortest = max(SHORTEST, FLOATS * math.ulp(max(-self.low, self.high)) / self.length)
        self.orders = tuple(structure.order(problem.equations, name, 0) for name in problem.outputs)
        self.linear = not structure.nonlinear_term(problem.equations, problem.outputs)
        self.equations = [equation for equation in problem.equations if not equation.pinned]
        self.conditions = [equation for equation in problem.equations if equation.pinned]

        readings = dict.fromkeys(reading for equation in problem.equations for reading in equation.readings)
        #: The readings at fixed points, and where those are.
        self.pinned = [reading for reading in readings if reading.pins != (None,)]
        self.pins = self.unit([reading.pins[0] for reading in self.pinned])
        self.highest = [_free(name, order) for name, order in zip(problem.outputs, self.orders, strict=True)]
        self.lower = [_free(r.field.name, d) for r in self.highest for d in range(r.field.orders[0])]

        self.spans = self.unit([equation.spans[0] for equation in self.equations]).view(-1, 2)
        ends = torch.cat([self.spans.flatten(), self.unit([self.low, self.high])]).unique()
        counts = self.holding((ends[1:] + ends[:-1]) / 2).sum(1)
        square = (counts == len(self.orders)).all() and len(self.conditions) == sum(self.orders) > 0
        if not square or any(condition.spans for condition in self.conditions):
            raise Unsolved(
                "the boundary-value solver needs an equation for each output, "
                "and a condition for each order of their derivatives"
            )

    def unit(self, positions: Tensor | Sequence) -> Tensor:
        return (torch.as_tensor(positions, dtype=torch.float64) - self.low) / self.length

    def index(self, reading: Reading) -> tuple[int, int]:
        """A reading's output and derivative."""
        return self.problem.outputs.index(reading.field.name), reading.field.orders[0]

    def holding(self, positions: Tensor) -> Tensor:
        """(positions, equations): which hold where."""
        return (self.spans[:, 0] < positions[:, None]) & (positions[:, None] < self.spans[:, 1])

    @cached_property
    def reaches(self) -> Tensor:
        """(conditions, 2): the first and the last point that each reads."""
        pins = [[reading.pins[0] for reading in condition.readings] for condition in self.conditions]
        return self.unit([(min(own), max(own)) for own in pins])

    @cached_property
    def divisors(self) -> list[Node]:
        """What depends on the outputs, and makes an equation singular where it passes through zero."""
        found = []
        for equation in self.equations:
            leading = [slope for reading, slope in equation.slopes.items() if reading in self.highest]
            nodes = leading if len(leading) == 1 else []
            for node in walk(equation.residual):
                match node:
                    case Call("/", (_, denominator)):
                        nodes.append(denominator)
                    case Call("**", (base, float(power))) if power < 0:
                        nodes.append(base)
            found += [
                node
                for whole in nodes
                for node in _factors(whole)
                if set(leaves(node)) & set(equation.readings)
            ]
        return list(dict.fromkeys(found))

    @cached_property
    def inertia(self) -> list[Inertia]:
        """What makes this the steady state of a diffusion. Time, or a start at one point, has none."""
        starts = len(self.pins.unique()) == 1
        if self.linear or self.coordinate == "t" or starts:
            return []
        terms = self._through_fluxes()
        for highest, order in zip(self.highest, self.orders, strict=True):
            if order > 1:
                moved = _free(highest.field.name, order % 2)
                terms.append(Inertia(highest, moved, -1.0 if order == 4 else 1.0))
        return terms

    def _through_fluxes(self) -> list[Inertia]:
        """A pair such as `q = -k * T_x` and a balance for `q_x` is a diffusion of T."""
        single = {r.field.name for r, order in zip(self.highest, self.orders, strict=True) if order == 1}
        terms = []
        for equation in self.equations:
            gradients = [reading for reading in equation.readings if reading.field.orders != (0,)]
            others = [r for r in equation.readings if r.field.name not in [g.field.name for g in gradients]]
            if len(gradients) != 1 or len(others) != 1:
                continue
            (gradient,), (flux,) = gradients, others
            pair, slopes = {gradient.field.name, flux.field.name}, equation.slopes
            if pair <= single and flux not in leaves(slopes[flux]):
                single -= pair
                factor = call("/", slopes[gradient], call("*", -self.length, slopes[flux]))
                terms.append(Inertia(_free(flux.field.name, 1), _free(gradient.field.name, 0), factor))
        return terms

    def known(self, equations: Sequence[Equation], sample: Sample, x: Tensor) -> dict[Leaf, Tensor]:
        """Every leaf but the outputs, at (cases, places) of [0, 1]."""
        problem, points = self.problem, Points((self.low + self.length * x,), grid=False)
        values = {}
        for leaf in {leaf for e in equations for leaf in e.leaves if leaf not in e.readings}:
            if not isinstance(leaf, Reading) and leaf.name in problem.unknowns:
                values[leaf] = x.new_tensor(problem.unknowns[leaf.name])
            else:
                values[leaf] = sample.read(leaf, points, [self.coordinate])
        return values


def _factors(node: Node) -> list[Node]:
    match node:
        case Call("*", (left, right)):
            return _factors(left) + _factors(right)
        case Call("**", (base, float())):
            return _factors(base)
    return [node]


def _free(name: str, derivative: int) -> Reading:
    return Reading(Field(name, (derivative,)), (None,))


@dataclass(frozen=True, eq=False)
class Equations:
    """The system at the `local` places of every element. Each case's highest derivatives count `gain` times.

    A large gain leaves little but those derivatives, so lowering it to one is a continuation from rest.
    """

    system: System
    sample: Sample
    mesh: Mesh
    local: Tensor
    gain: Tensor
    #: Inputs and coordinates are read at least this far inside each element.
    inset: float = 0.0

    @cached_property
    def _known(self) -> dict[Leaf, Tensor]:
        mesh = self.mesh
        x = mesh.at(self.local).clamp(mesh.low[:, None] + self.inset, mesh.high[:, None] - self.inset)
        return self.system.known(self.system.equations, self.sample.take(mesh.case), x)

    @cached_property
    def _known_in_conditions(self) -> dict[Leaf, Tensor]:
        return self.system.known(self.system.conditions, self.sample, self.gain.new_zeros(self.mesh.count, 1))

    @cached_property
    def _holding(self) -> Tensor:
        """(elements, outputs): the equations that hold on each element."""
        holding = self.system.holding((self.mesh.low + self.mesh.high) / 2)
        return (~holding).byte().argsort(dim=1, stable=True)[:, : len(self.system.orders)]

    @cached_property
    def pins(self) -> tuple[Tensor, Tensor]:
        """For each case and pinned reading: its element, and what takes that one's coefficients to it."""
        system, mesh = self.system, self.mesh
        element, local = mesh.locate(system.pins.expand(mesh.count, -1))
        rows = [
            reading_rows(mesh, system.orders, *system.index(reading), element[:, number], local[:, number])
            for number, reading in enumerate(system.pinned)
        ]
        return element, torch.stack(rows, dim=1)

    def _factor(self, reading: Reading) -> Tensor | float:
        """What takes a derivative along [0, 1] to the value that the equations read."""
        derivative = reading.field.orders[0]
        gain = self.gain[self.mesh.case, None] if derivative and reading in self.system.highest else 1.0
        return gain / self.system.length**derivative

    def read(self, spline: Spline) -> tuple[dict[Leaf, Tensor], dict[Leaf, Tensor]]:
        """The leaves of the equations, (elements, places), and those of the conditions, (cases, 1)."""
        system, (element, rows) = self.system, self.pins
        at_pins = (rows * spline.coefficients[element]).sum(2)
        inside, pinned = dict(self._known), dict(self._known_in_conditions)
        for number, reading in enumerate(system.pinned):
            pinned[reading] = at_pins[:, number, None] * self._factor(reading)
        for reading in {reading for equation in system.equations for reading in equation.readings}:
            if reading in system.pinned:
                inside[reading] = pinned[reading][self.mesh.case]
            else:
                inside[reading] = spline.inside(*system.index(reading), self.local) * self._factor(reading)
        return inside, pinned

    def _rows(self, nodes: Sequence[Node], values: Mapping[Leaf, Tensor]) -> Tensor:
        rows = _stacked(nodes, values, len(self.mesh), len(self.local))
        if len(nodes) == len(self.system.orders):
            return rows
        return rows[torch.arange(len(rows))[:, None], self._holding]

    def residuals(self, spline: Spline) -> tuple[Tensor, Tensor]:
        """(elements, outputs, places) and (cases, conditions)."""
        inside, pinned = self.read(spline)
        conditions = _stacked([c.residual for c in self.system.conditions], pinned, self.mesh.count, 1)
        return self._rows([e.residual for e in self.system.equations], inside), conditions[..., 0]

    def crossing(self, spline: Spline, change: Spline) -> Tensor:
        """The cases in which a change takes some divisor from its usual sign through zero."""
        mesh, divisors = self.mesh, self.system.divisors
        if not divisors:
            return torch.zeros(mesh.count, dtype=torch.bool)
        before, after = (
            _stacked(divisors, self.read(part)[0], len(mesh), len(self.local)).sign()
            for part in (spline, spline + change)
        )
        usual = mesh.integral(before.mean(2))[mesh.case, :, None]
        return mesh.largest(((usual * before > 0) & (usual * after < 0)).flatten(1).any(1))

    def slopes(self, spline: Spline, rate: Tensor | None = None) -> tuple[Slopes, Slopes, Tensor]:
        """Those of the equations, of their inertia over a pseudo-time `1 / rate`, and of the conditions."""
        system, (inside, pinned) = self.system, self.read(spline)
        slopes = {}
        for reading in dict.fromkeys([*system.highest, *(r for e in system.equations for r in e.readings)]):
            rows = self._rows([equation.slopes.get(reading, 0.0) for equation in system.equations], inside)
            factor = torch.as_tensor(self._factor(reading), dtype=torch.float64)
            slopes[reading] = rows.nan_to_num(0, 0, 0) * factor[..., None]
        inertia = {}
        for carrier, moved, factor in system.inertia if rate is not None else []:
            weight = rate * self.gain if carrier.field.name != moved.field.name else rate
            inertia[moved] = (
                slopes[carrier] * (weight[self.mesh.case, None] * evaluate(factor, inside))[:, None]
            )
        by_pin = [
            _stacked([c.slopes.get(r, 0.0) for c in system.conditions], pinned, self.mesh.count, 1)
            * self._factor(r)
            for r in system.pinned
        ]
        return slopes, inertia, torch.cat(by_pin, dim=2)


def _stacked(nodes: Sequence[Node], values: Mapping[Leaf, Tensor], length: int, places: int) -> Tensor:
    rows = torch.empty(length, len(nodes), places, dtype=torch.float64)
    for number, node in enumerate(nodes):
        rows[:, number] = evaluate(node, values)
    return rows
