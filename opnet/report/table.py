"""The tables of a sweep, each a heading and then its rows: every job, and means over seeds."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from opnet.report.jobs import SEEDS, Job, grouped, measured, merit, readings, swept_keys
from opnet.report.summary import whereabouts
from opnet.report.wording import aligned, duration, wrapped


def print_table(folder: Path, jobs: Sequence[Job]) -> None:
    lines = ["", *aligned(ranking(jobs)), *wrapped(remarks(jobs))]
    if means := over_seeds(jobs):
        lines += ["", "Mean and standard deviation over seeds", *aligned(means)]
    print(*lines, "", *whereabouts("Folder", folder), sep="\n", flush=True)


def _columns(jobs: Sequence[Job]) -> list[str]:
    """The score is shown where it says more than the validation figure."""
    differs = len(jobs) > 1 and readings(jobs, "score") != readings(jobs, "validation")
    return ["score", *measured(jobs)] if differs else measured(jobs)


def ranking(jobs: Sequence[Job]) -> list[list[str]]:
    keys, measures = swept_keys(jobs), _columns(jobs)
    table = [["job", *keys, *measures, "training", "status"]]
    for job in jobs:
        seconds = job.measure("train_seconds")
        figures = [job.show(name, job.measure(name)) for name in measures]
        training = "-" if seconds is None else duration(seconds)
        table.append([job.name, *map(job.value, keys), *figures, training, job.status])
    return [row[:-1] for row in table] if all(job.status == "finished" for job in jobs) else table


def remarks(jobs: Sequence[Job]) -> list[str]:
    """How the jobs are ranked, and why any did not finish."""
    kinds = {job.is_error("validation") for job in jobs if job.measure("validation") is not None}
    lines = []
    if "score" in _columns(jobs):
        lines.append(
            "Ranked by score, best first: the validation error inside the record plus the residual over "
            "the whole domain. Jobs that answer only the record come after the others."
        )
    elif kinds and len(jobs) > 1:
        lines.append(f"Ranked by validation {'error' if True in kinds else 'residual'}, best first.")
    if len(kinds) > 1:
        lines.append("A job with no validation error is ranked by its residual, which is only a guide to it.")
    for job in jobs:
        if error := job.metrics.get("error"):
            lines.append(f"Job {job.name} {job.status}: {' '.join(str(error).split())}")
        elif job.status != "finished" and "verdict" in job.metrics:
            lines.append(f"Job {job.name}. {job.metrics['verdict']}")
    return lines


def over_seeds(jobs: Sequence[Job]) -> list[list[str]]:
    """Empty unless a seed was swept."""
    swept, measures = swept_keys(jobs), _columns(jobs)
    keys = [key for key in swept if key not in SEEDS]
    if keys == swept or not measures:
        return []
    table = [[*keys, "runs", *measures]]
    for values, runs in sorted(grouped(jobs, keys).items(), key=lambda group: merit(group[1])):
        finished = sum(job.status == "finished" for job in runs)
        count = str(len(runs)) if finished == len(runs) else f"{len(runs)} ({finished} finished)"
        table.append([*values, count, *(_spread(runs, name) for name in measures)])
    return table


def _spread(jobs: list[Job], name: str) -> str:
    values = readings(jobs, name)
    mean = jobs[0].show(name, fmean(values) if values else None)
    if len(values) < 2 or name == "score":
        return mean
    return f"{mean} +/- {jobs[0].show(name, stdev(values))}"
