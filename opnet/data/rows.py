"""Rows of (input, point, value), and tables of readings with a `case` column, gathered into cases."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from opnet.data.arrays import MOST_COMPONENTS, Stored, squeezed
from opnet.data.copies import group_rows
from opnet.data.file_cases import FileCases
from opnet.data.naming import MOST_COORDINATES, Naming
from opnet.errors import UserError
from opnet.memory import require_memory

#: Cases share their points when at least this part of (case, point) pairs has a reading.
SHARED_FROM = 0.4


@dataclass(frozen=True)
class Columns:
    """Readings as columns: each one's case if that is given, its coordinates and its outputs."""

    labels: np.ndarray | None
    points: dict[str, np.ndarray]
    values: dict[str, np.ndarray]

    @property
    def count(self) -> int:
        return len(next(iter(self.values.values())))


def in_rows(naming: Naming) -> bool:
    """Whether each entry of the outputs' first axis is one reading, and not one case."""
    output = naming.output
    rows, *components = squeezed(output.shape) or (1,)
    coords = [squeezed(array.shape) or (1,) for array in naming.coords.values()]
    if not coords or any(rows not in shape or np.prod(shape) > rows * MOST_COORDINATES for shape in coords):
        return False
    is_gathered = output.labels is not None and output.lines is None
    if is_gathered or (not components and _labels(naming, output) is not None):
        return True
    if output.cells or not naming.inputs or any(rows not in array.shape for array in naming.inputs.values()):
        return False
    if len(components) == 1 and components[0] <= MOST_COMPONENTS and all(s[0] == rows for s in coords):
        inputs = [_by_row(array, rows, "input") for array in naming.inputs.values()]
        return 2 * len(group_rows(inputs)[1]) <= rows
    return not components


def read_rows(naming: Naming) -> FileCases:
    reading = FileCases(at_points=dict.fromkeys(naming.inputs, False))
    table = _readings(naming, reading)
    output, rows = naming.output, table.count
    if table.labels is None:
        by_row = {name: _by_row(array, rows, "input") for name, array in naming.inputs.items()}
        case, first = _ascending(list(by_row.values()), *group_rows(list(by_row.values())))
        reading.inputs = {name: given[first] for name, given in by_row.items()}
        _spread(reading, case, table)
        how = "those with the same inputs"
    else:
        known, case = np.unique(table.labels, return_inverse=True)
        slot = _spread(reading, case, table)
        for name, array in naming.inputs.items():
            if array.file == output.file and squeezed(array.shape)[:1] == (rows,) and rows > len(known):
                reading.inputs[name] = _column_input(name, array, case, slot, reading)
            else:
                reading.inputs[name] = _own_input(array, known, output, naming.training, reading.notes)
        how = "by the column 'case'"
    for name, given in reading.inputs.items():
        reading.notes.append(f"{name}: {np.prod(given.shape[1:], dtype=int)} value(s) a case.")
    reading.notes.append(f"{rows:,} rows were gathered into {case.max() + 1:,} cases, {how}.")
    return reading


def _labels(naming: Naming, output: Stored) -> np.ndarray | None:
    if output.lines is not None or "case" not in naming.arrays:
        return output.labels
    array = naming.arrays.find("case", output)
    return array.read_finite("case").ravel() if squeezed(array.shape) == squeezed(output.shape) else None


def _by_row(array: Stored, rows: int, role: str) -> np.ndarray:
    values = array.read_coordinate() if role == "coordinate" else array.read_finite(role)
    values = np.atleast_1d(values.squeeze())
    if rows not in values.shape:
        raise UserError(f"{array} has shape {array.shape}; expected {rows} rows, one for each reading.")
    return np.moveaxis(values, values.shape.index(rows), 0)


def _readings(naming: Naming, reading: FileCases) -> Columns:
    """All rows. Outputs in tables of their own are stacked, with NaN elsewhere."""
    tables: dict[object, dict[str, Stored]] = {}
    for name, array in naming.outputs.items():
        tables.setdefault(None if array.labels is None else array.file, {})[name] = array
    parts = [_table(naming, outputs, len(tables) > 1, reading) for outputs in tables.values()]
    if len(parts) == 1:
        return parts[0]
    points = {name: np.concatenate([part.points[name] for part in parts]) for name in parts[0].points}
    values = {
        name: np.concatenate([part.values.get(name, np.full(part.count, np.nan)) for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part.values)
    }
    labels = [part.labels for part in parts if part.labels is not None]
    return Columns(np.concatenate(labels) if len(labels) == len(parts) else None, points, values)


def _table(naming: Naming, outputs: dict[str, Stored], own_coords: bool, reading: FileCases) -> Columns:
    """The rows of outputs that are stored side by side."""
    first, coords = next(iter(outputs.values())), naming.coords
    rows = first.length
    if own_coords:
        coords = {
            name: naming.arrays.find(array.name.rpartition(".")[2], first) for name, array in coords.items()
        }
    blocks = {name: _by_row(array, rows, "coordinate").reshape(rows, -1).T for name, array in coords.items()}
    reading.named = naming.coordinate_names({name: len(block) for name, block in blocks.items()})
    names = itertools.chain(*reading.named.values())
    points = dict(zip(names, itertools.chain(*blocks.values()), strict=True))
    values: dict[str, np.ndarray] = {}
    for name, array in outputs.items():
        columns = _by_row(array, rows, "output").reshape(rows, -1).T
        values |= {name if len(columns) == 1 else f"{name}.{k}": column for k, column in enumerate(columns)}
    for name, array in {**outputs, **coords}.items():
        roles = ["row" if size == rows else "column" for size in squeezed(array.shape)]
        reading.describe(name, array, roles)
    return Columns(_labels(naming, first), points, values)


def _spread(reading: FileCases, case: np.ndarray, table: Columns) -> np.ndarray:
    """Lay the rows out as (cases, points), padded with NaN. Returns each row's place within its case."""
    points, values, cases = table.points, table.values, case.max() + 1
    slot, first = group_rows(list(points.values()))

    def repeats(given: np.ndarray) -> bool:
        return np.bincount((case * len(first) + slot)[~np.isnan(given)]).max(initial=0) > 1

    if len(case) >= SHARED_FROM * cases * len(first) and not any(map(repeats, values.values())):
        slot, first = _ascending(list(points.values()), slot, first)
        reading.grid, width = len(points) == 1, len(first)
        reading.coords = {name: at[first] if reading.grid else at[None, first] for name, at in points.items()}
        reading.stations = [{name: at[first] for name, at in points.items() if np.ptp(at)}]
    else:
        order, counts = case.argsort(kind="stable"), np.bincount(case)
        starts, width = counts.cumsum() - counts, counts.max()
        require_memory(8 * cases * width * (len(points) + len(values)), "The readings, padded to one length,")
        slot[order] = np.arange(len(case)) - starts.repeat(counts)
        for name, at in points.items():
            reading.coords[name] = at[order[starts], None].repeat(width, axis=1)
            reading.coords[name][case, slot] = at
    for name, given in values.items():
        there = ~np.isnan(given)
        reading.values[name] = np.full((cases, width), np.nan, given.dtype)
        reading.values[name][case[there], slot[there]] = given[there]
    return slot


def _ascending(
    tables: list[np.ndarray], group: np.ndarray, first: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What `group_rows` gave, numbered by value, so that the order of the rows leaves no trace."""
    order = np.lexsort(np.hstack([table[first].reshape(len(first), -1) for table in tables]).T[::-1])
    return order.argsort()[group], first[order]


def _column_input(
    name: str, array: Stored, case: np.ndarray, slot: np.ndarray, reading: FileCases
) -> np.ndarray:
    """An input that has a value in every row: the same throughout a case, or a function of the points."""
    values = _by_row(array, len(case), "input")
    once = values[np.unique(case, return_index=True)[1]]
    differs = (values != once[case]).reshape(len(case), -1).any(axis=1)
    if not differs.any():
        return once
    function = np.full((len(once), slot.max() + 1, *values.shape[1:]), np.nan)
    function[case, slot] = values
    if np.isnan(function).any() or not (reading.grid or len(next(iter(reading.coords.values()))) == 1):
        row = differs.argmax()
        place = f"row {row}" if array.lines is None else f"line {array.lines[row]}"
        raise UserError(
            f"The input {array} changes within a case, at {place}. Give one value a case, or else the same "
            "points in every case."
        )
    reading.at_points[name] = True
    return function


def _own_input(
    array: Stored, known: np.ndarray, table: Stored, training: bool, notes: list[str]
) -> np.ndarray:
    """The rows of an input's own array that the table's cases refer to."""
    values = array.read_finite("input")
    if values.ndim > 1 and len(values) == 1 and len(known) > 1:
        values = values[0]  # A row vector, as MATLAB stores one.
    values = values.reshape(-1, *squeezed(values.shape[1:]))
    own = np.arange(len(values)) if array.labels is None else array.labels
    row_of = {label: row for row, label in enumerate(own.tolist())}
    if len(row_of) < len(own):
        raise UserError(f"{array.file} has several rows for a case; an input's table has one case a row.")
    for label in known.tolist():
        if label not in row_of:
            counted = f"has {len(own)} rows, and 'case' counts them from 0"
            why = counted if array.labels is None else "lacks it"
            raise UserError(f"{table.file} has readings of case {label!r}, but {array} {why}.")
    if training and array.labels is None and known[0] > 0:
        raise UserError(
            f"{table.file} has no readings of case 0, so its cases may count the {len(own)} rows of {array} "
            "from 0 or from 1. Give the input a column 'case' too, or start its rows with a case that has "
            "readings and call that 0."
        )
    if len(known) < len(own):
        notes.append(f"{len(own) - len(known)} row(s) of {array} have no readings and are left out.")
    return values[[row_of[label] for label in known.tolist()]]
