"""What the figures show, as small arrays that pass from the training process to the drawing one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


def evenly(count: int, at_most: int) -> np.ndarray:
    """Indices spread over `count` items, the first and the last among them."""
    return np.linspace(0, count - 1, min(count, at_most)).round().astype(int)


def levels(positions: np.ndarray) -> np.ndarray | None:
    """The few values that scattered points share, such as the times at which a mesh was saved."""
    distinct = np.unique(positions)
    return distinct if 4 * len(distinct) <= len(positions) else None


@dataclass(frozen=True)
class PlotData:
    """Values on a grid of ascending axes, or at a list of points.

    A plane shape may have an `outline`, (facets, points of one, 2), which runs with the shape on its left.
    """

    coords: dict[str, np.ndarray]
    values: np.ndarray
    grid: bool
    outline: np.ndarray | None = None

    def cut(self, name: str, position: float, thickness: float = 0.25) -> PlotData:
        """The section nearest to a position. Points that share no levels give a slab of the span."""
        along = self.coords[name]
        others = {other: axis for other, axis in self.coords.items() if other != name}
        distance = np.abs(along - position)
        if self.grid:
            values = self.values.take(distance.argmin(), list(self.coords).index(name))
            return replace(self, coords=others, values=values)
        if not len(along):
            return replace(self, coords=others)
        reach = 0 if levels(along) is not None else thickness * np.ptp(along) / 2
        near = distance <= max(distance.min(), reach)
        return PlotData({other: axis[near] for other, axis in others.items()}, self.values[near], False)

    def stops(self, name: str, at_most: int) -> np.ndarray:
        """Positions along a coordinate at which there is a section to show."""
        along = self.coords[name]
        distinct = along if self.grid else levels(along)
        if distinct is None:
            return np.linspace(along.min(), along.max(), at_most)
        return distinct[evenly(len(distinct), at_most)]


@dataclass(frozen=True)
class View:
    """One output of one case. `truth` and `error` are None where nothing was observed."""

    output: str
    caption: str
    prediction: PlotData
    truth: PlotData | None = None
    error: PlotData | None = None

    def cut(self, name: str, position: float, thickness: float = 0.25) -> View:
        def section(sample: PlotData | None) -> Any:
            return sample and sample.cut(name, position, thickness)

        caption = f"{self.caption}, {name} = {position:.3g}".removeprefix(", ")
        return View(self.output, caption, section(self.prediction), section(self.truth), section(self.error))


@dataclass(frozen=True)
class Spectrum:
    """One output's singular values over some cases, and the leading modes that go with them."""

    output: str
    p: int | None
    """None if the trunk has no fixed basis."""
    cases: int
    learned: np.ndarray
    truth: np.ndarray | None
    modes: list[PlotData]


@dataclass(frozen=True)
class Surface:
    """A solid as it lies on the page. `values` and `light` are at its `points`, which `triangles` join."""

    points: np.ndarray
    triangles: np.ndarray
    values: np.ndarray
    light: np.ndarray
    directions: np.ndarray
    """Those of the three axes."""


@dataclass(frozen=True)
class Solid:
    """One output in three dimensions: its surface from each viewpoint, and its section at some `place`."""

    output: str
    surfaces: dict[str, Surface]
    place: str
    section: PlotData
    coordinates: list[str]


@dataclass(frozen=True)
class Scene:
    views: list[list[View]]
    """For each output, a view of each case shown. Outputs without coordinates have one view of all cases."""
    frames: dict[float, list[View]]
    """For each time of the animation, a view of each output."""
    spectra: list[Spectrum]
    by_time: dict[str, Any] | None
    record_end: float | None
    caption: str = ""
    """That of the case in `flow`, which has the speed and its two components, and in `solids`."""
    flow: list[PlotData] = field(default_factory=list)
    solids: list[Solid] = field(default_factory=list)
    functions: dict[str, Any] = field(default_factory=dict)
    """The tables of the fitted functions."""
