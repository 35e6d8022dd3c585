"""A folder with a file for each run, or for each time of each run: their arrays as those of one file."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from opnet.data.arrays import MOST_COMPONENTS, Arrays, Stored, reading, refused, squeezed
from opnet.data.names import last_part
from opnet.data.run_files import Run, find_runs, from_names, grouped_without, in_order_of_runs
from opnet.errors import UserError


def gather(arrays: Arrays, keys: Sequence[str], inputs: Collection[str], coords: Collection[str]) -> Arrays:
    """Each file that has the first of `keys` found is a case, if several do or if its name gives an input."""
    files, key, others = find_runs(arrays, keys)
    if not files:
        return arrays
    folder, beside = arrays.path, Arrays(arrays.path, others)
    absent = [name for name in (*inputs, *coords) if name not in files[0].arrays and name not in beside]
    runs = files
    for time in (name for name in absent if name in coords):
        whole = _whole_runs(files, key, time, inputs, coords)
        # Beside a single run, a table of inputs has a row for each of its files, which must stay apart.
        if len(whole) > 1 or (whole and not any(name in beside for name in inputs)):
            runs = whole
            break
    named = {}
    for name in absent:
        if name not in runs[0].arrays and (values := from_names(name, runs, inputs)) is not None:
            named[name] = values
    if len(runs) == 1 and not named:
        return arrays if runs is files else Arrays(folder, [*runs[0].arrays.stored, *others])

    stack = Stack(runs, folder, key, coords)
    # A table's rows find their inputs by their labels, so whatever has a value a run is labelled too.
    names = {"spellings": dict(enumerate(run.name for run in runs))} if stack.in_rows else {}
    by_run: dict = names | {"labels": np.arange(len(runs)) if stack.in_rows else None}
    by_row = names | {"labels": np.arange(len(runs)).repeat(stack.lengths)}
    gathered = list(stack.arrays(by_row, by_run))
    for name, values in named.items():
        guess = f"{name} is read from the files' names: {values[0]:g} from {runs[0].place.name}."
        gathered.append(Stored.of(name, folder, values, guess=guess, **by_run))
    if not stack.in_rows:
        gathered.append(Stored.of("case", folder, np.array([run.name for run in runs])))
    for file in dict.fromkeys(array.file for name in inputs for array in beside.matches(name)):
        table = [array for array in others if array.file == file and last_part(array.name) != "header"]
        others = [array for array in others if array.file != file]
        others += [replace(array, **by_run) for array in in_order_of_runs(table, runs, inputs)]
    others = [array for array in others if last_part(array.name).lower() != "case"]
    return Arrays(folder, [*gathered, *others])


def _whole_runs(
    files: list[Run], key: str, time: str, inputs: Collection[str], coords: Collection[str]
) -> list[Run]:
    """Runs that have a file for each value of the coordinate `time`, if that is what the files are."""

    def joined(snapshots: list[Run], place: Path) -> list[Stored]:
        times = from_names(time, snapshots, inputs)
        if times is None:
            raise UserError(f"The name of {snapshots[0].place} has no number for '{time}', as others have.")
        order = times.argsort()
        stack = Stack([snapshots[index] for index in order], place, key, coords, inputs)
        times = times[order].repeat(stack.lengths if stack.in_rows else 1)
        guess = f"Files whose names differ only in {time} are read as one run."
        return [*stack.arrays({}, {}), Stored.of(time, place, times, lines=stack.lines, guess=guess)]

    if all(file.place.is_dir() for file in files):
        inside = [find_runs(subfolder.arrays, [key]) for subfolder in files]
        if from_names(time, inside[0][0], inputs) is not None:
            return [
                subfolder.holding(joined(snapshots, subfolder.place) + others)
                for subfolder, (snapshots, _, others) in zip(files, inside, strict=True)
            ]
    groups = grouped_without(time, files, inputs)
    if len(groups) == len(files):
        return []
    return [
        Run(name, Arrays(group[0].place, joined(group, group[0].place))) for name, group in groups.items()
    ]


class Stack:
    """The same arrays of several files, each made one.

    Tables of readings, and outputs that differ in length, are put under one another `in_rows`. Anything
    else gains a first axis, but for a coordinate, or an array that is `fixed`, that all files share.
    """

    def __init__(
        self, runs: list[Run], folder: Path, key: str, coords: Collection[str], fixed: Collection[str] = ()
    ) -> None:
        self.runs, self.folder, first = runs, folder, runs[0].arrays
        self.coords = [array for name in coords for array in first.matches(name)]
        self.coords += [array for array in first.stored if array.cells and last_part(array.name) in [*"xyz"]]
        self.fixed = self.coords + [array for name in fixed for array in first.matches(name)]
        mains = [_main(run, key) for run in runs]
        self.lengths = [array.length for array in mains]
        has_points = mains[0].is_column and any(array.file == mains[0].file for array in self.coords)
        self.in_rows = has_points or len({array.shape for array in mains}) > 1
        self.lines = _lines(mains) if self.in_rows else None

    def arrays(self, by_row: dict, by_run: dict) -> Iterator[Stored]:
        """Those with an entry a row get the fields `by_row`, and those with one a run `by_run`."""
        by_name = [{own.name: own for own in run.arrays.stored[::-1] if not own.fault} for run in self.runs]
        for array in self.runs[0].arrays.stored:
            if array.name.lower() == "case":
                continue
            try:
                parts = [
                    own.get(array.name) or run.arrays.find(array.name)
                    for own, run in zip(by_name, self.runs, strict=True)
                ]
                if self.in_rows and [part.length for part in parts] == self.lengths and max(self.lengths) > 1:
                    yield replace(self._joined(parts), **by_row)
                elif array in self.fixed and _all_equal(parts):
                    yield replace(array, file=self.folder, lines=None, labels=None)
                else:
                    yield replace(self._stacked(parts), **by_run)
            except UserError as error:
                yield refused(array.name, array.file, error)

    def _stacked(self, parts: list[Stored]) -> Stored:
        first = parts[0]
        for part in parts:
            if squeezed(part.shape) != squeezed(first.shape) or part.dims != first.dims:
                raise _differ(first, part)
        whole = self._whole(parts, (len(parts), *first.shape), [1] * len(parts))
        return replace(whole, dims=("case", *first.dims) if first.dims else (), cells=first.cells)

    def _joined(self, parts: list[Stored]) -> Stored:
        first, width = parts[0], squeezed(parts[0].shape)[1:]
        is_vector = np.prod(width) <= MOST_COMPONENTS
        for part in parts:
            if squeezed(part.shape)[1:] != width or not (is_vector or part.shape == first.shape):
                raise _differ(first, part)
        whole = self._whole(parts, (sum(self.lengths), *width), self.lengths)
        # The cells of one run's mesh are not the others'.
        return replace(whole, lines=self.lines, cells=None if first in self.coords else first.cells)

    def _whole(self, parts: list[Stored], shape: tuple[int, ...], lengths: list[int]) -> Stored:
        fetch, is_complex = partial(_filled, parts, shape, lengths), any(part.is_complex for part in parts)
        first = parts[0]
        return Stored(first.name, self.folder, shape, first.itemsize, fetch, is_complex, guess=first.guess)


def _main(run: Run, key: str) -> Stored:
    files = list(dict.fromkeys(array.file.name for array in run.arrays.matches(key)))
    if len(files) > 1:
        raise UserError(
            f"Several files in {run.place} have '{key}', such as {files[0]} and {files[1]}. Name one. If "
            "they are the times of a run, name the number that gives the time: 'data.coords={t:number}'."
        )
    return run.arrays.find(key)


def _lines(mains: list[Stored]) -> np.ndarray | None:
    """Each row's line in its own file, if all are tables."""
    for array in mains:
        if array.labels is not None and len(np.unique(array.labels)) > 1:
            raise UserError(
                f"{array.file} has several cases. Give each its own file, or put all in one table."
            )
    lines = [array.lines for array in mains if array.lines is not None]
    return np.concatenate(lines) if len(lines) == len(mains) else None


def _fetched(array: Stored) -> np.ndarray:
    with reading(array.file):
        return np.asarray(array.fetch())


def _all_equal(parts: list[Stored]) -> bool:
    first = _fetched(parts[0])
    return all(np.array_equal(first, _fetched(part)) for part in parts[1:])


def _filled(parts: list[Stored], shape: tuple[int, ...], lengths: Sequence[int]) -> np.ndarray:
    """The parts under one another, with one of them in memory at a time."""
    whole = np.empty(0)
    for part, end, length in zip(parts, np.cumsum(lengths), lengths, strict=True):
        values = _fetched(part)
        if not whole.size:
            whole = np.empty(shape, values.dtype)
        whole = whole.astype(np.result_type(whole, values), copy=False)
        whole[end - length : end] = values.reshape(length, *shape[1:])
    return whole


def _differ(first: Stored, other: Stored) -> UserError:
    return UserError(
        f"{first} has shape {first.shape}, but in {other.file} it has {other.shape}. Only tables, and "
        "arrays with a row for each point, may differ in length from run to run."
    )
