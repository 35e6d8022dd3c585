"""From a brief and the settings to an untrained operator."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.fields import midpoints
from opnet.model import branches, trunks
from opnet.model.aligned import Aligned
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.model.waves import Spline
from opnet.planning.axes import axes_of, choose_feature_map, enveloped
from opnet.planning.brief import Brief
from opnet.problem import structure

NETWORKS = {"network": branches.Network, "gated": branches.Gated, "plain": branches.Plain}
POLYNOMIAL_MAPS = ("chebyshev", "kernel")
MOST_WEIGHTS, FEW_SENSORS = 50_000_000, 64


@dataclass(frozen=True)
class Model:
    """A model's trunk, its default width and depth, and the points on which its physics is cheapest."""

    trunk: Callable[..., Trunk]
    width: int
    depth: int
    layout: str


MODELS = {
    "spectral": Model(trunks.Spectral, 0, 0, "gauss"),
    "separable": Model(trunks.Separable, 64, 3, "jittered"),
    "deeponet": Model(trunks.Dense, 64, 3, "shared"),
    "stacked": Model(trunks.Dense, 64, 3, "shared"),
    "fused": Model(trunks.Fused, 64, 3, "per_case"),
    "modulated": Model(trunks.Modulated, 20, 4, "per_case"),
}


@dataclass(frozen=True)
class Design:
    """`layout` is where to check the equations, and `wrapped` has each exactly periodic (output, axis).

    A `polynomial` trunk is a weighted sum of piecewise polynomials. `components` is the encoder's size.
    """

    operator: Operator
    layout: str
    wrapped: set[tuple[str, int]]
    polynomial: bool
    components: int


def design(choices: Choices, brief: Brief) -> Design:
    if brief.model not in MODELS:
        raise UserError(f"Unknown model '{brief.model}'. Choose from: {', '.join(MODELS)}, pod.")
    model, scaled = MODELS[brief.model], choices.given("model.scaled") is not False
    encoder = _encoder(choices, brief, scaled)
    map_name, feature_map = choose_feature_map(choices, *brief.features)
    depth = _depth(choices, brief.model, map_name)
    settings = _trunk_settings(choices, brief, encoder.size, depth, scaled)
    built, wrapped = {}, set()
    for output in brief.signature.outputs:
        features = [feature_map(axis) for axis in axes_of(brief, output, scaled, absorb=not depth)]
        sizes = [own.size for own in features]
        if brief.model == "spectral" and (count := settings["p"] * math.prod(sizes)) > MOST_WEIGHTS:
            raise UserError(
                f"model=spectral would have {count:,} weights; the limit is {MOST_WEIGHTS:,}. "
                "Use model=separable."
            )
        choices.note("features per axis", sizes, f"for {output}")
        wrapped |= {(output, axis) for axis, own in enumerate(features) if own.periodic}
        built[output] = enveloped(model.trunk(features, **settings), features, brief, output, scaled)
    # Spectral trunks share their coefficients, so that the outputs' coupling can be whitened too.
    size = (max if brief.model in ("spectral", "fused") else sum)(trunk.size for trunk in built.values())
    parts = (encoder, _branch(choices, brief, encoder.size, size), built, *_units(brief, scaled))
    operator = Aligned(*parts, brief.alignment) if brief.alignment else Operator(*parts)
    polynomial = brief.model == "spectral" and map_name in POLYNOMIAL_MAPS
    return Design(operator, model.layout, wrapped, polynomial, encoder.size)


def _encoder(choices: Choices, brief: Brief, scaled: bool) -> branches.Encoder:
    inputs = brief.alignment(brief.inputs) if brief.alignment else brief.inputs
    if scaled:
        # Travel times are sums of slowness, so a speed that keeps well away from zero is read that way.
        speeds = structure.speeds(brief.equations, inputs) if brief.model == "modulated" else {}
        inverted = [name for name in speeds if inputs[name].min() > 0.02 * inputs[name].max()]
        white = brief.model == "spectral" and not brief.nonlinear
        encoder = branches.principal_encoder(inputs, brief.cut, white, inverted, _overlaps(brief))
    else:
        encoder = branches.plain_encoder(inputs)
    why = "the inputs' principal components" if scaled else "as they are"
    choices.note("encoder", f"{encoder.size} component(s)", why)
    return encoder


def _depth(choices: Choices, model: str, map_name: str) -> int:
    """The trunk's hidden layers."""
    if model == "separable" and map_name in POLYNOMIAL_MAPS:
        return choices.pick("model.depth", 0, "the features resolve the solution")
    depth = MODELS[model].depth and choices.pick("model.depth", MODELS[model].depth, "the model's default")
    if not depth and model not in ("spectral", "separable"):
        raise UserError(f"model={model} needs model.depth of 1 or more.")
    if not depth and map_name in ("identity", "fourier_time"):
        raise UserError(
            f"features={map_name} needs a trunk with hidden layers. Use model=separable or model=deeponet."
        )
    return depth


def _trunk_settings(
    choices: Choices, brief: Brief, components: int, depth: int, scaled: bool
) -> dict[str, Any]:
    """What the trunk's constructor asks for. No other setting is read, so an idle one is pointed out."""
    model = MODELS[brief.model]
    offers: dict[str, Callable[[], Any]] = {
        "p": lambda: components + 1 if brief.exact else choices.pick("p", *_default_p(brief, components)),
        "width": lambda: depth and choices.pick("model.width", model.width, "the model's default"),
        "depth": lambda: depth,
        "direct": lambda: scaled,
        "size": lambda: components,
    }
    return {name: offers[name]() for name in inspect.signature(model.trunk).parameters if name in offers}


def _units(brief: Brief, scaled: bool) -> tuple[dict[str, float], dict[str, float]]:
    """Each output's offset and scale. One that is held at a value on a face has that value as its offset."""
    found, offsets, scales = brief.sizing.scales, {}, {}
    for name in brief.signature.outputs:
        offsets[name] = brief.constraints.levels.get(name, found.means[name] if scaled else 0.0)
        scales[name] = math.hypot(found.spreads[name], found.means[name] - offsets[name]) if scaled else 1.0
    return offsets, scales


def _overlaps(brief: Brief) -> dict[str, list[Tensor]]:
    """For inputs with a few even sensors, where a sum over the sensors is a poor integral."""

    def overlap(count: int) -> Tensor:
        interpolants = Spline(list(range(count)))(midpoints([0, count - 1], 8 * count), 0)
        return interpolants.T @ interpolants

    def few_and_even(positions: list[float]) -> bool:
        return len(positions) < FEW_SENSORS and np.ptp(np.diff(positions)) < 1e-6 * np.ptp(positions)

    return {
        name: [overlap(len(positions)) for positions in sensors.values()]
        for name, sensors in brief.signature.sensors.items()
        if brief.equations and sensors and all(map(few_and_even, sensors.values()))
    }


def _default_p(brief: Brief, components: int) -> tuple[int, str]:
    if not brief.nonlinear and brief.model == "spectral":
        return components + 1, "an affine operator needs one more than its inputs' components"
    if not brief.nonlinear:
        return max(64, min(256, 2 * components)), "the default, or twice the inputs' components"
    if brief.signature.sensors:
        return 64, "the default"
    return 1 if brief.model == "spectral" else 32, "there is one case"


def _branch(choices: Choices, brief: Brief, inputs: int, outputs: int) -> Part:
    if brief.model == "fused":
        return branches.Identity()
    if brief.model == "stacked":
        return branches.Stacked(inputs, outputs, *_branch_size(choices, 16, 2))
    default = "affine", "the operator is affine"
    if brief.signature.sensors and (brief.nonlinear or brief.model == "modulated"):
        default = "gated", f"the operator is not affine: {brief.nonlinear or 'its trunk moves'}"
    name = choices.pick("model.branch", *default)
    if name == "affine":
        return branches.Affine(inputs, outputs, 2**-6 if brief.model == "spectral" else 1.0)
    if brief.exact or name not in NETWORKS:
        fix = "optimizer=lstsq needs the affine one" if brief.exact else "that is a branch of model=pod"
        raise UserError(f"model={brief.model} cannot have model.branch={name} here: {fix}.")
    return NETWORKS[name](inputs, outputs, *_branch_size(choices, 128, 3))


def _branch_size(choices: Choices, width: int, depth: int) -> tuple[int, int]:
    return (
        choices.pick("model.branch_width", width, "the default"),
        choices.pick("model.branch_depth", depth, "the default"),
    )
