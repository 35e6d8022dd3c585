"""One writer at a time for a run's folder or a sweep's. Readers take no lock."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from opnet.errors import UserError
from opnet.report.wording import shell_command

LOCK = ".lock"


class InUse(UserError):
    """A folder in which another process is at work."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with its process.

    On a file system without flock, the file's existence is the lock, and a killed process may leave it.
    """
    if (folder / LOCK).is_symlink():
        raise UserError(f"{folder / LOCK} is a link, and opnet writes through none. Remove it.")
    try:
        lock = _acquired(folder / LOCK)
    except Timeout as taken:
        raise InUse(
            f"Another process is still training in {folder}. Wait for it, or stop it. "
            f"If there is none, delete {taken.lock_file}."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Use a writable folder.") from None
    try:
        yield
    finally:
        lock.release()


def _acquired(path: Path) -> BaseFileLock:
    """NFS and Lustre may have no locks. FileLock's own stand-in is deleted by the next who asks for it."""
    lock: BaseFileLock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    if isinstance(lock, SoftFileLock) or not lock.is_locked:
        lock.release()
        lock = SoftFileLock(path.with_name(f"{path.name}-held"), timeout=0)
        lock.acquire()
    return lock


def resume_command(folder: Path) -> str:
    return shell_command("opnet", "resume", str(folder.absolute()))
