"""A POD-DeepONet whose trunk is held on finite elements, which may move with the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opnet.fields import Fields, Orders, Points
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.numerics.curved import Stencil, fields_of, in_time, locate, modes_at, slopes
from opnet.numerics.simplices import ElementValues, InTime, Simplices


class ElementMesh(Part):
    """`joints` has the fields of `Simplices`. The nodes lie at `rest + coefficients @ motions`.

    `rest` is (nodes, dimensions), and `motions` is (modes, nodes * dimensions), with no modes if it is fixed.
    Time, if there is any, is cut at `breaks`.
    """

    elements: Tensor
    rest: Tensor
    motions: Tensor
    breaks: Tensor

    def __init__(
        self, joints: Mapping[str, Any], rest: Tensor, motions: Tensor, breaks: Tensor | None = None
    ) -> None:
        super().__init__()
        self.joints = Simplices(**joints)
        for name, fixed in {"elements": joints["elements"], "rest": rest, "motions": motions}.items():
            self.keep(name, fixed)
        if breaks is not None:
            self.keep("breaks", breaks)
        self.remembered: tuple[Points, Stencil] | None = None
        slopes(rest.shape[1], joints["degree"])  # It is cached, so it must not first be made in a trace.

    @property
    def simplices(self) -> Simplices:
        return replace(self.joints, elements=self.elements)

    def positions(self, coefficients: Tensor) -> Tensor:
        """The last coefficients of any output are those of the motions."""
        if not len(self.motions):
            return self.rest[None]
        return self.rest + (coefficients[:, -len(self.motions) :] @ self.motions).unflatten(
            1, self.rest.shape
        )

    def stencil(self, coefficients: Tensor, points: Points) -> Stencil:
        """On a fixed mesh the last one is kept, since each output and derivative asks for the same."""
        if len(self.motions) or torch.compiler.is_exporting():
            return locate(self.simplices, self.positions(coefficients), points)
        if self.remembered is None or not _same_in_space(self.remembered[0], points, self.joints.time):
            with torch.inference_mode(False):
                self.remembered = points, locate(self.simplices, self.rest[None], points)
        return self.remembered[1]


def _same_in_space(first: Points, second: Points, time: int | None) -> bool:
    pairs = (own for axis, own in enumerate(zip(first.coords, second.coords, strict=True)) if axis != time)
    return first.grid == second.grid and all(a.device == b.device and torch.equal(a, b) for a, b in pairs)


class ElementTrunk(Trunk):
    """`modes` is (modes, nodes)."""

    modes: Tensor

    def __init__(self, mesh: ElementMesh, modes: Tensor) -> None:
        super().__init__()
        self.mesh, self.size, self.fixed_basis = mesh, len(modes) + len(mesh.motions), not len(mesh.motions)
        self.keep("modes", modes)

    def at_nodes(self, coefficients: Tensor) -> Tensor:
        return coefficients[:, : len(self.modes)] @ self.modes

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        stencil = self.mesh.stencil(coefficients, points)
        if self.fixed_basis and points.shared and not torch.compiler.is_exporting():
            bases = (modes_at(stencil, self.modes, order)[0] for order in orders)
            return [(coefficients @ basis.T).view(-1, *points.shape) for basis in bases]
        values = self.at_nodes(coefficients)
        return [stencil.of(values, order).reshape(-1, *points.shape) for order in orders]


class EvolvingTrunk(ElementTrunk):
    """Each of its `modes` is (times, functions), on the `functions` of space (Tucker, 1966)."""

    functions: Tensor

    def __init__(self, mesh: ElementMesh, modes: Tensor, functions: Tensor) -> None:
        super().__init__(mesh, modes)
        self.keep("functions", functions)

    def at_nodes(self, coefficients: Tensor) -> Tensor:
        return (coefficients[:, : len(self.modes)] @ self.modes.flatten(1)).unflatten(1, self.modes.shape[1:])

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        stencil, values = self.mesh.stencil(coefficients, points), self.at_nodes(coefficients)
        return [in_time(values, self.functions, self.mesh.breaks, stencil, points, own) for own in orders]


class MeshOperator(Operator):
    """The branch gives the coefficients of each output's `modes`, and then those of the mesh's motions.

    In time, `functions` has each output's functions of space.
    """

    def __init__(
        self,
        encoder: Part,
        branch: Part,
        mesh: ElementMesh,
        modes: Mapping[str, Tensor],
        offsets: Mapping[str, float],
        scales: Mapping[str, float],
        functions: Mapping[str, Tensor] | None = None,
    ) -> None:
        trunks = {
            name: EvolvingTrunk(mesh, own, functions[name]) if functions else ElementTrunk(mesh, own)
            for name, own in modes.items()
        }
        super().__init__(encoder, branch, trunks, offsets, scales)
        self.mesh, self.element_trunks = mesh, trunks

    def coefficients(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        sizes = [len(trunk.modes) for trunk in self.element_trunks.values()]
        *parts, motion = self.branch(self.encoder(inputs)).split([*sizes, len(self.mesh.motions)], dim=1)
        if len(self.mesh.motions):
            parts = [torch.cat([own, motion], dim=1) for own in parts]
        return dict(zip(self.trunk_of, parts, strict=True))

    def fields(self, coefficients: Mapping[str, Tensor]) -> Fields:
        """Where the mesh moves, the outputs share one search for the points."""
        if len(self.mesh.motions):
            return fields_of(self._at_nodes(coefficients))
        return super().fields(coefficients)

    def on_mesh(self, inputs: Mapping[str, Tensor]) -> ElementValues:
        return self._at_nodes(self.coefficients(inputs))

    def mesh_at_rest(self) -> ElementValues:
        return ElementValues(self.mesh.simplices, self.mesh.rest[None], {})

    def _at_nodes(self, coefficients: Mapping[str, Tensor]) -> ElementValues:
        values = {
            name: self.offsets[name] + self.scales[name] * trunk.at_nodes(coefficients[name])
            for name, trunk in self.element_trunks.items()
        }
        functions = {
            name: own.functions for name, own in self.element_trunks.items() if isinstance(own, EvolvingTrunk)
        }
        positions = self.mesh.positions(next(iter(coefficients.values())))
        time = InTime(self.mesh.breaks, functions) if functions else None
        return ElementValues(self.mesh.simplices, positions, values, time)
