"""Recorded cases as frames: the outputs at evenly spaced times, on nodes that stay where they are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import MESH_AXIS, Observations, Signature
from opnet.errors import UserError
from opnet.fields import Points
from opnet.model.cells import CellMesh
from opnet.model.stepper import MOST_WINDOWS
from opnet.numerics.gaps import fill_gaps
from opnet.numerics.pca import blocks
from opnet.numerics.subsample import subsample

FEWEST_FRAMES = 4
#: Printed times may be off by this share of a step, and sensors off their nodes by this share of the box.
JITTER, NEAR = 0.02, 1e-5
#: An input is an earlier frame if it is nearer to the first than this share of the outputs' variation.
ALIKE = 0.7
#: Cases are read this many values at a time, and a statistic takes no more.
BLOCK = 2**21


@dataclass(frozen=True, eq=False)
class Frames:
    """`index`, (frames, nodes), has each value's place among a case's points, or -1 at a skipped time.

    `starts` has, for each output or for none, the input that is its first frame, and where that input holds
    each node's value.
    """

    cases: Observations
    time: int
    start: float
    width: float
    space: Points
    index: Tensor
    starts: Mapping[str, tuple[str, Tensor]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def end(self) -> float:
        return self.start + self.width * (len(self) - 1)

    def values(self, output: str, cases: Tensor | slice = slice(None)) -> Tensor:
        """(cases, frames, nodes), with NaN where nothing was recorded."""
        table = self.cases.values[output][cases].flatten(1)[:, self.index]
        table[:, self.index[:, 0] < 0] = math.nan
        if self.starts and self.index[0, 0] < 0:
            name, order = self.starts[output]
            table[:, 0] = self.cases.inputs[name][cases].reshape(len(table), -1)[:, order]
        return table

    def last_values(self, output: str) -> Tensor:
        """(cases, 1, nodes): the latest that each node has."""
        values = self.values(output)
        latest = values.isfinite().cumsum(1).argmax(1, keepdim=True)
        return values.gather(1, latest)

    def some(self, most: int = BLOCK) -> Tensor:
        """As many cases as hold so many values."""
        return subsample(len(self.cases), max(2, most // self.index.numel()))

    def like(self, start: float) -> Frames:
        """The same from an earlier time on, with nothing recorded before."""
        skipped = self.index.new_full((round((self.start - start) / self.width), self.index.shape[1]), -1)
        return replace(self, start=start, index=torch.cat([skipped, self.index]))

    def coefficients(self, output: str, modes: Tensor, offset: float, scale: float) -> Tensor:
        """(cases, frames, modes), for modes of mean square one. A frame without any value is NaN."""
        found = []
        for cases in torch.arange(len(self.cases)).split(max(1, 4 * BLOCK // self.index.numel())):
            rows = self.values(output, cases).flatten(0, 1)
            gaps, own = rows.isnan(), modes.new_full((len(rows), modes.shape[1]), math.nan)
            present, seen = ~gaps.all(1), ~gaps.all(0)
            if present.any():
                table = rows[present][:, seen] if gaps.any() else rows
                dual = modes / len(modes) if seen.all() else torch.linalg.pinv(modes[seen], rtol=1e-3).T
                filled = fill_gaps(table) if table.isnan().any() else table
                own[present] = torch.cat([some @ dual for some in blocks(filled, offset, scale)])
            found.append(own.unflatten(0, (len(cases), -1)))
        return torch.cat(found)

    def noise(self) -> float:
        """As a share of the outputs' spread. Signal can only add to either estimate, so the lower counts."""
        shares = []
        for output in self.cases.values:
            values = self.values(output, self.some(BLOCK // 8)).double()
            order = min(6, len(self) - 1)
            # The median size of a normal variable is 0.6745 of its deviation.
            differences = values.diff(order, dim=1).abs().nanmedian() / math.comb(2 * order, order) ** 0.5
            rows = values.flatten(0, 1)[subsample(values.shape[:2].numel(), 256)].nan_to_num()
            rows = rows[:, subsample(rows.shape[1], min(64, len(rows) // 2))]
            # The lower quartile of the singular values of noise, by the Marchenko-Pastur law.
            quartile = len(rows) ** 0.5 - 0.45 * rows.shape[1] ** 0.5
            weakest = torch.linalg.svdvals(rows)[3 * rows.shape[1] // 4] / quartile
            spread = float(values[values.isfinite()].std()) or 1.0
            shares.append(min(float(weakest), float(differences.nan_to_num(math.inf)) / 0.6745) / spread)
        return max(shares)


def frames_of(signature: Signature, cases: Observations) -> Frames:
    """Raises `UserError` with the cause, unless a step can be learned from these cases."""
    if "t" not in signature.domain:
        raise UserError("it has no coordinate called t")
    if missing := set(signature.outputs) - set(cases.values):
        raise UserError(f"it has no values of {min(missing)}")
    frames = with_starts(read_frames(cases, list(signature.domain).index("t")), signature)
    if frames.start > (start := signature.domain["t"][0]) + 0.01 * frames.width:
        raise UserError(f"it begins at t = {frames.start:g}, and the domain at {start:g}")
    for name, sensors in signature.sensors.items():
        if "t" in sensors and (len(sensors["t"]) < 2 or sensors["t"] != sorted(sensors["t"])):
            raise UserError(f"the times of the input {name} do not rise")
    return frames


def read_frames(cases: Observations, time: int, width: float | None = None) -> Frames:
    """Raises `UserError` unless the cases are frames. They may be as few as one if their `width` is known."""
    points = cases.points
    if not points.shared:
        raise UserError("its cases do not share their points")
    times, moments = points.coords[time].flatten().double().unique(return_inverse=True)
    if width is None and len(times) < FEWEST_FRAMES:
        raise UserError(f"it has {len(times)} time(s), and a step is learned from {FEWEST_FRAMES} or more")
    span = float(times[-1] - times[0])
    width = width or span / float((times.diff() / times.diff().min()).round().sum())
    places = (times - times[0]) / width
    if (places - places.round()).abs().max() > JITTER or span / width >= 2 * len(times):
        raise UserError("its times are not evenly spaced")
    if span / width >= MOST_WINDOWS - 1:
        raise UserError(f"it has over {MOST_WINDOWS - 1:,} times")
    space, nodes = _space(points, time)
    frame = places.round().long()[moments]
    if points.grid:
        frame = points.along(time, frame).expand(1, *points.shape).flatten()
    index = torch.full((round(span / width) + 1, space.count), -1)
    if len(times) * space.count == points.count:
        index[frame, nodes] = torch.arange(points.count)
    if (index >= 0).sum() != points.count:
        raise UserError("its points are not the same at each time")
    return Frames(cases, time, float(times[0]), width, space, index)


def _space(points: Points, time: int) -> tuple[Points, Tensor]:
    """The distinct places, as a sorted grid if they fill one, and the place of each point."""
    columns = [own[0] for axis, own in enumerate(points.scattered().coords) if axis != time]
    axes, nodes = [], torch.zeros(points.count, dtype=torch.long)
    for column in columns:
        positions, ranks = column.double().unique(return_inverse=True)
        axes.append(positions)
        nodes = (nodes * len(positions) + ranks).unique(return_inverse=True)[1]
    count = int(nodes.max()) + 1
    if math.prod(map(len, axes)) == count:
        return Points(tuple(axes), grid=True), nodes
    cells = None
    if points.cells and time not in points.cells["axes"] and (found := CellMesh.of(points)):
        # Cells name their nodes by number, and the two sides of a cut share their places.
        count = len(points.cells["positions"])
        nodes = found[1].argsort() % count
        cells = points.cells | {"axes": [axis - (axis > time) for axis in points.cells["axes"]]}
    places = [own.new_empty(count).scatter(0, nodes, own).double()[None] for own in columns]
    return Points(tuple(places), False, cells), nodes


def on_nodes(frames: Frames, signature: Signature, name: str) -> Tensor | None:
    """Where an input holds each node's value, if its sensors, apart from any in time, are the nodes."""
    sensors = {axis: at for axis, at in signature.sensors[name].items() if axis != "t"}
    coordinates = [axis for axis in signature.domain if axis != "t"]
    if math.prod(map(len, sensors.values())) != frames.space.count:
        return None
    if not coordinates:
        return torch.zeros(1, dtype=torch.long)
    source = signature.mesh if MESH_AXIS in sensors else sensors
    if set(source) != set(coordinates):
        return None
    columns = [torch.tensor(at, dtype=torch.float64) for at in source.values()]
    if MESH_AXIS not in sensors:
        columns = [own.flatten() for own in torch.meshgrid(*columns, indexing="ij")]
    places = torch.stack([columns[list(source).index(axis)] for axis in coordinates])
    nodes = torch.cat(frames.space.scattered().coords)
    order = _sorting(places)[_sorting(nodes).argsort()]
    spans = nodes.amax(1, keepdim=True) - nodes.amin(1, keepdim=True)
    return order if ((places[:, order] - nodes).abs() <= NEAR * spans).all() else None


def _sorting(places: Tensor) -> Tensor:
    return torch.from_numpy(np.lexsort(places.numpy()))


def with_starts(frames: Frames, signature: Signature) -> Frames:
    """With the inputs that are each output's first frame, or the frame one step before the record."""
    steady = [name for name, sensors in signature.sensors.items() if "t" not in sensors]
    orders = {name: own for name in steady if (own := on_nodes(frames, signature, name)) is not None}
    if not orders or frames.index[1, 0] < 0:
        return frames
    some, earlier = frames.some(), []
    starts: dict[str, tuple[str, Tensor]] = {}
    for output in frames.cases.values:
        values = frames.values(output, some)
        misses = {
            name: _size(frames.cases.inputs[name][some].reshape(len(some), -1)[:, order] - values[:, 0])
            for name, order in orders.items()
        }
        name, spread = min(misses, key=misses.__getitem__), _size(values[:, 0] - values[:, 0].nanmean(0))
        if not misses[name] <= ALIKE * spread or name in (own for own, _ in starts.values()):
            return frames
        starts[output] = name, orders[name]
        # A noisy first frame differs from its input too, but by less than from the next frame.
        one_step = abs(frames.start - frames.width) < JITTER * frames.width
        far = misses[name] > ALIKE * 1.1 * _size(values[:, 1] - values[:, 0])
        earlier.append(misses[name] > NEAR * spread and (one_step or (far and frames.start != 0)))
    frames = replace(frames, starts=starts)
    return frames.like(frames.start - frames.width) if any(earlier) else frames


def _size(values: Tensor) -> float:
    return float(values.double().square().nanmean().sqrt())
