"""Prediction against truth, error against time, and the basis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from opnet.report.figures import sheet as marks
from opnet.report.figures.scene import PlotData, Spectrum, View
from opnet.report.figures.sheet import BLUE, GREY, INK, MARKERS, ORANGE, PALETTE, Sheet


def prediction(views: list[list[View]], record_end: float | None) -> bytes:
    draw = (_parity, _curves, _maps)[len(views[0][0].prediction.coords)]
    sheet = draw(views, record_end)
    times = views[0][0].prediction.coords.get("t")
    if times is not None and record_end is not None and record_end < times.max():
        sheet.figure.text(
            0.995, 0.04 / sheet.height, "The record ends at the dashed line.", ha="right", size=8
        )
    return sheet.png()


def _parity(views: list[list[View]], record_end: float | None) -> Sheet:
    sheet = Sheet(4.2 * len(views), 3.9)
    for column, (view,) in enumerate(views):
        sheet.heading(0.9 + 4.2 * column, 0.3, f"{view.output}, {view.caption}", room=3.25)
        axes = sheet.panel(0.9 + 4.2 * column, 0.55, 3, 2.8)
        predicted = view.prediction.values
        across = view.truth.values if view.truth else np.arange(len(predicted))
        if view.truth:
            diagonal = marks.extent([across, predicted])
            axes.plot(diagonal, diagonal, color=GREY)
        axes.plot(across, predicted, "o", color=BLUE, markersize=4)
        axes.set(xlabel="truth" if view.truth else "case", ylabel="prediction")
    return sheet


def _curves(views: list[list[View]], record_end: float | None) -> Sheet:
    pitch = 4.1 if any(view.error for row in views for view in row) else 3.1
    sheet = Sheet(0.2 + 5.2 * len(views[0]), pitch * len(views) + 0.12)
    for row, cases in enumerate(views):
        for column, view in enumerate(cases):
            left, top = 1 + 5.2 * column, pitch * row
            (coordinate,) = view.prediction.coords
            sheet.heading(left, top + 0.3, f"{view.output}, {view.caption}", room=4.35)
            panels = [sheet.panel(left, top + 0.55, 4.2, 2)]
            draw_comparison(panels[0], view)
            panels[0].set_ylabel(view.output)
            if row == column == 0:
                name_comparison(panels[0], view)
            if view.error:
                panels.append(sheet.panel(left, top + 2.8, 4.2, 0.8))
                marks.draw_curve(panels[1], view.error, ORANGE, 1.1)
                panels[1].set(ylabel="error", xlim=panels[0].get_xlim())
                panels[1].locator_params("y", nbins=2)
                panels[1].yaxis.set_major_formatter(marks.plain)
                panels[0].tick_params(labelbottom=False)
            panels[-1].set_xlabel(coordinate)
            if coordinate == "t":
                for axes in panels:
                    marks.mark_record_end(axes, record_end)
    return sheet


def draw_comparison(axes: Axes, view: View) -> list:
    """The prediction as a thin line over a broad truth, so that both show where they agree."""
    truth = [marks.draw_curve(axes, view.truth, GREY, 4)] if view.truth else []
    return [*truth, marks.draw_curve(axes, view.prediction, BLUE, joined=True)]


def name_comparison(axes: Axes, view: View) -> None:
    """A legend above the curves that `draw_comparison` drew."""
    names = ["truth", "prediction"] if view.truth else ["prediction"]
    axes.legend(axes.lines[: len(names)], names, loc="lower right", bbox_to_anchor=(1, 0.96), ncols=2)


def _maps(views: list[list[View]], record_end: float | None) -> Sheet:
    rows = [view for cases in views for view in cases[: 2 if len(views) <= 2 else 1]]
    width, height = marks.map_size(rows[0].prediction, 2.8, 2.3)
    if height < 1.2:
        width, height = marks.map_size(rows[0].prediction, 4.6, 1.2)
    compared = any(view.truth for view in rows)
    sheet = Sheet(max(3 * width + 3.2 if compared else width + 1.8, 5), (height + 1.1) * len(rows) + 0.12)
    for row, view in enumerate(rows):
        top = (height + 1.1) * row + 0.6
        sheet.heading(0.75, top - 0.32, f"{view.output}, {view.caption}")
        # By the truth alone, or a prediction that blows up would bleach it.
        values = marks.colour_scale([view.truth or view.prediction])
        errors = marks.colour_scale([view.error or view.prediction], signed=True)
        left = 0.75
        for title, sample, colours in (
            ("truth", view.truth, values),
            ("prediction", view.prediction, values),
            ("prediction - truth", view.error, errors),
        ):
            if sample is None:
                continue
            axes = sheet.panel(left, top, width, height)
            marks.draw_map(axes, sample, colours)
            marks.frame_map(axes, view.prediction, title, leftmost=left == 0.75)
            if "t" in sample.coords:
                marks.mark_record_end(axes, record_end)
            left += width + 0.4
            if sample is not view.truth:
                sheet.colour_bar(left - 0.3, top, height, colours)
                left += 0.6
    return sheet


def error_by_time(
    curves: Mapping[str, tuple[Any, Any]], record_ends: Sequence[float | None], yardstick: str
) -> bytes:
    """Each named curve is (times, errors)."""
    longest = max(map(len, curves))
    sheet = Sheet(7.2 + 0.075 * longest, 3.9)
    sheet.heading(1, 0.3, f"Error against time, {yardstick}")
    axes = sheet.panel(1, 0.6, 5.4, 2.75)
    axes.set_prop_cycle(color=PALETTE, marker=list(MARKERS))
    lines = []
    for index, (times, errors) in enumerate(curves.values()):
        positive = np.ma.masked_less_equal(np.array(errors, dtype=float), 0)
        # Each curve has its marks at other times, so that all show where they coincide.
        stride = max(len(curves), len(times) // 6) if len(times) > len(curves) else 1
        marked = slice(index * stride // len(curves), None, stride)
        lines += axes.plot(times, positive, linewidth=1.1, markersize=5, markevery=marked)
    marks.logarithmic(axes.yaxis)
    axes.set(xlabel="t")
    axes.grid(axis="y")
    axes.legend(lines, curves, loc="upper left", bbox_to_anchor=(1, 1))
    for end in record_ends:
        marks.mark_record_end(axes, end, labelled=len(set(record_ends) - {None}) == 1)
    return sheet.png()


def basis(spectra: list[Spectrum]) -> bytes:
    pitch = 4.0
    sheet = Sheet(11, pitch * len(spectra))
    for row, spectrum in enumerate(spectra):
        top = pitch * row
        kind = "the answers (this trunk has no fixed basis)" if spectrum.p is None else "the learned basis"
        sheet.heading(0.9, top + 0.3, f"{spectrum.output}: singular values and leading modes of {kind}")
        _singular_values(sheet.panel(0.9, top + 0.7, 4, 2.75), spectrum)
        for index, mode in enumerate(spectrum.modes):
            _mode(sheet, 5.4 + 1.85 * (index % 3), top + 0.7 + 1.6 * (index // 3), mode, index + 1)
    return sheet.png()


def _singular_values(axes: Axes, spectrum: Spectrum) -> None:
    label = "answers" if spectrum.p is None else f"weighted basis, p = {spectrum.p}"
    # A few values past p show what a larger basis would have to offer.
    count = len(spectrum.learned) if spectrum.p is None else round(1.25 * spectrum.p) + 2
    for values, name, colour, size in (
        (spectrum.truth, "truth", GREY, 7),
        (spectrum.learned[: spectrum.p], label, BLUE, 3),
    ):
        if values is not None and values[0] > 0:
            relative = np.maximum(values[:count] / values[0], 1e-17)
            axes.plot(np.arange(len(relative)) + 1, relative, "o", color=colour, markersize=size, label=name)
    marks.logarithmic(axes.yaxis, as_percent=False)
    weighing = f"over {spectrum.cases} cases" if spectrum.cases > 1 else "term by term"
    axes.set(xlabel="mode", ylabel=f"singular value, {weighing}")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(axis="y")
    if spectrum.p is not None and spectrum.p <= len(spectrum.learned):
        axes.axvline(spectrum.p + 0.5, color=INK, linewidth=0.9, linestyle=(0, (4, 3)))
    axes.legend(loc="lower left", bbox_to_anchor=(-0.03, 0.98), ncols=2, handletextpad=0)


def _mode(sheet: Sheet, left: float, top: float, mode: PlotData, number: int) -> None:
    """A thumbnail without ticks: a mode has a shape, but no size."""
    if len(mode.coords) == 2:
        axes = sheet.panel(left, top, *marks.map_size(mode, 1.6, 1.15))
        marks.draw_map(axes, mode, marks.colour_scale([mode], signed=True))
        marks.frame_map(axes, mode, "", leftmost=True)
    else:
        axes = sheet.panel(left, top, 1.6, 1.15)
        axes.axhline(0, color=GREY, linewidth=0.8)
        marks.draw_curve(axes, mode, BLUE)
    axes.set(title=f"mode {number}", xticks=[], yticks=[], xlabel="", ylabel="")
    if number == 1:
        axes.set(**dict(zip(("xlabel", "ylabel"), marks.plane(mode), strict=False)))
