"""Answers at the nodes of a run's own mesh, as a .vtu file for ParaView."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from opnet.errors import UserError
from opnet.files import write_output
from opnet.model.chunks import count_cases
from opnet.model.elements import MeshOperator
from opnet.numerics.simplices import subdivision
from opnet.runs.refusals import refuse_unfinished, refuse_unlike_cases
from opnet.runs.surrogate import Surrogate

SUFFIX = ".vtu"


def write_vtu(
    surrogate: Surrogate,
    inputs: Mapping[str, Tensor],
    fields: Sequence[str] | None,
    allow_outside: bool,
    path: Path,
) -> None:
    """With several cases, each field's name ends in the case's number."""
    import meshio

    run, operator, cases = surrogate.run, surrogate.run.operator, count_cases(inputs)
    if not isinstance(operator, MeshOperator):
        raise UserError(
            "A .vtu file holds the mesh of model=mesh, and this run has none. Write .csv or .npz."
        )
    if len(operator.mesh.motions) and cases > 1:
        raise UserError(f"A .vtu file holds one shape, and these {cases} cases each have their own.")
    if not allow_outside:
        refuse_unfinished(run)
        refuse_unlike_cases(run, inputs)
    mesh = operator.on_mesh(operator.coefficients({name: own.double() for name, own in inputs.items()}))
    nodes, dimensions = mesh.positions[0].numpy(), len(surrogate.domain)
    # A node on a curved side may miss the true shape by the mesh's own error.
    answers = surrogate.predict(
        {name: own.numpy() for name, own in inputs.items()},
        points=dict(zip(surrogate.domain, nodes.T, strict=True)),
        fields=fields,
        allow_outside=True,
    )
    cells = mesh.simplices.elements.numpy()[:, subdivision(dimensions, mesh.simplices.degree)]
    content = meshio.Mesh(
        np.pad(nodes, ((0, 0), (0, 3 - dimensions))),
        [("triangle" if dimensions == 2 else "tetra", cells.reshape(-1, dimensions + 1))],
        {
            f"{name}_{case}" if cases > 1 else name: values
            for name, own in answers.items()
            for case, values in enumerate(own)
        },
    )
    with tempfile.TemporaryDirectory() as folder:  # meshio writes only to a name
        content.write(draft := Path(folder, path.name), "vtu")
        write_output(path, draft.read_bytes())
    print(f"Wrote {', '.join(answers)} at the mesh's {len(nodes):,} nodes to {path}.")
