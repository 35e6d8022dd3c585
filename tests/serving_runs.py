"""Small runs for the tests of what comes after training."""

from unittest import mock

from typer.testing import CliRunner

import opnet
from opnet.cli import app
from opnet.report.figures.worker import FigureWorker

STRING = ["problem=wave", "loss=hybrid", "data.test_cases=6"]


def train(folder, *overrides):
    """Without figures, which would take longer than the training."""
    with mock.patch.object(FigureWorker, "paint"):
        return opnet.train([*overrides, f"hydra.run.dir={folder}"])


def cli(*arguments):
    with mock.patch.object(FigureWorker, "paint"):
        return CliRunner().invoke(app, list(map(str, arguments)))
