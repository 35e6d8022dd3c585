"""Shapes from Gmsh and STEP files, solved by finite elements."""

from itertools import permutations, product

import numpy as np
import pytest
import torch

from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.problem.problem import read_problem
from opnet.problem.source import Source
from opnet.solvers.elements.solver import Elements

occ = pytest.importorskip("netgen.occ")
from opnet.solvers.elements.files import whole_domain  # noqa: E402

#: Two layers in series, of conductivity 1 and 3, between temperatures 0 and 4.
LAYERS = {
    "outputs": ["T"],
    "define": {"k": "1 + 2 * inside(steel)"},
    "equations": {
        "cold": "T(1, y) = 0",
        "hot": {"eq": "T = 4", "boundary": "hot end"},
        "sides": {"eq": "T_n = 0", "boundary": "rest"},
        "heat": "diff(k * T_x, x) + diff(k * T_y, y) = 0",
    },
}
SOLID = {"cold": "T(1, y, z) = 0", "heat": "diff(k * T_x, x) + diff(k * T_y, y) + diff(k * T_z, z) = 0"}


def gmsh_text(dimensions):
    """Two unit cubes from x = 1 to 3, cut into simplices, in version 2 of the format."""
    corners = list(product([1, 2, 3], *[[0, 1]] * (dimensions - 1)))
    kinds, elements = {1: 1, 2: 2, 3: 4}, []
    for start, order in product([1, 2], permutations(np.eye(dimensions, dtype=int))):
        path = np.cumsum([[start] + [0] * (dimensions - 1), *order], axis=0)
        nodes = [1 + corners.index(tuple(corner)) for corner in path]
        elements.append([kinds[dimensions], 2, start, start, *nodes])
        if len(hot := [node for node in nodes if corners[node - 1][0] == 3]) == dimensions:
            elements.append([kinds[dimensions - 1], 2, 1, 1, *hot])
    sections = {
        "PhysicalNames": [[dimensions - 1, 1, '"hot end"'], [dimensions, 2, '"steel"']],
        "Nodes": [[number, *[*corner, 0][:3]] for number, corner in enumerate(corners, 1)],
        "Elements": [[number, *element] for number, element in enumerate(elements, 1)],
    }
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat"]
    for name, rows in sections.items():
        lines += [f"${name}", str(len(rows)), *(" ".join(map(str, row)) for row in rows), f"$End{name}"]
    return "\n".join(lines) + "\n"


def write_step(path):
    first, second = (occ.Box((x, 0, 0), (x + 1, 1, 1)) for x in (1, 2))
    second.solids.name, second.faces.Max(occ.X).name = "steel", "hot end"
    occ.Glue([first, second]).WriteStep(str(path))


def solved(path, **equations):
    domain = whole_domain(path, {})
    equations = LAYERS["equations"] | (SOLID if len(domain) == 3 else {}) | equations
    problem = read_problem(LAYERS | {"domain": domain, "shape": {"file": str(path)}, "equations": equations})
    return problem, Elements(Source(problem, {}), 0, 1e-7).solve(problem.draw(1, torch.Generator())).mesh


@pytest.mark.parametrize(("name", "dimensions"), [("a.msh", 2), ("a.msh", 3), ("a.step", 3)])
def test_a_files_groups_are_its_boundaries_and_materials(tmp_path, name, dimensions):
    path = tmp_path / name
    write_step(path) if name == "a.step" else path.write_text(gmsh_text(dimensions))
    problem, mesh = solved(path)
    assert list(problem.domain.values()) == [[1, 3], *[[0, 1]] * (dimensions - 1)]
    x = mesh.positions[..., 0]
    torch.testing.assert_close(mesh.values["T"], torch.minimum(3 * (x - 1), x + 1))


@pytest.mark.parametrize("names", ["x, y, t", "t, x, y"])
def test_a_mesh_takes_a_problem_in_time(tmp_path, names):
    (path := tmp_path / "a.msh").write_text(gmsh_text(2))
    ends = {"x": [1, 3], "y": [0, 1], "t": [0, 1]}
    equations = [
        "T_t = T_xx + T_yy",
        f"T({names.replace('t', '0')}) = (x - 1)**2",
        f"T({names.replace('x', '1')}) = 2 * t",
        {"eq": "T_n = 4", "boundary": "hot end"},
        {"eq": "T_n = 0", "boundary": "rest"},
    ]
    domain = {name: ends[name] for name in names.split(", ")}
    file = {"domain": domain, "shape": {"file": str(path)}, "outputs": ["T"], "equations": equations}
    problem, T = read_problem(file), Field("T", (0, 0, 0))
    solution = Elements(Source(problem, {}), 0, 1e-7).solve(problem.draw(1, torch.Generator()))
    point = [torch.tensor([{"x": 2.5, "y": 0.3, "t": 0.7}[name]], dtype=torch.float64) for name in domain]
    assert float(solution.fields(Points(tuple(point), grid=True), [T])[T]) == pytest.approx(1.5**2 + 1.4)


def test_a_mesh_is_refined_until_it_resolves_the_solution(tmp_path):
    (path := tmp_path / "a.msh").write_text(gmsh_text(2))
    mesh = solved(
        path, heat="T_xx + T_yy = -100 * sin(10 * (x - 1))", hot={"eq": "T = sin(20)", "boundary": "hot end"}
    )[1]
    assert (mesh.values["T"] - torch.sin(10 * (mesh.positions[..., 0] - 1))).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("name", "text", "equations", "message"),
    [
        ("a.msh", gmsh_text(2)[:150], {}, "is damaged"),
        ("a.msh", gmsh_text(2).replace("\n1 1 0 0\n", "\n1 2 0 0\n"), {}, "elements are flat"),
        ("a.msh", gmsh_text(2).replace("\n3 2 0 0\n", "\n3 0.5 0.7 0\n"), {}, "elements overlap"),
        ("a.step", "ISO-10303-21;", {}, "is not a STEP file"),
        ("a.msh", gmsh_text(2).replace("steel", "steal"), {}, "no group 'steel'. Did you mean 'steal'"),
        (
            "a.msh",
            gmsh_text(2),
            {"heat": {"eq": "T_xx + T_yy = 0", "region": "hot end"}},
            "nothing is inside",
        ),
        ("a.msh", gmsh_text(2), {"cold": {"eq": "T(1, y) = 0", "where": {"y": [0, 0.3]}}}, "Name a group"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, equations, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        solved(tmp_path / name, **equations)
