"""Inputs of any scale as features whose distances mean something."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opnet.data.cases import MESH_AXIS, MOST_PARAMETERS, Signature
from opnet.model.branches import Encoder, as_learned
from opnet.numerics.pca import leading_modes, moments
from opnet.problem.ranges import LOGARITHMIC_RATIO

#: Weaker components of an input are left out, since fitting them would amplify its noise.
CUT = 1e-5
#: Neighbours whose variances differ by more than this in the logarithm, as a rule, are separate parameters.
JUMP = 1.5
#: The logarithm of a parameter that varies by less than this share is a straight line.
LEAST_CURVATURE = 1e-3


@dataclass(frozen=True)
class Encoding:
    """Each function has a total variance of one, and so has each parameter.

    `features` is (cases, count). `logarithmic` marks the parameters that are read as their logarithms.
    `parameters` marks the features that are not components of a function. Where one of them keeps its sign,
    `1 + curvatures * features` is its value over its mean; elsewhere the curvature is zero.
    """

    means: dict[str, Tensor]
    axes: dict[str, Tensor]
    features: Tensor
    logarithmic: dict[str, Tensor]
    parameters: Tensor
    curvatures: Tensor

    def take(self, cases: Tensor) -> Encoding:
        return replace(self, features=self.features[cases])

    def encoder(self) -> Encoder:
        return Encoder(self.means, self.axes, (), self.logarithmic)

    def for_network(self, most: int) -> Encoder:
        """At most `most` components of each input, with the weak ones lifted halfway to the strongest."""
        axes = {}
        spreads = self.features.std(0).split([own.shape[1] for own in self.axes.values()])
        for (name, own), spread in zip(self.axes.items(), spreads, strict=True):
            sizes = (spread * spread.max()).sqrt()
            axes[name] = (own / torch.where(sizes > 0, sizes, 1))[:, :most]
        return Encoder(self.means, axes, (), self.logarithmic)


def over_decades(
    inputs: Mapping[str, Tensor], signature: Signature, evenly: bool = True
) -> dict[str, Tensor]:
    """Marks the parameters that are positive over a wide range, and if asked, spread `evenly` over it."""
    marks = {}
    for name, values in inputs.items():
        if values[0].numel() <= MOST_PARAMETERS and not set(signature.sensors[name]) & set(signature.domain):
            low, middle, high = values.double().quantile(torch.tensor([0, 0.5, 1]).double(), dim=0)
            marks[name] = (low > 0) & (high > LOGARITHMIC_RATIO * low)
            if evenly:
                off_centre = ((middle / low).log() / (high / low).log() - 0.5).abs()
                marks[name] &= off_centre < ((middle - low) / (high - low) - 0.5).abs()
    return {name: marked for name, marked in marks.items() if marked.any()}


def encode(
    inputs: Mapping[str, Tensor],
    signature: Signature,
    logarithmic: Mapping[str, Tensor] | None = None,
    cut: float = CUT,
) -> Encoding:
    means, axes, features, marks = {}, {}, [], dict(logarithmic or {})
    parameters, curvatures = [], []
    for name, values in as_learned(inputs, (), marks).items():
        means[name], variance = moments(values)
        sensors = signature.sensors[name]
        in_space = [axis in signature.domain or axis == MESH_AXIS for axis in sensors]
        along = [own or len(at) > MOST_PARAMETERS for own, at in zip(in_space, sensors.values(), strict=True)]
        if in_space == [False] and _is_a_list(variance):
            along = [False]
        variance, squares = variance.view(values.shape[1:]), means[name].square().view(values.shape[1:])
        pooled = _pool(variance, along).flatten()
        # Variation at the level of rounding is none.
        rounding = (2 * torch.finfo(values.dtype).eps) ** 2 * _pool(squares, along).flatten()
        pooled = pooled * (pooled > rounding)
        scale = torch.where(pooled > 0, pooled.sqrt(), torch.inf)
        if len(scale) <= MOST_PARAMETERS and not any(along):
            axes[name] = torch.diag(1 / scale)
            features.append((values.reshape(len(values), -1) - means[name]) / scale)
            parameters.append(pooled > 0)
            ratios = scale / means[name]
            one_sign = (ratios * features[-1] > -1).all(0) & (ratios.abs() > LEAST_CURVATURE)
            if name in marks:
                one_sign &= ~marks[name].flatten()
            curvatures.append(torch.where(one_sign, ratios, 0))
            continue
        scale *= float((variance.flatten() / scale.square()).sum().sqrt()) or 1.0
        vectors, coefficients = leading_modes(values, means[name], scale, cut)
        axes[name] = vectors.div_(scale[:, None])
        features.append(coefficients)
        parameters.append(torch.zeros(coefficients.shape[1], dtype=torch.bool))
        curvatures.append(torch.zeros_like(coefficients[0]))
    return Encoding(
        means, axes, torch.cat(features, dim=1), marks, torch.cat(parameters), torch.cat(curvatures)
    )


def _is_a_list(variance: Tensor) -> bool:
    jumps = variance[variance > 0].log().diff().abs()
    return len(jumps) > MOST_PARAMETERS and bool(jumps.median() > JUMP)


def _pool(values: Tensor, along: list[bool]) -> Tensor:
    """The average along the axes on which the input is a function."""
    axes = [axis for axis, function in enumerate(along) if function]
    return values.mean(axes, keepdim=True).expand_as(values) if axes else values
