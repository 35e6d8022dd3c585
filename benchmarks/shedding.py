"""Vortex shedding, trained with no settings, against benchmark 2D-2 of Schäfer and Turek (1996).

python -m benchmarks shedding [--unit 1500]
"""

from pathlib import Path

import numpy as np

import opnet
from benchmarks import measure

PROBLEM = Path(__file__).resolve().parents[1] / "examples" / "vortex_shedding.yaml"
#: Each figure's converged value, and the share by which it may be missed.
TARGETS = {"Strouhal number": (0.30184, 5e-3), "Peak drag": (3.2274, 1e-2), "Peak lift": (0.9866, 2e-2)}
SPEEDUP = 6
#: The cylinder's diameter over the mean inflow, and the last stretch of time, which holds two periods.
PASSAGE, WINDOW = 0.1, 0.8


def figures(run: Path) -> list[float]:
    """In the order of `TARGETS`. The period is the time between the lift's rises through zero."""
    op = opnet.load(run)
    times = op.domain["t"][1] - np.linspace(WINDOW, 0, 201)
    forces = op.quantities({}, t=times, allow_outside=True)
    drag, lift = forces["drag"][0], forces["lift"][0]
    rising = np.flatnonzero((lift[:-1] < 0) & (lift[1:] >= 0))
    crossings = times[rising] - lift[rising] * np.diff(times)[rising] / np.diff(lift)[rising]
    period = np.diff(crossings).mean() if len(crossings) > 1 else np.inf
    return [PASSAGE / period, drag.max(), lift.max()]


def main() -> None:
    arguments = measure.table_parser(__doc__, seeds=[0]).parse_args()
    out, unit = measure.prepare(arguments)
    measure.print_head("Seed", "Status", *TARGETS, "Time", "")
    remarks = {}
    for seed in arguments.seeds:
        run = measure.train([f"problem={PROBLEM}", f"seed={seed}"], out / f"shedding-{seed}")
        found = figures(run.folder) if run.answers else [np.nan] * len(TARGETS)
        cells, met = [], {"status": run.status == "finished", "time": unit / run.seconds >= SPEEDUP}
        for value, (name, (true, allowed)) in zip(found, TARGETS.items(), strict=True):
            cells.append(f"{value:.5g}, {value / true - 1:+.2%} ({allowed:.1%})")
            met[name] = abs(value / true - 1) <= allowed
        missed = [name for name, is_met in met.items() if not is_met]
        verdict = f"MISSED: {', '.join(missed)}" if missed else "met"
        measure.print_row(str(seed), run.status, *cells, measure.timing(run.seconds, unit, SPEEDUP), verdict)
        remarks[f"seed {seed}"] = run.complaint
    measure.print_remarks(remarks)
