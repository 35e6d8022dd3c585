"""Which coordinates a model on a grid spans, and whether the inputs fit on one."""

from __future__ import annotations

import math

from opnet.config.choices import Choices
from opnet.data.cases import Signature
from opnet.planning.facts import Facts

MOST_AXES = 3
#: An axis with fewer sensors is a list of channels, of which an input may have so many.
FEWEST_SENSORS, MOST_CHANNELS = 4, 64
#: `auto` tries a network on a grid from so many cases, unless one of these settings asks for another.
FEWEST_CASES = 100
OTHERS_SETTINGS = (
    "model.name",
    "model._target_",
    "model.branch",
    "model.branch_width",
    "model.branch_depth",
    "p",
)


def spanned(signature: Signature) -> list[str]:
    """The coordinates of the inputs, or else those of space."""
    return _of_inputs(signature) or [name for name in signature.domain if name != "t"] or [*signature.domain]


def obstacle(signature: Signature) -> str | None:
    """What a model on a grid lacks here."""
    names = spanned(signature)
    if not (signature.sensors and names):
        return "an input and a coordinate"
    if len(names) > MOST_AXES:
        return f"a grid of one to three axes, but this one would span {', '.join(names)}"
    for name, sensors in signature.sensors.items():
        if (count := math.prod(len(at) for axis, at in sensors.items() if axis not in names)) > MOST_CHANNELS:
            return (
                f"inputs on a grid in the outputs' coordinates ({', '.join(signature.domain)}), or of up to "
                f"{MOST_CHANNELS} numbers, but '{name}' has {count:,} along no such axis"
            )
    return None


def worth_a_grid(choices: Choices, facts: Facts) -> bool:
    """Whether `auto` has many stored cases whose inputs span the outputs' grid."""
    train, signature = facts.stored and facts.stored.train, facts.signature
    if not train or choices.changed(OTHERS_SETTINGS) or choices.peek("optimizer.name") == "lstsq":
        return False
    on_grid = (
        train.points.grid and _of_inputs(signature) == list(signature.domain) and not obstacle(signature)
    )
    return on_grid and len(train) >= FEWEST_CASES


def _of_inputs(signature: Signature) -> list[str]:
    inputs = signature.sensors.values()
    return [
        name for name in signature.domain if any(len(own.get(name, ())) >= FEWEST_SENSORS for own in inputs)
    ]
