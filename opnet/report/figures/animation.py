"""One case through time, as a GIF. The axes are drawn once, and each frame adds only what moves."""

from __future__ import annotations

import io
from collections.abc import Callable

import numpy as np
from matplotlib.artist import Artist
from PIL import Image

from opnet.report.figures import sheet as marks
from opnet.report.figures.scene import View
from opnet.report.figures.sheet import Sheet
from opnet.report.figures.stills import draw_comparison, name_comparison

LOOP_MILLISECONDS = 3000

Mover = Callable[[View], list[Artist]]
"""Adds one output's moving parts to its panels."""


def animation(frames: dict[float, list[View]], record_end: float | None) -> bytes:
    outputs = list(zip(*frames.values(), strict=True))
    first = outputs[0][0]
    if len(first.prediction.coords) == 2:
        width, height = marks.map_size(first.prediction, 2.6, 2.2)
        columns, pitch = 2 if first.truth else 1, height + 0.8
        sheet = Sheet(max(4, 1.5 + (width + 0.35) * columns), 0.3 + pitch * len(outputs))
        movers = [_maps(sheet, 0.65 + pitch * row, width, height, views) for row, views in enumerate(outputs)]
    else:
        sheet = Sheet(6.2, 0.35 + 2.8 * len(outputs))
        movers = [_curves(sheet, 0.5 + 2.8 * row, views, record_end) for row, views in enumerate(outputs)]
    sheet.canvas.draw()
    background = sheet.canvas.copy_from_bbox(sheet.figure.bbox)

    pictures = []
    for time, views in frames.items():
        sheet.canvas.restore_region(background)
        moving = [artist for mover, view in zip(movers, views, strict=True) for artist in mover(view)]
        beyond = record_end is not None and time > record_end + 1e-6 * abs(record_end)
        heading = sheet.heading(0.8, 0.3, views[0].caption + ("  (beyond the record)" if beyond else ""))
        for artist in [*moving, heading]:
            sheet.figure.draw_artist(artist)
            artist.remove()
        pictures.append(sheet.pixels())
    return _gif(pictures)


def _curves(sheet: Sheet, top: float, views: tuple[View, ...], record_end: float | None) -> Mover:
    axes = sheet.panel(0.8, top, 5.1, 2.15)
    samples = [sample for view in views for sample in (view.truth, view.prediction) if sample]
    (coordinate,) = samples[0].coords
    low, high = marks.extent(sample.values for sample in samples)
    # A prediction that blows up may leave the panel, so that the truth is not pressed flat.
    floor, ceiling = marks.extent((view.truth or view.prediction).values for view in views)
    low, high = max(low, 2 * floor - ceiling), min(high, 2 * ceiling - floor)
    low, high = marks.extent([np.array([low, high])])
    margin = 0.05 * (high - low)
    axes.set(xlabel=coordinate, xlim=marks.extent(sample.coords[coordinate] for sample in samples))
    axes.set(ylabel=views[0].output, ylim=(low - margin, high + margin))
    examples = draw_comparison(axes, views[0])
    name_comparison(axes, views[0])
    for line in examples:
        line.remove()
    if coordinate == "t":
        marks.mark_record_end(axes, record_end)
    return lambda view: draw_comparison(axes, view)


def _maps(sheet: Sheet, top: float, width: float, height: float, views: tuple[View, ...]) -> Mover:
    colours = marks.colour_scale(view.truth or view.prediction for view in views)
    panels = {}
    for column, part in enumerate(["truth", "prediction"] if views[0].truth else ["prediction"]):
        axes = panels[part] = sheet.panel(0.8 + (width + 0.35) * column, top, width, height)
        marks.frame_map(axes, views[-1].prediction, f"{views[0].output}, {part}", leftmost=not column)
    sheet.colour_bar(0.55 + (width + 0.35) * len(panels), top, height, colours)
    return lambda view: [marks.draw_map(axes, getattr(view, part), colours) for part, axes in panels.items()]


def _gif(pictures: list[Image.Image]) -> bytes:
    # One palette for all frames is quicker than one each, and does not flicker.
    palette = pictures[-1].quantize(method=Image.Quantize.MAXCOVERAGE)
    first, *rest = (picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in pictures)
    # Pillow matches colours only roughly, which would leave the paper off-white.
    colours, paper = first.getpalette() or [], 3 * first.tobytes()[0]
    colours[paper : paper + 3] = 255, 255, 255
    for picture in (first, *rest):
        picture.putpalette(colours)
    encoded = io.BytesIO()
    pause = min(500, LOOP_MILLISECONDS // len(pictures))
    first.save(encoded, "GIF", save_all=True, append_images=rest, duration=pause, loop=0, optimize=False)
    return encoded.getvalue()
