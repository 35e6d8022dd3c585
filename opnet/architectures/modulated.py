"""A trunk whose first and last layers come from the branch, as in HyperDeepONet (Lee et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opnet.architectures.network import Network
from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.fit.plan import Plan
from opnet.model import branches, trunks
from opnet.model.operator import Operator, Trunk
from opnet.model.waves import Features
from opnet.planning import encoders
from opnet.planning.facts import Facts
from opnet.planning.needs import Needs
from opnet.planning.recipes import Schedule
from opnet.problem import structure
from opnet.solvers.collocation.discretisation import first_meshes

#: Its features only have to bend the coordinates; the layers after them make the fronts.
TERMS = 10
#: A speed is read as a slowness only if its least value is at least this share of its greatest.
SLOWEST = 0.02


class Modulated(Network):
    name, rank, layout, affine = "modulated", 91, "per_case", False

    @classmethod
    def preferred(cls, choices: Choices, facts: Facts, needs: Needs) -> str | None:
        problem = facts.problem
        if not (problem and problem.inputs and needs.survey) or needs.survey.converged or needs.alignment:
            return None
        terms = structure.speeds(problem.equations, [*problem.inputs, *problem.outputs])
        return f"fronts move with the input: {next(iter(terms.values()))}" if terms else None

    def adapted(self, needs: Needs) -> Needs:
        if problem := self.facts.problem:
            needs = replace(needs, partitions=first_meshes(problem, TERMS), scales=needs.scales.flat(problem))
        return super().adapted(needs)

    def encoder(self) -> branches.Encoder:
        """Travel times are sums of slowness, so a speed is read that way."""
        inputs = self.needs.examples
        speeds = structure.speeds(self.needs.equations, inputs)
        inverted = [name for name in speeds if inputs[name].min() > SLOWEST * inputs[name].max()]
        return encoders.principal(self.facts, self.needs, inverted=inverted)

    def default_features(self) -> tuple[str, str]:
        return "chebyshev", "they bend the coordinates, and the trunk makes the fronts"

    def depth(self, default: int = 4) -> int:
        return super().depth(default)

    def trunk(self, features: Sequence[Features], components: int, depth: int, scaled: bool) -> Trunk:
        return trunks.Modulated(features, self.width(20), depth)

    def schedule(self, plan: Plan, operator: Operator, train: Observations | None) -> Schedule:
        return Schedule(9000, 8e-3, halvings=9, heavy=True, options={"betas": [0.92, 0.97]})
