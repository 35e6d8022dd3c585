"""An accelerator for machines that have none.

Its tensors claim to be on the meta device and compute on the CPU. As on a GPU, they do not mix with CPU
tensors or turn into NumPy arrays. Whatever would make the host wait for a GPU is noted in `waits`.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, CPU, aten = torch.device("meta"), torch.device("cpu"), torch.ops.aten
MAY_MIX = {aten.copy_, aten.index, aten.index_put_, aten.index_put}
NEED_VALUES = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal}
NOT_ON_MPS = {aten._linalg_eigh, aten.linalg_qr, aten._linalg_svd, aten.linalg_lstsq}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        remote = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        remote.held = values
        return remote

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("A tensor of the simulated device outlived it.")

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        assert force, "NumPy cannot read a tensor on the device."
        return self.detach().cpu().numpy()


def refuse_as_mps(kind, result):
    """That includes a copy to the CPU that widens on the way, which on MPS gives zeros."""
    if kind in NOT_ON_MPS:
        raise NotImplementedError(f"{kind} is not implemented for this device.")
    if any(getattr(leaf, "dtype", None) in (torch.float64, torch.complex128) for leaf in tree_leaves(result)):
        raise TypeError(f"{kind} needs float64, which this device does not have.")


class Operations(TorchDispatchMode):
    def __init__(self, waits, like_mps):
        super().__init__()
        self.waits, self.like_mps = waits, like_mps

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kind, kwargs = operation.overloadpacket, dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        remote = any(isinstance(tensor, Remote) for tensor in tensors)
        mixed = remote and any(not isinstance(tensor, Remote) and tensor.dim() for tensor in tensors)
        assert not mixed or kind in MAY_MIX, f"{operation} mixes devices."
        if mixed and kind is not aten.copy_:
            assert isinstance(args[0], Remote), f"{operation} indexes a CPU tensor from the device."
        ends_remote = kwargs["device"] == DEVICE if kwargs.get("device") else remote
        moves = kind is aten._to_copy and ends_remote != remote
        masks = kind is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if mixed or moves or (remote and (masks or kind in NEED_VALUES)):
            self.waits.append(str(operation))
        if kwargs.get("device"):
            kwargs["device"] = CPU
        owners = {id(t.held) if isinstance(t, Remote) else id(t): t for t in tensors}
        args, kwargs = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
        result = operation(*args, **kwargs)
        if self.like_mps and (remote or ends_remote):
            refuse_as_mps(kind, result)
        if not ends_remote:
            return result
        changed = owners if operation._schema.is_mutable else {}
        return tree_map_only(
            torch.Tensor, lambda t: changed[id(t)] if id(t) in changed else Remote(t), result
        )


class Constructors(TorchFunctionMode):
    """Tensors made from Python's numbers, and lists used as indices, never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **{**kwargs, "device": CPU}).to(DEVICE)
        if function is torch.Tensor.__setitem__ and isinstance(args[0], Remote):
            value = args[2] if isinstance(args[2], torch.Tensor) else args[0].new_full((), args[2])
            return function(*args[:2], value)
        return function(*args, **kwargs)


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)


@contextlib.contextmanager
def simulated(like_mps=False):
    """Within it, `DEVICE` works. It gives the list of waits."""
    waits = []
    with Operations(waits, like_mps), Constructors(), mock.patch("torch.Generator", Generator):
        yield waits
