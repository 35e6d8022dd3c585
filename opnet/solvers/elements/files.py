"""A shape from the user's file: a solid in STEP (ISO 10303-21), or a Gmsh mesh."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from netgen import meshing, occ

from opnet.errors import UserError, suggest
from opnet.geometry.domain import REST
from opnet.geometry.solids import Primitive, Solid
from opnet.problem.expression import leaves, part_of
from opnet.problem.problem import Problem
from opnet.solvers.elements import gmsh
from opnet.solvers.elements.mesh import Mesh
from opnet.solvers.elements.solids import Geometry

MOST_BYTES = 20_000_000
#: Open CASCADE's box is too large by its tolerance, so an end this near to a vertex, for its size, is that.
SLACK = 1e-5


class StepGeometry(Geometry):
    """Solids, faces and edges that have one name make up a part."""

    def __init__(self, problem: Problem, solid: Any) -> None:
        self.solid = solid
        super().__init__(problem, {})

    def _built(self, solid: Solid) -> Any:
        if not isinstance(solid, Primitive) or solid.kind != "file":
            return super()._built(solid)
        found = occ.Compound(_named(self.solid)[solid.arguments[0]]) if solid.arguments else self.solid
        moved = found.Move(occ.Vec(*[*-self.origin, 0.0][:3]))
        return moved.Scale(occ.Pnt(0, 0, 0), 1 / self.length)


def _named(solid: Any) -> dict[str, list[Any]]:
    groups: dict[str, list[Any]] = {}
    for item in (*solid.solids, *solid.faces, *solid.edges):
        if item.name:
            groups.setdefault(item.name, []).append(item)
    return groups


def _read(path: Path) -> tuple[Any, np.ndarray, Collection[str]]:
    """The file's content, its low and high end along each axis, and the names of its groups."""
    if not path.is_file():
        raise UserError(f"The shape's file {path} does not exist. It is looked for beside the problem file.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise UserError(f"{path} has {size:,} bytes; the limit is {MOST_BYTES:,}.")
    if path.suffix.lower() == ".msh":
        mesh = gmsh.read_gmsh(path)
        return mesh, np.stack([mesh.points.min(0), mesh.points.max(0)], 1), mesh.groups
    try:
        solid = occ.OCCGeometry(str(path)).shape
        cells = list(solid.solids) or list(solid.faces)
    except (meshing.NgException, RuntimeError):
        cells = []
    if not cells:
        raise UserError(f"{path} is not a STEP file, is damaged, or holds no solid.")
    ends = np.array([list(corner) for corner in solid.bounding_box]).T
    vertices, slack = (
        np.array([list(vertex.p) for vertex in solid.vertices]),
        SLACK * np.ptp(ends, axis=1).max(),
    )
    outermost = np.stack([vertices.min(0), vertices.max(0)], 1)
    ends = np.where(np.abs(ends - outermost) < slack, outermost, ends)
    if not solid.solids and np.abs(ends[2]).max() > slack:
        raise UserError(f"{path} has only a surface. Make it a solid, or lay it in the x-y plane.")
    return occ.Glue(cells), ends if solid.solids else ends[:2], _named(solid)


def whole_domain(path: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The `domain` of a problem file, with the axes that it leaves to the shape's file."""
    ends = _read(path)[1].tolist()
    if len(set(given) - {"t"}) >= len(ends):
        return dict(given)
    return dict(zip("xyz", ends, strict=False)) | dict(given)


def _filled(problem: Problem) -> set[str]:
    """The parts that are used as regions or materials."""
    entries = [(e.residual, [e.place]) for e in problem.equations]
    entries += [(quantity.expression, quantity.places) for quantity in problem.quantities.values()]
    names = [
        name for node, places in entries for name in (*map(part_of, leaves(node)), *(p.part for p in places))
    ]
    return {name for name in names if name}


def first_mesh(problem: Problem) -> Mesh:
    assert problem.shape and problem.shape.file
    path, bounds = problem.shape.file, list(problem.domain.values())
    box = np.array([bounds[axis] for axis in problem.shape.axes])
    content, ends, groups = _read(path)
    if len(ends) != len(box):
        raise UserError(f"{path} has {len(ends)} dimensions, and the domain has {len(box)}.")
    if (np.abs(ends - ends.clip(box[:, :1], box[:, 1:])) > SLACK * np.ptp(box, axis=1).max()).any():
        raise UserError(f"{path} spans {ends.tolist()}, which is outside the domain. Check its units.")
    for name, part in problem.shape.parts.items():
        if part == Primitive("file", (name,)) and name not in groups:
            raise UserError(f"{path} has no group '{name}'. {suggest(name, groups)}")
    if isinstance(content, gmsh.GmshMesh):
        for equation in problem.equations:
            if any(list(span) != bounds[axis] for axis, span in equation.spans.items()):
                raise UserError(
                    f"Equation '{equation.name}' has a 'where', which may cut elements. Name a group."
                )
        mesh = gmsh.first_mesh(problem, content)
    else:
        mesh = Mesh.of(StepGeometry(problem, content))
    places = {f"equation '{e.name}'": [e.place] for e in problem.equations}
    places |= {f"quantity '{name}'": quantity.places for name, quantity in problem.quantities.items()}
    for entry, place in ((entry, place) for entry, own in places.items() for place in own):
        for name in place.boundary:
            if not mesh.pieces_at(place._replace(boundary=(name,))):
                cause = "'rest' is empty" if name == REST else f"'{name}' touches no boundary of the shape"
                raise UserError(f"In {entry}: {cause}.")
    for name in _filled(problem):
        if not mesh.inner[name]:
            raise UserError(f"The group '{name}' of {path} is a boundary, so nothing is inside it.")
    return mesh
