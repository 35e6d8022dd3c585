"""What came of a sweep's jobs, read from their folders without torch. A run is a sweep of one."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from opnet.errors import UserError
from opnet.results.wording import percent

MEASURES = ("validation", "interpolation", "extrapolation", "residual")
SEEDS = ("seed", "data.seed")
UNSET = "(default)"


@dataclass(frozen=True)
class Outcome:
    name: str
    folder: Path
    typed: dict[str, str]
    """The overrides, by key."""
    metrics: dict[str, Any]
    status: str

    def value(self, key: str) -> str:
        return self.typed.get(key, UNSET)

    def measure(self, name: str) -> float | None:
        value = self.metrics.get(name)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def is_error(self, name: str) -> bool:
        """Whether a measure is a relative error, as against a residual."""
        return (self.metrics.get("validation_kind") if name == "validation" else name) != "residual"

    def show(self, name: str, value: float | None) -> str:
        return "-" if value is None else percent(value) if self.is_error(name) else f"{value:.2e}"


def read_outcomes(folder: Path) -> list[Outcome]:
    """Ranked by validation error; then come jobs with only a residual, and last those with neither."""
    if (folder / "config.yaml").is_file():
        return [_outcome(folder, folder.resolve().name, [])]
    plan = _read(folder / "sweep.json").get("jobs", [])
    planned = {Path(job["name"]): job["overrides"] for job in plan}
    files = (file for name in ("config.yaml", "metrics.json") for file in folder.glob(f"*/**/{name}"))
    started = {file.parent.relative_to(folder) for file in files if not file.parent.name.startswith(".")}
    outcomes = [
        _outcome(folder / name, name.as_posix(), planned.get(name, []), name in started)
        for name in started | planned.keys()
    ]
    if not outcomes:
        raise UserError(f"There is no run in {folder}. Name a folder that `opnet train` made.")
    return sorted(outcomes, key=_rank)


def read_settings(outcome: Outcome) -> dict[str, Any]:
    return _read(outcome.folder / "config.yaml")


def _outcome(folder: Path, name: str, planned: list[str], started: bool = True) -> Outcome:
    metrics = _read(folder / "metrics.json") if started else {}
    lines = (
        metrics.get("overrides") or planned or (started and _read(folder / "config.yaml").get("overrides"))
    )
    status = metrics.get("status") or ("unfinished" if started else "not started")
    return Outcome(name, folder, by_key(lines or []), metrics, str(status))


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    pairs = (str(line).lstrip("+").partition("=") for line in overrides)
    return {key: value for key, _, value in pairs if not key.startswith("hydra")}


def number(text: str) -> float:
    """The number that an override's value spells, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _read(path: Path) -> dict[str, Any]:
    """A file's mapping. One that is missing or damaged is empty, so that it cannot hide the other jobs."""
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def _rank(outcome: Outcome) -> tuple:
    score = outcome.measure("validation")
    unranked = (outcome.status != "finished", score is None)
    return (*unranked, not outcome.is_error("validation"), score or 0, len(outcome.name), outcome.name)


def swept_keys(outcomes: Sequence[Outcome]) -> list[str]:
    keys = dict.fromkeys(key for outcome in outcomes for key in outcome.typed)
    return [key for key in keys if len({outcome.value(key) for outcome in outcomes}) > 1]


def measured(outcomes: Iterable[Outcome]) -> list[str]:
    found = {name for outcome in outcomes for name in MEASURES if outcome.measure(name) is not None}
    return [name for name in MEASURES if name in found]


def grouped(outcomes: Iterable[Outcome], keys: Sequence[str]) -> dict[tuple[str, ...], list[Outcome]]:
    """The finished jobs by their values of some keys."""
    groups: dict[tuple[str, ...], list[Outcome]] = {}
    for outcome in outcomes:
        if outcome.status == "finished":
            groups.setdefault(tuple(map(outcome.value, keys)), []).append(outcome)
    return groups


def readings(outcomes: Iterable[Outcome], name: str) -> list[float]:
    return [value for outcome in outcomes if (value := outcome.measure(name)) is not None]
