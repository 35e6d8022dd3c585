"""One run, from its configuration to its folder: check, train, or resume."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opnet.config.choices import Choices
from opnet.data.cases import Cases, Observations
from opnet.errors import RunFailed, UserError
from opnet.fit import distributed
from opnet.fit.plan import Plan
from opnet.planning.description import description
from opnet.planning.recipes import devices, find_device
from opnet.planning.resolve import read_stored, resolve
from opnet.report.board import Board
from opnet.report.figures.worker import figure_worker
from opnet.report.metrics import even_grid
from opnet.report.records import METRICS, write_metrics
from opnet.report.summary import print_summary
from opnet.runs import evaluation
from opnet.runs import folder as files
from opnet.runs.coverage import Coverage
from opnet.runs.folder import StoredRun
from opnet.runs.lock import locked, resume_command
from opnet.runs.residuals import problem_of
from opnet.runs.session import carry_on
from opnet.trust import require_settings

LAYOUT_POINTS = {1: 101, 2: 101, 3: 25, 4: 11}


@dataclass(frozen=True)
class Run:
    path: Path
    metrics: dict[str, Any]


def check(config: Mapping[str, Any], typed: Sequence[str]) -> str:
    return description(resolve(config, typed, describe_only=True))


def train(config: Mapping[str, Any], typed: Sequence[str], folder: Path) -> Run:
    files.refuse_if_taken(folder)
    config = {**config, "overrides": list(typed)}
    run, cases = _prepare(config, folder)
    distributed.from_first(None)  # nobody may still be asking whether the folder is free
    with _if_first(files.claimed(folder, config)):
        return _see_through(run, cases, fresh=True, trust=True)


def resume(folder: Path, steps: int | None = None, trust: bool = False) -> Run:
    config = files.read_config(folder)
    with _if_first(locked(folder)):
        if fresh := not files.has_checkpoint(folder):
            require_settings(config, trust)
            run, cases = _prepare(config, folder)
        else:
            run, cases = files.open_run(folder, trust), files.open_cases(folder)
        if steps is not None and run.plan["recipe"]:
            _set_total(run, steps)
        metrics = files.read_metrics(folder)
        distributed.from_first(None)  # nobody may still be reading the folder
        if (
            not fresh
            and metrics.get("status") == "finished"
            and run.training["step"] == run.training["steps"]
        ):
            fix = "Give a larger steps=N to train on." if run.plan["recipe"] else "Its fit takes no steps."
            print(f"{folder} is finished. {fix}")
            return Run(folder, metrics)
        if run.plan["data"] and cases.train is None:
            cases = replace(cases, train=_record_again(run, trust))
        return _see_through(run, cases, fresh, trust)


def _if_first(context: AbstractContextManager) -> AbstractContextManager:
    """Of torchrun's processes, only the first writes."""
    return nullcontext() if distributed.rank() else context


def _set_total(run: StoredRun, steps: int) -> None:
    if steps < run.training["step"]:
        raise UserError(f"steps is the new total, and {run.path} has trained {run.training['step']} already.")
    run.training["steps"], run.plan["decisions"]["steps"] = steps, [steps, "as set on resuming"]


def _record_again(run: StoredRun, trust: bool) -> Observations | None:
    """Training cases that were too large to keep: read from their files, or generated from the same seed."""
    if run.config["data"]["train"]:
        problem = problem_of(run)
        return read_stored(Choices(run.config), problem.signature if problem else None)[1].train
    require_settings(run.config, trust)
    return resolve({**run.config, "device": "cpu"}, [], describe_only=True).situation.cases.train


def _prepare(config: Mapping[str, Any], folder: Path) -> tuple[StoredRun, Cases]:
    experiment = resolve(config, config.get("overrides", []))
    plan, signature, cases = experiment.plan, experiment.situation.signature, experiment.situation.cases
    training = {
        "step": 0,
        "steps": plan.recipe.steps if plan.recipe else 0,
        "seconds": experiment.seconds,
        "constants": plan.constants,
        "baseline": experiment.baseline,
    }
    problem = experiment.situation.known.problem if experiment.situation.known else None
    coverage = Coverage.fit(*experiment.covered, plan.affine, signature, cases, problem)
    layout = cases.train.points if cases.train else even_grid(signature, LAYOUT_POINTS[len(signature.domain)])
    operator: Any = experiment.operator
    return StoredRun(
        folder, dict(config), signature, operator, coverage, asdict(plan), layout, training
    ), cases


def _see_through(run: StoredRun, cases: Cases, fresh: bool, trust: bool) -> Run:
    recipe = Plan.read(run.plan).recipe
    # A run that has come to a machine without its device carries on with the best one there.
    run.operator.to(find_device(run.config["device"] if run.config["device"] in devices() else None))
    if distributed.rank():
        if recipe:
            carry_on(run, recipe, cases, None, trust)
        return Run(run.path, {})
    figure_worker.start()
    with _recording_the_end(run), Board(run.path, None if fresh else run.training["step"]) as board:
        if fresh:
            files.save_cases(run.path, cases)
        files.save(run)
        (run.path / METRICS).unlink(missing_ok=True)
        if recipe:
            carry_on(run, recipe, cases, board, trust)
            evaluation.keep_better(run, cases)
        run.coverage = run.coverage.measured(run.operator, run.signature, cases, run.plan["physics"])
        files.save(run)
        metrics = {
            "status": "finished",
            "overrides": run.config["overrides"],
            **evaluation.measure(run, cases),
        }
        board.hparams(metrics["settings"], metrics)
        figure_worker.paint(run.path, board, run.operator, run.signature, _to_show(run, cases), metrics)
        write_metrics(run.path, metrics)
    metrics = files.read_metrics(run.path)
    print_summary(run.path, metrics)
    return Run(run.path, metrics)


def _to_show(run: StoredRun, cases: Cases) -> Observations:
    if shown := cases.test or cases.validation:
        return shown
    problem = problem_of(run)
    sample = evaluation.unseen(run, problem, cases, "residual")  # type: ignore[arg-type]
    points = even_grid(run.signature, LAYOUT_POINTS[len(run.signature.domain)])
    inputs = {name: values.cpu() for name, values in sample.sensors.items()}
    unknown = torch.full((len(sample), *points.shape), torch.nan)
    return Observations(inputs, points, dict.fromkeys(run.signature.outputs, unknown))


@contextmanager
def _recording_the_end(run: StoredRun) -> Iterator[None]:
    """Leave word in the folder of how a run ended that did not finish."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        message = f"Interrupted. Carry on with: {resume_command(run.path)}"
        _note_ending(run, "interrupted", message)
        raise KeyboardInterrupt(message) from interrupt
    except (RunFailed, OSError) as error:
        message = str(error)
        if files.has_checkpoint(run.path):
            message += f"\nThe checkpoint of step {run.training['step']} is kept in {run.path}."
        _note_ending(run, "failed", message)
        raise RunFailed(message) from error


def _note_ending(run: StoredRun, status: str, message: str) -> None:
    about = {"overrides": run.config["overrides"], "problem": run.config["problem"]["name"]}
    with suppress(RunFailed):
        write_metrics(run.path, {"status": status, "error": message, **about})
