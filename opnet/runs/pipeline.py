"""One run, from its settings to its folder. `_complete` is the whole sequence."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opnet.config.choices import Choices
from opnet.data.cases import Cases
from opnet.errors import RunFailed, UserError
from opnet.files import check_output, write_output
from opnet.fit import distributed
from opnet.planning import boundaries
from opnet.planning.description import description
from opnet.planning.devices import find_device, full_precision
from opnet.planning.facts import Facts, analyse
from opnet.planning.model import Contest, choose
from opnet.planning.supply import Supply
from opnet.planning.testing import validation_cases
from opnet.report.board import Board
from opnet.report.figures.worker import figure_worker
from opnet.report.records import ENDED, METRICS, write_metrics
from opnet.report.summary import print_summary
from opnet.runs import folder as files
from opnet.runs.evaluation import cases_to_show, evaluate
from opnet.runs.folder import StoredRun
from opnet.runs.lock import locked, resume_command
from opnet.runs.residuals import problem_of
from opnet.runs.selection import select
from opnet.runs.start import record_again, start
from opnet.runs.training import finish_fit
from opnet.trust import require_settings


@dataclass(frozen=True)
class Run:
    path: Path
    metrics: dict[str, Any]


def check(config: Mapping[str, Any], typed: Sequence[str], picture: Path | None = None) -> str:
    """What a run would do. It solves a few draws, and fits nothing. `picture` is for the conditions."""
    if picture:
        check_output(picture, [".png"])
    with _deciding({**config, "overrides": typed}) as choices:
        facts = calibrated_facts(choices, fit=False)
        models = choose(choices, facts)
        models[0].describe(Supply(facts.solver) if facts.solver else None)
    if picture:
        write_output(picture, boundaries.picture(facts.solver))
    return description(facts, models)


def train(config: Mapping[str, Any], typed: Sequence[str], folder: Path) -> Run:
    files.refuse_if_taken(folder)
    config = {**config, "overrides": list(typed)}
    distributed.from_first(None)  # nobody may still be asking whether the folder is free
    with _if_first(files.claimed(folder, config)):
        return _complete(folder, config, trust=True)


def resume(folder: Path, steps: int | None = None, trust: bool = False) -> Run:
    config = files.read_config(folder)
    with _if_first(locked(folder)):
        if not files.has_checkpoint(folder):
            require_settings(config, trust)
            return _complete(folder, config, trust, steps=steps)
        run, cases = files.open_run(folder, trust), files.open_cases(folder)
        metrics = files.read_metrics(folder)
        distributed.from_first(None)  # nobody may still be reading the folder
        if run.status in ENDED and (not run.plan["recipe"] or steps in (None, run.training["step"])):
            fix = "Give a larger steps=N to train on." if run.plan["recipe"] else "Its fit takes no steps."
            print(f"{folder} is {run.status}. {fix}")
            return Run(folder, metrics)
        if run.plan["recipe"] and run.plan["data"] and cases.train is None:
            cases = replace(cases, train=record_again(run, cases, trust))
        return _complete(folder, config, trust, (run, cases), steps)


def _complete(
    folder: Path,
    config: dict[str, Any],
    trust: bool,
    stored: tuple[StoredRun, Cases] | None = None,
    steps: int | None = None,
) -> Run:
    """`stored` is the run as its last checkpoint has it, and `steps` a new total of gradient steps."""
    with _recording_the_end(folder, config), full_precision(), torch.enable_grad():
        if stored:
            run, cases = stored
        else:
            began = time.perf_counter()
            with _deciding(config) as choices:
                facts = calibrated_facts(choices, fit=True)
                models = choose(choices, facts)
                supply = Supply(facts.solver, files.SolvedBatches(folder)) if facts.solver else None
                contest = Contest(supply, validation_cases(facts, supply), errors={})
                selection = select(models, contest, choices.given("tolerance"))
                run, cases = start(folder, choices, facts, contest, selection, time.perf_counter() - began)
        if steps is not None and run.plan["recipe"]:
            _set_total(run, steps)
        elif steps is not None:
            print(f"steps={steps} does nothing, as this run's fit takes no steps.")
        if distributed.rank():
            finish_fit(run, cases, None, trust)
            return Run(folder, {})

        figure_worker.start()
        with Board(folder, run.training["step"] if stored else None) as board:
            if not stored:
                files.save_cases(folder, cases)
            files.save(run)
            files.SolvedBatches(folder).clear()
            (folder / METRICS).unlink(missing_ok=True)
            run = finish_fit(run, cases, board, trust)
            metrics = evaluate(run, cases)
            board.scalars(0, {f"constants/{name}": value for name, value in metrics["constants"].items()})
            board.hparams(metrics["settings"], metrics)
            figure_worker.paint(
                folder,
                board,
                run.operator,
                run.signature,
                cases_to_show(run, cases),
                metrics,
                problem_of(run),
            )
            write_metrics(folder, metrics)
    metrics = files.read_metrics(folder)
    print_summary(folder, metrics)
    return Run(folder, metrics)


def calibrated_facts(choices: Choices, fit: bool) -> Facts:
    """Measurements go to a solver first if they are to fit unknowns, or lie on a shape."""
    facts = analyse(choices)
    if not (facts.stored and facts.problem and (facts.problem.unknowns or facts.problem.needs_mesh)):
        return facts
    from opnet.planning.calibration import calibrate  # SciPy's optimizers are slow to import

    return calibrate(choices, facts, fit)


@contextmanager
def _deciding(config: Mapping[str, Any]) -> Iterator[Choices]:
    """The settings, with the random numbers that follow from `seed`. The caller's own are left alone."""
    choices = Choices(config, config["overrides"])
    device, why = find_device(choices.given("device"))
    choices.note("device", str(device), why)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(choices.pick("seed", 0, ""))
        yield choices


def _if_first(context: AbstractContextManager) -> AbstractContextManager:
    """Of torchrun's processes, only the first writes."""
    return nullcontext() if distributed.rank() else context


def _set_total(run: StoredRun, steps: int) -> None:
    if steps < run.training["step"]:
        raise UserError(f"steps is the new total, and {run.path} has trained {run.training['step']} already.")
    run.training["steps"], run.plan["decisions"]["steps"] = steps, [steps, "as set on resuming"]


@contextmanager
def _recording_the_end(folder: Path, config: Mapping[str, Any]) -> Iterator[None]:
    """Leave word in the folder of how a run ended that did not come to a verdict."""

    def note(status: str, message: str) -> None:
        about = {"overrides": config["overrides"], "problem": config["problem"]["name"]}
        if not distributed.rank():
            with suppress(RunFailed):
                write_metrics(folder, {"status": status, "error": message, **about})

    try:
        yield
    except KeyboardInterrupt as interrupt:
        message = f"Interrupted. Carry on with: {resume_command(folder)}"
        note("interrupted", message)
        raise KeyboardInterrupt(message) from interrupt
    except (RunFailed, OSError) as error:
        message = str(error)
        if files.has_checkpoint(folder):
            message += f"\nThe last good checkpoint is kept in {folder}."
        note("failed", message)
        raise RunFailed(message) from error
