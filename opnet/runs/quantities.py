"""An operator's answers in the form from which expressions and quantities are worked out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.fit.plan import Plan
from opnet.model.chunks import chunked, count_cases
from opnet.problem.answers import Answers
from opnet.problem.parser import Scope
from opnet.problem.problem import Problem
from opnet.problem.reductions import measure
from opnet.runs.folder import StoredRun
from opnet.runs.residuals import problem_of

#: Quantities are worked out for so many cases at a time.
CASES_AT_ONCE = 64

Guard = Callable[[Points, Sequence[Field]], None]
"""Raises if these fields may not be asked for at these points."""


@lru_cache(maxsize=4)
def names_of(run: StoredRun) -> Problem:
    """The run's problem. From data alone, expressions have the outputs and the coordinates."""
    domain, outputs = run.signature.domain, run.signature.outputs
    scope = Scope({}, domain, dict.fromkeys(outputs, tuple(range(len(domain)))), outputs=outputs)
    return problem_of(run) or Problem(domain, {}, {}, {}, outputs, [], scope=scope)


def answers_of(run: StoredRun, inputs: Mapping[str, Tensor], guard: Guard | None = None) -> Answers:
    """Their mesh, if any, is at rest and has no values."""
    operator, problem = run.operator, names_of(run)
    inputs = {name: values.to(operator.like) for name, values in inputs.items()}
    unguarded = chunked(operator, inputs)

    def fields(points: Points, wanted: Sequence[Field]) -> Mapping[Field, Tensor]:
        if guard:
            guard(points, wanted)
        return unguarded(points, wanted)

    like = operator.like.expand(count_cases(inputs))
    return Answers(problem, problem.through(inputs), fields, like, operator.mesh_at_rest())


def answers_on_mesh(run: StoredRun, inputs: Mapping[str, Tensor], guard: Guard | None = None) -> Answers:
    """The same, with each case's own mesh and its values there, if the operator has one."""
    inputs = {name: values.to(run.operator.like) for name, values in inputs.items()}
    return replace(answers_of(run, inputs, guard), mesh=run.operator.on_mesh(inputs))


def quantities_of(
    run: StoredRun, inputs: Mapping[str, Tensor], times: Sequence[float] | None, guard: Guard | None = None
) -> dict[str, Tensor]:
    partitions, parts = Plan.read(run.plan).resolution, []
    for start in range(0, count_cases(inputs), CASES_AT_ONCE):
        some = {name: values[start : start + CASES_AT_ONCE] for name, values in inputs.items()}
        parts.append(measure(replace(answers_on_mesh(run, some, guard), partitions=partitions), times))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
