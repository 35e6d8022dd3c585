"""A mesh file's cells give the interpolation and the holes."""

import os

import meshio
import numpy as np
import pytest
import torch

import opnet
from opnet.data import files
from opnet.errors import UserError
from opnet.model.cells import PATCH, CellMesh, patches_of
from opnet.runs.refusals import Outside


def split_ring(rings=7, spokes=40, gap=0.02):
    """An annulus with a slot along the positive x axis that is far thinner than its cells."""
    r, angle = np.meshgrid(np.linspace(0.5, 1, rings), np.linspace(gap, 2 * np.pi - gap, spokes))
    number = np.arange(r.size).reshape(r.shape)
    quads = np.stack([number[:-1, :-1], number[:-1, 1:], number[1:, 1:], number[1:, :-1]], -1).reshape(-1, 4)
    return np.stack([r * np.cos(angle), r * np.sin(angle), 0 * r], -1).reshape(-1, 3), quads


def potential(a, x, y):
    return a * (np.arctan2(y, x) % (2 * np.pi))


NODES, QUADS = split_ring()


def write(path, a):
    nodes = np.vstack([np.zeros(3), NODES])  # A mesher keeps the centre of its circles.
    mesh = meshio.Mesh(nodes, [("quad", QUADS + 1)], {"u": potential(a, *nodes.T[:2])})
    mesh.write(path, *["gmsh22"] * (path.suffix == ".msh"))


@pytest.mark.parametrize("suffix", ["vtu", "vtk", "msh"])
def test_a_mesh_file_gives_its_nodes_fields_and_cells(tmp_path, suffix):
    write(path := tmp_path / f"f.{suffix}", 2)
    arrays = files.read(path)
    np.testing.assert_array_equal(arrays["u"], potential(2, arrays["x"], arrays["y"]))
    corners = NODES[arrays.find("u").cells()[1]]
    area = np.linalg.norm(np.cross(*(corners[:, 1:] - corners[:, :1]).swapaxes(0, 1)), axis=1).sum() / 2
    assert area == pytest.approx(0.75 * np.pi, rel=0.015)
    os.truncate(path, path.stat().st_size * 9 // 10)
    with pytest.raises(UserError, match="truncated"):
        files.read(path)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_quadratics_are_exact_in_stretched_cells(dimensions):
    from scipy.spatial import Delaunay

    random = np.random.default_rng(0)
    even = np.indices([7] * dimensions).reshape(dimensions, -1).T / 6
    even += random.uniform(-0.03, 0.03, even.shape)
    stretch = torch.tensor([1, 1e-3, 10][:dimensions], dtype=torch.float64)
    nodes, simplices = torch.tensor(even) * stretch, torch.tensor(Delaunay(even).simplices).long()
    patches = patches_of(simplices, len(nodes), PATCH[dimensions])
    mesh = CellMesh(list(range(dimensions)), nodes, simplices, patches, None)
    asked = torch.tensor(random.uniform(0.3, 0.7, (50, dimensions))) * stretch
    x, y = asked.T[:2]
    table = (nodes[:, 0] ** 2 + 1e3 * nodes[:, 0] * nodes[:, 1])[:, None]
    for orders, expected in {(0, 0): x**2 + 1e3 * x * y, (0, 1): 1e3 * x, (1, 1): 1e3 + 0 * x}.items():
        found = mesh.stencil(asked.T[:, None], (*orders, 0)[:dimensions]).of_rows(table)[:, 0]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


def test_the_two_sides_of_a_slot_stay_apart_and_the_slot_is_refused(tmp_path):
    for a in np.linspace(1, 2, 9):
        write(tmp_path / f"ring_a{a}.vtu", a)
    settings = ["problem=dataset", f"data.train={tmp_path}", "data.inputs=[a]", "data.outputs=[u]"]
    opnet.train([*settings, f"hydra.run.dir={tmp_path / 'run'}"])
    operator = opnet.load(tmp_path / "run")
    x, y = np.array([0.7, 0.7, 0.0, -0.71]), np.array([0.04, -0.04, 1.0, 0.13])
    found = operator.predict({"a": [1.4]}, points={"x": x, "y": y * 0.999})["u"][0]
    np.testing.assert_allclose(found, potential(1.4, x, y * 0.999), atol=2e-3)
    for x in (0.7, 0.0, 0.45):
        with pytest.raises(Outside, match="hole"):
            operator.predict({"a": [1.4]}, points={"x": [x], "y": [0.0]})
