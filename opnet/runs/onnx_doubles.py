"""Double precision in ONNX: stand-ins for what its exporter and its runtime have only in single."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

aten = torch.ops.aten


def with_stand_ins(program: ExportedProgram) -> ExportedProgram:
    image_operations = (aten.conv2d.default, aten.avg_pool2d.default, aten.upsample_nearest2d.vec)
    table: dict[Any, Callable[..., Tensor]] = {aten.acos.default: _acos, aten.atan2.default: _atan2}
    table |= {operation: _in_single(operation) for operation in image_operations}
    return program.run_decompositions({operation: _for_doubles(own) for operation, own in table.items()})


def exact_scalar(s: Any, dtype: int = 1, layout: str = "", device: str = "", pin_memory: bool = False) -> Any:
    """`aten.scalar_tensor` in ONNX. The exporter's own version passes every number through float32."""
    from onnxscript import ir, opset18

    onnx: Any = opset18
    value = onnx.Constant(value=ir.tensor(s, dtype=ir.DataType.DOUBLE)) if isinstance(s, float) else s
    return onnx.Cast(value, to=dtype)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """A Newton step cubes the error of the angle in single precision."""
    rough = torch.atan2(y.float(), x.float()).double()
    cos, sin = torch.cos(rough), torch.sin(rough)
    return rough + (y * cos - x * sin) / (x * cos + y * sin).clamp(min=1e-30)


def _acos(x: Tensor) -> Tensor:
    return _atan2(((1 - x) * (1 + x)).sqrt(), x)


def _in_single(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *given: operation(*(a.float() if isinstance(a, Tensor) else a for a in given)).double()


def _for_doubles(stand_in: Callable[..., Tensor]) -> Callable[..., Any]:
    return lambda x, *rest: stand_in(x, *rest) if x.dtype == torch.float64 else NotImplemented
