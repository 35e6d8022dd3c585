"""Names and positions count: a file that can be read two ways is read right, or refused with the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from serving_runs import cli, train
from test_data_layouts import load, load_arrays

import opnet
from opnet.data import copies, files, queries, stored
from opnet.data.cases import Observations, Signature
from opnet.errors import UserError
from opnet.fields import Points
from opnet.runs.questions import read_coordinates, read_inputs

RANDOM = np.random.default_rng(0)
X, C = np.linspace(0, 2, 9), RANDOM.normal(size=(20, 3))
CHEBYSHEV = 1 - np.cos(np.linspace(0, np.pi, 9))
NODES, TIMES = RANDOM.uniform(size=(30, 2)), np.linspace(0, 1, 6)


def parabolas(x):
    return C @ np.stack([np.ones_like(x), x, (x - 1) ** 2])


def planes(nodes):
    return C @ np.stack([np.ones(nodes.shape[:-1]), nodes[..., 0], nodes[..., 1]]).reshape(3, -1)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(text, name="new.csv"):
    Path(name).write_text(text)
    return Path(name)


def every_way(signature, arrays, **settings):
    """The input `a` at its sensors, as evaluate, predict from a file and predict from Python read it."""
    np.savez("new.npz", **arrays)
    yield stored.read_cases(
        Path("new.npz"), signature, {"inputs": ["a"], "outputs": ["u"], **settings}
    ).inputs["a"]
    yield queries.read_inputs(Path("new.npz"), signature)[0]["a"]
    yield read_inputs({name: own for name, own in arrays.items() if name != "u"}, signature, False)["a"]


@pytest.mark.parametrize("stations", [X[::-1], CHEBYSHEV, np.linspace(0, 2, 14)])
def test_an_input_follows_its_stations_whatever_their_name_and_count(tmp_path, stations):
    coords = {"x": "position"}
    signature, _ = load_arrays(tmp_path, {"a": parabolas(X), "position": X, "u": parabolas(X)}, coords=coords)
    new = {"a": parabolas(stations), "position": stations, "u": parabolas(stations)}
    for found in every_way(signature, new, coords=coords):
        np.testing.assert_allclose(found, parabolas(X), atol=1e-12)


def test_a_problems_sensors_are_not_the_files_stations_because_they_are_as_many(tmp_path):
    problem = Signature({"x": [0, 2]}, {"a": {"x": X.tolist()}}, ["u"])
    arrays = {"a": parabolas(CHEBYSHEV), "x": CHEBYSHEV, "u": parabolas(CHEBYSHEV)}
    for axes, at in [(None, X), ({"a": ["case", "sensor"]}, CHEBYSHEV)]:
        a = load_arrays(tmp_path, arrays, problem, axes=axes)[1].train.inputs["a"]
        assert torch.cdist(a, torch.from_numpy(parabolas(at))).amin(1).max() < 1e-6
    with pytest.raises(UserError, match="may lie at its sensors or at the file's x"):
        load_arrays(tmp_path, arrays | {"x": RANDOM.permutation(CHEBYSHEV)}, problem)


@pytest.mark.parametrize("offset", [0, 1e7])
def test_an_input_on_a_mesh_follows_its_nodes(tmp_path, offset):
    a = planes(NODES)
    signature, _ = load_arrays(tmp_path, {"a": a, "X": NODES + offset, "u": a}, coords=["X"])
    more = RANDOM.permutation(np.r_[NODES, [[0.5, 0.5]]])
    for nodes in (NODES[::-1], more):
        new = {"a": planes(nodes), "X": nodes + offset, "u": planes(nodes)}
        for found in every_way(signature, new, coords=["X"]):
            np.testing.assert_allclose(found, a)
    with pytest.raises(UserError, match="another mesh"):
        read_inputs({"a": a, "X": NODES + offset + 0.01}, signature, False)


def test_an_input_on_a_curvilinear_grid_follows_its_nodes(tmp_path):
    nodes, a = NODES.reshape(5, 6, 2), planes(NODES).reshape(-1, 5, 6)
    signature, _ = load_arrays(
        tmp_path, {"a": a, "x": nodes[..., 0], "y": nodes[..., 1], "u": a}, coords=["x", "y"]
    )
    new = {"a": a[:, ::-1], "x": nodes[::-1, :, 0], "y": nodes[::-1, :, 1], "u": a[:, ::-1]}
    for found in every_way(signature, new, coords=["x", "y"]):
        np.testing.assert_allclose(found, a)


def test_a_long_table_of_inputs_is_gathered_by_case():
    signature = Signature({"x": [0, 2]}, {"a": {"x": X.tolist()}, "k": {}}, ["u"])
    rows = {"case": np.repeat(["b", "a"], 9), "x": np.tile(CHEBYSHEV[::-1], 2), "k": np.repeat([5, 7], 9)}
    pd.DataFrame(rows | {"a": parabolas(CHEBYSHEV[::-1])[:2].ravel()}).to_csv("new.csv", index=False)
    inputs, labels = queries.read_inputs(Path("new.csv"), signature)
    np.testing.assert_allclose(inputs["a"], parabolas(X)[:2], atol=1e-12)
    assert (labels.tolist(), inputs["k"].tolist()) == (["b", "a"], [5, 7])


def test_columns_are_matched_by_name(tmp_path):
    Path("d").mkdir()
    pd.DataFrame(C[:, :2], columns=["width", "height"]).to_csv("d/a.csv", index=False)
    pd.DataFrame(NODES, columns=["y", "x"]).to_csv("d/X.csv", index=False)
    np.save("d/u.npy", planes(NODES))
    signature, cases = load("d", coords=["X"])
    np.testing.assert_allclose(cases.train.points.coords[list(signature.domain).index("x")][0], NODES[:, 1])
    found = queries.read_inputs(written("Height,note,width\n1.8,thin,1.1\n"), signature)[0]
    assert found["a"].tolist() == [[1.1, 1.8]]
    frame = pd.DataFrame({"height": [1.8], "width": [1.1]})
    assert read_inputs({"a": frame}, signature, False)["a"].tolist() == [[1.1, 1.8]]
    with pytest.raises(UserError, match="no column 'height'"):
        queries.read_inputs(written("depth,width\n1.8,1.1\n"), signature)
    pd.DataFrame(C[:, [1, 0]], columns=["height", "width"]).to_csv("d/a.csv", index=False)
    again = stored.read_cases(Path("d"), signature, {"inputs": ["a"], "outputs": ["u"], "coords": ["X"]})
    np.testing.assert_allclose(again.inputs["a"], C[:, :2])


def test_points_and_numbers_go_by_their_names_or_those_of_the_training_file():
    signature = Signature(
        {"x": [0, 1], "t": [0, 1]}, {"a": {}}, ["u"], stored_as={"position": ["x"], "time": ["t"]}
    )
    assert queries.read_points(written("time,position\n0.125,0.5\n"), signature) == {"x": 0.5, "t": 0.125}
    with pytest.raises(UserError, match="no array or column 'x'"):
        queries.read_points(written("when,where\n0.125,0.5\n"), signature)
    with pytest.raises(UserError, match="no array or column 'a'"):
        queries.read_inputs(written("thickness\n1.2\n"), signature)


def test_tables_are_paired_by_their_labels():
    Path("d").mkdir()
    labels = [f"run{k}" for k in range(20)]
    pd.DataFrame({"case": labels, "a": C[:, 0]}).to_csv("d/in.csv", index=False)
    outputs = pd.DataFrame({"case": labels, "u": 2 * C[:, 0]})[::-1]
    outputs.to_csv("d/out.csv", index=False)
    part = load("d")[1].train
    torch.testing.assert_close(part.values["u"], 2 * part.inputs["a"])
    outputs.replace("run3", "run30").to_csv("d/out.csv", index=False)
    with pytest.raises(UserError, match="only one of them has case 'run3'"):
        load("d")


@pytest.mark.parametrize("index", [False, True])
def test_a_header_of_positions_is_no_case(index):
    Path("d").mkdir()
    for name, at in (("d/a", CHEBYSHEV), ("d/u", CHEBYSHEV), ("new", X)):
        waves = np.sin(np.pi * at) if name == "d/u" else 0
        pd.DataFrame(np.abs(C[:, :1]) * (at - 1) ** 2 + waves, columns=at).to_csv(f"{name}.csv", index=index)
    with pytest.raises(UserError, match=r"looks like the positions.*data.coords=\{x:u.header\}"):
        load("d")
    signature, cases = load("d", coords={"x": "u.header"})
    assert len(cases.train) + len(cases.validation) + len(cases.test) == 20
    np.testing.assert_allclose(signature.sensors["a"]["x"], CHEBYSHEV)
    found = queries.read_inputs(Path("new.csv"), signature)[0]["a"]
    np.testing.assert_allclose(found, np.abs(C[:, :1]) * (CHEBYSHEV - 1) ** 2, atol=1e-12)


def test_a_column_of_positions_is_no_case():
    Path("d").mkdir()
    for name, at, cases in (("d/a", X, 20), ("d/u", X, 20), ("new", CHEBYSHEV, 3)):
        columns = {f"{name[-1]}{k}": row for k, row in enumerate(parabolas(at)[:cases])}
        pd.DataFrame({"x": at} | columns).to_csv(f"{name}.csv", index=False)
    signature, cases = load("d", coords=["x"])
    assert len(cases.train) + len(cases.validation) + len(cases.test) == 20
    np.testing.assert_allclose(queries.read_inputs(Path("new.csv"), signature)[0]["a"], parabolas(X)[:3])
    with pytest.raises(UserError, match="no array or column 'a'"):
        queries.read_inputs(written("x,load\n0,1\n1,2\n2,1\n"), signature)


def test_a_first_case_that_equals_the_coordinate_is_kept_or_asked_about():
    Path("d").mkdir()
    a = np.linspace(1, 2, 12)
    np.save("d/a.npy", a), np.save("d/x.npy", X), np.savetxt("d/u.csv", a[:, None] * X, delimiter=",")
    part = load("d", coords=["x"])[1].train
    np.testing.assert_allclose(part.values["u"], part.inputs["a"][:, None].numpy() * X)
    with pytest.raises(UserError, match="may be the positions of 'a' or its first case"):
        queries.read_inputs(Path("d/u.csv"), Signature({"x": [0, 2]}, {"a": {"x": X.tolist()}}, ["u"]))


def test_row_names_without_a_header_shift_no_column():
    table = files.read(written('"a"\t"u"\n"1"\t1.5\t11\n"2"\t2.5\t12\n', "r.tsv"))
    assert (table["a"].tolist(), table["u"].tolist()) == ([1.5, 2.5], [11, 12])
    with pytest.raises(UserError, match="2 names for 3 columns"):
        files.read(written("a,u\n1,1.5,11\n2,2.5,12\n"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("F;x\n1.250;1\n980;2\n", None),
        ("F;x\n1,250;1\n1,275;2\n", None),
        ("F\tx\n1.250\t1\n1.275\t2\n", None),
        ("F\n1.250\n980\n", None),
        ("F;x\n1.250;1\n980;0.5\n", 1.25),
        ("F;x\n1,250;1\n980;0,5\n", 1.25),
        ("F,x\n1.250,1\n980,2\n", 1.25),
        ("F\n1.125\n", 1.125),
    ],
)
def test_a_mark_that_may_group_thousands_is_settled_by_the_table_or_refused(text, value):
    if value is None:
        with pytest.raises(UserError, match=r"Line 2 .* decimals or thousands"):
            files.read(written(text))["F"]
    else:
        assert files.read(written(text))["F"][0] == value


def test_cases_that_may_count_from_one_are_refused():
    Path("d").mkdir()
    np.save("d/a.npy", np.arange(11.0))
    pd.DataFrame({"case": np.arange(1, 11).repeat(9), "x": np.tile(X, 10), "u": 1}).to_csv(
        "d/r.csv", index=False
    )
    with pytest.raises(UserError, match="from 0 or from 1"):
        load("d", coords=["x"])


def test_a_function_in_rows_needs_its_case_and_random_samples_do_not():
    rows = pd.DataFrame(
        {"run": np.arange(20).repeat(9), "x": np.tile(X, 20), "a": parabolas(X).ravel(), "u": 1}
    )
    for table, fix in [
        (rows.sample(frac=1, random_state=0), "'run' to 'case'"),
        (rows.iloc[:, 1:], "Add a column"),
    ]:
        table.to_csv("d.csv", index=False)
        with pytest.raises(UserError, match=fix):
            load("d.csv", coords=["x"])
    rows.assign(a=RANDOM.normal(size=180)).to_csv("d.csv", index=False)
    assert load("d.csv", coords=["x"])[0].sensors == {"a": {}}


def test_a_square_grid_is_read_as_its_values_show_or_refused(tmp_path):
    a = np.linspace(1, 2, 12)
    u = np.exp(-a[:, None, None] * X / 4) * np.sin(np.pi * X / 2)[:, None]
    arrays = {"a": a, "x": X, "t": X / 4, "u": u}
    signature, _ = load_arrays(tmp_path, arrays, coords=["x", "t"])
    assert signature.axes == ["x", "t"]
    for changes, coords in [({"u": u.swapaxes(1, 2)}, ["x", "t"]), ({"y": X / 4}, ["x", "y"])]:
        with pytest.raises(UserError, match="do not tell which axis is x"):
            load_arrays(tmp_path, arrays | changes, coords=coords)
    # A later file is laid out like the training file, whose shape left no doubt.
    signature, _ = load_arrays(
        tmp_path, arrays | {"t": X[:5] / 4, "u": u.swapaxes(1, 2)[:, :5]}, coords=["x", "t"]
    )
    np.savez("new.npz", **arrays | {"u": u.swapaxes(1, 2)})
    np.testing.assert_array_equal(stored.read_cases(Path("new.npz"), signature, {}).values["u"], u)


def fitted(folder, arrays, *settings):
    np.savez("d.npz", **arrays)
    return train(
        folder, "problem=dataset", "data.train=d.npz", "data.inputs=[k]", "data.outputs=[u]", *settings
    ).path


@pytest.mark.parametrize(("name", "at", "end"), [("X", NODES, 6), ("X", NODES, 3), ("x", X, 6)])
def test_answers_come_in_the_layout_of_the_training_data(tmp_path, name, at, end):
    k = np.linspace(1, 2, 12)[:, None]
    u = k[..., None] * TIMES[:, None] + at.reshape(len(at), -1)[:, 0]
    settings = [f"data.coords=[{name},t]", f"data.record_end={TIMES[end - 1]}"]
    run = fitted(tmp_path / "run", {"k": k, name: at, "t": TIMES, "u": u}, *settings)
    np.testing.assert_allclose(
        opnet.load(run).predict({"k": k[3:5]})["u"], u[3:5, :end], atol=1e-6, strict=True
    )
    written('case,k\n"b,2",1.9\n007,1.1\n')
    for output in ("u.npz", "u.csv"):
        assert cli("predict", run, "new.csv", "-o", output).exit_code == 0
    arrays, table = np.load("u.npz"), pd.read_csv("u.csv")
    assert arrays["case"].tolist() == ["b,2", "007"] and arrays["u"].shape == (2, end, len(at))
    times = arrays["t"].reshape(end, -1)
    np.testing.assert_allclose(arrays["u"][0], 1.9 * times + arrays["x"], atol=1e-6)
    np.testing.assert_allclose(
        table.u, table.case.map({"b,2": 1.9, "007": 1.1}) * table.t + table.x, atol=1e-6
    )


def cases_of(inputs):
    return Observations({"a": torch.from_numpy(inputs)}, Points((), True), {"u": torch.zeros(len(inputs))})


@pytest.mark.parametrize(("width", "jitter"), [(1, 1e-6), (3, 1e-6), (3, 3e-3), (200, 1e-2)])
def test_near_copies_are_one_case_in_any_units(width, jitter):
    random = np.random.default_rng(1)
    settings = np.arange(12).repeat(10)
    inputs = random.uniform(size=(12, width))[settings] + jitter * random.normal(size=(120, width))
    units = 10.0 ** random.integers(-6, 6, width if width < 10 else 1)
    for own in (inputs, (inputs + 1e4) * units):
        np.testing.assert_array_equal(copies.distinct_cases(cases_of(own)), settings)
        repeated = copies.repeated_in(cases_of(own[1:-1]), cases_of(own[[0, -1]]))
        np.testing.assert_array_equal(repeated, np.isin(settings[1:-1], [0, 11]))


def test_near_copies_train_the_operator_that_their_originals_do(tmp_path):
    random, answers = np.random.default_rng(3), []
    settings, new = random.uniform(size=(12, 3)), random.uniform(0.3, 0.7, (5, 3))
    for name, k in {"once": settings, "often": settings.repeat(10, axis=0)}.items():
        k = k + 1e-6 * random.normal(size=k.shape)
        u = np.sin(2 * k[:, :1] * X + 3 * k[:, 1:2]) * np.exp(k[:, 2:] * X / 2)
        operator = opnet.load(fitted(tmp_path / name, {"k": k, "x": X, "u": u}, "data.coords=[x]"))
        answers.append(operator.predict({"k": new}, allow_outside=True)["u"])
    np.testing.assert_allclose(*answers, atol=0.01)


@pytest.mark.parametrize("sweep", [np.linspace(1, 2, 3000), np.geomspace(1, 1e6, 200), np.r_[X, 1e4]])
def test_a_dense_sweep_has_no_copies(sweep):
    assert copies.distinct_cases(cases_of(sweep)).max() == len(sweep) - 1


def test_two_levels_and_logged_levels_are_told(tmp_path):
    h, q = np.repeat([1.0, 3.0], 30), np.tile(np.linspace(1, 2, 6), 10) + 1e-6 * RANDOM.normal(size=60)
    arrays = {"h": h, "q": q, "r": RANDOM.normal(size=60), "u": h * q}
    _, cases = load_arrays(tmp_path, arrays, inputs=["h", "q", "r"])
    assert "h has only two values, 1 and 3" in cases.guesses[0]
    assert (cases.test.inputs["q"][:, None] - cases.train.inputs["q"]).abs().min() > 0.1


def test_unix_time_is_as_good_as_any_other(tmp_path):
    a, t = np.linspace(1, 2, 12), 1.7e9 + np.arange(61.0)
    arrays = {"a": a, "t": t, "u": a[:, None] * np.arange(61)}
    _, cases = load_arrays(tmp_path, arrays, coords=["t"], record_end=1.7e9 + 30)
    assert cases.record_end == cases.train.points.coords[0].max() == 1.7e9 + 30
    with pytest.raises(UserError, match="1700000060, outside the problem's domain"):
        load_arrays(tmp_path, arrays, Signature({"t": [1.7e9, 1.7e9 + 50]}, {"a": {}}, ["u"]))
    for step in (1, 60, 600):
        with pytest.raises(UserError, match=r"float32.* steps of 128"):
            load_arrays(tmp_path, arrays | {"t": np.float32(1.7e9 + step * np.arange(61.0))}, coords=["t"])


def test_a_load_between_the_sensors_is_refused_and_noise_is_not(tmp_path):
    sensors, x = np.linspace(0, 2, 33), np.linspace(0, 2, 2001)
    signature = Signature({"x": [0, 2]}, {"a": {"x": sensors.tolist()}}, ["u"])
    strip = {"a": np.stack([np.sin(x), abs(x - 1.03) < 0.01]), "x": x}
    np.savez(tmp_path / "strip.npz", **strip)
    for read, given in [(read_inputs, strip), (queries.read_inputs, tmp_path / "strip.npz")]:
        with pytest.raises(UserError, match="miss 100% of it in case 1"):
            read(given, signature, False)
    assert read_inputs(strip, signature, True)["a"][1].abs().max() < 1e-9

    noise = np.random.default_rng(0).normal(size=len(x))
    rough = {"a": np.stack([np.sin(5 * x) + 0.05 * noise, x < 1.01, 0 * x]), "x": x}
    assert read_inputs(rough, signature, False)["a"].shape == (3, 33)
    # The jump is read as if midway between 1 and 1.0625, which adds 2% to the load.
    with pytest.raises(UserError, match=r"miss 2\.\d+% of it in case 1"):
        read_inputs(rough, signature, False, tolerance=0.01)
    smooth = read_inputs({"a": np.sin(x)[None], "x": x}, signature, False, tolerance=1e-6)
    np.testing.assert_allclose(smooth["a"][0], np.sin(sensors), atol=1e-12)


def test_scalars_and_points_may_be_data_frames():
    signature = Signature({"x": [0, 1], "t": [0, 1]}, {"k": {}, "h": {}}, ["u"])
    inputs = read_inputs(pd.DataFrame({"h": [1.0, 2.0], "k": [3.0, 4.0]}), signature, False)
    assert {name: own.tolist() for name, own in inputs.items()} == {"k": [3, 4], "h": [1, 2]}
    coords = read_coordinates(pd.DataFrame({"t": [0.1], "x": [0.7]}), signature, grid=False)
    assert [own.item() for own in coords] == [0.7, 0.1]


def test_a_single_reading_is_a_case(tmp_path):
    problem = Signature({"t": [0, 10]}, {}, ["u"])
    (tmp_path / "one.csv").write_text("t,u\n4,0.75\n")
    cases = stored.read_cases(
        tmp_path / "one.csv", problem, dict.fromkeys(["inputs", "outputs", "coords", "axes"])
    )
    assert (cases.points.coords[0].item(), cases.values["u"].item()) == (4, 0.75)


def test_runs_that_are_all_read_at_one_place_have_no_coordinates(tmp_path):
    a = np.linspace(1, 2, 30)
    signature, cases = load_arrays(
        tmp_path, {"a": a, "x": 0 * a, "t": 0 * a + 3, "u": a**2}, coords=["x", "t"]
    )
    assert not signature.domain
    np.testing.assert_allclose(cases.train.values["u"], cases.train.inputs["a"] ** 2)
