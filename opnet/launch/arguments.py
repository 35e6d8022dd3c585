"""The arguments of `opnet train` and `opnet check`: overrides, with Hydra's flags anywhere among them."""

import os
import re
from argparse import Namespace
from contextlib import suppress
from difflib import get_close_matches
from itertools import pairwise

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.main import _get_rerun_conf
from hydra.types import RunMode

from opnet.config.compose import explained, resolved
from opnet.config.loader import Loader
from opnet.config.overrides import task_overrides
from opnet.errors import UserError, suggest
from opnet.launch import single, sweep
from opnet.launch.attempts import conclude_run
from opnet.launch.process import announce_planning


def train(arguments: list[str]) -> None:
    flags, loader = read(arguments)
    with explained():
        if show(flags, loader):
            return
        is_sweep = flags.multirun or asks_for_sweep(flags, loader)
    if is_sweep:
        sweep.run(loader, flags.config_name, flags.overrides)
    else:
        conclude_run(single.run(loader, flags.config_name, flags.overrides))


def asks_for_sweep(flags: Namespace, loader: Loader) -> bool:
    """An experiment can hold a whole sweep."""
    config = loader.load_configuration(flags.config_name, flags.overrides, RunMode.MULTIRUN)
    return config.hydra.mode == RunMode.MULTIRUN


def check(arguments: list[str]) -> None:
    flags, loader = read(arguments)
    with explained():
        if show(flags, loader):
            return
        settings = resolved(loader.load_configuration(flags.config_name, flags.overrides, RunMode.RUN))
    announce_planning()

    from opnet.runs import pipeline

    print(pipeline.check(settings, task_overrides(flags.overrides)))


def complete(query: str) -> None:
    """Answer the shell. Hydra expects the overrides right after the program's name."""
    line, found = re.subn(r" (train|check) ", " ", os.environ.get("COMP_LINE", ""), count=1)
    os.environ["COMP_LINE"] = line
    if found:
        with suppress(UserError):
            train(["--shell-completion", query])


def read(arguments: list[str]) -> tuple[Namespace, Loader]:
    parser = get_args_parser()
    parser.prog, parser.usage = "opnet", "opnet train [OVERRIDES] [-m]; --hydra-help lists the flags"
    parser.set_defaults(config_name="config")
    flags, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        known = [flag for flag in parser._option_string_actions if flag.startswith("--")]
        raise unknown_flag(unknown[0], arguments, known)
    if flags.package and not flags.cfg:  # -p and --p are short for it.
        raise UserError(f"--package goes with --cfg. Settings take no dashes: p={flags.package}")
    if sum(map(bool, (flags.run, flags.multirun, flags.cfg, flags.info, flags.shell_completion))) > 1:
        raise UserError("Give only one of --run, --multirun, --cfg, --info and --shell-completion.")
    if flags.resolve and not (flags.cfg or flags.help):
        raise UserError("--resolve goes with --cfg, as in: --cfg job --resolve")
    loader = Loader(flags.config_dir, flags.config_path)
    if flags.experimental_rerun:
        _get_rerun_conf(flags.experimental_rerun, [])
        flags.overrides = [*HydraConfig.get().overrides.task, *flags.overrides]
    return flags, loader


def unknown_flag(word: str, arguments: list[str], known: list[str]) -> UserError:
    """Either one of Hydra's flags misspelt, or a setting written as --steps=200 or --steps 200."""
    name, _, value = word.partition("=")
    following = dict(pairwise(arguments)).get(word, "")
    value = value or ("" if "=" in following or following.startswith("--") else following)
    if value and not get_close_matches(name, known, cutoff=0.8):
        return UserError(f"Unknown flag '{name}'. Settings take no dashes: {name.lstrip('-')}={value}")
    return UserError(f"Unknown flag '{name}'. {suggest(name, known)}")


def show(flags: Namespace, loader: Loader) -> bool:
    """Answer a flag that asks Hydra for information, if there is one."""
    hydra, name = Hydra("opnet", loader), flags.config_name
    if flags.help:
        hydra.app_help(name, get_args_parser(), flags)
    elif flags.hydra_help:
        hydra.hydra_help(name, get_args_parser(), flags)
    elif flags.cfg == "hydra" and flags.resolve:  # The folders are named after the problem, so keep it.
        hydra.show_cfg(name, flags.overrides, "all", flags.package or "hydra", resolve=True)
    elif flags.cfg:
        hydra.show_cfg(name, flags.overrides, flags.cfg, flags.package, flags.resolve)
    elif flags.info:
        hydra.show_info(flags.info, name, flags.overrides)
    elif flags.shell_completion:
        hydra.shell_completion(name, flags.overrides)
    else:
        return False
    return True
