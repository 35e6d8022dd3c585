"""What a run says when it ends."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opnet.report.wording import NOT_MEASURED, aligned, duration, percent, shell_command, wrapped, yardstick

Metrics = Mapping[str, Any]
Row = tuple[str, str, str]

TIMES_SHOWN, OUTPUTS_SHOWN = 6, 4
#: A solver's time for one case, in seconds, below which the timing is mostly overhead and chance.
QUICK_SOLVER = 0.01
#: From this ratio on, an error in the operator's own time hardly changes what a query saves.
CLEARLY_FASTER = 5


def print_summary(folder: Path, metrics: Metrics) -> None:
    paragraphs = [
        wrapped([verdict(metrics)]),
        aligned(findings(metrics)),
        _error_by_time(metrics),
        wrapped(notes(metrics)),
        whereabouts("Run folder", folder),
    ]
    print("", "\n\n".join("\n".join(lines) for lines in paragraphs if lines), sep="\n", flush=True)


def whereabouts(title: str, folder: Path) -> list[str]:
    dashboard = shell_command("tensorboard", "--logdir", str(folder.absolute()))
    return aligned([(title, str(folder)), ("Dashboard", dashboard)])


def verdict(metrics: Metrics) -> str:
    return str(metrics.get("verdict") or f"{str(metrics.get('status', 'unfinished')).capitalize()}.")


def findings(metrics: Metrics) -> list[Row]:
    """Each result as (name, value, remark)."""
    rows = _relative_errors(metrics)
    physical = metrics.get("physical") or {}
    rows += physical_errors({"physical": {name: physical[name] for name in shown_outputs(physical, metrics)}})
    for name, error in (metrics.get("quantities") or {}).items():
        rows.append((f"Error of {name}", percent(error), _spread(metrics, name, "quantity_spread")))
    if metrics.get("residual") is None:
        rows.append(("Residual", NOT_MEASURED, ""))
    else:
        rows.append(("Residual", f"{metrics['residual']:.2e}", "of the scaled equations, on unseen inputs"))
    if metrics.get("solver_error") is not None:
        rows.append(("Solver's own error", percent(metrics["solver_error"]), metrics.get("solver") or ""))
    rows += _unknowns(metrics)
    if metrics.get("train_seconds") is not None:
        steps = metrics.get("steps") or 0
        how = [metrics.get("route"), f"{steps:,} steps" if steps > 1 else None]
        rows.append(("Training", duration(metrics["train_seconds"]), ", ".join(filter(None, how))))
    return rows


def _relative_errors(metrics: Metrics) -> list[Row]:
    rows = [("Interpolation error", percent(metrics.get("interpolation")), _spread(metrics, "interpolation"))]
    if metrics.get("estimated") is not None:
        rows.append(("Estimated error", percent(metrics["estimated"]), "centered, from rough solutions"))
    if metrics.get("extrapolation") is not None or metrics.get("record_end") is not None:
        beyond = percent(metrics.get("extrapolation"))
        rows.append(("Error beyond the record", beyond, _spread(metrics, "extrapolation")))
    plain = max(metrics.get("interpolation") or 0, metrics.get("extrapolation") or 0)
    if (metrics.get("centered") or 0) > 2 * plain:
        rows.append(("Centered error", percent(metrics["centered"]), "relative to the truth less its mean"))
    outputs, worst = metrics.get("outputs") or {}, metrics.get("worst_output")
    if len(outputs) > 1 and worst in outputs:
        known = [(error, f"its {kind} error") for kind, error in outputs[worst].items() if error is not None]
        error, kind = max(known, default=(None, ""))
        rows.append((f"Worst output, {worst}", percent(error), kind))
    if metrics.get("edge_error") is not None:
        where = "the worst, on corners of the ranges, boundaries and thin layers"
        rows.append(("Error at the edges", percent(metrics["edge_error"]), where))
    return rows


def _unknowns(metrics: Metrics) -> list[Row]:
    rows, deviations = [], metrics.get("constants_std") or {}
    for name, value in (metrics.get("constants") or {}).items():
        remark = "" if deviations.get(name) is None else f"standard deviation {deviations[name]:.2g}"
        rows.append((f"Fitted {name}", f"{value:.6g}", remark))
    for name, table in (metrics.get("functions") or {}).items():
        title = f"Fitted {name}({', '.join(table['grid'])})"
        rows.append((title, "", f"ask for the fields {name} and {name}.std"))
    for key, data in (("misfits", "data.train"), ("test_misfits", "data.test")):
        for name, size in (metrics.get(key) or {}).items():
            rows.append((f"Misfit of {name}", f"{size:.3g}", f"RMS, between the equations and {data}"))
    return rows


def shown_outputs(names: Iterable[str], metrics: Metrics) -> list[str]:
    """The first few outputs, with the worst always among them."""
    physical = metrics.get("physical") or {}

    def share_of_range(name: str) -> float:
        error, (low, high) = physical[name]["rms_error"], physical[name]["range"]
        return math.inf if error is None else error / (high - low or abs(high) or 1)

    # Runs of version 0.1.0 do not name their worst output.
    worst, listed = metrics.get("worst_output") or max(physical, key=share_of_range, default=""), list(names)
    if worst in listed[OUTPUTS_SHOWN:]:
        return [*listed[: OUTPUTS_SHOWN - 1], worst]
    return listed[:OUTPUTS_SHOWN]


def physical_errors(metrics: Metrics) -> list[Row]:
    """Each output's errors in its own units, beside the range of its true values."""
    rows = []
    for name, own in (metrics.get("physical") or {}).items():
        rms, largest = (math.inf if own[key] is None else own[key] for key in ("rms_error", "max_error"))
        low, high = own["range"]
        remark = f"largest {largest:.3g}, where {name} ranges from {low:.5g} to {high:.5g}"
        rows.append((f"RMS error of {name}", f"{rms:.3g}", remark))
    return rows


def notes(metrics: Metrics) -> list[str]:
    lines = list(metrics.get("notes") or [])
    if len(candidates := metrics.get("candidates") or {}) > 1:
        tried = ", ".join(f"{name} {percent(error)}" for name, error in candidates.items())
        lines.append(f"Validation errors of the candidates tried: {tried}.")
    return lines + payback(metrics)


def payback(metrics: Metrics) -> list[str]:
    """How many queries repay the training, if the run is of use and there is a solver to compare with."""
    training, solver, query = (metrics.get(f"{part}_seconds") for part in ("train", "solver", "query"))
    if metrics.get("status") != "finished" or training is None or solver is None or query is None:
        return []
    if solver < QUICK_SOLVER:
        return [f"The solver takes under {duration(QUICK_SOLVER)} a case, so the operator saves little time."]
    times = f"in a batch, a case takes {duration(query)}, against the solver's {duration(solver)}"
    if solver < CLEARLY_FASTER * query:
        return [f"The operator is not much faster than the solver, so training may never be repaid: {times}."]
    queries = float(f"{math.ceil(training / (solver - query)):.1g}")
    return [
        f"Training is repaid after about {queries:,.0f} {'query' if queries == 1 else 'queries'}: {times}."
    ]


def _spread(metrics: Metrics, key: str, table: str = "spread") -> str:
    spread = (metrics.get(table) or {}).get(key)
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
