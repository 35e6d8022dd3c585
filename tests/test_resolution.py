"""Hard fields are resolved on small piecewise Chebyshev grids, and a trunk on those answers anywhere."""

import math

import pytest
import torch

from opnet.fields import Points
from opnet.model.series import series_trunk
from opnet.numerics.resolution import resolve, unsplit, values_on

EVEN = torch.linspace(0, 1, 257, dtype=torch.float64)
GRADED = torch.cat([EVEN, torch.logspace(-10, 0, 120, dtype=torch.float64)]).unique()
RATES = torch.tensor([1.0, 1.3, 2.0], dtype=torch.float64)


def uniform(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def fields_of(law):
    def fields(points, wanted):
        rates = RATES.view(-1, *[1] * len(points.shape))
        return dict.fromkeys(wanted, law(rates, *map(points.along, range(len(points.coords)))))

    return fields


def resolved(law, seeds, tolerance=1e-8, kinks=(), **limits):
    """The resolution, and a trunk whose three functions are the cases."""
    found = resolve(fields_of(law), ["u"], [unsplit([0, 1], kinks)] * len(seeds), seeds, tolerance, **limits)
    return found, series_trunk(found.partitions, values_on(fields_of(law), ["u"], found.points)[0])


def answers(trunk, points, orders=None):
    return trunk(torch.eye(3).double(), points, [orders or (0,) * len(points.coords)])[0]


def worst_error(law, trunk, points):
    truth = values_on(fields_of(law), ["u"], points)[0].flatten(1)
    return float(((answers(trunk, points).flatten(1) - truth).abs().amax(1) / truth.std(1)).max())


SPIKE = torch.cat([EVEN, 0.37 + 1e-4 * (EVEN[::16] - 0.5)]).unique()
HARD = {
    "300 periods": (lambda a, x: torch.sin(300 * math.pi * a * x), EVEN, 3500),
    "boundary layer": (lambda a, x: x + torch.exp(-a * x / 1e-4), GRADED, 150),
    "nine decades": (lambda a, x: torch.log(1e-9 * a + x), GRADED, 400),
    "narrow spike": (lambda a, x: x + a * torch.exp(-(((x - 0.37) / 1e-5) ** 2)), SPIKE, 350),
    "kink": (lambda a, x: a * (x - 0.3).abs(), EVEN, 250),
    "small case, large offset": (lambda a, x: 300 + 1e3 ** (1 - a) * torch.sin(20 * a * x), EVEN, 100),
}


@pytest.mark.parametrize("name", HARD)
def test_a_hard_function_is_resolved_on_few_points(name):
    law, seeds, most = HARD[name]
    found, trunk = resolved(law, [seeds])
    between = seeds[:-1] + uniform(len(seeds) - 1) * seeds.diff()
    assert worst_error(law, trunk, Points((between,), True)) < 1e-7
    assert found.points.count <= most


def test_a_known_jump_takes_one_break():
    found, _ = resolved(lambda a, x: a * x + (x > 0.3), [EVEN], kinks=[0.3, 1.0])
    assert found.partitions[0].breaks == [0, 0.3, 1]


def test_noise_above_the_tolerance_is_not_followed():
    found, _ = resolved(lambda a, x: torch.sin(9 * a * x) + 1e-7 * torch.sin(1e9 * x**2), [EVEN])
    assert found.points.count < 70 and 1e-8 < found.error < 1e-6


def test_a_corner_singularity_is_resolved_in_the_mean():
    def law(a, x, t):
        return torch.erf(x / (a * t.clamp(min=1e-300)).sqrt())

    found, trunk = resolved(law, [EVEN, EVEN], 1e-6)
    assert worst_error(law, trunk, Points((uniform(40), uniform(50, seed=1)), True)) < 1e-5
    assert found.points.count < 100_000


def test_a_full_grid_stops_and_owns_up_to_its_error():
    def law(a, x, t):
        return (x - t / a).abs()

    found, trunk = resolved(law, [EVEN, EVEN], most_nodes=20_000)
    points = Points((uniform(99), uniform(99, seed=1)), True)
    missed = (answers(trunk, points) - law(RATES[:, None, None], points.along(0), points.along(1))).std()
    assert found.points.count <= 20_000 and missed < 3 * found.error < 0.03


def wave(a, x, t):
    return torch.sin(40 * x - 9 * a * t)


@pytest.mark.parametrize("order", range(5))
@pytest.mark.parametrize("layout", ["grid", "shared", "own"])
def test_a_series_trunk_has_derivatives_at_any_points(layout, order):
    _, trunk = resolved(wave, [EVEN, EVEN], 1e-11)
    shape = {"grid": (30,), "shared": (1, 30), "own": (3, 30)}[layout]
    points = Points((uniform(*shape), uniform(*shape, seed=1)), layout == "grid")
    rates = RATES.view(-1, *[1] * len(points.shape))
    truth = torch.sin(40 * points.along(0) - 9 * rates * points.along(1) + order * math.pi / 2)
    torch.testing.assert_close(answers(trunk, points, (order, 0)) / 40**order, truth, rtol=0, atol=1e-6)
