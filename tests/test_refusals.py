"""A run fitted to data answers only where its error is known, and so does the file exported from it."""

import json

import numpy as np
import pytest
import torch
from serving_runs import cli, train

import opnet
from opnet.data.cases import Observations
from opnet.fields import Points
from opnet.runs.coverage.clouds import region
from opnet.runs.refusals import Outside

A = np.random.default_rng(0).uniform(1, 2, 40)
FINE = np.linspace(0, 1, 101)


def fitted(folder, inputs, coords, u, *settings):
    np.savez(folder / "d.npz", **inputs, **coords, u=u)
    names = [f"data.inputs=[{','.join(inputs)}]", "data.outputs=[u]", f"data.coords=[{','.join(coords)}]"]
    run = train(folder / "run", "problem=dataset", f"data.train={folder / 'd.npz'}", *names, *settings)
    return opnet.load(run.path), run.metrics


def error(found, true):
    return np.linalg.norm(found - true) / np.linalg.norm(true)


def polar(r, angle):
    return np.stack([(r * np.cos(angle)).ravel(), (r * np.sin(angle)).ravel()], axis=1)


def ring(radii, angles):
    return polar(*np.meshgrid(radii, np.linspace(0, 2 * np.pi, angles, endpoint=False)))


def random_ring(count, seed=0):
    random = np.random.default_rng(seed)
    return polar(np.sqrt(random.uniform(0.25, 1, count)), random.uniform(0, 2 * np.pi, count))


def inside(nodes, asked, ends=(-1.0, 1.0)):
    """`nodes` are (count, coordinates), or have a first axis of cases."""
    nodes = torch.tensor(nodes).reshape(-1, *nodes.shape[-2:])
    cases = Observations({}, Points(nodes.unbind(-1), False), {"u": nodes[..., 0]})
    covered = torch.ones(len(asked), dtype=torch.bool)
    for cloud in region(cases, torch.tensor([ends] * nodes.shape[-1], dtype=torch.float64)):
        covered &= cloud.covers(torch.tensor(asked)[:, cloud.axes])
    return covered


@pytest.mark.parametrize(
    "nodes",
    [
        random_ring(800),
        ring(np.linspace(0.5, 1, 12), 100),
        ring(0.5 + 0.5 * np.linspace(0, 1, 60) ** 3, 80),
        np.stack([random_ring(200, seed) for seed in range(30)]),
    ],
    ids=["random", "even", "boundary layer", "each case's own"],
)
def test_a_ring_of_points_covers_the_ring_and_neither_its_hole_nor_the_corners(nodes):
    assert inside(nodes, ring(np.linspace(0.5, 1, 21), 157)).all()
    assert not inside(nodes, ring([0, 0.1, 0.15, 1.4], 40)).any()


@pytest.mark.parametrize(("count", "dimensions"), [(60, 1), (100, 2), (2000, 2), (500, 3), (1000, 4)])
def test_random_points_in_a_box_cover_all_of_it(count, dimensions):
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 7)] * dimensions), axis=-1).reshape(-1, dimensions)
    for seed in range(5):
        assert inside(np.random.default_rng(seed).uniform(-1, 1, (count, dimensions)), grid).all()


def test_a_mesh_at_several_times_keeps_its_hole_between_them():
    mesh = ring(np.linspace(0.5, 1, 8), 60)
    nodes = np.concatenate([np.c_[mesh, np.full(len(mesh), t)] for t in (-1, 0, 1)])
    assert inside(nodes, np.array([[0.7, 0.1, 0.5], [0.1, 0.1, 0.5]])).tolist() == [True, False]


def test_a_mesh_is_answered_in_its_body_and_its_export_gives_nan_elsewhere(tmp_path):
    nodes = random_ring(800)
    op, _ = fitted(tmp_path, {"a": A}, {"X": nodes}, np.outer(A, np.log(np.hypot(*nodes.T))))
    found = op.predict({"a": 1.5}, points={"x": 0.75, "y": 0}, fields=["u", "u_x"])
    assert [found["u"].item(), found["u_x"].item()] == pytest.approx([1.5 * np.log(0.75), 2], rel=0.01)
    for place in (0, 0.95):
        with pytest.raises(Outside, match="in a hole of the data's points, or outside them"):
            op.predict({"a": 1.5}, points={"x": place, "y": place})

    like = op.run.operator.like
    asked = {"a": like.new_tensor([1.5, 2.1]), "points": like.new_tensor([[0.75, 0], [0, 0], [0, 1.1]])}
    assert cli("export", tmp_path / "run", "-o", tmp_path / "u.pt2").exit_code == 0
    u = torch.export.load(tmp_path / "u.pt2").module()(**asked)["u"]
    assert u[0, 0] == pytest.approx(found["u"].item(), rel=1e-5) and u.isnan().sum() == 5
    assert cli("export", tmp_path / "run", "-o", tmp_path / "u.pt2", "--allow-outside").exit_code == 0
    assert torch.export.load(tmp_path / "u.pt2").module()(**asked)["u"].isfinite().all()


def test_the_ends_of_a_record_in_unix_time_are_kept_to_a_share_of_its_span(tmp_path):
    t = np.arange(61.0)
    op, _ = fitted(tmp_path, {"a": A}, {"t": 1.7e9 + t}, np.outer(A, np.sin(t / 10)))
    found = op.predict({"a": 1.5}, {"t": [1.7e9 + 30.5, 1.7e9 + 60]})["u"][0]
    assert found == pytest.approx(1.5 * np.sin([3.05, 6]), abs=1e-4)
    with pytest.raises(Outside, match=r"t = 1700000060\.1 is 0\.09\d+ outside the domain"):
        op.predict({"a": 1.5}, {"t": [1.7e9 + 60.1]})


def test_only_the_coarse_axis_is_refused_between_its_points(tmp_path):
    x, t = np.linspace(0, 1, 41), np.linspace(0, 1, 7)

    def law(x, t):
        return np.outer(np.sin(3 * x), np.cos(14 * np.asarray(t)))

    op, metrics = fitted(tmp_path, {"a": A}, {"x": x, "t": t}, A[:, None, None] * law(x, t))
    found = op.predict({"a": 1.5}, {"x": FINE, "t": t.round(4)}, fields=["u", "u_xx"])
    assert error(found["u"], 1.5 * law(FINE, t)) < 1e-3 and error(found["u_xx"], -13.5 * law(FINE, t)) < 0.01
    for question in ({"grid": {"x": x, "t": [0.25]}}, {"fields": ["u_t"]}):
        with pytest.raises(Outside, match=r"too far apart|too coarse"):
            op.predict({"a": 1.5}, **question)
    true = error(op.predict({"a": 1.5}, {"x": x, "t": FINE}, allow_outside=True)["u"], 1.5 * law(x, FINE))
    assert true / 3 < metrics["between_points"]["u"]["t"] < 4 * true
    assert metrics["between_points"]["u"]["x"] < 1e-4


def test_derivatives_of_noisy_data_are_refused_from_the_order_at_which_they_are_wrong(tmp_path):
    x = np.linspace(0, 1, 101)
    noise = 5e-4 * np.random.default_rng(1).normal(size=(len(A), len(x)))
    op, metrics = fitted(tmp_path, {"a": A}, {"x": x}, np.outer(A, np.sin(np.pi * x)) + noise)
    assert error(op.predict({"a": 1.5}, fields="u_x")["u_x"], 1.5 * np.pi * np.cos(np.pi * x)) < 0.01
    with pytest.raises(Outside, match="u_xx, a derivative of order 2: its error is about"):
        op.predict({"a": 1.5}, fields="u_xx")
    found = op.predict({"a": 1.5}, fields="u_xx", allow_outside=True)["u_xx"]
    true = error(found, -1.5 * np.pi**2 * np.sin(np.pi * x))
    assert true / 3 < metrics["derivatives"]["u_xx"] < 3 * true


@pytest.mark.parametrize(
    ("levels", "power", "bridged"), [([1, 3], -3, False), ([1, 2, 3], -3, False), ([1, 2, 3], 1, True)]
)
def test_between_a_parameters_few_levels_only_a_smooth_law_is_answered(levels, power, bridged, tmp_path):
    h, q, x = np.repeat(levels, 20).astype(float), np.resize(A, 20 * len(levels)), np.linspace(0, 1, 11)
    op, metrics = fitted(tmp_path, {"h": h, "q": q}, {"x": x}, np.outer(q * h**power, x**2))
    assert op.predict({"h": 1, "q": 1.5}, {"x": [1]})["u"].item() == pytest.approx(1.5, rel=0.01)
    assert bool(metrics["refused"]) != bridged
    if bridged:
        assert op.predict({"h": 1.5, "q": 1.5}, {"x": [1]})["u"].item() == pytest.approx(2.25, rel=0.01)
    else:
        with pytest.raises(Outside, match=f"no training case has h between 1 and {levels[1]}"):
            op.predict({"h": 1.5, "q": 1.5})


@pytest.mark.parametrize("status", ["inaccurate", "unverified", "failed", "interrupted"])
def test_a_run_that_did_not_finish_is_refused_with_its_cause(status, tmp_path):
    _, metrics = fitted(tmp_path, {"a": A}, {"x": FINE}, np.outer(A, FINE))
    ending = {"status": status, "error": "The cause."}
    (tmp_path / "run" / "metrics.json").write_text(json.dumps(metrics | ending))
    op = opnet.load(tmp_path / "run")
    with pytest.raises(Outside, match=f"(?s)'{status}'.*The cause"):
        op.predict({"a": 1.5})
    assert op.predict({"a": 1.5}, allow_outside=True)["u"][0] == pytest.approx(1.5 * FINE, abs=1e-5)
    refused = cli("export", tmp_path / "run", "-o", tmp_path / "u.pt2")
    assert refused.exit_code == 2 and "The cause" in refused.output and not (tmp_path / "u.pt2").exists()


def test_a_hole_that_moves_with_the_input_is_refused_where_it_is_in_that_case(tmp_path):
    radius, mesh = np.linspace(0.2, 0.6, 30), ring(np.linspace(0, 1, 16) + 1, 60)
    r = np.hypot(*mesh.T)
    stretched = radius[:, None] + (r - 1) * (1 - radius[:, None])
    op, _ = fitted(
        tmp_path, {"a": radius}, {"X": (stretched / r)[..., None] * mesh}, stretched - radius[:, None]
    )
    assert op.predict({"a": 0.25}, points={"x": 0.35, "y": 0})["u"].item() == pytest.approx(0.1, rel=0.02)
    with pytest.raises(Outside, match=r"In case 1, x = 0\.35, y = 0 is in a hole"):
        op.predict({"a": [0.25, 0.55]}, points={"x": 0.35, "y": 0})


def test_a_jump_that_stays_put_is_refused_only_beside_itself(tmp_path):
    op, _ = fitted(tmp_path, {"a": A}, {"x": FINE}, A[:, None] * (0.1 * FINE + (FINE > 0.205)))
    assert op.predict({"a": 1.5}, {"x": [0.2, 0.555]})["u"][0] == pytest.approx([0.03, 1.58325], rel=1e-3)
    with pytest.raises(Outside, match="too far apart"):
        op.predict({"a": 1.5}, {"x": [0.204]})


def test_a_run_on_a_solvers_own_points_gives_the_derivatives_of_a_thin_layer(tmp_path):
    (tmp_path / "layer.yaml").write_text(
        "domain: {x: [0, 1]}\ninputs: {k: {range: [100, 200]}}\noutputs: [u]\n"
        "equations: [u_xx = k**2 * u, u(0) = 1, u(1) = 0]\n"
    )
    op = opnet.load(train(tmp_path / "run", f"problem={tmp_path / 'layer.yaml'}", "loss=data").path)
    found = op.predict({"k": 150}, {"x": FINE / 20}, fields=["u_xx"])["u_xx"]
    assert error(found, 150**2 * np.exp(-150 * FINE / 20)) < 0.01


def test_an_obstacle_of_missing_values_in_a_grid_is_a_hole(tmp_path):
    x = np.linspace(-1, 1, 31)
    u = A[:, None, None] * np.where(np.hypot(x[:, None], x) < 0.4, np.nan, x[:, None] + x**2)
    op, _ = fitted(tmp_path, {"a": A}, {"x": x, "y": x}, u)
    assert op.predict({"a": 1.5}, points={"x": 0.41, "y": 0.1})["u"].item() == pytest.approx(0.63, rel=0.01)
    with pytest.raises(Outside, match="in a hole"):
        op.predict({"a": 1.5}, points={"x": 0.1, "y": 0.1})
