"""How well an operator meets the equations, on any inputs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from opnet.data.cases import Cases
from opnet.fit.plan import Plan
from opnet.problem.expression import FORGIVING
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem, read_problem
from opnet.problem.quadrature import Quadrature, Residual, gauss_rules
from opnet.problem.source import Source, seeded
from opnet.runs.folder import StoredRun

UNSEEN_CASES = 32
# Not the density of training, so that the points are new to the operator.
DENSITY = {1: 1.5, 2: 1.2, 3: 0.6, 4: 0.25}


@lru_cache(maxsize=4)
def problem_of(run: StoredRun) -> Problem | None:
    """With the values that its unknowns were fitted to."""
    file = run.config["problem"]
    return read_problem(file, run.history.get("fitted")) if "equations" in file else None


def rules_of(run: StoredRun, problem: Problem, sample: Sample) -> list[Quadrature]:
    meshes = Plan.read(run.plan).resolution
    return gauss_rules(problem.equations, meshes, run.operator.like, DENSITY[len(meshes)], sample.sensors)


@torch.no_grad()
def scaled_residuals(run: StoredRun, problem: Problem, sample: Sample, rules: list[Quadrature]) -> Tensor:
    """(cases, points of all equations): each relative residual, weighted for a mean square."""
    fields = run.operator(sample.sensors)
    parts = [
        Residual(equation, rule, fields, sample, FORGIVING).weighted().flatten(1)
        for equation, rule in zip(Plan.read(run.plan).balanced(problem), rules, strict=True)
    ]
    return torch.cat(parts, dim=1)


def sample_residuals(run: StoredRun, problem: Problem, sample: Sample) -> Tensor:
    """Each case's root mean square residual, summed over the equations."""
    first = sample.take(torch.arange(1))
    rules = rules_of(run, problem, first)
    moving = not all(trunk.fixed_basis for trunk in run.operator.trunk_of.values())
    size = max(1, (2**14 if moving else 2**18) // max(rule.free.count for rule in rules))
    chunks = torch.arange(len(sample), device=run.operator.like.device).split(size)
    norms = []
    for cases in map(sample.take, chunks):
        own = rules_of(run, problem, cases) if problem.shape and problem.shape.inputs else rules
        norms.append(scaled_residuals(run, problem, cases, own).norm(dim=1))
    return torch.cat(norms).cpu().double()


def unseen(run: StoredRun, problem: Problem, cases: Cases, purpose: str) -> Sample:
    """Fresh draws; an input without a family comes from held-out cases."""
    held_out = (cases.test if purpose == "residual" else None) or cases.validation or cases.train
    recorded = {
        name: held_out.inputs[name] for name, item in problem.inputs.items() if not item.drawable and held_out
    }
    drawn = Source(problem, recorded).draw(UNSEEN_CASES, seeded(run.config["data"]["seed"], purpose))
    return drawn.to(run.operator.like)


def mean_residual(run: StoredRun, cases: Cases, purpose: str) -> float | None:
    problem = problem_of(run)
    if problem is None or not run.plan["term_sizes"]:
        return None
    return float(sample_residuals(run, problem, unseen(run, problem, cases, purpose)).mean())


def case_residuals(run: StoredRun, inputs: Mapping[str, Tensor]) -> Tensor | None:
    """The same for inputs given at the sensors; None without equations that the model can answer."""
    problem = problem_of(run)
    if problem is None or not run.plan["term_sizes"]:
        return None
    return sample_residuals(
        run, problem, problem.through({name: values.to(run.operator.like) for name, values in inputs.items()})
    )
