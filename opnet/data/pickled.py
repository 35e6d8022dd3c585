"""NumPy arrays out of a pickle, without running it.

The few names that such a pickle refers to resolve to inert stand-ins, which only collect its bytes.
NumPy's own constructors stay out of reach, because they accept raw pointers as objects.
"""

import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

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


class PickledBuffer(PickledArray):
    """An array as protocol 5 writes it."""

    def __init__(self, data: bytes, kind: PickledType, shape: tuple, order: str) -> None:
        self.state = (shape, kind, order == "F", bytes(data))


class PickledTensor(PickledArray):
    """A view of a storage in an archive of torch.save. PyTorch checks that it stays within the storage."""

    def __init__(self, storage: torch.Tensor, offset: int, shape: tuple, strides: tuple, *rest: Any) -> None:
        flags = rest[2] if len(rest) > 2 else {}
        tensor = storage.as_strided(shape, strides, offset)
        tensor = tensor.conj() if flags.get("conj") else tensor
        self.state = (-tensor if flags.get("neg") else tensor,)

    def contents(self) -> Any:
        return self.state[0]


class PickledDict(dict):
    pass


STAND_INS: dict[str, type] = {
    "numpy.dtype": PickledType,
    "numpy.ndarray": PickledArray,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy._core.multiarray._reconstruct": PickledArray,
    "numpy.core.multiarray.scalar": PickledScalar,
    "numpy._core.multiarray.scalar": PickledScalar,
}
STORAGES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
#: With those that only later protocols and tensors need. A storage's class stands for its type's name.
ALL_STAND_INS: dict[str, Any] = {
    **STAND_INS,
    **{f"torch.{name}Storage": kind for name, kind in STORAGES.items()},
    **dict.fromkeys(["numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer"], PickledBuffer),
    "torch._utils._rebuild_tensor_v2": PickledTensor,
    "collections.OrderedDict": PickledDict,
}
#: A member of a zip archive starts with a header of this form, which ends in the lengths of two more fields.
MEMBER_HEADER = struct.Struct("<26x2H")


class ArraysOnly(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], file: Path) -> None:
        super().__init__(stream)
        self.file = file

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in ALL_STAND_INS:
            raise refusal(self.file, f"{module}.{name}")
        return ALL_STAND_INS[f"{module}.{name}"]


def unpickle(stream: IO[bytes], file: Path) -> Any:
    return ArraysOnly(stream, file).load()


def unpickle_tensors(file: Path) -> Any:
    """An archive of torch.save in pickle protocol 4 or 5, for which PyTorch has no safe reader."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        mapped = np.memmap(file, mode="c")

        class WithStorages(ArraysOnly):
            def persistent_load(self, key: Any) -> torch.Tensor:
                member, kind = members[f"data/{key[2]}"], getattr(torch, key[1])
                if member.compress_type != zipfile.ZIP_STORED or key[1] not in STORAGES.values():
                    raise ValueError("its tensors are not stored as torch.save leaves them")
                start = member.header_offset + MEMBER_HEADER.size
                start += sum(MEMBER_HEADER.unpack_from(mapped.data, member.header_offset))
                return torch.from_numpy(mapped[start : start + member.file_size]).view(kind)

        with archive.open(members["data.pkl"]) as stream:
            return WithStorages(stream, file).load()


def refusal(file: Path, what: str) -> UserError:
    return UserError(
        f"{file} holds a pickled Python object ({what}), and opening that could run code. "
        "Save plain arrays or tensors in its place."
    )
