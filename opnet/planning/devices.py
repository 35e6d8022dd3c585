"""Where a run trains."""

import torch

from opnet.errors import UserError


def accelerators() -> list[str]:
    """The devices that this machine has beside the CPU, with the one that `auto` takes first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cuda", *gpus] if torch.cuda.is_available() else []


def devices() -> list[str]:
    return [*accelerators(), "cpu", *(["mps"] if torch.backends.mps.is_available() else [])]


def find_device(name: str | None) -> torch.device:
    present = devices()
    if name not in (None, "auto", *present):
        raise UserError(f"There is no device '{name}' here. Choose from: auto, {', '.join(present)}.")
    return torch.device(name if name in present else present[0])
