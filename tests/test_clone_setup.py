"""scripts/run.py: when it installs, what it may delete, and that its versions match the package's."""

import runpy
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


class Clone:
    """A copy of the script, with stand-ins for venv and pip, which take minutes and the network."""

    def __init__(self, folder):
        (folder / "scripts").mkdir()
        for name in ("scripts/run.py", "pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, folder / name)
        self.folder, self.script = folder, runpy.run_path(str(folder / "scripts" / "run.py"))
        self.pip_status = 0

    def call(self, command, **_):
        if "venv" in command:
            self.make_python()
            self.steps.append("venv")
        if "pip" in command:
            self.steps.append(command[-1])
            return self.pip_status
        return 0

    def make_python(self):
        self.script["PROGRAMS"].mkdir(parents=True)
        Path(self.script["PYTHON"]).touch()

    def prepare(self, for_tests=False):
        self.steps = []
        self.script["prepare"](for_tests)
        return self.steps

    def fail(self, status, for_tests=False):
        self.pip_status = status
        with pytest.raises(SystemExit, match="2"):
            self.prepare(for_tests)
        self.pip_status = 0


@pytest.fixture
def clone(tmp_path, monkeypatch):
    clone = Clone(tmp_path)
    monkeypatch.setattr(subprocess, "call", clone.call)
    return clone


def test_it_installs_only_what_is_missing_or_has_changed(clone):
    assert clone.prepare() == ["venv", "."]
    assert clone.prepare() == []
    assert clone.prepare(for_tests=True) == [".[dev]"]
    assert clone.prepare() == clone.prepare(for_tests=True) == []
    (clone.folder / "constraints.txt").write_text("numpy==2.0.0\n")
    assert clone.prepare() == ["."]


def test_a_killed_install_starts_afresh_and_a_failed_one_keeps_what_worked(clone):
    clone.fail(-9)
    assert clone.prepare() == ["venv", "."]
    clone.fail(1, for_tests=True)
    assert clone.prepare() == []
    assert clone.prepare(for_tests=True) == [".[dev]"]


def test_an_environment_that_the_user_made_is_never_deleted(clone):
    clone.make_python()
    (own := clone.script["PROGRAMS"] / "own-tool").touch()
    clone.fail(-9)
    assert clone.prepare() == ["."]
    assert own.exists()


def test_it_looks_for_the_pythons_that_the_package_supports(clone):
    versions = (f"3.{minor}" for minor in range(30))
    assert clone.script["SUPPORTED"] == tuple(SpecifierSet(PROJECT["requires-python"]).filter(versions))


def test_every_dependency_has_a_tested_version_that_the_package_allows():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if requirement.name != PROJECT["name"]:
                assert pins[requirement.name.lower()] in requirement.specifier
