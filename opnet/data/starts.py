"""Trajectories with no separate input: each output's first time is the input."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opnet.data.arrays import Stored
from opnet.data.cases import MESH_AXIS, start_name
from opnet.data.file_cases import FileCases
from opnet.data.naming import Naming, no_names
from opnet.data.positions import tolerance
from opnet.errors import UserError


def add_starts(naming: Naming, reading: FileCases) -> Naming:
    """Add the starts to the reading's inputs, and name them as if the file had held them."""
    path = naming.arrays.path
    if "t" not in reading.coords:
        raise no_names(naming.arrays)
    times = reading.coords["t"]
    if naming.signature is not None:
        low, high = naming.signature.domain["t"]
        if abs(times.min() - low) > tolerance(times, high - low):
            raise UserError(
                f"{path} starts at t = {times.min():.10g}, so it lacks the state at t = {low:.10g}. "
                f"Add that time, or the input '{start_name(naming.starts[0])}'."
            )
    outputs = [name for name in reading.values if any(_is_part(name, own) for own in naming.starts)]
    if "t" in reading.axes:
        starts, labels = _along_time(reading, outputs)
    else:
        starts, labels = _among_points(naming, reading, outputs)
    inputs, axes, sources = dict(naming.inputs), dict(naming.axes), dict(naming.sources)
    for output, values in starts.items():
        name = start_name(output)
        if np.isnan(values).any():
            raise UserError(
                f"'{output}' in {path} has missing values at its first time, which is the input '{name}'. "
                "Fill them in, or name other inputs with data.inputs."
            )
        reading.inputs[name], reading.at_points[name] = values, True
        inputs[name] = Stored.of(name, path, values)
        axes[name], sources[name] = ["case", *labels], name
        reading.notes.append(f"The input {name} is {output} at its first time, t = {times.min():.10g}.")
    return replace(naming, inputs=inputs, axes=axes, sources=sources)


def _is_part(name: str, output: str) -> bool:
    return name == output or name.startswith(f"{output}.")


def _along_time(reading: FileCases, outputs: list[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The starts and their axes, in the stored order, where time is an axis of the outputs."""
    time = reading.axes.index("t")
    times = reading.coords["t"]
    if not reading.grid:
        times = np.moveaxis(times[0].reshape(reading.shape), time, 0)
    first = np.unravel_index(times.argmin(), times.shape)[0]
    starts = {}
    for name in outputs:
        values = reading.values[name]
        if reading.grid:
            stored = [1 + list(reading.coords).index(axis) for axis in reading.axes]
            values = np.moveaxis(values, stored, range(1, len(stored) + 1))
        values = values.reshape(-1, *reading.shape)
        starts[name] = np.moveaxis(values, 1 + time, 0)[first].copy()
    return starts, [axis for axis in reading.axes if axis != "t"]


def _among_points(
    naming: Naming, reading: FileCases, outputs: list[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The same for a list of points in space and time. Those of the first time become the stations."""
    times = reading.coords["t"]
    if not reading.grid and len(times) > 1:
        raise UserError(
            f"The cases of {naming.arrays.path} have different points, so their first times cannot serve as "
            "one input. Give them the same points, or name the inputs with data.inputs."
        )
    first = times.ravel() == times.min()
    starts = {name: reading.values[name].reshape(-1, len(first))[:, first] for name in outputs}
    if first.sum() == 1:
        return {name: values[:, 0] for name, values in starts.items()}, []
    stations = {name: at.ravel()[first] for name, at in reading.coords.items() if np.ptp(at.ravel()[first])}
    reading.stations = [stations, *reading.stations]
    return starts, [next(iter(stations)) if len(stations) == 1 else MESH_AXIS]
