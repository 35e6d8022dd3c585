"""The fit of a problem's unknowns: refused with its cause, or in the plain values that a run keeps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from opnet.errors import RunFailed, UserError
from opnet.fit.inverse import estimation
from opnet.fit.inverse.estimation import Estimate
from opnet.fit.inverse.misses import Forward
from opnet.fit.inverse.readings import NOISY, PARTLY, Misfit, Readings, unexplained
from opnet.problem.problem import Problem
from opnet.problem.unknowns import Fitted

#: A number is not determined if it is bounded on one side, and its deviation is this many times its value.
UNBOUNDED = 10.0
#: Two numbers are hard to tell apart past this correlation, if that leaves each in doubt by this share.
CONFOUNDED, IN_DOUBT = 0.99, 0.1


def sizes_of(misfits: Mapping[str, Misfit]) -> dict[str, float]:
    return {name: own.size for name, own in misfits.items()}


def fit_unknowns(
    problem: Problem, forward: Forward, readings: Readings, seed: int
) -> tuple[Fitted, dict[str, Any]]:
    """The values, and what the run keeps of the fit. Values from the wrong equations mean nothing."""
    unknowns, names = list(problem.unknowns.values()), _listed(problem.unknowns)
    estimate = estimation.estimate(unknowns, forward, readings, seed)
    if estimate is None:
        cause = forward.cause or "some measured cases have no solution"
        raise UserError(f"Fitting {names} takes a solver, and there is none at or near the guesses: {cause}")
    misfits, outliers = readings.misfits(estimate.predicted), readings.outliers(estimate.predicted)
    shares = {name: own.size / own.spread for name, own in misfits.items()}
    notes = [own.sentence for own in outliers]
    if ruling := [own.sentence for own in outliers if own.outweigh]:
        raise RunFailed(f"{ruling[0]} They outweigh the other readings, so no value is given for {names}.")
    if remarks := unexplained(misfits, forward.error, {}):
        advice = f"So no value is given for {names}. Check the equations and the guesses."
        raise RunFailed(" ".join([remarks[0], advice, *notes]))
    best = min(shares, key=shares.__getitem__)
    poor = f"Check the guesses and the equations: the best fit found misses {best} by {shares[best]:.0%} of "
    poor = f"{poor}its spread.\n" if shares[best] > PARTLY else ""
    if len(estimate.undetermined) > 1:
        raise RunFailed(
            f"{poor}The measurements cannot tell {_listed(estimate.undetermined)} apart: they can change "
            "together and leave every reading as it is. Give the value of one, or fit the combination that "
            "matters."
        )

    rows = np.split(np.arange(len(estimate.coefficients)), np.cumsum([own.size for own in unknowns])[:-1])
    numbers = {own.name: int(row[0]) for own, row in zip(unknowns, rows, strict=True) if not own.over}
    unbounded = np.linalg.norm(estimate.factor, axis=1) > UNBOUNDED * abs(estimate.coefficients)
    loose = [name for name in estimate.one_sided if unbounded[numbers[name]]]
    if free := estimate.undetermined or loose or estimate.by_chance:
        raise RunFailed(
            f"{poor}The measurements do not determine {_listed(free)}: far other values fit them as well. "
            "Give the value, or measure something that depends on it."
        )
    fitted = {}
    for own, row in zip(unknowns, rows, strict=True):
        square = np.transpose(np.linalg.qr(estimate.factor[row].T, mode="r"))
        fitted[own.name] = {"coefficients": estimate.coefficients[row].tolist(), "factor": square.tolist()}
    notes += [
        f"The fit misses {name} by {share:.0%} of its spread, which is taken for noise."
        for name, share in shares.items()
        if share > NOISY
    ]
    return fitted, {
        "fitted": fitted,
        "misfits": sizes_of(misfits),
        "notes": notes + _doubts(estimate, numbers),
    }


def _doubts(estimate: Estimate, numbers: Mapping[str, int]) -> list[str]:
    deviations = np.linalg.norm(estimate.factor, axis=1)
    notes = [
        f"The measurements bound '{name}' on one side only, so its standard deviation understates the doubt."
        for name in estimate.one_sided
    ]
    if np.isnan(deviations).any():
        return ["There are no more readings than unknowns, so nothing shows the fit's uncertainty."]
    doubtful = [
        pair
        for pair in numbers.items()
        if deviations[pair[1]] > IN_DOUBT * abs(estimate.coefficients[pair[1]])
    ]
    for (first, i), (second, j) in combinations(doubtful, 2):
        correlation = estimate.factor[i] @ estimate.factor[j] / (deviations[i] * deviations[j])
        if abs(correlation) > CONFOUNDED:
            notes.append(
                f"The measurements can hardly tell '{first}' and '{second}' apart: their errors correlate by "
                f"{correlation:.4f}."
            )
    return notes


def _listed(names: Iterable[str]) -> str:
    return " and ".join(", ".join(f"'{name}'" for name in names).rsplit(", ", 1))
