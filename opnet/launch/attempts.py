"""Doing a sweep's job so that its failure ends nothing else, and ending a run or a sweep."""

from __future__ import annotations

import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from opnet.errors import RunFailed, UserError
from opnet.launch.process import describe, forgiving_output
from opnet.report.jobs import read_jobs, score
from opnet.report.records import write_metrics
from opnet.report.table import print_table
from opnet.runs.lock import InUse, locked, resume_command

if TYPE_CHECKING:
    from opnet.runs.pipeline import Run


@contextmanager
def running(sweep: Path) -> Iterator[None]:
    try:
        with locked(sweep):
            yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Interrupted. Finish the sweep with: {resume_command(sweep)}") from None


@forgiving_output()
def attempt(folder: Path, overrides: list[str], work: Callable[[], Run]) -> float:
    """The job's score. A failure is noted in the job's folder, and scores infinity."""
    from opnet.runs.folder import read_metrics

    try:
        return score(work().metrics)
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            traceback.print_exc()
        print(f"{folder} failed: {describe(error)}", file=sys.stderr)
        if not isinstance(error, InUse) and not read_metrics(folder):
            failure = {"status": "failed", "error": describe(error), "overrides": overrides}
            with suppress(RunFailed):
                write_metrics(folder, failure | {"user_error": isinstance(error, UserError)})
        return math.inf


def conclude_sweep(sweep: Path) -> None:
    """Print the closing table, and fail unless every job finished."""
    jobs = read_jobs(sweep)
    if all(job.metrics.get("user_error") for job in jobs):
        raise UserError(f"Every job was refused. The first: {jobs[0].metrics['error']}")
    print_table(sweep, jobs)
    if others := [job.status for job in jobs if job.status != "finished"]:
        statuses = " or ".join(sorted(set(others)))
        raise RunFailed(f"The status of {len(others)} of the {len(jobs)} jobs is {statuses}.")


def conclude_run(run: Run) -> None:
    """The summary has given the verdict. Of torchrun's processes only the first has one."""
    if run.metrics.get("status", "finished") != "finished":
        raise SystemExit(1)
