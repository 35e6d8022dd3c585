"""Arrays with an axis of cases, as cases: on a grid, on a mesh, on points of each case's own, or at none."""

from __future__ import annotations

import math

import numpy as np

from opnet.data.arrays import Stored
from opnet.data.axes import MOST_COMPONENTS, Axes, case_axis, readings, squeezed, stated
from opnet.data.naming import FileCases, Naming
from opnet.errors import UserError

SOME_CASES = 32


def read_arrays(naming: Naming, cases_last: bool = False) -> FileCases:
    """`cases_last` settles an ambiguous order in the way that the training data was stored."""
    sensors = naming.signature.sensors if naming.signature else None
    single = sensors is not None and all(
        math.prod(naming.inputs[name].shape) == math.prod(map(len, sensors.get(name, {}).values()))
        for name in naming.inputs
    )
    guesses: list[str] = []
    axes, *others = _by_first_time(naming, readings(naming, single, cases_last), cases_last, guesses)
    columns, roles = _coordinates(naming, axes)
    order = [axis for axis in roles if roles[axis] not in ("case", "component")]
    columns = {name: _arrange(values, axes.case, order) for name, values in columns.items()}
    reading = FileCases({}, {}, True, {}, guesses=guesses, cases_last=bool(axes.case))
    for name, array in naming.inputs.items():
        reading.inputs[name] = _input(naming, name, array, axes, reading)
    for name, array in naming.outputs.items():
        reading.values |= _outputs(name, array, axes, roles, order, reading.notes)
    for name, array in naming.coords.items():
        along = ["column" if axis is None else roles[axis] for axis in axes.placements[name]]
        reading.notes.append(describe(name, array, along))
    if spaced := [roles[axis] for axis in axes.uncovered if axis in order]:
        ends = ", ".join(f"{name} from {columns[name].min():g} to {columns[name].max():g}" for name in spaced)
        reading.notes.append(f"Without a coordinate array, points are evenly spaced: {ends}.")
    if any(_as_likely(axes, other) for other in others):
        reading.guesses.append(
            f"The shapes allow more than one order of axes; they were read as ({', '.join(roles.values())}), "
            f"with the cases {'last' if axes.case else 'first'}. data.axes states another order."
        )
    _settle_points(reading, columns)
    return reading


def describe(name: str, array: Stored, roles: list[str]) -> str:
    """How each axis was read, given the roles of those longer than 1."""
    left = iter(roles)
    axes = ", ".join("dropped" if size == 1 else next(left) for size in array.shape)
    return f"{name}: shape {array.shape} read as ({axes})."


def _by_first_time(naming: Naming, options: list[Axes], cases_last: bool, guesses: list[str]) -> list[Axes]:
    """Of readings that put time on different axes, those in which the outputs start from an input.

    The values on a boundary match in the same way. So that alone never overturns the order of data.coords;
    it does together with cases that come last, as in an array whose axes were all reversed.
    """
    usual = options[0]
    alike = [axes for axes in options if axes.case == usual.case and len(axes.placements.get("t", ())) == 1]
    if len({axes.placements["t"] for axes in alike}) < 2:
        return options
    matching = [axes for axes in alike if _starts_from_input(naming, axes)]
    if matching and usual not in matching:
        found, other = (",".join(_coordinates(naming, axes)[1].values()) for axes in (matching[0], usual))
        if not (usual.case or cases_last):
            raise UserError(
                f"The shapes in {naming.arrays.path} do not tell which axis is t. Add data.axes=[{found}] "
                f"if an input is the state at the first time, or data.axes=[{other}] if it is the history "
                "of a boundary."
            )
        guesses.append(
            f"The outputs' axes were read as [{found}], which makes an input the state at the first time. "
            f"If it is a boundary's history, add data.axes=[{other}]."
        )
    return matching or options


def _starts_from_input(naming: Naming, axes: Axes) -> bool:
    first, time = naming.coords["t"].read().argmin(), axes.placements["t"][0] or 0
    inputs = [_input(naming, *item, axes, FileCases({}, {}, True, {})) for item in naming.inputs.items()]
    inputs = [given[:SOME_CASES] for given in inputs if given.ndim > 1]
    for output in naming.outputs.values() if inputs else []:
        start = _arrange(output.read().squeeze(), axes.case, [time])[:SOME_CASES, first].copy()
        for given in (given for given in inputs if given.shape == start.shape):
            if np.square(given - start).mean(where=~np.isnan(start)) < 0.05 * given.var():
                return True
    return False


def _as_likely(axes: Axes, other: Axes) -> bool:
    """Whether another reading has as many cases on another axis, or swaps two axes of a grid."""
    if axes.case is not None and other.case is not None and other.case != axes.case:
        return axes.shape[other.case] >= axes.shape[axes.case]
    return any(len(own) == 1 and own != other.placements[name] for name, own in axes.placements.items())


def _coordinates(naming: Naming, axes: Axes) -> tuple[dict[str, np.ndarray], dict[int, str]]:
    """Each coordinate, shaped to broadcast against the stored outputs, and the role of each of their axes."""
    blocks: dict[str, np.ndarray] = {}
    for name, array in naming.coords.items():
        values, placement = array.read_finite("coordinate").squeeze(), axes.placements[name]
        targets = [0 if axis is None else axis + 1 for axis in placement]
        values = values.reshape(values.shape + (1,) * (len(axes.shape) + 1 - values.ndim))
        blocks[name] = np.moveaxis(values, range(len(targets)), targets)
    signature, first = naming.signature, next(iter(naming.outputs))
    free = axes.uncovered
    if signature is not None and first not in signature.outputs:
        free = free[: len(signature.domain) * (not naming.coords)]
    elif signature is None and naming.coords:
        free = []
    labels = stated(naming.axes, first, naming.outputs[first])
    spaced = [labels[axis] if labels else f"axis {axis}" for axis in free]
    names = naming.coordinate_names(
        {name: len(block) for name, block in blocks.items()} | dict.fromkeys(spaced, 1)
    )
    columns = [_without_repeats(column) for block in blocks.values() for column in block]
    for name, axis in zip(names[len(columns) :], free, strict=True):
        low, high = signature.domain.get(name, (0, 1)) if signature else (0, 1)
        shape = [-1 if other == axis else 1 for other in range(len(axes.shape))]
        columns.append(np.linspace(low, high, axes.shape[axis]).reshape(shape))
    roles = {}
    for axis in range(len(axes.shape)):
        varying = [name for name, column in zip(names, columns, strict=True) if column.shape[axis] > 1]
        role = varying[0] if len(varying) == 1 else "point" if axis in axes.covered else "component"
        roles[axis] = "case" if axis == axes.case else role
    return dict(zip(names, columns, strict=True)), roles


def _without_repeats(column: np.ndarray) -> np.ndarray:
    """Shrink the axes along which a coordinate only repeats, as in a meshgrid or a copy for each case."""
    for axis in range(column.ndim):
        if (column == (first := column.take([0], axis))).all():
            column = first
    return column


def _arrange(values: np.ndarray, case: int | None, order: list[int]) -> np.ndarray:
    """The axes as (case, *order, the component if there is one)."""
    front = order if case is None else [case, *order]
    values = np.moveaxis(values, front, range(len(front)))
    values = values[None] if case is None else values
    return values[..., 0] if values.ndim > len(order) + 1 and values.shape[-1] == 1 else values


def _read(array: Stored, role: str) -> np.ndarray:
    values = array.read_finite(role, missing=role == "output")
    if array.labels is not None and len(np.unique(array.labels)) < len(array.labels):
        raise UserError(f"{array.file} has several rows for a case. Name their coordinates with data.coords.")
    return (values if array.labels is None else values[array.labels.argsort()]).squeeze()


def _input(naming: Naming, name: str, array: Stored, axes: Axes, reading: FileCases) -> np.ndarray:
    values, labels = _read(array, "input"), stated(naming.axes, name, array)
    case = (
        None if axes.case is None else case_axis(values.shape, axes.shape[axes.case], labels, axes.case > 0)
    )
    roles = ["case" if axis == case else "sensor" for axis in range(values.ndim)]
    reading.notes.append(describe(name, array, roles))
    if not labels and case is not None and values.shape.count(values.shape[case]) > 1:
        reading.guesses.append(
            f"Several axes of {name} could be its cases. 'data.axes={{{name}:[...]}}' states which."
        )
    return values[None] if case is None else np.moveaxis(values, case, 0)


def _outputs(
    name: str, array: Stored, axes: Axes, roles: dict[int, str], order: list[int], notes: list[str]
) -> dict[str, np.ndarray]:
    """The output, or its components as name.0, name.1 and so on."""
    shape = squeezed(array.shape)
    vector = shape[:-1] == axes.shape and shape[-1] <= MOST_COMPONENTS and "component" not in roles.values()
    if shape != axes.shape and not vector:
        raise UserError(
            f"{array} has shape {array.shape}; expected {axes.shape}, like the other outputs. "
            "Train outputs that lie on different points in runs of their own."
        )
    notes.append(describe(name, array, [*roles.values(), "component"]))
    values = _arrange(_read(array, "output"), axes.case, order)
    if values.ndim == len(order) + 1:
        return {name: values}
    return {f"{name}.{index}": values[..., index] for index in range(values.shape[-1])}


def _settle_points(reading: FileCases, columns: dict[str, np.ndarray]) -> None:
    """A grid where each axis has one coordinate to itself, and else a list of points."""
    shape = next(iter(reading.values.values())).shape
    along = {name: [axis for axis, size in enumerate(c.shape) if size > 1] for name, c in columns.items()}
    own = [axis for varying in along.values() for axis in varying]
    distinct = all(len(np.unique(c)) == max(c.shape) for name, c in columns.items() if len(along[name]) == 1)
    if max(map(len, along.values()), default=0) <= 1 and sorted(own) == [*range(1, len(shape))] and distinct:
        reading.coords = {name: column.ravel() for name, column in columns.items()}
        fixed = [1 + index for index, varying in enumerate(along.values()) if not varying]
        for name, values in reading.values.items():
            reading.values[name] = np.expand_dims(values.transpose(0, *own), fixed)
        return
    cases = max(len(column) for column in columns.values())
    reading.grid = False
    reading.coords = {
        name: np.broadcast_to(column, (cases, *shape[1:])).reshape(cases, -1)
        for name, column in columns.items()
    }
    reading.values = {name: values.reshape(shape[0], -1) for name, values in reading.values.items()}
