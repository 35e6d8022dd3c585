"""From the entries of a problem file to its inputs and its unknown functions."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from opnet.errors import UserError, suggest
from opnet.problem.entries import blaming, listed, mapping, whole
from opnet.problem.expression import Node, Symbol, call, leaves, substitute
from opnet.problem.families import FAMILIES, per_axis
from opnet.problem.inputs import HIGHEST, LOWEST, Input, plain_series
from opnet.problem.parser import Scope
from opnet.problem.ranges import LOGARITHMIC_RATIO, Range
from opnet.problem.unknowns import MODES, Unknown

MAX_SENSORS = 262_144
DEFAULT_SENSORS = {1: 128, 2: 32, 3: 12, 4: 8}
SHAPING = ["mean", "transform"]
# Not a valid name, so it cannot meet one of the user's.
DRAWN = Symbol("(v)")


def read_input(name: str, entry: Any, scope: Scope) -> Input:
    """`scope` has the known constants and the domain."""
    coordinates, entry = list(scope.domain), mapping(entry)
    if not entry:
        raise UserError("It needs a 'range' if it is a number, or 'over' if it is a function.")
    withheld = dict.fromkeys(coordinates, "is a coordinate that cannot be used here; see 'over'")
    fixed = Scope(scope.values, withheld={**scope.withheld, **withheld})
    if "range" in entry:
        return Input(coordinates, {}, Symbol(name), {name: _read_range(entry, fixed)})
    _check_keys(entry)
    item = Input(coordinates, _sensors(entry, scope), plain_series(len(coordinates)))
    if "family" in entry:
        build = FAMILIES[entry["family"]][0]
        bases, spread = build(entry, [scope.domain[coordinate] for coordinate in item.sensors], fixed)
        if not spread.isfinite().all():
            raise UserError("'amplitude' is not finite for every mode.")
        return _shaped(replace(item, bases=bases, spread=spread), entry, fixed)
    if "formula" in entry:
        with blaming("'draw'"):
            ranges = {drawn: _read_range(ends, fixed) for drawn, ends in mapping(entry.get("draw")).items()}
            if clash := set(ranges) & set(coordinates):
                raise UserError(f"'{clash.pop()}' is a coordinate.")
        item = replace(item, ranges=ranges)
        with blaming("'formula'"):
            item = replace(item, expression=_own_scope(item, fixed).parse(entry["formula"]))
        return _shaped(item, entry, fixed)
    return replace(item, drawable=False)


def read_unknown_function(name: str, entry: Any, scope: Scope) -> Unknown:
    entry = mapping(entry, ["over", "guess"], ["over", "guess"])
    if len(over := _over(entry, scope)) not in MODES:
        raise UserError(f"An unknown function may be over {max(MODES)} coordinates at most.")
    return Unknown(name, scope.number(entry["guess"]), scope.domain, over)


def _read_range(entry: Any, scope: Scope) -> Range:
    """From `[low, high]`, or `{range: [low, high], log: true}`."""
    entry = mapping(entry, ["range", "log"]) if isinstance(entry, dict) else {"range": entry}
    low, high = scope.interval(entry.get("range"))
    log = entry.get("log", low > 0 and high > LOGARITHMIC_RATIO * low)
    if not isinstance(log, bool):
        raise UserError(f"'log' must be true or false, not {log!r}.")
    if log and low <= 0:
        raise UserError(f"With 'log: true' the range must be positive, but it starts at {low:g}.")
    return Range(low, high, log)


def _check_keys(entry: dict[str, Any]) -> None:
    keys, required = ["range", "family", "formula"], []
    if "family" in entry:
        if (family := str(entry["family"])) not in FAMILIES:
            raise UserError(f"Unknown family '{family}'. {suggest(family, FAMILIES)}")
        _, needed, optional = FAMILIES[family]
        keys, required = ["family", needed, optional, *SHAPING], [needed]
    elif "formula" in entry:
        keys = ["formula", "draw", *SHAPING]
    mapping(entry, ["over", "sensors", *keys], ["over", *required])


def _own_scope(item: Input, fixed: Scope) -> Scope:
    return replace(
        fixed, values={**fixed.values, **{name: Symbol(name) for name in [*item.sensors, *item.ranges]}}
    )


def _shaped(item: Input, entry: dict[str, Any], fixed: Scope) -> Input:
    """The input with its mean added, and then its transform applied."""
    scope = _own_scope(item, fixed)
    with blaming("'mean'"):
        raw = call("+", item.expression, scope.parse(entry.get("mean", 0)))
    extremes: dict[tuple[str, Node], Node] = {("min", DRAWN): LOWEST, ("max", DRAWN): HIGHEST}
    with blaming("'transform'"):
        scope = replace(scope, values={**scope.values, "v": DRAWN}, extremes=extremes)
        transform = scope.parse(entry.get("transform", "v"))
        used = set(leaves(transform))
        if not used & {DRAWN, LOWEST, HIGHEST}:
            raise UserError("It must use v, which stands for the drawn function.")
        expression = substitute(transform, {DRAWN: raw})
    return replace(item, expression=expression, untransformed=raw if used & {LOWEST, HIGHEST} else None)


def _over(entry: dict[str, Any], scope: Scope) -> list[str]:
    over = listed(entry["over"])
    if not over or over != [name for name in scope.domain if name in over]:
        raise UserError(
            f"'over' must list coordinates in the domain's order, {list(scope.domain)}; found {over}."
        )
    return over


def _sensors(entry: dict[str, Any], scope: Scope) -> dict[str, list[float]]:
    over = _over(entry, scope)
    given = entry.get("sensors", DEFAULT_SENSORS[len(over)])
    with blaming("'sensors'"):
        if isinstance(given, dict):
            given = [mapping(given, over, over)[name] for name in over]
            given = given[0] if len(over) == 1 else given
        if len(over) == 1 and len(listed(given)) > 1:
            positions = [scope.inside(over[0], scope.number(position)) for position in given]
            if positions != sorted(set(positions)):
                raise UserError("The positions must increase.")
            return {over[0]: positions}
    intervals = [scope.domain[name] for name in over]
    counts = [whole(n, "'sensors'", 2, MAX_SENSORS) for n in per_axis(given, intervals, "sensors", scope)]
    if math.prod(counts) > MAX_SENSORS:
        raise UserError(f"It has {math.prod(counts)} sensors; the limit is {MAX_SENSORS}.")
    return {
        name: torch.linspace(low, high, count, dtype=torch.float64).tolist()
        for name, (low, high), count in zip(over, intervals, counts, strict=True)
    }
