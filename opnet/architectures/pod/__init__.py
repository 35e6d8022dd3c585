"""POD-DeepONet (Lu et al., 2022): the trunk is the cases' own modes, and the branch a regression on them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial

import torch

from opnet.architectures.pod import networks
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.data.copies import averaged
from opnet.errors import UserError
from opnet.fit.plan import Plan
from opnet.fit.regression.adaptive import Adaptive
from opnet.fit.regression.closed_forms import BRANCHES, ClosedForms
from opnet.fit.regression.encoding import Encoding
from opnet.fit.regression.projection import can_project, left_out
from opnet.fit.regression.resampling import joined
from opnet.fit.regression.ridge import MOST_CENTRES
from opnet.fit.regression.snapshots import Basis, deforms
from opnet.model.operator import Operator
from opnet.planning import recipes
from opnet.planning.facts import Facts
from opnet.planning.grids import worth_a_grid
from opnet.planning.losses import choose_weights
from opnet.planning.model import Candidate, Contest, Model, any_fit_will_do, stored_cases_suffice
from opnet.planning.physics import with_residual
from opnet.planning.supply import Supply

NETWORKS = ("network", "convolution")
#: A fit this good is at the rounding of stored data, and the simplest one extrapolates best.
EXACT = 1e-6
#: A network seldom beats a closed-form fit that is this good, or that had fewer cases than this.
GOOD_ENOUGH, FEWEST_FOR_NETWORK = 2e-3, 150
#: Nor is one trained unless its modes leave out less than this share of the closed-form fit's error.
WORTH_TRAINING, NETWORK_MODES = 0.85, 256
#: Nor if another model has divided the closed-form fit's error by more than this.
MOST_GAIN = 5
#: Beyond this many values, the validation cases add too little to be worth a copy and a second fit.
#: Resampling takes far longer, so it is done again only where the cases are few.
MOST_REFITTED, MOST_RESAMPLED_CASES = 2**23, 150


class Pod(Model):
    name, rank = "pod", 10

    def __init__(self, choices: Choices, facts: Facts) -> None:
        super().__init__(choices, facts)
        if (loss := choices.peek("loss.name")) not in (None, "data") and choices.peek("model.name"):
            raise UserError(
                f"model=pod learns from data alone, so it cannot train with loss={loss}. Use loss=data."
            )
        choices.pick("loss.name", "data", "model=pod learns from data")
        self.weight = choose_weights(choices, "data", facts.problem).data
        self.modes = choices.given("p")
        self.plan = Plan(facts.record_end)
        self.dtype = torch.float32 if choices.peek("dtype") == "float32" else torch.float64
        # The branches that are cross-validated on a fold share its modes.
        self.closed_forms = lru_cache(2)(self._closed_forms)

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        if any_fit_will_do(choices, facts) and facts.solver and not facts.solver.takes_shapes:
            return "a closed-form fit to well-placed solved cases costs the least"
        if stored_cases_suffice(choices, facts):
            return "classical fits on the data's own modes are the ones to beat"
        return None

    def describe(self, supply: Supply | None) -> None:
        if self._picks_its_cases():
            self.choices.note("data.cases", "added in rounds", "until the leave-one-out error is small")
            self.choices.pick("p", "all that the cases hold", "POD modes above the error that is aimed for")
            self.choices.read.add("dtype")
            return
        self._branches(self.record(supply, most=3)[1])
        self.choices.read |= {"dtype", "steps", "optimizer", "model.branch_width", "model.branch_depth"}

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        return self._from_solver(contest) if self._picks_its_cases() else self._from_record(contest)

    def _picks_its_cases(self) -> bool:
        facts, choices = self.facts, self.choices
        if not (facts.problem and facts.solver and facts.recording) or facts.recording.wished:
            return False
        return not (choices.peek("model.branch") or self._asks_for_gradients())

    def _from_solver(self, contest: Contest) -> Iterator[Candidate]:
        supply, affine, tolerance = contest.supply, not self.facts.nonlinear, self.choices.peek("tolerance")
        assert supply
        search = Adaptive(supply.solver, supply.solve, affine, tolerance, self.modes)
        for branch, operator in search.fits():
            if branch == "polynomial" and search.history[-1][1] > (tolerance or GOOD_ENOUGH):
                _validate_on_suspects(contest, supply, search, operator)
            self._note(operator.to(self.dtype), branch)
            self.choices.note("data.cases", search.solved, "added in rounds, until more were of little use")
            partitions = search.snapshots.resolution.partitions
            plan = with_residual(replace(self.plan, affine=affine), self.facts, operator, partitions)
            yield Candidate(f"pod/{branch}", operator, plan, None, whole_family=True, curve=search.history)
        if self.choices.peek("model.name") and not search.history and self.facts.signature.sensors:
            yield from self._from_record(contest)

    def _from_record(self, contest: Contest) -> Iterator[Candidate]:
        train = self.record(contest.supply)[1]
        names = self._branches(train)
        if contest.validation is None:
            train, contest.validation = train.take(slice(-1)), train.take(slice(-1, None))
        closed_forms, insisted = [name for name in names if name in BRANCHES], self._asks_for_gradients()
        # A moving mesh goes first: resampling it on fixed nodes is slow, and often not needed.
        for moving in [True, False] if closed_forms and deforms(train) else [False]:
            fits, refittable = self._closed_forms(train, moving), self._worth_refitting(train, moving)
            for name in closed_forms:
                if name == "polynomial" and len(names) > 1 and not fits.few_features:
                    continue
                operator = fits.fit(name)
                label = f"{name} on a moving mesh" if moving else name
                self._note(operator, label)
                refit = partial(self._refitted, name, moving) if refittable else None
                yield Candidate(f"pod/{label}", operator, self.plan, train, refit=refit)
                if contest.best <= EXACT:
                    break
            if contest.best <= (self.choices.peek("tolerance") or GOOD_ENOUGH) and not insisted:
                return
        if names[-1] in NETWORKS:
            negligible = 0 if self.modes else min(contest.best / 20, 1e-3)
            basis = networks.leading(fits.basis, negligible, self.modes or NETWORK_MODES)
            floor = 0.0
            if closed_forms and self.facts.stored and not insisted:
                floor = max(left_out(basis, contest.validation) / WORTH_TRAINING, contest.best / MOST_GAIN)
            if floor < contest.best:
                network = self._network(names[-1], self._without_copies(train), fits.encoding, basis)
                yield replace(network, floor=floor)

    def _branches(self, train: Observations) -> list[str]:
        """Those that will be tried."""
        choices, signature = self.choices, self.facts.signature
        if not signature.sensors or len(train) < 3:
            raise UserError("model=pod learns how cases differ: it needs inputs, and three cases or more.")
        for name in signature.outputs:
            if name not in train.values or all(rows.isnan().all() for rows in train.values[name].split(64)):
                raise UserError(
                    f"model=pod takes its basis from the data, and no training case has '{name}'."
                )
        choices.pick("p", "all that the data holds", "POD modes above rounding")
        if branch := choices.given("model.branch"):
            return [self._checked("linear" if branch == "affine" else branch, train)]

        names = [*BRANCHES, "convolution" if networks.image_layouts(signature) else "network"]
        why = f"the last is trained if the others miss by more than {GOOD_ENOUGH:.1%}"
        if names[-1] == "convolution" and worth_a_grid(choices, self.facts):
            names, why = names[:-1], "model=fno does better than a convolution"
        elif self._asks_for_gradients():
            why = "steps or an optimizer were given, so a network is among them"
        elif choices.given("optimizer.name") == "lstsq":
            names, why = names[:-1], "optimizer=lstsq leaves a network out"
        elif len(train) < FEWEST_FOR_NETWORK and (train.points.shared or train.points.count > 100):
            names, why = names[:-1], f"a network needs about {FEWEST_FOR_NETWORK} cases to compete"
        choices.note("model.branch", ", ".join(names), f"the validation cases choose; {why}")
        if len(train) > MOST_CENTRES:
            choices.note("kernel", f"{MOST_CENTRES} centres", "one a case would cost the cube of the cases")
        return names

    def _checked(self, branch: str, train: Observations) -> str:
        if branch not in (known := [*BRANCHES, *NETWORKS]):
            raise UserError(f"model=pod has no {branch} branch. Choose from: {', '.join(known)}.")
        if branch in NETWORKS and self.choices.given("optimizer.name") == "lstsq":
            raise UserError(
                "optimizer=lstsq cannot train a network branch. Use model.branch=linear or kernel."
            )
        if branch == "convolution" and not networks.image_layouts(self.facts.signature):
            shapes = {name: tuple(values.shape[1:]) for name, values in train.inputs.items()}
            raise UserError(
                f"model.branch=convolution needs an input on a 2-D grid, {networks.SHORTEST_SIDE} or more "
                f"wide, but the inputs' shapes are {shapes}. Use model.branch=network."
            )
        self.choices.note("model.branch", branch, "as set")
        return branch

    def _asks_for_gradients(self) -> bool:
        asked = self.choices.changed(["steps", "optimizer.name", "optimizer.lr"])
        return bool(asked) and self.choices.peek("optimizer.name") != "lstsq"

    def _note(self, operator: Operator, branch: str) -> None:
        self.choices.note("model.branch", branch, "the best on the validation cases")
        modes = max(trunk.get_buffer("modes").shape[1] for trunk in operator.trunk_of.values())
        self.choices.note(
            "p", modes, "as set" if modes == self.modes else "the data has no more modes that matter"
        )
        self.choices.pick("dtype", str(operator.like.dtype).removeprefix("torch."), "what this branch needs")

    def _worth_refitting(self, train: Observations, moving: bool) -> bool:
        size = sum(values.numel() for values in (*train.inputs.values(), *train.values.values()))
        most_cases = MOST_CENTRES if train.points.shared or moving else MOST_RESAMPLED_CASES
        return bool(self.facts.stored) and size <= MOST_REFITTED and len(train) <= most_cases

    def _closed_forms(self, cases: Observations, moving: bool) -> ClosedForms:
        return ClosedForms(self.facts.signature, self._without_copies(cases), moving, self.modes, self.dtype)

    def _without_copies(self, cases: Observations) -> Observations:
        """Leave-one-out tunes the branches, and a case that has a copy is never really left out."""
        return averaged(cases) if self.facts.stored and self.facts.stored.repeated else cases

    def _refitted(self, name: str, moving: bool, cases: Observations) -> Operator | None:
        if (moving and not deforms(cases)) or any(own.isnan().all() for own in cases.values.values()):
            return None
        return self.closed_forms(cases, moving).fit(name)

    def _network(self, name: str, train: Observations, encoding: Encoding, basis: Basis) -> Candidate:
        if name == "network":
            operator, schedule, batch = networks.network(train, encoding, basis, self.choices)
        else:
            operator, schedule, batch = networks.convolution(train, self.facts.signature, basis, self.choices)
        sizes = recipes.magnitudes(self.facts.signature, train.inputs, basis.offsets, basis.scales)
        operator.to(getattr(torch, self.choices.peek("dtype") or recipes.least_dtype(sizes)))
        self._note(operator, name)
        relative = train.points.count >= networks.FEWEST_FOR_RELATIVE
        data = recipes.data_fit(self.weight, operator.scales, train, "gauss", batch, relative)
        if can_project(train):
            data = replace(data, cases=batch, points=None, on_modes=True)
        recipe = recipes.recipe(self.choices, operator, schedule, "the default for this many cases")
        return Candidate(f"pod/{name}", operator, replace(self.plan, data=data, recipe=recipe), train)


def _validate_on_suspects(contest: Contest, supply: Supply, search: Adaptive, operator: Operator) -> None:
    """A few random cases may miss a small region that the search gave up on. Other models must get a turn."""
    if contest.validation and len(places := search.suspects(operator)):
        _, cases = supply.observe(supply.problem.at(places, search.generator), contest.validation.points)
        contest.validation = joined(contest.validation, cases) if cases else contest.validation
