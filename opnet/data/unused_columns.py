"""A table's column that the settings leave out, although the outputs depend on it."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from opnet.data.naming import Naming
from opnet.data.split import group_rows
from opnet.errors import UserError

#: Repeats that differ by less than this share of the outputs' variance may merely drift from one to the next.
DRIFT = 0.05**2


def refuse_forgotten_column(naming: Naming) -> None:
    """Refuse rows that share their inputs and point, if their outputs follow an unused column."""
    output = next(iter(naming.outputs.values()))
    table = [array for array in naming.arrays.stored if array.file == output.file and len(array.shape) == 1]
    given, outputs = [*naming.inputs.values(), *naming.coords.values()], list(naming.outputs.values())
    unused = [array for array in table if array not in given + outputs]
    unused = [array for array in unused if array.name.rpartition(".")[2].lower() != "case"]
    if output.lines is None or not unused:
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
