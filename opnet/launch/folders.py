"""Where runs and sweeps go, and what a sweep keeps in its folder."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from opnet.config.compose import explained
from opnet.errors import UserError
from opnet.files import fingerprint
from opnet.report.records import CONFIG, METRICS, SWEEP, job_folders, read_record
from opnet.runs.lock import LOCK, resume_command

LOG = "log.txt"
#: What Hydra's sweepers write, without asking, in a sweep's folder.
HYDRAS_FILES = ("multirun.yaml", "optimization_results.yaml")
SUBMITIT = ".submitit"


@contextmanager
def reserved(place: DictConfig) -> Iterator[Path]:
    """Make the folder of `hydra.run` or `hydra.sweep`, and remove it again if nothing was put in it.

    A folder named after the clock gets a number if it is taken: of two commands that race, one makes it.
    """
    with explained():
        wanted = Path(place.dir).expanduser().absolute()
    by_clock = "${now:" in cast(dict[str, str], OmegaConf.to_container(place))["dir"]
    try:
        made = [folder for folder in (wanted, *wanted.parents) if not folder.exists()]
        wanted.parent.mkdir(parents=True, exist_ok=True)
        if by_clock:
            wanted = make_numbered(wanted)
            made = [wanted, *made[1:]]
        wanted.mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the folder {wanted}: {error.strerror}.\n"
            "Choose another with hydra.run.dir=DIR, or hydra.sweep.dir=DIR for a sweep."
        ) from None
    try:
        yield wanted
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def make_numbered(wanted: Path) -> Path:
    folder, numbers = wanted, count(2)
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = wanted.with_name(f"{wanted.name}_{next(numbers)}")
        else:
            return folder


def is_inside(name: str, sweep: Path) -> bool:
    return sweep.resolve() in (sweep / name).resolve().parents


def subfolders(sweep: Path) -> set[str]:
    return {path.name for path in sweep.iterdir() if path.is_dir() or path.is_symlink()}


def claim(sweep: Path, jobs: list[dict[str, Any]], swept: list[str], data: Collection[str]) -> None:
    """Write down what it takes to start each job later. Nothing that the sweep will write may be there."""
    taken = UserError(
        f"{sweep} already holds a run or a sweep, and neither is ever overwritten.\n"
        f"Choose another folder with hydra.sweep.dir=DIR, or carry on with: {resume_command(sweep)}"
    )
    if (sweep / CONFIG).exists() or (sweep / SWEEP).exists() or job_folders(sweep):
        raise taken
    names = Counter(job["name"] for job in jobs)
    for name, uses in names.items():
        if uses > 1 or not is_inside(name, sweep):
            raise UserError(
                f"hydra.sweep.subdir gives '{name}', but each job needs its own folder in the sweep's.\n"
                "Leave it out, or put ${hydra.job.num} in it."
            )
    # A search names its jobs as it goes, so any folder might be in their way.
    for name in (*HYDRAS_FILES, SUBMITIT, *(names or subfolders(sweep))):
        if os.path.lexists(sweep / name):
            raise UserError(
                f"{sweep / name} is there already, and the sweep might write over it. "
                "Choose another folder with hydra.sweep.dir=DIR."
            )
    record = {"jobs": jobs, "swept": swept, "data": _fingerprints(data)}
    try:
        with (sweep / SWEEP).open("x", encoding="utf-8") as file:
            json.dump(record, file, indent=1)
    except FileExistsError:
        raise taken from None


def withdraw(sweep: Path) -> None:
    """Remove what a sweep wrote that trained nothing, so that the mended command finds its folder free."""
    if any(sweep.rglob(CONFIG)):
        return
    for folder in job_folders(sweep):
        for name in (METRICS, LOG, LOCK):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
    for name in (SWEEP, *HYDRAS_FILES):
        (sweep / name).unlink(missing_ok=True)
    with suppress(OSError):
        if not (sweep / LOCK).lstat().st_size:
            (sweep / LOCK).unlink()


def require_same_data(sweep: Path, paths: Collection[str] | None = None) -> None:
    """Refuse data that has changed since the sweep began: the files at `paths`, or else all of them."""
    recorded = read_record(sweep / SWEEP).get("data") or {}
    for path, found in _fingerprints([path for path in recorded if paths is None or path in paths]).items():
        if found != recorded[path]:
            raise UserError(
                f"{path} has changed since the sweep began, so its jobs would not compare. "
                "Put the old data back, or start a new sweep."
            )


def _fingerprints(paths: Collection[str]) -> dict[str, str]:
    """A missing file is left to the job that needs it."""
    return {path: fingerprint(Path(path)) for path in paths if Path(path).is_file() or Path(path).is_dir()}
