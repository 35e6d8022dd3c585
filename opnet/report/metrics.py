"""How wrong an operator is on given cases: relative L2 errors, by span of time and by case."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import Observations, Signature
from opnet.fields import Field, Points
from opnet.model.chunks import case_slices, in_chunks
from opnet.model.operator import Operator

EVEN_POINTS = {1: 101, 2: 101, 3: 25, 4: 11}
SPANS = ("interpolation", "extrapolation", "centered")
#: Beyond so many times, the errors are gathered in bins: for scattered points, and on a grid.
MOST_DISTINCT_TIMES, TIME_BINS = 256, 25
MOST_GRID_TIMES, GRID_BINS = 2048, 256
MOST_GROWTH_IN_DECAY = 2
#: Fewer scattered readings than this do not show how large a case is.
FEW_READINGS = 16
#: `predict` refuses a case that has no finite answer. Up to this share of them is counted, not measured.
MOST_REFUSED = 0.05
#: Sums over this many values at a time stay in the processor's cache.
VALUES_AT_ONCE = 2**16


def even_grid(signature: Signature, per_axis: int | None = None) -> Points:
    per_axis = per_axis or EVEN_POINTS[len(signature.domain)]
    ends = signature.domain.values()
    return Points(tuple(torch.linspace(a, b, per_axis, dtype=torch.float64) for a, b in ends), grid=True)


@torch.no_grad()
def answer(
    operator: Operator,
    inputs: Mapping[str, Tensor],
    points: Points,
    fields: Mapping[str, Field] | Sequence[str] | None = None,
) -> dict[str, Tensor]:
    """Outputs by name, (cases, *points.shape), on the CPU. A mapping can also name derivatives."""
    if not isinstance(fields, Mapping):
        fields = {name: Field(name, (0,) * len(points.coords)) for name in fields or operator.trunk_of}
    return {name: values.cpu() for name, values in in_chunks(operator, inputs, points, fields).items()}


def errors(
    operator: Operator | dict[str, Tensor],
    signature: Signature,
    cases: Observations,
    record_end: float | None,
    floor: float = 0.0,
) -> dict[str, Any]:
    """`interpolation`, `extrapolation`, `centered`, `spread`, `outputs`, `by_time` and `physical`.

    All but `physical` are relative L2 errors per case, averaged over cases and then outputs, or None where
    unmeasurable. Missing values are left out. None is less than `floor`, the truth's own error.
    In place of the operator, its answers will do.
    """
    slots = _TimeSlots(signature, cases.points, record_end)
    sums, largest = _sums_of_squares(operator, cases, slots)
    refused = largest.isinf().any(0)
    refused &= refused.sum() <= MOST_REFUSED * len(cases)
    miss, truth, centered, count = sums.masked_fill(refused[:, None], 0)
    scattered = (2 * count.sum(-1) < cases.points.count) | (not cases.points.shared)

    def over(span: Tensor, size: Tensor, sparse: Tensor | bool) -> Tensor:
        misses, sizes, counts = (part[..., span].sum(-1) for part in (miss, size, count))
        return _relative(misses, sizes, counts, sparse & (counts < FEW_READINGS)).clamp(min=floor)

    # An output that varies by no more than rounding has no centered error.
    varies = centered.sum((1, 2), keepdim=True) > 1e-20 * truth.sum((1, 2), keepdim=True)
    relative = {
        "interpolation": over(slots.recorded, truth, scattered),
        "extrapolation": over(~slots.recorded, truth, scattered),
        # A few values may lie at the mean by chance, wherever their points are.
        "centered": over(torch.ones_like(slots.recorded), centered * varies, True),
    }
    spread = {span: spread_of(own) for span, own in relative.items()}
    means = {span: own.nanmean(1).tolist() for span, own in relative.items()}
    sparse = scattered & (count.sum(-1) < FEW_READINGS)
    return {
        **{span: figures and figures["mean"] for span, figures in spread.items()},
        "spread": spread,
        "refused_cases": int(refused.sum()),
        "outputs": {
            name: {span: None if math.isnan(means[span][output]) else means[span][output] for span in SPANS}
            for output, name in enumerate(cases.values)
        },
        "by_time": _by_time(slots.times, miss, truth, count, sparse) if "t" in signature.domain else None,
        "physical": {
            name: {
                "range": _range(values),
                "rms_error": math.sqrt(miss[output].sum() / count[output].sum()),
                "max_error": float(largest[output, ~refused].max()),
            }
            for output, (name, values) in enumerate(cases.values.items())
            if count[output].any()
        },
    }


def case_errors(operator: Operator | dict[str, Tensor], signature: Signature, cases: Observations) -> Tensor:
    """Each case's relative L2 error in its worst output, or NaN if none is measurable."""
    sums = _sums_of_squares(operator, cases, _TimeSlots(signature, cases.points, None))[0]
    miss, truth, _, count = sums.sum(-1)
    scattered = (2 * count < cases.points.count) | (not cases.points.shared)
    relative = _relative(miss, truth, count, scattered & (count < FEW_READINGS))
    return torch.from_numpy(np.fmax.reduce(relative.numpy()))


def largest_error(
    outputs: Mapping[str, Mapping], spans: Sequence[str] = SPANS
) -> tuple[str | None, float | None]:
    """The worst of the `outputs` that `errors` gives, and its largest mean error."""
    known = [(own[span], name) for name, own in outputs.items() for span in spans if own[span] is not None]
    error, name = max(known, default=(None, None))
    return name, error


def centered_error(
    operator: Operator | dict[str, Tensor], signature: Signature, cases: Observations
) -> float:
    """To choose between fits by. One that leaves a case unanswered must not gain by that."""
    figures = errors(operator, signature, cases, None)
    return math.inf if figures["refused_cases"] else figures["centered"] or 0.0


def worst_error(operator: Operator, signature: Signature, cases: Observations) -> float:
    """The figure that a verdict judges, or 0 if these cases have nothing to measure."""
    return largest_error(errors(operator, signature, cases, None)["outputs"])[1] or 0.0


def _range(values: Tensor) -> list[float]:
    array = values.numpy(force=True)
    return [float(np.nanmin(array)), float(np.nanmax(array))]


class _TimeSlots:
    """A slot for each time, or bins where there are many. No slot straddles the end of the record."""

    def __init__(self, signature: Signature, points: Points, record_end: float | None) -> None:
        self.axis = list(signature.domain).index("t") if "t" in signature.domain else None
        self.times = self.ends = torch.zeros(1, dtype=torch.float64)
        end = math.inf
        if self.axis is not None:
            self.times = self.ends = points.coords[self.axis].cpu().unique().double()
            if record_end is not None:
                # Single precision can round the last recorded time to just past the end.
                low, high = signature.domain["t"]
                end = record_end + 1e-6 * (high - low)
            if len(self.times) > (MOST_GRID_TIMES if points.grid else MOST_DISTINCT_TIMES):
                edges = _bin_edges(self.times, end, points.grid)
                self.times, self.ends = (edges[:-1] + edges[1:]) / 2, edges[1:]
        self.recorded = self.ends <= end

    def add_up(self, values: Tensor, points: Points) -> Tensor:
        """(cases, *points.shape) to (cases, slots)."""
        if self.axis is None:
            return values.reshape(len(values), -1).sum(1, keepdim=True)
        if points.grid:
            others = [1 + axis for axis in range(len(points.coords)) if axis != self.axis]
            values = values.sum(others) if others else values
        slot = torch.bucketize(points.coords[self.axis].cpu().double().contiguous(), self.ends[:-1])
        return values.new_zeros(len(values), len(self.ends)).scatter_add_(1, slot.expand_as(values), values)


def _bin_edges(times: Tensor, end: float, grid: bool) -> Tensor:
    """A grid's bins follow its spacing. One edge is the `end` of the record."""
    first, last = times[0].item(), times[-1].item()
    if grid:
        edges = times[torch.linspace(0, len(times) - 1, GRID_BINS + 1, dtype=torch.float64).long()]
    else:
        edges = torch.linspace(first, last, TIME_BINS + 1, dtype=torch.float64)
    return torch.cat([edges, edges.new_tensor([end] if first < end < last else [])]).unique()


def _pieces(operator: Operator, cases: Observations) -> Iterator[tuple[slice, dict[str, Tensor]]]:
    """The answers, a few cases at a time. The operator is asked for more at once, to share its trunk."""
    step = max(1, VALUES_AT_ONCE // cases.points.count)
    for rows in case_slices(operator, len(cases), cases.points):
        part = cases.take(rows)
        found = answer(operator, part.inputs, part.points, list(part.values))
        for start in range(0, len(part), step):
            own = slice(rows.start + start, min(rows.start + start + step, rows.stop))
            yield own, {name: values[start : start + step] for name, values in found.items()}


def _sums_of_squares(
    operator: Operator | dict[str, Tensor], cases: Observations, slots: _TimeSlots
) -> tuple[Tensor, Tensor]:
    """Of the error, the truth, the truth less its mean, and one: (4, outputs, cases, slots).

    Also the largest errors, (outputs, cases).
    """
    sums = torch.zeros(5, len(cases.values), len(cases), len(slots.ends), dtype=torch.float64)
    largest = sums.new_zeros(len(cases.values), len(cases))
    # Sums are taken about a rough mean, so that a large offset cannot cancel away the variation.
    rough = [values[0].nanmean().nan_to_num().item() for values in cases.values.values()]
    for rows, found in [(slice(None), operator)] if isinstance(operator, dict) else _pieces(operator, cases):
        points = cases.points.take(rows)
        for output, (name, values) in enumerate(cases.values.items()):
            truth = values[rows].cpu().double()
            missing = truth.isnan()
            miss = (found[name] - truth).square_().nan_to_num_(math.inf, math.inf).masked_fill_(missing, 0)
            largest[output, rows] = miss.reshape(len(miss), -1).amax(1).sqrt()
            shifted = (truth - rough[output]).masked_fill_(missing, 0)
            squares = truth.square().masked_fill_(missing, 0)
            terms = miss, squares, shifted.square(), (~missing).double(), shifted
            for kind, term in enumerate(terms):
                sums[kind, output, rows] = slots.add_up(term, points)
    _, _, squares, count, total = sums
    mean = total.sum((1, 2), keepdim=True) / count.sum((1, 2), keepdim=True).clamp(min=1)
    squares.add_(count * mean**2 - 2 * mean * total).clamp_(min=0)
    for output, name in enumerate(cases.values):
        if name in cases.sizes:
            sums[1:3, output] = count[output] * cases.sizes[name] ** 2
    return sums[:4], largest


def _relative(miss: Tensor, size: Tensor, count: Tensor, sparse: Tensor) -> Tensor:
    """sqrt(miss / size) for (outputs, cases, ...), and NaN where there is nothing to measure.

    A case that is `sparse`, or zero but for rounding, is measured against the size of all cases.
    """
    overall = size.flatten(1).sum(1) / count.flatten(1).sum(1)
    rounding = 1e-24 * count * overall.view(-1, *[1] * (size.ndim - 1))
    typical = count * size.sum(1, keepdim=True) / count.sum(1, keepdim=True)
    size = torch.where((size > rounding) & ~sparse, size, typical)
    return torch.where(size > rounding, (miss / size).sqrt(), math.nan)


def spread_of(relative: Tensor) -> dict[str, float] | None:
    """The mean, median, 95th percentile over cases, and the worst of all, of figures as (outputs, cases)."""
    by_case = relative.nanmean(0)
    by_case = by_case[~by_case.isnan()]
    if not len(by_case):
        return None
    median, p95 = by_case.quantile(by_case.new_tensor([0.5, 0.95])).tolist()
    mean = relative.nanmean(1).nanmean().item()
    return {
        "mean": mean,
        "median": median,
        "p95": p95,
        "worst": relative.nan_to_num(0, math.inf).max().item(),
    }


def _by_time(
    times: Tensor, miss: Tensor, truth: Tensor, count: Tensor, sparse: Tensor
) -> dict[str, Any] | None:
    """A truth that only decays is its own measure at each time.

    One that swings or grows may pass through zero, where any error would look large. Its measure is its
    root mean square over all times.
    """
    square = truth / count
    lowest_so_far = square.nan_to_num(math.inf).cummin(-1).values
    decays = not (square > MOST_GROWTH_IN_DECAY**2 * lowest_so_far).any()
    if not decays:
        truth = count * (truth.sum(-1, keepdim=True) / count.sum(-1, keepdim=True).clamp(min=1))
    relative = _relative(miss, truth, count, sparse[..., None])
    mean, median = relative.nanmean(1).nanmean(0), relative.nanmean(0).nanquantile(0.5, dim=0)
    known = ~mean.isnan()
    curves = {"t": times[known].tolist(), "mean": mean[known].tolist(), "median": median[known].tolist()}
    return {**curves, "decays": decays} if known.any() else None
