"""What came of a sweep's jobs, read from their folders without torch. A run is a sweep of one."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opnet.errors import UserError
from opnet.report.records import CONFIG, METRICS, SWEEP, job_folders, read_record
from opnet.report.wording import percent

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
    if (folder / CONFIG).is_file():
        return [_outcome(folder, folder.resolve().name, [], started=True)]
    planned = {folder / job["name"]: job["overrides"] for job in read_record(folder / SWEEP).get("jobs", [])}
    started = job_folders(folder)
    outcomes = [
        _outcome(job, Path(os.path.relpath(job, folder)).as_posix(), planned.get(job, []), job in started)
        for job in started | planned.keys()
    ]
    if not outcomes:
        raise UserError(f"There is no run in {folder}. Name a folder that `opnet train` made.")
    return sorted(outcomes, key=_rank)


def _outcome(folder: Path, name: str, planned: list[str], started: bool) -> Outcome:
    if not started:
        return Outcome(name, folder, by_key(planned), {}, "not started")
    metrics = read_record(folder / METRICS)
    lines = metrics.get("overrides") or planned or read_record(folder / CONFIG).get("overrides") or []
    return Outcome(name, folder, by_key(lines), metrics, str(metrics.get("status") or "unfinished"))


def by_key(overrides: Iterable[str]) -> dict[str, str]:
    pairs = (str(line).lstrip("+").partition("=") for line in overrides)
    return {key: value for key, _, value in pairs if not key.startswith("hydra")}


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
