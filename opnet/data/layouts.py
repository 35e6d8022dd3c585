"""Arrays with an axis of cases, as cases: on a grid, on a mesh, on points of each case's own, or at none."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opnet.data.arrays import MOST_COMPONENTS, Stored, in_order_of, squeezed
from opnet.data.axes import Axes, case_axis, is_one_run, readings, without_repeats
from opnet.data.cases import MESH_AXIS, Signature
from opnet.data.extents import even_positions
from opnet.data.file_cases import FileCases
from opnet.data.naming import Naming
from opnet.errors import UserError

#: So many cases show whether the outputs start from a given state.
SOME_CASES = 32
#: Shares of the variance: within the first an output equals an input, and within the second it is held fixed.
EQUAL, FIXED = 0.05, 1e-4


def read_arrays(naming: Naming) -> FileCases:
    naming = _with_aligned_rows(naming)
    cases_last = naming.signature is not None and naming.signature.cases_last
    options = readings(naming, _is_single_case(naming), cases_last)
    axes = _settle_order(naming, [own for own in options if own.case == options[0].case])
    columns, roles, named = _coordinates(naming, axes)
    order = [axis for axis in roles if roles[axis] not in ("case", "component")]
    columns = {name: _arrange(values, axes.case, order) for name, values in columns.items()}
    reading = FileCases(stations=_stations(columns), named=named, cases_last=bool(axes.case))
    reading.axes, reading.shape = [roles[axis] for axis in order], [axes.shape[axis] for axis in order]
    for name in naming.inputs:
        reading.inputs[name] = _input(naming, name, axes, reading)
    for name, array in naming.outputs.items():
        _require_shape(array, axes, "component" in roles.values())
        reading.describe(name, array, [*roles.values(), "component"])
        values = _arrange(array.read_finite("output").squeeze(), axes.case, order)
        if values.ndim == len(order) + 1:
            reading.values[name] = values
        else:
            reading.values |= {f"{name}.{index}": values[..., index] for index in range(values.shape[-1])}
    for name, array in naming.coords.items():
        along = ["column" if axis is None else roles[axis] for axis in axes.placements[name]]
        reading.describe(name, array, along)
    if spaced := [roles[axis] for axis in axes.uncovered if axis in order]:
        ends = ", ".join(f"{name} from {columns[name].min():g} to {columns[name].max():g}" for name in spaced)
        reading.notes.append(f"Without a coordinate array, points are evenly spaced: {ends}.")
    if any(_has_cases_elsewhere(axes, other) for other in options):
        reading.guesses.append(
            f"Several axes could be the cases; they were read as ({', '.join(roles.values())}), "
            f"with the cases {'last' if axes.case else 'first'}. data.axes states another order."
        )
    _settle_points(reading, columns)
    return reading


def _is_single_case(naming: Naming) -> bool:
    if naming.starts and not naming.inputs:
        return is_one_run(naming)
    if naming.signature is None:
        return False
    sizes = {name: math.prod(map(len, axes.values())) for name, axes in naming.signature.sensors.items()}
    return all(math.prod(array.shape) == sizes.get(name, 1) for name, array in naming.inputs.items())


def _with_aligned_rows(naming: Naming) -> Naming:
    """Tables that label their cases, in one order: that of the numbers, or else that of the first table."""
    labelled = [own.labels for own in (naming.inputs | naming.outputs).values() if own.labels is not None]
    if not labelled:
        return naming
    labels = labelled[0] if labelled[0].dtype.kind == "U" else np.sort(labelled[0])
    inputs, outputs = (
        {name: in_order_of(array, labels) for name, array in arrays.items()}
        for arrays in (naming.inputs, naming.outputs)
    )
    return replace(naming, inputs=inputs, outputs=outputs)


def _settle_order(naming: Naming, options: list[Axes]) -> Axes:
    """One of the readings that agree on the cases. They differ where two axes have one length.

    The order of data.coords holds where the values bear it out, or where the two axes of space have the same
    positions, so that their names are all that tells them apart.
    """
    usual = options[0]
    swapped = [(axes, moved) for axes in options if (moved := _moved(usual, axes))]
    if not swapped:
        return usual
    # One reading for each axis that time could be.
    timed = {axes.placements["t"]: axes for axes, moved in reversed(swapped) if "t" in moved}
    starting = [axes for axes in [usual, *timed.values()] if _has_given_start(naming, axes)] if timed else []
    if not naming.training:
        trained = naming.signature.axes if naming.signature else []
        alike = [axes for axes in options if _point_roles(naming, axes) == trained]
        return (alike or starting or options)[0]
    for axes, moved in swapped:
        lines = [naming.coords[name].read().ravel() for name in moved]
        same = len(lines) > 1 and all(np.array_equal(lines[0], line) for line in lines)
        if not (starting == [usual] if "t" in moved else same):
            one, other = (",".join(_coordinates(naming, own)[1].values()) for own in (usual, axes))
            raise UserError(
                f"The shapes in {naming.arrays.path} do not tell which axis is {' and which '.join(moved)}. "
                f"State the outputs' order with data.axes=[{one}] or data.axes=[{other}]."
            )
    return usual


def _moved(axes: Axes, other: Axes) -> list[str]:
    """The coordinate vectors that another reading puts on other axes."""
    return [name for name, own in axes.placements.items() if len(own) == 1 and own != other.placements[name]]


def _point_roles(naming: Naming, axes: Axes) -> list[str]:
    return [role for role in _coordinates(naming, axes)[1].values() if role not in ("case", "component")]


def _has_given_start(naming: Naming, axes: Axes) -> bool:
    """Whether an output starts from an input or a fixed state, and ends freely, as it does in time."""
    times, time = naming.coords["t"].read(), axes.placements["t"][0] or 0
    inputs = [_input(naming, name, axes, FileCases()) for name in naming.inputs]
    inputs = [given[:SOME_CASES] for given in inputs if given.ndim > 1]
    for output in naming.outputs.values():
        values = np.ma.masked_invalid(_arrange(output.read().squeeze(), axes.case, [time])[:SOME_CASES])
        start, end = values[:, times.argmin()], values[:, times.argmax()]
        fixed = FIXED * values.var(0).mean()
        alike = [given for given in inputs if given.shape == start.shape]
        is_input = any(np.square(start - given).mean() < EQUAL * given.var(0).mean() for given in alike)
        if (is_input or start.var(0).mean() <= fixed) and end.var(0).mean() > fixed:
            return True
    return False


def _has_cases_elsewhere(axes: Axes, other: Axes) -> bool:
    """Whether another reading has at least as many cases on another axis."""
    if axes.case is None or other.case is None:
        return False
    return other.case != axes.case and axes.shape[other.case] >= axes.shape[axes.case]


def _coordinates(
    naming: Naming, axes: Axes
) -> tuple[dict[str, np.ndarray], dict[int, str], dict[str, list[str]]]:
    """Each coordinate, shaped to broadcast against the stored outputs; the role of each of their axes;
    and the coordinates in each coordinate array.
    """
    blocks: dict[str, np.ndarray] = {}
    for name, array in naming.coords.items():
        values, placement = array.read_coordinate().squeeze(), axes.placements[name]
        targets = [0 if axis is None else axis + 1 for axis in placement]
        values = values.reshape(values.shape + (1,) * (len(axes.shape) + 1 - values.ndim))
        blocks[name] = np.moveaxis(values, range(len(targets)), targets)
    signature, first = naming.signature, next(iter(naming.outputs))
    free = axes.uncovered
    if signature is not None and first not in signature.outputs:
        free = [] if naming.coords else free[: len(signature.domain)]
    elif signature is None and naming.coords:
        free = []
    labels = naming.stated_axes(first)
    spaced = [labels[axis] if labels else f"axis {axis}" for axis in free]
    named = naming.coordinate_names(
        {name: len(block) for name, block in blocks.items()} | dict.fromkeys(spaced, 1)
    )
    names = [name for own in named.values() for name in own]
    columns = [without_repeats(column) for block in blocks.values() for column in block]
    for name, axis in zip(names[len(columns) :], free, strict=True):
        shape = [-1 if other == axis else 1 for other in range(len(axes.shape))]
        columns.append(_even(name, axes.shape[axis], signature).reshape(shape))
    roles = {}
    for axis in range(len(axes.shape)):
        varying = [name for name, column in zip(names, columns, strict=True) if column.shape[axis] > 1]
        if axis == axes.case:
            roles[axis] = "case"
        elif len(varying) == 1:
            roles[axis] = varying[0]
        else:
            roles[axis] = MESH_AXIS if axis in axes.covered else "component"
    return dict(zip(names, columns, strict=True)), roles, {name: named[name] for name in blocks}


def _even(name: str, count: int, signature: Signature | None) -> np.ndarray:
    """The positions along an axis that has no coordinate array."""
    low, high = signature.domain.get(name, (0, 1)) if signature else (0, 1)
    if signature and name in signature.extents and name in signature.axes:
        known = np.linspace(low, high, signature.shape[signature.axes.index(name)]).tolist()
        return even_positions(signature, name, known, count)
    return np.linspace(low, high, count)


def _long_axes(column: np.ndarray) -> list[int]:
    return [axis for axis, size in enumerate(column.shape) if size > 1]


def _stations(columns: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """The coordinates, (1 or cases, ...), that all cases share, grouped by the axes along which they vary."""
    along = {name: set(_long_axes(column)) for name, column in columns.items()}
    groups: list[set[int]] = []
    for axes in filter(None, along.values()):
        joined = axes.union(*(group for group in groups if group & axes))
        groups = [group for group in groups if not group & axes] + [joined]
    stations = []
    for group in sorted(groups, key=min):
        names = [name for name in columns if along[name] & group]
        if 0 not in group:
            shared = np.broadcast_arrays(*(columns[name] for name in names))
            stations.append({name: own.squeeze() for name, own in zip(names, shared, strict=True)})
    return stations


def _arrange(values: np.ndarray, case: int | None, order: list[int]) -> np.ndarray:
    """The axes as (case, *order, the component if there is one)."""
    front = order if case is None else [case, *order]
    values = np.moveaxis(values, front, range(len(front)))
    values = values[None] if case is None else values
    return values[..., 0] if values.ndim > len(order) + 1 and values.shape[-1] == 1 else values


def _input(naming: Naming, name: str, axes: Axes, reading: FileCases) -> np.ndarray:
    array, case = naming.inputs[name], None
    values, labels = array.read_finite("input").squeeze(), naming.stated_axes(name)
    if axes.case is not None:
        case = case_axis(values.shape, axes.shape[axes.case], labels, last=axes.case > 0)
    reading.describe(name, array, ["case" if axis == case else "sensor" for axis in range(values.ndim)])
    if not labels and case is not None and values.shape.count(values.shape[case]) > 1:
        reading.guesses.append(
            f"Several axes of {name} could be its cases. 'data.axes={{{name}:[...]}}' states which."
        )
    return values[None] if case is None else np.moveaxis(values, case, 0)


def _require_shape(output: Stored, axes: Axes, has_components: bool) -> None:
    """Among outputs without components, one may have a last axis of them."""
    shape = squeezed(output.shape)
    is_vector = not has_components and shape[:-1] == axes.shape and shape[-1:] <= (MOST_COMPONENTS,)
    if shape != axes.shape and not is_vector:
        raise UserError(
            f"{output} has shape {output.shape}; expected {axes.shape}, like the other outputs. "
            "Train outputs that lie on different points in runs of their own."
        )


def _settle_points(reading: FileCases, columns: dict[str, np.ndarray]) -> None:
    """A grid where each axis has one coordinate to itself, and else a list of points."""
    shape = next(iter(reading.values.values())).shape
    along = {name: _long_axes(column) for name, column in columns.items()}
    own = [axis for varying in along.values() for axis in varying]
    reading.grid = sorted(own) == list(range(1, len(shape))) and all(
        len(along[name]) <= 1 and len(np.unique(column)) == column.size for name, column in columns.items()
    )
    if reading.grid:
        reading.coords = {name: column.ravel() for name, column in columns.items()}
        fixed = [1 + index for index, varying in enumerate(along.values()) if not varying]
        for name, values in reading.values.items():
            reading.values[name] = np.expand_dims(values.transpose(0, *own), fixed)
        return
    cases = max(len(column) for column in columns.values())
    reading.coords = {
        name: np.broadcast_to(column, (cases, *shape[1:])).reshape(cases, -1)
        for name, column in columns.items()
    }
    reading.values = {name: values.reshape(shape[0], -1) for name, values in reading.values.items()}
