"""Positions: how exactly they are known, and an input matched to its sensors by them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from opnet.data.cases import MESH_AXIS, Signature
from opnet.data.names import part_of, split_parts
from opnet.errors import UserError
from opnet.numerics.splines import interpolate

#: Positions agree if they do to this share of their span, as six printed digits do.
AGREEMENT = 1e-5
#: Single precision may add its own rounding, up to this share of the span.
MOST_ROUNDING = 1e-3
#: Measurements are noisy and unevenly spaced, which a higher degree would magnify.
DEGREE = 3
#: The sensors may miss this share of an input that is given more finely, unless a tolerance is asked for.
MOST_MISSED = 0.05


def tolerance(positions: np.ndarray, span: float) -> float:
    """How far stored positions may be from those that were meant. It does not grow with their offset."""
    return AGREEMENT * span + min(float(np.spacing(np.abs(positions).max())), MOST_ROUNDING * span)


def same_positions(stations: np.ndarray, sensors: np.ndarray) -> bool:
    if stations.shape != sensors.shape:
        return False
    return bool(np.abs(stations - sensors).max() <= tolerance(stations, float(np.ptp(sensors))))


def covers(stations: ArrayLike, sensors: ArrayLike) -> bool:
    """Cell centres, or a periodic grid without its last point, stop up to one spacing short of the ends."""
    ordered = np.sort(stations).astype(float)
    reach = 1.001 * np.diff(ordered) if len(ordered) > 1 else [0.0]
    return bool(ordered[0] - reach[0] <= np.min(sensors) and np.max(sensors) <= ordered[-1] + reach[-1])


def locators(name: str, signature: Signature) -> list[str]:
    """The coordinates whose positions can say where an input was read."""
    axes = list(signature.sensors[name])
    return [*axes, *signature.mesh] if MESH_AXIS in axes else axes


def under_own_names(given: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    """Arrays that go by the names of the training files, under the operator's. Its own names stay."""
    own = {*signature.domain, *signature.sensors}
    given = _in_parts(given, [*signature.sensors, *signature.stored_as])
    if not any(name in signature.stored_as and name not in own for name in given):
        return dict(given)
    renamed = {}
    for source, values in given.items():
        names = signature.stored_as.get(source)
        if names is None:
            renamed[source] = values
            continue
        parts = [values] if len(names) == 1 else _columns(np.asarray(values), source, names)
        for name, part in zip(names, parts, strict=True):
            if name in own:  # A flat mesh's third column is no coordinate.
                renamed.setdefault(name, part)
    return renamed


def _in_parts(given: Mapping[str, Any], known: list[str]) -> Mapping[str, Any]:
    """With u.re and u.im, or u.0 and u.1, in place of a u that is known only by them."""
    parted = dict(given)
    for name in (name for name in known if "." in name and name not in given):
        whole, parts = split_parts(name)
        if whole in given and whole not in known:
            values = given[whole] if isinstance(given[whole], Tensor) else np.asarray(given[whole])
            try:
                parted[name] = reduce(part_of, parts, values)
            except IndexError:
                raise UserError(f"{whole} has shape {tuple(values.shape)}, and so no part {name}.") from None
            parted.pop(whole, None)
    return parted


def _columns(table: np.ndarray, source: str, names: list[str]) -> list[np.ndarray]:
    if table.shape[-1:] == (len(names),):
        return list(np.moveaxis(table, -1, 0))
    if table.shape[:1] == (len(names),):
        return list(table)
    raise UserError(f"{source} has shape {table.shape}; expected a column for each of {', '.join(names)}.")


def measured_shape(name: str, stations: Mapping[str, np.ndarray], signature: Signature) -> tuple[int, ...]:
    """The shape of one case of an input that was read at these stations."""
    sensors = signature.sensors[name]
    shape: list[int] = []
    nodes = _nodes(name, stations, signature)
    for axis, positions in sensors.items():
        if nodes and axis.startswith(MESH_AXIS):
            shape += nodes[0].shape if axis == MESH_AXIS else []
        else:
            shape.append(np.size(stations.get(axis, positions)))
    return tuple(shape)


def missed_limit(signature: Signature, allow_outside: bool, tolerance: float | None = None) -> float:
    """The share of an input that the sensors may miss. An operator for any grid averages that out."""
    return tolerance or (math.inf if allow_outside or signature.any_grid else MOST_MISSED)


def at_sensors(
    name: str,
    values: Tensor,
    stations: Mapping[str, np.ndarray],
    signature: Signature,
    allow_outside: bool,
    most_missed: float = math.inf,
) -> tuple[Tensor, set[str]]:
    """An input, (cases, ...), carried from its `stations` to its sensors; and the coordinates that served.

    Stations serve wherever the input has a value for each. Along an axis it is interpolated, and on a mesh
    each node is looked up. Gradients pass through.
    """
    sensors, used = signature.sensors[name], set()
    if nodes := _nodes(name, stations, signature):
        first, shape = 1 + list(sensors).index(MESH_AXIS), nodes[0].shape
        if values.shape[first : first + len(shape)] == shape:
            found = _look_up(name, nodes, signature)
            sizes = [len(at) for axis, at in sensors.items() if axis.startswith(MESH_AXIS)]
            values = values.flatten(first, first + len(shape) - 1)
            if found is not None:
                values = _take(values, first, found)
            values, used = values.unflatten(first, sizes), set(signature.mesh)
    for axis, (coordinate, positions) in enumerate(sensors.items(), start=1):
        if coordinate in stations and values.shape[axis : axis + 1] == (stations[coordinate].size,):
            used.add(coordinate)
            measured, wanted = stations[coordinate].ravel(), np.array(positions, dtype=float)
            if same_positions(measured, wanted):
                continue
            _check_stations(name, coordinate, measured, wanted, allow_outside)
            if same_positions(np.sort(measured), np.sort(wanted)):
                values = _take(values, axis, measured.argsort()[wanted.argsort().argsort()])
            else:
                moved = interpolate(values.movedim(axis, -1), measured.astype(float), wanted, DEGREE)
                if most_missed < math.inf:
                    shares = _missed_shares(values.movedim(axis, -1), measured.astype(float), moved, wanted)
                    _refuse_missed(name, coordinate, len(wanted), shares, most_missed)
                values = moved.movedim(-1, axis).contiguous()
    return values, used


def _missed_shares(given: Tensor, stations: np.ndarray, read: Tensor, sensors: np.ndarray) -> Tensor:
    """(cases,): the sensors' error in the running integral along the last axis, over that of |given|.

    Noise and jumps hardly move an integral, while a narrow load between two sensors is lost whole.
    """
    order = stations.argsort()
    order = order[(sensors.min() <= stations[order]) & (stations[order] <= sensors.max())]
    if min(len(order), len(sensors)) < 2 or np.diff(stations[order]).min() >= np.diff(np.sort(sensors)).max():
        return torch.zeros(len(given))
    given = _take(given.detach(), -1, order).double()
    seen = interpolate(read.detach().double(), sensors, stations[order], DEGREE)
    at = torch.from_numpy(stations[order]).to(given.device)
    missed = torch.cumulative_trapezoid(given - seen, at).abs().amax(-1).reshape(len(given), -1).sum(1)
    whole = torch.trapezoid(given.abs(), at).reshape(len(given), -1).sum(1)
    return torch.where(whole > 0, missed / whole, 0)


def _refuse_missed(name: str, coordinate: str, sensors: int, shares: Tensor, limit: float) -> None:
    if (shares > limit).any():
        raise UserError(
            f"'{name}' has detail between its {sensors} sensors along {coordinate}, which miss "
            f"{100 * shares.max():.3g}% of it in case {int(shares.argmax())} (limit {100 * limit:.3g}%). "
            "Give the problem more sensors, or average the input onto these."
        )


def _take(values: Tensor, axis: int, index: np.ndarray) -> Tensor:
    return values.index_select(axis, torch.from_numpy(index).to(values.device))


def _check_stations(
    name: str, coordinate: str, stations: np.ndarray, sensors: np.ndarray, allow_outside: bool
) -> None:
    if len(np.unique(stations)) < max(len(stations), 2):
        raise UserError(
            f"The stations {coordinate} of '{name}' must be two or more positions, with none repeated."
        )
    if not (allow_outside or covers(stations, sensors)):
        raise UserError(
            f"For '{name}', the stations cover {coordinate} = {stations.min():.10g} to "
            f"{stations.max():.10g}, but the sensors reach from {sensors.min():.10g} to "
            f"{sensors.max():.10g}. Give it over all of that."
        )


def _nodes(name: str, stations: Mapping[str, np.ndarray], signature: Signature) -> list[np.ndarray]:
    """Each coordinate of the nodes that come with an input on a mesh; none if they do not."""
    if MESH_AXIS not in signature.sensors[name] or not stations.keys() & signature.mesh.keys():
        return []
    shapes = {stations[axis].shape if axis in stations else None for axis in signature.mesh}
    if len(shapes) > 1:
        raise UserError(f"The nodes of '{name}' need each of {', '.join(signature.mesh)}, all in one shape.")
    return [stations[axis] for axis in signature.mesh]


def _look_up(name: str, nodes: list[np.ndarray], signature: Signature) -> np.ndarray | None:
    """Which of `nodes` each node of the training mesh is, or None if they are in its order already."""
    given, known = [axis.ravel() for axis in nodes], [np.array(axis) for axis in signature.mesh.values()]
    if all(map(same_positions, given, known)):
        return None
    from scipy.spatial import KDTree

    units = [tolerance(own, float(np.ptp(axis))) for own, axis in zip(given, known, strict=True)]
    distance, found = KDTree(np.stack(given, 1) / units).query(np.stack(known, 1) / units, p=np.inf)
    if distance.max() > 1:
        example = ", ".join(f"{axis} = {at[distance.argmax()]:.10g}" for axis, at in signature.mesh.items())
        raise UserError(
            f"'{name}' is given on another mesh: it has no value at {(distance > 1).sum():,} of the "
            f"{len(found):,} nodes that it was trained on, such as {example}. Interpolate it to those nodes, "
            "which opnet.load(RUN).mesh lists."
        )
    if len(np.unique(found)) < len(found):
        raise UserError(
            f"Some nodes of '{name}' lie at one place, so their positions cannot tell them apart. "
            "Give the nodes in the order of the training data."
        )
    return found
