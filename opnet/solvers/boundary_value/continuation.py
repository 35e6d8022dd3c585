"""Which solution of a nonlinear problem is found: the one near the guess, or the stable one from rest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.problem import structure
from opnet.problem.expression import evaluate
from opnet.solvers.boundary_value.equations import Equations
from opnet.solvers.boundary_value.newton import HEAVY_DAMPING, Newton
from opnet.solvers.boundary_value.spline import GAUSS, Mesh, Spline

#: On the way, a solution need only be good enough to start the next from.
ROUGH = 1e-4
#: Continuation starts where the fastest mode changes about e to this power across the domain.
MILD = 4.0
#: The gain falls by the first factor at each stage. A stage that fails is shortened, down to the second.
LONGEST_STAGE, SHORTEST_STAGE = 4.0, 1.05
#: The first gain is sought among these powers of the longest stage.
FIRST_GAINS = range(0, 40, 2)


def rough_solutions(newton: Newton, mesh: Mesh) -> Spline:
    """Each case by the first method that solves it."""
    system, start = newton.system, _start(newton, mesh)
    if system.linear:
        return start
    direct = partial(newton.solve, gain=torch.ones(mesh.count, dtype=torch.float64), tolerance=ROUGH)
    methods: list[Callable[[Spline], Spline]] = [direct, partial(_continued, newton)]
    if system.inertia:
        methods = [direct, partial(direct, flowing=True)] if system.problem.guess else methods[::-1]
    solved = []
    for method in methods:
        solved.append(method(start))
        start = start.only(~solved[-1].present)
    return Spline.join(solved)


def _start(newton: Newton, mesh: Mesh) -> Spline:
    """The guess; or else rest, at the mean of the values that an output's conditions give it."""
    system, problem = newton.system, newton.system.problem
    zero = torch.zeros(mesh.count, 1, dtype=torch.float64)
    values = system.known(system.conditions, newton.sample, zero) | dict.fromkeys(system.pinned, zero)
    given: dict[str, list[Tensor]] = {name: [] for name in problem.outputs}
    for condition in system.conditions:
        (reading, slope), *others = condition.slopes.items()
        if not (others or any(reading.field.orders) or structure.nonlinear_term([condition], given)):
            given[reading.field.name].append(-evaluate(condition.residual, values) / evaluate(slope, values))
    guessed = problem.guessed(newton.sample.take(mesh.case))

    def at_rest(otherwise: Tensor, output: int, derivative: int, local: Tensor) -> Tensor:
        name, x = problem.outputs[output], mesh.at(local)
        if name in problem.guess:
            wanted, points = Field(name, (derivative,)), Points((system.low + system.length * x,), grid=False)
            return (guessed(points, [wanted])[wanted] * system.length**derivative).nan_to_num(0, 0, 0)
        level = torch.stack(given[name]).mean(0) if given[name] else otherwise
        return torch.zeros_like(x) if derivative else level[mesh.case].expand_as(x)

    # An equation may divide by an output that no condition gives a value, or have no slope where it is zero.
    start = Spline.fit(mesh, system.orders, partial(at_rest, zero))
    equations = Equations(system, newton.sample, mesh, GAUSS, zero[:, 0] + 1)
    slopes = equations.slopes(start)
    inert = torch.stack([slopes[reading].flatten(1).abs().amax(1) == 0 for reading in system.highest]).any(0)
    singular = mesh.largest(inert | ~equations.residuals(start)[0].flatten(1).isfinite().all(1))
    return Spline.fit(mesh, system.orders, partial(at_rest, zero + singular[:, None]))


def _first_gain(newton: Newton, start: Spline) -> Tensor:
    """The least gain at which the equations are mild, both at rest and one step from it."""
    gain = torch.ones(start.mesh.count, dtype=torch.float64)
    for power in FIRST_GAINS:
        if not len(mesh := start.mesh):
            break
        gain[start.present] = LONGEST_STAGE**power
        step = torch.ones_like(gain) if newton.system.inertia else None
        change, damping, _ = newton.damped(newton.linearised(start, gain, step))
        moved = start + change
        rates = torch.stack([newton.rates(s, gain).abs().flatten(1).amax(1) for s in (start, moved)], dim=1)
        start = start.only(~(mesh.integral(rates).amax(1) <= MILD) | (damping < HEAVY_DAMPING))
    return gain


def _continued(newton: Newton, spline: Spline) -> Spline:
    """Lower the gain in stages: for a column that raises the load, and for a flow the Reynolds number."""
    flowing = bool(newton.system.inertia)
    gain = _first_gain(newton, spline)
    spline, stage = newton.solve(spline, gain, ROUGH, flowing), torch.full_like(gain, LONGEST_STAGE)
    arrived = [spline.only(gain == 1)]
    while len((spline := spline.only((gain > 1) & (stage > SHORTEST_STAGE))).mesh):
        lower = (gain / stage).clamp(min=1)
        solved = newton.solve(spline, lower, ROUGH, flowing)
        # A flow crosses a fold by itself, so a shorter stage would fail as well.
        shorter = torch.ones_like(stage) if flowing else (gain / lower).sqrt()
        stage = (stage**1.5).clamp(max=LONGEST_STAGE).where(solved.present, shorter)
        gain = lower.where(solved.present, gain)
        spline = Spline.join([solved, spline.only(~solved.present)])
        arrived.append(solved.only(gain == 1))
    return Spline.join(arrived)
