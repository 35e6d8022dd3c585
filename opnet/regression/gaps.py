"""A table with its missing values filled in, for the decomposition alone: errors never count these values."""

from __future__ import annotations

import torch
from torch import Tensor

RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def fill_gaps(table: Tensor) -> Tensor:
    """Fill the NaNs of (cases, points) from a low-rank fit, whose rank some hidden values choose."""
    generator = torch.Generator().manual_seed(0)
    small = table.numel() <= 2**22
    table = table.double() if small else table
    missing = table.isnan()
    hidden = (torch.empty_like(missing).bernoulli_(0.05, generator=generator) & ~missing).nonzero(
        as_tuple=True
    )
    mean = table.nanmean(0).nan_to_num(float(table.nanmean()))
    truth = (table[hidden] - mean[hidden[1]]).double()
    missing[hidden] = True
    filled = (table - mean).masked_fill_(missing, 0)
    best, fit = float(truth.norm()), (filled.new_zeros(len(table), 1), filled.new_zeros(table.shape[1], 1))
    vectors, failures, sweeps = fit[1][:, :0], 0, 30 if small else 4
    for rank in (rank for rank in RANKS if 2 * rank <= min(table.shape)):
        fresh = torch.randn(table.shape[1], rank - vectors.shape[1], generator=generator)
        coefficients, vectors = _sweep(filled, missing, torch.cat([vectors, fresh.to(filled)], dim=1), sweeps)
        error = float(((coefficients[hidden[0]] * vectors[hidden[1]]).sum(1) - truth).norm())
        failures = 0 if error < 0.98 * best else failures + 1
        if not failures:
            best, fit = error, (coefficients, vectors)
        elif failures == 2:
            break
    filled[hidden], missing[hidden] = truth.to(filled), False
    _refill(filled, missing, *fit)
    if fit[1].any():
        _sweep(filled, missing, fit[1], 3 * sweeps)
    return filled.add_(mean)


def _sweep(filled: Tensor, missing: Tensor, vectors: Tensor, times: int) -> tuple[Tensor, Tensor]:
    for _ in range(times):
        vectors = torch.linalg.qr(filled.T @ (filled @ vectors)).Q
        coefficients = filled @ vectors
        _refill(filled, missing, coefficients, vectors)
    return coefficients, vectors


def _refill(filled: Tensor, missing: Tensor, coefficients: Tensor, vectors: Tensor) -> None:
    for rows, gaps, own in zip(filled.split(256), missing.split(256), coefficients.split(256), strict=True):
        torch.where(gaps, own @ vectors.T, rows, out=rows)
