"""Draws a run's figures in a second process, which imports matplotlib while this one trains."""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from opnet.data.cases import Observations, Signature
    from opnet.model.operator import Operator
    from opnet.results.board import Board
    from opnet.results.figures.scene import Scene

# Workers that wait for this process's next job.
_idle: list[subprocess.Popen] = []


class Painter:
    """Make one as early in a job as possible, and close it when the job ends."""

    def __init__(self) -> None:
        self.worker: subprocess.Popen | None = _idle.pop() if _idle else _start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def paint(
        self,
        folder: Path,
        board: Board,
        operator: Operator,
        signature: Signature,
        cases: Observations,
        metrics: Mapping[str, Any],
    ) -> None:
        """Write the figures to `folder/figures` and to the board. A failure is reported, never raised."""
        try:
            from opnet.results.figures.staging import stage

            (folder / "figures").mkdir(exist_ok=True)
            for name, image in self._draw(stage(operator, signature, cases, metrics)):
                if isinstance(image, str):
                    _report(name, image)
                    continue
                (folder / "figures" / name).write_bytes(image)
                board.image(metrics.get("steps") or 0, f"figures/{Path(name).stem}", image)
        except Exception as error:
            _report("the figures", f"{type(error).__name__}: {error}")

    def close(self) -> None:
        if self.worker:
            _idle.append(self.worker)
            self.worker = None

    def _draw(self, scene: Scene) -> Iterator[tuple[str, bytes | str]]:
        worker: Any = self.worker if self.worker and self.worker.poll() is None else _start()
        self.worker = None
        try:
            pickle.dump(scene, worker.stdin)
            worker.stdin.flush()
            yield from iter(lambda: pickle.load(worker.stdout), None)
        except BaseException as error:
            # Its answer would be taken for the next job's.
            _stop(worker)
            if isinstance(error, EOFError | BrokenPipeError):
                raise RuntimeError(f"the drawing process ended with status {worker.returncode}") from error
            raise
        self.worker = worker


def _report(what: str, cause: str) -> None:
    print(f"Could not draw {what} ({cause}). The trained operator is not affected.", file=sys.stderr)


def _start() -> subprocess.Popen:
    """The worker ends when its input closes, so it cannot outlive this process, even after `kill -9`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "opnet.results.figures.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "MPLBACKEND": "agg",
            "OMP_NUM_THREADS": "1",
        },
        # Ctrl-C is for the job, which may still want its figures.
        start_new_session=True,
    )


def _stop(worker: subprocess.Popen) -> None:
    worker.kill()
    with suppress(BrokenPipeError), worker:
        pass


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
