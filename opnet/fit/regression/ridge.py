"""Ridge regression on any kernel in closed form, tuned by its exact leave-one-out errors (Allen, 1974)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from opnet.fit.regression.encoding import Encoding
from opnet.model.regressors import LinearBranch
from opnet.numerics.subsample import subsample

Kernel = Callable[[Tensor, Tensor], Tensor]

#: The cost of an exact fit is cubic, so it is centred on some of the cases, and tuned on the leading modes.
MOST_CENTRES, TUNING_MODES = 2048, 48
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
    centres, linear, _ = solve(lambda left, right: left @ right.T, features, targets)
    return LinearBranch(centres.T @ linear.weights, linear.bias)


def linear_error(features: Tensor, targets: Targets) -> float:
    """The mean leave-one-out error of a linear branch, on as many cases as an exact fit takes."""
    some = subsample(len(features), MOST_CENTRES)
    return RidgePath(features[some] @ features[some].T, targets.take(some)).error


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


def solve(kernel: Kernel, features: Tensor, targets: Targets) -> tuple[Tensor, LinearBranch, float]:
    """Centres, the map from kernel(features, centres) to the coefficients, and its leave-one-out error."""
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
        return centres, LinearBranch(weights, mean - matrix.mean(0) @ weights), path.error
    # Nyström (Williams and Seeger, 2001): the same functions, made orthonormal, and fitted to every case.
    usable = path.values > path.floor
    whiten = path.vectors[:, usable] / path.values[usable].sqrt()
    error = path.error
    del matrix, path
    typical = reduce(Tensor.add_, (kernel(rows, centres).sum(0) for rows in features.split(512)))
    typical /= len(features)
    count = whiten.shape[1]
    normal, right = whiten.new_zeros(count, count), whiten.new_zeros(count, len(mean))
    for rows, own in zip(features.split(512), wanted.split(512), strict=True):
        basis = (kernel(rows, centres) - typical) @ whiten
        normal.addmm_(basis.T, basis)
        right.addmm_(basis.T, own)
    values, vectors = torch.linalg.eigh(normal)
    weights = whiten @ _damped(values, vectors, ridges, right)
    return centres, LinearBranch(weights, mean - typical @ weights), error


def _damped(values: Tensor, vectors: Tensor, ridges: Tensor, right: Tensor) -> Tensor:
    """Solve (matrix + ridge) x = right, given the matrix's eigenpairs and a ridge for each column."""
    return vectors @ (vectors.T @ right / (values[:, None] + ridges))
