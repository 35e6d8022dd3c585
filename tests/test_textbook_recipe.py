"""benchmarks/textbook.py: the baseline learns from true solutions, and its physics is the string's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import textbook
from opnet.solvers.references import integrals


def test_its_beam_agrees_with_the_reference_solution():
    loads, deflection = textbook.beam(5, True)
    x = textbook.even(20)

    def waves(s):
        phase = np.pi * np.arange(4)[:, None] * s
        return np.vstack([np.cos(phase), np.sin(phase[1:])])

    weights = loads.numpy() @ np.linalg.pinv(waves(x.numpy()))
    inputs, constants = {"q": lambda s: weights @ waves(s)}, {"E": 1, "I": 1, "L": 1}
    truth = integrals.cantilever(inputs, {"x": x.numpy()}, constants)["w"]
    np.testing.assert_allclose(deflection(x[:, None]), truth, atol=1e-12)


@pytest.mark.parametrize(("speed", "phase", "solves"), [(1, 0, True), (1.37, 0, False), (1, 1, False)])
def test_its_physics_vanishes_only_for_a_string_released_from_rest(speed, phase, solves):
    def basis(points):
        x, t = 5 * torch.pi * points.T
        return (torch.sin(x) * torch.cos(speed * t + phase))[:, None]

    torch.manual_seed(0)
    model = SimpleNamespace(branch=lambda inputs: inputs, basis=basis)
    assert (textbook.physics_loss(model, torch.ones(3, 1), 0.5) < 1e-10) == solves


def test_training_lowers_its_error():
    untrained, trained = (textbook.run("textbook_conduction", 0, steps) for steps in (0, 300))
    assert trained["interpolation"] < untrained["interpolation"] / 2
    assert trained["extrapolation"] is None
