"""The POD of solved cases at the nodes of the solver's mesh, where refined places count the most."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opnet.fit.regression.adaptive import NEGLIGIBLE, Adaptive, Fit
from opnet.fit.regression.encoding import encode
from opnet.fit.regression.polynomial import fit_polynomial
from opnet.fit.regression.snapshots import Basis
from opnet.fit.regression.solved import Snapshots, Table
from opnet.model.elements import ElementMesh, MeshOperator
from opnet.model.part import Part
from opnet.numerics.chebyshev import Partition
from opnet.numerics.simplices import InTime
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.solvers.solver import Solution, Solver

#: Where a shape varies, its nodes' positions are decomposed like one more output. No output has this name.
MOTION = "(motion)"
#: A regression aims no further below the mesh's own error than by this factor.
BELOW_MESH = 3
#: Nor below this where each case is a march, which costs too much for more digits.
MARCHED_GOAL = 5e-5
#: A positive input whose ends are in this ratio is also tried by its logarithm.
WIDE = 4


@dataclass(frozen=True)
class MeshBasis(Basis):
    """Its `trunks` are only the modes, (modes, nodes), or in time (modes, times, `functions`)."""

    mesh: ElementMesh
    functions: dict[str, Tensor] | None

    def operator(self, encoder: Part, branch: Part) -> MeshOperator:
        return MeshOperator(
            encoder, branch, self.mesh, self.trunks, self.offsets, self.scales, self.functions
        )


class MeshSnapshots(Snapshots):
    def __init__(self, problem: Problem, tolerance: float) -> None:
        box = [Partition(list(ends), [1]) for ends in problem.domain.values()]
        super().__init__(problem.outputs, box, tolerance, 0)
        self.moves, self.tables = bool(problem.shape and problem.shape.inputs), {}
        self.time: InTime | None = None

    def add(self, solution: Solution) -> Tensor:
        solved, cases = solution.converged, solution.mesh
        assert cases
        if not solved.any():
            return solved
        values = {name: cases.values[name][solved] for name in self.outputs}
        positions = cases.positions.expand(len(solved), -1, -1)[solved if self.moves else slice(1)]
        if not self.tables:
            self.simplices = cases.simplices
            self.rest = positions[0].mean(0).expand_as(positions[0]) if self.moves else positions[0]
        elif self.time and cases.time:
            self._widen(self.time.modes, cases.time.modes)
        self.time = cases.time
        if self.moves:
            values[MOTION] = (positions - self.rest).flatten(1)
        for name, own in values.items():
            self.tables.setdefault(name, Table(own.shape[1:])).add(own, self.tolerance)
        return solved

    def _widen(self, old: dict[str, Tensor], new: dict[str, Tensor]) -> None:
        """The solver's functions of space have grown in number, and still span the old ones."""
        for name, own in new.items():
            table = self.tables[name]
            table.functions = table.functions @ (old[name] @ own.T * len(own) / own.shape[1])

    def _trunk(self, modes: Tensor) -> Any:
        return modes

    def basis(self, error: float = 0.0, most: int | None = None) -> MeshBasis:
        basis = super().basis(error, most)
        rest, motions = self.rest.clone(), torch.zeros(0, self.rest.numel(), dtype=torch.float64)
        if self.moves:
            rest += basis.offsets.pop(MOTION)
            motions = basis.scales.pop(MOTION) * basis.trunks.pop(MOTION)
        mesh = ElementMesh(vars(self.simplices), rest, motions, self.time.breaks if self.time else None)
        return MeshBasis(**vars(basis), mesh=mesh, functions=self.time.modes if self.time else None)


class MeshAdaptive(Adaptive):
    def __init__(
        self,
        solver: Solver,
        solve: Callable[[Sample], Solution],
        affine: bool,
        tolerance: float | None,
        modes: int | None,
    ) -> None:
        super().__init__(solver, solve, affine, tolerance, modes)
        self.goal = max(self.goal, solver.error / BELOW_MESH)
        if "t" in self.problem.domain and not (tolerance or affine):
            self.goal = max(self.goal, MARCHED_GOAL)
        self.kernel_goal = max(self.kernel_goal, self.goal)
        self.snapshots = MeshSnapshots(self.problem, self.snapshots.tolerance)

    def wide(self) -> list[str]:
        """The scalars that are worth reading by their logarithms: an answer often goes as 1 / k."""
        spans = {name: span for (name, _), span in self.problem.ranges.items()}
        scalars = [name for name in spans if not self.problem.inputs[name].sensors]
        return [name for name in scalars if spans[name].log or 0 < WIDE * spans[name].low <= spans[name].high]

    def _over_scalars(self) -> Iterator[Fit]:
        yield from super()._over_scalars()
        yield from self._logarithmic()

    def _logarithmic(self) -> Iterator[Fit]:
        """Cases are costly here, and so are tried on one more scale."""
        untried = [name for name in self.wide() if not self.problem.ranges[name, name].log]
        if untried and not self.affine and self.history and self.history[-1][1] > self.goal:
            marks = dict.fromkeys(self.wide(), torch.tensor(True))
            encoding = encode(self._inputs(), self.problem.signature, marks)
            basis, targets = self._basis(self.history[-1][1] / NEGLIGIBLE**2)
            yield Fit("logarithmic", basis.operator(encoding.encoder(), fit_polynomial(encoding, targets)))
