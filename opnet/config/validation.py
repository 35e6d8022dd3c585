"""Settings against the schema: no unknown key, and every value of its type and in its range."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from opnet.config.schema import HUGE, Settings
from opnet.errors import UserError, suggest

KINDS = {int: "a whole number", float: "a number", str: "a text", bool: "true or false"}


def validated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A complete, checked copy, whose data paths hold from any working directory."""
    config = section(Settings, settings, "")
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", config["device"]):
        raise UserError(f"Unknown device '{config['device']}'. Choose from: auto, cpu, cuda, cuda:N, mps.")
    for key in ("train", "test"):
        if config["data"][key] is not None:
            config["data"][key] = str(Path(config["data"][key]).expanduser().absolute())
    return config


def section(schema: Any, values: Any, prefix: str) -> dict[str, Any]:
    config = asdict(schema())
    if not isinstance(values, Mapping):
        raise UserError(
            f"'{prefix[:-1]}' holds several settings. Set one of: {', '.join(keys(schema, prefix))}."
        )
    declared = {field.name: field for field in fields(schema)}
    for name, value in values.items():
        if name not in declared:
            while isinstance(value, Mapping) and value:
                inner, value = next(iter(value.items()))
                name = f"{name}.{inner}"
            raise UserError(f"Unknown setting '{prefix}{name}'. {nearest(prefix, str(name))}")
        config[name] = checked(prefix + name, value, declared[name].type, declared[name].metadata)
    return config


def keys(schema: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(schema):
        yield prefix + field.name
        if is_dataclass(field.type):
            yield from keys(field.type, f"{prefix}{field.name}.")


def nearest(prefix: str, name: str) -> str:
    """The same name in another section (`lr` for `optimizer.lr`), or else the nearest spelling."""
    known = [*keys(Settings), "experiment"]
    if moved := [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]:
        return "Did you mean " + " or ".join(f"'{key}'" for key in moved) + "?"
    alike = [key for key in known if key.startswith(prefix) and key.count(".") == (prefix + name).count(".")]
    return suggest(prefix + name, alike or known)


def checked(key: str, value: Any, kind: Any, limits: Mapping[str, Any]) -> Any:
    if kind is Any:
        return value
    if is_dataclass(kind):
        return section(kind, value, f"{key}.")
    if get_origin(kind) is dict:
        if not isinstance(value, Mapping):
            raise UserError(f"{key} takes values by name, as in {key}.NAME=1, but got {value!r}.")
        weight = {"range": (0, HUGE)}
        return {name: checked(f"{key}.{name}", value[name], get_args(kind)[1], weight) for name in value}
    kind, *optional = get_args(kind) or (kind,)
    if optional and value in (None, "auto"):
        return None
    value = converted(key, value, kind)
    if "options" in limits and value not in limits["options"]:
        raise UserError(f"Unknown {key} '{value}'. {suggest(value, limits['options'])}")
    if "range" in limits:
        low, high = limits["range"]
        if not low <= value <= high:
            raise UserError(f"{key} must be between {low:,} and {high:,}, but is {value}.")
    return value


def converted(key: str, value: Any, kind: type) -> Any:
    """The value as its type, where nothing is lost by it: `steps=1e4` is whole, `data.train=2024` a name."""
    exact = (kind, type(value)) in ((float, int), (str, int)) and abs(value) < HUGE
    whole = kind is int and isinstance(value, float) and value.is_integer()
    if type(value) is kind or exact or whole:
        return kind(value)
    raise UserError(f"{key} must be {KINDS[kind]}, but is {'null' if value is None else repr(value)}.")
