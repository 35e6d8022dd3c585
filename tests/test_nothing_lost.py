"""A run outlives signals, a full disk and damage, and one from a stranger runs no code."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from serving_runs import STRING, cli, train
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import opnet
from opnet.errors import RunFailed, UserError
from opnet.fit.loop import Loop
from opnet.report.records import write_metrics
from opnet.runs import folder as files
from opnet.runs.archive import Damaged, read_archive, write_archive
from opnet.runs.lock import LOCK

JOB = [*STRING, "steps=120"]

# Checkpoints at step 40 and at step 80, and dies in the middle of the second.
KILLED = """
import os, signal
from pathlib import Path
from opnet.cli import app
from opnet.runs import training

def save(run, real=training.save):
    if run.training["step"] == 80:
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    if run.training["step"] % 40 == 0:
        real(run)

training.CHECKPOINT_SECONDS, training.save = 0, save
app()
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *JOB).path


@pytest.fixture
def copy(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken, tmp_path / "copy"))


def curves(folder):
    events = (
        event for path in folder.glob("*tfevents*") for event in LegacyEventFileLoader(str(path)).Load()
    )
    points = (
        (value.tag, event.step, value.simple_value) for event in events for value in event.summary.value
    )
    return sorted(point for point in points if point[0].startswith(("loss", "error", "learning")))


def assert_resumes_to(unbroken, folder):
    result = cli("resume", folder)
    assert result.exit_code == 0, result.output
    weights = [opnet.load(path).run.operator.state_dict() for path in (unbroken, folder)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert curves(folder) == curves(unbroken) != []


def test_a_killed_run_resumes_to_the_same_bits_and_curves(unbroken, tmp_path):
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-c", KILLED, "train", *JOB, f"hydra.run.dir={tmp_path}"]
    assert (
        subprocess.run(command, env=os.environ | threads, capture_output=True).returncode == -signal.SIGKILL
    )
    assert (
        files.open_run(tmp_path).training["step"] == 40 and max(step for _, step, _ in curves(tmp_path)) == 80
    )
    assert_resumes_to(unbroken, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_of_the_steps_made(number, unbroken, tmp_path, monkeypatch):
    def advance(loop, real=Loop.advance):
        if loop.step == 50:
            signal.raise_signal(number)
        return real(loop)

    monkeypatch.setattr(Loop, "advance", advance)
    result = cli("train", *JOB, f"hydra.run.dir={tmp_path}")
    assert result.exit_code == 1 and "opnet resume" in result.output
    assert files.read_metrics(tmp_path)["status"] == "interrupted"
    assert 50 < files.open_run(tmp_path).training["step"] < 120
    assert_resumes_to(unbroken, tmp_path)


def test_a_run_killed_before_its_first_checkpoint_starts_again(unbroken, tmp_path):
    shutil.copy(unbroken / files.CONFIG, tmp_path)
    assert_resumes_to(unbroken, tmp_path)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_damaged_checkpoint_is_named_and_the_one_before_takes_over(saved_again, unbroken, copy):
    if saved_again:
        files.save(files.open_run(copy))
    content = (copy / files.CHECKPOINT).read_bytes()
    (copy / files.CHECKPOINT).write_bytes(content[: len(content) // 2])
    result = cli("evaluate", copy)
    assert result.exit_code == 2 and "checkpoint.pt is damaged" in result.output and "resume" in result.output
    assert_resumes_to(unbroken, copy)
    for name in (files.CHECKPOINT, files.PREVIOUS):
        (copy / name).write_bytes(b"")
    assert "no good earlier checkpoint" in cli("resume", copy).output


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    path, weights = tmp_path / "file.pt", torch.arange(50.0)
    write_archive(path, {"weights": weights})
    content, noticed = path.read_bytes(), 0
    for place in range(len(content)):
        with path.open("r+b") as file:
            file.write(content[:place] + bytes([content[place] ^ 16]))
        try:
            assert torch.equal(read_archive(path)["weights"], weights)
        except Damaged:
            noticed += 1
    assert noticed > weights.nbytes


def test_a_full_disk_leaves_the_last_checkpoint(copy, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path.name: path.read_bytes() for path in copy.iterdir() if path.is_file()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunFailed, match="No space left"):
        files.save(files.open_run(copy))
    assert {path.name: path.read_bytes() for path in copy.iterdir() if path.is_file()} == before


def test_one_of_many_racing_runs_gets_the_folder(tmp_path):
    def claim(number):
        with files.claimed(tmp_path / "run", {"problem": number}):
            pass

    with ThreadPoolExecutor(8) as pool:
        claims = [pool.submit(claim, n) for n in range(8)]
    (winner,) = (n for n, claim in enumerate(claims) if not isinstance(claim.exception(), UserError))
    assert files.read_config(tmp_path / "run")["problem"] == winner


def test_a_run_that_is_training_can_be_asked_but_not_resumed(tmp_path, monkeypatch):
    attempts = []

    def advance(loop, real=Loop.advance):
        if loop.step == 1:
            attempts.extend([cli("resume", tmp_path), cli("evaluate", tmp_path)])
        return real(loop)

    monkeypatch.setattr(Loop, "advance", advance)
    assert train(tmp_path, *STRING, "steps=3").metrics["status"] == "finished"
    assert [attempt.exit_code for attempt in attempts] == [2, 0]
    assert "still training" in attempts[0].output


def test_using_a_run_writes_nothing_in_its_folder(copy, tmp_path):
    (copy / LOCK).unlink(missing_ok=True)
    before = {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))}
    np.savez(tmp_path / "new.npz", a=np.zeros((1, 128)))
    assert cli("predict", copy, tmp_path / "new.npz", "-o", tmp_path / "u.npz").exit_code == 0
    assert cli("evaluate", copy).exit_code == 0
    assert {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))} == before


def test_a_record_too_large_to_keep_is_generated_again_but_by_no_foreign_solver(tmp_path, monkeypatch):
    job = ["problem=conduction", "loss=data", "data.noise=0.05", "steps=4"]
    kept = train(tmp_path / "kept", *job).path
    monkeypatch.setattr(files, "MOST_STORED_BYTES", 0)
    large = train(tmp_path / "large", *job).path
    assert files.open_cases(large).train is None
    assert [cli("resume", path, "steps=8").exit_code for path in (kept, large)] == [0, 0]
    weights = [files.open_run(path).operator.state_dict() for path in (kept, large)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    config = files.read_config(large)
    config["problem"]["reference"] = "theirs.py:solve"
    files.write_config(large, config)
    assert "--trust" in cli("resume", large, "steps=9").output


def test_a_newer_format_is_refused(copy):
    torch.save(read_archive(copy / files.CHECKPOINT) | {"format": 99}, copy / files.CHECKPOINT)
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        opnet.load(copy)


def test_metrics_are_strict_json(tmp_path):
    write_metrics(tmp_path, {"a": [np.nan, np.float32(0.5)], "b": {"c": np.inf}})
    assert json.loads((tmp_path / files.METRICS).read_text()) == {"a": [None, 0.5], "b": {"c": None}}


class Pickled:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


@pytest.mark.parametrize("way", ["pickle", "class", "yaml", "reference", "optimizer"])
def test_a_strangers_run_runs_no_code(way, copy, tmp_path, monkeypatch):
    mark, content, config = tmp_path / "ran", read_archive(copy / files.CHECKPOINT), files.read_config(copy)
    (copy / "theirs.py").write_text(
        f"open({str(mark)!r}, 'w').close()\nfrom opnet.model.operator import Operator"
    )
    monkeypatch.syspath_prepend(copy)
    monkeypatch.delitem(sys.modules, "theirs", raising=False)
    if way == "pickle":
        content["training"] = Pickled(mark)
    elif way == "class":
        content["operator"]["_part"] = "theirs:Operator"
    elif way == "optimizer":
        content["plan"]["recipe"]["optimizer"] = "theirs.Operator"
    config["problem"] |= {"reference": "theirs.py:solve", "folder": str(copy)}
    torch.save(content, copy / files.CHECKPOINT)
    tag = f"more: !!python/object/apply:os.mkdir [{mark}]" if way == "yaml" else ""
    (copy / files.CONFIG).write_text(yaml.safe_dump(config, sort_keys=False) + tag)

    assert cli("evaluate", copy).exit_code == (0 if way in ("reference", "optimizer") else 2)
    assert cli("resume", copy, "steps=121").exit_code == (0 if way == "reference" else 2)
    assert not mark.exists()
    if way == "class":
        assert opnet.load(copy, trust=True).outputs == ["u"] and mark.exists()


@pytest.mark.parametrize("group", ["features", "model", "solver", "optimizer", "problem"])
def test_no_setting_of_a_strangers_run_names_code_that_runs(group, unbroken, tmp_path, monkeypatch):
    """One name may serve as a feature map and as a reference, and look like opnet's own as either."""
    monkeypatch.chdir(tmp_path)
    name, config = "opnet.model.features.py:solve", files.read_config(unbroken)
    Path("opnet.model.features.py").write_text("open('ran', 'w').close()")
    config["features" if group == "problem" else group]["_target_"] = name
    if group == "problem":
        config["problem"] |= {"reference": name, "folder": str(tmp_path)}
    files.write_config(tmp_path, config)
    assert "--trust" in cli("resume", tmp_path).output and not Path("ran").exists()


@pytest.mark.parametrize("file", ["theirs.py", "opnet.solvers.references.py"])
def test_starting_a_strangers_run_again_runs_no_solver_of_theirs(file, unbroken, tmp_path):
    mark, config = tmp_path / "ran", files.read_config(unbroken)
    (tmp_path / file).write_text(f"open({str(mark)!r}, 'w').close()")
    config["problem"] |= {"reference": f"{file}.solve", "folder": str(tmp_path)}
    files.write_config(tmp_path, config)
    assert cli("resume", tmp_path).exit_code == 2 and not mark.exists()
