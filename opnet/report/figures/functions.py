"""The fitted functions, with their uncertainty."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from opnet.report.figures import sheet as marks
from opnet.report.figures.scene import PlotData
from opnet.report.figures.sheet import BLUE, Sheet

#: The inches of one function's row.
PITCH = 3.4


def functions(tables: Mapping[str, Mapping[str, Any]]) -> bytes:
    """From their tables in metrics.json. One of three coordinates is cut through the middle of the last."""
    sheet = Sheet(8.2, PITCH * len(tables) + 0.12)
    for row, (name, table) in enumerate(tables.items()):
        coords = {key: np.array(axis) for key, axis in table["grid"].items()}
        value, std = (PlotData(coords, np.array(table[key], dtype=float), True) for key in ("value", "std"))
        heading, top = f"{name}, fitted to the measurements", PITCH * row + 0.6
        if len(coords) == 3:
            last, middle = list(coords)[-1], float(np.median(list(coords.values())[-1]))
            value, std = value.cut(last, middle), std.cut(last, middle)
            heading += f", {last} = {middle:.3g}"
        sheet.heading(0.85, top - 0.32, heading)
        if len(coords) == 1:
            _band(sheet, top, name, value, std)
        else:
            _maps(sheet, top, {name: value, "standard deviation": std})
    return sheet.png()


def _band(sheet: Sheet, top: float, name: str, value: PlotData, std: PlotData) -> None:
    axes, ((coordinate, along),) = sheet.panel(0.85, top, 7, 2.3), value.coords.items()
    low, high = value.values - 2 * std.values, value.values + 2 * std.values
    axes.fill_between(along, low, high, color=BLUE, alpha=0.2, linewidth=0, label="two standard deviations")
    marks.draw_curve(axes, value, BLUE, joined=True)
    axes.set(xlabel=coordinate, ylabel=name, xlim=marks.extent([along]))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _maps(sheet: Sheet, top: float, samples: Mapping[str, PlotData]) -> None:
    for column, (title, sample) in enumerate(samples.items()):
        (width, height), colours = marks.map_size(sample, 2.7, 2.3), marks.colour_scale([sample])
        left = 0.85 + column * (width + 1)
        axes = sheet.panel(left, top, width, height)
        marks.draw_map(axes, sample, colours)
        marks.frame_map(axes, sample, title, leftmost=not column)
        sheet.colour_bar(left + width + 0.1, top, height, colours)
