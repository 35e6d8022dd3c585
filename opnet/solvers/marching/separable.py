"""Linear solves in two and three coordinates by fast diagonalisation (Lynch, Rice and Thomas, 1964).

Each output's equation is modelled as a sum of operators along the axes, and the Newton iteration makes up
the difference. A solve is then a few matrix products, and a new step or case needs no factorisation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opnet.numerics.chebyshev import gauss
from opnet.problem.expression import Reading
from opnet.solvers.marching.condensation import inverses
from opnet.solvers.marching.elements import Elements
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.mesh import Mesh, basis
from opnet.solvers.marching.space import Slopes, Solve
from opnet.solvers.marching.terms import Array, is_known

#: The model may miss a stiff coefficient by this share, which is then about the rate of contraction.
MISFIT = 0.5
#: A drift enters the model up to this Peclet number. The modes' condition grows exponentially with it.
PECLET = 25.0
#: Beside a slope in a condition, a value counts for little below this many times the slope over the length.
BIOT = 3.0

Condition = tuple[tuple[float, int, float], ...]
"""A sum over terms: the position, the order of the derivative, and the factor."""


class Line(NamedTuple):
    """An operator along one axis, in its modes.

    `lifted` takes the conditions' values to what they add to the operator. `tops` takes values at the
    points, and then those of the conditions, to each element's added coefficients.
    """

    eigenvalues: Array
    to_modes: Array
    from_modes: Array
    lifted: Array
    tops: Array


@lru_cache(16)
def _line(mesh: Mesh, diffusion: bytes, drift: bytes, conditions: tuple[Condition, ...]) -> Line:
    """For the operator diffusion * u_xx + drift * u_x, with those profiles in half precision."""
    terms, elements = mesh.count + 2, len(mesh.widths)

    def rows(unit: Array, order: int) -> Array:
        return np.kron(np.diag((2 / mesh.widths) ** order), basis(unit, terms, order))

    constraints = []
    for condition in conditions:
        located = [(mesh.locate(np.array([pin])), order, factor) for pin, order, factor in condition]
        constraints.append(
            sum(factor * rows(unit, order)[element] for (element, unit), order, factor in located)
        )
    constraints += [rows(np.ones(1), order)[:-1] - rows(-np.ones(1), order)[1:] for order in (0, 1)]
    unit = gauss(mesh.count)[0]
    coefficients = inverses(np.vstack([rows(unit, 0), *constraints]).T).T
    second, first = (
        np.frombuffer(profile, np.float16).astype(float)[:, None] for profile in (diffusion, drift)
    )
    operator = (second * rows(unit, 2) + first / np.ptp(mesh.breaks) * rows(unit, 1)) @ coefficients
    values, vectors = np.linalg.eig(operator[:, : len(operator)])
    tops = coefficients.reshape(elements, terms, -1)[:, mesh.count :].reshape(2 * elements, -1)
    return Line(values, np.linalg.inv(vectors), vectors, operator[:, len(operator) :], tops)


def _applied(matrix: Array, values: Array, axis: int) -> Array:
    """Along an axis in space of (shifts, cases, *grid)."""
    shape = (*values.shape[: 2 + axis], len(matrix), *values.shape[3 + axis :])
    if axis == values.ndim - 3:
        return (values.reshape(-1, values.shape[-1]) @ matrix.T).reshape(shape)
    values = np.ascontiguousarray(values).reshape(-1, matrix.shape[1], math.prod(values.shape[3 + axis :]))
    return (matrix @ (values if np.iscomplexobj(matrix) else values.view(float))).view(complex).reshape(shape)


def _middle(values: Array, axes: Sequence[int]) -> Array:
    return (values.min(tuple(axes), keepdims=True) + values.max(tuple(axes), keepdims=True)) / 2


class Model(NamedTuple):
    """One output's equation over `weight`: a constant, and a line times a strength on each axis with one.

    `conditions` has, for each such axis, the numbers of its conditions and their own weights.
    """

    row: int
    weight: Array
    constants: dict[int, Array]
    lines: dict[int, tuple[Line, Array]]
    conditions: dict[int, list[tuple[int, Array]]]
    misfit: float


def pairing(evolution: Evolution) -> list[int] | None:
    """Each output's own equation, if each diffuses by itself or not at all and has its own conditions."""
    owners = [{r.field.name for r in e.readings if evolution.is_stiff(r)} for e in evolution.interior]
    for row, equation in enumerate(evolution.interior):
        # Another equation may read an algebraic output's value.
        differentiated = {
            r.field.name for r in equation.readings if evolution.is_stiff(r) and any(r.field.orders)
        }
        owners[row] = differentiated or {name for name in owners[row] if not any(evolution.orders[name])}
        if any(sum(r.field.orders) > max(r.field.orders) for r in equation.readings):
            return None
    if any({name} not in owners for name in evolution.orders):
        return None
    for name, orders in evolution.orders.items():
        for axis in evolution.axes:
            own = [e for e in evolution.conditions if e.pinned == [axis] and e.readings[0].field.name == name]
            plain = all(
                r.field.name == name and sum(r.field.orders) == r.field.orders[axis] < 2
                for e in own
                for r in e.readings
            )
            if orders[axis] not in (0, 2) or len(own) != orders[axis] or not plain:
                return None
    return [owners.index({name}) for name in evolution.orders]


class Separable(Elements):
    pools, iterations = False, 30

    def __init__(self, evolution: Evolution, meshes: Sequence[Mesh]) -> None:
        super().__init__(evolution, meshes)
        self.grid = tuple(len(points) for points in self.points)
        self.iteration_work = self.size * (30 + self.block / 4 + sum(self.grid) / 4)
        self.factor_work = 20 * self.size
        self.recoveries = [self._recovery(output) for output in range(len(self.names))]

    def fits(self, slopes: Slopes) -> bool:
        return all(model.misfit <= MISFIT for model in self._models(slopes))

    def _recovery(self, output: int) -> Array:
        """Takes an element's values, and its added coefficients along each axis, to all its coefficients."""
        degrees, columns = self.degrees[output], [self.table(output, [0] * len(self.meshes))]
        for axis, mesh in enumerate(self.meshes):
            factors = [
                basis(gauss(m.count)[0], t) for m, t in zip(self.meshes, self.terms[output], strict=True)
            ]
            factors[axis] = np.eye(self.terms[output][axis])[mesh.count :]
            columns.append(self.product(degrees, factors))
        return np.linalg.inv(np.hstack(columns)).astype(complex)

    def _on_grid(self, values: Array, counts: Sequence[int]) -> Array:
        """From (..., elements, points of an element) to (..., *grid)."""
        lead, axes = values.shape[:-2], len(counts)
        order = [len(lead) + place for axis in range(axes) for place in (axis, axes + axis)]
        values = values.reshape(*lead, *self.shape, *counts).transpose(*range(len(lead)), *order)
        return values.reshape(*lead, *self.grid)

    def _by_element(self, values: Array) -> Array:
        """From (shifts, cases, *grid) to (shifts, cases, elements, points of an element)."""
        split = [
            size
            for elements, n in zip(self.shape, values.shape[2:], strict=True)
            for size in (elements, n // elements)
        ]
        order = [*range(2, len(split) + 2, 2), *range(3, len(split) + 2, 2)]
        return (
            values.reshape(*values.shape[:2], *split)
            .transpose(0, 1, *order)
            .reshape(*values.shape[:2], self.elements, -1)
        )

    def _models(self, slopes: Slopes) -> list[Model]:
        rows = pairing(self.evolution) or []
        return [self._model(name, row, slopes) for name, row in zip(self.names, rows, strict=True)]

    def _model(self, name: str, row: int, slopes: Slopes) -> Model:
        evolution, counts, space = (
            self.evolution,
            [mesh.count for mesh in self.meshes],
            range(1, 1 + len(self.grid)),
        )
        own: dict[tuple[int, int], Array] = {}
        for reading, slope in slopes[row].items():
            orders = reading.field.orders
            axis = int(np.argmax(orders)) if any(orders) else evolution.time
            drifts = axis != evolution.time and orders[axis] == 1
            if reading.field.name == name and (
                not drifts or is_known(evolution.interior[row].slopes[reading], self.names)
            ):
                varies = slope.shape[1] > 1
                slope = (
                    self._on_grid(slope.reshape(len(slope), self.elements, -1), counts)
                    if varies
                    else slope.reshape(-1, *(1 for _ in space))
                )
                own[axis, orders[axis]] = slope
        highest = evolution.orders[name]
        diffusing = [axis for axis in evolution.axes if highest[axis]]
        weight = own[
            (diffusing[0], 2)
            if diffusing and not highest[evolution.time]
            else (evolution.time, highest[evolution.time])
        ]
        own = {key: slope / weight for key, slope in own.items()}
        constants = {
            order: _middle(slope, space) for (axis, order), slope in own.items() if axis == evolution.time
        }
        lines, conditions, misfits = {}, {}, [0.0]
        for coordinate in diffusing:
            axis = evolution.axes.index(coordinate)
            mesh, others = self.meshes[axis], [0, *(other for other in space if other != 1 + axis)]
            strength = _middle(own[coordinate, 2], space)
            diffusion = _middle(own[coordinate, 2] / strength, others)
            drift = _middle(own.get((coordinate, 1), 0 * strength) / strength, others) * np.ptp(mesh.breaks)
            misfits.append(np.abs(own[coordinate, 2] / strength / diffusion - 1).max())
            shares = np.outer(mesh.widths / np.ptp(mesh.breaks), gauss(mesh.count)[1] / 2).ravel()
            drift *= (shares * np.abs(drift / diffusion).ravel()).sum() < PECLET
            sums, conditions[axis], misfit = self._conditions(name, coordinate, slopes)
            misfits.append(misfit)
            profiles = [
                np.broadcast_to(p.ravel(), len(shares)).astype(np.float16) for p in (diffusion, drift)
            ]
            if not np.isfinite([*misfits, *np.concatenate(profiles)]).all():
                return Model(row, weight * np.nan, constants, {}, {}, np.inf)
            lines[axis] = _line(mesh, profiles[0].tobytes(), profiles[1].tobytes(), sums), strength
        return Model(row, weight, constants, lines, conditions, max(misfits))

    def _conditions(
        self, name: str, coordinate: int, slopes: Slopes
    ) -> tuple[tuple[Condition, ...], list[tuple[int, Array]], float]:
        """An output's conditions on an axis, each over its highest derivative's factor, and their misfit."""
        evolution, sums, weights, misfit = self.evolution, [], [], 0.0
        least = BIOT / np.ptp(evolution.intervals[coordinate])
        for number, equation in enumerate(evolution.conditions):
            if equation.pinned == [coordinate] and equation.readings[0].field.name == name:
                each: dict[Reading, Array] = slopes[len(evolution.interior) + number]
                weight = each[max(each, key=lambda reading: reading.field.orders)]
                terms = []
                for ((_, orders), pins), slope in each.items():
                    factor = _middle(slope / weight, (0, 1)).item()
                    misfit = np.maximum(misfit, np.abs(slope / weight - factor).max() / (abs(factor) + least))
                    terms.append((pins[coordinate] or 0.0, orders[coordinate], float(f"{factor:.2g}")))
                sums.append(tuple(terms))
                weights.append((number, weight))
        return tuple(sums), weights, misfit

    def factor(self, slopes: Slopes, shifts: Array) -> Solve:
        models, shifts, symbols = (
            self._models(slopes),
            shifts.reshape(*shifts.shape, *(1 for _ in self.grid)),
            [],
        )
        for model in models:
            symbol = sum(shifts**order * constant for order, constant in model.constants.items())
            for axis, (line, strength) in model.lines.items():
                symbol = symbol + strength * line.eigenvalues.reshape(-1, *(1 for _ in self.grid[axis + 1 :]))
            symbols.append(1 / symbol)
        return lambda residuals: self._solve(models, symbols, residuals)

    def _solve(self, models: Sequence[Model], symbols: Sequence[Array], residuals: Array) -> Array:
        evolution, lead, counts = self.evolution, residuals.shape[:2], [mesh.count for mesh in self.meshes]
        position = self.elements * self.inner * len(models)
        inside = residuals[..., :position].reshape(*lead, self.elements, len(models), self.inner)

        def planes(axis: int, count: int) -> Array:
            """The next rows, which lie on so many planes across an axis."""
            nonlocal position
            shape = [count if other == axis else size for other, size in enumerate(self.grid)]
            position += math.prod(shape)
            return residuals[..., position - math.prod(shape) : position].reshape(*lead, *shape)

        faces = [planes(evolution.axes.index(equation.pinned[0]), 1) for equation in evolution.conditions]
        states = []
        for model, symbol, recovery in zip(models, symbols, self.recoveries, strict=True):
            if model.misfit == np.inf:
                return np.full_like(residuals, np.nan)
            values, given = self._on_grid(inside[..., model.row, :], counts) / model.weight, {}
            for axis, (line, strength) in model.lines.items():
                ends = [
                    (faces[n].reshape(*lead, -1) / w).reshape(faces[n].shape)
                    for n, w in model.conditions[axis]
                ]
                given[axis] = np.concatenate(
                    [*ends, *(planes(axis, self.shape[axis] - 1) for _ in range(2))], 2 + axis
                )
                values -= _applied(line.lifted, strength * given[axis], axis)
            for axis, (line, _) in model.lines.items():
                values = _applied(line.to_modes, values, axis)
            values *= symbol
            for axis, (line, _) in model.lines.items():
                values = _applied(line.from_modes, values, axis)
            tops = [
                _applied(line.tops, np.concatenate([values, given[a]], 2 + a), a)
                for a, (line, _) in model.lines.items()
            ]
            local = np.concatenate([self._by_element(part) for part in (values, *tops)], axis=-1)
            states.append((local.reshape(-1, len(recovery)) @ recovery).reshape(local.shape))
        return np.concatenate(states, axis=-1).reshape(residuals.shape)
