"""Tables whose rows would be gathered into the wrong cases, for want of a column."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from opnet.data.arrays import Stored
from opnet.data.copies import group_rows
from opnet.data.file_cases import FileCases
from opnet.data.names import last_part
from opnet.data.naming import Naming
from opnet.errors import UserError

#: Repeats that differ by less than this share of the outputs' variance may merely drift from one to the next.
DRIFT = 0.05**2
FEWEST_IN_RUN = 3


def refuse_forgotten_column(naming: Naming) -> None:
    """Refuse rows that share their inputs and point, if their outputs follow an unused column."""
    output = naming.output
    table, unused = _columns(naming)
    given, outputs = [*naming.inputs.values(), *naming.coords.values()], list(naming.outputs.values())
    if output not in table or output.lines is None or not unused:
        return
    keys = [array.read() for array in given if array in table]
    if any(array not in table for array in given):
        if output.labels is None:
            return
        keys.append(np.unique(output.labels, return_inverse=True)[1])
    group, first = group_rows(keys or [np.zeros(output.shape)])
    if 2 * len(first) > len(group):
        return
    values, found = [array.read() for array in outputs if array in table], []
    for array in unused:
        with suppress(UserError):  # A column of text.
            if any(_follows(own, array.read(), group) for own in values):
                found.append(f"'{array.name}'")
    if found:
        raise UserError(
            f"Rows of {output.file} with the same inputs and point have different outputs, which follow the "
            f"unused column {' or '.join(found)}. Add it to data.inputs or data.coords; or remove it from "
            "the file, if the rows are repeated measurements."
        )


def refuse_unlabelled_runs(naming: Naming, reading: FileCases) -> None:
    """Refuse a table without `case` whose input is a function along each run, so that each row is a case."""
    output = naming.output
    rows, cases = output.shape[0] if output.shape else 1, len(next(iter(reading.values.values())))
    given = [*naming.inputs.values(), *naming.coords.values()]
    if not reading.at_points or output.labels is not None or "case" in naming.arrays:
        return
    if cases * FEWEST_IN_RUN < rows or any(array.shape != (rows,) for array in given):
        return
    import pandas as pd

    coords = [array.read() for array in naming.coords.values()]
    point, runs = group_rows(coords)[0], {}
    for array in _columns(naming)[1]:
        with suppress(UserError):  # A column of text.
            runs[f"Rename the column '{array.name}' to 'case'"] = group_rows([array.read()])[0]
    # Where runs repeat their points, each visit to a point is the next run's.
    runs["Add a column 'case' that tells the runs apart"] = (
        pd.Series(point).groupby(point).cumcount().to_numpy()
    )
    for fix, run in runs.items():
        if not 1 < run.max() + 1 <= rows / FEWEST_IN_RUN or len(group_rows([run, point])[1]) < rows:
            continue
        for array in naming.inputs.values():
            if any(_follows(array.read(), coordinate, run) for coordinate in coords):
                raise UserError(
                    f"The input {array} changes smoothly from point to point, like a function, but nothing "
                    f"says which rows are one case. {fix}. If each row is a case, number the rows as 'case'."
                )


def _columns(naming: Naming) -> tuple[list[Stored], list[Stored]]:
    """The vectors that are stored beside the outputs and are as long, and those that are not in use."""
    output = naming.output
    table = [own for own in naming.arrays.stored if own.file == output.file and own.shape == output.shape[:1]]
    used = [*naming.inputs.values(), *naming.coords.values(), *naming.outputs.values()]
    unused = [own for own in table if own not in used and last_part(own.name).lower() != "case"]
    return table, unused


def _follows(values: np.ndarray, column: np.ndarray, group: np.ndarray) -> bool:
    """Whether, within groups, the values change with the column smoothly or one way, as noise does not."""
    import pandas as pd

    rows = pd.DataFrame({"group": group, "column": column, "value": values}).dropna()
    cells = rows.groupby(["group", "column"], as_index=False).mean()
    within = (cells - cells.groupby("group").transform("mean")).pow(2).mean()
    steps = cells.groupby("group")["value"].diff().dropna()
    # A column that the inputs and the point mostly settle is another output.
    if len(steps) < 10 or within["column"] < cells["column"].var() / 2:
        return False
    if within["value"] <= DRIFT * cells["value"].var():
        return False
    roughness = steps.pow(2).sum() / (2 * within["value"] * len(cells))  # 1 for noise
    chance = 3 / np.sqrt(len(steps))
    return bool(roughness < min(0.6, 1 - chance) or abs(np.sign(steps).sum()) > max(0.7, chance) * len(steps))
