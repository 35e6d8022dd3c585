"""The device, the precision, the batches and the optimizer's schedule."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Observations, Signature
from opnet.errors import UserError
from opnet.fit.optimizers import make_optimizer
from opnet.fit.plan import DataFit, Recipe
from opnet.model.operator import Operator
from opnet.problem.scales import Scales

OPTIMIZERS = {"soap": "opnet.fit.soap.Soap", "adam": "torch.optim.Adam"}
#: The most (case, point) pairs in one step's data term, for a fixed basis and for one that moves.
MOST_PAIRS, MOST_MOVING_PAIRS = 2**19, 2**12


def accelerators() -> list[str]:
    """The devices that this machine has beside the CPU, with the one that `auto` takes first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cuda", *gpus] if torch.cuda.is_available() else []


def devices() -> list[str]:
    return [*accelerators(), "cpu", *["mps"] * torch.backends.mps.is_available()]


def find_device(name: str | None) -> torch.device:
    present = devices()
    if name not in (None, "auto", *present):
        raise UserError(f"There is no device '{name}' here. Choose from: auto, {', '.join(present)}.")
    return torch.device(name if name in present else present[0])


def choose_dtype(
    choices: Choices, signature: Signature, scales: Scales, inputs: Mapping[str, Tensor], exact: bool
) -> torch.dtype:
    """Single precision, unless it would lose a small variation on a large offset, or leave its range."""
    offsets = [abs(scales.means[name]) / spread for name, spread in scales.spreads.items()]
    offsets += [max(map(abs, ends)) / (ends[1] - ends[0] or 1.0) for ends in signature.domain.values()]
    offsets += [
        float(v[:256].abs().max() / s) for v in inputs.values() if len(v) > 1 and (s := v[:256].std(0).max())
    ]
    sizes = [
        spread * rate**order
        for name, spread in scales.spreads.items()
        for rate in scales.rates[name]
        for order in (0, 4)
    ]
    sizes += [float(values[:256].abs().max()) or 1.0 for values in inputs.values()]
    default = "float32", "enough for these scales"
    if exact:
        default = "float64", "least squares reaches far below single precision"
    elif max(offsets, default=0) > 300 or any(abs(math.log10(size)) > 15 for size in sizes):
        default = "float64", "single precision would lose digits at these scales"
    name = choices.pick("dtype", *default)
    if name == "float64" and choices.peek("device") == "mps":
        raise UserError(
            "device=mps has no float64, which this run needs or asks for. Use device=cpu or dtype=float32."
        )
    return getattr(torch, name)


def data_fit(
    weight: float,
    scales: Mapping[str, float],
    train: Observations,
    layout: str,
    most_cases: int | None = None,
    relative: bool = False,
) -> DataFit:
    """All cases and points at each step, or random ones where the table is too large for that.

    `layout` is the model's: it tells whether a point, or only a (case, point) pair, costs a network's work.
    """
    count, points = train.points.count, train.points
    if layout == "per_case" or (not points.shared and layout != "gauss"):
        most_pairs, most_points = MOST_MOVING_PAIRS, max(64, MOST_MOVING_PAIRS // len(train))
    elif not points.shared:
        most_pairs, most_points = 2 * MOST_MOVING_PAIRS, max(256, 2 * MOST_MOVING_PAIRS // len(train))
    else:
        most_pairs, most_points = (
            MOST_PAIRS,
            4096 if layout == "shared" or not points.grid else MOST_PAIRS // 16,
        )
    if most_cases and points.shared and layout == "gauss":
        most_points = max(most_points, MOST_PAIRS // 16)
    cases = min(most_cases or len(train), max(16, most_pairs // min(count, most_points)))
    return DataFit(
        weight,
        dict(scales),
        cases if cases < len(train) else None,
        most_points if most_points < count else None,
        relative,
    )


def recipe(choices: Choices, operator: Operator, defaults: Mapping[str, Any], heavy: bool) -> Recipe:
    """`defaults` has the optimizer with its options and lr, the steps, and how often the rate is halved."""
    name = choices.pick("optimizer.name", defaults["optimizer"], "the default for a gradient fit")
    target = choices.given("optimizer._target_") or OPTIMIZERS[name]
    own = target == OPTIMIZERS[defaults["optimizer"]]
    options = {**(defaults["options"] if own else {}), **choices.given("optimizer.options")}
    steps = choices.pick("steps", defaults["steps"], "the default for this kind of problem")
    lr = choices.pick("optimizer.lr", defaults["lr"] if own else 3e-3, "the default")
    stages = 1 + (defaults["halvings"] if own else 5)
    step_size = choices.pick("optimizer.step_size", math.ceil(steps / stages), f"{stages} stages")
    gamma = choices.pick("optimizer.gamma", 0.5, "the default")
    found = Recipe(target, options, lr, step_size, gamma, steps, torch.get_num_threads() if heavy else 1)
    make_optimizer(found, list(operator.parameters()), trust=True)
    return found
