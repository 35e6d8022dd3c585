"""A branch that solves the equations in its trunk's basis. It holds their trees, so it is not in `model/`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from opnet.fields import contract
from opnet.model.part import Part
from opnet.problem.expression import FORGIVING, Leaf, evaluate, from_plain, leaves, partial

#: Cases are solved a few at a time, so that no Jacobian holds more values than this.
BLOCK = 2**20
#: The normal matrix's diagonal grows by this share, so that it is positive definite in spite of rounding.
RIDGE = 1e-14
#: The Newton-Schulz iteration takes a step for each factor of two in the condition number, and a few more.
INVERSION_STEPS = 50
#: Newton's method comes down an exponential by only a factor of e a step.
MOST_EXTRA_STEPS = 30


class InputAtPoints(Part):
    """An input on a grid, from its values at the sensors. `tables` has (points, sensors) for each axis."""

    def __init__(self, name: str, tables: Sequence[Tensor]) -> None:
        super().__init__()
        self.name, self.shape = name, [table.shape[1] for table in tables]
        for axis, table in enumerate(tables):
            self.keep(f"table{axis}", table)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """(cases, points), or (cases, 1) for a scalar, which has no tables."""
        if not self.shape:
            return inputs[self.name][:, None]
        tables = [self.get_buffer(f"table{axis}") for axis in range(len(self.shape))]
        return contract(inputs[self.name].reshape(-1, *self.shape), tables, grid=True).flatten(1)


class EquationAtPoints(Part):
    """An equation's residual at fixed points, as a function of the inputs and the trunk's coefficients.

    `residual` is its tree. Each of the leaves, in order, has one of `sources`: an input, a coordinate's
    (points,), or None for a reading of an output. Reading k is `offsets[k] + tables[k] @ coefficients`.
    """

    tables: Tensor
    offsets: Tensor

    def __init__(
        self,
        residual: list[Any],
        sources: Sequence[InputAtPoints | Tensor | None],
        tables: Tensor,
        offsets: Tensor,
    ) -> None:
        super().__init__()
        self.residual = from_plain(residual)
        self.readings: list[Leaf] = []
        self.coordinates: list[Leaf] = []
        self.inputs: list[Leaf] = []
        self.readers = nn.ModuleList()
        for leaf, source in zip(leaves(self.residual), sources, strict=True):
            if source is None:
                self.readings.append(leaf)
            elif isinstance(source, Tensor):
                self.keep(f"coordinate{len(self.coordinates)}", source)
                self.coordinates.append(leaf)
            else:
                self.readers.append(source)
                self.inputs.append(leaf)
        self.slope_trees = [partial(self.residual, reading) for reading in self.readings]
        self.keep("tables", tables)
        self.keep("offsets", offsets)

    def known(self, inputs: Mapping[str, Tensor]) -> dict[Leaf, Tensor]:
        """The leaves that do not depend on the coefficients."""
        values = {leaf: self.get_buffer(f"coordinate{n}") for n, leaf in enumerate(self.coordinates)}
        return values | {leaf: read(inputs) for leaf, read in zip(self.inputs, self.readers, strict=True)}

    def read(self, known: Mapping[Leaf, Tensor], coefficients: Tensor) -> dict[Leaf, Tensor]:
        """All the leaves."""
        tables = zip(self.readings, self.tables.unbind(), self.offsets.unbind(), strict=True)
        return {**known, **{leaf: coefficients @ table.T + offset for leaf, table, offset in tables}}

    def forward(self, values: Mapping[Leaf, Tensor]) -> Tensor:
        """The residual, (cases, points)."""
        return evaluate(self.residual, values, FORGIVING)

    def slopes(self, values: Mapping[Leaf, Tensor]) -> Tensor:
        """The residual's derivative in each reading, (cases, readings, points)."""
        zero = torch.zeros_like(values[self.readings[0]])
        return torch.stack([zero + evaluate(tree, values, FORGIVING) for tree in self.slope_trees], dim=1)

    def jacobian(self, tests: Tensor, slopes: Tensor) -> Tensor:
        """That of `residual @ tests.T` in the coefficients, (cases, tests, size)."""
        at_points = slopes.permute(2, 0, 1) @ self.tables.transpose(0, 1)
        return (tests @ at_points.flatten(1)).unflatten(1, (-1, self.tables.shape[2])).transpose(0, 1)


class TestedEquation(Part):
    """An equation's residual against some `tests`, (tests, points), which include the quadrature's weights.

    Where all cases' slopes are sums of a few patterns, the Jacobian is the same sum of fixed `matrices`,
    (count, tests, size): an affine decomposition (Rozza, Huynh and Patera, 2008). `patterns`, (readings *
    points, count), gives the share of each. Without them the Jacobian is assembled at the points.
    """

    tests: Tensor
    patterns: Tensor | None
    matrices: Tensor

    def __init__(
        self,
        equation: EquationAtPoints,
        tests: Tensor,
        patterns: Tensor | None = None,
        matrices: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.equation = equation
        for name, fixed in {"tests": tests, "patterns": patterns, "matrices": matrices}.items():
            self.keep(name, fixed)

    def values_a_case(self, with_jacobian: bool) -> int:
        readings, points, size = self.equation.tables.shape
        rows = points if self.patterns is None else len(self.tests)
        return readings * points + (size * rows if with_jacobian else 0)

    def forward(self, values: Mapping[Leaf, Tensor]) -> Tensor:
        """(cases, tests)."""
        return self.equation(values) @ self.tests.T

    def jacobian(self, values: Mapping[Leaf, Tensor]) -> Tensor:
        """(cases, tests, size)."""
        slopes = self.equation.slopes(values)
        if self.patterns is None:
            return self.equation.jacobian(self.tests, slopes)
        shares = slopes.flatten(1) @ self.patterns
        return (shares @ self.matrices.flatten(1)).unflatten(1, self.matrices.shape[1:])


class ProjectedBranch(Part):
    """From the inputs by name to the coefficients that minimise the tested residuals of all `equations`.

    Every case takes one Gauss-Newton step from `guess(encoder(inputs))` for each entry of `schedule`, which
    says whether that step takes a new Jacobian. Until one does, the pseudo-inverse of a `typical` one serves:
    (size, tests). A case whose last step is over `tolerance` of its size starts again, with a new Jacobian at
    every step. An exported file cannot tell cases apart, so there all take `exported` such steps, unless that
    is zero. A last step over `limit` gives NaN.
    """

    typical: Tensor

    def __init__(
        self,
        equations: Sequence[TestedEquation],
        encoder: Part,
        guess: Part,
        typical: Tensor,
        schedule: Sequence[bool],
        tolerance: float,
        exported: int = 0,
        limit: float = math.inf,
    ) -> None:
        super().__init__()
        self.equations, self.parts = list(equations), nn.ModuleList(equations)
        self.encoder, self.guess = encoder, guess
        self.schedule, self.tolerance, self.exported, self.limit = list(schedule), tolerance, exported, limit
        self.keep("typical", typical)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        if torch.compiler.is_exporting():
            schedule = [True] * self.exported if self.exported else self.schedule
            coefficients, moves = self._steps(inputs, self.start(inputs), schedule)
            last = moves[:, -1]
        else:
            coefficients, last, _ = self.solve(inputs)
        return coefficients.masked_fill(last[:, None] > self.limit, math.nan)

    def start(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.guess(self.encoder(inputs))

    def solve(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, int]:
        """The coefficients, the size of each case's last step, and the most steps after starting again."""
        start = self.start(inputs)
        coefficients, moves = self.steps(inputs, start, self.schedule)
        last, extra = moves[:, -1], 0
        coefficients = torch.where(last[:, None] > self.tolerance, start, coefficients)
        while extra < MOST_EXTRA_STEPS and (late := last > self.tolerance).any():
            own = {name: values[late] for name, values in inputs.items()}
            better, moves = self.steps(own, coefficients[late], [True])
            coefficients, last = coefficients.index_put((late,), better), last.index_put((late,), moves[:, 0])
            extra += 1
        return coefficients, last, extra

    def steps(
        self, inputs: Mapping[str, Tensor], start: Tensor, schedule: list[bool]
    ) -> tuple[Tensor, Tensor]:
        """Where the steps end, and the size of each relative to that, (cases, steps)."""
        size = max(1, BLOCK // max(tested.values_a_case(any(schedule)) for tested in self.equations))
        blocks = zip(start.split(size), *(values.split(size) for values in inputs.values()), strict=True)
        found = [self._steps(dict(zip(inputs, own, strict=True)), first, schedule) for first, *own in blocks]
        return torch.cat([ends for ends, _ in found]), torch.cat([moves for _, moves in found])

    def _steps(
        self, inputs: Mapping[str, Tensor], coefficients: Tensor, schedule: list[bool]
    ) -> tuple[Tensor, Tensor]:
        known = [(tested, tested.equation.known(inputs)) for tested in self.equations]
        solve: Callable[[Tensor], Tensor] = functools.partial(linear, weight=self.typical)
        moves = []
        for fresh in schedule:
            read = [(tested, tested.equation.read(own, coefficients)) for tested, own in known]
            if fresh:
                solve = least_squares(torch.cat([tested.jacobian(own) for tested, own in read], dim=1))
            step = solve(torch.cat([tested(own) for tested, own in read], dim=1))
            coefficients = coefficients - step
            moves.append(step.norm(dim=1) / coefficients.norm(dim=1).clamp(min=1e-30))
        return coefficients, torch.stack(moves, dim=1).detach().nan_to_num(math.inf)


def least_squares(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    """Solves with (cases, rows, size) for any (cases, rows), by the normal equations."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    normal = matrix.mT @ matrix * (1 + RIDGE * identity)
    if not torch.compiler.is_exporting():
        factor = torch.linalg.cholesky_ex(normal).L
        return lambda right: torch.cholesky_solve((right[:, None] @ matrix).mT, factor)[..., 0]
    # ONNX has no factorisation, and an elimination takes nodes for every row. So iterate (Schulz, 1933).
    inverse, twice = identity / (len(identity) * (normal * identity).sum(2, keepdim=True)), 2 * identity
    for _ in range(INVERSION_STEPS):
        inverse = inverse @ (twice - normal @ inverse)
    return lambda right: (right[:, None] @ matrix @ inverse)[:, 0]
