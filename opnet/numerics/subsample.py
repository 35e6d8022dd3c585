"""Some of many cases or points, to bound the cost of a fit."""

from __future__ import annotations

import torch
from torch import Tensor


def subsample(count: int, most: int) -> Tensor:
    """At most `most` rising indices below `count`, with both ends, and the same ones at every call.

    One is drawn from each of `most` equal runs, since an even stride could miss a level that repeats.
    """
    if count <= most:
        return torch.arange(count)
    edges = torch.arange(most + 1) * count // most
    shares = torch.rand(most, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    chosen = edges[:-1] + (shares * edges.diff()).long()
    chosen[0], chosen[-1] = 0, count - 1
    return chosen
