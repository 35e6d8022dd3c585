"""Train DeepONets from equations, data or both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathlib import Path

    from opnet.runs.pipeline import Run
    from opnet.runs.surrogate import Surrogate

# The work is imported on first use, so that the command line starts without torch.
__all__ = ["load", "solve", "train"]


def train(overrides: Sequence[str] = (), config_dir: str | None = None) -> Run:
    """Train one operator, as `opnet train OVERRIDES` does. The result has `path` and `metrics`."""
    from opnet.launch import single

    return single.train(overrides.split() if isinstance(overrides, str) else list(overrides), config_dir)


def load(path: str | Path, trust: bool = False, device: str = "cpu") -> Surrogate:
    """The trained operator in a run's folder. Without `trust`, nothing in that folder can run code."""
    from opnet.runs import surrogate

    return surrogate.load(path, trust=trust, device=device)


def solve(
    overrides: Sequence[str],
    inputs: Mapping[str, Any] | None = None,
    grid: Mapping[str, Any] | None = None,
    points: Mapping[str, Any] | None = None,
    fields: Sequence[str] | None = None,
    config_dir: str | None = None,
) -> dict[str, Any]:
    """The classical solver's answers, with no training: fields, coordinates, quantities and `error`.

    The inputs, the points and the fields are given as to an operator's `predict`.
    """
    from opnet.runs import classical

    settings = classical.read_settings(
        overrides.split() if isinstance(overrides, str) else overrides, config_dir
    )
    return classical.solve(*settings, inputs or {}, grid, points, fields).answers.arrays()
