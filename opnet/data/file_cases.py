"""A file's cases as they were read, before they are fitted to a signature."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from opnet.data.arrays import Stored
from opnet.data.cases import Observations
from opnet.fields import Points


@dataclass
class FileCases:
    """`inputs`, `coords`, `grid` and `values` are laid out as in `Observations`."""

    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    coords: dict[str, np.ndarray] = field(default_factory=dict)
    grid: bool = False
    values: dict[str, np.ndarray] = field(default_factory=dict)
    #: As in `Cases`.
    notes: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    #: Whether each input was given at the outputs' points, where the layout tells.
    at_points: dict[str, bool] = field(default_factory=dict)
    #: The points that all cases share: those of each axis, or of a mesh, in their stored order.
    stations: list[dict[str, np.ndarray]] = field(default_factory=list)
    #: The coordinates in each coordinate array. Any other is evenly spaced.
    named: dict[str, list[str]] = field(default_factory=dict)
    #: As in `Signature`.
    axes: list[str] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    cases_last: bool = False

    def describe(self, name: str, array: Stored, roles: list[str]) -> None:
        """Note how each axis was read, given the roles of those longer than 1."""
        left = iter(roles)
        axes = ", ".join("dropped" if size == 1 else next(left) for size in array.shape)
        self.notes.append(f"{name}: shape {array.shape} read as ({axes}).")

    def observations(self, cells: dict[str, Any] | None) -> Observations:
        coords = tuple(torch.from_numpy(axis.astype(float, order="C")) for axis in self.coords.values())
        return Observations(
            {name: torch.from_numpy(values) for name, values in self.inputs.items()},
            Points(coords, self.grid, cells),
            {name: torch.from_numpy(values) for name, values in self.values.items()},
        )
