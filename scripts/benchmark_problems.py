"""Problems from many fields, each trained once with no settings and checked against an independent solution.

    python scripts/benchmark_problems.py first                    every problem in scripts/problems/first
    python scripts/benchmark_problems.py second footbridge --out runs

Each run is timed as a whole command. The solutions, in the set's solutions.py, share no code with opnet's
solvers, and no run sees them. Errors are `centered`: relative to the truth less its overall mean.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import opnet
from opnet.config import problem_file
from opnet.errors import UserError
from opnet.fields import Points
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem, read_problem
from opnet.problem.structure import nonlinear_term
from opnet.solvers.reference import Reference

PROBLEMS = Path(__file__).resolve().parent / "problems"
CASES = 16
SEED = 7919
ROW = "{:<20} {:<13} {:<10} {:<8} {:<10} {:>8} {:>12} {:>10}"


def read(file: Path) -> Problem:
    return read_problem(problem_file.read_problem(file))


def midpoints(problem: Problem) -> Points:
    count = 50 if len(problem.domain) < 3 else 20
    unit = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    return Points(tuple(low + (high - low) * unit for low, high in problem.domain.values()), grid=True)


def solution(file: Path, problem: Problem, sample: Sample, points: Points) -> dict[str, Tensor]:
    function = getattr(importlib.import_module(f"problems.{file.parent.name}.solutions"), file.stem)
    return Reference(problem, file.stem, function).solve(sample, points)


def centered_error(answer: Tensor, truth: Tensor) -> float:
    miss, size = ((values**2).flatten(1).sum(1).sqrt() for values in (answer - truth, truth - truth.mean()))
    return (miss / size).mean().item()


def independent_error(file: Path, run: Path) -> float:
    """The error of a finished run of this problem file on fresh cases, averaged over cases, then outputs."""
    problem = read(file)
    sample, points = problem.draw(CASES, torch.Generator().manual_seed(SEED)), midpoints(problem)
    truth = solution(file, problem, sample, points)
    answer = opnet.load(run).predict(
        {name: values.numpy() for name, values in sample.sensors.items()},
        grid={name: axis.numpy() for name, axis in zip(problem.domain, points.coords, strict=True)},
    )
    return statistics.fmean(centered_error(torch.as_tensor(answer[name]), truth[name]) for name in truth)


def percent(error: float | None) -> str:
    return "-" if error is None else "failed" if math.isinf(error) else f"{100 * error:.3g}%"


def measure(file: Path, run: Path, overrides: Sequence[str] = ()) -> tuple[float, float]:
    """Train one problem and print its row. Gives the seconds and the error, which is infinite on failure."""
    problem = read(file)
    field = file.read_text().partition(":")[0].removeprefix("# ").lower()
    kind = "nonlinear" if nonlinear_term(problem.equations, problem.outputs) else "linear"
    command = [sys.executable, "-m", "opnet", "train", f"problem={file}", f"hydra.run.dir={run}", *overrides]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds, error, metrics, message = time.perf_counter() - start, math.inf, {}, ""
    if done.returncode:
        message = f"exit status {done.returncode}\n{done.stderr or done.stdout}"
    else:
        metrics = json.loads((run / "metrics.json").read_text())
        try:
            error = independent_error(file, run)
        except UserError as refusal:
            message = str(refusal)
    if math.isnan(error):
        error, message = math.inf, "The answers are not finite."
    chosen = (metrics.get("settings", {}).get(key, "-") for key in ("loss", "model"))
    figures = f"{seconds:.1f}", percent(error), percent(metrics.get("centered"))
    lines = (f"    {line}" for line in message.strip().splitlines()[-6:])
    print(ROW.format(file.stem, field, kind, *chosen, *figures), *lines, sep="\n", flush=True)
    return seconds, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("set", choices=sorted(path.parent.name for path in PROBLEMS.glob("*/solutions.py")))
    parser.add_argument("names", nargs="*", help="only these problems")
    parser.add_argument("--out", type=Path, help="where the runs go (a new temporary folder by default)")
    arguments = parser.parse_args()
    files = {file.stem: file for file in sorted((PROBLEMS / arguments.set).glob("*.yaml"))}
    if unknown := [name for name in arguments.names if name not in files]:
        parser.error(f"there is no problem {unknown[0]}; choose from {', '.join(files)}")
    out = (arguments.out or Path(tempfile.mkdtemp(prefix="opnet-problems-"))).resolve()
    print(ROW.format("problem", "field", "equations", "loss", "model", "seconds", "independent", "reported"))
    results = [measure(files[name], out / name) for name in arguments.names or files]
    seconds, errors = zip(*results, strict=True)
    for label, taken, error in (
        ("median", statistics.median(seconds), statistics.median(errors)),
        ("worst", max(seconds), max(errors)),
    ):
        print(ROW.format(label, *[""] * 4, f"{taken:.1f}", percent(error), "").rstrip())
    print(f"The runs are in {out}")


if __name__ == "__main__":
    main()
