"""Where, and for which derivatives, a run fitted to data alone can be relied on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Signature
from opnet.fields import Orders
from opnet.runs.coverage.clouds import Cloud, except_beside
from opnet.runs.coverage.resolution import Probe, Sampling, rms

#: An error is accepted if it is at most `FAR` times the run's own, or else small.
FAR, SMALL, SMALL_IN_DERIVATIVE = 3, 0.02, 0.05
#: An error that sits beside this share of the nodes at most, as at a crack, is refused only there.
MOST_ROUGH = 0.25
#: Finding those nodes takes an interpolation beside every node, so it is done for at most so many.
MOST_SEARCHED = 2**15


def recorded_box(signature: Signature, record_end: float | None) -> Tensor:
    """(coordinates, 2): the domain, as far as the record goes."""
    ends = dict(signature.domain)
    if record_end is not None and record_end > ends["t"][0]:
        ends["t"] = [ends["t"][0], min(record_end, ends["t"][1])]
    return torch.tensor(list(ends.values()), dtype=torch.float64).reshape(-1, 2)


def derivative_name(output: str, orders: Orders, coordinates: Mapping[str, Any]) -> str:
    return f"{output}_{''.join(name * order for name, order in zip(coordinates, orders, strict=True))}"


@dataclass(frozen=True, eq=False)
class Resolution:
    """Estimated errors, and `limits`: by output, the largest error that is accepted in its values.

    `between` has each output's error by factor of the data's points, such as "x, y" and "t". Where that
    is too large, `answered` has what is left of the factor. `derivatives` has the errors by name.
    """

    limits: dict[str, float]
    between: dict[str, dict[str, float]] = field(default_factory=dict)
    answered: dict[str, dict[str, Cloud]] = field(default_factory=dict)
    derivatives: dict[str, float] = field(default_factory=dict)

    @classmethod
    def measure(
        cls, probe: Probe, signature: Signature, box: Tensor, validation: float, sampling: Sampling
    ) -> Resolution:
        # Test cases that lie between the training points show the error there themselves.
        tested = sampling is not Sampling.STORED or not probe.shared
        own = {name: max(validation, probe.error_at_nodes(name)) for name in probe.values}
        found = cls({name: max(SMALL, FAR * error) for name, error in own.items()})
        for number, factor in enumerate(probe.factors):
            if tested or len(factor.nodes) < 2:
                continue
            label = ", ".join(list(signature.domain)[axis] for axis in factor.axes)
            for name, beside in probe.between(number).items():
                found.between.setdefault(name, {})[label] = rms(beside)
                if rms(beside) > found.limits[name]:
                    rough = _rough_nodes(probe, number, name, found.limits[name])
                    found.answered.setdefault(name, {})[label] = except_beside(factor, box, rough)
        for orders, errors in probe.derivatives(sampling):
            for name, error in errors.items():
                found.derivatives[derivative_name(name, orders, signature.domain)] = error
        return found

    def derivative_limit(self, output: str) -> float:
        return max(SMALL_IN_DERIVATIVE, self.limits[output])

    def derivative_error(self, name: str) -> float:
        """Infinite where it could not be measured."""
        return self.derivatives.get(name, math.inf)

    def figures(self) -> dict[str, Any]:
        derivatives = {name: error for name, error in self.derivatives.items() if math.isfinite(error)}
        return {"between_points": self.between, "derivatives": derivatives}


def _rough_nodes(probe: Probe, number: int, output: str, limit: float) -> Tensor:
    """The few nodes beside which the error sits, or else all. A front that moves with the input has no few.

    So half of the cases choose the nodes, and the other half check that the rest are smooth.
    """
    every = torch.ones(len(probe.factors[number].nodes), dtype=torch.bool)
    if len(every) > MOST_SEARCHED:
        return every
    errors = probe.between(number, everywhere=True)[output]
    # Cases differ in size, so each is scaled to the error of all.
    errors = errors * (rms(errors) / errors.square().mean(1, keepdim=True).sqrt()).nan_to_num(posinf=0)
    squares, order = errors[::2].square().mean(0).sort()
    rough = every.clone()
    rough[order[squares.cumsum(0) <= len(every) * (limit / FAR) ** 2]] = False
    return rough if rough.double().mean() <= MOST_ROUGH and rms(errors[1::2, ~rough]) <= limit else every
