"""MATLAB files of every version, with their structs, cells, tables, times and sparse arrays."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.io import loadmat

from opnet.data.arrays import Stored, library, reading, refused
from opnet.data.hdf5 import read_hdf5, require_self_contained
from opnet.data.nested import in_memory
from opnet.errors import UserError
from opnet.memory import require_memory

NUMERIC = re.compile(r"(complex )?(double|single|logical|u?int\d+)")


def read_matlab(file: Path) -> Iterator[Stored]:
    with warnings.catch_warnings(action="ignore"):  # It sets an option that pandas has deprecated.
        matio = library("matio", "matlab", file)

    def fetch(name: str) -> Any:
        with warnings.catch_warnings(action="ignore"):  # They are about formats for display.
            return matio.load_from_mat(file, variable_names=[name])[name]

    def plain(name: str) -> np.ndarray:
        """Without the second copy that mat-io makes. Version 7.3 is HDF5, with the axes reversed."""
        return datasets[name].fetch().T if datasets else loadmat(file, variable_names=[name])[name]

    require_self_contained(file)
    datasets = {array.name: array for array in read_hdf5(file)} if h5py.is_hdf5(file) else {}
    for name, (shape, kind) in matio.whosmat(file).items():
        kind = kind or "double"  # Other programs leave the class out.
        if NUMERIC.fullmatch(kind) and all(shape):
            is_complex = kind.startswith("complex")
            size = (8 if kind.endswith("double") else 4) * (1 + is_complex)
            yield Stored(name, file, shape, size, partial(plain, name), is_complex)
        else:
            require_memory(file.stat().st_size, str(file))
            try:
                with reading(file):
                    value = fetch(name)
            except UserError as error:
                yield refused(name, file, error)
                continue
            if kind == "sparse":  # It stays so until it is asked for.
                yield Stored(name, file, shape, 8, value.toarray, value.dtype.kind == "c")
            else:
                no_numbers = UserError(f"'{name}' in {file} is a MATLAB {kind} without arrays of numbers.")
                yield from list(in_memory(value, name, file)) or [refused(name, file, no_numbers)]
