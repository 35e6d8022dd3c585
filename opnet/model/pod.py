"""Trunks whose basis is the data's proper orthogonal decomposition (Lu et al., 2022)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from opnet.fields import Orders, Points
from opnet.model.nodes import Nodes, local_fit
from opnet.model.operator import Trunk


class PodTrunk(Trunk):
    """`modes` is (nodes, size): each basis function in the form from which `nodes` interpolates it."""

    modes: Tensor

    def __init__(self, nodes: Nodes, modes: Tensor) -> None:
        super().__init__()
        self.nodes, self.size = nodes, modes.shape[1]
        self.keep("modes", modes)
        self.remembered: tuple[tuple, Sequence[Tensor], Tensor] | None = None

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        exporting = torch.compiler.is_exporting()
        if not exporting and not points.shared:
            at_nodes = coefficients @ self.modes.T
            return [self.nodes.of_cases(at_nodes, points.coords, order) for order in orders]
        if not exporting and not coefficients.requires_grad and 2 * len(coefficients) < self.size:
            # A few cases cost less to interpolate than all the modes.
            at_nodes = self.modes @ coefficients.T
            found = [self.nodes.interpolate(at_nodes, points, order).T for order in orders]
        else:
            found = [coefficients @ self.basis(points, order).T for order in orders]
        return [values.reshape(-1, *points.shape) for values in found]

    def basis(self, points: Points, orders: Orders) -> Tensor:
        """(points, size). The last one is kept, since training asks for the same points at every step."""
        if torch.compiler.is_exporting() or any(c.requires_grad for c in points.coords):
            return self.nodes.interpolate(self.modes, points, orders)
        held = (self.modes, *points.coords)
        key = (orders, torch.is_inference_mode_enabled(), *map(id, held))
        if self.remembered is None or self.remembered[0] != key:
            self.remembered = (key, held, self.nodes.interpolate(self.modes, points, orders))
        return self.remembered[2]


class MovingTrunk(Trunk):
    """For a mesh that deforms with the input: the coefficients give the nodes' values and their places too.

    `modes` is (nodes, m). The places are `rest + coefficients @ motions.T`, with `rest` (nodes, coordinates)
    and `motions` (nodes * coordinates, size - m).
    """

    fixed_basis = False
    modes: Tensor
    rest: Tensor
    motions: Tensor
    units: Tensor

    def __init__(self, modes: Tensor, rest: Tensor, motions: Tensor, units: Tensor) -> None:
        super().__init__()
        self.size = modes.shape[1] + motions.shape[1]
        for name, fixed in {"modes": modes, "rest": rest, "motions": motions, "units": units}.items():
            self.keep(name, fixed)

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        of_values, of_places = coefficients.split([self.modes.shape[1], self.motions.shape[1]], dim=1)
        values = of_values @ self.modes.T
        nodes = self.rest + (of_places @ self.motions.T).unflatten(1, self.rest.shape)
        asked = torch.stack(points.scattered().coords, dim=-1).expand(coefficients.shape[0], -1, -1)
        stencils = [local_fit(nodes, asked, self.units, order) for order in orders]
        return [stencil.of_cases(values).reshape(-1, *points.shape) for stencil in stencils]
