"""Complete tables from incomplete readings, for the decomposition alone: errors never count these values."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from opnet.model.nodes import local_fit
from opnet.model.regressors import matern

RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
#: A case with more readings is interpolated locally, since kriging is cubic in them.
MOST_KRIGED = 500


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


def resample(places: Tensor, values: Tensor, nodes: Tensor) -> Tensor:
    """Each case's readings, (cases, count) at (cases, count, coordinates), carried to common `nodes`.

    Coordinates come in comparable units, with the whole region about one across.
    """
    mean, seen = float(values.nanmean()), ~values.isnan()
    cases = [
        (at[own], given[own].double() - mean) for at, given, own in zip(places, values, seen, strict=True)
    ]
    kernel = _tune_kriging([case for case in cases if 3 < len(case[1]) <= MOST_KRIGED])
    table = values.new_empty(len(values), len(nodes))
    for row, (at, given) in enumerate(cases):
        if len(given) > MOST_KRIGED:
            stencil = local_fit(at[None], nodes[None], torch.ones_like(at[0]), (0,) * at.shape[1])
            table[row] = stencil.of_cases(given[None])[0]
        else:
            weights = torch.cholesky_solve(given[:, None], _factor(at, *kernel))
            table[row] = (matern(nodes / kernel[0], at / kernel[0], kernel[1]) @ weights)[:, 0]
    return table.add_(mean)


def _factor(places: Tensor, length: float, smoothness: float, noise: float) -> Tensor:
    matrix = matern(places / length, places / length, smoothness)
    matrix.diagonal().add_(noise)
    return torch.linalg.cholesky(matrix)


def _tune_kriging(cases: list[tuple[Tensor, Tensor]]) -> tuple[float, float, float]:
    """The length, smoothness and noise under which the first few cases are most likely."""
    if not cases:
        return 0.3, 2.5, 1e-6
    cases = cases[: max(2, min(32, int(2e7) // len(cases[0][1]) ** 3))]

    def unlikeliness(kernel: tuple[float, float, float]) -> float:
        total = 0.0
        for places, values in cases:
            factor = _factor(places, *kernel)
            size = torch.linalg.solve_triangular(factor, values[:, None], upper=False).square().sum()
            total += len(values) * math.log(float(size) + 1e-300) + 2 * float(factor.diagonal().log().sum())
        return total

    lengths, noises = (
        (0.05, 0.1, 0.15, 0.22, 0.33, 0.5, 1.0, 2.0),
        (1e-10, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1),
    )
    return min(itertools.product(lengths, (2.5, math.inf), noises), key=unlikeliness)
