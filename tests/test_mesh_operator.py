"""Operators on finite elements, against conduction through a pipe's wall, where T = q r ln(1 / |x|)."""

import subprocess
import sys
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from serving_runs import cli, train

import opnet
from opnet.config import problem_file
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.numerics.curved import fields_of
from opnet.numerics.simplices import ElementValues, Simplices, lattice
from opnet.planning.supply import Supply
from opnet.planning.testing import VALIDATION_CASES
from opnet.problem.answers import Answers
from opnet.problem.problem import read_problem
from opnet.problem.reductions import measure
from opnet.report.figures import outlines, shaped
from opnet.runs import start
from opnet.runs.refusals import Outside

PIPE = """
domain: {x: [-1, 1], y: [-1, 1]}
inputs:
  r: {range: [0.4, 0.5]}
parts: {bore: "disk(0, 0, r)", pipe: "disk(0, 0, 1)"}
shape: pipe - bore
outputs: [T]
equations:
  - T_xx + T_yy = 0
  - {eq: T_n = 3, boundary: bore}
  - {eq: T = 0, boundary: rest}
quantities:
  loss: {integral: -T_n, boundary: pipe}
  area: {integral: 1}
  average: {mean: T}
  hottest: {max: T}
  probe: T(0, 0.7)
"""
ELBOW = """
domain: {x: [0, 2], y: [0, 2]}
shape: domain - rectangle(1, 1, 2, 2)
parts: {foot: "rectangle(1, 0, 2, 1)"}
outputs: [u, q]
equations:
  - u_xx + u_yy = -1
  - q = -2 * u_x
  - {eq: u = 0, boundary: rest}
quantities:
  steepest: {max: u_x**2 + u_y**2}
  flux: {max: q}
  least: {min: q}
  outflow: {integral: -u_n, boundary: rest}
  left: {integral: "u_x(0, y)"}
  bottom: {integral: "u_y(x, 0)"}
  middle: {mean: x, region: foot}
"""
LAYERS = """
domain: {x: [0, 4], y: [0, 1]}
inputs: {a: {range: [1, 9]}, b: {range: [1, 9]}, c: {range: [1, 9]}, hot: {range: [1, 2]}}
parts: {first: "rectangle(0, 0, 1, 1)", second: "rectangle(1, 0, 2, 1)", third: "rectangle(2, 0, 4, 1)"}
outputs: [T]
define: {k: a * inside(first) + b * inside(second) + c * inside(third)}
equations:
  - diff(k * T_x, x) + diff(k * T_y, y) = 0
  - T(0, y) = hot
  - T(4, y) = 0
  - {eq: T_n = 0, boundary: rest}
"""
KIRCHHOFF = """
domain: {x: [0, 1], y: [0, 1]}
inputs: {b: {range: [0.2, 2]}}
shape: domain - rectangle(0, 0.5, 1, 0.7)
outputs: [T]
equations:
  - diff((1 + b * T) * T_x, x) + diff((1 + b * T) * T_y, y) = 0
  - T(0, y) = 0
  - T(1, y) = 1
  - {eq: T_n = 0, boundary: rest}
"""
WARMING = """
domain: {x: [0, 1], y: [0, 1], t: [0, 1]}
shape: polygon(0, 0, 1, 0, 0, 1)
outputs: [T]
equations: ["T_t = T_xx + T_yy", "T(x, y, 0) = x**2", {eq: T_n = 2 * x * nx, boundary: rest}]
"""
TRIANGLE = """$MeshFormat\n2.2 0 8\n$EndMeshFormat
$Nodes\n4\n1 0 0 0\n2 1 0 0\n3 0 1 0\n4 0.3 0.3 0\n$EndNodes
$Elements\n3\n1 2 2 1 1 1 2 4\n2 2 2 1 1 2 3 4\n3 2 2 1 1 3 1 4\n$EndElements
"""
FROM_A_FILE = """
shape: {file: triangle.msh}
outputs: [u]
equations: ["u_xx + u_yy = -2 * (x + y)", {eq: u = 0, boundary: rest}]
quantities: {total: {integral: u}, middle: "u(1/3, 1/3)"}
"""
RADII = np.array([0.41, 0.487])


def pipe_quantities(r):
    area = torch.pi * (1 - r**2)
    return {
        "loss": 6 * torch.pi * r,
        "area": area,
        "average": 3 * torch.pi * r * ((1 - r**2) / 2 + r**2 * r.log()) / area,
        "hottest": -3 * r * r.log(),
        "probe": -3 * r * np.log(0.7),
    }


def trained(folder, text):
    (folder / "problem.yaml").write_text(text)
    return train(folder / "run", f"problem={folder / 'problem.yaml'}", "data.test_cases=4", "tolerance=1e-4")


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    pytest.importorskip("ngsolve")
    return trained(tmp_path_factory.mktemp("pipe"), PIPE)


@pytest.fixture(scope="module")
def elbow(tmp_path_factory):
    pytest.importorskip("ngsolve")
    return trained(tmp_path_factory.mktemp("elbow"), ELBOW)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_curved_element_gives_a_field_and_its_derivatives(dimensions):
    """With quadratic positions, a quadratic field is of degree 4 in the element."""
    straight = lattice(dimensions, 4).double()[:, 1:] / 4
    nodes = straight + 0.2 * straight.roll(1, 1) * straight
    mesh = Simplices(4, torch.arange(len(nodes))[None], torch.zeros(0, 2), {}, {})
    fields = fields_of(
        ElementValues(mesh, nodes[None], {"u": (nodes[:, 0] * (nodes[:, 0] + 3 * nodes[:, 1]))[None]})
    )
    x, y, *rest = places = torch.tensor([[0.1, 0.52], [0.3, 0.5], [0.2, 0.01]]).double()[:dimensions]
    expected = {(0, 0): x * (x + 3 * y), (1, 0): 2 * x + 3 * y, (1, 1): 3, (2, 0): 2, (0, 2): 0}
    for orders, value in expected.items():
        field = Field("u", orders + (0,) * len(rest))
        found = fields(Points(tuple(places[:, None]), grid=False), [field])[field]
        assert (found - value).abs().max() < 1e-9


def test_each_case_is_answered_up_to_its_own_boundary(pipe):
    angles = np.linspace(0, 6, 40)
    radii = RADII[:, None] + (1 - RADII[:, None]) * np.linspace(0, 1, 40)
    x, y, strength = radii * np.cos(angles), radii * np.sin(angles), 3 * RADII[:, None]
    found = opnet.load(pipe.path).predict({"r": RADII}, points={"x": x, "y": y}, fields=["T", "T_x", "T_xy"])
    assert found["T"] == pytest.approx(-strength * np.log(radii), abs=1e-4)
    assert found["T_x"] == pytest.approx(-strength * x / radii**2, abs=3e-3)
    assert found["T_xy"] == pytest.approx(2 * strength * x * y / radii**4, abs=0.2)
    assert pipe.metrics["route"].startswith("mesh/") and pipe.metrics["interpolation"] < 1e-4


def test_a_point_outside_a_cases_shape_is_refused_and_nan_on_a_grid(pipe):
    op, where = opnet.load(pipe.path), {"x": [0.45, 0.9], "y": [0.0]}
    with pytest.raises(Outside, match=r"x = 0.45, y = 0 is outside the shape of case 1") as refusal:
        op.predict({"r": RADII}, points=where)
    assert refusal.value.cases == (1,)
    assert np.isnan(op.predict({"r": RADII}, grid=where)["T"][..., 0]).tolist() == [
        [False, False],
        [True, False],
    ]


def test_quantities_and_their_gradients_follow_the_shape(pipe):
    r = torch.tensor(RADII, requires_grad=True)
    found = opnet.load(pipe.path).quantities({"r": r})
    for name, value in pipe_quantities(r).items():
        assert found[name].tolist() == pytest.approx(value.tolist(), rel=2e-4), name
        slope, true = (
            torch.autograd.grad(own.sum(), r, retain_graph=True)[0] for own in (found[name], value)
        )
        assert slope.tolist() == pytest.approx(true.tolist(), rel=2e-3, abs=5e-3), name
        assert pipe.metrics["quantities"][name] < 1e-4


def test_without_a_mesh_quantities_come_from_points_in_each_shape():
    problem, r = read_problem(yaml.safe_load(PIPE)), torch.tensor(RADII)

    def exact(points, wanted):
        x, y = points.along(0), points.along(1)
        strength, squares = -3 * r.view(-1, *[1] * len(points.shape)), x**2 + y**2
        shapes = {(0, 0): squares.log() / 2, (1, 0): x / squares, (0, 1): y / squares}
        return {field: strength * shapes[field.orders] for field in wanted}

    found = measure(Answers(problem, problem.through({"r": r}), exact, r))
    for name, value in pipe_quantities(r).items():
        assert found[name].tolist() == pytest.approx(value.tolist(), rel=2e-3), name


def test_a_slope_at_a_sharp_corner_is_unbounded_while_its_integral_is_not(elbow):
    found = opnet.load(elbow.path).quantities({})
    assert found["steepest"] == np.inf and elbow.metrics["quantities"]["steepest"] is None
    assert any("steepest is unbounded" in note for note in elbow.metrics["notes"])
    assert found["flux"] == np.inf and found["least"] == pytest.approx(-1.0237, rel=1e-2)
    assert found["outflow"] == pytest.approx(3, rel=3e-3)
    assert found["left"] == pytest.approx(found["bottom"], rel=1e-3)
    assert found["middle"] == pytest.approx(1.5)


def test_a_run_answers_and_exports_without_ngsolve(pipe, tmp_path):
    script = f"""
import sys
sys.modules["ngsolve"] = sys.modules["netgen"] = None
import torch, opnet
from pathlib import Path
from opnet.runs.export import export
export(Path({str(pipe.path)!r}), Path("pipe.pt2"))
r, points = torch.tensor([0.41, 0.487]).double(), torch.tensor([[0.45, 0], [0.6, 0.8], [-0.3, 0.4]]).double()
found = torch.export.load("pipe.pt2").module()(r=r, points=points)["T"]
true = -3 * r[:, None] * points.norm(dim=1).log()
true[1, 0] = torch.nan
assert torch.allclose(found, true, atol=1e-4, equal_nan=True), found
assert opnet.load({str(pipe.path)!r}).quantities(dict(r=0.45))["area"] > 0
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_predict_writes_the_quantities(elbow, tmp_path):
    assert cli("predict", elbow.path, "-o", tmp_path / "u.npz").exit_code == 0
    written = np.load(tmp_path / "u.npz")
    assert written["middle"] == pytest.approx(1.5) and np.isnan(written["u"][0, -1, -1])


def test_a_vtu_file_tiles_the_shape_of_its_case(pipe, tmp_path):
    np.savez(tmp_path / "r.npz", r=[0.45])
    assert cli("predict", pipe.path, tmp_path / "r.npz", "-o", tmp_path / "T.vtu").exit_code == 0
    mesh = meshio.read(tmp_path / "T.vtu")
    corners = mesh.points[mesh.cells_dict["triangle"], :2]
    area = np.abs(np.linalg.det(corners[:, 1:] - corners[:, :1])).sum() / 2
    assert area == pytest.approx(np.pi * (1 - 0.45**2), rel=2e-3)
    assert mesh.point_data["T"] == pytest.approx(
        -1.35 * np.log(np.linalg.norm(mesh.points, axis=1)), abs=1e-4
    )


def test_many_materials_are_solved_for_in_a_reduced_basis(tmp_path):
    pytest.importorskip("ngsolve")
    run, inputs = trained(tmp_path, LAYERS), {"a": 1.5, "b": 8.0, "c": 3.0, "hot": 1.2}
    found = opnet.load(run.path).predict(
        inputs, points={"x": [0, 0.5, 1.5, 3], "y": 0.3}, fields=["T", "k * T_x"]
    )
    flux = 1.2 / (1 / 1.5 + 1 / 8 + 2 / 3)
    assert run.metrics["route"] == "mesh/galerkin"
    assert found["k * T_x"] == pytest.approx(-flux) and found["T"][0, [0, 3]] == pytest.approx(
        [1.2, flux / 3]
    )


def test_a_shape_from_a_file_is_answered_without_that_file(tmp_path):
    pytest.importorskip("ngsolve")
    (tmp_path / "triangle.msh").write_text(TRIANGLE)
    run = trained(tmp_path, FROM_A_FILE)
    (tmp_path / "triangle.msh").unlink()
    op = opnet.load(run.path)
    found = op.predict({}, grid={"x": [0.2, 0.5, 0.51], "y": [0.5]})["u"]
    assert found.ravel() == pytest.approx([0.03, 0, np.nan], abs=1e-9, nan_ok=True)
    assert np.concatenate(list(op.quantities({}).values())) == pytest.approx([1 / 120, 1 / 27])


def test_a_model_for_boxes_is_refused_on_a_shape(elbow):
    with pytest.raises(UserError, match="model=pod takes only boxes"):
        train(elbow.path.parent / "other", f"problem={elbow.path.parent / 'problem.yaml'}", "model=pod")


def solved_for_training(monkeypatch):
    """The sizes of the batches that are solved before a run's test cases are made."""
    sizes, solve, tests = [], Supply.solve, start.with_tests

    def counted(supply, sample):
        sizes.append(len(sample))
        return solve(supply, sample)

    def uncounted(*arguments):
        monkeypatch.setattr(Supply, "solve", solve)
        return tests(*arguments)

    monkeypatch.setattr(Supply, "solve", counted)
    monkeypatch.setattr(start, "with_tests", uncounted)
    return sizes


@pytest.mark.parametrize("loss", ["physics", "hybrid"])
def test_residuals_at_unsolved_inputs_train_an_operator_on_a_mesh(loss, tmp_path, monkeypatch):
    pytest.importorskip("ngsolve")
    solved = solved_for_training(monkeypatch)
    run = trained(tmp_path, KIRCHHOFF + f"loss: {loss}")
    settings, b, x = run.metrics["settings"], 1.3, np.array([0.2, 0.5, 0.9])
    found = opnet.load(run.path).predict({"b": b}, points={"x": x, "y": 0.05})["T"][0]
    assert found == pytest.approx((np.sqrt(1 + b * (2 + b) * x) - 1) / b, rel=2e-4)
    assert settings["model"] == "mesh" and settings["loss.cases"] > 0 and 0 < run.metrics["residual"] < 1e-4
    assert sum(solved) == (0 if loss == "physics" else VALIDATION_CASES + settings["data.cases"])


def test_a_figure_shows_a_case_within_its_own_outline(pipe):
    run = opnet.load(pipe.path).run
    inputs = {"r": torch.tensor([0.48], dtype=torch.float64)}
    with torch.no_grad():
        plane = shaped.Portrait(run.operator, read_problem(yaml.safe_load(PIPE)), inputs).plane(["T"])["T"]
    radii = np.hypot(*np.meshgrid(*plane.coords.values(), indexing="ij"))
    assert (np.isfinite(plane.values) == ((radii >= 0.48) & (radii <= 1))).all()
    # The shoelace formula gives the area only if each facet runs the right way, also round the hole.
    area = np.linalg.det(np.stack([plane.outline[:, :-1], plane.outline[:, 1:]], axis=2)).sum() / 2
    assert area == pytest.approx(np.pi * (1 - 0.48**2), rel=1e-3)


def test_a_solid_shows_the_sides_that_face_the_viewer():
    corners = torch.cat([torch.zeros(1, 3), torch.eye(3)]).double()
    sides = torch.tensor([[0, side] for side in range(4)])
    boundary = outlines.boundary(Simplices(1, torch.arange(4)[None], sides, {}, {}), corners)
    assert boundary.normals == pytest.approx(np.vstack([np.full(3, 3**-0.5), -np.eye(3)]))
    views = outlines.surfaces(boundary, np.arange(4)[:, None].repeat(boundary.points.shape[1], axis=1))
    assert [set(own.values) for own in views.values()] == [{0, 2}, {0, 1, 3}]


@pytest.mark.parametrize(("name", "flow"), [("cylinder", ["u", "v"]), ("plate", []), ("wave", [])])
def test_a_flow_is_known_by_its_continuity_equation(name, flow):
    file = problem_file.read_problem(Path(__file__).parents[1] / "conf" / "problem" / f"{name}.yaml")
    assert shaped.velocities(read_problem(file)) == flow


def test_check_lists_and_draws_the_conditions_on_each_piece_of_boundary(tmp_path):
    pytest.importorskip("ngsolve")
    (tmp_path / "bar.yaml").write_text(LAYERS)
    done = cli("check", f"problem={tmp_path / 'bar.yaml'}", "--picture", tmp_path / "bar.png")
    rows = done.output.partition("Boundary\n")[2].partition("\n\n")[0].splitlines()
    assert len(rows) == 8 and sum("on 'third' with x = 4 and y from 0 to 1" in row for row in rows) == 1
    assert Image.open(tmp_path / "bar.png").width > 500


def test_a_vtu_file_holds_the_times_that_are_asked_for(tmp_path):
    pytest.importorskip("ngsolve")
    run = trained(tmp_path, WARMING)
    assert cli("predict", run.path, "--grid", "t=0.25,1", "-o", tmp_path / "T.vtu").exit_code == 0
    mesh = meshio.read(tmp_path / "T.vtu")
    assert mesh.point_data["T_t=0.25"] == pytest.approx(mesh.points[:, 0] ** 2 + 0.5, abs=1e-3)
    assert cli("predict", run.path, "--grid", "t=2", "-o", tmp_path / "late.vtu").exit_code == 2
