"""Starting values for unknown constants.

Gradient descent from a poor guess settles in a wrong valley. So each constant is first scanned over a
wide range, by how well solutions of the equations can match the measurements.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from opnet.data.cases import Observations
from opnet.errors import RunFailed
from opnet.fit.plan import Plan
from opnet.numerics.chebyshev import Partition
from opnet.problem.problem import Problem
from opnet.problem.scales import Scales
from opnet.solvers.collocation.discretisation import MOST_UNKNOWNS, Discretisation
from opnet.solvers.collocation.refinement import coarsened
from opnet.solvers.collocation.space import observed_rows, thinned

STRIDE, STRIDES, MOST_STRIDES, NUDGE = 1.4, 7, 28, 0.005
MOST_CASES, MOST_POINTS, DATA_GAIN = 16, 400, 0.1


def _misfit(
    problem: Problem, meshes: list[Partition], scales: Scales, cases: Observations
) -> Callable[..., float]:
    """The least cost, of equations and measurements together, as a function of the constants' values."""
    meshes = coarsened(problem, meshes, MOST_UNKNOWNS / 3, 0.9)
    system, cases = (
        Discretisation(problem, meshes, scales),
        thinned(cases, MOST_POINTS).to(torch.float64),
    )
    sample = problem.through(cases.inputs)
    data = observed_rows(cases, {name: DATA_GAIN / spread for name, spread in scales.spreads.items()})
    start = torch.zeros(len(sample), system.space.size, dtype=torch.float64)

    @cache
    def misfit(*values: float) -> float:
        rows = system.rows(
            system.space.fields(start), sample, dict(zip(problem.unknowns, values, strict=True))
        )
        found = system.solve([*rows, *data], sample, start, 1e-5, limit=40 if system.linear else 120)
        return float(found.misfits.sum(1).mean().nan_to_num(math.inf))

    return misfit


def with_scanned_constants(
    plan: Plan, problem: Problem, weights: list[float], scales: Scales, train: Observations
) -> Plan:
    """With each constant's starting value, and a note of its standard deviation."""
    from scipy.optimize import minimize  # slow to import

    problem = replace(problem, equations=[e for e, w in zip(problem.equations, weights, strict=True) if w])
    rough, fine = (
        _misfit(problem, plan.resolution, scales, train.take(slice(count))) for count in (3, MOST_CASES)
    )
    values = [guess or 1.0 for guess in problem.unknowns.values()]

    def rough_at(place: int, value: float) -> float:
        return rough(*values[:place], value, *values[place + 1 :])

    for _ in range(min(2, len(values))):
        for place, (name, guess) in enumerate(problem.unknowns.items()):
            values[place] = _scan(name, values[place], not guess, partial(rough_at, place))  # type: ignore[misc]
    # A simplex then moves them all together, by their logarithms.
    simplex = torch.cat([torch.zeros(1, len(values)), 0.1 * torch.eye(len(values))]).numpy()

    def moved(logs: list[float]) -> list[float]:
        return [value * math.exp(log) for value, log in zip(values, logs, strict=True)]

    options = {"initial_simplex": simplex, "xatol": 2e-4, "fatol": math.inf, "maxfev": 40 * len(values)}
    best = minimize(lambda logs: fine(*moved(logs)), simplex[0], method="Nelder-Mead", options=options)
    used = thinned(train.take(slice(MOST_CASES)), MOST_POINTS)
    readings = sum(int(own.isfinite().sum()) for own in used.values.values())
    shares = _deviations(lambda logs: fine(*moved(logs)), best.x, readings)
    notes = [
        f"The scatter of the measurements leaves {name} uncertain by about {100 * share:.2g}% "
        "(one standard deviation)."
        for name, share in zip(problem.unknowns, shares, strict=True)
    ]
    return replace(plan, constants=dict(zip(problem.unknowns, moved(best.x), strict=True)), notes=notes)


def _deviations(cost: Callable[[Any], float], best: np.ndarray, readings: int) -> list[float]:
    """From the curvature of a mean square at its least, taking what remains of it for independent noise."""
    steps = NUDGE * np.eye(len(best))

    def curvature(a: np.ndarray, b: np.ndarray) -> float:
        return (cost(best + a + b) - cost(best + a - b) - cost(best - a + b) + cost(best - a - b)) / (
            2 * NUDGE
        ) ** 2

    hessian = np.array([[curvature(a, b) for a in steps] for b in steps])
    if not np.isfinite(hessian).all() or np.linalg.eigvalsh(hessian)[0] <= 0:
        return [math.inf] * len(best)
    return np.sqrt(2 * cost(best) / readings * np.linalg.inv(hessian).diagonal()).tolist()


def _scan(name: str, guess: float, either_sign: bool, misfit: Callable[[float], float]) -> float:
    """The best of a geometric series about the guess, lengthened while the best is at one of its ends."""
    guess = min((guess, -guess), key=misfit) if either_sign else guess
    low, high = -STRIDES, STRIDES
    while high - low <= MOST_STRIDES + STRIDES:
        misfits = {k: misfit(guess * STRIDE**k) for k in range(low, high + 1)}
        best = min(misfits, key=misfits.__getitem__)
        # A plateau at an end is no valley.
        flat = [end for end in (low, high) if misfits[end] < 1.05 * misfits[best]]
        if not flat:
            return guess * STRIDE**best
        low, high = low - STRIDES * (low in flat), high + STRIDES * (high in flat)
    ends = sorted(guess * STRIDE**k for k in (min(misfits), max(misfits)))
    raise RunFailed(
        f"The measurements do not determine the constant '{name}': no value between {ends[0]:.3g} and "
        f"{ends[1]:.3g} fits them clearly best. Check its guess, sign and units, and the equations."
    )
