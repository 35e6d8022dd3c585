"""opnet with its defaults. Planning is on its clock, with the solves and the preconditioner.

The error is measured between steps, which the public interface does not offer. So this follows
`opnet.runs.pipeline` as far as the gradient loop.
"""

import torch
from torch import Tensor

from benchmarks import textbook
from benchmarks.peers.contests import FINE_POSITIONS, FUNCTIONS, Contest, Material, Race, Table
from opnet.config.choices import Choices
from opnet.config.compose import compose
from opnet.fields import Points
from opnet.fit.loop import GradientDescent, arithmetic
from opnet.planning import model
from opnet.planning.facts import analyse
from opnet.planning.supply import Supply
from opnet.planning.testing import validation_cases
from opnet.report.metrics import answer
from opnet.runs.selection import select


def settings(contest: Contest) -> Choices:
    typed = contest.overrides.split()
    return Choices(compose(typed), typed)


def material_of(contest: Contest) -> Material:
    """Test cases, opnet's own record, and draws from the same family for the rivals' physics."""
    facts = analyse(settings(contest))
    supply = Supply(facts.solver)

    def table(purpose: str, count: int, points: Points) -> Table:
        _, cases = supply.observe(supply.draw(purpose, count), points)
        (inputs,), (values,) = cases.inputs.values(), cases.values.values()
        return Table(inputs.float(), torch.cartesian_prod(*points.coords).float(), values.flatten(1))

    middles = Points(tuple(textbook.midpoints(*ends) for ends in facts.problem.domain.values()), grid=True)
    test = table("test", textbook.TEST_CASES, middles)
    record = None if contest.residual else table("train", facts.recording.cases, facts.recording.points)
    (functions,) = supply.draw("rivals", FUNCTIONS).functions.values()
    x = torch.linspace(0, 1, FINE_POSITIONS, dtype=torch.float64)
    fine = functions.at(Points((x, x[:1]), grid=True), (0, 0))[..., 0]
    return Material(test, record, functions.at_sensors().float(), fine.float())


def train(contest: Contest, material: Material, race: Race) -> None:
    choices = settings(contest)
    torch.manual_seed(0)
    race.start()
    facts = analyse(choices)
    supply = Supply(facts.solver)
    to_beat = model.Contest(supply, validation_cases(facts, supply), errors={})
    selection = select(model.choose(choices, facts), to_beat, None)
    candidate = selection.untrained or selection.finished
    (name,), recipe = facts.signature.sensors, candidate.plan.recipe

    def on_grid(inputs: Tensor, points: Tensor) -> Tensor:
        grid = Points(tuple(axis.unique() for axis in points.T), grid=True)
        return answer(candidate.operator, {name: inputs}, grid)["u"].flatten(1)

    if not recipe:
        race.after(0, on_grid, last=True)
        return
    loop = GradientDescent(candidate.plan, facts.problem, candidate.train, 0, trust=False).loop(
        candidate.operator
    )
    with arithmetic(recipe.threads):
        while loop.step < recipe.steps:
            loop.advance()
            race.after(loop.step, on_grid, last=loop.step == recipe.steps)
