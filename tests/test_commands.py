"""The command line and `opnet.train`, as a user meets them."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from omegaconf import OmegaConf
from typer.testing import CliRunner

import opnet
from opnet.cli import app
from opnet.errors import UserError
from opnet.launch.folders import reserved
from opnet.runs.lock import resume_command

TINY = ["problem=conduction", "loss=data", "steps=4"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Hydra points the root logger at the output of a sweep, which is closed once that is over.
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_help_and_list_import_nothing_heavy():
    code = (
        "import sys; from opnet.cli import app\n"
        "for words in (['--help'], ['train', '--help'], ['list']): app(words, standalone_mode=False)\n"
        "print({'torch', 'hydra', 'numpy'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "resume" in output and "separable" in output and output.endswith("set()\n")


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ("train stpes=3", "'steps'"),
        ("train --mulitrun", "'--multirun'"),
        ("train --steps=3", "no dashes: steps=3"),
        ("train --steps 200 p=4", "no dashes: steps=200"),
        ("train --p 32", "no dashes: p=32"),
        ("train --confg-dir mine", "'--config-dir'"),
        ("resume nowhere --steps 200", "steps=N"),
        ("train --config-dir nowhere", "nowhere"),
        ("train problem=conduction device=cuda:99", "cuda:99"),
        ("train -m p=8,many", "'many'"),
        ("train -m p=4,8 hydra.sweep.subdir=same", "its own folder"),
        ("train -m w_phys=interval(0,1)", "optuna"),
        ("train -m hydra/sweeper=optuna p=interval(8,64)", "whole number"),
        ("train -m p=2,3 hydra.sweeper.max_batch_size=0", "hydra.sweeper"),
        ("train -m seed=range(1000000000000)", "10,000"),
        ("train -m seed=shuffle(range(1000000000000))", "10,000"),
        ("train -m w_phys=sort(range(1,0,-1e-12))", "10,000"),
        ("train -m w_phys=range(0,1,0)", "10,000"),
        ("train -m seed=range(2000) loss=glob(*)", "10,000"),
        ("train -m hydra/sweeper=optuna seed=0,1 hydra.sweeper.n_trials=1000000000", "10,000"),
        ("train -m hydra/sweeper=optuna hydra/sweeper/sampler=grid seed=int(interval(0,4e9))", "10,000"),
        ("train hydra/launcher=joblb", "'joblib'"),
        ("check problem=wav", "'wave'"),
        ("resume nowhere", "nowhere"),
        ("resume nowhere p=3", "steps=N"),
        ("resume nowhere steps=0", "between"),
        ("report nowhere", "nowhere"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(arguments, told, tmp_path):
    result = cli(*arguments.split())
    assert result.exit_code == 2
    assert told in result.stderr and len(result.stderr.splitlines()) <= 4
    assert not list(tmp_path.iterdir())


def test_planning_is_announced_before_it_can_be_slow_or_fail():
    for command in ("check", "train"):
        assert cli(command, "device=cuda:99").stderr.startswith("Planning and solving...\nError")


def test_flags_may_stand_between_overrides():
    result = cli("train", "p=7", "--cfg", "job", "problem=heat")
    config = yaml.safe_load(result.stdout)
    assert (config["p"], config["problem"]["name"]) == (7, "heat")


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--hydra-help", "--multirun"),
        ("--info defaults", "loss/auto"),
        ("-c hydra --resolve", "outputs/wave/"),
    ],
)
def test_hydra_answers_its_flags(flags, shown):
    result = cli("train", *flags.split())
    assert result.exit_code == 0 and shown in result.stdout


def test_folders_named_after_the_same_second_differ():
    place = OmegaConf.create({"dir": "outputs/${now:same}"})
    cli("train", "--cfg", "job")  # Hydra registers `now` when it starts.
    with reserved(place) as first, reserved(place) as second:
        assert first != second and first.is_dir() and second.is_dir()


def test_python_trains_again_and_again_and_never_overwrites(tmp_path):
    first = opnet.train(TINY)
    second = opnet.train([*TINY, "hydra.run.dir=my run (2)"])
    assert (first.path.parent, second.path) == (tmp_path / "outputs/conduction", tmp_path / "my run (2)")
    assert first.metrics["validation"] == second.metrics["validation"]
    assert not [*tmp_path.rglob("*.log"), *tmp_path.rglob(".hydra")]
    before = (second.path / "checkpoint.pt").read_bytes()
    with pytest.raises(UserError, match="already holds"):
        opnet.train([*TINY, "seed=1", "hydra.run.dir=my run (2)"])
    assert (second.path / "checkpoint.pt").read_bytes() == before


def test_a_run_finishes_though_nobody_reads_its_output(tmp_path):
    closed, pipe = os.pipe()
    os.close(closed)
    command = [sys.executable, "-m", "opnet", "train", *TINY, "hydra.run.dir=run"]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with os.fdopen(pipe, "wb") as output:
        assert subprocess.run(command, stdout=output, stderr=output, env=buffered).returncode == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["status"] == "finished"


def test_an_inaccurate_run_exits_with_1_alone_and_in_a_sweep_and_python_gets_it(tmp_path):
    generator = np.random.default_rng(0)
    np.savez("d.npz", a=generator.uniform(size=60), x=np.arange(8.0), u=generator.normal(size=(60, 8)))
    noise = ["problem=dataset", "data.train=d.npz", "data.inputs=[a]", "data.outputs=[u]"]
    result = cli("train", *noise, "hydra.run.dir=run")
    assert result.exit_code == 1 and "\nInaccurate: " in result.stdout
    assert cli("resume", "run").exit_code == 1
    assert opnet.train(noise).metrics["status"] == "inaccurate"

    result = cli("train", "-m", *noise, "hydra.sweep.dir=sweep")
    (row,) = (line.split() for line in result.stdout.splitlines() if line.startswith("0 "))
    assert result.exit_code == 1 and row[-1] == "inaccurate" and 90 < float(row[1].rstrip("%")) < 120
    assert (tmp_path / "sweep/0/figures/prediction.png").exists()


def test_the_printed_resume_command_works_from_any_shell(tmp_path):
    result = subprocess.run(
        resume_command(Path("no run")),
        shell=True,
        cwd="/",
        env=os.environ | {"PATH": ""},
        capture_output=True,
    )
    assert result.returncode == 2 and f"{tmp_path}/no run is not a run".encode() in result.stderr


def test_every_command_works_on_a_run(tmp_path):
    np.savez("new.npz", T_bc=[30.0, 70.0])
    for arguments in (
        f"check {' '.join(TINY)}",
        f"train {' '.join(TINY)} hydra.run.dir=run",
        "resume run steps=6",
        "evaluate run",
        "predict run new.npz -o answer.npz --grid x=0:1:5 --allow-outside",
        "report run",
    ):
        result = cli(*arguments.split())
        assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "run/metrics.json").read_text())["steps"] == 6
    assert (tmp_path / "run/report.html").exists()
    direct = opnet.load("run").predict({"T_bc": np.array([30.0, 70.0])}, grid={"x": np.linspace(0, 1, 5)})
    np.testing.assert_allclose(np.load("answer.npz")["T"], direct["T"], rtol=1e-5)
