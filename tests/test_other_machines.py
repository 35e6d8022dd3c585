"""What Windows, clusters and GPUs do differently, with their behaviour simulated."""

import errno
import io
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from serving_runs import STRING, cli, train

import opnet.cli
from opnet import files
from opnet.errors import RunFailed, UserError
from opnet.fit import distributed
from opnet.fit.loop import Loop
from opnet.planning import devices
from opnet.report.wording import shell_command
from opnet.runs.lock import InUse, locked


def test_auto_passes_over_a_gpu_that_the_wheel_has_no_kernels_for(monkeypatch):
    monkeypatch.setattr(devices, "accelerators", lambda: ["cuda"])
    monkeypatch.setattr(
        torch, "ones", mock.Mock(side_effect=RuntimeError("no kernel image is available\nmore"))
    )
    assert devices.find_device(None) == (
        torch.device("cpu"),
        "this build of PyTorch cannot run on cuda (no kernel image is available)",
    )
    with pytest.raises(UserError, match=r"no kernel image.*device=cpu"):
        devices.find_device("cuda")


def test_training_has_full_precision_and_leaves_the_callers_settings_and_generators(tmp_path, request):
    matmul, convolution, seen = torch.backends.cuda.matmul, torch.backends.cudnn.conv, set()
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    advance, state = Loop.advance, torch.get_rng_state()

    def watched(loop):
        seen.update([matmul.fp32_precision, convolution.fp32_precision])
        return advance(loop)

    with (
        torch.no_grad(),
        mock.patch.object(Loop, "advance", watched),
        mock.patch("torch.cuda.manual_seed_all") as reseed,
    ):
        train(tmp_path / "run", *STRING, "steps=2")
    assert seen == {"ieee"} and matmul.fp32_precision == convolution.fp32_precision == "tf32"
    assert not reseed.called and torch.equal(state, torch.get_rng_state())


@pytest.fixture
def second_of_two_ranks(monkeypatch):
    ranks = {"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "RANK": 1, "LOCAL_RANK": 1}
    for name, value in ranks.items():
        monkeypatch.setenv(name, str(value))
    calls = mock.Mock()
    monkeypatch.setattr("torch.cuda.set_device", calls.set_device)
    monkeypatch.setattr("torch.distributed.init_process_group", calls.join)
    monkeypatch.setattr("torch.distributed.destroy_process_group", lambda: None)
    return calls.mock_calls


@pytest.mark.parametrize(
    ("gpus", "device", "expected"),
    [
        (2, "auto", [mock.call.set_device(1), mock.call.join("cpu:gloo,cuda:nccl")]),
        (1, "cpu", [mock.call.join("gloo")]),
        (0, "auto", [mock.call.join("gloo")]),
    ],
)
def test_each_rank_takes_its_own_gpu_or_the_cpu(gpus, device, expected, second_of_two_ranks):
    with mock.patch("torch.cuda.device_count", lambda: gpus), distributed.joined(device):
        assert second_of_two_ranks == expected


@pytest.mark.parametrize(("gpus", "device", "cause"), [(1, "auto", "1 for 2"), (2, "cuda:0", "cannot share")])
def test_two_ranks_are_never_put_on_one_gpu(gpus, device, cause, second_of_two_ranks):
    with (
        mock.patch("torch.cuda.device_count", lambda: gpus),
        pytest.raises(UserError, match=cause),
        distributed.joined(device),
    ):
        pass


@pytest.mark.parametrize(("refusals", "content"), [(2, b"new"), (100, b"old")])
def test_a_refused_rename_is_tried_again_and_loses_nothing(refusals, content, tmp_path, monkeypatch):
    (path := tmp_path / "checkpoint").write_bytes(b"old")
    left, rename = iter(range(refusals)), Path.replace

    def refusing(source, target):
        if next(left, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr("time.sleep", lambda _: None)
    try:
        files.write_atomically(path, b"new")
    except RunFailed as failure:
        assert "Access is denied" in str(failure) and content == b"old"
    assert path.read_bytes() == content


def test_printed_commands_have_the_quotes_of_the_users_shell(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    monkeypatch.setattr(sys, "platform", "win32")
    assert shell_command("opnet", r"C:\runs\a", r"C:\my runs") == r'opnet C:\runs\a "C:\my runs"'


def test_a_greek_name_survives_output_that_cannot_spell_it(tmp_path):
    name = "\N{GREEK SMALL LETTER SIGMA}"
    text = f"domain: {{t: [0, 1]}}\noutputs: [{name}]\nequations: ['{name}_t = -{name}', '{name}(0) = 1']"
    (file := tmp_path / "decay.yaml").write_text(text, encoding="utf-8")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="cp1252")) as redirected:
        assert train(tmp_path / "run", f"problem={file}").metrics["status"] == "finished"
    assert rb"the error of \u03c3 is" in redirected.buffer.getvalue()


@pytest.mark.parametrize(("command", "expanded"), [("train", False), ("check", False), ("resume", True)])
def test_windows_does_not_take_a_deleted_key_for_a_home_folder(command, expanded, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["opnet", command, "~seed"])
    with mock.patch.object(opnet.cli, "app") as app:
        opnet.cli.main()
    assert app.call_args.kwargs["windows_expand_args"] is expanded


@pytest.mark.skipif(sys.platform == "win32", reason="It has no flock.")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_still_admits_one_writer(code, tmp_path):
    with mock.patch("fcntl.flock", side_effect=OSError(code, "no locks")):
        with locked(tmp_path), pytest.raises(InUse, match="Another process"), locked(tmp_path):
            pass
        with locked(tmp_path):
            pass


def test_a_search_keeps_its_study_in_sqlite(tmp_path):
    optuna = pytest.importorskip("optuna")
    storage = f"sqlite:///{tmp_path / 'study.db'}"
    search = ["n_trials=1", f"storage={storage}", "study_name=widths"]
    result = cli(
        *("train", "-m", *STRING, "steps=2", "p=int(interval(16,20))", "hydra/sweeper=optuna"),
        *(f"hydra.sweeper.{setting}" for setting in search),
        f"hydra.sweep.dir={tmp_path / 'sweep'}",
    )
    assert result.exit_code == 0, result.output
    assert 16 <= optuna.load_study("widths", storage).best_params["p"] <= 20
