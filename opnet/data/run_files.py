"""Which files of a folder are runs, and what their names, or a table beside them, say about each."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from opnet.data.arrays import Arrays, Stored, stem_of
from opnet.data.names import last_part
from opnet.errors import UserError
from opnet.files import without_numbers

NUMBER = r"\d+(?:[.,p]\d+)?(?:[eE][-+]?\d+)?"
#: The name by which to ask for a number that follows no word, as in 0.25.csv.
BARE_NUMBER = "number"
#: A column of one of these names says which run a row belongs to.
LABELS = ("case", "run", "file", "id", "index", "name", "number")


@dataclass(frozen=True)
class Run:
    """`arrays` are those of its files, without the files' names. Their path is its main file or folder."""

    name: str
    arrays: Arrays

    @property
    def place(self) -> Path:
        return self.arrays.path

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.name)))

    def holding(self, stored: list[Stored]) -> Run:
        return Run(self.name, Arrays(self.place, stored))


def find_runs(arrays: Arrays, keys: Sequence[str]) -> tuple[list[Run], str, list[Stored]]:
    """The runs in the order of their numbers, the key that they hold, and the arrays of all other files."""
    by_place = _by_place(arrays)
    entries = [_entry(place, stored, arrays.path) for place, stored in by_place.items()]
    key, holders = _holders(entries, keys)
    if not holders:
        return [], "", []
    holders.sort(key=lambda run: (run.numbers, run.name))
    kept = {run.place: _without_whole_tables(run.arrays, key) for run in holders}
    patterns = {without_numbers(run.place.name) for run in holders}
    by_numbers = {run.numbers: run.place for run in holders}
    is_numbered = len(by_numbers) == len(holders) > 1
    others = []
    for entry in entries:
        if entry.place in kept:
            continue
        if len(holders) > 1 and without_numbers(entry.place.name) in patterns:
            entry.arrays.find(key)  # It is a run without the key, or a damaged one.
        if is_numbered and entry.numbers and entry.numbers in by_numbers:
            kept[by_numbers[entry.numbers]] += entry.arrays.stored
        else:
            others += by_place[entry.place]
    return [run.holding(kept[run.place]) for run in holders], key, others


def _by_place(arrays: Arrays) -> dict[Path, list[Stored]]:
    """The arrays of each file or subfolder of a folder."""
    if not arrays.path.is_dir():
        return {arrays.path: arrays.stored}
    by_name: dict[str, list[Stored]] = {}
    depth = len(arrays.path.parts)
    for array in arrays.stored:
        by_name.setdefault(array.file.parts[depth], []).append(array)
    return {arrays.path / name: stored for name, stored in by_name.items()}


def _entry(place: Path, stored: list[Stored], folder: Path) -> Run:
    """An array with only its file's name, such as u_007, keeps that less its numbers."""
    name = place.name if place.is_dir() else stem_of(place)
    if place != folder:
        short = re.sub(rf"[-_= ]*{NUMBER}", "", name).strip("-_ ") or name
        stored = [replace(array, name=array.name[len(name) + 1 :] or short) for array in stored]
    return Run(name, Arrays(place, stored))


def _holders(entries: list[Run], keys: Sequence[str]) -> tuple[str, list[Run]]:
    """The first key that several entries hold, or else the first that one does; and those entries."""
    found = {}
    for key in keys:
        holders = [entry for entry in entries if key in entry.arrays]
        # A file of the key's own name has it for all cases.
        if holders and all(entry.name != key for entry in holders):
            found[key] = holders
    return max(found.items(), key=lambda item: len(item[1]) > 1, default=("", []))


def _without_whole_tables(arrays: Arrays, key: str) -> list[Stored]:
    """Beside the key, a table as a whole would only stand for a word of its file's name."""
    mains = arrays.matches(key)
    files = {array.file for array in mains}
    return [
        array for array in arrays.stored if not array.is_table or array.file not in files or array in mains
    ]


def _search(word: str, runs: Sequence[Run], inputs: Collection[str]) -> list[re.Match | None]:
    """`word` and its number in each run's name. A p in it is a decimal point, unless p is an input."""
    number = NUMBER.replace("p", "") if "p" in inputs else NUMBER
    start = "" if word == BARE_NUMBER else rf"(?<![^\W\d_]){re.escape(word)}"
    pattern = rf"{start}(?P<gap>[_= ]?)(?P<number>[-+]?{number})(?P<more>_\d)?"
    found = [re.search(pattern, run.name) for run in runs]
    return found if any(found) else [re.search(pattern, run.name, re.IGNORECASE) for run in runs]


def from_names(word: str, runs: Sequence[Run], inputs: Collection[str]) -> np.ndarray | None:
    """The number after `word` in each run's name, or None if no name has one."""
    found = _search(word, runs, inputs)
    if not any(found):
        return None
    hyphens = all(match and not match["gap"] and match["number"].startswith("-") for match in found)
    values = []
    for run, match in zip(runs, found, strict=True):
        if match is None:
            raise UserError(f"The name of {run.place} has no number for '{word}', as the other runs' have.")
        if hyphens or match["more"]:
            doubt = "a minus sign" if hyphens else "a decimal point"
            raise UserError(
                f"In the name of {run.place}, the mark in '{match[0]}' may be {doubt} or a separator. Name "
                f"the files as in {word}=2.5 or {word}=-2.5, or list the inputs in a table beside them."
            )
        values.append(_number(match["number"]))
    return np.array(values)


def _number(text: str) -> float:
    return float(re.sub("[,pP]", ".", text))


def grouped_without(word: str, files: Sequence[Run], inputs: Collection[str]) -> dict[str, list[Run]]:
    """Files by what is left of their names without `word` and its number, and without a count of steps."""
    found = _search(word, files, inputs)
    times, pieces = [], []
    for file, match in zip(files, found, strict=True):
        times.append(match["number"] if match else "")
        rest = file.name[: match.start()] + file.name[match.end() :] if match else file.name
        pieces.append(re.findall(rf"[^\W\d_]*[_= ]?{NUMBER}|.", rest))
    # A count of steps is one to one with the times. So may an input be, which has to stay.
    counts = {
        at
        for at, column in enumerate(zip(*pieces, strict=False))
        if len(set(column)) == len(set(times)) == len(set(zip(column, times, strict=True))) > 1
        and not column[0].lower().startswith(tuple(name.lower() for name in inputs))
    }
    groups: dict[str, list[Run]] = {}
    for file, own in zip(files, pieces, strict=True):
        name = "".join(piece for at, piece in enumerate(own) if at not in counts)
        groups.setdefault(name.strip("-_,. "), []).append(file)
    return groups


def in_order_of_runs(table: list[Stored], runs: list[Run], inputs: Collection[str]) -> list[Stored]:
    """A table of inputs with a row for each run: by a column of the runs' names or numbers, or as it is."""
    varying = [own for own in zip(*(run.numbers for run in runs), strict=False) if len(set(own)) > 1]
    for column in table:
        for labels, wanted in _labellings(column, runs, varying, inputs):
            row_of = {label: row for row, label in enumerate(labels)}
            if len(row_of) == len(labels) and all(label in row_of for label in wanted):
                order = np.array([row_of[label] for label in wanted])
                return [array.rows(order) for array in table]
    file = table[-1].file
    has_labels = any(own.labels is not None or last_part(own.name).lower() in LABELS for own in table)
    is_counted = len(varying) == 1 and np.ptp(varying[0]) == len(runs) - 1 == len(set(varying[0])) - 1
    lengths = {array.shape[:1] for name in inputs for array in Arrays(file, table).matches(name)}
    if has_labels or not is_counted or lengths != {(len(runs),)}:
        raise UserError(
            f"Nothing in {file} says which row belongs to each of the {len(runs)} runs beside it. Give it a "
            f"column 'file' with every run's name, such as {runs[0].name}."
        )
    guess = f"The rows of {file.name} are taken in the order of {runs[0].name} to {runs[-1].name}."
    return [replace(array, guess=guess) for array in table]


def _labellings(
    column: Stored, runs: list[Run], varying: list[tuple[int, ...]], inputs: Collection[str]
) -> Iterator[tuple[list, list]]:
    """Ways to read a column as labels, each with the runs' own labels."""
    if not column.as_typed:
        return
    cells, title = [str(cell).strip() for cell in column.as_typed()], last_part(column.name)
    names = [re.split(r"[/\\]", cell)[-1].lower() for cell in cells]
    yield names, [run.place.name.lower() for run in runs]
    yield names, [run.name.lower() for run in runs]
    if all(re.fullmatch(rf"-?{NUMBER}", cell) for cell in cells):
        numbers = list(map(_number, cells))
        if title.lower() in LABELS:
            yield from ((numbers, list(own)) for own in varying)
        elif (named := from_names(title, runs, inputs)) is not None:
            yield numbers, named.tolist()
