"""Where in the ranges to solve: crowded at the ends, as polynomials need, and where a fit is worst."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opnet.fit.regression.polynomial import Cell
from opnet.problem.ranges import Range, unit_corners

#: A range is answered this far beyond each end, so it is learned there too.
MARGIN = 0.02
#: The edge of what can be solved is found to this share of the ranges.
NARROWEST_GAP = 1e-3
#: Each new case is the best of this many random ones.
CANDIDATES = 12
#: A cell that misses the goal gains this share of its cases, if it is within this factor of the worst cell.
GROWTH, WITHIN = 0.7, 30
#: Where none misses it, each gains this share as a check.
CHECK = 0.15
#: An error falls as about this power of the spacing, so its root says how much closer the cases should be.
ORDER = 6


class Design:
    """Places are (cases, ranges), with 0 and 1 at the ends of each range."""

    def __init__(self, ranges: Sequence[Range], generator: torch.Generator) -> None:
        ends = torch.tensor([_learned_span(span) for span in ranges], dtype=torch.float64)
        (self.low, self.high), self.generator = ends.view(-1, 2).T, generator

    def corners(self, most: int) -> Tensor:
        return self.low.lerp(self.high, unit_corners(len(self.low), min(2 ** len(self.low), most)))

    def filled(self, places: Tensor, count: int) -> Tensor:
        """These places, and more in their largest gaps, up to `count`."""
        if not len(self.low):
            return places.new_zeros(count, 0)
        worth, rates = places.new_ones(len(places)), torch.ones_like(self.low)
        return torch.cat(
            [places, self._spread(self.low, self.high, places, worth, rates, count - len(places))]
        )

    def refined(
        self, cells: list[Cell], places: Tensor, unsolved: Tensor, goal: float, fewest: int, most: int
    ) -> Tensor:
        """New places in the cells that miss `goal`. None is put beside a case that could not be solved."""
        failing, share = [cell for cell in cells if cell.errors.mean() > goal], GROWTH
        if failing:
            # A cell's part in the mean error, for each case that it takes to refine it.
            gains = [
                float(own.errors.mean() * (own.high - own.low).prod()) / len(own.cases) for own in failing
            ]
            failing = [cell for cell, gain in zip(failing, gains, strict=True) if WITHIN * gain >= max(gains)]
        else:
            failing, share = cells, CHECK
        held = sum(len(cell.cases) for cell in failing)
        growth, added = min(max(share * held, fewest), most) / held, []
        for cell in failing:
            near = unsolved[((unsolved >= cell.low) & (unsolved <= cell.high)).all(1)]
            known = torch.cat([places[cell.cases], near])
            worth = torch.cat([cell.errors.clamp(min=goal) ** (1 / ORDER), near.new_zeros(len(near))])
            count, rates = math.ceil(growth * len(cell.cases)), 1 + cell.degrees.amax(0)
            added.append(self._spread(cell.low, cell.high, known, worth, rates, count))
        return torch.cat(added)

    def _spread(
        self, low: Tensor, high: Tensor, known: Tensor, worth: Tensor, rates: Tensor, count: int
    ) -> Tensor:
        """Each place in turn is the farthest from all before it, times the `worth` of the nearest known one.

        Distances are between the angles whose cosines are the places (Dubiner, 1995), so the places crowd
        the ends like Chebyshev points. An axis counts by its one of `rates`.
        """
        shape = (CANDIDATES * (count + 4), len(low))
        angles = math.pi * torch.rand(shape, generator=self.generator, dtype=low.dtype)
        scaled = angles * rates
        taken = torch.acos((1 - 2 * (known - low) / (high - low)).clamp(-1, 1)) * rates
        nearest = torch.cat([torch.cdist(some, taken).argmin(1) for some in scaled.split(1024)])
        distances, worth, chosen = (scaled - taken[nearest]).norm(dim=1), worth[nearest], []
        for _ in range(count):
            chosen.append(int((distances * worth).argmax()))
            distances = distances.minimum((scaled - scaled[chosen[-1]]).norm(dim=1))
        return low + (high - low) * (1 - angles[list(dict.fromkeys(chosen))].cos()) / 2


def frontier(places: Tensor, unsolved: Tensor) -> Tensor:
    """The midpoints of the solved and unsolved places that are each other's nearest, as at a fold."""
    if not len(unsolved):
        return unsolved
    distances = torch.cdist(unsolved, places)
    gaps, nearest = distances.min(1)
    mutual = distances.argmin(0)[nearest] == torch.arange(len(unsolved))
    return unsolved.lerp(places[nearest], 0.5)[mutual & (gaps > NARROWEST_GAP)]


def _learned_span(span: Range) -> list[float]:
    """The unit interval with its margins. An end keeps its sign, which the equations may need."""
    beyond = span.at(torch.tensor([-MARGIN, 1 + MARGIN], dtype=torch.float64)).tolist()
    return [-MARGIN if beyond[0] * span.low > 0 else 0.0, 1 + MARGIN if beyond[1] * span.high > 0 else 1.0]
