"""Piecewise polynomials on a box. With no coordinates in space, this is the state of an ODE."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from opnet.numerics.chebyshev import gauss
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.mesh import Mesh, basis
from opnet.solvers.marching.terms import Array


def outer(factors: Sequence[Array]) -> Array:
    return reduce(np.kron, factors, np.ones(1))


class Space:
    """A state is a vector of `size` coefficients: element by element, and in each output by output.

    An output whose equations have order m along an axis gets m more terms there than an element has Gauss
    points. Methods that take states pass their leading axes through.
    """

    def __init__(self, evolution: Evolution, meshes: Sequence[Mesh]) -> None:
        self.evolution, self.meshes, self.names = evolution, list(meshes), list(evolution.orders)
        self.shape, self.counts = [len(mesh.widths) for mesh in meshes], [mesh.count for mesh in meshes]
        self.elements, self.inner = math.prod(self.shape), math.prod(self.counts)
        self.points = [mesh.placed(gauss(mesh.count)[0]) for mesh in meshes]
        #: For each output: its terms on each axis, each coefficient's degrees, and their place in an element.
        self.terms, self.degrees, self.slices = [], [], []
        self.block = 0
        for orders in evolution.orders.values():
            terms = [count + orders[axis] for count, axis in zip(self.counts, evolution.axes, strict=True)]
            degrees = np.array(list(np.ndindex(*terms)), dtype=int)
            # A product of two added terms is seen by no equation and no condition.
            degrees = degrees[(degrees >= self.counts).sum(1) <= 1]
            self.terms.append(terms)
            self.degrees.append(degrees)
            self.slices.append(slice(self.block, self.block + len(degrees)))
            self.block += len(degrees)
        self.size = self.elements * self.block
        self._volumes = outer([mesh.widths / np.ptp(mesh.breaks) for mesh in meshes])[:, None]
        self._owners = np.repeat(np.eye(len(self.names)), list(map(len, self.degrees)), axis=0)
        self._weights = np.kron(self._volumes, self._owners)
        self._ones = np.tile(self._owners.T * (np.vstack(self.degrees).sum(1) == 0), self.elements)
        #: Which coefficients belong to outputs that have an initial value.
        self.evolving = self._weights @ [orders[evolution.time] for orders in evolution.orders.values()] > 0
        self._units = [gauss(max(terms))[0] for terms in zip(*self.terms, strict=True)]
        #: The grid on which `interpolate` takes values.
        self.samples = [mesh.placed(unit) for mesh, unit in zip(meshes, self._units, strict=True)]

    def norms(self, states: Array) -> Array:
        """Each output's root mean square."""
        return np.sqrt(np.square(states) @ self._weights)

    def levels(self, states: Array) -> Array:
        """The states in which each output is everywhere at its mean."""
        return states @ (self._ones.T * self._weights) @ self._ones

    def tails(self, states: Array) -> list[Array]:
        """On each axis, the size of the last two terms in a layer of elements: (cases, outputs, layers)."""
        squares = np.square(states).reshape(-1, self.elements, self.block) * self._volumes
        found = []
        for axis in range(len(self.meshes)):
            last = [d[:, axis] >= terms[axis] - 2 for d, terms in zip(self.degrees, self.terms, strict=True)]
            parts = squares @ (self._owners * np.concatenate(last)[:, None])
            others = tuple(1 + other for other in range(len(self.meshes)) if other != axis)
            found.append(np.sqrt(parts.reshape(len(states), *self.shape, -1).sum(others)).swapaxes(1, 2))
        return found

    def product(self, output: int, factors: Sequence[Array]) -> Array:
        """(coefficients, points) for an output on the unit element, from each axis's (points, terms)."""
        degrees = self.degrees[output]
        table = np.ones((len(degrees), 1))
        for axis, factor in enumerate(factors):
            table = (table[:, :, None] * factor.T[degrees[:, axis], None]).reshape(len(table), -1)
        return table

    def table(self, output: int, orders: Sequence[int], across: int = -1, unit: float = 0) -> Array:
        """A derivative at the Gauss points of the unit element, or of a plane `across` an axis."""
        units = [np.array([unit]) if a == across else gauss(count)[0] for a, count in enumerate(self.counts)]
        return self.product(output, list(map(basis, units, self.terms[output], orders)))

    def scales(self, orders: Sequence[int]) -> Array:
        """From a derivative on the unit element to that on each element."""
        return outer([(2 / mesh.widths) ** order for mesh, order in zip(self.meshes, orders, strict=True)])

    def by_element(self, values: Array) -> Array:
        """From (a, b, *grid) to (a, b, elements, points of an element)."""
        lead, count = values.shape[:2], 2 * len(self.shape)
        split = [size for e, n in zip(self.shape, values.shape[2:], strict=True) for size in (e, n // e)]
        values = values.reshape(*lead, *split).transpose(
            0, 1, *range(2, count + 2, 2), *range(3, count + 2, 2)
        )
        return values.reshape(*lead, self.elements, -1)

    def by_axis(self, values: Array, counts: Sequence[int]) -> Array:
        """From (a, b, elements, points of an element) to (a, b, layers, points, layers, points, ...)."""
        order = [2 + place for axis in range(len(counts)) for place in (axis, len(counts) + axis)]
        return values.reshape(*values.shape[:2], *self.shape, *counts).transpose(0, 1, *order)

    def interpolate(self, values: Array) -> Array:
        """The states that have these values, (cases, outputs, *samples)."""
        for layers, unit in zip(self.shape, self._units, strict=True):
            values, inverse = np.moveaxis(values, 2, -1), np.linalg.inv(basis(unit, len(unit)))
            values = (values.reshape(-1, len(unit)) @ inverse.T).reshape(
                *values.shape[:-1], layers * len(unit)
            )
        values, full = self.by_element(values), list(map(len, self._units))
        parts = [values[:, output][..., _flat(degrees, full)] for output, degrees in enumerate(self.degrees)]
        return np.concatenate(parts, axis=-1).reshape(len(values), -1)

    def values(self, states: Array, output: int, grid: Sequence[Array], orders: Sequence[int]) -> Array:
        """An output or a derivative of it on any grid: (..., *grid)."""
        terms = self.terms[output]
        values = states.reshape(-1, self.elements, self.block)[..., self.slices[output]]
        if len(terms) > 1:
            full = np.zeros((1, len(values), self.elements, math.prod(terms)))
            full[..., _flat(self.degrees[output], terms)] = values
            values = self.by_axis(full, terms)[0]
        for mesh, size, positions, order in zip(self.meshes, terms, grid, orders, strict=True):
            layer, unit = mesh.locate(positions)
            table = basis(unit, size, order) * (2 / mesh.widths[layer, None]) ** order
            # Each product moves the finished axis to the back, so the axes end up in order.
            series = np.moveaxis(values, (1, 2), (0, -1))
            flat = np.empty((series[0].size // size, len(positions)))
            for number in np.unique(layer):
                inside = np.flatnonzero(layer == number)
                place = slice(inside[0], inside[-1] + 1) if np.ptp(inside) < len(inside) else inside
                flat[:, place] = series[number].reshape(-1, size) @ table[place].T
            values = flat.reshape(*series.shape[1:-1], -1)
        return values.reshape(*states.shape[:-1], *map(len, grid))


def _flat(degrees: Array, shape: Sequence[int]) -> Array:
    """The places of multi-indices in a flattened array."""
    return degrees @ np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], dtype=int)
