"""opnet with its defaults. Planning is on its clock, with the collocation solves and the whitening."""

import torch
from opnet.planning.resolve import resolve
from torch import Tensor

from benchmarks.peers.contests import FINE_POSITIONS, FUNCTIONS, Contest, Material, Race, Table
from opnet.config.compose import compose
from opnet.data.cases import Observations
from opnet.fields import Points
from opnet.fit.loop import Loop, arithmetic
from opnet.fit.terms import Objective
from opnet.problem.source import seeded
from opnet.report.metrics import answer


def material_of(contest: Contest) -> Material:
    """opnet's own test cases and record, and draws from the same family for the rivals' physics."""

    def table(cases: Observations) -> Table:
        (inputs,), (values,) = cases.inputs.values(), cases.values.values()
        return Table(inputs.float(), torch.cartesian_prod(*cases.points.coords).float(), values.flatten(1))

    typed = contest.overrides.split()
    situation = resolve(compose(typed), typed).situation
    (functions,) = situation.known.problem.draw(FUNCTIONS, seeded(0, "rivals")).functions.values()
    x = torch.linspace(0, 1, FINE_POSITIONS, dtype=torch.float64)
    fine = functions.at(Points((x, x[:1]), grid=True), (0, 0))[..., 0]
    record = situation.cases.train and table(situation.cases.train)
    return Material(table(situation.cases.test), record, functions.at_sensors().float(), fine.float())


def train(contest: Contest, material: Material, race: Race) -> None:
    typed = [*contest.overrides.split(), "data.test_cases=1"]
    config = compose(typed)
    race.start()
    experiment = resolve(config, typed)
    operator, plan, situation = experiment.operator, experiment.plan, experiment.situation
    objective = Objective(plan, situation.known.problem, situation.cases.train, operator)
    loop = Loop(objective, plan.recipe, config["seed"], trust=False)
    (name,) = situation.signature.sensors

    def on_grid(inputs: Tensor, points: Tensor) -> Tensor:
        grid = Points(tuple(axis.unique() for axis in points.T), grid=True)
        return answer(operator, {name: inputs}, grid)["u"].flatten(1)

    with arithmetic(plan.recipe.threads):
        while loop.step < plan.recipe.steps:
            loop.advance()
            race.after(loop.step, on_grid, last=loop.step == plan.recipe.steps)
