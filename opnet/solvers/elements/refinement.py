"""Measuring a mesh's error against the next degree, and refining it where that error arises."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import ngsolve
import numpy as np
import torch

from opnet.numerics.simplices import ElementValues, lagrange
from opnet.problem.inputs import Sample
from opnet.solvers.elements.answers import Answers
from opnet.solvers.elements.conditions import Conditions
from opnet.solvers.elements.discretisation import Case, Discretisation
from opnet.solvers.elements.lagrange import Lagrange
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.newton import Newton
from opnet.solvers.elements.norm import FLAT
from opnet.solvers.elements.scales import Scales
from opnet.solvers.elements.starts import Starts, tour
from opnet.solvers.solver import Unsolved

#: The elements that are left unrefined hold the error over a factor in this range (Dörfler, 1996).
REDUCTIONS = 2.0, 20.0
#: At least this share of the elements is refined, so that there are few rounds.
FEWEST_MARKED = 0.1
#: A corner is refined once more for each factor of this in its error, up to so many times a round.
CORNER_FACTOR, CORNER_PASSES = 4.0, 5
#: No element is made smaller than the first of these. Those below the second surround a singular point,
#: where a pressure may have no finite norm, and are left out of the error.
SMALLEST, SINGULAR = 1e-6, 5e-5
#: A point may fix a level, but not bear more than this share of the loads.
POINT_LOAD = 0.02
#: A net flow of this share is no error of the first mesh.
LEAK = 0.2
#: Newton's tolerance for cases that only steer the mesh.
TOLERANCE = 1e-5
#: Nodes are moved this share of the way into their elements before they are sought in a coarser mesh.
INSET = 1e-3


class Difference(NamedTuple):
    """Each output's root mean square difference between two degrees, its mean, and its spread about that.

    An output that is zero has the spread at which it would matter. `leak` is the share of any net flow.
    """

    misses: np.ndarray
    means: np.ndarray
    spreads: np.ndarray
    leak: float

    def errors(self, levels: np.ndarray | float) -> np.ndarray:
        """Each output's, against its variation about these levels."""
        variation, sizes = (np.hypot(self.spreads, own) for own in (self.means - levels, self.means))
        return (self.misses / np.maximum(variation, FLAT * sizes)).clip(self.leak)


class Trial:
    """Some cases on one mesh. `errors` is each one's worst relative error, or infinite if it was not solved.

    `strict` measures that against each output's variation, and `indicators` is each element's share of it.
    """

    def __init__(
        self, conditions: Conditions, mesh: Mesh, degree: int, scales: Scales, stages: int = 1
    ) -> None:
        self.mesh, self.scales = mesh, scales
        self.equations, self.finer = (
            Discretisation(conditions, mesh, own, stages) for own in (degree, degree + 1)
        )
        self.newton, self.check = (Newton(own, scales.of_unknowns) for own in (self.equations, self.finer))
        rule = ngsolve.IntegrationRule(ngsolve.TRIG if mesh.dimensions == 2 else ngsolve.TET, 2 * degree + 2)
        self.places = places = np.array([(*point, 1 - sum(point)) for point in rule.points])
        self.weights = np.array(rule.weights) / sum(rule.weights)
        self.points, self.finer_points = self.equations.points(places), self.finer.points(places)
        self.sizes = mesh.volumes ** (1 / mesh.dimensions)
        self.indicators = np.zeros(len(mesh))
        #: Whether the conditions have been checked. Rounding would blur that on a steeply graded mesh.
        self.sound = False
        #: Why a case was not solved, if that is known.
        self.cause = ""

    def run(self, sample: Sample, starts: Starts) -> None:
        self._begin(sample)
        equations, keys = self.equations, starts.keys_of(sample)
        cases, finer_cases = list(equations.cases(sample)), list(self.finer.cases(sample))
        #: Each solved case with its state, at this degree and at the next.
        self.solved: dict[int, tuple[tuple[Case, np.ndarray], tuple[Case, np.ndarray]]] = {}

        def solved() -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray | None]]:
            for i in tour(keys):
                if (state := self.newton.solve(cases[i], starts.near(keys[i]), TOLERANCE)) is not None:
                    if not equations.linear:
                        starts.add(keys[i], state)
                    yield i, state, equations.values(state, self.points), self._raised(state)

        def check(i: int, state: np.ndarray, rough: np.ndarray, start: np.ndarray | None) -> None:
            if (better := self._improved(finer_cases[i], start)) is None:
                return
            values = self.finer.values(better, self.finer_points)
            if difference := self._compare(rough[None], values[None], np.ones(1)):
                self._note(i, difference)
                self.solved[i] = (cases[i], state), (finer_cases[i], better)

        # With a second core, one case is checked while the next is solved.
        with ThreadPoolExecutor(1) as pool:
            checking = pool.map if torch.get_num_threads() > 1 else map
            list(checking(lambda found: check(*found), solved()))

    def _begin(self, sample: Sample) -> None:
        self.sample, self.differences = sample, dict[int, Difference]()
        self.errors, self.strict = np.full((2, len(sample)), np.inf)

    def _note(self, case: int, difference: Difference) -> None:
        self.differences[case] = difference
        self.errors[case] = difference.errors(0.0).max()
        self.strict[case] = difference.errors(difference.means).max()

    def meshes(self) -> tuple[Sample, list[ElementValues], list[float] | None]:
        """The solved cases' inputs, their values at both degrees, and the times at which to compare those."""
        meshes = []
        for degree, equations in enumerate((self.equations, self.finer)):
            answers = Answers(equations)
            cases = [answers.read(equations, *own[degree]) for own in self.solved.values()]
            meshes.append(answers.on_mesh(cases))
        return self.sample.take(torch.tensor(list(self.solved))), meshes, None

    def states(self) -> dict[int, np.ndarray]:
        """For each solved case, its states at a few times, or its only one."""
        return {i: state[None] for i, ((_, state), _) in self.solved.items()}

    def _raised(self, state: np.ndarray) -> np.ndarray | None:
        """The same state at the next degree, unless the equations need no start."""
        equations = self.equations

        def at_nodes(basis: Lagrange) -> np.ndarray:
            return basis.gather(equations.values(state, equations.points(basis.barycentric)))

        return None if equations.linear else self.finer.interpolated(at_nodes)

    def _improved(self, case: Case, start: np.ndarray | None) -> np.ndarray | None:
        """The solution at the next degree, by one step of Newton's method."""
        finer, better = self.finer, self.check.step(case, start)
        if better is None or (factors := self.check.inverse) is None:
            return None
        if not self.sound:
            self._check_conditions(better, factors.undetermined())
        system = finer.system
        growing = 0 if finer.linear or system.problem.guess or system.multipliers else factors.growing()
        # Among several unknowns, only an odd number of such pivots proves that a mode grows.
        if growing % 2 or (growing and len(finer.names) == 1):
            raise Unsolved("finite elements found only an unstable solution; a guess picks the one to take")
        return better

    def _check_conditions(self, state: np.ndarray, undetermined: np.ndarray) -> None:
        finer, fault = self.finer, self.finer.conditions.fault
        if names := finer.owners(undetermined):
            raise fault(
                f"the equations leave {' and '.join(names)} undetermined, since nothing holds it: fix its "
                "value on a boundary or at a point"
            )
        if loaded := [name for name, share in finer.point_loads(state).items() if share > POINT_LOAD]:
            raise fault(
                f"a point at which {loaded[0]} is fixed bears a load, and so {loaded[0]} has no finite "
                "solution: fix it on a piece of boundary"
            )

    def _compare(
        self, rough: np.ndarray, values: np.ndarray, durations: np.ndarray, steers: bool = True
    ) -> Difference | None:
        """Each is (times, points, outputs). A steady case has one time. If it `steers`, it marks elements."""
        shape = len(durations), len(self.mesh), len(self.weights), -1
        values, misses = values.reshape(shape), (rough - values).reshape(shape)
        if not np.isfinite(misses).all():
            return None
        shares = self.mesh.volumes / self.mesh.volumes.sum()
        counted = shares * (self.sizes > SINGULAR)

        def mean(own: np.ndarray) -> np.ndarray:
            return durations @ (counted @ (self.weights @ own))

        def norm(own: np.ndarray) -> np.ndarray:
            return np.sqrt(mean(own**2))

        sizes = norm(values)
        scales = self.scales.of_outputs(sizes, norm(misses))
        means = np.where(scales == sizes, mean(values), 0)
        spreads = np.where(scales == sizes, norm(values - means), scales)
        if steers:
            variation = np.maximum(spreads, FLAT * sizes)
            self.indicators += shares * (durations @ self._unresolved(values / variation))
        # Both degrees would spread the same net flow, if the conditions allow no other solution.
        leaks = [
            abs(leak) / (self.scales.constraints[name] @ scales) for name, leak in self.finer.leaks.items()
        ]
        if max(leaks, default=0) > LEAK and not self.sound:
            raise self.finer.conditions.fault(
                "the conditions force a net flow through the boundary, or fix a pressure's level twice"
            )
        self.sound = True
        return Difference(norm(misses), means, spreads, max(leaks, default=0.0))

    def _unresolved(self, values: np.ndarray) -> np.ndarray:
        """The energy in each element of what the lower degree cannot hold.

        Unlike the error itself, which spreads, that is large only where the error arises.
        """
        system, degree = self.equations.system, self.equations.degree
        steepness = degree * self.mesh.volumes.sum() ** (1 / self.mesh.dimensions) / self.sizes
        energy, root = np.zeros(values.shape[:2]), np.sqrt(self.weights)
        for column, name in enumerate(system.problem.outputs):
            primary = name in system.primary
            held = lagrange(torch.from_numpy(self.places), degree if primary else degree - 1).numpy()
            basis = np.linalg.qr(root[:, None] * held).Q
            own = values[..., column] * root
            energy += np.square(own - own @ basis @ basis.T).sum(-1) * (steepness**2 if primary else 1)
        return energy

    def refined(self, reduction: float, growth: float) -> Mesh:
        """A mesh meant to divide the error by `reduction`, with up to about `growth` times the elements."""
        mesh = self.mesh
        indicators = np.where(self.sizes > SMALLEST, self.indicators, 0)
        if not indicators.any():
            return mesh.refined(np.ones(len(mesh), dtype=bool))
        ranked = np.sort(indicators)[::-1]
        bulk = 1 - np.clip(reduction, *REDUCTIONS) ** -2
        count = max(np.searchsorted(ranked.cumsum(), bulk * ranked.sum()), FEWEST_MARKED * len(mesh))
        count = min(
            count, (growth - 1) * len(mesh) / 2 ** (mesh.dimensions + 0.5), np.count_nonzero(ranked) - 1
        )
        threshold = ranked[int(count)]
        worst = np.zeros(len(mesh.points))
        np.maximum.at(worst, mesh.vertices, indicators[:, None])
        corners = mesh.singular_corners()
        finer = mesh.refined(indicators >= threshold)
        for done in range(CORNER_PASSES):
            hot = corners[worst[corners] > threshold * CORNER_FACTOR ** (done + 1)]
            marked = np.isin(finer.vertices, hot).any(1) & (finer.volumes > SMALLEST**mesh.dimensions)
            if not marked.any():
                break
            finer = finer.refined(marked)
        return finer

    def carried(self, states: list[np.ndarray], onto: Discretisation) -> list[np.ndarray]:
        """States of this mesh, roughly, on a finer one."""
        equations, places = self.equations, {}
        for own in (equations, onto):
            if own.motion:
                own.motion.move(None)
        for basis in set(onto.bases):
            centres = onto.mesh.points[onto.mesh.vertices].mean(1)[basis.first // len(basis.lattice)]
            points = equations.curved(*(basis.positions + INSET * (centres - basis.positions)).T)
            # A node that a curved edge leaves outside takes the place of the next that is inside.
            found = np.flatnonzero(points["nr"] >= 0)
            places[basis] = points[
                found[np.searchsorted(found, np.arange(len(points))).clip(max=len(found) - 1)]
            ]

        def carry(state: np.ndarray) -> np.ndarray:
            return onto.interpolated(lambda basis: equations.values(state, places[basis]))

        return list(map(carry, states))
