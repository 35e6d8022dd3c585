"""Small runs for the tests of what comes after training."""

from unittest import mock

from typer.testing import CliRunner

import opnet
from opnet.cli import app
from opnet.config.choices import Choices
from opnet.config.compose import compose
from opnet.planning.model import Contest, choose
from opnet.planning.supply import Supply
from opnet.planning.testing import validation_cases
from opnet.report.figures.worker import FigureWorker
from opnet.runs.pipeline import calibrated_facts
from opnet.runs.selection import select

STRING = ["problem=wave", "loss=hybrid", "data.test_cases=6"]


def train(folder, *overrides):
    """Without figures, which would take longer than the training."""
    with mock.patch.object(FigureWorker, "paint"):
        return opnet.train([*overrides, f"hydra.run.dir={folder}"])


def cli(*arguments):
    with mock.patch.object(FigureWorker, "paint"):
        return CliRunner().invoke(app, list(map(str, arguments)))


def selected(*overrides, config_dir=None):
    """The facts, and the candidate that a run would go on with, before any gradient step."""
    choices = Choices(compose(overrides, config_dir), overrides)
    facts = calibrated_facts(choices, fit=True)
    supply = Supply(facts.solver) if facts.solver else None
    selection = select(choose(choices, facts), Contest(supply, validation_cases(facts, supply), {}), None)
    return facts, selection.untrained or selection.finished
