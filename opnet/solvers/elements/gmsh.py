"""The user's own mesh, from a Gmsh file (Geuzaine and Remacle, 2009). Its physical groups are its parts."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from netgen import meshing

from opnet.errors import UserError
from opnet.geometry.domain import WHOLE
from opnet.problem.problem import Problem
from opnet.solvers.elements.mesh import Labels, Mesh, measures
from opnet.solvers.elements.solids import CLOSE, Geometry

#: Each kind of element that can be read, by its dimension.
SIMPLICES = ["vertex", "line", "triangle", "tetra"]
MOST_ELEMENTS = 100_000


class GmshMesh(NamedTuple):
    """`elements`, and each group's elements or facets, are rows of numbers of `points`."""

    points: np.ndarray
    elements: np.ndarray
    groups: dict[str, np.ndarray]


def read_gmsh(path: Path) -> GmshMesh:
    import meshio

    try:
        file = meshio.gmsh.read(path)
        tags = file.cell_data.get("gmsh:physical", [])
        groups = {}
        for name, (tag, dimension) in file.field_data.items():
            # Version 4 lists each group's elements, and version 2 repeats an element for each of its groups.
            chosen = file.cell_sets.get(name) or [own == tag for own in tags]
            blocks = zip(file.cells, chosen, strict=True)
            rows = [block.data[own] for block, own in blocks if block.type == SIMPLICES[dimension]]
            groups[name] = np.concatenate([np.zeros((0, dimension + 1), dtype=int), *rows])
    except Exception as error:  # meshio raises whatever a damaged file runs into
        raise UserError(
            f"{path} is damaged, or is not in Gmsh's format 2.2 or 4.1 (gmsh -format msh41)."
        ) from error
    if others := [block.type for block in file.cells if block.type not in SIMPLICES]:
        raise UserError(
            f"{path} has elements of the kind '{others[0]}'. Only straight triangles and tetrahedra are "
            "read: mesh it at first order, or give a STEP file for curved sides."
        )
    dimensions = max((SIMPLICES.index(block.type) for block in file.cells), default=0)
    if dimensions < 2:
        raise UserError(f"{path} has no triangles or tetrahedra. Put the shape itself in a physical group.")
    elements = np.unique(np.sort(file.cells_dict[SIMPLICES[dimensions]], axis=1), axis=0)
    if len(elements) > MOST_ELEMENTS:
        raise UserError(f"{path} has {len(elements):,} elements; the limit is {MOST_ELEMENTS:,}.")
    if elements.min() < 0 or elements.max() >= len(file.points) or not np.isfinite(file.points).all():
        raise UserError(f"{path} is damaged: some of its nodes are missing.")
    used, elements = np.unique(elements, return_inverse=True)
    points, elements = file.points[used], elements.reshape(-1, dimensions + 1)
    size = np.ptp(points, axis=0).max()
    if (np.ptp(points[:, dimensions:], axis=0) > CLOSE * size).any():
        raise UserError(f"{path} has only a surface. Mesh its volume, or lay it in the x-y plane.")
    if not (measures(points[elements]) > (CLOSE * size) ** dimensions).all():
        raise UserError(f"{path} is damaged: some of its elements are flat.")
    if len(np.unique(points, axis=0)) < len(points):
        raise UserError(f"{path} has two nodes in one place, so its pieces are not joined. Merge them.")
    if _tangled(points[:, :dimensions], elements):
        raise UserError(f"{path} is damaged: some of its elements overlap their neighbours.")
    numbers = np.full(len(file.points) + 1, -1)
    numbers[used] = np.arange(len(used))
    groups = {name: numbers[rows.clip(-1, len(file.points))] for name, rows in groups.items()}
    return GmshMesh(points[:, :dimensions], elements, groups)


def _tangled(points: np.ndarray, elements: np.ndarray) -> bool:
    """Whether two elements lie on the same side of a facet. Each has its vertices in rising order."""
    turns = np.linalg.det(points[elements[:, 1:]] - points[elements[:, :1]]) > 0
    corners = range(elements.shape[1])
    sides = np.vstack([np.column_stack([np.delete(elements, i, 1), (turns + i) % 2]) for i in corners])
    return len(np.unique(sides, axis=0)) < len(sides)


def _among(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of the simplices are among the others, in whatever order their vertices come."""
    known = set(map(frozenset, others.tolist()))
    return np.array([frozenset(row) in known for row in rows.tolist()])


def _classes(flags: list[np.ndarray]) -> np.ndarray:
    """A number from 1 for each thing, which it shares with those that have the same flags."""
    return 1 + np.unique(np.stack(flags, 1), axis=0, return_inverse=True)[1].ravel()


def first_mesh(problem: Problem, file: GmshMesh) -> Mesh:
    assert problem.shape
    geometry = Geometry(replace(problem, shape=None), {})
    points, elements, dimensions = geometry.unit(file.points), file.elements.copy(), geometry.dimensions
    # Netgen's triangles turn anticlockwise, and its tetrahedra the other way.
    turned = (np.linalg.det(points[elements[:, 1:]] - points[elements[:, :1]]) > 0) != (dimensions == 2)
    elements[turned, :2] = elements[turned, 1::-1]
    sides = [[1, 2], [2, 0], [0, 1]] if dimensions == 2 else [[1, 3, 2], [0, 2, 3], [0, 3, 1], [0, 1, 2]]
    facets = elements[:, sides].reshape(-1, dimensions)
    _, first, counts = np.unique(np.sort(facets, axis=1), axis=0, return_index=True, return_counts=True)
    if counts.max() > 2:
        raise UserError(f"{problem.shape.file} is damaged: some of its elements overlap.")
    facets, owners = facets[first[counts == 1]], first[counts == 1] // len(sides)

    groups = {name: file.groups[name] for name in problem.shape.parts if name != WHOLE}
    inner = {name: _among(elements, rows) for name, rows in groups.items()} | {WHOLE: elements[:, 0] >= 0}
    outer = {name: _among(facets, rows) | inner[name][owners] for name, rows in groups.items()}
    # A piece of the boundary lies wholly on or off each line or plane that may be named.
    planes = [(axis, end) for axis, ends in enumerate(geometry.bounds.values()) for end in ends]
    faces = len(planes)
    for equation in problem.equations:
        extent = geometry.in_space(equation.place)
        planes += [(axis, at) for axis, at in enumerate(extent) if not isinstance(at, tuple)]
    corners, reach = file.points[facets], CLOSE * geometry.length
    on_planes = [(np.abs(corners[..., axis] - at) < reach).all(1) for axis, at in planes]
    outer[WHOLE] = np.any(on_planes[:faces], axis=0)
    cells, pieces = _classes(list(inner.values())), _classes([*outer.values(), *on_planes])
    for point in geometry.points:
        if np.abs(points - point).max(1).min() > CLOSE:
            raise UserError(f"The point {geometry.physical(point).tolist()} is not a node of the mesh.")

    netgen = meshing.Mesh(dim=dimensions)
    netgen.AddPoints(np.ascontiguousarray(points))
    for dimension, rows, numbers in ((dimensions, elements, cells), (dimensions - 1, facets, pieces)):
        for number in range(1, numbers.max() + 1):
            index = netgen.AddRegion(f"{dimension} {number}", dim=dimension)
            netgen.AddElements(dim=dimension, index=index, data=rows[numbers == number].astype(np.int32))
    labels = Labels(
        {name: np.unique(cells[flags]).tolist() for name, flags in inner.items()},
        {name: np.unique(pieces[flags]).tolist() for name, flags in outer.items()},
    )
    return Mesh(geometry, netgen, labels)
