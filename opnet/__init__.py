"""Train DeepONets from equations, data or both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from opnet.runs.pipeline import Run
    from opnet.runs.surrogate import Surrogate

# The work is imported on first use, so that the command line starts without torch.
__all__ = ["load", "train"]


def train(overrides: Sequence[str] = (), config_dir: str | None = None) -> Run:
    """Train one operator, as `opnet train OVERRIDES` does. The result has `path` and `metrics`."""
    from opnet.launch import single

    return single.train(overrides.split() if isinstance(overrides, str) else list(overrides), config_dir)


def load(path: str | Path, trust: bool = False, device: str = "cpu") -> Surrogate:
    """The trained operator in a run's folder. Without `trust`, nothing in that folder can run code."""
    from opnet.runs import surrogate

    return surrogate.load(path, trust=trust, device=device)
