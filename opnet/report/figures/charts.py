"""The charts that compare a sweep's jobs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm

from opnet.report.figures import sheet as marks
from opnet.report.figures.scene import evenly
from opnet.report.figures.sheet import INK, MARKERS, PALETTE, Sheet
from opnet.report.figures.stills import error_by_time
from opnet.report.jobs import SEEDS, Job, grouped, measured, readings, swept_keys
from opnet.report.records import ENDED
from opnet.report.wording import number, yardstick

MOST_LABELLED = 12
#: The gap between lines, as a share of that between listed values.
DODGE = 0.07


def charts(ranked: Sequence[Job]) -> Iterator[tuple[str, bytes]]:
    """Each chart that applies, with its caption. The jobs come best first."""
    jobs = [job for job in ranked if job.status in ENDED]
    swept = swept_keys(jobs)
    keys = [key for key in swept if key not in SEEDS] or swept
    found = measured(jobs)
    measures = [name for name in found if all(job.is_error(name) for job in jobs)]
    measures = measures or [name for name in found if name == "residual"]
    over_seeds = " Marks are means over seeds, and bars reach from the lowest to the highest."
    if measures:
        for key in keys:
            yield f"Against {key}.{over_seeds if keys != swept else ''}", _against(jobs, key, keys, measures)
        few = [key for key in keys if len(grouped(jobs, [key])) <= MOST_LABELLED]
        for across, up in itertools.combinations(few, 2):
            caption = f"{across} by {up}. A cell is the mean of its jobs; an empty one has no result."
            yield caption, _heat_map(jobs, across, up, measures)
    if keys and (timed := [job for job in jobs if job.metrics.get("by_time")]):
        yield _overlay(timed, keys)


def _ordered(values: Iterable[str]) -> list[str]:
    """Numbers by size, and then words."""
    return sorted(set(values), key=lambda text: (np.nan_to_num(number(text), nan=math.inf), text))


def _short(text: str, length: int = 18) -> str:
    """The end of a long value is kept, since that is where paths differ."""
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _label(keys: Sequence[str], values: Sequence[str]) -> str:
    return " ".join(f"{key}={_short(value)}" for key, value in zip(keys, values, strict=True))


def _name_ticks(axis: Axis, values: Sequence[str], places: Iterable[float]) -> None:
    crowded = axis.axis_name == "x" and len(values) * max(map(len, values)) > 32  # type: ignore[attr-defined]
    slant = {"rotation": 25, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(list(places), [_short(value) for value in values], **slant)  # type: ignore[arg-type]


def _lay_out(axes: Axes, values: list[str]) -> dict[str, float]:
    """Set up the horizontal axis: listed values evenly spaced, and a search's many numbers to scale."""
    numbers = np.array([number(value) for value in values])
    if len(values) <= MOST_LABELLED or not np.isfinite(numbers).all():
        _name_ticks(axes.xaxis, values, range(len(values)))
        axes.set_xlim(-0.4, len(values) - 0.6)
        return {value: index for index, value in enumerate(values)}
    if 0 < 20 * numbers.min() < numbers.max():
        axes.set_xlim(numbers.min() / 1.3, numbers.max() * 1.3)
        marks.logarithmic(axes.xaxis, as_percent=False)
    return dict(zip(values, numbers, strict=True))


def _against(jobs: list[Job], key: str, keys: list[str], measures: list[str]) -> bytes:
    """A panel for each measure, with a line for each setting of the other keys if those are few."""
    others = [other for other in keys if other != key]
    lines = grouped(jobs, others)
    joined = len(lines) <= len(PALETTE)
    order = [_ordered(job.value(other) for job in jobs) for other in others]
    settings = sorted(lines, key=lambda values: list(map(list.index, order, values)))
    labels = [_label(others, values) for values in settings] if others and joined else []

    sheet = Sheet(3.5 * len(measures) + 0.6 + 0.075 * max(map(len, labels), default=0), 3.7)
    for column, name in enumerate(measures):
        axes = sheet.panel(0.85 + 3.5 * column, 0.4, 2.6, 2.4)
        place = _lay_out(axes, _ordered(job.value(key) for job in jobs))
        drawn = []
        for index, values in enumerate(settings):
            cells = {value: readings(cell, name) for (value,), cell in grouped(lines[values], [key]).items()}
            shown = [value for value in place if cells.get(value)]
            # Listed values leave room to set the lines a little apart, so that none hides another.
            shift = DODGE * (index - (len(settings) - 1) / 2) if joined and len(place) <= MOST_LABELLED else 0
            across, colour = [place[value] + shift for value in shown], PALETTE[index if joined else 0]
            means, lows, highs = ([f(cells[value]) for value in shown] for f in (np.mean, np.min, np.max))
            style = f"{MARKERS[index]}-" if joined else "o"
            drawn += axes.plot(across, means, style, color=colour, markersize=4, lw=1.2)
            axes.vlines(across, lows, highs, color=colour, linewidth=3, alpha=0.35)
        marks.logarithmic(axes.yaxis, as_percent=jobs[0].is_error(name))
        axes.set(title=name, xlabel=key)
        axes.grid(axis="y")
    if labels:
        axes.legend(drawn, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return sheet.png()


def _heat_map(jobs: list[Job], across: str, up: str, measures: list[str]) -> bytes:
    columns, rows = (_ordered(job.value(key) for job in jobs) for key in (across, up))
    cells = grouped(jobs, [across, up])
    width, height = max(2.4, 0.72 * len(columns)), max(1.4, 0.45 * len(rows))
    margin = 0.65 + 0.07 * max(len(_short(row)) for row in rows)
    sheet = Sheet((width + margin) * len(measures) + 0.2, height + 1.3)
    for index, name in enumerate(measures):
        axes = sheet.panel(margin + (width + margin) * index, 0.4, width, height)
        means = np.array(
            [[np.mean(readings(cells.get((x, y), []), name) or [np.nan]) for x in columns] for y in rows]
        )
        positive = means[means > 0]
        scale = LogNorm(positive.min(), 1.01 * positive.max(), clip=True) if len(positive) else LogNorm(1, 2)
        colours = ScalarMappable(scale, "YlOrRd").to_rgba(np.ma.masked_invalid(means))
        axes.imshow(colours, origin="lower", aspect="auto", interpolation="nearest")
        for row, column in np.argwhere(np.isfinite(means)):
            ink = "white" if colours[row, column, :3].mean() < 0.5 else INK
            text = jobs[0].show(name, means[row, column])
            axes.text(column, row, text, color=ink, ha="center", va="center", size=8)
        _name_ticks(axes.xaxis, columns, range(len(columns)))
        _name_ticks(axes.yaxis, rows, range(len(rows)))
        axes.set(title=name, xlabel=across, ylabel=up)
    return sheet.png()


def _overlay(jobs: list[Job], keys: list[str]) -> tuple[str, bytes]:
    groups = list(grouped(jobs, keys).items())
    curves = {}
    for index in evenly(len(groups), len(PALETTE)):
        values, repeats = groups[index]
        by_time = [job.metrics["by_time"] for job in repeats]
        times = by_time[0]["t"]
        errors = [np.interp(times, curve["t"], np.array(curve["mean"], dtype=float)) for curve in by_time]
        curves[_label(keys, values)] = (times, np.mean(errors, axis=0))
    caption = "The mean error against time."
    if len(curves) < len(groups):
        caption += f" Of {len(groups)} settings, {len(curves)} are shown, from the best to the worst."
    yardsticks = {yardstick(job.metrics["by_time"]) for job in jobs}
    against = yardsticks.pop() if len(yardsticks) == 1 else "each relative to its own truth"
    return caption, error_by_time(curves, list({job.measure("record_end") for job in jobs}), against)
