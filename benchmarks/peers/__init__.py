"""opnet beside DeepXDE and the textbook recipe, on the same test cases. It needs the `peers` extra.

    python -m benchmarks peers [CONTEST ...] [--steps 20000] [--textbook-seconds 120] [--out DIR]

Each run has a process of its own, and they run one at a time. The clock counts training alone.
"""

import argparse
import contextlib
import importlib
import json
import math
import multiprocessing
import pickle
import resource
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers.contests import CONTESTS, OutOfTime, Race

EQUAL_STEPS = 500
RIVALS = {"opnet": "opnet", "deepxde": "DeepXDE", "textbook": "Textbook"}
#: DeepXDE's networks, functions and points for diffusion_reaction, with all conditions as penalties.
EQUAL_SETTINGS = (
    "model=deeponet model.branch=plain model.width=128 model.depth=3 model.branch_width=128 "
    "model.branch_depth=2 p=128 features=identity model.scaled=false constraint=soft optimizer=adam "
    f"loss.cases=50 loss.points=200 loss.face_points=20 steps={EQUAL_STEPS}"
)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepare(name: str, file: Path) -> None:
    file.write_bytes(
        pickle.dumps(importlib.import_module("benchmarks.peers.with_opnet").material_of(CONTESTS[name]))
    )


def compete(rival: str, name: str, file: Path, steps: int, seconds: float, equal: bool = False) -> dict:
    contest = CONTESTS[name]
    if equal:
        contest = replace(contest, overrides=f"{contest.overrides} {EQUAL_SETTINGS}", as_documented=True)
    torch.set_flush_denormal(True)  # as opnet does for itself
    material = pickle.loads(file.read_bytes())
    race = Race(material.test, steps, seconds)
    with contextlib.suppress(OutOfTime):
        importlib.import_module(f"benchmarks.peers.with_{rival}").train(contest, material, race)
    step_seconds = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(race.curve)] or [math.nan]
    return {
        "curve": race.curve,
        "step_ms": 1e3 * statistics.median(step_seconds[len(step_seconds) // 2 :]),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def seconds_to(curve: list, error: float) -> float:
    """When a curve fell below this error for good."""
    above = [number for number, (_, _, own) in enumerate(curve) if not own <= error]
    first = above[-1] + 1 if above else 0
    return curve[first][1] if first < len(curve) else math.inf


def report(name: str, runs: dict[str, dict]) -> None:
    _, their_seconds, their_error = runs["deepxde"]["curve"][-1]
    for rival, run in runs.items():
        steps, seconds, error = run["curve"][-1]
        reached = seconds_to(run["curve"], their_error)
        verdict = f"{reached:.2f} s, 1/{their_seconds / reached:.0f} " if rival == "opnet" else ""
        cells = [name, RIVALS[rival], steps, f"{seconds:.1f} s", f"{100 * error:.2g}%"]
        cells += [f"{run['step_ms']:.1f} ms", f"{run['peak_mb']:.0f} MB", verdict]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def plot(results: dict[str, dict], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3.2 * len(results), 3.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, squeeze=False)[0]
    for panel, (name, runs) in zip(panels, results.items(), strict=True):
        for rival, run in runs.items():
            _, seconds, errors = zip(*run["curve"], strict=True)
            panel.loglog(seconds, [100 * error for error in errors], label=RIVALS[rival])
        panel.set(title=name, xlabel="Seconds of training", xlim=(0.1, None), ylim=(None, 300))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("Test error, %")
    panels[0].legend()
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contests", nargs="*", default=list(CONTESTS), help=f"any of {', '.join(CONTESTS)}")
    parser.add_argument("--steps", type=int, default=20_000, help="for DeepXDE and the textbook recipe")
    parser.add_argument("--textbook-seconds", type=float, default=60, help="its full run takes far longer")
    parser.add_argument("--out", type=Path, default=Path("outputs/peers"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    print("| Problem | Tool | Steps | Training | Error | Step | Peak memory | To DeepXDE's error |")
    print("|---" * 8 + "|")
    results = {}
    for name in arguments.contests:
        apart(prepare, name, file := arguments.out / f"{name}.pickle")
        limits = dict.fromkeys(RIVALS, math.inf) | {"textbook": arguments.textbook_seconds}
        results[name] = {r: apart(compete, r, name, file, arguments.steps, limits[r]) for r in RIVALS}
        report(name, results[name])
    (arguments.out / "curves.json").write_text(json.dumps(results))
    plot(results, arguments.out / "peers.png")
    if "diffusion_reaction" in results:
        race = "diffusion_reaction", arguments.out / "diffusion_reaction.pickle", EQUAL_STEPS, math.inf
        ours, theirs = (apart(compete, rival, *race, True)["step_ms"] for rival in ("opnet", "deepxde"))
        print(
            f"\nEqual networks: opnet {ours:.2f} ms a step, ZCS {theirs:.2f} ms, ratio {theirs / ours:.2f}."
        )
