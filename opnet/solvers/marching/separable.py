"""Linear solves in two and three coordinates by fast diagonalisation (Lynch, Rice and Thomas, 1964).

Each output's equation is modelled as a sum of operators along the axes, and the Newton iteration makes up
the difference. A solve is then a few matrix products, and a new step or case needs no factorisation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from opnet.numerics.chebyshev import gauss
from opnet.solvers.marching.elements import Elements, Slopes, Solve
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.lines import Line, applied, diagonalised
from opnet.solvers.marching.mesh import Mesh, basis
from opnet.solvers.marching.terms import Array, is_known

#: The model may miss a stiff coefficient by this share, which is then about the rate of contraction.
MISFIT = 0.5
#: A drift enters the model up to this Peclet number. The modes' condition grows exponentially with it.
PECLET = 25.0
#: Beside a slope in a condition, a value counts for little below this many times the slope over the length.
BIOT = 3.0


class Diffusion(NamedTuple):
    """Each case's `strength` times a line. `weights` divide its conditions, by their numbers."""

    line: Line
    strength: Array
    weights: dict[int, Array]
    misfit: float


class Model(NamedTuple):
    """An equation over `weight`, as a factor for each derivative in time and a diffusion on some axes.

    An algebraic output is solved after those that evolve. `sources` has its slopes in their values.
    """

    weight: Array
    factors: dict[int, Array]
    diffusions: dict[int, Diffusion]
    sources: dict[int, Array]


def pairing(evolution: Evolution) -> list[int] | None:
    """Each output's own equation, if each diffuses by itself or not at all, and has its own conditions."""
    owners = []
    for equation in evolution.interior:
        fields = [reading.field for reading in equation.readings if evolution.is_stiff(reading)]
        differentiated = {name for name, orders in fields if any(orders)}
        owners.append(differentiated or {name for name, _ in fields if not any(evolution.orders[name])})
    # An output with its own elliptic equation is smoother than its source, so it is stiff in no other.
    elliptic = {
        name
        for name, orders in evolution.orders.items()
        if {name} in owners and not orders[evolution.time] and all(orders[axis] for axis in evolution.axes)
    }
    owners = [names - elliptic or names for names in owners]
    mixed = any(sum(r.field.orders) > max(r.field.orders) for e in evolution.interior for r in e.readings)
    if mixed or any({name} not in owners for name in evolution.orders):
        return None
    for equation in evolution.conditions:
        fields = [reading.field for reading in equation.readings]
        if any(name != fields[0].name or not sum(o) == o[equation.pinned[0]] < 2 for name, o in fields):
            return None
    for name, orders in evolution.orders.items():
        for axis in evolution.axes:
            if orders[axis] not in (0, 2) or len(_conditions(evolution, name, axis)) != orders[axis]:
                return None
    return [owners.index({name}) for name in evolution.orders]


def _conditions(evolution: Evolution, name: str, axis: int) -> list[int]:
    numbered = enumerate(evolution.conditions)
    return [n for n, e in numbered if e.pinned == [axis] and e.readings[0].field.name == name]


def _middle(values: Array, axes: Sequence[int]) -> Array:
    return (values.min(tuple(axes), keepdims=True) + values.max(tuple(axes), keepdims=True)) / 2


class Separable(Elements):
    pools, iterations = False, 30

    def __init__(self, evolution: Evolution, meshes: Sequence[Mesh]) -> None:
        super().__init__(evolution, meshes)
        self.grid, self.own_rows = tuple(map(len, self.points)), pairing(evolution) or []
        self.iteration_work = self.size * (30 + self.block / 4 + sum(self.grid) / 4)
        self.factor_work = 20 * self.size
        self.recoveries = [self._recovery(output) for output in range(len(self.names))]

    def _recovery(self, output: int) -> Array:
        """Takes an element's values, and its added coefficients along each axis, to all its coefficients."""
        terms, columns = self.terms[output], [self.table(output, [0] * len(self.meshes))]
        for axis, count in enumerate(self.counts):
            factors = [basis(gauss(points)[0], size) for points, size in zip(self.counts, terms, strict=True)]
            factors[axis] = np.eye(terms[axis])[count:]
            columns.append(self.product(output, factors))
        return np.linalg.inv(np.hstack(columns)).astype(complex)

    def _on_grid(self, values: Array) -> Array:
        """From an equation's rows, (a, b, points or 1), to (a, b, *grid)."""
        if values[0, 0].size == 1:
            return values.reshape(*values.shape[:2], *(1 for _ in self.grid))
        return self.by_axis(values, self.counts).reshape(*values.shape[:2], *self.grid)

    def fits(self, slopes: Slopes) -> bool:
        models = self._models(slopes)
        return bool(models) and all(d.misfit <= MISFIT for m in models for d in m.diffusions.values())

    def _models(self, slopes: Slopes) -> list[Model]:
        """One for each output, or none if a slope by which they divide is zero."""
        try:
            return [
                self._model(name, row, slopes) for name, row in zip(self.names, self.own_rows, strict=True)
            ]
        except np.linalg.LinAlgError:
            return []

    def _model(self, name: str, row: int, slopes: Slopes) -> Model:
        evolution, time, own = self.evolution, self.evolution.time, {}
        for reading, slope in slopes[row].items():
            orders = reading.field.orders
            axis = int(np.argmax(orders)) if any(orders) else time
            # A drift that changes with the solution would need new modes at each step.
            settled = (
                axis == time
                or orders[axis] == 2
                or is_known(evolution.interior[row].slopes[reading], self.names)
            )
            if reading.field.name == name and settled:
                own[axis, orders[axis]] = self._on_grid(slope[None])[0]
        diffusing = [axis for axis in evolution.axes if evolution.orders[name][axis]]
        rate = evolution.orders[name][time]
        weight = own[time, rate] if rate or not diffusing else own[diffusing[0], 2]
        own = {key: slope / weight for key, slope in own.items()}
        factors = {order: _middle(s, range(1, s.ndim)) for (axis, order), s in own.items() if axis == time}
        diffusions = {
            evolution.axes.index(axis): self._diffusion(
                name, axis, own[axis, 2], own.get((axis, 1), 0), slopes
            )
            for axis in diffusing
        }
        sources = {
            self.names.index(other): self._on_grid(slope[None])[0] / weight
            for ((other, orders), _), slope in slopes[row].items()
            if not rate and evolution.orders[other][time] and not any(orders)
        }
        return Model(weight, factors, diffusions, sources)

    def _diffusion(
        self, name: str, coordinate: int, second: Array, first: Array | int, slopes: Slopes
    ) -> Diffusion:
        """From the factors of an output's second and first derivatives along a coordinate, (cases, *grid)."""
        evolution, axis = self.evolution, self.evolution.axes.index(coordinate)
        mesh, others = self.meshes[axis], [other for other in range(second.ndim) if other != 1 + axis]
        strength, length = _middle(second, range(1, second.ndim)), np.ptp(mesh.breaks)
        profile, drift = _middle(second / strength, others), _middle(first / strength, others) * length
        misfits = [np.abs(second / strength / profile - 1).max()]
        shares = np.outer(mesh.widths / length, gauss(mesh.count)[1] / 2).ravel()
        drift *= (shares * np.abs(drift / profile).ravel()).sum() < PECLET
        conditions, weights = [], {}
        for number in _conditions(evolution, name, coordinate):
            each, terms = slopes[len(evolution.interior) + number], []
            weights[number] = each[max(each, key=lambda reading: reading.field.orders)]
            for ((_, orders), pins), slope in each.items():
                factor = _middle(slope / weights[number], (0, 1)).item()
                misfits.append(np.abs(slope / weights[number] - factor).max() / (abs(factor) + BIOT / length))
                terms.append((pins[coordinate] or 0.0, orders[coordinate], float(f"{factor:.3g}")))
            conditions.append(tuple(terms))
        profiles = np.array([p.ravel() + 0 * shares for p in (profile, drift)], dtype=np.float16)
        line = diagonalised(mesh, profiles.tobytes(), tuple(conditions))
        return Diffusion(line, strength, weights, np.max(misfits))

    def factor(self, slopes: Slopes, shifts: Array) -> Solve:
        if not (models := self._models(slopes)):
            return partial(np.full_like, fill_value=np.nan)
        symbols: list[Array] = []
        for model in models:
            symbol = sum(self._on_grid(shifts[..., None]) ** order * f for order, f in model.factors.items())
            for axis, (line, strength, _, _) in model.diffusions.items():
                symbol = symbol + strength * line.eigenvalues.reshape(-1, *(1 for _ in self.grid[axis + 1 :]))
            symbols.append(np.reciprocal(symbol))
        return partial(self._solve, models, symbols)

    def _solve(self, models: Sequence[Model], symbols: Sequence[Array], residuals: Array) -> Array:
        evolution, lead, position = self.evolution, residuals.shape[:2], math.prod(self.grid) * len(models)
        inside = residuals[..., :position].reshape(*lead, self.elements, len(models), self.inner)

        def planes(axis: int, count: int) -> Array:
            """The next rows, which lie on so many planes across an axis."""
            nonlocal position
            shape = [count if other == axis else size for other, size in enumerate(self.grid)]
            position += math.prod(shape)
            return residuals[..., position - math.prod(shape) : position].reshape(*lead, *shape)

        faces = [planes(evolution.axes.index(equation.pinned[0]), 1) for equation in evolution.conditions]
        jumps = [
            {axis: [planes(axis, self.shape[axis] - 1) for _ in range(2)] for axis in model.diffusions}
            for model in models
        ]
        states, solved = {}, dict[int, Array]()
        for output in sorted(range(len(models)), key=lambda output: bool(models[output].sources)):
            model, recovery = models[output], self.recoveries[output]
            values, given = self._on_grid(inside[..., self.own_rows[output], :]) / model.weight, {}
            for other, slope in model.sources.items():
                values -= slope * solved[other]
            lines = {axis: diffusion.line for axis, diffusion in model.diffusions.items()}
            for axis, (line, strength, weights, _) in model.diffusions.items():
                ends = [(faces[n].reshape(*lead, -1) / w).reshape(faces[n].shape) for n, w in weights.items()]
                given[axis] = np.concatenate(ends + jumps[output][axis], 2 + axis)
                values -= applied(line.lifted, strength * given[axis], axis)
            for axis, line in lines.items():
                values = applied(line.to_modes, values, axis)
            values *= symbols[output]
            for axis, line in lines.items():
                values = applied(line.from_modes, values, axis)
            tops = [applied(lines[a].tops, np.concatenate([values, given[a]], 2 + a), a) for a in lines]
            local = np.concatenate([self.by_element(part) for part in (values, *tops)], axis=-1)
            solved[output] = values
            states[output] = (local.reshape(-1, len(recovery)) @ recovery).reshape(local.shape)
        return np.concatenate([states[output] for output in sorted(states)], axis=-1).reshape(residuals.shape)
