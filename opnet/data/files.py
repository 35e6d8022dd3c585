"""Each stored format as named arrays. Only headers are read here, wherever the format allows."""

from __future__ import annotations

import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from opnet.data.arrays import Arrays, Stored, reading, refused, stem_of
from opnet.data.names import last_part
from opnet.data.nested import in_memory, leaves
from opnet.data.pickled import STAND_INS, refusal, unpickle, unpickle_tensors
from opnet.errors import UserError
from opnet.files import data_files
from opnet.memory import require_memory

#: By suffix: a module of this package, which is imported only when it is needed, and the reader in it.
#: A reader gives the name "" to an array that has only its file's, and ".0" to a part of that.
READERS = {
    ".npz": "files.read_npz",
    ".npy": "files.read_npy",
    **dict.fromkeys([".pt", ".pth"], "files.read_torch"),
    ".mat": "matlab.read_matlab",
    **dict.fromkeys([".h5", ".hdf5"], "hdf5.read_hdf5"),
    **dict.fromkeys([".nc", ".nc4", ".cdf"], "hdf5.read_netcdf"),
    **dict.fromkeys([".csv", ".tsv", ".txt", ".dat", ".tec"], "tables.read_text"),
    **dict.fromkeys([".csv.gz", ".tsv.gz", ".txt.gz", ".dat.gz"], "tables.read_text"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "tables.read_workbook"),
    ".parquet": "tables.read_parquet",
    **dict.fromkeys([".vtu", ".vtk", ".vtp", ".vts", ".vtr", ".vti"], "meshes.read_vtk"),
    ".msh": "meshes.read_gmsh",
}


def read(path: Path | str) -> Arrays:
    """The arrays of a file, or of the files in a folder and its subfolders, each under its file's name."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"There is no file or folder {path.absolute()}.")
    if not path.is_dir():
        if _suffix(path) not in READERS:
            raise UserError(f"{path} is not in a format that opnet reads: {', '.join(READERS)}, or a folder.")
        return Arrays(path, _arrays(path, ""))
    stored = []
    for file in data_files(path):
        if _suffix(file) not in READERS or file.name.startswith("~$"):  # Excel's lock on an open workbook
            continue
        name = ".".join([*file.parent.relative_to(path).parts, stem_of(file)])
        try:
            stored += _arrays(file, name)
        except UserError as error:  # It may be a log or a README, which nobody will ask for.
            stored.append(refused(name, file, error))
    if not stored:
        raise UserError(f"The folder {path} has no file that opnet reads: {', '.join(READERS)}.")
    return Arrays(path, stored)


def _suffix(file: Path) -> str:
    return file.name[len(stem_of(file)) :].lower()


def _arrays(file: Path, prefix: str) -> list[Stored]:
    module, reader = READERS[_suffix(file)].split(".")
    read_file = getattr(import_module(f"opnet.data.{module}"), reader)
    with reading(file):
        found = list(read_file(file))
    stem, named = prefix or stem_of(file), []
    is_taken = not prefix and any(last_part(array.name).lower() == stem.lower() for array in found)
    for array in found:
        if array.name.startswith("."):
            named.append(replace(array, name=stem + array.name))
        elif array.name:
            named.append(replace(array, name=f"{prefix}.{array.name}") if prefix else array)
        elif not is_taken:
            named.append(replace(array, name=stem))
    return named


def _numpy(file: Path, name: str, stream: IO[bytes], fetch: Callable[[], np.ndarray]) -> Iterator[Stored]:
    is_old = np.lib.format.read_magic(stream) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
    shape, _, dtype = header(stream)
    if dtype.hasobject:
        items = unpickle(stream, file).contents()
        yield from in_memory(items if shape else items[0], name, file)
    elif dtype.names:
        require_memory(math.prod(shape) * dtype.itemsize, str(file))
        yield from in_memory(fetch(), name, file)
    else:
        yield Stored(name, file, shape, dtype.itemsize, fetch, dtype.kind == "c")


def read_npy(file: Path) -> Iterator[Stored]:
    with file.open("rb") as stream:
        yield from _numpy(file, "", stream, partial(np.load, file, allow_pickle=False))


def read_npz(file: Path) -> Iterator[Stored]:
    def fetch(member: str) -> np.ndarray:
        with np.load(file, allow_pickle=False) as archive:
            return archive[member]

    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as stream:
                    yield from _numpy(file, member.removesuffix(".npy"), stream, partial(fetch, member))


def read_torch(file: Path) -> Iterator[Stored]:
    mapped = zipfile.is_zipfile(file)
    if not mapped:
        require_memory(file.stat().st_size, str(file))

    def contents() -> Any:
        try:
            with (
                torch.serialization.safe_globals([(kind, name) for name, kind in STAND_INS.items()]),
                warnings.catch_warnings(action="ignore"),
            ):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise refusal(file, named[1]) from error
            if "Unsupported operand" not in str(error):
                raise ValueError("it holds no plain tensors") from error
            if not mapped:
                raise ValueError("it is no archive of torch.save, nor a pickle of protocol 2") from error
            return unpickle_tensors(file)

    def arrays() -> dict[str, np.ndarray]:
        return {name.removeprefix("."): values for name, values in leaves(contents(), "")}

    def fetch(name: str) -> np.ndarray:
        # A mapping of its own for each array, since tensors of one file may share their memory.
        return np.require(arrays()[name], requirements="C")

    for name, values in arrays().items():
        is_complex = values.dtype.kind == "c"
        yield Stored(name, file, values.shape, values.itemsize, partial(fetch, name), is_complex)
