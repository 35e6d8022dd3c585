"""The drawing process: it reads scenes from its parent and answers with images, until its input closes."""

import gc
import pickle
import sys
from collections.abc import Callable

import numpy as np

from opnet.results.figures import sheet, stills
from opnet.results.figures.animation import animation
from opnet.results.figures.scene import Sample, Scene, View


def draw(scene: Scene) -> dict[str, bytes | str]:
    """By file name, each figure that applies: its bytes, or why it could not be drawn."""
    end, curve = scene.record_end, scene.by_time
    figures: dict[str, Callable[[], bytes]] = {"prediction.png": lambda: stills.prediction(scene.views, end)}
    if curve:
        figures["error_by_time.png"] = lambda: stills.error_by_time(
            {name: (curve["t"], curve[name]) for name in ("mean", "median")}, [end]
        )
    if scene.spectra:
        figures["basis.png"] = lambda: stills.basis(scene.spectra)
    if scene.frames:
        figures["animation.gif"] = lambda: animation(scene.frames, end)

    drawn: dict[str, bytes | str] = {}
    with sheet.style():
        for name, figure in figures.items():
            try:
                drawn[name] = figure()
            except Exception as error:
                drawn[name] = f"{type(error).__name__}: {error}"
    return drawn


def serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    # Load the fonts and the encoders now, while the parent is busy training.
    line = View("u", "t = 0.5", Sample({"x": np.arange(2.0)}, np.arange(2.0), True))
    draw(Scene([[line]], [[line]], [], None, None))
    gc.freeze()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(draw(pickle.load(sys.stdin.buffer)), replies)
        replies.flush()


if __name__ == "__main__":
    serve()
