"""From a starting spline to a solution: damped Newton steps, in pseudo-time or not, with refinement."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from opnet.problem.inputs import Sample
from opnet.solvers.boundary_value import refinement
from opnet.solvers.boundary_value.equations import Equations
from opnet.solvers.boundary_value.jacobian import Jacobian
from opnet.solvers.boundary_value.spline import GAUSS, WEIGHTS, Spline, columns
from opnet.solvers.boundary_value.system import System

#: An output's scale is its range, but at least this share of its size: the rest of its digits are rounding.
LEAST_RANGE = 1e-5
#: The scale of an output that is zero throughout.
ZERO = 1e-100
#: Elements are not cut below this many times the shortest length that counts.
THINNEST = 100
#: The steps of one solve. A mode that must grow from rounding to full size takes about half of them.
MOST_STEPS = 100
#: Those of a solve that starts next to its solution.
NEAR_STEPS = 8
#: A step is damped until the next correction is within this share of what a linear model expects.
CONTRACTION = 0.5
#: Where so short a step is still too long, the Newton path has met a singular point.
LEAST_DAMPING = 1e-4
#: A step in pseudo-time that needs more damping than this is itself too long.
HEAVY_DAMPING = 0.05
#: A step this small is safe, and its contraction would be mostly rounding.
SAFE_STEP = 1e-7
#: Steps this small that no longer shrink are rounding.
NOISE = 1e-6
#: Until the iteration ends, the mesh is kept only this much more accurate than the iterate.
MESH_LEAD = 1e-3
#: Far above rounding, and too small to cross a kink.
DISTURBANCE = 1e-7
#: Steps in pseudo-time lengthen by the first factor while a perturbation lasts, and then by the second.
CAREFUL, BOLD = 3.0, 10.0
#: A step is at most this share of the time in which a perturbation grows e-fold; a whole one is singular.
GROWTH_SHARE = 2 / 3
#: A step in pseudo-time this short means that the solution blows up.
SHORTEST_STEP = 1e-14
#: An unstable state that moves by less than the first of these is pushed off by the second.
STUCK, PUSH = 1e-9, 1e-5


@dataclass(eq=False)
class Newton:
    """Solves a batch of cases. Each method returns those that succeed, and a case stops no other.

    `floor` is the least scale of each output, and `breaks` has each case's ends, pins and landmarks.
    """

    system: System
    sample: Sample
    floor: Tensor
    breaks: Tensor
    most_elements: int
    #: The most elements that a case may take, summed over its steps; and what each has taken.
    budget: int
    spent: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.spent = torch.zeros(len(self.sample), dtype=torch.long)

    def scales(self, spline: Spline) -> Tensor:
        """(cases, outputs)"""
        high, low = spline.mesh.largest(spline.values.amax(2)), -spline.mesh.largest(-spline.values.amin(2))
        size = high.maximum(-low)
        return (high - low).maximum(LEAST_RANGE * size).maximum(self.floor).clamp(min=ZERO)

    def units(self, spline: Spline) -> Tensor:
        scales = self.scales(spline)
        return scales.where(scales > ZERO, 1.0)

    def rates(self, spline: Spline, gain: Tensor) -> Tensor:
        places = Equations(self.system, self.sample, spline.mesh, refinement.RATE_PLACES, gain)
        return refinement.local_rates(places, spline)

    def linearised(self, spline: Spline, gain: Tensor, step: Tensor | None) -> Jacobian:
        self.spent += spline.mesh.sizes
        equations = Equations(self.system, self.sample, spline.mesh, GAUSS, gain)
        return Jacobian(equations, spline, self.units(spline), step)

    def _wide(self, spline: Spline) -> Tensor:
        return spline.mesh.width > THINNEST * self.system.shortest

    def graded(self, spline: Spline, gain: Tensor) -> tuple[Spline, Tensor]:
        """The spline on a mesh that hides no layer, and each case's fastest oscillation."""
        parts, waves = [], torch.zeros_like(gain)
        while len(mesh := spline.mesh):
            rates = self.rates(spline, gain)
            waves = waves.maximum(mesh.largest(rates.imag.flatten(1).amax(1)))
            marked = refinement.hiding_layers(self.system, mesh, rates, self.breaks) & self._wide(spline)
            cut = mesh.largest(marked) & (mesh.sizes <= self.most_elements)
            parts.append(spline.only(~cut))
            spline = spline.only(cut).split(marked[cut[mesh.case]])
        return Spline.join([*parts, spline]), waves

    def solve(self, spline: Spline, gain: Tensor, tolerance: float, flowing: bool = False) -> Spline:
        """Iterate until steps and defects are below the tolerance.

        `flowing` follows the diffusion whose steady state this is, and so ends at a stable one:
        pseudo-transient continuation (Kelley and Keyes, 1998).
        """
        spline, waves = self.graded(spline, gain)
        flow = Flow.starting(spline, waves, self.units(spline), self.system) if flowing else None
        solved, going = [spline.only(torch.zeros_like(spline.present))], spline.present
        before = torch.full_like(gain, math.inf)
        for _ in range(MOST_STEPS):
            going = going & (spline.mesh.sizes <= self.most_elements) & (self.spent < self.budget)
            if not going.any():
                break
            spline = spline.only(going)
            jacobian = self.linearised(spline, gain, flow.step if flow else None)
            change, damping, remaining = self.damped(jacobian)
            if flow:
                change, remaining = flow.advance(jacobian, change, damping, remaining, self.units(spline))
            spline = spline + change
            moving = flow.step > SHORTEST_STEP if flow else damping > LEAST_DAMPING
            going = going & moving & ~remaining.isnan()

            wanted = (MESH_LEAD * remaining.clamp(max=1)).clamp(min=tolerance)
            defect = refinement.defects(jacobian.equations, spline, self.scales(spline)) * self._wide(spline)
            marked = refinement.unresolved(spline.mesh, defect, wanted)
            done = going & _arrived(remaining, before, tolerance) & ~spline.mesh.largest(marked)
            solved.append(spline.only(done))
            going, before = going & ~done, remaining
            spline = spline.split(marked)
            if flow:
                flow.perturbation = flow.perturbation.split(marked)
        return Spline.join(solved)

    def converge(self, spline: Spline, tolerance: float) -> Spline:
        """Newton's method on a fixed mesh, from near a solution that must be an isolated one."""
        gain, solved = torch.ones(spline.mesh.count, dtype=torch.float64), []
        before = torch.full_like(gain, math.inf)
        for _ in range(NEAR_STEPS):
            if not len(spline.mesh):
                break
            change, _, remaining = self.damped(jacobian := self.linearised(spline, gain, None))
            spline, done = spline + change, _arrived(remaining, before, tolerance)
            solved.append(spline.only(done & self._isolated(jacobian, spline)))
            spline, before = spline.only(~done & remaining.isfinite()), remaining
        return Spline.join([*solved, spline.only(torch.zeros_like(spline.present))])

    def _isolated(self, jacobian: Jacobian, spline: Spline) -> Tensor:
        """Whether Newton's method undoes a small disturbance. Values that are small are disturbed less."""
        units, zero = self.units(spline), self.scales(spline) <= self.floor.clamp(min=ZERO)
        sizes = spline.values.abs().amax(2).masked_fill(zero[spline.mesh.case], math.inf)
        coefficients = torch.zeros_like(spline.coefficients)
        first = [int(own[0]) for own in columns(spline.orders)]
        coefficients[:, first] = DISTURBANCE * sizes.minimum(units[spline.mesh.case])
        disturbance = replace(spline, coefficients=coefficients)
        left = disturbance + jacobian.correction(spline + disturbance) - jacobian.correction(spline)
        return distance(left, units) < distance(disturbance, units) / 10

    def damped(self, jacobian: Jacobian) -> tuple[Spline, Tensor, Tensor]:
        """A step, its damping, and how far the solution still is (Deuflhard, 2004: the natural level)."""
        spline, equations = jacobian.spline, jacobian.equations
        step = jacobian.correction(spline)
        damping = torch.ones(spline.mesh.count, dtype=torch.float64)
        while True:
            change = step.times(damping)
            scales = self.scales(spline).maximum(self.scales(spline + change))
            # An output that only the step's second order moves has no scale yet.
            scales = scales.where(scales > self.floor.clamp(min=ZERO), math.inf)
            length, correction = distance(step, scales), jacobian.correction(spline + change, change)
            contraction = distance(correction + step.times(damping - 1), scales) / (damping * length)
            # Past a pole, as that of u / (K + u), lie solutions that nothing reaches.
            crossed = equations.crossing(spline, change)
            too_long = (crossed | ~(contraction <= CONTRACTION)) & (length > SAFE_STEP)
            too_long &= damping > LEAST_DAMPING
            if self.system.linear or not too_long.any():
                break
            shorter = (0.8 * CONTRACTION / contraction).nan_to_num(0).clamp(0.1, 0.5)
            damping = damping * shorter.where(too_long, 1.0)
        left = distance(correction, self.scales(spline + change + correction))
        remaining = left.maximum(length) if jacobian.inertia else left.where(damping == 1, length)
        return change + correction.times(remaining < NOISE), damping, remaining


def _arrived(remaining: Tensor, before: Tensor, tolerance: float) -> Tensor:
    return (remaining < tolerance) | ((remaining < NOISE) & (remaining > before / 2))


def distance(change: Spline, scales: Tensor) -> Tensor:
    """Each case's root mean square in its worst output, as a share of the scales."""
    relative = change.values / scales[change.mesh.case, :, None]
    return change.mesh.integral(relative.square() @ WEIGHTS).amax(1).sqrt()


@dataclass(eq=False)
class Flow:
    """Chooses steps in pseudo-time, by following a small perturbation along with the solution.

    Implicit Euler would damp a mode that grows within one step, and so end at an unstable state.
    """

    step: Tensor
    perturbation: Spline
    diffusing: list[int]

    @classmethod
    def starting(cls, spline: Spline, waves: Tensor, units: Tensor, system: System) -> Flow:
        mesh = spline.mesh

        def ramp(output: int, derivative: int, local: Tensor) -> Tensor:
            """Of one sign, as the leading mode is, and without symmetry, so that it has some of each."""
            return units[mesh.case, output, None] * (mesh.at(local) + output / 4).exp()

        # A mode grows only where the frozen equations oscillate, and at most this fast.
        growth = waves ** (4 if 4 in system.orders else 2)
        diffusing = [system.index(term.moved)[0] for term in system.inertia]
        return cls(GROWTH_SHARE / (1 + growth) / 2, Spline.fit(mesh, spline.orders, ramp), diffusing)

    def advance(
        self, jacobian: Jacobian, change: Spline, damping: Tensor, remaining: Tensor, units: Tensor
    ) -> tuple[Spline, Tensor]:
        """The change to make, and how far a stable state is: infinite until the perturbation dies."""
        before = self.perturbation.only(change.present)
        after, mesh = jacobian.solve(jacobian.moving(before)), change.mesh
        old, new = ((part.values / units[mesh.case, :, None])[:, self.diffusing] for part in (before, after))
        old_size, new_size = (mesh.largest(part.abs().flatten(1).amax(1)) for part in (old, new))
        products = [mesh.integral(part @ WEIGHTS).sum(1) for part in (old * new, old * old, new * new)]
        flipped = products[0] < -0.5 * (products[1] * products[2]).sqrt()

        factor = new_size / old_size
        growth = (1 - 1 / factor.where(~flipped, -factor)) / self.step
        dying = (factor < 0.5) & ~flipped
        longest = (GROWTH_SHARE / growth).where(growth > 0, math.inf)
        lengthening = torch.where(dying, BOLD, CAREFUL).where(damping > HEAVY_DAMPING, damping)
        self.step = (self.step * lengthening).minimum(longest)
        self.perturbation = after.times(~flipped / new_size) + before.times(flipped / old_size)
        stuck = (remaining < STUCK) & (factor > 2) & ~flipped
        change = change.times(~flipped) + self.perturbation.times(PUSH * stuck.double())
        return change, remaining.where(dying | remaining.isnan(), math.inf)
