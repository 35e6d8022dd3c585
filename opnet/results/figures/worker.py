"""The drawing process: it reads scenes from its parent and answers with images, until its input closes."""

import gc
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator

import numpy as np

from opnet.results.figures import sheet, stills
from opnet.results.figures.animation import animation
from opnet.results.figures.scene import Sample, Scene, View


def draw(scene: Scene) -> Iterator[tuple[str, bytes | str]]:
    """Each figure that applies: its file's name, and its bytes or why it could not be drawn."""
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

    for name, figure in figures.items():
        try:
            yield name, figure()
        except Exception as error:
            yield name, f"{type(error).__name__}: {error}"


def serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    # Load the fonts and the encoders now, while the parent is busy training.
    line = View("u", "t = 0.5", Sample({"x": np.arange(2.0)}, np.arange(2.0), True))
    list(draw(Scene([[line]], {0.5: [line]}, [], None, None)))
    # Garbage is collected between jobs, when nobody waits.
    gc.disable()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        for reply in itertools.chain(draw(pickle.load(sys.stdin.buffer)), [None]):
            pickle.dump(reply, replies)
            replies.flush()
        gc.collect()


if __name__ == "__main__":
    with sheet.style():
        serve()
