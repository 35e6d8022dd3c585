"""A sweep's jobs in order of merit, read from their folders without torch. A run is a sweep of one."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from opnet.errors import UserError
from opnet.report.records import CONFIG, ENDED, METRICS, SWEEP, job_folders, read_record
from opnet.report.wording import number, percent

MEASURES = ("validation", "interpolation", "extrapolation", "residual")
SEEDS = ("seed", "data.seed")
#: What it costs a job to answer only part of the domain. No other job scores as much.
PART_OF_DOMAIN = 1000.0


@dataclass(frozen=True)
class Job:
    name: str
    folder: Path
    overrides: list[str]
    planned: Any
    """The settings with which the sweep would start it, unchecked."""
    metrics: dict[str, Any]
    status: str

    @property
    def typed(self) -> dict[str, str]:
        return typed_values(self.overrides, self.metrics)

    def value(self, key: str) -> str:
        return self.typed.get(key, "(default)")

    def measure(self, name: str) -> float | None:
        return finite(score(self.metrics) if name == "score" else self.metrics.get(name))

    def is_error(self, name: str) -> bool:
        """Whether a measure is a relative error, as against a residual or a score."""
        kind = self.metrics.get("validation_kind") if name == "validation" else name
        return kind not in ("residual", "score")

    def show(self, name: str, value: float | None) -> str:
        if value is None:
            return "-"
        if name == "score" and value >= PART_OF_DOMAIN:
            return "record only"
        return percent(value) if self.is_error(name) else f"{value:.2e}"


def finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def score(metrics: Mapping[str, Any]) -> float:
    """What a sweep ranks by and a search minimises. No test case and no value past the record counts."""
    validation = finite(metrics.get("validation"))
    if validation is None:
        return math.inf
    # Runs of version 0.1.0 have neither `whole_domain` nor `validation_residual`.
    ends_early, settings = metrics.get("record_end") is not None, metrics.get("settings") or {}
    has_physics = settings.get("loss") != "data" and settings.get("w_phys") != 0
    if not metrics.get("whole_domain", has_physics or not ends_early):
        return PART_OF_DOMAIN + validation
    if ends_early and metrics.get("validation_kind") != "residual":
        # The validation cases stop with the record, and beyond it only the equations can judge.
        validation += finite(metrics.get("validation_residual", metrics.get("residual"))) or 0
    return min(validation, PART_OF_DOMAIN - 1)


def merit(jobs: Sequence[Job]) -> tuple[bool, bool, float]:
    """The order of jobs, and of groups that differ only in their seeds."""
    statuses = {job.status for job in jobs}
    return statuses != {"finished"}, not statuses <= set(ENDED), fmean(score(job.metrics) for job in jobs)


def read_jobs(folder: Path) -> list[Job]:
    if (folder / CONFIG).is_file():
        return [_job(folder, folder.resolve().name, {}, started=True)]
    try:
        plans = {folder / plan["name"]: plan for plan in read_record(folder / SWEEP).get("jobs", [])}
    except (KeyError, TypeError):
        raise UserError(f"{folder / SWEEP} is damaged. Name the sweep's runs one at a time.") from None
    started = job_folders(folder)
    jobs = [
        _job(path, Path(os.path.relpath(path, folder)).as_posix(), plans.get(path, {}), path in started)
        for path in started | plans.keys()
    ]
    if not jobs:
        raise UserError(f"There is no run in {folder}. Name a folder that `opnet train` made.")
    return sorted(jobs, key=lambda job: (merit([job]), len(job.name), job.name))


def _job(folder: Path, name: str, plan: Mapping[str, Any], started: bool) -> Job:
    metrics = read_record(folder / METRICS) if started else {}
    lines = metrics.get("overrides") or plan.get("overrides") or read_record(folder / CONFIG).get("overrides")
    status = str(metrics.get("status") or ("unfinished" if started else "not started"))
    return Job(name, folder, list(map(str, lines or [])), plan.get("config"), metrics, status)


def typed_values(overrides: Iterable[str], metrics: Mapping[str, Any]) -> dict[str, str]:
    """The overrides by key, with the total of steps that a resume has since set."""
    pairs = (line.lstrip("+").partition("=") for line in overrides)
    typed = {key: value for key, _, value in pairs if not key.startswith("hydra")}
    total = (metrics.get("settings") or {}).get("steps")
    if "steps" in typed and total and number(typed["steps"]) != total:
        typed["steps"] = str(total)
    return typed


def swept_keys(jobs: Sequence[Job]) -> list[str]:
    typed = [job.typed for job in jobs]
    keys = dict.fromkeys(key for own in typed for key in own)
    return [key for key in keys if len({own.get(key) for own in typed}) > 1]


def measured(jobs: Sequence[Job]) -> list[str]:
    return [name for name in MEASURES if readings(jobs, name)]


def grouped(jobs: Iterable[Job], keys: Sequence[str]) -> dict[tuple[str, ...], list[Job]]:
    """The jobs that have results, by their values of some keys."""
    groups: dict[tuple[str, ...], list[Job]] = {}
    for job in jobs:
        if job.status in ENDED:
            groups.setdefault(tuple(map(job.value, keys)), []).append(job)
    return groups


def readings(jobs: Iterable[Job], name: str) -> list[float]:
    return [value for job in jobs if (value := job.measure(name)) is not None]
