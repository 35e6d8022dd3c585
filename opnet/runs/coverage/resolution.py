"""The errors that test cases cannot show: between the data's points and levels, and of derivatives.

Each is estimated by comparing the operator with interpolants through its own answers at the data's nodes.
Those through a half and a quarter of the nodes give the rate of convergence, and from that the error with all
of them (Richardson, 1911).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache

import torch
from torch import Tensor

from opnet.data.cases import Cases, Observations
from opnet.errors import UserError
from opnet.fields import MAX_ORDER, Field, Orders, shrunk
from opnet.model.nodes import HIGHEST_DERIVATIVE
from opnet.model.operator import Operator
from opnet.numerics.subsample import subsample
from opnet.report.metrics import answer
from opnet.runs.coverage.factors import Factor, factorise, pooled, product
from opnet.runs.coverage.interpolants import Interpolants, polynomial
from opnet.runs.coverage.parameters import Parameter

#: These bound the cost: the cases, all their values, and the points at which a case is compared.
MOST_CASES, MOST_VALUES, MOST_TARGETS = 8, 2**20, 1024
#: Halving the spacing divides the error of a cubic by this at most.
BEST_GAIN = 16
#: The nodes of an interpolant on a line.
CUBIC, QUINTIC, WIDEST = 4, 6, 10
#: Measured values are compared at these strides, since noise spoils the short ones and curvature the long.
STRIDES = (1, 2, 4, 8, 16)


class Sampling(Enum):
    """Where the training points came from. The test cases of a solver lie between them."""

    STORED = "a file"
    PRESCRIBED = "the user's record of a solver's cases"
    SOLVERS_OWN = "the solver, which chose them to resolve the solution"

    @classmethod
    def of(cls, cases: Cases) -> Sampling:
        if cases.edges is None:
            return cls.STORED
        # Generated validation cases share the training points only where those were prescribed.
        alike = cases.train and (cases.validation or cases.train).points.shape == cases.train.points.shape
        return cls.PRESCRIBED if alike else cls.SOLVERS_OWN


class Probe:
    """A few cases, and an operator's answers for them at the nodes, with an axis for each factor."""

    def __init__(self, operator: Operator, cases: Observations, box: Tensor) -> None:
        self.operator, self.spans, self.shared = operator, box.diff()[:, 0], cases.points.shared
        self.undifferentiated = (0,) * len(box)
        if not cases.points.coords:
            self.factors, index = list[Factor](), torch.tensor(0)
        elif self.shared:
            self.factors, index = factorise(cases)
        else:
            self.factors, cases = [pooled(cases, 0)], cases.take(slice(1))
        cases = cases.take(subsample(len(cases), max(2, min(MOST_CASES, MOST_VALUES // cases.points.count))))
        self.inputs, self.values = cases.inputs, self.ask(cases.inputs, self.factors, self.undifferentiated)
        self.measured = {
            name: own.reshape(len(own), -1)[:, index].double()
            for name, own in cases.values.items()
            if self.shared
        }
        self.spreads = {name: rms(own - own.mean()) for name, own in self.values.items()}

    def ask(self, inputs: Mapping[str, Tensor], factors: list[Factor], orders: Orders) -> dict[str, Tensor]:
        points, shape = product(factors)
        found = answer(self.operator, inputs, points, {n: Field(n, orders) for n in self.operator.trunk_of})
        return {name: values.double().reshape(len(values), *shape) for name, values in found.items()}

    def error_at_nodes(self, name: str) -> float:
        """The centered error, or 0 if nothing was measured."""
        if name not in self.measured:
            return 0.0
        return _share(rms(self.values[name] - self.measured[name]), self.spreads[name])

    def between(self, number: int, everywhere: bool = False) -> dict[str, Tensor]:
        """Each output's centered errors beside some nodes of one factor, or all: (cases, nodes)."""
        comparison, errors = Comparison(self, self.undifferentiated, [number], everywhere), {}
        for name, spread in self.spreads.items():
            squares = comparison.interpolation_error(name).square().movedim(1 + number, 1)[..., None]
            errors[name] = squares.flatten(2).mean(2).sqrt() / (spread or 1.0)
        return errors

    def derivatives(self, sampling: Sampling) -> Iterator[tuple[Orders, dict[str, float]]]:
        """The relative error of each derivative that can be measured."""
        for orders in itertools.product(range(MAX_ORDER + 1), repeat=len(self.spans)):
            own = [sum(orders[axis] for axis in factor.axes) for factor in self.factors]
            on_mesh = [order for order, factor in zip(own, self.factors, strict=True) if len(factor.axes) > 1]
            if not 0 < sum(orders) <= MAX_ORDER or sum(on_mesh) > HIGHEST_DERIVATIVE:
                continue
            try:
                comparison = Comparison(self, orders, [number for number, order in enumerate(own) if order])
            except UserError:
                continue  # The model has no such derivative.
            yield orders, {name: comparison.derivative_error(name, sampling) for name in self.values}

    def across(self, parameter: Parameter, gap: tuple[float, float]) -> dict[str, float]:
        """Each output's centered error in a gap, against a polynomial through all levels but the farthest."""
        middle = torch.tensor([sum(gap) / 2], dtype=torch.float64)
        levels = middle.new_tensor(parameter.levels)
        levels = levels[(levels - middle).abs().argsort()[: min(4, len(levels) - 1)]].sort().values
        weights = polynomial(levels, middle, 0, len(levels)).weights[0]
        found, *at_levels = (
            self.ask(parameter.moved(self.inputs, share), self.factors, self.undifferentiated)
            for share in torch.cat([middle, levels]).tolist()
        )
        errors = {}
        for name, values in found.items():
            expected = torch.stack([own[name] for own in at_levels], dim=-1) @ weights
            errors[name] = _share(rms(values - expected), self.spreads[name])
        return errors


class Comparison:
    """One derivative between the nodes of the factors that are `moved`, and at some nodes of the others."""

    def __init__(self, probe: Probe, orders: Orders, moved: list[int], everywhere: bool = False) -> None:
        self.probe, self.orders = probe, orders
        counts = shrunk([len(factor.nodes) for factor in probe.factors], MOST_TARGETS)
        self.stencils, self.fixed, targets = {}, {}, []
        for number, (factor, count) in enumerate(zip(probe.factors, counts, strict=True)):
            whole = everywhere and number in moved
            some = subsample(len(factor.nodes), len(factor.nodes) if whole else max(2, count))
            if number in moved:
                interpolants = Interpolants(factor, some, probe.spans)
                self.stencils[number] = cache(interpolants.stencil)
                targets.append(Factor(factor.axes, interpolants.targets))
            else:
                self.fixed[number] = some
                targets.append(Factor(factor.axes, factor.nodes[some]))
        self.found = probe.ask(probe.inputs, targets, orders)

    def _interpolated(self, values: Tensor, stride: int, slots: int = QUINTIC) -> Tensor:
        for number, some in self.fixed.items():
            values = values.index_select(1 + number, some)
        for number, stencil in self.stencils.items():
            values = stencil(self.orders, stride, slots).of_rows(values, 1 + number)
        return values

    def interpolation_error(self, name: str) -> Tensor:
        """At each target, how far the operator is likely to be from a function through its own nodes."""
        of_all, of_half, of_quarter = (
            self.found[name]
            - self._interpolated(self.probe.values[name], stride, QUINTIC if stride == 1 else CUBIC)
            for stride in (1, 2, 4)
        )
        gain = min(BEST_GAIN, _share(rms(of_quarter), rms(of_half)))
        # Half of a mesh is so little coarser that the operator's own error cancels much of its error.
        if any(len(self.probe.factors[number].axes) > 1 for number in self.stencils):
            gain -= 1
        return max(of_all, of_half / max(1, gain), key=rms).nan_to_num(math.inf)

    def derivative_error(self, name: str, sampling: Sampling) -> float:
        probe, found = self.probe, self.found[name]
        measured = probe.measured.get(name)
        if measured is None:
            error = rms(self.interpolation_error(name))
        elif sampling is Sampling.SOLVERS_OWN:
            error = rms(self._interpolated(probe.values[name] - measured, 1))
        else:
            misses = [rms(found - self._interpolated(measured, stride)) for stride in STRIDES]
            if sampling is Sampling.PRESCRIBED:
                error = min(*misses, rms(found - self._interpolated(measured, 1, WIDEST)))
            else:
                error = max(
                    rms(self.interpolation_error(name)), min(filter(math.isfinite, misses), default=0)
                )
        # A derivative that vanishes is measured against the slope that would span the output's range.
        least = probe.spreads[name] / math.prod((probe.spans ** torch.tensor(self.orders)).tolist())
        return _share(error, max(rms(found), least))


def rms(values: Tensor) -> float:
    return float(values.square().nanmean().sqrt())


def _share(part: float, whole: float) -> float:
    """Nothing is missed of an output that is constant, or that was not measured."""
    return part / whole if whole > 0 and not math.isnan(part) else 0.0
