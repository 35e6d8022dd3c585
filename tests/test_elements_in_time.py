"""Problems in time on finite elements, against exact solutions."""

import math

import numpy as np
import pytest
import torch
from serving_runs import cli, train
from test_elements import read

import opnet
from opnet.errors import UserError
from opnet.fields import Field, Points, midpoints
from opnet.problem.source import Source
from opnet.solvers.elements import Elements
from opnet.solvers.solver import Unsolved

pytest.importorskip("ngsolve")

DISK = "domain: {x: [-1, 1], y: [-1, 1], t: [0, 1]}\nshape: disk(0, 0, 1)\n"


def errors(text, exact, tolerance=1e-6):
    """The worst output's true error over space and time, and the solver's own estimate."""
    solver = Elements(Source(problem := read(text), {}), 0, tolerance)
    sample = problem.draw(2, torch.Generator().manual_seed(1))
    grid = Points(tuple(midpoints(ends, 20) for ends in problem.domain.values()), grid=True)
    given = {name: grid.along(axis) for axis, name in enumerate(problem.domain)}
    given |= {name: values.view(-1, 1, 1, 1) for name, values in sample.sensors.items()}
    truth, solution = exact(**given), solver.solve(sample)
    found = solution.fields(grid, [Field(name, (0, 0, 0)) for name in truth])
    misses = [(u - truth[key.name]).nan_to_num().norm() / u.nan_to_num().norm() for key, u in found.items()]
    return float(max(misses)), float(solution.error.mean())


def test_a_wave_with_its_velocity_as_an_output_has_the_error_that_is_reported():
    true, reported = errors(
        DISK
        + """
outputs: [u, v]
equations:
  - v = u_t
  - v_t = 4 * (u_xx + u_yy)
  - {eq: u = sin(3 * x + 4 * y - 10 * t), boundary: rest}
  - u(x, y, 0) = sin(3 * x + 4 * y)
  - v(x, y, 0) = -10 * cos(3 * x + 4 * y)
""",
        lambda x, y, t: {"u": (3 * x + 4 * y - 10 * t).sin(), "v": -10 * (3 * x + 4 * y - 10 * t).cos()},
    )
    assert true < 2e-3
    assert 1 / 3 < reported / true < 3


def test_fishers_front_travels_with_time_as_the_first_coordinate():
    true, reported = errors(
        """
domain: {t: [0, 1], x: [-1, 1], y: [-1, 1]}
shape: disk(0, 0, 1)
outputs: [u]
equations:
  - u_t = u_xx + u_yy + 24 * u * (1 - u)
  - {eq: u = (1 + exp(2 * x - 20 * t + 4))**-2, boundary: rest}
  - u(0, x, y) = (1 + exp(2 * x + 4))**-2
""",
        lambda x, y, t: {"u": (1 + (2 * x - 20 * t + 4).exp()) ** -2},
    )
    assert true < 1e-4
    assert 1 / 3 < reported / true < 3


def test_a_pulse_far_shorter_than_any_step_leaves_all_its_heat_whenever_it_comes():
    text = DISK + "inputs: {when: {range: [0.3, 0.6]}}\noutputs: [T]\n"
    text += "equations: ['T_t = T_xx + T_yy + PULSE', {eq: T_n = 0, boundary: rest}, 'T(x, y, 0) = 1']"
    problem = read(text.replace("PULSE", "1e4 * exp(-(1e4 * (t - when))**2)"))
    solver, field = Elements(Source(problem, {}), 0, 1e-6), Field("T", (0, 0, 0))
    solution = solver.solve(problem.draw(1, torch.Generator().manual_seed(1)))
    points = Points(tuple(torch.tensor([[[0.2, 0.2]], [[0.1, 0.1]], [[0.2, 0.9]]]).double()), grid=False)
    assert solution.fields(points, [field])[field][0].tolist() == pytest.approx([1, 1 + math.pi**0.5], 1e-4)
    # Shared pieces of time cannot follow such a pulse, and the case's error says so.
    assert solution.error[0] > 1e-3


def test_taylors_vortices_decay_between_walls_on_which_they_slip():
    def exact(x, y, t):
        decay = (-t).exp()
        return {"u": x.sin() * y.cos() * decay, "p": ((2 * x).cos() + (2 * y).cos()) / 4 * decay**2}

    text = """
domain: {x: [0, pi], y: [0, pi], t: [0, 0.5]}
outputs: [u, v, p]
equations:
  - u_t + u * u_x + v * u_y + p_x = (u_xx + u_yy) / 2
  - v_t + u * v_x + v * v_y + p_y = (v_xx + v_yy) / 2
  - u_x + v_y = 0
  - {eq: u * nx + v * ny = 0, boundary: rest}
  - {eq: u_n * ny - v_n * nx = 0, boundary: rest}
  - u(x, y, 0) = sin(x) * cos(y)
  - v(x, y, 0) = -cos(x) * sin(y)
  - p(0, 0, t) = exp(-2 * t) / 2
"""
    assert errors(text, exact, tolerance=1e-5)[0] < 1e-3


@pytest.mark.parametrize(
    "law, start, cause",
    [
        ("u_t + u_xx + u_yy = 0", "u(x, y, 0) = 1", "backwards"),
        ("u_tt = u_xx + u_yy", "u(x, y, 0) = 1", "initial value of u_t is needed"),
        ("u_t = u_xx + u_yy", "u(x, y, 1) = 1", "at the start"),
        ("t = u_xx + u_yy", "u(x, y, 0) = 1", "takes no initial value"),
    ],
)
def test_an_evolution_without_a_solution_is_refused_with_the_cause(law, start, cause):
    text = DISK + f"outputs: [u]\nequations: ['{law}', '{start}', {{eq: u_n = 0, boundary: rest}}]"
    with pytest.raises((Unsolved, UserError), match=cause):
        Elements(Source(read(text), {}), 0, 1e-5)


def test_a_trained_run_answers_at_any_place_and_time_with_rates_quantities_and_an_exported_file(tmp_path):
    (tmp_path / "disk.yaml").write_text(
        DISK
        + """
inputs: {a: {range: [1, 2]}}
outputs: [T]
equations:
  - T_t = T_xx + T_yy
  - {eq: T_n = -a * exp(-t) * sin(x) * nx, boundary: rest}
  - T(x, y, 0) = a * cos(x)
quantities:
  loss: {integral: -T_t}
  hottest: {max: T}
"""
    )
    run = train(tmp_path / "run", f"problem={tmp_path / 'disk.yaml'}", "data.test_cases=4")
    op, a = opnet.load(run.path), np.array([1.2, 1.9])
    x, y, t = places = np.array([[0.3, -0.7, 0.1], [0.2, 0.5, -0.9], [0.0, 0.37, 1.0]])
    found = op.predict({"a": a}, points={"x": x, "y": y, "t": t}, fields=["T", "T_t", "T_x"])
    size = a[:, None] * np.exp(-t)
    assert found["T"] == pytest.approx(size * np.cos(x), rel=1e-4)
    assert found["T_t"] == pytest.approx(-size * np.cos(x), rel=2e-3)
    assert found["T_x"] == pytest.approx(-size * np.sin(x), abs=2e-3)
    quantities = op.quantities({"a": a}, t=t)
    assert quantities["hottest"] == pytest.approx(size, rel=1e-4)
    assert quantities["loss"] == pytest.approx(size * 2 * math.pi * 0.4400505857, rel=2e-3)  # 2 pi J1(1)
    assert cli("export", run.path, "-o", tmp_path / "disk.pt2").exit_code == 0
    exported = torch.export.load(tmp_path / "disk.pt2").module()
    assert exported(a=torch.tensor(a), points=torch.tensor(places.T))["T"].numpy() == pytest.approx(
        found["T"]
    )


def test_a_single_slow_case_that_is_kept_for_resuming_still_has_its_quantities_tested(tmp_path, monkeypatch):
    monkeypatch.setattr("opnet.planning.supply.SLOW", 0.0)
    equations = "['T_t = T_xx + T_yy + 2 * t', {eq: T_n = 0, boundary: rest}, 'T(x, y, 0) = 1']"
    text = DISK + f"outputs: [T]\nequations: {equations}\nquantities: {{heat: {{integral: T}}}}"
    (tmp_path / "disk.yaml").write_text(text)
    run = train(tmp_path / "run", f"problem={tmp_path / 'disk.yaml'}")
    assert run.metrics["status"] == "finished"
    assert run.metrics["quantities"]["heat"] < 1e-4
    assert opnet.load(run.path).quantities({}, t=[0.5])["heat"][0] == pytest.approx(
        [1.25 * math.pi], rel=1e-4
    )


@pytest.mark.parametrize("rate", [1, 12])
def test_a_solution_that_is_uniform_in_space_has_the_error_of_its_steps(rate):
    true, reported = errors(
        f"""
domain: {{x: [0, 1], y: [0, 1], t: [0, 1]}}
shape: polygon(0, 0, 1, 0, 0, 1)
inputs: {{q: {{range: [1, 2]}}}}
outputs: [u]
equations: ["u_t = u_xx + u_yy + q * cos({rate} * t)", "u(x, y, 0) = 0", {{eq: u_n = 0, boundary: rest}}]
""",
        lambda x, y, t, q: {"u": q * (rate * t).sin() / rate},
    )
    assert true < min(1e-3, 3 * reported)
