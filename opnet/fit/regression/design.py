"""Where in the ranges to solve: crowded at the ends, as polynomials need, and where a fit is worst."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.fit.regression.polynomial import Cell

#: Each new case is the best of this many random ones.
CANDIDATES = 12
#: A cell that misses the goal gains this share of its cases, if it is within this factor of the worst cell.
GROWTH, WITHIN = 0.7, 30
#: Where none misses it, each gains this share as a check.
CHECK = 0.15
#: An error falls as about this power of the spacing, so its root says how much closer the cases should be.
ORDER = 6


def first_design(
    low: Tensor, high: Tensor, corners: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """The `corners` of a box, given in [0, 1], and more places up to `count`."""
    corners = low.lerp(high, corners)
    ones, more = torch.ones_like(low), max(0, count - len(corners))
    added = _spread(low, high, corners, corners.new_ones(len(corners)), ones, more, generator)
    return torch.cat([corners, added])


def next_design(
    cells: list[Cell],
    places: Tensor,
    unsolved: Tensor,
    goal: float,
    fewest: int,
    most: int,
    generator: torch.Generator,
) -> Tensor:
    """More places in the cells that miss `goal`. None is put beside a case that could not be solved."""
    failing, share = [cell for cell in cells if cell.errors.mean() > goal], GROWTH
    if failing:
        # A cell's part in the mean error, for each case that it takes to refine it.
        gains = [
            float(cell.errors.mean() * (cell.high - cell.low).prod()) / len(cell.cases) for cell in failing
        ]
        failing = [cell for cell, gain in zip(failing, gains, strict=True) if WITHIN * gain >= max(gains)]
    else:
        failing, share = cells, CHECK
    held = sum(len(cell.cases) for cell in failing)
    growth, added = min(max(share * held, fewest), most) / held, []
    for cell in failing:
        near = unsolved[((unsolved >= cell.low) & (unsolved <= cell.high)).all(1)]
        known = torch.cat([places[cell.cases], near])
        worth = torch.cat([cell.errors ** (1 / ORDER), near.new_zeros(len(near))])
        count = round(growth * len(cell.cases))
        added.append(_spread(cell.low, cell.high, known, worth, 1 + cell.degrees.amax(0), count, generator))
    return torch.cat(added)


def _spread(
    low: Tensor,
    high: Tensor,
    known: Tensor,
    worth: Tensor,
    rates: Tensor,
    count: int,
    generator: torch.Generator,
) -> Tensor:
    """Each place in turn is the farthest from all before it, times the `worth` of the nearest known one.

    Distances are between the angles whose cosines are the places (Dubiner, 1995), so the places crowd the
    ends like Chebyshev points. An axis counts by its one of `rates`.
    """
    if not count:
        return known[:0]
    angles = math.pi * torch.rand(CANDIDATES * count + 64, len(low), generator=generator, dtype=low.dtype)
    taken = torch.acos((1 - 2 * (known - low) / (high - low)).clamp(-1, 1))
    scaled = angles * rates
    distances, nearest = torch.cdist(scaled, taken * rates).min(1)
    worth, chosen = worth[nearest], []
    for _ in range(count):
        chosen.append(int((distances * worth).argmax()))
        distances = distances.minimum((scaled - scaled[chosen[-1]]).norm(dim=1))
    return low + (high - low) * (1 - angles[sorted(set(chosen))].cos()) / 2
