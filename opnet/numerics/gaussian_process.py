"""Gaussian processes with Matérn kernels, fitted by their evidence (Rasmussen and Williams, 2006)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor

#: The noises that are tried, as shares of the variance, and the least with which a solve is stable.
NOISES, LEAST_NOISE = torch.logspace(-12, 0.5, 51, dtype=torch.float64), 1e-10
#: Lengths are scanned in steps of the first ratio, and each axis's is then moved by each ratio in turn.
RATIOS = (1.8, 1.35, 1.15)
EVIDENCE = attrgetter("evidence")


def matern(left: Tensor, right: Tensor, smoothness: float) -> Tensor:
    """The Matérn kernel of length 1 between rows, for a smoothness of 1.5, 2.5 or infinity (the Gaussian)."""
    squares = left.square().sum(-1)[..., None] + right.square().sum(-1)[..., None, :] - 2 * left @ right.mT
    if math.isinf(smoothness):
        return torch.exp(squares / -2)
    # The floor keeps the root's gradient finite at a centre. Whole factors stay exact when exported.
    scaled = (squares * round(2 * smoothness)).clamp(min=1e-30)
    distance = scaled.sqrt()
    return (1 + distance + scaled / 3 if smoothness > 2 else 1 + distance) * torch.exp(-distance)


def covariance(left: Tensor, right: Tensor, lengths: Tensor, slopes: Tensor, smoothness: float) -> Tensor:
    """A Matérn kernel times a linear one. Along an axis with a slope and a great length, a draw is linear."""
    return matern(left / lengths, right / lengths, smoothness) * (1 + (left * slopes.square()) @ right.mT)


@dataclass(frozen=True)
class Process:
    """`noise` is a share of the variance, and `evidence` twice the log likelihood of one value, nearly.

    Everywhere, points are (groups, n, axes) and values (groups, n, draws), with or without the groups.
    """

    lengths: Tensor
    smoothness: float
    noise: float
    evidence: float = 0.0

    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        return matern(left / self.lengths, right / self.lengths, self.smoothness)

    def weights(self, points: Tensor, values: Tensor, least_noise: float = LEAST_NOISE) -> Tensor:
        """Given these values, the mean at other places is `kernel(places, points) @ weights`."""
        covariance = self.kernel(points, points)
        covariance.diagonal(dim1=-2, dim2=-1).add_(max(self.noise, least_noise))
        return torch.linalg.solve(covariance, values)


def fit_process(points: Tensor, values: Tensor, smoothness: float = math.inf) -> Process:
    """The most likely lengths and noise, for independent draws in independent groups of points in [0, 1]."""
    _, count, axes = points.shape
    extents = (points.amax((0, 1)) - points.amin((0, 1))).clamp(min=1e-3)

    def at(lengths: Tensor) -> Process:
        sizes, vectors = torch.linalg.eigh(matern(points / lengths, points / lengths, smoothness))
        energies = (vectors.mT @ values).square().mean(-1).flatten()
        variances = sizes.clamp(min=0).flatten() + NOISES[:, None]
        evidences = -((energies / variances).mean(1) + 1e-300).log() - variances.log().mean(1)
        return Process(lengths, smoothness, float(NOISES[evidences.argmax()]), float(evidences.max()))

    shortest = 0.7 * count ** (-1 / axes)
    steps = range(2 + int(math.log(3 / shortest, RATIOS[0])))
    found = max((at(extents * shortest * RATIOS[0] ** step) for step in steps), key=EVIDENCE)
    for ratio in RATIOS if axes > 1 else RATIOS[1:]:
        for axis in torch.eye(axes, dtype=torch.float64):
            found = max(found, at(found.lengths * ratio**axis), at(found.lengths / ratio**axis), key=EVIDENCE)
    return found


def equal_groups(points: Tensor, values: Tensor, groups: int, most: int) -> tuple[Tensor, Tensor]:
    """From (1 or cases, count, axes) and (cases, count) with gaps: as many values of each of the fullest."""
    seen = values.isfinite()
    cases = seen.sum(1).argsort(descending=True, stable=True)[:groups]
    count = max(1, min(most, int(seen[cases].sum(1).min())))
    shuffle = torch.rand(seen.shape, generator=torch.Generator().manual_seed(0))
    chosen = (shuffle + seen)[cases].topk(count).indices
    places = points.expand(len(values), -1, -1)[cases[:, None], chosen]
    return places.nan_to_num(), values[cases[:, None], chosen].double().nan_to_num()[..., None]
