"""The language of shapes: parts, boundaries, normals, definitions and quantities."""

import math

import numpy as np
import pytest
import torch
import yaml

import opnet
from opnet.errors import UserError
from opnet.fields import Points
from opnet.geometry.domain import Place
from opnet.geometry.resolution import Grid, Scatter, gauss_axes
from opnet.numerics.chebyshev import Partition
from opnet.problem.expression import Symbol, evaluate, leaves
from opnet.problem.problem import DOUBLE, read_problem
from opnet.problem.quadrature import Residual, scattered_rule

SQUARE, CUBE = {"x": [0, 2], "y": [0, 1]}, {"x": [0, 2], "y": [0, 1], "z": [0, 1]}
LAPLACE, COLD = "T_xx + T_yy = 0", {"eq": "T = 0", "boundary": "rest"}
HOLED = {"parts": {"hole": "disk(1, 0.5, 0.2)"}, "shape": "domain - hole"}
RADIUS = {"r": {"range": [0.1, 0.3]}}


def read(*equations, **file):
    return read_problem(
        {"domain": SQUARE, "outputs": ["T"], "equations": list(equations or [LAPLACE, COLD])} | file
    )


def axes(problem):
    return [Partition(ends, [8]) for ends in problem.domain.values()]


def nodes(equation, problem, count=4096, inputs=None):
    scatter = Scatter(axes(problem), (1, count), torch.Generator().manual_seed(0), DOUBLE)
    return equation.region.quadrature(scatter, inputs)


def holds(problem, *positions, part=None, inputs=None):
    points = Points(tuple(torch.tensor(positions, dtype=torch.float64).T[:, None]), grid=False)
    return problem.shape.contains(points, inputs, part).tolist()


def faces(problem):
    return sorted((e.place.extent for e in problem.equations if e.text == COLD["eq"]), key=str)


def test_on_a_box_the_new_words_become_plain_equations_on_faces():
    short = read(
        "diff(q, x) + T_yy = 0",
        "q(0, y) = 1",
        {"eq": "-T_n = T + x * ny", "boundary": "rest"},
        define={"q": "(1 + x) * T_x"},
    )
    long = read(
        "diff((1 + x) * T_x, x) + T_yy = 0",
        "T_x(0, y) = 1",
        "-T_x(2, y) = T(2, y)",
        "-(T_y(x, 0) * -1) = T(x, 0) + x * -1",
        "-T_y(x, 1) = T(x, 1) + x",
    )
    assert (short.shape, short.needs_mesh) == (None, None)
    assert [(e.residual, e.spans) for e in short.equations] == [(e.residual, e.spans) for e in long.equations]


def test_the_rest_leaves_out_what_is_named_and_no_more():
    assert faces(read(LAPLACE, "T(0, y) = T(2, y)", "T(0, 0) = 1", COLD)) == [((0, 2), 0), ((0, 2), 1)]
    partly = {"eq": "T_n(x, 1) = 1", "where": {"x": [0.5, 1]}}
    expected = [((0, 0.5), 1), ((0, 2), 0), ((1, 2), 1), (0, (0, 1)), (2, (0, 1))]
    assert faces(read(LAPLACE, partly, COLD)) == expected
    rod = read("T_t = T_xx", "T(x, 0) = 1", "T(0, t) = 1", COLD, domain={"x": [0, 2], "t": [0, 1]})
    assert faces(rod) == [(2, (0, 1))]


def test_a_definition_in_a_condition_is_read_on_its_face():
    short = read(LAPLACE, "k * T_x(2, y) = 1", COLD, define={"k": "1 + x"}).equations[1]
    assert (short.residual, short.spans) == (
        read(LAPLACE, "3 * T_x(2, y) = 1").equations[1].residual,
        {1: (0, 1)},
    )


def test_declared_names_come_before_normals():
    problem = read("T_xx + T_yy = nx + T_n + inside", COLD, constants={"nx": 1, "T_n": 2, "inside": 4})
    assert problem.equations[0].residual == read("T_xx + T_yy = 7", COLD).equations[0].residual


@pytest.mark.parametrize(
    ("equation", "file", "needs_mesh"),
    [
        (LAPLACE, HOLED, True),
        (LAPLACE, {"parts": HOLED["parts"], "quantities": {"core": {"mean": "T", "region": "hole"}}}, False),
        ("T_xx + T_yy = inside(hole)", {"parts": HOLED["parts"]}, True),
        ({"eq": LAPLACE, "region": "hole"}, {"parts": HOLED["parts"]}, True),
        ("diff((1 + step(x - 1)) * T_x, x) + T_yy = 0", {}, True),
        ("diff((1 + step(y - 0.5)) * T_x, x) + T_yy = 0", {}, False),
    ],
)
def test_a_problem_says_whether_it_needs_a_mesh(equation, file, needs_mesh):
    assert bool(read(equation, COLD, **file).needs_mesh) == needs_mesh


def test_a_shape_holds_its_boundary_but_not_a_face_that_was_cut_away():
    problem = read(
        parts={"air": "rectangle(1, 0.5, 2, 1)", "left": "rectangle(0, 0, 1, 1)"}, shape="domain - air"
    )
    assert holds(problem, (0, 0), (1, 0.5), (1, 1), (2, 0.5), (1.5, 0.2)) == [[True] * 5]
    assert holds(problem, (2, 1), (2, 0.7), (1.5, 1), (1.001, 0.501), (-0.001, 0.5)) == [[False] * 5]
    assert holds(problem, (0.5, 0.5), (1.5, 0.2), part="left") == [[True, False]]
    assert holds(problem, (1, 0.7), part="air") == [[False]]


@pytest.mark.parametrize(
    ("shape", "volume", "surface"),
    [
        ("domain - disk(1, 0.5, 0.2)", 2 - 0.04 * math.pi, 6 + 0.4 * math.pi),
        ("domain - rectangle(1, 0.5, 2, 1)", 1.5, 6),
        ("rectangle(0, 0, 1, 1) + rectangle(1, 0, 2, 0.5) + rectangle(0.5, 0, 1.5, 0.5)", 1.5, 6),
        ("domain & ellipse(0, 0, 2, 1)", math.pi / 2, 3 + 2.42211),
        ("polygon(0, 0, 0, 1, 1, 0.5, 2, 1, 2, 0)", 1.5, 4 + math.sqrt(5)),
        ("domain - ball(0, 0, 0, 0.8)", 2 - 0.512 * math.pi / 6, 10 - 0.16 * math.pi),
        ("cylinder(0.5, 0.3, 0.5, 1.3, 0.9, 0.5, 0.1)", 0.01 * math.pi, 0.22 * math.pi),
    ],
)
def test_points_and_normals_obey_the_divergence_theorem(shape, volume, surface):
    problem = read(shape=shape, domain=CUBE if "ball" in shape or "cylinder" in shape else SQUARE)
    inner, edge = (nodes(equation, problem) for equation in problem.equations)
    assert problem.shape.contains(inner.points).all() and problem.shape.contains(edge.points).all()
    from_centre = [x - own.mean() for x, own in zip(edge.points.coords, inner.points.coords, strict=True)]
    flux = sum(x * n for x, n in zip(from_centre, edge.normals, strict=True))
    assert float(flux.mean()) * surface == pytest.approx(len(problem.domain) * volume, rel=0.03)
    moment = (from_centre[0] ** 2 * edge.normals[0]).mean() * surface
    assert abs(moment) < 0.04 * volume


def test_each_condition_gets_its_own_piece_of_the_boundary():
    top = {"eq": "T = 2", "boundary": "domain", "where": {"y": [0.75, 1]}}
    problem = read(LAPLACE, "T(0, y) = 1", {"eq": "T_n = T", "boundary": "hole"}, top, COLD, **HOLED)
    left, hole, _, rest = (nodes(equation, problem) for equation in problem.equations[1:])
    assert left.points.coords[0].abs().max() == 0 and (left.normals[0] == -1).all()
    x, y = hole.points.coords
    torch.testing.assert_close(torch.stack(hole.normals), torch.stack([1 - x, 0.5 - y]) / 0.2)
    x, y = rest.points.coords
    assert ((y == 0) | ((x == 2) & (y < 0.7501))).all()
    assert float((y == 0).double().mean()) == pytest.approx(2 / 2.75, abs=0.01)


def test_an_exact_solution_has_no_residual_on_a_shape_that_varies():
    problem = read(
        "T_xx + T_yy = 4 * inside(near) + 4 * inside(far)",
        {"eq": "T_n = -2 * r", "boundary": "hole"},
        {"eq": "T = r**2", "boundary": "hole"},
        "T_n(2, y) = 2",
        {"eq": "T = (x - 1)**2 + (y - 0.5)**2", "boundary": "rest"},
        inputs=RADIUS,
        parts={"hole": "disk(1, 0.5, r)", "near": "disk(1, 0.5, 0.4)", "far": "domain - near"},
        shape="domain - hole",
        guess={"T": "(x - 1)**2 + (y - 0.5)**2"},
    )
    generator = torch.Generator().manual_seed(0)
    sample = problem.draw(3, generator)
    for equation in problem.equations:
        rule = scattered_rule(equation, axes(problem), (1, 64), generator, DOUBLE, sample.sensors)
        assert Residual(equation, rule, problem.guessed(sample), sample).weighted().abs().max() < 1e-12
    assert holds(problem, (1.2, 0.5), inputs={"r": torch.tensor([0.1, 0.3])}) == [[True], [False]]


def test_quantities_know_their_places():
    quantities = {
        "loss": {"integral": "-T_n", "boundary": "hole"},
        "outlet": {"mean": "nx * x * T(2, y)"},
        "drop": "q(0.5, 0.5) - T(1.5, 0.5)",
    }
    problem = read(**HOLED, define={"q": "x * T"}, quantities=quantities)
    loss, outlet, drop = problem.quantities.values()
    assert (loss.kind, loss.places) == ("integral", [Place(((0, 2), (0, 1)), ("hole",))])
    assert (outlet.places, outlet.expression) == ([Place((2, (0, 1)))], problem.scope.parse("2 * T(2, y)"))
    assert drop.expression == problem.scope.parse("0.5 * T(0.5, 0.5) - T(1.5, 0.5)")
    assert (
        evaluate(
            problem.scope.parse("q"), dict.fromkeys(leaves(problem.scope.parse("T")), 3) | {Symbol("x"): 2}
        )
        == 6
    )


def test_a_grid_on_a_shape_is_always_the_same_points_in_it():
    problem = read(**HOLED)
    first, second = (
        problem.equations[0].region.quadrature(Grid(gauss_axes(axes(problem), DOUBLE, 1), DOUBLE))
        for _ in range(2)
    )
    assert torch.equal(first.points.coords[0], second.points.coords[0])
    assert problem.shape.contains(first.points).all()


def trained(folder, file, *settings):
    (folder / "problem.yaml").write_text(yaml.safe_dump(file, sort_keys=False))
    run = opnet.train([f"problem={folder / 'problem.yaml'}", f"hydra.run.dir={folder / 'run'}", *settings])
    return opnet.load(run.path)


WALL = {
    "domain": {"x": [0, 2]},
    "inputs": {"c": {"range": [2, 5]}},
    "outputs": ["T"],
    "define": {"k": "1 + (c - 1) * step(x - 1)"},
    "equations": ["diff(k * T_x, x) = 0", "T(0) = 0", {"eq": "k * T_n = 1", "boundary": "rest"}],
}


def test_the_flux_is_continuous_across_a_step(tmp_path):
    x = np.linspace(0, 2, 9)
    answer = trained(tmp_path, WALL).predict({"c": [4.0]}, grid={"x": x})
    assert list(answer) == ["T"]
    np.testing.assert_allclose(answer["T"][0], np.minimum(x, 1 + (x - 1) / 4), atol=1e-5)


RING = {
    "domain": {"x": [-1, 1], "y": [-1, 1]},
    "parts": {"bore": "disk(0, 0, 0.5)"},
    "shape": "disk(0, 0, 1) - bore",
    "outputs": ["T"],
    "equations": [LAPLACE, {"eq": "T_n = nx", "boundary": "bore"}, {"eq": "T = x", "boundary": "rest"}],
}


def test_a_network_learns_a_shape_from_its_equations_alone(tmp_path):
    pytest.importorskip("ngsolve")
    r, angle = np.linspace(0.5, 1, 20), np.linspace(0, 6, 20)
    op = trained(tmp_path, RING, "loss=physics", "steps=200", "features=identity", "optimizer.gamma=0.7")
    answer = op.predict({}, points={"x": r * np.cos(angle), "y": r * np.sin(angle)})["T"][0]
    np.testing.assert_allclose(answer, r * np.cos(angle), atol=0.02)


@pytest.mark.parametrize(
    ("file", "setting", "message"),
    [
        (RING, "solver=collocation", "needs finite elements, since it is posed on a shape"),
        (WALL, "loss=physics", "differentiates across a jump"),
        (WALL, "model=spectral", "model=spectral takes only plain boxes"),
    ],
)
def test_a_method_for_plain_boxes_refuses_other_problems(tmp_path, file, setting, message):
    with pytest.raises(UserError, match=message):
        trained(tmp_path, file, setting)


DOUBLING = {"a0": "disk(1, 0.5, 0.2)"} | {f"a{n + 1}": f"a{n} + a{n}" for n in range(40)}


@pytest.mark.parametrize(
    ("equation", "file", "message"),
    [
        (LAPLACE, {"shape": "domain - domain"}, "'shape': Nothing is left"),
        (LAPLACE, {"shape": "disk(0, 0, 1)"}, "'shape': It reaches outside"),
        (
            LAPLACE,
            {"shape": "domain - hoel", "parts": HOLED["parts"]},
            "'shape': 'hoel' is not an earlier part",
        ),
        (LAPLACE, {"shape": "ball(1, 1, 1, 1)"}, "'ball' is not a shape in these coordinates"),
        (LAPLACE, {"shape": "domain * 2"}, "A shape is made of"),
        (LAPLACE, {"shape": "__import__('os').system('x')"}, "is not arithmetic"),
        (LAPLACE, {"parts": {"a": "disk(1, 1)"}}, "part 'a': Expected disk(x, y, r), found 2"),
        (LAPLACE, {"parts": {"a": "disk(x, 1, 1)"}}, "part 'a': 'x' cannot be used here"),
        (
            LAPLACE,
            {"parts": {"a": "rectangle(1, 1, 0, 0)"}},
            "part 'a': Each rectangle needs its first corner",
        ),
        (LAPLACE, {"parts": {"a": "polygon(0, 0, 1, 1, 1, 0, 0, 1)"}}, "no crossing"),
        (
            LAPLACE,
            {"parts": {"a": "disk(1, 1, r - 0.15)"}, "inputs": RADIUS},
            "r > 0. This fails for r = 0.1",
        ),
        (LAPLACE, {"parts": {"rest": "disk(1, 1, 1)"}}, "part 'rest'"),
        (LAPLACE, {"parts": DOUBLING}, "part 'a8': It is made of more than 200"),
        (LAPLACE, {"define": {"a": "b", "b": "T"}}, "definition 'a': 'b' is not yet defined"),
        (LAPLACE, {"define": {"x": "T"}}, "declared twice"),
        (LAPLACE, {"quantities": {"q": "T"}}, "quantity 'q': It varies in space"),
        (LAPLACE, {"quantities": {"q": {"max": "T", "min": "T"}}}, "quantity 'q': It needs exactly one"),
        (LAPLACE, {"quantities": {"q": {"integral": "T_n"}}}, "quantity 'q': A normal exists only"),
        (LAPLACE, HOLED | {"quantities": {"q": "T(1, 0.5)"}}, "quantity 'q': The point (1, 0.5) is outside"),
        ("T_xx + T_n = 0", {}, "A normal exists only on a boundary"),
        ("T_xx = diff(inside(hole), x)", HOLED, "only within a flux"),
        ("T_xx = inside(core)", HOLED, "Unknown part 'core'"),
        ("T(0.5, y) = 0", HOLED, "'equation_1': No boundary of the shape lies on x = 0.5"),
        ({"eq": "T = 1", "boundary": "hole"}, {"parts": HOLED["parts"]}, "'hole' touches no boundary"),
        ({"eq": "T = 1", "boundary": ["hole", "domain"]}, HOLED, "'equation_2': Other equations name all"),
        ({"eq": "T = 1", "boundary": "domain"}, {}, "'rest' is empty"),
        ({"eq": "T(0, y) = 1", "boundary": "hole"}, HOLED, "cannot have a 'boundary' too"),
        ({"eq": LAPLACE, "region": "hole"}, HOLED, "Nothing of 'hole' is in the shape"),
    ],
)
def test_bad_input_is_named_with_its_cause(equation, file, message):
    with pytest.raises(UserError) as refusal:
        read(equation, COLD, **file)
    assert message in str(refusal.value)
