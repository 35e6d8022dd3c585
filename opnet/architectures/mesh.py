"""POD-DeepONet on the finite-element solver's own mesh: for shapes, materials and sharp corners."""

from __future__ import annotations

import math
from collections.abc import Iterator

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.fit import reduced_basis
from opnet.fit.on_mesh import MeshAdaptive
from opnet.fit.plan import Plan
from opnet.fit.regression.adaptive import SAFETY
from opnet.planning.facts import Facts
from opnet.planning.model import Candidate, Contest, Model, any_fit_will_do
from opnet.planning.supply import Supply
from opnet.report.metrics import errors, largest_error
from opnet.solvers.elements import Elements

#: The error at which a reduced basis aims, and that below which no regression on many inputs would beat it.
GALERKIN_GOAL, BEYOND_REGRESSION = 1e-5, 1e-2


class MeshPod(Model):
    name, rank, takes_shapes = "mesh", 5, True
    # Networks and tensor grids seldom do better than this on shapes and at sharp corners.
    hard_to_beat = 2e-2

    def __init__(self, choices: Choices, facts: Facts) -> None:
        super().__init__(choices, facts)
        if obstacle := _obstacle(choices, facts):
            raise UserError(f"model=mesh takes its basis from cases that finite elements solve, {obstacle}.")
        choices.pick("loss.name", "data", "model=mesh takes its basis from solved cases")
        choices.pick("dtype", "float64", "the smallest elements need it")
        self.modes = choices.given("p")

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        if _obstacle(choices, facts) or not any_fit_will_do(choices, facts):
            return None
        return "a closed-form fit on the solver's own mesh keeps its accuracy"

    def describe(self, supply: Supply | None) -> None:
        self.choices.note("data.cases", "added in rounds", "until the leave-one-out error is small")
        self.choices.pick("p", "all that the cases hold", "POD modes above the error that is aimed for")

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        supply, choices = contest.supply, self.choices
        assert supply
        affine = not self.facts.nonlinear
        if not affine and isinstance(supply.solver, Elements) and reduced_basis.suits(supply.solver):
            yield from self._galerkin(contest, supply, supply.solver)
            if contest.best <= (choices.peek("tolerance") or BEYOND_REGRESSION):
                return
        search = MeshAdaptive(supply.solver, supply.solve, affine, choices.peek("tolerance"), self.modes)
        for branch, operator in search.fits():
            modes = max(len(trunk.get_buffer("modes")) for trunk in operator.trunk_of.values())
            choices.note("p", modes, "as set" if modes == self.modes else "no more modes matter")
            choices.note("model.branch", branch, "the best on the validation cases")
            choices.note("data.cases", search.solved, "added in rounds, until more were of little use")
            plan = Plan(None, affine=affine)
            yield Candidate(
                f"mesh/{branch}", operator.double(), plan, None, whole_family=True, curve=search.history
            )

    def _galerkin(self, contest: Contest, supply: Supply, solver: Elements) -> Iterator[Candidate]:
        """With the fewest modes that reach the goal on the validation cases, or else with the best count."""
        tolerance = self.choices.peek("tolerance")
        goal = tolerance / SAFETY if tolerance else max(GALERKIN_GOAL, solver.error)
        search, best, least = (
            reduced_basis.ReducedBasis(solver, supply.solve, goal, self.modes),
            None,
            math.inf,
        )
        for operator in search.operators() if contest.validation else ():
            assert contest.validation
            error = largest_error(
                errors(operator, self.facts.signature, contest.validation, None)["outputs"]
            )[1]
            if self.modes or (error or 0.0) < least:
                best, least = operator, error or 0.0
            if least <= goal and not self.modes:
                break
        if best:
            self.choices.note("p", best.trunks[0].size, "as set" if self.modes else "by the validation cases")
            self.choices.note("model.branch", "galerkin", "the equations are linear in the inputs")
            self.choices.note("data.cases", search.curve[-1][0], "added until the modes held the next ones")
            yield Candidate("mesh/galerkin", best, Plan(None), None, whole_family=True, curve=search.curve)


def _obstacle(choices: Choices, facts: Facts) -> str | None:
    if facts.stored:
        return "so it cannot use stored data. Leave out data.train, or use model=pod"
    if not (facts.solver and facts.solver.takes_shapes):
        return "and this run does not use them. Add solver=elements, or use model=pod"
    if (loss := choices.peek("loss.name") or facts.loss) not in (None, "data"):
        return f"so it cannot train with loss={loss}. Use loss=data"
    if facts.recording and facts.recording.wished:
        return "and picks those itself, so it cannot keep to a record. Use model=auto"
    if choices.peek("dtype") == "float32":
        return "whose smallest elements dtype=float32 is too coarse for"
    return None
