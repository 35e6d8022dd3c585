"""What joblib gains over running a sweep's jobs in turn, and whether a long sweep slows down or grows.

    python -m benchmarks sweep [joblib] [long] [--job "problem=wave loss=hybrid"] [--jobs 8]

Times are of whole commands, so use an idle machine, and leave OMP_NUM_THREADS unset.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

WORKERS = 2


def run(*arguments: str) -> tuple[float, list[tuple[float, int]]]:
    """A command's seconds, and its memory in bytes at each of many moments."""
    began, memory = time.perf_counter(), []
    with psutil.Popen([sys.executable, "-m", "opnet", *arguments], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory.append((time.time(), command.memory_info().rss))
            time.sleep(0.05)
    if command.returncode:
        sys.exit(f"Failed: opnet {' '.join(arguments)}")
    return time.perf_counter() - began, memory


def sweep(job: list[str], count: int, folder: Path) -> list[str]:
    return ["train", "-m", *job, f"seed=range({count})", f"hydra.sweep.dir={folder}"]


def side_by_side(job: list[str], count: int, scratch: Path) -> None:
    launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={WORKERS}"]
    in_turn, _ = run(*sweep(job, count, scratch / "in turn"))
    together, _ = run(*sweep(job, count, scratch / "together"), *launcher)
    print(f"{count} jobs: {in_turn:.1f} s in turn, {together:.1f} s with {WORKERS} at once.")
    print(f"  Throughput: {in_turn / together:.2f} times.")


def long_sweep(job: list[str], count: int, folder: Path) -> None:
    seconds, memory = run(*sweep([*job, "steps=20"], count, folder))
    ends = sorted(file.stat().st_mtime for file in folder.glob("*/metrics.json"))
    print(f"{count} jobs of 20 steps: {seconds:.1f} s.")
    for quarter, moments in enumerate(np.array_split(ends, 4), start=1):
        held = np.median([size for moment, size in memory if moments[0] <= moment <= moments[-1]])
        print(f"  Quarter {quarter}: {np.median(np.diff(moments)):.2f} s a job, {held / 1e6:.0f} MB.")
    print(f"  opnet report: {run('report', str(folder))[0]:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["joblib", "long"], help="joblib, long, or both")
    parser.add_argument("--job", default="problem=wave loss=hybrid", help="the overrides of every job")
    parser.add_argument("--jobs", type=int, default=8, help="how many for joblib")
    parser.add_argument("--long-jobs", type=int, default=100, help="how many in the long sweep")
    given = parser.parse_args()
    if unknown := set(given.parts) - {"joblib", "long"}:
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        if "joblib" in given.parts:
            side_by_side(given.job.split(), given.jobs, Path(scratch))
        if "long" in given.parts:
            long_sweep(given.job.split(), given.long_jobs, Path(scratch) / "long")
