"""The stacked DeepONet (Lu et al., 2021): a branch network for each coefficient."""

from __future__ import annotations

from opnet.architectures.deeponet import DeepONet
from opnet.model import branches
from opnet.model.part import Part


class Stacked(DeepONet):
    name, affine = "stacked", False

    def branch(self, inputs: int, outputs: int, pace: float = 1.0) -> Part:
        return branches.Stacked(inputs, outputs, *self.branch_size(16, 2))
