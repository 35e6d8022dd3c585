"""Chord steps, accelerated by Anderson's (1965) mixing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

#: Steps are worthwhile as long as so many of them divide their size by the second number.
WINDOW, WORTHWHILE = 3, 4.0
#: The most steps, and the most values of theirs that are remembered.
MOST_STEPS, MOST_VALUES = 25, 2**25


@np.errstate(over="ignore", invalid="ignore")
def anderson(
    chord: Callable[[np.ndarray], np.ndarray],
    state: np.ndarray,
    weigh: Callable[[np.ndarray], np.ndarray],
    tolerance: float,
    steps: int | None = None,
) -> tuple[np.ndarray, list[float]]:
    """The best state and each step's size. It takes so many `steps`, or else as many as are worthwhile.

    `weigh` gives the weights of the norm, from the first step.
    """
    memory = max(2, MOST_VALUES // state.size)
    moves, turns = deque[np.ndarray](maxlen=memory), deque[np.ndarray](maxlen=memory)
    best, step, sizes = state, chord(state), list[float]()
    weights, last = weigh(step), None
    while np.isfinite(size := float(np.linalg.norm(weighted := weights * step))):
        sizes.append(size)
        if size <= tolerance:
            return state + step, sizes
        if size == min(sizes):
            # Where steps may stall, the last is not to be trusted.
            best = state + step if steps else state
        stalled = not steps and len(sizes) > WINDOW and size * WORTHWHILE > sizes[-1 - WINDOW]
        if stalled or len(sizes) == (steps or MOST_STEPS):
            break
        state = reached = state + step
        if last:
            length = max(float(np.linalg.norm(turn := weighted - last[1])), np.finfo(float).tiny)
            moves.append((reached - last[0]) / length)
            turns.append(turn / length)
            rows = np.array(turns)
            state = reached - np.linalg.lstsq(rows @ rows.T, rows @ weighted)[0] @ np.array(moves)
        last, step = (reached, weighted), chord(state)
    return best, sizes or [np.inf]
