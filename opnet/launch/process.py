"""How a command ends: its exit status and its last words."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from opnet.errors import RunFailed, UserError


@contextmanager
def command() -> Iterator[None]:
    """Exit with 2 for the user's mistake and 1 for work that did not finish, without a traceback."""
    # At exit Python would search all of torch's objects for garbage, several times over.
    atexit.register(gc.freeze)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except UserError as error:
        stop(2, f"Error: {error}")
    except KeyboardInterrupt as interrupt:
        stop(1, str(interrupt) or "Interrupted.")
    except Exception as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        stop(1, f"Failed: {describe(error)}")
    finally:
        signal.signal(signal.SIGTERM, previous)


def describe(error: Exception) -> str:
    """opnet's own messages stand alone; any other error is named, with the way to its traceback."""
    if isinstance(error, UserError | RunFailed):
        return str(error)
    return f"{type(error).__name__}: {error}\nSet HYDRA_FULL_ERROR=1 to see the traceback."


def stop(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    raise SystemExit(status)
