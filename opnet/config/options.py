"""The built-in groups and their options, read from the files in conf/ without Hydra."""

from pathlib import Path

GROUPS = ("problem", "features", "constraint", "loss", "optimizer", "model", "solver", "experiment")

# A wheel holds conf/ inside the package, and a checkout beside it.
PACKAGE = Path(__file__).resolve().parents[1]
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def purpose(file: Path) -> str:
    """The file's first comment that is not a directive to Hydra."""
    lines = file.read_text(encoding="utf-8").splitlines()
    comments = (line.lstrip("# ") for line in lines if line.startswith("#"))
    return next((comment for comment in comments if not comment.startswith("@")), "")


def listing() -> str:
    """Every group, and under it a line for each option."""
    options = {group: sorted((CONF / group).glob("*.yaml")) for group in GROUPS}
    width = max(len(file.stem) for files in options.values() for file in files)
    return "\n\n".join(
        "\n".join([group, *(f"  {file.stem:{width}}  {purpose(file)}" for file in files)])
        for group, files in options.items()
    )
