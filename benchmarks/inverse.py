"""Unknown numbers and functions, each fitted with no settings and held to a target.

    python -m benchmarks inverse FOLDER [NAME ...] [--seeds 0] [--draws 40] [--unit 1500]

FOLDER/NAME holds problem.yaml and readings.csv. A number must be within 0.01% where the readings are exact.
Otherwise it must be within two of its standard deviations of the truth, and within one of plain least squares
on a series solution. Then `rod` is fitted to fresh draws of noise, to count how often its intervals cover.
"""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import curve_fit

import opnet
from benchmarks import measure

SPEEDUP, EXACT = 50, 1e-4
#: The noise of the rod's readings, and the share of 95% intervals that must cover the truth.
NOISE, COVERED = 0.005, 34 / 40

NUMBERS = {
    "beam": {"tilt": -0.2},
    "drift": {"D": 0.3, "v": 0.8, "g": 0.5},
    "epidemic": {"contact": 0.6, "recovery": 0.4},
    "shock": {"c": 1.0, "nu": 0.01 / np.pi},
    "rod": {"alpha": 0.35, "m": 1.2},
}
#: Each function's name, its truth, and the relative L2 error that it may have.
FUNCTIONS: dict[str, tuple[str, Any, float]] = {
    "conductivity": ("K", lambda x: 0.4 + 0.2 * np.sin(2 * np.pi * x), 0.03),
    "source": ("q", lambda x, y: -32 * (x * (1 - x) + y * (1 - y)), 0.15),
}


def rod(places: np.ndarray, alpha: float, m: float) -> np.ndarray:
    """T_t = alpha T_xx - m T, with T(0, t) = 1 - exp(-10 t) and an insulated end, by its sine series."""
    x, t = places
    k = (np.arange(400)[:, None] + 0.5) * np.pi
    rate, fading = alpha * k**2 + m, np.exp(-10 * t)
    decayed = np.exp(-rate * t)
    modes = m * (1 - decayed) / rate + (10 - m) * (fading - decayed) / (rate - 10)
    return 1 - fading - (2 / k * modes * np.sin(k * x)).sum(0)


def rod_readings(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    table = np.genfromtxt(folder / "readings.csv", delimiter=",", names=True)
    return np.array([table["x"], table["t"]]), table["T"]


def judge_numbers(folder: Path, metrics: dict[str, Any]) -> tuple[str, bool]:
    truth = np.array(list(NUMBERS[folder.name].values()))
    found, std = (
        np.array([metrics[key][name] for name in NUMBERS[folder.name]])
        for key in ("constants", "constants_std")
    )
    if folder.name != "rod":
        error = np.abs(found / truth - 1).max()
        return f"{error:.1e} ({EXACT:.0e})", error <= EXACT
    plain = curve_fit(rod, *rod_readings(folder), truth)[0]
    off, apart = (np.abs((found - other) / std).max() for other in (truth, plain))
    return f"{off:.2f} deviations (2); {apart:.2f} from least squares (1)", off <= 2 and apart <= 1


def judge_function(folder: Path, metrics: dict[str, Any]) -> tuple[str, bool]:
    name, formula, target = FUNCTIONS[folder.name]
    table = metrics["functions"][name]
    truth = formula(*np.meshgrid(*table["grid"].values(), indexing="ij"))
    misses = np.abs(np.array(table["value"]) - truth)
    error, inside = (
        np.linalg.norm(misses) / np.linalg.norm(truth),
        np.mean(misses <= 2 * np.array(table["std"])),
    )
    return f"{error:.1%} ({target:.0%}); {inside:.0%} of it within the band", error <= target


def row(folder: Path, seed: int, out: Path, unit: float) -> str:
    """Fit one problem and print its row. Gives whatever the run complained of."""
    settings = [f"problem={folder / 'problem.yaml'}", f"data.train={folder / 'readings.csv'}", f"seed={seed}"]
    run = measure.train(settings, out / f"{folder.name}-{seed}")
    judge = judge_numbers if folder.name in NUMBERS else judge_function
    found, accurate = judge(folder, run.metrics) if run.status == "finished" else ("", False)
    missed = [part for part, met in (("error", accurate), ("time", unit / run.seconds >= SPEEDUP)) if not met]
    measure.print_row(
        f"`{folder.name}`",
        str(seed),
        run.status,
        found,
        measure.timing(run.seconds, unit, SPEEDUP),
        f"MISSED: {', '.join(missed)}" if missed else "met",
    )
    return run.complaint


def coverage(folder: Path, draws: int, out: Path) -> None:
    places, truth = rod_readings(folder)[0], NUMBERS["rod"]
    exact, covered = rod(places, *truth.values()), dict.fromkeys(truth, 0)
    for draw in range(draws):
        readings, file = (
            exact + np.random.default_rng(draw).normal(0, NOISE, len(exact)),
            out / f"draw-{draw}.csv",
        )
        np.savetxt(file, np.column_stack([*places, readings]), delimiter=",", header="x,t,T", comments="")
        settings = [
            f"problem={folder / 'problem.yaml'}",
            f"data.train={file}",
            f"hydra.run.dir={file.with_suffix('')}",
        ]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            metrics = opnet.train(settings).metrics
        for name, value in truth.items():
            covered[name] += abs(metrics["constants"][name] - value) <= 1.96 * metrics["constants_std"][name]
    measure.print_head("Number of `rod`", "95% intervals that cover the truth", "")
    for name, count in covered.items():
        verdict = "met" if count >= COVERED * draws else "MISSED"
        measure.print_row(f"`{name}`", f"{count} of {draws} ({COVERED * draws:g})", verdict)


def main() -> None:
    known = [*NUMBERS, *FUNCTIONS]
    parser = measure.table_parser(__doc__, seeds=[0, 1, 2])
    parser.add_argument("folder", type=Path, help=f"holds any of {', '.join(known)}")
    parser.add_argument("names", nargs="*", help="only these problems")
    parser.add_argument("--draws", type=int, default=40, help="of noise, for the coverage")
    arguments = parser.parse_intermixed_args()
    folder = arguments.folder.resolve()
    present = [name for name in known if (folder / name / "readings.csv").is_file()]
    if not present or not set(arguments.names) <= set(present):
        parser.error(f"of the problems with a target, {folder} has: {', '.join(present) or 'none'}")
    out, unit = measure.prepare(arguments)
    measure.print_head("Problem", "Seed", "Status", "Error", "Time", "")
    names, remarks = arguments.names or present, {}
    for name in names:
        for seed in arguments.seeds:
            remarks[f"{name}, seed {seed}"] = row(folder / name, seed, out, unit)
    if "rod" in names and arguments.draws:
        coverage(folder / "rod", arguments.draws, out)
    measure.print_remarks(remarks)
