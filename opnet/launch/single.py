"""One run, from the command line or from Python, alone or as one of torchrun's processes."""

from __future__ import annotations

import io
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from hydra.types import RunMode

from opnet.config.compose import explained, resolved
from opnet.config.loader import Loader
from opnet.config.overrides import task_overrides
from opnet.config.problem_file import literal
from opnet.fit import distributed
from opnet.launch.folders import reserved
from opnet.launch.process import announce_planning, forgiving_output
from opnet.report.figures.worker import figure_worker

if TYPE_CHECKING:
    from opnet.runs.pipeline import Run


def train(overrides: list[str], config_dir: str | None = None) -> Run:
    with forgiving_output():
        return run(Loader(config_dir), "config", overrides)


def run(loader: Loader, config_name: str, overrides: list[str]) -> Run:
    with explained():
        config = loader.load_configuration(config_name, overrides, RunMode.RUN)
    settings = resolved(config)
    typed = task_overrides(overrides)
    if distributed.rank() == 0:
        announce_planning()
        figure_worker.start()

    from opnet.runs import pipeline

    def work(_: object) -> Run | Exception:
        """A failure is handed back, since Hydra would print a line of its own before raising it."""
        hydra: Any = HydraConfig.get()
        configure_log(hydra.job_logging, hydra.verbose)
        try:
            return pipeline.train(settings, typed, folder)
        except Exception as error:
            return error

    with ExitStack() as stack:
        stack.enter_context(distributed.joined(settings["device"]))
        if distributed.rank() == 0:
            folder = distributed.from_first(stack.enter_context(reserved(config.hydra.run)))
        else:
            folder = distributed.from_first(Path())
            stack.enter_context(redirect_stdout(io.StringIO()))
        loader.fixed = {"mode": RunMode.RUN, "run": {"dir": literal(str(folder))}}
        outcome = loader.hydra.run(config_name, work, overrides, with_log_configuration=False).return_value
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
