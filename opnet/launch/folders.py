"""Where runs and sweeps go."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import cast

from omegaconf import DictConfig, OmegaConf

from opnet.config.compose import explained
from opnet.errors import UserError


@contextmanager
def reserved(place: DictConfig) -> Iterator[Path]:
    """Make the folder of `hydra.run` or `hydra.sweep`, and remove it again if nothing was put in it.

    A folder named after the clock gets a number if it is taken: of two commands that race, one makes it.
    """
    with explained():
        wanted = Path(place.dir).expanduser().absolute()
    by_clock = "${now:" in cast(dict[str, str], OmegaConf.to_container(place))["dir"]
    try:
        made = [folder for folder in (wanted, *wanted.parents) if not folder.exists()]
        wanted.parent.mkdir(parents=True, exist_ok=True)
        if by_clock:
            wanted = make_numbered(wanted)
            made = [wanted, *made[1:]]
        wanted.mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot make the folder {wanted}: {error.strerror}.\n"
            "Choose another with hydra.run.dir=DIR, or hydra.sweep.dir=DIR for a sweep."
        ) from None
    try:
        yield wanted
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def make_numbered(wanted: Path) -> Path:
    folder, numbers = wanted, count(2)
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = wanted.with_name(f"{wanted.name}_{next(numbers)}")
        else:
            return folder
