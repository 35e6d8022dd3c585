"""Reading text, and writing files: never half of one, through a link, or over one that is not opnet's."""

import contextlib
import gzip
import os
import re
import time
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from opnet.errors import RunFailed, UserError

#: In a folder of the user's, this lists the outputs that opnet wrote there, and so may replace.
LEDGER = ".opnet-written"
#: How much of a file is read to recognise it.
HEAD_BYTES = 2**14
#: Seconds to wait after each refusal to rename a file.
RENAME_PAUSES = (0.05, 0.2, 0.5, 1, 2, 4)
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def open_text(path: Path) -> TextIO:
    """A user's text file, which may be compressed."""
    import chardet

    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opened(path, "rb") as stream:
        content = stream.read()
    encoding = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=ENCODINGS)["encoding"]
    return opened(path, "rt", encoding=encoding)


def without_numbers(name: str) -> str:
    """What the names of a solver's runs have in common, such as Re400, Re2.5e3 and Re0p5."""
    return re.sub(r"[-+]?\d([.,peE]?[-+]?\d)*", "0", name)


def data_files(folder: Path) -> list[Path]:
    """A folder's files, and those of subfolders that are named alike but for numbers, as a solver's runs."""
    inside = [own for own in sorted(folder.glob("[!.]*/")) if not _is_trained_run(own)]
    counts = Counter(without_numbers(own.name) for own in inside)
    places = [folder, *(own for own in inside if counts[without_numbers(own.name)] > 1)]
    return [file for place in places for file in sorted(place.glob("[!.]*")) if file.is_file()]


def _is_trained_run(folder: Path) -> bool:
    """Other programs keep a config.yaml with their results too."""
    return (folder / "config.yaml").exists() and any(
        (folder / own).exists() for own in (".lock", "checkpoint.pt")
    )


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
            _rename(path, keep_old_as)
        _rename(partial, path)
    except OSError as error:
        raise RunFailed(
            f"Could not write {path}: {error.strerror}. Any earlier version of it is unharmed.\n"
            "Make sure that the folder is writable and that its disk has room, then try again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _rename(path: Path, target: Path) -> None:
    """Windows refuses while any program, such as a virus scanner or a reader, has either file open."""
    for pause in RENAME_PAUSES:
        with contextlib.suppress(PermissionError):
            path.replace(target)
            return
        time.sleep(pause)
    path.replace(target)


def write_atomically(path: Path, content: bytes | memoryview, keep_old_as: Path | None = None) -> None:
    with replacing(path, keep_old_as) as file:
        file.write(content)


def check_output(path: Path, suffixes: Collection[str]) -> None:
    """Refuse, before any work is done, a name that the result could not be written to."""
    if path.suffix.lower() not in suffixes:
        raise UserError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir() or path.is_dir():
        raise UserError(f"Cannot write {path}: name a file in a folder that exists.")
    refuse_foreign(path)


def refuse_foreign(path: Path, known_by: bytes | None = None) -> None:
    """`known_by` is a pattern for the start of opnet's own file, for one that the ledger does not name."""
    if os.path.lexists(path) and (path.is_symlink() or not path.is_file() or not _is_ours(path, known_by)):
        raise UserError(
            f"{path} is there already, and is not as opnet wrote it, so it will not be replaced. "
            "Move that file away, or write elsewhere."
        )


def _is_ours(path: Path, known_by: bytes | None) -> bool:
    entries = [line for line in _ledger(path) if line.partition(b" ")[2] == os.fsencode(path.name)]
    if entries or known_by is None:
        return _entry(path) in entries
    with path.open("rb") as file:
        return re.match(known_by, file.read(HEAD_BYTES)) is not None


def own_folder(path: Path) -> Path:
    """Make a folder inside a run's. One that came from elsewhere may have a link in its place."""
    if path.is_symlink():
        raise UserError(f"{path} is a link, and opnet writes through none. Remove it.")
    path.mkdir(exist_ok=True)
    return path


@contextlib.contextmanager
def replacing_output(path: Path, known_by: bytes | None = None) -> Iterator[BinaryIO]:
    """`replacing`, for a name that the user may have given to a file of their own."""
    refuse_foreign(path, known_by)
    with replacing(path) as file:
        yield file
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    # Without its entry the file is only kept from being replaced, which is no reason to fail.
    with (
        contextlib.suppress(OSError),
        os.fdopen(os.open(path.with_name(LEDGER), flags, 0o666), "ab") as ledger,
    ):
        ledger.write(_entry(path) + b"\n")


def write_output(path: Path, content: bytes | memoryview, known_by: bytes | None = None) -> None:
    with replacing_output(path, known_by) as file:
        file.write(content)


def _ledger(path: Path) -> list[bytes]:
    ledger = path.with_name(LEDGER)
    return ledger.read_bytes().splitlines() if ledger.is_file() else []


def _entry(path: Path) -> bytes:
    return f"{fingerprint(path)} ".encode() + os.fsencode(path.name)


def fingerprint(path: Path) -> str:
    """The size and checksum of a file, or of a folder's files with their names."""
    files = data_files(path) if path.is_dir() else [path]
    size = checksum = 0
    for file in files:
        checksum = zlib.crc32(os.fsencode(file.relative_to(path)), checksum)
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
    return f"{size}-{checksum:08x}"
