"""Which elements to cut: from the equations' local rates before a solve, and from the defect after it."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from opnet.numerics.chebyshev import chebyshev_table
from opnet.solvers.boundary_value.equations import Equations
from opnet.solvers.boundary_value.spline import GAUSS, POINTS, Mesh, Spline
from opnet.solvers.boundary_value.system import System

#: An element follows a mode that grows by up to about e to this power across it. Past that it only guesses.
STEEPEST = 8.0
#: A rate that varies by more than this over an element has a turning point near. Halving gives up to two.
TURNING = 2.5
#: An unresolved element spoils all others, so those with less than this share of the worst defect wait.
SPILL = 1e-3

#: The places at which rates are taken, and those between the Gauss points at which the defect is.
RATE_PLACES = GAUSS[[0, POINTS // 2, -1]]
BETWEEN = (GAUSS[1:] + GAUSS[:-1]) / 2


def local_rates(equations: Equations, spline: Spline) -> Tensor:
    """(elements, places, order): the complex rates of the modes of the equations, frozen at each place."""
    system, slopes = equations.system, equations.slopes(spline)
    absent = torch.zeros_like(slopes[system.highest[0]])
    highest, lower = (
        torch.stack([slopes.get(reading, absent) for reading in part], dim=-1).transpose(1, 2)
        for part in (system.highest, system.lower)
    )
    solved = -torch.linalg.solve_ex(highest, lower).result.nan_to_num(0, 0, 0)
    companion = solved.new_zeros(*solved.shape[:2], len(system.lower), len(system.lower))
    for row, reading in enumerate(system.lower):
        output, derivative = system.index(reading)
        if derivative + 1 < system.orders[output]:
            companion[..., row, row + 1] = 1
        else:
            companion[..., row, :] = solved[..., output, :]
    return torch.linalg.eigvals(companion)


def hiding_layers(system: System, mesh: Mesh, rates: Tensor, breaks: Tensor) -> Tensor:
    """Elements too wide for a fast mode that matters there. `breaks` is (cases, n): where layers start.

    It matters at a break, at a turning point, and wherever it grows with no condition ahead to hold it
    (where there is no dichotomy: Ascher, Mattheij and Russell, 1995).
    """
    rates = rates * mesh.width[:, None, None]
    slowest, fastest = rates.abs().amax(2).aminmax(dim=1)
    own = breaks[mesh.case]
    touching = ((own == mesh.low[:, None]) | (own == mesh.high[:, None])).any(1)
    layers = (fastest > STEEPEST) & (touching | (fastest > TURNING * slowest))
    middle = mesh.at(rates.real.new_full((1,), 0.5))
    rising = (rates.real > STEEPEST).sum(2).amax(1) > (system.reaches[:, 1] > middle).sum(1)
    falling = (rates.real < -STEEPEST).sum(2).amax(1) > (system.reaches[:, 0] < middle).sum(1)
    return layers | rising | falling


@cache
def _probes() -> tuple[Tensor, Tensor]:
    """Places other than the Gauss points, and what interpolates from those to them."""
    places = torch.cat([GAUSS.new_zeros(1), BETWEEN, GAUSS.new_ones(1)])
    tables = [chebyshev_table(2 * local - 1, POINTS) for local in (GAUSS, places)]
    return places, torch.linalg.solve(tables[0].T, tables[1].T)


def defects(equations: Equations, spline: Spline, scales: Tensor) -> Tensor:
    """Each element's residual between its Gauss points and at its ends, as a share of the outputs' scales.

    What the Gauss points themselves show is taken off, since the next Newton step removes that.
    """
    system, mesh, (places, interpolate) = equations.system, spline.mesh, _probes()
    # Just inside the ends, where a coefficient may jump or be infinite.
    probes = Equations(system, equations.sample, mesh, places, equations.gain, inset=system.shortest)
    unseen = probes.residuals(spline)[0] - equations.residuals(spline)[0] @ interpolate
    sizes = torch.zeros_like(unseen)
    for reading, slope in probes.slopes(spline).items():
        output, derivative = system.index(reading)
        sizes += (
            slope.abs() * (scales[mesh.case, output] * (POINTS / mesh.width) ** derivative)[:, None, None]
        )
    return (unseen.abs() / sizes).nan_to_num(0).flatten(1).amax(1)


def truncation(spline: Spline, scales: Tensor) -> Tensor:
    """Each case's root mean square of its last two Chebyshev terms, in its worst output."""
    outputs = range(len(spline.orders))
    squares = torch.stack([spline.series(output, 0)[-2:].square().mean(0) for output in outputs], dim=1)
    return (spline.mesh.integral(squares).sqrt() / scales).amax(1)


def unresolved(mesh: Mesh, defect: Tensor, tolerance: Tensor) -> Tensor:
    return defect > tolerance.maximum(SPILL * mesh.largest(defect))[mesh.case]
