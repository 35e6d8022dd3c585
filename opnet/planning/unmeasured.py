"""Outputs without readings, which must be refused if the equations do not give them either."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from opnet.errors import UserError
from opnet.fields import Field
from opnet.problem.equations import Equation, vanishing
from opnet.problem.problem import Problem
from opnet.solvers.collocation.posedness import free_output
from opnet.solvers.collocation.survey import Survey


def refuse_without_equation(problem: Problem, measured: Collection[str]) -> None:
    """Where outputs outnumber the equations, each unmeasured one needs an equation of its own.

    It must be of the highest order there. Otherwise it is a derivative of the readings' noise.
    """
    inside = [equation for equation in problem.equations if not equation.pinned]
    unmeasured = [name for name in problem.outputs if name not in measured]
    if len(inside) >= len(problem.outputs) or not unmeasured:
        return
    from scipy.optimize import linear_sum_assignment  # slow to import

    leads = np.array([[name in _leading(equation) for equation in inside] for name in unmeasured])
    rows, columns = linear_sum_assignment(leads, maximize=True)
    paired = [unmeasured[row] for row in rows[leads[rows, columns]]]
    if free := [name for name in unmeasured if name not in paired]:
        raise UserError(
            f"Neither the equations nor the measurements determine {free[0]}: it is not measured, and has no "
            "equation of its own. To fit it, move it from 'outputs' to 'constants', as in "
            f"{free[0]}: {{over: [{', '.join(problem.domain)}], guess: 1}}."
        )


def _leading(equation: Equation) -> set[str]:
    highest = max(sum(reading.field.orders) for reading in equation.readings)
    return {reading.field.name for reading in equation.readings if sum(reading.field.orders) == highest}


def refuse_without_condition(survey: Survey, measured: Collection[str]) -> None:
    """An output that is still free when the measured ones are held fixed everywhere."""
    problem = survey.problem
    if survey.too_large or set(problem.outputs) <= set(measured):
        return
    held = [vanishing(name, Field(name, (0,) * len(problem.domain)), problem.domain) for name in measured]
    case, solved = survey.sample.take(torch.arange(1)), survey.trial.solution.coefficients[:1]
    fields = survey.trial.system.space.fields(solved)
    free = free_output(replace(problem, equations=[*problem.equations, *held]), survey.scales, fields, case)
    if free and free not in measured:
        raise UserError(
            f"Neither the equations nor the measurements determine {free}: it can change and leave them all "
            "as they are. Give it the condition that it lacks, or measure it."
        )
