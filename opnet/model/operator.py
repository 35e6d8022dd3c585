"""The DeepONet itself: encode the inputs, let the branch give coefficients, let the trunks combine them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from opnet.fields import Field, Fields, Orders, Points
from opnet.model.part import Part
from opnet.numerics.simplices import ElementValues


class Trunk(Part):
    """Turns `size` coefficients a case into one output and its derivatives."""

    size: int
    #: The answer is linear in the coefficients, so the trunk is a fixed basis: `coefficients @ basis`.
    fixed_basis = True
    #: It is linear in its one `weight` too, so the loss has a known shape, and least squares can fit it.
    linear_in_weights = False

    def forward(self, coefficients: Tensor, points: Points, orders: Sequence[Orders]) -> list[Tensor]:
        """(cases, size) to one (cases, *points.shape) for each derivative in `orders`."""
        raise NotImplementedError

    def bind(self, coefficients: Tensor) -> Callable[[Points, Sequence[Orders]], list[Tensor]]:
        """The trunk for these cases. Override it to do once what does not depend on the points."""
        return partial(self, coefficients)


class Operator(Part):
    """Maps inputs at their sensors to outputs anywhere, both in physical units.

    `encoder` maps the inputs by name to one tensor, and `branch` maps that to the coefficients of all
    trunks, side by side, or to one set that they all share. Each output is
    `offset + scale * trunk(its coefficients)`.
    """

    def __init__(
        self,
        encoder: Part,
        branch: Part,
        trunks: Mapping[str, Trunk],
        offsets: Mapping[str, float],
        scales: Mapping[str, float],
    ) -> None:
        super().__init__()
        self.encoder, self.branch = encoder, branch
        # A list, because users' names for outputs may clash with a module's attributes.
        self.trunks = nn.ModuleList(trunks.values())
        self.trunk_of = dict(trunks)
        self.offsets, self.scales = dict(offsets), dict(scales)
        self.keep("like", torch.zeros(()))

    like: Tensor
    """An empty value with the operator's dtype and device."""

    @property
    def linear_weights(self) -> list[Tensor]:
        """Each output's weights, (p, *features), if its trunk is linear in them."""
        return [trunk.weight for trunk in self.trunk_of.values() if trunk.linear_in_weights]  # type: ignore[misc]

    def coefficients(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        joined = self.branch(self.encoder(inputs))
        if joined.shape[1] == self.trunks[0].size:
            return dict.fromkeys(self.trunk_of, joined)
        parts = joined.split([trunk.size for trunk in self.trunk_of.values()], dim=1)
        return dict(zip(self.trunk_of, parts, strict=True))

    def on_mesh(self, inputs: Mapping[str, Tensor]) -> ElementValues | None:
        """Each case's own mesh and its outputs at the nodes, if the trunks lie on finite elements."""
        return None

    def mesh_at_rest(self) -> ElementValues | None:
        """The same mesh before any input has moved it, without values."""
        return None

    def forward(self, inputs: Mapping[str, Tensor]) -> Fields:
        """Run the branch once; the result answers for these cases at any points."""
        return self.fields(self.coefficients(inputs))

    def fields(self, coefficients: Mapping[str, Tensor]) -> Fields:
        trunks = {name: trunk.bind(coefficients[name]) for name, trunk in self.trunk_of.items()}

        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            answers = {}
            for name in dict.fromkeys(field.name for field in wanted):
                own = [field for field in wanted if field.name == name]
                raw = trunks[name](points, [field.orders for field in own])
                for field, values in zip(own, raw, strict=True):
                    values = values * self.scales[name]
                    shifted = self.offsets[name] and not any(field.orders)
                    answers[field] = values + self.offsets[name] if shifted else values
            return answers

        return fields
