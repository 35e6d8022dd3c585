"""Every stored format gives the same named arrays, runs no code, and is refused clearly when broken."""

import os
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import torch

from opnet.data import files, tables
from opnet.errors import UserError

ARRAYS = {"a": np.arange(6.0).reshape(2, 3) / 2, "u": np.arange(24, dtype=np.float32).reshape(2, 3, 4)}


def write_hdf5(path, arrays, matlab=False):
    with h5py.File(path, "w", userblock_size=512 if matlab else 0) as store:
        for name, values in arrays.items():
            store[name] = values.T if matlab else values
    if matlab:
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_folder(path, arrays):
    path.mkdir()
    np.savetxt(path / "a.csv", arrays["a"], delimiter=",")
    torch.save(torch.from_numpy(arrays["u"]), path / "u.pt")


WRITERS = {
    "plain.npz": lambda path, arrays: np.savez(path, **arrays),
    "packed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "five.mat": scipy.io.savemat,
    "seven.mat": lambda path, arrays: write_hdf5(path, arrays, matlab=True),
    "store.h5": write_hdf5,
    "tensors.pt": lambda path, arrays: torch.save({k: torch.from_numpy(v) for k, v in arrays.items()}, path),
    "arrays.pt": lambda path, arrays: torch.save(arrays, path),
    "folder": write_folder,
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_back_what_was_stored(tmp_path, name):
    WRITERS[name](tmp_path / name, ARRAYS)
    arrays = files.read(tmp_path / name)
    for key, values in ARRAYS.items():
        np.testing.assert_array_equal(arrays[key], values, strict=True)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "folder"])
def test_a_truncated_file_is_named(tmp_path, name):
    WRITERS[name](tmp_path / name, ARRAYS)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size * 3 // 4)
    with pytest.raises(UserError, match=f"{name}.*truncated"):
        dict(files.read(tmp_path / name))


def test_parts_of_lists_structs_and_groups_have_dotted_names(tmp_path):
    ragged = np.empty(2, dtype=object)
    ragged[:] = [ARRAYS["a"], np.asfortranarray(ARRAYS["u"])]
    np.savez(tmp_path / "f.npz", X=ragged)
    scipy.io.savemat(tmp_path / "f.mat", {"X": ragged, "run": ARRAYS})
    write_hdf5(tmp_path / "f.h5", {"run/u": ARRAYS["u"]})
    for file, name in [("npz", "X.1"), ("mat", "X.1"), ("mat", "run.u"), ("h5", "run/u"), ("h5", "u")]:
        np.testing.assert_array_equal(files.read(tmp_path / f"f.{file}")[name], ARRAYS["u"])


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["f.npz", "f.pt"])
def test_a_pickle_never_runs(tmp_path, name):
    payload = MakesFolder(tmp_path / "ran")
    if name == "f.pt":
        torch.save({"a": payload}, tmp_path / name)
    else:
        np.savez(tmp_path / name, a=np.array([payload], dtype=object))
    with pytest.raises(UserError, match="could run code"):
        files.read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_an_array_too_large_is_refused_from_its_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "f.npz", "w") as archive, archive.open("u.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (10**7,) * 2}
        )
    with h5py.File(tmp_path / "f.h5", "w") as store:
        store.create_dataset("u", (10**7,) * 2, "f8", chunks=(10, 10))
    for name in ("f.npz", "f.h5"):
        with pytest.raises(UserError, match=r"800,000\.0 GB"):
            files.read(tmp_path / name)["u"]


def test_unknown_names_and_paths_say_what_there_is(tmp_path):
    np.savez(tmp_path / "f.npz", **ARRAYS, z=np.ones(2, complex))
    with pytest.raises(UserError, match=r"no array or column 'v'(.|\n)*a \(2, 3\), u \(2, 3, 4\)"):
        files.read(tmp_path / "f.npz")["v"]
    with pytest.raises(UserError, match=r"z\.re"):
        files.read(tmp_path / "f.npz")["z"]
    with pytest.raises(UserError, match="no file or folder"):
        files.read(tmp_path / "g.npz")


CLEAN = "case,load,u\n0,1.5,-0.25\n1,1200.5,\n2,3,1e-3\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "quoted decimal commas": 'case,load,u\n0,"1,5","-0,25"\n1,"1200,5",\n2,3,"0,001"\n',
    "spaces": CLEAN.replace(",\n", ",nan \n").replace(",", "  "),
    "notes": 'case,load,u,note\n0,1.5,-0.25,5" pipe\n1,1200.5,,"a ""b"",\n\n1,2"\n2,3,1e-3,"c,"\n',
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title with a number": "Beam runs, 2024\n" + CLEAN,
    "title": "Beam runs, March 2024\n\n" + CLEAN,
    "padded title and blank rows": "Runs;;\n;;\n" + SEMICOLONS.replace("\n1", "\n;;\n\n1") + ";;\n",
    "letter case and spaces": CLEAN.replace("case,load,u", "Case, LOAD , U"),
    "units": CLEAN.replace("u\n", "u\n-,kN,mm\n"),
    "commented header": "# " + CLEAN,
    "separator at the ends": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("long", [False, True])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, how, long):
    if long:
        monkeypatch.setattr(tables, "PIECE", SAVED[how].index("1200"))
    (tmp_path / "t.csv").write_bytes(SAVED[how].encode())
    table = files.read(tmp_path / "t.csv")
    np.testing.assert_array_equal(table["load"], [1.5, 1200.5, 3])
    np.testing.assert_array_equal(table["u"], [-0.25, np.nan, 1e-3])
    np.testing.assert_array_equal(table.find("u").labels, [0, 1, 2])


@pytest.mark.parametrize("header", ["load\n", "load\nkN\n", "load\n-\n", "Runs of 2024\nload\n"])
def test_a_single_column_keeps_its_name(tmp_path, header):
    (tmp_path / "t.csv").write_text(header + "1.5\n2\n")
    np.testing.assert_array_equal(files.read(tmp_path / "t.csv")["load"], [1.5, 2])


@pytest.mark.parametrize("header", ["", "Shapes\n", "s0,s1,s2\n", "0,1,2\n"])
def test_a_table_as_a_whole_is_an_array(tmp_path, header):
    (tmp_path / "a.csv").write_text(header + "0.5,1,2\n3,4,5\n")
    np.testing.assert_array_equal(files.read(tmp_path)["a"], [[0.5, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1200.5", "high"), "Line 3 .* 'high' in column load"),
        (CLEAN.replace("1200.5", "1,200.5"), "Line 3 .* 4 cells"),
        ('case,load,u\n0,"1,200",1\n1,3,2\n', "decimals or thousands"),
        (SEMICOLONS.replace("1200,5", "1.200"), "Line 3 .* among decimal commas"),
        (CLEAN.replace("1200.5", ""), "missing .* on line 3"),
        ("1,5\n2,25\n", "two numbers or one"),
        ("#DIV/0!,1\n2,3\n4,5\n", "Line 1 .* '#DIV/0!'"),
        ("u;load\n0,5;1.200\n1,5;3\n", "Line 2 .* among decimal commas"),
        ("load\nn/a\n2.5\n3\n", "missing .* on line 2"),
        ('load\n""\n2.5\n3\n', "missing .* on line 2"),
        ("load\nabout 1.5\n2.5\n3\n", "Line 2 .* 'about 1.5'"),
        ("n/a,n/a\n2.5,1\n3,4\n", "missing .* on line 1"),
        ("case load u\n0 1 2\n0 3 1 234.5\n1 1 2\n", "Line 3 .* 4 cells"),
        ("case load u\n0 1 2\n1 7.5\n1 1 2\n", "Line 3 .* 2 cells"),
        ('load,note\n1,"a\nb"\nhigh,c\n2,d\n', "Line 4 .* 'high'"),
        ('load,note\n1,a\n2,"b\n3,c\n', "Line 3 .* opens a quote"),
        (CLEAN[:-6], "truncated"),
        ("case,load,u\n", "no rows of numbers"),
    ],
)
def test_a_bad_table_names_the_line_and_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        files.read(tmp_path / "t.csv").find("load" if "load" in text else "t").read_finite("input")
