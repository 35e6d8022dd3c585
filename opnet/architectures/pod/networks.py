"""Network branches on a POD trunk, untrained, each with the schedule by which to train it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Observations, Signature
from opnet.fields import Points
from opnet.fit.regression.encoding import Encoding, encode
from opnet.fit.regression.snapshots import Basis
from opnet.model.branches import Network
from opnet.model.convolution import ConvolutionBranch, Images, patch_side
from opnet.model.operator import Operator
from opnet.model.part import build, describe
from opnet.model.pod import PodTrunk
from opnet.model.regressors import Rescaled
from opnet.numerics.pca import moments
from opnet.planning.recipes import Schedule

#: An image has two sides this long or more and few channels. An output is drawn as no more images than this.
SHORTEST_SIDE, MOST_CHANNELS, MOST_DRAWN = 8, 4, 64
#: A network reads so many components of an input. A case of fewer readings has no size to measure errors by.
MOST_FEATURES, FEWEST_FOR_RELATIVE = 128, 16


class Untrained(NamedTuple):
    operator: Operator
    schedule: Schedule
    batch: int


def image_layouts(signature: Signature) -> dict[str, list[int]]:
    """The inputs on one 2-D grid, each with its axes as (channels if it has any, rows, columns)."""
    layouts, grid = {}, None
    for name, sensors in signature.sensors.items():
        sizes = dict(enumerate(map(len, sensors.values()), start=1))
        sides = [axis for axis, size in sizes.items() if size >= SHORTEST_SIDE]
        channels = [axis for axis, size in sizes.items() if size <= MOST_CHANNELS][:1]
        if len(sides) == 2 == len(sizes) - len(channels):
            grid = grid or [sizes[axis] for axis in sides]
            if grid == [sizes[axis] for axis in sides]:
                layouts[name] = channels + sides
    return layouts


def network(train: Observations, encoding: Encoding, basis: Basis, choices: Choices) -> Untrained:
    encoder, coefficients = encoding.for_network(MOST_FEATURES), torch.cat(basis.coefficients, dim=1)
    width = choices.pick("model.branch_width", 128, "the default for a POD trunk")
    depth = choices.pick("model.branch_depth", 3, "the default for a POD trunk")
    layers = Network(encoder.size, coefficients.shape[1], width, depth)
    for weights in (layers.direct.weight, *layers.layers[-1].parameters()):
        torch.nn.init.zeros_(weights)
    spread = coefficients.std(0)
    branch = Rescaled(layers, coefficients.mean(0), (spread * spread.max()).sqrt())
    batch = _batch(train, 128)
    # Few cases are soon learnt: 500 passes over them, within limits.
    steps = min(max(500 * len(train) // batch, 1500), 3000)
    schedule = Schedule(steps, 2e-2, halvings=6, heavy=True, options={"refresh": 30})
    return Untrained(basis.operator(encoder, branch), schedule, batch)


def convolution(train: Observations, signature: Signature, basis: Basis, choices: Choices) -> Untrained:
    layouts = image_layouts(signature)
    images = _images(signature, train, layouts)
    name, layout = next(iter(layouts.items()))
    sensors = enumerate(signature.sensors[name].items(), start=1)
    grid = {axis: at for place, (axis, at) in sensors if place in layout[-2:]}
    rows, columns = map(len, grid.values())
    coefficients = torch.cat(basis.coefficients, dim=1)
    width = choices.pick("model.branch_width", 16, "the channels of the U-Net's finest level")
    projections = _projections(signature, train, basis, grid)
    layers = ConvolutionBranch([len(images.mean), rows, columns], projections, coefficients.shape[1], width)
    size = coefficients.var(0).sum().sqrt() / len(basis.trunks) ** 0.5 if projections else coefficients.std(0)
    branch = Rescaled(layers, coefficients.mean(0), size)
    # The work of a step grows with the patches, so the steps shrink to match.
    patches = rows * columns / patch_side(rows, columns) ** 2
    batch = 16 if patches <= 512 else 8
    steps = min(math.ceil(60 * len(train) / batch), int(8e6 / (batch * max(patches, 256))))
    schedule = Schedule(max(steps, 500), 3e-3, halvings=5, heavy=True, optimizer="adam")
    return Untrained(basis.operator(images, branch), schedule, _batch(train, batch))


def _images(signature: Signature, train: Observations, layouts: dict[str, list[int]]) -> Images:
    """The encoder that gives each channel a mean of zero and a spread of one."""
    means, spreads = [], []
    for name, layout in layouts.items():
        values = train.inputs[name]
        mean, variance = (own.view(1, *values.shape[1:]).permute(0, *layout) for own in moments(values))
        means.append(mean.mean((-2, -1)).flatten())
        spreads.append((variance.mean((-2, -1)) + mean.var((-2, -1))).sqrt().flatten())
    others = None
    if rest := {name: values for name, values in train.inputs.items() if name not in layouts}:
        others = encode(rest, signature).for_network(16)
        means.append(torch.zeros(others.size))
        spreads.append(torch.ones(others.size))
    centre, spread = (torch.cat(parts)[:, None, None] for parts in (means, spreads))
    return Images(layouts, centre, torch.where(spread > 0, spread, 1), others)


def _projections(
    signature: Signature, train: Observations, basis: Basis, grid: dict[str, list[float]]
) -> list[Tensor]:
    """Each output's modes as images on the input's grid, a channel for each step of any other coordinate."""
    points, names = train.points, list(signature.domain)
    if not points.grid or not set(grid) <= set(names):
        return []
    axes = [names.index(name) for name in grid]
    if points.count > MOST_DRAWN * math.prod(points.shape[axis] for axis in axes):
        return []
    coords = [
        torch.tensor(grid[n], dtype=c.dtype) if n in grid else c
        for n, c in zip(names, points.coords, strict=True)
    ]
    drawn = Points(tuple(coords), grid=True)
    projections = []
    for trunk in basis.trunks.values():
        modes = trunk.nodes.interpolate(trunk.modes, drawn, (0,) * len(names)).view(*drawn.shape, -1)
        projections.append((modes.movedim(axes, [-3, -2]).flatten(0, -2) / drawn.count).float())
    return projections


def _batch(train: Observations, cases: int) -> int:
    return min(len(train), cases if train.points.count >= FEWEST_FOR_RELATIVE else 4 * cases)


def leading(basis: Basis, error: float, most: int) -> Basis:
    """A copy with only as many modes as it takes to leave out less than the relative `error`."""
    trunks, kept = {}, []
    for (name, trunk), own, sizes in zip(basis.trunks.items(), basis.coefficients, basis.sizes, strict=True):
        left_out = (own.flip(1).square().cumsum(1).sqrt() / sizes[:, None]).mean(0)
        count = max(1, min(most, int((left_out >= error).sum())))
        trunks[name] = PodTrunk(build(describe(trunk.nodes)), trunk.modes[:, :count].float())
        kept.append(own[:, :count])
    return Basis(trunks, basis.offsets, basis.scales, kept, basis.sizes)
