"""Run opnet from a clone, with nothing installed but Python.

    python scripts/run.py train problem=wave loss=hybrid     any opnet command
    python scripts/run.py test [PYTEST ARGUMENTS]

The first call installs the tested versions of everything into .venv, and later calls reuse it.
"""

# This file must start on old Pythons too, to find a supported one or to say what is needed.
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

SUPPORTED = ("3.11", "3.12", "3.13")
WINDOWS = os.name == "nt"
ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if WINDOWS else "bin")
PYTHON = str(PROGRAMS / ("python.exe" if WINDOWS else "python"))
# Only an environment that this script made has this file, and only such a one is ever deleted.
MADE_AT = VENV / "opnet-made-at"
# Absent while pip runs, so that an install which was cut short is noticed.
INSTALLED = VENV / "opnet-installed"
LOCK = VENV / "opnet-lock"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def stop(message):
    print(message, file=sys.stderr)
    sys.exit(2)


def read(path):
    return path.read_text(encoding="utf-8") if path.exists() else ""


def is_supported(python):
    check = f"import sys; sys.exit('%d.%d' % sys.version_info[:2] not in {SUPPORTED})"
    try:
        return subprocess.call([*python, "-c", check], stderr=subprocess.DEVNULL) == 0
    except OSError:
        return False


def find_python():
    named = [["py", f"-{version}"] if WINDOWS else [f"python{version}"] for version in SUPPORTED]
    # Not sys.executable itself, which may lie in the environment that is about to be replaced.
    running = getattr(sys, "_base_executable", sys.executable)
    for python in [[running], *named, ["python3"], ["python"]]:
        if is_supported(python):
            return python
    return stop(
        f"opnet needs Python {SUPPORTED[0]} to {SUPPORTED[-1]}. This is {sys.version.split()[0]}, "
        "and there is no supported one on the PATH.\nInstall one, then run the same command again."
    )


@contextmanager
def turn():
    """Wait for any other call's set-up. The system drops the lock even if its holder is killed."""
    VENV.mkdir(exist_ok=True)
    with LOCK.open("a") as lock:
        if WINDOWS:
            import msvcrt

            while True:
                with suppress(OSError):  # Each try gives up after ten seconds.
                    msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                    break
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def make_environment():
    python = find_python()
    with suppress(FileNotFoundError):
        INSTALLED.unlink()
    MADE_AT.write_text(str(VENV), encoding="utf-8")
    for entry in VENV.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
    if subprocess.call([*python, "-m", "venv", str(VENV)]):
        stop(f"Python could not make {VENV}. On Debian and Ubuntu, install the package python3-venv.")


def install(project, stamp):
    print(f"Installing opnet into {VENV}. This takes a few minutes, once.", file=sys.stderr)
    before = read(INSTALLED)
    with suppress(FileNotFoundError):
        INSTALLED.unlink()
    pip = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "-c", "constraints.txt"]
    status = subprocess.call([*pip, "-e", project], cwd=ROOT, stdout=sys.stderr)
    # pip downloads everything before it changes anything, so a failure leaves what worked before.
    if status >= 0:
        INSTALLED.write_text(before if status else stamp, encoding="utf-8")
    if status:
        stop("The install failed; pip gives the cause above. Mend that, then run the same command again.")


def prepare(for_tests):
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    basic = hashlib.sha256(recipe + os.fsencode(ROOT)).hexdigest()
    full = f"{basic} dev"
    with turn():
        if read(INSTALLED) in (full, full if for_tests else basic) and Path(PYTHON).exists():
            return
        if MADE_AT.exists() or list(VENV.iterdir()) == [LOCK]:
            if not (read(INSTALLED) and read(MADE_AT) == str(VENV) and is_supported([PYTHON])):
                make_environment()
        elif not is_supported([PYTHON]):
            stop(f"{VENV} is your own, and has no Python {SUPPORTED[0]} to {SUPPORTED[-1]}. Move it away.")
        install(*((".[dev]", full) if for_tests else (".", basic)))


def main(arguments):
    if not arguments:
        stop(__doc__)
    for_tests = arguments[0] == "test"
    try:
        prepare(for_tests)
    except KeyboardInterrupt:
        stop("The set-up was interrupted. The same command starts it again.")
    except OSError as error:
        stop(f"Cannot set up {VENV}: {error}")
    os.environ["PATH"] = os.pathsep.join([str(PROGRAMS), *os.get_exec_path()])
    command = [str(PROGRAMS / "opnet"), *arguments]
    if for_tests:
        os.chdir(ROOT)
        os.environ.update(ONE_THREAD)
        command = [PYTHON, "-m", "pytest", "-n", "2", *arguments[1:]]
    if WINDOWS:
        # There is no true exec here. Ctrl-C reaches the child too, which needs time to save its checkpoint.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
