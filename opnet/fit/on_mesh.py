"""The POD of solved cases at the nodes of the solver's mesh, where refined places count the most."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opnet.fit.regression.snapshots import Basis
from opnet.fit.regression.solved import Snapshots, Table
from opnet.model.elements import ElementMesh, MeshOperator
from opnet.model.part import Part
from opnet.numerics.chebyshev import Partition
from opnet.solvers.solver import Solution

#: Where a shape varies, its nodes' positions are decomposed like one more output. No output has this name.
MOTION = "(motion)"


@dataclass(frozen=True)
class MeshBasis(Basis):
    """Its `trunks` are only the modes, (modes, nodes)."""

    mesh: ElementMesh

    def operator(self, encoder: Part, branch: Part) -> MeshOperator:
        return MeshOperator(encoder, branch, self.mesh, self.trunks, self.offsets, self.scales)


class MeshSnapshots(Snapshots):
    def __init__(self, outputs: Sequence[str], box: list[Partition], tolerance: float, moves: bool) -> None:
        super().__init__(outputs, box, tolerance, 0)
        self.moves, self.tables = moves, {}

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
        if self.moves:
            values[MOTION] = (positions - self.rest).flatten(1)
        for name, own in values.items():
            self.tables.setdefault(name, Table(own.shape[1:])).add(own, self.tolerance)
        return solved

    def _trunk(self, modes: Tensor) -> Any:
        return modes

    def basis(self, error: float = 0.0, most: int | None = None) -> MeshBasis:
        basis = super().basis(error, most)
        rest, motions = self.rest.clone(), torch.zeros(0, self.rest.numel(), dtype=torch.float64)
        if self.moves:
            rest += basis.offsets.pop(MOTION)
            motions = basis.scales.pop(MOTION) * basis.trunks.pop(MOTION)
        return MeshBasis(**vars(basis), mesh=ElementMesh(vars(self.simplices), rest, motions))
