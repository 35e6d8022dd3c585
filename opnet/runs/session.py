"""Training a stored run onward: checkpoints, signals, and what is shown along the way."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from opnet.data.cases import Cases
from opnet.fit import distributed
from opnet.fit.loop import STRIDE, Loop, arithmetic
from opnet.fit.plan import Plan, Recipe
from opnet.fit.terms import Objective
from opnet.report.board import Board
from opnet.report.metrics import errors
from opnet.report.progress import ProgressDisplay
from opnet.runs.folder import StoredRun, save
from opnet.runs.residuals import problem_of

CHECKPOINT_SECONDS = 5.0
ERROR_REPORTS, LOSS_REPORTS, WATCHED_CASES = 10, 500, 8


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Hold SIGINT and SIGTERM back until the weights are between steps. A second one acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    # Under submitit SIGTERM is the launcher's: it waits for its own signal, and then requeues the job.
    numbers = [signal.SIGINT] if "SUBMITIT_FOLDER" in os.environ else [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _watched_errors(run: StoredRun, cases: Cases) -> dict[str, float | None]:
    """For the curves alone: nothing in training reads these."""
    found: dict[str, float | None] = {}
    for part, tags in ((cases.validation, {"interpolation": "validation"}), (cases.test, {})):
        if part:
            figures = errors(run.operator, run.signature, part.take(slice(WATCHED_CASES)), cases.record_end)
            found |= {
                f"error/{tags.get(span, span)}": figures[span] for span in ("interpolation", "extrapolation")
            }
    return found


def carry_on(run: StoredRun, recipe: Recipe, cases: Cases, board: Board | None, trust: bool) -> None:
    """Train to the run's `steps`. `board` is None in the processes that write nothing."""
    objective = Objective(Plan.read(run.plan), problem_of(run), cases.train, run.operator)
    loop = Loop(objective, recipe, run.config["seed"], trust)
    steps, seconds = run.training["steps"], run.training["seconds"]
    loss_stride, error_stride = (
        STRIDE * max(1, steps // (STRIDE * count)) for count in (LOSS_REPORTS, ERROR_REPORTS)
    )
    with ExitStack() as stack:
        stops = stack.enter_context(_stop_requests())
        stack.enter_context(arithmetic(recipe.threads))
        if "optimizer" in run.training:
            loop.load_state_dict(run.training)
        display = stack.enter_context(ProgressDisplay(steps, loop.step)) if board else None
        began = saved = time.perf_counter()
        for progress in loop.run(steps):
            step, now = progress.step, time.perf_counter()
            stopping = torch.tensor([float(bool(stops))])
            distributed.average([stopping])
            if board and display:
                constants = {name: float(value.detach()) for name, value in objective.constants().items()}
                display.update(step, progress.losses)
                if step % loss_stride == 0 or step == steps:
                    board.scalars(step, {f"loss/{name}": value for name, value in progress.losses.items()})
                    board.scalars(
                        step,
                        {"learning_rate": progress.rate}
                        | {f"constants/{n}": v for n, v in constants.items()},
                    )
                if step % error_stride == 0 and step < steps:
                    board.scalars(step, _watched_errors(run, cases))
                if stopping or step == steps or now - saved > CHECKPOINT_SECONDS:
                    run.training |= {
                        **loop.state_dict(),
                        "seconds": seconds + now - began,
                        "constants": constants,
                    }
                    save(run)
                    saved = time.perf_counter()
            if stopping and step < steps:
                raise KeyboardInterrupt
        if stops:
            raise KeyboardInterrupt
