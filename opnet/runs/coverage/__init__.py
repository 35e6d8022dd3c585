"""What training covered: which inputs, which points, and which derivatives.

Every check is torch code that gives a flag for each case or point, so that exported files can hold it too.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import MESH_AXIS, MOST_PARAMETERS, Cases, Observations, Signature
from opnet.model.operator import Operator
from opnet.model.pod import MovingTrunk
from opnet.problem.problem import Problem
from opnet.report.wording import percent
from opnet.runs.coverage.clouds import Cloud, region
from opnet.runs.coverage.functions import Ellipsoid
from opnet.runs.coverage.parameters import Parameter
from opnet.runs.coverage.points import Resolution, recorded_box
from opnet.runs.coverage.resolution import Probe, Sampling
from opnet.runs.coverage.storage import built, from_format_1, plain
from opnet.runs.coverage.together import Marginal, Neighbourhood, Solvable

#: An axis of up to so many entries lists separate quantities if neighbours are less correlated than this.
LONGEST_LIST, RELATED = 100, 0.5
#: Evenly spread values span 3.5 standard deviations. Those that span more have tails, and so no range.
MOST_DEVIATIONS = 4.0

Check = Marginal | Neighbourhood | Solvable


@dataclass(frozen=True, eq=False)
class Coverage:
    """A case must pass all `checks`, and a point lie in all `clouds`.

    Only a run fitted to data alone has `clouds` and a `resolution`: equations hold all over the domain.
    """

    checks: list[Check]
    clouds: list[Cloud] = field(default_factory=list)
    resolution: Resolution | None = None

    @classmethod
    def fit(
        cls,
        inputs: Mapping[str, Tensor],
        from_family: bool,
        affine: bool,
        signature: Signature,
        cases: Cases | None = None,
        problem: Problem | None = None,
    ) -> Coverage:
        """From many draws of the family, or else from the training and validation cases, however few."""
        cases = cases or Cases()
        if cases.validation and not from_family:
            inputs = {name: torch.cat([own, cases.validation.inputs[name]]) for name, own in inputs.items()}
        marginals: list[Marginal] = []
        for name, values in inputs.items():
            values, along = values.cpu(), _function_axes(values, signature.sensors[name], signature)
            if values[0].numel() > 1 and (any(along) or not _has_ranges(values)):
                marginals.append(Ellipsoid.fit(name, values, along, from_family, affine))
            else:
                declared = problem.inputs[name].ranges.get(name) if problem else None
                entries = range(values[0].numel())
                marginals += [Parameter.fit(name, entry, values, declared, from_family) for entry in entries]
        # A family draws its inputs independently.
        together = None if from_family else Neighbourhood.fit(marginals, inputs)
        solvable = Solvable.fit(marginals, cases.solved, cases.unsolved)
        return cls([*marginals, *filter(None, [together, solvable])])

    def covers(self, inputs: Mapping[str, Tensor], usual: bool = False) -> Tensor:
        """For each case, whether it is like those of training. A problem without inputs is one case.

        `usual` leaves out the functions that are covered only by the slack in their limits.
        """
        covered = torch.ones(1, dtype=torch.bool)
        for check in self.checks:
            covered = covered & (
                check.covers(inputs, usual) if isinstance(check, Ellipsoid) else check.covers(inputs)
            )
        return covered

    def in_ranges(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """For each case, whether it keeps the limits that no estimate of its error can waive."""
        return Coverage([check for check in self.checks if isinstance(check, Parameter | Solvable)]).covers(
            inputs
        )

    def explain(self, case: Mapping[str, Tensor]) -> str:
        """Why one case is not covered."""
        return next((own for own in self.checks if not own.covers(case)), self.checks[0]).explain(case)

    def measured(
        self,
        operator: Operator,
        signature: Signature,
        cases: Cases,
        physics: bool,
        validation: float | None = None,
    ) -> Coverage:
        """With what only the trained operator can show. `validation` is its error on unseen cases."""
        known = cases.validation or cases.train
        if physics or known is None:
            return self
        end = cases.record_end
        if cases.one_run and cases.train:
            # Its validation has only the last times, which training by gradients leaves out.
            known, end = (
                cases.train,
                float(cases.train.points.coords[list(signature.domain).index("t")].max()),
            )
        box, clouds, sampling = recorded_box(signature, end), self.clouds, Sampling.of(cases)
        moves = any(isinstance(trunk, MovingTrunk) for trunk in operator.trunk_of.values())
        if cases.train and signature.domain and sampling is Sampling.STORED and not moves:
            clouds = region(cases.train, box)
        probe = Probe(operator, known, box)
        resolution = Resolution.measure(probe, signature, box, validation or 0.0, sampling)
        checks = [
            _bridged(own, probe, resolution, cases.test) if isinstance(own, Parameter) else own
            for own in self.checks
        ]
        return Coverage(checks, clouds, resolution)

    def figures(self) -> dict[str, Any]:
        """Entries for metrics.json. `refused` names what a user might expect to be answered, and is not."""
        refused = [
            f"predict refuses inputs where {own.describe(gap)}."
            for own in self.checks
            if isinstance(own, Parameter)
            for gap in own.gaps
        ]
        if self.resolution is None:
            return {"refused": refused}
        refused += [
            f"Between the data's values of {label}, the error of {name} is about "
            f"{percent(self.resolution.between[name][label])}, so predict refuses where it is large."
            for name, factors in self.resolution.answered.items()
            for label in factors
        ]
        return self.resolution.figures() | {"refused": refused}

    def state(self) -> dict[str, Any]:
        return plain(vars(self))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Coverage:
        if "regions" in state:
            return cls([from_format_1(name, own) for name, own in state["regions"].items()])
        return cls(**built(state))


def _function_axes(values: Tensor, sensors: Mapping[str, Any], signature: Signature) -> list[bool]:
    """For each axis of an input, whether it is a function along it, and not a list of quantities."""
    along = []
    for axis, name in enumerate(sensors, start=1):
        function = name in (*signature.domain, MESH_AXIS) or values.shape[axis] > LONGEST_LIST
        if function or values.shape[axis] <= MOST_PARAMETERS:
            along.append(function)
            continue
        some = values[:256].double().movedim(axis, 1)
        scores = (some - some.mean(0)) / some.std(0, correction=0)
        along.append(not (scores[:, 1:] * scores[:, :-1]).mean(0).abs().nanmedian() < RELATED)
    return along


def _has_ranges(values: Tensor) -> bool:
    """In a long list of entries with tails, most new cases would pass the end of some entry's values."""
    if values[0].numel() <= MOST_PARAMETERS:
        return True
    deviations = ((values.amax(0) - values.amin(0)) / values.std(0)).nanmedian()
    return values[0].numel() <= LONGEST_LIST and bool(deviations < MOST_DEVIATIONS)


def _bridged(
    parameter: Parameter, probe: Probe, resolution: Resolution, test: Observations | None
) -> Parameter:
    """Without the gaps in which the error is small. If test cases lie in any, the run reports that error."""
    if test and any(parameter.in_gap(parameter.share(test.inputs), gap).any() for gap in parameter.gaps):
        return replace(parameter, gaps=[])
    gaps = [
        gap
        for gap in parameter.gaps
        if any(error > resolution.limits[name] for name, error in probe.across(parameter, gap).items())
    ]
    return replace(parameter, gaps=gaps)
