"""The arguments of `opnet train` and `opnet check`: overrides, with Hydra's flags anywhere among them."""

import os
import re
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from opnet.config.compose import explained, resolved
from opnet.config.loader import Loader
from opnet.config.overrides import task_overrides
from opnet.errors import UserError, suggest
from opnet.launch import single, sweep
from opnet.launch.attempts import conclude_run
from opnet.launch.process import announce_planning

#: Hydra's flags, each with its spellings and what argparse is to make of it.
SWITCH = {"action": "store_true"}
INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
FLAGS: dict[str, dict[str, Any]] = {
    "--multirun -m": SWITCH | {"help": "Sweep over the listed values"},
    "--run -r": SWITCH | {"help": "Train one run"},
    "--cfg -c": {"choices": ["job", "hydra", "all"], "help": "Show the settings of job, hydra or all"},
    "--resolve": SWITCH | {"help": "With --cfg, resolve interpolations"},
    "--package -p": {"help": "With --cfg, the part to show"},
    "--info -i": {"nargs": "?", "const": "all", "choices": INFO, "help": f"Show one of: {', '.join(INFO)}"},
    "--config-dir -cd": {"help": "A folder of your own options"},
    "--config-path -cp": {"help": "A folder in place of opnet's conf/"},
    "--config-name -cn": {"default": "config", "help": "The primary configuration"},
    "--shell-completion -sc": SWITCH | {"help": "With install=bash, print a script that completes settings"},
    "--help -h": SWITCH | {"help": "Show the groups and the settings"},
    "--hydra-help": SWITCH | {"help": "Show this page"},
}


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


def check(arguments: list[str], picture: Path | None = None) -> None:
    flags, loader = read(arguments)
    with explained():
        if show(flags, loader):
            return
        settings = resolved(loader.load_configuration(flags.config_name, flags.overrides, RunMode.RUN))
    announce_planning()

    from opnet.runs import pipeline

    print(pipeline.check(settings, task_overrides(flags.overrides), picture))


def complete(query: str) -> None:
    """Answer the shell. Hydra expects the overrides right after the program's name."""
    line, found = re.subn(r" (train|check) ", " ", os.environ.get("COMP_LINE", ""), count=1)
    os.environ["COMP_LINE"] = line
    if found:
        with suppress(UserError):
            train(["--shell-completion", query])


def parser() -> ArgumentParser:
    parser = ArgumentParser(
        "opnet", "opnet train [OVERRIDES] [-m]; --hydra-help lists the flags", add_help=False
    )
    parser.add_argument("overrides", nargs="*", help="Settings, as KEY=VALUE")
    for names, options in FLAGS.items():
        parser.add_argument(*names.split(), **options)
    return parser


def read(arguments: list[str]) -> tuple[Namespace, Loader]:
    flags, unknown = parser().parse_known_intermixed_args(arguments)
    if unknown:
        raise unknown_flag(unknown[0], arguments, [names.split()[0] for names in FLAGS])
    if flags.package and not flags.cfg:  # -p and --p are short for it.
        raise UserError(f"--package goes with --cfg. Settings take no dashes: p={flags.package}")
    if sum(map(bool, (flags.run, flags.multirun, flags.cfg, flags.info, flags.shell_completion))) > 1:
        raise UserError("Give only one of --run, --multirun, --cfg, --info and --shell-completion.")
    if flags.resolve and not (flags.cfg or flags.help):
        raise UserError("--resolve goes with --cfg, as in: --cfg job --resolve")
    return flags, Loader(flags.config_dir, flags.config_path)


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
    hydra, name = loader.hydra, flags.config_name
    if flags.help:
        hydra.app_help(name, parser(), flags)
    elif flags.hydra_help:
        hydra.hydra_help(name, parser(), flags)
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
