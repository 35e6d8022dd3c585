"""Where the inputs that the equations are checked on come from."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from opnet.problem.inputs import Sample
from opnet.problem.problem import DOUBLE, Problem


def seeded(seed: int, purpose: str) -> torch.Generator:
    """Each purpose has a stream of its own, so that drawing more for one changes no other."""
    return torch.Generator().manual_seed(zlib.crc32(f"{purpose} {seed}".encode()))


@dataclass(frozen=True, eq=False)
class Source:
    """Draws each input from its family, but those in `recorded` from among those cases."""

    problem: Problem
    recorded: Mapping[str, Tensor]

    def draw(self, count: int, generator: torch.Generator, like: Tensor = DOUBLE) -> Sample:
        functions = {}
        if self.recorded:
            available = len(next(iter(self.recorded.values())))
            chosen = (
                torch.randperm(max(count, available), generator=generator, device=like.device)[:count]
                % available
            )
        for name, item in self.problem.inputs.items():
            if name in self.recorded:
                functions[name] = item.through(self.recorded[name][chosen].to(like))
            else:
                functions[name] = item.draw(count, generator, like)
        return Sample(functions)
