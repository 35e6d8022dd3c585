"""From the settings and what is known of the solution to an untrained operator."""

from __future__ import annotations

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from opnet.data.cases import Signature
from opnet.errors import UserError, suggest
from opnet.fields import midpoints
from opnet.model import branches, trunks
from opnet.model.aligned import Aligned, Alignment
from opnet.model.envelope import Envelope, Enveloped
from opnet.model.features import Axis, Correlation
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.model.polynomials import Piecewise
from opnet.model.waves import Features, Spline
from opnet.planning.choices import Choices
from opnet.planning.constraints import Constraints
from opnet.planning.record import Record
from opnet.planning.sizing import Sizing
from opnet.problem import structure
from opnet.problem.equations import Equation

FEATURES = "opnet.model.features."
BRANCHES: dict[str, Callable[..., Part]] = {
    "affine": branches.Affine,
    "network": branches.Network,
    "gated": branches.Gated,
    "plain": branches.Plain,
}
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
class Brief:
    """What the operator must do. `inputs` are examples of all that it will be asked.

    `features` is the default map, with its reason. `exact` says that least squares will set the weights.
    """

    signature: Signature
    model: str
    features: tuple[str, str]
    sizing: Sizing
    equations: Sequence[Equation]
    constraints: Constraints
    records: Mapping[str, Record]
    inputs: Mapping[str, Tensor]
    nonlinear: str | None
    alignment: Alignment | None
    exact: bool
    cut: float


@dataclass(frozen=True)
class Design:
    """`layout` is where to check the equations, and `wrapped` has each exactly periodic (output, axis)."""

    operator: Operator
    layout: str
    wrapped: set[tuple[str, int]]
    polynomial: bool
    components: int


def design(choices: Choices, brief: Brief) -> Design:
    model, scaled = MODELS[brief.model], choices.given("model.scaled") is not False
    inputs = brief.alignment(brief.inputs) if brief.alignment else brief.inputs
    white = brief.model == "spectral" and not brief.nonlinear
    # Travel times are sums of slowness, so a speed that keeps well away from zero is easier to read that way.
    speeds = structure.speeds(brief.equations, inputs) if brief.model == "modulated" else {}
    inverted = [name for name in speeds if inputs[name].min() > 0.02 * inputs[name].max()]
    encoder = (
        branches.principal_encoder(inputs, brief.cut, white, inverted, _overlaps(brief))
        if scaled
        else branches.plain_encoder(inputs)
    )
    choices.note(
        "encoder",
        f"{encoder.size} component(s)",
        "the inputs' principal components" if scaled else "as they are",
    )
    name, feature_map = _feature_map(choices, *brief.features)
    polynomial = name in ("chebyshev", "kernel")
    offered = {"direct": lambda: scaled, "size": lambda: encoder.size}
    offered["p"] = lambda: (
        encoder.size + 1 if brief.exact else choices.pick("p", *_default_p(brief, encoder.size))
    )
    offered["width"] = lambda: choices.pick("model.width", model.width, "the model's default")
    depth = 0
    if model.depth:
        linear = polynomial and brief.model == "separable"
        depth = choices.pick(
            "model.depth",
            *((0, "the features resolve the solution") if linear else (model.depth, "the model's default")),
        )
        if not depth and brief.model != "separable":
            raise UserError(f"model={brief.model} needs model.depth of 1 or more.")
    if not depth and name in ("identity", "fourier_time"):
        raise UserError(
            f"features={name} needs a trunk with hidden layers. Use model=separable or model=deeponet."
        )
    offered["depth"] = lambda: depth
    wanted = inspect.signature(model.trunk).parameters
    settings = {
        key: offer() if depth or key != "width" else 0 for key, offer in offered.items() if key in wanted
    }

    built, wrapped = {}, set()
    for output in brief.signature.outputs:
        axes = _axes(brief, output, scaled, absorb=not depth)
        features = [feature_map(axis) for axis in axes]
        wrapped |= {(output, axis) for axis, own in enumerate(features) if own.periodic}
        if (
            brief.model == "spectral"
            and (count := settings["p"] * math.prod(own.size for own in features)) > MOST_WEIGHTS
        ):
            raise UserError(
                f"model=spectral would have {count:,} weights; the limit is {MOST_WEIGHTS:,}. Use "
                "model=separable."
            )
        built[output] = _enveloped(model.trunk(features, **settings), features, brief, output, scaled)
    choices.note("features per axis", [own.size for own in features], f"for {output}")

    # Spectral trunks share their coefficients, so that the outputs' coupling can be whitened too.
    size = (max if brief.model in ("spectral", "fused") else sum)(trunk.size for trunk in built.values())
    branch = _branch(choices, brief, encoder.size, size)
    found = brief.sizing.scales
    offsets = {n: brief.constraints.levels.get(n, found.means[n] if scaled else 0.0) for n in built}
    spreads = {n: math.hypot(found.spreads[n], found.means[n] - offsets[n]) if scaled else 1.0 for n in built}
    parts = (encoder, branch, built, offsets, spreads)
    operator = Aligned(*parts, brief.alignment) if brief.alignment else Operator(*parts)
    return Design(operator, model.layout, wrapped, polynomial and brief.model == "spectral", encoder.size)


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
    return (
        (64, "the default")
        if brief.signature.sensors
        else (1 if brief.model == "spectral" else 32, "there is one case")
    )


def _feature_map(choices: Choices, default: str, why: str) -> tuple[str, Callable[[Axis], Features]]:
    name = choices.pick("features.name", default, why)
    target = choices.given("features._target_") or FEATURES + name
    try:
        function = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot find the feature map {target}: {error}") from error
    accepted, options = (
        list(inspect.signature(function).parameters)[1:],
        dict(choices.given("features.options")),
    )
    if "modes" in accepted and choices.given("features.modes") is not None:
        options["modes"] = choices.given("features.modes")
    for key in set(options) - set(accepted):
        raise UserError(f"features={name} has no option '{key}'. {suggest(key, accepted)}")
    return target.removeprefix(FEATURES), partial(function, **options)


def _correlation(brief: Brief, output: str, axis: int) -> Correlation:
    if output not in brief.records:
        raise UserError(
            f"features=kernel is made from a record of {output}, and this run has none. Use "
            "features=chebyshev."
        )
    return brief.records[output].correlation(axis)


def _axes(brief: Brief, output: str, scaled: bool, absorb: bool) -> list[Axis]:
    """Features can build in a zero face only for a trunk that is linear in them."""
    return [
        Axis(
            name,
            brief.sizing.meshes[axis],
            structure.order(brief.equations, output, axis),
            brief.sizing.scales.rates[output][axis],
            (output, axis) in brief.constraints.periodic,
            brief.constraints.vanishing(output, axis) if absorb else (0, 0),
            scaled,
            partial(_correlation, brief, output, axis),
        )
        for axis, name in enumerate(brief.signature.domain)
    ]


def _enveloped(trunk: Trunk, features: Sequence[Features], brief: Brief, output: str, scaled: bool) -> Trunk:
    envelopes = []
    for axis, (own, ends) in enumerate(zip(features, brief.signature.domain.values(), strict=True)):
        absorbed = isinstance(own, Piecewise) and any(own.vanishing)
        powers = (0, 0) if absorbed else brief.constraints.vanishing(output, axis)
        peak = math.prod((power / sum(powers)) ** power for power in powers if power)
        envelopes.append(Envelope(ends, list(powers), 1 / peak if scaled else 1.0))
    return Enveloped(trunk, envelopes) if any(any(envelope.powers) for envelope in envelopes) else trunk


def _branch(choices: Choices, brief: Brief, inputs: int, outputs: int) -> Part:
    if brief.model == "fused":
        return branches.Identity()
    if brief.model == "stacked":
        name, kind, width, depth = "stacked", branches.Stacked, 16, 2
    else:
        affine = not brief.signature.sensors or not (brief.nonlinear or brief.model == "modulated")
        default = (
            ("affine", "the operator is affine")
            if affine
            else ("gated", f"the operator is not affine: {brief.nonlinear or 'its trunk moves'}")
        )
        name = choices.pick("model.branch", *default)
        if name not in BRANCHES or (brief.exact and name != "affine"):
            fix = "optimizer=lstsq needs the affine one" if brief.exact else "that is a branch of model=pod"
            raise UserError(f"model={brief.model} cannot have model.branch={name} here: {fix}.")
        kind, width, depth = BRANCHES[name], 128, 3  # type: ignore[assignment]
    if name == "affine":
        return branches.Affine(inputs, outputs, 2**-6 if brief.model == "spectral" else 1.0)
    width = choices.pick("model.branch_width", width, "the default")
    return kind(inputs, outputs, width, choices.pick("model.branch_depth", depth, "the default"))
