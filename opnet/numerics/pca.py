"""Principal component analysis, a block of rows at a time: time and memory grow with the table."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.numerics.gaps import Filled

Table = Tensor | Filled
BLOCK = 2**20
#: Most tables have few modes, so a few are tried first. Beyond that, memory limits their number.
FIRST_TRY, FEWEST_AT_MOST, MOST_MODES, MOST_MODE_VALUES = 64, 256, 1024, 2**23


class Modes(NamedTuple):
    """table = coefficients @ vectors.T, nearly. `vectors` is (columns, modes) and orthonormal."""

    vectors: Tensor
    coefficients: Tensor


def blocks(table: Table, offset: Tensor | float = 0.0, scale: Tensor | float = 1.0) -> Iterator[Tensor]:
    """(rows - offset) / scale, flattened and in float64. Each block overwrites the last.

    Fresh blocks between small results would fragment the heap, up to the size of the whole table.
    """
    step = min(table.shape[0], max(32, BLOCK // table.shape[1:].numel()))
    buffer = torch.empty(step, *table.shape[1:], dtype=torch.float64)
    for rows in table.split(step):
        yield buffer[: len(rows)].copy_(rows).view(len(rows), -1).sub_(offset).div_(scale)


def moments(table: Table) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance."""
    mean = reduce(Tensor.add_, (rows.sum(0) for rows in blocks(table))) / table.shape[0]
    return mean, reduce(Tensor.add_, (rows.square_().sum(0) for rows in blocks(table, mean))) / table.shape[0]


def leading_modes(
    table: Table, offset: Tensor | float, scale: Tensor | float, cut: float, count: int | None = None
) -> Modes:
    """The modes of (table - offset) / scale down to `cut` times the largest, or the first `count`."""
    columns = table.shape[1:].numel()
    affordable = min(MOST_MODES, max(FEWEST_AT_MOST, MOST_MODE_VALUES // columns))
    most = min(table.shape[0], columns, count + 10 if count else affordable)
    for tried in (most,) if count or most <= 4 * FIRST_TRY else (FIRST_TRY, most):
        vectors = _range(table, offset, scale, tried)
        coefficients = torch.cat([rows @ vectors for rows in blocks(table, offset, scale)])
        _, sizes, rotation = torch.linalg.svd(torch.linalg.qr(coefficients, mode="r").R)
        kept = max(1, int((sizes > cut * sizes[0]).sum()))
        if kept < tried:
            break
    rotation = rotation[: count or kept].T
    return Modes(vectors @ rotation, coefficients @ rotation)


def principal_axes(rows: Tensor, cut: float) -> tuple[Tensor, Tensor]:
    """The root mean square of the rows along each axis, down to `cut` of the largest, and those axes.

    The rows are not centred first. The axes are the rows of the second result.
    """
    vectors, coefficients = leading_modes(rows, 0.0, 1.0, cut)
    return coefficients.square().mean(0).sqrt().to(rows), vectors.T.contiguous().to(rows)


def _range(table: Table, offset: Tensor | float, scale: Tensor | float, count: int) -> Tensor:
    """An orthonormal basis of `count` vectors that holds the leading modes (Halko et al., 2011)."""
    columns = table.shape[1:].numel()
    if count == columns:
        return torch.eye(count, dtype=torch.float64)
    if count == table.shape[0]:
        return torch.linalg.qr(torch.cat([rows.clone() for rows in blocks(table, offset, scale)]).T).Q
    probes = torch.randn(columns, count, generator=torch.Generator().manual_seed(0)).double()
    # Without this orthogonalisation, modes below the square root of the precision would be lost.
    mixtures = torch.linalg.qr(torch.cat([rows @ probes for rows in blocks(table, offset, scale)])).Q
    sketch, done = probes.zero_(), 0
    for rows in blocks(table, offset, scale):
        sketch.addmm_(rows.T, mixtures[done : done + len(rows)])
        done += len(rows)
    return torch.linalg.qr(sketch).Q
