"""What a whole `opnet train` costs for every model, loss and optimizer, and as each size grows tenfold.

    python -m benchmarks wide models sizes routes requests cores [--only TEXT]

A step's time is the training's seconds over its steps, so it includes the planning. `routes` trains the jobs
of routes.py, and `requests` times the other commands and calls on them. A command that fails shows `nan`.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import opnet
from benchmarks import routes
from benchmarks.commands import seconds_of
from benchmarks.measure import print_head, print_row
from opnet.report.wording import duration
from opnet.runs.folder import open_cases
from opnet.runs.residuals import problem_of

PROBLEMS = Path(__file__).parent / "large_problems"
NETWORKS = ("spectral", "separable", "deeponet", "stacked", "fused", "modulated")
MODELS = [
    *(f"model={model} loss={loss} steps=200" for model in NETWORKS for loss in ("data", "physics", "hybrid")),
    *(f"model={model} optimizer=adam steps=200" for model in NETWORKS),
    *(f"optimizer=lstsq loss={loss}" for loss in ("data", "physics", "hybrid")),
    "model=pod loss=data",
]
SIZES = [
    "problem=wave",
    "data.cases=400",
    "data.points=1280",
    "data.times=80",
    "problem.inputs.a.sensors=1280",
    "p=110",
    "data.cases=400 data.points=1280 data.times=80 problem.inputs.a.sensors=1280 p=110",
    *(f"problem={file}" for file in sorted(PROBLEMS.glob("*.yaml"))),
]
CORES = [
    "problem=wave",
    "problem=plate",
    "problem=diffusion_reaction loss=physics steps=500",
    "problem=advection steps=500",
    "problem=membrane",
    "problem=cylinder",
    "model=separable steps=500",
    "experiment=textbook_beam",
    "experiment=textbook_heat steps=500",
]
ROUTES = [
    f"{job.__name__}{size}"
    for job, larger in routes.LARGER.items()
    for size in ("", *(f" {key}={value}" for key, value in larger.items()))
]
JOBS = [job.__name__ for job in routes.LARGER]
#: The cases that a small request asks for. A large one asks for ten times as many.
CASES = 100


def opnet_command(words: str, cores: set[int] | None = None) -> tuple[float, float]:
    """Its seconds, and its peak memory in MB. `cores` works on Linux."""
    confine = cores and (lambda: os.sched_setaffinity(0, cores))
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "opnet", *words.split()], stdout=subprocess.DEVNULL, preexec_fn=confine
    )
    _, status, usage = os.wait4(process.pid, 0)
    return math.nan if status else time.perf_counter() - began, usage.ru_maxrss / 1024


def overrides_of(row: str, folder: Path) -> str:
    """A row is overrides, or else a job of `routes` and its sizes."""
    name, *sizes = row.split()
    if name not in JOBS:
        return row
    return getattr(routes, name)(folder, **{key: int(n) for key, n in (own.split("=") for own in sizes)})


def train(row: str, folder: Path, cores: set[int] | None = None) -> tuple[float, float]:
    shutil.rmtree(folder / "run", ignore_errors=True)
    return opnet_command(f"train {overrides_of(row, folder)} hydra.run.dir={folder}/run", cores)


def cost(row: str, folder: Path) -> list[str]:
    seconds, memory = train(row, folder)
    metrics = json.loads((folder / "run/metrics.json").read_text())
    training, error = metrics["train_seconds"], metrics["interpolation"]
    step = f"{1e3 * training / metrics['steps']:.1f} ms" if metrics["steps"] else ""
    found = "" if error is None else f"{100 * error:.2g}%"
    return [f"{seconds:.1f} s", f"{training:.1f} s", step, f"{memory:.0f} MB", found]


def by_cores(row: str, folder: Path) -> list[str]:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    one, two = (train(row, folder, cores)[0] for cores in ({first}, {first, second}))
    return [f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}"]


def requests(row: str, folder: Path) -> list[str]:
    """A stored run is asked about its test cases again and again, and any other about fresh draws."""
    train(row, folder)
    op, files = opnet.load(run := folder / "run"), f"{folder}/{{}}.npz -o {folder}/u.npz"
    problem, test = problem_of(op.run), open_cases(run).test
    assert test
    asked = {}
    for count in (CASES, 10 * CASES):
        again = test.take(torch.arange(count) % len(test)).inputs
        inputs = problem.draw(count, torch.manual_seed(count)).sensors if problem else again
        asked[count] = {name: own.numpy() for name, own in inputs.items()}
        np.savez(folder / f"{count}.npz", **asked[count])
    few = {name: own[:2] for name, own in asked[CASES].items()}
    cells = []
    for call in (partial(op.predict, allow_outside=True), op.error):
        call(few)  # The first call sets up what the later ones share.
        cells.append(", ".join(duration(seconds_of(partial(call, own))) for own in asked.values()))
    commands = [
        [f"predict {run} {files.format(count)} --allow-outside" for count in asked],
        [f"solve {overrides_of(row, folder)} {files.format(CASES)}"] if problem else [],
        [f"check {overrides_of(row, folder)}"],
        [f"evaluate {run}"],
        [f"export {run} -o {folder}/u.pt2"],
        [f"report {run}"],
    ]
    return cells + [", ".join(f"{opnet_command(words)[0]:.1f} s" for words in own) for own in commands]


COST = ["Command", "Training", "Step", "Peak memory", "Error"]
REQUESTS = [
    "`op.predict`",
    "`op.error`",
    "`predict`",
    "`solve`",
    "`check`",
    "`evaluate`",
    "`export`",
    "`report`",
]
TABLES = {
    "models": (MODELS, cost, COST),
    "sizes": (SIZES, cost, COST),
    "routes": (ROUTES, cost, COST),
    "requests": (JOBS, requests, REQUESTS),
    "cores": ([*CORES, *JOBS], by_cores, ["One core", "Two cores", "Gain"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--only", default="", help="only the rows that contain this")
    arguments = parser.parse_args()
    for table in arguments.tables:
        rows, measured, heads = TABLES[table]
        print_head("Run", *heads)
        for row in (row for row in rows if arguments.only in row):
            with tempfile.TemporaryDirectory() as folder:
                print_row(f"`{row.replace(f'{PROBLEMS}/', '')}`", *measured(row, Path(folder)))
