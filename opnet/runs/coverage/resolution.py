"""The errors that test cases cannot show: between the data's points and levels, and of derivatives.

Each is estimated by comparing the operator with interpolants through its own answers at the data's nodes.
Those through a half and a quarter of the nodes give the rate of convergence, and from that the error with all
of them (Richardson, 1911).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import MAX_ORDER, Field, Orders, shrunk
from opnet.model.nodes import HIGHEST_DERIVATIVE, Stencil, local_fit
from opnet.model.operator import Operator
from opnet.numerics.subsample import subsample
from opnet.report.metrics import answer
from opnet.runs.coverage.factors import Factor, factorise, pooled, product
from opnet.runs.coverage.parameters import Parameter

#: These bound the cost: the cases, all their values, and the points at which a case is compared.
MOST_CASES, MOST_VALUES, MOST_TARGETS = 8, 2**20, 1024
#: Where a target lies between two nodes. At the middle, some errors of derivatives cancel.
BETWEEN = 0.3
#: Halving the spacing divides the error of a cubic by this at most.
BEST_GAIN = 16
#: Measured values are compared at these strides, since noise spoils the short ones and curvature the long.
STRIDES = (1, 2, 4, 8, 16)


class Probe:
    """A few cases, and an operator's answers for them at the nodes, with an axis for each factor."""

    def __init__(self, operator: Operator, cases: Observations, box: Tensor) -> None:
        self.operator, self.spans, self.shared = operator, box.diff()[:, 0], cases.points.shared
        self.measured: dict[str, Tensor] = {}
        if not cases.points.coords:
            self.factors, index = list[Factor](), torch.tensor(0)
        elif self.shared:
            self.factors, index = factorise(cases)
        else:
            self.factors, cases = [pooled(cases, 0)], cases.take(slice(1))
        cases = cases.take(subsample(len(cases), max(2, min(MOST_CASES, MOST_VALUES // cases.points.count))))
        if self.shared:
            self.measured = {n: v.reshape(len(v), -1)[:, index].double() for n, v in cases.values.items()}
        self.inputs = cases.inputs
        self.values = self._ask(self.inputs, self.factors, (0,) * len(box))
        self.spreads = {
            name: float((own - own.mean()).square().mean().sqrt()) for name, own in self.values.items()
        }
        self._stencils: dict[tuple, Stencil] = {}

    def _ask(self, inputs: Mapping[str, Tensor], factors: list[Factor], orders: Orders) -> dict[str, Tensor]:
        points, shape = product(factors)
        found = answer(self.operator, inputs, points, {n: Field(n, orders) for n in self.operator.trunk_of})
        return {name: values.double().reshape(len(values), *shape) for name, values in found.items()}

    def error_at_nodes(self, name: str) -> float:
        """The centered error, or 0 if nothing was measured."""
        if name not in self.measured:
            return 0.0
        return _share(_rms(self.values[name] - self.measured[name]), self.spreads[name], otherwise=0.0)

    def between(self, number: int) -> dict[str, float]:
        """Each output's centered error between the nodes of one factor."""
        return self._errors((0,) * len(self.spans), [number], resolved=False)

    def derivatives(self, resolved: bool) -> Iterator[tuple[Orders, dict[str, float]]]:
        """The relative error of each derivative that can be measured.

        `resolved` says that a solver chose the nodes to resolve the solution, so that none can be spared.
        """
        for orders in itertools.product(range(MAX_ORDER + 1), repeat=len(self.spans)):
            own = [sum(orders[axis] for axis in factor.axes) for factor in self.factors]
            highest = [MAX_ORDER if len(factor.axes) == 1 else HIGHEST_DERIVATIVE for factor in self.factors]
            if not 0 < sum(orders) <= MAX_ORDER or any(map(int.__gt__, own, highest)):
                continue
            try:
                yield orders, self._errors(orders, [n for n, order in enumerate(own) if order], resolved)
            except UserError:
                continue  # The model has no such derivative.

    def _errors(self, orders: Orders, moved: list[int], resolved: bool) -> dict[str, float]:
        """Compared between the nodes of the factors that are `moved`, and at some nodes of the others."""
        counts = shrunk([len(factor.nodes) for factor in self.factors], MOST_TARGETS)
        chosen = [
            subsample(len(factor.nodes), max(2, n)) for factor, n in zip(self.factors, counts, strict=True)
        ]
        targets = [
            Factor(own.axes, self._beside(own, some) if number in moved else own.nodes[some])
            for number, (own, some) in enumerate(zip(self.factors, chosen, strict=True))
        ]

        def miss(found: Tensor, values: Tensor, stride: int, wide: bool) -> float:
            for number, some in enumerate(chosen):
                if number not in moved:
                    values = values.index_select(1 + number, some)
            for number in moved:
                values = self._stencil(number, targets[number], orders, stride, wide).of_rows(
                    values, 1 + number
                )
            return _rms(found - values)

        errors = {}
        for name, found in self._ask(self.inputs, targets, orders).items():
            error = 0.0
            if not resolved:
                all_, half, quarter = (miss(found, self.values[name], step, step == 1) for step in (1, 2, 4))
                gain = min(BEST_GAIN, _share(quarter, half, otherwise=1.0))
                # Half of a mesh is so little coarser that the operator's own error cancels much of its error.
                on_mesh = any(len(self.factors[number].axes) > 1 for number in moved)
                error = max(all_, half / max(1, gain - 1 if on_mesh else gain))
            size = self.spreads[name]
            if any(orders):
                # A derivative that vanishes is measured against the slope that would span the output's range.
                size = max(_rms(found), size / math.prod((self.spans ** torch.tensor(orders)).tolist()))
                misses = [miss(found, self.measured[name], s, True) for s in STRIDES if name in self.measured]
                error = max(error, min(filter(math.isfinite, misses), default=0.0))
            errors[name] = _share(error, size, otherwise=0.0) if found.isfinite().all() else math.inf
        return errors

    def _beside(self, factor: Factor, some: Tensor) -> Tensor:
        """Points on the way from some nodes to their neighbours."""
        nodes = factor.nodes
        if len(factor.axes) == 1:
            return nodes[some].lerp(nodes[torch.where(some + 1 < len(nodes), some + 1, some - 1)], BETWEEN)
        around = self._fit(factor, nodes, nodes[some], (0,) * len(factor.axes)).nodes
        return nodes[some].lerp(nodes[around[:, -1]], BETWEEN)

    def _fit(self, factor: Factor, nodes: Tensor, targets: Tensor, orders: Orders) -> Stencil:
        stencil = local_fit(nodes[None], targets[None], self.spans[factor.axes], orders)
        return Stencil(stencil.nodes[0], stencil.weights[0])

    def _stencil(self, number: int, targets: Factor, orders: Orders, stride: int, wide: bool) -> Stencil:
        """Interpolation from one in `stride` of the nodes. On a line it is cubic, or quintic if `wide`."""
        factor = self.factors[number]
        count, own = len(factor.nodes), tuple(orders[axis] for axis in factor.axes)
        if (key := (number, own, stride, wide)) not in self._stencils:
            if len(own) == 1:
                kept = torch.cat([torch.arange(0, count - 1, stride), torch.tensor([count - 1])])
                # Two nodes say nothing of what lies between them.
                kept = kept[:1] if count == 2 and stride > 1 else kept
                slots = 4 + 2 * wide + 2 * (own[0] > 2)
                stencil = _polynomial(factor.nodes[kept, 0], targets.nodes[:, 0], own[0], slots)
            else:
                kept = torch.randperm(count, generator=torch.Generator().manual_seed(0))[
                    : 1 + count // stride
                ]
                stencil = self._fit(factor, factor.nodes[kept], targets.nodes, own)
            self._stencils[key] = Stencil(kept[stencil.nodes], stencil.weights)
        return self._stencils[key]

    def across(self, parameter: Parameter, gap: tuple[float, float]) -> dict[str, float]:
        """Each output's centered error in a gap, against a polynomial through all levels but the farthest."""
        middle = torch.tensor([sum(gap) / 2], dtype=torch.float64)
        levels = middle.new_tensor(parameter.levels)
        levels = levels[(levels - middle).abs().argsort()[: min(4, len(levels) - 1)]].sort().values
        weights = _polynomial(levels, middle, 0, len(levels)).weights[0]
        found, *at_levels = (
            self._ask(parameter.moved(self.inputs, share), self.factors, (0,) * len(self.spans))
            for share in torch.cat([middle, levels]).tolist()
        )
        return {
            name: _share(
                _rms(values - torch.stack([own[name] for own in at_levels], dim=-1) @ weights),
                self.spreads[name],
                otherwise=0.0,
            )
            for name, values in found.items()
        }


def _polynomial(nodes: Tensor, targets: Tensor, order: int, slots: int) -> Stencil:
    """A derivative of the polynomial through the `slots` rising nodes around each target."""
    slots = min(slots, len(nodes))
    first = (torch.searchsorted(nodes.contiguous(), targets.contiguous()) - slots // 2).clamp(
        0, len(nodes) - slots
    )
    near = first[:, None] + torch.arange(slots)
    offsets = nodes[near] - targets[:, None]
    reach = offsets.abs().amax(1, keepdim=True).clamp(min=torch.finfo(nodes.dtype).tiny)
    powers = (offsets / reach)[:, None] ** torch.arange(slots)[:, None]
    wanted = (torch.arange(slots) == order).to(powers).expand(len(targets), -1)
    weights = torch.linalg.solve_ex(powers, wanted[..., None]).result[..., 0]
    return Stencil(near, weights * math.factorial(order) / reach**order)


def _rms(values: Tensor) -> float:
    return float(values.square().nanmean().sqrt())


def _share(part: float, whole: float, otherwise: float) -> float:
    return part / whole if whole > 0 and not math.isnan(part) else otherwise
