"""A run's TensorBoard events."""

from __future__ import annotations

import io
import math
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from opnet.files import own_folder, write_atomically
from opnet.report.jobs import finite, score, typed_values
from opnet.report.records import CONFIG, SWEEP, read_record, sweep_of
from opnet.report.summary import findings, verdict
from opnet.report.wording import aligned, number

EVENTS = "events.out.tfevents.{}.opnet"
ERROR, FINAL = "error/", "final/"
#: TensorBoard finds no metrics for an HParams row in the very folder that it is given, so a single run's row
#: lies in this one. A TensorBoard that is already running reads a row again only under a new name.
ROW = "final_step_{}"
LONGEST_LABEL = 100


class Board:
    """Writes a run's curves to one event file.

    With `resume_step`, the curves up to that step are kept and all else is removed, since TensorBoard's own
    purging only hides stale points, and only from some of its readers.
    """

    def __init__(self, folder: Path, resume_step: int | None = None) -> None:
        self.folder = folder
        for row in _event_files(folder, ROW.format("*")):
            row.unlink()
            with suppress(OSError):
                row.parent.rmdir()
        earlier = next(iter(_event_files(folder, ".") + _event_files(folder, "*=*")), None)
        self.place = earlier.parent if earlier else _named_place(folder)
        kept = _curves(earlier, resume_step) if earlier and resume_step is not None else []
        self.last_steps = {value.tag: event.step for event in kept for value in event.summary.value}
        self.records = RecordWriter(_new_file(self.place, kept, earlier).open("ab"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.records.close()

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        """Add a point to each curve, unless it is unmeasured or the curve has reached this step already."""
        new = {tag: value for tag, value in values.items() if step > self.last_steps.get(tag, -1)}
        self._add(_event(step, _points(new)))

    def hparams(self, settings: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        """Write the final figures, as points and as text, and the run's row in the HParams table."""
        figures = {ERROR + name: metrics.get(name) for name in ("interpolation", "extrapolation")}
        figures |= {FINAL + name: metrics.get(name) for name in ("residual", "train_seconds", "steps")}
        group = FINAL if metrics.get("validation_kind") == "residual" else ERROR
        figures[f"{group}validation"] = metrics.get("validation")
        figures[f"{FINAL}score"] = finite(score(metrics))
        # A closed-form fit takes no steps, but has logged each of its candidates as one.
        step = max(metrics.get("steps") or 0, *(self.last_steps.get(tag, -1) + 1 for tag in figures))
        final = _event(step, _points(figures))
        lines = [verdict(metrics), "", *aligned(findings(metrics))]
        # Indented, it is a block of code in which no name is read as Markdown.
        self._add(final, _event(step, text_pb("summary", "\n".join(f"    {line}" for line in lines))))

        # Whatever was swept needs a column, even a part of the problem, which is no setting.
        typed = typed_values(metrics.get("overrides") or [], metrics)
        cells = {key: number(text) if math.isfinite(number(text)) else text for key, text in typed.items()}
        for name, value in settings.items():
            if value is not None:
                cells[name] = value if isinstance(value, int | float) else str(value)
        # With no trial's name, the row is named by its folder, and so is never merged with another.
        row = _event(step, hparams_pb(cells, trial_id=""))
        if self.place == self.folder:
            _new_file(own_folder(self.folder / ROW.format(step)), [row, final])
        else:
            self._add(row)

    def image(self, step: int, tag: str, encoded: bytes) -> None:
        """Show a PNG or a GIF."""
        from PIL import Image

        width, height = Image.open(io.BytesIO(encoded)).size
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=encoded)
        self._add(_event(step, Summary(value=[Summary.Value(tag=tag, image=image)])))

    def _add(self, *events: Event) -> None:
        for event in events:
            self.records.write(event.SerializeToString())
            self.last_steps.update((value.tag, event.step) for value in event.summary.value)
        self.records.flush()


def _event(step: int, summary: Summary) -> Event:
    return Event(wall_time=time.time(), step=step, summary=summary)


def _points(values: Mapping[str, float | None]) -> Summary:
    """TensorBoard shows a small error as 0, so each has its logarithm beside it."""
    points = {tag: value for tag, value in values.items() if value is not None}
    for tag, value in list(points.items()):
        if tag.startswith(ERROR) and value > 0:
            points[f"log10_{tag}"] = math.log10(value)
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in points.items()])


def _named_place(folder: Path) -> Path:
    """TensorBoard names curves by their folder, so a sweep's job keeps them in one named by its values."""
    sweep = sweep_of(folder)
    if sweep is None:
        return folder
    swept = read_record(sweep / SWEEP).get("swept") or []
    typed = typed_values(read_record(folder / CONFIG).get("overrides") or [], {})
    label = ",".join(f"{key}={Path(value).name}" for key, value in typed.items() if key in swept)
    name = re.sub(r"[^\w=,.+-]", "_", label)[:LONGEST_LABEL]
    return own_folder(folder / name) if name else folder


def _event_files(folder: Path, places: str) -> list[Path]:
    """The run's own: not those behind a link, or of another run in a folder below."""
    return [
        file
        for file in folder.glob(f"{places}/{EVENTS.format('*')}")
        if file.parent == folder or not (file.parent.is_symlink() or (file.parent / CONFIG).exists())
    ]


def _new_file(place: Path, events: Iterable[Event], earlier: Path | None = None) -> Path:
    """There is one whole file at any moment. Its new name makes a running TensorBoard read it."""
    path = place / EVENTS.format(time.time_ns())
    content = io.BytesIO()
    records = RecordWriter(content)
    for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), *events):
        records.write(event.SerializeToString())
    # TensorBoard would read any file with "tfevents" in its name, even a partial one.
    staged = place / ".events"
    write_atomically(staged, content.getvalue())
    if earlier:
        staged = staged.replace(earlier)
    return staged.replace(path)


def _curves(path: Path, last_step: int) -> list[Event]:
    """The training curves' events up to a step, without final figures. The loader stops at a torn record."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

    def is_curve(event: Event) -> bool:
        values = event.summary.value
        plain = all(value.HasField("simple_value") and not value.tag.startswith(FINAL) for value in values)
        return bool(values) and plain and event.step <= last_step

    return list(filter(is_curve, map(Event.FromString, RawEventFileLoader(str(path)).Load())))
