"""What each axis of an array runs along, worked out from shapes alone."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opnet.data.arrays import MOST_COMPONENTS, Stored, squeezed
from opnet.data.naming import MOST_COORDINATES, Naming
from opnet.errors import UserError

Shape = tuple[int, ...]
Placement = tuple[int | None, ...]
"""For each axis of a coordinate array: the axis of the outputs that it follows, or None for its columns."""


@dataclass(frozen=True)
class Axes:
    """One way to read the outputs, whose axes of length 1 are gone: `case` is None for a single case."""

    shape: Shape
    case: int | None
    placements: dict[str, Placement]

    @property
    def covered(self) -> set[int]:
        """The axes along which the coordinate arrays run."""
        return {axis for placement in self.placements.values() for axis in placement if axis is not None}

    @property
    def uncovered(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis != self.case and axis not in self.covered]


def without_repeats(column: np.ndarray) -> np.ndarray:
    """Shrink the axes along which a coordinate only repeats, as in a meshgrid or a copy for each case."""
    for axis in range(column.ndim):
        if (column == (first := column.take([0], axis))).all():
            column = first
    return column


def case_axis(shape: Shape, cases: int, labels: list[str], last: bool) -> int | None:
    """The axis that has one entry a case: as labelled, or else the first that fits (the last, if `last`)."""
    fitting = [axis for axis, size in enumerate(shape) if size == cases]
    if "case" in labels:
        fitting = [axis for axis in fitting if labels[axis] == "case"]
    return fitting[-1 if last else 0] if fitting else None


def readings(naming: Naming, single: bool, last: bool) -> list[Axes]:
    """Every reading that fits all the shapes, the most usual first."""
    output, shape, labels = _plainest_output(naming)
    if labels and not single and labels.count("case") != 1:
        raise UserError(f"data.axes must call exactly one axis of {output} 'case', but it gives {labels}.")
    options = [*range(len(shape))]
    if "case" in labels:
        options = [labels.index("case")]
    elif len(shape) > 1:
        options = [options[-1], *options[:-1]] if last else [0, options[-1], *options[1:-1]]
    fitting = [axis for axis in options if not _without_cases(naming, shape[axis])]
    if not single and not fitting:
        raise _different_cases(naming, output, shape[options[0]] if shape else 1)
    placed = [
        axes for case in ([None] if single else fitting) for axes in _place(naming, shape, case, labels)
    ]
    if found := [axes for axes in placed if _explained(naming, axes)]:
        least = min(map(_strain, found))
        return [axes for axes in found if _strain(axes) == least]
    coords = "; ".join(f"{array} has shape {array.shape}" for array in naming.coords.values())
    points = tuple(size for axis, size in enumerate(shape) if single or axis != fitting[0])
    known = f"the problem has the coordinates {list(naming.signature.domain)}" if naming.signature else ""
    raise UserError(
        f"{output} has shape {output.shape}, so the coordinates are expected to cover points of shape "
        f"{points}, but {coords or known}.\nGive one array for each axis, or one of shape (points, "
        "coordinates). data.axes states another order of axes, as in data.axes=[x,t,case]."
    )


def is_one_run(naming: Naming) -> bool:
    """Whether the coordinates account for every axis of the outputs, but for a vector's components."""
    _, shape, labels = _plainest_output(naming)
    if labels or not naming.coords:
        return bool(labels) and "case" not in labels
    for axes in _place(naming, shape, None, labels):
        is_vector = axes.uncovered == [len(shape) - 1] and shape[-1] <= 3
        # A coordinate with the first axis and only some of the others is each case's own.
        spans = [set(own) - {None} for own in axes.placements.values() if 0 in own]
        is_own = any(1 < len(span) < len(shape) for span in spans) and all(len(span) > 1 for span in spans)
        if (is_vector or not axes.uncovered) and not is_own:
            return True
    return False


def _plainest_output(naming: Naming) -> tuple[Stored, Shape, list[str]]:
    """The one with the fewest axes, as others may have components; its long axes, and their stated labels."""
    name, output = min(naming.outputs.items(), key=lambda item: len(squeezed(item[1].shape)))
    return output, squeezed(output.shape), naming.stated_axes(name)


def _strain(axes: Axes) -> tuple[bool, int]:
    """Beside a vector of (points, 2), a lone (points, 2) array is two coordinates, and no grid two wide."""
    tables = [own for own in axes.placements.values() if len(own) > 1]
    narrow = len(tables) == 1 and any(
        axes.shape[axis] <= MOST_COORDINATES for axis in tables[0] if axis is not None and axis != axes.case
    )
    return narrow, len(axes.uncovered)


def _without_cases(naming: Naming, cases: int) -> Stored | None:
    """An input that has no axis for so many cases."""
    for name, array in naming.inputs.items():
        if case_axis(squeezed(array.shape), cases, naming.stated_axes(name), last=False) is None:
            return array
    return None


def _different_cases(naming: Naming, output: Stored, cases: int) -> UserError:
    array = _without_cases(naming, cases)
    if array is None or cases == 1 or array.shape[:1] == output.shape[:1] == (1,):
        return UserError(f"Too few cases: {output} has shape {output.shape}, which is a single case.")
    hint = " A table of readings needs a column called 'case'." if output.lines is not None else ""
    return UserError(
        f"{array} has shape {array.shape}; expected {(cases, *array.shape[1:])}, since {output} has shape "
        f"{output.shape} and so {cases} cases. Inputs and outputs need the same cases.{hint}"
    )


def _place(naming: Naming, shape: Shape, case: int | None, labels: list[str]) -> Iterator[Axes]:
    options = [list(_placements(naming, name, shape, case, labels)) for name in naming.coords]
    for placements in itertools.product(*options):
        yield Axes(shape, case, dict(zip(naming.coords, placements, strict=True)))


def _placements(
    naming: Naming, name: str, shape: Shape, case: int | None, labels: list[str]
) -> Iterator[Placement]:
    """The ways in which a coordinate array can run along the outputs, whose axes may have `labels`."""
    own, own_labels = squeezed(naming.coords[name].shape), naming.stated_axes(name)
    options: list[list[int | None]] = []
    for index, size in enumerate(own):
        axes: list[int | None] = [axis for axis, length in enumerate(shape) if length == size]
        label = own_labels[index] if own_labels else name
        if label in labels and (own_labels or len(own) == 1):
            options.append([axis for axis in axes if axis == labels.index(label)])
        else:
            options.append([*axes, None] if size <= MOST_COORDINATES else axes)
    for placement in itertools.product(*options):
        if len(set(placement)) == len(placement) and (not own or set(placement) - {case, None}):
            yield placement


def _explained(naming: Naming, axes: Axes) -> bool:
    """Axes without coordinates are evenly spaced, or else the few components of a vector."""
    left = [axes.shape[axis] for axis in axes.uncovered]
    if not left or (not naming.coords and naming.signature is None):
        return True
    if naming.signature is not None and set(naming.outputs) <= set(naming.signature.outputs):
        return len(left) + len(naming.coords) <= len(naming.signature.domain)
    return len(left) == 1 and left[0] <= MOST_COMPONENTS
