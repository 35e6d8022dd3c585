"""Branches that go with a POD trunk. The linear and the kernel branch are fitted in closed form."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.model.part import Part


class LinearBranch(Part):
    weights: Tensor
    bias: Tensor

    def __init__(self, weights: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.keep("weights", weights)
        self.keep("bias", bias)

    def forward(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.bias


class KernelBranch(Part):
    """A weighted sum of kernels around the `centres`, with each feature counted in its own length."""

    centres: Tensor
    lengths: Tensor

    def __init__(self, centres: Tensor, lengths: Tensor, smoothness: float, linear: LinearBranch) -> None:
        super().__init__()
        self.keep("centres", centres)
        self.keep("lengths", lengths)
        self.smoothness, self.linear = smoothness, linear

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(matern(features / self.lengths, self.centres / self.lengths, self.smoothness))


def matern(left: Tensor, right: Tensor, smoothness: float) -> Tensor:
    """The Matérn kernel of length 1 between rows, for a smoothness of 1.5, 2.5 or infinity (the Gaussian)."""
    squares = left.square().sum(-1)[..., None] + right.square().sum(-1)[..., None, :] - 2 * left @ right.mT
    if math.isinf(smoothness):
        return torch.exp(squares / -2)
    # The floor keeps the root's gradient finite at a centre. Whole factors stay exact when exported.
    scaled = (squares * round(2 * smoothness)).clamp(min=1e-30)
    distance = scaled.sqrt()
    return (1 + distance + scaled / 3 if smoothness > 2 else 1 + distance) * torch.exp(-distance)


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
