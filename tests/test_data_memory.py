"""Work that cannot fit is refused, whichever limit it would meet."""

import psutil
import pytest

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
