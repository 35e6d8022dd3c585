"""Whether an evolution is well posed, from its symbol with frozen coefficients (Kreiss and Lorenz, 1989).

Long implicit steps damp the short waves that grow in an ill-posed problem, so marching would not tell.
"""

from __future__ import annotations

import numpy as np

from opnet.solvers.marching.elements import Slopes
from opnet.solvers.marching.evolution import Evolution
from opnet.solvers.marching.radau import March
from opnet.solvers.marching.system import System
from opnet.solvers.marching.terms import Array
from opnet.solvers.solver import Unsolved

#: Wavenumbers, per length of the domain, far past any that a solution holds.
WAVENUMBERS = np.array([1e5, 1e7])
#: A rate of change, per span of time, far past any that a solution holds.
RATE = 1e10
#: A mode decays fast if it falls by this many factors of e across the domain.
FAST = 30.0
#: Coefficients are frozen at this many places in each case, at each of as many times.
PLACES = 5
#: The share of those places at which short waves must grow.
GROWING = 0.1


def check_posedness(system: System, march: March) -> None:
    """On the cases that lasted longest, as far as they got."""
    evolution = system.evolution
    frozen, (origin, end) = _frozen(system, march), evolution.intervals[evolution.time]
    for axis in evolution.axes:
        coordinate, (low, high) = list(evolution.problem.domain)[axis], evolution.intervals[axis]
        if _short_waves_grow(evolution, frozen, axis).mean() > GROWING:
            raise Unsolved(f"waves in {coordinate} grow the faster the shorter they are")
        ends = [
            {r.pins[axis] for r in e.readings} & {low, high}
            for e in evolution.conditions
            if e.pinned == [axis]
        ]
        if ends and all(len(each) == 1 for each in ends):
            # Each mode that decays fast away from an end needs one condition there.
            decays = (high - low) * _roots(
                evolution, frozen, axis, evolution.time, RATE / (end - origin)
            ).real
            lacking = ((decays < -FAST).sum(1) > ends.count({low})) | (
                (decays > FAST).sum(1) > ends.count({high})
            )
            if lacking.mean() > 0.5:
                raise Unsolved(f"the conditions in {coordinate} are not at the ends that need them")


def ill_posed(system: System, march: March) -> Array:
    """Which of the finished cases are. An input may change a coefficient's sign in one case alone."""
    evolution, flags = system.evolution, np.zeros(len(march.lasted), dtype=bool)
    if march.finished.any():
        frozen, cases = _frozen(system, march), _longest(march)
        for axis in evolution.axes:
            growing = _short_waves_grow(evolution, frozen, axis).reshape(PLACES, -1, PLACES)
            flags[cases] |= growing.mean((0, 2)) > GROWING
    return flags


def _longest(march: March) -> Array:
    return march.lasted == march.lasted.max()


def _short_waves_grow(evolution: Evolution, frozen: Slopes, axis: int) -> Array:
    length, span = np.ptp(evolution.intervals[axis]), np.ptp(evolution.intervals[evolution.time])
    rates = [_roots(evolution, frozen, evolution.time, axis, 1j * k / length) for k in WAVENUMBERS]
    growth = [np.where(r.real > 1e-7 * np.abs(r).max(1, keepdims=True), r.real, 0).max(1) for r in rates]
    return growth[1] > np.maximum(5 * growth[0], 1 / span)


def _frozen(system: System, march: March) -> Slopes:
    """The coefficients in the cases that lasted longest, flattened from (times, cases, places)."""
    trajectory, cases = march.trajectory, _longest(march)
    evolution, space = system.evolution, system.space
    origin, end = evolution.intervals[evolution.time]
    times = march.lasted.max() * (end - origin) * (np.arange(PLACES) + 0.5) / PLACES
    rates = [trajectory.states(times, order) for order in range(evolution.time_order + 1)]
    arguments = system.arguments(system.terms(origin + times[None]), rates)
    count = space.elements * space.inner
    places = (count * (np.arange(PLACES) + 0.382) / PLACES).astype(int)
    each_time = [system.slopes(arguments, stage)[: len(evolution.interior)] for stage in range(PLACES)]
    return [
        {
            reading: np.concatenate(
                [np.broadcast_to(s[row][reading], (len(cases), count))[cases][:, places] for s in each_time]
            ).ravel()
            for reading in equation.readings
            if all(pin is None for pin in reading.pins)
        }
        for row, equation in enumerate(evolution.interior)
    ]


def _roots(evolution: Evolution, slopes: Slopes, along: int, other: int, value: complex) -> Array:
    """The values of d/d`along` at which the symbol is singular, if d/d`other` is `value`: (places, roots)."""
    names, orders = list(evolution.orders), [each[along] for each in evolution.orders.values()]
    first, size = np.cumsum([0, *orders]), sum(orders)
    count = max(len(slope) for each in slopes for slope in each.values())
    highest = np.zeros((count, len(names), len(names)), dtype=complex)
    lower = np.zeros((count, len(names), size), dtype=complex)
    for row, each in enumerate(slopes):
        for ((name, derivatives), _), slope in each.items():
            output, order = names.index(name), derivatives[along]
            if sum(derivatives) == order + derivatives[other]:
                target = (
                    highest[:, row, output]
                    if order == orders[output]
                    else lower[:, row, first[output] + order]
                )
                target += slope * value ** derivatives[other]
    roots = np.full((count, size), np.nan, dtype=complex)
    regular = np.linalg.slogdet(highest).logabsdet > -np.inf
    solved = -np.linalg.solve(highest[regular], lower[regular])
    companion = np.tile(np.eye(size, k=1, dtype=complex), (len(solved), 1, 1))
    for output in np.flatnonzero(orders).tolist():
        companion[:, first[output + 1] - 1] = solved[:, output]
    roots[regular] = np.linalg.eigvals(np.nan_to_num(companion))
    return roots
