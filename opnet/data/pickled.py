"""NumPy arrays out of a pickle, without running it.

The few names that such a pickle refers to resolve to inert stand-ins, which only collect its bytes.
NumPy's own constructors stay out of reach, because they accept raw pointers as objects.
"""

import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

from opnet.errors import UserError


class PickledType:
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple) -> None:
        self.code = state[1] + self.code


class PickledArray:
    def __init__(self, *_: Any) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def contents(self) -> np.ndarray | list:
        """An array of numbers, or the items of an array of objects."""
        *_, shape, kind, fortran, data = self.state
        if isinstance(data, list):
            numbers = all(isinstance(item, int | float) for item in data)
            return np.array(data, dtype=float).reshape(shape) if numbers else data
        return np.frombuffer(data, kind.code).reshape(shape, order="F" if fortran else "C")


class PickledScalar:
    def __init__(self, kind: PickledType, data: bytes) -> None:
        self.value = np.frombuffer(data, kind.code)[0]


STAND_INS: dict[str, type] = {
    "numpy.dtype": PickledType,
    "numpy.ndarray": PickledArray,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy._core.multiarray._reconstruct": PickledArray,
    "numpy.core.multiarray.scalar": PickledScalar,
    "numpy._core.multiarray.scalar": PickledScalar,
}


def unpickle(stream: IO[bytes], file: Path) -> Any:
    class ArraysOnly(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            if f"{module}.{name}" not in STAND_INS:
                raise refusal(file, f"{module}.{name}")
            return STAND_INS[f"{module}.{name}"]

    return ArraysOnly(stream).load()


def refusal(file: Path, what: str) -> UserError:
    return UserError(
        f"{file} holds a pickled Python object ({what}), and opening that could run code. "
        "Save plain arrays or tensors in its place."
    )
