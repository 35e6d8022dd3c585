"""An operator as one file that runs without opnet: a PyTorch program or an ONNX graph."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import io
import itertools
import keyword
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from opnet.data.cases import Signature
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.files import check_output, write_output
from opnet.geometry.solids import Solids, primitives
from opnet.numerics.curved import holds
from opnet.problem.expression import Leaf, Symbol, evaluate
from opnet.problem.shape import Shape
from opnet.runs.folder import StoredRun
from opnet.runs.onnx_doubles import exact_scalar, with_stand_ins
from opnet.runs.refusals import moving_mesh, point_rules, refuse_unfinished, shape_of
from opnet.runs.surrogate import load


def argument_names(signature: Signature) -> list[str]:
    """The inputs, then `points` if there are coordinates."""
    if "points" in (*signature.sensors, *signature.outputs):
        raise UserError("Exported files use the name 'points' for the points, so no input or output may.")
    return [*signature.sensors, *(["points"] if signature.domain else [])]


def as_keyword(name: str) -> str:
    """The nearest name that Python takes as a keyword argument: `lambda_` for `lambda`, `X_0` for `X.0`."""
    name = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{name}_" if keyword.iskeyword(name) or name in ("self", "torch") else name


class _Standalone(nn.Module):
    """Takes each input and `points`, (count, coordinates), by name; gives each output, (cases, count).

    If `checked`, it gives NaN for the cases and the points that `predict` refuses.
    """

    def __init__(self, run: StoredRun, checked: bool) -> None:
        super().__init__()
        self.operator, signature = run.operator, run.signature
        wanted = [Field(name, (0,) * len(signature.domain)) for name in signature.outputs]
        rules = {name: list(point_rules(run, name)) for name in signature.outputs}
        mesh, shape = moving_mesh(run), shape_of(run)

        def forward(**given: Tensor) -> dict[str, Tensor]:
            inputs = {name: given[as_keyword(name)] for name in signature.sensors}
            ask = self.operator(inputs)
            if signature.domain:
                found = ask(Points(given["points"].T[:, None].unbind(), grid=False), wanted)
                answers = {field.name: values for field, values in found.items()}
            else:
                answers = {f.name: values[:, None] for f, values in ask(Points((), True), wanted).items()}
            if not checked:
                return answers
            cases = run.coverage.covers(inputs)[:, None]
            if mesh:
                cases = cases & mesh.covers(inputs, given["points"][None])
            if shape and shape.file and (own := self.operator.mesh_at_rest()):
                asked = Points(given["points"].T[:, None].unbind(), grid=False)
                cases = cases & holds(own.simplices, own.positions, asked)
            elif shape:
                cases = cases & _in_shape(shape, inputs, given["points"])
            for name, values in answers.items():
                covered = cases
                for rule in rules[name]:
                    places = torch.stack([given["points"][:, axis] for axis in rule.axes], dim=1)
                    covered = covered & rule.covers(places.double())
                answers[name] = torch.where(covered, values, torch.nan)
            return answers

        # The exported program takes its argument names from here.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(as_keyword(name), kind) for name in argument_names(signature)]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _in_shape(shape: Shape, inputs: dict[str, Tensor], points: Tensor) -> Tensor:
    """`Shape.contains` without its short cuts, which depend on the values."""
    scalars: dict[Leaf, Tensor] = {Symbol(name): inputs[name].double() for name in shape.inputs}
    zero = 0 * next(iter(scalars.values()), torch.zeros(1, dtype=torch.float64))
    arguments = {
        item: torch.stack([zero + evaluate(node, scalars) for node in item.arguments], -1)[:, None]
        for item in primitives(shape.solid)
    }
    solids = Solids(shape.bounds, shape.solid, shape.parts, {}, arguments)
    x = torch.stack([points[:, axis] for axis in shape.axes], -1).double()
    nudges = x.new_tensor(
        list(itertools.product((-2 * solids.nearness, 0, 2 * solids.nearness), repeat=len(shape.axes)))
    )
    return (
        solids.holds(shape.solid, (x + nudges[:, None]).flatten(0, 1)[None])
        .unflatten(1, (len(nudges), -1))
        .any(1)
    )


def _trace(run: StoredRun, checked: bool) -> ExportedProgram:
    operator, signature = run.operator, run.signature
    like, cases = operator.like, Dim("cases")
    # Saving expects each tensor to fill a storage of its own.
    for buffer in operator.buffers():
        buffer.data = buffer.clone(memory_format=torch.contiguous_format)
    # An example axis of length 1 would be taken to have that length always.
    examples = {
        as_keyword(name): like.new_ones(3, *map(len, axes.values()))
        for name, axes in signature.sensors.items()
    }
    free = {name: {0: cases} for name in examples}
    if signature.domain:
        examples["points"] = like.new_tensor(list(signature.domain.values())).mean(1).repeat(5, 1)
        free["points"] = {0: Dim("count")}
    program = torch.export.export(_Standalone(run, checked).eval(), (), examples, dynamic_shapes=free)
    # The file is for other people, and stack traces hold this machine's paths.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def write_pt2(run: StoredRun, checked: bool, path: Path) -> None:
    buffer = io.BytesIO()
    torch.export.save(_trace(run, checked), buffer)
    write_output(path, buffer.getbuffer())


def write_onnx(run: StoredRun, checked: bool, path: Path) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise UserError("Writing ONNX needs an extra: pip install 'opnet[onnx]'. A .pt2 file needs none.")
    from onnxscript import optimizer

    with _quietly():
        program = _trace(run, checked)
        graph: Any = torch.onnx.export(
            with_stand_ins(program),
            custom_translation_table={torch.ops.aten.scalar_tensor.default: exact_scalar},
            input_names=argument_names(run.signature),
            output_names=run.signature.outputs,
            verbose=False,
            # Its rewriting drops the addition of any constant under 1e-8, which in metres can be the answer.
            optimize=False,
        )
    optimizer.fold_constants(graph.model)
    optimizer.remove_unused_nodes(graph.model)
    write_output(path, graph.model_proto.SerializeToString())


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The ONNX exporter warns of its own internals, and of every optional library that is not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


EXPORTERS = {".pt2": write_pt2, ".onnx": write_onnx}


def export(run: Path, output: Path, allow_outside: bool = False, trust: bool = False) -> None:
    check_output(output, EXPORTERS)
    opened = load(run, trust).run
    if not allow_outside:
        refuse_unfinished(opened)
    signature, dtype = opened.signature, str(opened.operator.like.dtype).removeprefix("torch.")
    EXPORTERS[output.suffix.lower()](opened, not allow_outside, output)
    refusals = "answers any question" if allow_outside else "gives NaN where predict would refuse"
    print(f"Wrote {output}. It works in {dtype}, and {refusals}.")
    for name, sensors in signature.sensors.items():
        print(f"  in   {name} ({', '.join(['cases', *(str(len(axis)) for axis in sensors.values())])})")
    if signature.domain:
        print(f"  in   points (count, {len(signature.domain)}), with columns {', '.join(signature.domain)}")
    for name in signature.outputs:
        print(f"  out  {name} (cases, {'count' if signature.domain else 1})")
