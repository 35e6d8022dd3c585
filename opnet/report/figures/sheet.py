"""The look that all charts share, and the marks that they are made of.

Panels are placed by arithmetic and pyplot is never imported: layout engines would double the drawing time.
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterable
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import PcolorImage
from matplotlib.path import Path
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

from opnet.report.figures.scene import PlotData, Surface, evenly
from opnet.report.wording import percent

BLUE, ORANGE, GREY, INK = "#1f63b5", "#d9631e", "#b4b9c0", "#33373d"
PALETTE = [BLUE, ORANGE, "#2e9169", "#8e5bb5", "#c9a227", "#c2436e", "#3aa6c4", INK]
MARKERS = "os^Dv<>p"
MOST_DOTS = 6000

STYLE = {
    # Users' names are text, whatever `$` they hold.
    "text.parse_math": False,
    "font.size": 9,
    "figure.dpi": 100,
    "axes.titlesize": 9.5,
    # A fixed height spares matplotlib from measuring every tick to place a title.
    "axes.titley": 1.0,
    "axes.edgecolor": "#8a9099",
    "axes.formatter.limits": (-3, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


#: A box that is longer than this for its width is stretched in a figure.
SLIVER = 8


def style() -> Any:
    """A context in which to draw, whatever the user's own matplotlib settings are."""
    return matplotlib.style.context(STYLE, after_reset=True)


class Sheet:
    """A figure on which panels are placed in inches from the top left."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self.figure = Figure(figsize=(width, height))
        self.canvas = FigureCanvasAgg(self.figure)

    def panel(self, left: float, top: float, width: float, height: float) -> Axes:
        bottom = self.height - top - height
        axes = self.figure.add_axes(
            (left / self.width, bottom / self.height, width / self.width, height / self.height)
        )
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        return axes

    def heading(self, left: float, top: float, text: str, room: float = math.inf) -> Artist:
        """One that would pass `room` inches, or the sheet's edge, is broken at a comma, and set smaller."""
        label = self.figure.text(left / self.width, 1 - top / self.height, text, size=10.5, weight="bold")
        pixels = min(room, self.width - left - 0.05) * self.figure.dpi
        if label.get_window_extent().width > pixels:
            cut = text.rfind(", ", 0, round(0.75 * len(text)))
            label.set(text=text if cut < 0 else f"{text[:cut]},\n{text[cut + 2 :]}", size=9)
            label.set_fontsize(9 * min(1, 0.95 * pixels / label.get_window_extent().width))
        return label

    def colour_bar(self, left: float, top: float, height: float, colours: ScalarMappable) -> None:
        """A strip of pixels with a few labels, which costs a fraction of what a panel would."""
        low, high = colours.get_clim()
        dpi = self.figure.dpi
        ramp = np.linspace(high, low, round(height * dpi))[:, None].repeat(11, axis=1)
        self.figure.figimage(
            colours.to_rgba(ramp, bytes=True), round(left * dpi), round((self.height - top - height) * dpi)
        )
        for tick in MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high):
            if low <= tick <= high:
                level = 1 - (top + height * (high - tick) / (high - low)) / self.height
                self.figure.text((left + 0.15) / self.width, level, plain(tick), va="center")

    def pixels(self) -> Image.Image:
        """What has been drawn so far."""
        return Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")

    def png(self) -> bytes:
        self.canvas.draw()
        encoded = io.BytesIO()
        self.pixels().save(encoded, "PNG", compress_level=2)
        return encoded.getvalue()


def plain(value: float, _: object = None) -> str:
    """A tick's label, complete in itself: a factor shared by the axis is easily overlooked."""
    return f"{value + 0:.6g}"


def extent(arrays: Iterable[np.ndarray]) -> tuple[float, float]:
    """The lowest and highest finite value, moved apart if they are the same."""
    values = np.concatenate([array[np.isfinite(array)] for array in arrays])
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    margin = 0 if high > low else 0.1 * abs(high) or 1
    return float(low - margin), float(high + margin)


def colour_scale(samples: Iterable[PlotData | Surface], signed: bool = False) -> ScalarMappable:
    """Blue to red about zero for values that take both signs, and dark to light for others."""
    low, high = extent(sample.values for sample in samples)
    reach = max(-low, high)
    if signed or min(-low, high) > 0.1 * reach:
        return ScalarMappable(Normalize(-reach, reach), "RdBu_r")
    return ScalarMappable(Normalize(low, high), "viridis")


def logarithmic(axis: Axis, as_percent: bool = True) -> None:
    """Call once the data is drawn, since the ticks depend on its range."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    low, high = sorted(axis.get_view_interval())
    if high < 6 * low:
        middle = (low * high) ** 0.5
        axis.set_view_interval(middle / 2.5, middle * 2.5, ignore=True)
    axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5), numticks=9))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: percent(value) if as_percent else plain(value)))


def plane(sample: PlotData) -> list[str]:
    """The names of the horizontal and the vertical coordinate. Time runs to the right."""
    return sorted(sample.coords, key=lambda name: name != "t")


def frame_map(axes: Axes, sample: PlotData, title: str, leftmost: bool) -> None:
    across, up = plane(sample)
    axes.set(title=title, xlabel=across, ylabel=up if leftmost else "")
    if not leftmost:
        axes.set_yticks([])
    axes.set(xlim=extent([sample.coords[across]]), ylim=extent([sample.coords[up]]), facecolor="#e3e5e8")


def map_size(sample: PlotData, width: float, height: float) -> tuple[float, float]:
    """The largest panel within these bounds that keeps a shape in space true, unless it is a sliver."""
    across, up = (np.ptp(extent([sample.coords[name]])) for name in plane(sample))
    if "t" in sample.coords or not 1 / SLIVER < across / up < SLIVER:
        return width, height
    scale = min(width / across, height / up)
    return scale * across, scale * up


def draw_map(axes: Axes, sample: PlotData, colours: ScalarMappable) -> Artist:
    """Values over two coordinates: cells on a grid, and dots elsewhere, so that nothing is made up."""
    names = plane(sample)
    across, up = (sample.coords[name] for name in names)
    if sample.grid:
        rows = sample.values.T if names == list(sample.coords) else sample.values
        rows = rows if sample.outline is None else _widened(rows)
        cells = PcolorImage(
            axes, _edges(across), _edges(up), rows, cmap=colours.cmap, norm=Normalize(*colours.get_clim())
        )
        axes.add_image(cells)
        if sample.outline is not None:
            cells.set_clip_path(_filled(sample.outline), axes.transData)
        return cells
    shown = evenly(len(across), MOST_DOTS)
    area = float(np.clip(0.6 * axes.bbox.width * axes.bbox.height / max(len(shown), 1), 4, 36))
    return axes.scatter(across[shown], up[shown], area, colours.to_rgba(sample.values[shown]), linewidths=0)


def _widened(rows: np.ndarray) -> np.ndarray:
    """Empty cells take a neighbour's value, so that the colour reaches the outline that cuts them."""
    for _ in range(2):
        padded = np.pad(rows, 1, mode="edge")
        for beside in (padded[2:, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[1:-1, :-2]):
            rows = np.where(np.isnan(rows), beside, rows)
    return rows


def _filled(outline: np.ndarray) -> Path:
    """Each facet is joined to one centre. These wedges add up to the shape, whatever their order."""
    centres = np.broadcast_to(outline.mean((0, 1)), (len(outline), 1, 2))
    return Path(np.concatenate([centres, outline], axis=1).reshape(-1, 2))


def _edges(centres: np.ndarray) -> np.ndarray:
    padded = np.pad(centres, 1, mode="reflect", reflect_type="odd")
    return (padded[1:] + padded[:-1]) / 2


def draw_curve(axes: Axes, sample: PlotData, colour: str, width: float = 1.4, joined: bool = False) -> Artist:
    """Values over one coordinate: a line on a grid without gaps, and dots elsewhere."""
    (along,) = sample.coords.values()
    if sample.grid and (joined or np.isfinite(sample.values).all()):
        return axes.plot(along, sample.values, color=colour, linewidth=width)[0]
    return axes.plot(along, sample.values, "o", color=colour, markersize=2 + width, markeredgewidth=0)[0]


def mark_record_end(axes: Axes, record_end: float | None, labelled: bool = False) -> None:
    """On a panel whose horizontal coordinate is time."""
    start, end = axes.get_xlim()
    if record_end is None or not start < record_end < end:
        return
    axes.axvline(record_end, color=INK, linewidth=0.9, linestyle=(0, (4, 3)))
    if labelled:
        place = axes.get_xaxis_transform()
        axes.text(record_end, 1.01, "record ends", transform=place, ha="center", va="bottom", size=8.5)
