"""Files as solvers, spreadsheets and other libraries write them."""

import gzip
import os
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from test_data_formats import MakesFolder
from test_data_layouts import ROWS, A, T, U, X, load, require_truth, truth, write_table
from typer.testing import CliRunner

import opnet
from opnet.cli import app
from opnet.config import problem_file
from opnet.data import files, queries, stored
from opnet.errors import UserError
from opnet.problem.problem import read_problem

VALUES = [1200.5, -1.602e-17, 3]
TEXTS = {
    "comsol.txt": "% Length unit: m\n% x    q (W/m²)\n0    1200.5\n1    -1.602E-17\n2    3\n",
    "gnuplot.dat": "# Curve 0\n# x q\n0\t1200.5\n\n\n# Curve 1\n1\t-1.602e-17\n2\t3\n",
    "fortran.dat": "  x  q\n  0.0D+00  1.2005D+03\n  1.0D+00 -0.1602-016\n  2.0D+00  3.0d0\n",
    "full fields.dat": "x q\n0.000 1200.5 # first\n1.000-1.602E-17\n2.000 3.0\n",
    "joined.csv": "x,q\n0,1200.5\nx,q\n1,-1.602e-17\n2,3\n",
    "long decimals.csv": "x,q\n0,1200.5\n1,-0.00000000000000001602\n2,3\n",
    "german.csv": "sep=;\nx;Q [W]\n0;1.200,5\n1;\N{MINUS SIGN}1,602e-17\n2;3\nTotal;1.203,5\n",
    "units.csv": 'x,q\n0,"1,200.5 W"\n1,-1.602e-17 W\n2,3 W\n',
    "points.dat": 'VARIABLES = "x", "q"\nZONE I=2, F=POINT\n0 1200.5\n1 -1.602e-17\nZONE T="b"\n2 3\n',
    "blocks.dat": 'VARIABLES="x"\n"q"\nZONE N=3, E=1\nDATAPACKING=BLOCK\n0 1\n2 1200.5 -1.602e-17 3\n1 2 3\n',
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_solvers_text_gives_its_columns(tmp_path, name):
    (tmp_path / name).write_text(TEXTS[name], encoding="utf-8")
    table = files.read(tmp_path / name)
    assert (table["x"].tolist(), table["q"].tolist()) == ([0, 1, 2], VALUES)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_column_is_found_by_its_name_and_unit_in_any_encoding(tmp_path, encoding):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("t (s),T (°C),q (W/m²)\n1,2,3\n".encode(encoding)))
    table = files.read(tmp_path / "t.csv.gz")
    assert [table[name].item() for name in ("t", "T", "T (°C)", "q (W/m²)")] == [1, 2, 2, 3]
    assert "q (kW/m²)" not in table


def test_another_unit_than_in_training_is_refused(tmp_path):
    write_table(tmp_path / "f.csv", {{"a": "a (m)"}.get(name, name): own for name, own in ROWS.items()})
    signature, _ = load(tmp_path / "f.csv", coords=["x", "t"])
    write_table(tmp_path / "new.csv", {"a (mm)": A})
    with pytest.raises(UserError, match=r"is in mm, but in training 'a' was in m\b"):
        queries.read_inputs(tmp_path / "new.csv", signature)


def test_comsols_column_for_each_setting_is_gathered_into_cases(tmp_path):
    names = [f"u (K) @ t={t!r}, a={a!r}" for a in A.tolist() for t in T.tolist()]
    table = np.c_[X, U.transpose(1, 0, 2).reshape(len(X), -1)]
    np.savetxt(tmp_path / "f.txt", table, header=" ".join(["x", *names]), comments="% ")
    require_truth(load(tmp_path / "f.txt", coords=["x", "t"])[1], U.size)


def test_dates_are_unix_time_and_refused_if_the_day_is_in_doubt(tmp_path):
    def times(*cells):
        (tmp_path / "t.csv").write_text("\n".join(["t,u", *(f"{cell},1" for cell in cells)]))
        return files.read(tmp_path / "t.csv")["t"].tolist()

    assert times("1970-01-02T01:00:00+01:00", "1970-01-02 00:00:30.5") == [86400, 86430.5]
    assert times("02/01/1970", "13/01/1970") == times("01/02/1970", "01/13/1970") == [86400, 12 * 86400]
    assert times("00:01:30", "01:00:00") == [90, 3600]
    assert times("0:30", "13:05") == times("12:30 AM", "1:05 pm") == [1800, 13 * 3600 + 300]
    with pytest.raises(UserError, match="'45:10' in column t"):
        times("23:50", "45:10")
    with pytest.raises(UserError, match="day or the month"):
        times("02/01/1970", "03/01/1970")


def test_a_run_says_how_it_read_a_clock_time_without_seconds(tmp_path):
    pd.DataFrame({"a": A.repeat(2), "t": ["00:30", "01:00"] * 12, "u": 1}).to_csv(tmp_path / "f.csv")
    signature, cases = load(tmp_path / "f.csv", coords=["t"])
    assert signature.domain == {"t": [1800, 3600]} and "hours and minutes" in cases.guesses[0]


def test_a_spreadsheets_serial_numbers_are_not_taken_for_the_dates_of_training(tmp_path):
    for name, days in {"dates": ["2024-03-10", "2024-03-11"], "serials": [45361, 45362]}.items():
        pd.DataFrame({"a": A.repeat(2), "t": days * 12, "u": 1}).to_csv(tmp_path / f"{name}.csv")
    for train, test in [("dates", "serials"), ("serials", "dates")]:
        with pytest.raises(UserError, match="same unit, from the same origin"):
            load(tmp_path / f"{train}.csv", coords=["t"], test=str(tmp_path / f"{test}.csv"))


def test_text_is_decoded_by_all_of_it(tmp_path):
    text = "case,u\n" + "plain,1\n" * 30_000 + "Düse,\N{MINUS SIGN}2\n"
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    column = files.read(tmp_path / "t.csv").find("u")
    assert (column.labels[-1], column.read()[-1]) == ("Düse", -2)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_a_frame_keeps_its_numbers_dates_and_cases(tmp_path, suffix):
    times = pd.to_datetime([0, 60, 86400], unit="s")
    frame, path = pd.DataFrame({"case": ["a", "a", "b"], "t": times, "q": VALUES}), tmp_path / f"f.{suffix}"
    if suffix == "xlsx":
        with pd.ExcelWriter(path, engine="openpyxl") as book:
            pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="notes", index=False)
            frame.to_excel(book, sheet_name="runs", index=False, startrow=2, startcol=1)
    else:
        frame.assign(a=list(np.eye(3))).to_parquet(path)
        np.testing.assert_array_equal(files.read(path)["a"], np.eye(3))
    table = files.read(path)
    assert (table["t"].tolist(), table["q"].tolist()) == ([0, 60, 86400], VALUES)
    assert table.find("q").labels.tolist() == ["a", "a", "b"]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "f.nc").touch()
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    with pytest.raises(UserError, match=r"pip install 'opnet\[netcdf\]'"):
        files.read(tmp_path / "f.nc")


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_says_which_axis_is_which(tmp_path, form):
    import netCDF4

    x, values = T, truth(A[:, None, None], T, T[:, None])
    with netCDF4.Dataset(tmp_path / "f.nc", "w", format=form) as store:
        for name, size in {"run": 12, "time": 5, "x": 5}.items():
            store.createDimension(name, size)
        for name, dim, own in [("a", "run", A), ("x", "x", x), ("time", "time", T / 60)]:
            store.createVariable(name, "f8", (dim,))[:] = own
        store["time"].units = "minutes since 1970-01-01"
        packed = store.createVariable("u", "i4", ("run", "time", "x"), fill_value=-1)
        packed.scale_factor, packed.add_offset = 1e-7, 5.0
        packed[:] = np.ma.masked_equal(values, values.max())
    require_truth(load(tmp_path / "f.nc", coords={"x": "x", "t": "time"})[1], values.size - 1)
    os.truncate(tmp_path / "f.nc", 1000)
    with pytest.raises(UserError, match="truncated"):
        files.read(tmp_path / "f.nc")


def test_hdf5_is_unpacked_and_never_followed_elsewhere(tmp_path):
    import hdf5plugin

    (tmp_path / "other.bin").write_bytes(X.tobytes())
    with h5py.File(tmp_path / "f.h5", "w") as store:
        store["packed"] = np.int16([2, -99, 4])
        store["packed"].attrs.update(scale_factor=0.5, add_offset=10, _FillValue=-99)
        store.create_dataset("zstd", data=X, **hdf5plugin.Zstd())
        unknown = store.create_dataset("unknown", (1,), "f8", compression=400, allow_unknown_filter=True)
        unknown.id.write_direct_chunk((0,), bytes(8))
        store.create_dataset("external", X.shape, "f8", external=[(tmp_path / "other.bin", 0, X.nbytes)])
        store["link"] = h5py.ExternalLink("other.h5", "u")
        for name, place in {"virtual": "absent.h5", "view": "."}.items():
            layout = h5py.VirtualLayout(X.shape, "f8")
            layout[:] = h5py.VirtualSource(place, "zstd", X.shape)
            store.create_virtual_dataset(name, layout)
    arrays = files.read(tmp_path / "f.h5")
    np.testing.assert_array_equal(arrays["packed"], [11, np.nan, 12])
    np.testing.assert_array_equal([arrays["zstd"], arrays["view"]], [X, X])
    for name in ("external", "link", "virtual"):
        with pytest.raises(UserError, match="only points to its values"):
            arrays[name]
    with pytest.raises(UserError, match="filter 400"):
        arrays["unknown"]


@pytest.mark.parametrize("version", ["v7", "v7.3"])
@pytest.mark.filterwarnings("ignore")
def test_matlab_objects_are_what_matlab_means(tmp_path, version):
    import matio

    cell = np.empty((1, 1), dtype=object)
    cell[0, 0] = {"v": X}
    variables = {"table": pd.DataFrame({"load": A}), "text": "hello", "none": np.zeros((0, 3)), "cell": cell}
    variables |= {"when": np.array(["1970-01-02"], "M8[ms]"), "S": scipy.sparse.csc_array(np.eye(2, 3))}
    matio.save_to_mat(tmp_path / "f.mat", variables, version=version)
    arrays = files.read(tmp_path / "f.mat")
    for name, values in {"load": A, "cell.0.v": X, "when": 86400, "S": np.eye(2, 3)}.items():
        np.testing.assert_array_equal(arrays[name].squeeze(), values)
    for name, cause in {"text": "holds text", "none": "is empty"}.items():
        with pytest.raises(UserError, match=cause):
            arrays[name]


@pytest.mark.parametrize("protocol", [4, 5])
def test_later_pickle_protocols_are_read_and_never_run(tmp_path, protocol):
    torch.save({"u": torch.tensor(U)[1:].mT, "x": X}, tmp_path / "f.pt", pickle_protocol=protocol)
    np.testing.assert_array_equal(files.read(tmp_path / "f.pt")["u"], U[1:].mT)
    np.testing.assert_array_equal(files.read(tmp_path / "f.pt")["x"], X)
    torch.save({"a": MakesFolder(tmp_path / "ran")}, tmp_path / "f.pt", pickle_protocol=protocol)
    with pytest.raises(UserError, match="could run code"):
        files.read(tmp_path / "f.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", ["npz", "mat", "csv"])
def test_a_complex_array_is_its_two_parts(tmp_path, suffix):
    arrays, path = {"a": A * (1 - 2j), "u": A * 3j}, tmp_path / f"f.{suffix}"
    writers = {"npz": lambda path, own: np.savez(path, **own), "mat": scipy.io.savemat, "csv": write_table}
    writers[suffix](path, arrays)
    signature, _ = load(path)
    cases = stored.read_cases(path, signature, {"inputs": ["a"], "outputs": ["u"]})
    found = {name: own.tolist() for name, own in (cases.inputs | cases.values).items()}
    assert found == {"a.re": [*A], "a.im": [*(-2 * A)], "u.re": [0] * 12, "u.im": [*(3 * A)]}
    np.testing.assert_array_equal(queries.read_inputs(path, signature)[0]["a.im"], -2 * A)


def write_run(folder, layout, run):
    a, own = A.tolist()[run], slice(35 * run, 35 * run + 35 - run * ("own" in layout))
    columns = {name: values[own] for name, values in ROWS.items()}
    if layout == "tables":
        write_table(folder / f"run{run}.csv", columns)
    elif layout == "arrays":
        scipy.io.savemat(folder / f"run{run}.mat", {"a": a, "x": X, "t": T, "u": U[run]})
    elif layout == "own points":
        np.savez(folder / f"run{run}.npz", **columns | {"a": a})
    elif layout == "input in the name":
        write_table(folder / f"rod_a{a!r}_v2.dat", {name: columns[name] for name in "xtu"})
    elif layout == "subfolders":
        (folder / f"a={a!r}").mkdir()
        np.savez(folder / f"a={a!r}" / "out.npz", x=X, t=T, u=U[run])
    elif layout == "numbered arrays":
        for name, values in {"x": X, "t": T, f"a_{run}": a, f"u_{run}": U[run]}.items():
            np.save(folder / name, values)
    else:
        write_table(folder / f"run{run}.csv", {name: columns[name] for name in "xtu"})
        table = pd.DataFrame({"file": [f"run{k}.csv" for k in range(12)], "run": range(12), "a": A})
        table = table[["a"]] if layout == "in order" else table[[layout[3:], "a"]][::-1]
        table.to_csv(folder / "inputs.csv", index=False)


FOLDERS = ["tables", "arrays", "own points", "input in the name", "subfolders", "numbered arrays"]


@pytest.mark.parametrize("layout", [*FOLDERS, "by file", "by run", "in order"])
def test_each_file_of_a_folder_is_a_case(tmp_path, layout):
    for run in range(12):
        write_run(tmp_path, layout, run)
    (tmp_path / "README.txt").write_text("Runs of the rod.")
    signature, cases = load(tmp_path, coords=["x", "t"])
    require_truth(cases, U.size - 66 * ("own" in layout))
    np.testing.assert_allclose(np.sort(queries.read_inputs(tmp_path, signature)[0]["a"]), A)


@pytest.mark.parametrize(
    "name", ["a{a}_t{t}.csv", "{step}_t{t}_a{a}.npz", "a={a}/t{t}.npz", "run{run}/t={t}.csv"]
)
def test_each_run_may_have_a_file_for_each_time(tmp_path, name):
    for run, a in enumerate(A.tolist()):
        for step, t in enumerate(T.tolist()):
            path = tmp_path / name.format(a=a, t=t, run=run, step=step)
            path.parent.mkdir(exist_ok=True)
            if path.suffix == ".npz":
                np.savez(path, x=X, u=truth(a, X, t))
            else:
                write_table(path, {"x": X, "u": truth(a, X, t)})
    if name.startswith("run"):
        write_table(tmp_path / "inputs.csv", {"run": np.arange(12), "a": A})
    signature, cases = load(tmp_path, coords=["x", "t"])
    require_truth(cases, U.size)
    np.testing.assert_allclose(np.sort(queries.read_inputs(tmp_path, signature)[0]["a"]), A)


@pytest.mark.parametrize(
    ("name", "message"),
    [("run3.csv", "run3.csv has no rows of numbers"), ("inputs.csv", "inputs.csv has no rows of numbers")],
)
def test_a_damaged_file_among_the_runs_is_not_passed_over(tmp_path, name, message):
    for run in range(12):
        write_run(tmp_path, "by file", run)
    (tmp_path / name).write_text("")
    with pytest.raises(UserError, match=message):
        load(tmp_path, coords=["x", "t"])


def test_no_subfolder_is_lost_for_how_its_number_is_written_or_for_its_own_settings(tmp_path):
    for name in ("1", "2.5", "3e0", "4p5", "5", "6", "-7"):
        (folder := tmp_path / f"a={name}").mkdir()
        (folder / "config.yaml").write_text("solver: mine")
        np.savez(folder / "out.npz", u=X)
    assert sorted(queries.read_inputs(tmp_path, load(tmp_path)[0])[0]["a"]) == [-7, 1, 2.5, 3, 4.5, 5, 6]


def test_a_hyphen_before_every_number_may_be_a_sign(tmp_path):
    for run in range(1, 7):
        np.savez(tmp_path / f"a-{run}.npz", u=X * run)
    with pytest.raises(UserError, match="minus sign"):
        load(tmp_path)
    np.savez(tmp_path / "a1.npz", u=X)
    assert sorted(queries.read_inputs(tmp_path, load(tmp_path)[0])[0]["a"]) == [-6, -5, -4, -3, -2, -1, 1]


def test_a_problem_may_be_typed_with_tabs_and_typeset_signs(tmp_path):
    equation = "u_x = π·x² \N{MINUS SIGN} 2⁻¹"
    text = f"# at 20 °C\ndomain:\n\tx:\t[0, 1]\noutputs: [u]\nequations:\n    - {equation}\n\t- u(0) = 0\n"
    (tmp_path / "typed.yaml").write_text(text, encoding="utf-16")
    typed = problem_file.read_problem(tmp_path / "typed.yaml")
    plain = typed | {"equations": ["u_x = pi * x**2 - 0.5", "u(0) = 0"]}
    assert [own.residual for own in read_problem(typed).equations] == [
        own.residual for own in read_problem(plain).equations
    ]
    with pytest.raises(UserError, match="'∂' \\(partial differential\\)"):
        read_problem(typed | {"equations": ["∂u = 1"]})


def test_predict_takes_and_gives_complex_arrays_at_dates(tmp_path):
    a, days = np.random.default_rng(0).normal(size=(30, 2)) @ [1, 1j], np.arange(5)
    np.savez(tmp_path / "f.npz", a=a, t=np.datetime64("2024-03-01") + days, u=(2 + 1j) * a[:, None] * days)
    names = ["data.inputs=[a]", "data.outputs=[u]", "data.coords=[t]", f"data.train={tmp_path / 'f.npz'}"]
    opnet.train(["problem=dataset", *names, f"hydra.run.dir={tmp_path / 'run'}"])
    operator = opnet.load(tmp_path / "run")
    found = operator.predict({"a": [0.5j]}, grid={"t": [np.datetime64("2024-03-03")]}, fields=["u"])
    np.testing.assert_allclose(found["u"], [[-1 + 2j]], atol=1e-6)
    np.save(tmp_path / "new.npy", [0.5j])
    asked = [tmp_path / "run", tmp_path / "new.npy", "-o", tmp_path / "u.npz", "--grid", "t=2024-03-02T12:00"]
    assert CliRunner().invoke(app, ["predict", *map(str, asked)]).exit_code == 0
    np.testing.assert_allclose(np.load(tmp_path / "u.npz")["u"], [[-0.75 + 1.5j]], atol=1e-6)
