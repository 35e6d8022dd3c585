"""All the figures of a scene. Run as a program, this is the second process that `worker` starts."""

import gc
import pickle
import sys
from collections.abc import Callable

from opnet.report.figures import portraits, sheet, stills
from opnet.report.figures.animation import animation
from opnet.report.figures.functions import functions
from opnet.report.figures.scene import Scene
from opnet.report.wording import yardstick


def draw(scene: Scene) -> dict[str, bytes | str]:
    """Each figure that applies, by its file's name: its bytes, or why it could not be drawn."""
    end, curve = scene.record_end, scene.by_time
    figures: dict[str, Callable[[], bytes]] = {"prediction.png": lambda: stills.prediction(scene.views, end)}
    if curve:
        figures["error_by_time.png"] = lambda: stills.error_by_time(
            {name: (curve["t"], curve[name]) for name in ("mean", "median")}, [end], yardstick(curve)
        )
    if scene.spectra:
        figures["basis.png"] = lambda: stills.basis(scene.spectra)
    if scene.flow:
        figures["flow.png"] = lambda: portraits.flow(scene.caption, *scene.flow)
    if scene.solids:
        figures["solid.png"] = lambda: portraits.solids(scene.caption, scene.solids)
    if scene.functions:
        figures["functions.png"] = lambda: functions(scene.functions)
    if scene.frames:
        figures["animation.gif"] = lambda: animation(scene.frames, end)

    with sheet.style():
        return {name: _attempt(figure) for name, figure in figures.items()}


def _attempt(figure: Callable[[], bytes]) -> bytes | str:
    try:
        return figure()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def serve() -> None:
    """Answer each scene on the input with its figures, until the input closes."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    # Garbage is collected between jobs, when nobody waits.
    gc.disable()
    gc.freeze()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(draw(pickle.load(sys.stdin.buffer)), replies)
        replies.flush()
        gc.collect()


if __name__ == "__main__":
    serve()
