"""From overrides to the checked, plain configuration that a job receives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from opnet.config.loader import Loader
from opnet.config.validation import validated
from opnet.errors import UserError, suggest


def compose(overrides: Sequence[str], config_dir: str | None = None) -> dict[str, Any]:
    """The settings of one run, resolved and checked. `config_dir` holds the user's own options."""
    with explained():
        return resolved(Loader(config_dir).load_configuration("config", list(overrides), RunMode.RUN))


def resolved(config: DictConfig) -> dict[str, Any]:
    """A composed configuration without Hydra's own part, resolved and checked."""
    with explained():
        plain = {str(key): plain_value(config[key]) for key in config if key != "hydra"}
    return validated(plain)


def plain_value(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


@contextmanager
def explained() -> Iterator[None]:
    """Turns the complaints of Hydra and OmegaConf into short messages for the user."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error, MissingConfigException) and error.options:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            message = f"Unknown {group} '{option}'. {suggest(option, error.options)}"
            if group.startswith("hydra/"):
                message += " More come with the extras joblib, slurm and optuna."
            raise UserError(message) from None
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
        message = f"{error}\n{cause}".partition("Config search path:")[0]
        noise = ("To append", "reference_type", "object_type")
        lines = [line for line in message.splitlines() if line.strip() and not line.strip().startswith(noise)]
        raise UserError("\n".join(lines)) from None
