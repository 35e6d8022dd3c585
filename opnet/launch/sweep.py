"""A sweep: checked and recorded here, then carried out by Hydra's sweeper and launcher."""

import math
import multiprocessing
from contextlib import ExitStack, redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from opnet.config.compose import explained, resolved
from opnet.config.loader import Loader
from opnet.config.overrides import limit_jobs, parse, samples, task_overrides
from opnet.config.problem_file import literal
from opnet.errors import RunFailed, UserError
from opnet.fit import distributed
from opnet.launch import folders
from opnet.launch.attempts import attempt, conclude_sweep, running
from opnet.launch.process import describe, spare_collections
from opnet.report.figures.worker import figure_worker
from opnet.report.records import CONFIG
from opnet.runs.lock import resume_command

#: Of a search over more values of one key than this, only the first and the last are checked beforehand.
MOST_TRIED = 100


def run(loader: Loader, config_name: str, overrides: list[str]) -> None:
    if distributed.size() > 1:
        raise UserError("torchrun shares out one run. For a sweep, leave it out and set hydra/launcher.")
    loader.fixed = {"mode": RunMode.MULTIRUN}
    with explained():
        master = loader.load_configuration(config_name, overrides, RunMode.MULTIRUN)
        swept = swept_values(loader, master)
        if master.hydra.runtime.choices["hydra/sweeper"] == "basic":
            planned = [plan(loader, master, list(job), n) for n, job in enumerate(product(*swept))]
            checked = planned
            # Written out, a shuffled sweep keeps the order that is recorded.
            overrides = [line for line in overrides if parse(line).is_hydra_override()]
            overrides += [written_out(lines) for lines in swept]
        else:
            planned, checked = [], check_search(loader, master, swept)
    if len({job["config"]["problem"]["name"] for job in planned}) > 1:
        master.problem.name = "sweep"

    keys = [parse(lines[0]).key_or_group for lines in swept if len(lines) > 1]
    with folders.reserved(master.hydra.sweep) as folder:
        folders.claim(folder, planned, keys, {path for job in checked for path in data_paths(job["config"])})
        loader.fixed["sweep"] = {"dir": literal(str(folder))}
        try:
            launch(loader, config_name, overrides, folder)
            conclude_sweep(folder)
        except UserError:
            folders.withdraw(folder)
            raise


def launch(loader: Loader, config_name: str, overrides: list[str], folder: Path) -> None:
    before = folders.subfolders(folder)
    try:
        with running(folder):
            loader.hydra.multirun(config_name, do_job, overrides)
    except Exception as error:
        if folders.subfolders(folder) == before:
            cause = str(error) or repr(error)
            raise UserError(
                f"The sweep cannot start. Check hydra.launcher and hydra.sweeper:\n{cause}"
            ) from error
        # A job's own failure is caught where it runs, so this is a worker that was killed or lost.
        raise RunFailed(f"{describe(error)}\nFinish the sweep with: {resume_command(folder)}") from error


def swept_values(loader: Loader, master: DictConfig) -> list[list[str]]:
    """For each key that is set, an override for each of its values. The last mention of a key counts."""
    configured = [f"{key}={value}" for key, value in (master.hydra.sweeper.get("params") or {}).items()]
    typed = map(parse, [*configured, *task_lines(master.hydra)])
    latest = {override.get_key_element(): override for override in typed}.values()
    sweeper, choices = master.hydra.sweeper, master.hydra.runtime.choices
    intervals: list[Any] = [one for one in latest if one.is_interval_sweep()]
    if intervals and choices["hydra/sweeper"] == "basic":
        raise UserError(
            f"'{intervals[0].input_line}' needs a search: add hydra/sweeper=optuna, or list the values."
        )
    swept = [samples(override, loader) for override in latest]
    limit_jobs(sweeper.get("n_trials") or 1, "hydra.sweeper.n_trials")
    if choices["hydra/sweeper"] == "basic" or choices.get("hydra/sweeper/sampler") == "grid":
        sizes = [len(lines) for one, lines in zip(latest, swept, strict=True) if one not in intervals]
        sizes += [abs(one.value().end - one.value().start) for one in intervals]
        limit_jobs(math.prod(sizes), "The sweep's grid")
    return swept


def written_out(lines: list[str]) -> str:
    return ",".join([lines[0], *(line.partition("=")[2] for line in lines[1:])])


def check_search(loader: Loader, master: DictConfig, swept: list[list[str]]) -> list[dict[str, Any]]:
    """A search picks its jobs as it goes, so each value is tried beside the first of the other keys'."""
    first = [lines[0] for lines in swept]
    return [
        plan(loader, master, [*first[:index], line, *first[index + 1 :]], 0)
        for index, lines in enumerate(swept)
        for line in ([lines[0], lines[-1]] if len(lines) > MOST_TRIED else lines)
    ]


def plan(loader: Loader, master: DictConfig, overrides: list[str], number: int) -> dict[str, Any]:
    """The job as a launcher will compose it. Its name is its folder within the sweep's."""
    config = loader.load_sweep_config(master, overrides)
    config.hydra.job.num = config.hydra.job.id = number
    HydraConfig.instance().set_config(config)
    return {
        "name": str(config.hydra.sweep.subdir),
        "overrides": task_overrides(overrides),
        "config": resolved(config),
    }


def data_paths(settings: dict[str, Any]) -> list[str]:
    return [path for key in ("train", "test") if (path := settings["data"][key])]


def task_lines(hydra: DictConfig) -> list[str]:
    return cast(list[str], OmegaConf.to_container(hydra.overrides.task))


def do_job(config: DictConfig) -> float:
    """What a launcher calls, maybe on another machine, and once more if the job was pre-empted."""
    spare_collections()
    figure_worker.start()

    from opnet.runs import pipeline
    from opnet.runs.folder import read_config

    hydra = cast(DictConfig, HydraConfig.get())
    folder, typed = Path(hydra.runtime.output_dir), task_lines(hydra)

    def work() -> pipeline.Run:
        settings = resolved(config)
        folders.require_same_data(Path(hydra.sweep.dir), data_paths(settings))
        if (folder / CONFIG).exists() and read_config(folder).get("overrides") == typed:
            # The sweep's folder held no run when the sweep began, so this one is the user's own.
            return pipeline.resume(folder, trust=True)
        return pipeline.train(settings, typed, folder)

    with ExitStack() as stack:
        if multiprocessing.parent_process():  # Jobs side by side would talk over each other.
            log = stack.enter_context((folder / folders.LOG).open("a", buffering=1, encoding="utf-8"))
            stack.enter_context(redirect_stdout(log))
        return attempt(folder, typed, work)
