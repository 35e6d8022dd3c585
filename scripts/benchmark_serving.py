"""How fast a trained operator answers, and whether it knows when not to.

    python scripts/benchmark_serving.py speed [--runs DIR]
    python scripts/benchmark_serving.py trust [--runs DIR] [PROBLEM ...]

DIR holds a finished run for each problem, as DIR/<problem>; any that is missing is trained first.
"""

import argparse
import contextlib
import io
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import textbook
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

import opnet
from opnet.errors import UserError
from opnet.fields import Points
from opnet.model.chunks import count_cases
from opnet.report.metrics import answer
from opnet.report.wording import aligned, duration, percent
from opnet.runs.coverage import NOISE
from opnet.runs.folder import StoredRun, read_metrics
from opnet.runs.refusals import cases_outside
from opnet.runs.residuals import problem_of
from opnet.runs.surrogate import Surrogate
from opnet.solvers.reference import Reference

PROBLEMS = Path(__file__).parent.parent / "conf" / "problem"
FAMILY_CASES = 10_000


def finished(runs: Path, problem: str) -> Surrogate:
    if not (runs / problem).exists():
        with contextlib.redirect_stdout(io.StringIO()):
            opnet.train([f"problem={problem}", f"hydra.run.dir={runs / problem}"])
    return opnet.load(runs / problem)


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
        evaluation = "met" if own <= target * theirs else "MISSED"
        rows.append(
            [name, duration(own), baseline, duration(theirs), f"{own / theirs:.2f}", str(target), evaluation]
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


def true_errors(run: StoredRun, inputs: Mapping[str, Tensor]) -> list[float]:
    """Each case's error against the reference solution, over all that the run answers for."""
    problem, domain = problem_of(run), dict(run.signature.domain)
    reference = Reference.named_in(run.config["problem"], problem)
    if run.plan["record_end"] is not None and not run.plan["physics"]:
        domain["t"] = [domain["t"][0], run.plan["record_end"]]
    count = 50 if len(domain) < 3 else 16
    points = Points(tuple(textbook.midpoints(*ends, count) for ends in domain.values()), grid=True)

    def of(cases: Tensor) -> list[float]:
        own = {name: values[cases] for name, values in inputs.items()}
        try:
            truth = reference.solve(problem.through(own), points)
        except UserError:
            # An answer that the reference cannot check counts as wrong.
            return [math.inf] if len(cases) == 1 else [error for case in cases for error in of(case[None])]
        found = answer(run.operator, own, points)
        by_output = [size_of(found[name] - values) / size_of(values) for name, values in truth.items()]
        return torch.stack(by_output).mean(0).flatten().tolist()

    return [
        error for cases in torch.arange(count_cases(inputs)).split(32) if len(cases) for error in of(cases)
    ]


def trust(run: StoredRun, each: int) -> dict[str, float]:
    """How many inputs of the family are refused, and how many from outside are answered wrongly."""
    problem = problem_of(run)
    with torch.random.fork_rng(devices=[]):
        generator = torch.manual_seed(20_240_607)
        clean = problem.draw(FAMILY_CASES, generator).sensors
        noisy = {name: v + NOISE * size_of(v) * torch.randn_like(v) for name, v in clean.items()}
        outside = {name: torch.cat(list(strangers(values[:each]))) for name, values in clean.items()}
    answered = ~cases_outside(run, outside)
    found = true_errors(run, {name: values[answered] for name, values in outside.items()})
    metrics = read_metrics(run.path)
    allowed = max(10 * metrics["interpolation"], 0.05)
    return {
        "family refused": int(cases_outside(run, clean).sum()),
        "noisy refused": int(cases_outside(run, noisy).sum()),
        "outside": len(answered),
        "answered": len(found),
        "wrongly": sum(not error <= allowed for error in found),
        "worst": max(found, default=0.0),
        "allowed": allowed,
    }


def trust_row(problem: str, run: StoredRun, each: int) -> dict[str, str]:
    found = trust(run, each)
    most_wrong = 0 if run.plan["affine"] else 0.01 * found["outside"]
    met = not found["family refused"] + found["noisy refused"] and found["wrongly"] <= most_wrong
    cells = {name: str(value) if isinstance(value, int) else percent(value) for name, value in found.items()}
    return {"problem": problem, **cells, "target": "met" if met else "MISSED"}


def main() -> None:
    built_in = sorted(file.stem for file in PROBLEMS.glob("*.yaml") if "equations:" in file.read_text())
    parser = argparse.ArgumentParser(description="Measure op.predict: its speed, or its refusals.")
    parser.add_argument("what", choices=["speed", "trust"])
    parser.add_argument("problems", nargs="*", default=built_in, help="for trust; every built-in by default")
    parser.add_argument("--runs", type=Path, default=Path("outputs/serving"))
    parser.add_argument("--each", type=int, default=300, help="outside inputs of each of the seven kinds")
    arguments = parser.parse_intermixed_args()
    if arguments.what == "speed":
        table = speed(finished(arguments.runs, "wave"))
    else:
        rows = [trust_row(p, finished(arguments.runs, p).run, arguments.each) for p in arguments.problems]
        table = [list(rows[0]), *(list(row.values()) for row in rows)]
    print("\n".join(aligned(table)))


if __name__ == "__main__":
    main()
