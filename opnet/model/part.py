"""Modules that can describe themselves in plain values, so that a checkpoint rebuilds its own model."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Self

from torch import Tensor, nn

from opnet import plugins
from opnet.errors import UserError
from opnet.trust import load

#: opnet's own parts by class name. A checkpoint stores that alone, so a class may move to another file.
OWN_PARTS: dict[str, type[Part]] = {}


class Part(nn.Module):
    """A module that remembers its constructor's arguments.

    They may be numbers, text, tensors, other parts, and lists and dicts of these. Their names, and the
    class's, are part of the run format.
    """

    arguments: dict[str, Any]

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("opnet.") and OWN_PARTS.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(
                f"Two parts are called {cls.__name__}, and a checkpoint could not tell them apart."
            )
        construct = cls.__init__

        @functools.wraps(construct)
        def construct_and_remember(self: Part, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            bound = inspect.signature(construct).bind(self, *args, **kwargs)
            self.arguments = dict(list(bound.arguments.items())[1:])

        cls.__init__ = construct_and_remember  # type: ignore[assignment]

    def replaced(self, **changes: Any) -> Self:
        """A new part from the same arguments, but for these. The two share their other parts."""
        return type(self)(**self.arguments | changes)

    def keep(self, name: str, tensor: Tensor | None) -> None:
        """Hold a fixed tensor that follows the module's device and dtype.

        It is left out of the state dict, because the description has it already.
        """
        self.register_buffer(name, tensor, persistent=False)


def describe(value: Any) -> Any:
    """A part as nested dicts, lists and tensors. Its trained weights are in its state dict."""
    if isinstance(value, Part):
        kind = type(value)
        own = OWN_PARTS.get(kind.__name__) is kind
        return {
            "_part": kind.__name__ if own else f"{kind.__module__}:{kind.__qualname__}",
            **describe(value.arguments),
        }
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    return value.detach().cpu() if isinstance(value, Tensor) else value


def build(description: Any, trust: bool = False) -> Any:
    """The inverse of `describe`. Without `trust` it imports and builds only opnet's own parts."""
    if isinstance(description, list):
        return [build(item, trust) for item in description]
    if not isinstance(description, dict):
        return description
    arguments = {key: build(item, trust) for key, item in description.items() if key != "_part"}
    if "_part" not in description:
        return arguments
    return _class_named(description["_part"], trust)(**arguments)


def _class_named(name: str, trust: bool) -> type[Part]:
    if name not in OWN_PARTS:
        plugins.import_all("opnet.model")
    if name not in OWN_PARTS:
        plugins.import_all("opnet.architectures")
    kind = OWN_PARTS.get(name) or load("model class", name, trust)
    if not (isinstance(kind, type) and issubclass(kind, Part)):
        raise UserError(f"This run is built from {name}, which is not a model class.")
    return kind
