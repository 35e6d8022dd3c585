"""The arrays inside what a library has read into memory: dicts, lists, structs, cells and data frames."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opnet.data.arrays import Stored
from opnet.data.pickled import PickledArray, PickledScalar

Number = int | float | complex


def leaves(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, PickledArray):
        value = value.contents()
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    if hasattr(value, "toarray"):  # a sparse matrix
        value = value.toarray()
    if hasattr(value, "reset_index"):  # a data frame, whose index may hold times
        frame = value.reset_index() if value.index.name else value
        value = {key: np.asarray(frame[key]) for key in frame}
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {key: value[key].item() if value.size == 1 else value[key] for key in value.dtype.names}
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, list | tuple):
        plain = any(all(isinstance(item, kind) for item in value) for kind in (Number, str))
        value = np.array(value) if plain else dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}")
    elif isinstance(value, np.ndarray | np.generic | Number | PickledScalar):
        yield name, np.asarray(value.value if isinstance(value, PickledScalar) else value)


def in_memory(value: Any, name: str, file: Path) -> Iterator[Stored]:
    for leaf, values in leaves(value, name):
        yield Stored.of(leaf, file, values)
