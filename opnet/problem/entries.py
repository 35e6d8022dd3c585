"""Checks on the entries of a problem file, and messages that say which entry is at fault."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from opnet.errors import UserError, suggest

CUT_AT_COMMA = (
    "Inside [...] or {...} YAML cuts text at its commas: put it in quotes, or on a line of its own. "
    "An interval is written [low, high]."
)


@contextmanager
def blaming(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {place}: {error}") from None


def mapping(
    entry: Any, allowed: Collection[str] | None = None, required: Collection[str] = ()
) -> dict[str, Any]:
    entry = {} if entry is None else entry
    if not isinstance(entry, dict):
        raise UserError(f"Expected entries of the form 'name: value', found {entry!r}.")
    for key, value in entry.items():
        if value is None and str(key).count(")") > str(key).count("("):
            raise UserError(f"'{key}' stands alone. {CUT_AT_COMMA}")
        if allowed is not None and key not in allowed:
            raise UserError(f"Unknown key '{key}'. {suggest(str(key), allowed)}")
    for key in required:
        if entry.get(key) is None:
            raise UserError(f"'{key}' is missing.")
    return entry


def listed(entry: Any) -> list[Any]:
    """A list, where people also write its only item alone."""
    return entry if isinstance(entry, list) else [entry]


def whole(value: float, what: str, low: int, high: int) -> int:
    if value != int(value) or not low <= value <= high:
        raise UserError(f"{what} must be a whole number from {low} to {high}, not {value:g}.")
    return int(value)
