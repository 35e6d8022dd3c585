"""The solids that shapes are made of: which points they hold, and points on their surfaces.

Arguments are (cases, 1, count), positions (cases, points, axes), and `unit` (1, points, axes - 1) in [0, 1).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Surface(NamedTuple):
    """Points, unit normals of either sign, and how much the unit interval or square is stretched there."""

    positions: Tensor
    normals: Tensor
    density: Tensor


def _circle(turns: Tensor) -> Tensor:
    return torch.cat([torch.cos(2 * math.pi * turns), torch.sin(2 * math.pi * turns)], -1)


def _choose(unit: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """One of `count` sides for each point, and a number in [0, 1) that is left for its place on that side."""
    side = (unit[0, :, 0] * count).long().clamp(max=count - 1)
    return side, unit[..., :1] * count - side[:, None]


def _in_ellipsoid(arguments: Tensor, x: Tensor) -> Tensor:
    axes = x.shape[-1]
    return ((x - arguments[..., :axes]) / arguments[..., axes:]).square().sum(-1) < 1


def _on_ellipse(arguments: Tensor, unit: Tensor) -> Surface:
    centre, radii = arguments[..., :2], arguments[..., 2:].expand(-1, -1, 2)
    across = _circle(unit) * radii.flip(-1)
    speed = across.norm(dim=-1)
    return Surface(centre + radii * _circle(unit), across / speed[..., None], 2 * math.pi * speed)


def _on_ball(arguments: Tensor, unit: Tensor) -> Surface:
    height = 2 * unit[..., :1] - 1
    outward = torch.cat([(1 - height**2).sqrt() * _circle(unit[..., 1:]), height], -1)
    radius = arguments[..., 3:]
    return Surface(arguments[..., :3] + radius * outward, outward, 4 * math.pi * radius[..., 0] ** 2)


def _in_box(arguments: Tensor, x: Tensor) -> Tensor:
    low, high = arguments.chunk(2, -1)
    return ((low <= x) & (x < high)).all(-1)


def _on_box(arguments: Tensor, unit: Tensor) -> Surface:
    low, high = arguments.chunk(2, -1)
    axes = low.shape[-1]
    side, first = _choose(unit, 2 * axes)
    shares = torch.cat([(side % 2).to(unit)[None, :, None], first, unit[..., 1:]], -1)
    turned = (torch.arange(axes) - side[:, None] // 2) % axes
    normals = (turned == 0).to(unit)[None]
    area = (high - low).prod(-1) / ((high - low) * normals).sum(-1)
    return Surface(low + (high - low) * shares.gather(-1, turned[None]), normals, 2 * axes * area)


def _edges(arguments: Tensor) -> tuple[Tensor, Tensor]:
    corners = arguments.reshape(len(arguments), -1, 2)
    return corners, corners.roll(-1, 1) - corners


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _in_polygon(arguments: Tensor, x: Tensor) -> Tensor:
    """By the parity of the edges that a ray along the first axis crosses (Shimrat, 1962)."""
    corners = arguments.reshape(len(arguments), -1, 1, 2).unbind(1)
    inside = torch.zeros((), dtype=torch.bool)
    for start, end in zip(corners, corners[1:] + corners[:1], strict=True):
        above = end[..., 1] > x[..., 1]
        straddles = (start[..., 1] > x[..., 1]) != above
        inside = inside ^ (straddles & ((_cross(end - start, x - start) > 0) == above))
    return inside


def _on_polygon(arguments: Tensor, unit: Tensor) -> Surface:
    corners, edges = _edges(arguments)
    side, share = _choose(unit, corners.shape[1])
    along = edges[:, side]
    length = along.norm(dim=-1)
    normals = torch.stack([along[..., 1], -along[..., 0]], -1) / length[..., None]
    return Surface(corners[:, side] + share * along, normals, corners.shape[1] * length)


def _is_simple(arguments: Tensor) -> Tensor:
    """Whether a polygon has no edge without length, and no two edges that cross."""
    corners, edges = _edges(arguments)
    offsets = corners[:, None] - corners[:, :, None]
    sides = _cross(edges[:, :, None], offsets)
    splits = sides * sides.roll(-1, 2) < 0
    return ~(splits & splits.mT).flatten(1).any(1) & (edges.norm(dim=-1) > 0).all(1)


def _in_cylinder(arguments: Tensor, x: Tensor) -> Tensor:
    offset, axis = x - arguments[..., :3], arguments[..., 3:6] - arguments[..., :3]
    share = (offset * axis).sum(-1) / axis.square().sum(-1)
    return (share >= 0) & (share < 1) & ((offset - share[..., None] * axis).norm(dim=-1) < arguments[..., 6])


def _on_cylinder(arguments: Tensor, unit: Tensor) -> Surface:
    start, axis, radius = arguments[..., :3], arguments[..., 3:6] - arguments[..., :3], arguments[..., 6:]
    length = axis.norm(dim=-1, keepdim=True)
    across = torch.linalg.svd(axis).Vh[:, 1:]
    outward = _circle(unit[..., 1:]) @ across
    side, share = _choose(unit, 3)
    mantle, end = side[:, None] == 2, side[:, None].to(unit)
    offset = torch.where(
        mantle, share * axis + radius * outward, end * axis + share.sqrt() * radius * outward
    )
    area = math.pi * radius * torch.where(mantle, 2 * length, radius)
    return Surface(start + offset, torch.where(mantle, outward, axis / length), 3 * area[..., 0])


def _has_radii(axes: int) -> Callable[[Tensor], Tensor]:
    return lambda arguments: (arguments[..., axes:] > 0).all(-1)


def _is_ordered(arguments: Tensor) -> Tensor:
    return torch.lt(*arguments.chunk(2, -1)).all(-1)


def _is_cylinder(arguments: Tensor) -> Tensor:
    return (arguments[..., 6] > 0) & (arguments[..., :3] != arguments[..., 3:6]).any(-1)


class Kind(NamedTuple):
    """`form` names its arguments, and `valid` tells for each case whether they meet the `rule`."""

    axes: int
    form: str
    holds: Callable[[Tensor, Tensor], Tensor]
    surface: Callable[[Tensor, Tensor], Surface]
    valid: Callable[[Tensor], Tensor]
    rule: str


ORDERED = "its first corner below its second, along each axis"
KINDS = {
    "disk": Kind(2, "x, y, r", _in_ellipsoid, _on_ellipse, _has_radii(2), "r > 0"),
    "ellipse": Kind(2, "x, y, a, b", _in_ellipsoid, _on_ellipse, _has_radii(2), "a > 0 and b > 0"),
    "rectangle": Kind(2, "x0, y0, x1, y1", _in_box, _on_box, _is_ordered, ORDERED),
    "polygon": Kind(
        2, "x0, y0, x1, y1, x2, y2", _in_polygon, _on_polygon, _is_simple, "each corner once, and no crossing"
    ),
    "ball": Kind(3, "x, y, z, r", _in_ellipsoid, _on_ball, _has_radii(3), "r > 0"),
    "block": Kind(3, "x0, y0, z0, x1, y1, z1", _in_box, _on_box, _is_ordered, ORDERED),
    "cylinder": Kind(
        3,
        "x0, y0, z0, x1, y1, z1, r",
        _in_cylinder,
        _on_cylinder,
        _is_cylinder,
        "two different ends, and r > 0",
    ),
}
