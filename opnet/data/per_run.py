"""A folder with a file, or a subfolder, for each run: the runs' arrays as those of one file."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opnet.data.arrays import MOST_COMPONENTS, Arrays, Stored, reading, refused, squeezed, stem_of
from opnet.data.names import last_part
from opnet.errors import UserError

DIGITS = re.compile(r"\d+")
NUMBER = r"\d+(?:[.,p]\d+)?(?:e[-+]?\d+)?"
#: The name by which to ask for a number that follows no word, as in 0.25.csv.
BARE_NUMBER = "number"
#: A column of one of these names says which run a row belongs to.
LABELS = ("case", "run", "file", "id", "index", "name", "number")


@dataclass(frozen=True)
class Run:
    """`arrays` are those of its files, without the files' names. `place` is its main file or its folder."""

    place: Path
    arrays: Arrays

    @property
    def name(self) -> str:
        return self.place.name if self.place.is_dir() else stem_of(self.place)

    @property
    def numbers(self) -> tuple[int, ...]:
        return _numbers(self.name)


def gather(arrays: Arrays, keys: Sequence[str], inputs: Collection[str], coords: Collection[str]) -> Arrays:
    """Each file that has the first of `keys` found is a case, if several do or if its name gives an input."""
    runs, key, others = _runs(arrays, keys)
    if not runs:
        return arrays
    beside, notes = Arrays(arrays.path, others), []
    absent = [name for name in (*inputs, *coords) if name not in runs[0].arrays and name not in beside]
    named = {name: values for name in absent if (values := _from_names(name, runs, inputs)) is not None}
    if len(runs) == 1 and not named:
        return arrays
    main = runs[0].arrays.find(key)
    at = [own for name in coords for own in runs[0].arrays.matches(name)]
    at += [own for own in runs[0].arrays.stored if own.cells and last_part(own.name) in "xyz"]
    mains = [run.arrays.find(key) for run in runs]
    is_column = main.lines is not None and not main.is_table
    in_rows = len({own.shape for own in mains}) > 1 or (
        is_column and any(own.file == main.file for own in at)
    )
    cases: dict[str, Any] = {
        "labels": np.arange(len(runs)),
        "spellings": dict(enumerate(run.name for run in runs)),
    }
    rows = _rows(mains, cases) if in_rows else {}
    gathered = []
    for array in runs[0].arrays.stored:
        if array.name.lower() == "case":
            continue
        try:
            parts = [_counterpart(array, run) for run in runs]
            lengths = [_length(own) for own in parts]
            if in_rows and lengths == [_length(own) for own in mains] and max(lengths) > 1:
                gathered.append(_joined(parts, arrays.path, rows, array in at))
            elif array in at and _all_equal(parts):
                gathered.append(replace(array, file=arrays.path, lines=None, labels=None))
            else:
                gathered.append(replace(_stacked(parts, arrays.path), **(cases if in_rows else {})))
        except UserError as error:
            gathered.append(refused(array.name, array.file, error))
    for name, values in named.items():
        gathered.append(Stored.of(name, arrays.path, values, **(cases if in_rows else {})))
        notes.append(f"{name} is read from the files' names: {values[0]:g} from {runs[0].place.name}.")
    for file in dict.fromkeys(own.file for name in inputs for own in beside.matches(name)):
        table = [own for own in others if own.file == file]
        order = _rows_of_runs(table, runs, inputs, notes)
        others = [own for own in others if own.file != file]
        for own in (own for own in table if own.name.rpartition(".")[2] != "header"):
            others.append(replace(own.rows(order), **(cases if in_rows else {"labels": None})))
    others = [own for own in others if last_part(own.name).lower() != "case"]
    if not in_rows:
        gathered.append(Stored.of("case", arrays.path, np.array([run.name for run in runs])))
    return Arrays(arrays.path, [*gathered, *others], notes)


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, DIGITS.findall(name)))


def _pattern(name: str) -> str:
    return re.sub(rf"-?{NUMBER}", "0", name)


def _runs(arrays: Arrays, keys: Sequence[str]) -> tuple[list[Run], str, list[Stored]]:
    """The runs in the order of their numbers, the key that they hold, and the arrays of all other files."""
    by_place: dict[Path, list[Stored]] = {}
    for array in arrays.stored:
        inside = array.file.relative_to(arrays.path).parts if arrays.path.is_dir() else ()
        by_place.setdefault(arrays.path.joinpath(*inside[:1]), []).append(array)
    files = [_alone(place, own, arrays.path) for place, own in by_place.items()]
    found = {key: [run for run in files if key in run.arrays] for key in keys}
    # A file of the key's own name has it for all cases.
    found = {key: own for key, own in found.items() if own and all(run.name != key for run in own)}
    if not found:
        return [], "", []
    key = max(found, key=lambda key: len(found[key]) > 1)
    holders = found[key]
    for run in holders:  # Beside the key, a table as a whole would only stand for a word of its file's name.
        main = run.arrays.find(key)
        own = [
            array
            for array in run.arrays.stored
            if array is main or not array.is_table or array.file != main.file
        ]
        run.arrays.stored = own
    holders.sort(key=lambda run: (run.numbers, run.name))
    patterns, by_numbers = (
        {_pattern(run.place.name) for run in holders},
        {own.numbers: own for own in holders},
    )
    others, held = [], {run.place for run in holders}
    for file in (file for file in files if file.place not in held):
        if len(holders) > 1 and _pattern(file.place.name) in patterns:
            file.arrays.find(key)  # It is a run without the key, or a damaged one.
        if file.numbers and len(by_numbers) == len(holders) > 1 and file.numbers in by_numbers:
            by_numbers[file.numbers].arrays.stored += file.arrays.stored
        else:
            others += by_place[file.place]
    return holders, key, others


def _alone(place: Path, stored: list[Stored], folder: Path) -> Run:
    """An array with only its file's name, such as u_007, keeps that less its numbers."""
    run = Run(place, Arrays(place, stored))
    if place == folder:
        return run
    name = run.name
    short = re.sub(rf"[-_= ]*{NUMBER}", "", name).strip("-_ ") or name
    return Run(
        place, Arrays(place, [replace(own, name=own.name[len(name) + 1 :] or short) for own in stored])
    )


def _counterpart(array: Stored, run: Run) -> Stored:
    same = [own for own in run.arrays.stored if own.name == array.name and not own.fault]
    return same[0] if same else run.arrays.find(array.name)


def _from_names(name: str, runs: list[Run], inputs: Collection[str]) -> np.ndarray | None:
    """The number after `name` in each run's name. A p in it is a decimal point, unless p is an input."""
    number = NUMBER.replace("p", "") if "p" in inputs else NUMBER
    word = "" if name == BARE_NUMBER else rf"(?<![^\W\d_]){re.escape(name)}"
    for flags in (re.NOFLAG, re.IGNORECASE):
        found = [re.search(rf"{word}([_= ]?)([-+]?{number})(_\d)?", run.name, flags) for run in runs]
        if any(found):
            break
    else:
        return None
    values, hyphens = [], all(own and not own[1] and own[2][0] == "-" for own in found)
    for run, own in zip(runs, found, strict=True):
        if own is None:
            raise UserError(f"The name of {run.place} has no number for '{name}', as the other runs' have.")
        if hyphens or own[3]:
            doubt = "a minus sign" if hyphens else "a decimal point"
            raise UserError(
                f"In the name of {run.place}, the mark in '{own[0]}' may be {doubt} or a separator. Name the "
                f"files as in {name}=2.5 or {name}=-2.5, or list the inputs in a table beside them."
            )
        values.append(float(re.sub("[,pP]", ".", own[2])))
    return np.array(values)


def _length(array: Stored) -> int:
    return (squeezed(array.shape) or (1,))[0]


def _fetched(array: Stored) -> np.ndarray:
    with reading(array.file):
        return np.asarray(array.fetch())


def _all_equal(parts: list[Stored]) -> bool:
    first = _fetched(parts[0])
    return all(np.array_equal(first, _fetched(own)) for own in parts[1:])


def _filled(parts: list[Stored], shape: tuple[int, ...], lengths: Sequence[int]) -> np.ndarray:
    """The parts under one another, with one of them in memory at a time."""
    whole = np.empty(0, bool)
    for own, end, length in zip(parts, np.cumsum(lengths), lengths, strict=True):
        values = _fetched(own)
        kind = np.result_type(whole, values) if whole.size else values.dtype
        whole = whole.astype(kind, copy=False) if whole.size else np.empty(shape, kind)
        whole[end - length : end] = values.reshape(length, *shape[1:])
    return whole


def _differ(first: Stored, other: Stored) -> UserError:
    return UserError(
        f"{first} has shape {first.shape}, but in {other.file} it has {other.shape}. Runs may differ only in "
        "their number of points, on a first axis that the coordinates have too."
    )


def _stacked(parts: list[Stored], folder: Path) -> Stored:
    first = parts[0]
    for own in parts:
        if squeezed(own.shape) != squeezed(first.shape) or own.dims != first.dims:
            raise _differ(first, own)
    shape, dims = (len(parts), *first.shape), ("case", *first.dims) if first.dims else ()
    fetch, is_complex = partial(_filled, parts, shape, [1] * len(parts)), any(own.is_complex for own in parts)
    return Stored(first.name, folder, shape, first.itemsize, fetch, is_complex, dims, first.cells)


def _rows(mains: list[Stored], cases: dict) -> dict:
    """Each row's case and line."""
    for own in mains:
        if own.labels is not None and len(np.unique(own.labels)) > 1:
            raise UserError(f"{own.file} has several cases. Give each its own file, or put all in one table.")
    lines = [own.lines for own in mains if own.lines is not None]
    return cases | {
        "labels": cases["labels"].repeat([_length(own) for own in mains]),
        "lines": np.concatenate(lines) if len(lines) == len(mains) else None,
    }


def _joined(parts: list[Stored], folder: Path, rows: dict, is_coordinate: bool) -> Stored:
    first, lengths = parts[0], [_length(own) for own in parts]
    width = squeezed(first.shape)[1:]
    for own in parts:
        if squeezed(own.shape)[1:] != width or (
            np.prod(width) > MOST_COMPONENTS and own.shape != first.shape
        ):
            raise _differ(first, own)
    shape, is_complex = (sum(lengths), *width), any(own.is_complex for own in parts)
    fetch = partial(_filled, parts, shape, lengths)
    cells = None if is_coordinate else first.cells  # Those of one run are not the others'.
    return Stored(first.name, folder, shape, first.itemsize, fetch, is_complex, cells=cells, **rows)


def _rows_of_runs(
    table: list[Stored], runs: list[Run], inputs: Collection[str], notes: list[str]
) -> np.ndarray:
    """The row of each run in a table of inputs: by a column of the runs' names or numbers, or in order."""
    varying = [own for own in zip(*(run.numbers for run in runs), strict=False) if len(set(own)) > 1]
    for column in (own for own in table if own.as_typed):
        for labels, wanted in _labellings(column, runs, varying, inputs):
            row_of = {label: row for row, label in enumerate(labels)}
            if len(row_of) == len(labels) and all(label in row_of for label in wanted):
                return np.array([row_of[label] for label in wanted])
    count, file = table[-1].shape[:1], table[-1].file
    has_labels = any(own.labels is not None or last_part(own.name).lower() in LABELS for own in table)
    is_counted = len(varying) == 1 and np.ptp(varying[0]) == len(runs) - 1 == len(set(varying[0])) - 1
    if has_labels or not is_counted or any(own.shape[:1] != count for own in table if own.lines is not None):
        count = ()
    if count != (len(runs),):
        raise UserError(
            f"Nothing in {file} says which row belongs to each of the {len(runs)} runs beside it. Give it a "
            f"column 'file' with every run's name, such as {runs[0].place.name}."
        )
    notes.append(f"The rows of {file.name} are taken in the order of {runs[0].name} to {runs[-1].name}.")
    return np.arange(len(runs))


def _labellings(
    column: Stored, runs: list[Run], varying: list[tuple[int, ...]], inputs: Collection[str]
) -> Iterator[tuple[list, list]]:
    """Ways to read a column as labels, each with the runs' own labels."""
    assert column.as_typed
    cells, title = [str(cell).strip() for cell in column.as_typed()], last_part(column.name)
    names = [re.split(r"[/\\]", cell)[-1].lower() for cell in cells]
    yield names, [run.place.name.lower() for run in runs]
    yield names, [run.name.lower() for run in runs]
    if all(re.fullmatch(rf"-?{NUMBER}", cell) for cell in cells):
        numbers = [float(re.sub("[,p]", ".", cell)) for cell in cells]
        if title.lower() in LABELS:
            yield from ((numbers, list(own)) for own in varying)
        elif (own := _from_names(title, runs, inputs)) is not None:
            yield numbers, own.tolist()
