"""The shapes allowed to a function input: those near an ellipsoid in its principal components."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opnet.numerics.pca import leading_modes, moments
from opnet.numerics.subsample import subsample

#: Sensor noise that never causes a refusal, as a share of a case's size.
NOISE = 0.01
#: Noise that shows itself as white is allowed up to this share of a typical case, since the modes average it.
MOST_WHITE_NOISE = 0.05
#: The median size of the fourth differences of unit white noise. Steps, spikes and long waves leave it small.
FOURTH_DIFFERENCE = 5.64
#: The limits are this many times the extent of a family's draws. A case past the second factor is unusual.
SLACK, USUAL = 1.25, 1.1
#: So is one whose residual is over this share of the white noise allowed to a case of its own size.
USUAL_WHITE = 0.8
#: Modes weaker than this share of the strongest count as part of the residual.
CUT = 1e-3
#: These bound the cost of the fit.
MOST_MODES, MOST_FITTED, MOST_FITTED_VALUES, FOLDS = 256, 2048, 2**22, 8


@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """Limits a case's PCA residual and its Mahalanobis distance (Jackson and Mudholkar, 1979).

    Everything is in terms of `(values - level) / unit`, so that neither offsets nor units play a part. A
    case's size is its norm there, and its residual is a share of that. `bounds`, (low and high, minimum and
    maximum), limits a case's extremes: no ellipsoid can follow a floor, such as a least speed.
    """

    name: str
    level: Tensor
    unit: Tensor
    mean: Tensor
    modes: Tensor
    variances: Tensor
    least_size: float
    most_residual: float = math.inf
    most_distance: float = math.inf
    bounds: Tensor | None = None

    @classmethod
    def fit(cls, name: str, values: Tensor, along: Sequence[bool], drawn: bool, affine: bool) -> Ellipsoid:
        """`along` marks the axes on which the input is a function. Across the others its unit may change."""
        generator = torch.Generator().manual_seed(0)
        some = values[
            subsample(len(values), max(64, min(MOST_FITTED, MOST_FITTED_VALUES // values[0].numel())))
        ]
        level, unit = _level_and_unit(some, along)
        shape = cls._around(name, some, level, unit)
        if drawn:
            parts = [(shape, part) for part in values.split(MOST_FITTED)]
        else:
            # Cases always fit components of their own, so the limits come from cases that were left out.
            fold = torch.randperm(len(some), generator=generator) % FOLDS
            folds = min(len(some), FOLDS if len(some) < 500 and some.numel() < MOST_FITTED_VALUES // 2 else 2)
            parts = [
                (cls._around(name, some[fold != k] if folds > 1 else some, level, unit), some[fold == k])
                for k in range(folds)
            ]
        residual, distance = torch.stack([own._extents(part, generator) for own, part in parts]).amax(0)
        slack = SLACK if drawn else 1.5 + 5 / len(some)
        # A bounded family ends sooner than a normal one, but an affine operator stays right past its end.
        least_distance = 4 + (math.sqrt(len(shape.variances)) if affine else 1)
        return replace(
            shape,
            most_residual=max(2 * NOISE, slack * float(residual)),
            most_distance=max(least_distance, slack * float(distance)),
            bounds=_bounds(_extremes(shape._scaled(values))) if drawn and not affine else None,
        )

    @classmethod
    def _around(cls, name: str, values: Tensor, level: Tensor, unit: Tensor) -> Ellipsoid:
        mean, variance = moments(values)
        modes, scores = leading_modes(values, mean, unit, CUT, MOST_MODES)
        variances = scores.square().mean(0)
        kept = variances >= CUT**2 * variances[0]
        # The components left out do not shrink with a case, so a small case must not be judged by its size.
        typical = math.sqrt((variance / unit**2).sum())
        left_out = math.sqrt(variances[~kept].sum())
        least_size = min(typical, max(1e-2 * typical, 3 * left_out / NOISE)) + 1e-4 * math.sqrt(len(mean))
        mean, modes = ((mean - level) / unit).float(), modes[:, kept].float().contiguous()
        return cls(name, level, unit, mean, modes, variances[kept].float(), least_size)

    def _scaled(self, values: Tensor) -> Tensor:
        return ((values.flatten(1) - self.level.to(values)) / self.unit.to(values)).float()

    def scores(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Each case's principal components, in standard deviations."""
        return (self._scaled(inputs[self.name]) - self.mean) @ self.modes / self.variances.sqrt()

    def components(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The principal components, with a total variance of one, and the residual's share of each case."""
        size, weights, residual = self._decomposed(self._scaled(inputs[self.name]))
        return weights / self.variances.sum().sqrt().clamp(min=self.least_size), residual / size

    def _decomposed(self, cases: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The size, the components and the norm of the residual."""
        centered = cases - self.mean
        weights = centered @ self.modes
        residual = torch.addmm(centered, weights, self.modes.T, alpha=-1).norm(dim=1)
        return cases.norm(dim=1).clamp(min=self.least_size), weights, residual

    def _distance(self, weights: Tensor, noise: Tensor) -> Tensor:
        """The Mahalanobis distance, where each case also has white noise of the norm `noise`."""
        return (weights.square() / (self.variances + noise[:, None].square() / len(self.mean))).sum(1).sqrt()

    @property
    def _residual_of_noise(self) -> float:
        sensors, rank = self.modes.shape
        spare = sensors - rank
        return NOISE * math.sqrt((spare + 9 * math.sqrt(2 * spare)) / sensors)

    @property
    def _usual_limits(self) -> tuple[float, float]:
        """Just past the family's own draws. Only a nonlinear operator grows worse with the distance."""
        clean = max((self.most_residual / SLACK) ** 2 - self._residual_of_noise**2, 0) ** 0.5
        distance = self.most_distance * (1 if self.bounds is None else USUAL / SLACK)
        return max(NOISE, USUAL * clean), distance

    def _extents(self, values: Tensor, generator: torch.Generator) -> Tensor:
        """The largest residual and distance of these cases, as if their sensors were noisy."""
        sensors, (size, weights, residual) = len(self.mean), self._decomposed(self._scaled(values))
        weights += (
            NOISE / math.sqrt(sensors) * size[:, None] * torch.randn(weights.shape, generator=generator)
        )
        residual = ((residual / size).square() + self._residual_of_noise**2).sqrt()
        return torch.stack([residual.max(), self._distance(weights, NOISE * size).max()])

    def _white_noise(self, cases: Tensor, size: Tensor) -> Tensor:
        """Twice the norm of the white noise that each case shows, up to what is allowed."""
        if cases.shape[1] < 5:
            return torch.zeros_like(size)
        differences = cases.diff(4).abs()
        median = differences.topk((differences.shape[1] + 1) // 2).values[:, -1]
        typical = math.sqrt(cases.shape[1])
        return (2 * typical / FOURTH_DIFFERENCE * median).minimum(MOST_WHITE_NOISE * size.clamp(min=typical))

    def _passes(self, cases: Tensor, noisy: bool, usual: bool) -> Tensor:
        size, weights, residual = self._decomposed(cases)
        share, most_distance = self._usual_limits if usual else (self.most_residual, self.most_distance)
        most_residual, noise = share * size, NOISE * size
        if noisy:
            white = self._white_noise(cases, size)
            allowed = USUAL_WHITE * white.minimum(MOST_WHITE_NOISE * size) if usual else white
            most_residual = most_residual.maximum(allowed)
            noise = noise.maximum(white)
        distance = self._distance(weights, NOISE * size if usual else noise)
        passes = (residual <= most_residual) & (distance <= most_distance)
        if self.bounds is None:
            return passes
        return passes & (self._overshoot(cases).amax(1) <= 6 * noise / math.sqrt(len(self.mean)))

    def _overshoot(self, cases: Tensor) -> Tensor:
        assert self.bounds is not None
        extremes = _extremes(cases)
        return torch.maximum(self.bounds[0] - extremes, extremes - self.bounds[1])

    def covers(self, inputs: Mapping[str, Tensor], usual: bool = False) -> Tensor:
        """`usual` narrows the limits to cases that a drawn family itself might give."""
        cases = self._scaled(inputs[self.name])
        # Looking for white noise costs more than all the rest, and only widens the limits.
        if not torch.compiler.is_exporting() and (passes := self._passes(cases, False, usual)).all():
            return passes
        return self._passes(cases, True, usual)

    def explain(self, case: Mapping[str, Tensor]) -> str:
        scaled = self._scaled(case[self.name])
        size, weights, residual = self._decomposed(scaled)
        share, distance = float(residual / size), float(self._distance(weights, NOISE * size))
        if share > self.most_residual:
            limit = f"(limit {self.most_residual:.1%})"
            return f"{self.name} has {share:.1%} of its variation in shapes never trained on {limit}"
        if self.bounds is None or not distance <= self.most_distance:
            limit = f"(limit {self.most_distance:.3g})"
            return f"{self.name} lies {distance:.3g} standard deviations from the training inputs {limit}"
        end = int(self._overshoot(scaled).argmax())
        figures = torch.cat([_extremes(scaled), self.bounds])[:, end]
        value, low, high = self.level[0] + self.unit[0] * figures
        return (
            f"{self.name} has a {('minimum', 'maximum')[end]} of {value:.5g} (limits {low:.5g} to {high:.5g})"
        )


def _level_and_unit(values: Tensor, along: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """For each sensor, the mean and the standard deviation of all values that are in its unit."""

    def pooled(table: Tensor) -> Tensor:
        table = table.view(values.shape[1:])
        axes = [axis for axis, function in enumerate(along) if function]
        return (table.mean(axes, keepdim=True).expand_as(table) if axes else table).flatten().clone()

    mean, variance = moments(values)
    level = pooled(mean)
    unit = pooled(variance + (mean - level).square()).sqrt()
    # An input that is one number throughout has only that for a unit.
    flat = unit <= torch.finfo(values.dtype).eps * level.abs()
    return level, torch.where(flat, torch.where(level != 0, level.abs(), 1.0), unit)


def _extremes(cases: Tensor) -> Tensor:
    return torch.stack([cases.amin(1), cases.amax(1)], dim=1)


def _bounds(extremes: Tensor) -> Tensor:
    """Twice as far as the most extreme case is from a usual one: tight only where the family has an edge."""
    return 2 * torch.stack([extremes.amin(0), extremes.amax(0)]) - extremes.quantile(0.5, dim=0)
