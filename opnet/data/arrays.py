"""Named arrays that are known by their headers, and read only when they are asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from opnet.data.names import part_of, spellings, split_parts
from opnet.data.times import seconds
from opnet.errors import UserError, suggest
from opnet.memory import require_memory

STORE_LESS = "Store fewer cases or points, or float32 in place of float64."
#: Single precision cannot hold a coordinate if it rounds by these shares of its span and of its usual step.
COARSE_IN_SPAN, COARSE_IN_STEP = 1e-4, 0.02
MOST_COMPONENTS = 9


@dataclass(frozen=True, eq=False)
class Stored:
    """One array of a file. Each `fetch` gives values that nothing else holds."""

    name: str
    file: Path
    shape: tuple[int, ...]
    itemsize: int
    fetch: Callable[[], np.ndarray]
    is_complex: bool = False
    #: The names of its axes, where the format has them.
    dims: Sequence[str] = ()
    #: In a mesh file: gives its nodes by coordinate, and its triangles or tetrahedra.
    cells: Callable[[], tuple[dict[str, np.ndarray], np.ndarray]] | None = None
    #: Why it cannot be read. That matters only once it is asked for.
    fault: UserError | None = None
    #: For a table: the line of the file that each row stands on, and each row's `case`, if it has one.
    lines: np.ndarray | None = None
    labels: np.ndarray | None = None
    #: Each label as the file has it.
    spellings: Mapping[object, str] = field(default_factory=dict)
    #: For a table as a whole: its columns' names or positions, if its header has either.
    columns: Sequence[str] = ()
    positions: np.ndarray | None = None
    #: For a column: gives its cells, which may be text.
    as_typed: Callable[[], list] | None = None
    #: What a run that uses it has to tell its user, since it could be read in another way.
    guess: str = ""

    @classmethod
    def of(cls, name: str, file: Path, values: np.ndarray, **others: Any) -> Stored:
        return cls(name, file, values.shape, values.itemsize, values.copy, values.dtype.kind == "c", **others)

    def __str__(self) -> str:
        return f"'{self.name}' in {self.file}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * max(self.itemsize, 4)

    @property
    def length(self) -> int:
        """Of its first axis that is longer than 1."""
        return (squeezed(self.shape) or (1,))[0]

    @property
    def is_column(self) -> bool:
        return self.lines is not None and not self.is_table

    @property
    def is_table(self) -> bool:
        return self.lines is not None and len(self.shape) == 2

    def rows(self, index: np.ndarray) -> Stored:
        """Some rows of a table or of a column."""
        lines, labels = (None if own is None else own[index] for own in (self.lines, self.labels))
        shape = (len(index), *self.shape[1:])
        return replace(self, shape=shape, fetch=lambda: self.fetch()[index], lines=lines, labels=labels)

    def part(self, part: str) -> Stored | None:
        """Its part `re` or `im`, or one of the components on its last axis."""
        shape, size = self.shape, self.itemsize // 2 if self.is_complex else self.itemsize
        if part.isdigit():
            if len(shape) < 2 or int(part) >= shape[-1] or self.is_table:
                return None
            shape, size = shape[:-1], self.itemsize
        return replace(
            self,
            name=f"{self.name}.{part}",
            shape=shape,
            itemsize=size,
            fetch=lambda: part_of(np.asarray(self.fetch()), part).copy(),
            is_complex=self.is_complex and part.isdigit(),
            dims=self.dims[: len(shape)],
            columns=(),
        )

    def read(self) -> np.ndarray:
        """The values as float64, or as float32 where that loses nothing."""
        require_memory(self.bytes, f"{self}, of shape {self.shape},", STORE_LESS)
        with reading(self.file):
            values = seconds(np.asarray(self.fetch()))
        if values.dtype.kind == "c":
            raise UserError(
                f"{self} is complex, where real numbers are needed. Name its part {self.name}.re."
            )
        if values.dtype.kind not in "biuf":
            raise UserError(f"{self} holds text or records ({values.dtype}), where numbers are needed.")
        if not values.size:
            raise UserError(f"{self} is empty: its shape is {values.shape}.")
        narrow = values.itemsize <= (4 if values.dtype.kind == "f" else 2)
        return np.require(values, np.float32 if narrow else np.float64, "W")

    def read_finite(self, role: str) -> np.ndarray:
        """The values, refused if any is infinite or, unless the `role` is that of an output, NaN."""
        values, may_have_gaps = self.read(), role == "output"
        # These reductions need no table of flags as large as the data.
        is_infinite = np.isinf([np.fmin.reduce(values, None), np.fmax.reduce(values, None)]).any()
        if not is_infinite and (may_have_gaps or not np.isnan(values.min())):
            return values
        wrong = np.isinf(values) if may_have_gaps else ~np.isfinite(values)
        at = np.unravel_index(wrong.argmax(), values.shape)
        place = f"at index {list(map(int, at))}" if self.lines is None else f"on line {self.lines[at[0]]}"
        if self.labels is not None and self.file.is_dir():
            place += f" of {self.spellings[self.labels[at[0]]]}"
        found = "infinite" if np.isinf(values[at]) else "missing (NaN or empty)"
        fix = "Write NaN for a missing value." if may_have_gaps else "Only outputs may have gaps. Mend it."
        raise UserError(f"The {role} {self} is {found} {place}. {fix}")

    def read_coordinate(self) -> np.ndarray:
        """Finite values, refused if single precision has rounded neighbours together, as in Unix time."""
        values = self.read_finite("coordinate")
        if values.dtype != np.float32 or values.size == 1:
            return values
        rounding, span = np.spacing(np.abs(values).max()), np.ptp(values)
        if rounding <= COARSE_IN_SPAN * span or (not span and rounding < 1):
            return values
        if span and rounding <= COARSE_IN_STEP * np.median(np.diff(np.unique(values))):
            return values
        raise UserError(
            f"The coordinate {self} is stored as float32, which near {values.max():.10g} counts in steps of "
            f"{rounding:g}: too coarse to tell its positions apart. Store it as float64, or count from 0."
        )


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def refused(name: str, file: Path, fault: UserError) -> Stored:
    return Stored(name, file, (), 0, np.empty(0).copy, fault=fault)


def stem_of(file: Path) -> str:
    return Path(file.stem).stem if file.suffix.lower() == ".gz" else file.stem


def in_order_of(array: Stored, labels: np.ndarray | None) -> Stored:
    """A table with one row a case, with its rows in the order of another table's `labels`."""
    if array.labels is None or labels is None:
        return array
    row_of = {label: row for row, label in enumerate(array.labels.tolist())}
    if len(row_of) < len(array.labels):
        raise UserError(f"{array.file} has several rows for a case. Name their coordinates with data.coords.")
    if odd := row_of.keys() ^ set(labels.tolist()):
        raise UserError(
            f"{array.file} and the table beside it have different cases: "
            f"only one of them has case {min(odd, key=str)!r}."
        )
    return array.rows(np.array([row_of[label] for label in labels.tolist()]))


class Arrays(Mapping[str, np.ndarray]):
    """The arrays of a file or folder. Parts of a group, struct, list or table are named `whole.part`."""

    def __init__(self, path: Path, stored: Iterable[Stored]) -> None:
        self.path, self.stored = path, list(stored)

    @cached_property
    def spelled(self) -> list[tuple[Stored, tuple[str, ...]]]:
        return [(array, spellings(array.name)) for array in self.stored]

    def matches(self, name: str) -> list[Stored]:
        """The arrays that `name` can mean: in full or by its last part.

        Failing that it may leave out a unit, be in another letter case, or name a part of an array.
        """
        for level, asked in enumerate(spellings(name, asked=True)):
            whole = [array for array, spelled in self.spelled if spelled[level] == asked]
            if not whole and (parts := self._ending(asked, level)):
                return parts
            if whole:
                # A table u.csv with a column u, in whatever unit, means the column.
                files, unitless = {array.file for array in whole}, level | 1
                inside = [array for array in self._ending(asked, unitless) if array.file in files]
                return inside if inside and inside[0].lines is not None else whole
        if not split_parts(name)[1]:
            return []
        rest, _, last = name.rpartition(".")
        return [part for array in self.matches(rest) if (part := array.part(last))]

    def _ending(self, part: str, level: int) -> list[Stored]:
        return [array for array, spelled in self.spelled if spelled[level].endswith(f".{part}")]

    def find(self, name: str, beside: Stored | None = None) -> Stored:
        """The array called `name`; among several, the one in the same group or file as `beside`."""
        found = self.matches(name)
        if beside is not None and "." in beside.name:
            grouped = self.matches(f"{beside.name.rpartition('.')[0]}.{name}")
            # In a folder, a file of the very name comes before a column.
            found = grouped if grouped and all(own.file == beside.file for own in found) else found
        if len(found) > 1 and beside is not None:
            found = [array for array in found if array.file == beside.file] or found
        if len(found) > 1:
            options = ", ".join(f"{array.name} ({array.file.name})" for array in found[:10])
            raise UserError(f"'{name}' can mean several arrays in {self.path}: {options}. Keep or name one.")
        if not found:
            near = suggest(name, self)
            hint = f" {near}" if near.startswith("Did") else ""
            raise UserError(f"{self.path} has no array or column '{name}'.{hint}\n{self.listing()}")
        if found[0].fault:
            raise found[0].fault
        return found[0]

    def side_by_side(self, names: Sequence[str], table: Stored) -> Stored:
        """Some columns of a table, as a table."""
        own = {array.name: array for array in self.stored if array.file == table.file}
        parts = [own.get(f"{table.name}.{name}") or own[name] for name in names]
        return replace(
            table,
            shape=(table.shape[0], len(parts)),
            fetch=lambda: np.stack([part.fetch() for part in parts], axis=1),
            columns=list(names),
        )

    def unnamed(self) -> Stored | None:
        """A file's table as a whole, or its only array if it was saved without a name."""
        if self.path.is_dir() or len({array.file for array in self.stored}) != 1:
            return None
        last = self.stored[-1]
        return last if last.is_table or (len(self) == 1 and last.name in (self.path.stem, "arr_0")) else None

    def listing(self) -> str:
        shown = [f"{array.name} {array.shape}" for array in self.stored[:40] if not array.fault]
        faults = [f"\n{array.fault}" for array in self.stored if array.fault][:3]
        more = f" and {len(self) - 40} more" if len(self) > 40 else ""
        return f"It holds: {', '.join(shown) or 'no arrays'}{more}.{''.join(faults)}"

    def __contains__(self, name: object) -> bool:
        return bool(self.matches(str(name)))

    def __getitem__(self, name: str) -> np.ndarray:
        return self.find(name).read()

    def __iter__(self) -> Iterator[str]:
        return (array.name for array in self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def library(module: str, extra: str, needed_for: object) -> Any:
    """A reader that is too heavy to come with opnet itself."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"Reading {needed_for} takes an extra: pip install 'opnet[{extra}]'") from error


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn whatever a library raises on a broken file into a message about that file."""
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(
            f"{file} cannot be read: {error.strerror}. Another program may have it open."
        ) from error
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise UserError(
            f"{file} cannot be read: it is truncated, damaged or not a {file.suffix} file ({cause}). "
            "Copy or save it again."
        ) from error
