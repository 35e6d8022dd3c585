"""The discrete equations on one mesh, at one degree: their inputs, residual, factorisation and outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from netgen.meshing import NgException

from opnet.fields import Points
from opnet.problem.expression import Leaf, Node, Symbol, evaluate, leaves, name_of
from opnet.problem.inputs import Sample
from opnet.solvers.elements.conditions import Conditions
from opnet.solvers.elements.factors import Factors
from opnet.solvers.elements.forms import Forms
from opnet.solvers.elements.lagrange import Lagrange, mapped
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.motion import Motion

#: The inputs of so many cases are evaluated together.
BATCH = 16
#: Points on an element's edge are moved this share of the way to its centre.
INSET = 1e-10
TIME = Symbol("t")


class Case(NamedTuple):
    """One case's inputs as coefficients. `fixed` has those of the unknowns that conditions fix."""

    scalars: dict[Leaf, float]
    functions: dict[Leaf, np.ndarray]
    fixed: np.ndarray
    guess: np.ndarray
    displacement: np.ndarray | None
    positions: np.ndarray


def known(
    node: Node,
    sample: Sample,
    coordinates: list[str],
    positions: np.ndarray,
    given: Mapping[Leaf, Any] = {},
    times: np.ndarray | None = None,
) -> np.ndarray:
    """(cases, points): a known expression at physical positions, (1 or cases, points, dimensions).

    In a problem with time, each case is read at its own of the `times`.
    """
    if times is not None:
        positions = np.broadcast_to(positions, (len(times), *positions.shape[1:]))
        positions = np.insert(positions, coordinates.index("t"), times[:, None], axis=2)
    points = Points(tuple(torch.from_numpy(positions).movedim(-1, 0).contiguous()), grid=False)
    values = {
        leaf: given[leaf] if leaf in given else sample.read(leaf, points, coordinates)
        for leaf in leaves(node)
    }
    return np.zeros((max(len(sample), len(positions)), positions.shape[1])) + np.asarray(
        evaluate(node, values)
    )


class Discretisation(Forms):
    """A state is a vector of all the unknowns' coefficients, each unknown in one of the `blocks`.

    In time, a state may have further rows for its rates.
    """

    def __init__(self, conditions: Conditions, mesh: Mesh, degree: int, stages: int = 1) -> None:
        super().__init__(conditions, mesh, degree)
        bases = {own: Lagrange(self.curved, mesh.vertices, own) for own in set(self.degrees)}
        self.basis, self.bases = bases[degree], [bases[own] for own in self.degrees]
        self.nodes = self.points(self.basis.barycentric)
        ends = np.cumsum([0, *(basis.space.ndof for basis in self.bases)])
        self.size, self.blocks = int(ends[-1]), [slice(*ends[i : i + 2]) for i in range(len(self.names))]
        #: Each unknown's coefficients of the vertices' functions, which alone make up a constant.
        self.uniform = [slice(own.start, own.start + len(mesh.points)) for own in self.blocks]

        #: For each unknown, the nodes at which it is fixed and its value there.
        self.holds: list[list[tuple[np.ndarray, Node]]] = [self._holds(name) for name in self.names]
        held = [np.concatenate([np.zeros(0, int), *(nodes for nodes, _ in own)]) for own in self.holds]
        self.fixed = np.concatenate(
            [basis.determined_by(own) for basis, own in zip(self.bases, held, strict=True)]
        )
        self.coupled = np.flatnonzero(np.array(list(self.space.FreeDofs(coupling=True))) & ~self.fixed)

        problem = self.system.problem
        self.motion = Motion(mesh, self.curved, self.basis, stages) if mesh.geometry.scalars else None
        read = {name_of(leaf) for slope in self.slopes for leaf in leaves(slope)}
        timed = {"t"} & set(problem.domain) | {
            name for name, item in problem.inputs.items() if "t" in item.sensors
        }
        #: Whether the Jacobian is the same for every state and time.
        self.linear = not read & {*problem.outputs, *timed}
        given = [*self.functions, *(leaf for own in self.holds for _, node in own for leaf in leaves(node))]
        self._timed = bool(timed & set(map(name_of, given)))
        self.one_matrix = self.linear and not (self.motion or read & set(problem.inputs))
        pinned = {fixed.name for _, fixed in conditions.points} & set(self.system.multipliers)
        #: For each multiplier that is fixed at a point, its functions' integrals and its constraint's mean.
        self.levelled = {name: self.bases[self.names.index(name)].integrals() for name in pinned}
        self.leaks: dict[str, float] = {}
        #: Floating-point operations so far.
        self.work = 0.0

    def _holds(self, name: str) -> list[tuple[np.ndarray, Node]]:
        mesh, basis, holds = self.mesh, self.bases[self.names.index(name)], []
        for side in self.conditions.sides:
            nodes = basis.on_facets(mesh.facets[np.isin(mesh.pieces, side.pieces)])
            holds += [(nodes, fixed.value) for fixed in side.fixed if fixed.name == name]
        for position, fixed in self.conditions.points:
            if fixed.name == name:
                distances = np.abs(basis.positions - mesh.geometry.unit(position)).max(1)
                holds.append((np.argmin(distances, keepdims=True), fixed.value))
        return holds

    def cases(self, sample: Sample) -> Iterator[Case]:
        for chosen in torch.arange(len(sample)).split(BATCH):
            some, domain = sample.take(chosen), self.system.problem.domain
            displacements: list[Any] = [None] * len(some)
            positions = self.basis.positions[None]
            if self.motion:
                displacements = list(self.motion.displacements(some))
                positions = positions + np.stack([self.motion.at_nodes(own) for own in displacements])
            times = np.full(len(some), domain["t"][0]) if "t" in domain else None
            yield from self._cases(some, displacements, positions, times)

    def at_times(self, case: Case, inputs: Sample, times: np.ndarray) -> list[Case]:
        """The same case, which has these inputs, at other times."""
        if self._timed:
            repeated = inputs.take(torch.zeros(len(times), dtype=torch.long))
            return list(self._cases(repeated, [case.displacement] * len(times), case.positions[None], times))
        return [case._replace(scalars=case.scalars | {TIME: time}) for time in times.tolist()]

    def _cases(
        self, sample: Sample, displacements: list[Any], positions: np.ndarray, times: np.ndarray | None
    ) -> Iterator[Case]:
        problem, coordinates = self.system.problem, self.system.coordinates
        physical, count = self.mesh.geometry.physical, len(displacements)

        def at(node: Node, basis: Lagrange, nodes: Any = slice(None)) -> np.ndarray:
            own = positions if basis is self.basis else basis.positions[None]
            return known(node, sample, coordinates, physical(own[:, nodes]), times=times)

        functions = {leaf: at(leaf, self.basis) @ self.basis.coefficients.T for leaf in self.functions}
        fixed, guess = np.zeros((2, count, self.size))
        for name, basis, block, holds in zip(self.names, self.bases, self.blocks, self.holds, strict=True):
            values = np.full((count, len(basis.first)), np.inf)
            for nodes, node in holds:
                # Where two values meet, the smaller stands: a moving lid must not leak through a wall.
                new = at(node, basis, nodes)
                values[:, nodes] = np.where(np.abs(values[:, nodes]) < np.abs(new), values[:, nodes], new)
            fixed[:, block] = np.where(np.isinf(values), 0, values) @ basis.coefficients.T
            if name in problem.guess:
                guess[:, block] = at(problem.guess[name], basis) @ basis.coefficients.T
        for i in range(count):
            scalars = {
                leaf: float(sample.sensors[name_of(leaf)][i])
                for leaf in self.scalars
                if name_of(leaf) in problem.inputs
            }
            yield Case(
                scalars if times is None else scalars | {TIME: float(times[i])},
                {leaf: values[i] for leaf, values in functions.items()},
                fixed[i, self.fixed],
                guess[i],
                displacements[i],
                positions[i % len(positions)],
            )

    def load(self, case: Case) -> bool:
        """Make this the present case. False if its shape is beyond what the mesh can be moved to."""
        for leaf, parameter in self.scalars.items():
            parameter.Set(case.scalars[leaf])
        for leaf, coefficients in case.functions.items():
            self.functions[leaf].vec.FV().NumPy()[:] = coefficients
        return self.motion is None or self.motion.move(case.displacement)

    def take(self, state: np.ndarray) -> None:
        for function, row in zip(self.derivatives, np.atleast_2d(state), strict=True):
            function.vec.FV().NumPy()[:] = row

    def _assembled(self, state: np.ndarray) -> np.ndarray:
        self.take(state)
        self.residual.Assemble()
        self.work += 50.0 * self.size * len(self.basis.lattice)
        return self.residual.vec.FV().NumPy()

    def residuals(self, state: np.ndarray) -> np.ndarray:
        """Where a point fixes a pressure's level, any net flow is spread evenly, and not drained there."""
        residuals = self._assembled(state).copy()
        for name, integrals in self.levelled.items():
            own, vertices = residuals[self.blocks[self.names.index(name)]], len(self.mesh.points)
            self.leaks[name] = own[:vertices].sum() / integrals[:vertices].sum() / self.length
            own -= self.leaks[name] * self.length * integrals
        return np.where(self.fixed, 0, residuals)

    def factorised(self, state: np.ndarray, lasting: bool = False) -> Factors | None:
        """The Jacobian's inverse, or None if it is singular. Unless it is `lasting`, the next spoils it."""
        form = self.new_jacobian(condense=True) if lasting else self.jacobian
        self.take(state)
        # Cholesky's method is the faster only in three dimensions, and it does not show its pivots.
        cholesky = self.linear and self.mesh.dimensions == 3 and not self.system.multipliers
        try:
            factors = Factors(form.Assemble(), self.coupled, cholesky)
        except (RuntimeError, NgException):
            return None
        self.work += factors.work + 10.0 * self.size * len(self.names) * len(self.basis.lattice) ** 2
        return factors

    def joined(self, coefficients: Mapping[Lagrange, np.ndarray]) -> np.ndarray:
        """The state in which each unknown has those of its basis."""
        return np.concatenate([coefficients[basis] for basis in self.bases])

    def spread(self, numbers: np.ndarray) -> np.ndarray:
        """Each unknown's number, for all of its coefficients."""
        return np.repeat(numbers, [block.stop - block.start for block in self.blocks])

    def owners(self, coefficients: np.ndarray) -> list[str]:
        """The unknowns to which these coefficients belong."""
        found = np.searchsorted([block.stop for block in self.blocks], coefficients, side="right")
        return [self.names[index] for index in np.unique(found)]

    def point_loads(self, state: np.ndarray) -> dict[str, float]:
        """For each primary unknown that is fixed at points, the largest share of all loads that one bears."""
        vertices = len(self.mesh.points)
        shares: dict[str, float] = {}
        starts = {name: self.blocks[self.names.index(name)].start for name in self.system.primary}
        reactions = np.abs(self._assembled(state))
        loads = np.abs(self._assembled(0 * state)) + reactions
        total = sum(loads[start : start + vertices].sum() for start in starts.values())
        for position, (name, _) in self.conditions.points:
            vertex = np.abs(self.mesh.points - self.mesh.geometry.unit(position)).max(1).argmin()
            if name in starts and total > 0:
                shares[name] = max(shares.get(name, 0.0), reactions[starts[name] + vertex] / total)
        return shares

    def points(self, barycentric: np.ndarray) -> np.ndarray:
        """The same places in every element, just inside it, so that a step on its edge has one value."""
        return mapped(self.curved, barycentric + INSET * (1 / barycentric.shape[1] - barycentric))

    def values(self, state: np.ndarray, points: np.ndarray) -> np.ndarray:
        """(points, outputs), for the present case."""
        self.take(state)
        return self.outputs(points).reshape(len(points), -1)

    def along(self, cases: Iterable[Case], states: np.ndarray, points: np.ndarray) -> np.ndarray:
        """The same for each of these cases in turn."""
        values = []
        for case, state in zip(cases, states, strict=True):
            self.load(case)
            values.append(self.values(state, points))
        return np.stack(values)

    def interpolated(self, function: Callable[[Lagrange], np.ndarray]) -> np.ndarray:
        """The state through a function's values, (nodes, outputs), at each basis's nodes."""
        values = {basis: function(basis) for basis in set(self.bases)}
        columns = map(self.system.problem.outputs.index, self.names)
        return np.concatenate(
            [b.coefficients @ values[b][:, i] for b, i in zip(self.bases, columns, strict=True)]
        )
