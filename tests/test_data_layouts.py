"""However the arrays are laid out, every value ends up with its own case and its own point."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

from opnet.config.choices import Choices
from opnet.config.schema import Settings
from opnet.data import copies, queries, split, stored
from opnet.data.cases import Signature
from opnet.errors import UserError

A, X, T = np.linspace(1, 2, 12), np.linspace(0, 2, 7), np.linspace(0.1, 0.5, 5)
XX, TT = np.meshgrid(X, T, indexing="ij")
MESH = np.stack([XX.ravel(), TT.ravel()], axis=1)
OWN = np.random.default_rng(0).uniform(size=(12, 9, 2))


def truth(a, x, t):
    return a + 10 * x + 100 * t


U = truth(A[:, None, None], XX, TT)
ROWS = {"a": A.repeat(35), "x": np.tile(MESH[:, 0], 12), "t": np.tile(MESH[:, 1], 12), "u": U.ravel()}
SHUFFLE = np.random.default_rng(1).permutation(12 * 35)


def load(path, signature=None, **data):
    config = asdict(Settings())
    config["data"] |= {
        "train": str(path),
        **({} if signature else {"inputs": ["a"], "outputs": ["u"]}),
        **data,
    }
    return stored.load(Choices(config), signature)


def load_arrays(tmp_path, arrays, signature=None, **data):
    np.savez(tmp_path / "f.npz", **arrays)
    return load(tmp_path / "f.npz", signature, **data)


def write_table(path, columns):
    np.savetxt(
        path, np.stack(list(columns.values()), axis=1), delimiter=",", header=",".join(columns), comments=""
    )


def require_truth(cases, total):
    parts = [part for part in (cases.train, cases.validation, cases.test) if part]
    for part in parts:
        values = part.values["u"]
        a = part.inputs["a"].reshape(len(part), -1)[:, 0].view(-1, *[1] * (values.ndim - 1))
        expected = truth(a, part.points.along(0), part.points.along(1))
        torch.testing.assert_close(values[~values.isnan()], expected[~values.isnan()])
    assert sum(int((~part.values["u"].isnan()).sum()) for part in parts) == total
    firsts = [part.inputs["a"].reshape(len(part), -1)[:, 0] for part in parts]
    assert len(torch.cat(firsts).unique()) == sum(map(len, parts))


LAYOUTS = {
    "grid": ({"a": A, "x": X, "t": T, "u": U}, ["x", "t"]),
    "time first": ({"a": A, "x": X, "t": T, "u": U.transpose(0, 2, 1)}, ["x", "t"]),
    "cases last": ({"a": A[None], "x": X[:, None], "t": T[None], "u": U.transpose(1, 2, 0)}, ["x", "t"]),
    "singletons": ({"a": A[:, None, None], "x": X, "t": T, "u": U[:, None, ..., None]}, ["x", "t"]),
    "meshgrid": ({"a": A, "x": XX.T, "t": TT.T, "u": U}, ["x", "t"]),
    "mesh": ({"a": A, "X": MESH, "u": U.reshape(12, -1)}, ["X"]),
    "transposed mesh": ({"a": A, "X": MESH.T, "u": U.reshape(12, -1)}, ["X"]),
    "flat mesh in 3-D": ({"a": A, "X": np.c_[MESH, np.zeros(35)], "u": U.reshape(12, -1)}, ["X"]),
    "own points": ({"a": A, "X": OWN, "u": truth(A[:, None], *OWN.transpose(2, 0, 1))}, ["X"]),
    "own points last": ({"a": A, "x": OWN.T[0], "t": OWN.T[1], "u": truth(A, *OWN.T)}, ["x", "t"]),
    "rows": ({name: column[SHUFFLE] for name, column in ROWS.items()}, ["x", "t"]),
    "ragged rows": ({name: column[SHUFFLE[:100], None] for name, column in ROWS.items()}, ["x", "t"]),
    "rows by case": ({**ROWS, "a": A, "case": np.arange(12).repeat(35)}, ["x", "t"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_stay_with_their_case_and_point(tmp_path, layout):
    arrays, coords = LAYOUTS[layout]
    signature, cases = load_arrays(tmp_path, arrays, coords=coords)
    assert list(signature.domain) == (["x", "y"] if coords == ["X"] else coords)
    require_truth(cases, arrays["u"].size)


def test_a_mesh_with_times_and_components(tmp_path):
    nodes = OWN[0]
    u = truth(A[:, None, None], nodes[:, 0], nodes[:, 1]) + 0 * T[:, None]
    arrays = {"a": A, "X": nodes, "t": T, "U": np.stack([u, u + T[:, None]], axis=-1)}
    signature, cases = load_arrays(tmp_path, arrays, outputs=["U"], coords=["X", "t"])
    assert (list(signature.domain), signature.outputs) == (["x", "y", "t"], ["U.0", "U.1"])
    values = cases.train.values
    torch.testing.assert_close(values["U.1"][:1] - values["U.0"][:1], cases.train.points.coords[2])


def test_a_table_of_runs_with_and_without_coordinates(tmp_path):
    write_table(tmp_path / "fields.csv", ROWS)
    require_truth(load(tmp_path / "fields.csv", coords=["x", "t"])[1], U.size)
    write_table(tmp_path / "peaks.csv", {"a": A, "u": 2 * A})
    signature, cases = load(tmp_path / "peaks.csv")
    assert signature == Signature({}, {"a": {}}, ["u"])
    torch.testing.assert_close(cases.test.values["u"], 2 * cases.test.inputs["a"])


def test_equal_rows_share_a_number_whatever_the_sign_of_their_zeros():
    first, second = np.array([[2.0, 0.0], [1, 1], [2, -0.0], [1, 1]], order="F"), np.array([5.0, 5, 5, 6])
    np.testing.assert_equal(copies.group_rows([first, second]), ([0, 1, 0, 2], [0, 1, 3]))


def test_ambiguous_axes_take_cases_first_and_say_so(tmp_path):
    arrays = {"a": A, "u": A[None] + np.zeros((12, 1))}
    _, cases = load_arrays(tmp_path, arrays)
    assert any("cases first" in guess for guess in cases.guesses)
    assert cases.train.values["u"].std(0).max() < 1e-12
    signature, cases = load_arrays(tmp_path, arrays, axes=["t", "case"])
    assert signature.domain == {"t": [0, 1]}
    torch.testing.assert_close(cases.train.values["u"][:, 3], cases.train.inputs["a"])


def test_the_split_follows_its_seed_and_is_the_same_in_place(tmp_path, monkeypatch):
    arrays, coords = LAYOUTS["cases last"]
    held = [load_arrays(tmp_path, arrays, coords=coords, seed=seed)[1].test.inputs["a"] for seed in (0, 1)]
    monkeypatch.setattr(split, "BLOCK", 50)
    _, cases = load_arrays(tmp_path, arrays, coords=coords)
    require_truth(cases, U.size)
    assert cases.test.inputs["a"].equal(held[0]) and not held[0].equal(held[1])


@pytest.mark.parametrize("layout", ["grid", "rows", "ragged rows"])
def test_only_test_cases_go_beyond_the_record(tmp_path, layout):
    arrays, coords = LAYOUTS[layout]
    _, cases = load_arrays(tmp_path, arrays, coords=coords, record_end=0.3)
    assert cases.record_end == pytest.approx(0.3)
    assert all(part.points.coords[1].max() < 0.31 for part in (cases.train, cases.validation))
    assert cases.test.points.coords[1].max() > 0.31
    assert load_arrays(tmp_path, arrays, coords=coords)[1].record_end == 0.5


def test_random_points_get_a_round_domain_and_record(tmp_path):
    x, t = np.random.default_rng(0).uniform(size=(2, 12, 50))
    signature, cases = load_arrays(tmp_path, {"a": A, "x": x, "t": t / 4, "u": x}, coords=["x", "t"])
    assert (signature.domain, cases.record_end) == ({"x": [0, 1], "t": [0, 0.25]}, 0.25)


STRING = Signature({"x": [0, 2], "t": [0, 1]}, {"a": {"x": np.linspace(0, 2, 4).tolist()}}, ["u", "v"])


def write_measurements(folder, first_case=0):
    np.savetxt(folder / "a.csv", A[:, None] + np.linspace(0, 2, 4), delimiter=",")
    columns = {"case": first_case + np.arange(12).repeat(35), "t": ROWS["t"], "x": ROWS["x"], "u": ROWS["u"]}
    write_table(folder / "readings.csv", {name: column[SHUFFLE[:120]] for name, column in columns.items()})


def test_scattered_measurements_for_a_problem(tmp_path):
    write_measurements(tmp_path)
    signature, cases = load(tmp_path, STRING)
    assert (
        signature.sensors == STRING.sensors and cases.record_end == 0.5 and list(cases.train.values) == ["u"]
    )
    require_truth(cases, 120)
    write_measurements(tmp_path, first_case=1)
    with pytest.raises(UserError, match=r"case 12.* counts them from 0"):
        load(tmp_path, STRING)


def test_an_input_on_the_files_grid_is_interpolated_to_the_sensors(tmp_path):
    _, cases = load_arrays(tmp_path, {"a": A[:, None] + X**2, "x": X, "t": T, "u": U}, STRING)
    a = cases.train.inputs["a"]
    torch.testing.assert_close(a - a[:, :1], torch.linspace(0, 2, 4).double().square().expand_as(a))


def test_a_single_case_without_inputs(tmp_path):
    _, cases = load_arrays(tmp_path, {"x": X, "t": T, "u": U[0].T}, Signature(STRING.domain, {}, ["u"]))
    torch.testing.assert_close(cases.train.values["u"], torch.from_numpy(U[:1]))
    assert cases.test is None


GRID = LAYOUTS["grid"][0]


@pytest.mark.parametrize(
    ("changes", "signature", "message"),
    [
        ({"a": A[:11]}, None, r"'a' in .*f.npz has shape \(11,\); expected \(12,\)"),
        ({"x": X[:6]}, None, r"shape \(7, 5\), but 'x' in .* has shape \(6,\)"),
        ({"a": np.r_[A[:4], np.nan, A[5:]]}, None, r"input 'a' .* at index \[4\]"),
        ({"u": U * np.inf}, None, "output 'u' .* infinite"),
        ({"u": U * np.nan}, None, "no values"),
        ({"a": A[:3], "u": U[:3]}, None, "Too few cases"),
        ({"a": A[:1], "u": U[:1]}, None, "Too few cases"),
        ({"a": np.ones((12, 6))}, STRING, r"has shape \(12, 6\); expected \(12, 4\)"),
        ({"a": np.ones((12, 4)), "x": 1000 * X}, STRING, "outside the problem's domain"),
    ],
)
def test_bad_data_is_named(tmp_path, changes, signature, message):
    with pytest.raises(UserError, match=message):
        load_arrays(tmp_path, GRID | changes, signature, coords=["x", "t"])


def test_inputs_and_points_to_ask_about(tmp_path):
    a, sensors = np.stack([X**2, 3 - X]), np.array(STRING.sensors["a"]["x"])
    np.savez(tmp_path / "new.npz", a=a.T, x=X)
    np.testing.assert_allclose(
        queries.read_inputs(tmp_path / "new.npz", STRING)[0]["a"], [sensors**2, 3 - sensors], atol=1e-12
    )
    np.savetxt(tmp_path / "one.csv", a[1:, :4], delimiter=",")
    np.testing.assert_equal(queries.read_inputs(tmp_path / "one.csv", STRING), ({"a": a[1:, :4]}, None))
    write_table(tmp_path / "at.csv", {"t": MESH[:, 1], "x": MESH[:, 0]})
    np.save(tmp_path / "at.npy", MESH)
    for name in ("at.csv", "at.npy"):
        np.testing.assert_equal(
            queries.read_points(tmp_path / name, STRING), {"x": MESH[:, 0], "t": MESH[:, 1]}
        )


def sources(path, x, cases=range(1, 13)):
    case, x = (own.ravel() for own in np.meshgrid(cases, x, indexing="ij"))
    write_table(path, {"case": case, "x": x, "a": case + x, "u": case * x})
    return path


@pytest.mark.parametrize("x", [X[::-1], X**2 / 2])
def test_an_input_column_reaches_its_sensors_from_any_order_and_spacing(tmp_path, x):
    problem = Signature({"x": [0, 2]}, {"a": {"x": X.tolist()}}, ["u"])
    other = sources(tmp_path / "other.csv", x, range(20, 32))
    tested = load(sources(tmp_path / "f.csv", X), coords=["x"], test=str(other))[1].test
    for a in (load(other, problem)[1].train.inputs["a"], tested.inputs["a"]):
        torch.testing.assert_close(a - a[:, :1], torch.from_numpy(X).expand_as(a))
    with pytest.raises(UserError, match="cover x = 0 to 1, but the sensors"):
        load(sources(other, x / 2), problem)


def test_an_input_on_a_descending_grid_is_turned_round(tmp_path):
    problem = Signature(STRING.domain, {"a": {"x": X.tolist()}}, ["u"])
    _, cases = load_arrays(
        tmp_path, {"a": A[:, None] + X[::-1], "x": X[::-1], "t": T, "u": U[:, ::-1]}, problem
    )
    require_truth(cases, U.size)


@pytest.mark.parametrize("columns", [ROWS, ROWS | {"case": ROWS["a"], "a": ROWS["u"]}])
def test_the_order_of_rows_leaves_no_trace(tmp_path, columns):
    write_table(tmp_path / "f.csv", columns)
    write_table(tmp_path / "g.csv", {name: column[SHUFFLE] for name, column in columns.items()})
    (signature, one), (_, other) = (load(tmp_path / name, coords=["x", "t"]) for name in ("f.csv", "g.csv"))
    torch.testing.assert_close((one.train.inputs, one.train.values), (other.train.inputs, other.train.values))
    if "case" in columns:
        write_table(tmp_path / "new.csv", {name: column[34::-1] for name, column in columns.items()})
        np.testing.assert_array_equal(
            queries.read_inputs(tmp_path / "new.csv", signature)[0]["a"][0], U[0].ravel()
        )


def factorial(levels, third=X):
    a, b, x = (own.ravel() for own in np.meshgrid(*[np.linspace(1, 2, levels)] * 2, third))
    return {"a": a, "b": b, "x": x, "u": a * x**2 / b**3}


def test_whole_inner_levels_are_held_out_where_enough_remain(tmp_path):
    _, cases = load_arrays(tmp_path, factorial(6), inputs=["a", "b"], coords=["x"])
    for part in (cases.test, cases.validation):
        assert not (
            torch.isin(part.inputs["a"], cases.train.inputs["a"])
            & torch.isin(part.inputs["b"], cases.train.inputs["b"])
        ).any()
    assert [(own.min(), own.max(), len(own.unique())) for own in cases.train.inputs.values()] == [
        (1, 2, 4)
    ] * 2
    assert "between levels" in cases.guesses[0]
    _, cases = load_arrays(tmp_path, factorial(4), inputs=["a", "b"], coords=["x"])
    assert len(cases.test) == 2 and "share the few levels of a, b" in cases.guesses[0]


def test_test_cases_never_train(tmp_path):
    np.savez(tmp_path / "some.npz", **GRID | {"a": A[:3].astype(np.float32), "u": U[:3]})
    _, cases = load_arrays(tmp_path, GRID, coords=["x", "t"], test=str(tmp_path / "some.npz"))
    assert all(part.inputs["a"].min() > A[2] for part in (cases.train, cases.validation))
    assert "3 case(s)" in cases.guesses[0]
    with pytest.raises(UserError, match="repeats every case"):
        load_arrays(tmp_path, GRID, coords=["x", "t"], test=str(tmp_path / "f.npz"))


@pytest.mark.parametrize(
    ("levels", "inputs", "coords", "column"),
    [(6, ["a"], ["x"], "b"), (2, ["a"], ["x"], "b"), (6, ["a", "b"], None, "x")],
)
def test_a_forgotten_column_is_named(tmp_path, levels, inputs, coords, column):
    write_table(tmp_path / "f.csv", factorial(levels))
    with pytest.raises(UserError, match=f"unused column '{column}'\\."):
        load(tmp_path / "f.csv", inputs=inputs, coords=coords)


@pytest.mark.parametrize("noise", [0.01, 0.5])
def test_repeated_noisy_measurements_train(tmp_path, noise):
    rows = {name: np.tile(column, 3) for name, column in factorial(4).items()}
    u = rows["u"] + noise * np.random.default_rng(0).normal(size=336)
    unused = {"trial": np.arange(3).repeat(112), "row": np.arange(336), "inches": u / 25.4}
    write_table(tmp_path / "f.csv", rows | unused | {"u": u})
    assert len(load(tmp_path / "f.csv", inputs=["a", "b"], coords=["x"])[1].train) == 12


def test_an_initial_state_tells_time_from_space_on_a_square_grid(tmp_path):
    u = truth(A[:, None, None], X[:, None], X)
    arrays = {"a": u[..., 0], "x": X, "t": X, "u": u}
    require_truth(load_arrays(tmp_path, arrays, coords=["x", "t"])[1], u.size)
    for other, order in [(u.swapaxes(1, 2), "case,t,x"), (u.T, "t,x,case")]:
        with pytest.raises(UserError, match=rf"which axis is x and which t.* data.axes=\[{order}\]"):
            load_arrays(tmp_path, arrays | {"u": other}, coords=["x", "t"])
        require_truth(
            load_arrays(tmp_path, arrays | {"u": other}, coords=["x", "t"], axes=order.split(","))[1], u.size
        )


def test_other_names_are_explained_and_mapped(tmp_path):
    write_table(
        tmp_path / "f.csv", {"a": ROWS["a"], "Position (m)": ROWS["x"], "t": ROWS["t"], "temp": ROWS["u"]}
    )
    _, cases = load(tmp_path / "f.csv", outputs=["temp"], coords=["Position (m)", "t"])
    assert cases.guesses == ["Ask for Position (m), t as x, t."]
    problem = Signature(STRING.domain, {"a": {}}, ["u"])
    with pytest.raises(UserError, match=r"data.outputs=\{u:NAME\}"):
        load(tmp_path / "f.csv", problem)
    with pytest.raises(UserError, match=r"data.coords=\{x:NAME\}"):
        load(tmp_path / "f.csv", problem, outputs={"u": "temp"})
    require_truth(
        load(tmp_path / "f.csv", problem, outputs={"u": "temp"}, coords={"x": "Position (m)"})[1], U.size
    )
