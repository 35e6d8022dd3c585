"""Answers at the nodes of a run's own mesh, as a .vtu file for ParaView."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
from torch import Tensor

from opnet.errors import UserError
from opnet.files import write_output
from opnet.model.chunks import count_cases
from opnet.numerics.simplices import subdivision
from opnet.runs.refusals import refuse_unfinished, refuse_unlike_cases
from opnet.runs.surrogate import Surrogate

SUFFIX, MOST_TIMES = ".vtu", 200


def write_vtu(
    surrogate: Surrogate,
    inputs: Mapping[str, Tensor],
    times: np.ndarray | None,
    fields: Sequence[str] | None,
    allow_outside: bool,
    path: Path,
) -> None:
    """With several cases, each field's name ends in the case's number. Without `times`, it is the last."""
    import meshio

    run, operator, cases = surrogate.run, surrogate.run.operator, count_cases(inputs)
    given = {name: own.double() for name, own in inputs.items()}
    if not (mesh := operator.on_mesh({name: own[:2] for name, own in given.items()})):
        raise UserError(
            "A .vtu file holds the mesh of model=mesh, and this run has none. Write .csv or .npz."
        )
    if len(mesh.positions) > 1:
        raise UserError(f"A .vtu file holds one shape, and these {cases} cases each have their own.")
    if not allow_outside:
        refuse_unfinished(run)
        refuse_unlike_cases(run, inputs)
    simplices, nodes = mesh.simplices, mesh.positions[0].numpy()
    space = dict(zip([name for name in surrogate.domain if name != "t"], nodes.T, strict=True))
    arrays: dict[str, np.ndarray] = {}
    for suffix, moment in _moments(surrogate.domain.get("t"), times, allow_outside).items():
        # A node on a curved side may miss the true shape by the mesh's own error.
        answers = surrogate.predict(
            {name: own.numpy() for name, own in given.items()},
            points=space | moment,
            fields=fields,
            allow_outside=True,
        )
        for name, own in answers.items():
            arrays |= {
                (f"{name}_{case}" if cases > 1 else name) + suffix: row for case, row in enumerate(own)
            }
    cells = simplices.elements.numpy()[:, subdivision(len(space), simplices.degree)]
    content = meshio.Mesh(
        np.pad(nodes, ((0, 0), (0, 3 - len(space)))),
        [("triangle" if len(space) == 2 else "tetra", cells.reshape(-1, len(space) + 1))],
        # meshio writes names into its XML as they are.
        {escape(name, {'"': "&quot;"}): values for name, values in arrays.items()},
    )
    with tempfile.TemporaryDirectory() as folder:  # meshio writes only to a name
        content.write(draft := Path(folder, path.name), "vtu")
        write_output(path, draft.read_bytes())
    print(f"Wrote {', '.join(answers)} at the mesh's {len(nodes):,} nodes to {path}.")


def _moments(
    span: Sequence[float] | None, times: np.ndarray | None, allow_outside: bool
) -> dict[str, dict[str, float]]:
    """Each time that is written, by the ending of its fields' names."""
    if span is None:
        if times is not None:
            raise UserError("This run is steady, so leave out --grid.")
        return {"": {}}
    if times is None:
        return {"": {"t": span[1]}}
    if not (0 < len(times) <= MOST_TIMES and (allow_outside or all(span[0] <= t <= span[1] for t in times))):
        raise UserError(f"A .vtu file takes 1 to {MOST_TIMES} times from t = {span[0]:g} to {span[1]:g}.")
    return {f"_t={time:.9g}": {"t": time} for time in times}
