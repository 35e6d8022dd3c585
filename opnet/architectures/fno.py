"""A Fourier neural operator (Li et al., 2021) as the branch, and interpolation on its grid as the trunk.

The grid spans the coordinates of the inputs. Along any other, such as time, each feature is a channel. The
trunk's derivatives are exact, so the equations can be in the loss (Li et al., 2024).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opnet.architectures.network import Network
from opnet.config.choices import Choices
from opnet.data.cases import Observations, Signature
from opnet.data.positions import DEGREE, covers, same_positions
from opnet.errors import UserError
from opnet.fields import Points
from opnet.fit.plan import DataFit, Plan
from opnet.model import features
from opnet.model.fourier import MOST_MODES, FourierNetwork
from opnet.model.on_grid import Carried, GridBranch, GridEncoder, GridSeries
from opnet.model.operator import Operator
from opnet.model.waves import SPLINE_DEGREE, Features, Ring, Spline
from opnet.numerics.periodicity import period_of
from opnet.numerics.splines import interpolate
from opnet.numerics.subsample import subsample
from opnet.planning import axes
from opnet.planning.facts import Facts
from opnet.planning.grids import MOST_CHANNELS, obstacle, spanned, worth_a_grid
from opnet.planning.model import Candidate, Contest, stored_cases_suffice
from opnet.planning.needs import record_survey
from opnet.planning.physics import Shape
from opnet.planning.recipes import Schedule

#: By the number of axes: the most points along each. Finer data is projected on such a grid.
MOST_POINTS = {1: 256, 2: 64, 3: 20}
#: Likewise the bands of a filter. On one axis they cost little, and let each long wave have its own.
BANDS = {1: 24, 2: 8, 3: 6}
#: Without stored points to go by, an axis has so many points for each polynomial that resolves the solution.
POINTS_A_TERM = 2
#: A batch has about so many grid points, within limits on its cases.
BATCH_POINTS, FEWEST_A_STEP, MOST_A_STEP = 4096, 4, 16
#: The grid points of all steps together, each step counting for some more; and the limits on the steps.
BUDGET, STEP_OVERHEAD, FEWEST_STEPS, MOST_STEPS = 6.5e6, 1000, 1000, 3000
#: Its whole schedule seldom divides the error of a trial by more than this.
MOST_GAIN = 5
#: On one axis, a closed-form fit that is this good takes a tenth of its time, and is seldom beaten.
FLOOR_ON_A_LINE = 1e-2
#: Scales and symmetries are read off so many values.
MOST_EXAMPLE_VALUES = 2**21
#: Positive numbers whose largest is so many times their least are read by their logarithms.
WIDE_RANGE = 30
#: Cases look alike in a mirror if their means and spreads agree to so many standard errors.
STANDARD_ERRORS = 3


class Line(NamedTuple):
    """One axis of the grid. Without a `period` it ends in walls."""

    positions: Tensor
    period: float | None

    def cardinal(self, degree: int = DEGREE) -> Features:
        if self.period is None:
            return Spline(self.positions.tolist(), degree)
        return Ring(float(self.positions[0]), self.period, len(self.positions))

    def table(self, sensors: Sequence[float]) -> Tensor:
        """What carries values from the sensors to here: interpolation, or least squares if they are more."""
        at = np.array(sensors)
        if len(at) > len(self.positions):
            return torch.linalg.pinv(self.cardinal()(torch.from_numpy(at), 0), rtol=1e-2)
        wanted = self.positions.numpy().clip(at.min(), at.max())
        return interpolate(torch.eye(len(at), dtype=torch.float64), at, wanted, DEGREE).T


class Fno(Network):
    name, rank, floor, layout, affine, takes_shapes = "fno", 40, 2e-3, "jittered", False, False

    def __init__(self, choices: Choices, facts: Facts) -> None:
        super().__init__(choices, facts)
        if lacking := obstacle(facts.signature):
            raise UserError(f"model=fno needs {lacking}. Use model=auto.")
        if len(spanned(facts.signature)) == 1:
            self.floor = FLOOR_ON_A_LINE

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        if stored_cases_suffice(choices, facts) and worth_a_grid(choices, facts):
            return "there are many cases, and their inputs lie on the outputs' grid"
        return None

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        for candidate in super().candidates(contest):
            yield replace(candidate, gain=MOST_GAIN, any_grid=True)

    def record_points(self) -> Points | None:
        """Along the grid, enough even points that nothing can hide between them."""
        if (points := super().record_points()) is None:
            return None
        signature = self.facts.signature
        coords = [
            _even(ends, POINTS_A_TERM * len(x), False).positions if name in spanned(signature) else x
            for (name, ends), x in zip(signature.domain.items(), points.coords, strict=True)
        ]
        return Points(tuple(coords), grid=True) if record_survey(self.choices, self.facts) else points

    def build_operator(self) -> tuple[Operator, Shape]:
        choices, needs, signature = self.choices, self.needs, self.facts.signature
        self.grid = grid = self._grid()
        encoder = _encoder(signature, needs.examples, grid)
        trunks, wrapped, offsets, scales, shapes = {}, set(), {}, {}, []
        for name in signature.outputs:
            along = [self._features(axis) for axis in axes.axes_of(signature, needs, name, True, True)]
            series = GridSeries(along)
            shapes.append(series.shape)
            wrapped |= {(name, axis) for axis, own in enumerate(along) if own.periodic}
            trunks[name] = axes.enveloped(series, along, signature, needs, name, True)
            offsets[name], scales[name] = self.level_and_scale(name)
        self.points = math.prod(len(line.positions) for line in grid.values())
        outputs = sum(trunk.size for trunk in trunks.values()) // self.points
        network = FourierNetwork(
            [line.positions for line in grid.values()],
            [line.period for line in grid.values()],
            encoder.size + 1,
            outputs,
            self.width(16 if max(outputs, encoder.size) <= 8 else 32),
            self.depth(5),
            choices.pick("model.modes", MOST_MODES[len(grid)], "the most whole waves along an axis"),
            BANDS[len(grid)],
        )
        along_grid = [list(signature.domain).index(name) for name in grid]
        branch = GridBranch(network, shapes, along_grid, self._views(encoder))
        return Operator(encoder, branch, trunks, offsets, scales), Shape(self.layout, False, 0, wrapped)

    def _grid(self) -> dict[str, Line]:
        names = spanned(self.facts.signature)
        most = self.choices.pick("model.grid", MOST_POINTS[len(names)], "the most points along an axis")
        grid = {name: self._stored_line(name, most) or self._even_line(name, most) for name in names}
        for name, line in grid.items():
            ends = "walls" if line.period is None else f"period {line.period:.6g}"
            self.choices.note(f"grid in {name}", f"{len(line.positions)} points", ends)
        return grid

    def _recorded(self) -> dict[str, Tensor]:
        """Some cases of each output, if the model learns from data alone and that is a stored grid."""
        records = self.needs.records
        if self.needs.weights.physics or not self.facts.stored:
            return {}
        return {name: _some(record.values) for name, record in records.items() if record.points.grid}

    def _stored_line(self, name: str, most: int) -> Line | None:
        """The data's own points, or even ones over the same stretch if those are too many."""
        if not (recorded := self._recorded()):
            return None
        signature = self.facts.signature
        axis = list(signature.domain).index(name)
        stored = next(iter(self.needs.records.values())).points.coords[axis].double()
        positions, order = stored.sort()
        if len(positions.unique()) < max(2, len(positions)) or not covers(positions, signature.domain[name]):
            return None
        fields = [values.movedim(1 + axis, -1)[..., order] for values in recorded.values()]
        for own, sensors in signature.sensors.items():
            if name in sensors and same_positions(np.array(sensors[name]), stored.numpy()):
                along = 1 + list(sensors).index(name)
                fields.append(_some(self.needs.examples[own]).movedim(along, -1)[..., order])
        period = period_of(positions, fields) if name != "t" else None
        low, high = float(positions[0]), float(positions[-1])
        if period is not None:
            return _even((low, low + period), min(most, round(period / float(positions.diff().mean()))), True)
        return Line(positions, None) if len(positions) <= most else _even((low, high), most, False)

    def _even_line(self, name: str, most: int) -> Line:
        signature, needs = self.facts.signature, self.needs
        axis = list(signature.domain).index(name)
        periodic = all((output, axis) in needs.constraints.periodic for output in signature.outputs)
        count = self.choices.peek("model.grid") or min(
            most, POINTS_A_TERM * sum(needs.partitions[axis].terms)
        )
        return _even(signature.domain[name], count, periodic)

    def _features(self, axis: features.Axis) -> Features:
        line = self.grid.get(axis.name) or self._stored_line(axis.name, MOST_CHANNELS)
        if line is None:
            return features.chebyshev(axis)
        return line.cardinal(DEGREE if self._recorded() else SPLINE_DEGREE)

    def _views(self, encoder: GridEncoder) -> Tensor:
        """The mirror images and rotations of the walled axes under which the stored cases look alike."""
        signature, fields = self.facts.signature, []
        if recorded := self._recorded():
            points = next(iter(self.needs.records.values())).points
            stored = {name: x.tolist() for name, x in zip(signature.domain, points.coords, strict=True)}
            fields = [_carried(stored, self.grid)(values.double()) for values in recorded.values()]
            fields.append(encoder({name: _some(own).double() for name, own in self.needs.examples.items()}))
        views = [
            order
            for order in _symmetries(list(self.grid.values()))
            if fields and all(_look_alike(own.flatten(2), order) for own in fields)
        ]
        self.choices.note("symmetries", len(views), "mirror images and rotations that the cases seem to have")
        return torch.stack(views) if views else torch.zeros(0, self.points, dtype=torch.long)

    def with_recipe(self, plan: Plan, operator: Operator, train: Observations | None) -> Plan:
        self.batch = min(max(BATCH_POINTS // self.points, FEWEST_A_STEP), MOST_A_STEP)
        if plan.data and train:
            most = 8 * BATCH_POINTS if train.points.grid else BATCH_POINTS // 8
            points = most if train.points.count > most else None
            # Beside the equations' squared residuals, the data's error must be squared too.
            fit = DataFit(plan.data.weight, plan.data.scales, self.batch, points, relative=not plan.physics)
            plan = replace(plan, data=fit)
        if plan.equations:
            cases = self.choices.pick("loss.cases", self.batch, "fresh inputs a step")
            plan = replace(plan, equations=replace(plan.equations, cases=cases))
        return super().with_recipe(plan, operator, train)

    def schedule(self, plan: Plan, operator: Operator, train: Observations | None) -> Schedule:
        steps = 100 * round(BUDGET / (STEP_OVERHEAD + self.batch * self.points) / 100)
        heavy = self.batch * self.points >= BATCH_POINTS
        return Schedule(
            min(max(steps, FEWEST_STEPS), MOST_STEPS), 1e-2, 6, heavy, {"refresh": 20}, linear=True
        )


def _even(ends: Sequence[float], count: int, periodic: bool) -> Line:
    low, high = ends
    positions = torch.linspace(low, high, count + periodic, dtype=torch.float64)
    return Line(positions[:count], high - low if periodic else None)


def _some(values: Tensor) -> Tensor:
    return values[subsample(len(values), max(16, MOST_EXAMPLE_VALUES // values[0].numel()))]


def _carried(sensors: Mapping[str, Sequence[float]], grid: Mapping[str, Line]) -> Carried:
    order = [name for name in sensors if name not in grid] + [name for name in grid if name in sensors]
    tables = [
        line.table(sensors[name])
        if len(sensors.get(name, ())) > 1
        else torch.ones_like(line.positions)[:, None]
        for name, line in grid.items()
    ]
    return Carried([1 + list(sensors).index(name) for name in order], tables)


def _encoder(signature: Signature, examples: Mapping[str, Tensor], grid: Mapping[str, Line]) -> GridEncoder:
    carried = {name: _carried(sensors, grid) for name, sensors in signature.sensors.items()}
    logarithmic = [
        name
        for name, values in examples.items()
        if not signature.sensors[name].keys() & grid.keys()
        and values.min() > 0
        and (values.amax(0) > WIDE_RANGE * values.amin(0)).any()
    ]
    fixed = _places_on_rings(list(grid.values()))
    count = min(len(values) for values in examples.values())
    some = subsample(count, max(16, MOST_EXAMPLE_VALUES // (len(examples) * math.prod(fixed.shape[1:]))))
    unscaled = GridEncoder(carried, logarithmic, torch.zeros(1), torch.ones(1), fixed[:0])
    values = unscaled({name: own[some].double() for name, own in examples.items()})
    spread, mean = torch.std_mean(values, (0, *range(2, values.ndim)), keepdim=True)
    spread = torch.where(spread > 1e-9 * mean.abs(), spread, 1)
    return GridEncoder(carried, logarithmic, mean[0], spread[0], fixed)


def _places_on_rings(lines: Sequence[Line]) -> Tensor:
    """Channels by which the network can tell places on a periodic axis apart, as a fixed source needs."""
    places = torch.meshgrid(*(line.positions for line in lines), indexing="ij")
    phases = [2 * math.pi / line.period * x for line, x in zip(lines, places, strict=True) if line.period]
    waves = [wave(phase) for phase in phases for wave in (torch.cos, torch.sin)]
    return torch.stack(waves) if waves else places[0].new_zeros(0, *places[0].shape)


def _symmetries(lines: Sequence[Line]) -> Iterator[Tensor]:
    """The order of the points after each way to mirror the walled axes and swap those of one length."""
    shape = [len(line.positions) for line in lines]
    places = torch.arange(math.prod(shape)).view(shape)
    walled = [axis for axis, line in enumerate(lines) if line.period is None]
    for swapped in itertools.permutations(walled):
        for mirrored in itertools.product([False, True], repeat=len(walled)):
            view = places.movedim(walled, swapped).flip(list(itertools.compress(walled, mirrored)))
            if view.shape == places.shape and not torch.equal(view, places):
                yield view.flatten()


def _look_alike(values: Tensor, order: Tensor) -> bool:
    """Whether the mean and the spread of (cases, channels, points) stay the same in this order of points."""
    spread, mean = torch.std_mean(values, 0)
    allowed = STANDARD_ERRORS * (2 / len(values)) ** 0.5 * spread.norm(dim=1) + 1e-6 * mean.norm(dim=1)
    return all(bool(((own - own[:, order]).norm(dim=1) <= allowed).all()) for own in (mean, spread))
