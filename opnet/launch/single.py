"""One run, from the command line or from Python, alone or as one of torchrun's processes."""

from __future__ import annotations

import io
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import JobStatus, run_job
from hydra.types import HydraContext, RunMode

from opnet.config.compose import explained, resolved
from opnet.config.loader import Loader
from opnet.config.overrides import task_overrides
from opnet.config.problem_file import literal
from opnet.fit import distributed
from opnet.launch.folders import reserved
from opnet.launch.process import announce_planning
from opnet.report.figures.worker import figure_worker

if TYPE_CHECKING:
    from opnet.runs.pipeline import Run


def train(overrides: list[str], config_dir: str | None = None) -> Run:
    return run(Loader(config_dir), "config", overrides)


def run(loader: Loader, config_name: str, overrides: list[str]) -> Run:
    with explained():
        config = loader.load_configuration(config_name, overrides, RunMode.RUN)
        callbacks = Callbacks(config)
    settings = resolved(config)
    typed = task_overrides(overrides)
    config.hydra.mode = RunMode.RUN
    if distributed.rank() == 0:
        announce_planning()
        figure_worker.start()

    from opnet.runs import pipeline

    with ExitStack() as stack:
        stack.enter_context(distributed.joined())
        if distributed.rank() == 0:
            folder = distributed.from_first(stack.enter_context(reserved(config.hydra.run)))
        else:
            folder = distributed.from_first(Path())
            stack.enter_context(redirect_stdout(io.StringIO()))
        config.hydra.run.dir = literal(str(folder))
        callbacks.on_run_start(config=config, config_name=config_name)
        outcome = run_job(
            task_function=lambda _: pipeline.train(settings, typed, folder),
            config=config,
            job_dir_key="hydra.run.dir",
            job_subdir_key=None,
            hydra_context=HydraContext(loader, callbacks),
        )
        callbacks.on_run_end(config=config, config_name=config_name, job_return=outcome)
    if outcome.status != JobStatus.COMPLETED:
        raise outcome._return_value  # The public property would first print a line of Hydra's own.
    return outcome.return_value
