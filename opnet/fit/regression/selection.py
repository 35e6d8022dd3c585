"""Which branch goes with a POD trunk: closed-form fits first, and a network where it may do better."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opnet.config.choices import Choices
from opnet.data.cases import Observations, Signature
from opnet.errors import UserError
from opnet.fields import Points
from opnet.fit.regression import networks
from opnet.fit.regression.encoding import Encoding, encode
from opnet.fit.regression.projection import can_project, project
from opnet.fit.regression.ridge import MOST_CENTRES, Targets, fit_kernel, fit_linear
from opnet.fit.regression.snapshots import Basis, deforms, fixed_basis, moving_basis
from opnet.model.operator import Operator
from opnet.model.part import Part
from opnet.report.metrics import errors

CLOSED_FORMS: dict[str, Callable[[Encoding, Targets], Part]] = {
    "linear": fit_linear,
    "kernel": fit_kernel,
}
NETWORKS = {"network": networks.network, "convolution": networks.convolution}
FIXED, MOVING = "", " on a moving mesh"
BASES = {FIXED: fixed_basis, MOVING: moving_basis}

#: A network seldom beats a closed-form fit that is this good, or that had fewer cases than this.
GOOD_ENOUGH, FEWEST_FOR_NETWORK = 2e-3, 150
#: Nor is one trained unless its modes leave out less than this share of the closed-form fit's error.
WORTH_TRAINING, NETWORK_MODES = 0.85, 256
#: Beyond this many values, the validation cases add too little to be worth a copy and a second fit.
#: Resampling takes far longer, so it is done again only where the cases are few.
MOST_REFITTED, MOST_RESAMPLED_CASES = 2**23, 150


@dataclass(frozen=True)
class Start:
    """`operator` is finished if there is no `recipe`; otherwise gradients train it, to beat `rival`.

    `candidates` holds the closed-form fits' errors on the validation cases. A finished operator may have been
    refitted with those cases, so its validation error is the least of these, and cannot be measured again.
    A `rival` has not seen them; if it wins, `refitted` is the same fit with them, and the one to keep.
    """

    operator: Operator
    recipe: networks.Recipe | None
    baseline: Operator | None
    candidates: dict[str, float]
    refitted: Operator | None = None


def describe(signature: Signature, train: Observations, choices: Choices) -> list[str]:
    """The branches that will be tried, with the reasons noted in `choices`. Nothing is fitted."""
    if not signature.sensors or len(train) < 3:
        raise UserError("model=pod learns how cases differ: it needs inputs, and three cases or more.")
    for name in signature.outputs:
        if name not in train.values or all(rows.isnan().all() for rows in train.values[name].split(64)):
            raise UserError(f"model=pod takes its basis from the data, and no training case has '{name}'.")
    branch, modes = choices.given("model.branch"), choices.given("p")
    branch = "linear" if branch == "affine" else branch
    if branch is not None and branch not in CLOSED_FORMS | NETWORKS:
        raise UserError(
            f"model=pod has no {branch} branch. Choose from: {', '.join(CLOSED_FORMS | NETWORKS)}."
        )
    if branch == "convolution" and not networks.image_layouts(signature):
        shapes = {name: tuple(values.shape[1:]) for name, values in train.inputs.items()}
        raise UserError(
            f"model.branch=convolution needs an input on a 2-D grid, {networks.SHORTEST_SIDE} or more wide, "
            f"but the inputs' shapes are {shapes}. Use model.branch=network."
        )
    choices.note("p", modes or "all that the data holds", "as set" if modes else "POD modes above rounding")
    if branch is not None:
        choices.note("model.branch", branch, "as set")
        return [branch]
    network, why = _network(signature, train, choices)
    names = [*CLOSED_FORMS, *network]
    choices.note("model.branch", ", ".join(names), f"the validation cases choose; {why}")
    if len(train) > MOST_CENTRES:
        choices.note("kernel", f"{MOST_CENTRES} centres", "one a case would cost the cube of the cases")
    return names


def _network(signature: Signature, train: Observations, choices: Choices) -> tuple[list[str], str]:
    name = "convolution" if networks.image_layouts(signature) else "network"
    if _asks_for_gradients(choices):
        return [name], "steps or an optimizer were given, so a network is among them"
    if len(train) < FEWEST_FOR_NETWORK and (train.points.shared or train.points.count > 100):
        return [], f"a network needs about {FEWEST_FOR_NETWORK} cases to compete"
    return [name], f"the last is trained if the others miss by more than {GOOD_ENOUGH:.1%}"


def _asks_for_gradients(choices: Choices) -> bool:
    return choices.peek("optimizer.name") != "lstsq" and any(
        choices.peek(key) is not None for key in ("steps", "optimizer.name", "optimizer.lr")
    )


def select(
    signature: Signature, train: Observations, validation: Observations | None, choices: Choices
) -> Start:
    """Fit the closed-form candidates on `train`, and compare them on `validation`."""
    names, modes = describe(signature, train, choices), choices.peek("p")
    dtype = torch.float32 if choices.peek("dtype") == "float32" else torch.float64
    if validation is None:
        train, validation = train.take(slice(-1)), train.take(slice(-1, None))
    encoding, insisted = encode(train.inputs, signature), _asks_for_gradients(choices)
    closed_forms, fits, candidates = [name for name in names if name in CLOSED_FORMS], {}, {}
    # A moving mesh goes first: resampling it on fixed nodes is slow, and often not needed.
    for kind in [MOVING, FIXED] if closed_forms and deforms(train) else [FIXED]:
        basis = BASES[kind](train, encoding, modes)
        for name in closed_forms:
            fits[name + kind] = fit = _fit(name, encoding, basis, dtype)
            candidates[name + kind] = errors(fit, signature, validation, None)["interpolation"] or 0.0
        error = min(candidates.values(), default=math.inf)
        if settled := error <= GOOD_ENOUGH and not insisted:
            break
    best = min(candidates, key=candidates.__getitem__, default="")
    refitted = _refit(best, signature, train, validation, modes, dtype) if best else None
    why = "the best on the validation cases" if len(fits) > 1 else "as set"
    if names[-1] in NETWORKS and not settled:
        basis = networks.leading(basis, 0 if modes else min(error / 20, 1e-3), modes or NETWORK_MODES)
        if insisted or _left_out(basis, validation) < WORTH_TRAINING * error:
            operator, recipe = NETWORKS[names[-1]](signature, train, encoding, basis, choices)
            operator.to(torch.float64 if choices.peek("dtype") == "float64" else torch.float32)
            _note(choices, operator, names[-1], f"to be compared with {best}" if best else "as set")
            return Start(operator, recipe, fits.get(best), candidates, refitted)
        why += "; what it misses, such as noise, lies outside the modes that a network could use"
    if refitted:
        why += "; fitted again with the validation cases"
    _note(choices, refitted or fits[best], best, why)
    return Start(refitted or fits[best], None, None, candidates)


def _left_out(basis: Basis, cases: Observations) -> float:
    """The relative error that no branch can get below on these modes; 0 where it cannot be told."""
    if not can_project(cases):
        return 0.0
    parts = [project(basis.trunks[name], own, cases.points).values for name, own in cases.values.items()]
    # A case of zeros has no size to measure by.
    return float(torch.cat([part[:, -1] / part.norm(dim=1) for part in parts]).nan_to_num(0).mean())


def _note(choices: Choices, operator: Operator, branch: str, why: str) -> None:
    choices.note("model.branch", branch, why)
    modes = max(trunk.get_buffer("modes").shape[1] for trunk in operator.trunk_of.values())
    as_set = modes == choices.peek("p")
    choices.note("p", modes, "as set" if as_set else "the data has no more modes that matter")


def _fit(name: str, encoding: Encoding, basis: Basis, dtype: torch.dtype) -> Operator:
    branch = CLOSED_FORMS[name](encoding, Targets(basis.coefficients, basis.sizes, torch.finfo(dtype).eps))
    return Operator(encoding.encoder(), branch, basis.trunks, basis.offsets, basis.scales).to(dtype)


def _refit(
    name: str,
    signature: Signature,
    train: Observations,
    validation: Observations,
    modes: int | None,
    dtype: torch.dtype,
) -> Operator | None:
    """The candidate `name` on the training and validation cases together, where that is worth it."""
    size = sum(values.numel() for values in (*train.inputs.values(), *train.values.values()))
    kind = MOVING if name.endswith(MOVING) else FIXED
    most_cases = MOST_CENTRES if train.points.shared or kind == MOVING else MOST_RESAMPLED_CASES
    if size > MOST_REFITTED or len(train) > most_cases:
        return None
    cases = _join(train, validation)
    if kind == MOVING and not deforms(cases):
        return None
    encoding = encode(cases.inputs, signature)
    return _fit(name.removesuffix(MOVING), encoding, BASES[kind](cases, encoding, modes), dtype)


def _join(first: Observations, second: Observations) -> Observations:
    """Cases with points of their own are padded to one length, with points that have no value."""

    def stacked(upper: Tensor, lower: Tensor, fill: float) -> Tensor:
        return pad_sequence([*upper, *lower], batch_first=True, padding_value=fill)

    inputs = {name: torch.cat([own, second.inputs[name]]) for name, own in first.inputs.items()}
    if first.points.shared:
        values = {name: torch.cat([own, second.values[name]]) for name, own in first.values.items()}
        return Observations(inputs, first.points, values)
    pairs = zip(first.points.coords, second.points.coords, strict=True)
    coords = [stacked(own, other.expand(len(second), -1), float(own[0, 0])) for own, other in pairs]
    values = {name: stacked(own, second.values[name], math.nan) for name, own in first.values.items()}
    return Observations(inputs, Points(tuple(coords), grid=False), values)
