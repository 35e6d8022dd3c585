"""A system's residuals and slopes on a mesh."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from opnet.problem.expression import Leaf, Node, Reading, evaluate
from opnet.problem.inputs import Sample
from opnet.solvers.boundary_value.spline import Mesh, Spline, reading_rows
from opnet.solvers.boundary_value.system import System

Slopes = dict[Reading, Tensor]
"""For each reading of an output, the residuals' derivatives: (elements, equations, places)."""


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

    def slopes(self, spline: Spline) -> Slopes:
        equations, inside, slopes = self.system.equations, self.read(spline)[0], {}
        for reading in dict.fromkeys([*self.system.highest, *(r for e in equations for r in e.readings)]):
            rows = self._rows([equation.slopes.get(reading, 0.0) for equation in equations], inside)
            factor = torch.as_tensor(self._factor(reading), dtype=torch.float64)
            slopes[reading] = rows.nan_to_num(0, 0, 0) * factor[..., None]
        return slopes

    def condition_slopes(self, spline: Spline) -> Tensor:
        """(cases, conditions, pinned readings)"""
        pinned, columns = self.read(spline)[1], []
        for reading in self.system.pinned:
            nodes = [condition.slopes.get(reading, 0.0) for condition in self.system.conditions]
            columns.append(_stacked(nodes, pinned, self.mesh.count, 1) * self._factor(reading))
        return torch.cat(columns, dim=2)

    def inertia(self, spline: Spline, slopes: Slopes, step: Tensor) -> Slopes:
        """The slopes of the rates of change, over each case's step in pseudo-time."""
        inside, inertia = self.read(spline)[0], {}
        for carrier, moved, factor in self.system.inertia:
            # The equation that defines a flux has the gain too.
            weight = (1 if carrier.field.name == moved.field.name else self.gain) / step
            inertia[moved] = (
                slopes[carrier] * (weight[self.mesh.case, None] * evaluate(factor, inside))[:, None]
            )
        return inertia


def _stacked(nodes: Sequence[Node], values: Mapping[Leaf, Tensor], length: int, places: int) -> Tensor:
    rows = torch.empty(length, len(nodes), places, dtype=torch.float64)
    for number, node in enumerate(nodes):
        rows[:, number] = evaluate(node, values)
    return rows
