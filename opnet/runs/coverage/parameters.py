"""The values allowed to a scalar input, or to one entry of a vector of parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from opnet.problem.ranges import LOGARITHMIC_RATIO, Range

#: The share of its range by which a parameter may pass each end: 2%, and a little for rounding.
MARGIN = 0.0201
#: Narrower gaps, as between eleven even levels, are left to the interpolation of the branch.
WIDE_GAP = 0.105
#: Chance leaves about one gap in a thousand that is this many times the span of the next few on each side.
BEYOND_CHANCE, FEW = 6, 3


@dataclass(frozen=True, eq=False)
class Parameter:
    """Entry `entry` of the flattened input `name`, which messages call `label`.

    `gaps` are stretches of the range that training left empty, and `levels` are values that it did take.
    Both are shares of the range, on its own scale, as is `lowest`, the least that is answered.
    """

    name: str
    entry: int
    label: str
    ends: tuple[float, float, bool]
    gaps: list[tuple[float, float]] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    lowest: float = -MARGIN

    @classmethod
    def fit(cls, name: str, entry: int, values: Tensor, declared: Range | None, drawn: bool) -> Parameter:
        """`values` holds the whole input. If they are `drawn` from the declared range, all of it counts."""
        column = values.reshape(len(values), -1)[:, entry].double()
        low, high = float(column.min()), float(column.max())
        if declared and drawn:
            low, high = min(low, declared.low), max(high, declared.high)
        log = low > 0 and (declared.log if declared else high > LOGARITHMIC_RATIO * low)
        label = name if values[0].numel() == 1 else f"{name}[{entry}]"
        if low == high:
            return cls.constant(name, entry, label, low)
        ends, lowest = Range(low, high, log), -MARGIN
        if (
            log
            and not declared
            and (linear := Range(low, high)).unit(column).mean() > 1 - ends.unit(column).mean()
        ):
            # Values that are spread evenly have an even scale, but near zero only ratios may count.
            ends, lowest = linear, float(linear.unit(ends.at(column.new_tensor(-MARGIN))))
        shares = ends.unit(column).sort().values
        gaps = [] if drawn else _gaps(shares)
        return cls(name, entry, label, ends, gaps, _levels(shares) if gaps else [], lowest)

    @classmethod
    def constant(cls, name: str, entry: int, label: str, value: float) -> Parameter:
        """A parameter that never varied admits its value in either precision."""
        rounding = 2 * torch.finfo(torch.float32).eps * abs(value) or torch.finfo(torch.float32).tiny
        return cls(name, entry, label, (value - rounding, value + rounding, False))

    @property
    def range(self) -> Range:
        return Range(*self.ends)

    def value(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return inputs[self.name][..., None].flatten(1)[:, self.entry].double()

    def share(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """0 at the low end and 1 at the high one."""
        return self.range.unit(self.value(inputs))

    def moved(self, inputs: Mapping[str, Tensor], share: float) -> dict[str, Tensor]:
        """The same cases, with this parameter at one place in its range."""
        values = inputs[self.name].clone(memory_format=torch.contiguous_format)
        values.view(len(values), -1)[:, self.entry] = self._at(share)
        return {**inputs, self.name: values}

    def in_gap(self, share: Tensor, gap: tuple[float, float]) -> Tensor:
        return (share > gap[0] + MARGIN) & (share < gap[1] - MARGIN)

    def covers(self, inputs: Mapping[str, Tensor]) -> Tensor:
        share = self.share(inputs)
        covered = (share >= self.lowest) & (share <= 1 + MARGIN)
        for gap in self.gaps:
            covered = covered & ~self.in_gap(share, gap)
        return covered

    def explain(self, case: Mapping[str, Tensor]) -> str:
        found = f"{self.label} is {self._shown(self.value(case).item())}"
        for gap in self.gaps:
            if self.in_gap(self.share(case), gap):
                return f"{found}, but {self.describe(gap)}"
        low, high = (self._shown(self._at(share)) for share in (self.lowest, 1 + MARGIN))
        return f"{found}, outside the range of training and its margin, {low} to {high}"

    def describe(self, gap: tuple[float, float]) -> str:
        low, high = (self._shown(self._at(share)) for share in gap)
        return f"no training case has {self.label} between {low} and {high}, and the error there may be large"

    def _at(self, share: float) -> float:
        return self.range.at(torch.tensor(share, dtype=torch.float64)).item()

    def _shown(self, value: float) -> str:
        """With digits enough to tell the ends apart, however large their offset."""
        low, high, _ = self.ends
        return f"{value:.{4 + max(0, round(math.log10(max(-low, high) / (high - low))))}g}"


def _gaps(shares: Tensor) -> list[tuple[float, float]]:
    """The wide gaps in some rising shares that chance does not explain."""
    has_levels = 2 * len(shares.unique()) <= len(shares)
    padded = pad(shares, (FEW, FEW), value=math.inf)
    spans = (padded[FEW:] - padded[:-FEW]).abs()
    beside = torch.maximum(spans[: len(shares) - 1], spans[FEW + 1 :])
    wide = (shares.diff() > WIDE_GAP) & ((shares.diff() > BEYOND_CHANCE * beside) | has_levels)
    return [gap for gap, kept in zip(pairwise(shares.tolist()), wide.tolist(), strict=True) if kept]


def _levels(shares: Tensor) -> list[float]:
    """Some of the rising shares, far enough apart to interpolate through."""
    levels = [float(shares[0])]
    for share in shares.unique().tolist():
        if share > levels[-1] + 2 * MARGIN:
            levels.append(share)
    return levels
