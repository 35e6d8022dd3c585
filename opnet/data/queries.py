"""The files that a trained operator is asked about: new inputs, and points."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from opnet.data import files
from opnet.data.arrays import Arrays, Stored, in_order_of, squeezed
from opnet.data.axes import without_repeats
from opnet.data.cases import MESH_AXIS, Signature
from opnet.data.headers import (
    header_stations,
    in_trained_order,
    is_parameter_list,
    require_same_unit,
    settle_first_line,
    without_coordinates,
)
from opnet.data.names import split_parts
from opnet.data.naming import is_another
from opnet.data.per_run import gather
from opnet.data.positions import at_sensors, locators, measured_shape, missed_limit, under_own_names
from opnet.errors import UserError


def read_inputs(
    path: Path, signature: Signature, allow_outside: bool = False, tolerance: float | None = None
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The inputs as (cases, *sensors), and each case's label if the file has them.

    For an operator that takes any grid they stay at their stations, which come beside them.
    """
    sources, coords, outputs = (
        list(dict.fromkeys(split_parts(name)[0] for name in _with_sources(names, signature)))
        for names in (signature.sensors, signature.domain, signature.outputs)
    )
    arrays = gather(files.read(path), [*sources, *outputs], sources, coords)
    found = under_own_names(_named(arrays, signature.sensors, signature), signature)
    stored = {name: _input_array(name, found.get(name), arrays, signature) for name in signature.sensors}
    labelled = next((array for array in stored.values() if array.labels is not None), None)
    labels, spelled = _labels(labelled) if labelled else (None, None)
    inputs: dict[str, np.ndarray] = {}
    grid: dict[str, np.ndarray] = {}
    limit = missed_limit(signature, allow_outside, tolerance)
    for name, array in stored.items():
        array, stations = _one_row_a_case(name, array, _stations(name, array, arrays, signature))
        values = in_order_of(array, labels).read_finite("input")
        if MESH_AXIS in signature.sensors[name] and not signature.mesh and values.ndim == 1:
            values = _sorted_by_point(values, arrays, signature)
        values = _cases_first(name, values, stations, signature)
        moved, used = at_sensors(name, torch.from_numpy(values), stations, signature, allow_outside, limit)
        inputs[name] = moved.numpy()
        if signature.any_grid and all(np.array_equal(grid.get(k, stations[k]), stations[k]) for k in used):
            inputs[name], grid = values, grid | {axis: stations[axis] for axis in used}
    return inputs | grid, _case_array(arrays, inputs) if spelled is None else spelled


def _labels(table: Stored) -> tuple[np.ndarray, np.ndarray]:
    """Its cases in the order in which they first come, and how the file spells each."""
    assert table.labels is not None
    labels = list(dict.fromkeys(table.labels.tolist()))
    return np.array(labels), np.array([table.spellings[label] for label in labels])


def read_points(path: Path, signature: Signature) -> dict[str, np.ndarray]:
    """Each coordinate by its name, or the columns of an array without names in the domain's order."""
    arrays, width = files.read(path), len(signature.domain)
    named = _named(arrays, signature.domain, signature)
    array = None if named else arrays.unnamed()
    if array is None or array.columns:
        given = {key: own.read_coordinate().squeeze() for key, own in named.items()}
        points = under_own_names(given, signature)
        if absent := [name for name in signature.domain if name not in points]:
            raise UserError(f"{path} has no array or column '{absent[0]}'.\n{arrays.listing()}")
        return {name: points[name] for name in signature.domain}
    table = _laid_out(array.read_finite("coordinate"), [(width,)], cases_last=False)
    if table is None:
        raise UserError(
            f"{array} has shape {array.shape}; expected (points, {width}): {list(signature.domain)}."
        )
    return dict(zip(signature.domain, table.T, strict=True))


def _named(
    arrays: Arrays, wanted: Collection[str], signature: Signature, beside: Stored | None = None
) -> dict[str, Stored]:
    """The arrays for the `wanted` names, under those names or the ones that they had in training."""
    taken = {*signature.domain, *signature.sensors, *signature.outputs, *signature.stored_as}
    # A table's column X is the coordinate x, and cannot be the array X of all coordinates.
    taken -= {
        source
        for source, names in signature.stored_as.items()
        if len(names) > 1 and all(len(array.shape) < 2 or array.columns for array in arrays.matches(source))
    }
    names = [name for name in _with_sources(wanted, signature) if name in wanted or name in taken]
    found = {
        name: arrays.find(name, beside)
        for name in names
        if name in arrays and not is_another(arrays, name, taken)
    }
    for name, array in found.items():
        require_same_unit(signature.stored_as.get(name, [name])[0], array, signature)
    return found


def _with_sources(names: Collection[str], signature: Signature) -> list[str]:
    """These names, and those of the arrays that held them in training."""
    return [*names, *(source for source, held in signature.stored_as.items() if set(held) & set(names))]


def _input_array(name: str, array: Stored | None, arrays: Arrays, signature: Signature) -> Stored:
    """By its name, by its columns' names, or else the file's only array if that has no other name."""
    if array is None and is_parameter_list(name, signature):
        array = _table_with(signature.columns[name][0], arrays)
    if array is None and len({split_parts(own)[0] for own in signature.sensors}) == 1:
        array = _only_array(name, arrays, signature)
    array = _in_sensors_order(name, array or arrays.find(name), signature)
    axes = signature.sensors[name].keys() & signature.domain.keys()
    array = without_coordinates(array, arrays, _with_sources(axes, signature))
    array = in_trained_order(name, array, arrays, signature)
    return settle_first_line(name, array, signature)


def _table_with(column: str, arrays: Arrays) -> Stored | None:
    """Or else the only table, so that the message can say which of its columns is missing."""
    tables = [array for array in arrays.stored if array.columns]
    return next((table for table in tables if column in table.columns or len(tables) == 1), None)


def _only_array(name: str, arrays: Arrays, signature: Signature) -> Stored | None:
    array = arrays.unnamed()
    if array is None:
        return None
    # A single column, or one beside positions, is named for what it holds.
    titles = without_coordinates(array, arrays, _with_sources(signature.domain, signature)).columns
    if titles and (len(titles) == 1 or not signature.sensors[name]):
        return None
    if len(signature.sensors) > 1:  # They are the parts of one array.
        for part in split_parts(name)[1]:
            array = array and array.part(part)
    return array


def _in_sensors_order(name: str, array: Stored, signature: Signature) -> Stored:
    """Where the file names an input's axes, they may come in any order."""
    dims, axes = [signature.stored_as.get(dim, [dim])[0] for dim in array.dims], signature.sensors[name]
    if not dims or not set(axes) <= set(dims):
        return array
    order = [at for at, dim in enumerate(dims) if dim not in axes] + [dims.index(axis) for axis in axes]
    shape = tuple(array.shape[at] for at in order)
    return replace(array, shape=shape, fetch=lambda: array.fetch().transpose(order), dims=())


def _stations(name: str, array: Stored, arrays: Arrays, signature: Signature) -> dict[str, np.ndarray]:
    """The positions that the file gives for an input."""
    if stations := header_stations(name, array, signature):
        return stations
    axes = locators(name, signature)
    named = _named(arrays, [axis for axis in axes if axis in signature.domain], signature, array)
    # The points of a table of readings say nothing about an input in another file.
    given = {
        key: own.read_coordinate().squeeze()
        for key, own in named.items()
        if own.labels is None or own.file == array.file
    }
    for axis, positions in under_own_names(given, signature).items():
        line = without_repeats(positions).squeeze() if positions.ndim > 1 else positions
        if axis in signature.mesh:
            stations[axis] = positions
        elif line.ndim == 1:
            stations[axis] = line
        elif positions.shape == squeezed(array.shape):
            raise UserError(
                f"In {arrays.path}, {axis} has a position for each value of '{name}', and they form no grid "
                f"that all cases share. Give such a grid, or remove {axis} if '{name}' is at its sensors."
            )
    return stations


def _one_row_a_case(
    name: str, array: Stored, stations: dict[str, np.ndarray]
) -> tuple[Stored, dict[str, np.ndarray]]:
    """A table that may have several rows a case: a number in each, or a function's value at a point."""
    labels = array.labels
    if labels is None or len(np.unique(labels)) == len(labels):
        return array, stations
    columns = {axis: at for axis, at in stations.items() if at.shape == array.shape}
    order, counts = np.lexsort([*reversed(columns.values()), labels]), np.unique_counts(labels).counts
    values, first = array.read_finite("input")[order], counts.cumsum() - counts
    gathered = array.rows(order[first])
    if not columns and (values == values[first].repeat(counts, axis=0)).all():
        return gathered, stations
    if columns and np.ptp(counts) == 0:
        tables = {axis: at[order].reshape(len(counts), -1) for axis, at in columns.items()}
        if all((table == table[0]).all() for table in tables.values()):
            values = values.reshape(len(counts), -1)
            shared = {axis: table[0] for axis, table in tables.items()}
            return replace(gathered, shape=values.shape, fetch=values.copy), shared
    raise UserError(
        f"{array.file} has several rows for a case, between which '{name}' changes. Give a number once a "
        "case, and a function with columns for its coordinates, at the same points in every case."
    )


def _sorted_by_point(values: np.ndarray, arrays: Arrays, signature: Signature) -> np.ndarray:
    """A run of format 1 did not keep its mesh, only that a table's points were sorted."""
    if not all(axis in arrays for axis in signature.domain):
        return values
    return values[np.lexsort([arrays[axis] for axis in reversed(signature.domain)])]


def _cases_first(
    name: str, values: np.ndarray, stations: dict[str, np.ndarray], signature: Signature
) -> np.ndarray:
    shapes = [measured_shape(name, given, signature) for given in (stations, {})]
    laid_out = _laid_out(values, shapes, signature.cases_last)
    return values if laid_out is None else laid_out


def _laid_out(values: np.ndarray, shapes: list[tuple[int, ...]], cases_last: bool) -> np.ndarray | None:
    """As (cases, *shape), for the first of `shapes` that fits: alone, or with the cases at either end."""
    values = values.squeeze()
    options = [values[None], values, np.moveaxis(values, -1, 0)] if values.ndim else [values[None]]
    for option in reversed(options) if cases_last and values.ndim > 1 else options:
        for shape in shapes:
            if option.shape[1:] == squeezed(shape):
                return option.reshape(-1, *shape)
    return None


def _case_array(arrays: Arrays, inputs: dict[str, np.ndarray]) -> np.ndarray | None:
    """The labels in an array `case`, which may be text."""
    if "case" in inputs or len(arrays.matches("case")) != 1:
        return None
    labels = np.ravel(arrays.find("case").fetch())
    fits = labels.dtype.kind in "iufUS" and len(labels) == max(map(len, inputs.values()))
    return (labels.astype(str) if labels.dtype.kind == "S" else labels) if fits else None
