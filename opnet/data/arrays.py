"""Named arrays that are known by their headers, and read only when they are asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opnet.errors import UserError, suggest
from opnet.memory import require_memory

STORE_LESS = "Store fewer cases or points, or float32 in place of float64."


@dataclass(frozen=True, eq=False)
class Stored:
    """One array of a file. Each `fetch` gives values that nothing else holds."""

    name: str
    file: Path
    shape: tuple[int, ...]
    itemsize: int
    fetch: Callable[[], np.ndarray]
    #: For a table: the line of the file that each row stands on, and each row's `case`, if it has one.
    lines: np.ndarray | None = None
    labels: np.ndarray | None = None

    def __str__(self) -> str:
        return f"'{self.name}' in {self.file}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * max(self.itemsize, 4)

    def read(self) -> np.ndarray:
        """The values as float64, or as float32 where that loses nothing."""
        require_memory(self.bytes, f"{self}, of shape {self.shape},", STORE_LESS)
        with reading(self.file):
            values = np.asarray(self.fetch())
        if values.dtype.kind == "c" or values.dtype.names == ("real", "imag"):
            raise UserError(f"{self} is complex. Store its real and imaginary parts as two arrays.")
        if values.dtype.kind not in "biuf":
            raise UserError(f"{self} holds text or records ({values.dtype}), where numbers are needed.")
        if not values.size:
            raise UserError(f"{self} is empty: its shape is {values.shape}.")
        narrow = values.itemsize <= (4 if values.dtype.kind == "f" else 2)
        return np.require(values, np.float32 if narrow else np.float64, "W")

    def read_finite(self, role: str, missing: bool = False) -> np.ndarray:
        """The values, refused if any is infinite or, unless they may be `missing`, NaN."""
        values = self.read()
        ends = [np.fmin.reduce(values, None), np.fmax.reduce(values, None)]
        if not np.isinf(ends).any() and (missing or not np.isnan(values.min())):
            return values
        at = np.unravel_index((np.isinf(values) if missing else ~np.isfinite(values)).argmax(), values.shape)
        place = f"at index {list(map(int, at))}" if self.lines is None else f"on line {self.lines[at[0]]}"
        found = "infinite" if np.isinf(values[at]) else "missing (NaN or empty)"
        fix = (
            "Write NaN for a missing value." if missing else "Only outputs may have gaps: mend or remove it."
        )
        raise UserError(f"The {role} {self} is {found} {place}. {fix}")


class Arrays(Mapping[str, np.ndarray]):
    """The arrays of a file or folder. Parts of a group, struct, list or table are named `whole.part`."""

    def __init__(self, path: Path, stored: Iterable[Stored]) -> None:
        self.path, self.stored = path, list(stored)

    def matches(self, name: str) -> list[Stored]:
        """The arrays that `name` can mean: in full or by its last part, and else in another letter case."""
        name = name.replace("/", ".").strip(". ")
        for spell in (str, str.lower):
            whole = [array for array in self.stored if spell(array.name) == spell(name)]
            parts = [array for array in self.stored if spell(array.name).endswith(f".{spell(name)}")]
            # A table u.csv with a column u means the column.
            if own := [array for array in parts if any(array.file == other.file for other in whole)]:
                return own if own[0].lines is not None else whole
            if whole or parts:
                return whole or parts
        return []

    def find(self, name: str, beside: Stored | None = None) -> Stored:
        """The array called `name`; among several, the one in the same file as `beside`."""
        found = self.matches(name)
        if len(found) > 1 and beside is not None:
            found = [array for array in found if array.file == beside.file] or found
        if len(found) > 1:
            options = ", ".join(f"{array.name} ({array.file.name})" for array in found)
            raise UserError(f"'{name}' can mean several arrays in {self.path}: {options}. Keep or name one.")
        if not found:
            near = suggest(name, self)
            hint = f" {near}" if near.startswith("Did") else ""
            raise UserError(f"{self.path} has no array or column '{name}'.{hint}\n{self.listing()}")
        return found[0]

    def listing(self) -> str:
        shown = [f"{array.name} {array.shape}" for array in self.stored[:40]]
        more = f" and {len(self) - len(shown)} more" if len(self) > len(shown) else ""
        return f"It holds: {', '.join(shown) or 'no arrays'}{more}."

    def __contains__(self, name: object) -> bool:
        return bool(self.matches(str(name)))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.find(name).read()

    def __iter__(self) -> Iterator[str]:
        return (array.name for array in self.stored)

    def __len__(self) -> int:
        return len(self.stored)


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn whatever a library raises on a broken file into a message about that file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise UserError(
            f"{file} cannot be read: it is truncated, damaged or not a {file.suffix} file ({cause}). "
            "Copy or save it again."
        ) from error
