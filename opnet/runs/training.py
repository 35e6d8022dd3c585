"""Training a stored run onward: checkpoints, signals, and what is shown along the way."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace

import torch

from opnet.data.cases import Cases
from opnet.fit import distributed
from opnet.fit.loop import STRIDE, GradientDescent
from opnet.fit.plan import Plan, Recipe
from opnet.planning.devices import CPU, device_for_steps, devices
from opnet.report.board import Board
from opnet.report.metrics import errors
from opnet.report.progress import ProgressDisplay
from opnet.runs.conformal import calibrate
from opnet.runs.folder import StoredRun, from_content, save
from opnet.runs.residuals import mean_residual, problem_of
from opnet.runs.selection import MARGIN, validation_error

CHECKPOINT_SECONDS = 5.0
ERROR_REPORTS, LOSS_REPORTS, WATCHED_CASES = 10, 500, 8
#: For a tolerance, the schedule is run again at these multiples of its last length: 1 + 3 + 6 times in all.
RESTARTS = (3, 2)
#: On one run a trained step must win by this factor, as only its baseline goes on to learn the last times.
ONE_RUN_MARGIN = 2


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
    if cases.validation:
        few = replace(cases, validation=cases.validation.take(slice(WATCHED_CASES)))
        found["error/validation"] = _validation_error(run, few)
    if cases.test:
        figures = errors(run.operator, run.signature, cases.test.take(slice(WATCHED_CASES)), cases.record_end)
        found |= {f"error/{span}": figures[span] for span in ("interpolation", "extrapolation")}
    return found


def finish_fit(run: StoredRun, cases: Cases, board: Board | None, trust: bool) -> StoredRun:
    """Take the gradient steps that are left, and keep the better of the result and its baseline.

    `board` is None in the processes that write nothing.
    """
    if not run.plan["recipe"]:
        if board:
            for number, candidate_error in enumerate(run.history["candidates"].values()):
                board.scalars(number, {"error/validation": candidate_error})
            for solved, estimate in run.history.get("curve", ()):
                board.scalars(solved, {"error/by_solved_cases": estimate})
        return run

    _take_steps(run, cases, board, trust)
    while recipe := _longer_recipe(run, cases):
        run.plan["recipe"], run.training["steps"] = asdict(recipe), recipe.steps
        _take_steps(run, cases, board, trust)
    run.coverage = run.coverage.measured(run.operator, run.signature, cases, run.plan["physics"])
    if run.config["data"]["train"]:
        run.history["calibration"] = calibrate(run, cases)
    run.history["validation"] = error = _validation_error(run, cases)
    if error is not None:
        run.history["candidates"][run.history["route"]] = error
    if content := run.training.get("baseline"):
        baseline = from_content(run.path, run.config, content, trust)
        margin = ONE_RUN_MARGIN if cases.one_run else 1
        if error is None or baseline.history["validation"] < margin * error:
            baseline.history["candidates"] = run.history["candidates"]
            baseline.training |= {key: run.training[key] for key in ("step", "steps", "seconds")}
            run = baseline
    if board:
        save(run)
    return run


def _validation_error(run: StoredRun, cases: Cases) -> float | None:
    if not cases.validation:
        return None
    return validation_error(run.operator, run.signature, cases.validation, not run.config["data"]["train"])


def _longer_recipe(run: StoredRun, cases: Cases) -> Recipe | None:
    """Further steps, while a tolerance is missed and the user has left their number open."""
    recipe, tolerance = Recipe(**run.plan["recipe"]), run.config["tolerance"]
    done = run.history.get("restarts", 0)
    if (
        tolerance is None
        or run.config["steps"]
        or run.training["steps"] != recipe.steps
        or done == len(RESTARTS)
    ):
        return None
    error = _validation_error(run, cases)
    if error is None:
        error = mean_residual(run, cases, "validation")
    if error is None or error <= MARGIN * tolerance:
        return None
    run.history["restarts"] = done + 1
    return recipe.restarted(RESTARTS[done])


@contextmanager
def _on_device(run: StoredRun) -> Iterator[None]:
    # A run that has come to a machine without its device carries on with the best one there.
    name = run.config["device"] if run.config["device"] in devices() else None
    device, why = device_for_steps(name, run.operator.like.dtype)
    if device == CPU and run.config["device"] != "cpu" and len(devices()) > 1:
        print(f"Training on the CPU: {why}.", flush=True)
    run.operator.to(device)
    try:
        yield
    finally:
        run.operator.to(CPU)


def _take_steps(run: StoredRun, cases: Cases, board: Board | None, trust: bool) -> None:
    fitter = GradientDescent(Plan.read(run.plan), problem_of(run), cases.train, run.config["seed"], trust)
    steps, seconds = run.training["steps"], run.training["seconds"]
    loss_stride, error_stride = (
        STRIDE * max(1, steps // (STRIDE * count)) for count in (LOSS_REPORTS, ERROR_REPORTS)
    )

    with ExitStack() as stack:
        stack.enter_context(_on_device(run))
        stops = stack.enter_context(_stop_requests())
        display = stack.enter_context(ProgressDisplay(steps, run.training["step"])) if board else None
        began = saved = time.perf_counter()
        for progress in stack.enter_context(closing(fitter.fit(run.operator, dict(run.training)))):
            step, now = progress.step, time.perf_counter()
            stopping = torch.tensor([float(bool(stops))])
            distributed.average([stopping])
            if board and display:
                display.update(step, progress.losses)
                if step % loss_stride == 0 or step == steps:
                    board.scalars(step, {f"loss/{name}": value for name, value in progress.losses.items()})
                    board.scalars(step, {"learning_rate": progress.rate})
                if step % error_stride == 0 and step < steps:
                    board.scalars(step, _watched_errors(run, cases))
            if stopping or step == steps or now - saved > CHECKPOINT_SECONDS:
                run.training |= progress.state() | {"seconds": seconds + now - began}
                if board:
                    save(run)
                saved = time.perf_counter()
            if stopping and step < steps:
                raise KeyboardInterrupt
        if stops:
            raise KeyboardInterrupt
