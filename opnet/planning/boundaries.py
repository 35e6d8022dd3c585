"""For `opnet check`: each piece of a mesh's boundary with its conditions, as a list or as a picture."""

from __future__ import annotations

from itertools import combinations
from textwrap import shorten

import numpy as np

from opnet.errors import UserError
from opnet.problem.equations import Equation
from opnet.solvers.elements import Elements
from opnet.solvers.solver import Solver

MOST_LISTED, LONGEST_LABEL = 60, 120


def _conditions(solver: Elements) -> dict[int, tuple[Equation, ...]]:
    mesh = solver.family.answers.mesh
    places = {own: mesh.pieces_at(own.place) for own in solver.problem.equations if own.kind == "boundary"}
    return {
        piece: tuple(equation for equation, pieces in places.items() if piece in pieces)
        for piece in np.unique(mesh.pieces).tolist()
    }


def listed(solver: Solver | None) -> list[tuple[str, str]]:
    if not isinstance(solver, Elements):
        return []
    describe = solver.family.answers.mesh.describe
    rows = [
        (describe(piece).removeprefix("the boundary ").removeprefix("with "), ", ".join(e.name for e in own))
        for piece, own in _conditions(solver).items()
    ]
    rows.sort(key=lambda row: row[1])
    return (
        rows
        if len(rows) <= MOST_LISTED
        else [*rows[:MOST_LISTED], (f"and {len(rows) - MOST_LISTED} more", "")]
    )


def picture(solver: Solver | None) -> bytes:
    """A shape that varies is shown at the middle of its ranges."""
    from opnet.report.figures import outlines, portraits, sheet

    if not isinstance(solver, Elements):
        raise UserError("--picture shows a mesh, and this run has none. Add solver=elements.")
    answers, conditions = solver.family.answers, _conditions(solver)
    kinds = list(dict.fromkeys(conditions.values()))
    labels = [shorten(";  ".join(own.text for own in kind), LONGEST_LABEL) for kind in kinds]
    groups = np.array([kinds.index(conditions[piece]) for piece in answers.mesh.pieces.tolist()])
    names, positions = [name for name in solver.problem.domain if name != "t"], answers.positions([None])[0]
    boundary = outlines.boundary(answers.simplices, positions)
    with sheet.style():
        if len(names) == 3:
            values = groups[:, None].repeat(boundary.points.shape[1], axis=1)
            return portraits.conditions_on_solid(outlines.surfaces(boundary, values), labels, names)
        edges = answers.simplices.elements.numpy()[:, list(combinations(range(3), 2))].reshape(-1, 2)
        return portraits.conditions_in_plane(positions.numpy()[edges], boundary.points, groups, labels, names)
