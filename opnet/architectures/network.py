"""What all DeepONets with a trained trunk share (Lu et al., 2021), and which of them `auto` takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import ClassVar

from opnet import plugins
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points
from opnet.fit.lstsq import LeastSquares
from opnet.fit.plan import Plan
from opnet.model import branches
from opnet.model.aligned import Aligned
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.model.waves import Features
from opnet.planning import axes, encoders, recipes
from opnet.planning.facts import Facts
from opnet.planning.losses import choose_loss, choose_weights
from opnet.planning.lstsq import refuse_inexact, wants_lstsq
from opnet.planning.model import Candidate, Contest, Model, stored_cases_suffice
from opnet.planning.needs import Needs, find_needs, points_in_shape, record_survey
from opnet.planning.physics import Shape, with_equations
from opnet.planning.recipes import Schedule
from opnet.planning.supply import Supply
from opnet.problem.inputs import Sample

BRANCHES = {"network": branches.Network, "gated": branches.Gated, "plain": branches.Plain}
#: `opnet check` solves this many cases of a record, to show how large and how rough the outputs are.
PILOT_CASES = 16
#: A run whose error cannot be measured gets only a first look, unless its user asks for more.
UNVERIFIED_STEPS = 300
GRID_LAYOUTS = ("gauss", "jittered")


class Network(Model):
    """A subclass gives the `trunk`, and overrides whichever other choice differs for it."""

    name, rank, floor = "network", 90, 2e-3
    takes_shapes = True

    #: The points on which its equations are cheapest to check: gauss, jittered, shared or per_case.
    layout: ClassVar[str] = "shared"
    #: Whether the outputs' trunks read one set of coefficients.
    shares_coefficients: ClassVar[bool] = False
    #: Whether it is affine in the inputs where the problem is, and whether least squares can then fit it.
    affine: ClassVar[bool] = True
    takes_lstsq: ClassVar[bool] = False

    needs: Needs
    feature_name: str

    @classmethod
    def suits(cls, choices: Choices, facts: Facts) -> str | None:
        # On stored cases alone, a network does better as the branch of a trunk that is not trained.
        if cls is not Network or stored_cases_suffice(choices, facts):
            return None
        return "it takes any problem and any loss"

    @classmethod
    def preferred(cls, choices: Choices, facts: Facts, needs: Needs) -> str | None:
        """Why `auto` should take this network, unless one of a lower rank has a reason too."""
        return None

    def describe(self, supply: Supply | None) -> None:
        self._candidate(supply, pilot=True)

    def candidates(self, contest: Contest) -> Iterator[Candidate]:
        yield self._candidate(contest.supply, pilot=False)

    def _candidate(self, supply: Supply | None, pilot: bool) -> Candidate:
        choices, facts = self.choices, self.facts
        if not facts.signature.domain:
            raise UserError("Outputs without coordinates need no trunk network. Use model=pod.")
        on_shape = facts.problem and facts.problem.needs_mesh
        if on_shape and (self.layout in GRID_LAYOUTS or choices.peek("optimizer.name") == "lstsq"):
            setting = f"model={self.name}" if self.layout in GRID_LAYOUTS else "optimizer=lstsq"
            raise UserError(f"{setting} takes only plain boxes, but {on_shape}. Use model=deeponet.")
        exact = not on_shape and wants_lstsq(choices, facts, self.takes_lstsq or type(self) is Network)
        points = self.record_points()
        loss = choose_loss(choices, facts, exact, self.record_size(points) if points else 0)
        weights = choose_weights(choices, loss, facts.problem)
        sample, train = None, None
        if loss != "physics" or facts.stored:
            sample, train = self.record(supply, points, PILOT_CASES if pilot else None)
        inputs = sample.sensors if sample is not None else train.inputs if train else {}
        needs = find_needs(choices, facts, weights, exact, train, inputs, supply)
        if exact:
            refuse_inexact(needs, train)
        network = self._preferred(needs) if type(self) is Network else self
        network.needs = network.adapted(needs)
        return network._designed(train, sample)

    def record_points(self) -> Points | None:
        if not (self.facts.recording and self.facts.solver) or self.facts.loss == "physics":
            return None
        if found := record_survey(self.choices, self.facts):
            return Points(tuple(axis.nodes()[0] for axis in found.meshes), grid=True)
        if self.facts.problem and self.facts.problem.shape and self.facts.problem.needs_mesh:
            return points_in_shape(self.facts)
        return self.facts.recording.points

    def _preferred(self, needs: Needs) -> Network:
        kinds = plugins.implementations("opnet.architectures", Network)
        reasons = ((kind, kind.preferred(self.choices, self.facts, needs)) for kind in kinds)
        kind, why = next((kind, why) for kind, why in reasons if why)
        self.choices.note("model", kind.name, why)
        return kind(self.choices, self.facts)

    def _designed(self, train: Observations | None, sample: Sample | None) -> Candidate:
        choices, facts, needs = self.choices, self.facts, self.needs
        operator, shape = self.build_operator()
        plan = Plan(
            physics=needs.weights.physics,
            affine=self.affine and not needs.nonlinear,
            record_end=facts.record_end,
            meshes=[asdict(axis) for axis in needs.partitions],
        )
        if train and needs.weights.data:
            plan = replace(plan, data=recipes.network_data_fit(choices, needs, train, self.layout))
        if facts.problem:
            plan.noise.update(
                {name: own.noise * own.spread for name, own in needs.records.items() if facts.stored}
            )
            plan = with_equations(
                plan, choices, facts, needs, shape, len(train or ()) if sample is None else len(sample)
            )
        dtype = recipes.choose_dtype(choices, facts.signature, needs)

        fitter = None
        if needs.exact and facts.problem:
            choices.pick("optimizer.name", "lstsq", "the problem is affine, and gradient steps would stall")
            fitter = LeastSquares(plan, facts.problem, train, sample, dtype)
        else:
            plan = self.with_recipe(plan, operator.to(dtype), train)
        whole_family = needs.weights.physics and needs.survey is not None
        return Candidate(self.name, operator, plan, train, fitter, whole_family=whole_family)

    def build_operator(self) -> tuple[Operator, Shape]:
        choices, needs, signature = self.choices, self.needs, self.facts.signature
        scaled = choices.given("model.scaled") is not False
        encoder = self.encoder() if scaled else branches.plain_encoder(needs.examples)
        why = "the inputs' principal components" if scaled else "as they are"
        choices.note("encoder", f"{encoder.size} component(s)", why)
        self.feature_name, feature_map = axes.choose_feature_map(choices, *self.default_features())
        depth = self.depth()
        if not depth and self.feature_name in axes.NEED_HIDDEN_LAYERS:
            raise UserError(
                f"features={self.feature_name} needs a trunk with hidden layers. "
                "Use model=separable or model=deeponet."
            )

        trunks, wrapped, offsets, scales = {}, set(), {}, {}
        for name in signature.outputs:
            features = [feature_map(axis) for axis in axes.axes_of(signature, needs, name, scaled, not depth)]
            choices.note("features per axis", [own.size for own in features], f"for {name}")
            wrapped |= {(name, axis) for axis, own in enumerate(features) if own.periodic}
            trunk = self.trunk(features, encoder.size, depth, scaled)
            trunks[name] = axes.enveloped(trunk, features, signature, needs, name, scaled)
            offsets[name], scales[name] = self.level_and_scale(name, scaled)
        sizes = [trunk.size for trunk in trunks.values()]
        branch = self.branch(encoder.size, max(sizes) if self.shares_coefficients else sum(sizes))
        shape = Shape(self.layout, self.is_spectral(), encoder.size, wrapped)
        if needs.alignment:
            return Aligned(encoder, branch, trunks, offsets, scales, needs.alignment), shape
        return Operator(encoder, branch, trunks, offsets, scales), shape

    def level_and_scale(self, output: str, scaled: bool = True) -> tuple[float, float]:
        """An output that is held at a value on a face has that value as its level."""
        mean, spread = self.needs.scales.means[output], self.needs.scales.spreads[output]
        level = self.needs.constraints.levels.get(output, mean if scaled else 0.0)
        return level, math.hypot(spread, mean - level) if scaled else 1.0

    def adapted(self, needs: Needs) -> Needs:
        return replace(needs, alignment=None)

    def is_spectral(self) -> bool:
        """Whether its trunk is a weighted sum of piecewise polynomials, whose loss can be preconditioned."""
        return False

    def encoder(self) -> branches.Encoder:
        return encoders.principal(self.facts, self.needs)

    def default_features(self) -> tuple[str, str]:
        found = self.needs.survey
        if found and found.converged and any(len(axis.terms) > 1 for axis in self.needs.partitions):
            return "chebyshev", "they are cut where the solution is rough"
        return "fourier", "smooth inputs for a deep trunk"

    def depth(self, default: int = 3) -> int:
        """The trunk's hidden layers."""
        if not (depth := self.choices.pick("model.depth", default, "the model's default")):
            raise UserError(f"model={self.name} needs model.depth of 1 or more.")
        return depth

    def width(self, default: int = 64) -> int:
        return self.choices.pick("model.width", default, "the model's default")

    def p(self, components: int) -> int:
        if not self.needs.nonlinear:
            return self.choices.pick(
                "p", max(64, min(256, 2 * components)), "twice the inputs' components, or 64"
            )
        if self.facts.signature.sensors:
            return self.choices.pick("p", 64, "the default")
        return self.choices.pick("p", 32, "there is one case")

    def trunk(self, features: Sequence[Features], components: int, depth: int, scaled: bool) -> Trunk:
        """One output's. `components` is the size of the encoded input."""
        raise NotImplementedError

    def branch(self, inputs: int, outputs: int, pace: float = 1.0) -> Part:
        default = "affine", "the operator is affine"
        if self.facts.signature.sensors and (self.needs.nonlinear or not self.affine):
            default = "gated", f"the operator is not affine: {self.needs.nonlinear or 'its trunk moves'}"
        name = self.choices.pick("model.branch", *default)
        if name == "affine":
            return branches.Affine(inputs, outputs, pace)
        if self.needs.exact or name not in BRANCHES:
            fix = (
                "optimizer=lstsq needs the affine one"
                if self.needs.exact
                else "that is a branch of model=pod"
            )
            raise UserError(f"model={self.name} cannot have model.branch={name} here: {fix}.")
        return BRANCHES[name](inputs, outputs, *self.branch_size(128, 3))

    def branch_size(self, width: int, depth: int) -> tuple[int, int]:
        return (
            self.choices.pick("model.branch_width", width, "the default"),
            self.choices.pick("model.branch_depth", depth, "the default"),
        )

    def schedule(self, plan: Plan, operator: Operator, train: Observations | None) -> Schedule:
        return recipes.network_schedule(
            operator, recipes.trunk_arithmetic(plan, operator, train) > recipes.HEAVY
        )

    def with_recipe(self, plan: Plan, operator: Operator, train: Observations | None) -> Plan:
        schedule, why = self.schedule(plan, operator, train), "the default for this kind of problem"
        if self.facts.recording and not self.facts.solver and not self.facts.loss:
            schedule = replace(schedule, steps=min(schedule.steps, UNVERIFIED_STEPS))
            why = "no error can be measured; loss=physics trains in full"
        return replace(plan, recipe=recipes.recipe(self.choices, operator, schedule, why))
