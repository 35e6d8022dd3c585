"""Numbers and tables as people read them, the same in the terminal, the figures and the report."""

import math
import shlex
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

NOT_MEASURED = "not measured"


def percent(fraction: float | None) -> str:
    """A fraction as a percentage of three significant digits, or fewer where it is vanishingly small."""
    if fraction is None or math.isnan(fraction):
        return NOT_MEASURED
    value = 100 * fraction
    if 100 <= value < 1e6:
        return f"{value:,.0f}%"
    return f"{value:.3g}%" if value == 0 or 1e-4 <= value < 100 else f"{value:.1e}%"


def duration(seconds: float) -> str:
    for unit, length, up_to in (("us", 1e-6, 1000), ("ms", 1e-3, 1000), ("s", 1, 120), ("min", 60, 120)):
        if float(f"{seconds / length:.3g}") < up_to:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds / 3600:.1f} h"


def yardstick(by_time: Mapping) -> str:
    """What a curve of errors against time is relative to."""
    return f"relative to the truth {'at that time' if by_time.get('decays', True) else 'over all times'}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def number(text: str) -> float:
    """The number that a text spells, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe. Numbers stay numbers."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("=", "+", "-", "@")):
        return cell
    return cell if math.isfinite(number(cell)) else f"'{cell}"


def shell_command(program: str, *arguments: str) -> str:
    """With the program's whole path, since the user's shell may not have this process's PATH."""
    words = [shutil.which(program, path=Path(sys.executable).parent) or program, *arguments]
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def wrapped(sentences: list[str]) -> list[str]:
    """Broken between words to fit a terminal. In a log each stays on one line, where a search finds it."""
    if not sys.stdout.isatty():
        return sentences
    width = shutil.get_terminal_size().columns
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return [wrapper.fill(line) for sentence in sentences for line in sentence.splitlines()]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Rows of equally many cells as lines, in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
