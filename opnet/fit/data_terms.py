"""The data's term of the loss."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from opnet.data.cases import Observations
from opnet.fields import Field, Points, shrunk
from opnet.fit import distributed
from opnet.fit.plan import DataFit
from opnet.fit.regression.projection import project
from opnet.fit.regression.snapshots import SMALLEST_CASE
from opnet.model.operator import Operator

#: On the CPU a larger table keeps its own dtype, since a converted copy would double the memory.
MOST_CONVERTED_VALUES = 2**24

Losses = dict[str, tuple[float, Tensor]]
"""Each term's weight and value, by name."""


class DataTerm:
    def __init__(self, fit: DataFit, train: Observations, operator: Operator) -> None:
        self.fit, self.operator = fit, operator
        self.like = like = operator.like
        if distributed.size() > 1 and len(train) >= distributed.size():
            train = train.take(slice(distributed.rank(), None, distributed.size()))
        size = sum(values.numel() for values in (*train.values.values(), *train.inputs.values()))
        self.train = train if like.is_cpu and size > MOST_CONVERTED_VALUES else train.to(like)
        self.points = train.points.to(like)
        self.cases = min(len(train), math.ceil(fit.cases / distributed.size())) if fit.cases else len(train)
        self.gaps = train.has_gaps
        #: A case's size is taken about these, so that no offset changes the loss.
        self.centres = operator.offsets

    def _batch(self, generator: torch.Generator) -> Observations:
        inputs, points, values = self.train.inputs, self.points, self.train.values
        if self.cases == len(self.train) and self.fit.points is None:
            return Observations(inputs, points, values)

        def some(count: int, wanted: int) -> Tensor:
            return torch.randperm(count, generator=generator, device=self.like.device)[:wanted]

        cases, lines = some(len(self.train), self.cases), []
        inputs, points = {name: own[cases] for name, own in inputs.items()}, points.take(cases)
        if self.fit.points is not None:
            # Random lines of a grid make a grid again, which costs a trunk far less than loose points.
            counts = shrunk(points.shape, self.fit.points)
            lines = [some(*pair) for pair in zip(points.shape, counts, strict=True)]
            along = lines if points.grid else lines * len(points.coords)
            points = Points(
                tuple(x[..., kept] for x, kept in zip(points.coords, along, strict=True)), points.grid
            )
        index = torch.meshgrid(cases, *lines, indexing="ij")
        return Observations(inputs, points, {name: own[index] for name, own in values.items()})

    def answers(self, inputs: Mapping[str, Tensor], points: Points) -> dict[str, Tensor]:
        wanted = [Field(name, (0,) * len(points.coords)) for name in self.train.values]
        return {field.name: values for field, values in self.operator(inputs)(points, wanted).items()}

    def _miss(self, answer: Tensor, truth: Tensor, name: str) -> Tensor:
        scale, centred = self.fit.scales[name], truth - self.centres[name]
        seen: Tensor | float = 1.0
        if self.gaps:
            mask = truth.isfinite()
            answer, truth, centred = answer * mask, truth.nan_to_num(0), centred.nan_to_num(0)
            seen = mask.to(truth.dtype).mean().clamp(min=1e-9)
        if not self.fit.relative:
            return nn.functional.mse_loss(answer, truth) / (seen * scale**2)
        misses, sizes = ((own / scale).reshape(len(own), -1).norm(dim=1) for own in (answer - truth, centred))
        return (misses / sizes.maximum(SMALLEST_CASE * sizes.mean() + 1e-12)).mean()

    def __call__(self, generator: torch.Generator) -> Losses:
        batch = self._batch(generator)
        found = self.answers({name: own.to(self.like) for name, own in batch.inputs.items()}, batch.points)
        first, *rest = (
            self._miss(found[name], truth.to(self.like), name) for name, truth in batch.values.items()
        )
        return {"data": (self.fit.weight, sum(rest, first) / len(found))}


class ModalTerm(DataTerm):
    """The same for POD trunks, taken on their modes, so that a step costs no more for more points."""

    def __init__(self, fit: DataFit, train: Observations, operator: Operator) -> None:
        self.tables, values = {}, {}
        for name, own in train.values.items():
            modes, constant, projected = project(operator.trunk_of[name], own, train.points)  # type: ignore[arg-type]
            root = len(constant) ** 0.5  # the term takes a mean over the modes, where their sum is wanted
            self.tables[name] = (root * operator.scales[name] * modes).to(operator.like)
            values[name] = root * (projected - operator.offsets[name] * constant)
        super().__init__(fit, Observations(train.inputs, Points((), grid=True), values), operator)
        self.centres = dict.fromkeys(values, 0.0)

    def answers(self, inputs: Mapping[str, Tensor], points: Points) -> dict[str, Tensor]:
        found = self.operator.coefficients(inputs)
        return {name: found[name] @ basis for name, basis in self.tables.items()}
