"""What each command and Python call costs on the main job, for small requests and large ones.

python -m benchmarks commands
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import opnet
from benchmarks import textbook

GRID = "--grid x=0:1:128 --grid t=0:0.5:32"
COMMANDS = [
    "--help",
    "list",
    "check",
    f"predict run 10.npz -o u.npz {GRID}",
    f"predict run 10000.npz -o u.npz {GRID}",
    f"predict run 1000.npz -o u.csv {GRID}",
    "predict run 10.npz -o u.npz --grid x=0:1:1000 --grid t=0:0.5:1000",
    "evaluate run",
    "report run",
    "export run -o u.pt2",
    "export run -o u.onnx",
    "resume run steps=400",
]


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def python(*arguments: str) -> float:
    return seconds_of(partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True))


def overhead(folder: str) -> float:
    """The main job's seconds outside its training and the import of PyTorch."""
    whole = python("-m", "opnet", "train", "problem=wave", "loss=hybrid", f"hydra.run.dir={folder}")
    training = json.loads(Path(folder, "metrics.json").read_text())["train_seconds"]
    return whole - training - python("-c", "import os, torch; os._exit(0)")


def calls(inputs: np.ndarray) -> dict[str, Callable[[], object]]:
    op, generator = opnet.load("run"), np.random.default_rng(0)

    def scattered(cases: int, shape: tuple[int, ...], *fields: str) -> object:
        points = {"x": generator.uniform(0, 1, shape), "t": generator.uniform(0, 0.5, shape)}
        return op.predict({"a": inputs[:cases]}, points=points, fields=fields or None)

    return {
        "opnet.load": partial(opnet.load, "run"),
        "op.predict, 10 cases at 10,000 new points": partial(scattered, 10, (10_000,)),
        "the same at 100,000": partial(scattered, 10, (100_000,)),
        "the same for u_xx and u_t": partial(scattered, 10, (100_000,), "u_xx", "u_t"),
        "op.predict, 1,000 cases at 1,000 points of their own": partial(scattered, 1000, (1000, 1000)),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        spare = statistics.median(map(overhead, ("run", "second", "third")))
        print(f"The main job spends {spare:.2f} s outside its training and the import of PyTorch.\n")
        inputs = textbook.string(10_000, True)[0].numpy()
        for count in (10, 1000, 10_000):
            np.savez(f"{count}.npz", a=inputs[:count])
        print("| Command or call | Seconds |\n|---|---|")
        for command in COMMANDS:
            print(f"| `{command}` | {python('-m', 'opnet', *command.split()):.2f} |", flush=True)
        for name, call in calls(inputs).items():
            print(f"| {name} | {statistics.median(seconds_of(call) for _ in range(3)):.3f} |", flush=True)
