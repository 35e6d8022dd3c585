"""VTK and Gmsh files: x, y, z and the fields at the nodes, and under `cells` those at the cells' centres."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opnet.data.arrays import Stored, library
from opnet.data.file_cases import FileCases
from opnet.data.names import last_part
from opnet.data.naming import Naming
from opnet.memory import require_memory
from opnet.model.cells import PATCH, patches_of

VTK_READERS = {
    ".vtu": "vtkXMLUnstructuredGridReader",
    ".vtp": "vtkXMLPolyDataReader",
    ".vts": "vtkXMLStructuredGridReader",
    ".vtr": "vtkXMLRectilinearGridReader",
    ".vti": "vtkXMLImageDataReader",
}
#: Each kind of element as triangles or tetrahedra, by meshio's numbers of its nodes.
SIMPLICES = {
    "triangle": [(0, 1, 2)],
    "triangle6": [(0, 3, 5), (3, 1, 4), (5, 4, 2), (3, 4, 5)],
    "quad": [(0, 1, 2), (0, 2, 3)],
    "quad8": [(0, 4, 7), (4, 1, 5), (5, 2, 6), (6, 3, 7), (4, 5, 7), (5, 6, 7)],
    "quad9": [(0, 4, 7), (4, 1, 5), (5, 2, 6), (6, 3, 7), (4, 5, 8), (5, 6, 8), (6, 7, 8), (7, 4, 8)],
    "tetra": [(0, 1, 2, 3)],
    "tetra10": [
        *[(0, 4, 6, 7), (4, 1, 5, 8), (6, 5, 2, 9), (7, 8, 9, 3)],
        *[(6, 8, 4, 5), (6, 8, 5, 9), (6, 8, 9, 7), (6, 8, 7, 4)],
    ],
    "pyramid": [(0, 1, 2, 4), (0, 2, 3, 4)],
    "wedge": [(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5)],
    "hexahedron": [(0, 1, 2, 6), (0, 2, 3, 6), (0, 3, 7, 6), (0, 7, 4, 6), (0, 4, 5, 6), (0, 5, 1, 6)],
}
#: A mesh is flat along an axis where it is thinner than this share of its size.
FLAT = 1e-10
MEMORY_PER_BYTE = 4


def read_vtk(file: Path) -> Iterator[Stored]:
    grid = _vtk_grid(file)
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkCommonDataModel import vtkCellTypeUtilities
    from vtkmodules.vtkFiltersCore import vtkCellCenters

    def fields(data: Any) -> dict[str, np.ndarray]:
        arrays = filter(None, map(data.GetArray, range(data.GetNumberOfArrays())))
        return {array.GetName(): vtk_to_numpy(array).copy() for array in arrays}

    points = vtk_to_numpy(grid.GetPoints().GetData())
    used, at_cells = np.arange(len(points)), {}
    if grid.GetNumberOfCells():
        kinds, kind_of = np.unique(vtk_to_numpy(grid.GetCellTypes()), return_inverse=True)
        dimensions = np.array([vtkCellTypeUtilities.GetDimension(kind) for kind in kinds.tolist()])[kind_of]
        inner, cells = dimensions == dimensions.max(), grid.GetCells()
        sizes = np.diff(vtk_to_numpy(cells.GetOffsetsArray()))
        used = np.unique(vtk_to_numpy(cells.GetConnectivityArray())[inner.repeat(sizes)])
        if used[0] < 0 or used[-1] >= len(points):
            raise ValueError("its cells have nodes that it lacks")
        at_cells = {name: values[inner] for name, values in fields(grid.GetCellData()).items()}
    if at_cells:
        centres = _filtered(vtkCellCenters(), grid).GetPoints().GetData()
        at_cells |= _coordinates(vtk_to_numpy(centres)[inner])
    at_nodes = fields(grid.GetPointData()) | _coordinates(points)
    yield from _arrays(file, at_nodes, used, at_cells, partial(_vtk_simplices, file))
    yield from (Stored.of(name, file, values) for name, values in fields(grid.GetFieldData()).items())


def _vtk_grid(file: Path) -> Any:
    core = library("vtkmodules.vtkCommonCore", "vtk", file)
    from vtkmodules import vtkIOLegacy, vtkIOXML
    from vtkmodules.vtkFiltersCore import vtkAppendFilter

    require_memory(MEMORY_PER_BYTE * file.stat().st_size, f"Reading {file}")
    if kind := VTK_READERS.get(file.suffix.lower()):
        reader = getattr(vtkIOXML, kind)()
    else:
        reader = vtkIOLegacy.vtkDataSetReader()
        for arrays in ("Scalars", "Vectors", "Tensors", "Normals", "Fields"):
            getattr(reader, f"ReadAll{arrays}On")()
    reader.SetFileName(str(file))
    # VTK reports a fault in its window, and goes on with what it has.
    faults, window = core.vtkStringOutputWindow(), core.vtkOutputWindow.GetInstance()
    core.vtkLogger.SetStderrVerbosity(core.vtkLogger.VERBOSITY_OFF)
    core.vtkOutputWindow.SetInstance(faults)
    try:
        reader.Update()
    finally:
        core.vtkOutputWindow.SetInstance(window)
    if faults.GetOutput() or not reader.GetOutput() or not reader.GetOutput().GetNumberOfPoints():
        lines = faults.GetOutput().splitlines()[1:2] or ["it has no points"]
        raise ValueError(re.sub(r"^vtk\w+ \(\w+\): ", "", lines[0]))
    found = reader.GetOutput()
    if found.IsA("vtkUnstructuredGrid"):
        return found
    grid = _filtered(vtkAppendFilter(), found)
    grid.SetFieldData(found.GetFieldData())
    return grid


def _filtered(algorithm: Any, grid: Any) -> Any:
    algorithm.SetInputData(grid)
    algorithm.Update()
    return algorithm.GetOutput()


def _vtk_simplices(file: Path) -> np.ndarray:
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkFiltersGeneral import vtkDataSetTriangleFilter

    cells = _filtered(vtkDataSetTriangleFilter(), _vtk_grid(file)).GetCells()
    if not cells or not cells.GetNumberOfCells():
        return np.zeros((0, 1), dtype=int)
    sizes = np.diff(vtk_to_numpy(cells.GetOffsetsArray()))
    nodes = vtk_to_numpy(cells.GetConnectivityArray())
    return nodes[(sizes == sizes.max()).repeat(sizes)].reshape(-1, sizes.max())


def read_gmsh(file: Path) -> Iterator[Stored]:
    mesh, inner = _gmsh_mesh(file)
    blocks = [mesh.cells[block].data for block in inner]
    used = np.unique(np.concatenate([own.ravel() for own in blocks] or [np.arange(len(mesh.points))]))
    at_cells = {
        name: np.concatenate([values[block] for block in inner])
        for name, values in mesh.cell_data.items()
        if not name.startswith("gmsh:")
    }
    if at_cells:
        at_cells |= _coordinates(np.concatenate([mesh.points[own].mean(1) for own in blocks]))
    at_nodes = {name: values for name, values in mesh.point_data.items() if not name.startswith("gmsh:")}
    return _arrays(file, at_nodes | _coordinates(mesh.points), used, at_cells, partial(_gmsh_simplices, file))


def _gmsh_mesh(file: Path) -> tuple[Any, list[int]]:
    """The mesh, and the numbers of its blocks of cells that are no part of its boundary."""
    import meshio

    require_memory(MEMORY_PER_BYTE * file.stat().st_size, f"Reading {file}")
    mesh = meshio.gmsh.read(file)
    dimensions = max((block.dim for block in mesh.cells), default=0)
    return mesh, [number for number, block in enumerate(mesh.cells) if block.dim == dimensions]


def _gmsh_simplices(file: Path) -> np.ndarray:
    mesh, inner = _gmsh_mesh(file)
    blocks = [mesh.cells[number] for number in inner]
    if not blocks or any(block.type not in SIMPLICES for block in blocks):
        return np.zeros((0, 1), dtype=int)
    return np.concatenate([own.data[:, SIMPLICES[own.type]].reshape(-1, own.dim + 1) for own in blocks])


def _coordinates(points: np.ndarray) -> dict[str, np.ndarray]:
    spans = np.ptp(points, axis=0)
    return {
        axis: column if span > FLAT * spans.max() else np.full_like(column, column[0])
        for axis, column, span in zip("xyz", points.T, spans, strict=False)
    }


def _arrays(
    file: Path,
    at_nodes: Mapping[str, np.ndarray],
    used: np.ndarray,
    at_cells: Mapping[str, np.ndarray],
    simplices: Callable[[], np.ndarray],
) -> Iterator[Stored]:
    """Nodes that no cell has, such as the centre of a hole's circle, are left out."""
    kept = {name: values[used] for name, values in at_nodes.items()}

    def cells() -> tuple[dict[str, np.ndarray], np.ndarray]:
        return {axis: kept[axis] for axis in "xyz" if axis in kept}, np.searchsorted(used, simplices())

    for name, values in (kept | {f"cells.{name}": values for name, values in at_cells.items()}).items():
        yield Stored.of(name, file, values, cells=cells)


def cells_of(reading: FileCases, naming: Naming) -> dict[str, Any] | None:
    """`Points.cells` for a mesh file, if all cases share its points and the cells fill their space."""
    arrays = {name: array for name, array in naming.coords.items() if array.cells and name in reading.coords}
    cells = next((array.cells for array in arrays.values()), None)
    if cells is None or reading.grid or len(reading.coords[min(arrays)]) > 1:
        return None
    nodes, simplices = cells()
    if len(arrays) not in PATCH or simplices.shape[1] != len(arrays) + 1:
        reading.notes.append("The file's cells are of no use here, so its nodes give the interpolation.")
        return None
    positions = np.stack([nodes[last_part(array.name)] for array in arrays.values()], axis=1).astype(float)
    edges = positions[simplices[:, 1:]] - positions[simplices[:, :1]]
    solid = np.abs(np.linalg.det(edges)) > 1e-12 * np.linalg.norm(edges, axis=2).prod(1)
    kept = torch.from_numpy(simplices[solid])
    reading.notes.append(
        f"The mesh's cells, as {len(kept):,} simplices, give the interpolation and the holes."
    )
    return {
        "axes": [list(reading.coords).index(name) for name in arrays],
        "positions": torch.from_numpy(positions),
        "simplices": kept,
        "patches": patches_of(kept, len(positions), PATCH[len(arrays)]),
    }
