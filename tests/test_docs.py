"""The manual's commands run, at a reduced size, and its examples are true."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from serving_runs import STRING, cli, selected

import opnet
from benchmarks.problems import independent_error
from opnet.config import problem_file
from opnet.config.schema import Settings
from opnet.config.validation import keys
from opnet.problem.problem import read_problem

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])

BLOCKS = sorted(re.findall(r"^```\w*\n(.*?)^```", MANUAL.replace("\\\n", ""), re.M | re.S))
# A block that opens with a file's name is one that the reader is to save.
FILES = {found[1]: block for block in BLOCKS if (found := re.match(r"# ([\w/]+\.(?:yaml|py))\b", block))}
COMMAND = re.compile(r"^(?:opnet|python scripts/run\.py(?= train)) (.*)", re.M)
COMMANDS = sorted(
    {tuple(shlex.split(line, comments=True)) for block in BLOCKS for line in COMMAND.findall(block)}
)
SMALL = ["steps=2", "data.test_cases=2"]


def save_readers_files(folder):
    """What the manual supposes the reader to have: strings, each plucked in its first mode."""
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    generator, x, t = np.random.default_rng(0), np.linspace(0, 1, 128), np.linspace(0, 0.5, 5)
    heights = generator.normal(size=(20, 1))
    a = heights * np.sin(np.pi * x)
    for name in ("runs.npz", "solved.npz"):
        np.savez(folder / name, a=a, u=a[..., None] * np.cos(np.pi * t), x=x, t=t)
    np.savez(folder / "new.npz", a=a[:2] / 2)
    (folder / "where.csv").write_text("x,t\n0.5,0.1\n0.2,0.4\n")
    (folder / "measured").mkdir()
    np.savetxt(folder / "measured" / "a.csv", a, delimiter=",")
    case, x, t = np.arange(400) % 20, generator.uniform(0, 1, 400), generator.uniform(0, 0.5, 400)
    rows = np.column_stack([case, x, t, heights[case, 0] * np.sin(np.pi * x) * np.cos(np.pi * t)])
    np.savetxt(folder / "measured" / "readings.csv", rows, delimiter=",", header="case,x,t,u", comments="")


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    save_readers_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run and a sweep, under the names that the manual gives them."""
    folder = tmp_path_factory.mktemp("trained")
    cli("train", *STRING, *SMALL, f"hydra.run.dir={folder / 'RUN'}")
    cli("train", "-m", "problem=conduction", "seed=0,1", *SMALL, f"hydra.sweep.dir={folder / 'DIR'}")
    shutil.copytree(folder / "RUN", folder / "run")
    shutil.copytree(folder / "DIR", folder / "outputs" / "study")
    return folder


def reduced(command):
    words = [word.replace("=examples/", f"={ROOT}/examples/") for word in command]
    words = [re.sub(r"^steps=\d+", "steps=4", re.sub(r"n_trials=\d+", "n_trials=2", word)) for word in words]
    if "-m" in words:
        words = [re.sub(r"^(\w+=[\d.]+),.*", r"\1", word) for word in words]
    if any(word.startswith("hydra/launcher=") for word in words):
        # The launchers have tests of their own. Here Hydra only has to accept their settings.
        return [*(word for word in words if word != "-m"), "--cfg", "hydra"]
    return [*words[:1], *SMALL, *words[1:]] if words[0] == "train" else words


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_command_runs_and_each_of_its_settings_counts(command, readers_folder, request):
    if command[0] not in ("train", "check", "list"):
        shutil.copytree(request.getfixturevalue("trained"), ".", dirs_exist_ok=True)
    result = cli(*reduced(command))
    assert result.exit_code == 0, result.output
    assert set(re.findall(r"setting (\S+) does nothing", result.output)) <= {"steps", "data.test_cases"}
    assert "No error can be measured" not in result.output


def test_the_example_feature_map_and_optimizer_plug_in(readers_folder):
    typed = ["problem=conduction", "features=octaves", "optimizer=adamw"]
    _, candidate = selected(*typed, config_dir=str(Path("DIR").absolute()))
    assert candidate.plan.decisions["features per axis"][0] == [2 * 4 + 1]
    assert candidate.plan.recipe.optimizer == "torch.optim.AdamW"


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
def test_an_example_with_no_settings_agrees_with_an_independent_solution(name, tmp_path):
    file = EXAMPLES / f"{name}.yaml"
    run = opnet.train([f"problem={file}", f"hydra.run.dir={tmp_path / 'run'}"])
    assert independent_error(file, run.path)[0] < 5e-4
