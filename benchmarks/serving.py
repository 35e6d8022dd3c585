"""How fast a trained operator answers, and whether it knows when not to.

    python -m benchmarks serving speed [--runs DIR]
    python -m benchmarks serving trust [--runs DIR] [PROBLEM ...]

DIR holds a finished run for each problem, as DIR/<problem>; any that is missing is trained first.
"""

import argparse
import contextlib
import io
import math
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

import opnet
from benchmarks import textbook
from opnet.errors import UserError
from opnet.fields import Points
from opnet.problem.problem import Problem, read_problem
from opnet.report.wording import aligned, duration, percent
from opnet.runs.refusals import Outside
from opnet.runs.surrogate import Surrogate
from opnet.solvers.reference import call_reference

PROBLEMS = Path(__file__).parent.parent / "conf" / "problem"
FAMILY_CASES = 10_000
#: The sensor noise that the manual promises to accept, as a share of a case's size.
NOISE = 0.01
#: No input from outside the family may be answered with a larger error.
ALLOWED = 0.05


def built_in() -> list[str]:
    return sorted(file.stem for file in PROBLEMS.glob("*.yaml") if "equations:" in file.read_text())


def finished(runs: Path, problem: str) -> Surrogate:
    """`problem` is a built-in's name, or a file."""
    if not (folder := runs / Path(problem).stem).exists():
        with contextlib.redirect_stdout(io.StringIO()):
            opnet.train([f"problem={problem}", f"hydra.run.dir={folder}"])
    return opnet.load(folder)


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


def size_of(values: Tensor) -> Tensor:
    """Each case's root mean square, shaped to broadcast against the cases."""
    return values.reshape(len(values), -1).square().mean(1).sqrt().view(-1, *[1] * (values.ndim - 1))


def strangers(family: Tensor) -> Iterator[Tensor]:
    """Inputs from outside a family: five times its amplitude, and steps, spikes and rougher fields.

    Each shape comes alone, and added to a member of the family at 0.3% to 100% of that member's size.
    """
    yield 5 * family
    if family.ndim == 1:
        return
    count, shape = len(family), family.shape[1:]

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty_like(size_of(family)).uniform_(low, high)

    axes = torch.meshgrid(*(torch.linspace(0, 1, length) for length in shape), indexing="ij")
    steps = math.prod((axis > uniform(0.05, 0.9)).double() for axis in axes)
    squares = sum((axis - uniform(0, 1)) ** 2 for axis in axes)
    spikes = torch.exp(-squares / (1 / min(shape) + uniform(0, 0.1)) ** 2)
    widths = uniform(0.005, 0.08).flatten().tolist()
    rough = [gaussian_filter(torch.randn(shape).double().numpy(), [w * n for n in shape]) for w in widths]
    for odd in (steps, spikes, torch.from_numpy(np.stack(rough))):
        odd = odd * size_of(family) / size_of(odd) * torch.randn(count).sign().view_as(size_of(odd))
        yield odd
        yield family + odd * 10 ** uniform(-2.5, 0)


def refused(op: Surrogate, inputs: Mapping[str, Tensor]) -> Tensor:
    mask = torch.zeros(len(next(iter(inputs.values()))), dtype=torch.bool)
    try:
        op.predict(inputs, grid={name: ends[:1] for name, ends in op.domain.items()})
    except Outside as refusal:
        mask[list(refusal.cases)] = True
    return mask


def true_errors(op: Surrogate, problem: Problem, inputs: Mapping[str, Tensor]) -> list[float]:
    """Each case's error against the reference solution, over all that the run answers for."""
    reference, domain = pkgutil.resolve_name(problem.reference), dict(op.domain)
    if op.run.plan["record_end"] is not None and not op.run.plan["physics"]:
        domain["t"] = [domain["t"][0], op.run.plan["record_end"]]
    grid = {name: textbook.midpoints(*ends, 50 if len(domain) < 3 else 16) for name, ends in domain.items()}
    points = Points(tuple(grid.values()), grid=True)

    def of(cases: Tensor) -> list[float]:
        own = {name: values[cases] for name, values in inputs.items()}
        try:
            truth = call_reference(reference, problem, problem.through(own), points)
        except UserError:
            # An answer that the reference cannot check counts as wrong.
            return [math.inf] if len(cases) == 1 else [error for case in cases for error in of(case[None])]
        found = op.predict(own, grid=grid, allow_outside=True)
        by_output = [size_of(found[name] - values) / size_of(values) for name, values in truth.items()]
        return torch.stack(by_output).mean(0).flatten().tolist()

    batches = torch.arange(len(next(iter(inputs.values())))).split(32)
    return [error for cases in batches if len(cases) for error in of(cases)]


def trust(op: Surrogate, each: int) -> dict[str, float]:
    """How many inputs of the family are refused, and how many from outside are answered wrongly."""
    problem = read_problem(op.run.config["problem"])
    with torch.random.fork_rng(devices=[]):
        generator = torch.manual_seed(20_240_607)
        clean = problem.draw(FAMILY_CASES, generator).sensors
        # Sensor noise is allowed for in functions only.
        noisy = {
            name: v + NOISE * size_of(v) * torch.randn_like(v) if v.ndim > 1 else v
            for name, v in clean.items()
        }
        outside = {name: torch.cat(list(strangers(values[:each]))) for name, values in clean.items()}
    answered = ~refused(op, outside)
    found = true_errors(op, problem, {name: values[answered] for name, values in outside.items()})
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
    parser.add_argument("--each", type=int, default=300, help="outside inputs of each of the seven kinds")
    arguments = parser.parse_intermixed_args()
    if arguments.what == "speed":
        table = speed(finished(arguments.runs, "wave"))
    else:
        rows = [trust_row(p, finished(arguments.runs, p), arguments.each) for p in arguments.problems]
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
    print("\n".join(aligned(table)))
