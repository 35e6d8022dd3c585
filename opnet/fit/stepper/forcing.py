"""What a window of time depends on: read from the equations, and worked out from the inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opnet.model.part import Part
from opnet.model.waves import SPLINE_DEGREE
from opnet.numerics.chebyshev import chebyshev_points
from opnet.numerics.splines import CardinalSplines
from opnet.problem import structure
from opnet.problem.expression import (
    Call,
    Leaf,
    Node,
    Reading,
    Symbol,
    call,
    evaluate,
    from_plain,
    leaves,
    name_of,
)
from opnet.problem.problem import Problem

#: Chebyshev points in a window, which spans at most a third of a typical period.
NODES = 12
#: Windows whose forcing is one dense product with the sensors.
BLOCK = 32
TIME = Symbol("t")


@dataclass(frozen=True)
class Dynamics:
    """`orders` has each output's highest derivative in time, and `forcing` the known terms that vary in time.

    The inputs in `initial` set the first state, and those in `steady` act alike on every window. Where
    the equations are `linear`, with coefficients that stay the same, so is a step.
    """

    time: int
    orders: dict[str, int]
    forcing: list[Node]
    initial: list[str]
    steady: list[str]
    linear: bool


def read_dynamics(problem: Problem) -> Dynamics | None:
    """None unless the state at one time, with the forcing from then on, fixes all that follows."""
    if "t" not in problem.domain:
        return None
    time, (start, end) = list(problem.domain).index("t"), problem.domain["t"]
    orders = {name: structure.order(problem.equations, name, time) for name in problem.outputs}
    forcing: list[Node] = []
    switched: list[Node] = []
    initial, steady = set(), set()
    for equation in problem.equations:
        pins = {reading.pins[time] for reading in equation.readings}
        if pins == {start}:
            initial |= set(map(name_of, equation.leaves))
            continue
        if pins != {None}:
            return None
        for part in _parts(equation.residual, problem, time):
            if _varies(part, problem, time):
                forcing.append(part)
            else:
                steady |= set(map(name_of, leaves(part)))
        switches = [at for at in equation.spans.get(time, ()) if start < at < end]
        switched += [call("step", call("-", TIME, at)) for at in switches]
    if not any(orders.values()):
        return None
    names = [[name for name in problem.inputs if name in own] for own in (initial, steady)]
    slopes = [slope for equation in problem.equations for slope in equation.slopes.values()]
    linear = not structure.nonlinear_term(problem.equations, [*problem.outputs, *problem.inputs])
    linear &= not switched and not any(_varies(slope, problem, time) for slope in slopes)
    return Dynamics(time, orders, list(dict.fromkeys(forcing + switched)), names[0], names[1], linear)


def _parts(node: Node, problem: Problem, time: int) -> Iterator[Node]:
    """The largest parts that depend on neither the outputs nor the place, and the leaves outside them."""
    if isinstance(node, Call) and not all(_uniform(leaf, problem, time) for leaf in leaves(node)):
        for argument in node.arguments:
            yield from _parts(argument, problem, time)
    else:
        yield node


def _uniform(leaf: Leaf, problem: Problem, time: int) -> bool:
    if name_of(leaf) not in problem.inputs:
        return leaf == TIME
    return isinstance(leaf, Symbol) or (
        problem.inputs[leaf.field.name].axes == (time,) and leaf.pins[time] is None
    )


def _varies(node: Node, problem: Problem, time: int) -> bool:
    over_time = [name for name, item in problem.inputs.items() if time in item.axes]
    return any(
        leaf == TIME or (isinstance(leaf, Reading) and name_of(leaf) in over_time and leaf.pins[time] is None)
        for leaf in leaves(node)
    )


class _Reader(nn.Module):
    """A derivative of the splines through some `positions`, at fixed `times`, (windows, nodes).

    Each block of windows reads only the sensors near it, so memory grows in step with the span of time.
    """

    sensors: Tensor
    table: Tensor

    def __init__(self, positions: list[float], times: Tensor, order: int) -> None:
        super().__init__()
        blocks = math.ceil(len(times) / BLOCK)
        padded = times[torch.arange(blocks * BLOCK).clamp(max=len(times) - 1)]
        # A spline is followed for one more spacing past its last sensor, and would then run wild.
        padded = padded.double().clamp(max=2 * positions[-1] - positions[-2])
        stencil = CardinalSplines.through(positions, SPLINE_DEGREE).stencil(padded.flatten(), order)
        numbers, weights = (own.unflatten(0, (blocks, -1)) for own in stencil)
        first, last = numbers.flatten(1).aminmax(dim=1)
        near = int((last - first).max()) + 1
        first = first.clamp(max=len(positions) - near)[:, None]
        table = weights.new_zeros(blocks, BLOCK * NODES, near).scatter(2, numbers - first[..., None], weights)
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("sensors", first + torch.arange(near), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        """(cases, positions, places) to (windows or more, cases, nodes, places)."""
        found = torch.einsum("bns,cbsp->bncp", self.table, values[:, self.sensors])
        return found.flatten(0, 1).unflatten(0, (-1, NODES)).transpose(1, 2)


class Forcing(Part):
    """Known terms, given as plain `expressions`, at the nodes of the windows that begin at `starts`.

    `sensors` has each input's positions by coordinate. An input is a spline between them.
    """

    times: Tensor

    def __init__(
        self,
        expressions: list[list[Any]],
        sensors: dict[str, dict[str, list[float]]],
        time: int,
        starts: Tensor,
        width: float,
    ) -> None:
        super().__init__()
        self.terms, self.width = [from_plain(plain) for plain in expressions], width
        self.keep("times", starts[:, None] + chebyshev_points(0, width, NODES))
        used = dict.fromkeys(leaf for term in self.terms for leaf in leaves(term))
        self.scalars = [leaf for leaf in used if isinstance(leaf, Symbol) and leaf != TIME]
        self.readings = [leaf for leaf in used if isinstance(leaf, Reading)]
        self.axes = [1 + list(sensors[name_of(leaf)]).index("t") for leaf in self.readings]
        self.readers = nn.ModuleList()
        for (name, orders), _ in self.readings:
            self.readers.append(_Reader(sensors[name]["t"], self.times, orders[time]))

    def forward(self, inputs: Mapping[str, Tensor], windows: int) -> list[Tensor]:
        """Each term as (windows, cases or 1, nodes, places). Only an input over time ends the windows."""
        times = self.times[:windows]
        if windows > len(times) and not self.readings:
            times = times[0] + self.width * torch.arange(windows).to(times)[:, None]
        values: dict[Leaf, Tensor] = {TIME: times[:, None, :, None]}
        values |= {leaf: inputs[leaf.name][None, :, None, None] for leaf in self.scalars}
        for leaf, axis, reader in zip(self.readings, self.axes, self.readers, strict=True):
            values[leaf] = reader(inputs[name_of(leaf)].movedim(axis, 1)[..., None].flatten(2))[: len(times)]
        return [evaluate(term, values) for term in self.terms]


def by_window(terms: list[Tensor], cases: int) -> dict[str, Tensor]:
    """The terms by number, with a row for each case in each window, as an encoder takes them."""
    return {str(number): own.expand(-1, cases, -1, -1).flatten(0, 1) for number, own in enumerate(terms)}


class WindowEncoder(Part):
    """Gives the first state, as `first(initial(inputs))`, and the features of each window."""

    def __init__(self, initial: Part, first: Part, steady: Part, forcing: Forcing, varying: Part) -> None:
        super().__init__()
        self.initial, self.first, self.steady = initial, first, steady
        self.forcing, self.varying = forcing, varying

    def forward(self, inputs: Mapping[str, Tensor], windows: int) -> tuple[Tensor, Tensor]:
        """(cases, state) and (windows, cases, features)."""
        cases = next((values.shape[0] for values in inputs.values()), 1)
        state = self.first(self.initial(inputs).expand(cases, -1))
        terms = self.forcing(inputs, windows)
        windows = len(terms[0]) if terms else windows
        features = [state.new_zeros(windows, cases, 0)]
        if self.steady.names:
            features.append(self.steady(inputs).expand(windows, -1, -1))
        if terms:
            features.append(self.varying(by_window(terms, cases)).unflatten(0, (windows, cases)))
        return state, torch.cat(features, dim=2)
