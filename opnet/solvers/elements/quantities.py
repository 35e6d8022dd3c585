"""The mesh's error in each quantity, which at a peak or on a boundary may far exceed that of the fields."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from opnet.numerics.curved import fields_of
from opnet.numerics.simplices import ElementValues
from opnet.problem import answers
from opnet.problem.inputs import Sample
from opnet.problem.reductions import measure
from opnet.solvers.elements.answers import Answers
from opnet.solvers.elements.discretisation import Case, Discretisation
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.refinement import Trial

#: The elements on a surface over which a quantity is taken are halved so many times.
PASSES = 2


def graded_for_quantities(mesh: Mesh) -> Mesh:
    """Refined along each part over whose surface a quantity is taken, since slopes are least exact there.

    In three dimensions that would cost too much.
    """
    quantities = mesh.geometry.problem.quantities.values()
    places = [place for _, _, own in quantities for place in own if place.boundary]
    if not places or mesh.dimensions == 3:
        return mesh
    pieces = [piece for place in places for piece in mesh.pieces_at(place)]
    for _ in range(PASSES):
        mesh = mesh.refined(np.isin(np.arange(len(mesh)), mesh.facets[np.isin(mesh.pieces, pieces), 0]))
    return mesh


def quantity_errors(trial: Trial) -> dict[str, float]:
    """How far the next degree moves each quantity, relative to its size over the trial's cases."""
    if not trial.equations.system.problem.quantities:
        return {}
    sample = trial.sample.take(torch.tensor(list(trial.solved)))
    own, finer = zip(*trial.solved.values(), strict=True)
    found, better = _measured(trial.equations, sample, own), _measured(trial.finer, sample, finer)
    errors = {name: (found[name] - better[name]).norm() / better[name].norm() for name in found}
    return {name: float(error) for name, error in errors.items() if error.isfinite()}


def _measured(
    equations: Discretisation, sample: Sample, solved: Sequence[tuple[Case, np.ndarray]]
) -> dict[str, Tensor]:
    problem, nodal = equations.system.problem, Answers(equations)
    values, positions = map(np.stack, zip(*(nodal.of(equations, *pair) for pair in solved), strict=True))
    outputs = dict(zip(problem.outputs, torch.from_numpy(values).unbind(1), strict=True))
    mesh = ElementValues(
        nodal.simplices, torch.from_numpy(positions[: None if equations.motion else 1]), outputs
    )
    like = torch.zeros(len(sample), dtype=torch.float64)
    return measure(answers.Answers(problem, sample, fields_of(mesh), like, mesh=mesh))
