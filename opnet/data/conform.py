"""The signature that a file implies, and a file's cases made to fit a signature."""

from __future__ import annotations

import itertools
import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from opnet.data.axes import stated
from opnet.data.cases import Signature
from opnet.data.naming import FileCases, Naming, unnamed
from opnet.errors import UserError

#: A shorter input is a list of parameters, even where an axis of the outputs has its length.
FEWEST_SENSORS = 5
FEWEST_AT_RANDOM = 50
#: The sensor axis of an input that is a table's column over several coordinates.
SORTED_POINTS = "point"


def signature_of(reading: FileCases, naming: Naming) -> Signature:
    """An input is taken to lie on the outputs' grid wherever its shape is that of some of the grid's axes."""
    domain = {name: extent(coordinate, reading.grid) for name, coordinate in reading.coords.items()}
    domain = {name: ends for name, ends in domain.items() if ends[0] < ends[1]}
    grid = {name: reading.coords[name] for name in domain} if reading.grid else {}
    # In the order of storage, which an input is likely to share, and time last.
    order = sorted(grid, key=lambda name: name == "t")
    sensors = {}
    for name, values in reading.inputs.items():
        labels, column = _sensor_labels(naming, name), reading.at_points.get(name)
        spare = (f"i{index or ''}" for index in itertools.count() if f"i{index or ''}" not in domain)
        own: dict[str, np.ndarray] = {}
        for axis, size in enumerate(values.shape[1:]):
            options = labels[axis : axis + 1] or (order if size >= FEWEST_SENSORS or column else [])
            if fitting := [
                label for label in options if label not in own and len(grid.get(label, ())) == size
            ]:
                own[fitting[0]] = grid[fitting[0]]
            else:
                own[SORTED_POINTS if column and not axis else next(spare)] = np.arange(size)
        sensors[name] = {axis: at.astype(float).tolist() for axis, at in own.items()}
        if on_grid := ", ".join(axis for axis in own if axis in grid):
            reading.notes.append(f"The sensors of {name} are taken to lie at the outputs' {on_grid}.")
    return Signature(domain, sensors, list(reading.values))


def _sensor_labels(naming: Naming, name: str) -> list[str]:
    return [label for label in stated(naming.axes, name, naming.inputs[name]) if label != "case"]


def extent(coordinate: np.ndarray, grid: bool) -> list[float]:
    """The two ends. Points drawn at random stop just short of theirs, so a round number near by is taken."""
    low, high = float(coordinate.min()), float(coordinate.max())
    count = 0 if grid else len(np.unique(coordinate))
    if count < FEWEST_AT_RANDOM or 4 * count < coordinate.size:
        return [low, high]
    reach, coarsest = (high - low) * min(8 / count, 0.05), -math.ceil(math.log10(high - low))
    ends = []
    for end, outward in ((low, math.floor), (high, math.ceil)):
        rounded = (
            round(outward(end * 10.0**digits) / 10.0**digits, digits)
            for digits in range(coarsest, coarsest + 4)
        )
        ends.append(next((near for near in rounded if abs(near - end) <= reach), end))
    return [min(low, ends[0]), max(high, ends[1])]


def conform(reading: FileCases, naming: Naming, signature: Signature) -> None:
    """Put the coordinates in the signature's order and the inputs at its sensors, or refuse."""
    path = naming.arrays.path
    for kind, found, known in [
        ("input", reading.inputs, signature.sensors),
        ("output", reading.values, signature.outputs),
    ]:
        if unknown := [name for name in found if name not in known]:
            raise UserError(
                f"{path} gives the {kind} '{unknown[0]}'; expected: {', '.join(known) or 'none'}."
            )
    if absent := [name for name in signature.domain if name not in reading.coords]:
        raise unnamed(naming.arrays, "coords", absent[0])
    for name in [name for name in reading.coords if name not in signature.domain]:
        if np.ptp(reading.coords[name]):
            raise UserError(f"{path} has a coordinate '{name}'; expected: {', '.join(signature.domain)}.")
        reading.notes.append(f"{name} is the same at every point, and is left out.")
    for name, sensors in signature.sensors.items():
        reading.inputs[name] = _at_sensors(name, reading, naming, sensors)
    if reading.grid:
        order = sorted(reading.coords, key=lambda name: [*signature.domain, name].index(name))
        axes = [1 + list(reading.coords).index(name) for name in order]
        left_out: tuple = (..., *[0] * (len(order) - len(signature.domain)))
        reading.values = {
            name: values.transpose(0, *axes)[left_out] for name, values in reading.values.items()
        }
    reading.coords = {name: reading.coords[name] for name in signature.domain}


def require_inside(reading: FileCases, naming: Naming, signature: Signature) -> None:
    for name, (low, high) in signature.domain.items():
        coordinate, rounding = reading.coords[name], 1e-6 * max(high - low, abs(low), abs(high))
        if coordinate.min() < low - rounding or coordinate.max() > high + rounding:
            raise UserError(
                f"'{name}' in {naming.arrays.path} runs from {coordinate.min():g} to {coordinate.max():g}, "
                f"outside the problem's domain, {low:g} to {high:g}. Check the units, or widen the domain."
            )
        reading.coords[name] = coordinate.astype(float).clip(low, high)


def _at_sensors(name: str, reading: FileCases, naming: Naming, sensors: dict[str, list[float]]) -> np.ndarray:
    """An input that lies on the file's own grid is interpolated to the sensors."""
    values, array = reading.inputs[name], naming.inputs[name]
    expected = (len(values), *map(len, sensors.values()))
    labels = _sensor_labels(naming, name)
    if sorted(labels) == sorted(sensors):
        values = values.transpose(0, *(1 + labels.index(axis) for axis in sensors))
    if values.ndim == len(expected) and reading.grid:
        for axis, (coordinate, positions) in enumerate(sensors.items(), start=1):
            stations = reading.coords.get(coordinate, np.empty(0))
            if len(stations) != values.shape[axis]:
                continue
            certain, rounding = reading.at_points.get(name), 1e-6 * np.ptp(stations)
            if len(stations) == len(positions):
                # With as many values as sensors, only a column, or the sensors in another order, must move.
                reordered = np.allclose(np.sort(stations), np.sort(positions), 0, rounding)
                if np.allclose(stations, positions, 0, rounding) or not reading.at_points.get(
                    name, reordered
                ):
                    continue
            if _covers(stations, positions):
                values = interpolate(torch.from_numpy(values), axis, stations, positions, coordinate).numpy()
                reading.notes.append(
                    f"{name} was interpolated from {len(stations)} values of {coordinate} to its "
                    f"{len(positions)} sensors."
                )
            elif certain:
                raise UserError(
                    f"The input {array} covers {coordinate} = {stations.min():g} to {stations.max():g}, but "
                    f"its sensors reach from {min(positions):g} to {max(positions):g}. Give it over all that."
                )
    if values.shape != expected:
        raise UserError(
            f"The input {array} has shape {array.shape}; expected {expected}: a row for each case, with a "
            "value for each sensor. In a problem file, `sensors` says where an input was read."
        )
    return values


def interpolate(
    values: Tensor, axis: int, stations: ArrayLike, sensors: ArrayLike, name: str, allow_outside: bool = False
) -> Tensor:
    """`values` at the `stations` of the coordinate `name`, which lie along `axis`, carried to the `sensors`.

    The cubic spline is applied as a matrix, so that gradients pass through it.
    """
    stations, sensors = np.asarray(stations), np.asarray(sensors)
    if np.array_equal(stations, sensors):
        return values
    from scipy.interpolate import make_interp_spline

    ordered, order = np.unique(stations, return_index=True)
    if len(ordered) < max(len(stations), 2):
        raise UserError(f"The stations {name} must be two or more different positions, with none repeated.")
    if not (allow_outside or _covers(stations, sensors)):
        raise UserError(
            f"The stations cover {name} = {ordered[0]:g} to {ordered[-1]:g}, but the sensors reach from "
            f"{sensors.min():g} to {sensors.max():g}. Measure over all of that, or extrapolate with "
            "--allow-outside (allow_outside=True in Python)."
        )
    # Distant stations have no say, and leaving them out bounds the matrix.
    around = np.searchsorted(ordered, sensors)[:, None] + np.arange(-4, 4)
    near = np.unique(around.clip(0, len(ordered) - 1))
    weights = make_interp_spline(ordered[near], np.eye(len(near)), k=min(3, len(near) - 1))(sensors)
    measured = values.movedim(axis, -1)[..., torch.from_numpy(order[near])]
    return (measured @ torch.from_numpy(weights).to(values).T).movedim(-1, axis)


def _covers(stations: np.ndarray, sensors: ArrayLike) -> bool:
    """Cell centres, or a periodic grid without its last point, stop up to one spacing short of the ends."""
    if len(stations) < 2:
        return False
    ordered = np.sort(stations)
    reach = 1.001 * np.diff(ordered)
    return ordered[0] - reach[0] <= np.min(sensors) and np.max(sensors) <= ordered[-1] + reach[-1]
