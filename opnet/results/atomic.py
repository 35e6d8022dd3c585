"""Writing a file so that it is, at every moment, either the old one or the whole new one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from opnet.errors import RunFailed


@contextlib.contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """A new file beside `path`, which takes its place once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        # A folder that came from elsewhere may hold a link of this name, which must not be followed.
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as is not None:
            path.replace(keep_old_as)
        partial.replace(path)
    except OSError as error:
        raise RunFailed(
            f"Could not write {path}: {error.strerror}. Any earlier version of it is unharmed.\n"
            "Make sure that the folder is writable and that its disk has room, then try again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_atomically(path: Path, content: bytes | memoryview, keep_old_as: Path | None = None) -> None:
    with replacing(path, keep_old_as) as file:
        file.write(content)
