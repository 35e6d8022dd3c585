"""POD-DeepONet on the finite-element solver's own mesh: for shapes, materials and sharp corners."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.fit.mesh import reduced_basis
from opnet.fit.mesh.snapshots import MeshAdaptive
from opnet.fit.plan import Plan
from opnet.fit.regression.adaptive import SAFETY
from opnet.model.operator import Operator
from opnet.planning.facts import Facts
from opnet.planning.model import NETWORK_SETTINGS, Candidate, Contest, Model
from opnet.planning.supply import Supply
from opnet.problem.inputs import Sample
from opnet.report.metrics import worst_error
from opnet.solvers.elements import Elements
from opnet.solvers.solver import Solution

#: The error at which a reduced basis aims, and that below which no regression on many inputs would beat it.
GALERKIN_GOAL, BEYOND_REGRESSION = 1e-5, 1e-2
#: Any other of a network's settings asks for a network.
OWN_SETTINGS = {"loss.name", "w_phys", "p"}

Curve = Sequence[tuple[int, float]]


class MeshPod(Model):
    name, rank, takes_shapes = "mesh", 5, True
    # Networks and tensor grids seldom do better than this on shapes and at sharp corners.
    hard_to_beat = 2e-2

    def __init__(self, choices: Choices, facts: Facts) -> None:
        super().__init__(choices, facts)
        if obstacle := _obstacle(choices, facts):
            raise UserError(f"model=mesh lives on the finite-element solver's mesh, {obstacle}.")
        why = "the problem's own setting" if facts.loss else "solved cases cost little more than residuals"
        self.loss = choices.pick("loss.name", facts.loss or "data", why)
        #: That of the equations, beside the solved cases.
        self.weight = float(self.loss == "physics")
        if self.loss == "physics":
            self.hard_to_beat = 1.0  # no validation case could show a network to be better
        if self.loss == "hybrid":
            self.weight = choices.pick("w_phys", 1.0, "the default")
        choices.pick("dtype", "float64", "the smallest elements need it")
        self.modes = choices.given("p")

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        if _obstacle(choices, facts) or set(choices.changed(NETWORK_SETTINGS)) - OWN_SETTINGS:
            return None
        return "a fit on the solver's own mesh keeps its accuracy"

    def describe(self, supply: Supply | None) -> None:
        if self.loss != "physics":
            self.choices.note("data.cases", "added in rounds", "until the leave-one-out error is small")
        self.choices.pick("p", "all that the cases hold", "POD modes above the error that is aimed for")

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        from opnet.fit.mesh.physics import answered  # it imports NGSolve

        supply, choices = contest.supply, self.choices
        assert supply and isinstance(supply.solver, Elements)
        solver, enough = supply.solver, choices.peek("tolerance") or BEYOND_REGRESSION
        projects = self.facts.nonlinear and reduced_basis.suits(solver)
        if projects and self.loss != "physics":
            yield from self._galerkin(contest, solver, supply.solve)
            if contest.best <= enough:
                return
        search = self._search(solver, supply)
        for branch, operator in search.fits():
            modes = max(len(trunk.get_buffer("modes")) for trunk in operator.trunk_of.values())
            choices.note("p", modes, "as set" if modes == self.modes else "no more modes matter")
            choices.note("data.cases", search.solved, "added in rounds, until more were of little use")
            if self.weight and search.history:
                posed = search.history[-1][0] - search.solved
                choices.note(
                    "loss.cases", posed, "inputs that are not solved, whose residuals are in the loss"
                )
            found = [self._candidate(contest, solver, branch, operator.double(), search.history)]
            if projects and self.loss == "physics":
                # A polynomial in many inputs is rough, but its answers span a good basis.
                found += self._galerkin(contest, solver, partial(answered, operator))
            yield min(found, key=lambda own: own.plan.residual or 0.0)

    def _search(self, solver: Elements, supply: Supply) -> MeshAdaptive:
        from opnet.fit.mesh import physics

        aims = not self.facts.nonlinear, self.choices.peek("tolerance"), self.modes
        if self.loss == "physics":
            return physics.MeshPhysics(solver, *aims)
        if self.weight:
            return physics.MeshHybrid(solver, supply.solve, *aims, self.weight)
        return MeshAdaptive(solver, supply.solve, *aims)

    def _candidate(
        self, contest: Contest, solver: Elements, branch: str, operator: Operator, curve: Curve
    ) -> Candidate:
        from opnet.fit.mesh.physics import unseen_residual

        name, steady = f"mesh/{branch}", "t" not in solver.problem.domain
        residual = unseen_residual(solver, operator) if steady else None
        if residual is not None and not contest.validation:
            contest.errors[name] = residual
        self.choices.note("model.branch", branch, "the best of those that suit")
        plan = Plan(None, physics=bool(self.weight), affine=not self.facts.nonlinear, residual=residual)
        return Candidate(name, operator, plan, None, whole_family=True, curve=curve)

    def _galerkin(
        self, contest: Contest, solver: Elements, solve: Callable[[Sample], Solution]
    ) -> Iterator[Candidate]:
        """With the fewest modes that reach the goal on the validation cases, or else with the best count."""
        tolerance = self.choices.peek("tolerance")
        goal = tolerance / SAFETY if tolerance else max(GALERKIN_GOAL, solver.error)
        search = reduced_basis.ReducedBasis(solver, solve, goal, self.modes)
        best, least = None, math.inf
        for operator in search.operators():
            if self.modes or not contest.validation:
                best = operator
                continue
            if (error := worst_error(operator, self.facts.signature, contest.validation)) < least:
                best, least = operator, error
            if least <= goal:
                break
        if best:
            self.choices.note("p", best.trunks[0].size, "as set" if self.modes else "no more modes help")
            if self.loss != "physics":
                self.choices.note(
                    "data.cases", search.curve[-1][0], "added until the modes held the next ones"
                )
            yield self._candidate(contest, solver, "galerkin", best, search.curve)


def _obstacle(choices: Choices, facts: Facts) -> str | None:
    if facts.stored:
        return "so it cannot use stored data. Leave out data.train, or use model=pod"
    if not isinstance(facts.solver, Elements):
        return "and this run does not use that solver. Add solver=elements, or use model=pod"
    if facts.loss not in (None, "data") and "t" in facts.signature.domain:
        return f"where loss={facts.loss} takes only steady problems. Use loss=data"
    if facts.recording and facts.recording.wished:
        return "and picks its cases itself, so it cannot keep to a record. Use model=auto"
    if choices.peek("dtype") == "float32":
        return "whose smallest elements dtype=float32 is too coarse for"
    return None
