"""The loss of a step that is trained by gradients: its error over short stretches of the recorded frames."""

from __future__ import annotations

import torch
from torch import Tensor

from opnet.data.cases import Observations
from opnet.fit.data_terms import Losses
from opnet.fit.plan import DataFit
from opnet.fit.regression.snapshots import SMALLEST_CASE
from opnet.fit.stepper.frames import read_frames
from opnet.model.frames import FrameOperator
from opnet.model.operator import Operator
from opnet.model.steps import Step


class StretchTerm:
    def __init__(self, fit: DataFit, train: Observations, operator: Operator) -> None:
        assert fit.stretch and fit.cases and isinstance(operator, FrameOperator)
        self.weight, self.length, self.batch = fit.weight, fit.stretch, fit.cases
        step, like = operator.branch.step, operator.like
        assert isinstance(step, Step)
        self.advance, frames = step.advance, _recorded(train, operator).to(like)
        with torch.no_grad():
            inputs = {name: own.to(like) for name, own in train.inputs.items()}
            first, self.features = operator.encoder(inputs, frames.shape[1])
            states = step.join(frames.unfold(1, step.delays, 1).mT.flatten(2))
        # Where the record lacks the first frame, the inputs give it.
        states[:, 0] = states[:, 0].where(states[:, 0].isfinite(), first)
        self.states = states
        sizes = states.norm(dim=2).nanmean(1)
        self.sizes = sizes.maximum(SMALLEST_CASE * sizes.nanmean())
        changes = states.diff(dim=1).norm(dim=2).unfold(1, self.length, 1).sum(2)
        # A stretch is drawn by the size of its change, and by the number of steps that inherit its error.
        later = torch.arange(changes.shape[1], 0, -1, device=like.device) if len(states) > 1 else 1
        chances = (changes + changes.nanmean()) * later
        self.bounds = chances.nan_to_num().flatten().cumsum(0)

    def __call__(self, generator: torch.Generator) -> Losses:
        draws = torch.rand(self.batch, generator=generator, device=self.bounds.device) * self.bounds[-1]
        drawn = torch.searchsorted(self.bounds, draws.to(self.bounds))
        count = len(self.bounds) // len(self.states)
        cases, windows = drawn // count, drawn % count
        state, misses = self.states[cases, windows], []
        for number in range(self.length):
            state = self.advance(torch.cat([state, self.features[windows + number, cases]], dim=1))
            misses.append((state - self.states[cases, windows + number + 1]).norm(dim=1))
        return {"data": (self.weight, (torch.stack(misses) / self.sizes[cases]).mean())}


def _recorded(train: Observations, operator: FrameOperator) -> Tensor:
    """The frames as the operator's trunks take them: (cases, frames, numbers)."""
    frames, parts = read_frames(train, operator.time, operator.width).like(operator.start), []
    for name, trunk in operator.trunk_of.items():
        offset, scale = operator.offsets[name], operator.scales[name]
        if isinstance(trunk.modes, Tensor):
            parts.append(frames.coefficients(name, trunk.modes.cpu().double(), offset, scale))
        else:
            parts.append((frames.values(name) - offset) / scale)
    return torch.cat(parts, dim=2)
