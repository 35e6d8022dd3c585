"""Where gradient steps are taken, and with what arithmetic. All else is done on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opnet.errors import UserError

CPU = torch.device("cpu")


def accelerators() -> list[str]:
    """The devices that this machine has beside the CPU, with the one that `auto` takes first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cuda", *gpus] if torch.cuda.is_available() else []


def devices() -> list[str]:
    return [*accelerators(), "cpu", *(["mps"] if torch.backends.mps.is_available() else [])]


def find_device(name: str | None) -> tuple[torch.device, str]:
    """The device for the setting `name`, and the reason for it."""
    present = devices()
    if name not in (None, "auto", *present):
        raise UserError(f"There is no device '{name}' here. Choose from: auto, {', '.join(present)}.")
    device = torch.device(name if name in present else present[0])
    if device == CPU or not (cause := _failure_of(device, torch.float32)):
        return device, "as set" if name in present else "the best here"
    why = f"this build of PyTorch cannot run on {device} ({cause})"
    if name in present:
        raise UserError(f"Cannot use device={name}, since {why}. Install one that can, or set device=cpu.")
    return CPU, why


def device_for_steps(name: str | None, dtype: torch.dtype) -> tuple[torch.device, str]:
    """That of `find_device`, or the CPU if it lacks this type of number."""
    device, why = find_device(name)
    return (CPU, f"{device} has no {dtype}") if _failure_of(device, dtype) else (device, why)


def _failure_of(device: torch.device, dtype: torch.dtype) -> str:
    """Why a sum fails there, if it does: a wheel may have no kernels for an old GPU, and MPS no float64."""
    try:
        torch.ones(2, dtype=dtype, device=device).sum().item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        return str(error).splitlines()[0]
    return ""


@contextmanager
def full_precision() -> Iterator[None]:
    """TF32 and bfloat16 products keep three digits. They are the default for convolutions on a GPU."""
    backends = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision
