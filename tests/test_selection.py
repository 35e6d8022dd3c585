"""Every model that suits gets a turn, until one is good enough; gradient steps are spent on one alone."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from test_pod import GRID, choices, nonlinear, observe, signature_of

from opnet.architectures.pod import Pod
from opnet.data.cases import Cases
from opnet.planning.facts import Facts
from opnet.planning.model import Contest, choose
from opnet.runs.selection import select

CASES = observe(nonlinear, GRID)
TRAIN, VALIDATION = CASES.take(slice(10, None)), CASES.take(slice(10))
FACTS = Facts(signature_of(CASES), 0, None, None, Cases(TRAIN, VALIDATION), nonlinear="unknown")


def network(rate):
    settings = choices("network", steps=200)
    settings.config["optimizer"]["lr"] = rate
    return Pod(settings, FACTS)


def test_stored_data_gets_no_trained_trunk_beside_pod():
    names = [model.name for model in choose(choices(), FACTS)]
    assert "pod" in names and "network" not in names


def test_a_later_model_gets_its_turn_before_any_gradient_steps():
    found = select([network(1e-2), Pod(choices("kernel"), FACTS)], Contest(None, VALIDATION, {}), None)
    assert (found.finished.name, found.untrained.name) == ("pod/kernel", "pod/network")


def test_of_two_networks_the_one_that_learns_is_trained():
    torch.manual_seed(0)
    found = select([network(1e-9), network(1e-2)], Contest(None, VALIDATION, {}), None).untrained
    assert found.plan.recipe.lr == 1e-2 and found.plan.recipe.steps == 200


def test_no_model_is_tried_below_the_solvers_own_error():
    for solver_error, tried in [(0.9, ["pod/linear"]), (1e-9, ["pod/linear", "pod/kernel"])]:
        facts = replace(FACTS, solver=SimpleNamespace(error=solver_error))
        contest = Contest(None, VALIDATION, {})
        select([Pod(choices(branch), facts) for branch in ("linear", "kernel")], contest, None)
        assert list(contest.errors) == tried
