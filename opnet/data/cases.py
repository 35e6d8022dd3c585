"""Cases: input functions with the outputs that were observed for them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from opnet.data.names import split_parts
from opnet.fields import Points
from opnet.numerics.subsample import subsample

#: An input of up to this many numbers, which lie along no coordinate, is a list of separate parameters.
MOST_PARAMETERS = 16
#: The sensor axis of an input that lies on a mesh. On a curvilinear grid, point1 and so on follow it.
MESH_AXIS = "point"


def start_name(output: str) -> str:
    """The input that is an output's state at the first time: u0 for u, and u0.re for u.re."""
    whole, parts = split_parts(output)
    return ".".join([f"{whole}0", *parts])


@dataclass(frozen=True, eq=False)
class Observations:
    """Some cases, in physical units.

    `inputs` holds (cases, *sensors) for a function and (cases,) for a scalar. `values` holds
    (cases, *points.shape) for each output, with NaN wherever nothing was observed, padding included.
    An output that is constant but for a solver's error has its errors measured against its entry in `sizes`.
    """

    inputs: dict[str, Tensor]
    points: Points
    values: dict[str, Tensor]
    sizes: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def has_gaps(self) -> bool:
        # A maximum is NaN if any value is, and needs no table of flags as large as the data.
        return any(values.amax().isnan() for values in self.values.values())

    def take(self, cases: Tensor | slice) -> Observations:
        return Observations(
            {name: values[cases] for name, values in self.inputs.items()},
            self.points.take(cases),
            {name: values[cases] for name, values in self.values.items()},
            self.sizes,
        )

    def at_fewer_points(self, most: int) -> Observations:
        """With at most so many of a list of points. A grid is cheap to answer on, and stays whole."""
        if self.points.grid or self.points.count <= most:
            return self
        some = subsample(self.points.count, most)
        points = Points(tuple(own[:, some] for own in self.points.coords), grid=False)
        return replace(self, points=points, values={name: own[:, some] for name, own in self.values.items()})

    def to(self, *where: Any) -> Observations:
        return Observations(
            {name: values.to(*where) for name, values in self.inputs.items()},
            self.points.to(*where),
            {name: values.to(*where) for name, values in self.values.items()},
            self.sizes,
        )


@dataclass(frozen=True)
class Cases:
    """Whole cases, split three ways. Fitting never receives `test`.

    `train` and `validation` stop at `record_end`, the last recorded time; `test` may go beyond it.
    `notes` says, a line each, where the cases came from and how they were read. `guesses` says what a
    run has to tell its user: where the file allowed another reading, and what its errors speak for.
    """

    train: Observations | None = None
    validation: Observations | None = None
    test: Observations | None = None
    record_end: float | None = None
    notes: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    #: More test cases, for the worst error: the ranges' corners, on the boundaries and in thin layers.
    edges: Observations | None = None
    #: The inputs of drawn cases that the solver could not solve, and of those that it did.
    unsolved: dict[str, Tensor] = field(default_factory=dict)
    solved: dict[str, Tensor] = field(default_factory=dict)
    #: The solver's value of each quantity for the test cases, at `quantity_times` if there is time.
    quantities: dict[str, Tensor] = field(default_factory=dict)
    quantity_times: list[float] | None = None
    #: One run, split in time: `validation` is the last part of `train`, and `test` is all that follows.
    one_run: bool = False
    #: Most inputs come more than once, exactly or nearly, as in repeated experiments.
    repeated: bool = False


@dataclass(frozen=True)
class Signature:
    """What an operator takes and gives, in plain values that a run can store.

    `domain` maps each coordinate, in order, to its two ends; `t` is time. `sensors` maps each input to
    the positions at which it is read, by coordinate: {"a": {"x": [...]}}, and {} for a scalar. An input
    that is only a vector of numbers has axes whose names are not in `domain`.

    The other fields say how the training files were laid out, so that later files are read alike.
    """

    domain: dict[str, list[float]]
    sensors: dict[str, dict[str, list[float]]]
    outputs: list[str]
    #: The nodes of the inputs that have a `MESH_AXIS`, by coordinate.
    mesh: dict[str, list[float]] = field(default_factory=dict)
    #: The inputs or coordinates that each array or column of another name held: {"X": ["x", "y"]}.
    stored_as: dict[str, list[str]] = field(default_factory=dict)
    #: The names of the columns of each input or output that was a whole table.
    columns: dict[str, list[str]] = field(default_factory=dict)
    #: The inputs whose tables had their positions as a first line.
    headed: list[str] = field(default_factory=list)
    #: What each axis of one case's outputs ran along: a coordinate, or "point"; and its length.
    axes: list[str] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    cases_last: bool = False
    #: The ends of each stored axis that reaches past its points, as a ring does.
    extents: dict[str, list[float]] = field(default_factory=dict)
    #: Whether inputs of another shape are taken to lie on an even grid, and are answered on their own.
    any_grid: bool = False
    #: The unit in the name of each input's, output's or coordinate's column: "K" for 'T (K)'.
    units: dict[str, str] = field(default_factory=dict)
