"""Random series of sines and cosines, from which input functions are drawn.

A family takes the input's entry, the intervals that it is over, and the constants. It returns the
functions on each axis, and the standard deviation of the coefficient of each of their products.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.model.waves import COSINE, SINE, Waves
from opnet.problem.entries import blaming, listed, whole
from opnet.problem.expression import Symbol, evaluate
from opnet.problem.parser import Scope

MAX_TERMS = 65_536

BasesAndSpread = tuple[list[Waves], Tensor]
Intervals = Sequence[list[float]]


def per_axis(entry: Any, intervals: Intervals, what: str, scope: Scope) -> list[float]:
    with blaming(f"'{what}'"):
        values = [scope.number(item) for item in listed(entry)]
    if len(values) not in (1, len(intervals)):
        raise UserError(f"'{what}' needs one number, or one for each of {len(intervals)} coordinate(s).")
    return values * len(intervals) if len(values) == 1 else values


def _refuse_too_many(counts: Sequence[int]) -> None:
    if math.prod(counts) > MAX_TERMS:
        raise UserError(f"The family needs {math.prod(counts)} modes; the limit is {MAX_TERMS}.")


def modal(
    turn: float, phases: list[float], entry: dict[str, Any], intervals: Intervals, scope: Scope
) -> BasesAndSpread:
    modes = [whole(n, "'modes'", 1, 4096) for n in per_axis(entry["modes"], intervals, "modes", scope)]
    _refuse_too_many([count * len(phases) for count in modes])
    numbers = [torch.arange(1, count + 1, dtype=torch.float64) for count in modes]
    waves = [
        Waves(low, turn * k / (high - low), phases) for k, (low, high) in zip(numbers, intervals, strict=True)
    ]
    mesh = torch.meshgrid(*(k.repeat(len(phases)) for k in numbers), indexing="ij")
    lengths = torch.stack(mesh).norm(dim=0)
    with blaming("'amplitude'"):
        amplitude = replace(scope, values={**scope.values, "k": Symbol("k")}).parse(entry.get("amplitude", 1))
    return waves, evaluate(amplitude, {Symbol("k"): lengths}) * torch.ones_like(lengths)


def gaussian_process(entry: dict[str, Any], intervals: Intervals, scope: Scope) -> BasesAndSpread:
    """The kernel's Fourier series, on a period long enough that the two ends do not feel each other."""
    lengths = per_axis(entry["length"], intervals, "length", scope)
    for length, (low, high) in zip(lengths, intervals, strict=True):
        if not 1e-9 < length / (high - low) < 1e9:
            raise UserError(f"'length' must be positive and in the coordinate's units, not {length:g}.")
    periods = [high - low + 7 * length for length, (low, high) in zip(lengths, intervals, strict=True)]
    counts = [math.ceil(1.2 * period / length) for period, length in zip(periods, lengths, strict=True)]
    _refuse_too_many([2 * count for count in counts])
    waves, spreads = [], []
    for (low, _), length, period, count in zip(intervals, lengths, periods, counts, strict=True):
        frequencies = 2 * math.pi / period * torch.arange(count, dtype=torch.float64)
        variances = torch.exp(-((frequencies * length) ** 2) / 2)
        variances[0] /= 2
        waves.append(Waves(low, frequencies, [COSINE, SINE]))
        spreads.append((variances / variances.sum()).sqrt().repeat(2))
    return waves, scope.number(entry.get("std", 1)) * reduce(lambda a, b: a[..., None] * b, spreads)


Family = Callable[[dict[str, Any], Intervals, Scope], BasesAndSpread]

#: Each family, with its required key and its optional one.
FAMILIES: dict[str, tuple[Family, str, str]] = {
    "sine": (partial(modal, math.pi, [SINE]), "modes", "amplitude"),
    "cosine": (partial(modal, math.pi, [COSINE]), "modes", "amplitude"),
    "fourier": (partial(modal, 2 * math.pi, [COSINE, SINE]), "modes", "amplitude"),
    "gaussian_process": (gaussian_process, "length", "std"),
}
