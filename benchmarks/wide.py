"""What a whole `opnet train` costs for every model, loss and optimizer, and as each size grows tenfold.

    python -m benchmarks wide models sizes cores [--only TEXT]

A step's time is the training's seconds over its steps, so it includes the planning.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
    "model=separable steps=500",
    "experiment=textbook_beam",
    "experiment=textbook_heat steps=500",
]


def train(overrides: str, cores: set[int] | None = None) -> tuple[float, float, dict]:
    """The command's seconds, its peak memory in MB, and the run's metrics. `cores` works on Linux."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "opnet", "train", *overrides.split(), f"hydra.run.dir={folder}/run"]
        confine = cores and (lambda: os.sched_setaffinity(0, cores))
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=confine)
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - began
        return seconds, usage.ru_maxrss / 1024, json.loads(Path(folder, "run/metrics.json").read_text())


def cost(overrides: str) -> list[str]:
    seconds, memory, metrics = train(overrides)
    training, error = metrics["train_seconds"], metrics["interpolation"]
    step = f"{1e3 * training / metrics['steps']:.1f} ms" if metrics["steps"] else ""
    found = "" if error is None else f"{100 * error:.2g}%"
    return [f"{seconds:.1f} s", f"{training:.1f} s", step, f"{memory:.0f} MB", found]


def by_cores(overrides: str) -> list[str]:
    first, second, *_ = sorted(os.sched_getaffinity(0))
    one, two = (train(overrides, cores)[0] for cores in ({first}, {first, second}))
    return [f"{one:.1f} s", f"{two:.1f} s", f"{one / two:.2f}"]


COST = ["Command", "Training", "Step", "Peak memory", "Error"]
TABLES = {
    "models": (MODELS, cost, COST),
    "sizes": (SIZES, cost, COST),
    "cores": (CORES, by_cores, ["One core", "Two cores", "Gain"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--only", default="", help="only the rows whose overrides contain this")
    arguments = parser.parse_args()
    for table in arguments.tables:
        rows, measure, heads = TABLES[table]
        print(f"\n| Run | {' | '.join(heads)} |\n{'|---' * (1 + len(heads))}|")
        for row in (row for row in rows if arguments.only in row):
            print(f"| `{row.replace(f'{PROBLEMS}/', '')}` | {' | '.join(measure(row))} |", flush=True)
