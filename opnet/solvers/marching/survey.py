"""Kinks, narrow pulses and fine detail in the known terms, found before any step could pass over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
from numpy.polynomial import legendre

from opnet.problem.expression import Call, Node, Reading, leaves, walk
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.terms import Array, Grid, Known, compiled, input_on, is_known

#: An axis is sampled in up to 2**LEVELS pieces of SAMPLES points. Narrower detail is sought at roots.
LEVELS, SAMPLES = 8, 32
#: A piece is plain if a polynomial of this degree misses each term by under this share of its range.
DEGREE, MISS = 14, 1e-4
#: Lines along which a term is sampled, for each other coordinate on which it depends.
LINES = 7
#: Fewer levels are taken where one term would need more values than this.
MOST_VALUES = 2_000_000
#: A term is narrow at a root if it makes this share of its change over a finest piece in an eighth of one.
SHARE, NARROW = 0.3, 2.0 ** -(LEVELS + 3)
#: Functions that are not smooth where their argument, or the difference of their two, changes sign.
SWITCHES = ("step", "sign", "abs", "min", "max")

Term = Callable[[Grid], Array]


@dataclass(frozen=True, eq=False)
class Detail:
    """What the known terms do along one coordinate.

    `kinks`, and the `centres` and `widths` of narrow features, are (cases or 1, count) and padded with
    NaN. Between consecutive `breaks` no case has detail that a few points would miss.
    """

    kinks: Array
    centres: Array
    widths: Array
    breaks: Array

    @property
    def moves(self) -> bool:
        """Whether kinks or narrow features lie elsewhere from case to case."""
        return len(self.kinks) > 1 or len(self.centres) > 1


def survey(evolution: Evolution, known: Known) -> list[Detail]:
    arguments: list[Node] = []
    for equation in evolution.interior + evolution.conditions + evolution.starts:
        compiled(equation.residual, evolution.orders, arguments)
    terms = [(partial(known.on, n), known.axes(n)) for n in arguments if is_known(n, evolution.orders)]
    inner = list(_inner_terms([n for n in arguments if is_known(n, evolution.orders)], known))
    intervals, kinks, roots, lines = evolution.intervals, [], [], []
    for axis, (low, high) in enumerate(intervals):
        found = [(_roots(term, axis, intervals), switch) for term, axes, switch in inner if axes == {axis}]
        kinks.append(_packed([places for places, switch in found if switch]))
        roots.append(_packed([places for places, _ in found] + [np.array([[low]])]))
        even = low + (high - low) * (np.arange(LINES) + 0.382) / LINES
        lines.append(np.append(even, np.unique(roots[-1][np.isfinite(roots[-1])])[:LINES])[None])
    details = []
    for axis, (low, high) in enumerate(intervals):
        varying = [
            partial(_sampled, term, axis, [x if a in axes else x[:, :1] for a, x in enumerate(lines)])
            for term, axes in terms
            if axis in axes
        ]
        widths = np.full(roots[axis].shape, np.nan)
        for sampled in varying:
            widths = np.fmin(widths, _widths(sampled, roots[axis], low, high))
        centres = np.where(np.isfinite(widths), roots[axis], np.nan)
        keep = np.isfinite(centres).any(0)
        centres, widths = centres[:, keep], widths[:, keep]
        if np.array_equal(centres, np.broadcast_to(centres[:1], centres.shape), equal_nan=True):
            centres, widths = centres[:1], widths.min(0, keepdims=True)
        shared = kinks[axis][0] if len(kinks[axis]) == 1 else np.zeros(0)
        ends = np.unique([low, *shared, high])
        breaks = np.unique(np.concatenate([ends, *(_breaks(sampled, ends) for sampled in varying)]))
        details.append(Detail(kinks[axis], centres, widths, breaks))
    return details


def _inner_terms(terms: Sequence[Node], known: Known) -> Iterator[tuple[Term, set[int], bool]]:
    """The arguments of nonlinear functions, also within inputs: each with its axes, and if it switches."""
    for node, switch in _arguments(terms):
        yield partial(known.on, node), known.axes(node), switch
    for name in {leaf.field.name for term in terms for leaf in leaves(term) if isinstance(leaf, Reading)}:
        functions = known.sample.functions[name]
        for node, switch in _arguments([functions.input.expression]):
            part = replace(functions, input=replace(functions.input, expression=node))
            axes = set()
            for leaf in leaves(node):
                if isinstance(leaf, Reading):
                    axes.update(functions.input.axes)
                elif leaf.name in known.coordinates:
                    axes.add(known.coordinates.index(leaf.name))
            yield partial(input_on, part, (0,) * len(known.coordinates)), axes, switch


def _arguments(terms: Sequence[Node]) -> Iterator[tuple[Node, bool]]:
    for node in dict.fromkeys(node for term in terms for node in walk(term) if isinstance(node, Call)):
        if node.function in ("min", "max"):
            yield node._replace(function="-"), True
        elif node.function not in ("+", "-", "/"):
            for argument in node.arguments:
                yield argument, node.function in SWITCHES


def _sampled(term: Term, axis: int, lines: Grid, positions: Array) -> Array:
    """A term at positions on one axis: (cases or 1, lines, positions)."""
    values = np.moveaxis(term([positions if a == axis else x for a, x in enumerate(lines)]), 1 + axis, -1)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    return np.broadcast_to(
        values.reshape(len(values), -1, values.shape[-1]),
        (len(values), values[0].size // values.shape[-1], positions.shape[1]),
    )


def _roots(term: Term, axis: int, intervals: Sequence[list[float]]) -> Array:
    """Where a term of one coordinate changes sign, by bisection to the last digit."""
    sampled = partial(_sampled, term, axis, [np.array([[low]]) for low, _ in intervals])
    low, high = intervals[axis]
    grid = np.linspace(low, high, SAMPLES * 2**LEVELS + 1)
    side = sampled(grid[None])[:, 0] >= 0
    crossed = side[:, 1:] != side[:, :-1]
    counts = crossed.sum(1)
    if not counts.any():
        return np.zeros((1, 0))
    real = np.arange(counts.max()) < counts[:, None]
    cells = np.zeros(real.shape, dtype=int)
    cells[real] = crossed.nonzero()[1]
    left, right, first = grid[cells], grid[cells + 1], np.take_along_axis(side, cells, 1)
    for _ in range(54 - LEVELS):
        middle = (left + right) / 2
        stays = (sampled(middle)[:, 0] >= 0) == first
        left, right = np.where(stays, middle, left), np.where(stays, right, middle)
    inside = np.minimum(right - low, high - right) > 1e-13 * (high - low)
    return np.where(real & inside, right, np.nan)


def _packed(parts: Sequence[Array]) -> Array:
    """Rows of positions side by side, sorted, and as one row if all cases agree."""
    cases = max(map(len, parts), default=1)
    rows = np.sort(
        np.hstack([np.zeros((cases, 0)), *(np.broadcast_to(p, (cases, p.shape[1])) for p in parts)])
    )
    rows = rows[:, np.isfinite(rows).any(0)]
    return rows[:1] if np.array_equal(rows, np.broadcast_to(rows[:1], rows.shape), equal_nan=True) else rows


def _widths(sampled: Callable[[Array], Array], roots: Array, low: float, high: float) -> Array:
    """How far from each root a term makes much of its change, or NaN where that is not narrow."""
    distances = (high - low) * 2.0 ** np.arange(-44, 1 - LEVELS)
    distances = distances[distances > 8 * np.spacing(max(abs(low), abs(high)))]
    positions = np.nan_to_num(roots, nan=low)[..., None, None] + np.outer([-1, 1], distances)
    values = sampled(positions.clip(low, high).reshape(len(roots), -1))
    values = values.reshape(*values.shape[:2], *positions.shape[1:])
    change = np.abs(values - values[..., :1]).max((1, 3))
    largest = change.max(-1, keepdims=True)
    widths = distances[(change >= SHARE * largest).argmax(-1)]
    visible = largest[..., 0] > 1e-9 * np.abs(values).max((1, 3, 4))
    return np.where(visible & (widths < NARROW * (high - low)) & np.isfinite(roots), widths, np.nan)


def _breaks(sampled: Callable[[Array], Array], ends: Array) -> Array:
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
