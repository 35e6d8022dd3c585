"""Each answer's error from data alone, by normalised conformal prediction (Papadopoulos et al., 2008).

Held-out cases show how the error depends on a Gaussian process's deviation at the input, on the answer's
size and on the input itself. A quantile of their errors, each over the one expected so, scales the bound.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opnet.data.cases import Cases
from opnet.errors import UserError
from opnet.fields import Points
from opnet.model.chunks import batches
from opnet.model.operator import Operator
from opnet.model.regressors import KernelBranch
from opnet.numerics.gaussian_process import LEAST_NOISE, covariance
from opnet.numerics.subsample import subsample
from opnet.report.metrics import answer, case_errors
from opnet.report.wording import counted
from opnet.runs.coverage.functions import Ellipsoid
from opnet.runs.coverage.parameters import Parameter
from opnet.runs.folder import StoredRun

#: The bound fails for one unseen case in so many. It takes one fewer to calibrate it.
ONE_IN = 20
#: These bound the cost: the cases of the process, the points that show an answer's size, and a batch.
MOST_CENTRES, MOST_POINTS, BATCH = 512, 128, 4096
#: One of the inputs' features helps to predict the error for every so many held-out cases.
CASES_A_FEATURE, MOST_FEATURES = 15, 4
#: The ridge of that regression, in cases.
RIDGE = 3.0
#: Past the deviations of the held-out cases, the bound grows as this power of the deviation.
GROWTH = 2
#: An error below this is the rounding of double precision.
LEAST_ERROR = 1e-15


@torch.no_grad()
def calibrate(run: StoredRun, cases: Cases, folds: Sequence[tuple[Tensor, Tensor]] = ()) -> dict[str, Any]:
    """For `history["calibration"]`, from the validation cases or else from cross-validation.

    Each of `folds` has places among the training and then the validation cases, and the errors there.
    """
    train, validation = cases.train, cases.validation
    if not (train and validation and train.inputs):
        return {"cases": 0}
    # Only a fit that was cross-validated has learned from the validation cases too.
    some = torch.arange(len(train)) if folds else subsample(len(train), MOST_CENTRES)
    inputs = {name: torch.cat([own[some], validation.inputs[name]]) for name, own in train.inputs.items()}
    every = torch.arange(len(some) + len(validation))
    learned = every if folds else every[: len(some)]
    folds = folds or [(every[len(some) :], case_errors(run.operator, run.signature, validation))]
    held, errors = (torch.cat(own) for own in zip(*folds, strict=True))
    measured = ~errors.isnan()
    if (distinct := len(held[measured].unique())) < ONE_IN - 1:
        return {"cases": distinct}

    features = _features(run, inputs)[0]
    views, deviations = [features, *_kernel_features(run.operator, inputs)], []
    for part, _ in folds:
        others = learned[~torch.isin(learned, part)]
        deviations.append(torch.column_stack([_deviation(view[part], view[others]) for view in views]))
    inputs = {name: own[held] for name, own in inputs.items()}
    leading = features.var(0).argsort(descending=True)[: min(distinct // CASES_A_FEATURE, MOST_FEATURES)]
    signs = _signs(run, inputs, torch.cat(deviations), features[held][:, leading])[measured]
    logarithms = errors[measured].clamp(LEAST_ERROR, 1 / LEAST_ERROR).log()
    slopes, left_out = _regress(signs, logarithms)
    rank = math.ceil((len(left_out) + 1) * (ONE_IN - 1) / ONE_IN)
    return {
        "cases": distinct,
        "centres": [view[learned[subsample(len(learned), MOST_CENTRES)]] for view in views],
        "leading": leading,
        "ends": torch.stack(signs.aminmax(dim=0)),
        "slopes": slopes,
        "level": float(logarithms.mean() - signs.mean(0) @ slopes + left_out.kthvalue(rank).values),
    }


@torch.no_grad()
def error_bound(run: StoredRun, inputs: Mapping[str, Tensor]) -> Tensor:
    """(cases,): the relative error, in the worst output, that 95% of cases like the data's stay within."""
    calibration = run.history.get("calibration")
    if calibration is None:
        raise UserError(
            "This run has no calibration of its errors: it is unfinished, or from an earlier version of "
            "opnet. Resume it, or train it again."
        )
    if "slopes" not in calibration:
        raise UserError(
            f"There are too few cases to calibrate a bound on the error: it takes {ONE_IN - 1} that a fit "
            f"has not seen, and this run has {counted(calibration['cases'], 'such case')}. "
            "Only a share of the cases is held out, so train on several times that many."
        )
    inputs = {name: values.detach().cpu() for name, values in inputs.items()}
    features, unseen = _features(run, inputs)
    views = [features, *_kernel_features(run.operator, inputs)]
    deviations = torch.column_stack(list(map(_deviation, views, calibration["centres"])))
    signs = _signs(run, inputs, deviations, features[:, calibration["leading"]])
    low, high = calibration["ends"]
    beyond = (signs[:, 0] - high[0]).clamp(min=0)
    logarithms = calibration["level"] + signs.clamp(low, high) @ calibration["slopes"] + GROWTH * beyond
    return (logarithms.exp() + unseen).nan_to_num(math.inf, math.inf)


def _features(run: StoredRun, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """With a variance of about one for each input; and the share of the inputs in shapes that are new."""
    columns, unseen = [], torch.zeros(())
    for check in run.coverage.checks:
        if isinstance(check, Parameter):
            columns.append(check.share(inputs)[:, None] * math.sqrt(12))
        elif isinstance(check, Ellipsoid):
            components, residual = map(torch.cat, zip(*map(check.components, batches(inputs)), strict=True))
            columns.append(components.double())
            unseen = unseen + residual * (residual > check.most_residual)
    return torch.cat(columns, dim=1), unseen


def _kernel_features(operator: Operator, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """If the branch is a kernel: the features as it warps them and counts their distances."""
    branch = operator.branch
    if not (isinstance(branch, KernelBranch) and branch.warp):
        return []
    parts = ({name: values.to(operator.like) for name, values in part.items()} for part in batches(inputs))
    code = torch.cat([operator.encoder(part) for part in parts])
    spread = (branch.centres / branch.lengths).std(0).norm().clamp(min=LEAST_ERROR)
    return [(branch.warp(code) / branch.lengths / spread).cpu().double()]


def _deviation(features: Tensor, known: Tensor) -> Tensor:
    """The standard deviation of a Gaussian process whose values are given at the `known` features."""
    centres = known[subsample(len(known), MOST_CENTRES)]
    mean, size = centres.mean(0), centres.std(0).norm().clamp(min=1)
    centres, one = (centres - mean) / size, torch.ones(())
    matrix = covariance(centres, centres, one, one, 2.5)
    factor = torch.linalg.cholesky(matrix + LEAST_NOISE * matrix.trace() * torch.eye(len(matrix)))
    variances = []
    for places in ((features - mean) / size).split(BATCH):
        parts = torch.linalg.solve_triangular(factor, covariance(centres, places, one, one, 2.5), upper=False)
        variances.append(1 + places.square().sum(1) - parts.square().sum(0))
    return torch.cat(variances).clamp(min=LEAST_NOISE).sqrt()


def _signs(run: StoredRun, inputs: Mapping[str, Tensor], deviations: Tensor, features: Tensor) -> Tensor:
    """What tells of a hard case: the logarithms of its deviations and its answer's size, and its features."""
    points = run.layout.take(slice(1))
    if points.count > MOST_POINTS:
        some = subsample(points.count, MOST_POINTS)
        points = Points(tuple(own[:, some] for own in points.scattered().coords), grid=False)
    outputs = answer(run.operator, inputs, points).values()
    squares = torch.stack([own.reshape(len(own), -1).double().square().nanmean(1) for own in outputs])
    size = (squares + torch.finfo(squares.dtype).tiny).log().mean(0) / 2
    return torch.column_stack([deviations.log(), size.nan_to_num(0, 0), features])


def _regress(signs: Tensor, logarithms: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes of a ridge regression, and its leave-one-out residuals."""
    spreads = signs.std(0).clamp(min=1e-6)
    scaled = (signs - signs.mean(0)) / spreads
    inverse = torch.linalg.solve(scaled.T @ scaled + RIDGE * torch.eye(len(spreads)), scaled.T)
    slopes, leverages = inverse @ logarithms, 1 / len(signs) + (scaled * inverse.T).sum(1)
    return slopes / spreads, (logarithms - logarithms.mean() - scaled @ slopes) / (1 - leverages)
