"""What a record says about its outputs: their size, their noise, and how fast they vary.

A Gaussian process is fitted by its evidence: along each axis of a grid, or to scattered points as they are.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.model.features import Correlation, warped
from opnet.numerics.gaussian_process import Process, equal_groups, fit_process
from opnet.numerics.subsample import subsample
from opnet.problem.scales import usable_spread

#: A fit is cubic in the positions on an axis, or in the scattered points of each of a few cases.
MOST_POSITIONS, MOST_LINES, MOST_SCATTERED, SCATTERED_CASES = 256, 2000, 160, 4
#: How much the start of time may be stretched, where diffusion is fast.
WARPS = (10.0, 100.0, 1000.0, 10_000.0)
#: Derivatives are differences over this share of a length, of a fit with at least this much noise.
STEP, SMOOTHING = 0.1, 1e-8


def mean_and_spread(values: Tensor) -> tuple[float, float]:
    values = values[subsample(len(values), max(8, 4_000_000 // values[0].numel()))].double()
    mean = float(values.nanmean().nan_to_num())
    return mean, usable_spread(float((values - mean).square().nanmean().sqrt().nan_to_num()), mean)


class _Fit(NamedTuple):
    """A process, and the groups of points and values that it was fitted to."""

    process: Process
    points: Tensor
    values: Tensor


def _fit(points: Tensor, values: Tensor) -> _Fit:
    return _Fit(fit_process(points, values), points, values)


class Record:
    """One output of the training cases."""

    def __init__(self, observed: Observations, output: str, domain: Mapping[str, list[float]]) -> None:
        self.names, self.values, self.points = list(domain), observed.values[output], observed.points
        self.mean, self.spread = mean_and_spread(self.values)
        self.widths = [high - low or 1.0 for low, high in domain.values()]
        ends = zip(self.points.coords, domain.values(), self.widths, strict=True)
        self.units = [(x.double() - low) / width for x, (low, _), width in ends]
        self.processes: dict[int | None, _Fit] = {}

    def _lines(self, axis: int) -> tuple[Tensor, Tensor] | None:
        """The positions on an axis of a grid, and unbroken lines of values along it, if there are enough."""
        if not self.points.grid:
            return None
        chosen = subsample(len(self.units[axis]), MOST_POSITIONS)
        cases = self.values[
            subsample(len(self.values), max(8, MOST_LINES * len(self.units[axis]) // self.points.count))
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
        values = (self.values[:64].flatten(1).double() - self.mean) / self.spread
        return equal_groups(points[:64], values, SCATTERED_CASES, MOST_SCATTERED)

    def _fitted(self, axis: int) -> tuple[_Fit, int]:
        """A fit that covers this axis, and the axis's place in it."""
        if axis not in self.processes and None not in self.processes:
            if lines := self._lines(axis):
                self.processes[axis] = _fit(lines[0][None, :, None], lines[1][None])
            else:
                self.processes[None] = _fit(*self._scattered())
        return (self.processes[axis], 0) if axis in self.processes else (self.processes[None], axis)

    def length(self, axis: int) -> float:
        """The distance over which the output changes, as a share of the domain."""
        fit, place = self._fitted(axis)
        return float(fit.process.lengths[place])

    def rate(self, axis: int, order: int) -> float:
        """By differences of the fitted function, which are not thrown by the noise."""
        (process, points, values), place = self._fitted(axis)
        step = STEP * process.lengths * (torch.arange(len(process.lengths)) == place)
        differences = torch.stack(
            [
                (-1) ** k * math.comb(order, k) * process.kernel(points + (k - order / 2) * step, points)
                for k in range(order + 1)
            ]
        ).sum(0)
        size = (differences @ process.weights(points, values, SMOOTHING)).square().mean().sqrt()
        return max(1.0, float(size ** (1 / order) / step[place])) / self.widths[axis]

    @property
    def noise(self) -> float:
        """As a share of the spread, read along the axis with the most points."""
        axis = max(range(len(self.units)), key=lambda axis: self.units[axis].numel())
        (process, points, values), _ = self._fitted(axis)
        return float((process.noise * (values * process.weights(points, values, 0.0)).mean()).abs().sqrt())

    def correlation(self, axis: int) -> Correlation:
        (process, points, values), place = self._fitted(axis)
        if axis not in self.processes:
            positions = self.units[axis].flatten().nan_to_num().unique()
            positions = positions[subsample(len(positions), MOST_POSITIONS)]
            return Correlation(positions, self.length(axis), 0.0, process.noise)
        options = {0.0: process}
        for warp in WARPS if self.names[axis] == "t" else ():
            options[warp] = fit_process(warped(points, warp), values)
        warp = max(options, key=lambda warp: options[warp].evidence)
        return Correlation(points[0, :, place], float(options[warp].lengths[0]), warp, options[warp].noise)
