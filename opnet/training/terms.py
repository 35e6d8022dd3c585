"""The terms of the loss: one for the data, and one for each equation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from opnet.data.cases import Observations
from opnet.fields import Field, Points, shrunk
from opnet.model.aligned import Aligned
from opnet.model.operator import Operator
from opnet.problem import sites
from opnet.problem.equations import Equation
from opnet.problem.expression import FORGIVING, Call, evaluate, leaves, walk
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.problem.symmetry import aligned
from opnet.training import distributed
from opnet.training.plan import DataFit, PhysicsFit, Plan

#: On the CPU a larger table keeps its own dtype, since a converted copy would double the memory.
MOST_CONVERTED_VALUES = 2**24

Losses = dict[str, tuple[float, Tensor]]
"""Each term's weight and value, by name."""


class DataTerm:
    def __init__(self, fit: DataFit, train: Observations, like: Tensor) -> None:
        self.fit, self.like = fit, like
        if distributed.size() > 1 and len(train) >= distributed.size():
            train = train.take(slice(distributed.rank(), None, distributed.size()))
        size = sum(values.numel() for values in (*train.values.values(), *train.inputs.values()))
        self.train = train if like.is_cpu and size > MOST_CONVERTED_VALUES else train.to(like)
        self.points = train.points.to(like)
        self.cases = min(len(train), -(-(fit.cases or len(train) * distributed.size()) // distributed.size()))
        self.gaps = any(
            bool(rows.isnan().any()) for values in train.values.values() for rows in values.split(256)
        )
        self.wanted = [Field(name, (0,) * len(train.points.coords)) for name in train.values]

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

    def __call__(self, operator: Operator, generator: torch.Generator) -> Losses:
        batch = self._batch(generator)
        found = operator({name: own.to(self.like) for name, own in batch.inputs.items()})(
            batch.points, self.wanted
        )
        losses = []
        for field in self.wanted:
            truth, answer = batch.values[field.name].to(self.like), found[field]
            seen: Tensor | float = 1.0
            if self.gaps:
                mask = truth.isfinite()
                answer, truth, seen = (
                    answer * mask,
                    truth.nan_to_num(0),
                    mask.to(truth.dtype).mean().clamp(min=1e-9),
                )
            if self.fit.relative:
                misses, sizes = (
                    (own / self.fit.scales[field.name]).reshape(len(own), -1).norm(dim=1)
                    for own in (answer - truth, truth)
                )
                losses.append((misses / sizes.maximum(0.05 * sizes.mean() + 1e-12)).mean())
            else:
                losses.append(
                    nn.functional.mse_loss(answer, truth) / (seen * self.fit.scales[field.name] ** 2)
                )
        return {"data": (self.fit.weight, sum(losses[1:], losses[0]) / len(losses))}


class Constants(nn.Module):
    """The unknown constants, each as a small relative change from its starting value."""

    def __init__(self, starts: Mapping[str, float]) -> None:
        super().__init__()
        self.starts = starts
        self.changes = nn.ParameterList(torch.zeros(()) for _ in starts)

    def forward(self) -> dict[str, Tensor]:
        return {
            name: start * (1 + 0.05 * change)
            for (name, start), change in zip(self.starts.items(), self.changes, strict=True)
        }


def _grows_exponentially(equation: Equation) -> bool:
    return any(
        isinstance(node, Call)
        and node.function in ("exp", "sinh", "cosh")
        and set(leaves(node)) & set(equation.readings)
        for node in walk(equation.residual)
    )


class PhysicsTerms:
    """Fresh inputs at every step, and fresh points unless a Gauss grid integrates the residual exactly."""

    def __init__(
        self,
        plan: Plan,
        fit: PhysicsFit,
        problem: Problem,
        train: Observations | None,
        constants: Constants,
        like: Tensor,
    ) -> None:
        self.fit, self.meshes, self.constants, self.like = fit, plan.resolution, constants, like
        self.terms = plan.terms(problem)
        self.equations = [equation for equation, _ in self.terms]
        self.explosive = {equation for equation in self.equations if _grows_exponentially(equation)}
        self.source = Source(problem, {name: train.inputs[name].to(like) for name in fit.recorded if train})
        self.fixed = sites.gauss_sites(self.equations, self.meshes, like) if fit.layout == "gauss" else None

    def _sites(self, cases: int, generator: torch.Generator) -> list[sites.Site]:
        if self.fixed is not None:
            return self.fixed
        if self.fit.layout == "jittered":
            return sites.jittered_sites(self.equations, self.meshes, self.fit.points, generator, self.like)
        rows = cases if self.fit.layout == "per_case" else 1
        on_faces = self.fit.face_points or max(2, self.fit.points // 4)
        counts = (on_faces if equation.pinned else self.fit.points for equation in self.equations)
        return [
            sites.scattered_site(e, self.meshes, (rows, n), generator, self.like)
            for e, n in zip(self.equations, counts, strict=True)
        ]

    def __call__(self, operator: Operator, generator: torch.Generator) -> Losses:
        sample = self.source.draw(self.fit.cases, generator, self.like)
        if isinstance(operator, Aligned):
            sample = aligned(sample, operator.alignment)
            fields = operator.unmoved(sample.sensors)
        else:
            fields = operator(sample.sensors)
        constants, places = self.constants(), self._sites(len(sample), generator)
        if not places[0].free.grid:
            fields = sites.asked_at_once(fields, self.equations, places)
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for equation, site in zip(self.equations, places, strict=True):
            residual = evaluate(
                equation.residual, equation.values(site.points, fields, sample, constants), FORGIVING
            )
            if equation in self.explosive:
                residual = residual.asinh()  # the same where it is small, and tame where it is not
            parts[equation.name].append((residual * site.root).square().sum() / len(residual))
        return {e.name: (weight, sum(parts[e.name][1:], parts[e.name][0])) for e, weight in self.terms}


class Objective:
    """All terms of a plan's loss."""

    def __init__(self, plan: Plan, problem: Problem | None, train: Observations | None, like: Tensor) -> None:
        self.constants = Constants(plan.constants).to(like)
        self.plan, self.problem, self.train = plan, problem, train
        self.parts: list[DataTerm | PhysicsTerms] = []
        if plan.data and train:
            self.parts.append(DataTerm(plan.data, train, like))
        if plan.equations and problem and any(plan.equations.weights):
            self.parts.append(PhysicsTerms(plan, plan.equations, problem, train, self.constants, like))

    def __call__(self, operator: Operator, generator: torch.Generator) -> Losses:
        return {name: term for part in self.parts for name, term in part(operator, generator).items()}
