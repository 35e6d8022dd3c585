"""A gradient fit's precision, batches and schedule. Effort is counted in operations, never in seconds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Observations, Signature
from opnet.errors import UserError
from opnet.fields import MAX_ORDER
from opnet.fit.optimizers import make_optimizer
from opnet.fit.plan import DataFit, Plan, Recipe
from opnet.model.operator import Operator
from opnet.numerics.subsample import subsample
from opnet.planning.needs import Needs

OPTIMIZERS = {"soap": "opnet.fit.soap.Soap", "adam": "torch.optim.Adam"}
#: The most (case, point) pairs in one step's data term, for a fixed basis and for one that moves.
MOST_PAIRS, MOST_MOVING_PAIRS = 2**19, 2**12
#: Past this much arithmetic a step, more threads help.
HEAVY = 1e8
#: Single precision serves for offsets up to this many spreads, sizes up to 10 to this power, and this error.
MOST_OFFSET, MOST_DECADES, SINGLE_FLOOR = 300, 15, 1e-5


@dataclass(frozen=True)
class Schedule:
    """A model's defaults for a gradient fit. Its steps are `heavy` if several threads speed them up."""

    steps: int
    lr: float
    halvings: int
    heavy: bool
    options: dict[str, Any] = field(default_factory=dict)
    optimizer: str = "soap"
    #: Whether the rate falls evenly to zero. It is halved in stages if the user has set those.
    linear: bool = False


def network_schedule(operator: Operator, heavy: bool) -> Schedule:
    deep = any(isinstance(layer, torch.nn.Linear) for layer in operator.modules())
    return Schedule(2000, 7e-3 if deep else 4e-2, 8, heavy, {"betas": [0.95, 0.95]})


def trunk_arithmetic(plan: Plan, operator: Operator, train: Observations | None) -> float:
    """A rough count for one step of a trunk network, whose weights act on every point of every derivative."""
    rows = 0
    if plan.data and train:
        rows += (plan.data.points or train.points.count) * (1 if train.points.shared else len(train))
    if plan.equations:
        rows += 6 * plan.equations.points  # a few derivatives, and the faces' points too
    return 6 * rows * sum(weight.numel() for weight in operator.trunks.parameters())


def cases_a_step(points: int) -> int:
    """A network branch gains much from large batches, which are cheap where a case has few points."""
    return min(256, max(32, 2 ** round(math.log2(2**16 / points))))


def choose_dtype(choices: Choices, signature: Signature, needs: Needs) -> torch.dtype:
    """Single precision, unless it would lose a small variation on a large offset, or leave its range."""
    scales = needs.scales
    found = magnitudes(signature, needs.examples, scales.means, scales.spreads)
    for name, spread in scales.spreads.items():
        found += [(0.0, spread * rate**MAX_ORDER) for rate in scales.rates[name]]
    default = "float32", "enough for these scales"
    if needs.exact:
        default = "float64", "least squares reaches far below single precision"
    elif least_dtype(found) == "float64":
        default = "float64", "single precision would lose digits at these scales"
    elif (choices.peek("tolerance") or 1.0) < SINGLE_FLOOR:
        default = "float64", "the tolerance asks for it"
    name = choices.pick("dtype", *default)
    if name == "float64" and choices.peek("device") == "mps":
        raise UserError(
            "device=mps has no float64, which this run needs or asks for. Use device=cpu or dtype=float32."
        )
    return getattr(torch, name)


def magnitudes(
    signature: Signature,
    inputs: Mapping[str, Tensor],
    levels: Mapping[str, float],
    spreads: Mapping[str, float],
) -> list[tuple[float, float]]:
    """The level and the spread of each output, coordinate and input."""
    found = [(abs(levels[name]), spread) for name, spread in spreads.items()]
    found += [(max(abs(low), abs(high)), high - low) for low, high in signature.domain.values()]
    for values in inputs.values():
        some = values[subsample(len(values), 256)].double()
        found.append((float(some.abs().max()), float(some.std(0, correction=0).max())))
    return found


def least_dtype(magnitudes: Iterable[tuple[float, float]]) -> str:
    """The precision that holds quantities of these levels and spreads, and keeps their variation."""
    for level, spread in magnitudes:
        if level > MOST_OFFSET * spread > 0 or abs(math.log10(spread or level or 1.0)) > MOST_DECADES:
            return "float64"
    return "float32"


def network_data_fit(choices: Choices, needs: Needs, train: Observations, layout: str) -> DataFit:
    scaled = choices.given("loss.scaled") is not False
    return data_fit(
        needs.weights.data,
        {name: needs.scales.spreads[name] if scaled else 1.0 for name in train.values},
        train,
        layout="per_case" if needs.alignment else layout,
        most_cases=cases_a_step(train.points.count) if needs.nonlinear else None,
    )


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


def recipe(choices: Choices, operator: Operator, schedule: Schedule, why: str) -> Recipe:
    """The schedule, less what the user has set. `why` is the reason for its number of steps."""
    name = choices.pick("optimizer.name", schedule.optimizer, "the default for a gradient fit")
    target = choices.given("optimizer._target_") or OPTIMIZERS[name]
    if target != OPTIMIZERS[schedule.optimizer]:
        schedule = Schedule(schedule.steps, 3e-3, 5, schedule.heavy)
    steps, stages = choices.pick("steps", schedule.steps, why), 1 + schedule.halvings
    linear = schedule.linear and not choices.changed(["optimizer.step_size", "optimizer.gamma"])
    step_size, gamma = steps, 1.0
    if not linear:
        step_size = choices.pick("optimizer.step_size", math.ceil(steps / stages), f"{stages} stages")
        gamma = choices.pick("optimizer.gamma", 0.5, "the default")
    found = Recipe(
        optimizer=target,
        options=schedule.options | choices.given("optimizer.options"),
        lr=choices.pick("optimizer.lr", schedule.lr, "the default"),
        step_size=step_size,
        gamma=gamma,
        linear=linear,
        steps=steps,
        threads=torch.get_num_threads() if schedule.heavy else 1,
    )
    make_optimizer(found, list(operator.parameters()), trust=True)  # to refuse bad options now
    return found
