"""opnet beside neuraloperator's FNO, on the same files and cores. It needs the `peers` extra.

    python -m benchmarks fourier [SET ...] [--darcy FOLDER]    the time to the peer's final error
    python -m benchmarks fourier --size                        ten times the cases, and the points

FOLDER has neuraloperator's darcy_train_16.pt, darcy_test_16.pt and darcy_test_32.pt. opnet's steps are
doubled until it is as good as the peer, and that run is shown. The peer's clock counts its training loop.
opnet's also counts reading the files, choosing a model and testing it, but no figures.
"""

import argparse
import contextlib
import importlib
import io
import resource
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from scipy import fft, signal

import opnet
from benchmarks import measure, trajectories
from benchmarks.peers import apart
from opnet.report.figures.worker import FigureWorker

SETS, STEPS = ["darcy", *trajectories.SETS], [100 * 2**k for k in range(6)]


class Files(NamedTuple):
    """Errors are those on each of the `tests`."""

    train: Path
    tests: list[Path]
    input: str
    output: str
    settings: list[str]

    def read(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        arrays = torch.load(path) if path.suffix == ".pt" else np.load(path)
        return tuple(np.asarray(arrays[name], dtype=np.float32) for name in (self.input, self.output))


def by_peer(files: Files, epochs: int, seed: int) -> dict:
    peer = importlib.import_module("benchmarks.peers.with_neuraloperator")
    torch.set_flush_denormal(True)  # as opnet does for itself
    torch.manual_seed(seed)
    inputs, outputs = map(torch.from_numpy, files.read(files.train))
    with measured() as cost:
        answer = peer.train(inputs, outputs, epochs)
    return cost | {"errors": errors(files, lambda given: answer(torch.from_numpy(given)).numpy())}


def by_opnet(files: Files, steps: int | None, seed: int) -> dict:
    settings = ["problem=dataset", f"data.train={files.train}", f"data.test={files.tests[0]}", f"seed={seed}"]
    settings += [f"data.inputs={files.input}", f"data.outputs={files.output}", *files.settings]
    settings += [f"steps={steps}"] if steps else []
    importlib.import_module("opnet.runs.pipeline")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        with (
            mock.patch.object(FigureWorker, "paint"),
            mock.patch.object(FigureWorker, "start"),
            measured() as cost,
        ):
            run = opnet.train([*settings, f"hydra.run.dir={folder}/run"])
        found = errors(files, lambda given: measure.answer(run.path, {files.input: given})[0][files.output])
    return cost | {"errors": found}


@contextlib.contextmanager
def measured():
    cost, wall, processor = {}, time.perf_counter(), time.process_time()
    yield cost
    cost["seconds"], cost["processor"] = time.perf_counter() - wall, time.process_time() - processor
    cost["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def errors(files: Files, answer) -> list[float]:
    return [measure.case_errors(answer(given), truth).mean() for given, truth in map(files.read, files.tests)]


def print_run(name: str, tool: str, run: dict, remark: str = "") -> None:
    found = ", ".join(f"{100 * error:.3g}%" for error in run["errors"])
    times = (f"{run[clock]:.1f} s" for clock in ("seconds", "processor"))
    measure.print_row(name, tool, found, *times, f"{run['peak']:.0f} MB", remark)


def of_trajectories(train: Path, test: Path) -> Files:
    coords = ",".join(axis for axis in "txy" if axis in np.load(test))
    return Files(train, [test], "u0", "u", [f"data.coords=[{coords}]", "model=stepper"])


def race(name: str, arguments: argparse.Namespace) -> None:
    if name == "darcy":
        tests = [arguments.darcy / f"darcy_test_{side}.pt" for side in (16, 32)]
        files = Files(arguments.darcy / "darcy_train_16.pt", tests, "x", "y", ["model=fno"])
    else:
        files = of_trajectories(*trajectories.write(name, arguments.out, arguments.seed))
    theirs = apart(by_peer, files, arguments.epochs, arguments.seed)
    print_run(name, f"neuraloperator, {arguments.epochs} epochs", theirs)
    for steps in STEPS:
        ours = apart(by_opnet, files, steps, arguments.seed)
        if reached := ours["errors"][0] <= theirs["errors"][0]:
            break
    share = f"{ours['seconds'] / theirs['seconds']:.2f} of the time" if reached else "not reached"
    print_run(name, f"opnet, {steps} steps", ours, share)


def sized(name: str, cases: int, points: int, out: Path) -> Files:
    """Burgers' trajectories, or the potential of a saturating charge in a grounded square."""
    if name == "burgers":
        arrays = trajectories.burgers(cases + trajectories.TEST_CASES, 0)
        arrays |= {key: signal.resample(arrays[key], points, axis=-1) for key in ("u0", "u")}
        arrays["x"] = np.arange(points) / points
    else:
        side = round(points**0.5)
        amplitudes = np.random.default_rng(0).standard_normal((cases + trajectories.TEST_CASES, 5, 5))
        charge = fft.idctn(amplitudes, s=(side, side), axes=(1, 2), norm="forward") / 8
        squares = np.add.outer(*[np.arange(1, side + 1) ** 2] * 2)
        arrays = {"u0": charge, "u": fft.idstn(fft.dstn(np.tanh(charge), axes=(1, 2)) / squares, axes=(1, 2))}
    train, test = (out / f"{name}_{cases}_{points}_{part}.npz" for part in ("train", "test"))
    for path, own in [(train, slice(cases)), (test, slice(cases, None))]:
        np.savez(path, **arrays | {key: arrays[key][own].astype(np.float32) for key in ("u0", "u")})
    return (
        of_trajectories(train, test) if name == "burgers" else Files(train, [test], "u0", "u", ["model=fno"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sets", nargs="*", help=f"any of {', '.join(SETS)}; with --size, potential or burgers"
    )
    parser.add_argument("--darcy", type=Path, metavar="FOLDER")
    parser.add_argument("--size", action="store_true")
    parser.add_argument("--epochs", type=int, default=20, help="for the peer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("outputs/fourier"), help="where the sets are made")
    arguments = parser.parse_args()
    if "darcy" in arguments.sets and not arguments.darcy:
        parser.error("darcy needs --darcy FOLDER")
    arguments.out.mkdir(parents=True, exist_ok=True)
    measure.print_head("Set", "Tool", "Error", "Time", "Processor time", "Peak memory", "")
    if not arguments.size:
        for name in arguments.sets or [name for name in SETS if arguments.darcy or name != "darcy"]:
            race(name, arguments)
        return
    for name in arguments.sets or ["potential", "burgers"]:
        cases, points = (240, 128) if name == "burgers" else (1000, 256)
        for size in [(cases, points), (10 * cases, points), (cases, 10 * points)]:
            files = apart(sized, name, *size, arguments.out)
            label = "{}, {:,} cases of {:,} points".format(name, *size)
            print_run(label, "opnet", apart(by_opnet, files, None, arguments.seed))
