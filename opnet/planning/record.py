"""What a record says about its outputs: their size, their noise, and how fast they vary.

A Gaussian process is fitted by its evidence: along each axis of a grid, or to scattered points as they are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.model.features import Correlation, warped
from opnet.problem.scales import usable_spread

MOST_POSITIONS, MOST_LINES, MOST_SCATTERED = 256, 2000, 160
NOISES = torch.logspace(-12, 0.5, 51, dtype=torch.float64)
WARPS = (0.0, 10.0, 100.0, 1000.0, 10_000.0)


def _some(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()


def mean_and_spread(values: Tensor) -> tuple[float, float]:
    values = values[_some(len(values), max(8, 4_000_000 // values[0].numel()))].double()
    mean = float(values.nanmean().nan_to_num())
    return mean, usable_spread(float((values - mean).square().nanmean().sqrt().nan_to_num()), mean)


def _kernel(a: Tensor, b: Tensor, lengths: Tensor) -> Tensor:
    return torch.exp(-((a[:, :, None] - b[:, None]) / lengths).square().sum(-1) / 2)


@dataclass(frozen=True)
class Process:
    """Groups of points, (groups, n, axes) in [0, 1], with draws of one process, (groups, n, draws)."""

    points: Tensor
    values: Tensor
    lengths: Tensor
    noise: float
    evidence: float

    def size_of_derivative(self, axis: int, order: int) -> float:
        """By differences of the fitted function, which are not thrown by the noise."""
        covariance = _kernel(self.points, self.points, self.lengths)
        ridge = max(self.noise, 1e-8) * torch.eye(covariance.shape[-1], dtype=torch.float64)
        weights = torch.linalg.solve(covariance + ridge, self.values)
        step = 0.1 * self.lengths * (torch.arange(len(self.lengths)) == axis)
        shifted = (
            (-1) ** k
            * math.comb(order, k)
            * _kernel(self.points + (k - order / 2) * step, self.points, self.lengths)
            for k in range(order + 1)
        )
        return float((sum(shifted) @ weights).square().mean().sqrt() / step[axis] ** order)  # type: ignore[operator]


def _process(points: Tensor, values: Tensor, lengths: Tensor) -> Process:
    """The process with these lengths, at the noise that suits them best."""
    sizes, vectors = torch.linalg.eigh(_kernel(points, points, lengths))
    energies = (vectors.mT @ values).square().mean(-1).flatten()
    variances = sizes.clamp(min=0).flatten() + NOISES[:, None]
    evidences = -((energies / variances).mean(1) + 1e-300).log() - variances.log().mean(1)
    return Process(points, values, lengths, float(NOISES[evidences.argmax()]), float(evidences.max()))


def _fit(points: Tensor, values: Tensor) -> Process:
    _, count, axes = points.shape
    extents = (points.amax((0, 1)) - points.amin((0, 1))).clamp(min=1e-3)

    def best(options: list[Tensor]) -> Process:
        return max((_process(points, values, lengths) for lengths in options), key=lambda p: p.evidence)

    shortest = 0.7 * count ** (-1 / axes)
    found = best([extents * shortest * 1.8**k for k in range(2 + int(math.log(3 / shortest, 1.8)))])
    for ratio in (1.8, 1.35, 1.15) if axes > 1 else (1.35, 1.15):
        for axis in torch.eye(axes, dtype=torch.float64):
            nearby = best([found.lengths * ratio**axis, found.lengths / ratio**axis])
            found = max(found, nearby, key=lambda p: p.evidence)
    return found


class Record:
    """One output of the training cases."""

    def __init__(self, observed: Observations, output: str, domain: Mapping[str, list[float]]) -> None:
        self.names, self.values, self.points = list(domain), observed.values[output], observed.points
        self.mean, self.spread = mean_and_spread(self.values)
        self.widths = [high - low or 1.0 for low, high in domain.values()]
        ends = zip(self.points.coords, domain.values(), self.widths, strict=True)
        self.units = [(x.double() - low) / width for x, (low, _), width in ends]
        self.processes: dict[int | None, Process] = {}

    def _lines(self, axis: int) -> tuple[Tensor, Tensor] | None:
        """The positions on an axis of a grid, and unbroken lines of values along it, if there are enough."""
        if not self.points.grid:
            return None
        chosen = _some(len(self.units[axis]), MOST_POSITIONS)
        cases = self.values[
            _some(len(self.values), max(8, MOST_LINES * len(self.units[axis]) // self.points.count))
        ]
        lines = cases.movedim(1 + axis, -1).flatten(0, -2)[:, chosen].double()
        lines = lines[lines.isfinite().all(1)]
        if len(lines) < min(8, len(cases)):
            return None
        # Only the lines' covariance matters, so a triangular factor stands in for them all.
        factor = torch.linalg.qr((lines - self.mean) / self.spread, mode="r")[1]
        return self.units[axis][chosen], factor.T * (len(factor) / len(lines)) ** 0.5

    def _scattered(self) -> tuple[Tensor, Tensor]:
        mesh = torch.meshgrid(*self.units, indexing="ij") if self.points.grid else self.units
        points = torch.stack(list(mesh), dim=-1).reshape(-1, self.points.count, len(mesh))
        values = self.values[:64].flatten(1)
        seen = values.isfinite()
        cases = seen.sum(1).argsort(descending=True, stable=True)[:4]
        count = max(1, min(MOST_SCATTERED, int(seen[cases].sum(1).min())))
        shuffle = torch.rand(seen.shape, generator=torch.Generator().manual_seed(0))
        chosen = (shuffle + seen)[cases].topk(count).indices
        rows = cases[:, None] if len(points) > 1 else 0 * cases[:, None]
        found = (values[cases[:, None], chosen].double() - self.mean) / self.spread
        return points[rows, chosen].nan_to_num(), found.nan_to_num()[..., None]

    def _process(self, axis: int) -> tuple[Process, int]:
        """A process that covers this axis, and the axis's place in it."""
        if axis not in self.processes and None not in self.processes:
            if lines := self._lines(axis):
                self.processes[axis] = _fit(lines[0][None, :, None], lines[1][None])
            else:
                self.processes[None] = _fit(*self._scattered())
        return (self.processes[axis], 0) if axis in self.processes else (self.processes[None], axis)

    def length(self, axis: int) -> float:
        """The distance over which the output changes, as a share of the domain."""
        process, place = self._process(axis)
        return float(process.lengths[place])

    def rate(self, axis: int, order: int) -> float:
        process, place = self._process(axis)
        return max(1.0, process.size_of_derivative(place, order) ** (1 / order)) / self.widths[axis]

    @property
    def noise(self) -> float:
        """As a share of the spread, read along the axis with the most points."""
        axis = max(range(len(self.units)), key=lambda axis: self.units[axis].numel())
        process, _ = self._process(axis)
        covariance = _kernel(process.points, process.points, process.lengths)
        covariance = covariance + process.noise * torch.eye(covariance.shape[-1], dtype=torch.float64)
        variance = (process.values * torch.linalg.solve(covariance, process.values)).mean()
        return float((process.noise * variance).abs().sqrt())

    def correlation(self, axis: int) -> Correlation:
        process, place = self._process(axis)
        if axis not in self.processes:
            positions = self.units[axis].flatten().nan_to_num().unique()
            return Correlation(
                positions[_some(len(positions), MOST_POSITIONS)], self.length(axis), 0.0, process.noise
            )
        options = {0.0: process}
        for warp in WARPS[1:] if self.names[axis] == "t" else ():
            options[warp] = _fit(warped(process.points, warp), process.values)
        warp = max(options, key=lambda warp: options[warp].evidence)
        return Correlation(
            process.points[0, :, place], float(options[warp].lengths[0]), warp, options[warp].noise
        )
