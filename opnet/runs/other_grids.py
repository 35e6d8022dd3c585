"""Answers at the resolution of their inputs, for an operator that takes any grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import Signature
from opnet.data.positions import DEGREE, same_positions
from opnet.fields import Points
from opnet.numerics.splines import interpolate
from opnet.runs.folder import StoredRun
from opnet.runs.questions import Measured, read_inputs, read_measured

#: The sensors miss an input's detail if their interpolant is this far from it, as a share of its spread.
DETAIL = 0.05
#: The trapezoidal rule across one spacing of the sensors: each shift, in spacings, and its weight.
SHIFTS = {-0.5: 0.25, 0.0: 0.5, 0.5: 0.25}


def laid_out_like(run: StoredRun, given: Mapping[str, Any]) -> StoredRun:
    """The run, with the inputs' own grid as its layout if they have one. The finest input counts."""
    signature = run.signature
    if not (signature.any_grid and run.layout.grid):
        return run
    measured, coords = _off_the_sensors(given, signature).values(), [x.tolist() for x in run.layout.coords]
    for axis, name in enumerate(signature.domain):
        if lines := [own.stations[name] for own in measured if name in own.stations]:
            low, high = signature.extents.get(name, signature.domain[name])
            line, slack = max(lines, key=len), 1e-4 * (high - low)
            coords[axis] = line[(low - slack <= line) & (line <= high + slack)].tolist()
    return _with_layout(run, tuple(map(tuple, coords))) if measured else run


@lru_cache(maxsize=4)
def _with_layout(run: StoredRun, coords: tuple[tuple[float, ...], ...]) -> StoredRun:
    layout = Points(tuple(torch.tensor(x, dtype=torch.float64) for x in coords), grid=True)
    return replace(run, layout=layout, history=run.history | {"holes": {}})


def averaged(
    ask: Callable[..., dict[str, Tensor]],
    given: Mapping[str, Any],
    signature: Signature,
    allow_outside: bool,
    shift: bool,
) -> dict[str, Tensor]:
    """The answers that `ask` gives for inputs at the sensors. Only the unshifted inputs can be refused."""
    samplings = _samplings(given, signature, allow_outside)
    first = ask(next(samplings)[1], allow_outside=allow_outside)
    answers = dict(first)
    for weight, shifted in samplings if shift else ():
        for name, own in ask(shifted, allow_outside=True).items():
            answers[name] = answers[name] + weight * (own - first[name])
    return answers


def _samplings(
    given: Mapping[str, Any], signature: Signature, allow_outside: bool
) -> Iterator[tuple[float, dict[str, Tensor]]]:
    """Weights, and the inputs at the sensors; where these miss detail, also shifted by half a spacing.

    What the sensors happen to hit then averages out over the answers, as in cycle spinning (Coifman and
    Donoho, 1995). A case without such detail is the same in each. The unshifted comes first.
    """
    plain = read_inputs(given, signature, allow_outside)
    measured = _off_the_sensors(given, signature)
    rough = {name: _missed(name, own, plain[name], signature) for name, own in measured.items()}
    rough = {name: cases for name, cases in rough.items() if cases.any()}
    axes = list(dict.fromkeys(axis for name in rough for axis in measured[name].stations))
    for shifts in sorted(itertools.product(SHIFTS, repeat=len(axes)), key=any):
        shifted = dict(plain)
        for name, cases in rough.items():
            values = measured[name].values
            for place, (axis, sensors) in enumerate(signature.sensors[name].items(), start=1):
                if axis in measured[name].stations:
                    wanted = sensors + shifts[axes.index(axis)] * np.abs(np.gradient(sensors))
                    values = _along(place, values, measured[name].stations[axis], wanted)
            shifted[name] = torch.where(cases, values, plain[name]) if any(shifts) else plain[name]
        yield math.prod(SHIFTS[shift] for shift in shifts), shifted


def _off_the_sensors(given: Mapping[str, Any], signature: Signature) -> dict[str, Measured]:
    """The inputs that lie elsewhere, each with its stations along the coordinates on which it does."""
    found = {}
    for name, (values, stations) in read_measured(given, signature).items():
        other = {
            axis: stations[axis]
            for (axis, sensors), count in zip(signature.sensors[name].items(), values.shape[1:], strict=False)
            if axis in signature.domain
            and np.shape(stations.get(axis, 0)) == (count,)
            and not same_positions(stations[axis], np.array(sensors))
        }
        if other:
            found[name] = Measured(values, other)
    return found


def _missed(name: str, measured: Measured, at_sensors: Tensor, signature: Signature) -> Tensor:
    """Flags the cases with detail that the sensors miss, shaped to broadcast against them."""
    values, seen = measured.values.detach(), at_sensors.detach()
    for place, (axis, sensors) in enumerate(signature.sensors[name].items(), start=1):
        if axis in measured.stations:
            at, stations = np.array(sensors), measured.stations[axis]
            between = np.flatnonzero((at.min() <= stations) & (stations <= at.max()))
            values = values.index_select(place, torch.from_numpy(between).to(values.device))
            seen = _along(place, seen, at, stations[between]) if len(between) else values
    missed = (seen - values).flatten(1).square().mean(1) > DETAIL**2 * values.flatten(1).var(1) + 1e-30
    return missed.view(-1, *[1] * (values.ndim - 1))


def _along(place: int, values: Tensor, positions: np.ndarray, wanted: np.ndarray) -> Tensor:
    wanted = wanted.clip(positions.min(), positions.max())
    return interpolate(values.movedim(place, -1), positions, wanted, DEGREE).movedim(-1, place)
