"""The one policy on code that a setting or a stored run names.

Training runs whatever its own user names. Anything that is read from a run's folder may be a stranger's,
and names only opnet's own code unless it is trusted.
"""

import importlib
import re
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opnet.errors import UserError, suggest

#: For each kind of code, the names that are opnet's own. A name that ends in `.py` or has `:` never is.
OWN = {
    "reference": r"opnet\.solvers\.references\.(?!py\.)[a-z]\w*\.(?!py$)[a-z]\w*",
    "feature map": r"opnet\.model\.features\.(?!py$)[a-z]\w*",
    "optimizer": r"opnet\.fit\.soap\.Soap|torch\.optim\.[A-Z]\w*",
    "model class": None,
    "model": None,
    "solver": None,
}


def require(kind: str, name: str, trust: bool) -> None:
    if not (trust or _is_own(kind, name)):
        raise UserError(
            f"This run would execute the {kind} {name}, which is not opnet's own. "
            "If you trust whoever made the run, add --trust (trust=True in Python)."
        )


def require_settings(config: Mapping[str, Any], trust: bool) -> None:
    """Refuse settings that name foreign code, before anything is planned from them."""
    features = config["features"]
    named = {
        "reference": config["problem"].get("reference"),
        "feature map": features["_target_"] or f"opnet.model.features.{features['name']}",
        "optimizer": config["optimizer"]["_target_"],
        "model": config["model"]["_target_"],
        "solver": config["solver"]["_target_"],
    }
    for kind, name in named.items():
        if name:
            require(kind, str(name), trust)


def load(kind: str, name: str, trust: bool, folder: Path = Path()) -> Any:
    """What `module.name`, `module:name` or `file.py:name` stands for. A file is looked for in `folder`."""
    require(kind, name, trust)
    place, _, member = name.rpartition(":" if ":" in name else ".")
    is_file = place.endswith(".py")
    # The user's code may import its neighbours. opnet's own must not find a stranger's files.
    neighbours = [] if _is_own(kind, name) else [str((folder / place).parent if is_file else folder)]
    sys.path.extend(neighbours)
    try:
        if is_file:
            # Its classes take the path for their module's name, so that a checkpoint finds them again.
            file = str((folder / place).resolve())
            names = runpy.run_path(file, run_name=file)
        else:
            names = vars(importlib.import_module(place))
    except Exception as error:
        raise UserError(
            f"Cannot load the {kind} '{name}': {type(error).__name__}: {error}\n"
            "Name it as file.py:name, or as module.name for a module in this folder or on PYTHONPATH."
        ) from error
    finally:
        for path in neighbours:
            sys.path.remove(path)
    if not callable(names.get(member)):
        public = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
        raise UserError(f"{place} has no {kind} '{member}'. {suggest(member, public)}")
    return names[member]


def _is_own(kind: str, name: str) -> bool:
    pattern = OWN[kind]
    return pattern is not None and re.fullmatch(pattern, name) is not None
