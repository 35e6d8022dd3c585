"""The banded spline is the interpolating spline, however many positions there are."""

import numpy as np
import pytest
import torch
from scipy.interpolate import make_interp_spline

from opnet.model.waves import Spline
from opnet.numerics.splines import interpolate

RANDOM = np.random.default_rng(0)
SPACINGS = {
    "even": np.linspace(0, 1, 500),
    "chebyshev": (1 - np.cos(np.linspace(0, np.pi, 500))) / 2,
    "geometric": np.geomspace(1e-6, 1, 500),
}


@pytest.mark.parametrize("spacing", SPACINGS)
def test_rough_values_get_scipys_spline(spacing):
    positions, values = SPACINGS[spacing], RANDOM.normal(size=500)
    x = (positions[1:] + positions[:-1]) / 2
    for order in (0, 2):
        found = Spline(positions.tolist())(torch.from_numpy(x), order).numpy() @ values
        np.testing.assert_allclose(found, make_interp_spline(positions, values, k=5)(x, order), 1e-7)
    shuffle = RANDOM.permutation(500)
    for asked in (x, x[[400, 3]]):
        found = interpolate(torch.from_numpy(values[shuffle]), positions[shuffle], asked, 3)
        np.testing.assert_allclose(found, make_interp_spline(positions, values, k=3)(asked), atol=1e-10)


def test_many_positions_need_no_square_matrix_and_pass_gradients():
    positions, x = np.linspace(0, 1, 60_000), np.linspace(0, 1, 50_000)
    values = torch.tensor(np.sin(9 * positions), requires_grad=True)
    found = interpolate(values, positions, x, 3)
    np.testing.assert_allclose(found.detach(), np.sin(9 * x), atol=1e-12)
    found[777].backward()
    assert float(values.grad @ torch.from_numpy(positions**3)) == pytest.approx(x[777] ** 3)
