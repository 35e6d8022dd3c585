"""Data-parallel training under torchrun. Anywhere else there is one process, and all this does nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from opnet.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Value = TypeVar("Value")


def size() -> int:
    """The number of processes. Clusters set WORLD_SIZE for other ends too, so torchrun's own mark decides."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def rank() -> int:
    return int(os.environ["RANK"]) if size() > 1 else 0


@contextmanager
def joined(device: str) -> Iterator[None]:
    """Be one of torchrun's processes, each on its own GPU unless `device` is the CPU. It may be nested."""
    if size() == 1:
        yield
        return
    import torch
    from torch import distributed

    if distributed.is_initialized():
        yield
        return
    gpus = 0 if device == "cpu" else torch.cuda.device_count()
    processes = int(os.environ["LOCAL_WORLD_SIZE"])
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(f"torchrun's processes cannot share device={device}. Set device=cuda or device=cpu.")
    if 0 < gpus < processes:
        raise UserError(
            f"Each process needs a GPU of its own, and this machine has {gpus} for {processes}. "
            f"Use --nproc-per-node {gpus}, or device=cpu."
        )
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, with a single all-reduce."""
    if size() == 1:
        return
    import torch
    from torch import distributed

    with torch.no_grad():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        distributed.all_reduce(flat)
        flat /= size()
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))


def from_first(value: Value) -> Value:
    """The value that rank 0 passed, in every process."""
    if size() == 1:
        return value
    from torch import distributed

    box = [value]
    distributed.broadcast_object_list(box)
    return box[0]
