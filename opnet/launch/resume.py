"""Carrying on with a run, or with the jobs of a sweep that did not finish."""

from functools import partial
from pathlib import Path

from opnet import job
from opnet.config.overrides import parse
from opnet.config.validation import validated
from opnet.errors import UserError
from opnet.launch import jobs
from opnet.runs.folder import CONFIG, METRICS, claim, read_config
from opnet.training import distributed


def resume(folder: Path, overrides: list[str], trust: bool) -> None:
    steps = new_total(overrides)
    if (folder / jobs.RECORD).exists():
        resume_sweep(folder, steps, trust)
    else:
        with distributed.joined():
            job.resume(folder, steps, trust)


def new_total(overrides: list[str]) -> int | None:
    steps = None
    for override in map(parse, overrides):
        if override.key_or_group != "steps" or override.is_sweep_override():
            raise UserError(f"Resuming takes only steps=N. To change {override.input_line}, train a new run.")
        steps = validated({"steps": override.value()})["steps"]
    return steps


def resume_sweep(sweep: Path, steps: int | None, trust: bool) -> None:
    """One job after another, in this process. With `steps`, finished jobs that are short of it go on too."""
    if distributed.size() > 1:
        raise UserError("torchrun shares out one run. Resume a sweep without it.")
    planned = jobs.recorded(sweep)
    with jobs.resumable(sweep):
        for waiting in planned:
            if not (sweep / waiting.name / CONFIG).exists():
                # Once claimed it is a run without a checkpoint, and gets the same care as any stranger's.
                (sweep / waiting.name / METRICS).unlink(missing_ok=True)
                claim(sweep / waiting.name, waiting.config, waiting.overrides)
        for folder in jobs.started(sweep):
            metrics = jobs.metrics_of(folder)
            done = metrics.get("status") == "finished" and (metrics.get("steps") or 0) >= (steps or 0)
            if not done and (folder / CONFIG).exists():
                typed = read_config(folder).get("overrides", [])
                print(f"Resuming {folder}: {' '.join(typed)}")
                jobs.attempt(folder, typed, partial(job.resume, folder, steps, trust))
    jobs.conclude(sweep, planned)
