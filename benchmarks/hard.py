"""Hard evolutions and one-dimensional problems, each trained with no settings and held to a target.

    python -m benchmarks hard FOLDER [NAME ...] [--seeds 0] [--unit 1500]

FOLDER/NAME holds problem.yaml, and truth.npz from an independent solver. That has the arrays in_INPUT,
out_OUTPUT, and either grid_COORDINATE or pt_COORDINATE. The true error is that of the worst output.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import measure


@dataclass(frozen=True)
class Target:
    """The mean error, or with `worst` that of the worst case, in a time of R / `speedup`.

    Below `floor`, the stored solution's own accuracy, the reported error cannot be judged.
    """

    error: float
    speedup: int
    worst: bool = False
    floor: float = 1e-5


TARGETS = {
    "allen_cahn": Target(2e-5, 75, floor=1.5e-5),
    "kdv": Target(2e-6, 100),
    "kuramoto_sivashinsky": Target(1e-5, 100),
    "shock": Target(2e-6, 100),
    "oscillator": Target(1e-5, 150),
    "pulse": Target(1e-5, 150),
    "epidemic": Target(1e-5, 150),
    "robertson": Target(1e-4, 100),
    "allen_cahn_family": Target(1e-4, 50),
    "kdv_family": Target(1e-5, 50),
    "duffing_random": Target(5e-4, 50),
    "duffing_harmonic": Target(1e-2, 25),
    "peclet": Target(1e-4, 100, worst=True),
    "buckling": Target(1e-3, 100, worst=True),
    "frequency_response": Target(1e-4, 100),
    "laser": Target(5e-4, 12),
}


def score(run: Path, truth: Path) -> tuple[np.ndarray, str]:
    """The errors, as (outputs, cases), and what `predict` refused."""
    with np.load(truth) as arrays:
        inputs, outputs, grid, points = (
            {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
            for prefix in ("in_", "out_", "grid_", "pt_")
        )
    found, refusal = measure.answer(run, inputs, grid=grid or None, points=points or None)
    return np.array([measure.case_errors(found[name], true) for name, true in outputs.items()]), refusal


def misses(target: Target, errors: np.ndarray, reported: float | None, speedup: float) -> list[str]:
    """Which parts of the target a run missed. The reported error is a mean over the outputs."""
    judged = errors.max() if target.worst else errors.mean(axis=1).max()
    low, high = sorted(max(error, target.floor) for error in (reported or 0.0, errors.mean()))
    met = {
        "error": judged <= target.error,
        "report": reported is not None and high <= measure.HONEST_FACTOR * low,
        "time": speedup >= target.speedup,
    }
    return [part for part, is_met in met.items() if not is_met]


def row(problem: Path, seed: int, out: Path, unit: float) -> str:
    """Train one problem and print its row. Gives whatever the run complained of."""
    target = TARGETS[problem.name]
    run = measure.train(
        [f"problem={problem / 'problem.yaml'}", f"seed={seed}"], out / f"{problem.name}-{seed}"
    )
    errors, refusal = (
        score(run.folder, problem / "truth.npz") if run.answers else (np.array([[math.inf]]), "")
    )
    reported = run.metrics.get("interpolation")
    missed = misses(target, errors, reported, unit / run.seconds)
    if refusal or run.status != "finished":
        missed.append("refused")
    goal = f" ({target.error:.0e})"
    measure.print_row(
        f"`{problem.name}`",
        str(seed),
        run.status,
        run.route,
        "" if reported is None else f"{reported:.1e}",
        f"{errors.mean(axis=1).max():.1e}" + ("" if target.worst else goal),
        f"{errors.max():.1e}" + (goal if target.worst else ""),
        measure.timing(run.seconds, unit, target.speedup),
        f"MISSED: {', '.join(missed)}" if missed else "met",
    )
    return run.complaint or refusal


def main() -> None:
    parser = measure.table_parser(__doc__, seeds=[0, 1, 2])
    parser.add_argument("folder", type=Path, help=f"holds any of {', '.join(TARGETS)}")
    parser.add_argument("names", nargs="*", help="only these problems")
    arguments = parser.parse_intermixed_args()
    present = [name for name in TARGETS if (arguments.folder / name / "truth.npz").is_file()]
    if not present or not set(arguments.names) <= set(present):
        parser.error(f"of the problems with a target, {arguments.folder} has: {', '.join(present) or 'none'}")
    out, unit = measure.prepare(arguments)
    measure.print_head("Problem", "Seed", "Status", "Route", "Reported", "True", "Worst case", "Time", "")
    remarks = {}
    for name in arguments.names or present:
        for seed in arguments.seeds:
            remarks[f"{name}, seed {seed}"] = row(arguments.folder.resolve() / name, seed, out, unit)
    measure.print_remarks(remarks)
