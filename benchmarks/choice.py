"""Whether `auto` picks well on small stored sets, and whether unseen cases keep the bound of `op.error`.

    python -m benchmarks choice [FOLDER]          made-up laws, and the real sets in FOLDER of one file each

`auto` runs beside each of its own closed-form branches, and beside plain ridge and kernel regression. Every
case of a real set is a test case once, in five turns.
"""

import argparse
import contextlib
import io
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.special import erfc
from scipy.stats import spearmanr

import opnet
from benchmarks.data import (
    SETS,
    Arrays,
    Set,
    error,
    errors_and_bounds,
    kernel,
    plain_inputs,
    ridge,
    roles,
    rows,
    split,
)
from opnet.report.figures.worker import FigureWorker

X = np.linspace(0, 1, 48)
BRANCHES, TURNS, TEST_CASES = ("linear", "polynomial", "kernel"), 5, 500
MADE_UP = Set("", "", "p", ("u",), ("x",))
#: Each law's ranges, its answer over X, and the noise on that.
LAWS = {
    "fin": ([(0.5, 8), (0.01, 2), (20, 90)], lambda m, b, t: t * _fin(m * (1 - X), b) / _fin(m, b), 0),
    "resonance": ([(0.3, 0.8), (0.1, 0.6)], lambda w, z: 1 / np.hypot(1 - (X / w) ** 2, 2 * z * X / w), 0),
    "plume": ([(0.01, 0.2), (0.2, 0.8), (1, 5)], lambda d, v, c: c * erfc((X - v) / np.sqrt(d)), 0),
    "five loads": ([(0.02, 0.3), *[(-1, 1)] * 5], lambda k, *loads: 1 + _diffused(k, loads), 0),
    "idle inputs": ([(1, 4), *[(0, 1)] * 7], lambda a, b, *_: np.sin(a * X + b), 0),
    "saturation": ([(0.05, 1), (1, 3), (1, 4)], lambda k, v, n: v * X**n / (k**n + X**n), 0.03),
    "yield": ([(0.5, 3), (0.2, 1), (0, 0.3)], lambda e, y, h: np.minimum(e * X, y + h * X), 0),
}


def _fin(length: np.ndarray, biot: np.ndarray) -> np.ndarray:
    return np.cosh(length) + biot * np.sinh(length)


def _diffused(rate: np.ndarray, loads: tuple[np.ndarray, ...]) -> np.ndarray:
    return sum(load * np.exp(-rate * n**2) * np.sin(np.pi * n * X) for n, load in enumerate(loads, start=1))


def drawn(law: str, count: int, generator: np.random.Generator) -> Arrays:
    ranges, answer, noise = LAWS[law]
    parameters = generator.uniform(*np.array(ranges).T, (count, len(ranges)))
    values = answer(*parameters.T[..., None])
    return {"p": parameters, "u": values + noise * generator.normal(size=values.shape), "x": X}


def measured(train: Arrays, test: Arrays, data: Set, *overrides: str) -> tuple[np.ndarray, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(f"{scratch}/train.npz", **train)
        np.savez(f"{scratch}/test.npz", **test)
        files = [f"data.{part}={scratch}/{part}.npz" for part in ("train", "test")]
        with mock.patch.object(FigureWorker, "paint"), contextlib.redirect_stdout(io.StringIO()):
            opnet.train(["problem=dataset", f"hydra.run.dir={scratch}/run", *files, *roles(data), *overrides])
        return errors_and_bounds(f"{scratch}/run", test, data)


def row(name: str, data: Set, turns: list[tuple[Arrays, Arrays]]) -> str:
    own, plain = [], []
    missed, bounds = zip(*(measured(train, test, data) for train, test in turns), strict=True)
    for branch in BRANCHES:
        own.append(np.mean([measured(*turn, data, f"model.branch={branch}")[0].mean() for turn in turns]))
    for train, test in turns:
        x, asked = plain_inputs(train[data.input], test[data.input])
        pairs = [(rows(train[output]), rows(test[output])) for output in data.outputs]
        plain.append([[error(fit(x, y, asked), true) for y, true in pairs] for fit in (ridge, kernel)])
    auto, bound = np.mean([turn.mean() for turn in missed]), "too few cases | "
    worst, limits = np.concatenate(missed, axis=1).max(0), np.concatenate(bounds)
    if not np.isnan(limits).any():
        bound = f"{np.mean(worst <= limits):.1%} | {spearmanr(worst, limits).statistic:.2f}"
    ratios = f"{auto / min(own):.2f} | {auto / np.mean(plain, axis=(0, 2)).min():.2g}"
    return f"| {name} | {len(turns[0][0][data.input])} | {100 * auto:.2g}% | {ratios} | {bound} |"


def table(folder: Path | None, counts: list[int], seed: int) -> Iterator[str]:
    yield "| Set | Cases | Error | Over its best branch | Over plain fits | Keep the bound | Correlation |"
    yield "|---|---|---|---|---|---|---|"
    for name, data in SETS.items():
        if folder and (folder / name).is_dir() and isinstance(data.test, slice):
            turns = [split(folder / name, replace(data, test=slice(k, None, TURNS))) for k in range(TURNS)]
            yield row(name, data, turns)
    for law in LAWS:
        for count in counts:
            generator = np.random.default_rng([seed, count])
            yield row(law, MADE_UP, [(drawn(law, count, generator), drawn(law, TEST_CASES, generator))])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?", help=f"holds any of {', '.join(SETS)}")
    parser.add_argument("--cases", type=int, nargs="*", default=[15, 40, 120], help="of each made-up law")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for line in table(arguments.folder, arguments.cases, arguments.seed):
        print(line, flush=True)
