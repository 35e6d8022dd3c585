"""Whole cases into training, validation and test, and the record cut off at its end."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import MOST_PARAMETERS, Observations
from opnet.fields import Points

#: Values moved at a time. Larger arrays are reordered in place, so that splitting never doubles the memory.
BLOCK = 2**22
#: A parameter with this few values was set to levels. One is held out only if enough remain to interpolate.
MOST_LEVELS, FEWEST_LEVELS_LEFT = 10, 4
#: Logged values of one level may differ by this share of the parameter's range.
JITTER = 1e-3
#: So many of a case's own points show its error well enough to compare models by.
MOST_OWN_POINTS = 256
TEST, VALIDATION, TRAIN, UNUSED = range(4)


def has_levels(column: np.ndarray) -> bool:
    """Whether a parameter repeats a few values. Two are a switch, with nothing between them."""
    return 2 < len(np.unique(column)) <= min(MOST_LEVELS, len(column) // 2)


def few_levels(cases: Observations, groups: np.ndarray) -> dict[str, np.ndarray]:
    """Each group's value of the parameters that have levels, or only two values."""
    first, found = np.unique(groups, return_index=True)[1], {}
    for name, values in cases.inputs.items():
        if values[0].numel() <= MOST_PARAMETERS:
            for k, column in enumerate(values.numpy()[first].reshape(len(first), -1).T):
                levels = column if has_levels(column) else _without_jitter(column)
                if has_levels(levels) or len(np.unique(levels)) == 2:
                    found[name if values.ndim == 1 else f"{name}[{k}]"] = levels
    return found


def _without_jitter(column: np.ndarray) -> np.ndarray:
    """Each value as the lowest of its level, if all fall into narrow levels."""
    ordered, jitter = np.sort(column), JITTER * np.ptp(column)
    lowest = ordered[np.r_[True, np.diff(ordered) > jitter]]
    levels = lowest[np.searchsorted(lowest, column, side="right") - 1]
    return levels if (column - levels).max() <= jitter else column


def draw(
    count: int, sizes: list[int], levels: dict[str, np.ndarray], seed: int
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Each group's part, the training groups in random order, and notes. `sizes` are to be held out.

    A case on the levels of training cases says little about inputs between them. So, where that leaves half
    of the groups, a part is instead one whole inner level of each parameter in `levels`.
    """
    random = np.random.default_rng(seed)
    order, parts = random.permutation(count).argsort(), np.full(count, TRAIN)
    switches = {name: np.unique(column) for name, column in levels.items() if not has_levels(column)}
    notes = [
        f"{name} has only two values, {low:g} and {high:g}. The errors say nothing about any other."
        for name, (low, high) in switches.items()
    ]
    untested = [name for name in levels if name not in switches]
    for part, purpose in ((TEST, "testing"), (VALIDATION, "validation")):
        if not sizes[part]:
            continue
        left, out = parts == TRAIN, {}
        for name, column in levels.items():
            if len(own := np.unique(column[left])) > FEWEST_LEVELS_LEFT:
                out[name] = random.choice(own[1:-1])
        held = left & np.any([levels[name] == level for name, level in out.items()], axis=0)
        if 0 < 2 * held.sum() <= left.sum():
            parts[held] = part
            if part == TEST:
                untested = [name for name in untested if name not in out]
            which = " or ".join(f"{name} = {level:g}" for name, level in out.items())
            notes.append(f"To measure the error between levels, all cases with {which} are for {purpose}.")
        else:
            parts[order[left[order]][: sizes[part]]] = part
    if sizes[TEST] and untested:
        notes.append(
            f"The test cases share the few levels of {', '.join(untested)} with training, since none can be "
            "spared. The error between levels may be far larger: measure it with data.test."
        )
    return parts, order[parts[order] == TRAIN], notes


def folds(groups: np.ndarray, size: int, levels: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The cases of each fold for cross-validation: `size` groups, or a whole inner level as in `draw`."""
    count, inner = int(groups.max()) + 1, []
    for column in levels.values():
        if len(own := np.unique(column)) > FEWEST_LEVELS_LEFT:
            inner += [np.flatnonzero(column == level) for level in own[1:-1]]
    random = np.random.default_rng(0)
    parts = [inner[k] for k in random.permutation(len(inner))]
    parts = parts or np.array_split(random.permutation(count), max(2, round(count / size)))
    return [np.flatnonzero(np.isin(groups, part)) for part in parts if 0 < 2 * len(part) <= count]


def partition(cases: Observations, parts: np.ndarray) -> list[Observations | None]:
    """The cases for testing, validation and training, given each one's part. This uses `cases` up."""
    order = parts.argsort(kind="stable")
    ends = np.searchsorted(parts[order], range(UNUSED + 1))

    def pieces(values: Tensor) -> list[Tensor]:
        # Cut in NumPy, so that each piece has a storage of its own and can be saved without the others.
        return [torch.from_numpy(piece) for piece in np.split(_reordered(values.numpy(), order), ends[1:])]

    inputs = {name: pieces(values) for name, values in cases.inputs.items()}
    values = {name: pieces(values) for name, values in cases.values.items()}
    coords = [] if cases.points.shared else [pieces(coordinate) for coordinate in cases.points.coords]

    def part(k: int) -> Observations:
        return Observations(
            {name: own[k] for name, own in inputs.items()},
            Points(tuple(own[k] for own in coords), grid=False) if coords else cases.points,
            {name: own[k] for name, own in values.items()},
        )

    return [part(k) if size else None for k, size in enumerate(np.diff(ends))]


def _reordered(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    if values.size <= BLOCK or values.ndim == 1:
        return np.ascontiguousarray(values[order])
    longest = 1 + int(np.argmax(values.shape[1:]))
    for block in np.array_split(values, min(values.size // BLOCK + 1, values.shape[longest]), axis=longest):
        block[:] = block[order]
    return values


def observed(cases: Observations) -> tuple[Tensor, Tensor]:
    """Which cases have any value, and which points have: (cases,) and (1 or cases, *points.shape)."""
    shared = cases.points.shared
    by_case = np.zeros(len(cases), dtype=bool)
    by_point = np.zeros((1 if shared else len(cases), *cases.points.shape), dtype=bool)
    for values in (own.numpy() for own in cases.values.values()):
        # fmax passes over NaN, and needs no mask of the table's size.
        by_case |= ~np.isnan(np.fmax.reduce(values, tuple(range(1, values.ndim))))
        by_point |= ~np.isnan(np.fmax.reduce(values, 0) if shared else values)
    return torch.from_numpy(by_case), torch.from_numpy(by_point)


def with_values(cases: Observations) -> Observations:
    filled = observed(cases)[0]
    return cases if filled.all() else cases.take(filled)


def thinned(cases: Observations) -> Observations:
    """For comparing models: with fewer points if each case has its own, since answering there is slow."""
    return cases if cases.points.shared else cases.at_fewer_points(MOST_OWN_POINTS)


def recorded_times(cases: Observations, axis: int) -> Tensor:
    seen = observed(cases)[1]
    return cases.points.along(axis).expand_as(seen)[seen]


def after(cases: Observations, axis: int, end: float) -> Observations:
    """What `until` leaves out, for shared points."""
    return _at_times(cases, axis, cases.points.coords[axis] > end)


def until(cases: Observations, axis: int, end: float) -> Observations:
    """The cases without anything after `end` along the coordinate `axis`."""
    points, times = cases.points, cases.points.coords[axis]
    early = times <= end
    if early.all():
        return cases
    if not points.shared:
        order = (~early).byte().argsort(dim=1, stable=True)[:, : int(early.sum(1).max())]
        coords = [coordinate.gather(1, order) for coordinate in points.coords]
        coords[axis] = coords[axis].clamp(max=end)
        values = {
            name: own.masked_fill(~early, torch.nan).gather(1, order) for name, own in cases.values.items()
        }
        return replace(cases, points=Points(tuple(coords), grid=False), values=values)
    return _at_times(cases, axis, early)


def _at_times(cases: Observations, axis: int, flagged: Tensor) -> Observations:
    points = cases.points
    kept: Tensor | slice = flagged.flatten().nonzero()[:, 0]
    if flagged.flatten()[: int(flagged.sum())].all():
        kept = slice(int(flagged.sum()))  # A view, not a copy.
    cut = [c[..., kept] if other == axis or not points.grid else c for other, c in enumerate(points.coords)]
    index = (*[slice(None)] * (1 + axis if points.grid else 1), kept)
    values = {name: own[index] for name, own in cases.values.items()}
    return replace(cases, points=replace(points, coords=tuple(cut)), values=values)
