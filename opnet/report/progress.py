"""How far training has come: a bar on a terminal, and about ten plain lines anywhere else."""

from __future__ import annotations

import multiprocessing
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

from opnet.report.wording import duration

if TYPE_CHECKING:
    from rich.live import Live

PLAIN_LINES = 10


class ProgressDisplay:
    """Shows steps `start` to `steps`. Use it as a context manager, so that the terminal is restored."""

    def __init__(self, steps: int, start: int = 0) -> None:
        self.steps, self.start = steps, start
        self.began = time.monotonic()
        self.lines_printed = 0
        self.live: Live | None = None

    def __enter__(self) -> Self:
        # Jobs that run side by side share one terminal, where their bars would overwrite each other.
        if sys.stdout.isatty() and multiprocessing.parent_process() is None:
            from rich.console import Console
            from rich.live import Live

            self.live = Live(console=Console(), refresh_per_second=5)
            self.live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.live.stop()

    def update(self, step: int, losses: Mapping[str, float]) -> None:
        count = f"step {step:>{len(f'{self.steps:,}')},}/{self.steps:,}"
        terms = [f"{name} {value:.2e}" for name, value in losses.items()]
        if self.live:
            self._draw_bar(self.live, step, f"{count}  {self._time(step)}", terms)
            return
        lines_due = PLAIN_LINES * (step - self.start) // max(self.steps - self.start, 1)
        if lines_due > self.lines_printed:
            self.lines_printed = lines_due
            print("  ".join([count, *terms, f"({self._time(step)})"]), flush=True)

    def _time(self, step: int) -> str:
        elapsed = time.monotonic() - self.began
        if step >= self.steps:
            return f"took {duration(elapsed)}"
        if step <= self.start:
            return "starting"
        left = elapsed * (self.steps - step) / (step - self.start)
        return f"{duration(max(1, round(left)))} left"

    def _draw_bar(self, live: Live, step: int, status: str, terms: list[str]) -> None:
        from rich.columns import Columns
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line = Table.grid(padding=(0, 2))
        line.add_row(ProgressBar(self.steps, step, width=30), Text(status))
        live.update(Group(line, Columns([Text(term, style="dim") for term in terms], padding=(0, 2))))
