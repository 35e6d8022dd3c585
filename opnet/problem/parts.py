"""Reading `parts` and `shape`, and checking that whatever a problem places in its shape is there."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opnet.errors import UserError, suggest
from opnet.fields import Points
from opnet.geometry.domain import REST, WHOLE, Bounds, Place
from opnet.geometry.primitives import KINDS
from opnet.geometry.solids import Combination, Primitive, Solid, Solids, primitives
from opnet.problem.entries import blaming, listed, mapping
from opnet.problem.expression import Node, Reading, leaves
from opnet.problem.parser import Reader, Scope
from opnet.problem.shape import Shape

OPERATIONS = {ast.Add: "+", ast.Sub: "-", ast.BitAnd: "&"}
MAX_PRIMITIVES = 200
MAX_PARTS = 100
SUFFIXES = [".msh", ".step", ".stp"]
INSIDE = re.compile(r"\binside\s*\(\s*(\w+)")


def shape_file(file: Mapping[str, Any]) -> Path | None:
    """The mesh or solid that a problem file names."""
    if not isinstance(entry := file.get("shape"), dict):
        return None
    with blaming("'shape'"):
        path = Path(str(file.get("folder") or "."), str(mapping(entry, ["file"], ["file"])["file"]))
        if path.suffix.lower() not in SUFFIXES:
            raise UserError(f"The file's name must end in one of {', '.join(SUFFIXES)}; found {path.name}.")
        if file.get("parts") and path.suffix.lower() == ".msh":
            raise UserError("With a mesh there can be no 'parts': name them as its physical groups.")
    return path


def _mentioned(entry: Any) -> Iterator[str]:
    """The names that are used as parts, so that a trained run can be read without its shape's file."""
    if isinstance(entry, dict):
        for key, value in entry.items():
            if key in ("boundary", "region") and isinstance(value, str | list) and "=" not in value:
                yield from map(str, listed(value))
            yield from _mentioned(value)
    elif isinstance(entry, list):
        for item in entry:
            yield from _mentioned(item)
    else:
        yield from INSIDE.findall(str(entry))


def read_shape(
    file: Mapping[str, Any], parts: Mapping[str, Any], bounds: Bounds, scope: Scope
) -> Shape | None:
    """`scope` has the constants and the scalar inputs. A plain box without parts has no `Shape`."""
    if (entry := file.get("shape")) in (None, WHOLE) and not parts:
        return None
    ends = [interval for name, interval in bounds.items() if name != "t"]
    if len(ends) not in (2, 3):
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
    if path := shape_file(file):
        names = _mentioned([file.get(key) for key in ("define", "equations", "quantities")])
        groups = {name: Primitive("file", (name,)) for name in names if name != REST}
        if (shape := Shape(bounds, Primitive("file", ()), groups | solids, path)).inputs:
            raise UserError(f"The shape comes from a file, so no part can depend on '{shape.inputs[0]}'.")
        return shape
    with blaming("'shape'"):
        return Shape(bounds, _SolidReader(scope, entry or WHOLE, solids, len(ends)).solid(), solids)


class _SolidReader(Reader):
    def __init__(self, scope: Scope, text: Any, parts: Mapping[str, Solid], dimensions: int) -> None:
        super().__init__(scope, str(text))
        self.parts = parts
        self.kinds = {name: kind.form for name, kind in KINDS.items() if kind.axes == dimensions}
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


def check_shape(solids: Solids) -> None:
    """Refuse a shape that is malformed, empty or outside its box, in any of these cases."""
    entries = {f"part '{name}'": solid for name, solid in solids.parts.items()} | {"'shape'": solids.whole}
    for entry, solid in entries.items():
        with blaming(entry):
            for item in primitives(solid):
                kind, arguments = KINDS[item.kind], solids.arguments[item]
                valid = kind.valid(arguments).flatten() & arguments.isfinite().flatten(1).all(1)
                _require(valid, solids, f"Each {item.kind} needs {kind.rule}")
    with blaming("'shape'"):
        whole = Place(tuple((-torch.inf, torch.inf) for _ in solids.bounds), (REST,))
        found = solids.search(whole)
        _require(found.density.any(1), solids, "Nothing is left of it")
        within = solids.within(found.positions, [(low, high) for low, high in solids.bounds.values()])
        _require(
            (within | (found.density == 0)).all(1),
            solids,
            "It reaches outside the domain. Enlarge the domain, or cut it off with '& domain'",
        )


def check_place(solids: Solids, place: Place) -> None:
    """Refuse a boundary or a region of which any of these cases has nothing."""
    held = [axis for axis in solids.axes if not isinstance(place.extent[axis], tuple)]
    if len(held) == len(solids.axes):
        return
    if len(held) > 1:
        raise UserError("On a shape, fix one coordinate of space, or all of them.")
    for name in place.boundary:
        if name == REST:
            cause = "Other equations name all of the boundary, so 'rest' is empty"
        else:
            cause = f"The surface of '{name}' touches no boundary of the shape here"
        _require(solids.search(place._replace(boundary=(name,))).density.any(1), solids, cause)
    if held:
        cause = f"No boundary of the shape lies on {list(solids.bounds)[held[0]]} = {place.extent[held[0]]:g}"
        _require(solids.search(place).density.any(1), solids, cause)
    elif place.part:
        _require(solids.search(place).density.any(1), solids, f"Nothing of '{place.part}' is in the shape")


def check_points(solids: Solids, expression: Node, scope: Scope) -> None:
    """Refuse an output that is read at a point outside the shape."""
    for leaf in leaves(expression):
        if isinstance(leaf, Reading) and leaf.field.name in scope.outputs:
            position = [leaf.pins[axis] for axis in solids.axes]
            if None not in position:
                point = Points(
                    tuple(torch.tensor([[pin or 0.0]], dtype=torch.float64) for pin in leaf.pins), False
                )
                cause = f"The point ({', '.join(f'{x:g}' for x in position)}) is outside the shape"
                _require(solids.contains(point)[:, 0], solids, cause)


def _require(met: Tensor, solids: Solids, cause: str) -> None:
    if not met.all():
        case = int(met.byte().argmin())
        values = ", ".join(f"{name} = {float(solids.inputs[name][case]):g}" for name in solids.inputs)
        raise UserError(f"{cause}. This fails for {values}." if met.any() else f"{cause}.")
