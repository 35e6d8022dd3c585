"""`opnet report`: a table in the terminal, a spreadsheet, and one page that needs no other file."""

import base64
import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from opnet.files import write_atomically
from opnet.report import summary, table
from opnet.report.records import CONFIG, read_record
from opnet.report.sweep import MEASURES, Outcome, read_outcomes, swept_keys
from opnet.report.wording import inert

FIGURES = {
    "prediction.png": "Predictions for unseen inputs, beside the truth where it is known.",
    "error_by_time.png": "The error at each time: the mean and the median over the test cases.",
    "basis.png": "If the singular values fall well below the error before the last one, p is large enough.",
    "animation.gif": "One case through time.",
}
JOBS_IN_FULL = 8


def report(folder: Path) -> None:
    outcomes = read_outcomes(folder)
    table.print_table(folder, outcomes)
    write_atomically(folder / "results.csv", _spreadsheet(outcomes).encode())
    write_atomically(folder / "report.html", _page(folder, outcomes).encode())
    print(f"\nWrote {folder / 'report.html'} and {folder / 'results.csv'}")


def _spreadsheet(outcomes: Sequence[Outcome]) -> str:
    """A row a job, with errors as fractions in full precision."""
    keys = swept_keys(outcomes) if len(outcomes) > 1 else list(outcomes[0].typed)
    figures = (*MEASURES, "centered", "validation_kind", "train_seconds", "steps", "error")
    rows = [
        {"job": job.name, "status": job.status}
        | {name: job.metrics.get(name) for name in figures if name not in keys}
        | {f"fitted {name}": value for name, value in (job.metrics.get("constants") or {}).items()}
        | {key: job.typed.get(key) for key in keys}
        for job in outcomes
    ]
    columns = dict.fromkeys(["job", *keys, *(name for row in rows for name in row)])
    text = io.StringIO()
    cells = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(text).writerows(map(inert, row) for row in cells)
    return text.getvalue()


def _page(folder: Path, outcomes: Sequence[Outcome]) -> str:
    is_sweep = outcomes[0].folder != folder
    keys = swept_keys(outcomes)
    finished = [job for job in outcomes if job.status == "finished"]
    problems = dict.fromkeys(str(job.metrics["problem"]) for job in outcomes if "problem" in job.metrics)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        title=", ".join(problems) or folder.resolve().name,
        is_sweep=is_sweep,
        count=len(outcomes),
        finished=len(finished),
        common=[f"{key}={value}" for key, value in outcomes[0].typed.items() if key not in keys],
        ranking=table.ranking(outcomes),
        remarks=table.remarks(outcomes),
        over_seeds=table.over_seeds(outcomes),
        charts=_charts(outcomes) if is_sweep else [],
        jobs=[_job(job, keys) for job in (finished[:JOBS_IN_FULL] if is_sweep else outcomes)],
    )


def _charts(outcomes: Sequence[Outcome]) -> list[tuple[str, str]]:
    from opnet.report.figures.charts import charts
    from opnet.report.figures.sheet import style

    with style():
        return [(caption, _embedded(image, "png")) for caption, image in charts(outcomes)]


def _embedded(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _job(job: Outcome, keys: Sequence[str]) -> dict[str, Any]:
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
        "findings": summary.findings(job.metrics) if job.status == "finished" else [],
        "notes": [*(job.metrics.get("notes") or []), *summary.payback(job.metrics)],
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
    if isinstance(entry, dict) and "where" in entry:
        return f"{entry.get('eq')}    where {_as_yaml(entry['where']).strip()}"
    return str(entry.get("eq") if isinstance(entry, dict) else entry)


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump(value, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110)
