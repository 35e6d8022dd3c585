"""How well an operator meets the equations, on any inputs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from opnet.fit.plan import Plan
from opnet.problem.expression import FORGIVING, evaluate
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem, read_problem
from opnet.problem.quadrature import Quadrature, gauss_rules
from opnet.runs.folder import StoredRun

# Not the density of training, so that the points are new to the operator.
DENSITY = {1: 1.5, 2: 1.2, 3: 0.6, 4: 0.25}


@lru_cache(maxsize=4)
def problem_of(run: StoredRun) -> Problem | None:
    return read_problem(run.config["problem"]) if "equations" in run.config["problem"] else None


def rules_of(run: StoredRun, problem: Problem) -> list[Quadrature]:
    meshes = Plan.read(run.plan).resolution
    return gauss_rules(problem.equations, meshes, run.operator.like, DENSITY[len(meshes)])


@torch.no_grad()
def scaled_residuals(
    run: StoredRun, problem: Problem, sample: Sample, rules: list[Quadrature], constants: Mapping[str, float]
) -> Tensor:
    """(cases, points of all equations): each relative residual, weighted for a mean square."""
    fields, parts = run.operator(sample.sensors), []
    for equation, rule in zip(Plan.read(run.plan).balanced(problem), rules, strict=True):
        residual = evaluate(
            equation.residual, equation.values(rule.points, fields, sample, constants), FORGIVING
        )
        parts.append((residual * rule.root).flatten(1))
    return torch.cat(parts, dim=1)


def sample_residuals(run: StoredRun, problem: Problem, sample: Sample) -> Tensor:
    """Each case's root mean square residual, summed over the equations."""
    rules, constants = rules_of(run, problem), run.training.get("constants", {})
    moving = not all(trunk.fixed_basis for trunk in run.operator.trunk_of.values())
    size = max(1, (2**14 if moving else 2**18) // max(rule.free.count for rule in rules))
    chunks = torch.arange(len(sample), device=run.operator.like.device).split(size)
    return (
        torch.cat(
            [
                scaled_residuals(run, problem, sample.take(cases), rules, constants).norm(dim=1)
                for cases in chunks
            ]
        )
        .cpu()
        .double()
    )


def case_residuals(run: StoredRun, inputs: Mapping[str, Tensor]) -> Tensor | None:
    """The same for inputs given at the sensors; None without equations that the model can answer."""
    problem = problem_of(run)
    if problem is None or not run.plan["term_sizes"]:
        return None
    return sample_residuals(
        run, problem, problem.through({name: values.to(run.operator.like) for name, values in inputs.items()})
    )
