"""Sweeps, their launchers and torchrun, on real jobs of a few steps."""

import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from serving_runs import cli, train

from opnet.config.options import CONF
from opnet.report.progress import ProgressDisplay
from opnet.runs.folder import open_run
from opnet.runs.lock import locked

TINY = ["problem=conduction", "loss=data", "model=deeponet", "optimizer=adam", "steps=4"]

# Slurm sends this signal to a job that it pre-empts. Here it comes once, in the middle of training.
PRE_EMPTED_ADAM = """
import pathlib, signal, torch

class Adam(torch.optim.Adam):
    def step(self):
        if not (mark := pathlib.Path("pre-empted")).exists():
            mark.touch()
            signal.raise_signal(signal.SIGUSR2)
        return super().step()
"""

COUNTING_ADAM = """
import json, pathlib, psutil, torch
from threadpoolctl import threadpool_info

class Adam(torch.optim.Adam):
    def step(self):
        threads = [torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())]
        use = {"threads": threads, "children": len(psutil.Process().children())}
        pathlib.Path("use.json").write_text(json.dumps(use))
        return super().step()
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Hydra points the root logger at the output of the command, which is closed once that is over.
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my sweep"


def sweep(*overrides):
    return cli("train", *TINY, "-m", *overrides, "hydra.sweep.dir=my sweep")


def metrics(folder):
    return {file.parent.name: json.loads(file.read_text()) for file in folder.glob("*/metrics.json")}


def statuses(folder):
    return {name: figures["status"] for name, figures in metrics(folder).items()}


def same_weights(first, second):
    weights = [open_run(path, trust=True).operator.state_dict() for path in (first, second)]
    return all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])


def test_a_failed_job_stops_no_other_and_a_sweep_is_never_overwritten(folder, tmp_path):
    (tmp_path / "bad rod.yaml").write_text("domain: {x: [0, 1]}\noutputs: [T]\nequations: [T_xx = heat]\n")
    result = sweep("problem=bad rod.yaml,conduction")
    assert result.exit_code == 1
    assert statuses(folder) == {"0": "failed", "1": "finished"}
    assert "heat" in metrics(folder)["0"]["error"]
    table = [line.split() for line in result.stdout.splitlines() if line.startswith(("0 ", "1 "))]
    assert [(row[0], row[-1]) for row in table] == [("1", "finished"), ("0", "failed")]

    before = metrics(folder)
    again = sweep("p=2,3")
    assert again.exit_code == 2 and "already holds" in again.stderr
    assert metrics(folder) == before


def test_a_sweep_whose_jobs_are_all_refused_is_the_users_mistake(folder):
    assert sweep("p=2,3", "device=cuda:99").exit_code == 2
    assert not folder.exists()


def test_resume_finishes_what_a_signal_left_undone(folder, monkeypatch):
    def terminate_the_second_job(*_):
        if (folder / "1").exists():
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(ProgressDisplay, "update", terminate_the_second_job)
        result = sweep("steps=30", "seed=0,1,2")
    assert result.exit_code == 1 and "opnet resume" in result.stderr
    assert statuses(folder) == {"0": "finished", "1": "interrupted"}

    first = (folder / "0/metrics.json").stat().st_mtime_ns
    moved = folder.rename(folder.with_name("moved"))
    with locked(moved):
        assert "still training" in cli("resume", "moved").stderr
    with locked(moved / "2"):  # A cluster's job outlives the command that sent it.
        assert cli("resume", "moved").exit_code == 1 and "2" not in statuses(moved)
    assert cli("resume", "moved").exit_code == 0
    assert statuses(moved) == dict.fromkeys("012", "finished")
    assert (moved / "0/metrics.json").stat().st_mtime_ns == first
    assert same_weights(moved / "1", train("alone", *TINY, "steps=30", "seed=1").path)


def test_a_strangers_sweep_runs_no_code_and_writes_nowhere_else(folder, tmp_path):
    (tmp_path / "solver.py").write_text("open('ran', 'w')\n")
    problem = yaml.safe_load((CONF / "problem/conduction.yaml").read_text())
    problem |= {"reference": "solver.py:solve", "folder": str(tmp_path)}
    folder.mkdir()
    for name, told in (("../outside", "outside the sweep"), ("0", "--trust")):
        job = {"name": name, "overrides": [], "config": {"problem": problem}}
        (folder / "sweep.json").write_text(json.dumps({"jobs": [job]}))
        result = cli("resume", str(folder))
        assert result.exit_code == 2 and told in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my sweep", "solver.py"]


@pytest.mark.parametrize("name", ["multirun.yaml", "optimization_results.yaml", "0/log.txt", "notes/log.txt"])
def test_a_sweep_in_the_users_folder_neither_replaces_nor_removes_their_files(name, folder):
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("mine")
    before = set(folder.rglob("*"))
    result = sweep("p=2,3", "device=cuda:99")
    assert result.exit_code == 2 and ("cuda:99" if "notes" in name else "there already") in result.stderr
    assert set(folder.rglob("*")) == before and (folder / name).read_text() == "mine"


def test_a_sweep_is_not_resumed_on_other_data(folder, tmp_path):
    def save(factor):
        a, x = np.linspace(1, 2, 30)[:, None], np.linspace(0, 1, 5)
        np.savez(tmp_path / "d.npz", a=a, x=x, u=factor * a * x)

    save(1)
    stored = ["problem=dataset", "data.train=d.npz", "data.inputs=[a]", "data.outputs=[u]"]
    assert cli("train", "-m", *stored, "seed=0,1", "hydra.sweep.dir=my sweep").exit_code == 0
    shutil.rmtree(folder / "1")
    save(2)
    result = cli("resume", folder)
    assert result.exit_code == 2 and "d.npz has changed" in result.stderr and not (folder / "1").exists()
    save(1)
    assert cli("resume", folder).exit_code == 0 and statuses(folder) == dict.fromkeys("01", "finished")


def test_resume_leaves_an_inaccurate_job_and_with_more_steps_renews_the_report(folder):
    assert sweep("seed=0,1").exit_code == 0
    assert sorted(file.parent.name for file in folder.rglob("*tfevents*")) == ["seed=0", "seed=1"]
    judged = json.dumps(metrics(folder)["0"] | {"status": "inaccurate"})
    (folder / "0/metrics.json").write_text(judged)
    assert cli("resume", folder).exit_code == 1 and (folder / "0/metrics.json").read_text() == judged

    cli("report", folder)
    assert "steps=4" in (folder / "report.html").read_text()
    assert cli("resume", folder, "steps=6").exit_code == 0
    assert "steps=6" in (folder / "report.html").read_text()
    assert len(list(folder.rglob("*tfevents*"))) == 2


def test_optuna_minimises_validation_error_and_outlives_a_failure(folder):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    assert sweep(*search, "device=cuda:99,cpu").exit_code == 1
    assert sorted(statuses(folder).values()) == ["failed", "finished"]
    best = min(job["validation"] for job in metrics(folder).values() if job["status"] == "finished")
    assert yaml.safe_load((folder / "optimization_results.yaml").read_text())["best_value"] == best


def test_a_joblib_job_keeps_to_its_cores_and_equals_a_run_made_alone(folder, tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    import joblib
    from joblib.externals.loky import get_reusable_executor

    (tmp_path / "counting.py").write_text(COUNTING_ADAM)
    monkeypatch.syspath_prepend(tmp_path)
    for library in ("OMP", "MKL", "OPENBLAS"):
        monkeypatch.delenv(f"{library}_NUM_THREADS", raising=False)
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    result = sweep("device=cuda:99,cpu", "optimizer._target_=counting.Adam", *launcher)
    get_reusable_executor().shutdown()
    assert result.exit_code == 1 and statuses(folder) == {"0": "failed", "1": "finished"}
    assert "step 4/4" in (folder / "1/log.txt").read_text() and (folder / "1/figures/prediction.png").exists()
    use = json.loads((tmp_path / "use.json").read_text())
    assert len(use["threads"]) > 1 and max(use["threads"]) <= max(1, joblib.cpu_count() // 2)
    assert use["children"] == 0
    assert same_weights(folder / "1", train("alone", *TINY).path)


def test_a_pre_empted_submitit_job_carries_on(folder, tmp_path, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (tmp_path / "interrupting.py").write_text(PRE_EMPTED_ADAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = sweep("optimizer._target_=interrupting.Adam", "hydra/launcher=submitit_local")
    assert result.exit_code == 0, result.output
    assert "preempted" in "".join(log.read_text() for log in folder.glob(".submitit/*/*.err"))
    assert same_weights(folder / "0", train("alone", *TINY).path)


def test_two_processes_under_torchrun_make_the_one_run_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, "-m", *torchrun, "-m", "opnet", "train", *TINY, "dtype=float64"]
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=300)
    [shared] = tmp_path.glob("outputs/*/*")
    # Each process had half of the cases, so the mean of their gradients is the gradient of all.
    alone = train("alone", *TINY, "dtype=float64").path
    torch.testing.assert_close(*(open_run(path).operator.state_dict() for path in (shared, alone)))
