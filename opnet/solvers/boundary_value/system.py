"""A problem in one coordinate as a square system."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.expression import Call, Leaf, Node, Reading, call, leaves, unpinned, walk
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.solvers.solver import OtherKind, Unsolved

#: Positions on [0, 1] that are closer than this are not told apart; nor are those within a few floats.
SHORTEST, FLOATS = 1e-13, 4


class Inertia(NamedTuple):
    """In pseudo-time, `moved` changes at the rate of the residual of `carrier`'s equation, over `factor`."""

    carrier: Reading
    moved: Reading
    factor: Node


class System:
    """Each output has one equation at every point, and as many conditions as its order."""

    def __init__(self, problem: Problem) -> None:
        if len(problem.domain) > 1:
            raise OtherKind("the boundary-value solver takes one coordinate only")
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
        pins = [self.unit([reading.pins[0] for reading in own.readings]) for own in self.conditions]
        return torch.stack([torch.stack(own.aminmax()) for own in pins])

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
        points = Points((self.low + self.length * x,), grid=False)
        known = {leaf for e in equations for leaf in e.leaves if leaf not in e.readings}
        return {leaf: sample.read(leaf, points, [self.coordinate]) for leaf in known}


def _factors(node: Node) -> list[Node]:
    match node:
        case Call("*", (left, right)):
            return _factors(left) + _factors(right)
        case Call("**", (base, float())):
            return _factors(base)
    return [node]


def _free(name: str, derivative: int) -> Reading:
    return unpinned(Field(name, (derivative,)))
