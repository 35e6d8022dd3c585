"""The plain-text files of a run or a sweep, which can be read and written without torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from opnet.files import write_atomically

CONFIG, METRICS, SWEEP = "config.yaml", "metrics.json", "sweep.json"
#: The statuses of a run that came to its end, and so has results.
ENDED = ("finished", "inaccurate", "unverified")


def read_record(path: Path) -> dict[str, Any]:
    """A JSON or YAML file's mapping. One that is missing or damaged is empty."""
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return content if isinstance(content, dict) else {}


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    """Strict JSON: a figure that is not finite becomes null."""
    strict = json.loads(json.dumps(metrics, default=float), parse_constant=lambda _: None)
    write_atomically(folder / METRICS, f"{json.dumps(strict, indent=2)}\n".encode())


def sweep_of(folder: Path) -> Path | None:
    """The sweep of which a run is a job."""
    return next((parent for parent in folder.resolve().parents if (parent / SWEEP).is_file()), None)


def job_folders(sweep: Path) -> set[Path]:
    """The folders under a sweep's in which a job has started, or has been refused."""
    files = (file for name in (CONFIG, METRICS) for file in sweep.glob(f"*/**/{name}"))
    return {file.parent for file in files if not file.parent.name.startswith(".")}
