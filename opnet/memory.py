"""How much memory this process may still take, and refusing work that needs more."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from opnet.errors import UserError

CGROUP_MEMBERSHIP, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: For cgroups v2 and v1, by controller: the file of the limit, and the count of what cannot be reclaimed.
CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
#: Smaller requests are granted unasked, since finding out costs more than a small prediction does.
SMALL = 2**24


def free_memory() -> int:
    """In bytes: the least of the free RAM, and of what `ulimit -v` and every enclosing cgroup leave."""
    return max(0, min([psutil.virtual_memory().available, *_left_by_ulimit(), *_left_by_cgroups()]))


def require_memory(needed: float, what: str, remedy: str = "Make it smaller, or allow more memory.") -> None:
    if needed > SMALL and needed > (free := free_memory()):
        raise UserError(
            f"{what} would take {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {remedy}"
        )


def _left_by_ulimit() -> Iterator[int]:
    if psutil.LINUX:  # No other system enforces it.
        process = psutil.Process()
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms


def _left_by_cgroups() -> Iterator[int]:
    """A scheduler puts a job's limit on a group above the process's own, so each ancestor counts."""
    memberships = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for membership in memberships:
        _, controller, name = membership.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, held = CGROUP_FILES[controller]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = CGROUP_ROOT / controller / group
            # A group may be hidden from a container, or have "max" for a limit.
            with suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit - int(counts.get(held, 0))
