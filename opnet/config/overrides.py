"""Overrides as the user types them: reading them, and writing their values into the settings."""

import math
import os
import re
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from opnet.errors import UserError, suggest

PATH_KEYS = ("problem", "data.train", "data.test", "hydra.run.dir", "hydra.sweep.dir")
# A path with an interpolation, quotes or a sweep's function is Hydra's to read.
HYDRA_SYNTAX = r"""\$\{|(^|,)['"]|^(choice|glob|shuffle|sort)\(.*\)$"""
# Mappings whose keys are the problem's own names, so that a new one is most likely a slip.
NAMED = [
    f"problem.{key}"
    for key in ("constants", "domain", "inputs", "equations", "parts", "define", "quantities")
]
MOST_JOBS = 10_000


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@cache
def parse(line: str) -> Override:
    """One override. A value that Hydra's grammar rejects, such as `run (2).npz`, is taken as text."""
    key, equals, value = line.partition("=")
    if not equals and not key.startswith("~"):
        hint = f"problem={line}" if line.endswith((".yaml", ".yml")) else "steps=500"
        raise UserError(
            f"'{line}' is not a setting. Write KEY=VALUE with no spaces around '=', as in {hint}."
        )
    if key == "hydra":
        raise UserError("'hydra' holds several settings. Set one of them, as in hydra.run.dir=DIR.")
    for reading in readings(key, value) if equals else [line]:
        try:
            return OverridesParser.create().parse_override(reading)
        except HydraException:
            continue
    raise UserError(
        f"Cannot read the setting '{line}'.\n"
        "Write KEY=VALUE, a list as KEY=[1,2], a mapping as KEY={name:1}, and close every bracket and quote."
    )


def readings(key: str, value: str) -> list[str]:
    """The ways to hand a value to Hydra's grammar, the likeliest first."""
    values = [value]
    if key in PATH_KEYS and not re.search(HYDRA_SYNTAX, value):
        whole = key.startswith("hydra.") or os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
        values = [",".join(map(quoted_if_needed, [value] if whole else value.split(",")))]
    elif re.fullmatch(r"\[[^][]*\]", value):
        values.append(f"[{','.join(quoted_if_needed(item.strip()) for item in value[1:-1].split(','))}]")
    elif not value.startswith(("[", "{", "'", '"')):
        values.append(quoted(value))
    return [f"{key}={one}" for one in values]


def quoted_if_needed(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z_./][A-Za-z0-9_./-]*", text) else quoted(text)


def task_overrides(lines: list[str]) -> list[str]:
    """The lines that are about the experiment, not about Hydra."""
    return [line for line in lines if not parse(line).is_hydra_override()]


def limit_jobs(count: float, source: str) -> None:
    if not count <= MOST_JOBS:
        raise UserError(
            f"{source} gives more than {MOST_JOBS:,} jobs, which is the limit. "
            "Try fewer values, or search an interval(LOW,HIGH) with hydra/sweeper=optuna."
        )


def samples(override: Override, loader: ConfigLoader) -> list[str]:
    """An override for each value of a sweep; for an interval, its ends and a value between them."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    sweep: Any = override.value()
    values: list[Any]
    if override.is_interval_sweep():
        between = sweep.start + type(sweep.start)((sweep.end - sweep.start) / math.e)
        values = [sweep.start, between, sweep.end]
    else:
        if override.is_range_sweep():  # Hydra would list all of it to shuffle it.
            count = len(list(islice(sweep.range(), MOST_JOBS + 1))) if sweep.step else math.inf
            limit_jobs(count, f"'{override.input_line}'")
        values = list(replace(override, config_loader=loader).sweep_string_iterator())
    if not values:
        raise UserError(f"'{override.input_line}' has no values to sweep over.")
    return [f"{override.get_key_element()}={value}" for value in values]


def apply(override: Override, settings: dict[str, Any]) -> None:
    """Set or delete one value. Whether a new key is allowed is mostly left to the schema."""
    *parents, last = override.key_or_group.split(".")
    adding = override.is_add() or override.is_force_add()
    node: Any = settings
    for depth, name in enumerate(parents):
        place = slot(node, name, parents[:depth], adding)
        if isinstance(node, dict) and not isinstance(node.get(place), dict | list):
            node[place] = {}
        node = node[place]
    if not override.is_delete():
        assign(node, last, parents, override.value(), adding)
    elif isinstance(node, dict) and last not in node:
        raise UserError(f"There is no '{override.key_or_group}' to delete. {suggest(last, node)}")
    else:
        del node[slot(node, last, parents, adding)]


def assign(node: Any, name: str, parents: list[str], value: Any, adding: bool) -> None:
    """A mapping is merged into a mapping; any other value takes the old one's place."""
    place = slot(node, name, parents, adding)
    old = node.get(place) if isinstance(node, dict) else node[place]
    if isinstance(old, dict) and isinstance(value, dict):
        for key, item in value.items():
            assign(old, str(key), [*parents, name], item, adding)
    else:
        node[place] = value


def slot(node: Any, name: str, parents: list[str], adding: bool) -> Any:
    """The key or the index that `name` stands for in `node`."""
    where = ".".join(parents)
    if not isinstance(node, dict):
        if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
            return int(name)
        raise UserError(f"'{where}' has no entry '{name}': it is {node}, and a list's entries count from 0.")
    if where in NAMED and name not in node and not adding:
        raise UserError(f"'{where}' has no '{name}'. {suggest(name, node)}")
    return name
