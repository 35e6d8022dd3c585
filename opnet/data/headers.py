"""A table's first line: names by which its columns are matched, or their positions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opnet.data.arrays import Arrays, Stored
from opnet.data.cases import MOST_PARAMETERS, Signature
from opnet.data.names import last_part, unit_of
from opnet.data.positions import covers
from opnet.errors import UserError

#: Positions in a header are often rounded. They are recognised within this share of their spacing.
ROUNDED = 0.1
#: Fewer numbers than this rise or fall by chance too often for that to mark them as positions.
FEWEST_UNEVEN = 6


def column_order(name: str, given: Sequence[str], signature: Signature, place: object) -> list[int] | None:
    """Where the columns that `name` was trained with are among those `given`; None if names cannot tell."""
    known = signature.columns.get(name)
    if not known or not given:
        return None
    needs_capitals = len({own.lower() for own in known}) < len(known)
    spell = str if needs_capitals else str.lower
    index = {spell(own): at for at, own in enumerate(given)}
    missing = [own for own in known if spell(own) not in index]
    # A function on a finer grid may have all the names of a coarser one, for other places.
    if len(given) != len(known) and not is_parameter_list(name, signature):
        return None
    if missing:
        shown = ", ".join(known[:MOST_PARAMETERS]) + (", ..." if len(known) > MOST_PARAMETERS else "")
        raise UserError(
            f"{place} has no column '{missing[0]}'. The columns of {name} are matched by name, and in "
            f"training they were: {shown}."
        )
    return [index[spell(own)] for own in known]


def require_same_unit(name: str, array: Stored, signature: Signature) -> None:
    trained, given = signature.units.get(name), unit_of(array.name)
    if trained and given and trained != given:
        raise UserError(f"{array} is in {given}, but in training '{name}' was in {trained}. Convert it.")


def header_stations(name: str, array: Stored, signature: Signature) -> dict[str, np.ndarray]:
    """A table's header of positions, if the input has one axis that such positions can lie along."""
    axes = list(signature.sensors[name])
    if array.positions is None or len(axes) != 1:
        return {}
    return {axes[0]: array.positions} if name in signature.headed or axes[0] in signature.domain else {}


def is_parameter_list(name: str, signature: Signature) -> bool:
    if name not in signature.sensors or signature.sensors[name].keys() & signature.domain.keys():
        return False
    return 0 < len(signature.columns.get(name, [])) <= MOST_PARAMETERS


def in_trained_order(name: str, array: Stored, arrays: Arrays, signature: Signature) -> Stored:
    order = column_order(name, array.columns, signature, array.file)
    if order is None or order == list(range(len(array.columns))):
        return array
    return arrays.side_by_side([array.columns[at] for at in order], array)


def without_coordinates(array: Stored, arrays: Arrays, coordinates: Iterable[str]) -> Stored:
    """A table with a column for each case, less the columns that give its rows' positions."""
    titles = {last_part(name).lower() for name in coordinates}
    kept = [title for title in array.columns if last_part(title).lower() not in titles]
    return arrays.side_by_side(kept, array) if 0 < len(kept) < len(array.columns) else array


def settle_first_lines(tables: Mapping[str, Stored], coords: Sequence[Stored]) -> dict[str, Stored]:
    """Training tables without the first lines that are positions. Such a line is a case in no other array."""
    lines = [array.read().ravel() for array in coords if np.prod(array.shape) == max(array.shape, default=0)]
    suspects = [name for name, array in tables.items() if _may_be_headed(array, lines)]
    counts = {size for name, array in tables.items() if name not in suspects for size in _case_counts(array)}
    settled = dict(tables)
    for name, array in tables.items():
        if name in suspects and array.shape[0] not in counts:
            array = _without_first_line(array)
        if (header := array.positions) is not None:
            exact = next((line for line in lines if _resembles(header, line)), header)
            settled[name] = replace(array, positions=exact)
    return settled


def require_named_positions(output: Stored, coords: Sequence[Stored]) -> None:
    """An output's header of positions is not left unused, with points that are taken to lie elsewhere."""
    header = output.positions
    if header is not None and not any(np.array_equal(header, array.read().ravel()) for array in coords):
        raise UserError(
            f"The first line of {output.file}, {header[0]:g} to {header[-1]:g}, looks like the positions of "
            f"its columns, and no coordinate has those values. If they are x, set 'data.coords={{x:"
            f"{output.file.stem}.header}}'. If the line is a case, put a line of names above it."
        )


def settle_first_line(name: str, array: Stored, signature: Signature) -> Stored:
    """A table of inputs to predict for, without its first line if that is positions."""
    if not _has_bare_first_line(array) or len(signature.sensors[name]) != 1:
        return array
    ((axis, sensors),) = signature.sensors[name].items()
    rows, headed = array.read(), name in signature.headed
    if not (headed or axis in signature.domain) or not _is_monotone(rows[0]):
        return array
    if not (covers(rows[0], sensors) and covers(sensors, rows[0])):
        return array
    if rows.shape[1] != len(sensors):
        return array if len(rows) == len(sensors) else _without_first_line(array)
    if not (_resembles(rows[0], np.array(sensors)) or _stands_out(rows)):
        return array
    if not headed:
        raise UserError(
            f"The first line of {array.file} may be the positions of '{name}' or its first case. Add a first "
            "column that numbers the cases. Head it 'case', followed by the positions or by any names."
        )
    return _without_first_line(array)


def _has_bare_first_line(array: Stored) -> bool:
    headed = array.columns or array.positions is not None or array.labels is not None
    return array.is_table and not headed and array.shape[0] > 1 and array.shape[1] > 2


def _may_be_headed(array: Stored, lines: Sequence[np.ndarray]) -> bool:
    if not _has_bare_first_line(array):
        return False
    rows = array.read()
    return _is_monotone(rows[0]) and (any(_resembles(rows[0], line) for line in lines) or _stands_out(rows))


def _case_counts(array: Stored) -> tuple[int, ...]:
    return array.shape if array.labels is None else (len(np.unique(array.labels)),)


def _without_first_line(array: Stored) -> Stored:
    return replace(array.rows(np.arange(1, array.shape[0])), positions=array.read()[0].copy())


def _stands_out(rows: np.ndarray) -> bool:
    """Whether a monotone first row is the only one that is evenly spaced, or the only monotone one."""
    steps = np.diff(rows, axis=1)
    even = np.ptp(steps, axis=1) < 2 * ROUNDED * np.abs(steps.mean(axis=1))
    if even[0] and not even[1:].any():
        return True
    return rows.shape[1] >= FEWEST_UNEVEN and not any(map(_is_monotone, rows[1:]))


def _is_monotone(row: np.ndarray) -> bool:
    return bool((np.diff(row) > 0).all() or (np.diff(row) < 0).all())


def _resembles(header: np.ndarray, line: np.ndarray) -> bool:
    return (
        header.shape == line.shape and np.abs(header - line).max() < ROUNDED * np.abs(np.diff(header)).min()
    )
