"""The Fourier network's transform and symmetry, and which stored axes count as periodic."""

import pytest
import torch

from opnet.model.fourier import FourierNetwork
from opnet.numerics.periodicity import period_of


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
    spectrum = transform(values)
    numbers = [torch.arange(-(n // 2) if axis else 0, n // 2 + 1) for axis, n in enumerate(shape)]
    expected = torch.fft.fftn(values[..., 0, 0], norm="forward")[torch.meshgrid(*numbers, indexing="ij")]
    assert torch.allclose(spectrum.view(-1, 2), torch.view_as_real(expected.flatten()), atol=1e-6)
    assert torch.allclose(transform.inverse(spectrum).view_as(values), values, atol=1e-5)


@pytest.mark.parametrize("periods", [[None, 1.0, None], [1.0, None, None], [None, None, 1.0]])
def test_between_walls_each_channel_is_a_sum_of_cosines_or_of_sines(periods):
    transform = untrained([ring(5), ring(6), ring(7)], periods).transform
    values = torch.randn(5, 6, 7, 2, 5)
    expected = values.clone()
    first, second = (axis for axis, period in enumerate(periods) if period is None)
    for axis, odd in [(first, [1, 3]), (second, [2, 3])]:
        for wall in (0, -1):
            expected.select(axis, wall)[..., odd] = 0
    assert torch.allclose(transform.inverse(transform(values)).view_as(values), expected, atol=1e-5)


def test_the_network_commutes_with_shifts_along_a_periodic_axis_only():
    network, values = untrained([ring(6), ring(8)], [None, 1.0]), torch.randn(4, 2, 6, 8)
    assert torch.allclose(network(values.roll(3, 3)), network(values).roll(3, 3), atol=1e-4)
    assert not torch.allclose(network(values.roll(3, 2)), network(values).roll(3, 2), atol=1e-1)


def series(x, wave, step):
    generator, numbers = torch.Generator().manual_seed(0), torch.arange(1, 6, dtype=torch.float64)
    amplitudes, phases = torch.randn(2, 30, 1, 5, generator=generator, dtype=torch.float64)
    return (amplitudes / numbers * wave(step * torch.pi * numbers * x[:, None], phases)).sum(2)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_ring_is_found_with_or_without_its_last_point_and_walls_are_not_taken_for_one(noise):
    closed = torch.linspace(0, 1, 33, dtype=torch.float64)

    def period(x, wave, step):
        values = series(x, wave, step)
        return period_of(x, [values + noise * torch.randn(values.shape, generator=torch.manual_seed(1))])

    for x in (ring(32), closed):
        assert period(x, lambda angle, phase: torch.sin(angle + phase), 2) == pytest.approx(1)
        assert period(x, lambda angle, _: torch.sin(angle), 1) is None
        assert period(x, lambda angle, _: torch.cos(angle), 1) is None
    assert period(closed**2, lambda angle, phase: torch.sin(angle + phase), 2) is None
