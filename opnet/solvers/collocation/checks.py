"""Checks of what two resolutions of least squares get wrong alike."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from opnet.numerics.chebyshev import Partition
from opnet.numerics.linear import conjugate_gradients, inverse
from opnet.numerics.subsample import subsample
from opnet.problem import structure
from opnet.problem.problem import DOUBLE
from opnet.problem.quadrature import Residual, grid_rules
from opnet.solvers.collocation.refinement import rescaled
from opnet.solvers.collocation.space import Linearised
from opnet.solvers.collocation.trial import Trial
from opnet.solvers.landmarks import landmarks

#: The defect is taken at these distances, as shares of the axis, on each side of a landmark.
DISTANCES = 8.0 ** -torch.arange(1, 8)
#: By the number of coordinates, the landmarks an axis that a grid can hold.
MOST_LANDMARKS = {1: 100, 2: 10, 3: 2, 4: 1}
#: A defect this many times that at the solver's own points, and above the second, is a missed feature.
MISSED, HARMLESS = 10.0, 1e-6


def reweighted(trial: Trial, tolerance: float) -> Trial:
    """The same cases with other weights, on a slightly coarser mesh.

    A true solution does not depend on the weights. A compromise does: one that damps an oscillation, ignores
    a small value that grows, or splits the difference between two conditions.
    """
    system = replace(trial.system, meshes=rescaled(trial.meshes, 0.9), tilted=True)
    return Trial.of(system, trial.sample, trial.fields, tolerance)


def missed_feature(trial: Trial) -> str | None:
    """An equation whose defect is far larger on points that crowd wherever its formula may be narrow."""
    problem, case = trial.system.problem, trial.sample.take(torch.arange(1))
    fields, graded = trial.system.space.fields(trial.solution.coefficients[:1]), []
    for axis, mesh in enumerate(trial.meshes):
        low, high = mesh.breaks[0], mesh.breaks[-1]
        marks = ((landmarks(problem, case, axis)[0] - low) / (high - low)).round(decimals=9).unique()
        marks = marks[subsample(len(marks), MOST_LANDMARKS[len(trial.meshes)]), None]
        around = low + (high - low) * torch.cat([marks - DISTANCES, marks + DISTANCES]).flatten()
        breaks = torch.cat([around, mesh.nodes()[0][::3]]).tolist()
        breaks = sorted({*mesh.breaks, *(cut for cut in breaks if low < cut < high)})
        graded.append(Partition(breaks, [1] * (len(breaks) - 1)))

    equations = [row.equation for row in trial.solution.state.rows]

    def defects(meshes: list[Partition]) -> Tensor:
        """The mean absolute residuals, which are what a narrow source adds to a solution."""
        rules = grid_rules(equations, lambda axis, span: meshes[axis].nodes(span)[:2], DOUBLE)
        residuals = (Residual(*pair, fields, case) for pair in zip(equations, rules, strict=True))
        return torch.stack([(own.weighted().abs() * own.rule.root).sum() for own in residuals])

    dense, allowed = defects(graded), (MISSED * defects(trial.meshes).max()).clamp(min=HARMLESS)
    return None if dense.max() <= allowed else equations[int(dense.argmax())].name


def stable(trial: Trial, state: Linearised) -> Tensor:
    """Which cases a diffusion could rest at. Only a steady nonlinear equation of second order is judged.

    Just then is the response to a positive source positive (Berestycki, Nirenberg and Varadhan, 1994).
    """
    problem, space = trial.system.problem, trial.system.space
    orders = {structure.order(problem.equations, problem.outputs[0], a) for a in range(len(problem.domain))}
    steady = "t" not in problem.domain and len(problem.outputs) == 1 and orders == {2}
    if trial.system.linear or problem.guess or not steady:
        return torch.ones(len(state.cost), dtype=torch.bool)
    sources = []
    for row, terms, residual in zip(state.rows, state.terms, state.residuals, strict=True):
        source = torch.zeros_like(residual)
        for reading, term in zip(row.equation.slopes, terms, strict=True):
            if max(reading.field.orders) == 2 and not row.equation.pinned:
                source -= term.slope * row.root
        sources.append(source)
    response, _ = conjugate_gradients(
        state.normal_product, inverse(state.normal_matrix()), state.vjp(sources)
    )
    (name,) = problem.outputs
    values = (space.outputs(response, space.nodes.free)[name] - space.offsets[name]).flatten(1)
    return values.amin(1) > -0.1 * values.amax(1)
