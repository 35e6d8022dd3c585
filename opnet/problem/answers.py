"""Any expression in a problem's names, for cases that an operator or a solver has answered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Fields, Points
from opnet.numerics.chebyshev import Partition
from opnet.numerics.curved import holds
from opnet.numerics.simplices import ElementValues
from opnet.problem.expression import Leaf, Node, Reading, evaluate, leaves, name_of, normal_axis, part_of
from opnet.problem.inputs import Sample, held
from opnet.problem.problem import Problem
from opnet.problem.unknowns import STD


@dataclass(frozen=True, eq=False)
class Answers:
    """`like` has the dtype and the device of the `fields`, and one entry for each case.

    The cases may lie on a `mesh`, or else be resolved by `partitions`.
    """

    problem: Problem
    sample: Sample
    fields: Fields
    like: Tensor
    mesh: ElementValues | None = None
    partitions: Sequence[Partition] = ()

    def at(self, node: Node, points: Points, known: Mapping[Leaf, Tensor] | None = None) -> Tensor:
        """(cases, *points.shape). `known` has the leaves that are not to be looked up.

        An output that is read at a fixed place outside a case's shape is NaN.
        """
        values = dict(known or {})
        rest = [leaf for leaf in leaves(node) if leaf not in values]
        outputs = [own for own in rest if isinstance(own, Reading) and name_of(own) in self.problem.outputs]
        for pins in dict.fromkeys(own.pins for own in outputs):
            there = held(points, pins)
            found = self.fields(there, [own.field for own in outputs if own.pins == pins])
            if self.problem.shape and there is not points:
                inside = self.contains(there).to(self.like.device)
                found = {key: answer.where(inside, torch.nan) for key, answer in found.items()}
            values |= {Reading(key, pins): answer for key, answer in found.items()}
        values |= {leaf: self._given(leaf, points.to(self.like)) for leaf in rest if leaf not in values}
        return self.like.new_zeros(len(self.like), *points.shape) + evaluate(node, values)

    def contains(self, points: Points, part: str | None = None) -> Tensor:
        """Which points each case's shape holds. One from a file is known only by its mesh."""
        assert self.problem.shape
        if self.problem.shape.file and self.mesh:
            return holds(self.mesh.simplices, self.mesh.positions, points, part)
        return self.problem.shape.contains(points, self.sample.sensors, part)

    def _given(self, leaf: Leaf, points: Points) -> Tensor:
        if normal_axis(leaf) is not None:
            raise UserError("A normal exists only on a boundary. Use it in a quantity with 'boundary: NAME'.")
        if isinstance(leaf, Reading) and self.problem.shape and (part := part_of(leaf)):
            return self.contains(held(points, leaf.pins), part).to(self.like)
        if name_of(leaf).endswith(STD):
            return self.problem.fitted[name_of(leaf).removesuffix(STD)].std(points)
        return self.sample.read(leaf, points, list(self.problem.domain))
