"""The tables of a sweep: every job in order of merit, and means over seeds."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from opnet.report.summary import tensorboard_command
from opnet.report.sweep import SEEDS, Outcome, grouped, measured, readings, swept_keys
from opnet.report.wording import aligned, duration, wrapped

Table = list[list[str]]
"""A heading and then the rows."""


def print_table(folder: Path, outcomes: Sequence[Outcome]) -> None:
    lines = ["", *aligned(ranking(outcomes)), *wrapped(remarks(outcomes))]
    if means := over_seeds(outcomes):
        lines += ["", "Mean and standard deviation over seeds", *aligned(means)]
    lines += ["", *aligned([("Folder", str(folder)), ("Dashboard", tensorboard_command(folder))])]
    print("\n".join(lines), flush=True)


def ranking(outcomes: Sequence[Outcome]) -> Table:
    keys, measures = swept_keys(outcomes), measured(outcomes)
    table = [["job", *keys, *measures, "training", "status"]]
    for outcome in outcomes:
        seconds = outcome.measure("train_seconds")
        figures = [outcome.show(name, outcome.measure(name)) for name in measures]
        training = "-" if seconds is None else duration(seconds)
        table.append([outcome.name, *map(outcome.value, keys), *figures, training, outcome.status])
    return [row[:-1] for row in table] if all(job.status == "finished" for job in outcomes) else table


def remarks(outcomes: Sequence[Outcome]) -> list[str]:
    """How the jobs are ranked, and why any failed."""
    kinds = {job.is_error("validation") for job in outcomes if job.measure("validation") is not None}
    lines = []
    if len(kinds) > 1:
        lines.append(
            "Validation is an error (%) for some jobs and a residual for others. The two do not compare, "
            "so each kind is ranked by itself, errors first."
        )
    elif kinds and len(outcomes) > 1:
        lines.append(f"Ranked by validation {'error' if True in kinds else 'residual'}, best first.")
    for job in outcomes:
        if error := job.metrics.get("error"):
            lines.append(f"Job {job.name} {job.status}: {' '.join(str(error).split())}")
    return lines


def over_seeds(outcomes: Sequence[Outcome]) -> Table:
    """Empty unless a seed was swept."""
    swept, measures = swept_keys(outcomes), measured(outcomes)
    keys = [key for key in swept if key not in SEEDS]
    if keys == swept or not measures:
        return []
    groups = sorted(grouped(outcomes, keys).items(), key=lambda group: _mean_rank(group[1]))
    rows = [[*values, str(len(jobs)), *(_spread(jobs, name) for name in measures)] for values, jobs in groups]
    return [[*keys, "runs", *measures], *rows]


def _mean_rank(jobs: list[Outcome]) -> tuple[bool, bool, float]:
    scores = readings(jobs, "validation")
    return not scores, not jobs[0].is_error("validation"), fmean(scores or [0])


def _spread(jobs: list[Outcome], name: str) -> str:
    values = readings(jobs, name)
    mean = jobs[0].show(name, fmean(values) if values else None)
    return f"{mean} +/- {jobs[0].show(name, stdev(values))}" if len(values) > 1 else mean
