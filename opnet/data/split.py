"""Whole cases into training, validation and test, and the record cut off at its end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fields import Points

#: Values moved at a time. Larger arrays are reordered in place, so that splitting never doubles the memory.
BLOCK = 2**22


def group_rows(tables: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Number the rows that are equal in all tables alike, in the order in which they first come.

    Also, where each first comes. Rows are compared by their hashes, so that no table is copied.
    """
    hashes = np.fromiter(map(hash, zip(*map(_row_bytes, tables), strict=True)), np.int64)
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    return first.argsort().argsort()[group], np.sort(first)


def _row_bytes(table: np.ndarray) -> Iterator[bytes]:
    for block in np.array_split(table, min(len(table), 1 + table.size // 2**16)):
        # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
        rows = np.add(block.reshape(len(block), -1), 0.0, order="C")
        yield from rows.view(f"V{rows[0].nbytes}").ravel().tolist()


def distinct_cases(cases: Observations) -> np.ndarray:
    """A number for each case, counting from 0. Repeats of the same inputs share theirs, and stay together."""
    inputs = [values.numpy() for values in cases.inputs.values()]
    return group_rows(inputs)[0] if inputs else np.zeros(len(cases), dtype=int)


def partition(
    cases: Observations, groups: np.ndarray, sizes: list[int], seed: int
) -> list[Observations | None]:
    """Draw `sizes[k]` groups for each part, and leave the rest out. This uses `cases` up."""
    ranks = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    part = np.searchsorted(np.cumsum(sizes), ranks, side="right")
    order = part.argsort(kind="stable")
    ends = np.searchsorted(part[order], range(len(sizes) + 1))

    def pieces(values: Tensor) -> list[Tensor]:
        # Cut in NumPy, so that each piece has a storage of its own and can be saved without the others.
        return [torch.from_numpy(piece) for piece in np.split(_reordered(values.numpy(), order), ends[1:])]

    inputs = {name: pieces(values) for name, values in cases.inputs.items()}
    values = {name: pieces(values) for name, values in cases.values.items()}
    coords = [] if cases.points.shared else [pieces(coordinate) for coordinate in cases.points.coords]
    return [
        Observations(
            {name: own[k] for name, own in inputs.items()},
            Points(tuple(own[k] for own in coords), grid=False) if coords else cases.points,
            {name: own[k] for name, own in values.items()},
        )
        if size
        else None
        for k, size in enumerate(sizes)
    ]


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


def recorded_times(cases: Observations, axis: int) -> Tensor:
    seen = observed(cases)[1]
    return cases.points.along(axis).expand_as(seen)[seen]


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
        return Observations(cases.inputs, Points(tuple(coords), grid=False), values)
    kept: Tensor | slice = early.flatten().nonzero()[:, 0]
    if early.flatten()[: int(early.sum())].all():
        kept = slice(int(early.sum()))  # A view, not a copy.
    cut = [c[..., kept] if other == axis or not points.grid else c for other, c in enumerate(points.coords)]
    index = (*[slice(None)] * (1 + axis * points.grid), kept)
    values = {name: own[index] for name, own in cases.values.items()}
    return Observations(cases.inputs, Points(tuple(cut), points.grid), values)
