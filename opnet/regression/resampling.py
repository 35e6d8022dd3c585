"""Readings at points of each case's own, carried to common nodes so that they can be decomposed.

Coordinates come in comparable units, with the whole region about one across.
"""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from opnet.model.nodes import local_fit
from opnet.model.regressors import matern

#: A case with more readings is interpolated locally, since kriging is cubic in them.
MOST_KRIGED = 500
MOST_FEATURES, MOST_UNKNOWNS, MOST_ANCHORS, MOST_READINGS = 24, 2000, 400, 20_000
Kriging = tuple[float, float, float]
"""A length, a smoothness and a noise."""


def resample(places: Tensor, values: Tensor, features: Tensor, nodes: Tensor) -> Tensor:
    """(cases, count) values at (cases, count, coordinates) places, as (cases, nodes).

    A few readings say little about their case. So all cases together give a trend that is linear in their
    `features`, and each case's own readings add what the trend misses.
    """
    # Distances lose their digits far from the origin.
    places, nodes, mean = places - nodes[0], nodes - nodes[0], float(values.nanmean())
    rest, table = values.double() - mean, torch.full((len(values), len(nodes)), mean, dtype=torch.float64)
    trend = _useful_trend(places, rest, features, nodes) if values.shape[1] <= MOST_KRIGED else None
    if trend is not None:
        rest = torch.cat([trend.missed(cases) for cases in torch.arange(len(values)).split(256)])
        table += trend.coefficients @ trend.functions(nodes).T
    kriging = _tune_kriging(places, rest)[1]
    for row, (at, given) in zip(table, _readings(places, rest), strict=True):
        if len(given) > MOST_KRIGED:
            stencil = local_fit(at[None], nodes[None], torch.ones_like(at[0]), (0,) * at.shape[1])
            row += stencil.of_cases(given[None])[0]
        else:
            weights = torch.cholesky_solve(given[:, None], _factor(at, *kriging))
            row += (matern(nodes / kriging[0], at / kriging[0], kriging[1]) @ weights)[:, 0]
    return table


class Trend:
    """A ridge fit of the readings by products of their case's `weights` and smooth functions of the place."""

    def __init__(
        self, places: Tensor, values: Tensor, weights: Tensor, anchors: Tensor, length: float
    ) -> None:
        self.places, self.values, self.weights, self.anchors, self.length = (
            places,
            values,
            weights,
            anchors,
            length,
        )
        sizes, shapes = torch.linalg.eigh(matern(anchors / length, anchors / length, math.inf))
        count = min(int((sizes > 1e-11 * sizes[-1]).sum()), MOST_UNKNOWNS // weights.shape[1])
        self.mixing = shapes[:, -count:] / sizes[-count:].sqrt()
        self.coefficients = weights.new_zeros(len(weights), count)

    def functions(self, at: Tensor) -> Tensor:
        return matern(at / self.length, self.anchors / self.length, math.inf) @ self.mixing

    def equations(self, cases: Tensor) -> tuple[Tensor, Tensor]:
        rank, count = self.weights.shape[1], self.mixing.shape[1]
        normal, right = self.mixing.new_zeros(rank**2, count**2), self.mixing.new_zeros(rank, count)
        for some in cases.split(max(1, 2**21 // max(count**2, self.values.shape[1] * len(self.anchors)))):
            weights, values = self.weights[some], self.values[some]
            basis = self.functions(self.places[some]) * ~values.isnan()[..., None]
            normal.addmm_(
                (weights[:, :, None] * weights[:, None]).flatten(1).T, (basis.mT @ basis).flatten(1)
            )
            right.addmm_(weights.T, (values.nan_to_num()[:, None] @ basis)[:, 0])
        return normal.view(rank, rank, count, count).transpose(1, 2).reshape(rank * count, -1), right.view(
            -1, 1
        )

    def solve(self, normal: Tensor, right: Tensor, ridge: float) -> None:
        damped = normal + (ridge * float(normal.trace()) or 1.0) * torch.eye(len(normal), dtype=normal.dtype)
        solution = torch.cholesky_solve(right, torch.linalg.cholesky(damped))
        self.coefficients = self.weights @ solution.view(self.weights.shape[1], -1)

    def missed(self, cases: Tensor) -> Tensor:
        return (
            self.values[cases]
            - (self.functions(self.places[cases]) @ self.coefficients[cases, :, None])[..., 0]
        )


def _useful_trend(places: Tensor, values: Tensor, features: Tensor, nodes: Tensor) -> Trend | None:
    """Whole cases, held out, choose the length and the ridge, and say whether the trend helps at all."""
    generator = torch.Generator().manual_seed(0)
    leading = features[:, features.std(0).argsort(descending=True)[:MOST_FEATURES]]
    weights = torch.cat([torch.ones_like(leading[:, :1]), leading], dim=1)
    anchors = nodes[torch.randperm(len(nodes), generator=generator)[:MOST_ANCHORS]]
    some = torch.randperm(len(values), generator=generator)[: MOST_READINGS // values.shape[1]]
    held, kept = some.tensor_split([1 + len(some) // 6])
    tried = []
    for length in (0.07, 0.15, 0.3, 0.7):
        trend = Trend(places, values, weights, anchors, length)
        equations = trend.equations(kept)
        for ridge in (1e-3, 1e-5, 1e-7, 1e-9, 1e-11, 1e-13):
            trend.solve(*equations, ridge)
            tried.append((trend.missed(held), trend, ridge))
    missed, trend, ridge = min(tried, key=lambda own: float(own[0].square().nansum()))
    if _tune_kriging(places[held], missed)[0] > _tune_kriging(places[held], values[held])[0]:
        return None
    trend.solve(*trend.equations(torch.arange(len(values))), ridge)
    return trend


def _readings(places: Tensor, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    return [(at[seen], own[seen]) for at, own, seen in zip(places, values, ~values.isnan(), strict=True)]


def _factor(places: Tensor, length: float, smoothness: float, noise: float) -> Tensor:
    matrix = matern(places / length, places / length, smoothness)
    matrix.diagonal().add_(noise)
    return torch.linalg.cholesky(matrix)


def _tune_kriging(places: Tensor, values: Tensor) -> tuple[float, Kriging]:
    """The kriging under which the first few cases are most likely, and how unlikely they are then."""
    cases = [case for case in _readings(places[:32], values[:32]) if 3 < len(case[1]) <= MOST_KRIGED]
    if not cases:
        return 0.0, (0.3, 2.5, 1e-6)
    cases = cases[: max(2, int(2e7) // len(cases[0][1]) ** 3)]

    def unlikeliness(kriging: Kriging) -> float:
        total = 0.0
        for at, given in cases:
            factor = _factor(at, *kriging)
            size = torch.linalg.solve_triangular(factor, given[:, None], upper=False).square().sum()
            total += len(given) * math.log(float(size) + 1e-300) + 2 * float(factor.diagonal().log().sum())
        return total

    lengths, noises = (
        (0.05, 0.1, 0.15, 0.22, 0.33, 0.5, 1.0, 2.0),
        (1e-10, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1),
    )
    return min((unlikeliness(own), own) for own in itertools.product(lengths, (2.5, math.inf), noises))
