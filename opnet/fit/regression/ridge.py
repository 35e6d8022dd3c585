"""Ridge and kernel regression in closed form, tuned by their exact leave-one-out errors (Allen, 1974)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.data.split import has_levels
from opnet.fit.regression.encoding import Encoding
from opnet.model.regressors import KernelBranch, LinearBranch
from opnet.numerics.gaussian_process import matern
from opnet.numerics.subsample import subsample

Kernel = Callable[[Tensor, Tensor], Tensor]

#: The cost of an exact fit is cubic, so the kernel is tuned on some cases and centred on some more.
TUNING_CASES, MOST_CENTRES = 512, 2048
TUNING_MODES, MOST_LENGTHS = 48, 12
SMOOTHNESS = (2.5, math.inf, 1.5)
#: The weakest ridge, in rounding errors of the matrix's trace.
FLOOR = 10


@dataclass(frozen=True)
class Targets:
    """For each output: its (cases, modes) coefficients, and the size of each case in the same units.

    `eps` is the precision in which the branch will run, which limits how sharp a fit may be.
    """

    coefficients: Sequence[Tensor]
    sizes: Sequence[Tensor]
    eps: float

    def take(self, cases: Tensor) -> Targets:
        coefficients, sizes = ([own[cases] for own in part] for part in (self.coefficients, self.sizes))
        return Targets(coefficients, sizes, self.eps)


class Tuning(NamedTuple):
    error: float
    lengths: Tensor
    smoothness: float


ERROR = attrgetter("error")


class RidgePath:
    """Every strength of ridge on one kernel matrix, from one eigendecomposition. The constant is free.

    `error` also counts what is missed when each of `levels`, a set of cases, is left out whole.
    """

    def __init__(self, matrix: Tensor, targets: Targets, levels: Sequence[Tensor] = ()) -> None:
        centred = matrix - matrix.mean(0) - matrix.mean(1, keepdim=True) + matrix.mean()
        size = float(matrix.trace()) or 1.0
        # Sending the constant's eigenvalue below zero keeps it apart from the null space.
        values, vectors = torch.linalg.eigh(centred.sub_(size / len(matrix)))
        self.values, self.vectors = values[1:].clamp(min=0), vectors[:, 1:]
        self.floor = FLOOR * targets.eps * size
        ridges = _ridges(size, targets.eps)
        inverses = 1 / (self.values + ridges[:, None])
        diagonals = inverses @ self.vectors.T.square()
        self.ridges, self.error = [], 0.0
        for coefficients, sizes in zip(targets.coefficients, targets.sizes, strict=True):
            rotated = self.vectors.T @ coefficients[:, :TUNING_MODES]
            missed = (self.vectors @ (inverses[..., None] * rotated)).norm(dim=2) / diagonals
            errors = (missed / sizes).mean(1)
            best = _strongest(errors)
            self.ridges.append(float(ridges[best]))
            between = [self._missed(level, inverses[best], rotated) / sizes[level] for level in levels]
            error = errors[best] + sum(own.mean() / len(levels) for own in between)
            self.error += float(error) / len(targets.sizes)

    def _missed(self, cases: Tensor, inverse: Tensor, rotated: Tensor) -> Tensor:
        """The error of each of `cases` in a fit without any of them."""
        rows = self.vectors[cases] * inverse
        missed = torch.linalg.solve_ex(rows @ self.vectors[cases].T, rows @ rotated).result
        return missed.norm(dim=1).nan_to_num(math.inf)


def _ridges(size: float, eps: float) -> Tensor:
    return torch.logspace(math.log10(size), math.log10(FLOOR * eps * size), 30, dtype=torch.float64)


def _strongest(errors: Tensor) -> int:
    """The strongest ridge that costs next to nothing amplifies the least noise in an input."""
    return int((errors <= 1.002 * errors.min() + 1e-8).nonzero()[0])


def fit_linear(encoding: Encoding, targets: Targets) -> LinearBranch:
    features = encoding.features
    if len(features) > MOST_CENTRES:
        return _normal_equations(features, targets)
    centres, weights, bias = _solve(lambda left, right: left @ right.T, features, targets)
    return LinearBranch(centres.T @ weights, bias)


def _normal_equations(features: Tensor, targets: Targets) -> LinearBranch:
    """Ridge regression on every case, since an input may vary in only a few. Some are left out in turn."""
    centre, some = features.mean(0), subsample(len(features), MOST_CENTRES)
    centred = features - centre
    values, vectors = torch.linalg.eigh(centred.T @ centred)
    inverses = 1 / (values.clamp(min=0) + _ridges(float(values.sum()) or 1.0, targets.eps)[:, None])
    rotated = centred[some] @ vectors
    unexplained = (1 - 1 / len(features) - inverses @ rotated.T.square()).clamp(min=1e-9)
    weights, biases = [], []
    for wanted, sizes in zip(targets.coefficients, targets.sizes, strict=True):
        mean = wanted.mean(0)
        right = vectors.T @ (centred.T @ (wanted - mean))
        fitted = rotated @ (inverses[..., None] * right[:, :TUNING_MODES])
        missed = fitted.sub_((wanted[some] - mean)[:, :TUNING_MODES]).norm(dim=2) / unexplained
        weights.append(vectors @ (inverses[_strongest((missed / sizes[some]).mean(1)), :, None] * right))
        biases.append(mean - centre @ weights[-1])
    return LinearBranch(torch.cat(weights, dim=1), torch.cat(biases))


def fit_kernel(encoding: Encoding, targets: Targets) -> KernelBranch:
    features = encoding.features
    some = subsample(len(features), TUNING_CASES)
    lengths, smoothness = _tune(encoding.take(some), targets.take(some))
    kernel = partial(matern, smoothness=smoothness)
    centres, weights, bias = _solve(kernel, features / lengths, targets)
    return KernelBranch(centres * lengths, lengths, smoothness, LinearBranch(weights, bias))


def _tune(encoding: Encoding, targets: Targets) -> tuple[Tensor, float]:
    """Search for the features' proportions, then the smoothness, then each group's own length."""
    features, groups, ones = encoding.features, encoding.groups, torch.ones_like(encoding.features[0])
    # A case left out alone has neighbours on its own levels, which rewards lengths too short to interpolate.
    columns = [own for own in features.T if has_levels(own.numpy())][:MOST_LENGTHS]
    levels = [own == level for own in columns for level in own.unique()[1:-1]]

    def trial(lengths: Tensor, smoothness: float) -> Tuning:
        scaled = features / lengths
        return Tuning(
            RidgePath(matern(scaled, scaled, smoothness), targets, levels).error, lengths, smoothness
        )

    def descend(best: Tuning, step: Tensor) -> Tuning:
        for factor in (step, 1 / step):
            start = best
            for _ in range(6):
                if (tried := trial(best.lengths * factor, best.smoothness)).error >= 0.995 * best.error:
                    break
                best = tried
            if best is not start:
                break
        return best

    def common_length(stretch: Tensor, smoothness: float) -> Tuning:
        unit = (float((features * stretch).var(0).sum().sqrt()) or 1.0) / stretch
        starts = (trial(length * unit, smoothness) for length in (0.25, 1, 4, 16))
        return descend(min(starts, key=ERROR), 2 * ones)

    best = min((common_length(own, SMOOTHNESS[0]) for own in _stretches(encoding, targets)), key=ERROR)
    best = min([best, *(common_length(1 / best.lengths, own) for own in SMOOTHNESS[1:])], key=ERROR)
    # With few cases for each length, separate lengths would fit the leave-one-out error and not the data.
    separate = groups.unique() if 1 < len(groups.unique()) <= min(MOST_LENGTHS, len(features) // 8) else []
    for step in (3, 1.5):
        for group in separate:
            best = descend(best, torch.where(groups == group, step, ones))
    return descend(best, 1.4 * ones)[1:]


def _stretches(encoding: Encoding, targets: Targets) -> Iterator[Tensor]:
    """Ways to weigh the features: alike, in the units in which they came, or by their linear effect."""
    cases, count = encoding.features.shape
    yield torch.ones_like(encoding.natural)
    if (encoding.natural != 1).any():
        yield encoding.natural
    if 1 < count <= cases // 3:
        slopes = fit_linear(encoding, targets).weights.norm(dim=1)
        slopes = (slopes / slopes.max().clamp(min=1e-300)).clamp(min=1e-3)
        yield from (slopes.sqrt(), slopes)


def _solve(kernel: Kernel, features: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
    """Centres, weights and bias, such that coefficients = kernel(features, centres) @ weights + bias."""
    some = subsample(len(features), MOST_CENTRES)
    centres = features[some]
    matrix = kernel(centres, centres)
    path = RidgePath(matrix, targets.take(some))
    wanted = torch.cat(list(targets.coefficients), dim=1)
    widths = torch.tensor([own.shape[1] for own in targets.coefficients])
    ridges, mean = wanted.new_tensor(path.ridges).repeat_interleave(widths), wanted.mean(0)
    wanted -= mean
    if len(some) == len(features):
        weights = _damped(path.values, path.vectors, ridges, wanted)
        return centres, weights, mean - matrix.mean(0) @ weights
    # Nyström (Williams and Seeger, 2001): the same functions, made orthonormal, and fitted to every case.
    usable = path.values > path.floor
    whiten = path.vectors[:, usable] / path.values[usable].sqrt()
    del matrix, path
    typical = reduce(Tensor.add_, (kernel(rows, centres).sum(0) for rows in features.split(512))) / len(
        wanted
    )
    count = whiten.shape[1]
    normal, right = whiten.new_zeros(count, count), whiten.new_zeros(count, len(mean))
    for rows, own in zip(features.split(512), wanted.split(512), strict=True):
        basis = (kernel(rows, centres) - typical) @ whiten
        normal.addmm_(basis.T, basis)
        right.addmm_(basis.T, own)
    values, vectors = torch.linalg.eigh(normal)
    weights = whiten @ _damped(values, vectors, ridges, right)
    return centres, weights, mean - typical @ weights


def _damped(values: Tensor, vectors: Tensor, ridges: Tensor, right: Tensor) -> Tensor:
    """Solve (matrix + ridge) x = right, given the matrix's eigenpairs and a ridge for each column."""
    return vectors @ (vectors.T @ right / (values[:, None] + ridges))
