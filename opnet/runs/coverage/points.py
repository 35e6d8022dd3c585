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
from opnet.runs.coverage.clouds import Cloud, only_nodes
from opnet.runs.coverage.resolution import Probe

#: An error is accepted if it is at most `FAR` times the run's own, or else small.
FAR, SMALL, SMALL_IN_DERIVATIVE = 3, 0.02, 0.05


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

    `between` has each output's error by factor of the data's points, such as "x, y" and "t". `nodes` has
    the nodes of those factors between which some output is refused. `derivatives` has the errors by name.
    """

    limits: dict[str, float]
    between: dict[str, dict[str, float]] = field(default_factory=dict)
    nodes: dict[str, Cloud] = field(default_factory=dict)
    derivatives: dict[str, float] = field(default_factory=dict)

    @classmethod
    def measure(
        cls, probe: Probe, signature: Signature, box: Tensor, validation: float, resolved: bool
    ) -> Resolution:
        """Test cases show the error between points if the nodes are `resolved`, or each case has its own."""
        own = {name: max(validation, probe.error_at_nodes(name)) for name in probe.values}
        found = cls({name: max(SMALL, FAR * error) for name, error in own.items()})
        for number, factor in enumerate(probe.factors):
            if resolved or not probe.shared or len(factor.nodes) < 2:
                continue
            label = ", ".join(list(signature.domain)[axis] for axis in factor.axes)
            for name, error in probe.between(number).items():
                found.between.setdefault(name, {})[label] = error
                if error > found.limits[name]:
                    found.nodes[label] = only_nodes(factor, box)
        for orders, errors in probe.derivatives(resolved):
            for name, error in errors.items():
                found.derivatives[derivative_name(name, orders, signature.domain)] = error
        return found

    def unresolved(self, output: str) -> dict[str, float]:
        """The factors between whose nodes an output is refused, with its error there."""
        return {label: e for label, e in self.between.get(output, {}).items() if e > self.limits[output]}

    def derivative_limit(self, output: str) -> float:
        return max(SMALL_IN_DERIVATIVE, self.limits[output])

    def derivative_error(self, name: str) -> float:
        """Infinite where it could not be measured."""
        return self.derivatives.get(name, math.inf)

    def figures(self) -> dict[str, Any]:
        derivatives = {name: error for name, error in self.derivatives.items() if math.isfinite(error)}
        return {"between_points": self.between, "derivatives": derivatives}
