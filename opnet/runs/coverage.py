"""Which inputs are like the ones that an operator was trained on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Cases, Signature
from opnet.model.operator import Operator
from opnet.problem.problem import Problem

NOISE = 0.01
"""Sensor noise that must never cause a refusal, as a fraction of a case's own root mean square."""

MOST_MODES, MOST_FITTED, FOLDS, FEWEST_TO_TELL_NOISE = 256, 4096, 8, 48


@dataclass(frozen=True, eq=False)
class Interval:
    """The values allowed to a scalar input."""

    low: float
    high: float

    @classmethod
    def fit(cls, values: Tensor, from_family: bool) -> Interval:
        low, high = values.min().item(), values.max().item()
        # The fewer the cases, the further past their ends the next one may fall.
        margin = (high - low) * (0.02 if from_family else min(1.0, max(0.25, 8 / len(values))))
        return cls(low - margin - 6 * NOISE * abs(low), high + margin + 6 * NOISE * abs(high))

    def excess(self, values: Tensor) -> Tensor:
        half = (self.high - self.low) / 2
        return (values[:, 0] - (self.low + half)).abs() / max(half, torch.finfo(values.dtype).tiny)

    def explain(self, case: Tensor) -> str:
        limits = f"{self.low:.4g} to {self.high:.4g}"
        return f"is {case.item():.4g}, outside the range of training and its margin, {limits}"


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """The shapes allowed to a function input: those near an ellipsoid in its principal components.

    Two distances have a limit each: `strange`, the part of a case that the components cannot express, as a
    fraction of the case's size; and `far`, its Mahalanobis distance within them. `mean` and `variances` are
    in multiples of `unit`, so that single precision serves any physical units. `bounds`, (low and high,
    minimum and maximum), limits a case's extremes: no ellipsoid can follow a floor, such as a least speed.
    """

    unit: float
    mean: Tensor
    modes: Tensor
    variances: Tensor
    least_size: float
    most_strange: float = math.inf
    most_far: float = math.inf
    bounds: Tensor | None = None
    #: The offset on which all cases ride, as temperatures in kelvin do, if it is far larger than their swing.
    level: float | None = None

    @classmethod
    def fit(cls, values: Tensor, from_family: bool, affine: bool) -> Ellipsoid:
        generator = torch.Generator().manual_seed(0)
        if from_family:
            shape = cls._around(values[:MOST_FITTED], generator)
            strange, far = shape._extents(values, generator)
        else:
            # Cases always fit components of their own, so the limits come from cases that were left out.
            most = max(64, min(MOST_FITTED, 2**22 // values.shape[1]))
            values = values[torch.randperm(len(values), generator=generator)[:most]]
            shape = cls._around(values, generator)
            fold = torch.arange(len(values)) % FOLDS
            held_out = [
                cls._around(values[fold != k] if len(values) > 1 else values, generator)._extents(
                    values[fold == k], generator
                )
                for k in range(min(len(values), FOLDS if len(values) < 500 and values.numel() < 2**21 else 2))
            ]
            strange, far = (torch.cat(distances) for distances in zip(*held_out, strict=True))
        slack = 1.25 if from_family else 1.5 + 5 / len(values)
        # A bounded family ends sooner than a normal one, but an affine operator stays right past its end.
        least_far = 4 + (math.sqrt(len(shape.variances)) if affine else 1)
        return replace(
            shape,
            most_strange=max(2 * NOISE, slack * strange.max().item()),
            most_far=max(least_far, slack * far.max().item()),
            bounds=_bounds(values) if from_family and not affine else None,
        )

    @classmethod
    def _around(cls, values: Tensor, generator: torch.Generator) -> Ellipsoid:
        unit = values.abs().max().item() or 1.0
        scaled = (values / unit).float()
        mean = scaled.mean(0)
        centered = scaled - mean
        if len(mean) > min(MOST_MODES, len(values)):
            # A random sketch of the cases' span keeps the cost linear in the number of sensors.
            mix = torch.randn(len(values), min(MOST_MODES, len(values)), generator=generator)
            span = torch.linalg.qr(centered.T @ mix).Q
            centered = centered @ span
        else:
            span = torch.eye(len(mean))
        variances, turn = torch.linalg.eigh((centered.T @ centered).double() / len(values))
        kept = variances > 1e-6 * variances[-1]
        # The components left out do not shrink with a case, so a small case must not be judged by its size.
        typical, left_out = variances.sum().sqrt().item(), variances[~kept].sum().abs().sqrt().item()
        least_size = min(typical, max(1e-2 * typical, 3 * left_out / NOISE)) + 1e-12
        riding = len(mean) >= FEWEST_TO_TELL_NOISE and mean.mean().abs() * math.sqrt(len(mean)) > 3 * typical
        modes, level = span @ turn[:, kept].float(), mean.mean().item() if riding else None
        return cls(unit, mean, modes, variances[kept].float(), least_size, level=level)

    def _size(self, cases: Tensor, noisy: bool) -> Tensor:
        """What noise and strange shapes are measured against.

        1% of an offset may be much of the swing, so the offset counts only as far as a case shows white
        noise. A median of fourth differences tells that from steps, spikes and waves.
        """
        size = cases.norm(dim=1)
        if self.level is not None and not noisy:
            noise = cases.diff(4).abs().median(1).values / 5.64  # the median for noise of size one
            shown = 3 * noise * math.sqrt(cases.shape[1]) / NOISE
            size = size.minimum(shown.maximum((cases - self.level).norm(dim=1)))
        return size.clamp(min=self.least_size)

    def distances(self, values: Tensor, noise: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """(strange, far) for each case; given a generator, as if the sensors were noisy."""
        sensors, rank = self.modes.shape
        strange, far = [], []
        for part in values.split(max(1, 2**18 // sensors)):
            part = (part / self.unit).float()
            size = self._size(part, noisy=noise is not None)
            weights = part.sub_(self.mean) @ self.modes
            rest = part.addmm_(weights, self.modes.T, alpha=-1).norm(dim=1) / size
            jitter = NOISE / math.sqrt(sensors) * size[:, None]
            if noise is not None:
                weights = weights + jitter * torch.randn(weights.shape, generator=noise)
                spare = sensors - rank
                rest = (rest**2 + NOISE**2 * (spare + 9 * math.sqrt(2 * spare)) / sensors).sqrt()
            strange.append(rest)
            far.append((weights**2 / (self.variances + jitter**2)).sum(1).sqrt())
        return torch.cat(strange), torch.cat(far)

    def _extents(self, values: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The distances that must be allowed to these cases, clean or noisy."""
        noisy = self.distances(values, generator)
        if self.level is None:
            return noisy
        strange, far = map(torch.maximum, noisy, self.distances(values))
        return strange, far

    def excess(self, values: Tensor) -> Tensor:
        strange, far = self.distances(values)
        excess = torch.maximum(strange / self.most_strange, far / self.most_far)
        if self.bounds is not None:
            excess = torch.maximum(excess, _overshoot(values, self.bounds).amax(1))
        return excess.nan_to_num(math.inf)

    def explain(self, case: Tensor) -> str:
        strange, far = (distance.item() for distance in self.distances(case[None]))
        if strange > self.most_strange:
            return f"has {strange:.1%} of its size in shapes never trained on (limit {self.most_strange:.1%})"
        if self.bounds is not None and far <= self.most_far:
            end = int(_overshoot(case[None], self.bounds).argmax())
            value, (low, high) = _extremes(case[None])[0, end], self.bounds[:, end]
            return f"has a {('minimum', 'maximum')[end]} of {value:.4g} (limits {low:.4g} to {high:.4g})"
        return f"lies {far:.3g} standard deviations from the training inputs (limit {self.most_far:.3g})"


@dataclass(frozen=True, eq=False)
class Coverage:
    """A region for each input."""

    regions: dict[str, Interval | Ellipsoid]

    @classmethod
    def fit(
        cls,
        inputs: Mapping[str, Tensor],
        from_family: bool,
        affine: bool,
        signature: Signature | None = None,
        cases: Cases | None = None,
        problem: Problem | None = None,
    ) -> Coverage:
        """From some 20,000 draws of the family, or else from the training cases, however few."""
        regions: dict[str, Interval | Ellipsoid] = {}
        for name, values in inputs.items():
            rows = _rows(values)
            scalar = rows.shape[1] == 1
            regions[name] = (
                Interval.fit(rows, from_family) if scalar else Ellipsoid.fit(rows, from_family, affine)
            )
        return cls(regions)

    def excess(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """How far out each case is, by input, in multiples of what is allowed."""
        return {name: region.excess(_rows(inputs[name])) for name, region in self.regions.items()}

    def explain(self, name: str, case: Tensor) -> str:
        return f"{name} {self.regions[name].explain(_rows(case[None])[0])}"

    def measured(self, operator: Operator, signature: Signature, cases: Cases, physics: bool) -> Coverage:
        """With what only the trained operator can show."""
        return self

    def figures(self) -> dict[str, Any]:
        """Entries for metrics.json."""
        return {}

    def state(self) -> dict[str, Any]:
        return {"regions": {name: vars(region) for name, region in self.regions.items()}}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Coverage:
        regions: dict[str, Interval | Ellipsoid] = {
            name: (Interval if "low" in region else Ellipsoid)(**region)
            for name, region in state["regions"].items()
        }
        return cls(regions)


def _extremes(values: Tensor) -> Tensor:
    return torch.stack([values.amin(1), values.amax(1)], dim=1).double()


def _bounds(values: Tensor) -> Tensor:
    """Twice as far as the most extreme case is from a usual one: tight only where the family has an edge."""
    extremes = _extremes(values)
    return 2 * torch.stack([extremes.amin(0), extremes.amax(0)]) - extremes.median(0).values


def _overshoot(values: Tensor, bounds: Tensor) -> Tensor:
    """How far each case's least and greatest value go past their bounds, in multiples of what noise does."""
    extremes = _extremes(values)
    size = torch.linalg.vector_norm(values, dim=1, keepdim=True, dtype=torch.float64)
    noise = 6 * NOISE * size / math.sqrt(values.shape[1])
    return ((extremes - extremes.clamp(*bounds)).abs() / (noise + 1e-300)).float()


def _rows(values: Tensor) -> Tensor:
    return values.detach().cpu().reshape(len(values), -1)
