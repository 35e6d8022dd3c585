"""Whether the equations have one solution: not many, and not none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opnet.fields import Fields
from opnet.numerics.linear import inverse
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.scales import Scales
from opnet.solvers.collocation.discretisation import (
    MOST_UNKNOWNS,
    Discretisation,
    first_meshes,
    starting_axis,
)
from opnet.solvers.collocation.refinement import coarsened, rescaled
from opnet.solvers.collocation.space import Linearised
from opnet.solvers.collocation.trial import Trial

PROBING_TERMS = {1: 40, 2: 22, 3: 10, 4: 6}
#: Equations whose scaled residual is below this count as met.
MET = 2e-3
#: A residual this many times the size of all terms with an output has no root, as in u**2 = -1.
OUT_OF_REACH = 1e6


def free_output(problem: Problem, scales: Scales, fields: Fields, case: Sample) -> str | None:
    """An output that can move away from `fields` without changing any residual, if there is one."""
    meshes = first_meshes(problem, PROBING_TERMS[len(problem.domain)])
    meshes = coarsened(problem, meshes, MOST_UNKNOWNS / 2, 0.85)
    # Unit rates, or the smooth modes of a high-order equation would look free beside the rough ones.
    system = Discretisation(problem, meshes, scales.flat(problem))
    response, change = _weakest_response(system, fields, case)
    if not response <= 1e-6:
        return None
    # A merely weak mode, as in a stiff system, keeps its response when the mesh changes.
    rounding = 1e-16 if len(meshes) == 1 else 1e-11
    if response > rounding:
        coarser, _ = _weakest_response(system.on(rescaled(meshes, 0.7)), fields, case)
        if response > coarser / 10:
            return None
    shares = system.space.split(change.square() * system.space.mass)
    return max(shares, key=lambda name: float(shares[name].sum()))


def _weakest_response(system: Discretisation, fields: Fields, case: Sample) -> tuple[float, Tensor]:
    """The least cost of a change of unit size, and that change, by inverse iteration."""
    state = Linearised(system.space, system.rows(fields, case), case, system.space.project(fields))
    mass, solved = system.space.mass, inverse(state.normal_matrix())
    change = torch.randn(1, len(mass), dtype=mass.dtype, generator=torch.Generator().manual_seed(0))
    for _ in range(5):
        change = solved(change * mass)
        change = change / (change.square() @ mass).sqrt()
    return sum(float(response.square().sum()) for response in state.jvp(change)), change


def early_part(problem: Problem) -> Problem | None:
    """The first hundredth of a problem that runs forward from its start under the same equations."""
    axis = starting_axis(problem)
    if axis is None:
        return None
    start, end = problem.domain["t"]
    if any(equation.spans.get(axis, (start, end)) != (start, end) for equation in problem.equations):
        return None
    span = (start, start + (end - start) / 100)
    equations = [
        replace(e, spans=e.spans | {axis: span}) if axis in e.spans else e for e in problem.equations
    ]
    return replace(problem, domain={**problem.domain, "t": list(span)}, equations=equations)


def unmet_equations(trial: Trial, scales: Scales, tolerance: float) -> list[Equation]:
    """The equations that stay unmet although the solution no longer changes with the resolution."""
    if trial.misfit < MET:
        return []
    if trial.stationary:
        coarse = trial.on(rescaled(trial.meshes, 0.6), tolerance)
        moved = trial.distances(coarse.fields, scales).mean()
        if coarse.misfit > 1.05 * trial.misfit or moved > 0.1 * trial.misfit:
            return []
    elif trial.misfit < OUT_OF_REACH:
        return []
    return [equation for equation, own in trial.misfits.items() if own > 1e-5 * trial.misfit**2]


def spare_conditions(problem: Problem) -> list[Equation]:
    """Conditions on a derivative as high as the equations' own, along an axis that has enough without them.

    Least squares can meet any such condition in a layer too thin to cost anything, which hides a conflict.
    """
    spare = []
    for axis in range(len(problem.domain)):
        orders, conditions = _orders_and_conditions(problem, axis)
        high = [
            equation
            for equation in conditions
            if any(0 < orders[r.field.name] <= r.field.orders[axis] for r in equation.readings)
        ]
        if len(conditions) - len(high) >= sum(orders.values()):
            spare += high
    return spare


def short_of_conditions(problem: Problem) -> list[str]:
    """A sentence for each axis with fewer conditions than derivatives: cause for suspicion, but no proof."""
    sentences = []
    for axis, letter in enumerate(problem.domain):
        orders, conditions = _orders_and_conditions(problem, axis)
        total, count = sum(orders.values()), len(conditions)
        if count < total:
            names = [name for name, order in orders.items() if order]
            are, have = ("is", "has") if len(names) == 1 else ("are together", "have")
            sentences.append(
                f"{', '.join(names)} {are} of order {total} in {letter}, "
                f"and {have} {count or 'no'} condition{'s' * (count > 1)} at a fixed {letter}."
            )
    return sentences


def _orders_and_conditions(problem: Problem, axis: int) -> tuple[dict[str, int], list[Equation]]:
    orders = {name: structure.order(problem.equations, name, axis) for name in problem.outputs}
    return orders, [equation for equation in problem.equations if equation.pinned == [axis]]


def broken_conditions(trial: Trial, conditions: Sequence[Equation], tolerance: float) -> list[Equation]:
    """Those conditions that a solution found without them misses by as much on two meshes."""

    def misses(own: Trial) -> Tensor:
        system, sample = own.system, own.sample
        rows = system.rows(own.fields, sample, equations=conditions)
        return Linearised(system.space, rows, sample, own.solution.coefficients).misfits.mean(0).sqrt()

    fine, coarse = misses(trial), misses(trial.on(rescaled(trial.meshes, 0.8), tolerance))
    broken = (fine > 10 * MET) & ((fine - coarse).abs() < 0.2 * fine)
    return [condition for condition, missed in zip(conditions, broken, strict=True) if missed]
