"""Whether the equations have one solution: not many, and not none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Fields
from opnet.numerics.linear import inverse
from opnet.problem.equations import Equation
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.scales import Scales
from opnet.solvers import counting
from opnet.solvers.collocation.discretisation import (
    MOST_UNKNOWNS,
    Discretisation,
    first_meshes,
    starting_axis,
)
from opnet.solvers.collocation.refinement import coarsened, rescaled
from opnet.solvers.collocation.space import Linearised
from opnet.solvers.collocation.trial import Trial

#: By the number of coordinates, the terms an axis with which a null space is sought.
PROBING_TERMS = {1: 40, 2: 22, 3: 10, 4: 6}
#: Equations whose scaled residual is below this count as met.
MET = 2e-3
#: A residual this many times the size of all terms with an output has no root, as in u**2 = -1.
OUT_OF_REACH = 1e6
#: A mode whose squared response is below the first of these may be free. The others are rounding, in one
#: coordinate and in several.
WEAK, ROUNDING_ON_A_LINE, ROUNDING = 1e-6, 1e-16, 1e-11


def undetermined_error(problem: Problem, output: str) -> UserError:
    if axes := counting.short_axes(problem):
        shortages = " ".join(counting.shortage(problem, axis) for axis in axes)
        cause = f"{shortages} Look for a missing condition, or one whose weight is 0."
    else:
        cause = (
            "Each axis has conditions enough, so look for a wrong sign (as in heat that flows backward), "
            "a resonance, or conditions on slopes alone."
        )
    return UserError(
        f"The equations do not determine {output}: many functions meet them all.\n{cause}\n"
        "Where measurements stand in for a condition, use loss=hybrid with data.train=FILE."
    )


def free_output(problem: Problem, scales: Scales, fields: Fields, case: Sample) -> str | None:
    """The main output in the null space of the equations, linearised at `fields`, if there is one."""
    meshes = first_meshes(problem, PROBING_TERMS[len(problem.domain)])
    meshes = coarsened(problem, meshes, MOST_UNKNOWNS / 2, 0.85)
    # Unit rates, or the smooth modes of a high-order equation would look free beside the rough ones.
    system = Discretisation(problem, meshes, scales.flat(problem))
    response, change = _weakest_response(system, fields, case)
    if not response <= WEAK:
        return None
    # A merely weak mode, as in a stiff system, keeps its response when the mesh changes.
    rounding = ROUNDING_ON_A_LINE if len(meshes) == 1 else ROUNDING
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
    if axis is None or counting.short_axes(problem):
        return None
    start, end = problem.domain["t"]
    if any(equation.spans.get(axis, (start, end)) != (start, end) for equation in problem.equations):
        return None
    span = (start, start + (end - start) / 100)
    equations = [
        replace(e, spans=e.spans | {axis: span}) if axis in e.spans else e for e in problem.equations
    ]
    return replace(problem, domain={**problem.domain, "t": list(span)}, equations=equations)


def unmet_equations(trial: Trial, tolerance: float) -> list[Equation]:
    """The equations that stay unmet although the solution no longer changes with the resolution."""
    if trial.misfit < MET:
        return []
    if trial.stationary:
        coarse = trial.on(rescaled(trial.meshes, 0.6), tolerance)
        moved = trial.distances(coarse.fields).mean()
        if coarse.misfit > 1.05 * trial.misfit or moved > 0.1 * trial.misfit:
            return []
    elif trial.misfit < OUT_OF_REACH:
        return []
    return [equation for equation, own in trial.misfits.items() if own > 1e-5 * trial.misfit**2]


def broken_conditions(trial: Trial, conditions: Sequence[Equation], tolerance: float) -> list[Equation]:
    """Those conditions that a solution found without them misses by as much on two meshes."""

    def misses(own: Trial) -> Tensor:
        system, sample = own.system, own.sample
        rows = system.rows(own.fields, sample, equations=conditions)
        return Linearised(system.space, rows, sample, own.solution.coefficients).misfits.mean(0).sqrt()

    fine, coarse = misses(trial), misses(trial.on(rescaled(trial.meshes, 0.8), tolerance))
    broken = (fine > MET) & ((fine - coarse).abs() < 0.1 * fine)
    return [condition for condition, missed in zip(conditions, broken, strict=True) if missed]
