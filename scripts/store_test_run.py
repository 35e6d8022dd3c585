"""Add a tiny run to tests/stored_runs, which every later version must open and answer from.

python scripts/store_test_run.py format2_string problem=wave loss=hybrid steps=20 data.cases=12

Give files by relative paths, since the run keeps its overrides.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import opnet
from opnet.data.cases import Observations
from opnet.fields import Points
from opnet.report.records import write_metrics
from opnet.runs import folder as files

STORE = Path(__file__).parent.parent / "tests" / "stored_runs"
#: Cases on a mesh would take megabytes.
MOST_ON_AN_AXIS = 12


def thinned(cases: Observations) -> Observations:
    if not cases.points.grid:
        return cases
    kept = [slice(None, None, -(-count // MOST_ON_AN_AXIS)) for count in cases.points.shape]
    points = Points(tuple(axis[some] for axis, some in zip(cases.points.coords, kept, strict=True)), True)
    return replace(cases, points=points, values={name: own[:, *kept] for name, own in cases.values.items()})


def store(target: Path, overrides: list[str]) -> None:
    overrides = [*overrides, "data.test_cases=2", "device=cpu"]
    with tempfile.TemporaryDirectory() as scratch:
        made = opnet.train([*overrides, f"hydra.run.dir={scratch}"]).path
        target.mkdir(parents=True)
        shutil.copy(made / files.CHECKPOINT, target)
        cases = replace(files.open_cases(made), notes=[])  # They name the files by their whole paths.
        solved = {
            split: thinned(own) for split in ("validation", "test", "edges") if (own := getattr(cases, split))
        }
        files.save_cases(target, cases if files.read_metrics(made)["steps"] else replace(cases, **solved))
        config, metrics = files.read_config(made), files.read_metrics(made)
    # The folders of the run, its problem file and its data are paths of this machine.
    config["problem"].pop("folder", None)
    if config["data"]["train"]:
        config["data"]["train"] = Path(config["data"]["train"]).name
    files.write_config(target, config | {"overrides": overrides})
    write_metrics(target, metrics | {"overrides": overrides})

    op, generator = opnet.load(target), np.random.default_rng(0)
    inputs = {name: values[:2].numpy() for name, values in files.open_cases(target).test.inputs.items()}
    points = {name: generator.uniform(*ends, 20) for name, ends in op.domain.items()}
    answers = op.predict(inputs, points=points, allow_outside=True)
    np.savez(target / "expected.npz", **inputs, **points, **answers)
    print(f"Stored {target}: {sum(file.stat().st_size for file in target.iterdir()) / 1000:.0f} kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a tiny run and keep it for the tests.")
    parser.add_argument("name", help="the new folder's name")
    parser.add_argument("overrides", nargs="*", help="as for opnet train")
    arguments = parser.parse_args()
    if (STORE / arguments.name).exists():
        parser.error(f"{arguments.name} is stored already, and a stored run never changes")
    store(STORE / arguments.name, arguments.overrides)
