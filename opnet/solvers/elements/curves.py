"""The lines and ellipses on which a plane shape's edges lie."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opnet.problem.expression import Leaf
from opnet.solvers.elements.solids import CLOSE, Geometry, outline


class Curve(NamedTuple):
    """The line `origin + t * span`, or if it is `round` the ellipse `origin + span * (cos t, sin t)`."""

    origin: np.ndarray
    span: np.ndarray
    round: bool

    def at(self, t: np.ndarray) -> np.ndarray:
        return self.origin + self.span * (
            np.stack([np.cos(t), np.sin(t)], -1) if self.round else t[..., None]
        )

    def parameter(self, points: np.ndarray) -> np.ndarray:
        if self.round:
            x, y = ((points - self.origin) / self.span).T
            return np.arctan2(y, x)
        return (points - self.origin) @ self.span / (self.span @ self.span)

    def level(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """About the signed distance of a point, and its gradient."""
        offset = point - self.origin
        if not self.round:
            across = np.array([-self.span[1], self.span[0]]) / np.linalg.norm(self.span)
            return offset @ across, across
        slope = 2 * offset / self.span**2
        return (np.sum((offset / self.span) ** 2) - 1) / np.linalg.norm(slope), slope / np.linalg.norm(slope)

    def passes(self, points: np.ndarray) -> bool:
        t = self.parameter(points)
        return bool(np.abs(self.at(t if self.round else t.clip(0, 1)) - points).max() < CLOSE)


def curves(geometry: Geometry, scalars: Mapping[Leaf, float]) -> list[Curve]:
    """The sides of all primitives, and a cross through each point at which an equation holds."""
    found = [Curve(point, CLOSE * span, False) for point in geometry.points for span in np.eye(2)]
    for primitive in geometry.primitives:
        points, radii = geometry.numbers(primitive, scalars)
        if len(radii):
            found.append(Curve(points[0], radii * np.ones(2), True))
        else:
            corners = outline(primitive.kind, points)
            found += [
                Curve(a, b - a, False)
                for a, b in zip(corners, np.roll(corners, -1, 0), strict=True)
                if (a != b).any()
            ]
    return found
