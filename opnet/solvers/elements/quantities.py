"""The mesh's error in each quantity, which at a peak or on a boundary may far exceed that of the fields."""

from __future__ import annotations

import numpy as np
import torch

from opnet.numerics.curved import fields_of
from opnet.problem.answers import Answers
from opnet.problem.reductions import measure
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.refinement import Trial

#: The elements on a surface over which a quantity is taken are halved so many times, and in time the second.
PASSES, PASSES_IN_TIME = 2, 1


def graded_for_quantities(mesh: Mesh) -> Mesh:
    """Refined along each part over whose surface a quantity is taken, since slopes are least exact there.

    In three dimensions that would cost too much.
    """
    quantities = mesh.geometry.problem.quantities.values()
    places = [place for _, _, own in quantities for place in own if place.boundary]
    if not places or mesh.dimensions == 3:
        return mesh
    pieces = [piece for place in places for piece in mesh.pieces_at(place)]
    for _ in range(PASSES_IN_TIME if "t" in mesh.geometry.problem.domain else PASSES):
        mesh = mesh.refined(np.isin(np.arange(len(mesh)), mesh.facets[np.isin(mesh.pieces, pieces), 0]))
    return mesh


def quantity_errors(trial: Trial) -> dict[str, float]:
    """How far the next degree moves each quantity, relative to its size over the trial's cases."""
    if not trial.equations.system.problem.quantities:
        return {}
    problem, (sample, meshes, times) = trial.equations.system.problem, trial.meshes()
    like = torch.zeros(len(sample), dtype=torch.float64)
    found, better = (
        measure(Answers(problem, sample, fields_of(own), like, mesh=own), times) for own in meshes
    )
    errors = {name: (found[name] - better[name]).norm() / better[name].norm() for name in found}
    return {name: float(error) for name, error in errors.items() if error.isfinite()}
