"""How fast a trained operator answers, and whether it knows when not to.

    python -m benchmarks serving speed [--runs DIR]
    python -m benchmarks serving trust [--runs DIR] [PROBLEM ...]

DIR holds a finished run for each problem, as DIR/<problem>; any that is missing is trained first.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks import textbook
from benchmarks.trial import Trial, built_in, finished, outside, size_of
from opnet.report.wording import aligned, duration, percent
from opnet.runs.refusals import Outside
from opnet.runs.surrogate import Surrogate

FAMILY_CASES = 10_000
#: The sensor noise that the manual promises to accept, as a share of a case's size.
NOISE = 0.01
#: No input from outside the family may be answered with a larger error.
ALLOWED = 0.05


def medians(calls: list[Callable[[], object]], rounds: int, repeats: int = 1) -> list[float]:
    """Seconds a call. The calls take turns, so that a busy machine slows them alike."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, seconds, strict=True):
            time.sleep(0.2)  # NumPy's and PyTorch's threads spin for a while, and would slow each other
            for _ in range(repeats):
                began = time.perf_counter()
                call()
                own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in seconds]


def speed(op: Surrogate) -> list[list[str]]:
    model, one, points = textbook.string_forward()
    grid = {"x": np.linspace(0, 1, 128), "t": np.linspace(0, 0.5, 32)}
    many = textbook.string(10_000, True)[0].numpy()
    p = op.run.operator.trunk_of["u"].size
    left, right = torch.randn(len(many), p), torch.randn(p, len(points))
    with torch.no_grad():
        single = medians([lambda: op.predict({"a": many[:1]}, grid), lambda: model(one, points)], 20, 20)
    bulk = [lambda: op.predict({"a": many}, grid), lambda: left @ right, lambda: left.numpy() @ right.numpy()]
    ours, in_torch, in_numpy = medians(bulk, 9)
    rows = [["128x32 grid", "op.predict", "compared with", "", "ratio", "target", ""]]
    for name, own, baseline, theirs, target in (
        ("1 case", single[0], "the textbook model", single[1], 0.2),
        ("10,000 cases", ours, f"a bare product, p = {p}, in PyTorch", in_torch, 1.5),
        ("10,000 cases", ours, "the same in NumPy", in_numpy, 1.5),
    ):
        verdict = "met" if own <= target * theirs else "MISSED"
        rows.append(
            [name, duration(own), baseline, duration(theirs), f"{own / theirs:.2f}", str(target), verdict]
        )
    return rows


def refused(op: Surrogate, inputs: Mapping[str, Tensor]) -> Tensor:
    mask = torch.zeros(len(next(iter(inputs.values()))), dtype=torch.bool)
    try:
        op.predict(inputs, grid={name: ends[:1] for name, ends in op.domain.items()})
    except Outside as refusal:
        mask[list(refusal.cases)] = True
    return mask


def trust(op: Surrogate, each: int) -> dict[str, float]:
    """How many inputs of the family are refused, and how many from outside are answered wrongly."""
    trial = Trial(op)
    with torch.random.fork_rng(devices=[]):
        generator = torch.manual_seed(20_240_607)
        clean = trial.problem.draw(FAMILY_CASES, generator).sensors
        # Sensor noise is allowed for in functions only.
        noisy = {
            name: v + NOISE * size_of(v) * torch.randn_like(v) if v.ndim > 1 else v
            for name, v in clean.items()
        }
        strange = outside(trial.problem, clean, each)
    answered, found = ~refused(op, strange), []
    for cases in filter(len, answered.nonzero()[:, 0].split(32)):
        some = {name: values[cases] for name, values in strange.items()}
        errors = trial.true_errors(some, op.predict(some, trial.grid, allow_outside=True))
        found += errors.nan_to_num(math.inf).tolist()  # An answer that cannot be checked counts as wrong.
    return {
        "family refused": int(refused(op, clean).sum()),
        "noisy refused": int(refused(op, noisy).sum()),
        "outside": len(answered),
        "answered": len(found),
        "wrongly": sum(not error <= ALLOWED for error in found),
        "worst": max(found, default=0.0),
    }


def trust_row(problem: str, op: Surrogate, each: int) -> dict[str, str]:
    found = trust(op, each)
    met = not found["family refused"] + found["noisy refused"] + found["wrongly"]
    cells = {name: str(value) if isinstance(value, int) else percent(value) for name, value in found.items()}
    return {"problem": problem, **cells, "target": "met" if met else "MISSED"}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure op.predict: its speed, or its refusals.")
    parser.add_argument("what", choices=["speed", "trust"])
    parser.add_argument(
        "problems", nargs="*", default=built_in(), help="for trust; every built-in by default"
    )
    parser.add_argument("--runs", type=Path, default=Path("outputs/serving"))
    parser.add_argument("--each", type=int, default=1430, help="outside inputs of each of the seven kinds")
    arguments = parser.parse_intermixed_args()
    if arguments.what == "speed":
        table = speed(finished(arguments.runs, "wave"))
    else:
        rows = [trust_row(p, finished(arguments.runs, p), arguments.each) for p in arguments.problems]
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
    print("\n".join(aligned(table)))
