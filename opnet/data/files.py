"""Each stored format as named arrays. Only headers are read here, wherever the format allows."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from opnet.data.arrays import Arrays, Stored, reading
from opnet.data.pickled import STAND_INS, PickledArray, PickledScalar, refusal, unpickle
from opnet.errors import UserError
from opnet.memory import require_memory


def read(path: Path | str) -> Arrays:
    """The arrays of a file, or of a folder's files, each under its file's name."""
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"There is no file or folder {path.absolute()}.")
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if file.suffix.lower() in (".npy", ".pt", ".csv")]
        files = [file for file in files if not file.name.startswith(".")]
        if not files:
            raise UserError(f"The folder {path} has no .npy, .pt or .csv files. Name a data file itself.")
        return Arrays(path, [array for file in files for array in _arrays(file, file.stem)])
    if path.suffix.lower() not in READERS:
        raise UserError(f"{path} is not in a format that opnet reads: {', '.join(READERS)}, or a folder.")
    return Arrays(path, _arrays(path, ""))


def _arrays(file: Path, prefix: str) -> list[Stored]:
    with reading(file):
        return list(READERS[file.suffix.lower()](file, prefix))


def _leaves(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays inside nested dicts, lists, structs and cells."""
    if isinstance(value, PickledArray):
        value = value.contents()
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).detach().to_dense().numpy()
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {key: value[key].item() if value.size == 1 else value[key] for key in value.dtype.names}
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, list | tuple):
        numbers = all(isinstance(item, int | float) for item in value)
        value = np.array(value) if numbers else dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, np.ndarray | int | float | PickledScalar):
        yield name, np.asarray(value.value if isinstance(value, PickledScalar) else value)


def _in_memory(value: Any, name: str, file: Path) -> Iterator[Stored]:
    for leaf, values in _leaves(value, name):
        yield Stored(leaf, file, values.shape, values.itemsize, values.copy)


def _numpy(
    file: Path, name: str, opened: Callable[[], AbstractContextManager[IO[bytes]]]
) -> Iterator[Stored]:
    def fetch() -> np.ndarray:
        with opened() as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    with opened() as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(stream)
        if not dtype.hasobject:
            yield Stored(name, file, shape, dtype.itemsize, fetch)
            return
        items = unpickle(stream, file).contents()
        yield from _in_memory(items if shape else items[0], name, file)


def _npy(file: Path, prefix: str) -> Iterator[Stored]:
    return _numpy(file, file.stem, lambda: file.open("rb"))


def _npz(file: Path, prefix: str) -> Iterator[Stored]:
    def opened(member: str) -> IO[bytes]:
        with zipfile.ZipFile(file) as archive:
            return archive.open(member)

    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
    for member in members:
        yield from _numpy(file, member.removesuffix(".npy").replace("/", "."), partial(opened, member))


def _torch(file: Path, prefix: str) -> Iterator[Stored]:
    mapped = zipfile.is_zipfile(file)
    if not mapped:
        require_memory(file.stat().st_size, str(file))

    def leaves() -> dict[str, np.ndarray]:
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in STAND_INS.items()]):
                contents = torch.load(file, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise refusal(file, named[1]) from error
            raise ValueError("it holds no plain tensors") from error
        return {name or file.stem: values for name, values in _leaves(contents, prefix)}

    def fetch(name: str) -> np.ndarray:
        # A mapping of its own for each array, since tensors of one file may share their memory.
        return np.require(leaves()[name], requirements="C")

    for name, values in leaves().items():
        yield Stored(name, file, values.shape, values.itemsize, partial(fetch, name))


def _hdf5(file: Path, prefix: str, matlab: bool = False) -> Iterator[Stored]:
    import h5py

    def fetch(key: str) -> np.ndarray:
        with h5py.File(file) as store:
            # MATLAB writes column-major, so its axes arrive reversed.
            return store[key][()].T if matlab else store[key][()]

    with h5py.File(file) as store:
        keys: list[str] = []
        store.visit_links(keys.append)
        local = [key for key in keys if not isinstance(store.get(key, getlink=True), h5py.ExternalLink)]
        nodes = {key: store.get(key) for key in local if not key.startswith("#")}
        for key, node in list(nodes.items()):
            if isinstance(node, h5py.Dataset) and h5py.check_ref_dtype(node.dtype):
                del nodes[key]
                nodes |= {f"{key}/{index}": store[cell] for index, cell in enumerate(node[()].T.flat)}
        for key, node in nodes.items():
            if isinstance(node, h5py.Dataset) and node.shape is not None:
                shape = node.shape[::-1] if matlab else node.shape
                yield Stored(
                    key.replace("/", "."), file, shape, node.dtype.itemsize, partial(fetch, node.name)
                )


def _matlab(file: Path, prefix: str) -> Iterator[Stored]:
    from scipy.io import loadmat, matlab, whosmat

    def fetch(name: str) -> np.ndarray:
        values = loadmat(file, variable_names=[name])[name]
        return values if isinstance(values, np.ndarray) else values.toarray()

    if matlab.matfile_version(file)[0] == 2:
        yield from _hdf5(file, prefix, matlab=True)
        return
    for name, shape, kind in whosmat(file):
        if kind in ("struct", "cell"):
            require_memory(file.stat().st_size, str(file))
            yield from _in_memory(fetch(name), name, file)
        else:
            yield Stored(name, file, shape, 8 if kind == "double" else 4, partial(fetch, name))


def _csv(file: Path, prefix: str) -> Iterator[Stored]:
    from opnet.data.tables import read_table

    return read_table(file, prefix)


READERS: dict[str, Callable[[Path, str], Iterator[Stored]]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".mat": _matlab,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
    ".pt": _torch,
    ".pth": _torch,
    ".csv": _csv,
    ".tsv": _csv,
}
