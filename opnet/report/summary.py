"""What a run says when it ends."""

import math
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opnet.report.wording import NOT_MEASURED, aligned, duration, percent, wrapped, yardstick

Metrics = Mapping[str, Any]

TIMES_SHOWN, OUTPUTS_SHOWN = 6, 4
#: Each side is timed once, so a smaller ratio may be chance.
CLEARLY_FASTER = 2


def print_summary(folder: Path, metrics: Metrics) -> None:
    lines = ["", *aligned(findings(metrics))]
    for paragraph in (_error_by_time(metrics), wrapped([*(metrics.get("notes") or []), *payback(metrics)])):
        lines += ["", *paragraph] if paragraph else []
    lines += ["", *aligned([("Run folder", str(folder)), ("Dashboard", tensorboard_command(folder))])]
    print("\n".join(lines), flush=True)


def tensorboard_command(folder: Path) -> str:
    """With the program's whole path if opnet runs from an environment that is not activated."""
    program = "tensorboard"
    if not shutil.which(program):
        program = str(Path(sys.executable).with_name(program))
    return shlex.join([program, "--logdir", str(folder.absolute())])


def findings(metrics: Metrics) -> list[tuple[str, str, str]]:
    """Each result as (name, value, remark)."""
    rows = [("Interpolation error", percent(metrics.get("interpolation")), _spread(metrics, "interpolation"))]
    if metrics.get("extrapolation") is not None or metrics.get("record_end") is not None:
        beyond = percent(metrics.get("extrapolation"))
        rows.append(("Error beyond the record", beyond, _spread(metrics, "extrapolation")))
    plain = max(metrics.get("interpolation") or 0, metrics.get("extrapolation") or 0)
    if (metrics.get("centered") or 0) > 2 * plain:
        rows.append(("Centered error", percent(metrics["centered"]), "relative to the truth less its mean"))
    rows += physical_errors(metrics)[:OUTPUTS_SHOWN]
    if metrics.get("residual") is None:
        rows.append(("Residual", NOT_MEASURED, ""))
    else:
        rows.append(("Residual", f"{metrics['residual']:.2e}", "of the scaled equations, on unseen inputs"))
    rows += [
        (f"Fitted {name}", f"{value:.6g}", "") for name, value in (metrics.get("constants") or {}).items()
    ]
    if metrics.get("train_seconds") is not None:
        steps = metrics.get("steps") or 0
        rows.append(("Training", duration(metrics["train_seconds"]), f"{steps:,} steps" if steps > 1 else ""))
    return rows


def physical_errors(metrics: Metrics) -> list[tuple[str, str, str]]:
    """Each output's errors in its own units, beside the range of its true values."""
    rows = []
    for name, own in (metrics.get("physical") or {}).items():
        rms, largest = (math.inf if own[key] is None else own[key] for key in ("rms_error", "max_error"))
        low, high = own["range"]
        remark = f"largest {largest:.3g}, where {name} ranges from {low:.5g} to {high:.5g}"
        rows.append((f"RMS error of {name}", f"{rms:.3g}", remark))
    return rows


def payback(metrics: Metrics) -> list[str]:
    """How many queries repay the training, if there is a solver to compare with."""
    training, solver, query = (metrics.get(f"{part}_seconds") for part in ("train", "solver", "query"))
    if training is None or solver is None or query is None:
        return []
    times = f"in a batch, a case takes {duration(query)}, against the reference solver's {duration(solver)}"
    if query > CLEARLY_FASTER * solver:
        return [f"No number of queries repays the training: {times}."]
    if solver < CLEARLY_FASTER * query:
        return [f"The solver is about as fast, so training may never be repaid: {times}."]
    queries = float(f"{math.ceil(training / (solver - query)):.1g}")
    return [
        f"Training is repaid after about {queries:,.0f} {'query' if queries == 1 else 'queries'}: {times}."
    ]


def _spread(metrics: Metrics, key: str) -> str:
    spread = (metrics.get("spread") or {}).get(key)
    if not spread or spread["median"] == spread["worst"]:
        return ""
    return f"median case {percent(spread['median'])}, worst {percent(spread['worst'])}"


def _error_by_time(metrics: Metrics) -> list[str]:
    """A few evenly spread times, first and last included, with a bar where the record ends."""
    curve, end = metrics.get("by_time"), metrics.get("record_end")
    if not curve or not curve["t"]:
        return []
    last = len(curve["t"]) - 1
    shown = sorted({round(last * index / (TIMES_SHOWN - 1)) for index in range(TIMES_SHOWN)})
    columns = [
        (f"{curve['t'][i]:.3g}", percent(curve["mean"][i]), percent(curve["median"][i])) for i in shown
    ]
    title = f"Error by time, {yardstick(curve)}"
    recorded = len(shown) if end is None else sum(curve["t"][i] <= end for i in shown)
    if recorded < len(shown):
        columns.insert(recorded, ("|", "|", "|"))
        title += f" (the record ends at t = {end:.4g})"
    return [title, *aligned(list(zip(("  t", "  mean", "  median"), *columns, strict=True)))]
