"""The problems of the side-by-side benchmark, as a user of DeepXDE or plain PyTorch would write them down."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from math import pi

import torch
from torch import Tensor

Derivative = Callable[[int, int], Tensor]
"""The output, differentiated so often in x and in t."""

FUNCTIONS, FINE_POSITIONS = 1000, 1001


def fourier_time(points: Tensor) -> Tensor:
    phase = pi * torch.arange(1, 11) * points[:, 1:]
    return torch.cat([points[:, :1], phase.cos(), phase.sin()], dim=1)


def periodic(points: Tensor) -> Tensor:
    phase = 2 * pi * torch.arange(1, 3) * points[:, :1]
    return torch.cat([phase.cos(), phase.sin(), points[:, 1:]], dim=1)


@dataclass(frozen=True)
class Contest:
    """Without a `residual`, the rivals fit the record. With `walls`, the output is zero at both ends.

    `points` and `as_documented` are for DeepXDE.
    """

    overrides: str
    end: float
    residual: Callable[[Derivative, Tensor], Tensor] | None
    features: Callable[[Tensor], Tensor] = torch.clone
    walls: bool = True
    starts_at_input: bool = True
    at_rest: bool = False
    points: int = 200
    as_documented: bool = False

    @property
    def feature_count(self) -> int:
        return self.features(torch.zeros(1, 2)).shape[1]


CONTESTS = {
    "string_data": Contest("problem=wave_full loss=data", 1, None, fourier_time),
    "string": Contest(
        "problem=wave loss=physics",
        0.5,
        lambda u, _: (u(0, 2) - u(2, 0)) / (10 * pi),  # better than its square, or 100
        fourier_time,
        at_rest=True,
        points=500,
    ),
    "diffusion_reaction": Contest(
        "problem=diffusion_reaction loss=physics",
        1,
        lambda u, f: u(0, 1) - 0.01 * u(2, 0) - 0.01 * u(0, 0) ** 2 - f,
        starts_at_input=False,
    ),
    "burgers": Contest(
        "problem=burgers",
        1,
        lambda u, _: u(0, 1) + u(0, 0) * u(1, 0) - 0.01 * u(2, 0),
        periodic,
        walls=False,
        points=500,
    ),
}


@dataclass
class Table:
    """Solved cases: (cases, sensors), (count, 2) and (cases, count)."""

    inputs: Tensor
    points: Tensor
    values: Tensor


@dataclass
class Material:
    """What every rival gets. `fine` has the `functions` at many even positions, for the equations."""

    test: Table
    record: Table | None
    functions: Tensor
    fine: Tensor


class OutOfTime(Exception):
    pass


@dataclass
class Race:
    """A stopwatch that stands still while the test error is measured. `curve` has (step, seconds, error)."""

    test: Table
    steps: int
    most_seconds: float
    curve: list[tuple[int, float, float]] = field(default_factory=list)
    began: float = 0.0

    def start(self) -> None:
        self.began = time.perf_counter()

    def after(self, step: int, answer: Callable[[Tensor, Tensor], Tensor], last: bool = False) -> None:
        """To be called after each step. It measures at steps a tenth apart."""
        seconds = time.perf_counter() - self.began
        late = seconds > self.most_seconds
        if last or late or not self.curve or step >= 1.1 * self.curve[-1][0]:
            with torch.no_grad():
                miss = answer(self.test.inputs, self.test.points) - self.test.values
            self.curve.append(
                (step, seconds, float((miss.norm(dim=1) / self.test.values.norm(dim=1)).mean()))
            )
            self.began = time.perf_counter() - seconds
        if late:
            raise OutOfTime
