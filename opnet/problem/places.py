"""Where an entry of a problem file applies: on a boundary or in a region."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise, product
from typing import Any, cast

from opnet.errors import UserError, suggest
from opnet.geometry.domain import REST, WHOLE, Bounds, Extent, Place, spatial_axes
from opnet.geometry.resolution import Span
from opnet.problem.entries import blaming, listed
from opnet.problem.parser import Scope

#: Conditions that are narrowed by `where` cut what is left of a face into at most this many pieces.
MAX_PIECES = 200


def read_place(entry: Mapping[str, Any], scope: Scope) -> tuple[tuple[str, ...], str | None]:
    """The names under `boundary`, and the part under `region`."""
    if "boundary" in entry and "region" in entry:
        raise UserError("Give either a 'boundary' or a 'region'.")
    for key, own in (("boundary", [WHOLE, REST]), ("region", [WHOLE])):
        if key not in entry:
            continue
        names, known = [str(name) for name in listed(entry[key])], list(dict.fromkeys([*scope.parts, *own]))
        with blaming(f"'{key}'"):
            if not spatial_axes(scope.domain):
                raise UserError("The domain has no coordinate but time.")
            if not names or (key == "region" and len(names) > 1):
                raise UserError("Name one part. To join several, make their union a part.")
            for name in names:
                if name not in known:
                    raise UserError(f"Unknown part '{name}'. {suggest(name, known)}")
        if key == "boundary":
            return tuple(dict.fromkeys(names)), None
        return (), None if names == [WHOLE] else names[0]
    return (), None


def on_box(place: Place, bounds: Bounds) -> list[Place]:
    """A place in a box as plain extents, one for each face or piece of one, unless it involves a part."""
    names = {name for item in (place, *place.taken) for name in item.boundary}
    if not place.boundary or not names <= {WHOLE, REST}:
        return [place]
    faces = _faces(place.extent, bounds)
    if WHOLE not in place.boundary:
        taken = [item.extent for other in place.taken for item in on_box(other, bounds)]
        faces = [piece for face in faces for piece in _without(face, taken)]
    return [Place(face) for face in faces]


def _faces(extent: Extent, bounds: Bounds) -> list[Extent]:
    """The parts of the box's faces that lie within the extent."""
    intervals = list(bounds.values())
    return [
        (*extent[:axis], end, *extent[axis + 1 :])
        for axis in spatial_axes(bounds)
        for end in intervals[axis]
        if end in cast(Span, extent[axis])
    ]


def _without(face: Extent, taken: Iterable[Extent]) -> Sequence[Extent]:
    """What is left of a face, cut along the edges of whatever else lies on it."""
    on_face = [other for other in taken if _held(other) == _held(face)]
    choices: list[Sequence[Span | float]] = []
    for axis, span in enumerate(face):
        if isinstance(span, tuple):
            edges = {
                edge for other in on_face for edge in cast(Span, other[axis]) if span[0] < edge < span[1]
            }
            choices.append(list(pairwise(sorted({*span, *edges}))))
        else:
            choices.append([span])
    pieces = []
    for count, piece in enumerate(product(*choices)):
        if count == MAX_PIECES:
            raise UserError(f"Other conditions cut a face into more than {MAX_PIECES} pieces.")
        if not any(all(map(_covers, other, piece)) for other in on_face):
            pieces.append(piece)
    return pieces


def _held(extent: Extent) -> list[float | None]:
    return [None if isinstance(span, tuple) else span for span in extent]


def _covers(outer: Any, inner: Any) -> bool:
    return not isinstance(inner, tuple) or (outer[0] <= inner[0] and inner[1] <= outer[1])
