"""A step by a Fourier network, for frames on a grid."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opnet.fit.stepper.forcing import NODES, WindowEncoder, by_window
from opnet.fit.stepper.frames import on_nodes
from opnet.fit.stepper.modes import Modes
from opnet.fit.stepper.on_modes import REACH, States
from opnet.fit.stepper.windows import encoded
from opnet.model.branches import Encoder, Identity
from opnet.model.fourier import FourierNetwork
from opnet.model.frames import FrameOperator
from opnet.model.part import Part
from opnet.model.regressors import LinearBranch
from opnet.model.stepper import Continuation, Rollout
from opnet.model.steps import Channels, Increment, Leading, OnGrid, Step, Then
from opnet.numerics.periodicity import period_of

SHORTEST_AXIS = 8
#: An input that is no field on the grid gives so many constant channels at most.
MOST_CONSTANTS = 8
#: A forcing field is read at these of a window's Chebyshev points.
MOMENTS = (0, NODES // 2, NODES - 1)
#: The mean change of all cases shows a fixed source if it is this many times its own standard error.
SIGNIFICANT = 4


def on_a_grid(modes: Modes) -> bool:
    frames, space = modes.frames, modes.frames.space
    if not (space.grid and 1 <= len(space.shape) <= 3 and min(space.shape) >= SHORTEST_AXIS):
        return False
    gaps = (frames.values(name, frames.some()).isnan() for name in modes.vectors)
    return all(torch.equal(own.any(2), own.all(2)) for own in gaps)


def fourier_step(states: States, width: int, depth: int) -> FrameOperator:
    """Untrained. `states` are those of single frames."""
    modes, frames = states.modes, states.modes.frames
    offsets, scales, some = modes.basis.offsets, modes.basis.scales, frames.some()
    scaled = [(frames.values(name, some).double() - offsets[name]) / scales[name] for name in modes.vectors]
    fields = torch.stack(scaled, dim=2)
    encoder, nodes, size = _encoder(states), frames.space.count, fields.shape[2:].numel()
    known = size + encoder({name: own[:1] for name, own in modes.inputs.items()}, 1)[1].shape[2]

    axes, periods, taken, given = _axes(frames.space.coords, fields[fields.isfinite().all(3)])
    changes = fields.diff(dim=1)
    fixed = _fixed_sources(changes.nanmean(1))
    network = FourierNetwork(axes, periods, known // nodes + len(fixed), len(scaled), width, depth)
    on_grid = OnGrid(network, [len(axis) for axis in axes], fixed, taken, given)
    change = changes.square().nanmean((0, 1, 3)).sqrt().repeat_interleave(nodes)
    step = Step(Increment(on_grid, torch.ones(1), change), Leading(size), Identity(), size)
    farthest = float(modes.coefficients.norm(dim=2).nan_to_num().max()) * nodes**0.5
    rollout = Rollout(step, REACH * farthest)
    if modes.continued:
        recorded = fields[0, : states.frames.shape[1]].flatten(1).clone()
        rollout = Continuation(step, rollout.reach, recorded[:0], recorded)
    return modes.operator(encoder, rollout, on_nodes=True)


def _axes(
    axes: tuple[Tensor, ...], fields: Tensor
) -> tuple[list[Tensor], list[float | None], Tensor, Tensor]:
    """The axes without a repeated end, their periods, the nodes that are left, and each node's among them."""
    shape = [len(axis) for axis in axes]
    fields = fields.view(-1, *shape)
    periods = [period_of(axis, [fields.movedim(1 + number, -1)]) for number, axis in enumerate(axes)]
    kept = [
        axis[:-1] if period and math.isclose(period, axis[-1] - axis[0], rel_tol=1e-6) else axis
        for axis, period in zip(axes, periods, strict=True)
    ]
    lengths = [len(axis) for axis in kept]
    taken = torch.arange(math.prod(shape)).view(shape)[tuple(map(slice, lengths))].flatten()
    wrapped = torch.meshgrid(
        [torch.arange(n) % own for n, own in zip(shape, lengths, strict=True)], indexing="ij"
    )
    return kept, periods, taken, torch.arange(len(taken)).view(lengths)[wrapped].flatten()


def _fixed_sources(changes: Tensor) -> Tensor:
    """On a ring the network cannot tell places apart, so it sees any pattern in the cases' mean change."""
    mean = changes.nanmean(0)
    pattern = mean - mean.mean(1, keepdim=True)
    variance = (changes - mean).square().nanmean((0, 2)) / len(changes)
    pattern = pattern[pattern.square().mean(1) > SIGNIFICANT * variance]
    return pattern / pattern.square().mean(1, keepdim=True).sqrt()


def _encoder(states: States) -> WindowEncoder:
    modes, nodes = states.modes, states.modes.frames.space.count
    orders = {name: on_nodes(modes.frames, modes.signature, name) for name in modes.inputs}

    def channels(values: dict[str, Tensor], fields: dict[str, Tensor], others: Part | None) -> Part:
        scalings = {name: [float(values[name].mean()), float(values[name].std()) or 1.0] for name in fields}
        return Channels(fields, scalings, others, nodes) if values else Encoder({}, {})

    fields = {name: order for name in modes.steady if (order := orders[name]) is not None}
    others = [name for name in modes.steady if name not in fields]
    constants = modes.encoding(others).for_network(MOST_CONSTANTS) if others else None
    steady = channels({name: modes.inputs[name] for name in modes.steady}, fields, constants)

    terms = by_window(states.encoder.forcing(modes.inputs, len(modes.frames)), len(modes.coefficients))
    fields = {
        key: torch.cat([order + nodes * moment for moment in MOMENTS])
        for key, name in zip(terms, modes.forced, strict=True)
        if (order := orders[name]) is not None
    }
    rest = {key: own for key, own in terms.items() if key not in fields}
    constants = encoded(rest, ["t", "place"], 1e-3).for_network(MOST_CONSTANTS) if rest else None
    encoder = states.encoder.replaced(steady=steady, varying=channels(terms, fields, constants))
    if modes.frames.starts:
        return encoder.replaced(first=Identity())
    # The first state comes as principal components of the modes' coefficients.
    vectors = torch.block_diag(*modes.vectors.values())
    expand = vectors @ states.join.weights
    middle = vectors @ (states.first - states.before @ states.join.weights.T).mean(0)
    return encoder.replaced(first=Then(encoder.first, LinearBranch(expand.T.contiguous(), middle)))
