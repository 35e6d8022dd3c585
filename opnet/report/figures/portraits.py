"""A flow's streamlines, the surface of a solid, and the conditions on a mesh's boundary."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, TriMesh
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from matplotlib.tri import Triangulation

from opnet.report.figures import sheet as marks
from opnet.report.figures.scene import PlotData, Solid, Surface
from opnet.report.figures.sheet import GREY, INK, PALETTE, Sheet

#: The side of a solid's panel and the gap between streamlines, in inches.
SIDE, GAP = 2.9, 0.11
#: Below this share of the highest speed, the fluid is at rest.
STILL = 1e-5


def flow(caption: str, speed: PlotData, across: PlotData, up: PlotData) -> bytes:
    width, height = marks.map_size(speed, 8, 4)
    sheet, colours = Sheet(max(width + 1.8, 5), height + 1.05), marks.colour_scale([speed])
    sheet.heading(0.75, 0.3, f"Speed and streamlines, {caption}")
    axes = sheet.panel(0.75, 0.5, width, height)
    marks.draw_map(axes, speed, colours)
    # matplotlib starts its lines on a grid of 30 cells for each unit of density.
    density = max(width / 3, height) / (30 * GAP), height / (30 * GAP)
    # At a wall, rounding alone would give a direction.
    moving = [
        np.where(speed.values > STILL * colours.get_clim()[1], own.values, np.nan).T for own in (across, up)
    ]
    (x, y), (u, v) = speed.coords.values(), moving
    axes.streamplot(x, y, u, v, density=density, color="white", linewidth=0.6, arrowsize=0.6)
    marks.frame_map(axes, speed, "", leftmost=True)
    sheet.colour_bar(width + 0.85, 0.5, height, colours)
    return sheet.png()


def solids(caption: str, shown: list[Solid]) -> bytes:
    width, height = marks.map_size(shown[0].section, SIDE, SIDE - 0.4)
    sheet = Sheet(2 * SIDE + width + 2.3, (SIDE + 0.7) * len(shown))
    for row, solid in enumerate(shown):
        top, left = (SIDE + 0.7) * row + 0.6, 2 * SIDE + 1.3
        colours = marks.colour_scale([solid.section, *solid.surfaces.values()])
        sheet.heading(0.3, top - 0.32, f"{solid.output}, {caption}")
        for column, (title, surface) in enumerate(solid.surfaces.items()):
            axes = sheet.panel(0.3 + (SIDE + 0.1) * column, top, SIDE, SIDE)
            draw_surface(axes, surface, colours.to_rgba(surface.values), title, solid.coordinates)
        axes = sheet.panel(left, top, width, height)
        marks.draw_map(axes, solid.section, colours)
        marks.frame_map(axes, solid.section, solid.place, leftmost=True)
        sheet.colour_bar(left + width + 0.1, top, max(height, 1), colours)
    return sheet.png()


def draw_surface(axes: Axes, surface: Surface, colours: np.ndarray, title: str, names: Sequence[str]) -> None:
    triangles = TriMesh(Triangulation(surface.points[:, 0], surface.points[:, 1], surface.triangles))
    triangles.set_facecolor(colours[:, :3] * surface.light[:, None])  # type: ignore[arg-type]
    axes.add_collection(triangles, autolim=False)
    low, high = surface.points.min(0), surface.points.max(0)
    (x, y), reach = (low + high) / 2, 0.56 * (high - low).max()
    axes.set(title=title, xlim=(x - reach, x + reach), ylim=(y - reach, y + reach))
    axes.set_axis_off()
    for name, direction in zip(names, surface.directions, strict=True):
        arrow = {"arrowstyle": "<-", "color": INK, "shrinkA": 0, "shrinkB": 0}
        tip = tuple(0.05 + 0.1 * direction)
        axes.annotate(name, (0.05, 0.05), tip, "axes fraction", arrowprops=arrow, ha="center", va="center")


def conditions_in_plane(
    edges: np.ndarray, outline: np.ndarray, groups: np.ndarray, labels: list[str], names: Sequence[str]
) -> bytes:
    """`edges` are the mesh's, and each facet of the `outline` is in one of the `groups`."""
    low, high = outline.min((0, 1)), outline.max((0, 1))
    ends = np.stack([low - 0.02 * (high - low), high + 0.02 * (high - low)], axis=1)
    box = PlotData(dict(zip(names, ends, strict=True)), np.zeros((2, 2)), True)
    width, height = marks.map_size(box, 8, 5)
    sheet = _with_legend(max(width + 1.1, 8), height + 0.9, labels)
    axes = sheet.panel(0.8, 0.3, width, height)
    marks.frame_map(axes, box, "", leftmost=True)
    axes.set_facecolor("white")
    axes.add_collection(LineCollection(list(edges), colors=GREY, linewidths=0.4))
    axes.add_collection(
        LineCollection(list(outline), colors=_colours(groups), linewidths=3, capstyle="round")
    )
    return sheet.png()


def conditions_on_solid(surfaces: dict[str, Surface], labels: list[str], names: Sequence[str]) -> bytes:
    """The surfaces' values are the numbers of the labels."""
    sheet = _with_legend(8.6, 4.6, labels)
    for column, (title, surface) in enumerate(surfaces.items()):
        axes = sheet.panel(0.3 + 4.1 * column, 0.4, 4, 4)
        draw_surface(axes, surface, _colours(surface.values), title, names)
    return sheet.png()


def _colours(groups: np.ndarray) -> np.ndarray:
    return to_rgba_array(PALETTE)[groups % len(PALETTE)]


def _with_legend(width: float, height: float, labels: list[str]) -> Sheet:
    sheet = Sheet(width, height + 0.21 * len(labels) + 0.2)
    keys = [Patch(color=colour) for colour in _colours(np.arange(len(labels)))]
    sheet.figure.legend(keys, labels, loc="lower left", bbox_to_anchor=(0.03, 0))
    return sheet
