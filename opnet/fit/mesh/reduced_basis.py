"""A reduced basis on finite elements, for equations that are linear in the outputs, and in the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from opnet.fit.projected.branch import least_squares
from opnet.fit.regression.adaptive import FAMILY_DRAWS
from opnet.fit.regression.encoding import encode
from opnet.model.elements import ElementMesh, MeshOperator
from opnet.model.part import Part
from opnet.problem.inputs import Sample
from opnet.problem.source import seeded
from opnet.problem.structure import nonlinear_term
from opnet.solvers.elements import Elements
from opnet.solvers.solver import Solution

#: With fewer scalar inputs than this, a polynomial in them takes fewer cases.
FEWEST_SCALARS = 4
#: Cases are added so many at a time, up to the second count and within so many operations.
ROUND, MOST_CASES, BUDGET = 32, 256, 3e11
#: The most modes, since a case costs their cube, and the step in which fewer are tried.
MOST_MODES, MODE_STEP = 128, 8
#: An input function's principal components are kept down to this share of the error that the modes leave.
INPUT_SHARE = 0.3
#: Systems of so many values in all are solved together. More would not stay in a processor's cache.
CACHE = 2**18


class GalerkinBranch(Part):
    """Solves for the coefficients, which all `outputs` share. The equations are affine in the features.

    `systems` is (1 + features, modes, modes + 1): a matrix with its right side, and each feature's part.
    """

    systems: Tensor

    def __init__(self, systems: Tensor, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.keep("systems", systems)

    def forward(self, features: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or features.device.type != "cpu":
            return self._solved(features)
        return torch.cat(
            [self._solved(some) for some in features.split(1 + CACHE // self.systems[0].numel())]
        )

    def _solved(self, features: Tensor) -> Tensor:
        systems = self.systems[0] + torch.tensordot(features, self.systems[1:], 1)
        matrices, loads = systems[..., :-1], systems[..., -1]
        if torch.compiler.is_exporting():
            sizes = matrices.square().sum(2).sqrt()
            return least_squares(matrices / sizes[..., None])(loads / sizes).repeat(1, self.outputs)
        return torch.linalg.solve_ex(matrices, loads).result.repeat(1, self.outputs)


def suits(solver: Elements) -> bool:
    problem, system = solver.problem, solver.family.conditions.system
    moves = problem.shape and problem.shape.inputs
    if "t" in problem.domain or moves or system.multipliers or system.explicit:
        return False
    if any(nonlinear_term(problem.equations, names) for names in (problem.outputs, list(problem.inputs))):
        return False
    return len(problem.inputs) >= FEWEST_SCALARS or any(item.bases for item in problem.inputs.values())


class ReducedBasis:
    """`curve` has the solved cases after each round, and what the earlier ones' modes left out of its own."""

    def __init__(
        self, solver: Elements, solve: Callable[[Sample], Solution], goal: float, modes: int | None
    ) -> None:
        self.solver, self.solve, self.goal, self.most_modes = solver, solve, goal, modes or MOST_MODES
        self.problem, self.generator = solver.problem, seeded(solver.seed, "reduced basis")
        self.curve: list[tuple[int, float]] = []

    def operators(self) -> Iterator[MeshOperator]:
        """With more and more modes."""
        from opnet.solvers.elements.galerkin import Galerkin  # it imports NGSolve

        if not (solved := self._solved()):
            return
        mesh, cases = solved
        galerkin = Galerkin(self.solver.family, cases, self.most_modes)
        family = self.problem.draw(FAMILY_DRAWS, self.generator).sensors
        encoding = encode(family, self.problem.signature, cut=INPUT_SHARE * max(self.curve[-1][1], self.goal))
        # The mean input, and that plus one unit of each feature, fix a system that is affine in them.
        steps = torch.block_diag(*map(torch.linalg.pinv, encoding.axes.values()))
        steps = torch.cat([0 * steps[:1], steps]).split([len(own) for own in encoding.axes.values()], 1)
        inputs = {
            name: (encoding.means[name] + own).view(-1, *family[name].shape[1:])
            for name, own in zip(encoding.axes, steps, strict=True)
        }
        systems = galerkin.systems(self.problem.through(inputs))
        systems[1:] -= systems[0]
        size, zeros, ones = systems.shape[1], dict.fromkeys(cases, 0.0), dict.fromkeys(cases, 1.0)
        for count in [*range(galerkin.lifts + MODE_STEP, size, MODE_STEP), size]:
            branch = GalerkinBranch(systems[:, :count, [*range(count), -1]], len(cases))
            modes = {name: own[:count].clone() for name, own in galerkin.modes.items()}
            yield MeshOperator(encoding.encoder(), branch, mesh, modes, zeros, ones).double()

    def _solved(self) -> tuple[ElementMesh, dict[str, Tensor]] | None:
        """Half of each round lies at corners of the ranges, where the cases differ most."""
        problem, most = self.problem, min(MOST_CASES, max(2 * ROUND, BUDGET / self.solver.cost))
        cases: dict[str, Tensor] = {}
        while not self.curve or (self.curve[-1][1] > self.goal and self.curve[-1][0] + ROUND <= most):
            places = torch.rand(ROUND, len(problem.ranges), generator=self.generator, dtype=torch.float64)
            places[::2] = places[::2].round()
            solution = self.solve(problem.at(places, self.generator))
            if not (solution.mesh and solution.converged.all()):
                return None
            new = solution.mesh.values
            left_out = max(_left_out(own, new[name]) for name, own in cases.items()) if cases else 1.0
            cases = {name: torch.cat([cases.get(name, own[:0]), own]) for name, own in new.items()}
            self.curve.append((ROUND * (len(self.curve) + 1), left_out))
        assert solution.mesh
        rest = solution.mesh.positions[0]
        return ElementMesh(vars(solution.mesh.simplices), rest, rest.new_zeros(0, rest.numel())), cases


def _left_out(known: Tensor, new: Tensor) -> float:
    """The mean share of the new cases that no mixture of the known ones holds."""
    basis = torch.linalg.qr(known.T).Q
    return float(((new - new @ basis @ basis.T).norm(dim=1) / new.norm(dim=1)).nan_to_num().mean())
