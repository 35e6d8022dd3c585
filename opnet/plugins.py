"""Finding the models and the solvers, each of which is a file that nothing else names."""

import importlib
import pkgutil
from operator import attrgetter
from types import ModuleType
from typing import Any

from opnet.errors import UserError, suggest
from opnet.trust import load


def import_all(package: str) -> list[ModuleType]:
    entries = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{entry.name}") for entry in entries]


def implementations(package: str, interface: type) -> list[Any]:
    """The classes in a package's modules that have this interface and a `name`, by their `rank`."""
    found = set()
    for module in import_all(package):
        for member in vars(module).values():
            if isinstance(member, type) and issubclass(member, interface) and "name" in vars(member):
                found.add(member)
    return sorted(found, key=attrgetter("rank", "name"))


def chosen(interface: type, name: str | None, target: str | None, options: list[Any]) -> Any:
    """The class that a group's `_target_` or `name` picks, or None where that is left to `auto`."""
    group = interface.__name__.lower()
    if target:
        kind = load(group, target, trust=True)
        if not (isinstance(kind, type) and issubclass(kind, interface)):
            raise UserError(f"{target} is not a subclass of {interface.__module__}.{interface.__name__}.")
        return kind
    by_name = {kind.name: kind for kind in options}
    if name is not None and name not in by_name:
        raise UserError(f"Unknown {group} '{name}'. {suggest(name, by_name)}")
    return by_name.get(name)
