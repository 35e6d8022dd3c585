"""The manual's commands plan a run, and its examples are true."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import opnet
from opnet import job
from opnet.config import problem_file
from opnet.config.compose import compose
from opnet.config.schema import Settings
from opnet.config.validation import keys
from opnet.planning.resolve import resolve
from opnet.problem.problem import read_problem

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "scripts" / "problems" / "first"
PAGES = [
    "README.md",
    "docs/equations.md",
    "docs/tutorial.md",
    "docs/configuration.md",
    "docs/architecture.md",
]
MANUAL = "\n".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)

BLOCKS = re.findall(r"^```\w+\n(.*?)^```", MANUAL, re.M | re.S)
# A block that opens with a file's name is one that the reader is to save.
FILES = {found[1]: block for block in BLOCKS if (found := re.match(r"# ([\w/]+\.(?:yaml|py))\b", block))}
COMMAND = re.compile(r"^(?:opnet|python scripts/run\.py) (?:train|check) (.*)", re.M)
COMMANDS = sorted(
    {tuple(shlex.split(line, comments=True)) for block in BLOCKS for line in COMMAND.findall(block)}
)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    x, t, a = np.linspace(0, 1, 9), np.linspace(0, 1, 5), np.random.default_rng(0).normal(size=(20, 9))
    np.savez(tmp_path / "runs.npz", a=a, u=a[..., None] * np.exp(-t), x=x, t=t)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_command_plans_a_run_in_which_every_setting_counts(command, readers_folder):
    typed = [setting.replace("=scripts/", f"={ROOT}/scripts/") for setting in command]
    described = job.check(compose(typed), typed)
    assert "Decisions" in described
    assert "does nothing" not in described
    assert "No error can be measured" not in described


def test_the_example_feature_map_and_optimizer_plug_in(readers_folder):
    typed = ["problem=conduction", "features=octaves", "optimizer=adamw"]
    experiment = resolve(compose(typed, str(Path("DIR").absolute())), typed, describe_only=True)
    assert experiment.plan.decisions["features per axis"][0] == [2 * 4 + 1]
    assert experiment.plan.recipe.optimizer == "torch.optim.AdamW"


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert [key for key in keys(Settings) if not key.endswith(".name") and f"`{key}" not in page] == []


@pytest.mark.parametrize(
    "block", [block for block in BLOCKS if "\nequations:" in block], ids=lambda b: b[2:12]
)
def test_a_problem_in_the_manual_is_valid_and_one_that_is_quoted_matches_its_file(block, tmp_path):
    (tmp_path / "problem.yaml").write_text(block)
    assert read_problem(problem_file.read_problem(tmp_path / "problem.yaml")).equations
    assert block in [*FILES.values(), *(file.read_text() for file in EXAMPLES.glob("*.yaml"))]


@pytest.mark.parametrize("name", ["rlc_circuit", "tapered_cantilever"])
def test_an_example_with_no_settings_agrees_with_an_independent_solution(name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    independent_error = runpy.run_path(str(ROOT / "scripts" / "benchmark_problems.py"))["independent_error"]
    file = EXAMPLES / f"{name}.yaml"
    run = opnet.train([f"problem={file}", f"hydra.run.dir={tmp_path / 'run'}"])
    assert independent_error(file, run.path) < 5e-4
