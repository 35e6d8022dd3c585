"""Answers as files: arrays in an .npz, or one row for each case and point in a .csv."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from opnet.fields import Points
from opnet.runs.atomic import replacing

ROWS_AT_ONCE = 2**16


def write_npz(
    path: Path,
    names: Sequence[str],
    points: Points,
    answers: Mapping[str, np.ndarray],
    residuals: Tensor | None,
) -> str:
    """The answers, the coordinates called `names`, and each case's `residual`."""
    arrays = {
        name: values.squeeze(0) if values.ndim > 1 else values
        for name, values in zip(names, points.coords, strict=True)
    }
    if residuals is not None:
        arrays["residual_" if "residual" in answers else "residual"] = residuals
    with replacing(path) as file:
        np.savez(
            file,
            allow_pickle=False,
            **{name: values.numpy(force=True) for name, values in arrays.items()},
            **answers,
        )
    return str(path)


def write_csv(
    path: Path,
    names: Sequence[str],
    points: Points,
    answers: Mapping[str, np.ndarray],
    residuals: Tensor | None,
) -> str:
    """Columns `case`, coordinates and answers. Residuals, one to a case, go in a table beside it."""
    cases = len(next(iter(answers.values())))
    columns = [
        np.arange(cases)[:, None],
        *(values.numpy() for values in points.scattered().coords),
        *(values.reshape(cases, -1) for values in answers.values()),
    ]
    _write_table(path, ["case", *names, *answers], np.broadcast_arrays(*columns))
    if residuals is None:
        return str(path)
    beside = path.with_suffix(".residual.csv")
    _write_table(beside, ["case", "residual"], [np.arange(cases), residuals.numpy(force=True)])
    return f"{path}, with residuals in {beside}"


def _write_table(path: Path, header: Iterable[str], columns: Sequence[np.ndarray]) -> None:
    title = io.StringIO()
    # Names come from users' files, and a spreadsheet would run one that starts like a formula.
    csv.writer(title, lineterminator="\n").writerow(re.sub(r"^(?=\s*[-+=@])", "'", name) for name in header)
    # Nine digits give back a float32 exactly, and repr is the shortest that gives back anything else.
    row = ",".join("%.9g" if column.dtype == np.float32 else "%r" for column in columns) + "\n"
    with replacing(path) as file:
        file.write(title.getvalue().encode())
        for start in range(0, columns[0].size, ROWS_AT_ONCE):
            block = zip(
                *(column.flat[start : start + ROWS_AT_ONCE].tolist() for column in columns), strict=True
            )
            file.write("".join(row % values for values in block).encode())


WRITERS = {".npz": write_npz, ".csv": write_csv}
