"""The equations on a space, by collocation at Gauss points (de Boor and Swartz, 1973).

An output of order m along an axis has m - 1 continuous derivatives there. Conditions are added to the
equations and replace none (Driscoll and Hale, 2016), so no equation has to be paired with an output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from opnet.problem.expression import Reading
from opnet.solvers.marching.condensation import Condensed
from opnet.solvers.marching.space import Space
from opnet.solvers.marching.terms import Array

Slopes = Sequence[dict[Reading, Array]]
"""For the interior equations and then the conditions, the slope in each reading: (cases, points), or 1."""

Solve = Callable[[Array], Array]
"""Takes residuals, (shifts, cases, size), to the states that have them in the linearised equations."""


class Trace(NamedTuple):
    """A derivative of an output on planes across an axis: its places among all traces, and their scales."""

    places: Array
    scales: Array

    def of(self, traces: Array) -> Array:
        return traces[..., self.places] * self.scales


class Planes:
    """What is read on planes: the `pinned` readings, and the `pairs` that must agree between elements.

    `table` takes an element's coefficients to its traces. `closing` has the sums over its opposite faces,
    which make its own problem well posed whichever way things flow.
    """

    def __init__(self, space: Space) -> None:
        evolution, self.space = space.evolution, space
        joins = [
            (output, [order * (other == axis) for other in range(len(space.shape))], axis)
            for output, highest in enumerate(evolution.orders.values())
            for axis, coordinate in enumerate(evolution.axes)
            for order in range(highest[coordinate])
        ]
        held = {
            reading: (axis, *space.meshes[axis].locate(np.array([reading.pins[coordinate]])))
            for equation in evolution.interior + evolution.conditions
            for reading in equation.readings
            for axis, coordinate in enumerate(evolution.axes)
            if reading.pins[coordinate] is not None
        }
        across = [axis for _, _, axis in 2 * joins] + [axis for axis, _, _ in held.values()]
        self.table = np.zeros((space.block, sum(space.inner // space.counts[axis] for axis in across)))
        self.filled, self.pairs, self.pinned = 0, [], {}
        closing = [self.table[:, :0]]
        for output, orders, axis in joins:
            first, layers = self.filled, np.arange(space.shape[axis])
            below = self._trace(output, orders, axis, layers[:-1], 1)
            self.pairs.append((below, self._trace(output, orders, axis, layers[1:], -1)))
            closing.append(np.add(*np.hsplit(self.table[:, first : self.filled], 2)))
        self.closing, joined = np.hstack(closing), self.filled
        for reading, (axis, layer, unit) in held.items():
            orders = [reading.field.orders[other] for other in evolution.axes]
            self.pinned[reading] = self._trace(
                space.names.index(reading.field.name), orders, axis, layer, unit[0]
            )
        self.of_pairs, self.of_pinned = slice(joined), slice(joined, None)

    def _trace(self, output: int, orders: Sequence[int], axis: int, layers: Array, unit: float) -> Trace:
        space, table = self.space, self.space.table(output, orders, axis, unit)
        columns = self.filled + np.arange(table.shape[1])
        self.table[space.slices[output], columns], self.filled = table, columns[-1] + 1
        columns = columns.reshape([1 if other == axis else count for other, count in enumerate(space.counts)])
        chosen = np.arange(space.elements).reshape(space.shape).take(layers, axis)
        elements = np.kron(chosen, np.ones_like(columns)).ravel()
        places = elements * self.table.shape[1] + np.kron(np.ones_like(chosen), columns).ravel()
        return Trace(places, space.scales(orders)[elements])

    def traces(self, states: Array, columns: slice) -> Array:
        """Only these columns of the table are filled in."""
        rows = states.reshape(-1, len(self.table))
        found = np.empty((len(rows), self.table.shape[1]), dtype=rows.dtype)
        np.matmul(rows, self.table[:, columns], out=found[:, columns])
        return found.reshape(*states.shape[:-1], -1)


class Elements(Space):
    #: Whether cases gain by sharing a factorisation, and how many iterations a step may take with one.
    pools, iterations = True, 14

    @cached_property
    def iteration_work(self) -> float:
        """For one state. Work counts passes over an array's entry, fitted to NumPy's speeds."""
        joints = self.size - self.elements * self.inner * len(self.names)
        return self.size * (20 + self.block / 3) + joints * min(joints, 300) / 3

    @cached_property
    def factor_work(self) -> float:
        """For one matrix."""
        free = self.block - self.inner * len(self.names)
        joints, band = self.elements * free, free * min(self.shape, default=1)
        return self.size * self.block * (60 + self.block / 2) + joints * min(joints**2 / 2, 1500 + 100 * band)

    @cached_property
    def planes(self) -> Planes:
        return Planes(self)

    @cached_property
    def _interior(self) -> dict[Reading, tuple[slice, Array, Array]]:
        """For each reading that ranges: its output's coefficients, their table, and each point's scale."""
        found = {}
        for equation in self.evolution.interior:
            for reading in (reading for reading in equation.readings if reading not in self.planes.pinned):
                output = self.names.index(reading.field.name)
                orders = [reading.field.orders[axis] for axis in self.evolution.axes]
                scales = self.scales(orders).repeat(self.inner)
                found[reading] = self.slices[output], self.table(output, orders), scales
        return found

    def coarser(self) -> Elements:
        """Slightly so, with other points, to check a solution against."""
        return type(self)(self.evolution, [replace(mesh, count=mesh.count - 2) for mesh in self.meshes])

    def read(self, rates: Sequence[Array], readings: Sequence[Reading]) -> dict[Reading, Array]:
        """From states and their derivatives in time. Each reading is (stages, cases, points)."""
        found, traces = {}, {}
        for reading in readings:
            rate = reading.field.orders[self.evolution.time]
            states = rates[rate]
            if reading in self.planes.pinned:
                if rate not in traces:
                    traces[rate] = self.planes.traces(states, self.planes.of_pinned)
                found[reading] = self.planes.pinned[reading].of(traces[rate])
                continue
            part, table, scales = self._interior[reading]
            values = states.reshape(-1, self.block)[:, part]
            found[reading] = (values @ table if self.meshes else values).reshape(*states.shape[:-1], -1)
            if sum(reading.field.orders) > rate:
                found[reading] *= scales
        return found

    def rows(self, residuals: Sequence[Array], states: Array) -> Array:
        """The interior equations element by element, the conditions, and the jumps between elements."""
        if not self.meshes:
            return np.concatenate(residuals, axis=-1)
        count, lead = len(self.names), states.shape[:-1]
        traces = self.planes.traces(states, self.planes.of_pairs)
        inside = residuals[0]
        if count > 1:
            inside = np.concatenate([r.reshape(*lead, self.elements, -1) for r in residuals[:count]], axis=-1)
        jumps = [below.of(traces) - above.of(traces) for below, above in self.planes.pairs]
        return np.concatenate([inside.reshape(*lead, -1), *residuals[count:], *jumps], axis=-1)

    def factor(self, slopes: Slopes, shifts: Array) -> Solve:
        """Factor the linearised equations, with each of `shifts`, (count, cases or 1), in place of d/dt."""
        planes, count, inner, time = self.planes, len(self.names), self.inner, self.evolution.time
        lead = len(shifts), max(shifts.shape[1], *(len(s) for each in slopes for s in each.values()))
        blocks = np.zeros((*lead, self.elements, self.block, self.block), dtype=complex)
        blocks[..., count * inner :] = planes.closing
        for row, each in enumerate(slopes[:count]):
            # A reading at a fixed place couples all elements. It is left to the iteration.
            for reading in (reading for reading in each if reading not in planes.pinned):
                part, table, scales = self._interior[reading]
                factors = shifts[..., None] ** reading.field.orders[time] * (each[reading] * scales)
                factors = factors.reshape(*factors.shape[:2], self.elements, 1, inner)
                blocks[..., part, row * inner : (row + 1) * inner] += factors * table
        joints: list[list[tuple[Array, Array]]] = []
        for each in slopes[count:]:
            joints.append([])
            for reading, slope in each.items():
                places, scales = planes.pinned[reading]
                joints[-1].append(
                    (places, shifts[..., None] ** reading.field.orders[time] * (slope * scales))
                )
        joints += [[below, (above.places, -above.scales)] for below, above in planes.pairs]
        return Condensed(blocks, count * inner, planes.table, joints).solve
