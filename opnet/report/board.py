"""A run's TensorBoard events."""

from __future__ import annotations

import io
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from opnet.report.sweep import by_key
from opnet.report.wording import number

EVENTS = "events.out.tfevents.{}.opnet"
FINAL = "final/"


class Board:
    """Writes the one event file of a run's folder.

    With `resume_step`, the curves up to that step are kept and all else is removed from the file, since
    TensorBoard's own purging only hides stale points, and only from some of its readers.
    """

    def __init__(self, folder: Path, resume_step: int | None = None) -> None:
        self.folder = folder
        self.last_steps: dict[str, int] = {}
        earlier = next(folder.glob(EVENTS.format("*")), None)
        kept = _curves(earlier, resume_step) if earlier and resume_step is not None else []

        staged = folder / "events.partial"
        with staged.open("wb") as file:
            self.records = RecordWriter(file)
            self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
            for event in kept:
                self._write(event)
        # Each rename is atomic, so there is one whole file at any moment. The new name makes a
        # TensorBoard that is already running read it.
        if earlier:
            staged = staged.replace(earlier)
        self.records = RecordWriter(staged.replace(folder / EVENTS.format(time.time_ns())).open("ab"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        """Add a point to each curve, unless it is unmeasured or the curve has reached this step already."""
        points = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in values.items()
            if value is not None and step > self.last_steps.get(tag, -1)
        ]
        self._add(step, Summary(value=points))

    def hparams(self, settings: Mapping[str, Any], metrics: Mapping[str, Any]) -> None:
        """Give the run its row in the HParams table, whose metric columns are each curve's last point."""
        # Whatever was swept needs a column, even a part of the problem, which is no setting.
        overrides = by_key(metrics.get("overrides") or []).items()
        typed = {key: number(text) if math.isfinite(number(text)) else text for key, text in overrides}
        cells = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in {**typed, **settings}.items()
            if value is not None
        }
        step = metrics.get("steps") or 0
        self._add(step, hparams_pb(cells, trial_id="/".join(self.folder.absolute().parts[-2:])))
        errors, others = ["interpolation", "extrapolation"], ["residual", "train_seconds"]
        (others if metrics.get("validation_kind") == "residual" else errors).append("validation")
        self.scalars(step, {f"error/{name}": metrics.get(name) for name in errors})
        self.scalars(step, {FINAL + name: metrics.get(name) for name in others})

    def image(self, step: int, tag: str, encoded: bytes) -> None:
        """Show a PNG or a GIF."""
        from PIL import Image

        width, height = Image.open(io.BytesIO(encoded)).size
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=encoded)
        self._add(step, Summary(value=[Summary.Value(tag=tag, image=image)]))

    def flush(self) -> None:
        self.records.flush()

    def close(self) -> None:
        self.records.close()

    def _add(self, step: int, summary: Summary) -> None:
        self._write(Event(wall_time=time.time(), step=step, summary=summary))
        self.flush()

    def _write(self, event: Event) -> None:
        self.records.write(event.SerializeToString())
        self.last_steps.update((value.tag, event.step) for value in event.summary.value)


def _curves(path: Path, last_step: int) -> list[Event]:
    """The training curves' events up to a step. The loader stops at a torn record."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

    def is_curve(value: Summary.Value) -> bool:
        return value.HasField("simple_value") and not value.tag.startswith(FINAL)

    events = map(Event.FromString, RawEventFileLoader(str(path)).Load())
    return [event for event in events if event.step <= last_step and any(map(is_curve, event.summary.value))]
