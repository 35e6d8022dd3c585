"""Carrying on with a run, or with the jobs of a sweep that did not finish."""

from functools import partial
from pathlib import Path

from opnet.config.overrides import parse
from opnet.config.validation import validated
from opnet.errors import UserError
from opnet.fit import distributed
from opnet.launch import jobs
from opnet.report.records import CONFIG, METRICS, SWEEP
from opnet.report.sweep import read_outcomes
from opnet.runs import pipeline
from opnet.runs.folder import write_config
from opnet.runs.lock import locked


def resume(folder: Path, overrides: list[str], trust: bool) -> None:
    if flags := [word for word in (str(folder), *overrides) if word.startswith("--")]:
        raise UserError(f"Unknown flag '{flags[0]}'. Resuming takes steps=N, with no dashes, and --trust.")
    steps = new_total(overrides)
    if (folder / SWEEP).exists():
        resume_sweep(folder, steps, trust)
    else:
        with distributed.joined():
            pipeline.resume(folder, steps, trust)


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
    with jobs.running(sweep):
        planned = {sweep / one.name: one for one in jobs.recorded(sweep)}
        for outcome in sorted(read_outcomes(sweep), key=lambda one: (len(one.name), one.name)):
            folder = outcome.folder
            if outcome.status == "finished" and (outcome.measure("steps") or 0) >= (steps or 0):
                continue
            typed = [f"{key}={value}" for key, value in outcome.typed.items()]
            if (folder / CONFIG).exists() or folder in planned:
                print(f"Job {outcome.name}: {' '.join(typed)}")
                jobs.attempt(folder, typed, partial(carry_on, folder, planned.get(folder), steps, trust))
    jobs.conclude(sweep)


def carry_on(folder: Path, planned: jobs.Job | None, steps: int | None, trust: bool) -> pipeline.Run:
    if planned and not (folder / CONFIG).exists():
        # This makes it a run without a checkpoint, whose settings are trusted no more than any other's.
        with locked(folder):
            (folder / METRICS).unlink(missing_ok=True)
            write_config(folder, planned.config | {"overrides": planned.overrides})
    return pipeline.resume(folder, steps, trust)
