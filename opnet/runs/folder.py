"""A run's folder: claiming it, and saving and opening what it holds."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml

from opnet.config.validation import validated
from opnet.data.cases import Cases, Observations, Signature
from opnet.errors import UserError
from opnet.fields import Points
from opnet.files import write_atomically
from opnet.fit import distributed
from opnet.model.operator import Operator
from opnet.model.part import build, describe
from opnet.report.records import CONFIG, METRICS, read_record
from opnet.runs import migration
from opnet.runs.archive import Damaged, is_intact, read_archive, write_archive
from opnet.runs.coverage import Coverage
from opnet.runs.lock import LOCK, locked, resume_command

CASES, CHECKPOINT, PREVIOUS = "cases.pt", "checkpoint.pt", "checkpoint.previous.pt"
SOLVED = ".solved-{}.pt"
SPLITS = ("train", "validation", "test", "edges")
MOST_STORED_BYTES = 200e6


@dataclass(eq=False)
class StoredRun:
    """All that is needed to use a run or to carry on with it.

    `plan` is a `Plan` in plain values. `layout` is where answers are given when no points are asked for.
    `training` is the state of the fit, and `history` says how the operator was come by and tested.
    `recovered` says that the last checkpoint was lost, and that this is the one before it.
    """

    path: Path
    config: dict[str, Any]
    signature: Signature
    operator: Operator
    coverage: Coverage
    plan: dict[str, Any]
    layout: Points
    training: dict[str, Any] = field(default_factory=dict)
    history: dict[str, Any] = field(default_factory=dict)
    recovered: bool = False
    status: str = "unfinished"
    #: Whether it may run code that is not opnet's own.
    trusted: bool = False


def refuse_if_taken(folder: Path) -> None:
    if any(os.path.lexists(folder / name) for name in (CONFIG, CHECKPOINT, METRICS)):
        raise UserError(
            f"{folder} already holds a run, and a run never overwrites another.\n"
            f"Choose another folder with hydra.run.dir=DIR, or carry on with: {resume_command(folder)}"
        )
    for name in (CASES, PREVIOUS, "figures"):
        if os.path.lexists(folder / name):
            raise UserError(
                f"{folder / name} is there already, and a run would write over it. "
                "Choose another folder with hydra.run.dir=DIR."
            )


@contextmanager
def claimed(folder: Path, config: Mapping[str, Any]) -> Iterator[None]:
    """Hold `folder` for a new run, and write its configuration. Of two runs that race, one gets it.

    A run that is refused before its first checkpoint leaves the folder as it found it.
    """
    with locked(folder):
        refuse_if_taken(folder)
        write_config(folder, config)
        try:
            yield
        except UserError:
            if not has_checkpoint(folder):
                SolvedBatches(folder).clear()
                for name in (CONFIG, LOCK):
                    (folder / name).unlink(missing_ok=True)
            raise


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_atomically(folder / CONFIG, yaml.safe_dump(dict(config), sort_keys=False).encode())


def read_config(folder: Path) -> dict[str, Any]:
    """The resolved settings, with what the user typed under `overrides`."""
    path = folder / CONFIG
    if not path.is_file():
        jobs = sorted(job.parent for job in folder.glob(f"*/{CONFIG}"))
        fix = f"Name one of the runs in it, such as {jobs[0]}." if jobs else "Name a folder of `opnet train`."
        raise UserError(f"{folder} is not a run: it has no {CONFIG}. {fix}")
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or "problem" not in config:
        raise UserError(f"{path} does not hold a run's settings. Restore it from a copy, or train again.")
    return validated_with_overrides(migration.settings(config))


def validated_with_overrides(config: dict[str, Any]) -> dict[str, Any]:
    """Settings that are newer than the run get their defaults."""
    overrides = config.pop("overrides", [])
    return validated(config) | {"overrides": overrides}


def read_metrics(folder: Path) -> dict[str, Any]:
    """The figures of a run that came to an end; empty if it did not, or has lost its last checkpoint."""
    if (folder / PREVIOUS).exists() and not is_intact(folder / CHECKPOINT):
        return {}
    return read_record(folder / METRICS)


def has_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT).exists() or (folder / PREVIOUS).exists()


def content_of(run: StoredRun) -> dict[str, Any]:
    return {
        "signature": asdict(run.signature),
        "operator": describe(run.operator),
        "dtype": run.operator.like.dtype,
        "weights": run.operator.state_dict(),
        "coverage": run.coverage.state(),
        "plan": run.plan,
        # Points of each case's own are no layout for new cases; two cases are enough to show that.
        "layout": vars(run.layout.take(slice(2))),
        "training": run.training,
        "history": run.history,
    }


def from_content(folder: Path, config: dict[str, Any], content: Mapping[str, Any], trust: bool) -> StoredRun:
    # Building draws starting weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        operator = build(content["operator"], trust).to(content["dtype"])
    operator.load_state_dict(content["weights"])
    signature, coverage = Signature(**content["signature"]), Coverage.from_state(content["coverage"])
    plan, layout = content["plan"], Points(**content["layout"])
    return StoredRun(
        folder, config, signature, operator, coverage, plan, layout, content["training"], content["history"]
    )


def save(run: StoredRun) -> None:
    """Write a checkpoint. The last good one stays beside it, in case this one is damaged later."""
    path = run.path / CHECKPOINT
    write_archive(path, content_of(run), keep_old_as=run.path / PREVIOUS if is_intact(path) else None)


def open_run(folder: Path, trust: bool = False) -> StoredRun:
    """Open a run on the CPU. Without `trust`, none of its files can make Python run anything."""
    folder = Path(folder)
    config = read_config(folder)
    content, recovered = _last_good_checkpoint(folder)
    try:
        run = from_content(folder, config, migration.checkpoint(content), trust)
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError) as error:
        raise UserError(f"The operator in {folder / CHECKPOINT} cannot be rebuilt: {error!r}") from error
    run.recovered, run.status = recovered, str(read_metrics(folder).get("status", "unfinished"))
    run.trusted = trust
    return run


def _last_good_checkpoint(folder: Path) -> tuple[dict[str, Any], bool]:
    if not has_checkpoint(folder):
        if (ended := read_metrics(folder)).get("status") == "failed":
            raise UserError(f"{folder} failed before it had an operator: {ended.get('error')}")
        raise UserError(f"{folder} has no checkpoint yet. Train it with: {resume_command(folder)}")
    try:
        return read_archive(folder / CHECKPOINT), False
    except Damaged as damage:
        if not is_intact(folder / PREVIOUS):
            raise UserError(
                f"{damage} There is no good earlier checkpoint. Restore it from a copy, or train again."
            ) from damage
        print(f"{damage} The checkpoint before it, {PREVIOUS}, is good.", file=sys.stderr)
        return read_archive(folder / PREVIOUS), True


def save_cases(folder: Path, cases: Cases) -> None:
    """Store the cases, but for training cases so large that reading or making them again is better."""
    content = dict(vars(cases))
    for split in SPLITS:
        if (part := content.get(split)) is not None:
            content[split] = vars(part) | {"points": vars(part.points)}
    if cases.train is not None:
        tensors = (*cases.train.inputs.values(), *cases.train.points.coords, *cases.train.values.values())
        if sum(tensor.nbytes for tensor in tensors) > MOST_STORED_BYTES:
            content["train"] = None
    write_archive(folder / CASES, {"cases": content})


def open_cases(folder: Path) -> Cases:
    content = read_archive(folder / CASES)["cases"]
    for split in SPLITS:
        if (part := content.get(split)) is not None:
            content[split] = Observations(**part | {"points": Points(**part["points"])})
    return Cases(**content)


class SolvedBatches:
    """Slow solves, kept until the first checkpoint, so that a killed run need not repeat them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> dict[str, Any] | None:
        path = self.folder / SOLVED.format(key)
        return read_archive(path) if is_intact(path) else None

    def __setitem__(self, key: str, batch: dict[str, Any]) -> None:
        if not distributed.rank():
            write_archive(self.folder / SOLVED.format(key), batch)

    def clear(self) -> None:
        for path in self.folder.glob(SOLVED.format("[0-9a-f]" * 64)):
            path.unlink()
