"""Hard evolutions, one-dimensional problems and shapes, each trained with no settings and held to a target.

    python -m benchmarks hard FOLDER [NAME ...] [--seeds 0] [--unit 1500]

FOLDER/NAME holds problem.yaml, and truth.npz from an independent solver. That has the arrays in_INPUT,
out_OUTPUT, q_QUANTITY, and either grid_COORDINATE or pt_COORDINATE. The true error is that of the worst
output; those with a target of their own, and the quantities, are listed apart.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import opnet
from benchmarks import measure, reduced_basis


@dataclass(frozen=True)
class Target:
    """The mean error, or with `worst` that of the worst case, in a time of R / `speedup`.

    Below `floor`, the stored solution's own accuracy, the reported error cannot be judged. `apart` has
    the outputs and quantities with another target.
    """

    error: float
    speedup: int
    worst: bool = False
    floor: float = 1e-5
    apart: dict[str, float] = field(default_factory=dict)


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
    "cylinder": Target(2e-4, 50, apart={"drag": 1e-4, "lift": 1e-2, "drop": 5e-4}),
    "moving_cylinder": Target(1e-3, 20, apart={"drag": 5e-4, "lift": 5e-3}),
    "four_holes": Target(5e-5, 200, floor=3e-5),
    "heat_sink": Target(3e-4, 200, floor=1.5e-4),
    "notched_plate": Target(1e-4, 30, apart={"mises": 2e-3, "peak": 2e-3}),
    "thermal_block": Target(2e-4, 0),  # its time is held to pyMOR's
    "finned_block": Target(2e-3, 10, floor=1e-3, apart={"hottest": 2e-3}),
    "cavity": Target(5e-4, 30),
    "darcy": Target(3e-3, 25, floor=3e-4),
    "bracket": Target(1e-4, 100, apart=dict.fromkeys(["sxx", "syy", "sxy"], 5e-3)),
    "helmholtz": Target(1e-4, 50),
}


def score(run: Path, truth: Path) -> tuple[dict[str, np.ndarray], dict[str, float], str]:
    """Each output's errors by case, each quantity's over all cases, and what `predict` refused."""
    inputs, outputs, quantities, grid, points = measure.stored_solution(truth)
    found, refusal = measure.answer(
        run, inputs, grid=grid or None, points=points or None, fields=list(outputs)
    )
    taken = opnet.load(run).quantities(inputs, allow_outside=True) if quantities else {}
    return (
        {name: measure.case_errors(found[name], true) for name, true in outputs.items()},
        {
            name: float(measure.case_errors(taken[name][None], true[None])[0])
            for name, true in quantities.items()
        },
        refusal,
    )


def misses(
    target: Target, errors: np.ndarray, reported: float | None, speedup: float, mean: float | None = None
) -> list[str]:
    """Which parts of the target a run missed. The reported error is a `mean` over all outputs."""
    judged = errors.max() if target.worst else errors.mean(axis=1).max()
    low, high = sorted(max(error, target.floor) for error in (reported or 0.0, mean or errors.mean()))
    met = {
        "error": judged <= target.error,
        "report": reported is not None and high <= measure.HONEST_FACTOR * low,
        "time": speedup >= target.speedup,
    }
    return [part for part, is_met in met.items() if not is_met]


def row(problem: Path, seed: int, out: Path, unit: float) -> tuple[measure.Trained, str]:
    """Train one problem and print its row. Gives the run, and whatever it complained of."""
    target = TARGETS[problem.name]
    run = measure.train(
        [f"problem={problem / 'problem.yaml'}", f"seed={seed}"], out / f"{problem.name}-{seed}"
    )
    outputs, quantities, refusal = {"": np.array([math.inf])}, {}, ""
    if run.answers:
        outputs, quantities, refusal = score(run.folder, problem / "truth.npz")
    errors = np.array([own for name, own in outputs.items() if name not in target.apart])
    means = {name: own.mean() for name, own in outputs.items()} | quantities
    reported = run.metrics.get("interpolation")
    missed = misses(target, errors, reported, unit / run.seconds, np.mean([means[name] for name in outputs]))
    missed += [name for name, error in target.apart.items() if not means.get(name, math.inf) <= error]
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
        ", ".join(
            f"{name} {means.get(name, math.inf):.1e} ({own:.0e})" for name, own in target.apart.items()
        ),
        measure.timing(run.seconds, unit, target.speedup),
        f"MISSED: {', '.join(missed)}" if missed else "met",
    )
    return run, run.complaint or refusal


def main() -> None:
    parser = measure.table_parser(__doc__, seeds=[0, 1, 2])
    parser.add_argument("folder", type=Path, help=f"holds any of {', '.join(TARGETS)}")
    parser.add_argument("names", nargs="*", help="only these problems")
    arguments = parser.parse_intermixed_args()
    present = [name for name in TARGETS if (arguments.folder / name / "truth.npz").is_file()]
    if not present or not set(arguments.names) <= set(present):
        parser.error(f"of the problems with a target, {arguments.folder} has: {', '.join(present) or 'none'}")
    out, unit = measure.prepare(arguments)
    measure.print_head(
        "Problem", "Seed", "Status", "Route", "Reported", "True", "Worst case", "Apart", "Time", ""
    )
    runs, remarks = {}, {}
    for name in arguments.names or present:
        for seed in arguments.seeds:
            runs[name], remarks[f"{name}, seed {seed}"] = row(
                arguments.folder.resolve() / name, seed, out, unit
            )
    if "thermal_block" in runs and runs["thermal_block"].answers:
        reduced_basis.compare(runs["thermal_block"], arguments.folder / "thermal_block" / "truth.npz")
    measure.print_remarks(remarks)
