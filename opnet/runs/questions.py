"""Reading what a user asks of an operator: the inputs, the points and the fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opnet.data.arrays import squeezed
from opnet.data.cases import Signature
from opnet.data.extents import assumed_stations
from opnet.data.headers import column_order
from opnet.data.positions import at_sensors, locators, measured_shape, missed_limit, under_own_names
from opnet.data.times import seconds
from opnet.errors import UserError, suggest
from opnet.fields import Field, Points
from opnet.memory import require_memory
from opnet.problem.expression import Node, Symbol
from opnet.problem.parser import read_field
from opnet.problem.problem import Problem
from opnet.problem.unknowns import STD
from opnet.report.wording import counted
from opnet.runs.folder import StoredRun
from opnet.runs.quantities import names_of

#: Beside a large answer, the pieces in which it is worked out and written take up to this share of it.
WORKING_SHARE = 0.25


class Measured(NamedTuple):
    values: Tensor
    stations: dict[str, np.ndarray]


def read_measured(given: Mapping[str, Any], signature: Signature) -> dict[str, Measured]:
    """Each input as it is given. An entry named after a coordinate gives the stations that were measured."""
    if not _is_named(given):
        example = ", ".join(f"'{name}': ..." for name in signature.sensors)
        raise UserError(f"Give the inputs by name, as in {{{example}}}.")
    given, stations = under_own_names(given, signature), {}
    for name in given:
        if name in signature.sensors:
            continue
        if not any(name in locators(own, signature) for own in signature.sensors):
            raise UserError(f"This operator has no input '{name}'. {suggest(str(name), signature.sensors)}")
        stations[name] = np.atleast_1d(_finite_array(given[name], f"The stations {name}").squeeze())
    measured = {}
    for name in signature.sensors:
        if name not in given:
            raise UserError(f"Input '{name}' is missing. The inputs are: {', '.join(signature.sensors)}.")
        values = _as_tensor(_by_column_names(name, given[name], signature), f"Input '{name}'")
        shape = measured_shape(name, stations, signature)
        if values.ndim > 1 and squeezed(values.shape[1:]) == squeezed(shape):
            values = values.reshape(-1, *shape)  # As in a file, axes of length 1 do not count.
        measured[name] = Measured(values, assumed_stations(name, values.shape[1:], signature) | stations)
    return measured


def read_inputs(
    given: Mapping[str, Any], signature: Signature, allow_outside: bool, tolerance: float | None = None
) -> dict[str, Tensor]:
    """Each input at its sensors, which may miss no more of it than a `tolerance`."""
    limit = missed_limit(signature, allow_outside, tolerance)
    measured, inputs = read_measured(given, signature), {}
    stations = {axis: at for own in measured.values() for axis, at in own.stations.items()}
    unused = set(stations)
    for name, sensors in signature.sensors.items():
        values, used = at_sensors(name, *measured[name], signature, allow_outside, limit)
        _check_input(name, values if sensors else torch.atleast_1d(values), sensors)
        inputs[name], unused = values, unused - used
    if unused:
        axis = min(unused)
        raise UserError(f"{axis} lists {stations[axis].size} stations, but no input has that many values.")
    counts = {name: len(values) for name, values in inputs.items() if values.ndim}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise UserError(f"Every input needs the same number of cases, but {found}.")
    # A plain number serves for every case.
    cases = max(counts.values(), default=1)
    return {name: values if values.ndim else values.repeat(cases) for name, values in inputs.items()}


def read_coordinates(given: Mapping[str, Any], signature: Signature, grid: bool) -> list[np.ndarray]:
    """One array for each coordinate, in the domain's order, shaped as `Points` holds them."""
    kind = "grid" if grid else "points"
    example = ", ".join(f"'{name}': ..." for name in signature.domain)
    if not _is_named(given):
        raise UserError(f"Give the {kind} by coordinate, as in {kind}={{{example}}}.")
    given = under_own_names(given, signature)
    for name in given:
        if name not in signature.domain:
            raise UserError(f"There is no coordinate '{name}'. {suggest(str(name), signature.domain)}")
    coords = []
    for name in signature.domain:
        if name not in given:
            raise UserError(
                f"No values for '{name}' in the {kind}. Give each of: {', '.join(signature.domain)}."
            )
        values = _finite_array(given[name], f"Coordinate {name}")
        if values.ndim > (1 if grid else 2) or not values.size:
            expected = "a list of values" if grid else "(count,) or (cases, count)"
            raise UserError(f"Coordinate {name} of the {kind} has shape {values.shape}; expected {expected}.")
        coords.append(values.reshape(-1) if grid else np.atleast_2d(values))
    try:
        return coords if grid else list(np.broadcast_arrays(*coords))
    except ValueError as error:
        found = ", ".join(f"{name} has shape {np.shape(given[name])}" for name in given)
        raise UserError(
            f"Points need as many values of each coordinate, but {found}. For all combinations, give a grid."
        ) from error


def as_points(coords: Sequence[np.ndarray], grid: bool) -> Points:
    return Points(tuple(torch.tensor(np.ascontiguousarray(c)) for c in coords), grid or not coords)


def grid_order(signature: Signature, grid: Mapping[str, Any] | None) -> list[str]:
    """The coordinates in the order of an answer's axes: that of `grid`, or else of the training data."""
    if grid is not None:
        return list(under_own_names(grid, signature))
    stored = [name for name in signature.axes if name in signature.domain]
    return stored + [name for name in signature.domain if name not in stored]


def check_size(points: Points, cases: int, fields: int, dtype: torch.dtype) -> None:
    if not points.shared and len(points.coords[0]) != cases:
        raise UserError(f"There are points for {len(points.coords[0])} cases, but inputs for {cases}.")
    require_memory(
        cases * points.count * fields * dtype.itemsize * (1 + WORKING_SHARE),
        f"The answer for {counted(cases, 'case')} at {points.count:,} points",
        "Ask for fewer cases or points at a time.",
    )


def quantity_times(points: Points, names: Sequence[str]) -> np.ndarray | None:
    """A grid's times, or the latest of a list of points."""
    if "t" not in names:
        return None
    times = points.coords[names.index("t")]
    return (times if points.grid else times.max()).numpy()


def read_tolerance(given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, Real) or not 0 < float(given) < 1:
        raise UserError(f"The tolerance is a relative error between 0 and 1, such as 1e-5; found {given!r}.")
    return float(given)


def read_fields(names: Sequence[str] | None, run: StoredRun) -> tuple[dict[str, Field], dict[str, Node]]:
    """Outputs and their derivatives, such as u and u_xt, and then all other expressions."""
    fields, signature = {}, run.signature
    expressions: dict[str, Node] = {}
    for name in [names] if isinstance(names, str) else names or signature.outputs:
        if field := read_field(str(name), signature.outputs, list(signature.domain)):
            fields[name] = field
        elif name in [f"{own.name}{STD}" for own in names_of(run).fitted.values() if own.factor]:
            expressions[name] = Symbol(name)
        else:
            expressions[name] = read_expression(name, names_of(run))
    return fields, expressions


def read_expression(text: str, problem: Problem) -> Node:
    try:
        return problem.scope.parse(text)
    except UserError as error:
        why = "It is a quantity, which op.quantities gives." if text in problem.quantities else error
        raise UserError(f"There is no field '{text}'. {why}") from error


def cases_not_finite(values: Tensor) -> list[int]:
    # A sum is finite if its terms are, and costs far less than testing each.
    if values.detach().sum().isfinite():
        return []
    return (~values.isfinite()).reshape(len(values), -1).any(1).nonzero()[:, 0].tolist()


def read_times(given: Any, signature: Signature) -> list[float] | None:
    """By default, the end of the domain."""
    if "t" not in signature.domain:
        if given is not None:
            raise UserError("This problem has no coordinate t, so leave t out.")
        return None
    times = _finite_array(signature.domain["t"][1] if given is None else given, "t")
    if times.ndim > 1 or not times.size:
        raise UserError(f"t has shape {times.shape}; expected a number or a list of values.")
    return times.reshape(-1).tolist()


def _is_named(given: Any) -> bool:
    """A mapping, or a data frame, which reads as one from its columns' names."""
    return isinstance(given, Mapping) or (hasattr(given, "columns") and hasattr(given, "items"))


def _by_column_names(name: str, given: Any, signature: Signature) -> Any:
    """A data frame with its columns in the order of training."""
    titles = [title for title in getattr(given, "columns", []) if isinstance(title, str)]
    order = column_order(name, titles, signature, f"Input '{name}'")
    return given if order is None else given[[titles[at] for at in order]]


def _real_array(given: Any, what: str) -> np.ndarray:
    try:
        array = given.numpy(force=True) if isinstance(given, Tensor) else seconds(np.asarray(given))
    except ValueError as error:
        raise UserError(f"{what} must be an array whose rows have one length.") from error
    if array.dtype.kind not in "biuf":
        raise UserError(f"{what} must hold real numbers, not {array.dtype}.")
    return array


def _finite_array(given: Any, what: str) -> np.ndarray:
    array = _real_array(given, what).astype(np.float64, copy=False)
    if not np.isfinite(array).all():
        raise UserError(f"{what} must be finite, but has {array[~np.isfinite(array)][0]}.")
    return array


def _as_tensor(given: Any, what: str) -> Tensor:
    if isinstance(given, Tensor) and given.dtype in (torch.float32, torch.float64):
        return given
    array = _real_array(given, what)
    array = np.require(array, np.float32 if array.dtype == np.float32 else np.float64, ["C", "W"])
    # NumPy calls a reversed axis of length one contiguous, and torch refuses it.
    return torch.from_numpy(array.copy() if min(array.strides, default=0) < 0 else array)


def _check_input(name: str, values: Tensor, sensors: Mapping[str, Sequence[float]]) -> None:
    shape = tuple(len(positions) for positions in sensors.values())
    if values.ndim == 0 or values.shape[1:] != shape or not len(values):
        expected = ", ".join(["cases", *map(str, shape)]) if shape else "cases,"
        fix = ""
        if values.shape == shape:
            fix = " For a single case, add a first axis of length 1."
        elif values.shape[:-1] == shape:
            fix = " The cases run along the first axis, so transpose it."
        elif values.ndim == len(shape) + 1 and len(values):
            fix = f" If it was measured at other stations, give their {' and '.join(sensors)} beside it."
        raise UserError(f"Input '{name}' has shape {tuple(values.shape)}; expected ({expected}).{fix}")
    if cases := cases_not_finite(values):
        raise UserError(f"Input '{name}' is not finite in case {cases[0]}. Fill in or leave out that case.")
