"""A sweep's jobs: the record of them, and doing one so that its failure ends nothing else."""

from __future__ import annotations

import json
import math
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opnet.config.validation import validated
from opnet.errors import RunFailed, UserError
from opnet.launch.process import describe, forgiving_output
from opnet.report.records import CONFIG, METRICS, SWEEP, job_folders, write_metrics
from opnet.report.sweep import read_outcomes
from opnet.report.table import print_table
from opnet.runs.lock import LOCK, InUse, locked, resume_command

if TYPE_CHECKING:
    from opnet.runs.pipeline import Run

LOG = "log.txt"


@dataclass
class Job:
    """`name` is the job's folder within the sweep's."""

    name: str
    overrides: list[str]
    config: dict[str, Any]


def record(sweep: Path, jobs: list[Job]) -> None:
    """Claim the folder for a sweep, and write down what it takes to start each job later."""
    taken = UserError(
        f"{sweep} already holds a run or a sweep, and neither is ever overwritten.\n"
        f"Choose another folder with hydra.sweep.dir=DIR, or carry on with: {resume_command(sweep)}"
    )
    if (sweep / CONFIG).exists() or job_folders(sweep):
        raise taken
    try:
        with (sweep / SWEEP).open("x", encoding="utf-8") as file:
            json.dump({"jobs": [asdict(job) for job in jobs]}, file, indent=1)
    except FileExistsError:
        raise taken from None


def recorded(sweep: Path) -> list[Job]:
    try:
        jobs = [Job(**job) for job in json.loads((sweep / SWEEP).read_bytes())["jobs"]]
        if not all(is_inside(job.name, sweep) for job in jobs):
            raise ValueError("a job's folder lies outside the sweep's")
        return [Job(job.name, list(map(str, job.overrides)), validated(job.config)) for job in jobs]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read {sweep / SWEEP}: {error}\nResume its runs one at a time.") from None


def is_inside(name: str, sweep: Path) -> bool:
    return sweep.resolve() in (sweep / name).resolve().parents


@forgiving_output()
def attempt(folder: Path, overrides: list[str], work: Callable[[], Run]) -> float:
    """The job's validation error. A failure is noted in the job's folder, and scores infinity."""
    from opnet.runs.folder import read_metrics

    try:
        with ExitStack() as stack:
            if multiprocessing.parent_process():  # Jobs side by side would talk over each other.
                log = stack.enter_context((folder / LOG).open("a", buffering=1, encoding="utf-8"))
                stack.enter_context(redirect_stdout(log))
            return score(work().metrics)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            traceback.print_exc()
        print(f"{folder} failed: {describe(error)}", file=sys.stderr)
        if not isinstance(error, InUse) and not read_metrics(folder):
            failure = {"status": "failed", "error": describe(error), "overrides": overrides}
            with suppress(RunFailed):
                write_metrics(folder, failure | {"refused": isinstance(error, UserError)})
        return math.inf


def score(metrics: dict[str, Any]) -> float:
    """What a search minimises. Optuna accepts infinity, but neither null nor NaN."""
    validation = metrics.get("validation")
    return math.inf if validation is None or math.isnan(validation) else float(validation)


def conclude(sweep: Path) -> None:
    """Print the closing table, and fail if any job did."""
    outcomes = read_outcomes(sweep)
    if all(outcome.metrics.get("refused") for outcome in outcomes):
        raise UserError(f"Every job was refused. The first: {outcomes[0].metrics['error']}")
    print_table(sweep, outcomes)
    if failures := sum(outcome.status != "finished" for outcome in outcomes):
        raise RunFailed(f"{failures} of the {len(outcomes)} jobs did not finish.")


def withdraw(sweep: Path) -> None:
    """Remove the traces of a sweep that trained nothing, so that the mended command finds its folder free."""
    if any(sweep.rglob(CONFIG)):
        return
    for folder in job_folders(sweep):
        for name in (METRICS, LOG):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
    for name in (SWEEP, LOCK, "multirun.yaml", "optimization_results.yaml"):
        (sweep / name).unlink(missing_ok=True)


@contextmanager
def running(sweep: Path) -> Iterator[None]:
    try:
        with locked(sweep):
            yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Interrupted. Finish the sweep with: {resume_command(sweep)}") from None
