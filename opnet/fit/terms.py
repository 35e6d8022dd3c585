"""The loss: a term for each equation, and the data's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fit.data_terms import DataTerm, Losses, ModalTerm
from opnet.fit.plan import PhysicsFit, Plan
from opnet.model.aligned import Aligned
from opnet.model.operator import Operator
from opnet.problem import quadrature
from opnet.problem.equations import Equation
from opnet.problem.expression import FORGIVING, Call, leaves, walk
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.problem.symmetry import aligned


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
        operator: Operator,
    ) -> None:
        self.fit, self.meshes, self.operator = fit, plan.resolution, operator
        self.like = like = operator.like
        self.terms = plan.terms(problem)
        self.equations = [equation for equation, _ in self.terms]
        self.explosive = {equation for equation in self.equations if _grows_exponentially(equation)}
        self.source = Source(problem, {name: train.inputs[name].to(like) for name in fit.recorded if train})
        self.fixed = (
            quadrature.gauss_rules(self.equations, self.meshes, like) if fit.layout == "gauss" else None
        )

    def _rules(self, sample: Sample, generator: torch.Generator) -> list[quadrature.Quadrature]:
        if self.fixed is not None:
            return self.fixed
        if self.fit.layout == "jittered":
            return quadrature.jittered_rules(
                self.equations, self.meshes, self.fit.points, generator, self.like
            )
        rows = len(sample) if self.fit.layout == "per_case" else 1
        on_faces = self.fit.face_points or max(2, self.fit.points // 4)
        counts = (self.fit.points if equation.kind == "residual" else on_faces for equation in self.equations)
        return [
            quadrature.scattered_rule(e, self.meshes, (rows, n), generator, self.like, sample.sensors)
            for e, n in zip(self.equations, counts, strict=True)
        ]

    def __call__(self, generator: torch.Generator) -> Losses:
        operator, sample = self.operator, self.source.draw(self.fit.cases, generator, self.like)
        if isinstance(operator, Aligned):
            sample = aligned(sample, operator.alignment)
            fields = operator.unmoved(sample.sensors)
        else:
            fields = operator(sample.sensors)
        places = self._rules(sample, generator)
        if not places[0].free.grid:
            fields = quadrature.asked_at_once(fields, self.equations, places)
        parts: dict[str, list[Tensor]] = defaultdict(list)
        for equation, rule in zip(self.equations, places, strict=True):
            residual = quadrature.Residual(equation, rule, fields, sample, FORGIVING)
            weighted = residual.weighted(tamed=equation in self.explosive)
            parts[equation.name].append(weighted.square().sum() / len(weighted))
        return {e.name: (weight, sum(parts[e.name][1:], parts[e.name][0])) for e, weight in self.terms}


class Objective:
    """All terms of a plan's loss, for an operator that is on its device."""

    def __init__(
        self, plan: Plan, problem: Problem | None, train: Observations | None, operator: Operator
    ) -> None:
        self.plan, self.problem, self.train, self.operator = plan, problem, train, operator
        self.parts: list[Callable[[torch.Generator], Losses]] = []
        if plan.data and train and plan.data.stretch:
            from opnet.fit.stepper.loss import StretchTerm  # few runs need it

            self.parts.append(StretchTerm(plan.data, train, operator))
        elif plan.data and train:
            self.parts.append((ModalTerm if plan.data.on_modes else DataTerm)(plan.data, train, operator))
        if plan.equations and problem and any(plan.equations.weights):
            self.parts.append(PhysicsTerms(plan, plan.equations, problem, train, operator))

    def __call__(self, generator: torch.Generator) -> Losses:
        return {name: term for part in self.parts for name, term in part(generator).items()}
