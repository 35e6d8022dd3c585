"""model=fno from end to end, on operators whose answers and derivatives are known in closed form."""

import numpy as np
import pytest
import torch
from serving_runs import cli, selected, train

import opnet
from opnet.data.extents import extents_of
from opnet.errors import UserError

SMALL = ["model=fno", "model.depth=2", "model.width=8"]
NUMBERS = 2 * np.pi * np.arange(1, 4)


def transported(count, cases=120, seed=0):
    """Waves on a unit ring, and at three times their shift at speed c and its slope."""
    generator, x, t = np.random.default_rng(seed), np.arange(count) / count, np.array([0.0, 0.05, 0.1])
    sizes, phases = generator.normal(size=(cases, 1, 1, 3)), generator.uniform(0, 7, (cases, 1, 1, 3))
    c = generator.uniform(0.5, 1, cases)
    angles = NUMBERS * (x - c[:, None, None] * t[:, None])[..., None] + phases
    u, slope = (sizes / NUMBERS * np.sin(angles)).sum(3), (sizes * np.cos(angles)).sum(3)
    return {"a": u[:, 0], "c": c, "u": u, "v": 300 + 2 * u, "slope": slope, "t": t, "x": x}


def error(found, truth):
    return np.linalg.norm(found - truth) / np.linalg.norm(truth - truth.mean())


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring")
    np.savez(folder / "ring.npz", **transported(16))
    data = [f"data.train={folder}/ring.npz", "data.inputs=[a,c]", "data.outputs=[u,v]", "data.coords=[t,x]"]
    return opnet.load(train(folder / "run", "problem=dataset", *data, *SMALL, "steps=300").path)


def test_it_learns_several_outputs_from_a_field_and_a_scalar_and_answers_between_points(ring):
    coarse, fine = transported(16, 8, seed=1), transported(48, 8, seed=1)
    inputs, grid = {"a": coarse["a"], "c": coarse["c"]}, {"t": fine["t"], "x": fine["x"][:-2]}
    found = ring.predict(inputs, grid, fields=["u", "v", "u_x"], allow_outside=True)
    for field, name in {"u": "u", "v": "v", "u_x": "slope"}.items():
        assert error(found[field], fine[name][..., :-2]) < 0.04


@pytest.mark.parametrize("count", [12, 40])
def test_an_input_on_another_grid_is_answered_on_that_grid(ring, count, tmp_path):
    cases = transported(count, 8, seed=1)
    inputs = {"a": cases["a"], "c": cases["c"]}
    found = ring.predict(inputs, allow_outside=True)["u"]
    assert error(found, cases["u"]) < 0.06
    for stations in ({}, {"x": cases["x"]}):
        np.savez(tmp_path / "new.npz", **inputs, **stations)
        output = tmp_path / f"answers{len(stations)}.npz"
        assert (
            cli("predict", ring.run.path, tmp_path / "new.npz", "-o", output, "--allow-outside").exit_code
            == 0
        )
        np.testing.assert_allclose(np.load(output)["u"], found, atol=1e-6)
        np.testing.assert_allclose(np.load(output)["x"], cases["x"], atol=1e-12)


def test_detail_between_the_sensors_averages_out(ring):
    """The shortest wave of the finer grid looks like a constant at the sensors."""
    cases = transported(32, 8, seed=1)
    rippled = cases["a"] + 0.05 * (-1) ** np.arange(32)
    fine, coarse = (
        ring.predict({"a": a, "c": cases["c"]}, allow_outside=True)["u"] for a in (rippled, rippled[:, ::2])
    )
    assert error(fine, cases["u"]) < 0.4 * error(coarse, cases["u"][..., ::2])


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 1), (0.5, 0.5), (1, 1)])
def test_the_walls_of_a_stored_grid_are_found_from_its_values(before, after):
    x = (np.arange(20) + before) / (19 + before + after)
    values = np.random.default_rng(0).normal(size=(50, 2)) @ np.sin(np.pi * np.outer([1, 2], x))
    assert extents_of({"x": x}, [values]).get("x", [x[0], x[-1]]) == pytest.approx([0, 1])


def test_an_exported_file_gives_the_same_answers(ring):
    onnxruntime = pytest.importorskip("onnxruntime")
    cases, file = transported(16, 2, seed=1), ring.run.path / "operator.onnx"
    given = {name: cases[name].astype(ring.run.operator.like.numpy().dtype) for name in "ac"}
    points = np.array([[0.02, 0.3], [0.1, 0.77], [0.0, 0.0]], dtype=given["a"].dtype)
    expected = ring.predict(given, points={"t": points[:, 0], "x": points[:, 1]}, allow_outside=True)["u"]
    assert cli("export", ring.run.path, "-o", file, "--allow-outside").exit_code == 0
    (found,) = onnxruntime.InferenceSession(file).run(["u"], given | {"points": points})
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_equations_alone_train_it_and_a_fixed_end_is_exact(tmp_path):
    settings = ["problem=antiderivative", "loss=physics", "data.test_cases=8", "model.grid=24", "steps=300"]
    run = train(tmp_path / "run", *settings, *SMALL)
    op = opnet.load(run.path)
    ((name, sensors),) = op.sensors.items()
    ((axis, x),) = sensors.items()
    (found,) = op.predict({name: np.cos(2 * x)[None]}, {axis: x}, allow_outside=True).values()
    assert found[0, 0] == 0 and error(found[0], np.sin(2 * x) / 2) < 0.05


def plates(folder, tilt):
    """Smooth fields on a square. Without a `tilt` they look alike in each of its mirrors."""
    waves = np.cos(np.pi * np.outer(np.arange(3), np.linspace(0, 1, 8)))
    a = np.einsum("cij,ix,jy->cxy", np.random.default_rng(0).normal(size=(200, 3, 3)), waves, waves)
    np.savez(folder / "plates.npz", a=a, u=np.tanh(3 * a) + tilt * np.linspace(0, 1, 8))
    return ["problem=dataset", f"data.train={folder}/plates.npz", "data.inputs=a", "data.outputs=u"]


@pytest.mark.parametrize(("tilt", "count"), [(0, 7), (2, 1)])
def test_training_uses_the_symmetries_that_the_cases_have(tmp_path, tilt, count):
    candidate = selected(*plates(tmp_path, tilt), *SMALL)[1]
    assert candidate.plan.decisions["symmetries"][0] == count


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    settings = [*plates(tmp_path, 0), *SMALL, "optimizer.step_size=15"]
    whole, broken = (train(tmp_path / str(steps), *settings, f"steps={steps}") for steps in (30, 20))
    assert cli("resume", broken.path, "steps=30").exit_code == 0
    first, second = (opnet.load(run.path).run.operator.state_dict() for run in (whole, broken))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_an_input_on_no_grid_is_refused_by_name(tmp_path):
    generator = np.random.default_rng(0)
    np.savez(tmp_path / "lists.npz", f=generator.normal(size=(20, 90)), u=generator.normal(size=(20, 12)))
    with pytest.raises(UserError, match="'f' has 90"):
        selected(
            "problem=dataset", f"data.train={tmp_path}/lists.npz", "data.inputs=f", "data.outputs=u", *SMALL
        )
