"""A trunk's axes: the features on each, and the envelope for the zero faces that those do not build in."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial

from opnet.config.choices import Choices
from opnet.data.cases import Signature
from opnet.errors import UserError, suggest
from opnet.model.envelope import Envelope, Enveloped
from opnet.model.features import Axis, Correlation
from opnet.model.operator import Trunk
from opnet.model.polynomials import Piecewise
from opnet.model.waves import Features
from opnet.planning.needs import Needs
from opnet.problem import structure
from opnet.trust import load

FEATURES = "opnet.model.features."
POLYNOMIAL_MAPS, NEED_HIDDEN_LAYERS = ("chebyshev", "kernel"), ("identity", "fourier_time")


def polynomial_features(needs: Needs) -> tuple[str, str]:
    if needs.survey or needs.weights.physics:
        return "chebyshev", "as fine as the solution needs"
    return "kernel", "data alone cannot tell what lies between its points"


def choose_feature_map(choices: Choices, default: str, why: str) -> tuple[str, Callable[[Axis], Features]]:
    name = choices.pick("features.name", default, why)
    target = choices.given("features._target_") or FEATURES + name
    function = load("feature map", target, trust=True)
    accepted = list(inspect.signature(function).parameters)[1:]
    options = dict(choices.given("features.options"))
    if "modes" in accepted and choices.given("features.modes") is not None:
        options["modes"] = choices.given("features.modes")
    if unknown := [key for key in options if key not in accepted]:
        raise UserError(f"features={name} has no option '{unknown[0]}'. {suggest(unknown[0], accepted)}")
    return target.removeprefix(FEATURES), partial(function, **options)


def _correlation(needs: Needs, output: str, axis: int) -> Correlation:
    if output not in needs.records:
        raise UserError(
            f"features=kernel is made from a record of {output}, and this run has none. Use "
            "features=chebyshev."
        )
    return needs.records[output].correlation(axis)


def axes_of(signature: Signature, needs: Needs, output: str, scaled: bool, absorb: bool) -> list[Axis]:
    """Features can build in a zero face only for a trunk that is linear in them."""
    return [
        Axis(
            name,
            needs.partitions[axis],
            structure.order(needs.equations, output, axis),
            needs.scales.rates[output][axis],
            (output, axis) in needs.constraints.periodic,
            needs.constraints.vanishing(output, axis) if absorb else (0, 0),
            scaled,
            partial(_correlation, needs, output, axis),
        )
        for axis, name in enumerate(signature.domain)
    ]


def enveloped(
    trunk: Trunk, features: Sequence[Features], signature: Signature, needs: Needs, output: str, scaled: bool
) -> Trunk:
    envelopes = []
    for axis, (own, ends) in enumerate(zip(features, signature.domain.values(), strict=True)):
        absorbed = isinstance(own, Piecewise) and any(own.vanishing)
        powers = (0, 0) if absorbed else needs.constraints.vanishing(output, axis)
        peak = math.prod((power / sum(powers)) ** power for power in powers if power)
        envelopes.append(Envelope(ends, list(powers), 1 / peak if scaled else 1.0))
    return Enveloped(trunk, envelopes) if any(any(envelope.powers) for envelope in envelopes) else trunk
