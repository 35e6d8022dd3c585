"""Carrying on with a run, or with the jobs of a sweep that did not come to an end."""

from functools import partial
from pathlib import Path

from opnet.config.overrides import parse
from opnet.config.validation import validated
from opnet.errors import UserError
from opnet.fit import distributed
from opnet.launch.attempts import attempt, conclude_run, conclude_sweep, running
from opnet.launch.folders import is_inside, require_same_data
from opnet.report.jobs import Job, read_jobs
from opnet.report.records import CONFIG, ENDED, METRICS, SWEEP, sweep_of
from opnet.report.report import refresh
from opnet.runs import pipeline
from opnet.runs.folder import read_config, write_config
from opnet.runs.lock import locked


def resume(folder: Path, overrides: list[str], trust: bool) -> None:
    if flags := [word for word in (str(folder), *overrides) if word.startswith("--")]:
        raise UserError(f"Unknown flag '{flags[0]}'. Resuming takes steps=N, with no dashes, and --trust.")
    steps = new_total(overrides)
    if (folder / SWEEP).exists():
        resume_sweep(folder, steps, trust)
        return
    with distributed.joined(read_config(folder)["device"]):
        run = pipeline.resume(folder, steps, trust)
    if run.metrics:
        refresh(folder)
        refresh(sweep_of(folder))
    conclude_run(run)


def new_total(overrides: list[str]) -> int | None:
    steps = None
    for override in map(parse, overrides):
        if override.key_or_group != "steps" or override.is_sweep_override():
            raise UserError(f"Resuming takes only steps=N. To change {override.input_line}, train a new run.")
        steps = validated({"steps": override.value()})["steps"]
    return steps


def resume_sweep(sweep: Path, steps: int | None, trust: bool) -> None:
    """One job after another, in this process. With `steps`, jobs that ended short of it go on too."""
    if distributed.size() > 1:
        raise UserError("torchrun shares out one run. Resume a sweep without it.")
    with running(sweep):
        jobs = sorted(read_jobs(sweep), key=lambda job: (len(job.name), job.name))
        if not all(is_inside(job.name, sweep) for job in jobs):
            raise UserError(f"A job's folder lies outside the sweep's, {sweep}. Resume each run by itself.")
        left = [job for job in jobs if job.status not in ENDED or (job.measure("steps") or 0) < (steps or 0)]
        if left:
            require_same_data(sweep)
        for job in left:
            if (job.folder / CONFIG).exists() or job.planned:
                print(f"Job {job.name}: {' '.join(job.overrides)}")
                attempt(job.folder, job.overrides, partial(carry_on, job, steps, trust))
                refresh(job.folder)
    refresh(sweep)
    conclude_sweep(sweep)


def carry_on(job: Job, steps: int | None, trust: bool) -> pipeline.Run:
    if not (job.folder / CONFIG).exists():
        # This makes it a run without a checkpoint, whose settings are trusted no more than any other's.
        with locked(job.folder):
            (job.folder / METRICS).unlink(missing_ok=True)
            write_config(job.folder, validated(job.planned) | {"overrides": job.overrides})
    return pipeline.resume(job.folder, steps, trust)
