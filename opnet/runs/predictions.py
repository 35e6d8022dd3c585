"""Answers as files: arrays in an .npz, or one row for each case and point in a .csv."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from opnet.fields import Points
from opnet.files import replacing_output
from opnet.report.wording import inert

ROWS_AT_ONCE = 2**16
#: The tables that may be written beside a .csv.
BESIDE = {"residuals": ".residual.csv", "errors": ".error.csv", "quantities": ".quantities.csv"}


@dataclass(frozen=True)
class Predictions:
    """Each field as (cases, ...), with a value for each of the `points`, whose coordinates have the `names`.

    A case may have a residual, an error, and a label from the file of inputs. Each of the `quantities` is
    (cases,), or (cases, times) on a grid in time.
    """

    names: list[str]
    points: Points
    fields: dict[str, np.ndarray]
    residuals: np.ndarray | None = None
    errors: np.ndarray | None = None
    labels: np.ndarray | None = None
    quantities: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def in_order(self, names: list[str]) -> Predictions:
        """With a grid's axes in another order."""
        if not self.points.grid:
            return self
        axes = [self.names.index(name) for name in names]
        points = Points(tuple(self.points.coords[axis] for axis in axes), grid=True)
        fields = {name: own.transpose(0, *(1 + axis for axis in axes)) for name, own in self.fields.items()}
        return replace(self, names=names, points=points, fields=fields)

    def arrays(self) -> dict[str, np.ndarray]:
        """Everything by name. Where a field has taken a name, the other array's ends in an underscore."""
        shape, arrays = next(iter(self.fields.values())).shape[1:], {}
        for name, values in zip(self.names, self.points.coords, strict=True):
            listed = self.points.shared and not self.points.grid
            arrays[name] = values.numpy().reshape(shape) if listed else values.numpy()
        arrays |= self.fields
        columns = {"residual": self.residuals, "error": self.errors, "case": self.labels}
        for name, column in (*self.quantities.items(), *columns.items()):
            if column is not None:
                arrays[f"{name}_" if name in arrays else name] = column
        return arrays


def write_npz(found: Predictions, path: Path) -> str:
    with replacing_output(path) as file:
        np.savez(file, allow_pickle=False, **found.arrays())
    return str(path)


def write_csv(found: Predictions, path: Path) -> str:
    """Columns `case`, coordinates and fields. All else goes in tables beside it."""
    cases: np.ndarray = np.arange(len(found)) if found.labels is None else found.labels
    if cases.dtype.kind == "U":
        cases = np.array([_cell(label) for label in cases.tolist()], dtype=object)
    fields = {name: own for name, own in found.fields.items() if own.dtype.kind != "c"}  # Its parts serve.
    columns = [
        cases.reshape(-1, *[1] * len(found.points.shape)),
        *(found.points.along(axis).numpy() for axis in range(len(found.names))),
        *(values.reshape(len(found), *found.points.shape) for values in fields.values()),
    ]
    _write_table(path, ["case", *found.names, *fields], columns)
    written = [str(path)]
    for name, column in (("residual", found.residuals), ("error", found.errors)):
        if column is not None:
            _write_table(beside := path.with_suffix(BESIDE[f"{name}s"]), ["case", name], [cases, column])
            written.append(f"{name}s in {beside}")
    if found.quantities:
        keys = {"case": cases}
        if found.points.grid and "t" in found.names:
            keys = {"case": cases[:, None], "t": found.points.coords[found.names.index("t")].numpy()}
        beside = path.with_suffix(BESIDE["quantities"])
        _write_table(beside, [*keys, *found.quantities], [*keys.values(), *found.quantities.values()])
        written.append(f"quantities in {beside}")
    return ", with ".join(written)


def _write_table(path: Path, header: Iterable[str], columns: Sequence[np.ndarray]) -> None:
    """A row for each entry of the columns, broadcast together. It is several times as fast as pandas."""
    rows = np.broadcast(*columns).size
    # Spelling numbers is the slow part, so those that repeat are spelled once.
    spelled = (
        np.array(_spell(column.ravel()), object).reshape(column.shape)
        if column.size < min(rows, ROWS_AT_ONCE)
        else column
        for column in columns
    )
    table = np.broadcast_arrays(*spelled)
    with replacing_output(path) as file:
        file.write((",".join(map(_cell, header)) + "\n").encode())
        for start in range(0, rows, ROWS_AT_ONCE):
            block = (_spell(column.flat[start : start + ROWS_AT_ONCE]) for column in table)
            file.write(("\n".join(map(",".join, zip(*block, strict=True))) + "\n").encode())


def _cell(text: str) -> str:
    """Text that a spreadsheet will neither split nor run."""
    text = str(inert(text))
    return '"' + text.replace('"', '""') + '"' if re.search('[,"\r\n]', text) else text


def _spell(values: np.ndarray) -> list[str]:
    """Nine digits give back a float32 exactly, and `str` is the shortest that gives back anything else."""
    return list(map("%.9g".__mod__ if values.dtype == np.float32 else str, values.tolist()))


WRITERS = {".npz": write_npz, ".csv": write_csv}
