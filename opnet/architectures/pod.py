"""POD-DeepONet (Lu et al., 2022): the trunk is the cases' own modes, and the branch a regression on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points
from opnet.fit.plan import Plan
from opnet.fit.regression import networks
from opnet.fit.regression.encoding import Encoding, encode
from opnet.fit.regression.projection import can_project, project
from opnet.fit.regression.ridge import MOST_CENTRES, Targets, fit_kernel, fit_linear
from opnet.fit.regression.snapshots import Basis, deforms, fixed_basis, moving_basis
from opnet.model.operator import Operator
from opnet.model.part import Part
from opnet.planning import recipes
from opnet.planning.facts import Facts
from opnet.planning.losses import choose_weights
from opnet.planning.model import Candidate, Contest, Model
from opnet.planning.supply import Supply

CLOSED_FORMS: dict[str, Callable[[Encoding, Targets], Part]] = {"linear": fit_linear, "kernel": fit_kernel}
NETWORKS = {"network": networks.network, "convolution": networks.convolution}
#: A network seldom beats a closed-form fit that is this good, or that had fewer cases than this.
GOOD_ENOUGH, FEWEST_FOR_NETWORK = 2e-3, 150
#: Nor is one trained unless its modes leave out less than this share of the closed-form fit's error.
WORTH_TRAINING, NETWORK_MODES = 0.85, 256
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

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        train = facts.stored.train if facts.stored else None
        if not (train and facts.signature.sensors) or choices.peek("features.name"):
            return None
        if len(train) < 3 or set(train.values) != set(facts.signature.outputs):
            return None
        if facts.problem:
            physics = facts.loss != "data" and choices.peek("w_phys") != 0
            if physics or choices.peek("optimizer.name") == "lstsq":
                return None
        elif facts.loss not in (None, "data"):
            return None
        return "classical fits on the data's own modes are the ones to beat"

    def describe(self, supply: Supply | None) -> None:
        self._branches(self.record(supply, most=3)[1])
        self.choices.read |= {"dtype", "steps", "optimizer", "model.branch_width", "model.branch_depth"}

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        train = self.record(contest.supply)[1]
        names = self._branches(train)
        if contest.validation is None:
            train, contest.validation = train.take(slice(-1)), train.take(slice(-1, None))
        encoding, insisted = encode(train.inputs, self.facts.signature), self._asks_for_gradients()
        closed_forms = [name for name in names if name in CLOSED_FORMS]
        # A moving mesh goes first: resampling it on fixed nodes is slow, and often not needed.
        for moving in [True, False] if closed_forms and deforms(train) else [False]:
            basis = (moving_basis if moving else fixed_basis)(train, encoding, self.modes)
            for name in closed_forms:
                operator = self._closed_form(name, encoding, basis)
                label = f"{name} on a moving mesh" if moving else name
                self._note(operator, label)
                refit = partial(self._refitted, name, moving, train, contest.validation)
                yield Candidate(f"pod, {label}", operator, self.plan, train, refit=refit)
            if contest.best <= (self.choices.peek("tolerance") or GOOD_ENOUGH) and not insisted:
                return
        if names[-1] in NETWORKS:
            left_out = 0 if self.modes else min(contest.best / 20, 1e-3)
            basis = networks.leading(basis, left_out, self.modes or NETWORK_MODES)
            if (
                insisted
                or not self.facts.stored
                or _left_out(basis, contest.validation) < WORTH_TRAINING * contest.best
            ):
                yield self._network(names[-1], train, encoding, basis)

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

        names = [*CLOSED_FORMS, "convolution" if networks.image_layouts(signature) else "network"]
        why = f"the last is trained if the others miss by more than {GOOD_ENOUGH:.1%}"
        if self._asks_for_gradients():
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
        if branch not in CLOSED_FORMS | NETWORKS:
            raise UserError(
                f"model=pod has no {branch} branch. Choose from: {', '.join(CLOSED_FORMS | NETWORKS)}."
            )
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

    def _closed_form(self, name: str, encoding: Encoding, basis: Basis) -> Operator:
        dtype = torch.float32 if self.choices.peek("dtype") == "float32" else torch.float64
        branch = CLOSED_FORMS[name](
            encoding, Targets(basis.coefficients, basis.sizes, torch.finfo(dtype).eps)
        )
        return Operator(encoding.encoder(), branch, basis.trunks, basis.offsets, basis.scales).to(dtype)

    def _refitted(
        self, name: str, moving: bool, train: Observations, validation: Observations
    ) -> Operator | None:
        """On the training and validation cases together, where that is worth it."""
        size = sum(values.numel() for values in (*train.inputs.values(), *train.values.values()))
        most_cases = MOST_CENTRES if train.points.shared or moving else MOST_RESAMPLED_CASES
        if size > MOST_REFITTED or len(train) > most_cases or not self.facts.stored:
            return None
        cases = _join(train, validation)
        if moving and not deforms(cases):
            return None
        encoding = encode(cases.inputs, self.facts.signature)
        return self._closed_form(
            name, encoding, (moving_basis if moving else fixed_basis)(cases, encoding, self.modes)
        )

    def _network(self, name: str, train: Observations, encoding: Encoding, basis: Basis) -> Candidate:
        operator, own = NETWORKS[name](self.facts.signature, train, encoding, basis, self.choices)
        operator.to(torch.float64 if self.choices.peek("dtype") == "float64" else torch.float32)
        self._note(operator, name)
        data = recipes.data_fit(self.weight, operator.scales, train, "gauss", own["batch"], own["relative"])
        if can_project(train):
            data = replace(data, cases=own["batch"], points=None, on_modes=True)
        schedule = recipes.Schedule(
            own["steps"], own["lr"], own["halvings"], True, own["options"], own["optimizer"]
        )
        recipe = recipes.recipe(self.choices, operator, schedule, "the default for this many cases")
        return Candidate(f"pod, {name}", operator, replace(self.plan, data=data, recipe=recipe), train)


def _left_out(basis: Basis, cases: Observations) -> float:
    """The relative error that no branch can get below on these modes; 0 where it cannot be told."""
    if not can_project(cases):
        return 0.0
    parts = [project(basis.trunks[name], own, cases.points).values for name, own in cases.values.items()]
    # A case of zeros has no size to measure by.
    return float(torch.cat([part[:, -1] / part.norm(dim=1) for part in parts]).nan_to_num(0).mean())


def _join(first: Observations, second: Observations) -> Observations:
    """Cases with points of their own are padded to one length, with points that have no value."""

    def stacked(upper: Tensor, lower: Tensor, fill: float) -> Tensor:
        return pad_sequence([*upper, *lower], batch_first=True, padding_value=fill)

    inputs = {name: torch.cat([own, second.inputs[name]]) for name, own in first.inputs.items()}
    if first.points.shared:
        values = {name: torch.cat([own, second.values[name]]) for name, own in first.values.items()}
        return Observations(inputs, first.points, values)
    pairs = zip(first.points.coords, second.points.coords, strict=True)
    coords = [stacked(own, other.expand(len(second), -1), float(own[0, 0])) for own, other in pairs]
    values = {name: stacked(own, second.values[name], math.nan) for name, own in first.values.items()}
    return Observations(inputs, Points(tuple(coords), grid=False), values)
