"""Large tables are worked through in pieces, and work that cannot fit is refused."""

import numpy as np
import psutil
import pytest
import torch
from serving_runs import train
from torch.utils._python_dispatch import TorchDispatchMode

import opnet
from opnet import memory
from opnet.errors import UserError


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "held"),
    [
        ("0::/job/step/task", "job", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/job/step/task", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_on_an_enclosing_cgroup_counts(tmp_path, monkeypatch, membership, folder, limit_file, held):
    (tmp_path / folder / "step").mkdir(parents=True)
    (tmp_path / folder / "step" / limit_file).write_text("max\n")
    (tmp_path / folder / limit_file).write_text("90000000\n")
    (tmp_path / folder / "memory.stat").write_text(f"file 70000000\n{held} 20000000\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.free_memory() == 70_000_000


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux limits the address space.")
def test_a_limit_on_the_address_space_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 200_000_000, before[1]))
    try:
        memory.require_memory(1e8, "A small table")
        with pytest.raises(UserError, match=r"A table would take 0\.3 GB of memory, and 0\.2 GB is free"):
            memory.require_memory(3e8, "A table")
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


class LargestTensor(TorchDispatchMode):
    """The most entries of any result that PyTorch had to find memory for."""

    entries = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        found = operation(*args, **kwargs or {})
        if isinstance(found, torch.Tensor):
            given = [own.untyped_storage().data_ptr() for own in args if isinstance(own, torch.Tensor)]
            if found.untyped_storage().data_ptr() not in given:
                self.entries = max(self.entries, found.numel())
        return found


def trained_on(folder, a, u):
    np.savez(folder / "cases.npz", a=a.astype("f"), u=u.astype("f"), x=np.linspace(0, 1, u.shape[1]))
    data = f"data.train={folder / 'cases.npz'}", "data.inputs=[a]", "data.outputs=[u]", "data.coords=[x]"
    return train(folder / "run", "problem=dataset", *data)


def waves(weights, points):
    return weights @ np.sin(np.outer([2, 5, 9], np.linspace(0, 1, points)))


def test_training_makes_nothing_as_large_as_the_stored_outputs(tmp_path):
    weights = np.random.default_rng(0).normal(size=(3000, 3))
    with LargestTensor() as largest:
        run = trained_on(tmp_path, weights, u := waves(weights, 4096))
    assert run.metrics["status"] == "finished"
    assert 0 < largest.entries < u.size / 2


def test_bounds_on_errors_make_nothing_as_large_as_the_inputs(tmp_path):
    weights = np.random.default_rng(0).uniform(-1, 1, size=(2000, 3))
    a = waves(weights, 4096).astype("f")
    op = opnet.load(trained_on(tmp_path, a[:200], waves(weights[:200], 16)).path)
    with LargestTensor() as largest:
        bounds = op.error({"a": a})
    assert bounds[-3:] == pytest.approx(op.error({"a": a[-3:]}), rel=0.01)
    assert 0 < largest.entries < a.size / 2
