"""The members of an input's family that have given values at the sensors. Between few, a spline is off."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from opnet.fields import contract
from opnet.problem.expression import Symbol
from opnet.problem.inputs import Functions, Input, Sample
from opnet.problem.problem import Problem

#: Sensors determine a series up to this condition number.
MOST_CONDITION = 100
#: A member gives the values to the first share, or to the second if they came in single precision.
ROUNDING, SINGLE_ROUNDING = 1e-12, 2e-7
#: A formula's numbers are sought from the nearest of so many draws, in so many steps.
DRAWS, STEPS = 128, 8
#: Through more sensors than this, a spline serves as well as the formula.
MOST_SENSORS = 4096


def recognised(problem: Problem, splines: Sample) -> Sample:
    """Each input as members of its family, if those give all of these cases' values."""
    functions = dict(splines.functions)
    for name, item in problem.inputs.items():
        if item.axes and item.untransformed is None and bool(item.bases) != bool(item.ranges):
            find = _series if item.bases else _formula
            functions[name] = find(item, splines.sensors[name]) or functions[name]
    return Sample(functions)


def _is_rounding(misses: Tensor, values: Tensor) -> bool:
    share = SINGLE_ROUNDING if values.equal(values.float().to(values)) else ROUNDING
    return bool((misses.flatten(1).norm(dim=1) <= share * values.flatten(1).norm(dim=1)).all())


def _series(item: Input, values: Tensor) -> Functions | None:
    like = values.new_zeros(())
    stations, bases, _ = item.placed(like)
    tables = [basis.at(stations.coords[axis], 0) for axis, basis in zip(item.axes, bases, strict=True)]
    if any(len(own) <= own.shape[1] or not torch.linalg.cond(own) < MOST_CONDITION for own in tables):
        return None
    zero = values.new_zeros(1, *(own.shape[1] for own in tables))
    mean = Functions(item, 1, like, {}, zero).at_sensors()
    series = contract(values - mean, [torch.linalg.pinv(own) for own in tables], grid=True)
    found = Functions(item, len(values), like, {}, series)
    return found if _is_rounding(found.at_sensors() - values, values) else None


def _formula(item: Input, values: Tensor) -> Functions | None:
    """By the Gauss-Newton method. It fails for a number that the sensors do not show, as a step's place."""
    symbols = [Symbol(name) for name in item.ranges]
    if not len(symbols) < values[0].numel() <= MOST_SENSORS:
        return None
    draws = item.draw(DRAWS, torch.Generator().manual_seed(0), values.new_zeros(()))
    found = draws.take(torch.cdist(values.flatten(1), draws.at_sensors().flatten(1)).argmin(1))
    for _ in range(STEPS):
        misses = (values - found.at_sensors()).flatten(1)
        if _is_rounding(misses, values):
            return found
        rows = torch.stack([replace(found, input=own).at_sensors().flatten(1) for own in item.slopes], dim=1)
        steps = torch.linalg.solve_ex(rows @ rows.mT, rows @ misses[..., None]).result[..., 0]
        numbers = {symbol: found.numbers[symbol] + steps[:, n] for n, symbol in enumerate(symbols)}
        found = replace(found, numbers=numbers)
    return None
