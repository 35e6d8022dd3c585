"""Draws a run's figures in a second process, which imports matplotlib while this one trains."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opnet.files import own_folder, write_atomically

if TYPE_CHECKING:
    from opnet.data.cases import Observations, Signature
    from opnet.model.operator import Operator
    from opnet.problem.problem import Problem
    from opnet.report.board import Board
    from opnet.report.figures.scene import Scene


class FigureWorker:
    """One serves all the jobs of a process."""

    def __init__(self) -> None:
        self.worker: Any = None
        self.turn = threading.RLock()

    def start(self) -> None:
        """Call it early. Jobs that run side by side have no core to spare, and draw for themselves."""
        with self.turn:
            if not multiprocessing.parent_process() and (not self.worker or self.worker.poll() is not None):
                self.stop()
                self.worker = _new_worker()

    def stop(self) -> None:
        if worker := self.worker:
            self.worker = None
            with suppress(BrokenPipeError), worker:
                worker.kill()

    def paint(
        self,
        folder: Path,
        board: Board,
        operator: Operator,
        signature: Signature,
        cases: Observations,
        metrics: Mapping[str, Any],
        problem: Problem | None = None,
    ) -> None:
        """Write the figures to `folder/figures` and to the board. A failure is reported, never raised."""
        try:
            from opnet.report.figures.staging import stage

            figures = own_folder(folder / "figures")
            for name, image in self._draw(stage(operator, signature, cases, metrics, problem)).items():
                if isinstance(image, str):
                    _report(name, image)
                    continue
                write_atomically(figures / name, image)
                board.image(metrics.get("steps") or 0, f"figures/{Path(name).stem}", image)
        except Exception as error:
            _report("the figures", f"{type(error).__name__}: {error}")

    def _draw(self, scene: Scene) -> dict[str, bytes | str]:
        if multiprocessing.parent_process():
            from opnet.report.figures.drawing import draw

            return draw(scene)
        with self.turn:
            self.start()
            try:
                pickle.dump(scene, self.worker.stdin)
                self.worker.stdin.flush()
                return pickle.load(self.worker.stdout)
            except BaseException:
                self.stop()  # Its answer would be taken for the next job's.
                raise


def _report(what: str, cause: str) -> None:
    print(f"Could not draw {what} ({cause}). The trained operator is not affected.", file=sys.stderr)


def _new_worker() -> subprocess.Popen:
    """It ends when its input closes, so it cannot outlive this process, even after `kill -9`."""
    path = os.pathsep.join(filter(None, sys.path))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "opnet.report.figures.drawing"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": path, "MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"},
        # Ctrl-C is for the job, which may still want its figures.
        start_new_session=True,
    )


figure_worker = FigureWorker()
atexit.register(figure_worker.stop)
