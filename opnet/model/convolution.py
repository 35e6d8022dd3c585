"""A branch for inputs on a 2-D grid: a small U-Net, which keeps the grid's resolution."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from opnet.model.part import Part

LEVELS = 3
#: Larger grids are folded into patches, a channel for each place in a patch, so that nothing is lost.
MOST_PATCHES = 32 * 32
POOLED_CHANNELS, POOLING = 4, 2


class Images(Part):
    """The inputs on the grid as channels; the features of any `others` each fill a channel too.

    `layouts` gives each such input's axes in the order (channels if it has any, rows, columns).
    """

    mean: Tensor
    spread: Tensor

    def __init__(
        self, layouts: Mapping[str, Sequence[int]], mean: Tensor, spread: Tensor, others: Part | None
    ) -> None:
        super().__init__()
        self.layouts, self.others = dict(layouts), others
        self.keep("mean", mean)
        self.keep("spread", spread)

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        channels = [inputs[name].permute(0, *layout) for name, layout in self.layouts.items()]
        channels = [image if image.ndim == 4 else image[:, None] for image in channels]
        if self.others is not None:
            channels.append(self.others(inputs)[..., None, None].expand(-1, -1, *channels[0].shape[2:]))
        return (torch.cat(channels, dim=1) - self.mean) / self.spread


def patch_side(rows: int, columns: int) -> int:
    return math.ceil(math.sqrt(rows * columns / MOST_PATCHES))


class ConvolutionBranch(Part):
    """Draws the outputs on the input's grid, and takes their coefficients by `projections`.

    Each projection is (its channels * rows * columns, coefficients). Where the outputs lie elsewhere there
    are none, and a linear layer reads the coefficients off the image.
    """

    places: Tensor

    def __init__(self, shape: Sequence[int], projections: Sequence[Tensor], outputs: int, width: int) -> None:
        super().__init__()
        channels, self.rows, self.columns = shape
        self.side = patch_side(self.rows, self.columns)
        multiple = self.side * 2 ** (LEVELS - 1)
        self.padding = (0, -self.columns % multiple, 0, -self.rows % multiple)
        grid = [(size + -size % multiple) // self.side for size in (self.rows, self.columns)]
        self.keep(
            "places", torch.stack(torch.meshgrid(*(torch.linspace(-1, 1, n) for n in grid), indexing="ij"))
        )
        for index, projection in enumerate(projections):
            self.keep(f"projection{index}", projection)
        self.drawn = [len(projection) // (self.rows * self.columns) for projection in projections]
        widths = [width * 2**level for level in range(LEVELS)]
        reads = [channels * self.side**2 + 2, *widths[:-1]]
        self.down = nn.ModuleList(_block(*sizes) for sizes in zip(reads, widths, strict=True))
        self.whole = nn.Linear(widths[-1], widths[-1])
        self.narrow = nn.ModuleList(nn.Conv2d(2 * own, own, 1) for own in reversed(widths[:-1]))
        self.up = nn.ModuleList(_block(own, own) for own in reversed(widths[:-1]))
        self.draw = nn.Conv2d(width, sum(self.drawn) * self.side**2 or POOLED_CHANNELS, 1)
        pooled = POOLED_CHANNELS * math.prod(grid) // POOLING**2
        self.read = None if projections else nn.Linear(pooled, outputs)

    def forward(self, images: Tensor) -> Tensor:
        patches = functional.pixel_unshuffle(functional.pad(images, self.padding), self.side)
        hidden = torch.cat([patches, self.places.expand(images.shape[0], -1, -1, -1)], dim=1)
        if not torch.compiler.is_exporting():
            hidden = hidden.contiguous(memory_format=torch.channels_last)
        skips = []
        for level, block in enumerate(self.down):
            hidden = block(functional.avg_pool2d(hidden, 2) if level else hidden)
            skips.append(hidden)
        # Every place hears of the whole input, as an elliptic problem needs.
        hidden = hidden + self.whole(hidden.mean((2, 3)))[..., None, None]
        for narrow, block, skip in zip(self.narrow, self.up, reversed(skips[:-1]), strict=True):
            hidden = block(functional.interpolate(narrow(hidden), scale_factor=2) + skip)
        if self.read is not None:
            return self.read(functional.avg_pool2d(self.draw(hidden), POOLING).flatten(1))
        drawn = functional.pixel_shuffle(self.draw(hidden), self.side)[:, :, : self.rows, : self.columns]
        parts = enumerate(drawn.split(self.drawn, dim=1))
        return torch.cat([own.flatten(1) @ getattr(self, f"projection{k}") for k, own in parts], 1)


def _block(reads: int, width: int) -> nn.Module:
    layers = [nn.Conv2d(size, width, 3, padding=1) for size in (reads, width)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.SiLU())
