"""Cutting a case down to what fits on a page: two coordinates, or one frame of an animation."""

from dataclasses import replace

import numpy as np

from opnet.report.figures.scene import PlotData, View

FRAMES = 20


def _hidden(sample: PlotData) -> list[str]:
    """The coordinates to hold fixed so that two are left: time first, then the last ones."""
    order = sorted(sample.coords, key=lambda name: name == "t")
    return order[2:][::-1]


def flatten(view: View) -> View:
    """At most two coordinates: the last time and the middle of the others."""
    for name in _hidden(view.prediction):
        stops = (view.truth or view.prediction).stops(name, 3)
        view = view.cut(name, stops[-1] if name == "t" else stops[len(stops) // 2])
    return view


def frames(views: list[View]) -> dict[float, list[View]]:
    first = views[0].truth or views[0].prediction
    if "t" not in first.coords:
        return {}
    views = [replace(view, caption="") for view in views]
    if len(first.coords) == 1:
        times = np.linspace(first.coords["t"].min(), first.coords["t"].max(), FRAMES)
        return {time: [_until(view, time) for view in views] for time in times}
    times = first.stops("t", FRAMES)
    return {time: [flatten(view.cut("t", time, 1 / len(times))) for view in views] for time in times}


def _until(view: View, time: float) -> View:
    """A curve in time, with the prediction drawn only so far."""
    curve = view.prediction
    so_far = replace(curve, values=np.where(curve.coords["t"] <= time, curve.values, np.nan))
    return replace(view, prediction=so_far, caption=f"t = {time:.3g}")


def through_peak(mode: PlotData) -> PlotData:
    """A section of at most two coordinates, through the peak because the middle is often a node."""
    for name in _hidden(mode):
        peak = np.unravel_index(np.nanargmax(np.abs(mode.values)), mode.values.shape)
        mode = mode.cut(name, mode.coords[name][peak[list(mode.coords).index(name) if mode.grid else 0]])
    return mode
