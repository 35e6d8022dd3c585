"""Kernel regression that learns each input's warp and length, and which inputs the answer is linear in.

All are found by gradient steps on the exact leave-one-out error and the marginal likelihood
(Rasmussen and Williams, 2006, chapter 5).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opnet.data.split import has_levels
from opnet.fit.regression.encoding import Encoding
from opnet.fit.regression.ridge import TUNING_MODES, Targets, solve
from opnet.model.regressors import KernelBranch, Warp, warped
from opnet.numerics.gaussian_process import covariance
from opnet.numerics.subsample import subsample

#: A step's cost is cubic, so the kernel is tuned on some of the cases.
TUNING_CASES = 320
#: The kernels that are scanned for a start, with lengths in units of the features' spread.
SMOOTHNESS, LENGTHS, RIDGES = (2.5, math.inf, 1.5), (0.25, 1.0, 4.0, 16.0), (1e-11, 1e-6, 1e-2)
#: Each round takes so many steps with so many of the best kernels.
ROUNDS = ((2, 12), (1, 40))
#: A search ends when so many steps have lowered the loss by less than this.
PATIENCE, GAIN = 8, 0.02
#: Strides are in the lengths' logarithms. The ridge moves faster, and the warps slower.
FIRST_STRIDE, LONGEST_STRIDE, RIDGE_PACE, WARP_PACE = 0.4, 0.8, 4, 0.25
#: The linear factor starts with this weight beside the constant's. A warp of exactly zero has no gradient.
FIRST_SLOPE, FIRST_BEND = 0.3, 1e-4
#: Each move must lower the loss by about this over the number of cases.
PENALTY = 1.3
#: About what one move gains by chance, in the loss times the number of cases.
CHANCE_GAIN = 0.2
CASES_A_LENGTH, MOST_LEVELLED = 8, 12
#: The weakest ridge, in rounding errors of the matrix's trace. With a weaker one, rounding steers the steps.
FLOOR = 300
#: Keeps logarithms and ratios finite for an input or output that never varies.
TINY = 1e-30


def fit_kernel(encoding: Encoding, targets: Targets) -> KernelBranch:
    return tuned_kernel(encoding, targets)[0]


def tuned_kernel(encoding: Encoding, targets: Targets) -> tuple[KernelBranch, float]:
    """The branch, and its mean leave-one-out error."""
    some = subsample(len(encoding.features), TUNING_CASES)
    family = _Family(encoding.take(some), targets.take(some))
    searches = [family.start(smoothness) for smoothness in SMOOTHNESS]
    plain = min(search.loss for search in searches)
    for count, steps in ROUNDS:
        searches = sorted(searches, key=lambda search: search.loss)[:count]
        for search in searches:
            search.descend(steps)
    best = searches[0]
    # Many moves can fit a few cases by chance, so they are shrunk unless they gain far more than that would.
    gain = len(some) * max(plain - best.loss, 0.0) if math.isfinite(plain) else math.inf
    share = 1 / (1 + (CHANCE_GAIN * len(best.best) / max(gain, TINY)) ** 2)
    powers, lengths, slopes = family.parameters(share * best.best, best.length)
    warp = Warp(encoding.curvatures, powers)

    def kernel(left: Tensor, right: Tensor) -> Tensor:
        return covariance(left, right, lengths, slopes, best.smoothness)

    centres, linear, error = solve(kernel, warp(encoding.features), targets)
    return KernelBranch(centres, lengths, best.smoothness, linear, slopes, warp), error


class _Family:
    """The kernels on some cases. `moves` leads from a plain one to any: (ridge, lengths, slopes, warps)."""

    def __init__(self, encoding: Encoding, targets: Targets) -> None:
        self.features, self.curvatures, self.targets = encoding.features, encoding.curvatures, targets
        self.spreads = self.features.std(0, correction=0)
        self.size = float(self.spreads.norm()) or 1.0
        self.levels = _levels(self.features)
        self.directions = _directions(self.spreads, encoding, len(self.features) // CASES_A_LENGTH)
        self.warpable = torch.eye(len(self.spreads)).to(self.spreads)[:, encoding.parameters]
        self.counts = [1, self.directions.shape[1], self.directions.shape[1], self.warpable.shape[1]]

    def parameters(self, moves: Tensor, length: float) -> tuple[Tensor, Tensor, Tensor]:
        """Each feature's power, length and slope."""
        _, longer, steeper, bent = moves.split(self.counts)
        powers = self.curvatures + self.warpable @ (WARP_PACE * bent + FIRST_BEND)
        # A warp is to change a feature's shape, and not its spread.
        variances = warped(self.features, self.curvatures, powers).var(0, correction=0)
        unit = self.size * ((variances + TINY) / (self.spreads.square() + TINY)).sqrt()
        lengths = unit * length * torch.exp(self.directions @ longer)
        return powers, lengths, FIRST_SLOPE * torch.exp(self.directions @ steeper) / unit

    def matrix(self, moves: Tensor, length: float, smoothness: float) -> Tensor:
        powers, lengths, slopes = self.parameters(moves, length)
        places = warped(self.features, self.curvatures, powers)
        matrix = covariance(places, places, lengths, slopes, smoothness)
        return matrix / matrix.diagonal().mean()

    def loss(self, matrix: Tensor, ridge: Tensor | float) -> Tensor:
        least = FLOOR * self.targets.eps * len(matrix)
        return _loss(matrix + (least + ridge) * torch.eye(len(matrix)).to(matrix), self.targets, self.levels)

    def start(self, smoothness: float) -> _Search:
        moves, trials = self.features.new_zeros(sum(self.counts)), []
        for length in LENGTHS:
            matrix = self.matrix(moves, length, smoothness)
            trials += [(float(self.loss(matrix, ridge)), length, ridge) for ridge in RIDGES]
        return _Search(self, smoothness, *min(trials), moves)


@dataclass
class _Search:
    """Rprop (Riedmiller and Braun, 1993): a stride grows while its sign stays, and halves if it turns."""

    family: _Family
    smoothness: float
    loss: float
    length: float
    ridge: float
    best: Tensor
    history: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.moves, self.signs = self.best, torch.zeros_like(self.best)
        self.strides = torch.full_like(self.best, FIRST_STRIDE)

    @torch.enable_grad()
    def descend(self, steps: int) -> None:
        family = self.family
        for _ in range(steps):
            if len(self.history) > PATIENCE and self.history[-PATIENCE] - self.loss < GAIN:
                return
            moves = self.moves.clone().requires_grad_()
            matrix = family.matrix(moves, self.length, self.smoothness)
            loss = family.loss(matrix, self.ridge * torch.exp(RIDGE_PACE * moves[0]))
            # The ridge and the common length are free.
            loss = loss + PENALTY * moves[2:].square().log1p().sum() / len(matrix)
            if loss < self.loss:
                self.loss, self.best = float(loss.detach()), self.moves
            self.history.append(self.loss)
            if not loss.isfinite():
                self.moves, self.strides = self.best, self.strides / 2
                continue
            signs = torch.autograd.grad(loss, moves)[0].nan_to_num().sign()
            turned = signs * self.signs < 0
            self.strides = torch.where(turned, self.strides / 2, 1.2 * self.strides).clamp(max=LONGEST_STRIDE)
            self.signs = signs.masked_fill(turned, 0)
            self.moves = self.moves - self.strides * self.signs


def _directions(spreads: Tensor, encoding: Encoding, singles: int) -> Tensor:
    """(features, count): the ways in which the logarithms of the lengths, or of the slopes, may move.

    They move together, singly for parameters, and for a function's components as one, with their spreads,
    and singly for the strongest. More would fit the leave-one-out error and not the data.
    """
    every, functions = torch.eye(len(spreads)).to(spreads), ~encoding.parameters
    spreads = (spreads / spreads.max()).nan_to_num(1).clamp(min=1e-6)
    directions = [torch.ones_like(spreads)[:, None]]
    if len(spreads) > 1:
        directions.append(every[:, encoding.parameters])
    for own in every.split([axes.shape[1] for axes in encoding.axes.values()], dim=1):
        members = own.sum(1, keepdim=True) * functions[:, None]
        if members.any():
            directions += [members, members * spreads.log()[:, None] / 4]
    strongest = spreads.argsort(descending=True, stable=True)
    return torch.cat([*directions, every[:, strongest[functions[strongest]][:singles]]], dim=1)


def _levels(features: Tensor) -> list[Tensor]:
    """The cases on each inner level of the parameters that take only a few."""
    columns = [own for own in features.T if has_levels(own.numpy())][:MOST_LEVELLED]
    return [own == level for own in columns for level in own.unique()[1:-1]]


def _loss(matrix: Tensor, targets: Targets, levels: list[Tensor]) -> Tensor:
    """For kernel regression with a free constant: the logarithm of the mean relative leave-one-out error,
    averaged with the negative log likelihood of a case. Alone, the first overfits and the second misses.

    A case left out alone has neighbours on its own levels, which rewards lengths too short to interpolate.
    So the error of leaving out each level is added.
    """
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        return matrix.new_tensor(math.inf)
    inverse = torch.cholesky_inverse(factor)
    sums = inverse.sum(1)
    inverse = inverse - torch.outer(sums, sums) / sums.sum()
    surprise = (factor.diagonal().log().sum() + sums.sum().log() / 2) / max(1, len(matrix) - 1)
    error = matrix.new_tensor(TINY)
    for coefficients, sizes in zip(targets.coefficients, targets.sizes, strict=True):
        wanted = (coefficients - coefficients.mean(0))[:, :TUNING_MODES]
        weights = inverse @ wanted
        surprise = surprise + ((weights * wanted).sum().abs() + TINY).log() / (2 * len(targets.sizes))
        error = error + (weights.norm(dim=1) / inverse.diagonal().abs() / sizes).mean()
        for level in levels:
            between = torch.linalg.solve_ex(inverse[level][:, level], weights[level]).result
            error = error + (between.norm(dim=1) / sizes[level]).mean() / len(levels)
    return ((error.log() + surprise) / 2).nan_to_num(math.inf, math.inf, math.inf)
