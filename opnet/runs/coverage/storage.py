"""A coverage as plain values, and back; and the limits that format 1 stored, under today's rules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from opnet.runs.coverage.clouds import Cells, Cloud
from opnet.runs.coverage.functions import Ellipsoid
from opnet.runs.coverage.parameters import Parameter
from opnet.runs.coverage.points import Resolution
from opnet.runs.coverage.together import Neighbourhood, Solvable

#: These classes' names and fields are part of the run format.
KINDS = {
    kind.__name__: kind for kind in (Cells, Cloud, Ellipsoid, Neighbourhood, Parameter, Resolution, Solvable)
}
KIND = "(kind)"
#: Format 1 widened each end of a scalar's range by at least these shares of the range and of the end itself.
FORMAT_1_MARGIN, FORMAT_1_NOISE = 0.02, 0.06
#: A limit on the residual up to this came from the allowance for noise, and not from the training inputs.
FORMAT_1_NOISE_LIMIT = 0.04


def plain(value: Any) -> Any:
    if is_dataclass(value):
        return {KIND: type(value).__name__} | {
            own.name: plain(getattr(value, own.name)) for own in fields(value)
        }
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def built(value: Any) -> Any:
    if isinstance(value, dict):
        items = {key: built(item) for key, item in value.items() if key != KIND}
        return KINDS[value[KIND]](**items) if KIND in value else items
    return [built(item) for item in value] if isinstance(value, list) else value


def from_format_1(name: str, region: Mapping[str, Any]) -> Parameter | Ellipsoid:
    return _parameter(name, region["low"], region["high"]) if "low" in region else _ellipsoid(name, region)


def _parameter(name: str, lowest: float, highest: float) -> Parameter:
    """Take the old margins off again, by fixed-point iteration."""
    low, high = lowest, highest
    for _ in range(30):
        margin = FORMAT_1_MARGIN * (high - low)
        low, high = lowest + margin + FORMAT_1_NOISE * abs(low), highest - margin - FORMAT_1_NOISE * abs(high)
    if high - low <= 1e-12 * abs(high):
        return Parameter.constant(name, 0, name, low)
    return Parameter(name, 0, name, (low, high, False))


def _ellipsoid(name: str, region: Mapping[str, Any]) -> Ellipsoid:
    """Format 1 mostly took sizes from zero. A limit that was calibrated so has to go on doing that."""
    mean, bounds = region["mean"].double(), region.get("bounds")
    level = region.get("level") or 0.0
    if region["most_strange"] <= FORMAT_1_NOISE_LIMIT:
        level = float(mean.mean())
    spread = float(((mean - level).square().mean() + region["variances"].sum() / len(mean)).sqrt()) or 1.0
    level_, unit = level * region["unit"], spread * region["unit"]
    return Ellipsoid(
        name,
        torch.full_like(mean, level_),
        torch.full_like(mean, unit),
        ((mean - level) / spread).float(),
        region["modes"].contiguous(),
        region["variances"] / spread**2,
        max(region["least_size"] / spread, 1e-4 * len(mean) ** 0.5),
        region["most_strange"],
        region["most_far"],
        None if bounds is None else ((bounds - level_) / unit).float(),
    )
