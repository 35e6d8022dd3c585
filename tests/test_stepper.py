"""model=stepper, against SciPy's solutions and exact ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from scipy.integrate import solve_ivp
from serving_runs import cli, selected, train

import opnet
from opnet.architectures.stepper import Stepper
from opnet.config.choices import Choices
from opnet.config.compose import compose
from opnet.errors import UserError
from opnet.fit.stepper.forcing import Forcing, read_dynamics
from opnet.planning.facts import analyse
from opnet.planning.supply import Supply
from opnet.problem.expression import to_plain
from opnet.problem.problem import read_problem
from opnet.runs.refusals import Outside

PENDULUM = """
domain: {t: [0, 12]}
inputs: {F: {range: [0.1, 0.3]}, w: {range: [0.8, 1.4]}, a: {range: [-0.5, 0.5]}}
outputs: [y]
equations: [y_tt + 0.4 * y_t + sin(y) = F * cos(w * t), y(0) = a, y_t(0) = 0]
"""
TANK = """
domain: {t: [0, 10]}
inputs:
  f: {over: [t], sensors: 81, family: gaussian_process, length: 1, std: 0.3}
  k: {range: [1, 2]}
outputs: [y, q]
equations: [y_t = f - q, q = k * y + y**3, y(0) = 0]
"""
# Its solution is a * cos(x) * sin(w * t).
ROD = """
domain: {t: [0, 6], x: [0, pi]}
inputs: {a: {range: [0.5, 1]}, w: {range: [1, 2]}}
outputs: [u]
equations:
  - u_t = u_xx + a * cos(x) * (w * cos(w * t) + sin(w * t))
  - u_x(t, 0) = 0
  - u_x(t, pi) = 0
  - u(0, x) = 0
"""
SWINGS = {"F": np.array([0.12, 0.28]), "w": np.array([1.3, 0.9]), "a": np.array([0.4, -0.2])}


def written(folder, text):
    (folder / "problem.yaml").write_text(text)
    return f"problem={folder / 'problem.yaml'}"


def stepped(folder, text, *overrides):
    return train(folder / "run", written(folder, text), "model=stepper", "data.test_cases=8", *overrides)


def integrated(slope, start, times):
    return solve_ivp(slope, (0, times[-1]), start, "DOP853", times, rtol=1e-11, atol=1e-12).y


def swung(times, inputs=SWINGS):
    """(cases, angle and its rate, times)."""

    def one(force, rate, angle):
        def slope(t, z):
            return z[1], force * np.cos(rate * t) - 0.4 * z[1] - np.sin(z[0])

        return integrated(slope, [angle, 0], times)

    return np.stack([one(*case) for case in zip(*inputs.values(), strict=True)])


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return stepped(tmp_path_factory.mktemp("pendulum"), PENDULUM, "data.cases=128")


@pytest.fixture(scope="module")
def tank(tmp_path_factory):
    return stepped(tmp_path_factory.mktemp("tank"), TANK, "data.cases=128")


def test_a_forced_pendulum_and_its_rate_are_right_on_grids_and_at_points(pendulum):
    op, times = opnet.load(pendulum.path), np.linspace(0, 12, 50)
    exact = swung(times)
    found = op.predict(SWINGS, grid={"t": times}, fields=["y", "y_t"])
    assert np.stack([found["y"], found["y_t"]], 1) == pytest.approx(exact, abs=2e-5)
    assert op.predict(SWINGS, points={"t": times})["y"] == pytest.approx(found["y"], abs=1e-12)
    own = op.predict(SWINGS, points={"t": np.stack([times[:25], times[25:]])})["y"]
    assert own == pytest.approx(np.stack([found["y"][0, :25], found["y"][1, 25:]]), abs=1e-12)
    assert pendulum.metrics["status"] == "finished"
    assert pendulum.metrics["residual"] < 1e-3


def test_gradients_pass_through_the_rollout(pendulum):
    inputs = {name: torch.tensor(values, requires_grad=True) for name, values in SWINGS.items()}
    opnet.load(pendulum.path).predict(inputs, grid={"t": [11.0]})["y"].sum().backward()
    for name, values in SWINGS.items():
        up, down = (swung([11.0], SWINGS | {name: values + step})[:, 0, 0] for step in (1e-4, -1e-4))
        assert inputs[name].grad.numpy() == pytest.approx((up - down) / 2e-4, abs=1e-3)


def test_later_times_are_answered_as_far_as_their_error_was_measured(pendulum):
    op, times = opnet.load(pendulum.path), np.linspace(12, 24, 20)
    assert op.predict(SWINGS, grid={"t": times})["y"] == pytest.approx(swung(times)[:, 0], abs=1e-4)
    assert "up to t = 24" in " ".join(pendulum.metrics["notes"])
    with pytest.raises(Outside, match="measured"):
        op.predict(SWINGS, grid={"t": [40.0]})
    anyway = op.predict(SWINGS, points={"t": [[40.0], [40.0]]}, allow_outside=True)["y"]
    assert anyway == pytest.approx(swung([40.0])[:, 0], abs=1e-3)


def test_a_rollout_that_leaves_what_it_learned_gives_no_number(pendulum):
    driven = SWINGS | {"F": np.array([0.2, 3.0])}
    found = opnet.load(pendulum.path).predict(driven, grid={"t": [12.0]}, allow_outside=True)["y"]
    assert np.isnan(found[:, 0]).tolist() == [False, True]


def test_an_input_over_time_drives_a_state_and_an_algebraic_output(tank):
    op, times = opnet.load(tank.path), np.linspace(0, 10, 41)
    inputs = {"f": 0.4 * np.sin(0.9 * op.sensors["f"]["t"])[None], "k": np.array([1.2])}
    (level,) = integrated(lambda t, y: 0.4 * np.sin(0.9 * t) - 1.2 * y - y**3, [0.0], times)
    found = op.predict(inputs, grid={"t": times})
    assert found["y"][0] == pytest.approx(level, abs=1e-5)
    assert found["q"][0] == pytest.approx(1.2 * level + level**3, abs=2e-5)
    with pytest.raises(Outside):
        op.predict(inputs, grid={"t": [10.5]})


@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_an_exported_stepper_takes_any_number_of_cases_and_points(tank, tmp_path, suffix):
    runtime = pytest.importorskip("onnxruntime") if suffix == "onnx" else None
    op, path = opnet.load(tank.path), tmp_path / f"tank.{suffix}"
    assert cli("export", tank.path, "-o", path).exit_code == 0
    program = runtime.InferenceSession(path) if runtime else torch.export.load(path).module()
    for cases, count in ((1, 1), (4, 7)):
        sizes, times = np.linspace(0.2, 0.4, cases), np.linspace(10, 0, count)
        inputs = {"f": np.outer(sizes, np.sin(op.sensors["f"]["t"])), "k": 1 + sizes}
        given = inputs | {"points": times[:, None]}
        if runtime:
            (found,) = program.run(["q"], given)
        else:
            found = program(**{name: torch.tensor(own) for name, own in given.items()})["q"].numpy()
        assert found == pytest.approx(op.predict(inputs, points={"t": times})["q"], abs=1e-10)


def test_a_short_record_teaches_a_rod_its_later_times_and_its_slopes(tmp_path):
    run = stepped(tmp_path, ROD, "data.record_end=4", "data.cases=64")
    assert run.metrics["extrapolation"] < 1e-3
    inputs = {"a": np.array([0.7]), "w": np.array([1.6])}
    t, x = np.linspace(0, 6, 13), np.linspace(0, np.pi, 9)
    found = opnet.load(run.path).predict(inputs, grid={"t": t, "x": x}, fields=["u", "u_xt"])
    assert found["u"][0] == pytest.approx(0.7 * np.outer(np.sin(1.6 * t), np.cos(x)), abs=1e-3)
    assert found["u_xt"][0] == pytest.approx(-1.12 * np.outer(np.cos(1.6 * t), np.sin(x)), abs=5e-3)


def test_a_plucked_string_is_followed_to_twice_its_record_by_a_linear_step(tmp_path):
    run = train(tmp_path / "run", "problem=wave", "model=stepper", "data.test_cases=4")
    op, t = opnet.load(run.path), np.linspace(0.3, 0.5, 5)
    x = op.sensors["a"]["x"]
    found = op.predict({"a": 0.1 * np.sin(3 * np.pi * x)[None]}, grid={"x": x, "t": t})["u"][0]
    assert found == pytest.approx(0.1 * np.outer(np.sin(3 * np.pi * x), np.cos(3 * np.pi * t)), abs=1e-6)


def test_no_solved_value_past_the_record_enters_the_fit(tmp_path, monkeypatch):
    solve, latest = Supply.solve, []

    def watched(supply, sample):
        solution = solve(supply, sample)

        def fields(points, wanted):
            latest.append(float(points.coords[0].max()))
            return solution.fields(points, wanted)

        return replace(solution, fields=fields)

    monkeypatch.setattr(Supply, "solve", watched)
    overrides = ("model=stepper", "data.record_end=5", "data.cases=16", "tolerance=1e-2")
    operator = selected(written(tmp_path, TANK), *overrides)[1].operator
    assert (max(latest), operator.horizon) == (5, 10)


def test_known_terms_that_vary_in_time_are_read_whole_and_between_sensors():
    text = """
    domain: {x: [0, 1], t: [0, 50]}
    inputs:
      g: {over: [t], sensors: 501, family: gaussian_process, length: 1}
      k: {range: [1, 2]}
      w: {range: [1, 2]}
      a: {range: [1, 2]}
    outputs: [u]
    equations: ['u_t = k * u_xx + x * cos(w * t)', 'u(0, t) = exp(g_t(t))', 'u(1, t) = 0', 'u(x, 0) = a * x']
    """
    problem = read_problem(yaml.safe_load(text))
    dynamics = read_dynamics(problem)
    assert (dynamics.initial, dynamics.steady) == (["a"], ["k"])
    assert read_dynamics(read_problem(yaml.safe_load(text.replace("u(x, 0)", "u(x, 50)")))) is None
    sensors = {"g": problem.signature.sensors["g"]}
    forcing = Forcing(
        list(map(to_plain, dynamics.forcing)), sensors, 1, torch.arange(100.0).double() / 2, 0.5
    )
    inputs = {"g": torch.tensor([sensors["g"]["t"]], dtype=torch.float64).sin(), "w": torch.tensor([1.5])}
    source, face = (term[:, 0, :, 0] for term in forcing(inputs, 100))
    assert source == pytest.approx(torch.cos(1.5 * forcing.times), abs=1e-12)
    assert face == pytest.approx(forcing.times.cos().exp(), abs=1e-5)


@pytest.mark.parametrize(
    ("text", "overrides", "suits"),
    [
        (PENDULUM, [], True),
        (PENDULUM, ["steps=100"], False),
        (TANK.replace("k * y + y**3", "y").replace("  k: {range: [1, 2]}\n", ""), [], False),
    ],
    ids=["a nonlinear evolution", "a network was asked for", "affine"],
)
def test_auto_tries_it_only_where_it_can_win(tmp_path, text, overrides, suits):
    typed = [written(tmp_path, text), *overrides]
    choices = Choices(compose(typed), typed)
    assert bool(Stepper.suits(choices, analyse(choices))) == suits


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    np.savez(
        tmp_path / "cases.npz", a=np.arange(9.0), t=np.arange(5.0), u=np.random.default_rng(0).random((9, 5))
    )
    stored = [
        "problem=dataset",
        f"data.train={tmp_path / 'cases.npz'}",
        "data.inputs=[a]",
        "data.outputs=[u]",
    ]
    for overrides, cause in [
        (stored, "no coordinate called t"),
        (["problem=antiderivative"], "needs an evolution"),
        ([written(tmp_path, TANK), "loss=physics"], "loss=physics"),
    ]:
        with pytest.raises(UserError, match=cause):
            selected(*overrides, "model=stepper")
