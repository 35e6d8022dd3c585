"""Answers as files: arrays in an .npz, or one row for each case and point in a .csv."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opnet.fields import Points
from opnet.files import replacing_output
from opnet.report.wording import inert

ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Predictions:
    """Each field as (cases, *points.shape). `names` are the coordinates', and a case has one residual."""

    names: list[str]
    points: Points
    fields: dict[str, np.ndarray]
    residuals: np.ndarray | None

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))


def write_npz(found: Predictions, path: Path) -> str:
    coords = (values.squeeze(0) if values.ndim > 1 else values for values in found.points.coords)
    arrays = {name: values.numpy() for name, values in zip(found.names, coords, strict=True)} | found.fields
    if found.residuals is not None:
        arrays["residual_" if "residual" in arrays else "residual"] = found.residuals
    with replacing_output(path) as file:
        np.savez(file, allow_pickle=False, **arrays)
    return str(path)


def write_csv(found: Predictions, path: Path) -> str:
    """Columns `case`, coordinates and fields. The residuals go in a table beside it."""
    cases = np.arange(len(found))
    columns = [
        cases.reshape(-1, *[1] * len(found.points.shape)),
        *(found.points.along(axis).numpy() for axis in range(len(found.names))),
        *found.fields.values(),
    ]
    _write_table(path, ["case", *found.names, *found.fields], columns)
    if found.residuals is None:
        return str(path)
    beside = path.with_suffix(".residual.csv")
    _write_table(beside, ["case", "residual"], [cases, found.residuals])
    return f"{path}, with residuals in {beside}"


def _write_table(path: Path, header: Iterable[str], columns: Sequence[np.ndarray]) -> None:
    """A row for each entry of the columns, broadcast together. It is several times as fast as pandas."""
    title = io.StringIO()
    csv.writer(title, lineterminator="\n").writerow(map(inert, header))
    rows = np.broadcast(*columns).size
    # Spelling numbers is the slow part, so those that repeat are spelled once.
    spelled = (
        np.array(_spell(column.ravel()), object).reshape(column.shape) if column.size < rows else column
        for column in columns
    )
    table = np.broadcast_arrays(*spelled)
    with replacing_output(path) as file:
        file.write(title.getvalue().encode())
        for start in range(0, rows, ROWS_AT_ONCE):
            block = (_spell(column.flat[start : start + ROWS_AT_ONCE]) for column in table)
            file.write(("\n".join(map(",".join, zip(*block, strict=True))) + "\n").encode())


def _spell(values: np.ndarray) -> list[str]:
    """Nine digits give back a float32 exactly, and `str` is the shortest that gives back anything else."""
    return list(map("%.9g".__mod__ if values.dtype == np.float32 else str, values.tolist()))


WRITERS = {".npz": write_npz, ".csv": write_csv}
