"""The finite-element solver, against exact solutions."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from opnet.errors import UserError
from opnet.fields import Field, Points, midpoints
from opnet.numerics.curved import Sites, Stencil, fields_of, locate, side_by_side
from opnet.numerics.simplices import Simplices
from opnet.problem.answers import Answers
from opnet.problem.expression import Symbol
from opnet.problem.problem import read_problem
from opnet.problem.reductions import measure
from opnet.problem.source import Source
from opnet.solvers.collocation import Collocation
from opnet.solvers.elements import Elements
from opnet.solvers.solver import Unsolved

pytest.importorskip("ngsolve")

EXAMPLES = Path(__file__).parents[1] / "examples" / "shapes"
SQUARE = "domain: {x: [0, 1], y: [0, 1]}\n"
RING = """
domain: {x: [-2, 2], y: [-2, 2]}
parts: {hole: 'disk(0, 0, 1)', rim: 'disk(0, 0, 2)'}
shape: rim - hole
"""
FLOW = """
outputs: [u, v, p]
equations:
  - u * u_x + v * u_y + p_x = nu * (u_xx + u_yy)
  - u * v_x + v * v_y + p_y = nu * (v_xx + v_yy)
  - u_x + v_y = 0
"""


def read(text):
    return read_problem(OmegaConf.to_container(OmegaConf.create(text)))


def solver(text, tolerance=1e-7):
    return Elements(Source(read(text), {}), 0, tolerance)


def misses(found, exact, cases=1):
    """Each output's largest error at the nodes, over its largest value."""
    sample = found.problem.draw(cases, torch.Generator().manual_seed(1))
    solution = found.solve(sample)
    assert solution.converged.all()
    scalars = {name: values[:, None] for name, values in sample.sensors.items() if values.dim() == 1}
    errors = {}
    for name, true in exact(*solution.mesh.positions.unbind(-1), **scalars).items():
        errors[name] = float((solution.mesh.values[name] - true).abs().max() / (true.abs().max() or 1))
    return errors


def worst(text, exact, cases=1, tolerance=1e-7):
    return max(misses(solver(text, tolerance), exact, cases).values())


def test_the_error_falls_at_one_order_above_the_degree():
    from opnet.solvers.elements import coefficients, conditions, divergence, mesh, refinement, scales, solids
    from opnet.solvers.elements.starts import Starts

    problem = read(
        SQUARE
        + "outputs: [u]\nequations: ['u_xx + u_yy = 0', {eq: 'u = exp(3 * x) * sin(3 * y)', boundary: rest}]"
    )
    source, grid = Source(problem, {}), mesh.Mesh.of(solids.Geometry(problem, {}))
    sample, errors = source.draw(1, torch.Generator()), []
    system = divergence.System(problem, partial(coefficients.probe, mesh=grid, case=sample))
    for _ in range(2):
        grid = grid.refined(np.ones(len(grid), dtype=bool))
        trial = refinement.Trial(conditions.Conditions(system, grid), grid, 3, scales.Scales(system, 1.0))
        trial.run(sample, Starts(source, 0))
        errors.append(trial.errors[0])
    assert math.log2(errors[0] / errors[1]) == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize(
    "top, first", [("u_y(x, 1) + v_x(x, 1) = 0; v_y(x, 1) = 1", True), ("u(x, 1) = 0; v(x, 1) = x", False)]
)
def test_elements_come_before_collocation_where_a_clamped_side_meets_a_free_one(top, first):
    held = [f"{name}({side}) = 0" for name in "uv" for side in ("0, y", "1, y", "x, 0")]
    laws = ["2 * u_xx + u_yy + v_xy = 0", "v_xx + 2 * v_yy + u_xy = 0"]
    equations = [*laws, *held, *top.split("; ")]
    problem = read(f"{SQUARE}outputs: [u, v]\nequations: {equations}")
    assert (Elements.rank_for(problem) < Collocation.rank) == first


def test_a_reentrant_corner_is_refined_and_its_error_is_reported_truly():
    exact = "(x**2 + y**2)**(1/3) * cos(2 / 3 * atan2(y - x, x + y))"
    found = solver(f"""
domain: {{x: [-1, 1], y: [-1, 1]}}
parts: {{notch: 'rectangle(-1, -1, 0, 0)'}}
shape: domain - notch
outputs: [u]
equations: ['u_xx + u_yy = 0', {{eq: u = 0, boundary: notch}}, {{eq: 'u = {exact}', boundary: rest}}]
""")
    x, y = torch.rand(2, 1, 20000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 2 - 1
    field = Field("u", (0, 0))
    u = found.solve(found.problem.draw(1, torch.Generator())).fields(Points((x, y), False), [field])[field]
    depth = -x.maximum(y)
    assert u[depth > 1e-3].isnan().all() and u[depth <= 0].isfinite().all()
    u = u.where(depth <= 0, torch.nan)
    true = (x**2 + y**2) ** (1 / 3) * (2 / 3 * torch.atan2(y - x, x + y)).cos()
    error = float((u - true).nan_to_num().norm() / u.nan_to_num().norm())
    assert error < 3e-6
    assert 1 / 3 < found.error / error < 3


def test_a_robin_condition_on_a_curve_holds_however_it_is_written():
    def exact(x, y, h):
        return {"T": 1 - h / (1 + h * math.log(2)) * (2 / torch.hypot(x, y)).log()}

    text = RING + "inputs: {h: {range: [1, 5]}}\noutputs: [T]\n"
    text += "equations: ['T_xx + T_yy = 0', {eq: T = 1, boundary: rim}, {eq: COOLING, boundary: hole}]"
    for cooling in ("-T_n = h * T", "7 * (x * T_x + y * T_y) / h = 7 * T"):
        assert worst(text.replace("COOLING", cooling), exact, cases=8) < 1e-4


@pytest.mark.parametrize(
    "equations",
    [
        "'diff((1 + 9 * inside(right)) * T_x, x) + diff((1 + 9 * inside(right)) * T_y, y) = 0'",
        "'diff((1 + 9 * step(x - 0.3)) * T_x, x) + T_yy = 0'",
        "{eq: 'T_xx + T_yy = 0', where: {x: [0, 0.3]}}, {eq: '0 = diff(10 * T_x, x) + T_yy', region: right}",
    ],
)
def test_the_flux_is_continuous_between_materials(equations):
    text = SQUARE + "parts: {right: 'rectangle(0.3, 0, 1, 1)'}\noutputs: [T]\n"
    text += f"equations: [{equations}, 'T(0, y) = 0', 'T(1, y) = 0.37', {{eq: T_n = 0, boundary: rest}}]"
    assert worst(text, lambda x, y: {"T": torch.minimum(x, 0.3 + (x - 0.3) / 10)}) < 1e-9


def test_stresses_as_outputs_match_lames_tube_under_pressure():
    text = """
domain: {x: [0, 2e-3], y: [0, 2e-3]}
constants: {E: 2e11, nu: 0.3, P: 3e6}
parts: {hole: 'disk(0, 0, 1e-3)', rim: 'disk(0, 0, 2e-3)'}
shape: (domain & rim) - hole
outputs: [u, v, sxx, syy, sxy]
equations:
  - E * u_x = sxx - nu * syy
  - E * v_y = syy - nu * sxx
  - sxy = E / (2 + 2 * nu) * (u_y + v_x)
  - sxy_x + syy_y = 0
  - sxx_x + sxy_y = 0
  - {eq: sxx * nx + sxy * ny = -P * nx, boundary: hole}
  - {eq: sxy * nx + syy * ny = -P * ny, boundary: hole}
  - {eq: sxx * nx + sxy * ny = 0, boundary: rim}
  - {eq: sxy * nx + syy * ny = 0, boundary: rim}
  - {eq: u * nx + v * ny = 0, boundary: rest}
  - {eq: sxy = 0, boundary: rest}
"""

    def exact(x, y):
        ratio = 4e-6 / (x**2 + y**2)
        return {"u": 1e6 / 2e11 * x * (0.7 + 1.3 * ratio), "sxy": -2e6 * ratio * x * y / (x**2 + y**2)}

    errors = misses(solver(text), exact)
    assert errors["u"] < 1e-5
    assert errors["sxy"] < 1e-4


def test_kovasznays_flow_for_any_viscosity():
    rate = "(1 / (2 * nu) - sqrt(1 / (4 * nu**2) + 4 * pi**2))"
    text = "domain: {x: [0, 1], y: [0, 0.5]}\ninputs: {nu: {range: [0.01, 0.05]}}" + FLOW
    text += f"""
  - {{eq: 'u = 1 - exp({rate} * x) * cos(2 * pi * y)', boundary: rest}}
  - {{eq: 'v = {rate} / (2 * pi) * exp({rate} * x) * sin(2 * pi * y)', boundary: rest}}
  - p(0, 0.2) = 0
"""

    def exact(x, y, nu):
        decay = ((1 / (2 * nu) - (1 / (4 * nu**2) + 4 * math.pi**2).sqrt()) * x).exp()
        return {"u": 1 - decay * (2 * math.pi * y).cos(), "p": (1 - decay**2) / 2}

    assert worst(text, exact, cases=8) < 1e-4


@pytest.mark.parametrize(
    "ends",
    [
        ["u(0, y) = y * (1 - y)", "v(0, y) = 0", "nu * u_x(1, y) = p(1, y)", "v_x(1, y) = 0"],
        ["p(0, y) = 2 * nu", "v(0, y) = 0", "p(1, y) = 0", "v_x(1, y) = 0"],
    ],
)
def test_a_channel_with_an_outflow_or_with_pressures_has_no_cross_flow(ends):
    lines = [*ends, "{eq: u = 0, boundary: rest}", "{eq: v = 0, boundary: rest}"]
    found = solver(SQUARE + "constants: {nu: 0.1}" + FLOW + "".join(f"  - {line}\n" for line in lines))
    assert max(misses(found, lambda x, y: {"u": y * (1 - y), "v": 0 * x, "p": 0.2 * (1 - x)}).values()) < 1e-7
    assert found.error < 1e-7


def test_a_fluid_that_slips_on_a_round_wall_turns_as_a_solid():
    text = RING + "constants: {nu: 1}" + FLOW
    text += """
  - {eq: u = -y, boundary: hole}
  - {eq: v = x, boundary: hole}
  - {eq: u * nx + v * ny = 0, boundary: rim}
  - {eq: 2 * (v_y - u_x) * nx * ny + (u_y + v_x) * (nx**2 - ny**2) = 0, boundary: rim}
  - p(0, 1) = 0.5
"""
    assert worst(text, lambda x, y: {"u": -y, "v": x, "p": (x**2 + y**2) / 2}) < 1e-4


def test_a_wave_leaves_through_an_impedance_condition_and_has_derivatives():
    found = solver("""
domain: {x: [0, 1], y: [0, 0.2]}
outputs: [a, b]
equations: ['a_xx + a_yy + 400 * a = 0', 'b_xx + b_yy + 400 * b = 0', 'a(0, y) = 1', 'b(0, y) = 0',
  'a_x(1, y) = -20 * b(1, y)', 'b_x(1, y) = 20 * a(1, y)',
  {eq: a_n = 0, boundary: rest}, {eq: b_n = 0, boundary: rest}]
""")
    x, y = (torch.linspace(0, end, 9, dtype=torch.float64) for end in (1, 0.2))
    wanted = [Field("a", (0, 0)), Field("b", (1, 0)), Field("a", (2, 0))]
    fields = found.solve(found.problem.draw(1, torch.Generator())).fields(Points((x, y), True), wanted)
    for field, size, tolerance in zip(wanted, (1, 20, -400), (1e-5, 2e-4, 5e-3), strict=True):
        assert (fields[field] / size - (20 * x).cos()[:, None]).abs().max() < tolerance


def test_a_source_between_the_first_meshs_points_is_found():
    text = "domain: {x: [-1, 1.3], y: [-1.1, 1]}\nconstants: {w: 2e-3}\noutputs: [u]\nequations:\n"
    text += "  - u_xx + u_yy = 4 * ((x**2 + y**2) / w**2 - 1) / w**2 * exp(-(x**2 + y**2) / w**2)\n"
    text += "  - {eq: u = 1, boundary: rest}"
    assert worst(text, lambda x, y: {"u": 1 + (-(x**2 + y**2) / 4e-6).exp()}) < 1e-3


def test_a_conductivity_that_vanishes_at_zero_and_a_function_input():
    text = SQUARE + "inputs: {g: {over: [y], sensors: 9, formula: 300 + 40 * y}}\noutputs: [T]\nequations:\n"
    text += "  - diff(T * T_x, x) + diff(T * T_y, y) = 1600\n  - T(0, y) = g(y)\n  - T(1, y) = g(y)\n"
    text += "  - {eq: T_n = 40 * ny, boundary: rest}"
    assert worst(text, lambda x, y: {"T": 300 + 40 * y}) < 1e-7


def test_a_body_that_only_radiates_reaches_its_balance():
    text = RING + "outputs: [T]\nequations: ['T_xx + T_yy = 0', {eq: T_n = 1000, boundary: hole},\n"
    text += "  {eq: -T_n = 5.67e-8 * (T**4 - 300**4), boundary: rim}]"
    surface = (500 / 5.67e-8 + 300**4) ** 0.25
    assert worst(text, lambda x, y: {"T": surface + 1000 * (2 / torch.hypot(x, y)).log()}) < 1e-4


def test_a_flow_into_a_closed_box_is_refused():
    text = (
        SQUARE + "constants: {nu: 1}" + FLOW + "  - u(0, y) = y * (1 - y)\n  - v(0, y) = 0\n  - p(1, 0) = 0\n"
    )
    with pytest.raises(Unsolved, match="net flow"):
        solver(text + "  - {eq: u = 0, boundary: rest}\n  - {eq: v = 0, boundary: rest}")


def test_one_mesh_is_moved_onto_each_cases_shape():
    text = """
domain: {x: [0, 1], y: [0, 1]}
inputs: {a: {range: [0.1, 0.5]}, b: {range: [0.15, 0.4]}, c: {range: [-0.03, 0.06]}}
parts: {hole: 'ellipse(c, 0, a, b)'}
shape: domain - hole
outputs: [u]
equations:
  - u_xx + u_yy = 2 / a**2 + 2 / b**2
  - {eq: u = 1, boundary: hole}
  - {eq: u_n = 2 * (x - c) / a**2 * nx + 2 * y / b**2 * ny, boundary: rest}
"""
    assert worst(text, lambda x, y, a, b, c: {"u": ((x - c) / a) ** 2 + (y / b) ** 2}, cases=8) < 1e-5


def test_a_hole_may_travel_and_grow():
    text = """
domain: {x: [0, 1], y: [0, 1]}
inputs: {c: {range: [0.25, 0.75]}, r: {range: [0.04, 0.2]}}
parts: {hole: 'disk(c, 0.4, r)'}
shape: domain - hole
outputs: [u]
equations:
  - u_xx + u_yy = 0
  - {eq: u = 0, boundary: hole}
  - {eq: 'u = log(((x - c)**2 + (y - 0.4)**2) / r**2)', boundary: rest}
"""
    assert (
        worst(text, lambda x, y, c, r: {"u": (((x - c) ** 2 + (y - 0.4) ** 2) / r**2).log()}, 3, 1e-6) < 1e-3
    )


def test_a_quantity_has_an_error_of_its_own():
    text = RING + "outputs: [T]\nquantities: {steepest: {max: sqrt(T_x**2 + T_y**2)}}\n"
    found = solver(
        text + "equations: ['T_xx + T_yy = 0', {eq: T = 0, boundary: hole}, {eq: T_n = 0.5, boundary: rim}]",
        1e-4,
    )
    sample = found.problem.draw(1, torch.Generator())
    mesh = found.solve(sample).mesh
    answers = Answers(found.problem, sample, fields_of(mesh), torch.zeros(1, dtype=torch.float64), mesh=mesh)
    error = abs(float(measure(answers)["steepest"]) - 1)
    assert error > 3 * found.error
    assert 1 / 3 < found.quantity_errors["steepest"] / error < 3


def test_a_hollow_ball():
    text = """
domain: {x: [0, 2], y: [0, 2], z: [0, 2]}
parts: {hole: 'ball(0, 0, 0, 1)', rim: 'ball(0, 0, 0, 2)'}
shape: (domain & rim) - hole
outputs: [T]
equations: ['T_xx + T_yy + T_zz = 0', {eq: T_n = 1, boundary: hole}, {eq: T = 0.5, boundary: rim},
  {eq: T_n = 0, boundary: rest}]
"""
    assert worst(text, lambda x, y, z: {"T": (x**2 + y**2 + z**2) ** -0.5}, tolerance=1e-5) < 3e-3


def test_points_are_found_in_slivers_that_lie_on_a_sphere():
    from opnet.solvers.elements.lagrange import Lagrange
    from opnet.solvers.elements.mesh import Mesh
    from opnet.solvers.elements.solids import Geometry

    mesh = Mesh.of(Geometry(read((EXAMPLES / "buried_sphere.yaml").read_text()), {}))
    basis = Lagrange(mesh.curved(3), mesh.vertices, 3)
    simplices = Simplices(3, torch.from_numpy(basis.nodes), torch.from_numpy(mesh.facets), {}, {})
    places = torch.from_numpy(np.random.default_rng(0).dirichlet(np.full(4, 3), (1, len(mesh), 8)))
    positions, elements = torch.from_numpy(basis.positions)[None], torch.arange(len(mesh))[None]
    points = Stencil(simplices, positions, Sites(elements, places)).positions.flatten(1, 2)
    found = locate(simplices, positions, Points(points.unbind(-1), grid=False))
    assert (found.sites.elements == elements.repeat_interleave(8, 1)).double().mean() > 0.998


def test_each_case_has_its_own_error_even_beyond_the_range():
    text = """inputs: {k: {range: [2, 4]}}
outputs: [u]
equations: ['u_xx + u_yy = 0', {eq: 'u = sin(k * x) * exp(-k * y)', boundary: rest}]
"""
    found, k = solver(SQUARE + text), torch.tensor([3.0, 4.0, 7.0], dtype=torch.float64)
    solution, x = found.solve(found.problem.through({"k": k})), midpoints([0, 1], 50)
    u = Field("u", (0, 0))
    true = (k[:, None, None] * x[:, None]).sin() * (-k[:, None, None] * x).exp()
    errors = (solution.fields(Points((x, x), grid=True), [u])[u] - true).std((1, 2)) / true.std((1, 2))
    assert errors[2] > 10 * errors[0]
    assert (solution.error / errors).log().abs().max() < math.log(2.5)


def test_rough_answers_on_a_mesh_that_moves_are_measured_and_corrected():
    text = """domain: {x: [-1, 1], y: [-1, 1]}
inputs: {a: {range: [0.3, 0.5]}}
parts: {hole: 'disk(0, 0, a)'}
shape: disk(0, 0, 1) - hole
outputs: [T]
equations: ['diff(T * T_x, x) + diff(T * T_y, y) = 0', {eq: T = 2, boundary: hole},
  {eq: T = 1, boundary: rest}]
"""
    found = solver(text)
    sample = found.problem.draw(4, torch.Generator().manual_seed(1))
    solved = found.solve(sample).mesh
    # Their nodes are a little out of place, and their values are 1% too high for where they are.
    positions = 1.002 * solved.positions
    exact = (1 + 3 * positions.norm(dim=-1).log() / sample.sensors["a"].log()[:, None]).sqrt()
    rough = replace(solved, positions=positions, values={"T": 1.01 * exact})
    _, true, seen = side_by_side(solved, rough)
    assert (seen["T"] / true["T"] - 1.01).abs().max() < 1e-3
    corrected = found.correct(sample, Answers(found.problem, sample, fields_of(rough), exact[:, 0], rough))
    assert corrected.error.max() < 2e-4
    assert ((corrected.mesh.values["T"] - solved.values["T"]).std(1) < corrected.error).all()


def test_a_solids_faces_follow_its_inputs():
    from opnet.solvers.elements import lagrange, mesh, motion, solids

    problem = read("""
domain: {x: [0, 1], y: [0, 1], z: [0, 1]}
inputs: {r: {range: [0.3, 0.5]}, h: {range: [0.6, 1]}}
shape: block(0, 0, 0, 1, 1, h) - cylinder(0, 0, -1, 0, 0, 2, r)
outputs: [T]
equations: ['T_xx + T_yy + T_zz = 0', {eq: T = 0, boundary: rest}]
""")
    grid = mesh.Mesh.of(solids.Geometry(problem, {Symbol("r"): 0.4, Symbol("h"): 0.8}))
    basis = lagrange.Lagrange(curved := grid.curved(3), grid.vertices, 3)
    moving = motion.Motion(grid, curved, basis, 1)
    sample = problem.through({"r": torch.tensor([0.5]).double(), "h": torch.tensor([0.625]).double()})
    assert moving.follows(sample, least=0.1)
    x, y, z = (basis.positions + moving.at_nodes(moving.displacements(sample)[0])).T
    assert np.hypot(x, y)[np.hypot(*basis.positions.T[:2]) < 0.401] == pytest.approx(0.5, abs=1e-3)
    assert z[basis.positions[:, 2] > 0.7999] == pytest.approx(0.625)
    assert x.min() == pytest.approx(0) and x.max() == pytest.approx(1)


def test_cases_come_out_the_same_on_one_thread_and_on_two():
    text = RING + "inputs: {a: {range: [0, 3]}}\noutputs: [u]\n"
    text += "equations: ['u_xx + u_yy = a * u**3', {eq: u = 1, boundary: rest}]"
    threads, values = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            found = solver(text)
            values.append(found.solve(found.problem.draw(12, torch.Generator())).mesh.values["u"])
    finally:
        torch.set_num_threads(threads)
    assert torch.allclose(*values, rtol=0, atol=1e-12)


def test_a_guess_leads_away_from_an_unstable_solution():
    text = (
        RING + "outputs: [u]\nequations: ['u_xx + u_yy + 30 * (u - u**3) = 0', {eq: u = 0, boundary: rest}]\n"
    )
    with pytest.raises(Unsolved, match="unstable"):
        solver(text)
    found = solver(text + "guess: {u: 1}", 1e-5)
    assert 0.85 < found.solve(found.problem.draw(1, torch.Generator())).mesh.values["u"].max() < 1


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        ("{eq: T = 1, boundary: rim}", "on 'hole' .* has no condition"),
        ("{eq: T = 1, boundary: [rim, hole]}, {eq: T_n = 0, boundary: hole}", "'hole' .* has 2 condition"),
        ("{eq: T_n = 0, boundary: rest}", "leave T undetermined"),
        ("{eq: T_n = 0, boundary: rest}, 'T(1.5, 0) = 0'", "bears a load"),
    ],
)
def test_faulty_conditions_are_named(conditions, cause):
    with pytest.raises(UserError, match=cause):
        solver(RING + f"outputs: [T]\nequations: ['T_xx + T_yy = 1', {conditions}]")


def test_a_shape_whose_topology_changes_is_refused():
    text = SQUARE + "inputs: {r: {range: [0.1, 0.35]}}\nparts: {hole: 'disk(0.3, 0.5, r)'}\n"
    text += "shape: domain - hole\noutputs: [u]\nequations: ['u_xx + u_yy = 1', {eq: u = 0, boundary: rest}]"
    with pytest.raises(UserError, match=r"topology at r = 0\.35"):
        solver(text)


@pytest.mark.parametrize(
    ("equation", "cause"),
    [
        ("u_xx - u_yy = 1", "not elliptic"),
        ("u_x = u_yy", "not elliptic"),
        ("u_xxxx + u_yy = 1", "above second order"),
        ("(1 + u_x**2) * u_xx + u_yy = 1", "as a divergence"),
        ("(1 + inside(hole)) * (u_xx + u_yy) = 1", "which flux is continuous"),
    ],
)
def test_equations_that_it_cannot_take_are_refused_by_name(equation, cause):
    with pytest.raises(Unsolved, match=cause):
        solver(RING + f"outputs: [u]\nequations: ['{equation}', {{eq: u = 0, boundary: rest}}]")
