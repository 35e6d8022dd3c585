"""The one place where a user's setting meets a derived default, and where the reason is written down."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from opnet.config.schema import Settings

Value = TypeVar("Value")


class Choices:
    """Reads settings by dotted key, and notes what each became and which were never needed."""

    def __init__(self, config: Mapping[str, Any], typed: Sequence[str] = ()) -> None:
        self.config = config
        self.typed = [override.lstrip("+~").partition("=")[0] for override in typed]
        self.read: set[str] = set()
        self.decisions: dict[str, tuple[Any, str]] = {}

    def peek(self, key: str) -> Any:
        """The setting, or None where it is left to opnet. Peeking does not count as using it."""
        value: Any = self.config
        for part in key.split("."):
            value = value[part]
        return None if isinstance(value, str) and value == "auto" else value

    def given(self, key: str) -> Any:
        self.read.add(key)
        return self.peek(key)

    def pick(self, key: str, default: Value, why: str) -> Value:
        """The user's value for `key` if there is one, or else `default`, for the reason `why`."""
        value = self.given(key)
        if value is None:
            value = default
        else:
            why = "as set"
        self.note(key.removesuffix(".name"), value, why)
        return value

    def note(self, topic: str, value: Any, why: str) -> None:
        self.decisions[topic] = (value, why)

    def fork(self) -> Choices:
        """For one model among several: it adds decisions of its own to those so far."""
        own = copy.copy(self)
        own.decisions = dict(self.decisions)
        return own

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of these settings, or of the ones under them, that are not at their defaults."""
        defaults, found = Choices(asdict(Settings())), []
        for key in keys:
            if isinstance(default := defaults.peek(key), dict) and default:
                found += self.changed(f"{key}.{part}" for part in default)
            elif self.peek(key) != default:
                found.append(key)
        return found

    def idle(self) -> list[str]:
        """The settings that the user typed and that nothing has read."""

        def is_read(key: str) -> bool:
            if key.partition(".")[0] in ("problem", "experiment") or key.startswith("hydra"):
                return True
            return any(f"{key}.".startswith(f"{used}.") or used == f"{key}.name" for used in self.read)

        return [key for key in self.typed if not is_read(key)]
