"""A table with its missing values filled in, for the decomposition alone: errors never count these values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
BLOCK, MOST_HIDDEN, MOST_SWEEPS, SWEPT_VALUES = 2**18, 20_000, 30, 2**22
Hidden = tuple[Tensor, Tensor]
"""The cases and the points of some known values, which the fit does not see."""


@dataclass(frozen=True)
class Filled:
    """`values` with `mean + coefficients @ vectors.T` in its gaps. It is never in memory as a whole."""

    values: Tensor
    mean: Tensor
    coefficients: Tensor
    vectors: Tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.values), len(self.mean)])

    def split(self, step: int) -> Iterator[Tensor]:
        for rows, own in zip(self.values.split(step), self.coefficients.split(step), strict=True):
            rows, guess = rows.flatten(1), torch.addmm(self.mean, own, self.vectors.T)
            yield torch.where(rows.isnan(), guess, rows, out=guess)

    def misfits(self, hidden: Hidden) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of cases, each with what the fit misses of its visible values."""
        (cases, points), step = hidden, max(32, BLOCK // len(self.mean))
        for start in range(0, len(self.values), step):
            rows = slice(start, start + step)
            misfit = self.values[rows].flatten(1) - self.mean
            misfit.addmm_(self.coefficients[rows], self.vectors.T, alpha=-1).nan_to_num_(0)
            here = (cases >= rows.start) & (cases < rows.stop)
            misfit[cases[here] - start, points[here]] = 0
            yield rows, misfit

    def error(self, hidden: Hidden) -> float:
        cases, points = hidden
        truth = self.values.take(cases * len(self.mean) + points) - self.mean[points]
        guess = (self.coefficients[cases] * self.vectors[points]).sum(1)
        return float((guess - truth).double().square().nansum().sqrt())


def fill_gaps(values: Tensor) -> Filled:
    """Fill the NaNs of (cases, *points) from a low-rank fit, whose rank some hidden values choose."""
    generator, (mean, known) = torch.Generator().manual_seed(0), _mean(values)
    best = fit = Filled(values, mean, values.new_zeros(len(values), 0), values.new_zeros(len(mean), 0))
    count = min(values.numel() // 20, MOST_HIDDEN)
    cases, points = (torch.randint(size, (count,), generator=generator) for size in fit.shape)
    hidden, failures = (cases, points), 0
    # Only the known share of the error pulls on the fit. Longer strides make up for that, and are stable
    # below 2. More sweeps do the rest, and a small table can afford many.
    stride = min(1 / known, 1.8)
    sweeps = min(MOST_SWEEPS, max(math.floor(2.5 / known), SWEPT_VALUES // values.numel()))
    for rank in (rank for rank in RANKS if 2 * rank <= min(fit.shape)):
        fit = _widened(fit, rank, generator)
        for _ in range(sweeps):
            fit = _sweep(fit, hidden, stride)
        failures = 0 if fit.error(hidden) < 0.98 * best.error(hidden) else failures + 1
        if not failures:
            best = fit
        elif failures == 2:
            break
    for _ in range(3 * sweeps):
        best = _sweep(best, (cases[:0], points[:0]), stride)
    return best


def _mean(values: Tensor) -> tuple[Tensor, float]:
    """The mean of each point, or of all points for one that no case has; and the share of known values."""
    sums, counts = torch.zeros(2, values[0].numel(), dtype=torch.float64)
    for rows in values.split(max(1, BLOCK // len(sums))):
        sums += rows.flatten(1).double().nansum(0)
        counts += (~rows.flatten(1).isnan()).sum(0)
    mean = torch.where(counts > 0, sums / counts, sums.sum() / counts.sum())
    return mean.to(values), float(counts.sum()) / values.numel()


def _widened(fit: Filled, rank: int, generator: torch.Generator) -> Filled:
    """The same fit, with new directions that have no weight yet."""
    more = rank - fit.vectors.shape[1]
    fresh = torch.randn(len(fit.vectors), more, generator=generator).to(fit.vectors)
    coefficients = torch.nn.functional.pad(fit.coefficients, (0, more))
    return replace(fit, coefficients=coefficients, vectors=torch.cat([fit.vectors, fresh], dim=1))


def _sweep(fit: Filled, hidden: Hidden, stride: float) -> Filled:
    """A gradient step on each factor in turn. The other is made orthonormal, so all modes move alike."""
    vectors, triangle = torch.linalg.qr(fit.vectors)
    coefficients = fit.coefficients @ triangle.T
    for rows, misfit in fit.misfits(hidden):
        coefficients[rows].addmm_(misfit, vectors, alpha=stride)
    fit = replace(fit, coefficients=coefficients, vectors=vectors)
    coefficients, triangle = torch.linalg.qr(coefficients)
    vectors = vectors @ triangle.T
    for rows, misfit in fit.misfits(hidden):
        vectors.addmm_(misfit.T, coefficients[rows], alpha=stride)
    return replace(fit, coefficients=coefficients, vectors=vectors)
