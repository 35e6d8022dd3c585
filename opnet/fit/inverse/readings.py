"""The user's measurements as one vector, and what their misfits say about the equations."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from opnet.data.cases import Observations
from opnet.problem.scales import usable_spread

#: Past this many, a random share of the readings is used. They then hardly add to the accuracy.
MOST_READINGS = 200_000
#: Neighbours are sought in so many cases, among so many readings of each.
MOST_CASES, MOST_NEIGHBOURS = 64, 400
#: Cases with fewer readings of an output than this are searched for neighbours together.
FEW_A_CASE = 4
#: A misfit of this many times the median one is an outlier: seven deviations of normal noise.
OUTLYING = 10
#: Neighbouring misfits that correlate by more than this, and by more than chance allows, are no noise.
CORRELATED, DEVIATIONS = 0.3, 4
FEWEST_FOR_SPREAD = 8
#: A misfit below this share of an output's spread, or so many times a solver's error, is held against no one.
NEGLIGIBLE, SOLVER_ERRORS = 0.01, 3
#: Misfits, as shares of the spread: exact, perhaps noise, and hardly better than the mean.
EXACT, NOISY, PARTLY = 1e-3, 0.3, 0.8


class Misfit(NamedTuple):
    """Of one output: its root mean square, the output's spread, and a clear correlation of neighbours.

    `bulk` is the spread without the one most extreme reading, which may be a logger's mark for a gap.
    """

    size: float
    spread: float
    correlation: float
    readings: int
    bulk: float


class Strays(NamedTuple):
    """An output's readings that lie far from the fit, and whether they count for more than all the rest."""

    sentence: str
    outweigh: bool


class Readings:
    """`seen` marks them among (cases, outputs, points). Each has a value, a `case` and an `output`.

    `places` has their coordinates as shares of the domain, and `spreads` each output's standard deviation.
    """

    def __init__(self, cases: Observations, domain: Mapping[str, list[float]]) -> None:
        self.cases, self.domain, self.names = cases.to(torch.float64), domain, list(cases.values)
        table = torch.stack([own.flatten(1) for own in self.cases.values.values()], dim=1).numpy()
        self.seen = np.isfinite(table)
        if (share := MOST_READINGS / self.seen.sum()) < 1:
            self.seen &= np.random.default_rng(0).random(table.shape, dtype=np.float32) < share
        self.values = table[self.seen]
        self.case, self.output, point = self.seen.nonzero()
        low, high = np.array(list(domain.values())).T
        positions = torch.stack(self.cases.points.scattered().coords, dim=-1).expand(len(cases), -1, -1)
        self.places = (positions.numpy()[self.case, point] - low) / (high - low)
        by_output = [self.values[self.output == number] for number in range(len(self.names))]
        self.spreads = np.array(
            [usable_spread(own.std(), own.mean()) if len(own) else 1 for own in by_output]
        )

    def __len__(self) -> int:
        return len(self.values)

    def first(self, cases: int, readings: int) -> Readings:
        """At least so many cases, and enough to have so many readings of each output that has them."""
        for number in np.unique(self.output):
            cases = max(cases, self.case[self.output == number][:readings][-1] + 1)
        return Readings(self.cases.take(slice(cases)), self.domain)

    def misfits(self, predicted: np.ndarray) -> dict[str, Misfit]:
        found, places, groups = {}, self.places, self.case
        if len(self) < FEW_A_CASE * len(self.cases) * len(self.names):
            # A pattern can then show only from case to case, along the scalar inputs.
            scalars = [own.numpy()[self.case] for own in self.cases.inputs.values() if own.ndim == 1]
            places = np.column_stack([places, *(own / (np.ptp(own) or 1) for own in scalars)])
            groups = 0 * groups
        for number in np.unique(self.output):
            own = self.output == number
            misses = (predicted - self.values)[own]
            correlation = _neighbours_correlation(misses, places[own], groups[own])
            size = float(np.sqrt(np.square(misses).mean()))
            spread, values = float(self.spreads[number]), self.values[own]
            rest = np.delete(values, np.abs(values - values.mean()).argmax())
            bulk = usable_spread(rest.std(), rest.mean()) if len(rest) >= FEWEST_FOR_SPREAD else spread
            found[self.names[number]] = Misfit(size, spread, correlation, len(misses), min(bulk, spread))
        return found

    def outliers(self, predicted: np.ndarray) -> list[Strays]:
        """For each output that has any. Least squares gives way to them."""
        found, misses = [], np.abs(predicted - self.values)
        for number in np.unique(self.output):
            own = np.flatnonzero(self.output == number)
            far = own[misses[own] > OUTLYING * max(np.median(misses[own]), NEGLIGIBLE * self.spreads[number])]
            if len(far):
                worst = far[misses[far].argmax()]
                ends = zip(self.domain.items(), self.places[worst], strict=True)
                place = ", ".join(
                    f"{name} = {low + share * (high - low):g}" for (name, (low, high)), share in ends
                )
                sentence = (
                    f"{len(far)} reading(s) of {self.names[number]} lie far from the fit, such as "
                    f"{self.values[worst]:g} at {place}. Remove any that is a fault."
                )
                most = max(NOISY * self.spreads[number], PARTLY * self.values[np.setdiff1d(own, far)].std())
                found.append(Strays(sentence, np.sqrt(np.square(misses[own]).mean()) > most))
        return found


def unexplained(misfits: Mapping[str, Misfit], error: float, noise: Mapping[str, float]) -> list[str]:
    """A sentence for each output whose misfits have a pattern, or are far above its `noise`.

    Where that is not given, it is at most the spread of the readings, if they are enough to show one.
    """
    remarks = []
    for name, (size, spread, correlation, count, bulk) in misfits.items():
        most = noise.get(name, spread if count >= FEWEST_FOR_SPREAD else size)
        systematic = size * math.sqrt(correlation) if correlation else size - 2 * most
        if not systematic <= max(NEGLIGIBLE * bulk, SOLVER_ERRORS * error * spread):
            lone = (
                " One reading dwarfs the rest: remove it if it is a fault." if bulk < NOISY * spread else ""
            )
            remarks.append(
                f"The equations cannot explain the measured {name}: they miss it by {size:.3g}, and not "
                f"as noise would.{lone}"
            )
    return remarks


def _neighbours_correlation(misses: np.ndarray, places: np.ndarray, cases: np.ndarray) -> float:
    """Of each misfit with its nearest neighbour's (after Durbin and Watson, 1950); 0 if it is not clear."""
    pairs = []
    for case in np.unique(cases)[:MOST_CASES]:
        own = np.flatnonzero(cases == case)
        own = own[:: 1 + len(own) // MOST_NEIGHBOURS]
        if len(own) > 1:
            distances = np.square(places[own, None] - places[own]).sum(-1)
            np.fill_diagonal(distances, np.inf)
            pairs.append([misses[own], misses[own[distances.argmin(1)]]])
    if not pairs:
        return 0.0
    first, second = np.concatenate(pairs, axis=1)
    correlation = float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-300))
    chance = math.tanh(DEVIATIONS / math.sqrt(len(first) - 3)) if len(first) > 3 else 1  # Fisher's transform
    return correlation if correlation > max(CORRELATED, chance) else 0.0
