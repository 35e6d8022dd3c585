"""The linearised collocation equations of many cases, factorised together.

Each element's own unknowns are eliminated first (static condensation). That leaves a sparse system in the
values at the elements' left ends and the readings at fixed points, which may be anywhere.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from opnet.solvers.boundary_value.equations import Equations
from opnet.solvers.boundary_value.spline import GAUSS, POINTS, Spline, columns, reading_rows, table

#: Added to the diagonal if some case is exactly singular, so that it does not stop the others.
RIDGE = 1e-14


class Jacobian:
    """Of implicit Euler over a `step` in pseudo-time, or of Newton's method if there is none.

    `scales` is each output's size, (cases, outputs); it only guides the choice of pivots.
    """

    def __init__(self, equations: Equations, spline: Spline, scales: Tensor, step: Tensor | None) -> None:
        self.equations, self.spline = equations, spline
        system, mesh = equations.system, spline.mesh
        self.order = len(system.lower)
        self.slopes = equations.slopes(spline)
        self.inertia = {} if step is None else equations.inertia(spline, self.slopes, step)
        self._condense(scales)

        # Continuity to the next element; in place of that, a case's last element has its conditions.
        self.last, self.cases = mesh.high == 1, spline.present.nonzero()[:, 0]
        everywhere, right = torch.arange(len(mesh)), mesh.low.new_ones(1)
        rows = [reading_rows(mesh, spline.orders, *system.index(r), everywhere, right) for r in system.lower]
        self.ends = torch.stack(rows, dim=1)
        ends = self._reduced(self.ends, self.response)
        ends[self.last] = torch.nn.functional.pad(
            equations.condition_slopes(spline)[self.cases], (self.order, 0)
        )
        # Each reading at a fixed point is an unknown, with an equation that defines it.
        self.pinned_in, self.pins = equations.pins[0][self.cases], equations.pins[1][self.cases, :, None]
        pins = self._reduced(self.pins, self.response[self.pinned_in])[:, :, 0]
        self._factorise(ends, pins, scales)

    def _condense(self, scales: Tensor) -> None:
        """`response` takes an element's left values and its case's pinned readings to its own unknowns."""
        system, mesh, orders = self.equations.system, self.spline.mesh, self.spline.orders
        size, rows = self.spline.coefficients.shape[1], (len(mesh), len(orders), POINTS)
        matrix, sizes = scales.new_zeros(*rows, size + len(system.pinned)), scales.new_zeros(rows)
        for reading, slope in [*self.slopes.items(), *((r, -slope) for r, slope in self.inertia.items())]:
            output, derivative = system.index(reading)
            if reading in system.pinned:
                matrix[..., size + system.pinned.index(reading)] = slope
                continue
            functions = (
                table(orders[output], derivative, GAUSS) * mesh.stretch(orders[output], derivative)[:, None]
            )
            matrix.index_add_(3, columns(orders)[output], slope[..., None] * functions[:, None])
            sizes += slope.abs() * (scales[mesh.case, output] / mesh.width**derivative)[:, None, None]
        self.row_sizes = sizes.flatten(1)
        matrix = matrix.flatten(1, 2) / self.row_sizes[..., None]
        self.local = torch.linalg.lu_factor_ex(matrix[..., self.order : size])[:2]
        given = torch.cat([matrix[..., : self.order], matrix[..., size:]], dim=2)
        self.response = -torch.linalg.lu_solve(*self.local, given)

    def _reduced(self, rows: Tensor, response: Tensor) -> Tensor:
        reduced = rows[..., self.order :] @ response
        reduced[..., : self.order] += rows[..., : self.order]
        return reduced

    def _factorise(self, ends: Tensor, pins: Tensor, scales: Tensor) -> None:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        system, mesh = self.equations.system, self.spline.mesh
        lefts = torch.arange(len(mesh) * self.order).view(len(mesh), -1)
        pinned = lefts.numel() + torch.arange(pins.shape[:2].numel()).view(pins.shape[:2])
        #: For each element, the unknowns that `response` reads.
        self.unknowns = torch.cat([lefts, pinned[torch.searchsorted(self.cases, mesh.case)]], dim=1)

        # Every row also has one entry of minus one: for the next left value, or for the pinned reading.
        values = torch.cat([ends.flatten(0, 1), pins.flatten(0, 1)])
        owners = torch.cat([lefts.flatten() // self.order, self.pinned_in.flatten()])
        other = torch.cat([lefts.roll(-1, 0).flatten(), pinned.flatten()])
        minus = torch.cat(
            [(self.last.double() - 1).repeat_interleave(self.order), -values.new_ones(pinned.numel())]
        )
        values = torch.cat([values, minus[:, None]], dim=1)
        where = torch.cat([self.unknowns[owners], other[:, None]], dim=1)

        outputs = [[system.index(reading)[0] for reading in part] for part in (system.lower, system.pinned)]
        self.column_sizes = torch.cat(
            [scales[mesh.case][:, outputs[0]].flatten(), scales[self.cases][:, outputs[1]].flatten()]
        )
        values = values * self.column_sizes[where]
        self.sparse_sizes = values.abs().amax(1)
        values = (values / self.sparse_sizes[:, None]).nan_to_num(0, 0, 0)
        rows, entries = values.nonzero().T
        size = len(values)
        matrix = sparse.csc_array((values[rows, entries], (rows, where[rows, entries])), shape=(size, size))
        try:
            self.factor = splu(matrix)
        except RuntimeError:
            ridge = RIDGE * torch.linspace(1, 2, size, dtype=torch.float64)
            self.factor = splu(matrix + sparse.diags_array(ridge.numpy(), format="csc"))

    def moving(self, change: Spline) -> Tensor:
        """The inertia of a change, to be taken from the residuals."""
        total = change.coefficients.new_zeros(len(change.mesh), len(change.orders), POINTS)
        for reading, slope in self.inertia.items():
            total += slope * change.inside(*self.equations.system.index(reading), GAUSS)[:, None]
        return total

    def correction(self, spline: Spline, moved: Spline | None = None) -> Spline:
        """Newton's step from a spline on the same mesh, which has `moved` in this step of pseudo-time."""
        inside, conditions = self.equations.residuals(spline)
        coefficients = spline.coefficients
        ends = (self.ends @ coefficients[..., None])[..., 0] - coefficients[:, : self.order].roll(-1, 0)
        ends[self.last] = conditions[self.cases]
        return self.solve(inside if moved is None else inside - self.moving(moved), ends)

    def solve(self, inside: Tensor, ends: Tensor | float = 0.0) -> Spline:
        """The change that cancels these residuals: at the Gauss points, and of continuity and conditions."""
        own = -torch.linalg.lu_solve(*self.local, (inside.flatten(1) / self.row_sizes)[..., None])
        spilled = (self.ends[..., self.order :] @ own)[..., 0].masked_fill(self.last[:, None], 0)
        pins = self.pins[..., self.order :] @ own[self.pinned_in]
        target = -torch.cat([(ends + spilled).flatten(), pins.flatten()]) / self.sparse_sizes
        found = (torch.from_numpy(self.factor.solve(target.numpy())) * self.column_sizes)[self.unknowns]
        own = own + self.response @ found[..., None]
        return replace(self.spline, coefficients=torch.cat([found[:, : self.order], own[..., 0]], dim=1))
