"""Kinks, narrow pulses and fine detail in the known terms, found before any step could pass over them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
from numpy.polynomial import legendre

from opnet.problem.expression import Node
from opnet.solvers.landmarks import landmarks
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.terms import EPSILON, Array, Grid, Known, compiled, is_known

#: An axis is sampled in up to 2**LEVELS pieces of SAMPLES points. Narrower detail is sought at landmarks.
LEVELS, SAMPLES = 8, 32
#: A piece is plain if a polynomial of this degree misses each term by under this share of its range.
DEGREE, MISS = 14, 1e-4
#: Lines along which a term is sampled, for each other coordinate on which it depends.
LINES = 7
#: Fewer levels are taken where one term would need more values than this.
MOST_VALUES = 2_000_000
#: A term is narrow at a landmark if it makes this share of its change over a finest piece in an eighth.
SHARE, NARROW = 0.3, 2.0 ** -(LEVELS + 3)

Sampled = Callable[[Array], Array]
"""A term at positions on one axis, (cases or 1, n), on each of some lines: (cases or 1, lines, n)."""


@dataclass(frozen=True, eq=False)
class Detail:
    """What the known terms do along one coordinate.

    `kinks`, and the `centres` and `widths` of narrow features, are (cases or 1, count) with NaN for
    none. Between consecutive `breaks` no case has detail that a few points would miss.
    """

    kinks: Array
    centres: Array
    widths: Array
    breaks: Array

    @property
    def moves(self) -> bool:
        """Whether kinks or narrow features lie elsewhere from case to case."""
        return len(self.kinks) > 1 or len(self.centres) > 1


def survey(evolution: Evolution, known: Known, in_space: bool = True) -> list[Detail]:
    """For each coordinate. Unless `in_space`, fine detail is sought only in time."""
    equations = evolution.interior + evolution.conditions + evolution.starts
    arguments: list[Node] = []
    for equation in equations:
        compiled(equation.residual, evolution.orders, arguments)
    terms = {term: known.axes(term) for term in arguments if is_known(term, evolution.orders)}
    problem, marks, lines = replace(evolution.problem, equations=equations), [], []
    for axis, (low, high) in enumerate(evolution.intervals):
        places, switches = (found.numpy() for found in landmarks(problem, known.sample, axis))
        marks.append((places, switches))
        even = low + (high - low) * (np.arange(LINES) + 0.382) / LINES
        lines.append(np.append(even, np.unique(places)[:LINES])[None])
    details = []
    for axis, ((low, high), (places, switches)) in enumerate(zip(evolution.intervals, marks, strict=True)):
        varying = [
            partial(_sampled, known, term, axis, [x if a in axes else x[:, :1] for a, x in enumerate(lines)])
            for term, axes in terms.items()
            if axis in axes and (in_space or axis == evolution.time)
        ]
        widths = np.full(places.shape, np.nan)
        for sampled in varying:
            widths = np.fmin(widths, _widths(sampled, places, low, high))
        narrow = np.isfinite(widths).any(0)
        centres = _merged(places[:, narrow], low, high)
        widths = (
            widths[:, narrow] if len(centres) > 1 else np.nanmin(widths[:, narrow], axis=0, keepdims=True)
        )
        inside = np.minimum(places - low, high - places) > 1e-13 * (high - low)
        kinks = np.sort(np.where(inside & switches, places, np.nan))
        kinks = _merged(kinks[:, np.isfinite(kinks).any(0)], low, high)
        ends = np.unique([low, *(kinks[0] if len(kinks) == 1 else ()), high])
        breaks = np.unique(np.concatenate([ends, *(_breaks(sampled, ends) for sampled in varying)]))
        details.append(Detail(kinks, centres, widths, breaks))
    return details


def _sampled(known: Known, term: Node, axis: int, lines: Grid, positions: Array) -> Array:
    values = known.on(term, [positions if other == axis else x for other, x in enumerate(lines)])
    values = np.nan_to_num(np.moveaxis(values, 1 + axis, -1), posinf=0, neginf=0)
    return values.reshape(len(values), -1, positions.shape[1])


def _merged(rows: Array, low: float, high: float) -> Array:
    """As one row, if the cases agree to rounding."""
    return rows[:1] if (np.abs(rows - rows[:1]) <= EPSILON * max(abs(low), abs(high))).all() else rows


def _widths(sampled: Sampled, places: Array, low: float, high: float) -> Array:
    """How far from each place a term makes much of its change, or NaN where that is not narrow."""
    distances = (high - low) * 2.0 ** np.arange(-44, 1 - LEVELS)
    distances = distances[distances > 8 * np.spacing(max(abs(low), abs(high)))]
    positions = places[..., None, None] + np.outer([-1, 1], distances)
    values = sampled(positions.clip(low, high).reshape(len(places), -1))
    values = values.reshape(*values.shape[:2], *positions.shape[1:])
    change = np.abs(values - values[..., :1]).max((1, 3))
    largest = change.max(-1, keepdims=True)
    widths = distances[(change >= SHARE * largest).argmax(-1)]
    visible = largest[..., 0] > 1e-9 * np.abs(values).max((1, 3, 4))
    return np.where(visible & (widths < NARROW * (high - low)), widths, np.nan)


def _breaks(sampled: Sampled, ends: Array) -> Array:
    """Halve the pieces between `ends` until polynomials follow a term on each."""
    rows = sampled(ends[None, :1]).size
    most = min(LEVELS, max(3, int(math.log2(MOST_VALUES / rows / SAMPLES))))
    levels = np.ceil(most + np.log2(np.diff(ends) / np.ptp(ends))).clip(0).astype(int)
    units = [(np.arange(SAMPLES << level) + 0.5) / (SAMPLES << level) for level in levels]
    positions = [low + (high - low) * unit for (low, high), unit in zip(pairwise(ends), units, strict=True)]
    values = sampled(np.concatenate(positions)[None])
    allowed = MISS * np.ptp(values, axis=(1, 2)) + 1e-12 * np.abs(values).max((1, 2)) + 1e-300
    values = (values / allowed[:, None, None]).reshape(rows, -1)
    found = [np.zeros(0)]
    parts = np.split(values, np.cumsum([len(unit) for unit in units])[:-1], axis=1)
    for (low, high), count, part in zip(pairwise(ends), levels, parts, strict=True):
        rough = np.zeros(1, dtype=int)
        for level in range(count):
            pieces = part.reshape(rows, 2**level, -1)[:, rough].reshape(-1, part.shape[1] >> level)
            basis = _orthonormal(pieces.shape[1])
            misses = np.abs(pieces - pieces @ basis @ basis.T).max(1).reshape(rows, -1).max(0)
            rough = rough[misses > 1]
            if not len(rough):
                break
            found.append(low + (high - low) * (rough + 0.5) / 2**level)
            rough = np.concatenate([2 * rough, 2 * rough + 1])
    return np.concatenate(found)


@cache
def _orthonormal(count: int) -> Array:
    return np.linalg.qr(legendre.legvander(np.linspace(-1, 1, count), DEGREE))[0]
