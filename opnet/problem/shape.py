"""A shape: solids joined by constructive solid geometry (Requicha, 1980), and its named parts."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from opnet.errors import UserError, suggest
from opnet.geometry.domain import REST, WHOLE, Bounds, Domain, Place, Region, spatial_axes
from opnet.problem.entries import blaming
from opnet.problem.expression import Node, leaves, name_of
from opnet.problem.parser import Reader, Scope

#: Each primitive's arguments, by the number of axes in space. A polygon has three corners or more.
PRIMITIVES = {
    2: {
        "disk": "x, y, r",
        "ellipse": "x, y, a, b",
        "rectangle": "x0, y0, x1, y1",
        "polygon": "x0, y0, x1, y1, x2, y2",
    },
    3: {"ball": "x, y, z, r", "block": "x0, y0, z0, x1, y1, z1", "cylinder": "x0, y0, z0, x1, y1, z1, r"},
}
OPERATIONS = {ast.Add: "+", ast.Sub: "-", ast.BitAnd: "&"}
MAX_PRIMITIVES = 200
MAX_PARTS = 100


class Primitive(NamedTuple):
    """One of `PRIMITIVES`. Its arguments are expressions in the scalar inputs."""

    kind: str
    arguments: tuple[Node, ...]


class Combination(NamedTuple):
    """The union (+), difference (-) or intersection (&) of two solids."""

    operation: str
    left: Solid
    right: Solid


Solid = Primitive | Combination


def primitives(solid: Solid) -> Iterator[Primitive]:
    if isinstance(solid, Primitive):
        yield solid
    else:
        yield from primitives(solid.left)
        yield from primitives(solid.right)


@dataclass(frozen=True, eq=False)
class Shape(Domain):
    """`solid` is where the problem is posed. `parts` has the named solids, and the box as `domain`.

    A part may reach outside the shape, and may only mark a material.
    """

    bounds: Bounds
    solid: Solid
    parts: Mapping[str, Solid]

    @property
    def axes(self) -> tuple[int, ...]:
        return spatial_axes(self.bounds)

    @property
    def is_box(self) -> bool:
        return self.solid == self.parts[WHOLE]

    @property
    def inputs(self) -> list[str]:
        """The scalar inputs on which the shape or any part depends."""
        solids = [self.solid, *self.parts.values()]
        arguments = (node for solid in solids for item in primitives(solid) for node in item.arguments)
        return list(dict.fromkeys(name_of(leaf) for node in arguments for leaf in leaves(node)))

    def region(self, place: Place) -> Region:
        raise UserError("The equations' residuals cannot be taken on a shape. Use loss=data.")


def read_shape(entry: Any, parts: Mapping[str, Any], bounds: Bounds, scope: Scope) -> Shape | None:
    """`scope` has the constants and the scalar inputs. A plain box without parts has no `Shape`."""
    if entry in (None, WHOLE) and not parts:
        return None
    ends = [interval for name, interval in bounds.items() if name != "t"]
    if len(ends) not in PRIMITIVES:
        raise UserError(f"'shape' and 'parts' need two or three coordinates besides t, not {len(ends)}.")
    if len(parts) > MAX_PARTS:
        raise UserError(f"There are {len(parts)} parts; the limit is {MAX_PARTS}.")
    corners = tuple(interval[end] for end in (0, 1) for interval in ends)
    solids: dict[str, Solid] = {WHOLE: Primitive("rectangle" if len(ends) == 2 else "block", corners)}
    for name, text in parts.items():
        with blaming(f"part '{name}'"):
            if name in (WHOLE, REST):
                raise UserError(f"'{name}' has a meaning of its own. Choose a different name.")
            solids[name] = _SolidReader(scope, text, solids, len(ends)).solid()
    with blaming("'shape'"):
        if isinstance(entry, dict):
            raise UserError("A shape cannot be read from a file. Build it from parts.")
        return Shape(bounds, _SolidReader(scope, entry or WHOLE, solids, len(ends)).solid(), solids)


class _SolidReader(Reader):
    def __init__(self, scope: Scope, text: Any, parts: Mapping[str, Solid], dimensions: int) -> None:
        super().__init__(scope, str(text))
        self.parts, self.kinds = parts, PRIMITIVES[dimensions]
        self.grammar = f"A shape is made of {', '.join(self.kinds)} and earlier parts, joined by +, - and &."
        if not isinstance(text, str):
            raise UserError(f"Found {text!r}. {self.grammar}")

    def solid(self) -> Solid:
        return self.tree(self.read_solid, signs="&")

    def read_solid(self, syntax: ast.expr) -> Solid:
        match syntax:
            case ast.BinOp(left, op, right) if type(op) in OPERATIONS:
                solid = Combination(OPERATIONS[type(op)], self.read_solid(left), self.read_solid(right))
                if len(list(primitives(solid))) > MAX_PRIMITIVES:
                    raise UserError(f"It is made of more than {MAX_PRIMITIVES} pieces, which is the limit.")
                return solid
            case ast.Name(placeholder):
                if (name := self.word(placeholder)) not in self.parts:
                    raise UserError(f"'{name}' is not an earlier part. {suggest(name, self.parts)}")
                return self.parts[name]
            case ast.Call(ast.Name(placeholder), arguments, []):
                return self.primitive(self.word(placeholder), tuple(map(self.read, arguments)))
        raise UserError(self.grammar)

    def primitive(self, kind: str, arguments: tuple[Node, ...]) -> Primitive:
        if kind not in self.kinds:
            raise UserError(f"'{kind}' is not a shape in these coordinates. {suggest(kind, self.kinds)}")
        form, count = self.kinds[kind], len(arguments)
        needed = form.count(",") + 1
        if count != needed and not (kind == "polygon" and count > needed and count % 2 == 0):
            more = ", ..." if kind == "polygon" else ""
            raise UserError(f"Expected {kind}({form}{more}), found {count} arguments.")
        return Primitive(kind, arguments)
