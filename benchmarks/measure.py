"""What the tables of errors and times share: their options, a timed `opnet train`, and the error."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import opnet
from benchmarks import textbook

#: A reported error is honest if it is within this factor of the independent one.
HONEST_FACTOR = 3


def table_parser(description: str | None, seeds: list[int]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=seeds)
    parser.add_argument("--unit", type=float, metavar="R", help="R in seconds; measured if not given")
    parser.add_argument("--out", type=Path, help="where the runs go; a temporary folder by default")
    return parser


def prepare(arguments: argparse.Namespace) -> tuple[Path, float]:
    """The folder for the runs, and R."""
    out = (arguments.out or Path(tempfile.mkdtemp(prefix="opnet-benchmark-"))).resolve()
    unit = arguments.unit or textbook.unit_seconds()
    print(f"R = {unit:.0f} s. Targets are in brackets. The runs are in {out}.", flush=True)
    return out, unit


@dataclass(frozen=True)
class Trained:
    """`complaint` is the end of what the command printed, if it did not exit with 0."""

    folder: Path
    seconds: float
    metrics: dict[str, Any]
    complaint: str

    @property
    def status(self) -> str:
        return self.metrics.get("status", "refused")

    @property
    def answers(self) -> bool:
        """Whether training came to an end, with whatever verdict."""
        return self.status in ("finished", "inaccurate", "unverified")

    @property
    def route(self) -> str:
        settings = self.metrics.get("settings", {})
        keys = ("solver", "model", "model.branch", "loss")
        return ", ".join(str(settings[key]) for key in keys if key in settings)


def train(overrides: Sequence[str], folder: Path) -> Trained:
    command = [sys.executable, "-m", "opnet", "train", *overrides, f"hydra.run.dir={folder}"]
    began = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    seconds, file = time.perf_counter() - began, folder / "metrics.json"
    if done.returncode == 2 or not file.exists():
        return Trained(folder, seconds, {}, done.stdout[-600:])
    return Trained(
        folder, seconds, json.loads(file.read_text()), done.stdout[-600:] if done.returncode else ""
    )


def answer(run: Path, inputs: Mapping[str, np.ndarray], **question: Any) -> tuple[dict[str, np.ndarray], str]:
    """The operator's own answers even where it refuses, and the refusal if there was one."""
    op = opnet.load(run)
    try:
        return op.predict(inputs, **question), ""
    except ValueError as refusal:
        return op.predict(inputs, allow_outside=True, **question), str(refusal)


def stored_solution(file: Path) -> list[dict[str, np.ndarray]]:
    """Its inputs, outputs, quantities, grid and points, by their names' prefixes."""
    with np.load(file) as arrays:
        return [
            {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
            for prefix in ("in_", "out_", "q_", "grid_", "pt_")
        ]


def case_errors(found: np.ndarray, truth: np.ndarray, offset: float = 0.0) -> np.ndarray:
    """Each case's L2 error, relative to the truth less `offset`. An answer of NaN is infinitely wrong."""
    miss, size = (np.linalg.norm(v.reshape(len(v), -1), axis=1) for v in (found - truth, truth - offset))
    return np.where(np.isnan(miss), np.inf, miss / size)


def timing(seconds: float, unit: float, speedup: float | None) -> str:
    return f"{seconds:.1f} s, R/{unit / seconds:.0f}" + (f" (R/{speedup})" if speedup else "")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*cells: str) -> None:
    print(f"\n| {' | '.join(cells)} |\n{'|---' * len(cells)}|")


def print_remarks(remarks: Mapping[str, str]) -> None:
    for name, remark in remarks.items():
        if remark:
            print(f"\n{name}: {remark.strip()}")
