"""The one place where a user's setting meets a derived default, and where the reason is written down."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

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
        self.note(key.removesuffix(".name"), *((default, why) if value is None else (value, "as set")))
        return default if value is None else value

    def note(self, topic: str, value: Any, why: str) -> None:
        self.decisions[topic] = (value, why)

    def idle(self) -> list[str]:
        """The settings that the user typed and that nothing has read."""
        return [
            key
            for key in self.typed
            if key.partition(".")[0] not in ("problem", "experiment") and not key.startswith("hydra")
            if not any(f"{key}.".startswith(f"{used}.") or used == f"{key}.name" for used in self.read)
        ]
