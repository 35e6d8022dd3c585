"""Training on an accelerator: on a GPU where there is one, and always on a simulated device."""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import simulated_device
import torch
from serving_runs import cli, selected, train
from test_combinations import PROBLEMS

import opnet
from opnet.fit.loop import GradientDescent, Loop

LAYERED = """
    domain: {x: [0, 1]}
    constants: {c: {guess: 1}}
    inputs: {f: {over: [x], sensors: 9}}
    outputs: [u]
    equations: ["(1 + step(x - 0.5)) * u_x = c * f", "u(0) = 0"]"""
TRANSFORMED = """
    domain: {x: [0, 1]}
    inputs: {k: {over: [x], sensors: 9, family: gaussian_process, length: 0.5, transform: v - min(v) + 1}}
    outputs: [u]
    equations: ["k * u_x = 1", "u(0) = 0"]"""
STORED = "dataset data.train=fields.npz data.inputs=[f] data.outputs=[u]"
SOAP = "opnet.fit.soap.Soap"
RUNS = [
    "rod loss=hybrid",
    "rod loss=data model=pod model.branch=network",
    "rod loss=hybrid model=separable features=fourier loss.draw=record",
    "rod loss=data model=stacked",
    "rod loss=hybrid model=fno model.depth=1",
    "rod loss=physics model=fused constraint=soft",
    "nonlinear_ring loss=hybrid",
    "nonlinear_ring loss=physics model=modulated",
    "transformed loss=physics",
    "one_beam model=deeponet dtype=float64",
    "layered data.train=measured.npz model=separable",
    f"{STORED} model.branch=network",
    f"{STORED} model.branch=convolution",
    "dataset data.train=mesh.npz data.inputs=[f] data.outputs=[u] data.coords=[X] model.branch=network",
]


@contextlib.contextmanager
def waiting_forbidden_on_cuda():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["simulated", "cuda"])
def device(request, monkeypatch):
    """The device, and a context in which the host must not wait for it."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("There is no GPU.")
        yield torch.device("cuda"), waiting_forbidden_on_cuda
        return

    @contextlib.contextmanager
    def waiting_forbidden():
        waits.clear()
        yield
        assert not waits

    monkeypatch.setattr("opnet.planning.devices.accelerators", lambda: ["meta"])
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None)
    with simulated_device.simulated() as waits:
        yield simulated_device.DEVICE, waiting_forbidden


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {**PROBLEMS, "layered": LAYERED, "transformed": TRANSFORMED}.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    x, levels = np.linspace(0, 1, 9), np.random.default_rng(0).uniform(1, 2, (12, 1))
    np.savez("measured.npz", x=x, f=levels + 0 * x, u=2 * levels * np.minimum(x, 0.25 + x / 2))
    fields = np.random.default_rng(0).normal(size=(24, 8, 8))
    np.savez("fields.npz", f=fields, u=np.tanh(fields.cumsum(1)))

    np.savez("mesh.npz", f=fields[:, 0], u=np.tanh(fields[:, :3].reshape(24, -1)), X=fields[:, 7, :2])

    def overrides(run):
        problem, *typed = run.split()
        return [f"problem={problem}{'.yaml' * (problem != 'dataset')}", *typed, "data.test_cases=2"]

    return overrides


@pytest.fixture
def experiment(request, overrides):
    typed = [*overrides(request.param), "optimizer=adam", "steps=100"]
    return selected(*typed)


@pytest.mark.parametrize("experiment", RUNS, indirect=True)
def test_a_step_never_waits_for_the_device(experiment, device):
    (place, waiting_forbidden), (facts, candidate) = device, experiment
    fitter = GradientDescent(candidate.plan, facts.problem, candidate.train, 0, trust=False)
    loop = fitter.loop(candidate.operator.to(place))
    loop.advance()  # the first step copies the fixed tables over
    with waiting_forbidden():
        losses = loop.advance()
    assert losses["total"].device.type == place.type and 0 < float(losses["total"]) < np.inf


@pytest.fixture
def begun_on_the_cpu(request, overrides, tmp_path):
    with mock.patch("opnet.planning.devices.accelerators", list):
        return train(tmp_path / "run", *overrides(request.param), "steps=3").path


@pytest.mark.parametrize(
    "begun_on_the_cpu",
    ["rod loss=hybrid", "nonlinear_ring loss=physics", f"{STORED} model.branch=network"],
    indirect=True,
)
def test_a_run_moves_between_devices(begun_on_the_cpu, device):
    folder, place = begun_on_the_cpu, str(device[0])
    with mock.patch.object(Loop, "advance", autospec=True, side_effect=Loop.advance) as advance:
        assert cli("resume", folder, "steps=5").exit_code == 0
    assert [call.args[0].weights[0].device.type for call in advance.call_args_list] == [place] * 2
    here, there = opnet.load(folder), opnet.load(folder, device=place)
    inputs = {name: np.ones((2, *map(len, sensors.values()))) for name, sensors in here.sensors.items()}
    answers = [op.predict(inputs, allow_outside=True)["u"] for op in (here, there)]
    np.testing.assert_allclose(*answers, rtol=1e-4, atol=1e-5)


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr("opnet.planning.devices.accelerators", lambda: ["meta"])
    with simulated_device.simulated(like_mps=True):
        yield


@pytest.mark.parametrize("experiment", [run for run in RUNS if "float64" not in run], indirect=True)
def test_a_step_needs_neither_float64_nor_factorisations_on_the_device(experiment, mps):
    facts, candidate = experiment
    plan = replace(
        candidate.plan, recipe=replace(candidate.plan.recipe, optimizer=SOAP, options={"refresh": 1})
    )
    fitter = GradientDescent(plan, facts.problem, candidate.train, 0, trust=False)
    operator = candidate.operator.float().to(simulated_device.DEVICE)
    assert 0 < list(fitter.fit(operator, {"steps": 2}))[-1].losses["total"] < np.inf


@pytest.mark.parametrize(("dtype", "place"), [("float32", "meta"), ("float64", "cpu")])
def test_a_whole_run_on_a_device_without_float64(dtype, place, overrides, tmp_path, monkeypatch):
    typed = [*overrides("rod loss=hybrid"), "steps=21", f"dtype={dtype}"]
    here = train(tmp_path / "here", *typed, "device=cpu").metrics
    monkeypatch.setattr("opnet.planning.devices.accelerators", lambda: ["meta"])
    with (
        simulated_device.simulated(like_mps=True),
        mock.patch.object(Loop, "advance", autospec=True, side_effect=Loop.advance) as advance,
    ):
        there = train(tmp_path / "there", *typed).metrics
    assert {call.args[0].preconditioner.step.device.type for call in advance.call_args_list} == {place}
    assert there["interpolation"] == pytest.approx(here["interpolation"], rel=0.05)


def test_the_simulated_device_is_as_strict_as_a_gpu():
    with simulated_device.simulated() as waits:
        there = torch.ones(3, device=simulated_device.DEVICE)
        assert (2 * there).device == there.device and not waits
        assert float(there.sum()) == 3 and there.new_tensor([1.0]).is_meta and len(waits) == 2
        with pytest.raises(AssertionError, match="mixes devices"):
            there + torch.ones(3)
