"""Piecewise polynomials on a box, collocated at Gauss points (de Boor and Swartz, 1973).

An output whose equations have order m along an axis gets m more terms there than an element has points,
and m continuous derivatives. So conditions are added to the equations and replace none (Driscoll and Hale,
2016), and no equation has to be paired with an output. With no coordinates in space this is an ODE's state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from opnet.numerics.chebyshev import gauss
from opnet.problem.expression import Reading
from opnet.solvers.marching.condensation import Condensed
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.mesh import Mesh, basis
from opnet.solvers.marching.space import Slopes, Solve, Space
from opnet.solvers.marching.survey import Detail
from opnet.solvers.marching.terms import Array

#: Gauss points on an element, by the number of coordinates in space: at first, and at most.
POINTS, MOST_POINTS = {1: 12, 2: 8, 3: 6}, {1: 20, 2: 16, 3: 8}


class Trace(NamedTuple):
    """A derivative of an output on a plane across an axis: where it is among all traces, and its scale."""

    places: Array
    scales: Array


class Elements(Space):
    """A state holds each element's coefficients in turn, and within an element each output's."""

    def __init__(self, evolution: Evolution, meshes: Sequence[Mesh]) -> None:
        self.evolution, self.meshes, self.names = evolution, list(meshes), list(evolution.orders)
        self.shape, counts = [len(mesh.widths) for mesh in meshes], [mesh.count for mesh in meshes]
        self.elements, self.inner = math.prod(self.shape), math.prod(counts)
        self.points = [mesh.placed(gauss(mesh.count)[0]) for mesh in meshes]
        self.terms, self.degrees, self.slices = [], [], []
        self.block = 0
        for orders in evolution.orders.values():
            terms = [count + orders[axis] for count, axis in zip(counts, evolution.axes, strict=True)]
            degrees = np.array(list(np.ndindex(*terms)), dtype=int)
            # A product of two added terms is seen by no equation and no condition.
            degrees = degrees[(degrees >= counts).sum(1) <= 1]
            self.terms.append(terms)
            self.degrees.append(degrees)
            self.slices.append(slice(self.block, self.block + len(degrees)))
            self.block += len(degrees)
        self.size = self.elements * self.block
        self.volumes = _outer([mesh.widths / np.ptp(mesh.breaks) for mesh in meshes])
        self.owners = np.repeat(np.eye(len(self.names)), list(map(len, self.degrees)), axis=0)
        self.weights = np.kron(self.volumes[:, None], self.owners)
        self.ones = np.tile(self.owners.T * (np.vstack(self.degrees).sum(1) == 0), self.elements)
        self.free = self.block - self.inner * len(self.names)
        joints = self.elements * self.free
        self.iteration_work = self.size * (20 + self.block / 3) + joints * min(joints, 300) / 3
        self.factor_work = self.elements * self.block**2 * (60 + self.block / 2)
        self.factor_work += joints * min(joints**2 / 2, 1500 + 100 * self.free * min(self.shape, default=1))
        self._tables: dict[Reading, tuple[Array, Array]] = {}

    @staticmethod
    def product(degrees: Array, factors: Sequence[Array]) -> Array:
        """(coefficients, points) of a tensor product, from each axis's (points, terms)."""
        table = np.ones((len(degrees), 1))
        for axis, factor in enumerate(factors):
            table = (table[:, :, None] * factor.T[degrees[:, axis], None]).reshape(len(table), -1)
        return table

    def table(self, output: int, orders: Sequence[int], across: int = -1, unit: float = 0) -> Array:
        """(coefficients, points): a derivative at the Gauss points of the unit element or of a plane."""
        units = [np.array([unit]) if a == across else gauss(m.count)[0] for a, m in enumerate(self.meshes)]
        return self.product(self.degrees[output], list(map(basis, units, self.terms[output], orders)))

    def _scales(self, orders: Sequence[int]) -> Array:
        return _outer([(2 / mesh.widths) ** order for mesh, order in zip(self.meshes, orders, strict=True)])

    def _interior(self, reading: Reading) -> tuple[Array, Array]:
        if reading not in self._tables:
            orders = [reading.field.orders[axis] for axis in self.evolution.axes]
            table = self.table(self.names.index(reading.field.name), orders)
            self._tables[reading] = table, self._scales(orders).repeat(self.inner)
        return self._tables[reading]

    @cached_property
    def _faces(self) -> tuple[Array, dict[Reading, Trace], list[tuple[Trace, Trace]], Array]:
        """What is read on planes.

        These are the table of an element's traces, (block, traces); the pinned readings; the pairs that
        must agree between elements; and the sums over opposite faces that close an element's own problem.
        """
        evolution, columns = self.evolution, [np.zeros((self.block, 0))]
        numbers = np.arange(self.elements).reshape(self.shape)

        def trace(output: int, orders: Sequence[int], axis: int, unit: float, layers: Array) -> Trace:
            table = self.table(output, orders, axis, unit)
            first = sum(column.shape[1] for column in columns)
            columns.append(np.zeros((self.block, table.shape[1])))
            columns[-1][self.slices[output]] = table
            counts = [1 if other == axis else mesh.count for other, mesh in enumerate(self.meshes)]
            local = first + np.arange(table.shape[1]).reshape(counts)
            chosen = numbers.take(layers, axis)
            elements = np.kron(chosen, np.ones_like(local)).ravel()
            places = np.kron(np.ones_like(chosen), local).ravel() * self.elements + elements
            return Trace(places, self._scales(orders)[elements])

        pairs, closing = [], [np.zeros((self.block, 0))]
        for output, highest in enumerate(evolution.orders.values()):
            for axis, coordinate in enumerate(evolution.axes):
                layers = np.arange(self.shape[axis])
                for order in range(highest[coordinate]):
                    orders = [order * (other == axis) for other in range(len(self.meshes))]
                    pairs.append(
                        (
                            trace(output, orders, axis, 1, layers[:-1]),
                            trace(output, orders, axis, -1, layers[1:]),
                        )
                    )
                    closing.append(columns[-1] + columns[-2])
        pinned = {}
        for reading in dict.fromkeys(
            r for e in evolution.interior + evolution.conditions for r in e.readings
        ):
            for axis, coordinate in enumerate(evolution.axes):
                if (pin := reading.pins[coordinate]) is not None:
                    layer, unit = self.meshes[axis].locate(np.array([pin]))
                    orders = [reading.field.orders[other] for other in evolution.axes]
                    pinned[reading] = trace(
                        self.names.index(reading.field.name), orders, axis, unit[0], layer
                    )
        table = np.hstack(columns)

        def by_element(found: Trace) -> Trace:
            column, element = np.divmod(found.places, self.elements)
            return Trace(element * table.shape[1] + column, found.scales)

        pinned = {reading: by_element(found) for reading, found in pinned.items()}
        return table, pinned, [(by_element(a), by_element(b)) for a, b in pairs], np.hstack(closing)

    def _traces(self, states: Array) -> Array:
        return (states.reshape(-1, self.block) @ self._faces[0]).reshape(*states.shape[:-1], -1)

    def arrange(self, values: Array) -> Array:
        lead, count = values.shape[:2], len(self.meshes)
        if values[0, 0].size > 1 and count > 1:
            split = [size for mesh in self.meshes for size in (len(mesh.widths), mesh.count)]
            values = np.broadcast_to(values, (*lead, *map(len, self.points))).reshape(*lead, *split)
            values = values.transpose(0, 1, *range(2, 2 + 2 * count, 2), *range(3, 2 + 2 * count, 2))
        return values.reshape(*lead, -1)

    def read(self, rates: Sequence[Array]) -> Callable[[Reading], Array]:
        traces: dict[int, Array] = {}

        def reading_of(reading: Reading) -> Array:
            rate, part = (
                reading.field.orders[self.evolution.time],
                self.slices[self.names.index(reading.field.name)],
            )
            states = rates[rate]
            if not self.meshes:
                return states[..., part]
            if found := self._faces[1].get(reading):
                if rate not in traces:
                    traces[rate] = self._traces(states)
                return traces[rate][..., found.places] * found.scales
            table, scales = self._interior(reading)
            values = (states.reshape(-1, self.block)[:, part] @ table).reshape(*states.shape[:-1], -1)
            if sum(reading.field.orders) > rate:
                values *= scales
            return values

        return reading_of

    def rows(self, residuals: Sequence[Array], states: Array) -> Array:
        if not self.meshes:
            return np.concatenate(residuals, axis=-1)
        count, lead, traces = len(self.names), states.shape[:-1], self._traces(states)
        inside = residuals[0]
        if count > 1:
            inside = np.concatenate([r.reshape(*lead, self.elements, -1) for r in residuals[:count]], axis=-1)
        jumps = [
            traces[..., a.places] * a.scales - traces[..., b.places] * b.scales for a, b in self._faces[2]
        ]
        return np.concatenate([inside.reshape(*lead, -1), *residuals[count:], *jumps], axis=-1)

    def factor(self, slopes: Slopes, shifts: Array) -> Solve:
        table, pinned, pairs, closing = self._faces
        time, count, inner = self.evolution.time, len(self.names), self.inner
        lead = len(shifts), max(shifts.shape[1], *(len(s) for each in slopes for s in each.values()))
        blocks = np.zeros((*lead, self.elements, self.block, self.block), dtype=complex)
        blocks[..., count * inner :] = closing
        for row, each in enumerate(slopes[:count]):
            # A reading at a fixed place couples all elements. It is left to the iteration.
            for reading in (reading for reading in each if reading not in pinned):
                values, scales = self._interior(reading)
                factors = shifts[..., None] ** reading.field.orders[time] * (each[reading] * scales)
                part = self.slices[self.names.index(reading.field.name)]
                factors = factors.reshape(*factors.shape[:2], self.elements, 1, inner)
                blocks[..., part, row * inner : (row + 1) * inner] += factors * values
        joints = [
            [
                (pinned[r].places, shifts[..., None] ** r.field.orders[time] * (slope * pinned[r].scales))
                for r, slope in each.items()
            ]
            for each in slopes[count:]
        ]
        joints += [[(a.places, a.scales), (b.places, -b.scales)] for a, b in pairs]
        return Condensed(blocks, count * inner, table, joints).solve

    @cached_property
    def _sample_units(self) -> list[Array]:
        return [gauss(max(terms))[0] for terms in zip(*self.terms, strict=True)]

    @property
    def samples(self) -> list[Array]:
        return [mesh.placed(unit) for mesh, unit in zip(self.meshes, self._sample_units, strict=True)]

    def interpolate(self, values: Array) -> Array:
        for elements, unit in zip(self.shape, self._sample_units, strict=True):
            values = np.moveaxis(values, 2, -1)
            values = (
                values.reshape(*values.shape[:-1], elements, -1) @ np.linalg.inv(basis(unit, len(unit))).T
            )
        count = len(self.meshes)
        values = values.transpose(0, 1, *range(2, 2 + 2 * count, 2), *range(3, 2 + 2 * count, 2))
        values = values.reshape(*values.shape[:2], self.elements, -1)
        full = [len(unit) for unit in self._sample_units]
        parts = [values[:, output][..., _flat(degrees, full)] for output, degrees in enumerate(self.degrees)]
        return np.concatenate(parts, axis=-1).reshape(len(values), -1)

    def values(self, states: Array, output: int, grid: Sequence[Array], orders: Sequence[int]) -> Array:
        terms, count = self.terms[output], len(self.meshes)
        values = states.reshape(-1, self.elements, self.block)[..., self.slices[output]]
        if count > 1:
            full = np.zeros((len(values), self.elements, math.prod(terms)))
            full[..., _flat(self.degrees[output], terms)] = values
            paired = [place for axis in range(count) for place in (1 + axis, 1 + count + axis)]
            values = full.reshape(-1, *self.shape, *terms).transpose(0, *paired)
        for mesh, size, positions, order in zip(self.meshes, terms, grid, orders, strict=True):
            element, unit = mesh.locate(positions)
            table = basis(unit, size, order) * (2 / mesh.widths[element, None]) ** order
            # Each product moves the finished axis to the back, so the axes end up in order.
            series = np.moveaxis(values, (1, 2), (0, -1))
            values = np.empty((*series.shape[1:-1], len(positions)))
            for number in np.unique(element):
                inside = np.flatnonzero(element == number)
                place = slice(inside[0], inside[-1] + 1) if np.ptp(inside) < len(inside) else inside
                values.reshape(-1, len(positions))[:, place] = (
                    series[number].reshape(-1, size) @ table[place].T
                )
        return values.reshape(*states.shape[:-1], *map(len, grid))

    def quadrature(self) -> list[tuple[Array, Array]]:
        return [mesh.quadrature() for mesh in self.meshes]

    def tails(self, states: Array) -> list[Array]:
        squares = np.square(states).reshape(-1, self.elements, self.block) * self.volumes[:, None]
        found = []
        for axis in range(len(self.meshes)):
            last = [d[:, axis] >= terms[axis] - 2 for d, terms in zip(self.degrees, self.terms, strict=True)]
            parts = (squares @ (self.owners * np.concatenate(last)[:, None])).reshape(
                len(states), *self.shape, -1
            )
            others = tuple(1 + other for other in range(len(self.meshes)) if other != axis)
            found.append(np.sqrt(parts.sum(others)).swapaxes(1, 2))
        return found

    def refined(self, excess: Sequence[Array]) -> Elements:
        return type(self)(
            self.evolution,
            [m.refined(e, MOST_POINTS[len(self.meshes)]) for m, e in zip(self.meshes, excess, strict=True)],
        )

    def resolving(self, details: Sequence[Detail]) -> Elements:
        axes = self.evolution.axes
        return type(self)(
            self.evolution, [m.resolving(details[a]) for m, a in zip(self.meshes, axes, strict=True)]
        )

    def coarser(self) -> Elements:
        return type(self)(self.evolution, [replace(mesh, count=mesh.count - 2) for mesh in self.meshes])


def _outer(factors: Sequence[Array]) -> Array:
    return reduce(np.kron, factors, np.ones(1))


def _flat(degrees: Array, shape: Sequence[int]) -> Array:
    """The places of multi-indices in a flattened array."""
    return degrees @ np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], dtype=int)
