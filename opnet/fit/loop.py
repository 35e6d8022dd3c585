"""The gradient loop."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.errors import RunFailed
from opnet.fit import distributed
from opnet.fit.fitter import Fitter, Progress
from opnet.fit.optimizers import make_optimizer
from opnet.fit.plan import Plan, Recipe
from opnet.fit.preconditioner import Preconditioner
from opnet.fit.terms import Objective
from opnet.model.operator import Operator
from opnet.problem.problem import Problem

#: Steps between reports. Only a report waits for the device.
STRIDE = 20
#: When a nonlinear problem's preconditioner is renewed, as shares of the schedule.
RENEWALS = (0.03, 0.1, 0.3)


@contextmanager
def arithmetic(threads: int) -> Iterator[None]:
    """Small steps are fastest on one thread, and denormal numbers are slow unless flushed."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


@dataclass(frozen=True, eq=False)
class GradientDescent(Fitter):
    plan: Plan
    problem: Problem | None
    train: Observations | None
    seed: int
    trust: bool

    def loop(self, operator: Operator) -> Loop:
        assert self.plan.recipe
        objective = Objective(self.plan, self.problem, self.train, operator)
        return Loop(objective, self.plan.recipe, self.seed, self.trust)

    def fit(self, operator: Operator, state: Mapping[str, Any]) -> Generator[Progress, None, None]:
        loop = self.loop(operator)
        with arithmetic(loop.recipe.threads):
            if "optimizer" in state:
                loop.load_state_dict(state)
            yield from loop.run(state["steps"])


class Loop:
    """Each step's random numbers follow from the seed and the step alone, so a resumed run is exact."""

    def __init__(self, objective: Objective, recipe: Recipe, seed: int, trust: bool) -> None:
        self.objective, self.recipe, self.seed = objective, recipe, seed
        operator = objective.operator
        self.weights: list[Tensor] = list(operator.parameters())
        self.moved, self.preconditioner = self.weights, None
        self.renewals = {0}
        if objective.plan.ridge:
            self.preconditioner = Preconditioner(operator, objective.plan, objective.problem, objective.train)
            if not self.preconditioner.linear:
                self.renewals |= {
                    recipe.start + int((recipe.steps - recipe.start) * share) for share in RENEWALS
                }
            preconditioned = set(self.preconditioner.weights)
            self.moved = [self.preconditioner.step, *(w for w in self.weights if w not in preconditioned)]
        self.optimizer = make_optimizer(recipe, self.moved, trust)
        self.generator = torch.Generator(operator.like.device)
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "optimizer": self.optimizer.state_dict(),
            "anchor": self.preconditioner and self.preconditioner.anchor,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]
        self.optimizer.load_state_dict(state["optimizer"])
        if self.preconditioner:
            self.preconditioner.renew(state["anchor"])

    def advance(self) -> dict[str, Tensor]:
        self.generator.manual_seed(hash((self.seed, self.step, distributed.rank())) % 2**32)
        terms = self.objective(self.generator)
        first, *rest = (weight * value for weight, value in terms.values())
        total = sum(rest, first)
        gradients = torch.autograd.grad(total, self.weights, materialize_grads=True)
        losses = {"total": total.detach(), **{name: value.detach() for name, (_, value) in terms.items()}}
        distributed.average([*gradients, *losses.values()])
        by_weight = dict(zip(self.weights, gradients, strict=True))
        if preconditioner := self.preconditioner:
            if self.step in self.renewals:
                preconditioner.renew()
            by_weight[preconditioner.step] = preconditioner.gradient(
                [by_weight[w] for w in preconditioner.weights]
            )
        for weight in self.moved:
            weight.grad = by_weight[weight].contiguous()
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.rate(self.step)
        self.optimizer.step()
        if preconditioner:
            preconditioner.apply(self.step)
        self.step += 1
        return losses

    def run(self, steps: int) -> Iterator[Progress]:
        """Train until step `steps`. Whenever it reports, the weights are finite."""
        totals = []
        while self.step < steps:
            losses = self.advance()
            totals.append(losses["total"])
            if self.step % STRIDE == 0 or self.step == steps:
                self._require_finite(torch.stack(totals).tolist())
                totals.clear()
                yield Progress(
                    self.step,
                    self.recipe.rate(self.step - 1),
                    {name: float(value) for name, value in losses.items()},
                    self.state_dict,
                )

    def _require_finite(self, totals: list[float]) -> None:
        bad = [
            step for step, total in enumerate(totals, self.step - len(totals) + 1) if not math.isfinite(total)
        ]
        if bad or not all(weight.isfinite().all() for weight in self.weights):
            raise RunFailed(
                f"The loss became non-finite at step {min(bad, default=self.step)}. Try a lower "
                f"optimizer.lr (it began at {self.recipe.lr:g}) or dtype=float64, and look for an "
                "exponential or a quotient that an output can take out of range."
            )
