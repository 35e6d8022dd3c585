"""Every setting, with its type and its range. `None` stands for "decide from the problem"."""

from dataclasses import dataclass, field
from typing import Any


def within(low: float, high: float, default: float | None = None) -> Any:
    """A number that must lie between `low` and `high`, both included."""
    return field(default=default, metadata={"range": (low, high)})


def one_of(*options: str, default: str | None = None) -> Any:
    return field(default=default, metadata={"options": options})


TINY, HUGE = 1e-30, 1e30


@dataclass
class Data:
    # Stored data.
    train: str | None = None
    test: str | None = None
    inputs: Any = None
    outputs: Any = None
    coords: Any = None
    axes: Any = None
    # A generated record. `points` and `times` are each a count or a list of positions.
    cases: Any = None
    points: Any = None
    times: Any = None
    noise: float | None = within(0, 10)
    test_cases: int | None = within(1, 100_000)
    # Values of scalar inputs to use in place of random draws, as {name: [values]}.
    train_at: Any = None
    test_at: Any = None
    # Both.
    record_end: float | None = within(-HUGE, HUGE)
    seed: int = within(0, 2**32, default=0)


@dataclass
class Loss:
    name: str = one_of("auto", "data", "physics", "hybrid", default="auto")
    w_data: float | None = within(0, HUGE)
    w_residual: float | None = within(0, HUGE)
    w_ic: float | None = within(0, HUGE)
    w_bc: float | None = within(0, HUGE)
    weights: dict[str, float] = field(default_factory=dict)
    scaled: bool | None = None
    cases: int | None = within(1, 100_000)
    points: int | None = within(2, 1_000_000)
    face_points: int | None = within(1, 1_000_000)
    draw: str | None = one_of("family", "record")


@dataclass
class Features:
    name: str = "auto"
    _target_: str | None = None
    modes: int | None = within(0, 512)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Constraint:
    name: str = one_of("auto", "envelope", "soft", default="auto")


@dataclass
class Optimizer:
    name: str = "auto"
    _target_: str | None = None
    lr: float | None = within(TINY, HUGE)
    step_size: int | None = within(1, 10**9)
    gamma: float | None = within(TINY, 1)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Model:
    name: str = "auto"
    _target_: str | None = None
    branch: str | None = one_of(
        "affine", "network", "gated", "plain", "linear", "polynomial", "kernel", "convolution", "fourier"
    )
    branch_width: int | None = within(1, 4096)
    branch_depth: int | None = within(1, 32)
    width: int | None = within(1, 4096)
    depth: int | None = within(0, 32)
    modes: int | None = within(1, 512)
    grid: int | None = within(4, 2048)
    scaled: bool | None = None


@dataclass
class Solver:
    name: str = "auto"
    _target_: str | None = None


@dataclass
class Settings:
    problem: Any = None
    features: Features = field(default_factory=Features)
    constraint: Constraint = field(default_factory=Constraint)
    loss: Loss = field(default_factory=Loss)
    optimizer: Optimizer = field(default_factory=Optimizer)
    model: Model = field(default_factory=Model)
    solver: Solver = field(default_factory=Solver)
    data: Data = field(default_factory=Data)
    p: int | None = within(1, 8192)
    w_phys: float | None = within(0, HUGE)
    steps: int | None = within(1, 10**9)
    tolerance: float | None = within(1e-14, 1)
    seed: int = within(0, 2**32, default=0)
    device: str = "auto"
    dtype: str = one_of("auto", "float32", "float64", default="auto")
