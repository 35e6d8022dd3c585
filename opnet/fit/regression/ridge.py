"""Ridge and kernel regression in closed form, tuned by their exact leave-one-out errors (Allen, 1974)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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
TUNING_CASES, MOST_CENTRES, TUNING_MODES = 320, 2048, 48
#: The kernels that are scanned, with lengths in units of the features' spread.
SMOOTHNESS, LENGTHS, RIDGES = (2.5, math.inf, 1.5), (0.25, 1.0, 4.0, 16.0), (1e-11, 1e-6, 1e-2)
#: The best so many are tuned further, in strides of the lengths' logarithms. The ridge moves faster.
TUNED_KERNELS, TUNING_STEPS, FIRST_STRIDE, RIDGE_PACE = 2, 20, 0.4, 4
CASES_A_LENGTH, MOST_LEVELLED = 8, 12
#: The weakest ridge, in rounding errors of the matrix's trace.
FLOOR = 10
#: While tuning it is stronger, or rounding would steer the steps.
TUNING_FLOOR = 300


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


class RidgePath:
    """Every strength of ridge on one kernel matrix, from one eigendecomposition. The constant is free."""

    def __init__(self, matrix: Tensor, targets: Targets) -> None:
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
            self.error += float(errors[best]) / len(targets.sizes)


def _ridges(size: float, eps: float) -> Tensor:
    return torch.logspace(math.log10(size), math.log10(FLOOR * eps * size), 30, dtype=torch.float64)


def _strongest(errors: Tensor) -> int:
    """The strongest ridge that costs next to nothing amplifies the least noise in an input."""
    return int((errors <= 1.002 * errors.min() + 1e-8).nonzero()[0])


def fit_linear(encoding: Encoding, targets: Targets) -> LinearBranch:
    features = encoding.features
    if len(features) > MOST_CENTRES:
        return _normal_equations(features, targets)
    centres, weights, bias, _ = _solve(lambda left, right: left @ right.T, features, targets)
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
    return tuned_kernel(encoding, targets)[0]


def tuned_kernel(encoding: Encoding, targets: Targets) -> tuple[KernelBranch, float]:
    """The branch, and its mean leave-one-out error."""
    features = encoding.features
    some = subsample(len(features), TUNING_CASES)
    lengths, smoothness = _tune(features[some], targets.take(some))
    kernel = partial(matern, smoothness=smoothness)
    centres, weights, bias, error = _solve(kernel, features / lengths, targets)
    return KernelBranch(centres * lengths, lengths, smoothness, LinearBranch(weights, bias)), error


def _tune(features: Tensor, targets: Targets) -> tuple[Tensor, float]:
    """Each feature's length, and the smoothness: a scan of common lengths, and then gradient steps."""
    size = float(features.var(0).sum().sqrt()) or 1.0
    missed = partial(_leave_one_out, targets=targets, levels=_levels(features))
    least = TUNING_FLOOR * targets.eps * len(features)
    starts = []
    for smoothness in SMOOTHNESS:
        trials = []
        for length in LENGTHS:
            matrix = matern(features / (size * length), features / (size * length), smoothness)
            trials += [(float(missed(matrix, least + ridge)), length, ridge, smoothness) for ridge in RIDGES]
        starts.append(min(trials))

    directions, tried = _directions(features), []
    for _, length, ridge, smoothness in sorted(starts)[:TUNED_KERNELS]:
        moves = features.new_zeros(directions.shape[1] + 1, requires_grad=True)
        strides, signs = torch.full_like(moves, FIRST_STRIDE), torch.zeros_like(moves)
        for _ in range(TUNING_STEPS):
            with torch.enable_grad():
                lengths = size * length * torch.exp(directions @ moves[1:])
                matrix = matern(features / lengths, features / lengths, smoothness)
                error = missed(matrix, least + ridge * torch.exp(RIDGE_PACE * moves[0]))
            tried.append(Tuning(float(error.detach()), lengths.detach(), smoothness))
            if not error.isfinite():
                break
            # Rprop (Riedmiller and Braun, 1993): a stride grows while its sign stays, and halves if it turns.
            earlier, signs = signs, torch.autograd.grad(error, moves)[0].nan_to_num().sign()
            strides = torch.where(signs * earlier < 0, strides / 2, (1.2 * strides).clamp(max=FIRST_STRIDE))
            moves.data -= strides * signs
    return min(tried, key=attrgetter("error"))[1:]


def _directions(features: Tensor) -> Tensor:
    """(features, count): the ways in which the lengths' logarithms may move.

    They move together, with each feature's spread, and singly for the strongest features. With few
    cases for each, more single lengths would fit the leave-one-out error and not the data.
    """
    spreads = features.std(0)
    spreads = (spreads / spreads.max()).nan_to_num(1).clamp(min=1e-6)
    single = spreads.argsort(descending=True, stable=True)[: len(features) // CASES_A_LENGTH]
    trends = [torch.ones_like(spreads), spreads.log() / 4]
    return torch.cat([torch.stack(trends, dim=1), torch.eye(len(spreads)).to(spreads)[:, single]], dim=1)


def _levels(features: Tensor) -> list[Tensor]:
    """The cases on each inner level of the parameters that take only a few."""
    columns = [own for own in features.T if has_levels(own.numpy())][:MOST_LEVELLED]
    return [own == level for own in columns for level in own.unique()[1:-1]]


def _leave_one_out(matrix: Tensor, ridge: Tensor | float, targets: Targets, levels: list[Tensor]) -> Tensor:
    """The mean relative error of kernel regression with a free constant, and that of leaving out each level.

    A case left out alone has neighbours on its own levels, which rewards lengths too short to interpolate.
    """
    factor, failed = torch.linalg.cholesky_ex(matrix + ridge * torch.eye(len(matrix)).to(matrix))
    if failed:
        return matrix.new_tensor(math.inf)
    inverse = torch.cholesky_inverse(factor)
    sums = inverse.sum(1)
    inverse = inverse - torch.outer(sums, sums) / sums.sum()
    total = matrix.new_zeros(())
    for coefficients, sizes in zip(targets.coefficients, targets.sizes, strict=True):
        weights = inverse @ (coefficients - coefficients.mean(0))[:, :TUNING_MODES]
        total = total + (weights.norm(dim=1) / inverse.diagonal().abs() / sizes).mean()
        for level in levels:
            between = torch.linalg.solve_ex(inverse[level][:, level], weights[level]).result
            total = total + (between.norm(dim=1) / sizes[level]).mean() / len(levels)
    return total.nan_to_num(math.inf, math.inf)


def _solve(kernel: Kernel, features: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor, float]:
    """Centres, weights, bias and error, where coefficients = kernel(features, centres) @ weights + bias."""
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
        return centres, weights, mean - matrix.mean(0) @ weights, path.error
    # Nyström (Williams and Seeger, 2001): the same functions, made orthonormal, and fitted to every case.
    usable = path.values > path.floor
    whiten = path.vectors[:, usable] / path.values[usable].sqrt()
    error = path.error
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
    return centres, weights, mean - typical @ weights, error


def _damped(values: Tensor, vectors: Tensor, ridges: Tensor, right: Tensor) -> Tensor:
    """Solve (matrix + ridge) x = right, given the matrix's eigenpairs and a ridge for each column."""
    return vectors @ (vectors.T @ right / (values[:, None] + ridges))
