"""Fitting a stepper: solved cases are cut into windows, and a polynomial maps each start to its course."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from opnet.data.cases import Signature
from opnet.fields import Field, Points, midpoints
from opnet.fit.regression.encoding import Encoding, encode, over_decades
from opnet.fit.regression.polynomial import DEPENDENT, MOST_CASES, Regression, branch_of
from opnet.fit.regression.ridge import Targets
from opnet.fit.regression.solved import cut_at_kinks
from opnet.fit.stepper.forcing import NODES, Dynamics, Forcing, WindowEncoder, by_window
from opnet.model.branches import Encoder
from opnet.model.part import Part
from opnet.model.regressors import LinearBranch
from opnet.model.series import SeriesAxis, series_trunk
from opnet.model.stepper import Rollout, SteppedOperator, WindowTrunk
from opnet.numerics.chebyshev import Partition, chebyshev_points, interpolation_matrix
from opnet.numerics.pca import leading_modes
from opnet.numerics.resolution import resolve, values_on
from opnet.numerics.subsample import subsample
from opnet.problem.expression import name_of, to_plain
from opnet.problem.problem import Problem
from opnet.problem.source import seeded
from opnet.solvers.solver import Solution

Stepped = TypeVar("Stepped", bound=SteppedOperator)
#: The most values that are read from the solved cases for one fit, and the most nodes in space.
MOST_VALUES, MOST_NODES = 2**24, 1024
#: Space is resolved at these shares of the span of time. They crowd the start, where fine detail dies fast.
SNAPSHOTS = (0.0, 0.02, 0.15, 0.4, 0.7, 1.0)
#: The pace of a solution is measured at so many times, each time over this share of the span.
PACE_TIMES, INSTANT = 128, 1e-5
#: Windows that overlap more are near copies, so leaving one out no longer shows how unseen cases fare.
MOST_OVERLAP = 3
#: A rollout may go this much farther from the mean state than any solved case did.
REACH = 1.5
#: No case counts as smaller than this share of the typical one.
SMALLEST_CASE = 1e-3
#: Without a tolerance, later times are answered while their error is within this factor of the validation
#: error, or below the first of these limits, and never above the second.
LATER_GROWTH, LATER_LIMITS = 10, (1e-3, 0.05)


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Solved cases, which are read on the partitions in `space` and never after the time `end`."""

    problem: Problem
    dynamics: Dynamics
    inputs: dict[str, Tensor]
    solutions: Sequence[Solution]
    end: float
    space: Sequence[Partition] = ()

    def __len__(self) -> int:
        return sum(int(solution.converged.sum()) for solution in self.solutions)

    @property
    def start(self) -> float:
        return self.problem.domain["t"][0]

    def with_time(self, in_space: Sequence, in_time: object) -> list:
        """One item for each axis, in the domain's order."""
        return [*in_space[: self.dynamics.time], in_time, *in_space[self.dynamics.time :]]

    def read(self, times: Tensor, places: Sequence[Tensor] | None = None) -> Tensor:
        """The outputs at times in any order, as (*times.shape, cases, outputs, *space)."""
        rising, order = times.clamp(max=self.end).unique(return_inverse=True)
        points = Points(tuple(self.with_time(places or [own.points() for own in self.space], rising)), True)
        parts = [
            values_on(own.fields, self.problem.outputs, points)[:, own.converged] for own in self.solutions
        ]
        return torch.cat(parts, dim=1).movedim((2 + self.dynamics.time, 1), (0, 1))[order]

    def windows(self, starts: Tensor, width: float) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """The outputs at each window's nodes, and the states at its ends: a row for each window and case.

        A state is each output with its derivatives in time below the equations' order. Those come from the
        window's polynomial, since not every solver gives them.
        """
        ends = starts.new_tensor([0, width])
        values = self.read(starts[:, None] + torch.cat([chebyshev_points(0, width, NODES), ends]))
        course, at_ends = values.movedim(1, -1).flatten(0, 1).split(NODES, dim=-1)
        axis, states = SeriesAxis([0.0, width], [NODES]), {}
        for output, (name, orders) in enumerate(self.dynamics.orders.items()):
            for order in range(orders):
                weights = axis(ends, order)[1] @ interpolation_matrix(NODES)[1]
                states[f"{name} {order}"] = course[:, output] @ weights.T if order else at_ends[:, output]
        before, after = ({key: own[..., end] for key, own in states.items()} for end in (0, 1))
        return course.movedim(-1, 2 + self.dynamics.time), before, after

    def resolved(self, tolerance: float) -> Trajectories:
        """With the partitions in space that some snapshots need."""
        axes = {name: ends for name, ends in self.problem.domain.items() if name != "t"}
        if not axes:
            return self
        # A uniform start has no detail, except where it clashes with a boundary, for an instant.
        initial = {name_of(leaf) for e in self.problem.equations if e.kind == "initial" for leaf in e.leaves}
        varying = {*axes, *(name for name, item in self.problem.inputs.items() if item.axes)}
        shares = torch.tensor(SNAPSHOTS if initial & varying else SNAPSHOTS[1:], dtype=torch.float64)
        times = self.start + (self.end - self.start) * shares

        def snapshots(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            return dict(zip(wanted, self.read(times, points.coords).flatten(0, 1).unbind(1), strict=True))

        start = cut_at_kinks(self.problem, axes)
        seeds = [own for axis, own in enumerate(self.solutions[0].nodes) if axis != self.dynamics.time]
        found = resolve(snapshots, self.problem.outputs, start, seeds, tolerance, MOST_NODES)
        return replace(self, space=found.partitions)

    def pace(self) -> float:
        """The angular frequency of the fastest output: the size of its slope over that of its variation."""
        times, instant = midpoints([self.start, self.end], PACE_TIMES), INSTANT * (self.end - self.start)
        now, next_ = self.read(torch.stack([times, times + instant])).movedim(3, 1)
        slopes = ((next_ - now) / instant).square().flatten(1).mean(1)
        return float((slopes / now.var(1).flatten(1).mean(1)).nan_to_num(0, 0).max().sqrt())


def fit_stepper(cases: Trajectories, windows: int, cut: float, noise: float) -> tuple[SteppedOperator, float]:
    """The operator with so many windows up to the cases' end, and the relative error of one step.

    Modes are kept down to `cut` of the largest. Solved states lie on a thin set, which a rollout leaves by
    its own errors. `noise` in the states teaches the step to return (Sanchez-Gonzalez et al., 2020).
    """
    problem, dynamics, count = cases.problem, cases.dynamics, len(cases)
    width, starts = (cases.end - cases.start) / windows, _starts(cases, windows)
    course, before, after = cases.windows(starts, width)
    state = encoded(before, [name for name in problem.domain if name != "t"], max(cut, noise))
    reached = state.encoder()(after)
    encoder = _encoder(cases, starts, width, state.features[:count], cut)
    known = encoder(cases.inputs, len(starts))[1].flatten(0, 1)
    rows = telling_rows(torch.cat([state.features, known], dim=1), count)

    scale, offset = torch.std_mean(course.flatten(2), (0, 2))
    scale = torch.where(scale > 0, scale, 1)
    spreads = course.reshape(len(starts), count, len(problem.outputs), -1).std((0, 3))
    sizes = (spreads / scale).mean(1).clamp(min=SMALLEST_CASE)[rows % count]
    course = ((course[rows].movedim(1, -1) - offset) / scale).movedim(-1, 1).contiguous()
    root = math.sqrt(course[0, 0].numel())
    vectors, modes = leading_modes(course, 0.0, root, cut)
    functions = (root * vectors.T).reshape(-1, *course.shape[1:])
    partitions = cases.with_time(cases.space, Partition([0.0, width], [NODES]))
    trunks = {
        name: WindowTrunk(series_trunk(partitions, own), dynamics.time, cases.start, width, windows)
        for name, own in zip(problem.outputs, functions.unbind(1), strict=True)
    }

    shaken = torch.normal(state.features[rows], noise, generator=seeded(0, "noise"))
    features = torch.cat([shaken, known[rows]], dim=1)
    step, error = regression(features, [reached[rows], modes], sizes, dynamics.linear)
    farthest = float(torch.cat([state.features, reached]).norm(dim=1).max())
    rollout = Rollout(step, math.inf if dynamics.linear else REACH * farthest)
    offsets, scales = (dict(zip(problem.outputs, own.tolist(), strict=True)) for own in (offset, scale))
    return until(SteppedOperator(encoder, rollout, trunks, offsets, scales, cases.end), cases.end), error


def until(operator: Stepped, horizon: float) -> Stepped:
    """The same steps, for as many windows as reach this time."""
    windows, encoder = operator.replaced(horizon=horizon).windows, operator.encoder
    starts = operator.start + operator.width * torch.arange(windows, dtype=torch.float64)
    forcing = encoder.arguments["forcing"].replaced(starts=starts)
    trunks = {name: trunk.replaced(windows=windows) for name, trunk in operator.trunk_of.items()}
    return operator.replaced(
        encoder=encoder.replaced(forcing=forcing), trunks=trunks, horizon=horizon
    ).double()


def later_limit(error: float, tolerance: float | None) -> float:
    """The error up to which times past the domain are answered, given that on validation cases."""
    return tolerance or min(max(LATER_GROWTH * error, LATER_LIMITS[0]), LATER_LIMITS[1])


def _starts(cases: Trajectories, windows: int) -> Tensor:
    """Where the windows to learn from begin. They overlap if that is needed for enough of them."""
    overlap = math.ceil(MOST_CASES / (len(cases) * windows))
    if cases.inputs:
        overlap = min(overlap, MOST_OVERLAP)
    steps = torch.arange((windows - 1) * overlap + 1, dtype=torch.float64) / overlap
    nodes = math.prod(sum(partition.terms) for partition in cases.space)
    most = max(2, MOST_VALUES // (len(cases) * NODES * nodes))
    return cases.start + steps[subsample(len(steps), most)] * (cases.end - cases.start) / windows


def _encoder(cases: Trajectories, starts: Tensor, width: float, first: Tensor, cut: float) -> WindowEncoder:
    """From the inputs to the cases' `first` states, and to the features of the windows at `starts`."""
    dynamics, signature, nothing = cases.dynamics, cases.problem.signature, Encoder({}, {}).double()

    def of_inputs(names: Sequence[str]) -> Encoder:
        inputs = {name: cases.inputs[name] for name in names}
        logarithmic = {} if dynamics.linear else over_decades(inputs, signature)
        return encode(inputs, signature, logarithmic, cut).encoder() if names else nothing

    initial = of_inputs(dynamics.initial)
    features = initial(cases.inputs).expand(len(first), -1)
    start, _ = regression(features, [first], first.new_ones(len(first)), dynamics.linear)
    sensors = {name: own for name, own in signature.sensors.items() if "t" in own}
    forcing = Forcing(list(map(to_plain, dynamics.forcing)), sensors, dynamics.time, starts, width)
    terms = by_window(forcing(cases.inputs, len(starts)), len(first))
    varying = encoded(terms, ["t", "place"], cut).encoder() if terms else nothing
    return WindowEncoder(initial, start, of_inputs(dynamics.steady), forcing, varying)


def encoded(values: Mapping[str, Tensor], coordinates: Sequence[str], cut: float) -> Encoding:
    """Each of `values` as its principal components, where it is a function of these coordinates."""
    axes: dict[str, list[float]] = {name: [] for name in coordinates}
    return encode(values, Signature(axes, dict.fromkeys(values, axes), []), cut=cut)


def telling_rows(features: Tensor, first: int) -> Tensor:
    """As many rows as a fit takes. Rare ones are favoured, since a polynomial is worst at its data's edge.

    The chances stand in for leverage scores (Cohen and Migliorati, 2017). The `first` rows start a case.
    """
    standard = (features - features.mean(0)) / features.std(0).clamp(min=1e-300)
    chances = 1 + standard.square().mean(1) ** 2
    chances[:first] += len(features) / MOST_CASES
    count, generator = min(MOST_CASES, len(features)), seeded(0, "windows")
    return torch.multinomial(chances, count, generator=generator).sort().values


def regression(features: Tensor, wanted: list[Tensor], sizes: Tensor, linear: bool) -> tuple[Part, float]:
    """A linear map or a polynomial, and its mean error relative to the rows' `sizes`."""
    if linear:
        design, values = pad(features, (0, 1), value=1), torch.cat(wanted, dim=1)
        weights = torch.linalg.lstsq(design, values, rcond=DEPENDENT, driver="gelsd").solution
        error = ((design @ weights - values).norm(dim=1) / sizes).mean()
        return LinearBranch(weights[:-1], weights[-1]), float(error)
    targets = Targets(wanted, [sizes] * len(wanted), torch.finfo(features.dtype).eps)
    # With this goal the box is not bisected: shorter windows do the same for less.
    cells = Regression(features, targets, math.inf).cells()
    return branch_of(cells), float(cells[0].errors.mean())
