"""Exported operators answer like `op.predict`, in a process that cannot import opnet."""

import subprocess
import sys

import numpy as np
import pytest
from serving_runs import cli, train

import opnet
from opnet.runs.folder import open_cases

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
    "convolution": f"{STORED} data.outputs=[peak] model.branch=convolution steps=1",
}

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
        k = generator.uniform(1, 2, (30, 8, 8))
        np.savez("fields.npz", k=k, u=np.sqrt(k.sum(1)), v=k.sum(2), peak=k.max((1, 2)))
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
            expected[name] = op.predict(given, points=points, allow_outside=True)
            np.savez(name, **given, **({"points": np.stack(list(points.values()), axis=1)} if points else {}))
            for kind in ("pt2", "onnx"):
                result = cli("export", name, "-o", f"{name}.{kind}")
                assert result.exit_code == 0, result.output
        subprocess.run([sys.executable, "-c", WITHOUT_OPNET, *RUNS], check=True)
    return {name: (expected[name], dict(np.load(folder / f"{name}.answers.npz"))) for name in RUNS}


@pytest.mark.parametrize("kind", ["pt2", "onnx"])
@pytest.mark.parametrize("model", RUNS)
def test_an_exported_operator_matches_for_any_number_of_cases_and_points(compared, model, kind):
    expected, found = compared[model]
    for name, values in expected.items():
        values = values.reshape(len(values), -1)
        for size, part in (("all", values), ("one", values[:1, :1])):
            np.testing.assert_allclose(
                found[f"{kind} {size} {name}"], part, 0, 1e-5 * abs(values).max(), strict=True
            )
