"""Hydra's loader, taught about problem files. Runs, sweeps and launchers all compose through it.

Hydra selects the groups' options and reads its own settings. The problem file and the typed values are put
in here, because Hydra can neither take an option by path nor explain a mistyped key.
"""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from opnet.config.options import CONF, GROUPS
from opnet.config.overrides import apply, assign, parse, quoted, samples
from opnet.config.problem_file import drop_stale_reference, literal, read_problem
from opnet.config.schema import Settings
from opnet.config.sources import start_hydra
from opnet.errors import UserError, suggest

SCHEMA: dict[str, Any] = asdict(Settings()) | {"problem": {}}


class Loader(ConfigLoader):
    """`hydra` is the application that composes through it. `fixed` overrides its own settings."""

    def __init__(self, config_dir: str | None = None, config_path: str | None = None) -> None:
        for folder in filter(None, (config_dir, config_path)):
            if not Path(folder).is_dir():
                raise UserError(f"The configuration folder {folder} does not exist.")
        ConfigStore.instance().store("opnet_schema", SCHEMA)
        users = [Path(config_dir).resolve()] if config_dir else []
        self.hydra = start_hydra(Path(config_path or CONF).resolve(), users)
        self.plain, self.hydra.config_loader = self.hydra.config_loader, self
        self.fixed: dict[str, Any] = {}
        # A sweep asks for the same options over and over, and must not see a file change halfway.
        self.composed: dict[tuple[Any, ...], tuple[DictConfig, dict[str, Any]]] = {}

    def load_configuration(
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, *_: Any, **__: Any
    ) -> DictConfig:
        if config_name is None:  # --hydra-help asks for Hydra's settings alone.
            return self.plain.load_configuration(None, overrides, run_mode)
        typed = [parse(line) for line in overrides]
        if run_mode == RunMode.RUN and (swept := [one for one in typed if one.is_sweep_override()]):
            raise UserError(
                f"'{swept[0].input_line}' gives several values.\n"
                "Sweep over them with `opnet train -m`, or write a list in brackets: [1,2]."
            )
        # A sweep's own configuration is that of its first job.
        single = [one if one.is_hydra_override() else parse(samples(one, self)[0]) for one in typed]
        choices = list(filter(self.is_for_hydra, single))
        key = (config_name, *(one.input_line for one in choices))
        if key not in self.composed:
            config = self.plain.load_configuration(config_name, for_hydra(choices), run_mode)
            self.composed[key] = config, literal(read_problem(self.problem_file(config, choices)))
        config, problem = copy.deepcopy(self.composed[key])
        settings = with_values(config, problem, [one for one in single if one not in choices])
        with open_dict(config):
            for name in [*config, *settings]:
                if name != "hydra":
                    config[name] = settings.get(name)
        record_overrides(config.hydra, [one for one in typed if not one.is_hydra_override()])
        config.hydra.merge_with(self.fixed)
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        overrides: Any = OmegaConf.to_container(master_config.hydra.overrides.hydra)
        name = master_config.hydra.job.config_name
        config = self.load_configuration(name, overrides + sweep_overrides, RunMode.RUN)
        OmegaConf.copy_cache(master_config, config)  # Every job has the sweep's own `now`.
        return config

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> Any:
        choices = list(filter(self.is_for_hydra, map(parse, overrides)))
        return self.plain.compute_defaults_list(config_name, for_hydra(choices), run_mode)

    def get_search_path(self) -> Any:
        return self.plain.get_search_path()

    def get_sources(self) -> Any:
        return self.plain.get_sources()

    def list_groups(self, parent_name: str) -> list[str]:
        return self.plain.list_groups(parent_name)

    def get_group_options(self, *arguments: Any, **options: Any) -> list[str]:
        return self.plain.get_group_options(*arguments, **options)

    def is_for_hydra(self, override: Override) -> bool:
        """Hydra acts on its own settings, and on the choice of a group's option."""
        key = override.key_or_group
        if override.is_hydra_override():
            return True
        is_group = key in GROUPS or (key.partition(".")[0] not in SCHEMA and self.get_group_options(key))
        return bool(is_group) and not isinstance(override.value(), dict)

    def problem_file(self, config: DictConfig, choices: list[Override]) -> Path:
        typed = [str(one.value()) for one in choices if one.key_or_group == "problem"]
        option = typed[-1] if typed else str(config.hydra.runtime.choices.get("problem"))
        if option.endswith((".yaml", ".yml")):
            return Path(option).expanduser()
        for source in config.hydra.runtime.config_sources:
            file = Path(source.path, "problem", f"{option}.yaml")
            if source.schema in ("opnet", "file") and file.is_file():
                return file
        if "/" in option:
            return Path(option).expanduser()
        if Path(f"{option}.yaml").is_file():
            raise UserError(f"Unknown problem '{option}'. For the file here, write problem={option}.yaml.")
        raise UserError(f"Unknown problem '{option}'. {suggest(option, self.get_group_options('problem'))}")


def record_overrides(hydra: DictConfig, task: list[Override]) -> None:
    """Hydra was shown only some of them, and sweepers and folders' names need all."""
    hydra.overrides.task = [one.input_line for one in task]
    naming = hydra.job.config.override_dirname
    named = sorted(str(one.input_line) for one in task if one.key_or_group not in naming.exclude_keys)
    hydra.job.override_dirname = naming.item_sep.join(named).replace("=", naming.kv_sep)


def for_hydra(choices: list[Override]) -> list[str]:
    """The choices as Hydra takes them. A group of opnet's needs no `+`, and a problem's path is left out."""
    lines = []
    for override in choices:
        group, option = override.key_or_group, str(override.value())
        is_path = group == "problem" and not option.isidentifier()
        is_no_experiment = group == "experiment" and override.value() is None
        if group not in GROUPS or (override.is_delete() and group != "problem"):
            lines.append(str(override.input_line))
        elif not (is_path or is_no_experiment):
            lines.append(f"{override.get_key_element().lstrip('+~')}={quoted(option)}")
    return lines


def with_values(config: DictConfig, problem: dict[str, Any], overrides: list[Override]) -> dict[str, Any]:
    """The settings as plain data: the problem file, then an experiment's changes, then what was typed."""
    settings: Any = OmegaConf.to_container(config)
    del settings["hydra"]
    from_experiment, settings["problem"] = settings.get("problem") or {}, copy.deepcopy(problem)
    assign(settings, "problem", [], from_experiment, adding=True)
    for override in overrides:
        refuse_renaming(override)
        apply(override, settings)
    drop_stale_reference(settings["problem"], problem)
    return settings


def refuse_renaming(override: Override) -> None:
    """An option's name comes with its other keys, so changing the name alone would change nothing."""
    group, _, key = override.key_or_group.partition(".")
    if group in GROUPS and key == "name":
        raise UserError(f"Choose an option with {group}={override.value()}, not with {group}.name.")
