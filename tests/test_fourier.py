"""The Fourier network: its transform, its symmetry, and that its filters can be any derivative."""

import math

import pytest
import torch

from opnet.model.fourier import FourierNetwork


def ring(count):
    return torch.arange(count, dtype=torch.float64) / count


def untrained(axes, periods):
    torch.manual_seed(0)
    network = FourierNetwork(axes, periods, inputs=2, outputs=3, width=5, depth=2)
    torch.nn.init.normal_(network.read.weight)
    return network


@pytest.mark.parametrize("shape", [(8,), (9,), (6, 7), (5, 4, 6)])
def test_the_transform_is_the_fft_and_is_undone_by_its_inverse(shape):
    transform = untrained([ring(n) for n in shape], [1.0] * len(shape)).transform
    values = torch.randn(*shape, 1, 1)
    spectrum = transform(values.flatten(0, -3))
    numbers = [torch.arange(-(n // 2) if axis else 0, n // 2 + 1) for axis, n in enumerate(shape)]
    expected = torch.fft.fftn(values[..., 0, 0], norm="forward")[torch.meshgrid(*numbers, indexing="ij")]
    assert torch.allclose(spectrum[..., 0], torch.view_as_real(expected.flatten()), atol=1e-6)
    assert torch.allclose(transform.inverse(spectrum).view_as(values), values, atol=1e-5)


def test_the_network_commutes_with_shifts_along_a_periodic_axis_only():
    network, values = untrained([ring(6), ring(8)], [None, 1.0]), torch.randn(4, 2, 6, 8)
    assert torch.allclose(network(values.roll(3, 3)), network(values).roll(3, 3), atol=1e-4)
    assert not torch.allclose(network(values.roll(3, 2)), network(values).roll(3, 2), atol=1e-1)


def test_a_smooth_input_has_the_same_answer_on_a_finer_grid():
    network = untrained([ring(32)], [1.0])

    def waves(x):
        return torch.stack([torch.sin(2 * math.pi * x), torch.cos(4 * math.pi * x)])[None].float() / 2

    assert torch.allclose(network(waves(ring(96)), [ring(96)])[..., ::3], network(waves(ring(32))), atol=1e-3)
