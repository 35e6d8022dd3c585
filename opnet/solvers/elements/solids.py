"""One case's shape as Open CASCADE geometry, in coordinates that make its longest side 1."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from netgen import occ

from opnet.errors import UserError
from opnet.geometry.domain import WHOLE, Place, spatial_axes
from opnet.geometry.solids import Combination, Primitive, Solid, primitives
from opnet.problem.expression import Leaf, Node, substitute
from opnet.problem.problem import Problem
from opnet.problem.structure import kinks

#: Places that are this close are one. It is ten times Open CASCADE's own tolerance.
CLOSE = 1e-6
#: More kinks than this on an axis are left for refinement to find.
MOST_CUTS = 32


class Geometry:
    """`pieces` is the shape, split wherever a part, an equation's span or a step begins or ends."""

    def __init__(self, problem: Problem, scalars: Mapping[Leaf, float]) -> None:
        self.problem, self.scalars = problem, scalars
        #: The coordinates of space: their places among all, and their ends.
        self.axes = list(spatial_axes(problem.domain))
        self.bounds = {name: ends for name, ends in problem.domain.items() if name != "t"}
        self.origin, high = np.array(list(self.bounds.values())).T
        self.length, self.dimensions = float((high - self.origin).max()), len(high)
        box = self._box(self.origin, high)
        parts = {WHOLE: box} if problem.shape is None else problem.shape.parts
        solid = box if problem.shape is None else problem.shape.solid
        cuts = self._cuts()
        self.primitives = [item for own in (solid, *parts.values(), *cuts) for item in primitives(own)]
        places = [self.in_space(e.place) for e in problem.equations if set(e.pinned) == set(self.axes)]
        self.points = self.unit(np.array(places).reshape(-1, self.dimensions))

        self.parts = {name: self._built(part) for name, part in parts.items()}
        self.whole = self._built(solid)
        if not self.size(self.whole):
            raise UserError(f"The shape is empty{self.case}.")
        tools = [part for name, part in self.parts.items() if name != WHOLE and self.size(part)]
        tools += map(self._built, cuts)
        self.pieces = occ.Glue([self.whole, *tools]) * self.whole if tools else self.whole
        if vertices := [_vertex(point) for point in self.points if self.within(self.whole, point)]:
            self.pieces = occ.Glue([self.pieces, *vertices])

    @property
    def case(self) -> str:
        values = ", ".join(f"{leaf[0]} = {value:g}" for leaf, value in self.scalars.items())
        return f" at {values}" if values else ""

    def in_space(self, place: Place) -> list[Any]:
        return [place.extent[axis] for axis in self.axes]

    def unit(self, positions: np.ndarray) -> np.ndarray:
        return (positions - self.origin) / self.length

    def physical(self, positions: np.ndarray) -> np.ndarray:
        return self.origin + self.length * positions

    def size(self, solid: Any) -> float:
        """Its area or volume."""
        return sum(cell.mass for cell in self._cells(solid))

    def _cells(self, solid: Any) -> list[Any]:
        return list(solid.faces if self.dimensions == 2 else solid.solids)

    def within(self, solid: Any, point: np.ndarray) -> bool:
        return any(cell.Distance(_vertex(point)) < CLOSE for cell in self._cells(solid))

    def from_surface(self, solid: Any, point: np.ndarray) -> float:
        """The distance of a point from a solid's surface."""
        sides = list(solid.edges if self.dimensions == 2 else solid.faces)
        return occ.Compound(sides).Distance(_vertex(point)) if sides else np.inf

    def numbers(self, primitive: Primitive, scalars: Mapping[Leaf, float]) -> tuple[np.ndarray, np.ndarray]:
        """A primitive's points and its radii."""
        values = np.array([substitute(node, scalars) for node in primitive.arguments])
        radii = {"disk": 1, "ellipse": 2, "ball": 1, "cylinder": 1}.get(primitive.kind, 0)
        points, lengths = np.split(values, [len(values) - radii])
        return self.unit(points.reshape(-1, self.dimensions)), lengths / self.length

    def _box(self, low: np.ndarray, high: np.ndarray) -> Primitive:
        corners: list[Node] = [*low.tolist(), *high.tolist()]
        return Primitive("rectangle" if self.dimensions == 2 else "block", tuple(corners))

    def _cuts(self) -> list[Primitive]:
        """For each line or plane on which something begins, a box with one side there."""
        cuts, equations = [], self.problem.equations
        formulas = [e.residual if e.written is None else e.written for e in equations]
        formulas += [item.expression for item in self.problem.inputs.values()]
        for axis, (name, ends) in enumerate(self.bounds.items()):
            places = kinks(formulas, name, *ends)
            places = places if len(places) <= MOST_CUTS else set()
            places |= {end for e in equations for end in e.spans.get(self.axes[axis], ())} - set(ends)
            for place in sorted(places):
                low, high = self.origin - self.length, self.origin + 2 * self.length
                low[axis] = place
                cuts.append(self._box(low, high))
        return cuts

    def _built(self, solid: Solid) -> Any:
        if isinstance(solid, Combination):
            left, right = self._built(solid.left), self._built(solid.right)
            if not self._cells(left):
                return right if solid.operation == "+" else left
            if not self._cells(right):
                return right if solid.operation == "&" else left
            if solid.operation == "+":
                return (left + right).UnifySameDomain()
            return left - right if solid.operation == "-" else left * right
        points, radii = self.numbers(solid, self.scalars)
        sides = np.ptp(points, axis=0) if solid.kind in ("rectangle", "block") else radii
        if (sides < CLOSE).any() or (len(points) > 1 and np.ptp(points, axis=0).max() < CLOSE):
            raise UserError(f"A {solid.kind} in the shape has no size{self.case}.")
        return _primitive(solid.kind, points, radii)


def outline(kind: str, points: np.ndarray) -> np.ndarray:
    """The corners of a rectangle or a polygon, in turn."""
    if kind == "polygon":
        return points
    (x0, y0), (x1, y1) = points
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])


def _vertex(point: np.ndarray) -> Any:
    return occ.Vertex(occ.Pnt(*[*point, 0.0][:3]))


def _primitive(kind: str, points: np.ndarray, radii: np.ndarray) -> Any:
    if kind == "ball":
        return occ.Sphere(occ.Pnt(*points[0]), radii[0])
    if kind == "block":
        return occ.Box(occ.Pnt(*points.min(0)), occ.Pnt(*points.max(0)))
    if kind == "cylinder":
        axis = points[1] - points[0]
        return occ.Cylinder(occ.Pnt(*points[0]), occ.Dir(*axis), radii[0], np.linalg.norm(axis))
    plane = occ.WorkPlane()
    if kind in ("disk", "ellipse"):
        plane.MoveTo(*points[0])
        if np.ptp(radii) == 0:
            return plane.Circle(radii[0]).Face()
        return plane.Rotate(90 if radii[1] > radii[0] else 0).Ellipse(radii.max(), radii.min()).Face()
    corners = outline(kind, points)
    (x, y), (next_x, next_y) = corners.T, np.roll(corners, -1, axis=0).T
    # A face lies to the left of its outline.
    first, *others = corners if (x * next_y - y * next_x).sum() > 0 else corners[::-1]
    plane.MoveTo(*first)
    for corner in others:
        if np.abs(corner - first).max() > CLOSE:
            plane.LineTo(*corner)
    return plane.Close().Face()
