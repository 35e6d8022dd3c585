"""Hydra's loader, taught about problem files. Runs, sweeps and launchers all compose through it.

Hydra selects the groups' options and reads its own settings. The problem file and the typed values are put
in here, because Hydra can neither take an option by path nor explain a mistyped key.
"""

import copy
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from opnet.config.options import CONF, GROUPS
from opnet.config.overrides import apply, assign, parse, samples
from opnet.config.problem_file import drop_stale_reference, literal, read_problem
from opnet.config.schema import Settings
from opnet.errors import UserError, suggest


class Repository(ConfigRepository):
    def load_config(self, config_path: str) -> ConfigResult | None:
        if config_path.startswith("problem/") and self.config_exists(config_path):
            return ConfigResult("main", config_path, OmegaConf.create(), {"package": None}, defaults_list=[])
        return super().load_config(config_path)

    def _find_object_source(self, config_path: str, object_type: ObjectType | None) -> ConfigSource | None:
        """The user's option comes before a built-in one of the same name, where Hydra would ignore it."""
        if object_type == ObjectType.CONFIG and config_path.partition("/")[0] in GROUPS:
            holders = [source for source in self.sources if source.is_config(config_path)]
            return min(holders, key=lambda source: source.provider == "main", default=None)
        return super()._find_object_source(config_path, object_type)


class Loader(ConfigLoaderImpl):
    def __init__(self, config_dir: str | None = None, config_path: str | None = None) -> None:
        version.setbase("1.3")
        setup_globals()
        ConfigStore.instance().store("opnet_schema", asdict(Settings()) | {"problem": {}})
        for folder in filter(None, (config_dir, config_path)):
            if not Path(folder).is_dir():
                raise UserError(f"The configuration folder {folder} does not exist.")
        search_path = create_config_search_path(str(Path(config_path or CONF).resolve()))
        if config_dir:
            folder = f"file://{Path(config_dir).resolve()}"
            search_path.prepend("command-line", folder, anchor=SearchPathQuery(provider="schema"))
        self.config_search_path = search_path
        self.repository = Repository(search_path)
        # A sweep asks for the same options over and over, and must not see a file change halfway.
        self.composed: dict[tuple[Any, ...], tuple[DictConfig, dict[str, Any]]] = {}

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        if config_name is None:  # --hydra-help asks for Hydra's settings alone.
            return super().load_configuration(None, overrides, run_mode)
        typed = [parse(line) for line in overrides]
        if run_mode == RunMode.RUN and (swept := [one for one in typed if one.is_sweep_override()]):
            raise UserError(
                f"'{swept[0].input_line}' gives several values.\n"
                "Sweep over them with `opnet train -m`, or write a list in brackets: [1,2]."
            )
        # A sweep's own configuration is that of its first job.
        single = [one if one.is_hydra_override() else parse(samples(one, self)[0]) for one in typed]
        choices = self.choices_among(single)
        key = (config_name, *(one.input_line for one in choices))
        if key not in self.composed:
            self.composed[key] = self.with_options(config_name, choices, run_mode)
        config, problem = copy.deepcopy(self.composed[key])
        settings = with_values(config, problem, [one for one in single if one not in choices])
        with open_dict(config):
            for name in [*config, *settings]:
                if name != "hydra":
                    config[name] = settings.get(name)
        task = [one for one in typed if not one.is_hydra_override()]
        config.hydra.overrides.task = [one.input_line for one in task]
        naming = config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(task, **naming)
        return config

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> Any:
        typed = self.choices_among(list(map(parse, overrides)))
        return super().compute_defaults_list(config_name, self.for_hydra(config_name, typed)[0], run_mode)

    def choices_among(self, overrides: list[Override]) -> list[Override]:
        """The overrides that Hydra acts on: first its own settings, then the groups' options."""
        groups = [one for one in overrides if not one.is_hydra_override() and self.is_group(one)]
        return [one for one in overrides if one.is_hydra_override()] + groups

    def is_group(self, override: Override) -> bool:
        group = override.key_or_group
        known = group in GROUPS or (group not in asdict(Settings()) and self.repository.group_exists(group))
        return known and not isinstance(override.value(), dict)

    def with_options(
        self, config_name: str | None, choices: list[Override], run_mode: RunMode
    ) -> tuple[DictConfig, dict[str, Any]]:
        """Hydra's composition of the chosen options, and the chosen problem."""
        lines, file, repository = self.for_hydra(config_name, choices)
        config = super().load_configuration(config_name, lines, run_mode)
        return config, literal(read_problem(file or problem_file(repository, config)))

    def for_hydra(
        self, config_name: str | None, choices: list[Override]
    ) -> tuple[list[str], Path | None, Any]:
        """The choices that Hydra can make, the problem's path if one was typed, and the repository."""
        lines = [str(one.input_line) for one in choices if one.is_hydra_override()]
        with warnings.catch_warnings(action="ignore"):  # Hydra says it again when it composes.
            repository = self._parse_overrides_and_create_caching_repo(config_name, lines)[1].delegate
        file = None
        for override in (one for one in choices if not one.is_hydra_override()):
            group, option = override.key_or_group, str(override.value())
            known = repository.config_exists(f"{group}/{option}")
            if group == "problem" and (option.endswith((".yaml", ".yml")) or ("/" in option and not known)):
                file = Path(option).expanduser()
            elif group not in GROUPS or (override.is_delete() and group != "problem"):
                lines.append(str(override.input_line))
            elif known:
                key = override.get_key_element().lstrip("+~")
                lines.append(f"{key}={override.get_value_element_as_str()}")
                file = None if group == "problem" else file
            elif group == "problem" and Path(f"{option}.yaml").is_file():
                raise UserError(
                    f"Unknown problem '{option}'. For the file here, write problem={option}.yaml."
                )
            elif (group, override.value()) != ("experiment", None):
                options = repository.get_group_options(group)
                raise UserError(f"Unknown {group} '{option}'. {suggest(option, options)}")
        return lines, file, repository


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


def problem_file(repository: Any, config: DictConfig) -> Path:
    option = f"problem/{config.hydra.runtime.choices.get('problem')}"
    source = repository._find_object_source(option, ObjectType.CONFIG)
    if source is None or source.scheme() != "file":
        raise UserError("The configuration names no problem file. Choose one with problem=PATH.yaml.")
    return Path(source.path) / f"{option}.yaml"


def refuse_renaming(override: Override) -> None:
    """An option's name comes with its other keys, so changing the name alone would change nothing."""
    group, _, key = override.key_or_group.partition(".")
    if group in GROUPS and key == "name":
        raise UserError(f"Choose an option with {group}={override.value()}, not with {group}.name.")
