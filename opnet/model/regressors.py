"""Branches that go with a POD trunk. The linear, polynomial and kernel ones are fitted in closed form."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.model.part import Part
from opnet.numerics.chebyshev import chebyshev_table
from opnet.numerics.gaussian_process import covariance

#: Past its cell a polynomial is followed until it would amplify its errors this much, and is then constant.
MOST_AMPLIFIED = 1e4
#: These limits on a logarithm's and an exponential's argument keep a warp finite for any input.
NEAREST_ZERO, MOST_STRETCHED = 1e-12, 20


class LinearBranch(Part):
    weights: Tensor
    bias: Tensor

    def __init__(self, weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.keep("weights", weights)
        self.keep("bias", bias)

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.bias


class PolynomialBranch(Part):
    """A Chebyshev series in the features on each of some cells that tile a box.

    `lows` and `highs` are (cells, features). Each term has its cell in `owners`, its `degrees` in each
    feature, and a row of `weights`.
    """

    lows: Tensor
    highs: Tensor
    owners: Tensor
    weights: Tensor
    factors: Tensor
    reaches: Tensor

    def __init__(self, lows: Tensor, highs: Tensor, owners: Tensor, degrees: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.terms = int(degrees.max()) + 1
        highest = torch.stack([degrees[owners == cell].amax(0) for cell in range(len(lows))]).clamp(min=1)
        self.keep("reaches", torch.cosh(math.acosh(MOST_AMPLIFIED) / highest.to(lows)))
        # Each term's factors, as places in the features' tables end to end. Factors of degree 0 are skipped.
        most = max(1, int((degrees > 0).sum(1).max()))
        places = degrees + self.terms * torch.arange(degrees.shape[1])
        self.keep("factors", places.gather(1, degrees.topk(most).indices).T.contiguous())
        for name, fixed in {"lows": lows, "highs": highs, "owners": owners, "weights": weights}.items():
            self.keep(name, fixed)

    def forward(self, features: Tensor) -> Tensor:
        beyond = torch.maximum(self.lows - features[:, None], features[:, None] - self.highs)
        cell = beyond.clamp(min=0).sum(2).argmin(1)
        low, high, reach = self.lows[cell], self.highs[cell], self.reaches[cell]
        local = (2 * (features - low) / (high - low) - 1).maximum(-reach).minimum(reach)
        # Terms run along the rows, since whole rows are the fastest to gather.
        table = chebyshev_table(local, self.terms).flatten(1).T.contiguous()
        terms = (self.owners[:, None] == cell).to(table.dtype)
        for rows in self.factors.unbind():
            terms = terms * table.index_select(0, rows)
        return terms.T @ self.weights


def warped(features: Tensor, curvatures: Tensor, powers: Tensor) -> Tensor:
    """The transform of Box and Cox (1964) of `1 + curvatures * features`, with a slope of one at zero.

    Its exponents are `powers / curvatures`. With no curvature it is an exponential (Manly, 1976).
    """
    curved, bent = curvatures != 0, powers != 0
    curvatures, powers = torch.where(curved, curvatures, 1), torch.where(bent, powers, 1)
    logarithms = (1 + curvatures * features).clamp(min=NEAREST_ZERO).log() / curvatures
    features = torch.where(curved, logarithms, features)
    return torch.where(bent, ((powers * features).clamp(max=MOST_STRETCHED).exp() - 1) / powers, features)


class Warp(Part):
    curvatures: Tensor
    powers: Tensor

    def __init__(self, curvatures: Tensor, powers: Tensor) -> None:
        super().__init__()
        self.keep("curvatures", curvatures)
        self.keep("powers", powers)

    def forward(self, features: Tensor) -> Tensor:
        return warped(features, self.curvatures, self.powers)


class KernelBranch(Part):
    """A weighted sum of kernels around the `centres`, on the features after their `warp`."""

    centres: Tensor
    lengths: Tensor
    slopes: Tensor

    def __init__(
        self,
        centres: Tensor,
        lengths: Tensor,
        smoothness: float,
        linear: LinearBranch,
        slopes: Tensor | None = None,
        warp: Warp | None = None,
    ) -> None:
        super().__init__()
        self.keep("centres", centres)
        self.keep("lengths", lengths)
        self.keep("slopes", torch.zeros_like(lengths) if slopes is None else slopes)
        self.smoothness, self.linear, self.warp = smoothness, linear, warp

    def forward(self, features: Tensor) -> Tensor:
        places = self.warp(features) if self.warp else features
        return self.linear(covariance(places, self.centres, self.lengths, self.slopes, self.smoothness))


class Rescaled(Part):
    """Lets a network answer in numbers near one, where each coefficient has its own mean and spread."""

    mean: Tensor
    spread: Tensor

    def __init__(self, network: Part, mean: Tensor, spread: Tensor) -> None:
        super().__init__()
        self.network = network
        self.keep("mean", mean)
        self.keep("spread", spread)

    def forward(self, features: Tensor) -> Tensor:
        return self.mean + self.spread * self.network(features)
