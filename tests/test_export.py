"""Exported operators answer like `op.predict`, in a process that cannot import opnet."""

import subprocess
import sys

import numpy as np
import pytest
from serving_runs import cli, train

import opnet
from opnet.runs.folder import open_cases
from opnet.runs.refusals import Outside

pytest.importorskip("onnxruntime")

# Nanometres far from the origin, and a name that Python reserves.
ROD = """
domain: {x: [1000.1, 1001.3]}
inputs:
  lambda: {range: [1.0e-9, 2.0e-9]}
  F: {over: [x], sensors: 9, family: cosine, modes: 2, amplitude: 1.0e-9}
outputs: [u]
equations: {balance: u_xx = lambda + F, left: u(1000.1) = 3e-9, right: u_x(1001.3) = 0}
"""
SMALL = "loss=data data.test_cases=4 steps=1 model.depth=1 model.branch_depth=1"
STORED = "problem=dataset data.train=fields.npz data.inputs=[k]"
RUNS = {
    "separable": f"problem=wave model=separable {SMALL}",
    **{
        model: f"problem=conduction model={model} features=identity constraint=soft {SMALL}"
        for model in ("deeponet", "stacked", "fused", "modulated")
    },
    "spectral": "problem=rod.yaml optimizer=lstsq",
    "aligned": "problem=burgers data.test_cases=4 steps=1 model.branch_depth=1",
    "pod": f"{STORED} data.outputs=[u,v] model=pod model.branch=kernel",
    "mesh": "problem=dataset data.train=mesh.npz data.inputs=[p,f] data.outputs=[u] data.coords=[X]",
    "convolution": f"{STORED} data.outputs=[peak] model.branch=convolution steps=1",
}
#: These are asked for one case and one point from outside. The others are too rough to be trusted.
CHECKED = ["spectral", "mesh"]

WITHOUT_OPNET = """
import sys
sys.modules["opnet"] = None
import numpy as np, onnxruntime, torch

for name in sys.argv[1:]:
    program, session = torch.export.load(f"{name}.pt2").module(), onnxruntime.InferenceSession(f"{name}.onnx")
    outputs, answers = [output.name for output in session.get_outputs()], {}
    for size, count in (("all", None), ("one", 1)):
        given = {key: values[:count] for key, values in np.load(f"{name}.npz").items()}
        keywords = {key.replace("lambda", "lambda_"): torch.tensor(values) for key, values in given.items()}
        answers |= {f"pt2 {size} {key}": values.numpy() for key, values in program(**keywords).items()}
        answers |= {f"onnx {size} {key}": values for key, values in zip(outputs, session.run(None, given))}
    np.savez(f"{name}.answers.npz", **answers)
"""


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """For each model, the answers of `op.predict` and those of the exported files."""
    folder, generator, expected = tmp_path_factory.mktemp("export"), np.random.default_rng(0), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        (folder / "rod.yaml").write_text(ROD)
        k = np.einsum("cm,mxy->cxy", generator.uniform(1, 2, (30, 3)), generator.uniform(1, 2, (3, 8, 8)))
        np.savez("fields.npz", k=k, u=np.sqrt(k.sum(1)), v=k.sum(2), peak=k.max((1, 2)))
        nodes, p = generator.uniform(-1, 1, (400, 2)), 10 ** generator.uniform(0, [1, 2], (60, 2))
        nodes, f = nodes[nodes.min(1) < 0], np.outer(generator.normal(size=60), np.linspace(0, 1, 20))
        np.savez("mesh.npz", p=p, f=f, X=nodes, u=p @ nodes.T + f[:, -1:])
        for name, overrides in RUNS.items():
            op = opnet.load(train(folder / name, *overrides.split()).path)
            like = op.run.operator.like
            given = {
                key: values[:4].to(like).numpy()
                for key, values in open_cases(folder / name).test.inputs.items()
            }
            points = {
                axis: generator.uniform(*ends, 11).astype(like.numpy().dtype)
                for axis, ends in op.domain.items()
            }
            if checked := name in CHECKED:
                next(iter(given.values()))[1] *= 50
                next(iter(points.values()))[2] += 2
            expected[name] = op.predict(given, points=points, allow_outside=True)
            if checked:
                for key, values in expected[name].items():
                    for case, point in np.ndindex(values.shape):
                        try:
                            own = {axis: at[point] for axis, at in points.items()}
                            op.predict(
                                {n: v[case : case + 1] for n, v in given.items()}, points=own, fields=key
                            )
                        except Outside:
                            values[case, point] = np.nan
                    values[1] = np.nan  # A file has no solver to show that an unusual input is answered well.
            np.savez(name, **given, **({"points": np.stack(list(points.values()), axis=1)} if points else {}))
            for kind in ("pt2", "onnx"):
                result = cli(
                    "export", name, "-o", f"{name}.{kind}", *([] if checked else ["--allow-outside"])
                )
                assert result.exit_code == 0, result.output
        subprocess.run([sys.executable, "-c", WITHOUT_OPNET, *RUNS], check=True)
    return {name: (expected[name], dict(np.load(folder / f"{name}.answers.npz"))) for name in RUNS}


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.parametrize("model", RUNS)
def test_an_exported_operator_matches_for_any_number_of_cases_and_points(compared, model, kind):
    expected, found = compared[model]
    for name, values in expected.items():
        values = values.reshape(len(values), -1)
        assert (
            np.isnan(values[1]).all() == np.isnan(values[:, 2 % values.shape[1]]).all() == (model in CHECKED)
        )
        for size, part in (("all", values), ("one", values[:1, :1])):
            np.testing.assert_allclose(
                found[f"{kind} {size} {name}"], part, 0, 1e-5 * np.nanmax(abs(values)), strict=True
            )
