"""Piecewise polynomial regression, with its terms and its cells chosen by exact leave-one-out errors.

The terms are a sparse set of products of Chebyshev polynomials (Blatman and Sudret, 2011). Where the answer
changes sharply, the box of the features is bisected, as in multi-element chaos (Wan and Karniadakis, 2005).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.fit.regression.encoding import Encoding
from opnet.fit.regression.ridge import Targets
from opnet.model.regressors import PolynomialBranch
from opnet.numerics.chebyshev import chebyshev_table
from opnet.numerics.subsample import subsample

#: A cell's cost grows with its cases and the square of its terms.
MOST_CASES, MOST_TERMS, MOST_DEGREE = 4096, 600, 48
#: Terms beyond the first few need this many cases each to be of use. Few suffice to pick an axis to bisect.
FREE_TERMS, CASES_A_TERM, TRIAL_TERMS = 50, 1.7, 100
#: The terms are ranked again by what each fit shows, so many times at most.
RANKINGS = 3
#: Each degree counts as at least this much decay, so that ties go to the lower total degree.
SLOWEST_DECAY = 0.3
#: A cell also fits the cases this far beyond it, as a share of its width, so that it never extrapolates.
OVERLAP = 0.05
#: Bisection pays in few dimensions, and for halves that have this many cases for each dimension and one more.
MOST_BISECTED, FEWEST_CASES = 4, 3
#: Halves are split further unless they are this much worse than the whole, and kept if they are this good.
HOPELESS, GAIN = 10, 0.7
#: The passes over a design matrix in memory, as operations on each entry.
PASSES = 500
#: A term is a combination of the earlier ones if no more than this share of it is new.
DEPENDENT = 1e-9
#: Leave-one-out errors are worked out so many at a time, which stay in the processor's cache.
BLOCK = 2**16


@dataclass(frozen=True)
class Cell:
    """A series on the box from `low` to `high`, and the leave-one-out `errors` of its `cases`.

    `decay` is (features, degrees): how far, in the logarithm, the terms of each degree have fallen.
    """

    low: Tensor
    high: Tensor
    degrees: Tensor
    weights: Tensor
    cases: Tensor
    errors: Tensor
    decay: Tensor


def fit_polynomial(encoding: Encoding, targets: Targets) -> PolynomialBranch:
    some = subsample(len(encoding.features), MOST_CASES)
    return branch_of(Regression(encoding.features[some], targets.take(some)).cells())


def branch_of(cells: list[Cell]) -> PolynomialBranch:
    return PolynomialBranch(
        torch.stack([cell.low for cell in cells]),
        torch.stack([cell.high for cell in cells]),
        torch.cat([torch.full((len(cell.degrees),), number) for number, cell in enumerate(cells)]),
        torch.cat([cell.degrees for cell in cells]),
        torch.cat([cell.weights for cell in cells]),
    )


def _total(cells: list[Cell]) -> float:
    return sum(float(cell.errors.sum()) for cell in cells)


class Regression:
    """Least squares in which each case counts by its error relative to its own size.

    A cell whose mean error is below `goal` is not split. `work` counts the operations so far.
    """

    def __init__(self, features: Tensor, targets: Targets, goal: float = 0.0) -> None:
        self.features, self.goal, self.work = features, goal, 0
        self.widths = [own.shape[1] for own in targets.coefficients]
        self.wanted = torch.cat(list(targets.coefficients), dim=1)
        self.sizes = torch.stack(list(targets.sizes))
        self.importance = (self.sizes.mean(1, keepdim=True) / self.sizes).mean(0)

    def cells(self) -> list[Cell]:
        """They tile the features' box."""
        low, high = self.features.aminmax(dim=0)
        # Until a fit says more, the terms rank by their total degree, and weak features come late.
        spreads = self.features.std(0, correction=0).clamp(min=1e-30)
        decay = (1 + (spreads.max() / spreads).log())[:, None] * torch.arange(MOST_DEGREE + 1)
        whole = self._cell(
            low, torch.where(high > low, high, low + 1), torch.arange(len(self.features)), decay
        )
        return self._bisected(self._ranked(whole))

    def _bisected(self, whole: Cell) -> list[Cell]:
        dimensions = self.features.shape[1]
        if dimensions > MOST_BISECTED or whole.errors.mean() <= self.goal:
            return [whole]
        options = [halves for axis in range(dimensions) if (halves := self._halves(whole, axis))]
        halves = [self._ranked(half) for half in min(options, key=_total, default=[])]
        if not halves or min(float(half.errors.mean()) for half in halves) > HOPELESS * whole.errors.mean():
            return [whole]
        cells = [cell for half in halves for cell in self._bisected(half)]
        return cells if _total(cells) < GAIN * _total([whole]) else [whole]

    def _halves(self, whole: Cell, axis: int) -> list[Cell] | None:
        upper_low, lower_high = whole.low.clone(), whole.high.clone()
        upper_low[axis] = lower_high[axis] = (whole.low[axis] + whole.high[axis]) / 2
        along = self.features[whole.cases, axis]
        lower, upper = whole.cases[along <= upper_low[axis]], whole.cases[along > upper_low[axis]]
        if min(len(lower), len(upper)) < FEWEST_CASES * len(upper_low) + 1:
            return None
        # Cases on a few levels say nothing of the gap between a half's last level and its end.
        if min(len(self.features[cases, axis].unique()) for cases in (lower, upper)) <= FEWEST_CASES:
            return None
        return [
            self._cell(whole.low, lower_high, lower, whole.decay, TRIAL_TERMS),
            self._cell(upper_low, whole.high, upper, whole.decay, TRIAL_TERMS),
        ]

    def _ranked(self, best: Cell) -> Cell:
        for _ in range(RANKINGS if len(best.low) > 1 else 0):
            tried = self._cell(best.low, best.high, best.cases, best.decay)
            earlier, best = best, min(best, tried, key=lambda cell: _total([cell]))
            if _total([tried]) > GAIN * _total([earlier]):
                break
        return best

    def _cell(self, low: Tensor, high: Tensor, cases: Tensor, decay: Tensor, most: int = MOST_TERMS) -> Cell:
        """The best of the nested series whose terms come in the order of `decay`."""
        local = 2 * (self.features - low) / (high - low) - 1
        fitted = local.abs().amax(1) <= 1 + 2 * OVERLAP
        fitted[cases] = True
        own, local, importance = fitted.cumsum(0)[cases] - 1, local[fitted], self.importance[fitted, None]
        most = min(most, len(local) - 1, max(FREE_TERMS, int(len(local) / CASES_A_TERM) + FREE_TERMS // 3))
        degrees = _leading_terms(decay, max(1, most))
        design = importance.T.repeat(len(degrees), 1)
        # Terms run along the rows, since whole rows are the fastest to gather, and QR reads them that way.
        tables = chebyshev_table(local.T, int(degrees.max()) + 1).mT.contiguous()
        for table, column in zip(tables, degrees.T, strict=True):
            design[column > 0] *= table[column[column > 0]]
        design = design.T
        span, triangle = torch.linalg.qr(design)
        new = triangle.diagonal().abs() > DEPENDENT * design.norm(dim=0)
        if not new.all():
            degrees, (span, triangle) = degrees[new], torch.linalg.qr(design[:, new])
        wanted = self.wanted[fitted] * importance
        parts = span.T @ wanted
        self.work += span.numel() * (6 * sum(span.shape[1] + width for width in self.widths) + PASSES)
        errors = self._errors(span[own], parts, wanted[own], cases)
        means = errors.mean(0)
        count = 1 + int((means <= 1.02 * means.min() + 1e-14).nonzero()[0])
        errors = errors[:, count - 1].clone()
        weights = torch.linalg.solve_triangular(triangle[:count, :count], parts[:count], upper=True)
        blocks = zip(parts.split(self.widths, dim=1), self.sizes[:, cases].mean(1), strict=True)
        gains = torch.stack([block.norm(dim=1) / size for block, size in blocks]).amax(0)
        return Cell(low, high, degrees[:count], weights, cases, errors, _decay(degrees, gains, decay))

    def _errors(self, span: Tensor, parts: Tensor, wanted: Tensor, cases: Tensor) -> Tensor:
        """(cases, terms): each case's error in its worst output, if the orthonormal terms end at each one."""
        outputs = parts.split(self.widths, dim=1)
        products = [(own @ own.T).tril() + (own @ own.T).tril(-1) for own in outputs]
        errors, step = torch.empty_like(span), max(1, BLOCK // span.shape[1])
        for rows in (slice(start, start + step) for start in range(0, len(span), step)):
            terms, worst = span[rows], span.new_zeros(())
            residuals = torch.addmm(wanted[rows], terms, parts, alpha=-1).split(self.widths, dim=1)
            sizes = self.sizes[:, cases[rows], None]
            for residual, own, product, size in zip(residuals, outputs, products, sizes, strict=True):
                # What dropping each term adds to the squared error. Summed from the last, nothing cancels.
                added = terms * (2 * residual @ own.T + terms @ product)
                squares = torch.cat([added[:, 1:], residual.square().sum(1, keepdim=True)], dim=1)
                worst = worst.maximum(squares.flip(1).cumsum(1).flip(1) / size.square())
            unexplained = (1 - terms.square().cumsum(1)).clamp(min=1e-14)
            errors[rows] = worst.sqrt() / unexplained / self.importance[cases[rows], None]
        return errors


def _leading_terms(decay: Tensor, count: int) -> Tensor:
    """The degrees, (count, features), of the terms whose decays add up to the least."""
    totals, degrees = decay.new_zeros(1), torch.zeros(1, 0, dtype=torch.long)
    for own in decay:
        totals, order = (totals[:, None] + own).flatten().sort(stable=True)
        totals, order = totals[:count], order[:count]
        degrees = torch.cat([degrees[order // len(own)], order[:, None] % len(own)], dim=1)
    return degrees


def _decay(degrees: Tensor, gains: Tensor, earlier: Tensor) -> Tensor:
    """From what each term added to a fit. Past the degrees that were tried, the decay keeps its mean pace."""
    if len(gains) < 2 or not gains[1:].any():
        return earlier
    fallen = (gains[1:].max() / gains[1:]).log().clamp(max=-math.log(1e-16))
    every, decay = torch.arange(MOST_DEGREE + 1), earlier.clone()
    for axis, column in enumerate(degrees[1:].T):
        if highest := int(column.max()):
            least = torch.where(column >= every[: highest + 1, None], fallen, math.inf).amin(1)
            beyond = (every - highest).clamp(min=0) * least[-1] / highest
            decay[axis] = least[every.clamp(max=highest)] + beyond + SLOWEST_DECAY * every
    return decay
