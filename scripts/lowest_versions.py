"""Run the tests with every dependency at the lowest version that pyproject.toml admits.

    python scripts/lowest_versions.py [--except torch] [PYTEST ARGUMENTS]

The environment is temporary. A package named with --except keeps the version in constraints.txt.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    bounds = (re.match(r"([\w.-]+)>=([\d.]+)", line) for line in project["dependencies"] + extras)
    return {bound[1]: bound[2] for bound in bounds if bound}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--except", dest="kept", action="append", default=[], metavar="PACKAGE")
    arguments, for_pytest = parser.parse_known_args()
    tested = dict(re.findall(r"(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(encoding="utf-8")))
    versions = lowest_versions() | {name: tested[name] for name in arguments.kept}
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "pins.txt")
        pins.write_text(
            "".join(f"{name}=={version}\n" for name, version in versions.items()), encoding="utf-8"
        )
        venv.create(Path(folder, "env"), with_pip=True)
        programs = Path(folder, "env", "Scripts" if os.name == "nt" else "bin")
        python = str(programs / "python")
        subprocess.run([python, "-m", "pip", "install", "-c", pins, "-e", ".[dev]"], cwd=ROOT, check=True)
        environment = os.environ | {
            "PATH": os.pathsep.join([str(programs), *os.get_exec_path()]),
            "OMP_NUM_THREADS": "1",
        }
        return subprocess.call([python, "-m", "pytest", "-n", "2", *for_pytest], cwd=ROOT, env=environment)


if __name__ == "__main__":
    sys.exit(main())
