"""What every way of fitting an operator's weights offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opnet.model.operator import Operator


@dataclass(frozen=True)
class Progress:
    """A moment at which the weights are finite and can be saved.

    `losses` are the last step's, unweighted but for the total. `state` gives what a later fit needs to carry
    on from here, in tensors and plain values.
    """

    step: int
    rate: float
    losses: dict[str, float]
    state: Callable[[], dict[str, Any]] = dict


class Fitter(ABC):
    """It is made with the losses and the cases."""

    @abstractmethod
    def fit(self, operator: Operator, state: Mapping[str, Any]) -> Iterator[Progress]:
        """Change the operator's weights, from `state["step"]` to `state["steps"]`."""
