"""A command as a process: its exit status, its signals and its output."""

import atexit
import errno
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn, TextIO

from opnet.errors import RunFailed, UserError

SECONDS_TO_SAVE = 2
MOST_DELAYS = 50


@contextmanager
def command() -> Iterator[None]:
    """Exit with 2 for the user's mistake and 1 for work that did not finish, without a traceback."""
    spare_collections()
    with forgiving_output():
        try:
            with interruptible():
                yield
        except UserError as error:
            stop(2, f"Error: {error}")
        except KeyboardInterrupt as interrupt:
            stop(1, str(interrupt) or "Interrupted.")
        except Exception as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            stop(1, f"Failed: {describe(error)}")


@cache
def spare_collections() -> None:
    """Python would search all of torch's objects for garbage, often during imports and again at exit."""
    gc.set_threshold(50_000, 2, 2)
    atexit.register(gc.freeze)


class Forgiving:
    """A stream that drops its text once nobody reads it, as after `| head` or when a terminal has closed."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        # Redirected output on Windows has no Greek letters, for one.
        encoding = self.stream.encoding or "utf-8"
        self._attempt(self.stream.write, text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        self._attempt(self.stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.EINVAL):  # Windows gives EINVAL.
                raise
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


@contextmanager
def forgiving_output() -> Iterator[None]:
    with redirect_stdout(Forgiving(sys.stdout)), redirect_stderr(Forgiving(sys.stderr)):
        try:
            yield
        finally:
            sys.stdout.flush()


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C and SIGTERM both raise KeyboardInterrupt, at a moment when it does no harm."""
    delays = itertools.count()

    def interrupt(number: int, frame: FrameType | None) -> None:
        # Libraries that are being imported swallow the exception, or crash on it. Try again shortly.
        importing = any("importlib._bootstrap" in one.f_code.co_filename for one, _ in walk_stack(frame))
        if importing and next(delays) < MOST_DELAYS:
            later = threading.Timer(0.2, signal.raise_signal, [number])
            later.daemon = True
            later.start()
            return
        let_workers_save(number)
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def let_workers_save(number: int) -> None:
    """An interrupted joblib kills its workers at once, so they first get a moment for a checkpoint."""
    if workers := multiprocessing.active_children():
        if number == signal.SIGTERM:  # Ctrl-C has reached them by itself.
            for worker in workers:
                worker.terminate()
        time.sleep(SECONDS_TO_SAVE)


def announce_planning() -> None:
    """A hard problem takes minutes to plan, with nothing else to show for them."""
    print("Planning and solving...", file=sys.stderr, flush=True)


def describe(error: Exception) -> str:
    """opnet's own messages stand alone; any other error is named, with the way to its traceback."""
    if isinstance(error, UserError | RunFailed):
        return str(error)
    return f"{type(error).__name__}: {error}\nSet HYDRA_FULL_ERROR=1 to see the traceback."


def stop(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(status)
