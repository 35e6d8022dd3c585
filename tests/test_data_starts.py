"""Without inputs, each output's first time is the input."""

import numpy as np
import pytest
import torch
from test_data_layouts import MESH, ROWS, SHUFFLE, A, T, U, X, load_arrays, truth

from opnet.data import stored
from opnet.errors import UserError

NODES = np.random.default_rng(0).uniform(size=(9, 2))
ON_MESH = truth(A[:, None, None], NODES[:, 0], T[:, None])
TABLE = {name: column[SHUFFLE] for name, column in (ROWS | {"case": ROWS["a"]}).items()}
TRAJECTORIES = {
    "time last": ({"x": X, "t": T, "u": U}, ["x", "t"], {"x": X}),
    "time first": ({"x": X, "t": T, "u": U.transpose(0, 2, 1)}, ["x", "t"], {"x": X}),
    "time backwards": ({"x": X, "t": T[::-1], "u": U[..., ::-1]}, ["t", "x"], {"x": X}),
    "cases last": ({"x": X, "t": T, "u": U.T}, ["x", "t"], {"x": X}),
    "mesh": ({"X": NODES, "t": T, "u": ON_MESH}, ["X", "t"], {"point": range(9)}),
    "points": ({"x": MESH[:, 0], "t": MESH[:, 1], "u": U.reshape(12, -1)}, ["x", "t"], {"x": X}),
    "rows": (TABLE, ["x", "t"], {"x": X}),
}


@pytest.mark.parametrize("layout", TRAJECTORIES)
def test_the_first_time_is_the_input(tmp_path, layout):
    arrays, coords, sensors = TRAJECTORIES[layout]
    signature, _ = load_arrays(tmp_path, arrays, inputs=None, coords=coords)
    assert signature.sensors == {"u0": {axis: list(at) for axis, at in sensors.items()}}
    cases = stored.read_cases(tmp_path / "f.npz", signature, {"outputs": ["u"], "coords": coords})
    x = NODES[:, 0] if layout == "mesh" else X
    torch.testing.assert_close(cases.inputs["u0"], torch.tensor(truth(A[:, None], x, T[0])))


def test_a_start_may_stand_beside_other_inputs_and_have_components(tmp_path):
    arrays = {"a": A, "x": X, "t": T, "u": np.stack([U, -U], axis=-1)}
    signature, cases = load_arrays(tmp_path, arrays, inputs=["a", "u0"], coords=["x", "t"])
    assert list(signature.sensors) == ["a", "u0.0", "u0.1"]
    torch.testing.assert_close(cases.train.inputs["u0.1"], cases.train.values["u.1"][..., 0])


def test_starts_need_a_time_and_test_data_the_same_first_one(tmp_path):
    with pytest.raises(UserError, match=r"data.inputs=\[a\]"):
        load_arrays(tmp_path, {"x": X, "u": U[..., 0]}, inputs=None, coords=["x"])
    np.savez(tmp_path / "late.npz", x=X, t=T[1:], u=U[..., 1:] + 1)
    with pytest.raises(UserError, match=r"lacks the state at t = 0\.1"):
        load_arrays(
            tmp_path, {"x": X, "t": T, "u": U}, inputs=None, coords=["x", "t"], test=tmp_path / "late.npz"
        )
