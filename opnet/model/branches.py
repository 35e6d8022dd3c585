"""From inputs at their sensors to coefficients: the encoder, and the branch networks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from opnet.fields import contract
from opnet.model.part import Part
from opnet.numerics.pca import principal_axes

#: In single precision. The logarithm of anything less is taken to be that of this.
SMALLEST_POSITIVE = 1e-37


def as_learned(
    inputs: Mapping[str, Tensor], inverted: Sequence[str], logarithmic: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Reciprocals of the `inverted` inputs, and logarithms of the entries that `logarithmic` marks."""
    read = {name: 1 / values if name in inverted else values for name, values in inputs.items()}
    for name, marked in logarithmic.items():
        positive = torch.where(marked, read[name], 1)
        read[name] = torch.where(marked, positive.clamp(min=SMALLEST_POSITIVE).log(), read[name])
    return read


class Encoder(Part):
    """Joins the inputs into one vector a case: each is read `as_learned`, centred, and projected on axes."""

    def __init__(
        self,
        means: Mapping[str, Tensor],
        axes: Mapping[str, Tensor],
        inverted: Sequence[str] = (),
        logarithmic: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.names, self.inverted, self.logarithmic = list(means), inverted, list(logarithmic or {})
        self.size = sum(matrix.shape[1] for matrix in axes.values()) or 1
        self.keep("constant", torch.zeros(1, 1))
        for number, name in enumerate(self.names):
            self.keep(f"mean{number}", means[name])
            self.keep(f"axes{number}", axes[name])
        for number, marked in enumerate((logarithmic or {}).values()):
            self.keep(f"marked{number}", marked)

    constant: Tensor

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        marks = {name: self.get_buffer(f"marked{n}") for n, name in enumerate(self.logarithmic)}
        inputs = as_learned(inputs, self.inverted, marks)
        codes = [
            (inputs[name][..., None].flatten(1) - self.get_buffer(f"mean{n}")) @ self.get_buffer(f"axes{n}")
            for n, name in enumerate(self.names)
        ]
        return torch.cat(codes, dim=1) if codes else self.constant


def principal_encoder(
    inputs: Mapping[str, Tensor],
    cut: float,
    white: bool = False,
    inverted: Sequence[str] = (),
    overlaps: Mapping[str, Sequence[Tensor]] | None = None,
    logarithmic: Sequence[str] = (),
) -> Encoder:
    """Keeps each input's principal components down to `cut` of the largest.

    Each is divided by the geometric mean of its own size and the largest, since in a network full
    whitening would blow up sensor noise in the weak ones. An affine fit converges fully, and can be `white`.

    An input with `overlaps`, the inner products of its sensors' interpolants on each axis, is projected as a
    function. What is dropped then has no smooth part, and so hardly any effect on the solution.
    """
    means, axes, marks = {}, {}, {name: torch.tensor(True) for name in logarithmic}
    for name, values in as_learned(inputs, inverted, marks).items():
        rows = values.reshape(len(values), -1).double()
        means[name] = rows.mean(0)
        sizes, directions = principal_axes(rows - means[name], cut)
        # Variation at the level of rounding is no variation: such an input gets one component of zero.
        if not sizes[0] > 10 * torch.finfo(values.dtype).eps * means[name].norm():
            axes[name] = 0 * directions[:1].T
            continue
        if overlaps and name in overlaps:
            weighted = contract(directions.view(-1, *values.shape[1:]), overlaps[name], grid=True).flatten(1)
            directions = torch.linalg.solve(weighted @ directions.T, weighted)
        axes[name] = directions.T / (sizes if white else (sizes * sizes[0]).sqrt())
    return Encoder(means, axes, list(inverted), marks)


def plain_encoder(inputs: Mapping[str, Tensor]) -> Encoder:
    """Passes the sensors' values on as they are."""
    sizes = {name: values[0].numel() for name, values in inputs.items()}
    return Encoder(
        {n: torch.zeros(size) for n, size in sizes.items()}, {n: torch.eye(size) for n, size in sizes.items()}
    )


def layers(*sizes: int) -> Sequence[nn.Linear]:
    return cast(Sequence[nn.Linear], nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(sizes)))


class Identity(Part):
    def forward(self, code: Tensor) -> Tensor:
        return code


class Affine(Part):
    """All that an affine operator needs.

    It moves at `pace` times the trunk's rate. A slow one starts by passing on a one and the leading
    components. A linear trunk wants that: a fast branch drops weak components before the trunk has seen them.
    """

    def __init__(self, inputs: int, outputs: int, pace: float = 1.0) -> None:
        super().__init__()
        self.pace = pace
        # The bias is the first row, so that the optimizer sees one matrix.
        start = (
            torch.eye(inputs + 1, outputs)
            if pace < 1
            else nn.init.orthogonal_(torch.empty(inputs + 1, outputs))
        )
        self.weight = nn.Parameter(start / pace)

    def forward(self, code: Tensor) -> Tensor:
        return torch.addmm(self.weight[0], code, self.weight[1:], beta=self.pace, alpha=self.pace)


class Plain(Part):
    """The textbook's branch: tanh layers and a linear one."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.layers = layers(inputs, *[width] * depth, outputs)

    def forward(self, code: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            code = torch.tanh(layer(code))
        return self.layers[-1](code)


class Network(Part):
    """An affine path, and a SiLU network for what is not affine."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.direct = Affine(inputs, outputs)
        self.layers = layers(inputs, *[width] * depth, outputs)

    def hidden(self, code: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            code = silu(layer(code))
        return code

    def forward(self, code: Tensor) -> Tensor:
        return self.direct(code) + self.layers[-1](self.hidden(code))


class Gated(Network):
    """The same, with each layer blending two views of the input, so that products of inputs come easily."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__(inputs, outputs, width, depth)
        self.views = nn.Linear(inputs, 2 * width)

    def hidden(self, code: Tensor) -> Tensor:
        first, second = silu(self.views(code)).chunk(2, dim=1)
        for layer in self.layers[:-1]:
            code = torch.lerp(first, second, silu(layer(code)))
        return code


class Stacked(Part):
    """A SiLU network of its own for each coefficient, all in one batched product a layer."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.direct = Affine(inputs, outputs)
        shapes = list(pairwise([inputs, *[width] * depth, 1]))
        self.weights = nn.ParameterList(
            torch.empty(outputs, a, b).uniform_(-1, 1) / a**0.5 for a, b in shapes
        )
        self.biases = nn.ParameterList(torch.empty(outputs, 1, b).uniform_(-1, 1) / a**0.5 for a, b in shapes)

    def forward(self, code: Tensor) -> Tensor:
        hidden = code[None]
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = (silu(hidden) if number else hidden) @ weight + bias
        return self.direct(code) + hidden[..., 0].T
