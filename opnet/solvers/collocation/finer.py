"""Test cases, solved again on a finer mesh.

A spectral trunk has the solver's own mesh and so shares its error, which cases on that mesh would hide.
Least squares also damps an oscillation that is too fast for the mesh, on a slightly coarser one as well.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from torch import Tensor

from opnet.fields import Points
from opnet.numerics.chebyshev import Partition
from opnet.problem.inputs import Sample
from opnet.solvers.collocation.cases import BATCH
from opnet.solvers.collocation.discretisation import unknowns
from opnet.solvers.collocation.refinement import inspect, rescaled
from opnet.solvers.collocation.survey import Survey
from opnet.solvers.collocation.trial import Trial

#: The finer mesh has twice the solver's unknowns, or more while those are cheap, up to a limit.
CHEAP_FINER_SIZE, LARGEST_FINER_SIZE = 3000, 6000
#: The first of these that fits is taken. Small steps are worth their cost only where there is no other.
LARGE_STEPS, SMALL_STEPS = (1.5, 1.4, 1.3), (1.2, 1.1, 1.01)
ROUNDING = 1e-9


def solve_finer(
    solver: Survey, sample: Sample, coefficients: Tensor, points: Points
) -> tuple[dict[str, Tensor], float]:
    """The outputs of cases that the solver has solved, and how far the last refinement moved them.

    Cases that are NaN stay so. Where no finer mesh is affordable, it is the solver's own.
    """
    space = solver.trial.system.space
    outputs = space.outputs(coefficients, points)
    first, *rest = coefficients[:, 0].isfinite().nonzero()[:, 0].split(BATCH)
    trial, moved = finest(solver, sample.take(first), coefficients[first])
    if trial is None:
        return outputs, solver.uncertainty
    for batch in (first, *rest):
        if batch is not first:
            trial = Trial.of(
                trial.system, sample.take(batch), space.fields(coefficients[batch]), solver.tolerance
            )
        for name, values in trial.system.space.outputs(trial.solution.coefficients, points).items():
            outputs[name][batch] = values
    return outputs, moved


def finest(solver: Survey, sample: Sample, coefficients: Tensor) -> tuple[Trial | None, float]:
    """Lengthen all axes; then, while one factorisation does it, again those with the largest tails."""
    own = solver.trial
    most = min(LARGEST_FINER_SIZE, max(2 * own.size, CHEAP_FINER_SIZE if own.direct else 0))
    meshes, fields = own.meshes, own.system.space.fields(coefficients)
    axes: Collection[int] = range(len(meshes))
    best, moved = None, math.inf
    for _ in range(4 if own.direct else 1):
        growths = LARGE_STEPS if best else LARGE_STEPS + SMALL_STEPS
        options = (_lengthened(meshes, axes, growth) for growth in growths)
        finer = next((option for option in options if unknowns(solver.problem, option) <= most), None)
        if finer is None:
            break
        trial = Trial.of(own.system.on(finer), sample, fields, solver.tolerance)
        if not trial.finite:
            break
        best, moved = trial, float(trial.distances(fields, solver.scales).mean())
        if trial.misfit < ROUNDING:
            break
        meshes, fields = finer, trial.fields
        tails = [
            max(piece.tail for piece in pieces) for pieces in inspect(trial.system.space, trial.solution)
        ]
        axes = [axis for axis, tail in enumerate(tails) if tail >= max(tails) / 30]
    return best, moved


def _lengthened(meshes: list[Partition], axes: Collection[int], growth: float) -> list[Partition]:
    longer = rescaled(meshes, growth)
    return [longer[axis] if axis in axes else mesh for axis, mesh in enumerate(meshes)]
