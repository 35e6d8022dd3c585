"""How a network reads its inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from opnet.fields import midpoints
from opnet.model import branches
from opnet.model.waves import Spline
from opnet.planning.facts import Facts
from opnet.planning.needs import Needs

#: The weakest principal component of an input that is kept, as a share of the strongest. Least squares on
#: generated inputs can use all that stand above rounding.
CUT, EXACT_CUT = 1e-4, 1e-9
#: Over fewer even sensors than this, a sum is a poor integral.
FEW_SENSORS = 64


def principal(
    facts: Facts, needs: Needs, white: bool = False, inverted: Sequence[str] = ()
) -> branches.Encoder:
    inputs = needs.alignment(needs.examples) if needs.alignment else needs.examples
    cut = EXACT_CUT if needs.exact and needs.weights.physics and not facts.stored else CUT
    overlaps = {
        name: [_overlap(len(positions)) for positions in sensors.values()]
        for name, sensors in facts.signature.sensors.items()
        if needs.equations and sensors and all(map(_few_and_even, sensors.values()))
    }
    ranges = facts.problem.ranges if facts.problem and facts.nonlinear else {}
    logarithmic = [
        name
        for (name, number), span in ranges.items()
        if span.log and name == number and name not in inverted
    ]
    return branches.principal_encoder(inputs, cut, white, inverted, overlaps, logarithmic=logarithmic)


def _overlap(count: int) -> Tensor:
    """The inner products of the splines that are one at a sensor and zero at the others."""
    interpolants = Spline(list(range(count)))(midpoints([0, count - 1], 8 * count), 0)
    return interpolants.T @ interpolants


def _few_and_even(positions: list[float]) -> bool:
    return len(positions) < FEW_SENSORS and np.ptp(np.diff(positions)) < 1e-6 * np.ptp(positions)
