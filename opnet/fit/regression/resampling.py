"""Readings at points of each case's own, carried to common nodes so that they can be decomposed."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opnet.data.cases import Observations
from opnet.fields import Points
from opnet.model.nodes import local_fit
from opnet.numerics.gaussian_process import EVIDENCE, Process, equal_groups, fit_process, matern
from opnet.numerics.subsample import subsample

#: A case with more readings is interpolated locally, since kriging is cubic in them.
MOST_KRIGED = 500
#: The trend's size: its normal equations are dense.
MOST_FEATURES, MOST_UNKNOWNS, MOST_ANCHORS = 24, 2000, 400
TUNING_READINGS, TREND_READINGS, BLOCK = 20_000, 100_000, 2**19
#: Lengths are in units of the whole region.
TREND_LENGTHS, RIDGES = (0.7, 0.3, 0.15, 0.07), (1e-3, 1e-5, 1e-7, 1e-9, 1e-11, 1e-13)
#: Kriging is tuned on so many cases and readings of each, within this sum of their cubes.
TUNING_CASES, FEWEST_TUNED, MOST_TUNED, TUNING_WORK = 64, 4, 250, 10**7
#: For cases with too few readings to tune it on.
DEFAULT_LENGTH, DEFAULT_NOISE = 0.3, 1e-6


def places_of(points: Points) -> Tensor:
    """(1 or cases, count, coordinates)."""
    return torch.stack(points.scattered().coords, dim=-1).double()


def joined(first: Observations, second: Observations) -> Observations:
    """Cases with points of their own are padded to one length, with points that have no value."""

    def stacked(upper: Tensor, lower: Tensor, fill: float) -> Tensor:
        return pad_sequence([*upper, *lower], batch_first=True, padding_value=fill)

    inputs = {name: torch.cat([own, second.inputs[name]]) for name, own in first.inputs.items()}
    if first.points.shared:
        values = {name: torch.cat([own, second.values[name]]) for name, own in first.values.items()}
        return Observations(inputs, first.points, values)
    pairs = zip(first.points.coords, second.points.coords, strict=True)
    coords = [stacked(own, other.expand(len(second), -1), float(own[0, 0])) for own, other in pairs]
    values = {name: stacked(own, second.values[name], math.nan) for name, own in first.values.items()}
    return Observations(inputs, Points(tuple(coords), grid=False), values)


def common_points(points: Points) -> Points:
    """A grid for sparse readings. For dense ones, a sample of all cases' points, which follows refinement."""
    dimensions = len(points.coords)
    if points.count > MOST_KRIGED and dimensions > 1:
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randint(points.coords[0].numel(), (2 * points.count,), generator=generator)
        nodes = torch.stack([c.take(drawn) for c in points.coords]).unique(dim=1)
        return Points(tuple(nodes[:, None]), grid=False)
    across = math.ceil(max(4 * points.count, 8 ** min(dimensions + 1, 4)) ** (1 / dimensions))
    axes = [torch.linspace(c.min(), c.max(), across, dtype=torch.float64).unique() for c in points.coords]
    return Points(tuple(axes), grid=True)


def resample(points: Points, values: Tensor, common: Points, features: Tensor | None = None) -> Tensor:
    """(cases, count) values at each case's own points, as (cases, the common points).

    A few readings say little about their case. So all cases together give a trend that is linear in their
    `features`, and each case's own readings add what the trend misses, by kriging.
    """
    low, high = (torch.stack([end(c) for c in points.coords]) for end in (torch.amin, torch.amax))

    def in_unit_box(some: Points) -> Tensor:
        return (places_of(some) - low) / torch.where(high > low, high - low, 1)

    nodes, mean = in_unit_box(common)[0], float(values.nanmean())
    table = values.new_full((len(values), len(nodes)), mean)
    rest = values - mean
    if features is not None and points.count <= MOST_KRIGED:
        places = in_unit_box(points)
        if trend := _useful_trend(places, rest.double(), features, nodes):
            rest = trend.missed(torch.arange(len(values)))
            table += trend.coefficients @ trend.kernels(nodes).T
    kriging = _kriging(in_unit_box(points.take(slice(TUNING_CASES))), rest)
    for case, (row, own) in enumerate(zip(table, rest, strict=True)):
        seen = ~own.isnan()
        at, given = in_unit_box(points.take(slice(case, case + 1)))[0, seen], own[seen].double()
        if len(given) > MOST_KRIGED:
            stencil = local_fit(at[None], nodes[None], torch.ones_like(at[0]), (0,) * at.shape[1])
            row += stencil.of_cases(given[None])[0]
        else:
            row += kriging.kernel(nodes, at) @ kriging.weights(at, given)
    return table


class Trend:
    """A ridge fit of the readings by products of their case's `weights` and smooth functions of the place.

    The functions are `kernels(place) @ mixing`. `coefficients` gives each case's trend in the kernels.
    """

    def __init__(
        self, places: Tensor, values: Tensor, weights: Tensor, anchors: Tensor, length: float
    ) -> None:
        self.places, self.values, self.weights = places, values, weights
        self.anchors, self.length = anchors, length
        sizes, shapes = torch.linalg.eigh(self.kernels(anchors))
        count = min(int((sizes > 1e-11 * sizes[-1]).sum()), MOST_UNKNOWNS // weights.shape[1])
        self.mixing = shapes[:, -count:] / sizes[-count:].sqrt()

    def kernels(self, at: Tensor) -> Tensor:
        return matern(at / self.length, self.anchors / self.length, math.inf)

    def equations(self, cases: Tensor) -> tuple[Tensor, Tensor]:
        """The normal equations of these cases' readings."""
        terms, count = self.weights.shape[1], self.mixing.shape[1]
        normal, right = self.mixing.new_zeros(terms**2, count**2), self.mixing.new_zeros(terms, count)
        for some in cases.split(max(1, 4 * BLOCK // max(count**2, self.values.shape[1] * len(self.anchors)))):
            weights, values = self.weights[some], self.values[some]
            basis = self.kernels(self.places[some]) @ self.mixing * ~values.isnan()[..., None]
            pairs = weights[:, :, None] * weights[:, None]
            normal.addmm_(pairs.flatten(1).T, (basis.mT @ basis).flatten(1))
            right.addmm_(weights.T, (values.nan_to_num()[:, None] @ basis)[:, 0])
        normal = normal.view(terms, terms, count, count).transpose(1, 2).reshape(terms * count, -1)
        return normal, right.view(-1, 1)

    def solve(self, normal: Tensor, right: Tensor, ridge: float) -> None:
        damped = normal.clone()
        damped.diagonal().add_(ridge * float(normal.trace()) or 1.0)
        solution = torch.cholesky_solve(right, torch.linalg.cholesky(damped))
        self.coefficients = self.weights @ (solution.view(self.weights.shape[1], -1) @ self.mixing.T)

    def missed(self, cases: Tensor) -> Tensor:
        missed, step = self.values[cases], max(1, BLOCK // (self.values.shape[1] * len(self.anchors)))
        for rows, some in zip(missed.split(step), cases.split(step), strict=True):
            rows -= (self.kernels(self.places[some]) @ self.coefficients[some, :, None])[..., 0]
        return missed


def _useful_trend(places: Tensor, values: Tensor, features: Tensor, nodes: Tensor) -> Trend | None:
    """Whole cases, held out, choose the length and the ridge, and say whether the trend helps at all."""
    generator = torch.Generator().manual_seed(0)
    leading = features[:, features.std(0).argsort(descending=True)[:MOST_FEATURES]]
    weights = torch.cat([torch.ones_like(leading[:, :1]), leading], dim=1)
    anchors = nodes[subsample(len(nodes), MOST_ANCHORS)]
    shuffled = torch.randperm(len(values), generator=generator)
    some = shuffled[: TUNING_READINGS // values.shape[1]]
    held, kept = some.tensor_split([1 + len(some) // 6])
    tried: list[tuple[float, float, Trend, Tensor]] = []
    # Short lengths need many functions and cost the most, so each search stops once its error rises.
    for length in TREND_LENGTHS:
        trend = Trend(places, values, weights, anchors, length)
        equations = trend.equations(kept)
        for ridge in RIDGES:
            trend.solve(*equations, ridge)
            missed = trend.missed(held)
            tried.append((float(missed.square().nansum()), ridge, trend, missed))
            if ridge != RIDGES[0] and tried[-1][0] > 1.1 * tried[-2][0]:
                break
        _, ridge, best, missed = min(tried, key=lambda trial: trial[0])
        if best is not trend:
            break
    if _kriging(places[held], missed).evidence < _kriging(places[held], values[held]).evidence:
        return None
    best.solve(*best.equations(shuffled[: TREND_READINGS // values.shape[1]]), ridge)
    return best


def _kriging(places: Tensor, values: Tensor) -> Process:
    """The process under which the fuller half of the first few cases is most likely."""
    first = values[:TUNING_CASES]
    groups = min((len(first) + 1) // 2, max(2, TUNING_WORK // min(first.shape[1], MOST_TUNED) ** 3))
    points, draws = equal_groups(places[:TUNING_CASES], first, groups, MOST_TUNED)
    if points.shape[1] < FEWEST_TUNED or first.isfinite().sum(1).min() > MOST_KRIGED:
        return Process(places.new_tensor(DEFAULT_LENGTH), 2.5, DEFAULT_NOISE)
    return max((fit_process(points, draws, smoothness) for smoothness in (2.5, math.inf)), key=EVIDENCE)
