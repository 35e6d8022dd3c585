"""Add a tiny run to tests/stored_runs, which every later version must open and answer from.

python scripts/store_test_run.py format1_string problem=wave loss=hybrid
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

import opnet
from opnet.report.records import write_metrics
from opnet.runs import folder as files

STORE = Path(__file__).parent.parent / "tests" / "stored_runs"
TINY = ["steps=20", "data.cases=12", "data.test_cases=2", "data.points=16", "device=cpu"]


def store(target: Path, overrides: list[str]) -> None:
    given = {override.partition("=")[0] for override in overrides}
    overrides = overrides + [override for override in TINY if override.partition("=")[0] not in given]
    with tempfile.TemporaryDirectory() as scratch:
        made = opnet.train([*overrides, f"hydra.run.dir={scratch}"]).path
        target.mkdir(parents=True)
        for name in (files.CHECKPOINT, files.CASES):
            shutil.copy(made / name, target)
        config, metrics = files.read_config(made), files.read_metrics(made)
    # The scratch folder and a problem file's own folder are paths of this machine.
    config["problem"].pop("folder", None)
    files.write_config(target, config | {"overrides": overrides})
    write_metrics(target, metrics | {"overrides": overrides})

    op, generator = opnet.load(target), np.random.default_rng(0)
    inputs = {name: values.numpy() for name, values in files.open_cases(target).test.inputs.items()}
    points = {name: generator.uniform(*ends, 20) for name, ends in op.domain.items()}
    answers = op.predict(inputs, points=points, allow_outside=True)
    np.savez(target / "expected.npz", **inputs, **points, **answers)
    print(f"Stored {target}: {sum(file.stat().st_size for file in target.iterdir()) / 1000:.0f} kB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a tiny run and keep it for the tests.")
    parser.add_argument("name", help="the new folder's name")
    parser.add_argument("overrides", nargs="*", help="as for opnet train, with a built-in problem")
    arguments = parser.parse_args()
    if (STORE / arguments.name).exists():
        parser.error(f"{arguments.name} is stored already, and a stored run never changes")
    store(STORE / arguments.name, arguments.overrides)
