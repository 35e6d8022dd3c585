"""model=stepper on recorded trajectories, against exact solutions and SciPy's."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.signal import lfilter
from serving_runs import cli, selected, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import opnet
from benchmarks.trajectories import march
from opnet.errors import UserError
from opnet.fields import Points
from opnet.report.metrics import answer
from opnet.runs.refusals import Outside

K = np.pi * np.arange(1, 4)


def stored(folder, inputs, coords, **arrays):
    np.savez(folder / "cases.npz", **arrays)
    named = [f"data.inputs=[{inputs}]"] if inputs else []
    return [
        "problem=dataset",
        f"data.train={folder / 'cases.npz'}",
        "data.outputs=[u]",
        *named,
        f"data.coords=[{coords}]",
    ]


def string(amplitudes, t, x):
    return np.einsum("ck,kt,kx->ctx", amplitudes, np.cos(np.outer(K, t)), np.sin(np.outer(K, x)))


def miss(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth)


def exported(run, path, inputs, points):
    assert cli("export", run.path, "-o", path).exit_code == 0
    given = inputs | {"points": np.stack(list(points.values()), axis=1)}
    return torch.export.load(path).module()(**{k: torch.tensor(v) for k, v in given.items()})["u"].numpy()


def test_a_linear_step_answers_between_the_times_and_as_far_past_them_as_were_held_back(tmp_path):
    t, x = np.linspace(0, 1.15, 24), np.linspace(0, 1, 41)
    u = string(np.random.default_rng(0).normal(size=(30, 3)), t, x)
    run = train(tmp_path / "run", *stored(tmp_path, "", "t,x", u=u, t=t, x=x), "model=stepper")
    assert run.metrics["route"] == "stepper/linear"
    op, amplitudes = opnet.load(run.path), np.array([[0.5, -0.4, 0.3]])
    start, times, places = (
        string(amplitudes, [0], x)[:, 0],
        np.linspace(0.03, 1.55, 9),
        np.linspace(0.01, 0.99, 7),
    )
    found = op.predict({"u0": start}, grid={"t": times, "x": places}, fields=["u", "u_t"])
    assert miss(found["u"], string(amplitudes, times, places)) < 1e-5
    slopes = (string(amplitudes, times + 1e-6, places) - string(amplitudes, times - 1e-6, places)) / 2e-6
    assert miss(found["u_t"], slopes) < 1e-4
    with pytest.raises(Outside, match=r"error was measured, 0 to 1\.55"):
        op.predict({"u0": start}, grid={"t": [1.6], "x": places})
    points = {"t": times[:7], "x": places}
    found = exported(run, tmp_path / "string.pt2", {"u0": start}, points)
    assert found == pytest.approx(op.predict({"u0": start}, points=points)["u"], abs=1e-9)


def test_whole_trajectories_carry_a_noisy_record_to_twice_its_length(tmp_path):
    settings = ["problem=wave", "loss=data", "model=stepper", "data.noise=0.01", "data.test_cases=8"]
    # The best fit to single steps misses by 2.2%.
    assert train(tmp_path / "run", *settings).metrics["extrapolation"] < 0.019


def test_nothing_after_the_record_reaches_the_step(tmp_path):
    t, x = np.linspace(0, 1.1, 12), np.linspace(0, 1, 9)
    u, answers = string(np.random.default_rng(0).normal(size=(20, 3)), t, x), []
    for later in (u[:, 8:], -u[:, 8:]):
        settings = stored(tmp_path, "", "t,x", u=np.concatenate([u[:, :8], later], axis=1), t=t, x=x)
        operator = selected(*settings, "model=stepper", "data.record_end=0.7")[1].operator
        points = Points((torch.tensor(t), torch.tensor(x)), grid=True)
        answers.append(answer(operator, {"u0": torch.tensor(u[:, 0])}, points)["u"])
    assert torch.equal(*answers) and miss(answers[0].numpy(), u) < 1e-6


def test_one_run_on_a_mesh_is_split_in_time(tmp_path):
    nodes, t = np.random.default_rng(0).random((60, 2)), np.arange(30.0)
    u = 2 + np.sin(3 * nodes[:, 0] - 0.7 * t[:, None]) + 0.9 ** t[:, None] * nodes[:, 1] ** 2
    settings = stored(tmp_path, "", "X,t", u=u, t=t, X=nodes)
    run = train(tmp_path / "run", *settings)
    assert (run.metrics["status"], run.metrics["record_end"]) == ("finished", 19)
    assert run.metrics["interpolation"] is None and run.metrics["extrapolation"] < 1e-6
    points = {"x": nodes[:, 0], "y": nodes[:, 1], "t": np.full(60, 28.5)}
    truth = 2 + np.sin(3 * nodes[:, 0] - 0.7 * 28.5) + 0.9**28.5 * nodes[:, 1] ** 2
    assert miss(opnet.load(run.path).predict({}, points=points)["u"][0], truth) < 1e-5
    with pytest.raises(UserError, match="cannot learn from one run"):
        selected(*settings, "model=pod")


def test_one_run_is_forecast_from_its_last_times_once_it_has_settled_on_a_cycle(tmp_path):
    t, x = np.linspace(0, 60, 120), np.linspace(0, 1, 7)
    radius = (1 + 2500 * np.exp(-t / 2)) ** -0.5  # the normal form of a Hopf bifurcation
    u = radius[:, None] * np.cos(t[:, None] + 7 * x) + radius[:, None] ** 2 * x
    run = train(tmp_path / "run", *stored(tmp_path, "", "t,x", u=u, t=t, x=x))
    assert run.metrics["status"] == "finished" and "learned from t = " in run.metrics["notes"][0]
    found = opnet.load(run.path).predict({}, grid={"t": t, "x": x})["u"][0]
    assert miss(found[:80], u[:80]) < 1e-5 and miss(found[80:], u[80:]) < 1e-5
    points = {"t": t[[5, 100]], "x": x[[2, 3]]}
    assert np.allclose(exported(run, tmp_path / "run.pt2", {}, points), found[[5, 100], [2, 3]])


def test_a_forecast_that_is_no_better_than_the_last_recorded_time_is_inaccurate(tmp_path):
    t, x = np.arange(30.0), np.linspace(0, 1, 7)
    u = 5 * x + np.sin(3 * x) * np.clip(t - 20, 0, None)[:, None] / 10 + 0.5 ** t[:, None]
    run = train(tmp_path / "run", *stored(tmp_path, "", "t,x", u=u, t=t, x=x))
    assert run.metrics["status"] == "inaccurate" and "repeating the record's last" in run.metrics["verdict"]


def test_a_few_forced_runs_fix_the_start_of_a_linear_system(tmp_path):
    forcings, t = np.random.default_rng(0).normal(size=(22, 100)), np.arange(100) / 4
    responses = lfilter([0, 1], [1, -1.5, 0.7], forcings)
    settings = stored(tmp_path, "f", "t", f=forcings[:20], u=responses[:20], t=t)
    operator = selected(*settings, "model=stepper", "model.branch=linear")[1].operator
    found = answer(operator, {"f": torch.tensor(forcings[20:])}, Points((torch.tensor(t),), grid=True))
    assert miss(found["u"].numpy(), responses[20:]) < 1e-6


def test_a_log_of_one_forced_run_is_continued_by_its_later_forcing(tmp_path):
    forcings = np.random.default_rng(0).normal(size=(2, 60))
    responses, t = lfilter([0, 1], [1, 0.5, 0.3], forcings), np.arange(60) / 4
    rows = np.column_stack([t, forcings[0], responses[0]])
    np.savetxt(tmp_path / "log.csv", rows, delimiter=",", header="t,f,u", comments="")
    names = ["data.inputs=[f]", "data.outputs=[u]", "data.coords=[t]"]
    run = train(
        tmp_path / "run", "problem=dataset", f"data.train={tmp_path / 'log.csv'}", *names, "model=stepper"
    )
    assert run.metrics["extrapolation"] < 1e-2
    op = opnet.load(run.path)
    assert miss(op.predict({"f": forcings[:1]}, grid={"t": t})["u"], responses[:1]) < 1e-2
    with pytest.raises(Outside, match="between the data's points"):
        op.predict({"f": forcings[:1]}, grid={"t": t[-1:] - 0.1})
    with pytest.raises(Outside, match="outside what this operator was trained on"):
        op.predict({"f": forcings[1:]})


@pytest.fixture(scope="module")
def pendulums():
    """Forcing histories, a parameter, and a velocity that is not recorded."""
    random, t = np.random.default_rng(0), np.linspace(0, 12, 49)
    sizes, k = 0.3 * random.normal(size=(40, 3)), random.uniform(1, 2, 40)

    def force(time):
        return sizes @ np.sin(np.outer([0.6, 1.1, 1.7], time))

    def slopes(time, y):
        return np.concatenate([y[40:], force(time)[:, 0] - 0.5 * y[40:] - k * np.sin(y[:40])])

    return {
        "u": solve_ivp(slopes, (0, 12), np.zeros(80), t_eval=t, rtol=1e-8).y[:40],
        "f": force(t),
        "k": k,
        "t": t,
    }


def test_auto_takes_a_nonlinear_step_for_a_forced_pendulum(tmp_path, pendulums):
    run = train(tmp_path / "run", *stored(tmp_path, "f,k", "t", **pendulums))
    assert run.metrics["route"] == "stepper/polynomial" and run.metrics["interpolation"] < 2e-3


def test_a_network_step_gives_curves_and_trains_on(tmp_path, pendulums):
    settings = [*stored(tmp_path, "f,k", "t", **pendulums), "model=stepper", "model.branch=network"]
    run = train(tmp_path / "run", *settings, "steps=200")
    assert run.metrics["interpolation"] < 0.05
    assert cli("resume", run.path, "steps=220").exit_code == 0
    assert opnet.load(run.path).run.training["step"] == 220
    curves = EventAccumulator(str(next(run.path.rglob("events.*")).parent)).Reload().Scalars("loss/data")
    assert curves[-1].step == 220 and curves[-1].value < curves[0].value / 3


def test_a_fourier_step_learns_a_front_with_a_parameter_and_refuses_a_rollout_that_blows_up(tmp_path):
    random, x, t, k = (
        np.random.default_rng(0),
        np.arange(24) / 24,
        np.arange(1, 7) / 10,
        2 * np.pi * np.arange(13),
    )
    start = 0.3 * np.fft.irfft(12 * random.normal(size=(40, 4, 2)) @ [1, 1j], 24)
    rate = random.uniform(2, 4, 40)

    def reaction(spectra):
        u = np.fft.irfft(spectra)
        return np.fft.rfft(rate[:, None] * (u - u**3))

    u = np.fft.irfft(march(np.fft.rfft(start), -0.005 * k**2, reaction, t, 4))
    settings = stored(tmp_path, "a,rate", "t,x", a=start, rate=rate, u=u, t=t, x=x)
    run = train(
        tmp_path / "run",
        *settings,
        "model=stepper",
        "model.branch=fourier",
        "steps=250",
    )
    assert run.metrics["interpolation"] < 0.04
    op, inputs = opnet.load(run.path), {"a": start[:3].astype("f4"), "rate": rate[:3].astype("f4")}
    points = {"t": np.array([0.1, 0.33, 0.6], "f4"), "x": np.array([0.5, 0.02, 0.9], "f4")}
    found = op.predict(inputs, points=points)["u"]
    assert exported(run, tmp_path / "front.pt2", inputs, points) == pytest.approx(found, abs=1e-5)
    op.run.operator.branch.step.advance.change.mul_(1000)
    with pytest.raises(Outside, match="no finite answer"):
        op.predict(inputs)


def test_uneven_times_are_refused_by_name_and_left_to_other_models(tmp_path):
    t = np.linspace(0, 1, 9) ** 2
    a = np.linspace(1, 2, 12)
    settings = stored(tmp_path, "a", "t", a=a, u=np.exp(-np.outer(a, t)), t=t)
    with pytest.raises(UserError, match="not evenly spaced"):
        selected(*settings, "model=stepper")
    assert selected(*settings)[1].name.startswith("pod")


def test_auto_drops_a_step_whose_trial_is_far_behind(tmp_path):
    """Each time is a smooth function of the inputs, but says little about the next."""
    random, t = np.random.default_rng(0), np.arange(12.0)
    a = random.uniform(-1, 1, (60, 14))
    u = a @ random.normal(size=(14, 12)) + 0.1 * a[:, :12] ** 3
    assert selected(*stored(tmp_path, "a", "t", a=a, u=u, t=t))[1].name.startswith("pod")
