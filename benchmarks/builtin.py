"""Errors and whole-command times of the built-in problems, beside the textbook recipe's time R.

    python -m benchmarks builtin textbook published ablation [--only burgers] [--seeds 0] [--unit 1500]

Errors are the worst over the seeds, and so are times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import opnet
from benchmarks import measure


def heat_at_the_end(run: Path) -> float:
    """The median error at t = 0.5, by when the solution has decayed to under a hundredth."""
    operator, k, x = opnet.load(run), np.arange(1, 21), (np.arange(101) + 0.5) / 101
    weights = np.random.default_rng(7).normal(size=(100, 20)) * k**-1.5
    start = weights @ np.sin(np.pi * np.outer(k, operator.sensors["a"]["x"]))
    true = (weights * np.exp(-0.5 * (np.pi * k) ** 2)) @ np.sin(np.pi * np.outer(k, x))
    found = operator.predict({"a": start}, grid={"x": x, "t": [0.5]})["u"][..., 0]
    return float(np.median(np.linalg.norm(found - true, axis=1) / np.linalg.norm(true, axis=1)))


def stokes_with_a_plain_lid(run: Path) -> float:
    """The error of u for g = 0."""
    from opnet.solvers.references.cavity import stokes

    grid = dict.fromkeys("xy", np.linspace(0, 1, 101))
    true = stokes({"g": lambda x: np.zeros((1, len(x)))}, grid, {"mu": 0.01})["u"]
    found = opnet.load(run).predict({"g": np.zeros((1, 101))}, grid=grid)["u"]
    return float(np.linalg.norm(found - true) / np.linalg.norm(true))


@dataclass(frozen=True)
class Row:
    """Targets in percent, inside the record and beyond it, and the time allowed as R / `speedup`."""

    overrides: str
    inside: float | None = None
    beyond: float | None = None
    speedup: float | None = None
    extra: tuple[Callable[[Path], float], float] | None = None


MAIN, UNSHAPED = "problem=wave loss=hybrid", "problem=wave loss=hybrid loss.weights.shape=0"
TABLES = {
    "textbook": [
        Row("problem=conduction loss=data", 0.005, None, 150),
        Row("problem=beam loss=data", 0.01, None, 150),
        Row("problem=heat loss=data", 0.025, None, 80, (heat_at_the_end, 0.5)),
        Row("problem=wave_full loss=data", 0.1, None, 80),
        Row("problem=wave_full loss=data problem.constants.c=1.37", 0.5, None, 80),
        Row("problem=wave loss=data", 0.3, None, 80),
        Row(MAIN, 0.01, 0.01, 80),
        Row(UNSHAPED, 0.01, 0.01, 80),
        Row(f"{UNSHAPED} problem.constants.c=1.37", 0.02, 0.02, 80),
        Row(f"{UNSHAPED} data.noise=0.05", 0.6, 1, 80),
        Row("problem=conduction loss=physics", 0.05, None, 40),
        Row("problem=beam loss=physics", 0.05, None, 40),
        Row("problem=heat loss=physics", 0.1, None, 40),
        Row("problem=wave_full loss=physics", 0.05, None, 40),
        Row("problem=wave loss=physics", 0.05, 0.05, 40),
    ],
    "published": [
        Row("problem=wave optimizer=lstsq", None, 1e-7, 200),
        Row("problem=antiderivative", 0.01, None, 100),
        Row("problem=diffusion_reaction", 0.002, None, 140),
        Row("problem=diffusion_reaction loss=physics", 0.02, None, 40),
        Row("problem=plate", 0.0001, None, 100),
        Row("problem=stokes", None, None, 20, (stokes_with_a_plain_lid, 0.2)),
        Row("problem=membrane", None, 0.1, 20),
        Row("problem=burgers", 0.14, None, 10),
        Row("problem=advection", 0.47, None, 6),
    ],
    # Each row takes one choice away from the main job with the textbook's terms.
    "ablation": [
        Row(f"{UNSHAPED} {change}")
        for change in (
            "w_phys=0",
            "optimizer=adam",
            "constraint=soft",
            "model.branch=plain",
            "model=separable",
            "model=separable features=fourier",
        )
    ],
}


def run(row: Row, seed: int, out: Path) -> tuple[list[float | None], float]:
    """The errors inside, beyond and of the row's extra measure, and the seconds of the whole command."""
    name = "_".join(
        part.rpartition(".")[2] if "constants" in part else part for part in row.overrides.split()
    )
    folder = out / str(seed) / name.replace("problem=", "").replace("=", "-")
    trained = measure.train([*row.overrides.split(), f"seed={seed}"], folder)
    if trained.status != "finished":
        measure.print_remarks({f"{row.overrides} seed={seed}": trained.complaint})
        return [None] * 3, trained.seconds
    errors = [trained.metrics["interpolation"], trained.metrics["extrapolation"]]
    return [*errors, row.extra and row.extra[0](folder)], trained.seconds


def report(row: Row, results: list[tuple[list[float | None], float]], unit: float) -> None:
    cells, met = [], True
    targets = (row.inside, row.beyond, row.extra and row.extra[1])
    for errors, target in zip(zip(*(errors for errors, _ in results), strict=True), targets, strict=True):
        worst = None if None in errors else 100 * max(errors)
        cells.append("" if worst is None else f"{worst:.2g}%" + (f" ({target:g}%)" if target else ""))
        met &= not target or (worst is not None and worst <= target)
    seconds = max(seconds for _, seconds in results)
    verdict = "" if not row.speedup else "met" if met and seconds <= unit / row.speedup else "MISSED"
    measure.print_row(f"`{row.overrides}`", *cells, measure.timing(seconds, unit, row.speedup), verdict)


def main() -> None:
    parser = measure.table_parser(__doc__, seeds=[0, 1, 2])
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="only rows whose overrides contain one of these"
    )
    arguments = parser.parse_args()
    out, unit = measure.prepare(arguments)
    for table in arguments.tables:
        measure.print_head("Run", "Inside", "Beyond", "Other", "Time", "")
        for row in TABLES[table]:
            if any(text in row.overrides for text in arguments.only):
                report(row, [run(row, seed, out) for seed in arguments.seeds], unit)
