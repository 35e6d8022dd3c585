"""Whether stored values wrap around along an axis."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

#: Differences of this order show a jump or a kink where the two ends are joined.
ORDER = 3
#: The joint of a ring is at most this many times as rough as the places beside it.
ROUGHER = 1.5
#: A last point repeats the first if they differ by less than this share of what neighbours do.
REPEATED = 0.25
FEWEST_POINTS, MOST_LINES = 8, 4096


def period_of(positions: Tensor, fields: Sequence[Tensor]) -> float | None:
    """The period, if the positions are even and every field, (..., positions), is smooth across the ends.

    Where the last position repeats the first, the period is their distance.
    """
    gaps = positions.double().diff()
    if len(positions) < FEWEST_POINTS or (gaps - gaps.mean()).abs().max() > 1e-3 * gaps.mean():
        return None
    tables = [field.reshape(-1, len(positions)) for field in fields]
    tables = [table[:: 1 + len(table) // MOST_LINES].double() for table in tables]
    if all(_size(own[:, -1] - own[:, 0]) <= REPEATED * _size(own[:, 1] - own[:, 0]) for own in tables):
        tables = [own[:, :-1] for own in tables]
    if not tables or not all(map(_joins_smoothly, tables)):
        return None
    return tables[0].shape[1] * float(gaps.mean())


def _joins_smoothly(lines: Tensor) -> bool:
    across = torch.cat([lines[:, -ORDER:], lines[:, :ORDER]], dim=1).diff(ORDER)
    inside = lines.diff(ORDER)
    beside = torch.cat([inside[:, -ORDER:], inside[:, :ORDER]], dim=1)
    return _size(across) <= ROUGHER * _size(beside)


def _size(values: Tensor) -> float:
    return float(values.abs().nanmean())
