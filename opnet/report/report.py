"""`opnet report`: a table in the terminal, a spreadsheet, and one page that needs no other file."""

import base64
import csv
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from opnet.errors import UserError
from opnet.files import refuse_foreign, write_output
from opnet.report import summary, table
from opnet.report.jobs import MEASURES, Job, read_jobs, swept_keys
from opnet.report.records import CONFIG, ENDED, read_record
from opnet.report.wording import inert

FIGURES = {
    "prediction.png": "Predictions for unseen inputs, beside the truth where it is known.",
    "flow.png": "The predicted speed, and the streamlines.",
    "solid.png": "The prediction on the surface of the shape, and on a section through it.",
    "functions.png": "The unknown functions as they were fitted, and their uncertainty.",
    "error_by_time.png": "The error at each time: the mean and the median over the test cases.",
    "basis.png": (
        "If the truth's singular values past p are about as large as the error, raise p. "
        "If they are far smaller, the basis is not the limit."
    ),
    "animation.gif": "One case through time.",
}
JOBS_IN_FULL = 8
PAGE, SPREADSHEET = "report.html", "results.csv"
#: How opnet's own files begin, in every version.
KNOWN_BY = {
    PAGE: rb"\s*<!DOCTYPE html>\s+<html lang=.en.>\s+<head>(\s+<meta .*)+\s+<title>.*: opnet report</title>",
    SPREADSHEET: rb"job,.*status,.*,validation_kind,train_seconds,(steps,)?error(,fitted [^,]+)*\r\n",
}


def report(folder: Path) -> None:
    jobs = read_jobs(folder)
    table.print_table(folder, jobs)
    _write(folder, jobs)
    print(f"\nWrote {folder / PAGE} and {folder / SPREADSHEET}")


def refresh(folder: Path | None) -> None:
    """Bring a report up to date after more training, if there is one."""
    if folder and (folder / PAGE).exists():
        try:
            _write(folder, read_jobs(folder))
        except UserError as error:
            print(f"The report is out of date. {error}", file=sys.stderr)


def _write(folder: Path, jobs: Sequence[Job]) -> None:
    for name, start in KNOWN_BY.items():
        refuse_foreign(folder / name, start)
    for name, text in ((SPREADSHEET, _spreadsheet(jobs)), (PAGE, _page(folder, jobs))):
        write_output(folder / name, text.encode(), KNOWN_BY[name])


def _spreadsheet(jobs: Sequence[Job]) -> str:
    """A row a job, with errors as fractions in full precision."""
    keys = swept_keys(jobs) if len(jobs) > 1 else list(jobs[0].typed)
    figures = (*MEASURES, "centered", "score", "validation_kind", "train_seconds", "steps", "error")
    rows = []
    for job in jobs:
        found: dict[str, Any] = job.metrics | {"score": job.measure("score")}
        rows.append(
            {"job": job.name, "status": job.status}
            | {name: found.get(name) for name in figures if name not in keys}
            | {f"fitted {name}": value for name, value in (found.get("constants") or {}).items()}
            | {key: job.typed.get(key) for key in keys}
        )
    columns = dict.fromkeys(["job", *keys, *(name for row in rows for name in row)])
    text = io.StringIO()
    cells = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text).writerows(map(inert, row) for row in cells)
    return text.getvalue()


def _page(folder: Path, jobs: Sequence[Job]) -> str:
    is_sweep = jobs[0].folder != folder
    keys = swept_keys(jobs)
    ended = [job for job in jobs if job.status in ENDED]
    problems = dict.fromkeys(str(job.metrics["problem"]) for job in jobs if "problem" in job.metrics)
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        title=", ".join(problems) or folder.resolve().name,
        is_sweep=is_sweep,
        count=len(jobs),
        finished=sum(job.status == "finished" for job in jobs),
        ended=len(ended),
        common=[f"{key}={value}" for key, value in jobs[0].typed.items() if key not in keys],
        ranking=table.ranking(jobs),
        remarks=table.remarks(jobs) if is_sweep or not ended else [],
        over_seeds=table.over_seeds(jobs),
        charts=_charts(jobs) if is_sweep else [],
        jobs=[_job(job, keys) for job in (ended[:JOBS_IN_FULL] if is_sweep else jobs)],
    )


def _charts(jobs: Sequence[Job]) -> list[tuple[str, str]]:
    from opnet.report.figures.charts import charts
    from opnet.report.figures.sheet import style

    with style():
        return [(caption, _embedded(image, "png")) for caption, image in charts(jobs)]


def _embedded(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _job(job: Job, keys: Sequence[str]) -> dict[str, Any]:
    problem = read_record(job.folder / CONFIG).get("problem")
    # The report is for passing on, and the problem file's place on this machine is of no use to others.
    problem = problem if isinstance(problem, dict) else {}
    problem.pop("folder", None)
    equations = problem.pop("equations", None) or {}
    named = equations.items() if isinstance(equations, dict) else enumerate(equations, start=1)
    paths = {job.folder / "figures" / name: caption for name, caption in FIGURES.items()}
    return {
        "name": job.name,
        "status": job.status,
        "swept": " ".join(f"{key}={job.value(key)}" for key in keys),
        "findings": summary.findings(job.metrics) if job.status in ENDED else [],
        "verdict": summary.verdict(job.metrics),
        "notes": summary.notes(job.metrics),
        "equations": [(name, _equation(entry)) for name, entry in named],
        "problem": _as_yaml(problem) if equations else "",
        "settings": job.metrics.get("settings") or {},
        # A link in a folder from elsewhere could pull any file of this machine into the page.
        "figures": [
            (caption, _embedded(path.read_bytes(), path.suffix[1:]))
            for path, caption in paths.items()
            if path.is_file() and job.folder.resolve() in path.resolve().parents
        ],
    }


def _equation(entry: Any) -> str:
    if not isinstance(entry, dict):
        return str(entry)
    places = {key: value for key, value in entry.items() if key != "eq"}
    return f"{entry.get('eq')}    {' '.join(_as_yaml(places).split()) if places else ''}".rstrip()


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110)
