"""The signature that a file implies, and a file's cases made to fit a signature."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from opnet.data.arrays import stem_of
from opnet.data.cases import MESH_AXIS, Signature
from opnet.data.extents import extents_of
from opnet.data.file_cases import FileCases
from opnet.data.headers import header_stations, require_same_unit
from opnet.data.names import unit_of
from opnet.data.naming import Naming, unnamed
from opnet.data.positions import at_sensors, same_positions, tolerance
from opnet.errors import UserError

#: A shorter input is a list of parameters, even where an axis of the outputs has its length.
FEWEST_SENSORS = 5
FEWEST_AT_RANDOM = 50
#: So many times the length of the domain away from it, points have another unit or origin.
FAR = 100


def signature_of(reading: FileCases, naming: Naming) -> Signature:
    """An input is taken to lie on the outputs' points wherever its shape is that of some of their axes."""
    domain = {name: extent(coordinate, reading.grid) for name, coordinate in reading.coords.items()}
    domain = {name: ends for name, ends in domain.items() if ends[0] < ends[1]}
    sensors = {}
    mesh: dict[str, list[float]] = {}
    for name, array in naming.inputs.items():
        spare = (f"i{index or ''}" for index in itertools.count() if f"i{index or ''}" not in domain)
        own: dict[str, np.ndarray] = {}
        shape, header = reading.inputs[name].shape[1:], array.positions
        places = _places(name, reading, naming)
        while (axis := len(own)) < len(shape):
            stations = places.get(axis, {})
            if header is not None and not any(np.array_equal(at, header) for at in stations.values()):
                own[next(spare)] = header
            elif _is_axis(stations):
                own |= stations
            elif stations and (not mesh or mesh.keys() == stations.keys()):
                mesh = {coordinate: at.astype(float).ravel().tolist() for coordinate, at in stations.items()}
                own |= {f"{MESH_AXIS}{k or ''}": np.arange(size) for k, size in enumerate(_shape(stations))}
            else:
                own[next(spare)] = np.arange(shape[axis])
        sensors[name] = {axis: at.astype(float).tolist() for axis, at in own.items()}
        if shared := ", ".join(axis for axis in own if axis in domain or axis == MESH_AXIS):
            reading.notes.append(f"The sensors of {name} are taken to lie at the outputs' {shared}.")
    extents = extents_of(reading.coords, list(reading.values.values())) if reading.grid else {}
    return Signature(domain, sensors, list(reading.values), mesh, extents=extents)


def with_layout(signature: Signature, reading: FileCases, naming: Naming) -> Signature:
    """The signature, with what later files need in order to be read like this one."""
    stored_as = {}
    for name, held in ({name: [name] for name in naming.inputs} | reading.named).items():
        array, source = naming.used[name], naming.sources[name]
        stored_as[source.removeprefix(f"{stem_of(array.file)}.") if array.is_column else source] = held
        if name in naming.coords:
            stored_as |= {title: [own] for title, own in zip(array.columns, held, strict=False)}
    # With the cases last, the columns' names are those of cases.
    tables = {} if reading.cases_last else naming.inputs | naming.outputs
    return replace(
        signature,
        stored_as={source: held for source, held in stored_as.items() if held != [source]},
        columns={name: list(array.columns) for name, array in tables.items() if len(array.columns) > 1},
        headed=[name for name, array in naming.inputs.items() if array.positions is not None],
        axes=reading.axes,
        shape=reading.shape,
        cases_last=reading.cases_last,
        units={name: unit_of(array.name) for name, array in naming.used.items() if unit_of(array.name)},
    )


def _places(name: str, reading: FileCases, naming: Naming) -> dict[int, dict[str, np.ndarray]]:
    """The outputs' stations that fit an input's axes, by the first axis that each takes."""
    shape, labels = reading.inputs[name].shape[1:], _sensor_labels(naming, name)
    left, places, axis = [stations for stations in reading.stations if stations], {}, 0
    # An input with all the axes is likely to share their order. One with fewer is likelier over space.
    if shape != sum(map(_shape, left), ()):
        left.sort(key=lambda stations: list(stations) == ["t"])
    while axis < len(shape):
        fitting = [k for k, own in enumerate(left) if shape[axis : axis + len(_shape(own))] == _shape(own)]
        if labels:
            fitting = [k for k in fitting if labels[axis] in (left[k] if _is_axis(left[k]) else [MESH_AXIS])]
        elif shape[axis] < FEWEST_SENSORS and not reading.at_points.get(name):
            fitting = []
        if fitting:
            places[axis] = left.pop(fitting[0])
        axis += len(_shape(places[axis])) if fitting else 1
    return places


def _shape(stations: dict[str, np.ndarray]) -> tuple[int, ...]:
    return next(iter(stations.values())).shape


def _is_axis(stations: dict[str, np.ndarray]) -> bool:
    """Whether these are distinct positions along one coordinate, and so no mesh."""
    return len(stations) == 1 and all(at.shape == np.unique(at).shape for at in stations.values())


def _sensor_labels(naming: Naming, name: str) -> list[str]:
    return [label for label in naming.stated_axes(name) if label != "case"]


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
    for name, array in naming.used.items():
        require_same_unit(name, array, signature)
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
    for name in signature.sensors:
        reading.inputs[name] = _matched(name, reading, naming, signature)
    if reading.grid:
        order = sorted(reading.coords, key=lambda name: [*signature.domain, name].index(name))
        axes = [1 + list(reading.coords).index(name) for name in order]
        left_out: tuple = (..., *[0] * (len(order) - len(signature.domain)))
        reading.values = {
            name: values.transpose(0, *axes)[left_out] for name, values in reading.values.items()
        }
    elif not signature.domain:
        # Every reading is at one place, so a case has one value, and its repeats are averaged.
        reading.values = {
            name: np.ma.masked_invalid(own).mean(1).filled(np.nan) for name, own in reading.values.items()
        }
        reading.grid = True
    reading.coords = {name: reading.coords[name] for name in signature.domain}


def require_near(reading: FileCases, naming: Naming, signature: Signature) -> None:
    """Test cases may reach past the training data's points, but not lie somewhere else altogether."""
    for name, (low, high) in signature.domain.items():
        first, last = float(reading.coords[name].min()), float(reading.coords[name].max())
        if max(first - high, low - last) > FAR * (high - low):
            raise UserError(
                f"'{name}' in {naming.arrays.path} runs from {first:.10g} to {last:.10g}, but in training "
                f"from {low:.10g} to {high:.10g}. Give both in the same unit, from the same origin."
            )


def require_inside(reading: FileCases, naming: Naming, signature: Signature) -> None:
    for name, (low, high) in signature.domain.items():
        coordinate = reading.coords[name]
        first, last = float(coordinate.min()), float(coordinate.max())
        slack = tolerance(coordinate, high - low)
        if first < low - slack or last > high + slack:
            raise UserError(
                f"'{name}' in {naming.arrays.path} runs from {first:.10g} to {last:.10g}, outside the "
                f"problem's domain, {low:.10g} to {high:.10g}. Check the units, or widen the domain."
            )
        reading.coords[name] = coordinate.astype(float).clip(low, high)


def _matched(name: str, reading: FileCases, naming: Naming, signature: Signature) -> np.ndarray:
    """An input at its sensors, by the positions that the file has for it."""
    values, array, sensors = reading.inputs[name], naming.inputs[name], signature.sensors[name]
    labels = _sensor_labels(naming, name) or _order_of_outputs(values, reading, list(sensors))
    if sorted(labels) == sorted(sensors):
        values = values.transpose(0, *(1 + labels.index(axis) for axis in sensors))
    stations = _stations(name, values.shape[1:], reading, naming, signature)
    try:
        values = at_sensors(name, torch.from_numpy(values), stations, signature, False)[0].numpy()
    except UserError as error:
        raise UserError(f"In {array.file}: {error}\n{_if_at_sensors(name)}") from error
    for axis, positions in sensors.items():
        if axis in stations and not same_positions(stations[axis], np.array(positions)):
            # With as many values as sensors, the user may have meant the sensors.
            told = reading.guesses if len(stations[axis]) == len(positions) else reading.notes
            told.append(f"{name} was interpolated from the file's {axis} to its {len(positions)} sensors.")
    if values.shape[1:] != (expected := tuple(map(len, sensors.values()))):
        raise UserError(
            f"The input {array} has shape {array.shape}; expected {(len(values), *expected)}: a row for each "
            "case, with a value for each sensor. In a problem file, `sensors` says where an input was read."
        )
    return values


def _order_of_outputs(values: np.ndarray, reading: FileCases, axes: list[str]) -> list[str]:
    """An input's axes in the outputs' stored order, if it has their lengths in that order."""
    stored = {axis: size for axis, size in zip(reading.axes, reading.shape, strict=True) if axis in axes}
    return list(stored) if tuple(stored.values()) == values.shape[1:] else []


def _stations(
    name: str, shape: tuple[int, ...], reading: FileCases, naming: Naming, signature: Signature
) -> dict[str, np.ndarray]:
    """The positions at which the file gives an input whose cases have this shape."""
    if stations := header_stations(name, naming.inputs[name], signature):
        return stations
    sensors, labels = signature.sensors[name], _sensor_labels(naming, name)
    named = {coordinate for own in reading.named.values() for coordinate in own}
    lines = {axis: at for own in reading.stations if len(own) == 1 for axis, at in own.items()}
    for (axis, positions), size in zip(sensors.items(), shape, strict=False):
        line = lines.get(axis, np.empty(0))
        if line.shape != (size,) or (labels and axis not in labels):
            continue
        if size == len(positions) and not (labels or reading.at_points.get(name)):
            # Assumed positions say nothing, nor do those of a table of readings about an array beside it.
            if axis not in named or name in reading.at_points:
                continue
            scattered = np.ptp(np.sign(np.diff(line))) > 0
            if scattered and not same_positions(np.sort(line), np.sort(positions)):
                raise UserError(
                    f"The input {naming.inputs[name]} may lie at its sensors or at the file's {axis}, which "
                    f"are as many. If it lies at {axis}, add 'data.axes={{{name}:[case,{axis}]}}'.\n"
                    + _if_at_sensors(name)
                )
        stations[axis] = line
    if MESH_AXIS in sensors and (not labels or MESH_AXIS in labels) and reading.at_points.get(name, True):
        stations |= next((own for own in reading.stations if own.keys() == signature.mesh.keys()), {})
    return stations


def _if_at_sensors(name: str) -> str:
    return f"If {name} is at its sensors, not at those points, add 'data.axes={{{name}:[case,sensor]}}'."
