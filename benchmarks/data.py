"""opnet on stored data, beside ridge, kernel regression and a plain DeepONet; and its growth with size.

    python -m benchmarks data FOLDER              the real sets whose subfolders are in FOLDER
    python -m benchmarks data --size              large sets: on a grid, with gaps, and in rows

Every method gets the same training and test cases. opnet runs as a whole command, with no settings. The
baselines share no code with it; they regress the values node by node.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.distance import cdist

from benchmarks.textbook import network
from opnet import load
from opnet.data import files
from opnet.errors import UserError


@dataclass(frozen=True)
class Set:
    """`test` is a second file, or the cases to hold out."""

    train: str
    test: str | slice
    input: str
    outputs: tuple[str, ...]
    coords: tuple[str, ...] = ()
    cases_last: tuple[str, ...] = ()


SETS = {
    "neuralop_darcy": Set("darcy_train_16.pt", "darcy_test_16.pt", "x", ("y",)),
    "uqpy_elastic": Set("linear_elastic_data.mat", slice(-10, None), "F", ("Ux", "Uy"), ("X",)),
    "smithers_airfoil": Set(
        ".", slice(2, None, 5), "params", ("snapshots_p_airfoil", "snapshots_wn_airfoil"), ("coords_airfoil",)
    ),
    "pina_holed_poisson": Set(
        "holed_poisson.pt", slice(2, None, 5), "mu", ("u",), ("x", "y"), ("x", "y", "u")
    ),
    "smithers_graetz": Set(".", slice(-40, None), "params", ("snapshots",), ("coords",)),
    "deepxde_antiderivative_aligned": Set(
        "antiderivative_aligned_train.npz", "antiderivative_aligned_test.npz", "X.0", ("y",), ("X.1",)
    ),
}
Arrays = dict[str, np.ndarray]


def split(folder: Path, data: Set) -> tuple[Arrays, Arrays]:
    def read(file: str) -> Arrays:
        stored = files.read(folder / file)
        names = (data.input, *data.outputs, *data.coords)
        return {name: stored[name].T if name in data.cases_last else stored[name] for name in names}

    arrays = read(data.train)
    if isinstance(data.test, str):
        return arrays, read(data.test)
    held = np.zeros(len(arrays[data.input]), dtype=bool)
    held[data.test] = True
    shared = set(data.coords) - set(data.cases_last)
    train, test = ({n: a if n in shared else a[cases] for n, a in arrays.items()} for cases in (~held, held))
    return train, test


def rows(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).astype(float)


def errors(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.linalg.norm(found - truth, axis=1) / np.linalg.norm(truth, axis=1)


def error(found: np.ndarray, truth: np.ndarray) -> float:
    return float(errors(found, truth).mean())


def plain_inputs(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centred, in one unit for a function, and in a unit each for a few parameters."""
    x, asked = rows(train), rows(test)
    unit = x.std(0) if x.shape[1] <= 16 else (x - x.mean(0)).std()
    return (x - x.mean(0)) / unit, (asked - x.mean(0)) / unit


def roles(data: Set) -> list[str]:
    names = {"inputs": [data.input], "outputs": data.outputs, "coords": data.coords}
    return [f"data.{role}=[{','.join(own)}]" for role, own in names.items() if own]


def regress(kernels: Iterable[tuple[np.ndarray, np.ndarray]], y: np.ndarray) -> np.ndarray:
    """The test answers of the (training, test) kernel matrices and ridge that do best on leave-one-out."""
    best, answer, mean = np.inf, y, y.mean(0)
    for inner, outer in kernels:
        # The constant term lets each left-out fit find its own mean.
        constant = inner.trace() / len(inner)
        values, vectors = np.linalg.eigh(inner + constant)
        rotated = vectors.T @ (y - mean)
        for ridge in np.logspace(-14, 0, 15) * values[-1]:
            inverse = 1 / (values.clip(0) + ridge)
            weights = vectors @ (inverse[:, None] * rotated)
            if (missed := error(y - weights / (vectors**2 @ inverse)[:, None], y)) < best:
                best, answer = missed, mean + (outer + constant) @ weights
    return answer


def ridge(x: np.ndarray, y: np.ndarray, asked: np.ndarray) -> np.ndarray:
    return regress([(x @ x.T, asked @ x.T)], y)


def kernel(x: np.ndarray, y: np.ndarray, asked: np.ndarray) -> np.ndarray:
    def matern(distances: np.ndarray) -> np.ndarray:
        return (1 + distances + distances**2 / 3) * np.exp(-distances)

    inner, outer = cdist(x, x), cdist(asked, x)
    lengths = np.median(inner) * 2.0 ** np.arange(-4, 7)
    return regress(((matern(inner / length), matern(outer / length)) for length in lengths), y)


def deeponet(x: np.ndarray, y: np.ndarray, asked: np.ndarray, points: np.ndarray, steps: int) -> np.ndarray:
    """Two tanh networks and their inner product, on standardised values, by full-batch Adam."""
    torch.manual_seed(0)
    points = (points - points.mean(0)) / points.std(0)
    inputs, values, new, at = (torch.tensor(a).float() for a in (x, (y - y.mean()) / y.std(), asked, points))
    branch, trunk = network(x.shape[1], 64, 64), network(points.shape[1], 64, 64)
    optimizer = torch.optim.Adam([*branch.parameters(), *trunk.parameters()], lr=1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, max(1, steps // 4), 0.5)
    for _ in range(steps):
        optimizer.zero_grad()
        (branch(inputs) @ trunk(at).T - values).square().mean().backward()
        optimizer.step()
        schedule.step()
    return (branch(new) @ trunk(at).T).detach().numpy() * y.std() + y.mean()


def nodes(train: Arrays, data: Set) -> np.ndarray:
    """(points, coordinates); where each case has its own, their mean."""
    if not data.coords:
        return np.indices(train[data.outputs[0]].shape[1:]).reshape(train[data.outputs[0]].ndim - 1, -1).T
    if data.cases_last:
        return np.stack([train[name].mean(0) for name in data.coords], axis=1)
    points = train[data.coords[0]]
    return points if len(points) > points.shape[1] else points.T


def errors_and_bounds(run: Path | str, test: Arrays, data: Set) -> tuple[np.ndarray, np.ndarray]:
    """The errors as (outputs, cases), and each case's bound from `op.error`, or NaN if the run has none."""
    op, inputs = load(run), {data.input: test[data.input]}
    points = {name: test[name] for name in data.coords} if data.cases_last else None
    found = op.predict(inputs, points=points, allow_outside=True)
    missed = np.stack([errors(rows(found[name]), rows(test[name])) for name in data.outputs])
    try:
        return missed, op.error(inputs)
    except UserError:
        return missed, np.full(missed.shape[1], np.nan)


def opnet(scratch: Path, overrides: list[str]) -> tuple[Path, float, float, int]:
    """The folder, the test error, the seconds and the peak bytes of one whole command."""
    run = Path(tempfile.mkdtemp(dir=scratch)) / "run"
    start = time.perf_counter()
    peak = peak_bytes(["-m", "opnet", "train", "problem=dataset", f"hydra.run.dir={run}", *overrides])
    seconds = time.perf_counter() - start
    return run, json.loads((run / "metrics.json").read_text())["interpolation"], seconds, peak


def peak_bytes(arguments: list[str]) -> int:
    # A child's peak starts at its parent's, so a small interpreter in between does the measuring.
    measure = (
        "import resource, subprocess, sys; "
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run([sys.executable, "-c", measure, *arguments], check=True, stdout=subprocess.PIPE)
    return int(done.stdout) * (1 if sys.platform == "darwin" else 1024)


def compare(folder: Path, scratch: Path, steps: int) -> None:
    present = {name: data for name, data in SETS.items() if (folder / name).is_dir()}
    if not present:
        sys.exit(f"{folder} has none of the subfolders {', '.join(SETS)}.")
    print(
        "| Set | opnet | Ridge | Kernel | Plain DeepONet | Over the better fit | Seconds | Keep the bound |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name, data in present.items():
        train, test = split(folder / name, data)
        np.savez(scratch / "train.npz", **train)
        np.savez(scratch / "test.npz", **test)
        paths = [f"data.{part}={scratch / part}.npz" for part in ("train", "test")]
        run, own, seconds, _ = opnet(scratch, [*roles(data), *paths])
        x, asked = plain_inputs(train[data.input], test[data.input])
        by_output = []
        for output in data.outputs:
            y = rows(train[output])
            answers = [
                ridge(x, y, asked),
                kernel(x, y, asked),
                deeponet(x, y, asked, nodes(train, data), steps),
            ]
            by_output.append([error(answer, rows(test[output])) for answer in answers])
        others = np.mean(by_output, axis=0)
        figures = " | ".join(f"{100 * value:.3g}%" for value in (own, *others))
        missed, bounds = errors_and_bounds(run, test, data)
        kept = f"{np.sum(missed.max(0) <= bounds)} of {len(bounds)}"
        print(f"| {name} | {figures} | {own / min(others[:2]):.2g} | {seconds:.1f} | {kept} |", flush=True)


def write_large(folder: Path, cases: int, layout: str) -> int:
    """A nonlinear map from 64 sensors to a 128 x 128 grid (16 x 16 in rows), as float32. Gives its bytes."""
    generator, modes = np.random.default_rng(0), np.arange(1, 9)
    weights = (generator.normal(size=(cases, 8)) / modes).astype("f")
    a = weights @ np.sin(np.pi * np.outer(modes, np.linspace(0, 1, 64))).astype("f")
    x = np.linspace(0, 1, 16 if layout == "rows" else 128)
    shapes = np.sin(np.pi * modes[:, None, None] * x[:, None]) * np.exp(-modes[:, None, None] * x)
    u = np.tanh(np.tensordot(weights, shapes.astype("f"), 1))
    arrays = {"a": a, "u": u, "x": x, "y": x}
    if layout == "gaps":
        u[generator.random(u.shape, dtype="f") < 0.2] = np.nan
    if layout == "rows":
        along, across = (np.tile(own.ravel(), cases) for own in np.meshgrid(x, x, indexing="ij"))
        arrays = {"a": a.repeat(u[0].size, axis=0), "u": u.ravel(), "x": along, "y": across}
    folder.mkdir()
    for name, values in arrays.items():
        np.save(folder / name, values)
    return sum(file.stat().st_size for file in folder.iterdir())


def size(scratch: Path) -> None:
    print("| Layout | Cases | Data, MB | Peak, MB | Less the libraries, over the data | Seconds | Error |")
    print("|---|---|---|---|---|---|---|")
    libraries = peak_bytes(["-c", "import opnet.runs.pipeline, opnet.cli, hydra, matplotlib.pyplot"])
    names = roles(Set("", "", "a", ("u",), ("x", "y")))
    for layout, cases in [("grid", 1000), ("grid", 10_000), ("gaps", 10_000), ("rows", 10_000)]:
        folder = scratch / f"{layout}{cases}"
        stored = write_large(folder, cases, layout)
        _, missed, seconds, peak = opnet(scratch, [f"data.train={folder}", *names])
        memory = f"{stored / 1e6:.0f} | {peak / 1e6:.0f} | {(peak - libraries) / stored:.2f}"
        print(f"| {layout} | {cases:,} | {memory} | {seconds:.1f} | {100 * missed:.3g}% |", flush=True)
    print(f"\nThe libraries alone take {libraries / 1e6:.0f} MB. Cores: {os.cpu_count()}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?", help=f"holds any of {', '.join(SETS)}")
    parser.add_argument("--size", action="store_true", help="measure time and peak memory on large data")
    parser.add_argument("--steps", type=int, default=2000, help="Adam steps of the plain DeepONet")
    arguments = parser.parse_args()
    if arguments.folder is None and not arguments.size:
        parser.error("give the folder of the real sets, or --size")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.folder is not None:
            compare(arguments.folder, Path(scratch), arguments.steps)
        if arguments.size:
            size(Path(scratch))
