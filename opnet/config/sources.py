"""Two Hydra plugins: opnet reads the files of its groups itself, and looks in the user's folder first."""

import re
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from opnet.config.problem_file import OptionLoader, read_yaml
from opnet.errors import UserError

#: The user's folders, while opnet starts Hydra. Any other Hydra application in this process is left alone.
STARTING: ContextVar[list[Path] | None] = ContextVar("starting", default=None)


class Folder(ConfigSource):
    """A problem is never interpolated, so Hydra sees each as empty, and the loader puts it in."""

    @staticmethod
    def scheme() -> str:
        return "opnet"

    def file(self, config_path: str) -> Path:
        return Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        if self.provider == "main":
            return config_path.startswith("problem/") or self.file(config_path).is_file()
        return self.file(config_path).is_file() and self.file(config_path) != self.file("config")

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file(config_path)
        is_problem = config_path.startswith("problem/")
        content, text = ({}, "") if is_problem else read_yaml(file, OptionLoader, "configuration file")
        if content and not isinstance(content, dict):
            raise UserError(f"The configuration file {file} must hold settings by name.")
        directive = re.match(r"(?:\s*#.*\n)*?\s*#\s*@package +(\S+)", text)
        header = {"package": directive[1] if directive else None}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content or {}), header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        paths = sorted(Path(self.path, config_path).iterdir())
        groups = [path.name for path in paths if path.is_dir()]
        options = [path.stem for path in paths if path.suffix == ".yaml"]
        if results_filter is None:
            return groups + options
        return groups if results_filter == ObjectType.GROUP else options


class UsersFirst(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if (folders := STARTING.get()) is None:
            return
        main = next(element for element in search_path.get_path() if element.provider == "main")
        main.path = f"{Folder.scheme()}://{main.path}"
        for folder in folders:
            search_path.prepend("command-line", f"{Folder.scheme()}://{folder}", SearchPathQuery("main"))


def start_hydra(main: Path, users: list[Path]) -> Any:
    """A Hydra of opnet's own. The caller may be a Hydra application too, and keeps its own."""
    for plugin in (Folder, UsersFirst):
        Plugins.instance().register(plugin)
    shared = GlobalHydra.instance()
    callers, token = shared.hydra, STARTING.set(users)
    try:
        shared.clear()
        initialize_config_dir(str(main), job_name="opnet", version_base="1.3")
        return shared.hydra
    finally:
        shared.hydra = callers
        STARTING.reset(token)
