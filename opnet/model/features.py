"""The feature maps. Each is a function from what is known about an axis to its `Features`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.model.envelope import Envelope
from opnet.model.polynomials import Piecewise, polynomials, through
from opnet.model.waves import COSINE, SINE, Features, Waves
from opnet.numerics.chebyshev import Partition


@dataclass(frozen=True)
class Correlation:
    """A Gaussian kernel on an axis scaled to [0, 1], for values recorded at `positions`.

    `warp` stretches the start of the axis, where diffusion is fast. `noise` is a share of the variance.
    """

    positions: Tensor
    length: float
    warp: float
    noise: float


def warped(unit: Tensor, warp: float) -> Tensor:
    return torch.log1p(unit.clamp(min=0) * warp) / math.log1p(warp) if warp else unit


@dataclass(frozen=True)
class Axis:
    """One coordinate, as one output needs it.

    `mesh` resolves the output, `order` is its highest derivative in the equations, and each derivative
    grows it by `rate`. Features may build in `periodic` and `vanishing`; what they leave, others enforce.
    """

    name: str
    mesh: Partition
    order: int
    rate: float
    periodic: bool
    vanishing: tuple[int, int]
    scaled: bool
    correlation: Callable[[], Correlation]

    @property
    def low(self) -> float:
        return self.mesh.breaks[0]

    @property
    def length(self) -> float:
        return self.mesh.breaks[-1] - self.low

    @property
    def line(self) -> list[float]:
        return [2 / self.length, -1.0] if self.scaled else [1.0, self.low]


def _multiples(step: float, count: int) -> Tensor:
    return step * torch.arange(1, count + 1, dtype=torch.float64)


def identity(axis: Axis) -> Features:
    return Waves(axis.low, _multiples(1, 0), [], axis.line)


def fourier_time(axis: Axis, modes: int = 10) -> Features:
    if axis.name != "t":
        return identity(axis)
    if not 0.05 <= axis.length <= 2 or not modes:
        raise UserError(
            f"features=fourier_time repeats every 2 units of time, which does not suit a span of "
            f"{axis.length:g} with {modes} modes. Use features=fourier, which scales to the domain."
        )
    return Waves(0.0, _multiples(math.pi, modes), [COSINE, SINE])


def fourier(axis: Axis, modes: int | None = None) -> Features:
    step = math.pi / axis.length * (2 if axis.periodic else 1)
    if modes is None:
        modes = min(32, int(4 * axis.rate / step))
    if axis.periodic:
        return Waves(axis.low, _multiples(step, max(1, modes)), [COSINE, SINE], periodic=True)
    return Waves(axis.low, _multiples(step, modes), [COSINE, SINE], axis.line)


def chebyshev(axis: Axis, modes: int | None = None) -> Features:
    """`modes` is the number of terms on each piece."""
    least = axis.order + sum(axis.vanishing) + 1
    mesh = Partition(axis.mesh.breaks, [max(least, modes or terms) for terms in axis.mesh.terms])
    return polynomials(mesh, axis.order, axis.rate, axis.periodic, axis.vanishing)


def kernel(axis: Axis) -> Features:
    """The kernel's interpolants of its own eigenvectors.

    They are orthonormal on the recorded positions, and no combination of them hides between those, so a
    fit to data alone cannot wiggle there.
    """
    found = axis.correlation()
    envelope = Envelope([0.0, 1.0], axis.vanishing, 1.0)

    def covariances(unit: Tensor) -> Tensor:
        apart = warped(unit, found.warp)[:, None] - warped(found.positions, found.warp)
        apart = torch.sin(math.pi * apart) / math.pi if axis.periodic else apart
        return (
            torch.exp(-((apart / found.length) ** 2) / 2)
            * envelope(unit, 0)[:, None]
            * envelope(found.positions, 0)
        )

    sizes, vectors = torch.linalg.eigh(covariances(found.positions))
    kept = sizes > sizes[-1] * max(1e-13, 0.1 * found.noise / len(sizes))
    mixing = (vectors[:, kept] / sizes[kept]).flip(1) * len(sizes) ** 0.5
    # As polynomials, since the sum over kernels cancels too heavily for single precision.
    count = math.ceil(max(1 / (2.5 * found.length), math.log1p(found.warp) / 1.5))
    if axis.periodic:
        # Its eigenvectors are then whole waves, however long the kernel; a piece holds about two.
        count = max(count, math.ceil(mixing.shape[1] / 5))
    edges = torch.linspace(0, 1, count + 1, dtype=torch.float64)
    edges = torch.expm1(edges * math.log1p(found.warp)) / found.warp if found.warp else edges
    breaks = [axis.low, *(axis.low + axis.length * edges[1:-1]).tolist(), axis.mesh.breaks[-1]]
    fitted = through(
        lambda x: covariances((x - axis.low) / axis.length) @ mixing, Partition(breaks, [24] * count)
    )
    return Piecewise(breaks, fitted.coefficients, axis.periodic, list(axis.vanishing))
