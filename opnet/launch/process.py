"""How a command ends: its exit status and its last words."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import NoReturn

from opnet.errors import RunFailed, UserError

SECONDS_TO_SAVE = 2


@contextmanager
def command() -> Iterator[None]:
    """Exit with 2 for the user's mistake and 1 for work that did not finish, without a traceback."""
    # At exit Python would search all of torch's objects for garbage, several times over.
    atexit.register(gc.freeze)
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


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C and SIGTERM both raise KeyboardInterrupt, at a moment when it does no harm."""
    delays = iter(range(50))

    def interrupt(number: int, frame: FrameType | None) -> None:
        # Libraries that are being imported swallow the exception, or crash on it. Try again shortly.
        importing = any("importlib._bootstrap" in one.f_code.co_filename for one, _ in walk_stack(frame))
        if importing and next(delays, None) is not None:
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


def describe(error: Exception) -> str:
    """opnet's own messages stand alone; any other error is named, with the way to its traceback."""
    if isinstance(error, UserError | RunFailed):
        return str(error)
    return f"{type(error).__name__}: {error}\nSet HYDRA_FULL_ERROR=1 to see the traceback."


def stop(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(status)
